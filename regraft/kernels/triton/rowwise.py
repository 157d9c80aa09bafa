"""Norms, gated activations and weighted sums: one pass over each row."""

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.triton.common import block_for, cdiv, dense_rows, tanh
from regraft.kernels.triton.fused_operations import GatedActivation, RMSNorm, WeightedSum
from regraft.kernels.triton.overlap import early_start, take_turn

BLOCK = 1024  # the fewest elements worth a program


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x, residual, weight, out, x_stride, residual_stride, count, width, epsilon, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    rows, columns = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (rows < count) & (columns < width)
    factors = tl.load(weight + columns, columns < width)
    take_turn()
    total = tl.load(x + rows * x_stride + columns, inside, 0.0).to(tl.float32)
    if residual is None:
        target = out + rows * width + columns
    else:
        total += tl.load(residual + rows * residual_stride + columns, inside, 0.0).to(tl.float32)
        total = total.to(out.dtype.element_ty).to(tl.float32)
        tl.store(out + 2 * rows * width + columns, total, inside)
        target = out + (2 * rows + 1) * width + columns
    scale = tl.rsqrt(tl.sum(total * total, 1) / width + epsilon)[:, None]
    tl.store(target, total * scale * factors, inside)


def rms_norm(op: RMSNorm, *inputs: Tensor) -> Tensor:
    width, block = len(op.weight), block_for(len(op.weight))
    x, *residual = (dense_rows(tensor, width) for tensor in inputs)
    out, rows = x.new_empty(len(x), *op.output_shape(*inputs)), max(BLOCK // block, 1)
    _rms_norm[(cdiv(len(x), rows),)](
        x, residual[0] if residual else None, op.weight, out, x.stride(0), residual[0].stride(0) if residual else 0,
        len(x), width, op.epsilon, rows, block, num_warps=block_for(block // 512, 4, 16), **early_start(x),
    )  # fmt: skip
    return out


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= 0.5 + 0.5 * tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(ACTIVATION == "relu")
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit(do_not_specialize=["count"])
def _gated_activation(
    gates, ups, out, gate_stride, up_stride, count, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < count) & (columns < width)
    take_turn()
    gate = activated(tl.load(gates + rows * gate_stride + columns, inside, 0.0).to(tl.float32), ACTIVATION)
    up = tl.load(ups + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + rows * width + columns, gate * up, inside)


def gated_activation(op: GatedActivation, gate: Tensor, up: Tensor) -> Tensor:
    if gate.shape != up.shape:
        raise ValueError(f"a gate of {tuple(gate.shape)} does not fit an input of {tuple(up.shape)}")
    out, width = gate.new_empty(gate.shape), gate.shape[-1]
    gate, up = (dense_rows(x.reshape(-1, width), width) for x in (gate, up))
    columns = block_for(width, 1, BLOCK)
    _gated_activation[cdiv(len(gate), BLOCK // columns), cdiv(width, columns)](
        gate, up, out, gate.stride(0), up.stride(0), len(gate), width, op.activation, BLOCK // columns, columns,
        **early_start(gate),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["weight_stride"])
def _weighted_sum(
    parts, weights, out, part_stride, weight_stride, choices, width, CHOICES: tl.constexpr, COLUMNS: tl.constexpr
):
    row, choice = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (choice < choices) & (columns < width)[None, :]
    take_turn()
    terms = tl.load(parts + row * part_stride + choice * width + columns[None, :], inside, 0.0).to(tl.float32)
    terms *= tl.load(weights + row * weight_stride + choice, choice < choices, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, tl.sum(terms, 0), columns < width)


def weighted_sum(op: WeightedSum, parts: Tensor, weights: Tensor) -> Tensor:
    (rows, choices), width = weights.shape, parts.shape[-1]
    if len(parts) != rows:
        raise ValueError(f"a kernel got {len(parts)} rows, and weights for {rows}")
    parts, weights, out = dense_rows(parts, choices, width), dense_rows(weights, choices), parts.new_empty(rows, width)
    columns = block_for(width, 1, BLOCK if choices <= 8 else 128)
    _weighted_sum[rows, cdiv(width, columns)](
        parts, weights, out, parts.stride(0), weights.stride(0), choices, width, block_for(choices), columns,
        **early_start(parts),
    )  # fmt: skip
    return out
