"""Attention on pages laid out as [page_size, heads, width].

The query heads that share a key head are rows of one tile, so each key is read once. Segments of one row get a launch
of their own, which cuts their keys into splits that run side by side. The last split to end merges them. Where such
segments share a prefix, an earlier launch reads it once for all of them, as further splits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton.card import card_of
from regraft.kernels.triton.common import (
    FIELDS,
    Segments,
    block_for,
    cdiv,
    dense_rows,
    find_entries,
    find_tile,
    is_last_to_arrive,
    load_rows,
    load_source_length,
    only_if,
)
from regraft.kernels.triton.overlap import early_start, prefetch, skip_turn, take_turn
from regraft.kernels.triton.scans import ANY_LENGTH
from regraft.kernels.triton.softmax import (
    absorb,
    absorb_all,
    finish,
    load_part,
    prompt_tiles,
    score,
    start,
    store_rows,
    tiles,
)

MOST_SPLITS = 32
MOST_SHARED_SPLITS = tl.constexpr(16)
MERGE_BLOCK = 4096  # elements that are loaded at once
FEWEST_SPLITS = 4  # even in a full batch, so that one long request does not finish far behind the others
SHORTEST_SPLIT, SHORTEST_SPLIT_IN_A_FULL_BATCH = 64, 1024  # in keys


@triton.jit
def _visible(positions, end, window, chunk, CAUSAL: tl.constexpr):
    """The first key that each query sees, and the one after the last."""
    chunk_start = positions - positions % tl.maximum(chunk, 1)
    low = tl.where(window > 0, tl.maximum(positions - window + 1, 0), 0)
    low = tl.where(chunk > 0, tl.maximum(low, chunk_start), low)
    if CAUSAL:
        high = positions + 1
    else:
        high = tl.where(window > 0, tl.minimum(positions + window, end), end)
        high = tl.where(chunk > 0, tl.minimum(high, chunk_start + chunk), high)
    return low, high


@triton.jit
def _shared_prefix(sharing, segment, group, QUERIES: tl.constexpr):
    """The run of segments that this one shares keys with, its tiles, and how the keys are split among its programs."""
    first, members, keys = (
        tl.load(sharing + 3 * segment),
        tl.load(sharing + 3 * segment + 1),
        tl.load(sharing + 3 * segment + 2),
    )
    query_tiles = tl.maximum(tl.cdiv(members * group, QUERIES), 1)
    span = (
        tl.maximum(tl.cdiv(keys, tl.minimum(tl.maximum(members // query_tiles, 1), MOST_SHARED_SPLITS) * 128), 1) * 128
    )
    return first, members, keys, query_tiles, span


@triton.jit
def _prefetch_keys(pages, table, begin, end, page_stride, slot_stride, PAGE_SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """The first ones, which the weights have pushed out of the L2 cache since the last step."""
    at, lines = (
        begin + tl.arange(0, 128),
        tl.arange(0, 4)[None, :] * (1024 // pages.dtype.element_ty.primitive_bitwidth),
    )
    keys = pages + find_entries(table, at, at < end, page_stride, slot_stride, PAGE_SIZE, 1)
    prefetch(keys[:, None] + lines, (at < end)[:, None] & (lines < WIDTH))


@triton.jit
def _merge(
    parts, log_weights, out, present, count, VALUE_DIM: tl.constexpr, VALUES: tl.constexpr, SPLITS: tl.constexpr
):
    """The pointers are those of each head's first split, and of its output."""
    greatest, weight, total = start(None, present, present, VALUES)
    columns = tl.arange(0, VALUES)[None, None, :]
    for first in range(0, count, SPLITS):
        split = (first + tl.arange(0, SPLITS))[None, :]
        written = present[:, None] & (split < count)
        logs = tl.load(log_weights[:, None] + split, written, float("-inf"), cache_modifier=".cg")
        places = (parts[:, None] + split * VALUE_DIM)[:, :, None] + columns
        values = tl.load(places, written[:, :, None] & (columns < VALUE_DIM), 0.0, cache_modifier=".cg")
        raised = tl.maximum(greatest, tl.max(logs, 1))
        base = tl.where(raised == float("-inf"), 0.0, raised)
        kept, weights = tl.exp(greatest - base), tl.exp(logs - base[:, None])
        greatest, weight = raised, weight * kept + tl.sum(weights, 1)
        total = total * kept[:, None] + tl.sum(values * weights[:, :, None], 1)
    store_rows(out, present, finish(weight, total), VALUE_DIM)


@triton.jit(
    do_not_specialize=["table_stride", "count", "window", "chunk", "reach", "shortest_split", "slots", "longest"]
)
def _attend(
    queries, out, parts, log_weights, arrivals, pages, tables, segments, sharing, sinks, bias, slopes, ahead,
    query_stride, page_stride, slot_stride, table_stride, sinks_stride, bias_stride,
    count, scale, softcap, window, chunk, reach, shortest_split, slots, longest,
    KIND: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, CAUSAL: tl.constexpr, CROSS: tl.constexpr,
    PLAIN: tl.constexpr, TOKEN_BIAS: tl.constexpr, WIDTH: tl.constexpr, VALUE_START: tl.constexpr,
    SHARED_QUERIES: tl.constexpr, MERGED: tl.constexpr, MERGED_SPLITS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_MAIN: tl.constexpr, KEY_REST: tl.constexpr,
    VALUES: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """KIND is "prompt", "single" or "shared". `parts` and `log_weights` are [segments, query heads, slots, ...].

    With PLAIN, a score is only a product times a positive scale. Prompts of more than `longest` rows are left out.
    """
    head, query_heads, split = tl.program_id(1), tl.num_programs(1) * GROUP, tl.program_id(2)
    if KIND == "prompt":  # last tiles first: they have the most keys
        segment, first = find_tile(segments, FIELDS, count, tl.num_programs(0) - 1 - tl.program_id(0), GROUP, QUERIES)
        first_row, length, position = load_rows(segments, segment)
        is_idle = (length == 1) | (length > longest) | (first >= length * GROUP)
    elif KIND == "shared":  # the run is like a prompt whose tokens all see the same keys
        segment, length, end, query_tiles, span = _shared_prefix(sharing, tl.program_id(0), GROUP, QUERIES)
        first_row, _, position = load_rows(segments, segment)
        first, split = (tl.program_id(0) - segment) % query_tiles * QUERIES, (tl.program_id(0) - segment) // query_tiles
        begin, end = split * span, tl.minimum(end, (split + 1) * span)
        is_idle = begin >= end
    else:
        segment, first = tl.program_id(0) % count, tl.program_id(0) // count * QUERIES
        first_row, length, position = load_rows(segments, segment)
        keys_end = load_source_length(segments, segment) if CROSS else position + 1
        begin, end = _visible(position, keys_end, window, chunk, CAUSAL)
        shared_splits = 0
        if sharing is not None:
            _, _, begin, _, span = _shared_prefix(sharing, segment, GROUP, SHARED_QUERIES)
            shared_splits = tl.cdiv(begin, span)
        span = tl.cdiv(tl.maximum(tl.cdiv(end - begin, tl.num_programs(2)), shortest_split), KEYS) * KEYS
        splits, begin = tl.cdiv(end - begin, span), begin + split * span
        end = tl.minimum(end, begin + span)
        is_idle = (length != 1) | (begin >= end)
    if is_idle:
        skip_turn()
        return

    members = first + tl.arange(0, QUERIES)
    present, table = members < length * GROUP, tables + segment.to(tl.int64) * table_stride
    tokens, heads = tl.minimum(members // GROUP, length - 1), head * GROUP + members % GROUP
    pages += head * WIDTH
    if KIND == "single":
        _prefetch_keys(pages, table, begin, end, page_stride, slot_stride, PAGE_SIZE, WIDTH)
    take_turn()
    if KIND == "prompt":
        keys_end = load_source_length(segments, segment) if CROSS else position + length
        low, high = _visible(position + tokens, keys_end, window, chunk, CAUSAL)
        if ahead is not None:
            high = tl.minimum(high + tl.load(ahead + first_row + tokens).to(tl.int32), keys_end)
        # Pages before `begin` may have been given back, and slots from `end` on may hold anything.
        begin, end, seen_from, seen_to = tl.min(low), tl.max(high), tl.max(low), tl.min(high)
    else:
        seen_from, seen_to = begin, end

    rows = queries + (first_row + tokens) * query_stride + heads * KEY_DIM
    main = load_part(rows, present, 0, KEY_MAIN, KEY_DIM)
    rest = load_part(rows, present, KEY_MAIN, KEY_REST, KEY_DIM) if KEY_REST else main
    greatest, weight, total = start(
        sinks, (first_row + tokens) * sinks_stride + heads, only_if(present, split == 0), VALUES
    )
    skipped = 0
    if PLAIN and KIND != "single":  # the blocks that every query sees whole need no mask
        seen_from = begin + tl.cdiv(seen_from - begin, KEYS) * KEYS
        skipped = tl.maximum(seen_to - seen_from, 0) // KEYS * KEYS
        for block in range(seen_from, seen_from + skipped, KEYS):
            at, whole = block + tl.arange(0, KEYS), tl.full((KEYS,), True, tl.int1)
            keys = pages + find_entries(table, at, whole, page_stride, slot_stride, PAGE_SIZE, 1)
            products = score(main, rest, keys, whole, 1.0, None, KEY_REST, KEY_DIM)
            values = load_part(keys + VALUE_START, whole, 0, VALUES, VALUE_DIM).to(main.dtype)
            greatest, weight, total = absorb_all(greatest, weight, total, products, scale, values)
    for block in range(begin, end - skipped, KEYS):
        at = block + tl.where(block >= seen_from, skipped, 0) + tl.arange(0, KEYS)
        keys = pages + find_entries(table, at, at < end, page_stride, slot_stride, PAGE_SIZE, 1)
        scores = score(main, rest, keys, at < end, scale, softcap, KEY_REST, KEY_DIM)
        if TOKEN_BIAS:
            back = tl.minimum(tl.maximum((position + tokens)[:, None] - at[None, :], 0), reach)
            scores += tl.load(bias + ((first_row + tokens) * bias_stride + heads * (reach + 1))[:, None] + back)
        elif bias is not None:
            distances = tl.minimum(tl.maximum(at[None, :] - (position + tokens)[:, None], -reach), reach)
            scores += tl.load(bias + heads[:, None] * (2 * reach + 1) + reach + distances)
        if slopes is not None:
            scores += tl.load(slopes + heads)[:, None] * (at[None, :] - (position + tokens)[:, None])
        seen = (at[None, :] >= low[:, None]) & (at[None, :] < high[:, None]) if KIND == "prompt" else at[None, :] < end
        values = load_part(keys + VALUE_START, at < end, 0, VALUES, VALUE_DIM).to(main.dtype)
        greatest, weight, total = absorb(greatest, weight, total, tl.where(seen, scores, float("-inf")), values)

    result, own = finish(weight, total), out + ((first_row + tokens) * query_heads + heads) * VALUE_DIM
    places = ((segment + tokens).to(tl.int64) * query_heads + heads) * slots + split
    if KIND == "prompt":
        store_rows(own, present, result, VALUE_DIM)
    elif KIND == "shared":
        store_rows(parts + places * VALUE_DIM, present, result, VALUE_DIM)
        tl.store(log_weights + places, greatest + tl.log(weight), present)
    elif shared_splits + splits == 1:
        store_rows(own, present, result, VALUE_DIM)
    else:
        store_rows(parts + (places + shared_splits) * VALUE_DIM, present, result, VALUE_DIM)
        tl.store(log_weights + places + shared_splits, greatest + tl.log(weight), present)
        if is_last_to_arrive(arrivals + tl.program_id(0) * tl.num_programs(1) + head, splits):
            merged = first + tl.arange(0, MERGED)
            firsts = (segment.to(tl.int64) * query_heads + head * GROUP + merged) * slots
            _merge(
                parts + firsts * VALUE_DIM, log_weights + firsts,
                out + (first_row * query_heads + head * GROUP + merged) * VALUE_DIM, merged < GROUP,
                shared_splits + splits, VALUE_DIM, VALUES, MERGED_SPLITS,
            )  # fmt: skip


def _splitting(op: ops.PagedAttention, programs: int, device: torch.device) -> tuple[int, int]:
    """How many splits to launch, and the fewest keys for each. No request's length has a say: a graph keeps both."""
    wanted = cdiv(2 * card_of(device).processors, programs)
    shortest = SHORTEST_SPLIT if wanted > 1 else SHORTEST_SPLIT_IN_A_FULL_BATCH
    room = op.pages.batch.page_tables.shape[2] * op.pages.page_size
    longest = min(room, op.mask_spec.window or room, op.mask_spec.chunk or room)
    return min(max(wanted, FEWEST_SPLITS), MOST_SPLITS, cdiv(longest, shortest)), shortest


def paged_attention(
    arrivals: Tensor, op: ops.PagedAttention, queries: Tensor, *extras: Tensor, longest: int = ANY_LENGTH
) -> Tensor:
    pages, step = op.pages, Segments.of(op.pages.batch, queries, *extras)
    group, tables = queries.shape[1] // pages.heads, step.pages[pages.group]
    queries = dense_rows(queries, group * pages.heads, pages.key_dim)
    out = queries.new_empty(*queries.shape[:2], pages.value_dim)
    sizes = pages.key_dim, pages.value_dim, max(queries.itemsize, pages.data.itemsize)
    own = {name: tensor.contiguous() for name, tensor in op.named(extras).items()}  # those of each token
    reach = own["bias"].shape[2] - 1 if "bias" in own else 0 if op.bias is None else op.bias.shape[1] // 2
    sinks, bias = own.get("sinks", op.scoring.sinks), own.get("bias", op.bias)
    strides = [own[name].shape[1:].numel() if name in own else 0 for name in ("sinks", "bias")]
    is_unbiased = bias is None and op.slopes is None
    for_many, for_one = prompt_tiles(*sizes, card_of(queries.device)), tiles(*sizes, group)
    shares = (
        step.sharing is not None and is_unbiased and op.mask_spec == ops.MaskSpec() and group <= for_many["QUERIES"]
    )
    merged = block_for(group, 1, for_one["QUERIES"])

    def attend(kind: str, grid: tuple[int, ...], config: dict, *partial: Tensor, shortest: int = 0) -> None:
        _attend[grid](
            queries, out, *partial or (None, None), arrivals, pages.data, tables, step.table,
            step.sharing[pages.group] if step.sharing is not None and shares and partial else None,
            None if kind == "shared" else sinks, bias, op.slopes, own.get("ahead"),
            queries.stride(0), pages.data.stride(0), pages.data.shape[1] // pages.page_size, tables.stride(0), *strides,
            step.total, float(op.scoring.scale), float(op.scoring.softcap) or None,
            op.mask_spec.window, op.mask_spec.chunk, reach, shortest, partial[1].shape[2] if partial else 0, longest,
            kind, group, pages.page_size, op.mask_spec.causal, op.mask_spec.cross,
            is_unbiased and not op.scoring.softcap and op.scoring.scale > 0, "bias" in own, pages.width,
            pages.value_start, for_many["QUERIES"], merged, max(MERGE_BLOCK // merged // for_one["VALUES"], 1),
            **config, **early_start(out),
        )  # fmt: skip

    if not step.all_single:
        attend("prompt", (len(queries) * group // for_many["QUERIES"] + step.total, pages.heads), for_many)
    if step.has_single:
        programs = step.total * cdiv(group, for_one["QUERIES"])
        splits, shortest = _splitting(op, programs * pages.heads, queries.device)
        if programs * pages.heads > len(arrivals):
            splits, shares = 1, False
        slots = splits + MOST_SHARED_SPLITS.value * shares
        log_weights = queries.new_empty(step.total, queries.shape[1], slots, dtype=torch.float32)
        parts = log_weights.new_empty(*log_weights.shape, pages.value_dim)
        if shares:
            attend("shared", (step.total, pages.heads), for_many, parts, log_weights)
        attend("single", (programs, pages.heads, splits), for_one, parts, log_weights, shortest=shortest)
    return out
