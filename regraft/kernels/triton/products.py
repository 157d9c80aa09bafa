"""Products with weights of any format: dense ones, and those with an expert for each row.

One launch reads up to three matrices where they lie. For one row, it starts on them while the kernel before it runs.
With an activation, a program takes the same columns of a gate and of what that multiplies.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.operations import Weight
from regraft.kernels.quantized import Codes
from regraft.kernels.triton.activation import activated
from regraft.kernels.triton.card import card_of
from regraft.kernels.triton.common import (
    FEWEST_COLUMNS_ON_A_CPU,
    block_for,
    cdiv,
    dense_rows,
    find_tile,
    is_last_to_arrive,
    only_if,
    product,
)
from regraft.kernels.triton.experts import group_of, needs_sorting
from regraft.kernels.triton.fused_operations import Products
from regraft.kernels.triton.matrices import Matrix, fetch, load_tile, unit_of, weigh
from regraft.kernels.triton.overlap import early_start, skip_turn, take_turn

MOST_MATRICES = 3
MOST_ROWS, MOST_ROWS_OF_CODES = 64, 256  # of a dense product. Past these cuBLAS serves: an estimate, as the tiles are.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1
    splits: int = 1  # of the depth


def _row_tile(op: Products, unit: int) -> Tile:
    depth, gated = op.weights[0].depth, op.activation is not None
    units = block_for(cdiv(depth, unit), 1, 128)
    columns = (2 if unit == 8 else 8) * max(128 // units, 1) // (1 + gated)
    return Tile(1, columns, units * unit, 4)


def _tile(op: Products, rows: int, row_tiles: int, itemsize: int, device: torch.device) -> Tile:
    """For about so many rows with each matrix."""
    card, weight, matrices = card_of(device), op.weights[0], 1 + (op.activation is not None)
    is_coded, has_experts = isinstance(weight, Codes), row_tiles > 1
    rows = block_for(rows, 16, 32 if itemsize > 2 else 128 if has_experts or card.capability < 90 else 256)
    columns, depth = 128 if rows >= 128 and has_experts else 64, 128 if rows <= 32 and itemsize == 2 else 64
    stage = (rows + matrices * columns) * depth * itemsize
    stages = max(min(card.shared_bytes // stage - is_coded, 4), 1)
    programs = row_tiles * sum(cdiv(width, columns) for width in op.widths)
    splits = 1 if matrices > 1 else min(block_for(card.processors // programs + 1) // 2, 8, weight.depth // 256)
    warps = 8 if matrices * rows * columns >= 16384 else 4
    return Tile(rows, columns, depth, warps, stages, max(splits, 1))


@triton.jit
def _store(total, second, out, bias, group, outputs, pairs, present, width, out_width, ACTIVATION: tl.constexpr):
    """The sums are [outputs, pairs]. `out` and `bias` point at the matrix's first column. A group of -1 has no bias."""
    wanted = outputs < width
    if bias is not None:
        bias += group * (out_width if ACTIVATION is None else 2 * width) + outputs
        total += tl.load(bias, only_if(wanted, group >= 0), 0.0).to(tl.float32)[:, None]
        if ACTIVATION is not None:
            second += tl.load(bias + width, only_if(wanted, group >= 0), 0.0).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        # Rounded as the two products would be, so that an overflow in float16 is one here too.
        gate, up = total.to(out.dtype.element_ty).to(tl.float32), second.to(out.dtype.element_ty).to(tl.float32)
        total = activated(gate, ACTIVATION) * up
    tl.store(out + pairs[None, :] * out_width + outputs[:, None], total, wanted[:, None] & present[None, :])


@triton.jit
def _row_with(
    m, up, up_first, x, ids, bias, out, tile, width, out_width, depth, groups,
    ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr, UNITS: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    outputs, pair, group = tile * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1).to(tl.int64), 0
    columns, is_known = tl.minimum(outputs, width - 1).to(tl.int64), True
    if ids is not None:
        take_turn()
        group = group_of(ids, pair, True, groups).to(tl.int64)
        group, is_known = tl.where(group < groups, group, 0), group < groups
    # Without experts, the first weights are on their way while it waits.
    first = fetch(m, group, columns, 0, depth, UNITS, UNIT)
    first_up = first if ACTIVATION is None else fetch(up, group, columns + up_first, 0, depth, UNITS, UNIT)
    if ids is None:
        take_turn()
    total = weigh(m, first, x, 0, depth)
    second = total if ACTIVATION is None else weigh(up, first_up, x, 0, depth)
    for begin in range(UNITS * UNIT, depth, UNITS * UNIT):
        total += weigh(m, fetch(m, group, columns, begin, depth, UNITS, UNIT), x, begin, depth)
        if ACTIVATION is not None:
            second += weigh(up, fetch(up, group, columns + up_first, begin, depth, UNITS, UNIT), x, begin, depth)
    total, second = tl.sum(total, 1)[:, None], tl.sum(second, 1)[:, None]
    if ids is not None:
        total, second, group = (
            tl.where(is_known, total, 0),
            tl.where(is_known, second, 0),
            tl.where(is_known, group, -1),
        )
    pairs = pair + tl.arange(0, 1)
    _store(total, second, out, bias, group, outputs, pairs, pairs >= 0, width, out_width, ACTIVATION)


@triton.jit(do_not_specialize=["groups", "choices"])
def _multiply_row(
    x, ids, matrices, widths, up, up_first, bias, out, token_stride, choice_stride, choices, out_width, depth, groups,
    ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr, UNITS: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """A program takes some columns for one row, with no tensor cores."""
    tile, start, pair = tl.program_id(0), 0, tl.program_id(1)
    if ids is not None:
        x += (pair // choices).to(tl.int64) * token_stride + pair % choices * choice_stride
    for number in tl.static_range(len(widths)):
        if (tile >= 0) & (tile * COLUMNS < widths[number]):
            _row_with(
                matrices[number], up, up_first, x, ids, None if bias is None else bias + start, out + start, tile,
                widths[number], out_width, depth, groups, ACTIVATION, COLUMNS, UNITS, UNIT,
            )  # fmt: skip
        tile, start = tile - tl.cdiv(widths[number], COLUMNS), start + widths[number]


@triton.jit
def _tile_with(
    m, up, up_first, inputs, bias, out, partials, arrivals, tile, group, pairs, present, width, out_width, depth,
    ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
    WAITS: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = pairs.shape[0]
    outputs, span = tile * COLUMNS + tl.arange(0, COLUMNS), tl.cdiv(depth, SPLITS * DEPTH) * DEPTH
    columns, first = tl.minimum(outputs, width - 1).to(tl.int64), tl.program_id(1) * span
    end = tl.where(group >= 0, tl.minimum(first + span, depth), 0)
    if WAITS:
        take_turn()
    total, second = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
    for begin in range(first, end, DEPTH):
        at = begin + tl.arange(0, DEPTH)
        inside = at < depth
        if m.order is not None:
            at = tl.load(m.order + group * depth + at, inside, 0)
        x = tl.load(inputs[None, :] + at[:, None], present[None, :] & inside[:, None], 0.0)
        total = product(load_tile(m, group, columns, begin, depth, DEPTH).to(x.dtype), x, total)
        if ACTIVATION is not None:
            second = product(load_tile(up, group, columns + up_first, begin, depth, DEPTH).to(x.dtype), x, second)
    if SPLITS == 1:
        _store(total, second, out, bias, group, outputs, pairs, present, width, out_width, ACTIVATION)
    else:
        partials += tl.program_id(0) * (SPLITS * ROWS * COLUMNS)
        places = partials + tl.arange(0, ROWS)[None, :] * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        tl.store(places + tl.program_id(1) * (ROWS * COLUMNS), total, present[None, :])
        if is_last_to_arrive(arrivals + tl.program_id(0), SPLITS):
            total = tl.zeros_like(total)
            for split in tl.static_range(SPLITS):
                total += tl.load(places + split * (ROWS * COLUMNS), present[None, :], 0.0, cache_modifier=".cg")
            _store(total, second, out, bias, group, outputs, pairs, present, width, out_width, ACTIVATION)


@triton.jit(do_not_specialize=["groups", "choices", "count", "column_tiles"])
def _multiply_tile(
    x, ids, listed, matrices, widths, up, up_first, bias, out, partials, arrivals,
    token_stride, choice_stride, choices, count, column_tiles, out_width, depth, groups,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """With `ids` and no list of them by expert, each pair has a tile to itself."""
    tile, row_tile, members = tl.program_id(0) % column_tiles, tl.program_id(0) // column_tiles, tl.arange(0, ROWS)
    if ids is None:
        group, rows, pairs = tl.zeros((), tl.int32), count - row_tile * ROWS, row_tile * ROWS + members
    else:
        take_turn()
        if listed is None:
            group, rows, pairs = group_of(ids, row_tile, True, groups), tl.full((), 1, tl.int32), row_tile + 0 * members
        else:
            group, first = find_tile(listed + count, 1, groups + 1, row_tile, 1, ROWS)
            first += tl.load(listed + count + group)
            rows = tl.load(listed + count + group + 1) - first
            pairs = tl.load(listed + first + members, members < rows, 0)
        group = tl.where(group < groups, group, -1)
    if rows <= 0:
        skip_turn()
        return
    pairs, start = pairs.to(tl.int64), 0
    inputs = x + (
        pairs * token_stride if ids is None else pairs // choices * token_stride + pairs % choices * choice_stride
    )
    for number in tl.static_range(len(widths)):
        if (tile >= 0) & (tile * COLUMNS < widths[number]):
            _tile_with(
                matrices[number], up, up_first, inputs, None if bias is None else bias + start, out + start, partials,
                arrivals, tile, group.to(tl.int64), pairs, members < rows, widths[number], out_width, depth,
                ACTIVATION, COLUMNS, DEPTH, SPLITS, ids is None,
            )  # fmt: skip
        tile, start = tile - tl.cdiv(widths[number], COLUMNS), start + widths[number]


def can_join(weight: Weight, dtype: torch.dtype) -> bool:
    """Whether a launch may take this weight beside others, for inputs of this dtype."""
    if isinstance(weight, Codes):
        return weight.order is None
    return weight.data.stride(2) == 1 and weight.dtype == dtype and dtype.itemsize == 2


def is_fastest(weight: Weight, x: Tensor) -> bool:
    """Whether a dense product is best left to these kernels."""
    if isinstance(weight, Codes):
        return len(x) <= MOST_ROWS_OF_CODES or weight.order is not None
    return len(x) <= MOST_ROWS and can_join(weight, x.dtype)


def products(
    arrivals: Tensor, op: Products, x: Tensor, ids: Tensor | None = None, listed: Tensor | None = None
) -> Tensor:
    weight, widths, device = op.weights[0], op.widths, x.device
    if ids is None:
        x, choices, choice_stride = dense_rows(x, weight.depth), 1, 0
        out = x.new_empty(len(x), sum(widths))
    else:
        if len(x) != len(ids):
            raise ValueError(f"a kernel got {len(x)} rows, and ids for {len(ids)}")
        ids, choices, choice_stride = ids.contiguous(), ids.shape[1], 0 if x.shape[1] == 1 else weight.depth
        x, out = dense_rows(x, choices if choice_stride else 1, weight.depth), x.new_empty(*ids.shape, sum(widths))
    if not (count := len(x) * choices):
        return out
    matrices = tuple(map(Matrix.of, op.weights))
    up: tuple[Any, int] = (None, 0) if op.activation is None else (matrices[-1], op.weights[-1].columns - widths[0])
    given = matrices[: len(widths)], widths, *up, op.bias, out
    strides, sizes = (x.stride(0), choice_stride, choices), (sum(widths), weight.depth, weight.groups)
    is_sorted = ids is not None and needs_sorting(ids, weight.groups)
    unit, *others = {unit_of(each, x) for each in op.weights}

    if unit and not others and (count == 1 if ids is None else not is_sorted):
        tile = _row_tile(op, unit)
        columns = max(tile.columns, FEWEST_COLUMNS_ON_A_CPU) if x.is_cpu else tile.columns
        _multiply_row[sum(cdiv(width, columns) for width in widths), count](
            x, ids, *given, *strides, *sizes, op.activation, columns, tile.depth // unit, unit,
            num_warps=tile.warps, num_stages=tile.stages, **early_start(x),
        )  # fmt: skip
        return out

    itemsize = max(x.itemsize, 0 if isinstance(weight, Codes) else weight.data.itemsize)
    rows = count if ids is None else 2 * count // weight.groups if is_sorted else 1
    tile = _tile(op, rows, 1 if ids is None else min(count, weight.groups + 1), itemsize, device)
    columns = max(tile.columns, FEWEST_COLUMNS_ON_A_CPU) if x.is_cpu else tile.columns
    row_tiles = (
        cdiv(count, tile.rows) if ids is None else count // tile.rows + weight.groups + 1 if is_sorted else count
    )
    column_tiles = sum(cdiv(width, columns) for width in widths)
    programs = row_tiles * column_tiles
    splits = tile.splits if programs <= len(arrivals) else 1
    partials = x.new_empty(programs, splits, tile.rows, columns, dtype=torch.float32) if splits > 1 else None
    _multiply_tile[programs, splits](
        x, ids, listed if is_sorted else None, *given, partials, arrivals, *strides, count, column_tiles, *sizes,
        op.activation, tile.rows, columns, tile.depth, splits,
        num_warps=tile.warps, num_stages=tile.stages, **early_start(x),
    )  # fmt: skip
    return out
