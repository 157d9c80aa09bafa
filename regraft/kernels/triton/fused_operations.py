"""Operations that stand for several of a model's own, each with its meaning in PyTorch.

A recorded step is searched for them. They compute in float32 and round once, except that a product is rounded before
it is activated.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.operations import GroupedLinear, Linear, Operation, Pages, Weight
from regraft.kernels.reference import linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True, eq=False)
class GatedActivation(Operation):
    """gate and up [T, ..., width] -> activation(gate) * up"""

    activation: str

    def reference(self, gate: Tensor, up: Tensor) -> Tensor:
        return (ACTIVATIONS[self.activation](_widened(gate)) * up).to(gate.dtype)


@dataclass(frozen=True, eq=False)
class Products(Operation):
    """x [T, depth] -> its products with the weights, side by side. With an activation, the first half gates the second.

    With the inputs of `GroupedLinear`, and the result of `SortByExpert`, it is that product.
    """

    weights: tuple[Weight, ...]
    bias: Tensor | None = None  # [groups, the columns of all weights]
    activation: str | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the parts of the output."""
        columns = tuple(weight.columns for weight in self.weights)
        return (sum(columns) // 2,) if self.activation else columns

    def reference(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        columns, wide = [weight.columns for weight in self.weights], x.float()
        biases = [None] * len(columns) if self.bias is None else self.bias.split(columns, -1)
        parts = [
            linear.linear(Linear(*each), wide)
            if ids is None
            else linear.grouped_linear(GroupedLinear(*each), wide, ids)
            for each in zip(self.weights, biases, strict=True)
        ]
        out = torch.cat(parts, -1).to(x.dtype)
        return GatedActivation(self.activation).reference(*out.chunk(2, -1)) if self.activation else out


@dataclass(frozen=True, eq=False)
class SortByExpert(Operation):
    """ids [T, choices] -> int32: their places in order of group, then where each group starts, and their number."""

    groups: int

    def reference(self, ids: Tensor) -> Tensor:
        groups = ids.flatten().where((ids.flatten() >= 0) & (ids.flatten() < self.groups), self.groups)
        ends = groups.bincount(minlength=self.groups + 1).cumsum(0)
        return torch.cat([groups.argsort(stable=True), functional.pad(ends, (1, 0))]).int()


class RoundToFloat8(Operation):
    """x [T, depth] -> FP8 of the same shape, and a float32 scale [T, 1]"""

    def reference(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scales = (x.float().abs().amax(1, keepdim=True) / 448).clamp(min=2.0**-100)
        return (x * scales.reciprocal()).to(torch.float8_e4m3fn), scales


@dataclass(frozen=True, eq=False)
class RowProgram(Operation):
    """Some of the model's small operations, as the source of a kernel `run` in which a program takes one row.

    Its arguments are the tensors that it reads and writes, each followed by its strides.
    """

    name: str
    source: str
    parts: int  # programs for each row
    warps: int


@dataclass(frozen=True, eq=False)
class RotaryCacheWrite(Operation):
    """queries, keys and values [T, their heads, dim], cos and sin [T, angles] -> the turned queries.

    The turned keys and the values go to the cache. The first elements of a head are turned in pairs: neighbours if
    `interleaved`, and otherwise one from each half of them. There is an angle for each element, or for each pair.
    """

    mutates = True
    pages: Pages
    interleaved: bool = False
    angle_per_pair: bool = False

    def turn(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.angle_per_pair:
            cos, sin = (torch.stack([each, each], 2 if self.interleaved else 1).flatten(1) for each in (cos, sin))
        turned, rest = _widened(x[..., : cos.shape[1]]), x[..., cos.shape[1] :]
        if self.interleaved:
            partners = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
        else:
            first, second = turned.chunk(2, -1)
            partners = torch.cat([-second, first], -1)
        return torch.cat([(turned * cos[:, None] + partners * sin[:, None]).to(x.dtype), rest], -1)
