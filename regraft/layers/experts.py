"""Routed experts, with tokens grouped by expert. The router and the activation stay the model's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.kernels.operations import GroupedLinear, Weight
from regraft.parallel_linear.packed_tensor import float_parameter, stand_in
from regraft.torch_compat import parameters_of

Adapt = Callable[[Tensor, Tensor, Tensor], Tensor]  # a product's output, input and experts -> that output with LoRA


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


@dataclass(frozen=True)
class GroupedExperts:
    """Serves a module that has the flags and parameters of transformers' experts interface."""

    backend: Backend
    up: GroupedLinear
    down: GroupedLinear
    gate_of: Callable[[Any], Callable]  # these find two private methods of the module
    post_norm_of: Callable[[Any], Callable]
    adapt_up: Adapt | None = None
    adapt_down: Adapt | None = None

    @classmethod
    def pack(
        cls, module: Any, backend: Backend, pack: Callable[[Any, str, bool], Weight], *finders: Any
    ) -> "GroupedExperts":
        """`pack` takes the module, a parameter's name, and whether that is transposed."""

        def packed(name: str) -> GroupedLinear:
            bias = getattr(module, f"{name}_bias") if module.has_bias else None
            return GroupedLinear(pack(module, name, module.is_transposed), float_parameter(bias))

        up, down = map(packed, weight_names(module))
        return cls(backend, up, down, *finders)

    def take_over_weights(self, module: Any) -> None:
        for name, operation in zip(weight_names(module), (self.up, self.down), strict=True):
            parameter = parameters_of(module)[name]
            parameters_of(module)[name] = stand_in(operation.weight, self.backend, parameter, module.is_transposed)

    def _product(self, operation: GroupedLinear, low_rank: Adapt | None, x: Tensor, ids: Tensor) -> Tensor:
        out = self.backend.run(operation, x, ids)
        return out if low_rank is None else low_rank(out, x, ids)

    def __call__(self, module: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """hidden [tokens, width], ids and weights [tokens, choices] -> [tokens, width]"""
        inner = self._product(self.up, self.adapt_up, hidden[:, None], ids).flatten(0, 1)
        inner = self.gate_of(module)(inner) if module.has_gate else module.act_fn(inner)
        out = self._product(self.down, self.adapt_down, inner.unflatten(0, ids.shape), ids)
        if getattr(module, "has_post_expert_norm", False):
            out = self.post_norm_of(module)(out.flatten(0, 1), ids.flatten()).view(out.shape)
        return (out.float() * weights.float()[..., None]).sum(1).to(hidden.dtype)
