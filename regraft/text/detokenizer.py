"""Turns new tokens into text, at once or as they arrive."""

import codecs
import contextlib
import io
import re
from collections.abc import Sequence
from typing import Any

_PROMPT_TAIL = 32  # tokens
REPLACEMENT = "\ufffd"
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# No token changes text that lies further back than this many tokens: a character has at most four bytes.
_WINDOW = 8
# The longest text that a tokenizer's clean-up of spaces can still rewrite, as in " n ' " before "t".
_CLEAN_UP_REACH = 5


def decode(tokenizer: Any, token_ids: list[int], **options: bool) -> str:
    """The text of the tokens. A model may have more ids than its tokenizer, and those add nothing."""
    return tokenizer.decode(_decodable(tokenizer, token_ids), **options)


def tail_of(tokenizer: Any, token_ids: list[int]) -> str:
    """The end of a prompt with its special tokens, which shows where in a reply the output will begin."""
    return decode(tokenizer, token_ids[-_PROMPT_TAIL:], skip_special_tokens=False)


def _decodable(tokenizer: Any, token_ids: list[int]) -> list[int]:
    """A fast tokenizer passes over ids that it lacks, and the others raise."""
    if getattr(tokenizer, "is_fast", False) or max(token_ids, default=0) < (size := len(tokenizer)):
        return token_ids
    added = getattr(tokenizer, "added_tokens_decoder", None)  # these may lie beyond a gap in the vocabulary
    return [token for token in token_ids if token < size or (isinstance(added, dict) and token in added)]


class Decoder:
    """Decodes tokens as the continuation of a prompt.

    SentencePiece tokenizers drop the space at the start of a text. So the tokens are decoded behind an anchor, one
    whole token of the prompt, whose own text is then cut off.

    Args:
        verbatim: Leave out the tokenizer's clean-up of spaces.
        skips: How many characters to cut from the start of the output.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt_ids: Sequence[int],
        skip_special_tokens: bool,
        *,
        verbatim: bool = False,
        skips: int = 0,
    ) -> None:
        self.tokenizer = tokenizer
        self.cleans_up = not verbatim and bool(getattr(tokenizer, "clean_up_tokenization_spaces", False))
        self._options = {"skip_special_tokens": skip_special_tokens}
        if verbatim:
            self._options["clean_up_tokenization_spaces"] = False
        self.anchor = next(([token] for token in reversed(prompt_ids) if self._can_anchor(token)), [])
        self.anchor_length = len(self.decode(self.anchor)) + skips

    def decode(self, token_ids: list[int]) -> str:
        return decode(self.tokenizer, token_ids, **self._options)

    def continuation(self, token_ids: list[int]) -> str:
        return self.decode(self.anchor + token_ids)[self.anchor_length :]

    def skipped_text(self, token: int) -> str | None:
        """The text of a token that decoding passes over: a special one, or an id that the tokenizer lacks."""
        if self.decode([token]):
            return None
        if self._name(token) is None:
            return ""
        text = self.tokenizer.decode([token], skip_special_tokens=False)
        return text if text.strip("▁") else None  # Mistral's class shows a space by its piece when it keeps specials

    def fallback_byte(self, token: int) -> bytes | None:
        """The byte that a token such as <0xE4> stands for."""
        name = self._name(token)
        match = BYTE_TOKEN.fullmatch(name) if isinstance(name, str) else None
        return bytes.fromhex(match[1]) if match and self.decode([token]) != name else None

    def _name(self, token: int) -> str | bytes | None:
        return self.tokenizer.convert_ids_to_tokens(token) if _decodable(self.tokenizer, [token]) else None

    def _can_anchor(self, token: int) -> bool:
        text = self.decode([token])
        can_change = REPLACEMENT in text or (self.cleans_up and " " in text) or self.fallback_byte(token) is not None
        return not can_change and self.skipped_text(token) is None


def before_stop(text: str, stop_strings: Sequence[str]) -> str:
    return text[: min((at for stop in stop_strings if (at := text.find(stop)) >= 0), default=len(text))]


class TextStream:
    """Follows a growing output, in linear time: finds stop strings, and tells which text can no longer change.

    tokenizers' DecodeStream does not serve here. It decodes everything since the last whole character again at each
    token, and with byte fallback it gives out characters that a later, invalid byte turns into U+FFFD.
    """

    def __init__(self, decoder: Decoder, stop_strings: Sequence[str]) -> None:
        self.tokens_seen = 0
        self.stopped = False
        self._decoder = decoder
        self._stop_strings = stop_strings
        self._longest_stop = max(map(len, stop_strings), default=0)
        self._released = io.StringIO(newline="")
        self._held = ""  # settled text that may be the start of a stop string
        # The latest tokens, and how many characters of their text are settled. It never starts inside a byte run.
        self._window = list(decoder.anchor)
        self._settled = decoder.anchor_length
        self._recent = ""  # the end of the unreleased text, as it reads so far
        self._run: codecs.IncrementalDecoder | None = None  # reads the current run of fallback bytes
        self._run_is_valid = True

    def released(self, start: int) -> str:
        """The text from character `start` on that is certain to be part of the completion."""
        self._released.seek(start)
        return self._released.read()

    def push(self, token: int) -> None:
        self.tokens_seen += 1
        if (skipped := self._decoder.skipped_text(token)) is not None:
            self._look_for_stop(skipped)
            return
        self._window.append(token)
        if (byte := self._decoder.fallback_byte(token)) is not None:
            self._push_byte(byte)
            return
        self._run = None
        text = self._decoder.decode(self._window)
        end = max(self._settled, self._settled_length(text))
        self._held += text[self._settled : end]
        self._settled = end
        self._recent = self._held + text[end:]
        self._look_for_stop(self._recent)
        if not self.stopped:
            self._release()
        if len(self._window) >= 2 * _WINDOW:
            self._slide(unsettled=len(text) - end)

    def _push_byte(self, byte: bytes) -> None:
        """One invalid byte spoils a whole run, so none of it is settled until it ends. It may hold a stop string."""
        if self._run is None:
            self._run, self._run_is_valid = codecs.getincrementaldecoder("utf-8")(), True
        if self._run_is_valid and self._stop_strings:
            self._run_is_valid = False
            with contextlib.suppress(UnicodeDecodeError):
                self._recent = self._recent[-self._longest_stop :] + self._run.decode(byte)
                self._run_is_valid = True
                self._look_for_stop(self._recent)

    def _settled_length(self, text: str) -> int:
        end = len(text) - text.endswith(REPLACEMENT)
        if self._decoder.cleans_up and (space := text.find(" ", max(0, end - _CLEAN_UP_REACH))) >= 0:
            return min(end, space)
        return end

    def _look_for_stop(self, text: str) -> None:
        self.stopped = self.stopped or any(stop in text for stop in self._stop_strings)

    def _release(self) -> None:
        held = self._held
        starts = range(max(0, len(held) - self._longest_stop + 1), len(held))
        keep = next((at for at in starts if any(s.startswith(held[at:]) for s in self._stop_strings)), len(held))
        self._released.seek(0, io.SEEK_END)
        self._released.write(held[:keep])
        self._held = held[keep:]

    def _slide(self, unsettled: int) -> None:
        start = len(self._window) - _WINDOW
        while start > 0 and self._decoder.fallback_byte(self._window[start]) is not None:
            start -= 1
        window = self._window[start:]
        if (settled := len(self._decoder.decode(window)) - unsettled) >= 0:
            self._window, self._settled = window, settled
