"""A decoder's layers, and the rows that media add to their arguments in a step.

Whatever a model does with a picture or a sound, it reaches the layers as arguments that differ from those of the same
tokens as plain text: the first layer's input, features that join a later one's, rotary angles on several axes, or a
mask that looks ahead. A step runs the tokens as text, and adds the differences.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from regraft.adapter.rewrite.twin import override, own_code
from regraft.cache.step import Step
from regraft.torch_compat import tree_flatten, tree_unflatten

AHEAD = ""  # in place of an argument's name: how many later tokens the layer's attention sees


class Place(NamedTuple):
    """A tensor that a layer is called with."""

    layer: int
    argument: str
    leaf: int = 0  # its number in a tuple


class Field(NamedTuple):
    """Some columns of a step's `media` input."""

    places: tuple[Place, ...]  # all get the same tensor
    axis: int  # of the tokens
    shape: tuple[int, ...]  # without that axis

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def is_ahead(self) -> bool:
        return self.places[0].argument == AHEAD


def owners_of(name: str) -> list[str]:
    """The names of the modules around this one, from the model's own, which is empty, inwards."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts))]


def list_of_layers(model: nn.Module, inside: str) -> str | None:
    """The name of the outermost ModuleList around the module with this name."""
    names = owners_of(inside)[1:]
    return next((name for name in names if isinstance(model.get_submodule(name), nn.ModuleList)), None)


def around_layers(model: nn.Module, layers: str, wrap: Callable[[Callable], Callable]) -> None:
    """Numbers the layers, and wraps their calls, hooks included."""
    for number, layer in enumerate(model.get_submodule(layers).children()):
        vars(layer)["layer_number"] = number
        override(layer, "__call__", wrap)


def parameter_names(module: nn.Module) -> list[str]:
    """Those that its `forward` spells out."""
    return _named_parameters(own_code(module))


@functools.cache
def _named_parameters(forward: Any) -> list[str]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def by_name(module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameter_names(module), args, strict=False)) | kwargs


class Additions:
    """The `media` input of one step, [tokens, all fields' widths], on its way to the layers."""

    def __init__(self, fields: Sequence[Field], media: Tensor) -> None:
        self._rows = dict(zip(fields, media.split([field.width for field in fields], 1), strict=True))
        self._sums: dict[tuple[Field, int], tuple[Tensor, Tensor]] = {}  # by the tensor's id, which keeps it alive

    def of_layer(self, layer: int) -> Iterable[tuple[Place, Field]]:
        return ((place, field) for field in self._rows for place in field.places if place.layer == layer)

    def ahead(self, field: Field) -> Tensor:
        return self._rows[field][:, 0]

    def added(self, field: Field, tensor: Tensor) -> Tensor:
        if (field, id(tensor)) not in self._sums:
            rows = self._rows[field].reshape(-1, *field.shape).movedim(0, field.axis)
            self._sums[field, id(tensor)] = tensor, (tensor + rows).to(tensor.dtype)
        return self._sums[field, id(tensor)][1]


def with_additions(original: Callable) -> Callable:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = Step.current()
        if step.additions is None:
            return original(self, *args, **kwargs)
        given, step.ahead = by_name(self, args, kwargs), None
        for place, field in step.additions.of_layer(self.layer_number):
            if place.argument == AHEAD:
                step.ahead = step.additions.ahead(field)
                continue
            leaves, structure = tree_flatten(given[place.argument])
            leaves[place.leaf] = step.additions.added(field, leaves[place.leaf])
            given[place.argument] = tree_unflatten(leaves, structure)
        positional = [given.pop(name) for name in parameter_names(self)[: len(args)]]
        return original(self, *positional, *args[len(positional) :], **given)

    return call
