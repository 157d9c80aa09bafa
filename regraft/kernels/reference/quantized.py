"""Products with quantised weights, which are dequantised for each use. The inputs are not rounded."""

from typing import Any

from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.reference.linear import by_group, product


def linear(op: Any, x: Tensor) -> Tensor:
    return product(x, op.weight.rows(0), op.bias)


def grouped_linear(op: Any, x: Tensor, ids: Tensor) -> Tensor:
    return by_group(op, x, ids, op.weight.rows)


def lookup(op: Any, ids: Tensor) -> Tensor:
    return op.weight.rows(0, ids.flatten()).reshape(*ids.shape, op.weight.depth)


KERNELS: dict = {ops.Linear: linear, ops.GroupedLinear: grouped_linear, ops.Lookup: lookup}
