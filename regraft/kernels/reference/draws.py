"""Draws tokens for a whole batch in PyTorch, without waiting for an accelerator.

Probabilities are summed as integers. Such sums are exact in any order, so a row's result does not depend on the batch.
"""

from array import array
from collections.abc import Sequence

import torch
from torch.nn import functional

from regraft.kernels.draws import DrawRow, Draws
from regraft.kernels.transfers import to_device

_ONE = 2.0**40  # the best token's mass; a vocabulary of 2**22 tokens still sums within int64
_DIGIT_BITS = 10
_ROWS = 64  # at a time, since the temporaries are several times the size of the logits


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


def _edited(logits: torch.Tensor, row: DrawRow) -> torch.Tensor:
    def on_device(items: array, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return to_device(items.tolist(), logits.device, dtype)

    def uses(tokens: array) -> torch.Tensor:
        places = on_device(tokens).clamp(max=len(logits))
        return logits.new_zeros(len(logits) + 1).index_add_(0, places, logits.new_ones(len(places)))[:-1]

    scores = logits if row.scores is None else row.scores
    if row.biased and row.biases:
        scores = scores.index_add(0, on_device(row.biased), on_device(row.biases, scores.dtype))
    if row.history:
        penalized, new = (
            torch.where(scores < 0, scores * row.repetition, scores / row.repetition),
            uses(row.history[row.first_new :]),
        )
        scores = penalized.where(uses(row.history) > 0, scores) - (new * row.frequency + (new > 0) * row.presence)
    if row.ruled_out:
        scores = scores.masked_fill(uses(row.ruled_out) > 0, -torch.inf)
    if row.allowed:
        bits = (on_device(row.allowed)[:, None] >> torch.arange(8, device=logits.device) & 1).flatten()
        scores = scores.masked_fill(functional.pad(bits, (0, len(logits) - len(bits))) == 0, -torch.inf)
    return scores


def _sample(scores: torch.Tensor, rows: Sequence[DrawRow]) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and their log-probabilities after the filters. Both are [rows, 1]."""
    vocab_size = scores.shape[1]
    top_ks = [row.top_k if row.top_k < vocab_size else 0 for row in rows]
    table = [(x.inverse_temperature, top_k, x.top_p, x.min_p, x.uniform) for x, top_k in zip(rows, top_ks, strict=True)]
    scale, top_k, top_p, min_p, uniform = to_device(table, scores.device, torch.float64).split(1, 1)

    weights = ((scores - scores.amax(1, keepdim=True)) * scale.float()).exp()
    masses = _masses(weights)
    if any(top_ks):
        least = scores.topk(max(top_ks)).values.gather(1, (top_k.long() - 1).clamp(min=0))
        masses.masked_fill_((scores < least) & (top_k > 0), 0)
    if any(each.top_p < 1 for each in rows):
        masses.masked_fill_(_outside_nucleus(weights, masses, top_p), 0)
    if any(each.min_p > 0 for each in rows):
        masses.masked_fill_(weights < min_p.float(), 0)
    running = masses.cumsum(1)
    totals = running[:, -1:]
    tokens = torch.searchsorted(running, _share(totals, uniform), right=True).clamp(max=vocab_size - 1)
    # From the weight, since an unlikely token's mass has few digits.
    return tokens, (weights.gather(1, tokens) / (totals.double() / _ONE)).log()


def _numbers(logits: torch.Tensor, rows: Sequence[DrawRow], top_count: int) -> torch.Tensor:
    scores = torch.stack([_edited(own, row) for own, row in zip(logits, rows, strict=True)])
    (peaks, tokens), raw_peaks = scores.max(1, keepdim=True), logits.amax(1, keepdim=True)
    asked = to_device([(row.uniform >= 0, row.target) for row in rows], logits.device)
    sampled, totals = torch.zeros_like(peaks), torch.zeros_like(peaks)
    if any(row.uniform >= 0 for row in rows):
        (drawn, logprobs), is_drawn = _sample(scores, rows), (asked[:, :1] > 0) & peaks.isfinite()
        tokens, sampled = drawn.where(is_drawn, tokens), logprobs.where(is_drawn, 0.0)
    if any(row.wants_logprobs for row in rows):
        totals = raw_peaks + (_masses((logits - raw_peaks).exp()).sum(1, keepdim=True).double() / _ONE).log()
    own, top = logits.gather(1, tokens.where(asked[:, 1:] < 0, asked[:, 1:])), logits.topk(top_count)
    columns = tokens, raw_peaks, peaks, own - totals, sampled, top.indices, top.values - totals
    return torch.cat([column.double() for column in columns], 1)


def draw(logits: torch.Tensor, rows: Sequence[DrawRow]) -> Draws:
    top_count, parts = max(row.top_count for row in rows), [slice(at, at + _ROWS) for at in range(0, len(rows), _ROWS)]
    numbers = torch.cat([_numbers(logits[part].float(), rows[part], top_count) for part in parts])
    return Draws.of(numbers, numbers[:, 0].long())
