"""Draws tokens for a whole batch in PyTorch, without waiting for an accelerator.

Probabilities are summed as integers. Such sums are exact in any order, so a row's result does not depend on the batch.
"""

from collections.abc import Sequence

import torch

from regraft.kernels.transfers import to_device
from regraft.sampling.resolution import ResolvedSampling

_ONE = 2.0**40  # the best token's mass; a vocabulary of 2**22 tokens still sums within int64
_DIGIT_BITS = 10


def _masses(weights: torch.Tensor) -> torch.Tensor:
    # A row that is not finite is refused later. Until then it must not produce an index out of range.
    return (weights.nan_to_num(0.0, 0.0, 0.0) * _ONE).long()


def _share(total: torch.Tensor, fraction: torch.Tensor) -> torch.Tensor:
    """`fraction` of an integer total, rounded down and less than the total."""
    return torch.minimum((total * fraction).long(), total - 1)


def _outside_nucleus(weights: torch.Tensor, masses: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Marks the least likely tokens that together have at most 1 - top_p of the mass. [rows, vocabulary]

    Floats from 0 to 1 are ordered as their 30 low bits are, so three histograms find the edge without a sort.
    """
    keys = weights.view(torch.int32)
    budget = _share(masses.sum(1, keepdim=True), 1 - top_p)
    edge = torch.zeros_like(budget)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        digits = ((keys >> shift) & (2**_DIGIT_BITS - 1)).long()
        histogram = masses.new_zeros(len(masses), 2**_DIGIT_BITS).scatter_add_(1, digits, masses)
        fits = histogram.cumsum(1) <= budget
        digit = fits.sum(1, keepdim=True)
        budget = budget - (histogram * fits).sum(1, keepdim=True)
        edge += digit << shift
        masses = masses * (digits == digit)
    # Only the tokens that tie at the edge have mass left. Of those, transformers drops the lowest ids.
    return (keys < edge) | ((keys == edge) & (masses.cumsum(1) <= budget))


def draw(
    scores: torch.Tensor, settings: Sequence[ResolvedSampling], uniforms: Sequence[float]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For each row of float32 scores, the token at its uniform number of the filtered distribution. [rows, 1]

    If any row's settings ask for them, also the tokens' log-probabilities in that distribution. float64 [rows, 1]
    """
    vocab_size = scores.shape[1]
    top_ks = [each.top_k if each.top_k < vocab_size else 0 for each in settings]
    table = [
        (each.inverse_temperature, top_k, each.top_p, each.min_p, uniform)
        for each, top_k, uniform in zip(settings, top_ks, uniforms, strict=True)
    ]
    scale, top_k, top_p, min_p, uniform = to_device(table, scores.device, torch.float64).split(1, 1)

    weights = ((scores - scores.amax(1, keepdim=True)) * scale.float()).exp()
    masses = _masses(weights)
    if any(top_ks):
        least = scores.topk(max(top_ks)).values.gather(1, (top_k.long() - 1).clamp(min=0))
        masses.masked_fill_((scores < least) & (top_k > 0), 0)
    if any(each.top_p < 1 for each in settings):
        masses.masked_fill_(_outside_nucleus(weights, masses, top_p), 0)
    if any(each.min_p > 0 for each in settings):
        masses.masked_fill_(weights < min_p.float(), 0)
    running = masses.cumsum(1)
    totals = running[:, -1:]
    tokens = torch.searchsorted(running, _share(totals, uniform), right=True).clamp(max=vocab_size - 1)
    if not any(each.logprobs for each in settings):
        return tokens, None
    # From the weight, since an unlikely token's mass has few digits.
    return tokens, (weights.gather(1, tokens) / (totals.double() / _ONE)).log()


def log_totals(logits: torch.Tensor) -> torch.Tensor:
    """What to subtract from each row's float32 logits to get log-probabilities. float64 [rows, 1]"""
    peaks = logits.amax(1, keepdim=True)
    return peaks + (_masses((logits - peaks).exp()).sum(1, keepdim=True).double() / _ONE).log()
