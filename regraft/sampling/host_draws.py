"""Draws a token from one row of float32 scores in host memory.

This is numpy because its argmax, comparisons and small calls are several times quicker than torch's on a CPU. Each
row is handled alone, so nothing depends on the batch.
"""

import math

import numpy as np

from regraft.sampling.resolution import ResolvedSampling

_GROUPS = 1024
_BLOCK = 512
# Weights, relative to the best token's, above which the nucleus is looked for first.
_NUCLEUS_FLOORS = (1e-3, 1e-5)


def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` largest scores and of all that tie with the last of them, in rising order of id."""
    groups = max(_GROUPS, 4 * count)
    # `count` different groups reach the count-th largest of the groups' maxima, so it bounds the scores wanted.
    maxima = scores[: len(scores) // groups * groups].reshape(-1, groups).max(0) if len(scores) > groups else scores
    ids = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
    candidates = scores[ids]
    return ids[candidates >= np.partition(candidates, -count)[-count]]


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """The positions of the fewest weights that make up `top_p` of the total, in rising order."""
    total = float(weights.sum())
    wanted = top_p * total
    # All the weights under the last floor together are less than the share that top-p discards.
    last_floor = min(1.0, (total - wanted) / len(weights))
    for floor in (*(floor for floor in _NUCLEUS_FLOORS if floor > last_floor), last_floor):
        positions = np.flatnonzero(weights >= floor)
        candidates = weights[positions]
        if candidates.sum() >= wanted:
            break
    falling = np.sort(candidates)[::-1]
    count = min(int(falling.cumsum(dtype=np.float64).searchsorted(wanted)) + 1, len(falling))
    keep = candidates >= falling[count - 1]
    if surplus := np.count_nonzero(keep) - count:  # of tokens that tie at the edge, transformers drops the lowest ids
        keep[np.flatnonzero(candidates == falling[count - 1])[:surplus]] = False
    return positions[keep]


def _locate(weights: np.ndarray, share: float) -> tuple[int, float]:
    """The position at `share` of the running total, which has a positive weight, and the share within that weight."""
    running = weights.cumsum(dtype=np.float64)
    target = min(share * running[-1], math.nextafter(running[-1], 0))
    at = int(running.searchsorted(target, side="right"))
    return at, (target - (running[at - 1] if at else 0.0)) / float(weights[at])


def _pick(weights: np.ndarray, uniform: float) -> int:
    if len(weights) <= 4 * _BLOCK:
        return _locate(weights, uniform)[0]
    # A running total over the whole vocabulary costs more than everything else together.
    block, share = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform)
    return block * _BLOCK + _locate(weights[block * _BLOCK : (block + 1) * _BLOCK], share)[0]


def draw(scores: np.ndarray, peak: float, settings: ResolvedSampling, uniform: float) -> tuple[int, float]:
    """The token at `uniform` of the filtered distribution, in order of id, and its log-probability there.

    `peak` is the largest score. The log-probability costs another pass, so it is 0.0 unless the settings ask for it.
    """
    ids = _largest(scores, settings.top_k) if 0 < settings.top_k < len(scores) else None
    weights = (scores if ids is None else scores[ids]) - np.float32(peak)
    if settings.temperature != 1:
        weights *= np.float32(inverse_temperature(settings))
    np.exp(weights, out=weights)  # the best token's is exactly 1

    if settings.top_p < 1:
        kept = _nucleus(weights, settings.top_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    if settings.min_p > 0:
        kept = np.flatnonzero(weights >= settings.min_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    position = _pick(weights, uniform)
    logprob = math.log(weights[position]) - math.log(weights.sum()) if settings.logprobs else 0.0
    return position if ids is None else int(ids[position]), logprob


def inverse_temperature(settings: ResolvedSampling) -> float:
    """Kept finite and positive in float32, since neither 0 * inf nor -inf * 0 is a number."""
    return min(max(1 / settings.temperature, 1e-30), 1e30)


def log_total(logits: np.ndarray, peak: float) -> float:
    """What to subtract from a logit to get its log-probability. `peak` is the largest logit."""
    weights = logits - np.float32(peak)
    return peak + math.log(np.exp(weights, out=weights).sum())


def likeliest(logits: np.ndarray, count: int) -> list[int]:
    """The ids of the `count` largest logits, best first."""
    ids = _largest(logits, min(count, len(logits)))
    return ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()
