"""Products with one matrix for each row. The rows are grouped on the device, so the host never sees the ids.

A pair is one token's use of one expert. All ids that name no expert count as one more group, which gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton.common import FEWEST_COLUMNS_ON_A_CPU, cdiv, dense_rows, find_tile, only_if, product
from regraft.kernels.triton.overlap import early_start, take_turn

SORT_BLOCK = 1024

# By the mean number of pairs for each expert: rows, columns and bytes of depth in a tile, warps, and stages.
_TILES = ((8, (16, 64, 256, 4, 4)), (128, (64, 128, 128, 4, 4)), (float("inf"), (128, 128, 128, 8, 3)))


@triton.jit
def _group_of(ids, pairs, present, groups):
    group = tl.load(ids + pairs, present, -1)
    return tl.where((group >= 0) & (group < groups), group, groups).to(tl.int32)


@triton.jit(do_not_specialize=["count", "groups"])
def sort_by_expert(ids, order, starts, count, groups, BLOCK: tl.constexpr):
    """Each program lists the pairs of one group, from `order[starts[group]]` on."""
    take_turn()
    group, place = tl.program_id(0), 0
    for first in range(0, count, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        place += tl.sum((_group_of(ids, pairs, pairs < count, groups) < group).to(tl.int32))
    tl.store(starts + group, place)
    for first in range(0, count, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        mine = (_group_of(ids, pairs, pairs < count, groups) == group) & (pairs < count)
        tl.store(order + place + tl.cumsum(mine.to(tl.int32), 0) - 1, pairs, mine)
        place += tl.sum(mine.to(tl.int32))
    if group == groups:
        tl.store(starts + groups + 1, place)


@triton.jit(do_not_specialize=["groups", "choices", "sorted_pairs"])
def _multiply(
    x, ids, order, starts, matrices, bias, out,
    token_stride, choice_stride, group_stride, column_stride, depth_stride,
    groups, choices, columns, depth, sorted_pairs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Without `sorted_pairs`, each pair has a tile to itself."""
    take_turn()
    column_tiles = tl.cdiv(columns, COLUMNS)
    tile, members = tl.program_id(0) // column_tiles, tl.arange(0, ROWS)
    if sorted_pairs != 0:
        group, first = find_tile(starts, 1, groups + 1, tile, 1, ROWS)
        first += tl.load(starts + group)
        rows = tl.load(starts + group + 1) - first
        pairs = tl.load(order + first + members, members < rows, 0)
    else:
        group, rows, pairs = _group_of(ids, tile, True, groups), tl.full((), 1, tl.int32), tile + 0 * members
    if rows <= 0:
        return

    present, pairs = members < rows, pairs.to(tl.int64)
    outputs = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    inputs = x + pairs // choices * token_stride + pairs % choices * choice_stride
    matrix = matrices + group.to(tl.int64) * group_stride + outputs.to(tl.int64) * column_stride
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for begin in range(0, tl.where(group < groups, depth, 0), DEPTH):
        at = begin + tl.arange(0, DEPTH)
        left = tl.load(inputs[:, None] + at[None, :], present[:, None] & (at < depth)[None, :], 0.0)
        inside = (at < depth)[:, None] & (outputs < columns)[None, :]
        total = product(left, tl.load(matrix[None, :] + at.to(tl.int64)[:, None] * depth_stride, inside, 0.0), total)
    if bias is not None:
        total += tl.load(bias + group.to(tl.int64) * columns + outputs, only_if(outputs < columns, group < groups), 0.0)
    tl.store(out + pairs[:, None] * columns + outputs[None, :], total, present[:, None] & (outputs < columns)[None, :])


def grouped_linear(op: ops.GroupedLinear, x: Tensor, ids: Tensor) -> Tensor:
    weight, (tokens, choices), count = op.weight, ids.shape, ids.numel()
    shared = x.shape[1] == 1
    x, ids = dense_rows(x, 1 if shared else choices, weight.depth), ids.contiguous()
    if len(x) != tokens:
        raise ValueError(f"a kernel got {len(x)} rows, and ids for {tokens}")
    out = x.new_empty(tokens, choices, weight.columns)
    if not count:
        return out
    itemsize = max(x.itemsize, weight.data.itemsize)
    per_group = count / weight.groups if itemsize == 2 else min(count / weight.groups, 128)
    rows, columns, depth_bytes, warps, stages = next(tile for most, tile in _TILES if per_group <= most)
    columns = max(columns, FEWEST_COLUMNS_ON_A_CPU) if x.is_cpu else columns
    order, starts = ids.new_empty(count, dtype=torch.int32), ids.new_empty(weight.groups + 2, dtype=torch.int32)
    if tokens > 1:  # one token's choices differ, so they have nothing to share
        sort_by_expert[(weight.groups + 1,)](ids, order, starts, count, weight.groups, SORT_BLOCK, **early_start(x))
    row_tiles = count // rows + weight.groups + 1 if tokens > 1 else count
    _multiply[(row_tiles * cdiv(weight.columns, columns),)](
        x, ids, order, starts, weight.data, op.bias, out,
        x.stride(0), 0 if shared else weight.depth, *weight.data.stride(),
        weight.groups, choices, weight.columns, weight.depth, int(tokens > 1),
        rows, columns, depth_bytes // itemsize, num_warps=warps, num_stages=stages, **early_start(x),
    )  # fmt: skip
    return out
