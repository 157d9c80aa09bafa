"""The bytes that each token adds to a text, for a tokenizer of any family."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from regraft.adapter.checkpoint.tokenizer import token_bytes
from regraft.text import joins
from regraft.text.detokenizer import BYTE_TOKEN, REPLACEMENT


class Vocabulary:
    """Each token's bytes, as the tokenizer decodes them, so that a constraint and `Completion.text` agree.

    Attributes:
        anchor: A token that others are decoded behind, since the first token of a text may lose its space.
        tokens: The bytes of each id. They are empty for one that adds no text, such as a special token.
        is_complete: Whether any text can be written byte by byte. WordPiece has no lone space, and T5 no braces.
        drops_first_space: Whether a text's first word has a space in its token that decoding leaves out.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self.anchor = self._find_anchor()
        known = token_bytes(tokenizer) or list(self._read(min(size, len(tokenizer))))
        self.tokens = known[:size] + [b""] * (size - len(known))
        self._ids = {text: token for token, text in enumerate(self.tokens) if text}
        self.is_complete = all(
            bytes([byte]) in self._ids for byte in (*b"\t\n", *range(0x20, 0x7F), *range(0x80, 0xC0))
        )
        self._longest = max(map(len, self._ids), default=0)
        word = next((token for token, text in enumerate(self.tokens) if re.fullmatch(rb" \w+", text)), None)
        self.drops_first_space = word is not None and not self._decode([word]).startswith(" ")

    def spell(self, text: bytes) -> list[int]:
        """Tokens for exactly these bytes, the tokenizer's own where it has them. They end where no token fits."""
        for tokens in joins.spellings(self._tokenizer, text.decode(errors="replace")):
            parts = [self.tokens[token] if token < len(self.tokens) else b"" for token in tokens]
            if all(parts) and b"".join(parts) == text:
                return tokens
        return self._longest_first(text)

    def can_write(self, text: str) -> bool:
        """Whether some tokens add exactly this text."""
        wanted, reached = text.encode(), {0}
        for end in range(1, len(wanted) + 1):
            if any(at in reached and wanted[at:end] in self._ids for at in range(max(0, end - self._longest), end)):
                reached.add(end)
        return len(wanted) in reached

    def lacks(self, text: str) -> str | None:
        """A character of the text that no token can write."""
        for character in dict.fromkeys(text):
            if not self.can_write(character) and not any(character.encode() in each for each in self._ids):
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

    def _decode(self, token_ids: list[int]) -> str:
        if getattr(self._tokenizer, "is_fast", False):  # transformers' checks take several times as long as this
            return self._tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=True)
        return self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _find_anchor(self) -> int:
        candidates = (self._tokenizer.convert_tokens_to_ids("a"), *range(len(self._tokenizer)))
        for token in candidates:
            if token is not None and self._decode([token]).isalnum():
                return token
        raise ValueError("none of its tokens is a letter or a digit")

    def _read(self, count: int) -> Iterator[bytes]:
        # An anchor follows too, as some tokens end with a space that is dropped at the end of a text.
        before, twice = self._decode([self.anchor]), self._decode([self.anchor] * 2)
        after, special = twice[len(before) :], set(self._tokenizer.all_special_ids)
        for token in range(count):
            text = self._decode([self.anchor, token, self.anchor])
            own = text[len(before) : len(text) - len(after)] if text.startswith(before) and text.endswith(after) else ""
            if token in special:
                yield b""
            elif REPLACEMENT in own or text == twice:
                yield _part_of_a_character(self._tokenizer.convert_ids_to_tokens(token), own)
            else:
                yield own.encode()


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


def _part_of_a_character(name: str | bytes | None, text: str) -> bytes:
    """The bytes of a token that decodes as `text`, with U+FFFD or nothing for some of them, read from its name."""
    alphabet = _byte_level_alphabet()
    if not isinstance(name, str):
        found = name or b""
    elif match := BYTE_TOKEN.fullmatch(name):
        found = bytes.fromhex(match[1])
    elif all(character in alphabet for character in name):
        found = bytes(map(alphabet.__getitem__, name))
    else:
        found = name.encode("latin-1") if len(name) == 1 and name <= "\xff" else text.encode()
    return found if text in (found.decode(errors="replace"), found.decode(errors="ignore")) else b""
