"""The bytes that each token adds to a text, for a tokenizer of any family."""

import re
from collections.abc import Callable
from typing import Any

from regraft.engine import joins
from regraft.engine.text import BYTE_TOKEN, REPLACEMENT

_AT_ONCE = 4096  # tokens that are decoded in one call


class Vocabulary:
    """Read from what the tokenizer decodes, so that a constraint and `Completion.text` cannot disagree.

    Attributes:
        anchor: A token that others are decoded behind, since the first token of a text may lose its space.
        tokens: The bytes of each id. They are empty for one that adds no text, such as a special token.
        drops_first_space: Whether a text's first word has a space in its token that decoding leaves out.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self.anchor = self._find_anchor()
        known = min(size, len(tokenizer))
        self.tokens = [each for at in range(0, known, _AT_ONCE) for each in self._read(at, min(at + _AT_ONCE, known))]
        self.tokens += [b""] * (size - known)
        self._ids = {text: token for token, text in enumerate(self.tokens) if text}
        self._longest = max(map(len, self._ids), default=0)
        word = next((token for token, text in enumerate(self.tokens) if re.fullmatch(rb" \w+", text)), None)
        self.drops_first_space = word is not None and not self._decode([[word]])[0].startswith(" ")

    def spell(self, text: bytes) -> list[int]:
        """Tokens for exactly these bytes, the tokenizer's own where it has them. They end where no token fits."""
        for tokens in joins.spellings(self._tokenizer, text.decode(errors="replace")):
            parts = [self.tokens[token] if token < len(self.tokens) else b"" for token in tokens]
            if all(parts) and b"".join(parts) == text:
                return tokens
        return self._longest_first(text)

    def lacks(self, text: str) -> str | None:
        """A character of the text that no token can write."""
        for character in dict.fromkeys(text):
            wanted = character.encode()
            written = b"".join(self.tokens[token] for token in self._longest_first(wanted))
            if written != wanted and not any(wanted in each for each in self._ids):
                return character
        return None

    def _longest_first(self, text: bytes) -> list[int]:
        tokens, at = [], 0
        while at < len(text):
            ends = range(min(len(text), at + self._longest), at, -1)
            if (end := next((end for end in ends if text[at:end] in self._ids), None)) is None:
                break
            tokens.append(self._ids[text[at:end]])
            at = end
        return tokens

    def _decode(self, rows: list[list[int]]) -> list[str]:
        return self._tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _find_anchor(self) -> int:
        candidates = (self._tokenizer.convert_tokens_to_ids("a"), *range(len(self._tokenizer)))
        for token in candidates:
            if token is not None and self._decode([[token]])[0].isalnum():
                return token
        raise ValueError("none of its tokens is a letter or a digit")

    def _read(self, start: int, end: int) -> list[bytes]:
        # An anchor follows too, as some tokens end with a space that is dropped at the end of a text.
        before, twice = self._decode([[self.anchor], [self.anchor] * 2])
        after, read_bytes = twice[len(before) :], self._byte_reader()
        texts = self._decode([[self.anchor, token, self.anchor] for token in range(start, end)])
        result = []
        for token, text in enumerate(texts, start):
            own = text[len(before) : len(text) - len(after)] if text.startswith(before) and text.endswith(after) else ""
            if REPLACEMENT in own or (not own and text == twice):
                result.append(read_bytes(token, own))
            else:
                result.append(own.encode())
        return result

    def _byte_reader(self) -> Callable[[int, str], bytes]:
        """Reads a token that is no whole text by itself, from its name."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        tokenizer, special = self._tokenizer, set(self._tokenizer.all_special_ids)
        byte_level = {character: byte for byte, character in bytes_to_unicode().items()}
        mistral = getattr(getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None), "tokenizer", None)

        def read(token: int, text: str) -> bytes:
            name = None if token in special else tokenizer.convert_ids_to_tokens(token)
            if name is None:
                return b""
            if hasattr(mistral, "id_to_byte_piece"):
                candidate = mistral.id_to_byte_piece(token)  # type: ignore[union-attr]
            elif isinstance(name, bytes):
                candidate = name
            elif match := BYTE_TOKEN.fullmatch(name):
                candidate = bytes.fromhex(match[1])
            elif all(character in byte_level for character in name):
                candidate = bytes(map(byte_level.__getitem__, name))
            else:
                candidate = name.encode("latin-1") if len(name) == 1 and name <= "\xff" else text.encode()
            is_confirmed = text in (candidate.decode(errors="replace"), candidate.decode(errors="ignore"))
            return candidate if is_confirmed else b""

        return read
