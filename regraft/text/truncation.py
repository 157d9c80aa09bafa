"""Tokenises texts and pairs, and cuts them as a tokenizer's `truncation` does.

The tokenizer itself is never asked to cut. A fast one keeps that as a setting, which would reach other threads' calls.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from regraft.errors import RequestError
from regraft.text.prompts import EMPTY, NO_TOKENIZER, Prompt, PromptReader, too_long, unencodable

Texts = tuple[str] | tuple[str, str]

_STRATEGIES = ("longest_first", "only_first", "only_second")


@dataclass(frozen=True)
class Truncation:
    """Which text is cut, at which end, and to how many tokens in all."""

    strategy: str
    side: str
    limit: int

    @classmethod
    def of(cls, given: Any, tokenizer: Any, limit: int) -> Self | None:
        """From a caller's `truncation`. None if nothing is to be cut."""
        if given is None or given is False or given == "do_not_truncate":
            return None
        if given is not True and given not in _STRATEGIES:
            raise RequestError(f"truncation must be True, False, {', '.join(map(repr, _STRATEGIES))}, not {given!r}.")
        return cls(_STRATEGIES[0] if given is True else given, getattr(tokenizer, "truncation_side", "right"), limit)

    def kept(self, first: int, second: int, special: int) -> tuple[int, int] | str:
        """How many tokens stay of two texts that are too long together, or the cause if they cannot be made to fit."""
        room = self.limit - special
        if self.strategy == "longest_first":
            shorter = min(first, second, room // 2)
            kept = (room - shorter, shorter) if first > second else (shorter, room - shorter)
        else:
            kept = (room - second, second) if self.strategy == "only_first" else (first, room - first)
        if kept[0] < min(first, 1) or kept[1] < min(second, 1):
            return f"truncation={self.strategy!r} cannot cut its {first + second + special} tokens to {self.limit}"
        return kept

    def dropped(self, places: Sequence[int], kept: int) -> Sequence[int]:
        return places[kept:] if self.side == "right" else places[: len(places) - kept]

    def refusal(self, length: int) -> str:
        return f"it has {length} tokens, and truncation cuts only text to {self.limit}; give text, or shorten it"


def limit_of(tokenizer: Any, max_length: int) -> int:
    return int(min(getattr(tokenizer, "model_max_length", max_length), max_length))


def is_pair(item: Any) -> bool:
    return isinstance(item, Mapping) and ("text" in item or "text_pair" in item)


@dataclass(frozen=True)
class TextReader:
    """Reads prompts as `reader` does, but cuts their texts and keeps the tokenizer's token types."""

    reader: PromptReader
    tokenizer: Any
    truncation: Truncation | None
    add_special_tokens: bool = True

    def read(self, prompts: Any, pairs: bool = False) -> list[Prompt | str]:
        """Each prompt, or in its place the cause of its being bad."""
        items = [prompts] if pairs and is_pair(prompts) else self.reader.split(prompts)[0]
        read: dict[int, Prompt | str] = {}
        texts: dict[int, dict[int, Texts]] = {1: {}, 2: {}}  # a tokenizer takes one kind at a time
        others = {}
        for index, item in enumerate(items):
            if isinstance(item, str) and item:
                texts[1][index] = (item,)
            elif pairs and isinstance(pair := _as_pair(item), str):
                read[index] = pair
            elif pairs and isinstance(pair, tuple):
                texts[len(pair)][index] = pair
            else:
                others[index] = item
        for kind in texts.values():
            read.update(zip(kind, self.encode(list(kind.values())), strict=True))
        # Numbers among the prompts must not be taken together for one prompt's ids.
        found = self.reader.read([*others.values(), [0]])[0] if others else []
        read.update(zip(others, map(self._unless_too_long, found), strict=False))
        return [read[index] for index in range(len(items))]

    def encode(self, batch: list[Texts]) -> list[Prompt | str]:
        """All are single texts, or all are pairs."""
        if self.tokenizer is None or not batch:
            return [NO_TOKENIZER] * len(batch)
        try:
            causes = [None if self.truncation else self._far_too_long(texts) for texts in batch]
            batch = [("",) * len(texts) if cause else texts for texts, cause in zip(batch, causes, strict=True)]  # type: ignore[misc]
            output = self.tokenizer(
                *map(list, zip(*batch, strict=True)),
                add_special_tokens=self.add_special_tokens,
                return_attention_mask=False,
                return_special_tokens_mask=True,
                verbose=False,
            )
            types = output.get("token_type_ids") or [[]] * len(batch)
            rows = zip(batch, output["input_ids"], types, output["special_tokens_mask"], strict=True)
            return [cause or self.reader.check(self._cut(*row)) for cause, row in zip(causes, rows, strict=True)]
        except Exception as error:
            if len(batch) > 1:
                return [self.encode([texts])[0] for texts in batch]
            return [unencodable("".join(batch[0]), error)]

    def count(self, text: str) -> int:
        """The tokens of a text, without special ones."""
        return len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _far_too_long(self, texts: Texts) -> str | None:
        return next(filter(None, (too_long(self.tokenizer, text, self.reader.max_length) for text in texts)), None)

    def _cut(self, texts: Texts, ids: list[int], types: list[int], special: list[int]) -> Prompt | str:
        if (truncation := self.truncation) and len(ids) > truncation.limit:
            places = [place for place, flag in enumerate(special) if not flag]
            first = self.count(texts[0]) if len(texts) > 1 else len(places)
            if isinstance(kept := truncation.kept(first, len(places) - first, len(ids) - len(places)), str):
                return kept
            dropped = {*truncation.dropped(places[:first], kept[0]), *truncation.dropped(places[first:], kept[1])}
            ids, types = ([x for place, x in enumerate(row) if place not in dropped] for row in (ids, types))
        counts = any(types) or (types and not self.reader.zeros_change_nothing("token_type_ids"))
        return Prompt(ids, token_types=types if counts else None) if ids else EMPTY

    def _unless_too_long(self, prompt: Prompt | str) -> Prompt | str:
        if self.truncation and isinstance(prompt, Prompt) and len(prompt) > self.truncation.limit:
            return self.truncation.refusal(len(prompt))
        return prompt


def _as_pair(item: Any) -> Texts | str | None:
    """The texts of a pair, or the cause if it is a bad one. None for any other kind of prompt."""
    form = 'a pair is {"text": ..., "text_pair": ...}'
    if isinstance(item, list | tuple) and item and all(isinstance(each, str) for each in item):
        return f"it is a {type(item).__name__} of texts; {form}"
    if not is_pair(item):
        return None
    if unknown := [str(name) for name in item if name not in ("text", "text_pair")]:
        return f"it has {', '.join(unknown)}; {form}"
    text, other = item.get("text"), item.get("text_pair")
    if not isinstance(text, str) or not isinstance(other, str | None):
        return f"{form}, with a string for each"
    if not (text or other):
        return EMPTY
    return (text,) if other is None else (text, other)
