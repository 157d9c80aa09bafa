"""Renders a conversation with a chat template, and notices what the template leaves out.

A template passes over whatever it was not written for, without complaint. So a part of the input counts as used only
if the rendering shows it, or changes without it.
"""

import contextlib
import datetime
import enum
import functools
import inspect
import numbers
import re
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from regraft.adapter.checkpoint.tokenizer import chat_token_ids, has_template_text, template_text
from regraft.text.prompts import too_long

Message = dict[str, Any]

# Labels and earlier reasoning, which the formats of messages carry whether or not a model reads them.
_MAY_GO_UNUSED = ("role", "content", "metadata", "reasoning", "reasoning_content", "reasoning_details", "thinking")
_LABELS = (str, numbers.Number, np.generic, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, enum.Enum)
_OTHER_TEXT = "Another text."
_MARK = re.compile(r"TextOf(\d+)Part\w+?Ends")
_THINKS = re.compile("think|thought|reasoning|analysis", re.IGNORECASE)


class LostInputError(Exception):
    """The template would leave out a part of the input. Its message is the cause."""


class TooLongError(Exception):
    """The rendering is far over the limit. Its message is the cause."""


class Template:
    """A tokenizer's template, with the arguments for one conversation.

    Attributes:
        reply: After `fitted`, the end of the text from where the reply's turn starts, if that can be told.
    """

    def __init__(self, tokenizer: Any, arguments: dict[str, Any], max_length: int | None) -> None:
        self._tokenizer, self._arguments, self._max_length = tokenizer, arguments, max_length
        self.reply: str | None = None

    def text(self, messages: list[Message], without: str | None = None) -> str:
        arguments = {name: value for name, value in self._arguments.items() if name != without}
        if not has_template_text(self._tokenizer):
            return self._tokenizer.decode(self._tokenizer.apply_chat_template(messages, **arguments, return_dict=False))
        arguments.pop("sanitize_control_tokens", None)  # it applies only to tokenising
        return self._tokenizer.apply_chat_template(messages, **arguments, tokenize=False)

    def token_ids(self, messages: list[Message], text: str) -> list[int]:
        return chat_token_ids(self._tokenizer, messages, text, self._arguments)

    def source(self) -> str:
        return template_text(self._tokenizer, self._arguments.get("chat_template"), self._arguments.get("tools"))

    def is_own_argument(self, name: str) -> bool:
        """Whether `apply_chat_template` itself reads it, so that it is no variable of the template."""
        return name in _parameters_of(getattr(method := self._tokenizer.apply_chat_template, "__func__", method))

    def fitted(self, messages: list[Message]) -> tuple[list[Message], str]:
        """The messages in a form that the template renders in full, and their text.

        The template of a model for pictures often reads only lists of parts, so a string may become one text part.
        """
        try:
            return messages, self._complete_text(messages)
        except TooLongError:
            raise
        except Exception as error:
            in_parts = [_in_parts(message) for message in messages]
            try:
                return in_parts, self._complete_text(in_parts)
            except TooLongError:
                raise
            except Exception:
                raise error from None

    def require_used(self, messages: list[Message], text: str) -> None:
        """Raises LostInputError for an argument, or a key of a message, that has no effect."""
        for name, value in self._arguments.items():
            if self._may_be_lost(name, value) and self._is_same(text, messages, without=name):
                what = name if name == "tools" else f"chat_template_kwargs[{name!r}]"
                raise LostInputError(f"the chat template ignores {what}; leave it out, or use a model that takes it")
        for at, message in enumerate(messages):
            for key in (key for key, value in message.items() if key not in _MAY_GO_UNUSED and _holds_data(value)):
                rest = {name: value for name, value in message.items() if name != key}
                if self._is_same(text, [*messages[:at], rest, *messages[at + 1 :]]):
                    raise LostInputError(f"the chat template ignores {key!r} in message {at}; leave it out")

    def _may_be_lost(self, name: str, value: Any) -> bool:
        if name in ("tools", "documents"):
            return bool(value)
        if value is None or self.is_own_argument(name):
            return False
        # A variable that the template knows may rightly make no difference, as at its default value.
        source = self.source()
        if name in ("enable_thinking", "thinking") and value is False and has_template_text(self._tokenizer):
            formats = f"{source} {getattr(self._tokenizer, 'response_template', None)}"
            if not _THINKS.search(formats):  # it asks for what happens anyway
                return False
        return not re.search(rf"\b{re.escape(name)}\b", source)

    def _complete_text(self, messages: list[Message]) -> str:
        text, marked = self.text(messages), ""
        if cause := too_long(self._tokenizer, text, self._max_length):
            raise TooLongError(cause)
        with contextlib.suppress(Exception):  # one more rendering vouches for most texts, however many there are
            marked = self.text([_with_marks(at, message) for at, message in enumerate(messages)])
        marks = list(_MARK.finditer(marked))
        shown = {mark[0] for mark in marks}
        for at, message in enumerate(messages):
            content = message.get("content")
            # Many templates have no place for words beside a call, and a tool's result may be printed as it is.
            if message.get("tool_calls") or not isinstance(content, str | list):
                continue
            if isinstance(content, list) and message["role"] != "tool":
                self._require_parts(messages, at, text)
            for part, own in _texts(content):
                if not own.strip() or _mark(at, part) in shown:
                    continue
                if self._is_same(text, [*messages[:at], _with_text(message, part, _OTHER_TEXT), *messages[at + 1 :]]):
                    role = message["role"]
                    raise LostInputError(f"the chat template ignores text in message {at}, of the role {role!r}")
        self.reply = self._reply(messages, marked, marks)
        return text

    def _reply(self, messages: list[Message], marked: str, marks: list[re.Match[str]]) -> str | None:
        """What earlier messages say is left out, as they may well mention the markers of a reply."""
        continued = messages[-1:] if self._arguments["continue_final_message"] else []
        earlier = [mark for mark in marks if int(mark[1]) < len(messages) - len(continued)]
        if not earlier:
            return None
        opening = marked[earlier[-1].end() :]
        if end := self._tokenizer.eos_token:
            opening = opening.rpartition(end)[2]
        return _MARK.split(opening)[0] + all_text(continued)

    def _require_parts(self, messages: list[Message], at: int, text: str) -> None:
        content = messages[at]["content"]
        if _texts(content) and str(content) in text:
            raise LostInputError(f"the chat template reads only strings, and message {at} has a list as its content")
        for position, part in enumerate(content):
            if isinstance(part, Mapping) and "text" not in part and part.get("type") not in _MAY_GO_UNUSED:
                rest = messages[at] | {"content": content[:position] + content[position + 1 :]}
                if self._is_same(text, [*messages[:at], rest, *messages[at + 1 :]]):
                    raise LostInputError(
                        f"the chat template ignores a part of type {part.get('type')!r} in message {at}"
                    )

    def _is_same(self, text: str, messages: list[Message], without: str | None = None) -> bool:
        try:
            return self.text(messages, without) == text
        except Exception:  # so the template reads what was taken away
            return False


@functools.lru_cache(8)
def _parameters_of(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _mark(at: int, part: int | None) -> str:
    return f"TextOf{at}Part{part}Ends"


def _with_marks(at: int, message: Message) -> Message:
    for part, _ in _texts(message.get("content")):
        message = _with_text(message, part, _mark(at, part))
    return message


def _with_text(message: Message, part: int | None, text: str) -> Message:
    if part is None:
        return message | {"content": text}
    parts = list(message["content"])
    parts[part] = {**parts[part], "text": text} if isinstance(parts[part], Mapping) else text
    return message | {"content": parts}


def _texts(content: Any) -> list[tuple[int | None, str]]:
    """Each text of a content, with the position of its part."""
    if not isinstance(content, list):
        return [(None, content)] if isinstance(content, str) else []
    texts = [(at, part.get("text") if isinstance(part, Mapping) else part) for at, part in enumerate(content)]
    return [(at, text) for at, text in texts if isinstance(text, str)]


def with_texts(messages: list[Message], old: str, new: str) -> list[Message]:
    """The messages with `old` replaced in each of their texts."""
    results = list(messages)
    for at, message in enumerate(messages):
        for part, text in _texts(message.get("content")):
            results[at] = _with_text(results[at], part, text.replace(old, new))
    return results


def all_text(messages: list[Message]) -> str:
    return "\n".join(text for message in messages for _, text in _texts(message.get("content")))


def is_given(value: Any) -> bool:
    """False for what stands in a table's column where a row has nothing."""
    if isinstance(value, float):
        return value == value
    try:
        return len(value) > 0
    except TypeError:
        return value is not None


def _holds_data(value: Any) -> bool:
    return is_given(value) and not isinstance(value, _LABELS)
