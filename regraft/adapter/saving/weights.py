"""The tensors of a checkpoint, made from a rewritten model one layer at a time."""

import collections
import copy
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as core
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from regraft.adapter import compat
from regraft.adapter.checkpoint.keys import Keys
from regraft.adapter.checkpoint.model_classes import on_meta
from regraft.adapter.checkpoint.quantized.own import is_own
from regraft.adapter.rewrite.quantizing import quantized_in
from regraft.adapter.saving.compressed import Group, quantization_config, shared_by
from regraft.kernels.quantized import QuantizedWeight, gather_rows
from regraft.parallel_linear import PackedTensor
from regraft.parallel_linear.modules import ParallelLinear
from regraft.torch_compat import parameters_of

_LAYER = re.compile(r".*?\.\d+\.")


class Weights:
    """Decides which of a model's quantised matrices are saved as codes. The others are saved as floats.

    Attributes:
        as_floats: Those others, by name.
        tied: The names of all tensors that are tied.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._keys = model, Keys(model)
        self._state, self.tied = _without_ties(model)
        self._layers = collections.defaultdict(list)  # a conversion may join tensors, but never two layers'
        for name in self._state:
            self._layers[match[0] if (match := _LAYER.match(name)) else ""].append(name)
        quantized = {name: weight for name, tensor in self._state.items() if (weight := quantized_in(tensor))}
        self._groups, self._experts = self._as_codes(quantized, self.tied) if quantized else ({}, set())
        self.as_floats = {name: weight for name, weight in quantized.items() if name not in self._groups}

    def config(self) -> dict[str, Any] | None:
        return quantization_config(self._groups, self._experts, self._model.base_model_prefix) if self._groups else None

    def scales(self) -> dict[str, Tensor]:
        """Those by which regraft gets its own codes back from floats."""
        return {name: weight.as_codes().scales for name, weight in self.as_floats.items() if is_own(weight)}

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for names in self._layers.values():
            floats = {name: _floats(self._state[name]) for name in names if name not in self._groups}
            yield from core.revert_weight_conversion(self._model, floats).items()
            for name in (name for name in names if name in self._groups):
                codes, dtype = self._state[name].weight.as_codes(), self._state[name].dtype
                for key, rows in self._stored_rows(name).items():
                    yield from (
                        self._groups[name].tensors(key, gather_rows([codes], rows[None, :, 0] // 2), dtype).items()
                    )

    def _stored_rows(self, name: str) -> dict[str, Tensor]:
        """The keys that a matrix is saved under, each with two numbers for each of its rows, as in `load_codes`."""
        tensor = self._state[name]
        marks = torch.arange(2 * tensor.weight.groups * tensor.weight.columns).view(*tensor.shape[:-2], -1, 2)
        return core.revert_weight_conversion(self._model, {name: marks.mT if tensor.transposed else marks})

    def _as_codes(self, quantized: dict[str, QuantizedWeight], tied: set[str]) -> tuple[dict[str, Group], set[str]]:
        """transformers reads codes for an untied linear, and for experts that are stored one by one."""
        converted = self._converted()
        experts = {name for name in converted & quantized.keys() if self._state[name].ndim == 3 and self._splits(name)}
        shared = shared_by([Group.of(quantized[name]) for name in experts])
        if converted and (converted != experts or shared is None):  # it would take all that it converts for codes
            return {}, set()
        if any(type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION for module in self._model.modules()):
            return {}, set()  # it would build them in another shape
        groups = {name: shared for name in quantized if name in experts and shared}
        for name in (name for name in quantized if name not in tied and name not in experts):
            module = self._model.get_submodule(name.rpartition(".")[0])
            if isinstance(module, ParallelLinear) and not module.transposed and (group := Group.of(quantized[name])):
                groups[name] = group
        needed = _read_by_initialisation(self._model, groups.keys() - experts)
        return {name: group for name, group in groups.items() if name not in needed}, experts

    def _converted(self) -> set[str]:
        """The tensors that are not merely renamed as they are loaded."""
        empty = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in self._state.items()}
        keys = core.revert_weight_conversion(self._model, empty)
        return {name for key in keys if self._keys.target(key)[1] for name in self._keys.filled_by(key)}

    def _splits(self, name: str) -> bool:
        """Whether a stack is saved as matrices of whole rows."""
        stored = self._stored_rows(name).items()
        is_matrix = (key.endswith(".weight") and rows.ndim == 2 and rows.shape[1] == 2 for key, rows in stored)
        return all(is_matrix) and all((rows % 2 == torch.arange(2)).all() for _, rows in stored)


def _read_by_initialisation(model: Any, names: Collection[str]) -> set[str]:
    """A linear with codes has no `weight` while transformers loads it, and some models' own code asks for one then."""
    empty, needed = on_meta(type(model), copy.deepcopy(model.config), model.dtype), set[str]()
    modules = {name: module for name, module in empty.named_modules() if f"{name}.weight" in names}
    taken = {id(module): (f"{name}.weight", parameters_of(module).pop("weight")) for name, module in modules.items()}
    with torch.random.fork_rng([]):
        while True:
            try:
                empty.initialize_weights()  # it goes on where it stopped
                return needed
            except AttributeError as error:
                if id(error.obj) not in taken:
                    raise
                name, parameters_of(error.obj)["weight"] = taken.pop(id(error.obj))
                needed.add(name)


def _without_ties(model: Any) -> tuple[dict[str, Any], set[str]]:
    """The state dict less what transformers ties to another tensor, and the names of all tensors that are tied."""

    def identity(tensor: Tensor) -> int:
        return id(tensor.weight if isinstance(tensor, PackedTensor) else tensor)

    state, ties = model.state_dict(keep_vars=True), model.get_expanded_tied_weights_keys(all_submodels=True)
    copies = {
        name for name, to in ties.items() if {name, to} <= state.keys() and identity(state[name]) == identity(state[to])
    }
    left_out = copies | set(compat.ignored_on_save(model) or ())
    return {name: each for name, each in state.items() if name not in left_out}, {*ties, *ties.values()}


def _floats(tensor: Tensor) -> Tensor:
    return tensor.unpacked() if isinstance(tensor, PackedTensor) else tensor.detach()
