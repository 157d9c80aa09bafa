"""Routed experts, with tokens grouped by expert. The router and the activation stay the model's own."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.kernels.operations import GroupedLinear
from regraft.parallel_linear.packed_tensor import float_parameter, stand_in


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


@dataclass(frozen=True)
class GroupedExperts:
    """Serves a module that has the flags and parameters of transformers' experts interface."""

    backend: Backend
    up: GroupedLinear
    down: GroupedLinear

    @classmethod
    def pack(cls, module: Any, backend: Backend) -> "GroupedExperts":
        def packed(name: str) -> GroupedLinear:
            matrices, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
            return GroupedLinear(backend.pack(matrices.mT if module.is_transposed else matrices), float_parameter(bias))

        return cls(backend, *map(packed, weight_names(module)))

    def take_over_weights(self, module: Any) -> None:
        for name, operation in zip(weight_names(module), (self.up, self.down), strict=True):
            parameter = module._parameters[name]
            module._parameters[name] = stand_in(operation.weight, self.backend, parameter, module.is_transposed)

    def __call__(self, module: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """hidden [tokens, width], ids and weights [tokens, choices] -> [tokens, width]"""
        inner = self.backend.run(self.up, hidden[:, None], ids).flatten(0, 1)
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
        out = self.backend.run(self.down, inner.unflatten(0, ids.shape), ids)
        if getattr(module, "has_post_expert_norm", False):
            out = module._apply_post_expert_norm(out.flatten(0, 1), ids.flatten()).view(out.shape)
        return (out.float() * weights.float()[..., None]).sum(1).to(hidden.dtype)
