"""Does ahead of time what some of PEFT's layers do to a weight while they run. Its other layers run as they are."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter.rewrite.modules import is_experts
from regraft.adapter.rewrite.twin import is_plain, twin
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.kernels.derived import Derived
from regraft.kernels.operations import GroupedLinear
from regraft.layers.experts import weight_names
from regraft.layers.lora import ExpertLowRank
from regraft.torch_compat import parameters_of


def settle_peft_layers(model: nn.Module, spared: Collection[nn.Module] = ()) -> list[Derived]:
    """Returns the weights that it has computed. `model` is a twin, or the engine's own. No shared tensor is written."""
    derived = []
    for layer in model.modules():
        if (_must_unmerge(layer) or _adapts_parameter(layer)) and layer not in spared:
            before = twin(layer)
            sources = set(map(id, before.parameters()))
            for name, tensor in _settled(layer).items():
                if tensor is not None and id(tensor) not in sources:
                    derived.append(Derived(tensor, sources, functools.partial(_settled_again, before, name)))
    return derived


def _must_unmerge(layer: Any) -> bool:
    return "merged_adapters" in vars(layer) and layer.disable_adapters and layer.merged


def _adapts_parameter(layer: Any) -> bool:
    """LoRA with `target_parameters`, which is how experts and their routers are adapted."""
    if not {"merged_adapters", "parameter_name"} <= vars(layer).keys():
        return False
    return not (layer.disable_adapters or layer.merged) and bool(_active(layer))


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _settled(layer: Any) -> dict[str, Any]:
    """Returns the parameters of the base layer."""
    parameters = parameters_of(layer.get_base_layer())
    if _must_unmerge(layer):
        notes = {name: value.copy() for name, value in vars(layer).items() if type(value) in (dict, list, set)}
        vars(layer).update(notes)  # to unmerge uses them up
        parameters.update({name: each.detach().clone() for name, each in parameters.items() if each is not None})
        layer.unmerge()
    elif not (weight := parameters[layer.parameter_name]).is_meta:  # an offloaded weight is never packed
        if not is_plain(weight):
            raise UnsupportedModelError(
                f"PEFT adapts {layer.parameter_name}, which is a {type(weight).__name__}. "
                "Save the adapter, and give it to Engine.load_adapter."
            )
        merged = sum(map(layer.get_delta_weight, _active(layer)), weight.detach())
        parameters[layer.parameter_name] = nn.Parameter(merged.detach(), requires_grad=False)
        layer.merged_adapters = _active(layer)
    return parameters


def _settled_again(layer: Any, name: str) -> Tensor:
    return _settled(twin(layer))[name]


def expert_layers(model: nn.Module) -> dict[Any, Any]:
    """PEFT's layers that adapt the weights of experts, each with a twin that keeps the adapter's own tensors."""
    layers: list[Any] = list(filter(_adapts_parameter, model.modules()))
    layers = [layer for layer in layers if layer.num_experts > 1 and is_experts(layer.get_base_layer())]
    return {layer: twin(layer) for layer in layers if layer.parameter_name in weight_names(layer.get_base_layer())}


def keep_low_rank(layers: dict[Any, Any], backend: Backend) -> list[Derived]:
    """Puts `expert_layers` on grouped products, after the rewrite. Merged, each update would repack the experts."""
    derived = []
    for layer, own in layers.items():
        if "grouped" not in (fields := vars(layer.get_base_layer())):
            continue
        sources = {id(tensor) for table in (own.lora_A, own.lora_B) for tensor in table.parameters()}
        recipes = [functools.partial(_factor, own, which) for which in (0, 1)]
        weights = [backend.pack(recipe()) for recipe in recipes]
        derived += [Derived(weight, sources, recipe) for weight, recipe in zip(weights, recipes, strict=True)]
        role = ("adapt_up", "adapt_down")[weight_names(layer.get_base_layer()).index(layer.parameter_name)]
        low_rank: Any = {role: ExpertLowRank(backend, *map(GroupedLinear, weights))}
        fields["grouped"], layer.merged_adapters = dataclasses.replace(fields["grouped"], **low_rank), _active(layer)
    return derived


def _factor(layer: Any, which: int) -> Tensor:
    """Of all active adapters side by side: down [experts, rank, depth], or with `which` up [experts, columns, rank]."""
    factors = []
    for left, right, scaling in map(layer.get_delta_factors, _active(layer)):
        up, down = (right.mT, left.mT) if layer.get_base_layer().is_transposed else (left, right)
        factors.append(up * scaling if which else down)
    return torch.cat(factors, 1 + which)
