"""The self-check. It runs in float32, because the noise of bfloat16 is greater than the effect of a lost soft cap."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.adapter import attention, mixers
from regraft.adapter.check.comparison import EXACT, ROUNDED, MismatchError, noise, require_close
from regraft.adapter.check.probe import TOKENS, SeenAttention, SeenFunction
from regraft.adapter.media.sources import PROBE_STATES
from regraft.adapter.positions import bias_by_distance
from regraft.attention_backends.paged import AttentionCall
from regraft.cache.step import Step
from regraft.cache.storage import ProbeStorage
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.kernels.batch import Segment

SEEDS = (0, 1)
_QUERIES = 6
_LONGEST_SPAN = 1 << 13  # a longer window is read from the mask's rule, and not run
MASKED = -1e30  # some models mask tokens out of their logits
ROUNDED_MODEL = 0.25  # of the spread of the outputs, when every product rounds its inputs

# In each step, the (request, first position, length) of each segment. Request 0 is compared, and the others are NaN.
_CHUNKED = [[(1, 0, 2), (0, 0, 7), (2, 0, 1)], [(2, 1, 1), (0, 7, TOKENS - 7)]]
_WHOLE = [[(1, 0, 2), (0, 0, TOKENS), (2, 0, 1)]]


def probe_ids(vocabulary: int, seed: int, device: torch.device, count: int = TOKENS, distinct: bool = False) -> Tensor:
    """Special tokens, which some models treat apart, are at either end of a vocabulary."""
    generator, low, high = torch.Generator().manual_seed(seed), vocabulary // 8, max(vocabulary // 2, 1)
    if distinct and count <= high - low:
        return (low + torch.randperm(high - low, generator=generator, device="cpu")[:count]).to(device)
    return torch.randint(low, high, (count,), generator=generator, device="cpu").to(device)


def on_any_probe(check: Callable[[int], Any]) -> Any:
    """Gives a check that fails a second seed, since a near tie in a router can fail a right model once."""
    try:
        return check(SEEDS[0])
    except UnsupportedModelError:
        return check(SEEDS[1])


def fill(
    storage: ProbeStorage, plan: Sequence[tuple[int, int, int]], device: torch.device, source: int = PROBE_STATES
) -> tuple[Tensor, Tensor]:
    """Returns the request and the position of each row."""
    segments, rows = [], list[tuple[int, int]]()
    for request, position, length in plan:
        segments.append(Segment(len(rows), length, position, request if position else -1, request, source))
        rows += [(request, at) for at in range(position, position + length)]
    storage.batch.fill(segments, [storage.table(request) for request, _, _ in plan])
    requests, positions = torch.tensor(rows, device=device).T.contiguous()
    return requests, positions


def _step(backend: Backend, storage: ProbeStorage, position: int, length: int, *calls: AttentionCall) -> Step:
    _, positions = fill(storage, [(0, position, length)], backend.device, position + length)
    return Step(backend, storage, positions, positions, positions, calls=calls)


def check_attention(
    seen: Sequence[SeenAttention], calls: Sequence[AttentionCall], backend: Backend, rounded: bool
) -> Iterator[float]:
    """Each distinct call against the eager function, with scores that reach the cap and keys past the window."""
    distinct: dict[tuple, tuple[SeenAttention, AttentionCall]] = {}
    for each, call in zip(seen, calls, strict=True):
        settings = [value for value in each.arguments.values() if isinstance(value, int | float)]
        shapes = each.queries.shape, each.keys.shape, each.values.shape
        distinct.setdefault(
            (type(each.module), each.mask_spec, each.biased_by is None, *shapes, *settings), (each, call)
        )
    for each, call in distinct.values():
        yield _check_call(each, dataclasses.replace(call, shares_with=None), backend, rounded)


def _check_call(seen: SeenAttention, call: AttentionCall, backend: Backend, rounded: bool) -> float:
    device, span = backend.device, seen.rule.span if seen.rule else 0
    span = max(span, getattr(seen.biased_by, "relative_attention_max_distance", 0))
    length = TOKENS + (span if span <= _LONGEST_SPAN else 0)
    positions, first = torch.arange(length, device=device), length - _QUERIES
    visible = torch.ones(_QUERIES, length, dtype=torch.bool, device=device)
    visible = seen.rule.visible(positions[first:], positions) if seen.rule else visible

    def like(tensor: Tensor, tokens: int, seed: int) -> Tensor:
        return noise(1, tensor.shape[1], tokens, tensor.shape[3], device=device, seed=seed)

    if call.latent and seen.latent_inputs:
        inputs = [like(tensor, length, seed) for seed, tensor in enumerate(seen.latent_inputs)]
        (keys, values), cached = seen.module.expand_kv(*inputs), attention.unexpanded(*inputs)  # type: ignore[operator]
    else:
        keys, values = like(seen.keys, length, 1), like(seen.values, length, 2)
        values[:, :, ~visible.any(0)] *= 1e8  # so that the least weight on a hidden key shows
        cached = keys, values = keys, keys if seen.values_are_keys else values
    dim = keys.shape[-1]
    scale = (seen.arguments.get("scaling") or dim**-0.5) * dim**0.5 * keys.std()
    queries = like(seen.queries, _QUERIES, 3) * max(seen.arguments.get("softcap") or 0, 2) / scale
    mask = torch.where(visible, 0, torch.finfo(torch.float32).min).float()[None, None]
    bias, table = {}, None
    if owner := seen.biased_by:
        bias = {"position_bias": owner.compute_bias(_QUERIES, length, past_seen_tokens=first)}
        table = bias_by_distance(owner, owner.compute_bias)
    expected = seen.eager(seen.module, queries, keys, values, mask, **seen.arguments, **bias)[0]

    storage, before = ProbeStorage(backend, 1, length), length if call.mask_spec.cross else first
    writing = dataclasses.replace(_step(backend, storage, 0, before), writes_sources=call.mask_spec.cross)
    call.store(writing, *(tensor[0, :, :before].transpose(0, 1) for tensor in cached))
    with _step(backend, storage, first, _QUERIES, call).running():
        key, value = (tensor[:, :, first:] for tensor in cached)
        actual, _ = attention.paged_attention(
            seen.module, queries, key, value, None, position_bias=table, **seen.arguments
        )
    tolerance = ROUNDED if rounded and call.latent else EXACT
    return require_close(f"paged attention in {seen.name}", actual, expected, tolerance)


def check_function(seen: SeenFunction, backend: Backend) -> float:
    """A convolution or scan, on the inputs that the model's own had."""
    with _step(backend, ProbeStorage(backend, 1, TOKENS), 0, TOKENS).running():
        actual = mixers.FUNCTIONS[seen.name](*seen.args, **seen.kwargs)
    actual, expected = (result[0] if isinstance(result, tuple) else result for result in (actual, seen.result))
    return require_close(f"the kernel for {seen.name}", actual, expected)


def probe_inputs(ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """A step's inputs for the tokens of `ids` at these positions, less its logit rows."""
    return {"ids": ids[positions], "positions": positions, "rope_lengths": torch.full_like(positions, len(ids))}


def run_packed(
    forward: Callable[..., Tensor], embedding: Any, ids: Tensor, storage: ProbeStorage, causal: bool
) -> Tensor:
    """The outputs for `ids`, run in chunks between requests whose embeddings are NaN."""
    outputs = []
    for plan in _CHUNKED if causal else _WHOLE:
        requests, positions = fill(storage, plan, ids.device)
        others = (requests != 0)[:, None]
        with embedding.register_forward_hook(lambda module, args, out, rows=others: out.masked_fill(rows, torch.nan)):
            inputs = probe_inputs(ids, positions) | {"logit_rows": (requests == 0).nonzero()[:, 0]}
            outputs.append(forward(storage, inputs))
    return torch.cat(outputs)


def row_errors(actual: Tensor, expected: Tensor, kept: Tensor) -> Tensor:
    """Each row's error in the places that are `kept`, as a share of its spread."""
    actual, expected = actual.float().where(kept, 0), expected.float().where(kept, 0)
    return (actual - expected).square().mean(-1).sqrt() / expected.std(-1).clamp_min(1e-30)


def require_same_outputs(what: str, actual: Tensor, expected: Tensor, rounded: bool) -> float:
    """Compares whole models. Returns the error as a share of the spread of the outputs."""
    if actual.shape != expected.shape:
        raise UnsupportedModelError(f"{what} gives the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    errors = row_errors(actual, expected, expected > MASKED)
    error = (errors.mean() if rounded else errors.max()).item()
    if not error <= (ROUNDED_MODEL if rounded else EXACT):
        raise MismatchError(f"{what} differs from the model's own by {error:.2g} of the outputs' spread")
    return error
