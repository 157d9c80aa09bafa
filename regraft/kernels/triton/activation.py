"""Gated activations, which a product may apply as it ends."""

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.triton.common import block_for, cdiv, dense_rows, tanh
from regraft.kernels.triton.fused_operations import GatedActivation
from regraft.kernels.triton.overlap import early_start, take_turn

BLOCK = 1024  # the fewest elements worth a program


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
