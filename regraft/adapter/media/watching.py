"""Runs a model as far as its decoder's layers, and notes what they would be called with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.adapter.media.layers import Place, around_layers, by_name, owners_of, parameter_names
from regraft.errors import UnsupportedModelError
from regraft.torch_compat import tree_leaves, tree_map_only


@dataclass
class LayerCalls:
    """What one forward pass has given to the layers."""

    runs_layers: bool  # or else each gives zeros, so that the next one's input is what the model adds between them
    arguments: dict[Place, Any] = field(default_factory=dict)
    positions: Tensor | None = None  # [axes, batch or 1, tokens]
    count: int = 0
    _zeros: dict[torch.Size, Tensor] = field(default_factory=dict)

    def note(self, place: Place, value: Any) -> None:
        if not self.runs_layers and place.layer and place.argument == _HIDDEN and not value.any():
            value = self._zeros.setdefault(value.shape, value.new_zeros(()).expand_as(value))
        self.arguments[place] = value


_HIDDEN = "hidden_states"


class _LastLayer(Exception):
    pass


class _WholeScatters(TorchFunctionMode):
    """`masked_scatter` leaves out the features for which there is no placeholder, and not every model counts them."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.masked_scatter and len(args) == 3 and args[0].is_floating_point():
            width, wanted = args[0].shape[-1], int(args[1].expand_as(args[0]).sum())
            if wanted != args[2].numel():
                raise ValueError(f"it has {wanted // width} placeholders for {args[2].numel() // width} features")
        return func(*args, **kwargs or {})


def _watched(original: Callable) -> Callable:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.watcher.at_layer(self, original.__get__(self), args, kwargs)

    return call


class LayerWatcher:
    """Takes the calls of a twin's layers. Outside `watch`, the twin runs as usual."""

    def __init__(self, model: nn.Module, layers: str) -> None:
        self._calls: LayerCalls | None = None
        self._results: dict[int, Any] = {}  # the form of each layer's
        around_layers(model, layers, _watched)
        # All other keywords are meant for another part of the model.
        self._read = {name for each in model.get_submodule(layers).modules() for name in parameter_names(each)}
        for layer in model.get_submodule(layers).children():
            vars(layer)["watcher"] = self
        for owner in owners_of(layers):  # the innermost has the last word
            model.get_submodule(owner).register_forward_pre_hook(self._at_owner, with_kwargs=True)

    def watch(self, model: nn.Module, inputs: Mapping[str, Any], runs_layers: bool = False) -> LayerCalls:
        """The first pass must run the layers."""
        self._calls = calls = LayerCalls(runs_layers)
        try:
            with _WholeScatters():
                model(**inputs)
        except _LastLayer:
            pass
        finally:
            self._calls = None
        if calls.count != len(self._results):
            raise UnsupportedModelError("media change which of its layers run")
        return calls

    def _at_owner(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        positions = by_name(module, args, kwargs).get("position_ids")
        if self._calls is not None and isinstance(positions, Tensor):
            self._calls.positions = positions if positions.ndim == 3 else positions[None]

    def at_layer(self, layer: Any, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if (calls := self._calls) is None:
            return forward(*args, **kwargs)
        number, given = layer.layer_number, by_name(layer, args, kwargs)
        for name in given.keys() & self._read:
            for leaf, value in enumerate(tree_leaves(given[name])):
                calls.note(Place(number, name, leaf), value)
        calls.count += 1
        if calls.runs_layers:
            result = forward(*args, **kwargs)
            self._results[number] = tree_map_only(Tensor, lambda each: each.new_empty(0), result)
            return result
        if number not in self._results:
            raise UnsupportedModelError("media change which of its layers run")
        if number == max(self._results):
            raise _LastLayer
        hidden = given[parameter_names(layer)[0]]
        return tree_map_only(Tensor, lambda _: torch.zeros_like(hidden), self._results[number])
