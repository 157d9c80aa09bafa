"""Products with quantised weights, which are dequantised a tile at a time. The inputs are not rounded."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton.common import cdiv, dense_rows, find_tile, only_if, product
from regraft.kernels.triton.experts import SORT_BLOCK, sort_by_expert

# By the mean number of rows for each matrix: rows, columns and depth of a tile, warps, and stages.
_TILES = ((16, (16, 32, 128, 4, 3)), (128, (64, 64, 64, 4, 3)), (float("inf"), (128, 128, 64, 8, 3)))


@triton.jit
def _weights(
    codes, scales, zeros, lines, wanted, begin, runs,
    BITS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """float32 [COLUMNS, DEPTH] from `begin` on. `lines` are the columns, counted through all matrices."""
    at = begin * BITS // 8 + tl.arange(0, DEPTH * BITS // 8)
    width = runs * (GROUP * BITS // 8)
    data = tl.load(codes + lines[:, None] * width + at[None, :], wanted[:, None] & (at < width)[None, :], 0)
    if BITS == 8:
        values = data.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        values = tl.interleave(data & 15, data >> 4).to(tl.float32) - 8
    values = tl.reshape(values, (COLUMNS, DEPTH // 32, 32))
    run = (begin + 32 * tl.arange(0, DEPTH // 32)) // GROUP
    places, inside = lines[:, None] * runs + run[None, :], wanted[:, None] & (run < runs)[None, :]
    if zeros is not None:
        values -= tl.load(zeros + places, inside, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(values * tl.load(scales + places, inside, 0.0).to(tl.float32)[:, :, None], (COLUMNS, DEPTH))


@triton.jit(do_not_specialize=["groups", "choices", "count"])
def _multiply(
    x, pair_list, starts, codes, scales, zeros, order, bias, out,
    token_stride, choice_stride, groups, choices, count, columns, depth, runs,
    BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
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
        right = _weights(codes, scales, zeros, lines, wanted, begin, runs, BITS, GROUP, COLUMNS, DEPTH)
        total = product(left, tl.trans(right), total)
    if bias is not None:
        total += tl.load(bias + lines, only_if(wanted, group < groups), 0.0)
    tl.store(out + pairs[:, None] * columns + outputs[None, :], total, present[:, None] & wanted[None, :])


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
        x, pair_list, starts, weight.data, weight.scales, weight.zeros, weight.order, op.bias, out,
        x.stride(0), 0 if x.shape[1] == 1 else weight.depth, weight.groups, choices, count,
        weight.columns, weight.depth, weight.format.runs(weight.depth),
        weight.format.bits, weight.format.group_size, rows, columns, depth, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def linear(op: ops.Linear, x: Tensor) -> Tensor:
    return _product(op, dense_rows(x, op.weight.depth)[:, None], None)[:, 0]


def grouped_linear(op: ops.GroupedLinear, x: Tensor, ids: Tensor) -> Tensor:
    if len(x) != len(ids):
        raise ValueError(f"a kernel got {len(x)} rows, and ids for {len(ids)}")
    return _product(op, dense_rows(x, 1 if x.shape[1] == 1 else ids.shape[1], op.weight.depth), ids)
