"""Cuts the texts of `score`. A prompt and its continuation are a pair, as a tokenizer's `truncation` sees one."""

import dataclasses
from typing import Any

from regraft.text import joins
from regraft.text.prompts import Prompt, refuse, with_continuations
from regraft.text.truncation import TextReader, Truncation


def cut_to_fit(reader: TextReader, prompts: Any, continuations: Any, apart: bool) -> tuple[list, list | None, bool]:
    """The prompts, a continuation for each, and whether the call has one result. Whatever was cut is token ids.

    With `apart`, for an encoder-decoder, each text has the whole limit.
    """
    items, single = reader.reader.split(prompts)
    if continuations is None:
        read = reader.read(items)
        refuse({index: prompt for index, prompt in enumerate(read) if isinstance(prompt, str)})
        return [_ids_of(item, prompt) for item, prompt in zip(items, read, strict=True)], None, single
    items, ends, single = with_continuations(items, single, continuations)
    pairs = [_cut_pair(reader, item, end, apart) for item, end in zip(items, ends, strict=True)]
    refuse({index: pair for index, pair in enumerate(pairs) if isinstance(pair, str)})
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs], single


def _ids_of(item: Any, prompt: Prompt | str) -> Any:
    return prompt.token_ids if isinstance(item, str) and isinstance(prompt, Prompt) else item


def _limited(reader: TextReader, limit: int, **changes: Any) -> TextReader:
    assert reader.truncation is not None
    return dataclasses.replace(reader, truncation=Truncation("only_first", reader.truncation.side, limit), **changes)


def _cut_pair(reader: TextReader, item: Any, end: Any, apart: bool) -> tuple[Any, Any] | str:
    """A pair that is at fault in another way is passed on, for the request builder to refuse."""
    truncation, unlimited = reader.truncation, 1 << 62
    assert truncation is not None
    limit = truncation.limit if apart else unlimited
    prompt = _limited(reader, limit).read([item])[0]
    alone = Prompt([]) if isinstance(end, str | list) and not end else None
    alone = alone if alone is not None else _limited(reader, limit, add_special_tokens=False).read([end])[0]  # type: ignore[assignment]
    if apart or isinstance(prompt, str) or not isinstance(alone, Prompt):
        return _ids_of(item, prompt), _ids_of(end, alone)  # type: ignore[arg-type]
    before = item if isinstance(item, str) else prompt.token_ids
    targets = joins.continuation(reader.tokenizer, before, end) if isinstance(end, str) and end else alone.token_ids
    if targets is None or len(prompt) + len(targets) <= truncation.limit:
        return item, end
    first = reader.count(item) if isinstance(item, str) else len(prompt)
    if isinstance(kept := truncation.kept(first, len(targets), len(prompt) - first), str):
        return kept
    if (kept[0] < first and not isinstance(item, str)) or (kept[1] < len(targets) and not isinstance(end, str)):
        return truncation.refusal(len(prompt) + len(targets))
    targets = targets[: kept[1]] if truncation.side == "right" else targets[len(targets) - kept[1] :]
    return _ids_of(item, _limited(reader, truncation.limit - kept[1]).read([item])[0]), targets
