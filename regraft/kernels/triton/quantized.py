"""Products with quantised weights, which are dequantised a tile at a time. The inputs are not rounded."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.quantized import GROUP_UNIT, Codes
from regraft.kernels.quantized.format import table_on
from regraft.kernels.triton.common import cdiv, dense_rows, find_tile, only_if, product
from regraft.kernels.triton.experts import SORT_BLOCK, sort_by_expert

# By the mean number of rows for each matrix: rows, columns and depth of a tile, warps, and stages.
_TILES = ((16, (16, 32, 128, 4, 3)), (128, (64, 64, 64, 4, 3)), (float("inf"), (128, 128, 64, 8, 3)))


@triton.jit
def _plane(
    words, lines, wanted, begin, padded,
    BITS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """What one of the planes that bits.py describes adds to the codes, int32 [COLUMNS, DEPTH] from `begin` on."""
    FIRST: tl.constexpr = BITS & -2 * WIDTH  # noqa: N806
    at, length, members = tl.arange(0, DEPTH * WIDTH // 32), padded // 32 * BITS, tl.arange(0, 32 // WIDTH)
    at = (begin // 32 + at // WIDTH) * BITS + FIRST + at % WIDTH
    data = tl.load(words + lines[:, None] * length + at[None, :], wanted[:, None] & (at < length)[None, :], 0)
    fields = data[:, :, None] >> (members % 4 * 8 + members // 4 * WIDTH)[None, None, :] & (1 << WIDTH) - 1
    return tl.reshape(fields, (COLUMNS, DEPTH)) << FIRST


@triton.jit
def _widen(x, KIND: tl.constexpr):
    """To float32. Floats of one byte come as integers, since not every GPU converts them."""
    if KIND == "float8_e4m3fn":
        bits = x.to(tl.int32)
        x = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif KIND == "float8_e5m2":
        x = (x.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    elif KIND == "float8_e8m0fnu":
        x = (x.to(tl.int32) << 23 | tl.where((x == 0) | (x == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def _of_runs(part, lines, wanted, starts, padded, size):
    """[columns, starts], from a part that has one number for each `size` inputs. Past its end it repeats the last."""
    run = tl.minimum(starts, padded - 1) // size
    return tl.load(part + lines[:, None] * (padded // size) + run[None, :], wanted[:, None], 1)


@triton.jit
def _weights(
    words, table, scales, zeros, offsets, super_scales, super_offsets, lines, wanted, begin, padded, group, super_size,
    BITS: tl.constexpr, LOWEST: tl.constexpr, CODE: tl.constexpr, SCALE: tl.constexpr, DIVIDES: tl.constexpr,
    SPAN: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """float32 [COLUMNS, DEPTH] from `begin` on. `lines` are the columns, counted through all matrices."""
    codes = tl.zeros((COLUMNS, DEPTH), tl.int32)
    for power in tl.static_range(4):
        if BITS >> power & 1:
            codes |= _plane(words, lines, wanted, begin, padded, BITS, 1 << power, COLUMNS, DEPTH)
    values = _widen(codes + LOWEST, CODE) if table is None else tl.load(table + codes)
    values, starts = tl.reshape(values, (COLUMNS, DEPTH // SPAN, SPAN)), begin + SPAN * tl.arange(0, DEPTH // SPAN)
    if zeros is not None:
        values -= _of_runs(zeros, lines, wanted, starts, padded, group).to(tl.float32)[:, :, None]
    stored = _of_runs(scales, lines, wanted, starts, padded, group)
    scale = _widen(stored & 15 if SCALE == "uint8" else stored, SCALE)
    if super_scales is not None:
        upper = _of_runs(super_scales, lines, wanted, starts, padded, super_size).to(tl.float32)
        scale = scale / upper if DIVIDES else scale * upper
    values *= scale[:, :, None]
    if offsets is not None:
        stored = _of_runs(offsets, lines, wanted, starts, padded, group)
        offset = (stored >> 4 if SCALE == "uint8" else stored).to(tl.float32)
        if super_offsets is not None:
            offset *= _of_runs(super_offsets, lines, wanted, starts, padded, super_size).to(tl.float32)
        values += offset[:, :, None]
    return tl.reshape(values, (COLUMNS, DEPTH))


@triton.jit(do_not_specialize=["groups", "choices", "count"])
def _multiply(
    x, pair_list, starts, order, bias, out, token_stride, choice_stride, groups, choices, count, columns, depth,
    words, table, scales, zeros, offsets, super_scales, super_offsets, padded, super_size,
    GROUP: tl.constexpr, BITS: tl.constexpr, LOWEST: tl.constexpr, CODE: tl.constexpr, SCALE: tl.constexpr,
    DIVIDES: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Pairs are listed by group, as in experts.py. With no list, all `count` rows take the first matrix."""
    column_tiles = tl.cdiv(columns, COLUMNS)
    tile, members = tl.program_id(0) // column_tiles, tl.arange(0, ROWS)
    if pair_list is not None:
        group, first = find_tile(starts, 1, groups + 1, tile, 1, ROWS)
        first += tl.load(starts + group)
        rows = tl.load(starts + group + 1) - first
        pairs = tl.load(pair_list + first + members, members < rows, 0)
    else:
        group, rows, pairs = tl.zeros((), tl.int32), count - tile * ROWS, tile * ROWS + members
    if rows <= 0:
        return

    present, pairs = members < rows, pairs.to(tl.int64)
    outputs = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    wanted, lines = outputs < columns, group.to(tl.int64) * columns + outputs
    inputs = x + pairs // choices * token_stride + pairs % choices * choice_stride
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for begin in range(0, tl.where(group < groups, depth, 0), DEPTH):
        at = begin + tl.arange(0, DEPTH)
        inside = at < depth
        if order is not None:
            at = tl.load(order + group.to(tl.int64) * depth + at, inside, 0)
        left = tl.load(inputs[:, None] + at[None, :], present[:, None] & inside[None, :], 0.0)
        right = _weights(
            words, table, scales, zeros, offsets, super_scales, super_offsets, lines, wanted, begin, padded, GROUP,
            super_size, BITS, LOWEST, CODE, SCALE, DIVIDES, SPAN, COLUMNS, DEPTH,
        )  # fmt: skip
        total = product(left, tl.trans(right), total)
    if bias is not None:
        total += tl.load(bias + lines, only_if(wanted, group < groups), 0.0)
    tl.store(out + pairs[:, None] * columns + outputs[None, :], total, present[:, None] & wanted[None, :])


def _arguments(weight: Codes) -> list[Any]:
    """Those of `_multiply` from `words` to `SPAN`."""
    format, scales = weight.format, weight.scales
    table = table_on(format.table, scales.device) if format.table else None
    offsets = scales if scales.dtype == torch.uint8 else weight.offsets
    kinds = [str(dtype).removeprefix("torch.") for dtype in (format.float8, scales.dtype)]
    return [
        *(weight.data.view(torch.int32), table, scales.view(torch.uint8) if "float8" in kinds[1] else scales),
        *(weight.zeros, offsets, weight.super_scales, weight.super_offsets, format.padded(weight.depth)),
        *(format.super_size, format.group_size, format.bits, 0 if format.float8 else format.lowest, *kinds),
        *(format.super_divides, min(format.group_size, GROUP_UNIT)),
    ]


def _product(op: Any, x: Tensor, ids: Tensor | None) -> Tensor:
    """x [tokens, 1 or choices, depth] -> [tokens, choices, columns]"""
    weight, choices = op.weight, 1 if ids is None else ids.shape[1]
    out, count = x.new_empty(len(x), choices, weight.columns), len(x) * choices
    if not count:
        return out
    per_group = count / weight.groups if x.itemsize == 2 else min(count / weight.groups, 128)
    rows, columns, depth, warps, stages = next(tile for most, tile in _TILES if per_group <= most)
    pair_list, starts, row_tiles = None, None, cdiv(count, rows)
    if ids is not None:
        pair_list, starts = (ids.new_empty(size, dtype=torch.int32) for size in (count, weight.groups + 2))
        sort_by_expert[(weight.groups + 1,)](ids.contiguous(), pair_list, starts, count, weight.groups, SORT_BLOCK)
        row_tiles = count // rows + weight.groups + 1
    _multiply[(row_tiles * cdiv(weight.columns, columns),)](
        x, pair_list, starts, weight.order, op.bias, out,
        x.stride(0), 0 if x.shape[1] == 1 else weight.depth, weight.groups, choices, count, weight.columns,
        weight.depth, *_arguments(weight), rows, columns, depth, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def linear(op: ops.Linear, x: Tensor) -> Tensor:
    return _product(op, dense_rows(x, op.weight.depth)[:, None], None)[:, 0]


def grouped_linear(op: ops.GroupedLinear, x: Tensor, ids: Tensor) -> Tensor:
    if len(x) != len(ids):
        raise ValueError(f"a kernel got {len(x)} rows, and ids for {len(ids)}")
    return _product(op, dense_rows(x, 1 if x.shape[1] == 1 else ids.shape[1], op.weight.depth), ids)
