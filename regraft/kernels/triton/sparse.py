"""Attention over chosen keys, and the choice itself. Each token has keys of its own, so a tile's rows are its heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent, SparseAttention
from regraft.kernels.triton.card import card_of
from regraft.kernels.triton.common import Segments, block_for, cdiv, dense_rows, find_entries, find_row
from regraft.kernels.triton.overlap import early_start, take_turn
from regraft.kernels.triton.softmax import absorb, finish, load_part, score, start, store_rows, tiles

MOST_RANKS = 1 << 26  # that are held at a time
MOST_HEADS = 128  # of an indexer
LEAST = tl.constexpr(-(2**31))  # the rank of what is no candidate
PLACES = tl.constexpr(512)


@triton.jit
def _candidates(
    position,
    within,
    within_count,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
    UNFINISHED: tl.constexpr,
    WITHIN_BLOCK: tl.constexpr,
):
    """How many a token has, and the length of the list that it chooses from."""
    count = tl.cdiv(position + 1, RATIO) if UNFINISHED else tl.cdiv((position + 1) // RATIO, BLOCK)
    return count, count if within is None else within_count * WITHIN_BLOCK


@triton.jit
def _number(places, present, within, offset, WITHIN_BLOCK: tl.constexpr):
    """The candidate in each place of that list. It is negative where there is none."""
    numbers = places
    if within is not None:
        numbers = tl.load(within + offset + places // WITHIN_BLOCK, present, -1) * WITHIN_BLOCK + places % WITHIN_BLOCK
    return tl.where(present, numbers, -1)


@triton.jit(do_not_specialize=["table_stride", "count", "first_row", "room"])
def _rank(
    queries, weights, within, ranks, pages, tables, segments, query_stride, page_stride, table_stride,
    count, first_row, room, heads, budget, first, last, within_count,
    PAGE_SIZE: tl.constexpr, RATIO: tl.constexpr, BLOCK: tl.constexpr, UNFINISHED: tl.constexpr,
    WITHIN_BLOCK: tl.constexpr, KEY_DIM: tl.constexpr, KEY_MAIN: tl.constexpr, KEY_REST: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Fills ranks [tokens, lists, room] with integers that are ordered as the scores are."""
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    row, head = first_row + token, tl.arange(0, HEADS)
    segment, position = find_row(segments, count, row)
    candidates, length = _candidates(position, within, within_count, RATIO, BLOCK, UNFINISHED, WITHIN_BLOCK)
    if candidates <= budget:
        return
    own, table = queries + row * query_stride + head * KEY_DIM, tables + segment.to(tl.int64) * table_stride
    main = load_part(own, head < heads, 0, KEY_MAIN, KEY_DIM)
    rest = load_part(own, head < heads, KEY_MAIN, KEY_REST, KEY_DIM) if KEY_REST else main
    for begin in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
        places = begin + tl.arange(0, KEYS)
        numbers = _number(places, places < length, within, row * within_count, WITHIN_BLOCK)
        is_open = (numbers >= first) & (numbers < candidates - last)
        best = tl.full((HEADS if weights is None else 1, KEYS), float("-inf"), tl.float32)
        for member in range(BLOCK):
            entries = numbers * BLOCK + member
            present = is_open & (entries < (position + 1) // RATIO)
            keys = pages + find_entries(table, entries, present, page_stride, KEY_DIM, PAGE_SIZE, RATIO)
            scores = score(main, rest, keys, present, 1.0, None, KEY_REST, KEY_DIM)
            if weights is not None:
                factors = tl.load(weights + row * heads + head, head < heads, 0.0).to(tl.float32)
                scores = tl.sum(tl.maximum(scores, 0.0) * factors[:, None], 0, keep_dims=True)
            # What is absent has been read as zeros, which is the score of an unfinished entry.
            best = tl.maximum(best, scores if UNFINISHED else tl.where(present[None, :], scores, float("-inf")))
        bits = tl.where(best == 0, 0, best.to(tl.int32, bitcast=True))
        bits = tl.where(is_open[None, :], tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), LEAST)
        lists, each = heads if weights is None else 1, tl.arange(0, best.shape[0])[:, None]
        tl.store(
            ranks + (token * lists + each) * room + places[None, :], bits, (each < lists) & (places < length)[None, :]
        )


@triton.jit
def _count_from(ranks, length, bounds):
    """How many ranks reach each of the bounds."""
    counts = tl.zeros(bounds.shape, tl.int32)
    for begin in range(0, length, PLACES):
        places = begin + tl.arange(0, PLACES)
        some = tl.load(ranks + places, places < length, LEAST)
        counts += tl.sum((some[None, :] >= bounds[:, None]).to(tl.int32), 1)
    return counts


@triton.jit
def _write_range(out, begin, end):
    for at in range(begin, end, PLACES):
        numbers = at + tl.arange(0, PLACES)
        tl.store(out + numbers - begin, numbers, numbers < end)


@triton.jit(do_not_specialize=["count", "first_row", "room"])
def _choose(
    ranks, within, out, segments, count, first_row, room, budget, first, last, within_count,
    RATIO: tl.constexpr, BLOCK: tl.constexpr, UNFINISHED: tl.constexpr, WITHIN_BLOCK: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """Finds the worst rank that is chosen, four bits at a time, and then writes those that reach it."""
    take_turn()
    token, lists = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    row = first_row + token
    _, position = find_row(segments, count, row)
    candidates, length = _candidates(position, within, within_count, RATIO, BLOCK, UNFINISHED, WITHIN_BLOCK)
    ranks += (token * lists + tl.program_id(1)) * room
    out += (row * lists + tl.program_id(1)) * (budget + TAIL)
    if TAIL:
        tl.store(out + budget, (position + 1) // RATIO)
    _write_range(out, 0, tl.where(candidates <= budget, candidates, first))
    if candidates <= budget:
        return
    wanted, digits = budget - first - last, tl.arange(0, 16).to(tl.int64)
    worst, ties = tl.full((), LEAST, tl.int64), wanted
    for step in range(8):
        counts = _count_from(ranks, length, worst + ((digits + 1) << (28 - 4 * step)))
        digit = tl.minimum(tl.sum((counts >= wanted).to(tl.int64)), 15)
        worst += digit << (28 - 4 * step)
        ties = wanted - tl.sum(tl.where(digits == digit, counts, 0))  # in the end, the places that better ranks leave
    written = first
    for begin in range(0, length, PLACES):
        places = begin + tl.arange(0, PLACES)
        some = tl.load(ranks + places, places < length, LEAST)
        tied = (some == worst).to(tl.int32)
        taken = ((some > worst) | ((some == worst) & (tl.cumsum(tied) <= ties))) & (some > LEAST)
        numbers = _number(places, taken, within, row * within_count, WITHIN_BLOCK)
        tl.store(out + written + tl.cumsum(taken.to(tl.int32)) - 1, numbers, taken)
        written, ties = written + tl.sum(taken.to(tl.int32)), ties - tl.sum(tied)
    _write_range(out + written, candidates - last, candidates)


def choose_keys(op: ChooseKeys, queries: Tensor, weights: Tensor | None = None, within: Tensor | None = None) -> Tensor:
    pages, step, (rows, heads) = op.pages, Segments.of(op.pages.batch, queries), queries.shape[:2]
    if heads > MOST_HEADS:
        raise ValueError(f"an indexer has {heads} heads, and the kernel takes {MOST_HEADS}")
    queries, tables = dense_rows(queries, heads, pages.key_dim), step.pages[pages.group]
    weights, within = (None if each is None else each.contiguous() for each in (weights, within))
    out = queries.new_full((rows, *op.output_shape(queries, *[queries] * (weights is not None))), -1, dtype=torch.int32)
    # No request's length has a say, as a graph keeps these sizes.
    room, within_count = cdiv(tables.shape[1] * pages.page_size, pages.ratio * op.block), 0
    if within is not None:
        room, within_count = within.shape[2] * op.within_block, within.shape[2]
    ranks = out.new_empty(min(rows, max(MOST_RANKS // out.shape[1] // room, 1)), out.shape[1], room)
    config = tiles(pages.key_dim, 0, max(queries.itemsize, pages.data.itemsize), heads)
    sizes = [config[name] for name in ("KEY_DIM", "KEY_MAIN", "KEY_REST")]
    budget = op.count, op.first, op.last, within_count
    kind = pages.ratio, op.block, op.counts_unfinished, op.within_block
    for first_row in range(0, rows, len(ranks)):
        tokens, counts = min(len(ranks), rows - first_row), (step.searched, first_row, room)
        _rank[tokens, min(cdiv(2 * card_of(out.device).processors, tokens), cdiv(room, config["KEYS"]))](
            queries, weights, within, ranks, pages.data, tables, step.table,
            queries.stride(0), pages.data.stride(0), tables.stride(0), *counts, heads, *budget,
            pages.page_size, *kind, *sizes, block_for(heads, 16), config["KEYS"], **early_start(out),
        )  # fmt: skip
        _choose[tokens, out.shape[1]](
            ranks, within, out, step.table, *counts, *budget, *kind, int(op.tail), **early_start(out)
        )
    return out


@triton.jit(do_not_specialize=["table_stride", "count"])
def _attend(
    queries, chosen, out, pages, recent, tables, recent_tables, segments, sinks,
    query_stride, page_stride, recent_stride, table_stride, count, group, lists, listed, window, scale, softcap,
    PAGE_SIZE: tl.constexpr, RATIO: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, VALUE_START: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_MAIN: tl.constexpr, KEY_REST: tl.constexpr,
    VALUES: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    take_turn()
    row, head, key_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    segment, position = find_row(segments, count, row)
    members = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
    present, heads, table = members < group, head * group + members, segment.to(tl.int64) * table_stride
    own = queries + row * query_stride + heads * KEY_DIM
    main = load_part(own, present, 0, KEY_MAIN, KEY_DIM)
    rest = load_part(own, present, KEY_MAIN, KEY_REST, KEY_DIM) if KEY_REST else main
    greatest, weight, total = start(sinks, heads, present, VALUES)
    written = (position + 1) // RATIO
    length = written if chosen is None else listed * BLOCK
    for begin in range(0, length, KEYS):
        at = begin + tl.arange(0, KEYS)
        entries = _number(at, at < length, chosen, (row * lists + head % lists) * listed, BLOCK)
        seen = (entries >= 0) & (entries < written)
        if tl.max(seen.to(tl.int32)):
            keys = pages + find_entries(tables + table, entries, seen, page_stride, key_heads * WIDTH, PAGE_SIZE, RATIO)
            greatest, weight, total = _take(
                greatest, weight, total, main, rest, keys + head * WIDTH, seen, scale, softcap,
                KEY_REST, KEY_DIM, VALUE_START, VALUE_DIM,
            )  # fmt: skip
    if recent is not None:
        for begin in range(tl.maximum(position - window + 1, 0), position + 1, KEYS):
            at = begin + tl.arange(0, KEYS)
            near = find_entries(
                recent_tables + table, at, at <= position, recent_stride, key_heads * WIDTH, PAGE_SIZE, 1
            )
            greatest, weight, total = _take(
                greatest, weight, total, main, rest, recent + near + head * WIDTH, at <= position, scale, softcap,
                KEY_REST, KEY_DIM, VALUE_START, VALUE_DIM,
            )  # fmt: skip
    store_rows(out + (row * key_heads * group + heads) * VALUE_DIM, present, finish(weight, total), VALUE_DIM)


@triton.jit
def _take(
    greatest, weight, total, main, rest, keys, seen, scale, softcap,
    KEY_REST: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_START: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    scores = tl.where(seen[None, :], score(main, rest, keys, seen, scale, softcap, KEY_REST, KEY_DIM), float("-inf"))
    values = load_part(keys + VALUE_START, seen, 0, total.shape[1], VALUE_DIM).to(main.dtype)
    return absorb(greatest, weight, total, scores, values)


def sparse_attention(op: SparseAttention, queries: Tensor, chosen: Tensor | None = None) -> Tensor:
    pages, step, group = op.pages, Segments.of(op.pages.batch, queries), queries.shape[1] // op.pages.heads
    queries, recent = dense_rows(queries, group * pages.heads, pages.key_dim), op.recent or pages
    out = queries.new_empty(*queries.shape[:2], pages.value_dim)
    config = tiles(pages.key_dim, pages.value_dim, max(queries.itemsize, pages.data.itemsize), group)
    _attend[len(queries), pages.heads, cdiv(group, config["QUERIES"])](
        queries, None if chosen is None else chosen.contiguous(), out, pages.data, recent.data if op.window else None,
        step.pages[pages.group], step.pages[recent.group], step.table, op.scoring.sinks,
        queries.stride(0), pages.data.stride(0), recent.data.stride(0), step.pages.stride(1), step.searched, group,
        *((1, 0) if chosen is None else chosen.shape[1:]), op.window,
        float(op.scoring.scale), float(op.scoring.softcap) or None,
        pages.page_size, pages.ratio, op.block, pages.width, pages.value_start, **config, **early_start(out),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride", "count"])
def _read_recent(
    out, pages, tables, segments, page_stride, table_stride, count,
    PAGE_SIZE: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    take_turn()
    row, members = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    segment, position = find_row(segments, count, row)
    at, table = position - TOKENS + 1 + members, tables + segment.to(tl.int64) * table_stride
    present = (at >= 0) & (members < TOKENS)
    rows = pages + find_entries(table, at, present, page_stride, WIDTH, PAGE_SIZE, 1)
    store_rows(
        out + (row * TOKENS + members) * WIDTH, members < TOKENS, load_part(rows, present, 0, COLUMNS, WIDTH), WIDTH
    )


def read_recent(op: ReadRecent, tokens: Tensor) -> Tensor:
    pages, step, columns = op.pages, Segments.of(op.pages.batch, tokens), block_for(op.pages.width)
    out, rows = tokens.new_empty(len(tokens), op.count, pages.width), block_for(op.count, 1, max(4096 // columns, 1))
    _read_recent[len(tokens), cdiv(op.count, rows)](
        out, pages.data, step.pages[pages.group], step.table, pages.data.stride(0), step.pages.stride(1), step.searched,
        pages.page_size, op.count, pages.width, rows, columns, **early_start(out),
    )  # fmt: skip
    return out
