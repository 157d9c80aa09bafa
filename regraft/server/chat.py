"""POST /v1/chat/completions"""

import functools
import inspect
import json
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from fastapi import Request, Response
from transformers import PreTrainedTokenizerBase

from regraft.engine.request_builder import RequestBuilder
from regraft.server import generation
from regraft.server.errors import ApiError, json_response
from regraft.server.generation import Json, TokenNames, finite, token_text
from regraft.server.media import MediaReader
from regraft.server.protocol import ChatBody, Message, RefusalPart, TextPart
from regraft.server.service import Service
from regraft.text.results import Completion, Piece

# A client may set a template's variables, and not the template itself or how it is applied.
_NOT_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *("messages", "conversations", "processor_kwargs", "load_audio_from_video"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


async def complete_chat(service: Service, names: TokenNames, request: Request, body: ChatBody) -> Response:
    engine, adapter = service.engine, service.adapter_for(body.model)
    fields = generation.sampling_fields(body) | _chat_fields(body) | {"adapter": adapter}
    reader = MediaReader(service.settings, engine.processor)

    def read() -> list[Json]:
        knows_developer = "developer" in str(getattr(engine.tokenizer, "chat_template", ""))
        return [_message(each, reader, knows_developer) for each in body.messages]

    has_media = not all(isinstance(part, TextPart | RefusalPart) for each in body.messages for part in _parts(each))
    messages = await service.in_thread(read) if has_media else read()
    name_of = await service.in_thread(names.of, engine.tokenizer) if body.logprobs else None

    def build(builder: RequestBuilder) -> list[Any]:
        requests, _ = builder.chat(messages, **fields)
        messages.clear()  # frees the pictures
        return builder.in_pieces(requests) if body.stream else requests

    job, model = await service.run(request, build, bool(body.stream)), adapter or service.name
    if not body.stream:
        answer = functools.partial(_answer, model, await job.results(), name_of)
        return await service.in_thread(answer) if name_of else answer()

    def choices_of(position: int, piece: Piece) -> Iterator[Json]:
        delta = _in_openais_form(piece.delta or {}, numbered=True)
        if delta or name_of:
            yield {"index": position, "delta": delta, "logprobs": _logprobs(piece, name_of), "finish_reason": None}
        if piece.completion:
            yield {"index": position, "delta": {}, "logprobs": None, "finish_reason": _finish_reason(piece.completion)}

    head = generation.header("chatcmpl", "chat.completion.chunk", model)
    # The `openai` client needs the choices to begin in order, and with no log-probabilities.
    opening = {"delta": {"role": "assistant", "content": None if body.tools else ""}, "logprobs": None}
    first = [{"index": position, **opening, "finish_reason": None} for position in range(body.n or 1)]
    return generation.stream_of_choices(job, body, head, choices_of, first)


def _answer(model: str, completions: list[Completion], name_of: Callable[[int], bytes] | None) -> Response:
    choices = [_choice(at, each, name_of) for at, each in enumerate(completions)]
    head = generation.header("chatcmpl", "chat.completion", model)
    return json_response(head | {"choices": choices, "usage": generation.usage(completions)})


def _chat_fields(body: ChatBody) -> Json:
    if body.top_logprobs is not None and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.max_tokens and body.max_completion_tokens and body.max_tokens != body.max_completion_tokens:
        raise ApiError(400, "Give max_completion_tokens or max_tokens, and not both.", "max_tokens")
    variables: Json = dict(body.chat_template_kwargs or {})
    if reserved := _NOT_VARIABLES.intersection(variables):
        raise ApiError(400, f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    tools, choice = body.tools or [], body.tool_choice
    has_format = body.response_format is not None and body.response_format.type != "text"
    if choice in (None, "auto"):  # the model is left alone, unless something is promised of what it writes
        choice = "auto" if has_format or any(tool.function.strict for tool in tools) else None
    fields: Json = {
        "max_new_tokens": body.max_completion_tokens or body.max_tokens,
        "logprobs": body.logprobs,
        "top_logprobs": body.top_logprobs,
        "tools": [tool.model_dump(exclude_none=True) for tool in tools] or None,
        "tool_choice": choice if isinstance(choice, str | None) else choice.model_dump(),
        "parallel_tool_calls": body.parallel_tool_calls,
        "chat_template_kwargs": variables,
        "continue_final_message": bool(body.continue_final_message),
    }
    if choice not in (None, "auto", "none"):  # a response_format is for a reply with no call
        fields["json_schema"] = None
    return fields


def _parts(message: Message) -> list[Any]:
    return message.content if isinstance(message.content, list) else []


def _message(message: Message, reader: MediaReader, knows_developer: bool) -> Json:
    def read(part: Any) -> str | Json:
        if isinstance(part, TextPart):
            return part.text
        return part.refusal if isinstance(part, RefusalPart) else reader.read(part)

    parts = list(map(read, _parts(message)))
    content: Any = parts or (message.refusal if message.content is None else message.content)
    if parts and all(isinstance(part, str) for part in parts):  # most templates read only strings
        content = "\n".join(parts)  # type: ignore[arg-type]
    role = "system" if message.role == "developer" and not knows_developer else message.role
    return message.model_dump(exclude_none=True, exclude={"content"}) | {"role": role, "content": content}


def _choice(position: int, completion: Completion, name_of: Callable[[int], bytes] | None) -> Json:
    parts = _in_openais_form(completion.message or {}, numbered=False)
    message = {"role": "assistant", "content": None if "tool_calls" in parts else "", "refusal": None, **parts}
    logprobs = _logprobs(completion, name_of)
    return {"index": position, "message": message, "logprobs": logprobs, "finish_reason": _finish_reason(completion)}


def _in_openais_form(parts: Json, numbered: bool) -> Json:
    """A message or a delta. A tokenizer's own response template may name and shape the parts in other ways."""
    result = {"content": _text(parts["content"])} if parts.get("content") else {}
    if reasoning := next(filter(None, map(parts.get, _REASONING_KEYS)), None):
        result["reasoning_content"] = _text(reasoning)
    calls = [
        {
            **({"index": at} if numbered else {}),
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": function.get("name"), "arguments": _text(function.get("arguments", {}))},
        }
        for at, function in enumerate(call.get("function", call) for call in parts.get("tool_calls") or ())
    ]
    return result | {"tool_calls": calls} if calls else result


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _finish_reason(completion: Completion) -> str | None:
    has_calls = (completion.message or {}).get("tool_calls") and completion.finish_reason != "length"
    return "tool_calls" if has_calls else generation.finish_reason(completion)


def _logprobs(output: Completion | Piece, name_of: Callable[[int], bytes] | None) -> Json | None:
    if name_of is None or output.logprobs is None:
        return None

    def entry(token: int, logprob: float) -> Json:
        return {"token": token_text(name_of(token)), "logprob": finite(logprob), "bytes": list(name_of(token))}

    tops = output.top_logprobs or [{}] * len(output.token_ids)
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top.items()]}
        for token, logprob, top in zip(output.token_ids, output.logprobs, tops, strict=True)
    ]
    ended = output.completion if isinstance(output, Piece) else output
    return {"content": content[:-1] if ended and ended.finish_reason == "eos" else content, "refusal": None}
