"""A packed weight that still looks like the parameter it replaced."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn import functional

from regraft import torch_compat
from regraft.kernels.backend import Backend
from regraft.kernels.operations import Lookup, Weight
from regraft.torch_compat import schema_of, tree_map_only

READ_ONLY = "a packed weight cannot be changed; change a transformers model and use regraft.wrap"
_WRITING_OPERATORS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})


class _Slice(Tensor):
    """A view of a temporary copy, where the caller expects one of the weight. A write to it would be lost."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        writes = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if writes and args and isinstance(args[0], cls):
            raise RuntimeError(READ_ONLY)
        with torch_compat.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class PackedTensor(Tensor):
    """A packed weight as a tensor, for model code that reads its dtype, multiplies by it or looks tokens up in it.

    Shape and dtype cost nothing, a lookup reads the packed form, and any other use unpacks a temporary copy.
    """

    weight: Weight
    backend: Backend
    transposed: bool
    writable = False  # a write then replaces this tensor's `weight`, and leaves whatever shared the old one alone
    was_written = False

    @staticmethod
    def __new__(cls, weight: Weight, backend: Backend, like: Tensor, transposed: bool = False) -> "PackedTensor":
        """`like` gives the shape and dtype. `transposed` says that it is [..., depth, columns]."""
        self = torch_compat.make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=backend.device)
        self.weight, self.backend, self.transposed = weight, backend, transposed
        return self

    def seen_as(self, dtype: torch.dtype) -> "PackedTensor":
        like = torch.empty(self.shape, dtype=dtype, device="meta")
        other = PackedTensor(self.weight, self.backend, like, self.transposed)
        other.writable = self.writable
        return other

    @property
    def is_plain(self) -> bool:
        return type(self.weight) is Weight and not (self.weight.packed or self.transposed or self.writable)

    def unpacked(self) -> Tensor:
        matrices = self.backend.unpack(self.weight)
        return (matrices.mT if self.transposed else matrices).reshape(self.shape).contiguous().to(self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding and kwargs.get("max_norm") is None and not args[1].transposed:
            return look_up(args[1].weight, args[1].backend, args[0]).to(args[1].dtype)
        if func is Tensor.__getitem__ and isinstance(args[0], cls) and args[0].is_plain:  # as for one expert
            return args[0].weight.data.view(args[0].shape)[args[1]].to(args[0].dtype)
        if func == Tensor.data.__set__ and args[1] is args[0]:  # type: ignore[attr-defined]  # a `to` that changes nothing
            return None
        if (func is Tensor.__setitem__ or func == Tensor.data.__set__) and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise RuntimeError(READ_ONLY)
        with torch_compat.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            return result.as_subclass(_Slice) if func is Tensor.__getitem__ and torch_compat.is_view(result) else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return PackedTensor(args[0].weight, args[0].backend, args[0], args[0].transposed)
        target = args[0]
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs or {}))
        if not (schema_of(func).is_mutable and isinstance(target, cls)):
            return func(*args, **kwargs)
        if not target.writable:
            raise RuntimeError(READ_ONLY)
        changed = func(args[0].clone(), *args[1:], **kwargs)
        target.weight = target.backend.pack(changed.mT if target.transposed else changed)
        target.was_written = True
        return target


def look_up(table: Weight, backend: Backend, ids: Tensor) -> Tensor:
    rows = ids.flatten(0, 1) if ids.ndim > 1 else ids.reshape(-1)
    return backend.run(Lookup(table), rows).view(*ids.shape, table.depth)


def stand_in(weight: Weight, backend: Backend, parameter: Tensor, transposed: bool = False) -> Tensor:
    """What to register in place of `parameter`, so that a packed one can be freed."""
    return PackedTensor(weight, backend, parameter, transposed) if weight.packed else parameter


@overload
def float_parameter(parameter: Tensor) -> Tensor: ...
@overload
def float_parameter(parameter: None) -> None: ...
def float_parameter(parameter: Tensor | None) -> Tensor | None:
    """Biases and other small parameters reach the kernels as contiguous float32.

    It is a copy, since a recording holds its address and the user can move the original.
    """
    if parameter is None:
        return None
    return parameter.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
