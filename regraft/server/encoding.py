"""POST /v1/embeddings and POST /v1/rerank"""

import base64
import itertools
from collections.abc import Callable
from typing import Any

import torch
from fastapi import Response
from torch import Tensor
from torch.nn import functional

from regraft.engine.engine import Engine
from regraft.errors import RequestError
from regraft.server.errors import ApiError, json_response
from regraft.server.protocol import EmbeddingBody, RerankBody, as_list
from regraft.server.service import Service

_PART = 2048  # tokens, about. Between two parts, other requests get their turn and a hang-up is noticed
_USUAL_TOKEN = 4  # characters
_LONGEST_TOKEN = 32  # characters, about


async def embed(service: Service, body: EmbeddingBody) -> Response:
    service.adapter_for(body.model, may_be_adapter=False)
    engine, inputs, pooling = service.engine, as_list(body.input), service.settings.pooling

    def vectors_of(part: list[Any]) -> Tensor:
        how: dict[str, Any] = {"pooling": pooling, "normalize": True} if pooling else {}
        vectors = engine.embed(part, **how, progress=False)
        if body.dimensions is None:
            return vectors
        if body.dimensions > vectors.shape[1]:
            raise ApiError(400, f"dimensions can be at most {vectors.shape[1]} for this model.", "dimensions")
        return functional.normalize(vectors[:, : body.dimensions], dim=1)

    def written(vector: Tensor) -> Any:
        is_text = body.encoding_format == "base64"
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode() if is_text else vector.tolist()

    def answer(vectors: Tensor) -> Response:
        data = [{"object": "embedding", "index": at, "embedding": written(each)} for at, each in enumerate(vectors)]
        tokens = sum(_count_tokens(engine, each) if isinstance(each, str) else len(each) for each in inputs)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": service.name, "usage": usage})

    return await service.in_thread(answer, await _in_parts(service, vectors_of, inputs))


async def rerank(service: Service, body: RerankBody) -> Response:
    service.adapter_for(body.model, may_be_adapter=False)
    engine, texts = service.engine, [each if isinstance(each, str) else each.text for each in body.documents]

    def scores_of(part: list[str]) -> Tensor:
        pairs = [{"text": body.query, "text_pair": text} for text in part]
        logits = engine.classify(pairs, truncation=body.truncation or None, progress=False)
        if not isinstance(logits, Tensor) or logits.shape[1] != 1:
            raise ApiError(400, "This model is no reranker: it does not give one score for a pair of texts.", "model")
        return logits[:, 0].sigmoid()

    def answer(scores: list[float]) -> Response:
        results = [
            {
                "index": at,
                "relevance_score": scores[at],
                **({"document": {"text": texts[at]}} if body.return_documents else {}),
            }
            for at in sorted(range(len(texts)), key=lambda at: -scores[at])[: body.top_n]
        ]
        usage = {"total_tokens": sum(_count_tokens(engine, body.query, text) for text in texts)}
        return json_response({"object": "list", "results": results, "model": service.name, "usage": usage})

    scores = await _in_parts(service, scores_of, texts, beside=len(body.query) // _USUAL_TOKEN)
    return await service.in_thread(answer, scores.tolist())


async def _in_parts(
    service: Service, work: Callable[[list[Any]], Tensor], inputs: list[Any], beside: int = 0
) -> Tensor:
    """`beside` counts the tokens that come with each input."""
    results, firsts, tokens, longest = [], [0], 0, service.engine.max_length
    for at, each in enumerate(inputs):
        if tokens >= _PART:
            firsts.append(at)
            tokens = 0
        length = len(each) // _USUAL_TOKEN if isinstance(each, str) else len(each)
        tokens += beside + min(length + 1, longest)
    for first, end in itertools.pairwise([*firsts, len(inputs)]):
        try:
            results.append((await service.in_thread(work, inputs[first:end])).cpu())
        except RequestError as error:
            if not first:
                raise
            raise RequestError(f"Counting from input {first}: {error}") from None
    return torch.cat(results)


def _count_tokens(engine: Engine, *texts: str) -> int:
    """Up to the model's length."""
    most = engine.max_length
    return min(len(engine.tokenizer.encode(*(text[: most * _LONGEST_TOKEN] for text in texts), verbose=False)), most)
