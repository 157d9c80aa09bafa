"""Puts LoRA adapters on a rewritten model, so that each row of a step may use another.

Linears and experts get low-rank products. Any other module that an adapter changes, and any that it saves whole,
gets a copy with the adapter's weights; both run, and each row takes its own result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.adapter.lora.files import LoraFile, Part, refuse_changed_inputs
from regraft.adapter.mixers import runs_on_kernels
from regraft.adapter.rewrite.rebinding import carry_over
from regraft.adapter.rewrite.twin import twin, wrap_outside
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.kernels.operations import Weight
from regraft.layers.experts import weight_names
from regraft.layers.lora import Factors, LowRank, adapter_of_rows, selected
from regraft.parallel_linear import ParallelLinear, ReplicatedEmbedding, ReplicatedLinear
from regraft.torch_compat import modules_of, parameters_of, tree_map

_COPY = "adapter_copy_"


def base_of(model: Any) -> Any:
    """The transformers model inside a PeftModel. PEFT's layers are part of it, and run as they are."""
    if not (hasattr(model, "get_base_model") and hasattr(model, "peft_config")):
        return model
    for config in model.peft_config.values():
        refuse_changed_inputs(config)
    return model.get_base_model()


@dataclasses.dataclass
class _Changes:
    """What one adapter does. Products are named by their module, and for experts by "up" or "down" too."""

    products: dict[tuple[str, str], Factors] = dataclasses.field(default_factory=dict)
    parameters: dict[str, dict[str, Tensor]] = dataclasses.field(default_factory=dict)


def add_adapters(model: nn.Module, adapters: Sequence[LoraFile], backend: Backend, dtype: torch.dtype) -> bool:
    """For fitted adapters. Returns whether that read the values of the model's weights, as DoRA does."""
    changes = [_changes(model, adapter, backend.device) for adapter in adapters]
    for name in dict.fromkeys(name for each in changes for name in each.parameters):
        module = model.get_submodule(name)
        given = {number: each.parameters[name] for number, each in enumerate(changes) if name in each.parameters}
        modules_of(module).update({f"{_COPY}{n}": _copy_with(module, each, backend) for n, each in given.items()})
        wrap_outside(module, _with_copies)
    for name, role in dict.fromkeys(key for each in changes for key in each.products):
        low_rank = LowRank(backend, [each.products.get((name, role)) for each in changes], dtype)
        fields = vars(model.get_submodule(name))
        if role:
            fields["grouped"] = dataclasses.replace(fields["grouped"], **{f"adapt_{role}": low_rank})
        else:
            fields["low_rank"] = low_rank
            wrap_outside(model.get_submodule(name), _with_low_rank)
    has_gains = any(factors.gain is not None for each in changes for factors in each.products.values())
    return has_gains or any(adapter.saved for adapter in adapters) or any(each.parameters for each in changes)


def with_saved_weights(model: nn.Module, number: int) -> nn.Module:
    """A twin in which code that reads a module's weights, and does not call it, meets those of one adapter."""
    model = twin(model)
    for module in model.modules():
        if copy := modules_of(module).get(f"{_COPY}{number}"):
            parameters_of(module).update(parameters_of(copy))
    return model


def is_adapted(module: nn.Module) -> bool:
    return "low_rank" in vars(module) or any(name.startswith(_COPY) for name in modules_of(module))


def _with_low_rank(original: Callable) -> Callable:
    def forward(self: Any, input: Tensor) -> Tensor:
        out = original(self, input)
        if selected.get() is None:
            return out
        return self.low_rank(out.reshape(-1, 1, out.shape[-1]), input.reshape(-1, 1, input.shape[-1])).view(out.shape)

    return forward


def _with_copies(original: Callable) -> Callable:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        out = original(self, *args, **kwargs)
        for name, copy in self.named_children() if selected.get() is not None else ():
            if name.startswith(_COPY):
                out = tree_map(functools.partial(_choose, int(name.removeprefix(_COPY))), copy(*args, **kwargs), out)
        return out

    return forward


def _choose(number: int, own: Any, other: Any) -> Any:
    if not isinstance(own, Tensor):
        return other
    axis = int(own.ndim > 2 and len(own) == 1)  # [1, rows, ...] or [rows, ...]
    adapters = adapter_of_rows(own.shape[axis], own.device)
    assert adapters is not None
    return torch.where((adapters == number).view(-1, *[1] * (own.ndim - axis - 1)), own, other)


def _copy_with(module: Any, parameters: dict[str, Tensor], backend: Backend) -> nn.Module:
    copy = twin(module)
    parameters_of(copy).update({name: tensor.to(getattr(module, name).dtype) for name, tensor in parameters.items()})
    if isinstance(module, ParallelLinear):
        matrix = copy.weight.T if module.transposed else copy.weight
        weight = backend.pack(matrix) if "weight" in parameters else module.operation.weight
        return carry_over(copy, ReplicatedLinear(copy, weight, backend, None, module.transposed))
    if isinstance(module, ReplicatedEmbedding):
        return carry_over(copy, ReplicatedEmbedding(copy, Weight.plain(copy.weight.contiguous()), backend, None))
    return copy


def _changes(model: nn.Module, adapter: LoraFile, device: torch.device) -> _Changes:
    changes = _Changes()
    for name, parts in adapter.saved.items():
        for leaf, part in sorted(parts.items(), key=lambda item: item[1].rows is not None):
            module, leaf = _module(model, name, adapter, part), leaf if part.rows is None else "weight"
            present = parameters_of(module).get(leaf)
            if present is None:
                raise adapter.misfit(part, "is not a parameter of the model")
            if part.rows is not None:
                part = _with_rows(adapter, part, changes.parameters.get(name, {}).get(leaf, present))
            adapter.require_shape(part, *present.shape)
            if not torch.equal(tensor := part.tensor.to(device, present.dtype), present):
                _require_per_token(module, adapter, part, _is_read_not_called(model, name))
                changes.parameters.setdefault(name, {})[leaf] = tensor
    for (name, which), parts in adapter.factors.items():
        module = _module(model, name, adapter, parts["down"])
        parts = {role: Part(part.key, part.tensor.to(device, torch.float32)) for role, part in parts.items()}
        current = dict(parameters_of(module)) | changes.parameters.get(name, {})
        if "grouped" in vars(module):
            role, factors = _expert_factors(module, name, which, parts, adapter)
            changes.products[name, role] = factors
        elif isinstance(module, ParallelLinear | nn.Linear | Conv1D):
            changes.products[name, ""] = _linear_factors(module, name, parts, adapter, current)
        else:
            _require_per_token(module, adapter, parts["down"])
            changes.parameters.setdefault(name, {})["weight"] = _merged(name, parts, adapter, current)
    return changes


def _with_rows(adapter: LoraFile, part: Part, table: Tensor) -> Part:
    """The whole of a table of which the adapter has some rows."""
    assert part.rows is not None
    adapter.require_shape(part, len(part.rows), *table.shape[1:])
    if not all(0 <= row < len(table) for row in part.rows.tolist()):
        raise adapter.misfit(part, f"is for tokens beyond the model's {len(table)}")
    return Part(part.key, table.detach().index_copy(0, part.rows.to(table.device), part.tensor.to(table)))


def _module(model: nn.Module, name: str, adapter: LoraFile, part: Part) -> Any:
    try:
        module = model.get_submodule(name)
    except AttributeError:
        raise adapter.misfit(part, f"belongs to {name}, which the model does not have") from None
    if modules_of(module).keys() & {"base_layer", "original_module", "token_adapter"}:
        raise UnsupportedModelError(
            f"The adapter {adapter.source!r} changes {name}, which already has PEFT's layers around it. Use the base "
            "model, from a folder with no adapter in it, and give each adapter to load_adapter."
        )
    return module


def _is_read_not_called(model: nn.Module, name: str) -> bool:
    """Mamba's scan takes this linear's weight and bias, so a copy of it would never run."""
    parent, _, child = name.rpartition(".")
    return child == "dt_proj" and runs_on_kernels(model.get_submodule(parent))


def _require_per_token(module: nn.Module, adapter: LoraFile, part: Part, never_called: bool = False) -> None:
    has_parts = any(not name.startswith(_COPY) for name in modules_of(module))
    if never_called or has_parts or isinstance(module, nn.Conv1d) or "grouped" in vars(module):
        raise UnsupportedModelError(
            f"The adapter {adapter.source!r} changes a {type(module).__name__} with {part.key}, which cannot differ "
            "between requests. Load it with PEFT, and give that model to regraft.wrap."
        )


def _pair(
    name: str, parts: dict[str, Part], adapter: LoraFile, columns: int, depth: int
) -> tuple[Tensor, Tensor, float]:
    rank = len(parts["down"].tensor)
    adapter.require_shape(parts["down"], rank, depth)
    adapter.require_shape(parts["up"], columns, rank)
    return parts["down"].tensor, parts["up"].tensor, adapter.scaling(name, rank)


def _linear_factors(module: Any, name: str, parts: dict[str, Part], adapter: LoraFile, current: dict) -> Factors:
    transposed = getattr(module, "transposed", isinstance(module, Conv1D))
    columns, depth = module.weight.shape[::-1] if transposed else module.weight.shape
    columns, depth = getattr(module, "out_features", columns), getattr(module, "in_features", depth)
    down, up, scaling = _pair(name, parts, adapter, columns, depth)
    for role in parts.keys() & {"shift", "magnitude"}:
        adapter.require_shape(parts[role], columns)
    up, shift, gain = up * scaling, parts["shift"].tensor * scaling if "shift" in parts else None, None
    if "magnitude" in parts:  # DoRA gives each row of the merged weight a length of its own
        weight = current["weight"].T if transposed else current["weight"]
        gain = parts["magnitude"].tensor / (weight.float() + up @ down).norm(dim=1)
        up, shift = up * gain[:, None], None if current["bias"] is None else current["bias"].float() * (1 - gain)
    return Factors(down[None], up[None], gain, shift)


def _expert_factors(
    module: Any, name: str, which: str, parts: dict[str, Part], adapter: LoraFile
) -> tuple[str, Factors]:
    """`which` is the parameter's name, or else PEFT's nesting, and then the shapes say which parameter is meant."""
    down, up, fitting = parts["down"].tensor, parts["up"].tensor, {}
    for role, parameter in zip(("up", "down"), weight_names(module), strict=True):
        weight = getattr(module.grouped, role).weight
        rank = len(down) // weight.groups
        if down.shape == (rank * weight.groups, weight.depth) and up.shape == (weight.columns, len(down)):
            fitting[parameter] = role, weight.groups
    if not fitting:
        raise adapter.misfit(parts["down"], f"has the shape {list(down.shape)}, which suits no weight of the experts")
    # Two square weights look alike. PEFT wraps those that its config names, the first of them innermost.
    targets = (*(adapter.config.get("target_parameters") or ()),)
    named = [each for each in fitting if f"{name}.{each}".endswith(targets)] or list(fitting)
    parameter = which if which in fitting else named[0 if which else -1]
    role, groups = fitting[parameter]
    up = up.view(len(up), rank, groups).permute(2, 0, 1) * adapter.scaling(f"{name}.{parameter}", rank)
    return role, Factors(down.view(groups, rank, -1), up)


def _merged(name: str, parts: dict[str, Part], adapter: LoraFile, current: dict) -> Tensor:
    """For an embedding or a router."""
    weight = current.get("weight")
    if weight is None or weight.ndim != 2:
        raise adapter.misfit(parts["down"], "belongs to a module with no weight matrix")
    is_table = "lora_embedding" in parts["down"].key
    matrix = (weight.T if is_table else weight).float()
    down, up, scaling = _pair(name if is_table else f"{name}.weight", parts, adapter, *matrix.shape)
    matrix = matrix + scaling * up @ down
    if "magnitude" in parts:
        adapter.require_shape(parts["magnitude"], len(matrix))
        matrix = matrix * (parts["magnitude"].tensor / matrix.norm(dim=1))[:, None]
    return (matrix.T if is_table else matrix).contiguous()
