"""What chat completions and completions have in common: sampling options, usage, tokens' names and event streams."""

import itertools
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from fastapi.responses import StreamingResponse

from regraft.sampling.vocabulary import Vocabulary
from regraft.server.driver import News
from regraft.server.errors import ApiError, as_json
from regraft.server.protocol import GenerationBody, SchemaFormat
from regraft.text.results import Completion, Piece

Json = dict[str, Any]
_UNLIKELY = -9999.0  # as OpenAI writes -inf
_AS_THEY_ARE = ("top_p", "top_k", "min_p", "seed", "ignore_eos", "repetition_penalty")
_OFF_AT_ZERO = ("presence_penalty", "frequency_penalty", "logit_bias")


def sampling_fields(body: GenerationBody) -> Json:
    """As in OpenAI's API, it samples unless the temperature is 0. What else is not given is the checkpoint's."""
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
    fields = {name: getattr(body, name) for name in _AS_THEY_ARE}
    fields |= {name: getattr(body, name) or None for name in _OFF_AT_ZERO}
    fields |= {"temperature": body.temperature, "do_sample": True, "num_return_sequences": body.n or 1}
    fields |= {"stop_strings": body.stop or None, "min_new_tokens": body.min_tokens}
    if isinstance(format := body.response_format, SchemaFormat):
        fields["json_schema"] = format.json_schema.definition or {}
    elif format and format.type == "json_object":
        fields["json_schema"] = {"type": "object"}
    if body.temperature == 0 and (body.n or 1) > 1:  # the engine would refuse to repeat itself
        fields |= {"temperature": 1.0, "top_k": 1, "num_beams": 1}
    elif body.temperature != 0 or "json_schema" in fields:  # a checkpoint's beams are for its greedy output
        fields["num_beams"] = 1
    return fields


def header(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def finish_reason(completion: Completion | None) -> str | None:
    return None if completion is None else "length" if completion.finish_reason == "length" else "stop"


def usage(completions: Sequence[Completion]) -> Json:
    """The samples of a prompt share it, and the first computes it."""
    firsts = {each.index: each for each in reversed(completions)}.values()
    given, new = sum(len(each.prompt_token_ids) for each in firsts), sum(len(each.token_ids) for each in completions)
    details = {"cached_tokens": sum(each.cached_tokens for each in firsts)}
    return {
        "prompt_tokens": given,
        "completion_tokens": new,
        "total_tokens": given + new,
        "prompt_tokens_details": details,
    }


def finite(logprob: float) -> float:
    return logprob if logprob > _UNLIKELY else _UNLIKELY


class TokenNames:
    """Each token's bytes, which are read again if the tokenizer changes."""

    def __init__(self) -> None:
        self._known: tuple[Any, int, list[bytes]] = None, 0, []

    def of(self, tokenizer: Any) -> Callable[[int], bytes]:
        if self._known[0] is not tokenizer or self._known[1] != len(tokenizer):
            tokens = Vocabulary(tokenizer, len(tokenizer)).tokens
            names = [text or str(tokenizer.convert_ids_to_tokens(at) or "").encode() for at, text in enumerate(tokens)]
            self._known = tokenizer, len(tokenizer), names
        names = self._known[2]
        return lambda token: names[token] if token < len(names) else b""


def token_text(name: bytes) -> str:
    """A part of a character is written as in OpenAI's API."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in name)


def joined(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]

    def chained(name: str) -> Any:
        return None if getattr(pieces[0], name) is None else [x for piece in pieces for x in getattr(piece, name)]

    delta: Json = {}
    for key, part in (item for piece in pieces for item in (piece.delta or {}).items()):
        delta[key] = delta[key] + part if key in delta else part
    text, completion = "".join(piece.text for piece in pieces), pieces[-1].completion
    return Piece(text, chained("token_ids"), completion, chained("logprobs"), chained("top_logprobs"), delta)


def event_stream(batches: AsyncIterator[Iterable[Json]]) -> StreamingResponse:
    """Server-sent events. An error that comes after the answer has begun is the last of them."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for events in batches:
                if text := "".join(f"data: {as_json(event)}\n\n" for event in events):
                    yield text
        except Exception as error:
            yield f"data: {as_json(ApiError.of(error).body())}\n\n"
        else:
            yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


def stream_of_choices(
    job: AsyncIterable[News],
    body: GenerationBody,
    head: Json,
    choices_of: Callable[[int, Piece], Iterable[Json]],
    first: Iterable[Json] = (),
) -> StreamingResponse:
    """A chunk for each of the `first` choices, and for each that `choices_of` makes of a position and its new piece."""
    wants_usage = bool(body.stream_options and body.stream_options.include_usage)
    head = head | {"usage": None} if wants_usage else head

    async def batches() -> AsyncIterator[Iterable[Json]]:
        ended: dict[int, Completion] = {}
        yield [head | {"choices": [choice]} for choice in first]
        async for news in job:
            by_position = itertools.groupby(sorted(news, key=lambda item: item[0]), lambda item: item[0])
            pieces = {position: joined([piece for _, piece in group]) for position, group in by_position}
            ended |= {position: piece.completion for position, piece in pieces.items() if piece.completion}
            yield [head | {"choices": [choice]} for item in pieces.items() for choice in choices_of(*item)]
        if wants_usage:
            yield [head | {"choices": [], "usage": usage([ended[position] for position in sorted(ended)])}]

    return event_stream(batches())
