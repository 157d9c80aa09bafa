"""Brings a conversation to where its reply's content starts, so that a constraint applies to the content."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from regraft.sampling.constraints import Constraint
from regraft.text import joins
from regraft.text.detokenizer import tail_of
from regraft.text.prompts import Prompt
from regraft.text.reply_formats import THINKING, ReplyFormat

# For a tokenizer with no response template: a tag such as <think>, [/THINK] or <|begin_of_thought|>, or a channel.
# DeepSeek's control tokens have the full-width bar, U+FF5C.
_THINKING_MARKER = re.compile(
    r"(?P<left>[<\[◁][|\uff5c]?)(?P<name>/?[\w:▁]*(?:think|reasoning|thought)[\w▁]*)(?P<right>[|\uff5c]?[>\]▷])"
    r"|(?P<harmony><\|channel\|>analysis<\|message\|>)|(?P<channel><\|channel>thought)",
    re.IGNORECASE,
)
_NOT_AN_OPENER = re.compile(r"^(/|end|stop|no)|[_▁](end|stop|off)$", re.IGNORECASE)
_START = re.compile("start|begin", re.IGNORECASE)
_CONTROL_TOKEN = re.compile(r"<[|\uff5c][^<>]+>|<[^<>]+[|\uff5c]>")
# Formats in which the content has an opener of its own.
_THEN = {"<|END_THINKING|>": "<|START_RESPONSE|>", "<|end_of_thought|>": "\n\n<|begin_of_solution|>"}


def at_content(tokenizer: Any, prompt: Prompt, constraint: Constraint, format: ReplyFormat) -> Prompt | str:
    """The prompt with any open thinking closed, as templates do when thinking is off, and the content opened."""
    calls = constraint.calls
    if (calls.is_optional and not constraint.holds_content) if calls else not is_all_content(tokenizer, constraint):
        return prompt
    tail = tail_of(tokenizer, prompt.token_ids)
    fields = _fields(tokenizer)
    current = _open_field(tokenizer, prompt.token_ids) if fields else None
    if current == "content":
        return prompt
    closer = _first(fields[current].get("close")) if current else None
    opener = _first(fields.get("content", {}).get("open")) or ""
    if closer is None and (marker := _open_thinking(prompt.reply, tail)):
        closer, current = _closer(marker), f"thinking, after {marker[0]}"
        if closer and not opener and not constraint.spells(closer):
            opener = _THEN.get(closer, "")
    if closer is None and not fields and prompt.turn == "new":
        opener = format.content_opener
    if calls:  # their grammar has the opener
        opener = ""
    if closer is None and current:
        return f"it ends inside the reply's {current}, so constrained output would not be its content; turn that off"
    text = ""
    if closer is not None and not constraint.spells(closer):
        on_own_line = tail.endswith("\n") and not closer.endswith("\n") and not _CONTROL_TOKEN.match(closer)
        text = f"\n{closer}\n\n" if on_own_line else closer
    if not (text := text + opener):
        return prompt
    tokens = joins.continuation(tokenizer, prompt.token_ids, text) or joins.encode(tokenizer, text)
    return dataclasses.replace(prompt, token_ids=prompt.token_ids + tokens, reply=prompt.reply and prompt.reply + text)


def _open_thinking(reply: str | None, tail: str) -> re.Match[str] | None:
    """The marker that opens the thinking in which a reply ends. If its start is unknown, only the very end counts."""
    text = tail if reply is None else reply
    markers = list(_THINKING_MARKER.finditer(text))
    if not markers or _NOT_AN_OPENER.search(markers[-1]["name"] or ""):
        return None
    rest = text[markers[-1].end() :]
    return None if _CONTROL_TOKEN.search(rest) or (reply is None and rest.strip()) else markers[-1]


def _closer(marker: re.Match[str]) -> str | None:
    if marker["harmony"]:
        return "<|end|><|start|>assistant<|channel|>final<|message|>"
    if marker["channel"]:
        return "<channel|>"
    if start := _START.search(marker["name"]):
        return marker[0].replace(start[0], "END" if start[0].isupper() else "end", 1)
    # Control tokens such as <|think|> follow no one rule.
    return f"{marker['left']}/{marker['name']}{marker['right']}" if len(marker["left"]) == 1 else None


def is_all_content(tokenizer: Any, constraint: Constraint) -> bool:
    """False for calls, and for a regular expression that holds the markers of a reply's parts and so lays them out."""
    if constraint.calls:
        return False
    markers = (field.get(side) for field in _fields(tokenizer).values() for side in ("open", "close"))
    known = (marker for pair in THINKING for marker in pair)
    return not any(map(constraint.spells, [*known, *(each for marker in markers for each in _literals(marker))]))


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
    except Exception:  # an earlier part is malformed, and `Reply` will take the whole output for content
        return None
    current = None
    for event in events:
        if event["type"] in ("region_open", "region_close"):
            current = event["field"] if event["type"] == "region_open" else None
    return current
