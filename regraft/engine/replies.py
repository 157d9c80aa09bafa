"""Brings a conversation to where its reply's content starts, so that a constraint applies to the content."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from regraft.engine import joins
from regraft.engine.prompts import Prompt
from regraft.engine.structured import Constraint
from regraft.engine.text import decode

_TAIL = 32  # tokens
# For a tokenizer with no response template: a tag such as <think> or [THINK] at the end of the prompt.
_OPEN_THINKING = re.compile(r"([<\[])([\w:]*(?:think|reasoning|thought)\w*[>\]])\s*$", re.IGNORECASE)


def at_content(tokenizer: Any, prompt: Prompt, constraint: Constraint) -> Prompt | str:
    """The prompt with any open thinking closed, as templates do when thinking is off, and the content opened."""
    if not is_all_content(tokenizer, constraint):
        return prompt
    tail = decode(tokenizer, prompt.token_ids[-_TAIL:], skip_special_tokens=False)
    fields = _fields(tokenizer)
    current = _open_field(tokenizer, prompt.token_ids) if fields else None
    if current == "content":
        return prompt
    closer = _first(fields[current].get("close")) if current else None
    if closer is None and (tag := _OPEN_THINKING.search(tail)):
        closer = f"{tag[1]}/{tag[2]}"
    if closer is None and current:
        return f"it ends inside the reply's {current}, so constrained output would not be its content; turn that off"
    text = ""
    if closer is not None and not constraint.spells(closer):
        text = f"\n{closer}\n\n" if tail.endswith("\n") and not closer.endswith("\n") else closer
    if not (text := text + (_first(fields.get("content", {}).get("open")) or "")):
        return prompt
    tokens = joins.continuation(tokenizer, prompt.token_ids, text) or joins.encode(tokenizer, text)
    return dataclasses.replace(prompt, token_ids=prompt.token_ids + tokens)


def is_all_content(tokenizer: Any, constraint: Constraint) -> bool:
    """False for a regular expression that holds the markers of a reply's parts, and so lays them out itself."""
    markers = (field.get(side) for field in _fields(tokenizer).values() for side in ("open", "close"))
    return not any(constraint.spells(each) for marker in markers for each in _literals(marker))


def _fields(tokenizer: Any) -> Mapping[str, Any]:
    return (getattr(tokenizer, "response_template", None) or {}).get("fields", {})


def _literals(marker: str | list[str] | None) -> list[str]:
    return [marker] if isinstance(marker, str) else marker or []


def _first(marker: str | list[str] | None) -> str | None:
    return next(iter(_literals(marker)), None)


def _open_field(tokenizer: Any, token_ids: list[int]) -> str | None:
    """The part of the reply that the prompt ends in, if it has begun one."""
    try:
        events = tokenizer.get_response_parser(prefix=token_ids).initial_events
    except Exception:  # an earlier part is malformed, and `with_message` will take the whole output for content
        return None
    current = None
    for event in events:
        if event["type"] in ("region_open", "region_close"):
            current = event["field"] if event["type"] == "region_open" else None
    return current
