"""Attention on pages laid out as [page_size, heads, width].

The query heads that share a key head are rows of one tile, so each key is read once. Segments of one row get a launch
of their own, which cuts their keys into splits that run side by side and are merged afterwards.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton.common import (
    FIELDS,
    Segments,
    cdiv,
    dense_rows,
    find_entries,
    find_tile,
    load_rows,
    load_source_length,
    only_if,
    processors,
)
from regraft.kernels.triton.overlap import early_start, take_turn
from regraft.kernels.triton.softmax import absorb, finish, load_part, score, start, store_rows, tiles

MOST_SPLITS = 32
MERGE_BLOCK = 2048  # elements for each program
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


@triton.jit(do_not_specialize=["table_stride", "count", "group", "window", "chunk", "reach", "shortest_split"])
def _attend(
    queries, out, log_weights, pages, tables, segments, sinks, bias, slopes, ahead,
    query_stride, page_stride, slot_stride, table_stride, sinks_stride, bias_stride,
    count, group, scale, softcap, window, chunk, reach, shortest_split,
    PAGE_SIZE: tl.constexpr, CAUSAL: tl.constexpr, CROSS: tl.constexpr, SINGLE: tl.constexpr,
    TOKEN_BIAS: tl.constexpr, WIDTH: tl.constexpr, VALUE_START: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_MAIN: tl.constexpr, KEY_REST: tl.constexpr,
    VALUES: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """With SINGLE, `out` and `log_weights` are [segments, query heads, splits, ...]."""
    take_turn()
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if SINGLE:
        segment, first = tl.program_id(0) % count, tl.program_id(0) // count * QUERIES
    else:  # last tiles first: they have the most keys
        segment, first = find_tile(segments, FIELDS, count, tl.num_programs(0) - 1 - tl.program_id(0), group, QUERIES)
    first_row, length, position = load_rows(segments, segment)
    if ((length == 1) != SINGLE) | (first >= length * group):
        return

    members = first + tl.arange(0, QUERIES)
    present = members < length * group
    tokens, heads = tl.minimum(members // group, length - 1), head * group + members % group
    keys_end = load_source_length(segments, segment) if CROSS else position + length
    low, high = _visible(position + tokens, keys_end, window, chunk, CAUSAL)
    if ahead is not None:
        high = tl.minimum(high + tl.load(ahead + first_row + tokens).to(tl.int32), keys_end)
    # Pages before `begin` may have been given back, and slots from `end` on may hold anything.
    begin, end = tl.min(low), tl.max(high)
    if SINGLE:
        span = tl.cdiv(tl.maximum(tl.cdiv(end - begin, splits), shortest_split), KEYS) * KEYS
        begin += split * span
        end = tl.minimum(end, begin + span)
        places = (segment.to(tl.int64) * tl.num_programs(1) * group + heads) * splits + split
        if begin >= end:
            tl.store(log_weights + places, float("-inf"), present)
            return
    else:
        places = (first_row + tokens) * tl.num_programs(1) * group + heads

    rows = queries + (first_row + tokens) * query_stride + heads * KEY_DIM
    main = load_part(rows, present, 0, KEY_MAIN, KEY_DIM)
    rest = load_part(rows, present, KEY_MAIN, KEY_REST, KEY_DIM) if KEY_REST else main
    greatest, weight, total = start(
        sinks, (first_row + tokens) * sinks_stride + heads, only_if(present, split == 0), VALUES
    )
    table = tables + segment.to(tl.int64) * table_stride
    for block in range(begin, end, KEYS):
        at = block + tl.arange(0, KEYS)
        keys = pages + (find_entries(table, at, at < end, page_stride, slot_stride, PAGE_SIZE, 1) + head * WIDTH)
        scores = score(main, rest, keys, at < end, scale, softcap, KEY_REST, KEY_DIM)
        if TOKEN_BIAS:
            back = tl.minimum(tl.maximum((position + tokens)[:, None] - at[None, :], 0), reach)
            scores += tl.load(bias + ((first_row + tokens) * bias_stride + heads * (reach + 1))[:, None] + back)
        elif bias is not None:
            distances = tl.minimum(tl.maximum(at[None, :] - (position + tokens)[:, None], -reach), reach)
            scores += tl.load(bias + heads[:, None] * (2 * reach + 1) + reach + distances)
        if slopes is not None:
            scores += tl.load(slopes + heads)[:, None] * (at[None, :] - (position + tokens)[:, None])
        scores = tl.where((at[None, :] >= low[:, None]) & (at[None, :] < high[:, None]), scores, float("-inf"))
        values = load_part(keys + VALUE_START, at < end, 0, VALUES, VALUE_DIM).to(main.dtype)
        greatest, weight, total = absorb(greatest, weight, total, scores, values)

    store_rows(out + places * VALUE_DIM, present, finish(weight, total), VALUE_DIM)
    if SINGLE:
        tl.store(log_weights + places, greatest + tl.log(weight), present)


@triton.jit(do_not_specialize=["heads", "splits"])
def _merge(
    parts, log_weights, out, segments, heads, splits,
    VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, SPLITS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    take_turn()
    segment = tl.program_id(0)
    row, length, _ = load_rows(segments, segment)
    if length != 1:
        return
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    split, columns = tl.arange(0, SPLITS)[None, :], tl.arange(0, VALUES)[None, :]
    places = (segment.to(tl.int64) * heads + head) * splits + split
    logs = tl.load(log_weights + places, (head < heads) & (split < splits), float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 1)[:, None])
    written = (logs != float("-inf"))[:, :, None] & (columns < VALUE_DIM)[:, None, :]
    values = tl.load(parts + places[:, :, None] * VALUE_DIM + columns[:, None, :], written, 0.0)
    merged = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + (row * heads + head) * VALUE_DIM + columns, merged, (head < heads) & (columns < VALUE_DIM))


def _splitting(op: ops.PagedAttention, programs: int, device: torch.device) -> tuple[int, int]:
    """How many splits to launch, and the fewest keys for each. No request's length has a say: a graph keeps both."""
    wanted = cdiv(2 * processors(device), programs)
    shortest = SHORTEST_SPLIT if wanted > 1 else SHORTEST_SPLIT_IN_A_FULL_BATCH
    room = op.pages.batch.page_tables.shape[2] * op.pages.page_size
    longest = min(room, op.mask_spec.window or room, op.mask_spec.chunk or room)
    return min(max(wanted, FEWEST_SPLITS), MOST_SPLITS, cdiv(longest, shortest)), shortest


def paged_attention(op: ops.PagedAttention, queries: Tensor, *extras: Tensor) -> Tensor:
    pages, step = op.pages, Segments.of(op.pages.batch, queries, *extras)
    group, tables = queries.shape[1] // pages.heads, step.pages[pages.group]
    queries = dense_rows(queries, group * pages.heads, pages.key_dim)
    out = queries.new_empty(*queries.shape[:2], pages.value_dim)
    sizes = pages.key_dim, pages.value_dim, max(queries.itemsize, pages.data.itemsize)
    own = {name: tensor.contiguous() for name, tensor in op.named(extras).items()}  # those of each token
    reach = own["bias"].shape[2] - 1 if "bias" in own else 0 if op.bias is None else op.bias.shape[1] // 2
    tensors = own.get("sinks", op.scoring.sinks), own.get("bias", op.bias), op.slopes, own.get("ahead")
    strides = [own[name].shape[1:].numel() if name in own else 0 for name in ("sinks", "bias")]

    def attend(grid: tuple[int, ...], into: Tensor, log_weights: Tensor | None, shortest: int, config: dict) -> None:
        _attend[grid](
            queries, into, log_weights, pages.data, tables, step.table, *tensors,
            queries.stride(0), pages.data.stride(0), pages.data.shape[1] // pages.page_size, tables.stride(0), *strides,
            step.total, group, float(op.scoring.scale), float(op.scoring.softcap) or None,
            op.mask_spec.window, op.mask_spec.chunk, reach, shortest,
            PAGE_SIZE=pages.page_size, CAUSAL=op.mask_spec.causal, CROSS=op.mask_spec.cross,
            SINGLE=log_weights is not None, TOKEN_BIAS="bias" in own, WIDTH=pages.width, VALUE_START=pages.value_start,
            **config, **early_start(out),
        )  # fmt: skip

    if step.single < step.total:
        config = tiles(*sizes, None)
        attend((len(queries) * group // config["QUERIES"] + step.total, pages.heads), out, None, 0, config)
    if step.single:
        config = tiles(*sizes, group)
        head_tiles = cdiv(group, config["QUERIES"])
        splits, shortest = _splitting(op, step.single * head_tiles * pages.heads, queries.device)
        log_weights = queries.new_empty(step.total, queries.shape[1], splits, dtype=torch.float32)
        parts = log_weights.new_empty(*log_weights.shape, pages.value_dim)
        attend((step.total * head_tiles, pages.heads, splits), parts, log_weights, shortest, config)
        held = FEWEST_SPLITS if splits <= FEWEST_SPLITS else MOST_SPLITS
        heads, together = queries.shape[1], max(MERGE_BLOCK // held // config["VALUES"], 1)
        _merge[step.total, cdiv(heads, together)](
            parts, log_weights, out, step.table, heads, splits, pages.value_dim, together, held, config["VALUES"],
            **early_start(out),
        )  # fmt: skip
    return out
