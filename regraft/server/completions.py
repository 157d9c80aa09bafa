"""POST /v1/completions"""

import codecs
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from fastapi import Request, Response

from regraft.engine.request_builder import RequestBuilder
from regraft.server import generation
from regraft.server.driver import News
from regraft.server.errors import ApiError, json_response
from regraft.server.generation import Json, TokenNames, finite, token_text
from regraft.server.protocol import CompletionBody, as_list
from regraft.server.service import Service
from regraft.server.settings import MAX_OUTPUTS
from regraft.text.detokenizer import decode
from regraft.text.results import Completion, Piece, Score


async def complete(service: Service, names: TokenNames, request: Request, body: CompletionBody) -> Response:
    engine, adapter, prompts, count = service.engine, service.adapter_for(body.model), as_list(body.prompt), body.n or 1
    if body.best_of not in (None, count):
        raise ApiError(400, "best_of is supported only if it equals n.", "best_of", "unsupported_parameter")
    if len(prompts) * count > MAX_OUTPUTS:
        raise ApiError(400, f"The prompts times n can be at most {MAX_OUTPUTS:,}. Split the request.", "n")
    fields: Json = generation.sampling_fields(body) | {"adapter": adapter}
    fields |= {"max_new_tokens": body.max_tokens, "logprobs": body.logprobs is not None, "top_logprobs": body.logprobs}
    name_of = None if body.logprobs is None else await service.in_thread(names.of, engine.tokenizer)
    echoes: list[Completion] = []  # each prompt, in the form of an output

    def build_scores(builder: RequestBuilder) -> list[Any]:
        requests, _ = builder.score(prompts, adapter=adapter, top_logprobs=body.logprobs)
        for at, (given, each) in enumerate(zip(prompts, requests, strict=True)):
            ids = each.prompt.token_ids + each.targets
            text = given if isinstance(given, str) else decode(engine.tokenizer, ids, skip_special_tokens=False)
            echoes.append(Completion(at, ids, [], text, "length"))
        return requests if name_of and body.echo else []

    def build(builder: RequestBuilder) -> list[Any]:
        requests, _ = builder.generate(prompts, **fields)
        return builder.in_pieces(requests) if body.stream else requests

    # The prompts are scored first, which leaves them in the prefix cache.
    scores = await (await service.run(request, build_scores)).results() if body.echo or body.max_tokens == 0 else []
    writers = [
        _ChoiceWriter(at, name_of, echoes[at // count] if body.echo else None, scores[at // count] if scores else None)
        for at in range(len(prompts) * count)
    ]
    head = generation.header("cmpl", "text_completion", adapter or service.name)
    job = await service.run(request, build, bool(body.stream)) if body.max_tokens != 0 else None
    empty = [Completion(each.index, each.prompt_token_ids, [], "", "length") for each in echoes for _ in range(count)]

    async def no_output() -> AsyncIterator[News]:
        yield [(at, Piece("", [], each)) for at, each in enumerate(empty)]

    if body.stream:
        return generation.stream_of_choices(job or no_output(), body, head, lambda at, x: [writers[at].choice(x)])
    completions = await job.results() if job else empty

    def answer() -> Response:
        choices = [writer.choice(each) for writer, each in zip(writers, completions, strict=True)]
        return json_response(head | {"choices": choices, "usage": generation.usage(completions)})

    return await service.in_thread(answer) if name_of else answer()


class _ChoiceWriter:
    """Writes one choice, at once or piece by piece, with any echo of the prompt at its start."""

    def __init__(
        self, position: int, name_of: Callable[[int], bytes] | None, echo: Completion | None, score: Score | None
    ) -> None:
        self._position, self._name_of, self._echo, self._score = position, name_of, echo, score
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def choice(self, output: Completion | Piece) -> Json:
        echo, self._echo = self._echo, None
        rows = list(_rows(output.token_ids, output.logprobs, output.top_logprobs)) if self._name_of else []
        offsets = self._offsets_in(echo) if echo and self._score else []
        offsets += [self._advance(len(self._text_of(token))) for token, _, _ in rows]
        if echo and (score := self._score):
            first = echo.prompt_token_ids[0], None, dict[int, float]()  # nothing predicts it
            rows = [first, *_rows(score.token_ids, score.logprobs, score.top_logprobs), *rows]
        return {
            "index": self._position,
            "text": (echo.text if echo else "") + output.text,
            "logprobs": _table(rows, self._name_of) | {"text_offset": offsets} if self._name_of else None,
            "finish_reason": generation.finish_reason(output.completion if isinstance(output, Piece) else output),
        }

    def _offsets_in(self, echo: Completion) -> list[int]:
        """What the tokenizer has added to the text, such as BOS or a first space, takes no room."""
        offsets = []
        for text in map(self._text_of, echo.prompt_token_ids):
            found = (each for each in (text, text.removeprefix(" ")) if echo.text.startswith(each, self._offset))
            offsets.append(self._advance(len(next(found, ""))))
        self._offset = len(echo.text)
        return offsets

    def _text_of(self, token: int) -> str:
        return self._characters.decode(self._name_of(token)) if self._name_of else ""

    def _advance(self, length: int) -> int:
        """Returns the offset before."""
        self._offset += length
        return self._offset - length


def _table(rows: list[tuple[int, Any, dict[int, float]]], name_of: Callable[[int], bytes]) -> Json:
    table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
    for token, logprob, top in rows:
        likeliest: dict[str, float] = {}
        for each, value in (*top.items(), (token, logprob)) if logprob is not None else ():
            likeliest.setdefault(token_text(name_of(each)), finite(value))
        table["tokens"].append(token_text(name_of(token)))
        table["token_logprobs"].append(None if logprob is None else finite(logprob))
        table["top_logprobs"].append(likeliest or None)
    return table


def _rows(
    tokens: Sequence[int], logprobs: Sequence[float] | None, tops: Sequence[dict[int, float]] | None
) -> Iterator[tuple[int, Any, dict[int, float]]]:
    return zip(tokens, logprobs or [], tops or [{}] * len(tokens), strict=True)
