"""Parses a chat's output into a message, at once or piece by piece, with transformers' response parser."""

import contextlib
import dataclasses
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from regraft.text.detokenizer import tail_of
from regraft.text.prompts import Prompt
from regraft.text.reply_formats import ReplyFormat
from regraft.text.results import Completion, Piece

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]', re.DOTALL)
_NEXT_CALL = re.compile(r'[;,\s]*(?=\{\s*"(name|type)":)')
_SURPLUS = re.compile(r"[]}\s]*")
_KEYS_OF_A_CALL = {"arguments", "id", "name", "parameters", "type"}
_OPENER_OF = {"]": "[", "}": "{"}


@dataclass(frozen=True)
class ReplyRules:
    """What the replies of one call of `chat` have in common.

    Attributes:
        tools: As JSON schemas. With none, nothing is taken for a call unless the tokenizer's response template says so.
        most_calls: Those after so many are left out.
    """

    tokenizer: Any
    format: ReplyFormat
    tools: list[dict[str, Any]]
    most_calls: int | None = None

    @property
    def own_template(self) -> dict[str, Any] | None:
        return getattr(self.tokenizer, "response_template", None)

    def open_thinking(self, prompt: Prompt) -> str:
        """The marker of the thinking that a prompt has begun, if it has."""
        return self.format.open_thinking(prompt.reply or tail_of(self.tokenizer, prompt.token_ids))

    def special_markers(self, with_calls: bool) -> dict[int, str]:
        """The tokens that a parser must see, and that a completion's text leaves out."""
        tokenizer = self.tokenizer
        if self.own_template:
            added = getattr(tokenizer, "added_tokens_decoder", {})
            return {token: each.content for token, each in added.items() if each.special}
        found = {tokenizer.convert_tokens_to_ids(marker): marker for marker in self.format.markers(with_calls)}
        return {
            token: marker
            for token, marker in found.items()
            if token not in (None, tokenizer.unk_token_id) and not tokenizer.decode([token], skip_special_tokens=True)
        }


class Reply:
    """Reads one output of a chat.

    Args:
        text_of: The text of the output's first tokens, as its completion has it. None if that keeps special tokens.
        is_content: Whether a constraint makes all of the output its content.
    """

    def __init__(
        self, rules: ReplyRules, prompt: Prompt, text_of: Callable[[list[int]], str] | None, is_content: bool
    ) -> None:
        self._rules, self._prompt, self._text_of = rules, prompt, text_of
        self._template = None if is_content else rules.own_template or rules.format.response_template(bool(rules.tools))
        self._preview: _Preview | None = None
        self._sent: dict[str, list[str]] = {}

    def with_message(self, completion: Completion) -> Completion:
        if completion.message is not None:
            return completion
        message: dict[str, Any] = {"content": completion.text}
        if self._template and completion.token_ids:
            message = self._by_own_template(completion) if self._rules.own_template else self._parsed(completion)
        if "tool_calls" in message and self._rules.most_calls is not None:
            kept = message.pop("tool_calls")[: self._rules.most_calls]
            message |= {"tool_calls": kept} if kept else {"content": message.get("content") or completion.text}
        return dataclasses.replace(completion, message={"role": "assistant", **message})

    def with_delta(self, piece: Piece) -> Piece:
        """For each piece of a stream, in order."""
        if piece.completion is not None:
            completion = self.with_message(piece.completion)
            rest = {key: self._unsent(key, value) for key, value in (completion.message or {}).items() if key != "role"}
            return dataclasses.replace(piece, completion=completion, delta={k: v for k, v in rest.items() if v})
        delta = {"content": piece.text}
        if self._template:
            self._preview = self._preview or _Preview(self._template, self._parser, self._marking(True))
            delta = self._preview.delta(piece)
        for key, text in delta.items():
            self._sent.setdefault(key, []).append(text)
        return dataclasses.replace(piece, delta=delta)

    def _unsent(self, key: str, value: Any) -> Any:
        return value.removeprefix("".join(self._sent.get(key, ()))) if isinstance(value, str) else value

    def _marking(self, with_calls: bool) -> "_Marking":
        markers = self._rules.special_markers(with_calls and bool(self._rules.tools)) if self._text_of else {}
        return _Marking(markers, self._text_of)

    def _parser(self, template: dict[str, Any]) -> Any:
        rules, prompt = self._rules, self._prompt
        prefix = prompt.token_ids if rules.own_template else rules.open_thinking(prompt)
        return rules.tokenizer.get_response_parser(template, prefix=prefix, tools=rules.tools)

    def _by_own_template(self, completion: Completion) -> dict[str, Any]:
        response: list[int] | str = completion.token_ids
        if completion.finish_reason == "stop":  # the tokens run on into the stop string
            response = self._marking(True).text(completion.text, completion.token_ids)
        rules, own = self._rules, self._template or {}
        parse = partial(rules.tokenizer.parse_response, response, prefix=self._prompt.token_ids, tools=rules.tools)
        with contextlib.suppress(Exception):  # a template may fail in any way
            return parse(own)
        # A model can write a malformed tool call, or be cut off inside one. Its text is then content.
        with contextlib.suppress(Exception):
            fields = dict(own["fields"])
            calls = fields.pop("tool_calls")
            message = parse(own | {"fields": fields})
            if self._text_of and isinstance(content := message.get("content"), str):
                message["content"] = self._without_markers(content, calls)
            return message
        return {"content": completion.text}

    def _without_markers(self, content: str, field: dict[str, Any]) -> str:
        """Less the special tokens that a template's field names, except in what a stream has already sent."""
        named = repr(field).replace("\\", "")  # a pattern escapes its markers
        rest = self._unsent("content", content)
        sent = content.removesuffix(rest)
        for marker in self._rules.special_markers(True).values():
            if marker in named:
                rest = rest.replace(marker, "")
        return sent + rest

    def _parsed(self, completion: Completion) -> dict[str, Any]:
        def parts(with_calls: bool) -> dict[str, Any]:
            if (template := self._rules.format.response_template(with_calls)) is None:
                return {"content": completion.text}
            parser = self._parser(template)
            parser.feed(self._marking(with_calls).text(completion.text, completion.token_ids))
            return {"content": "", **parser.finalize()[0]}

        try:
            message, calls = parts(bool(self._rules.tools)), []
            for region in message.pop("tool_calls", ()):
                for each in _calls_in(region, self._rules.format):
                    if isinstance(each, str):
                        message["content"] += each
                    else:
                        calls.append(each)
        except (ValueError, LookupError, TypeError, RecursionError):  # a call is malformed, or is cut off
            return parts(False)
        return message | {"tool_calls": calls} if calls else message


def _calls_in(region: Any, format: ReplyFormat) -> Iterator[dict[str, Any] | str]:
    """The calls of one parsed region, and any words after them. Raises if it holds something else."""
    values, words = _values_in(region) if isinstance(region, str) else ([region], "")
    for call in (call for value in values for call in (value if isinstance(value, list) else [value])):
        function = call["function"] if "function" in call else call  # noqa: SIM401  it may be of any type
        name = function["name"]
        arguments = function.get("arguments", function.get("parameters")) or {}
        (arguments,), more = _values_in(arguments) if isinstance(arguments, str) else ([arguments], "")
        if not (isinstance(name, str) and isinstance(arguments, dict) and function.keys() <= _KEYS_OF_A_CALL):
            raise TypeError("it is not a call")
        if "" in arguments and format.calls and format.calls.has_xml_arguments:
            raise ValueError("it has text that is no parameter")
        json.dumps(arguments, allow_nan=False)
        yield {"type": "function", "function": {"name": name.strip(), "arguments": arguments}}
        yield more
    yield words


def _values_in(text: str) -> tuple[list[Any], str]:
    """The JSON that a text starts with, any calls that follow it, and the rest."""
    value, end = _mended(text, 0)
    values = [value]
    while between := _NEXT_CALL.match(text, end):
        value, end = _mended(text, between.end())
        values.append(value)
    return values, text[end:]


def _mended(text: str, start: int) -> tuple[Any, int]:
    """The JSON at this place, and where it ends. Small models often close one bracket too many."""
    kept, open_brackets = list[str](), list[str]()
    for match in _STRING_OR_BRACKET.finditer(text, start):
        if match[0] in "[{":
            open_brackets.append(match[0])
        elif match[0] in _OPENER_OF and open_brackets[-1:] == [_OPENER_OF[match[0]]]:
            open_brackets.pop()
            if not open_brackets:
                surplus: Any = _SURPLUS.match(text, match.end())
                return json.loads("".join([*kept, text[start : match.end()]])), surplus.end()
        elif match[0] in _OPENER_OF:
            kept.append(text[start : match.start()])
            start = match.end()
    raise ValueError("the JSON is cut off")


class _Marking:
    """Puts special tokens back into a growing text. So stop strings, and all else of decoding, apply as in the text."""

    def __init__(self, markers: dict[int, str], text_of: Callable[[list[int]], str] | None) -> None:
        self._markers, self._text_of = markers, text_of
        self._tokens, self._length = list[int](), 0
        self._waiting = deque[tuple[int, str]]()  # markers, each with its place in the text

    def text(self, more_text: str, more_tokens: Sequence[int]) -> str:
        for token in more_tokens:
            if token in self._markers and self._text_of:
                self._waiting.append((len(self._text_of(self._tokens)), self._markers[token]))
            self._tokens.append(token)
        parts, start = [], 0
        while self._waiting and (end := self._waiting[0][0] - self._length) <= len(more_text):
            parts += [more_text[start : max(end, start)], self._waiting.popleft()[1]]
            start = max(end, start)
        self._length += len(more_text)
        return "".join([*parts, more_text[start:]])


class _Preview:
    """The text that a message's parts are sure to start with. It ends at a tool call, which may not parse."""

    def __init__(self, template: dict[str, Any], parser: Callable[[dict[str, Any]], Any], marking: _Marking) -> None:
        self._fields, self._marking = template["fields"], marking
        self._opened, self._space = set[str](), None  # a stripped field's white space, once it has had other text
        self._parser, self._events = None, []
        with contextlib.suppress(Exception):
            self._parser = parser(template)
            self._events = self._parser.initial_events

    def delta(self, piece: Piece) -> dict[str, str]:
        events, self._events, delta = self._events, [], dict[str, str]()
        try:
            events = events + self._parser.feed(self._marking.text(piece.text, piece.token_ids)) if self._parser else []
        except Exception:
            self._parser, events = None, []
        for event in events:
            name, field, text = event["field"], self._fields[event["field"]], ""
            if event["type"] == "region_open":
                is_text = field.get("content", "text") == "text" and "transform" not in field
                if not is_text or ("join" not in field and (name in self._opened or field.get("repeats"))):
                    self._parser = None
                    break
                text, self._space = field["join"] if name in self._opened else "", None
                self._opened.add(name)
            elif event["type"] == "region_chunk":
                strips = field.get("content_args", {}).get("strip", True)
                text = self._stripped(event["text"]) if strips else event["text"]
            if text:
                delta[name] = delta.get(name, "") + text
        return delta

    def _stripped(self, chunk: str) -> str:
        text = chunk.lstrip() if self._space is None else self._space + chunk
        if text:
            self._space = text[len(text.rstrip()) :]  # type: ignore[assignment]
        return text.rstrip()
