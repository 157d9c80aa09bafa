"""Products with weights. Quantised ones are dequantised for each use, and the inputs are not rounded."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from regraft.kernels import operations as ops


def product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, matrix.to(x.dtype), None if bias is None else bias.to(x.dtype))


def linear(op: ops.Linear, x: Tensor) -> Tensor:
    return product(x, op.weight.rows(0), op.bias)


def grouped_linear(op: ops.GroupedLinear, x: Tensor, ids: Tensor) -> Tensor:
    x = x.expand(*ids.shape, -1)
    out = x.new_zeros(*ids.shape, op.weight.columns)
    for group in ids.unique().tolist():
        if 0 <= group < op.weight.groups:
            chosen = ids == group
            out[chosen] = product(x[chosen], op.weight.rows(group), None if op.bias is None else op.bias[group])
    return out


def gated(op: ops.Gated, *inputs: Tensor) -> Tensor:
    kernel: Callable[..., Tensor] = linear if isinstance(op.up, ops.Linear) else grouped_linear
    gate = kernel(op.gate, *inputs).narrow(-1, op.gate_first, op.columns)
    up = kernel(op.up, *inputs).narrow(-1, op.up_first, op.columns)
    if op.activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if op.activation == "gelu_tanh" else "none") * up


def lookup(op: ops.Lookup, ids: Tensor) -> Tensor:
    return op.weight.rows(0, ids.flatten()).reshape(*ids.shape, op.weight.depth)


def take_rows(op: ops.TakeRows, rows: Tensor, x: Tensor) -> Tensor:
    return x[rows]
