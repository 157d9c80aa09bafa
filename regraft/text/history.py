"""Puts a conversation as OpenAI's API has it into the form that chat templates are written for."""

import contextlib
import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from regraft.text.reply_formats import CallSyntax, ReplyFormat
from regraft.text.templates import Message, is_given

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def for_template(messages: list[Message], format: ReplyFormat, parses_arguments: bool = True) -> list[Message]:
    results = [
        _of_assistant(each, format, parses_arguments) if each["role"] == "assistant" else each for each in messages
    ]
    results = [_with_joined_text(each) if each["role"] == "tool" else each for each in results]
    if format.calls and format.calls.between is None:
        results = _one_call_at_a_time(results)
    return _with_short_ids(results) if format.calls and format.calls.has_short_ids else results


def _with_joined_text(message: Message) -> Message:
    """Templates would print the parts of a tool's result as a Python list."""
    parts = message.get("content")
    if (
        isinstance(parts, list)
        and parts
        and all(isinstance(x, Mapping) and x.keys() == {"type", "text"} for x in parts)
    ):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    return message


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each call and then its result, for templates that read only a message's first call."""
    results, waiting = [], deque(messages)
    while waiting:
        calls = (message := waiting.popleft()).get("tool_calls")
        if not (isinstance(calls, list) and len(calls) > 1):
            results.append(message)
            continue
        answers, order = [], {call.get("id"): at for at, call in enumerate(calls) if call.get("id")}
        while waiting and waiting[0]["role"] == "tool":
            answers.append(waiting.popleft())
        by_call = defaultdict(list)
        for at, answer in enumerate(answers):
            by_call[order.get(answer.get("tool_call_id"), min(at, len(calls) - 1))].append(answer)
        for at, call in enumerate(calls):
            results += [
                ({"role": "assistant", "content": ""} if at else message) | {"tool_calls": [call]},
                *by_call[at],
            ]
    return results


def _of_assistant(message: Message, format: ReplyFormat, parses_arguments: bool) -> Message:
    # Templates ask whether a key is there, and print a missing content as "None".
    result = {
        "content": "",
        **{key: value for key, value in message.items() if isinstance(value, str) or is_given(value)},
    }
    if result.get("reasoning_content") and format.reasoning_key not in result:
        result[format.reasoning_key] = result.pop("reasoning_content")
    if not isinstance(calls := result.get("tool_calls"), list):
        return result
    if parses_arguments:
        result["tool_calls"] = calls = list(map(_with_parsed_arguments, calls))
    if format.calls and not format.reads_calls and isinstance(result["content"], str):
        result["content"] += _written(format.calls, calls)
        del result["tool_calls"]
    elif format.content_opener and result["content"]:  # gpt-oss has one place for the words before a call
        result.pop(format.reasoning_key, None)
    return result


def _with_parsed_arguments(call: Any) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and isinstance(text := function.get("arguments"), str):
        with contextlib.suppress(ValueError, RecursionError):  # a model has written it, so it need not be JSON
            return {**call, "function": {**function, "arguments": json.loads(text.strip() or "{}")}}
    return call


def _written(syntax: CallSyntax, calls: list[Any]) -> str:
    """The calls as the model writes them."""

    def text(function: Mapping[str, Any]) -> str:
        before, _, after = syntax.call.partition("ARGUMENTS")
        arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        return before.replace("NAME", function["name"]) + arguments + after

    texts = (text(call.get("function", call)) for call in calls)
    return syntax.lead + syntax.openers[0] + syntax.start + (syntax.between or "\n").join(texts) + syntax.end


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """A result that names no call answers the first that has no result yet."""

    def short(name: Any) -> str:
        return name if _SHORT_ID.fullmatch(str(name)) else hashlib.sha256(repr(name).encode()).hexdigest()[:9]

    results, unanswered = [], deque[str]()
    for at, message in enumerate(messages):
        if isinstance(calls := message.get("tool_calls"), list):
            calls = [{**call, "id": short(call.get("id") or (at, number))} for number, call in enumerate(calls)]
            message, unanswered = message | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif message["role"] == "tool":
            implied = unanswered.popleft() if unanswered else at
            message = message | {"tool_call_id": short(message.get("tool_call_id") or implied)}
        results.append(message)
    return results
