"""Operations that stand for several of a model's own, each with its meaning in PyTorch.

A recorded step is searched for them. They compute in float32 and round once, except that a sum is rounded before it
is normalised, as the residual stream holds it, and a product before it is activated.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.operations import Operation, Pages, Weight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True, eq=False)
class RMSNorm(Operation):
    """x [rows, width] -> the same shape. With a residual of that shape -> [rows, 2, width]: the sum, and its norm."""

    weight: Tensor  # float32 [width]
    epsilon: float

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (2,) * (len(inputs) - 1) + tuple(inputs[0].shape[1:])

    def reference(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        total = x if residual is None else x + residual
        wide = _widened(total)
        normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon) * self.weight).to(x.dtype)
        return normed if residual is None else torch.stack([total, normed], 1)


@dataclass(frozen=True, eq=False)
class GatedActivation(Operation):
    """gate and up [T, ..., width] -> activation(gate) * up"""

    activation: str

    def reference(self, gate: Tensor, up: Tensor) -> Tensor:
        return (ACTIVATIONS[self.activation](_widened(gate)) * up).to(gate.dtype)


@dataclass(frozen=True, eq=False)
class Products(Operation):
    """x [T, depth] -> its products with the weights, side by side. With an activation, the first gates the second."""

    weights: tuple[Weight, ...]
    bias: Tensor | None = None  # [the columns of all weights]
    activation: str | None = None

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (sum(weight.columns for weight in self.weights) // (2 if self.activation else 1),)

    def reference(self, x: Tensor) -> Tensor:
        out = _widened(x) @ _widened(torch.cat([weight.data[0] for weight in self.weights])).T
        out = (out if self.bias is None else out + self.bias).to(x.dtype)
        return GatedActivation(self.activation).reference(*out.chunk(2, 1)) if self.activation else out


class WeightedSum(Operation):
    """parts [T, choices, width] and weights [T, choices] -> [T, width], as experts' outputs are added up"""

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (inputs[0].shape[2],)

    def reference(self, parts: Tensor, weights: Tensor) -> Tensor:
        return (_widened(parts) * _widened(weights)[..., None]).sum(1).to(parts.dtype)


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
