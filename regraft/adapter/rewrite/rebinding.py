"""Turns whatever leads to one set of modules towards another.

Trainers wrap `forward` on the instance, in closures, partials and objects that hold the user's module. A twin that
kept those would run the user's model, with none of the engine's kernels or adapters.
"""

import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from regraft import torch_compat
from regraft.adapter.changes.origins import Origin, behind_proxy, globals_read, origin, own_fields
from regraft.torch_compat import buffers_of, modules_of, parameters_of

_LEAVES = frozenset({type(None), bool, int, float, str})
# What is deeper or longer is data, and no wrapper. Should it lead back all the same, the self-check finds that.
_DEEPEST, _LONGEST = 64, 4096
_VIEWED = "regraft_viewed"


@functools.cache
def _late_bound(forward: Callable) -> Callable:
    """Stands for a class's `forward` inside a wrapper, so that the engine's later changes to the class apply.

    Trainers' wrappers turn on autocast, and the engine computes in the dtype of the weights.
    """

    @functools.wraps(forward)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with torch_compat.DisableAutocast():
            return self.__class__.forward(self, *args, **kwargs)

    return call


def _class_forward(module: Any) -> FunctionType | None:
    """None for a TorchScript module."""
    forward = inspect.getattr_static(type(module), "forward")
    return forward if isinstance(forward, FunctionType) else None


class _Globals(dict):
    """A function's globals with a few replaced. The others are read where they are, since a hook may set them."""

    def __init__(self, scope: dict, replaced: dict) -> None:
        super().__init__({name: scope[name] for name in ("__name__", "__builtins__") if name in scope} | replaced)
        self.scope = scope

    def __missing__(self, name: str) -> Any:
        return self.scope[name]


@functools.cache
def _view_class(kind: type) -> type:
    """An instance has only the replaced fields of an object, and reads and writes all others on that object."""

    def __getattribute__(self: Any, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name not in own and name in vars(own[_VIEWED]):
            return getattr(own[_VIEWED], name)
        return kind.__getattribute__(self, name)  # type: ignore[call-arg]

    def __setattr__(self: Any, name: str, value: Any) -> None:
        vars(self).pop(name, None)
        setattr(vars(self)[_VIEWED], name, value)

    members = {"__getattribute__": __getattribute__, "__setattr__": __setattr__, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members | {"__del__": lambda self: None})


def _are_same(old: Iterable, new: Iterable) -> bool:
    return all(map(operator.is_, old, new))


class Rebinder:
    """Maps a value to a copy that leads to the new modules. One that leads to none of the old is returned as it is."""

    def __init__(
        self, pairs: Iterable[tuple[nn.Module, nn.Module]], configure: Callable[[PreTrainedConfig], Any] | None = None
    ) -> None:
        self._done: dict[int, tuple[Any, Any]] = {id(old): (old, new) for old, new in pairs}
        self._modules, self._configure = set(self._done), configure
        wrapped = [_class_forward(old) for old, _ in self._done.values() if "forward" in vars(old)]
        self._done |= {id(forward): (forward, _late_bound(forward)) for forward in wrapped if forward}
        self._depth = 0

    def __call__(self, value: Any) -> Any:
        if type(value) in _LEAVES or self._depth > _DEEPEST:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for a value that holds itself
            self._depth += 1
            self._done[id(value)] = value, self._rebound(value)
            self._depth -= 1
        return self._done[id(value)][1]

    def _rebound(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor | nn.Module | type | ModuleType):
            return value
        if issubclass(kind, PreTrainedConfig):
            return self._configure(value) if self._configure else value
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return self._method(value)
        if kind is functools.partial:
            old = value.func, value.args, value.keywords
            function, args, keywords = new = [self(each) for each in old]
            if _are_same(old, new):
                return value
            vars(partial := functools.partial(function, *args, **keywords)).update(vars(value))
            return partial
        if kind is weakref.ref:
            return weakref.ref(self(value())) if id(value()) in self._modules else value
        if kind is weakref.CallableProxyType:
            return weakref.proxy(self(module)) if id(module := behind_proxy(value)) in self._modules else value
        if issubclass(kind, dict | list | tuple | set):
            return self._collection(value) if len(value) <= _LONGEST else value
        return self._object(value)

    def _collection(self, value: Any) -> Any:
        old = [each for item in value.items() for each in item] if isinstance(value, dict) else list(value)
        if _are_same(old, new := [self(each) for each in old]):
            return value
        if not isinstance(value, dict):
            return getattr(value, "_make", type(value))(new)
        (table := copy.copy(value)).clear()
        table.update(zip(new[::2], new[1::2], strict=True))
        return table

    def _object(self, value: Any) -> Any:
        kind: Any = type(value)
        fields = own_fields(value)
        is_wrapper = callable(value) and origin(kind) is not Origin.FRAMEWORK
        if fields is None or not (is_wrapper or kind is SimpleNamespace or origin(kind) is Origin.USER):
            return value
        rebound = {name: self(each) for name, each in fields.items() if name != _VIEWED}
        if _are_same(rebound.values(), (fields[name] for name in rebound)):
            return value
        viewed = fields.get(_VIEWED, value)
        own = {name: each for name, each in rebound.items() if each is not vars(viewed).get(name)}
        view_class: Any = _view_class(type(viewed))  # type: ignore[arg-type]
        object.__getattribute__(view := view_class.__new__(view_class), "__dict__").update(own | {_VIEWED: viewed})
        return view

    def _method(self, method: MethodType) -> Any:
        function, owner = method.__func__, method.__self__
        is_forward = id(owner) in self._modules and function is _class_forward(owner)
        new = _late_bound(function) if is_forward else self(function), self(owner)
        return method if _are_same((function, owner), new) else MethodType(*new)

    def _function(self, function: FunctionType) -> Any:
        if uncompiled := vars(function).get(torch_compat.uncompiled_function.name):
            return self(uncompiled)
        scope, cells = function.__globals__, function.__closure__ or ()
        names = globals_read(function.__code__) if origin(function) is Origin.USER else ()
        changed = {name: new for name in names if (new := self(scope.get(name))) is not scope.get(name)}
        old = *cells, function.__defaults__, function.__kwdefaults__
        *closure, defaults, keywords = new = *map(self._cell, cells), self(old[-2]), self(old[-1])
        if not changed and _are_same(old, new):
            return function
        if changed:
            scope = _Globals(scope.scope, scope | changed) if isinstance(scope, _Globals) else _Globals(scope, changed)
        other = FunctionType(function.__code__, scope, None, defaults, tuple(closure))
        other.__kwdefaults__, other.__dict__ = keywords, vars(function)
        return other

    def _cell(self, cell: CellType) -> CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # its variable has no value
            return cell
        return cell if self(value) is value else CellType(self(value))


def _in_scope(code: Any, scope: dict[str, Any]) -> Any:
    function = FunctionType(code.__code__, scope, None, code.__defaults__, code.__closure__)
    function.__kwdefaults__ = code.__kwdefaults__
    return function


def with_globals(decorated: Callable, replaced: Mapping[str, Any]) -> Callable:
    """A function's own code, without its decorators, in which these globals have other values."""
    code = inspect.unwrap(decorated)
    return _in_scope(code, {**code.__globals__, **replaced})


def with_names(decorated: Callable, replaced: dict[str, Any]) -> Callable:
    """As `with_globals`, but inside its decorators."""
    code: Any = inspect.unwrap(decorated)
    return Rebinder([(code, _in_scope(code, _Globals(code.__globals__, replaced)))])(decorated)


def carry_over(module: nn.Module, replacement: nn.Module) -> nn.Module:
    """Gives `replacement` what the user has set on `module`: a wrapper around `forward`, and what it may read."""
    if added := vars(module).keys() - vars(replacement).keys() - {torch_compat.compiled_call.name}:
        rebind = Rebinder([(module, replacement)])
        vars(replacement).update({name: rebind(vars(module)[name]) for name in added})
    parameters_of(replacement).update(parameters_of(module) | parameters_of(replacement))
    buffers_of(replacement).update(buffers_of(module))
    modules_of(replacement).update(modules_of(module))
    return replacement
