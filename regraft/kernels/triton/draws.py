"""The sampler: one launch for the whole batch, with a program for each row. `DrawRow` says what it computes."""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.draws import COLUMNS, DrawRow, Draws
from regraft.kernels.transfers import upload_bytes
from regraft.kernels.triton.common import block_for, cdiv, only_if

LANES, WARPS = 4096, 16
STRETCH = tl.constexpr(256)  # scores whose weights are summed, for the search of the drawn token
STAGES = tl.constexpr(3)
GROUPS = tl.constexpr(256)  # of lanes. The least of their best scores bounds a `top_k` up to this.
INFINITY = tl.constexpr(float("inf"))
_ROW = struct.Struct("d7f9i")
ROW_WORDS = tl.constexpr(_ROW.size // 4)


@triton.jit
def _survey(source, copy, copies, size, LANES: tl.constexpr):
    """The best score (NaN if any is), its first token, the least finite score, and one that GROUPS scores reach."""
    lanes = tl.arange(0, LANES)
    best, least = tl.full((LANES,), -INFINITY, tl.float32), tl.full((LANES,), INFINITY, tl.float32)
    tokens = tl.zeros((LANES,), tl.int32)
    for first in tl.range(0, size, LANES, num_stages=STAGES):
        x = tl.load(source + first + lanes, first + lanes < size, 0.0).to(tl.float32)
        x = tl.where(first + lanes < size, x, -INFINITY)
        if copy is not None:
            tl.store(copy + first + lanes, x, only_if(lanes >= 0, copies))
        is_better = (x > best) | (x != x)
        best, tokens = tl.where(is_better, x, best), tl.where(is_better, first + lanes, tokens)
        least = tl.minimum(least, tl.where(x > -INFINITY, x, INFINITY))
    peak = tl.max(best) + tl.sum(tl.where(best != best, best, 0.0))
    token = tl.min(tl.where(best == peak, tokens, size)) % size
    return peak, token, tl.min(least), tl.min(tl.max(tl.reshape(best, (GROUPS, LANES // GROUPS)), 1))


@triton.jit
def _log_total(source, peak, size, LANES: tl.constexpr):
    lanes, total = tl.arange(0, LANES), tl.zeros((LANES,), tl.float32)
    for first in tl.range(0, size, LANES, num_stages=STAGES):
        x = tl.load(source + first + lanes, first + lanes < size, 0.0).to(tl.float32)
        total += tl.where(first + lanes < size, tl.exp(x - peak), 0.0)
    return peak.to(tl.float64) + tl.log(tl.sum(total))


@triton.jit
def _listed(tokens, first, count, size, LANES: tl.constexpr):
    places = first + tl.arange(0, LANES)
    found = tl.load(tokens + places, places < count, -1)
    return found, (found >= 0) & (found < size)


@triton.jit
def _edit(scores, marks, entry, lists, size, LANES: tl.constexpr):
    """Applies a row's biases, penalties and masks. `marks` is room for an integer for each token."""
    floats, lanes = entry.to(tl.pointer_type(tl.float32)), tl.arange(0, LANES)
    repetition, presence, frequency = tl.load(floats + 5), tl.load(floats + 6), tl.load(floats + 7)
    history, length, first_new = lists + tl.load(entry + 12), tl.load(entry + 13), tl.load(entry + 14)
    biased, ruled_out, allowed = tl.load(entry + 15), tl.load(entry + 16), tl.load(entry + 17)
    for first in range(0, biased, LANES):
        tokens, present = _listed(history + length, first, biased, size, LANES)
        biases = tl.load(history + length + biased + first + lanes, present).to(tl.float32, bitcast=True)
        tl.store(scores + tokens, tl.load(scores + tokens, present) + biases, present)
    # A token's mark is 1, and 2 for each use in the output. Whichever of its places takes the mark applies it.
    for turn in tl.static_range(3):
        for first in range(0, length, LANES):
            tokens, present = _listed(history, first, length, size, LANES)
            if turn == 0:
                tl.store(marks + tokens, 1, present)
            elif turn == 1:
                tl.atomic_add(marks + tokens, 2, present & (first + lanes >= first_new), sem="relaxed")
            else:
                mark = tl.atomic_xchg(marks + tokens, 0, present, sem="relaxed")
                present &= mark > 0
                x, uses = tl.load(scores + tokens, present, 0.0), (mark // 2).to(tl.float32)
                x = tl.where(x < 0, x * repetition, tl.div_rn(x, repetition + 0.0 * uses))
                tl.store(scores + tokens, tl.where(uses > 0, x - (uses * frequency + presence), x), present)
        tl.debug_barrier()
    for first in range(0, ruled_out, LANES):
        tokens, present = _listed(history + length + 2 * biased, first, ruled_out, size, LANES)
        tl.store(scores + tokens, -INFINITY, present)
    for first in range(0, tl.where(allowed > 0, size, 0), LANES):
        at = first + lanes
        words = tl.load(history + length + 2 * biased + ruled_out + at // 32, at // 32 < allowed, 0)
        tl.store(scores + at, -INFINITY, words >> at % 32 & 1 == 0)
    tl.debug_barrier()


@triton.jit
def _edge(scores, spare, room, low, peak, factor, kept, BY_COUNT: tl.constexpr, LANES: tl.constexpr):
    """The least score that stays if the best `kept` from `low` on do: so many tokens, or that share of the weight.

    Also gives how much more may go, of the scores that equal it, and their number. Each round cuts the range that
    holds the edge in four. A lane lists its scores within the range in a column of `spare`, so rounds grow short.
    """
    lanes, source, depth = tl.arange(0, LANES), scores, room // LANES
    counts, high, limit = tl.zeros((LANES,), tl.int32) + depth, peak, tl.full((), INFINITY, tl.float32)
    budget, is_first, goes_on = tl.zeros((), tl.float32), depth > 0, depth > 0
    while goes_on:
        one, two, three = 0.75 * low + 0.25 * high, 0.5 * low + 0.5 * high, 0.25 * low + 0.75 * high
        three = tl.where(three > low, tl.minimum(three, high), high)
        two = tl.where(two > low, tl.minimum(two, three), three)
        one = tl.where(one > low, tl.minimum(one, two), two)
        listed, total = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.float32)
        under_one, under_two, under_three = total, total, total
        least, most = total + INFINITY, total - INFINITY
        for level in tl.range(0, depth, num_stages=STAGES):
            x = tl.load(source + level * LANES + lanes)
            inside = (level < counts) & (x >= low) & (x < limit)
            tl.store(spare + listed * LANES + lanes, x, inside)
            weight = tl.where(inside, 1.0 if BY_COUNT else tl.exp((x - peak) * factor), 0.0)
            listed, total = listed + inside.to(tl.int32), total + weight
            under_one += tl.where(x < one, weight, 0.0)
            under_two += tl.where(x < two, weight, 0.0)
            under_three += tl.where(x < three, weight, 0.0)
            least, most = (
                tl.minimum(least, tl.where(inside, x, INFINITY)),
                tl.maximum(most, tl.where(inside, x, -INFINITY)),
            )
        tl.debug_barrier()
        if is_first:
            budget = tl.sum(total) - kept if BY_COUNT else tl.sum(total) * (1 - kept)
        source, counts, depth, is_first = spare, listed, tl.max(listed), depth < 0
        smallest, largest = tl.min(least), tl.max(most)
        goes_on = smallest < largest
        if goes_on:
            first, second, third = tl.sum(under_one), tl.sum(under_two), tl.sum(under_three)
            low = tl.where(third <= budget, three, tl.where(second <= budget, two, tl.where(first <= budget, one, low)))
            limit = tl.where(
                third <= budget, limit, tl.where(second <= budget, three, tl.where(first <= budget, two, one))
            )
            budget -= tl.where(
                third <= budget, third, tl.where(second <= budget, second, tl.where(first <= budget, first, 0))
            )
            high = tl.minimum(limit, largest)
        low = tl.where(depth > 0, tl.maximum(low, smallest), low)
    return low, budget, tl.sum(counts)


@triton.jit
def _weights(x, peak, factor, edge, min_p):
    """Those of the scores above the edge, and which scores equal it."""
    weights = tl.exp((x - peak) * factor)
    return tl.where((x > edge) & (weights >= min_p), weights, 0.0), (x == edge).to(tl.float32)


@triton.jit
def _with_ties(weights, ties, tie_weight, surplus):
    """Of tokens that tie at the edge, transformers drops the lowest ids."""
    return weights.to(tl.float64) + tl.minimum(tl.maximum(tl.cumsum(ties) - surplus, 0), ties) * tie_weight


@triton.jit
def _place(weights, target):
    """Where the running total passes the target. If rounding keeps it from doing so, the last weight that is not 0."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((tl.cumsum(weights) > target) & (weights > 0), places, last))


@triton.jit
def _sample(scores, spare, entry, room, peak, least, bound, LANES: tl.constexpr, STRETCHES: tl.constexpr):
    """The drawn token, and its log-probability after the filters."""
    floats, uniform = entry.to(tl.pointer_type(tl.float32)), tl.load(entry.to(tl.pointer_type(tl.float64)))
    factor, top_p, min_p, top_k = tl.load(floats + 2), tl.load(floats + 3), tl.load(floats + 4), tl.load(entry + 9)
    edge, surplus = tl.minimum(tl.maximum(least, peak - 28 / factor), peak), 0.0  # less has no weight in 40 bits
    if top_k > 0:
        low = tl.where(top_k <= GROUPS, tl.maximum(edge, bound), edge)
        edge, _, _ = _edge(scores, spare, room, low, peak, factor, top_k.to(tl.float32), True, LANES)
    if top_p < 1:
        edge, left, count = _edge(scores, spare, room, edge, peak, factor, top_p, False, LANES)
        surplus = tl.maximum(tl.minimum(tl.floor(left / tl.exp((edge - peak) * factor)), count - 1.0), 0.0)
    tie_weight = tl.exp((edge - peak) * factor)
    tie_weight = tl.where(tie_weight >= min_p, tie_weight, 0.0)

    some, within, stretches = tl.arange(0, LANES // STRETCH), tl.arange(0, STRETCH), room // STRETCH
    for first in tl.range(0, stretches, LANES // STRETCH, num_stages=STAGES):
        x = tl.load(scores + (first + some)[:, None] * STRETCH + within[None, :])
        above, equal = _weights(x, peak, factor, edge, min_p)
        tl.store(spare + first + some, tl.sum(above, 1))
        tl.store(spare + stretches + first + some, tl.sum(equal, 1))
    tl.debug_barrier()
    each = tl.arange(0, STRETCHES)
    ties = tl.load(spare + stretches + each, each < stretches, 0.0)
    sums = _with_ties(tl.load(spare + each, each < stretches, 0.0), ties, tie_weight, surplus)
    total = tl.sum(sums)
    stretch = _place(sums, uniform * total)
    weights, tied = _weights(tl.load(scores + stretch * STRETCH + within), peak, factor, edge, min_p)
    weights = _with_ties(weights, tied, tie_weight, surplus - tl.sum(tl.where(each < stretch, ties, 0.0)))
    token = stretch * STRETCH + _place(weights, uniform * total - tl.sum(tl.where(each < stretch, sums, 0.0)))
    return token, (tl.load(scores + token) - peak) * factor - tl.log(total.to(tl.float32))


@triton.jit(do_not_specialize=["out_width"])
def _draw(
    logits, table, scratch, out, ids, stride, size, room, out_width, LANES: tl.constexpr, STRETCHES: tl.constexpr
):
    """`table` has `_ROW` for each row, and then their lists. `scratch` is [rows, 2, room]."""
    row = tl.program_id(0).to(tl.int64)
    raw, entry, scores = logits + row * stride, table + row * ROW_WORDS, scratch + row * 2 * room
    is_drawn, target, flags = (
        tl.load(entry.to(tl.pointer_type(tl.float64))) >= 0,
        tl.load(entry + 10),
        tl.load(entry + 11),
    )
    is_given, is_edited = flags & 1 != 0, flags & 2 != 0
    raw_peak, token, least, bound = _survey(raw, scores, (is_drawn | is_edited) & (flags & 1 == 0), size, LANES)
    peak, sampled, logprob = raw_peak, 0.0, tl.full((), float("nan"), tl.float64)
    tl.debug_barrier()
    if is_edited:
        lists = table + tl.num_programs(0) * ROW_WORDS
        _edit(scores, (scores + room).to(tl.pointer_type(tl.int32)), entry, lists, size, LANES)
    if is_given | is_edited:
        peak, token, least, bound = _survey(scores, None, None, room, LANES)
    if is_drawn & (tl.abs(peak) < INFINITY):
        token, sampled = _sample(scores, scores + room, entry, room, peak, least, bound, LANES, STRETCHES)
    if flags & 4:
        log_total = _log_total(raw, raw_peak, size, LANES)
        logprob = tl.load(raw + tl.where(target < 0, token, target)).to(tl.float32).to(tl.float64) - log_total
    out += row * out_width
    tl.store(ids + row, token)
    tl.store(out, token)
    tl.store(out + 1, raw_peak)
    tl.store(out + 2, peak)
    tl.store(out + 3, logprob)
    tl.store(out + 4, sampled)


def _table(rows: Sequence[DrawRow], size: int) -> bytearray:
    table, lists, start = bytearray(), bytearray(), 0
    for row in rows:
        lengths = [0, 0, 0, 0]
        if row.history:
            lists += row.history
            lengths[0] = len(row.history)
        if row.biased and row.biases:
            lists += row.biased.tobytes() + row.biases.tobytes()
            lengths[1] = len(row.biased)
        if row.ruled_out:
            lists += row.ruled_out
            lengths[2] = len(row.ruled_out)
        if row.allowed:
            lists += row.allowed.tobytes() + bytes(-len(row.allowed) % 4)
            lengths[3] = cdiv(len(row.allowed), 4)
        flags = (row.scores is not None) | (len(lists) > 4 * start) << 1 | row.wants_logprobs << 2
        table += _ROW.pack(
            row.uniform, row.inverse_temperature, row.top_p, row.min_p, row.repetition, row.presence, row.frequency, 0,
            row.top_k if row.top_k < size else 0, row.target, flags, start, lengths[0], row.first_new, *lengths[1:],
        )  # fmt: skip
        start = len(lists) // 4
    return table + lists


def draw(logits: Tensor, rows: Sequence[DrawRow]) -> Draws:
    (count, size), top_count = logits.shape, max([row.top_count for row in rows])
    logits, lanes = logits if logits.stride(1) == 1 else logits.contiguous(), block_for(size, STRETCH.value, LANES)
    table, room = upload_bytes(_table(rows, size), logits.device).view(torch.int32), cdiv(size, lanes) * lanes
    scratch = logits.new_empty(count, 2, room, dtype=torch.float32)
    for number, row in enumerate(rows):
        if row.scores is not None:
            scratch[number, 0, :size], scratch[number, 0, size:] = row.scores, -torch.inf
    out, ids = (
        logits.new_empty(count, COLUMNS + 2 * top_count, dtype=torch.float64),
        table.new_empty(count, dtype=torch.int64),
    )
    _draw[(count,)](
        logits, table, scratch, out, ids, logits.stride(0), size, room, out.shape[1], lanes,
        block_for(room // STRETCH.value), num_warps=WARPS * lanes // LANES,
    )  # fmt: skip
    if top_count:
        values, out[:, COLUMNS : COLUMNS + top_count] = logits.topk(top_count)
        out[:, COLUMNS + top_count :] = values.double() - logits.float().logsumexp(1, keepdim=True)
    return Draws.of(out, ids)
