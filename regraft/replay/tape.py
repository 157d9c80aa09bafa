"""A step as a list of calls: the one recording, which each backend lowers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend
from regraft.kernels.derived import Derived, renew
from regraft.parallel_linear import PackedTensor

_SEQUENCES = (list, tuple)
_ANY_TENSOR = 0  # in place of an id


class UnrecordableError(Exception):
    """The step does something that a recording cannot repeat."""


class Value(int):
    """The number of a tensor that the step is given or computes."""

    def __repr__(self) -> str:
        return f"%{int(self)}"


@dataclass(frozen=True)
class Size:
    """An integer argument that is `factor * (tokens or logit rows) + offset`."""

    which: int
    factor: int
    offset: int

    def at(self, sizes: tuple[int, int]) -> int:
        return self.factor * sizes[self.which] + self.offset


class Form(NamedTuple):
    """The layout that a value had when it was traced."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    growing: tuple[int, ...] = ()  # the axes whose length depends on the step, if several sizes were traced


@dataclass(eq=False)
class Call:
    """A call of a PyTorch operator or a kernel. Its tensors are values, constants, or the model's own."""

    function: Callable[..., Any]
    args: list
    kwargs: dict[str, Any]
    outs: list[Value]
    operation: ops.Operation | None = None  # if a kernel runs it
    has_effect: bool = False  # it writes to a tensor or to the cache
    held: dict[str, Any] = field(default_factory=dict)  # the sources of the operation's computed tensors

    @property
    def name(self) -> str:
        """The operator's, without a leading underscore. Empty for any other function."""
        return name_of(self.function)

    @property
    def is_view(self) -> bool:
        return is_view(self.function)

    @property
    def reads(self) -> list[Value]:
        return [item for item in leaves([self.args, self.kwargs]) if type(item) is Value]

    def substitute(self, replace: Callable[[Any], Any]) -> None:
        self.args, self.kwargs, self.held = mapped(replace, [self.args, self.kwargs, self.held])


@dataclass(eq=False)
class Constant:
    """A tensor that is the same in every step, with the call that computes it from the model's tensors."""

    recipe: Call
    index: int = 0  # among the call's results

    @functools.cached_property
    def tensor(self) -> Tensor:
        args, kwargs = mapped(computed, [self.recipe.args, self.recipe.kwargs])
        return tensors_in(self.recipe.function(*args, **kwargs))[self.index]

    @functools.cached_property
    def sources(self) -> frozenset[int]:
        return sources_of([self.recipe])


class Assumption(NamedTuple):
    """Something that a recording took to be true of the model's values."""

    sources: frozenset[int]
    holds: Callable[[], bool]


@dataclass
class Tape:
    """The calls of one step, in order."""

    inputs: dict[str, Value] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)  # by value
    output: Value = field(default_factory=Value)
    constants: list[Constant] = field(default_factory=list)
    host_reads: list[Any] = field(default_factory=list)  # the tensors whose content the model's Python took as numbers
    derived: list[Derived] = field(default_factory=list)  # the copies of constants that a backend runs on
    assumptions: list[Assumption] = field(default_factory=list)

    def add_constant(self, recipe: Call, index: int = 0) -> Constant:
        self.constants.append(Constant(recipe, index))
        return self.constants[-1]

    def keep(self, copy: Tensor | ops.Weight, item: Any) -> None:
        """Notes that `copy` is to have the values of a constant, or of a tensor of the model."""
        if sources := sources_of([item]):
            self.derived.append(Derived(copy, sources, functools.partial(computed, item)))

    def assume(self, items: Sequence[Any], holds: Callable[[], bool] = lambda: False) -> None:
        """Notes that the recording is right only while this holds of `items`; by default, while they stay the same."""
        if sources := sources_of(items):
            self.assumptions.append(Assumption(sources, holds))

    def renew(self, changed: set[int], backend: Backend) -> bool:
        """Takes up the new values of the tensors and weights with these ids. False if that needs a new recording."""
        changed = {*changed, _ANY_TENSOR}
        try:
            if not all(holds() for sources, holds in self.assumptions if not changed.isdisjoint(sources)):
                return False
            renew(self.derived, changed, backend)
            return True
        finally:
            self.forget_constants()

    def forget_constants(self) -> None:
        """Frees the tensors that the recipes gave, once a backend has taken what it needs."""
        for constant in self.constants:
            vars(constant).pop("tensor", None)

    def verify(self) -> None:
        """Raises unless each value is defined once and before it is read, and no constant depends on the step."""
        defined = set(self.inputs.values())
        for place, call in enumerate(self.calls):
            if unknown := set(call.reads) - defined:
                raise UnrecordableError(f"call {place} of its tape reads {min(unknown)!r} before it is defined")
            if not defined.isdisjoint(call.outs):
                raise UnrecordableError(f"call {place} of its tape defines a value for the second time")
            if call.has_effect and call.operation is None and type(call.args[0]) is not Value:
                raise UnrecordableError(f"call {place} of its tape writes to a constant")
            defined.update(call.outs)
        if self.output not in defined:
            raise UnrecordableError("its output does not depend on its inputs")
        if not all(is_fixed(constant.recipe) for constant in self.constants):
            raise UnrecordableError("a constant of its tape depends on the step")


@functools.cache
def _operator_name(operator: Any) -> str:
    return operator.overloadpacket.__name__.lstrip("_")


def name_of(function: Any) -> str:
    return _operator_name(function) if hasattr(function, "overloadpacket") else ""


def is_view(function: Any) -> bool:
    return getattr(function, "is_view", False) or name_of(function) == "unsafe_view"


def is_fixed(call: Call) -> bool:
    """Whether the call's arguments are the same in every step."""
    return {Value, Size}.isdisjoint(map(type, leaves([call.args, call.kwargs])))


def sources_of(items: Sequence[Any]) -> frozenset[int]:
    """The ids of the tensors and packed weights that these arguments, or calls, are computed from."""
    found: set[int] = set()
    for item in leaves(items):
        if type(item) is Constant:
            found |= item.sources
        elif type(item) is Call:
            found |= sources_of([item.args, item.kwargs, item.held, item.operation and item.operation.settings])
        elif type(item) is Value:  # the step computes it, so it has no recipe
            found.add(_ANY_TENSOR)
        elif isinstance(item, Tensor | ops.Weight):
            found.add(id(item.weight if isinstance(item, PackedTensor) else item))
    return frozenset(found)


def fixed_arguments(calls: Sequence[Call]) -> list[Any]:
    """The constants, and the model's tensors, that these calls are given."""
    arguments = leaves([[call.args, call.kwargs] for call in calls])
    return [item for item in arguments if isinstance(item, Tensor | Constant)]


def computed(item: Any) -> Any:
    return item.tensor if type(item) is Constant else item


# These two walk every argument of every call several times, and PyTorch's tree functions would add a third to a start.


def leaves(items: Any) -> list[Any]:
    found = []
    for item in items.values() if type(items) is dict else items:
        if type(item) is dict or isinstance(item, _SEQUENCES):
            found += leaves(item)
        else:
            found.append(item)
    return found


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, _SEQUENCES):
        return [mapped(function, each) for each in item]
    return {key: mapped(function, each) for key, each in item.items()} if type(item) is dict else function(item)


def tensors_in(item: Any) -> list[Tensor]:
    return [item] if type(item) is Tensor else [each for each in leaves([item]) if isinstance(each, Tensor)]
