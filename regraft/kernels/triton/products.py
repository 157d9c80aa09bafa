"""Dense products with few rows, whose time is that of reading the weights.

One launch reads up to three matrices where they lie, and starts on them while the kernel before it is still running.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.quantized import has_quantized_weight
from regraft.kernels.triton.common import FEWEST_COLUMNS_ON_A_CPU, block_for, cdiv, dense_rows, product
from regraft.kernels.triton.fused_operations import Products
from regraft.kernels.triton.overlap import early_start, take_turn
from regraft.kernels.triton.rowwise import activated

MOST_MATRICES = 3


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


TILES = (Tile(1, 2, 1024, 4, 1), Tile(16, 64, 128, 4, 4), Tile(32, 64, 128, 4, 4))


def tile_for(rows: int) -> Tile | None:
    return next((tile for tile in TILES if 0 < rows <= tile.rows), None)


def can_read(op: ops.Linear, dtype: torch.dtype) -> bool:
    """Whether the kernel takes this weight, with inputs of this dtype."""
    plain = not has_quantized_weight(op) and op.weight.data.is_contiguous()
    return plain and op.weight.dtype == dtype and dtype.itemsize == 2


@triton.jit(do_not_specialize=["count"])
def _project(
    x, out, first, second, third, bias, x_stride, count, second_start, third_start, columns, depth,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Columns are counted through the matrices. With an activation, a tile takes turns between the first two."""
    places = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    column = tl.minimum(places, columns - 1).to(tl.int64)
    if ACTIVATION is not None:
        column = column // 2 + column % 2 * second_start
    lines = tl.where(column < second_start, first + column * depth, second + (column - second_start) * depth)
    lines = tl.where(column < third_start, lines, third + (column - third_start) * depth)
    if ALIGNED:  # Triton 3.9 forgets this at a `where`, and would then load one element at a time
        lines = tl.multiple_of(lines, 16)
    lines = lines[:, None]
    rows, at = tl.arange(0, ROWS)[None, :], tl.arange(0, DEPTH)
    total = tl.zeros((COLUMNS, DEPTH if ROWS == 1 else ROWS), tl.float32)
    if ROWS == 1:  # its first weights are on their way while it waits
        early = tl.load(lines + at[None, :], (at < depth)[None, :], 0.0, eviction_policy="evict_first")
    take_turn()
    if ROWS == 1:
        total = early.to(tl.float32) * tl.load(x + at[None, :], (at < depth)[None, :], 0.0).to(tl.float32)
    for begin in range(DEPTH if ROWS == 1 else 0, depth, DEPTH):
        inside = begin + at < depth
        weights = tl.load(lines + (begin + at)[None, :], inside[None, :], 0.0, eviction_policy="evict_first")
        if ROWS == 1:
            total += weights.to(tl.float32) * tl.load(x + (begin + at)[None, :], inside[None, :], 0.0).to(tl.float32)
        else:
            inputs = x + rows.to(tl.int64) * x_stride + (begin + at)[:, None]
            total = product(weights, tl.load(inputs, inside[:, None] & (rows < count), 0.0), total)
    if ROWS == 1:
        total = tl.sum(total, 1)[:, None]
    if bias is not None:
        total += tl.load(bias + column)[:, None].to(tl.float32)
    if ACTIVATION is not None:
        # Rounded as the two products would be, so that an overflow in float16 is one here too.
        pairs = tl.reshape(total.to(out.dtype.element_ty).to(tl.float32), (COLUMNS // 2, 2, ROWS))
        gate, up = tl.split(tl.permute(pairs, (0, 2, 1)))
        outputs = (tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[:, None]
        inside_out = (rows < count) & (outputs < second_start)
        tl.store(out + rows * second_start + outputs, activated(gate, ACTIVATION) * up, inside_out)
    else:
        tl.store(out + rows * columns + places[:, None], total, (rows < count) & (places < columns)[:, None])


def products(op: Products, x: Tensor) -> Tensor:
    depth, widths = op.weights[0].depth, [weight.columns for weight in op.weights]
    x, out, tile = dense_rows(x, depth), x.new_empty(len(x), *op.output_shape(x)), tile_for(len(x))
    if tile is None:
        raise ValueError(f"a kernel for few rows got {len(x)}")
    columns = max(tile.columns, FEWEST_COLUMNS_ON_A_CPU) if x.is_cpu else tile.columns
    matrices = [weight.data for weight in op.weights] * MOST_MATRICES
    aligned = depth % 8 == 0 and all(weight.data.data_ptr() % 16 == 0 for weight in op.weights)
    _project[(cdiv(sum(widths), columns),)](
        x, out, *matrices[:MOST_MATRICES], op.bias, x.stride(0), len(x), widths[0], sum(widths[:2]), sum(widths), depth,
        op.activation, tile.rows, columns, block_for(depth, 16, tile.depth), aligned,
        num_warps=tile.warps, num_stages=tile.stages, **early_start(x),
    )  # fmt: skip
    return out


def linear(op: ops.Linear, x: Tensor) -> Tensor:
    return products(Products((op.weight,), op.bias), x)
