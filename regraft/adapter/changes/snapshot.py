"""Everything that a model's forward pass can reach: modules, settings, tensors and code, each under a dotted path."""

import collections
import enum
import functools
import itertools
import operator
import os
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from regraft import torch_compat
from regraft.adapter import compat
from regraft.adapter.changes.origins import Origin, behind_proxy, globals_read, names_mentioned, origin, own_fields
from regraft.adapter.rewrite.interposed import stock_fields, stock_of
from regraft.kernels.addresses import addresses
from regraft.parallel_linear import ParallelLinear, ReplicatedEmbedding
from regraft.torch_compat import buffers_of, modules_of, parameters_of

ROOT = "model"
_SCALARS = frozenset({type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size})
_NUMBERS = (float, complex, slice, np.generic, enum.Enum)  # known by `repr`, since a NaN does not equal itself
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_RECORDS = (PreTrainedConfig, types.SimpleNamespace, collections.UserDict, collections.UserList)
_CODE = (FunctionType, MethodType, ModuleType, type, functools.partial, nn.Module)
_ENTRY_POINTS = ("forward", "__call__", "__getitem__")
# Hooks are followed as they run, the engine is always in eval mode, and each call reads the generation config.
UNWATCHED_FIELDS = frozenset(
    {*vars(nn.Module()), torch_compat.compiled_call.name, *compat.BOOKKEEPING, "generate", "generation_config"}
)
_UNWATCHED_MEMBERS = frozenset({"__annotations__", "__doc__", "__init__", "__slotnames__", "__eq__", "__repr__"})
_READS_ANY_FIELD = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})
_OPAQUE = ("logging", "regraft", "concurrent")  # packages whose objects change as the engine runs


def path_of(module_name: str, *fields: str) -> str:
    return ".".join(filter(None, (ROOT, module_name, *fields)))


def _is_offloaded(module: nn.Module) -> bool:
    """accelerate moves such weights in and out on every call."""
    hook = vars(module).get(compat.accelerate_hook.name)
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


class _Mentions:
    """Holds values back until some code mentions their names."""

    def __init__(self) -> None:
        self._names, self._all = set(_ENTRY_POINTS), False
        self.held: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)

    def offer(self, path: str, named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, value in named:
            if name in self:
                yield f"{path}.{name}", value
            else:
                self.held[name].append((f"{path}.{name}", value))

    def __contains__(self, name: str) -> bool:
        return self._all or name in self._names

    def mention(self, names: Collection[str], everything: bool = False) -> list[tuple[str, Any]]:
        self._names.update(names)
        self._all |= everything
        return [item for name in (list(self.held) if everything else names) for item in self.held.pop(name, ())]


class _ContextValue:
    def __init__(self, variable: ContextVar) -> None:
        self._variable = variable

    @property
    def value(self) -> Any:
        try:
            return self._variable.get()
        except LookupError:
            return None


class Snapshot:
    """All that a model's forward pass can reach, at one moment.

    Two snapshots have equal `facts` if the model computes the same from the same tensors and arrays.

    Modules, configs and containers are followed in full. Of classes and other objects, only what a reached function
    mentions is, so that a trainer or a data set behind a wrapper costs nothing.
    The paths in `skipped` are left out, with all that is beneath them.
    """

    def __init__(self, model: nn.Module, skipped: Collection[str] = ()) -> None:
        self.facts: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.engine_weights: set[int] = set()  # the ids of the matrices that `load` has given to the kernels
        self.origins: set[Origin] = set()  # of the functions
        self._skipped = skipped
        self._by_any_code, self._by_users_code = _Mentions(), _Mentions()
        # Every reference that the walk follows, and what it led to. That also keeps the ids in `facts` from reuse.
        self._collections: list[Collection] = []
        self._members: list[list] = []
        self._dicts: list[dict] = []
        self._dict_copies: list[dict] = []
        self._entries: dict[tuple[int, str], tuple[Mapping, str, Any]] = {}
        self._attributes: list[tuple[Any, str, Any]] = []

        modules = [(path_of(name), module) for name, module in model.named_modules()]
        self._first_paths = {id(module): path for path, module in modules}
        self._queue: collections.deque[tuple[str, Any]] = collections.deque()
        self._kept: list = [modules]
        for path, module in modules:
            self._visit_module(path, module)
        while self._queue:
            self._visit(*self._queue.popleft())
        for mentions in (self._by_any_code, self._by_users_code):
            mentions.held.clear()
        self._addresses = addresses(self._dict_copies)
        self._sizes = list(map(len, self._members))
        self._tables, self._keys, entries = zip(*self._entries.values(), strict=True)
        self._owners, self._names, attributes = zip(*self._attributes, strict=True)
        self._targets = [*itertools.chain.from_iterable(self._members), *entries, *attributes]

    def mentions(self, name: str) -> bool:
        """Whether any code that was reached may read an attribute of this name."""
        return name in self._by_any_code or name in self._by_users_code

    def is_intact(self) -> bool:
        """Whether every reference still leads to the same object. It takes a hundredth of a new snapshot's time."""
        if addresses(self._dicts) != self._addresses:
            return False
        nothing = itertools.repeat(None)
        try:
            targets = [
                *itertools.chain.from_iterable(self._collections),
                *map(dict.get, self._tables, self._keys),
                *map(getattr, self._owners, self._names, nothing),
            ]
        except ValueError:  # a closure's variable was deleted
            return False
        return list(map(len, self._collections)) == self._sizes and all(map(operator.is_, targets, self._targets))

    def _read(self, collection: Collection) -> list:
        self._collections.append(collection)
        self._members.append(members := list(collection))
        return members

    def _read_table(self, table: Mapping) -> Iterable[tuple[Any, Any]]:
        if type(table) is dict:
            self._dicts.append(table)
            self._dict_copies.append(copy := table.copy())
            return copy.items()
        return zip(self._read(table.keys()), self._read(table.values()), strict=False)

    def _read_entry(self, table: dict, key: str) -> Any:
        return self._entries.setdefault((id(table), key), (table, key, dict.get(table, key)))[2]

    def _read_attribute(self, owner: Any, name: str) -> Any:
        self._attributes.append((owner, name, value := getattr(owner, name, None)))
        return value

    def _follow(self, path: str, named: Iterable[tuple[Any, Any]]) -> None:
        self._queue.extend((f"{path}.{name}", value) for name, value in named)

    def _follow_attributes(self, path: str, owner: Any, *names: str) -> None:
        self._follow(path, [(name, self._read_attribute(owner, name)) for name in names])

    def _follow_fields(self, path: str, value: Any, mentions: _Mentions | None) -> None:
        """With no `mentions`, all of them."""
        if (fields := own_fields(value)) is not None:
            self._read_attribute(value, "__dict__")
            named = self._read_table(fields)
            self._queue.extend(mentions.offer(path, named) if mentions else ((f"{path}.{n}", x) for n, x in named))

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value := stock_of(value))
        if path in self._skipped:
            return
        if kind in _SCALARS:
            self.facts[path] = kind, value
        elif issubclass(kind, _NUMBERS):
            self.facts[path] = kind, repr(value)
        elif (first := self._first_paths.setdefault(id(value), path)) != path:
            self.facts[path] = first
        elif path not in self.facts:
            self._kept.append(value)
            self._visit_first(path, value, kind)

    def _visit_first(self, path: str, value: Any, kind: type) -> None:
        self.facts[path] = kind
        if issubclass(kind, nn.Module):
            self._visit_module(path, value)
        elif issubclass(kind, Tensor):
            self._visit_tensor(path, value)
        elif issubclass(kind, np.ndarray):
            self.arrays[path] = value
        elif kind is FunctionType:
            self._visit_function(path, value)
        elif kind is MethodType:
            self._follow(path, [("function", value.__func__), ("self", value.__self__)])
        elif kind in (BuiltinMethodType, MethodWrapperType):
            self.facts[path] = value.__qualname__
            self._follow(path, [("self", value.__self__)])
        elif kind in (weakref.ref, *weakref.ProxyTypes):
            self._follow(path, [("target", value() if kind is weakref.ref else behind_proxy(value))])
        elif kind is ContextVar:
            self._follow_attributes(path, _ContextValue(value), "value")
        elif issubclass(kind, functools.partial):
            self._follow(path, enumerate((value.func, value.args, value.keywords)))
        elif issubclass(kind, (staticmethod, classmethod, property)):
            self._follow(path, [("function", value.fget if isinstance(value, property) else value.__func__)])
        elif issubclass(kind, (dict, *_COLLECTIONS)):
            self._visit_collection(path, value)
        else:
            self.facts[path] = id(value)
            if issubclass(kind, type):
                self._visit_class(path, value)
            elif not issubclass(kind, ModuleType):
                self._visit_object(path, value)

    def _visit_collection(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            items = list(self._read_table(value))
            self._follow(path, [("keys", tuple(key for key, _ in items))])
            self._follow(path, [(f"[{key if type(key) in _SCALARS else id(key)!r}]", each) for key, each in items])
        else:
            self.facts[path] = type(value), len(value)
            self._follow(path, enumerate(self._read(value)))
        if origin(type(value)) is not Origin.FRAMEWORK:
            self._visit_object(path, value)

    def _visit_module(self, path: str, module: nn.Module) -> None:
        fields = stock_fields(dict(self._read_table(vars(module))))
        children = dict(self._read_table(modules_of(module)))
        self.facts[path] = id(module), tuple(children)
        self._follow(path, children.items())
        self._follow_attributes(path, module, "__class__")
        self._follow(path, [(name, value) for name, value in fields.items() if name not in UNWATCHED_FIELDS])
        if not _is_offloaded(module):
            parameters = dict(self._read_table(parameters_of(module)))
            self._follow(path, [*parameters.items(), *self._read_table(buffers_of(module))])
            if isinstance(module, ParallelLinear | ReplicatedEmbedding) or "grouped" in fields:
                self.engine_weights.update(id(tensor) for name, tensor in parameters.items() if "bias" not in name)

    def _visit_tensor(self, path: str, tensor: Tensor) -> None:
        self.facts[path] = id(tensor)
        self.tensors[path] = tensor
        if type(tensor) in (Tensor, nn.Parameter):
            self._queue.extend(self._by_users_code.offer(path, self._read_table(vars(tensor))))
        else:  # a quantised or sharded one keeps its data in other tensors
            self._follow(path, self._read_table(vars(tensor)))

    def _visit_class(self, path: str, kind: type) -> None:
        whose = origin(kind)
        self._follow(path, [(f"base{number}", base) for number, base in enumerate(kind.__bases__)])
        if whose is not Origin.FRAMEWORK:
            members = [item for item in self._read_table(vars(kind)) if item[0] not in _UNWATCHED_MEMBERS]
            self._queue.extend(self._by_any_code.offer(path, members))
            if whose is Origin.USER:  # operators and a module's computed names reach these with no mention
                is_module = issubclass(kind, nn.Module)
                self._follow(
                    path, [(name, x) for name, x in members if is_module or (name[:2] == "__" and callable(x))]
                )

    def _visit_object(self, path: str, value: Any) -> None:
        whose = origin(type(value))
        if isinstance(value, PreTrainedConfig):
            name = str(vars(value).get(compat.own_attention_name.name))
            tables = compat.local_functions(ALL_ATTENTION_FUNCTIONS), compat.global_functions(ALL_ATTENTION_FUNCTIONS)
            self._follow(f"{path}.attention", enumerate([self._read_entry(table, name) for table in tables]))
        if whose is Origin.FRAMEWORK:  # its own code is not followed, so any field may count
            if not callable(value) and not type(value).__module__.startswith(_OPAQUE):
                self._follow_fields(path, value, None)
            return
        self._follow_attributes(path, value, "__class__")
        if whose is Origin.USER:
            members = (item for kind in type(value).__mro__ for item in vars(kind).items())
            slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
            self._follow_attributes(path, value, *slots)
        mentions = self._by_users_code if whose is Origin.USER else self._by_any_code
        self._follow_fields(path, value, None if isinstance(value, _RECORDS) else mentions)

    def _visit_function(self, path: str, function: FunctionType) -> None:
        whose, code = origin(function), self._read_attribute(function, "__code__")
        self.facts[path] = code, id(function.__globals__)
        self.origins.add(whose)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        reached = [(name, self._read_cell(cell)) for name, cell in cells]
        if whose is Origin.FRAMEWORK:  # it may be a decorator around any other code
            self._follow(path, [(name, value) for name, value in reached if isinstance(value, _CODE)])
            return
        names = names_mentioned(code)
        self._queue.extend(self._by_any_code.mention(names))
        self._follow_attributes(path, function, "__defaults__", "__kwdefaults__")
        self._follow(path, reached)
        modules = [value for _, value in reached if isinstance(value, ModuleType)]
        if whose is Origin.USER:
            self._queue.extend(self._by_users_code.mention(names, not _READS_ANY_FIELD.isdisjoint(names)))
            self._follow_fields(path, function, self._by_users_code)
            imported = (sys.modules.get(name) for name in names)  # inside the function
            modules += [module for module in imported if module and origin(module) is Origin.USER]
            self._follow(ROOT, [("environ", os.environ)] if {"environ", "getenv"} & {*names} else [])
        scope = function.__globals__
        self._follow_globals(scope, globals_read(code) if whose is Origin.USER else names, whose, modules)
        for module in modules:  # the list grows, as for `nn.functional`
            self._follow_globals(vars(module), names, origin(module), modules)

    def _follow_globals(self, scope: dict, names: Iterable[str], whose: Origin, modules: list[ModuleType]) -> None:
        """A library's registries and caches are left out, and its classes count only through their instances."""
        for name in filter(scope.__contains__, names):
            is_new = (id(scope), name) not in self._entries
            value = scope[name]
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
            if is_new and (whose is Origin.USER or callable(value)):
                self._read_entry(scope, name)
                is_leaf = whose is not Origin.USER and isinstance(value, type)
                self._queue.append((f"{scope.get('__name__')}@{id(scope)}.{name}", id(value) if is_leaf else value))

    def _read_cell(self, cell: CellType) -> Any:
        try:
            return self._read_attribute(cell, "cell_contents")
        except ValueError:  # its variable has no value
            return None
