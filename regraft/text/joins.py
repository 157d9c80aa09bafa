"""Tokenises a text that follows other tokens.

On its own, a text may get a start that it does not have after them: SentencePiece and WordPiece begin a word.
"""

from collections.abc import Iterator
from typing import Any

from regraft.text.detokenizer import decode

_TAIL = 8  # tokens, which is more than a character has
# Texts that tokens seldom reach across. No one of them suits every vocabulary and every text.
_SEPARATORS = ("\n", "0", ")", "q", "Q", "x", "j")


def encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _after(tokenizer: Any, before: str, text: str) -> list[int] | None:
    """The tokens of `text` behind `before`, unless one of them spans the join."""
    start, whole = encode(tokenizer, before), encode(tokenizer, before + text)
    return whole[len(start) :] if whole[: len(start)] == start else None


def spellings(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """Tokenisations of a text, the usual one first. The caller checks which of them has the right start."""
    yield encode(tokenizer, text)
    for separator in _SEPARATORS:
        if tokens := _after(tokenizer, separator, text):
            yield tokens


def continuation(tokenizer: Any, prompt: str | list[int], text: str) -> list[int] | None:
    """Tokens that add exactly `text` to a prompt's own tokens, or None if the tokenizer gives none."""

    def read(token_ids: list[int]) -> str:
        return decode(tokenizer, token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    if isinstance(prompt, str):
        before = prompt
    elif set(tokenizer.all_special_ids).issuperset(prompt):  # so the text is the start of one
        return encode(tokenizer, text)
    else:
        before = decode(tokenizer, prompt[-_TAIL:], skip_special_tokens=False)
    usual = _after(tokenizer, before, text)
    if usual is not None and isinstance(prompt, str):
        return usual
    start = encode(tokenizer, before)
    # In one text, a special token may swallow the white space behind it. As an id, it cannot.
    if usual is not None and len(read(start + usual)) >= len(read(start) + text):
        return usual
    # The second is what a normaliser makes of the text.
    wanted = (read(start) + text, read(encode(tokenizer, before + text)))
    return next((tokens for tokens in spellings(tokenizer, text) if read(start + tokens) in wanted), usual)
