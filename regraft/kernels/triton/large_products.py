"""Dense products with many rows, whose time is that of the arithmetic. cuBLAS does it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.kernels.quantized import Codes
from regraft.kernels.reference.linear import product
from regraft.kernels.triton.card import card_of
from regraft.kernels.triton.common import block_for, cdiv, dense_rows
from regraft.kernels.triton.fused_operations import RoundToFloat8
from regraft.kernels.triton.matrices import Matrix, load_tile
from regraft.kernels.triton.overlap import early_start, take_turn

COLUMNS, DEPTH = 16, 256
FEWEST_ROWS_IN_FLOAT8 = 33


@triton.jit
def _decode(m, out, depth, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    columns = tl.minimum(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), m.columns - 1).to(tl.int64)
    values = load_tile(m, 0, columns, tl.program_id(1) * DEPTH, depth, DEPTH)
    at = (tl.program_id(1) * DEPTH + tl.arange(0, DEPTH))[None, :]
    take_turn()
    tl.store(out + columns[:, None] * depth + at, values, at < depth)


def decoded_linear(op: ops.Linear, x: Tensor) -> Tensor:
    """Decodes the weight once, where a tile of rows would do so again and again."""
    matrix = x.new_empty(op.weight.columns, op.weight.depth)
    _decode[cdiv(len(matrix), COLUMNS), cdiv(op.weight.depth, DEPTH)](
        Matrix.of(op.weight), matrix, op.weight.depth, COLUMNS, DEPTH, **early_start(x)
    )
    return product(x, matrix, op.bias)


@triton.jit
def _round_row(x, out, scales, stride, depth, DEPTH: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)
    take_turn()
    values = tl.load(x + row * stride + at, at < depth, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) / 448, 2.0**-100)
    tl.store(out + row * depth + at, values * (1 / scale), at < depth)
    tl.store(scales + row, scale)


def round_to_float8(op: RoundToFloat8, x: Tensor) -> tuple[Tensor, Tensor]:
    x, block = dense_rows(x, x.shape[1]), block_for(x.shape[1])
    out, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32)
    warps = block_for(block // 1024, 4, 32)
    _round_row[(len(x),)](x, out, scales, x.stride(0), x.shape[1], block, num_warps=warps, **early_start(x))
    return out, scales


def multiplies_in_float8(weight: ops.Weight, x: Tensor) -> bool:
    """Whether a product rounds its rows to FP8 too, which doubles the tensor cores' rate."""
    if not (isinstance(weight, Codes) and weight.format.float8 and weight.format.coarse_inputs):
        return False
    fits = weight.format.group_size == weight.depth and weight.columns % 16 == 0 and x.dtype == torch.bfloat16
    return fits and len(x) >= FEWEST_ROWS_IN_FLOAT8 and card_of(x.device).capability >= 89


def float8_linear(op: ops.Linear, x: Tensor, scales: Tensor) -> Tensor:
    weight = op.weight
    assert isinstance(weight, Codes)
    matrix, by_row = weight.data[0].view(torch.float8_e4m3fn), functional.ScalingType.RowWise
    bias = None if op.bias is None else op.bias.bfloat16()
    return functional.scaled_mm(
        x, matrix.T, scales, by_row, weight.scales.view(1, -1), by_row, bias=bias, use_fast_accum=True
    )
