"""Runs a step once, and follows each of its operations into a graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from regraft.kernels import backend as backends
from regraft.kernels import operations as ops
from regraft.kernels.cpu import CpuBackend
from regraft.parallel_linear import PackedTensor
from regraft.replay import lowering
from regraft.replay.builder import Builder
from regraft.replay.graph import Cells, Graph, UnrecordableError, constant

_EXACT_INTEGERS = 1 << 24  # in float32
_READS_SHAPE = frozenset(
    "empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full".split()
)
# These only move elements, so running them on cells does the same to the cells.
_MOVES = frozenset("clone cat stack repeat flip roll index index_select slice_scatter select_scatter".split())
_LEAVES_TORCH = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_READ_BY_PYTHON = "Python code reads a value that changes from step to step"


def trace(forward: Callable[..., Tensor], examples: Sequence[Tensor], backend: CpuBackend) -> Graph:
    recorder = _Recorder(Builder(backend, len(examples[0]), len(examples[-1])))
    for example in examples:
        recorder.write(example, recorder.builder.input(len(example)))
    token = backends.recorder.set(recorder.kernel)
    try:
        with torch.inference_mode(False), torch.no_grad(), _Escapes(recorder), recorder:
            output = forward(*examples)
    finally:
        backends.recorder.reset(token)
    if recorder.failure:  # the model's code may have caught it
        raise recorder.failure
    return recorder.builder.finish(recorder.read(output))


def _tensors(items: Any) -> list[Tensor]:
    if isinstance(items, Tensor):
        return [items]
    return [tensor for item in items for tensor in _tensors(item)] if isinstance(items, list | tuple) else []


def _mapped(function: Callable[[Tensor], Any], item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_mapped(function, each) for each in item]
    return function(item) if isinstance(item, Tensor) else item


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _key(tensor: Tensor) -> int:
    return 0 if isinstance(tensor, PackedTensor) else tensor.untyped_storage()._cdata


class _Escapes(TorchFunctionMode):
    """Sees the ways out of PyTorch that do not pass its dispatcher."""

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _LEAVES_TORCH and not self._recorder.paused and self._recorder.varies(args[0]):
            self._recorder.fail(_READ_BY_PYTHON)
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.builder = builder
        self.paused = False
        self.failure: UnrecordableError | None = None
        # By storage, so that views need no rule. A string says why it cannot be replayed, which matters only if the
        # output depends on it. The tensor is kept so that no other storage takes its key.
        self._storages: dict[int, tuple[Tensor, Cells | str]] = {}
        self._made: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first recording would import it, which takes seconds

    def fail(self, reason: str) -> None:
        self.failure = UnrecordableError(reason)
        raise self.failure

    def varies(self, tensor: Tensor) -> bool:
        return _key(tensor) in self._storages

    def read(self, tensor: Tensor) -> Cells:
        """A complex tensor's cells have a last axis for the two parts."""
        tensor = _as_real(tensor)
        if tensor.dtype == torch.float64:
            raise UnrecordableError(f"it computes in {tensor.dtype}")
        if not self.varies(tensor):
            return constant(tensor.detach().float().numpy())
        return self._view(tensor).copy()

    def write(self, tensor: Tensor, cells: Cells | str) -> None:
        tensor = _as_real(tensor)
        key, size = _key(tensor), tensor.untyped_storage().nbytes() // tensor.itemsize
        if isinstance(cells, str):
            self._storages[key] = tensor, cells
            return
        if key not in self._storages:
            whole = tensor.detach().as_strided((size,), (1,), 0)
            self._storages[key] = tensor, np.empty(size, np.int64) if size == tensor.numel() else self.read(whole)
        self._view(tensor)[...] = cells

    def _view(self, tensor: Tensor) -> Cells:
        first, cells = self._storages[_key(tensor)]
        if isinstance(cells, str):
            raise UnrecordableError(cells)
        if first.dtype != tensor.dtype:
            raise UnrecordableError(f"it reinterprets {first.dtype} as {tensor.dtype}")
        strides = [8 * stride for stride in tensor.stride()]
        return np.ndarray(
            tensor.shape, np.int64, cells, 8 * int(tensor.storage_offset()) * bool(tensor.numel()), strides
        )

    def kernel(self, operation: ops.Operation, execute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if self.paused:
            return execute(*inputs)
        self.paused = True
        try:
            out = execute(*inputs)
            self._made.add(_key(out))
            stateless = isinstance(operation, ops.Linear | ops.GroupedLinear | ops.Lookup | ops.TakeRows)
            if stateless and not any(map(self.varies, inputs)):
                return out
            cells, dtypes = [self.read(tensor) for tensor in inputs], [tensor.dtype for tensor in inputs]
            if isinstance(operation, ops.Linear):  # it may have any number of rows for each token
                result = self.builder.product(cells[0][None], operation.weight, operation.bias)[0]
            else:
                result = self.builder.kernel(operation, cells, dtypes, out.shape)
            if out.numel():
                self.write(out, self._stored(result, out))
            return out
        except UnrecordableError as error:
            self.failure = error
            raise
        finally:
            self.paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or func.is_view:
            return func(*args, **kwargs)
        name, in_place = func.overloadpacket.__name__, func._schema.is_mutable
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.fail(f"it draws random numbers in {name}")
        if in_place and ("out" in kwargs or not isinstance(args[0], Tensor) or _key(args[0]) not in self._made):
            self.fail("it writes to memory that outlasts the step")
        varies = name not in _READS_SHAPE and any(map(self.varies, _tensors([args, list(kwargs.values())])))
        # A tensor that is about to be overwritten must be read first.
        before = args[0].clone() if in_place and varies and not self.varies(args[0]) else None
        result = func(*args, **kwargs)
        outputs = _tensors(result)
        self._made.update(map(_key, outputs))
        if not varies or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return result
        if not outputs or torch.Tag.dynamic_output_shape in func.tags and name != "index":  # noqa: RUF021
            self.fail(_READ_BY_PYTHON)
        try:
            given = args if before is None else (before, *args[1:])
            cells = self._lower(func, name.removesuffix("_"), given, kwargs, outputs[0])
            for tensor, each in zip(outputs, cells if isinstance(cells, tuple) else (cells,), strict=True):
                self.write(tensor, each)
        except UnrecordableError as error:
            for tensor in outputs:
                self.write(tensor, str(error))
        return result

    def _stored(self, cells: Cells, tensor: Tensor) -> Cells:
        """The cells of a computed result, as the tensor's dtype holds it."""
        if tensor.dtype == torch.float16:
            return self.builder.each("round_f16", cells)
        if tensor.is_complex() or tensor.dtype == torch.float64:
            raise UnrecordableError(f"it computes in {tensor.dtype}")
        if not tensor.is_floating_point() and tensor.long().abs().max() >= _EXACT_INTEGERS:
            raise UnrecordableError("it computes with integers that float32 cannot hold")
        return cells

    def _lower(self, func: Any, name: str, args: tuple, kwargs: dict, out: Tensor) -> Any:
        if any(tensor.is_complex() for tensor in _tensors([args, out])):
            return self._complex(name, args, out)
        if name in ("_to_copy", "copy"):
            return self._convert(args[name == "copy"], out)
        if name in ("fill", "zero"):
            value = args[1] if name == "fill" else 0
            return self.read(value) if isinstance(value, Tensor) else constant(value)
        if name == "constant_pad_nd":
            filler = int(constant(args[2] if len(args) > 2 else 0))
            return func(torch.from_numpy(self.read(args[0])), args[1], filler).numpy()
        if name in _MOVES or (name == "gather" and not self.varies(args[2])):
            return self._move(func, name, args, kwargs)
        if name == "gather" and not self.varies(args[0]) and args[0].numel() == args[0].shape[args[1]]:
            return self._look_up(args[0].reshape(-1, 1), args[2])[..., 0]
        if name == "index_put" and _is_masked_fill(*args):
            mask = self.read(args[1][0])
            mask = mask.reshape(mask.shape + (1,) * (out.ndim - mask.ndim))
            return self.builder.each("where", mask, self.read(args[2]), self.read(args[0]))
        if name == "embedding":
            return self._look_up(args[0], args[1])
        result = self._compute(func, name, args, kwargs)
        if isinstance(result, tuple):
            return self._stored(result[0], out), *result[1:]
        return self._stored(result, out)

    def _compute(self, func: Any, name: str, args: tuple, kwargs: dict) -> Any:
        if name in ("mm", "bmm"):
            return self._multiply(*args)
        if name == "addmm" and not kwargs:
            return self.builder.each("add", self._multiply(*args[1:]), self.read(args[0]))
        tensors = _tensors(args)
        rule = lowering.LOGIC.get(name) if all(tensor.dtype == torch.bool for tensor in tensors) else None
        if rule := rule or lowering.RULES.get(name):
            named = {key: _mapped(self.read, value) for key, value in kwargs.items()}
            return rule(self.builder, *_mapped(self.read, args), **named)
        if torch.Tag.pointwise in func.tags and not func._schema.is_mutable and len(func._schema.returns) == 1:
            template = [Tensor if isinstance(arg, Tensor) else arg for arg in args]
            callback = ops.Callback(name, functools.partial(_call_again, func, template, kwargs))
            return self.builder.callback(callback, _mapped(self.read, tensors), [tensor.dtype for tensor in tensors])
        raise UnrecordableError(f"there is no rule for {func}")

    def _complex(self, name: str, args: tuple, out: Tensor) -> Cells:
        """What rotary embeddings do with complex numbers."""
        each, (x, *others) = self.builder.each, _mapped(self.read, args)
        if name == "polar":
            return np.stack([each("mul", x, each(part, others[0])) for part in ("cos", "sin")], -1)
        if name == "mul" and isinstance(args[1], int | float):
            return each("mul", x, args[1])
        if name == "mul" and all(tensor.is_complex() for tensor in _tensors(args)) and len(_tensors(args)) == 2:
            (real, imaginary), (by_real, by_imaginary) = np.moveaxis(x, -1, 0), np.moveaxis(others[0], -1, 0)
            first = each("sub", each("mul", real, by_real), each("mul", imaginary, by_imaginary))
            return np.stack([first, each("add", each("mul", real, by_imaginary), each("mul", imaginary, by_real))], -1)
        if name in ("clone", "_to_copy") and args[0].dtype == out.dtype:
            return x
        raise UnrecordableError(f"there is no rule for {name} on complex numbers")

    def _convert(self, source: Tensor, out: Tensor) -> Cells:
        if source.dtype == out.dtype or not self.varies(source):
            return self.read(source.to(out.dtype))
        cells = self.read(source)
        if out.dtype == torch.bool:
            return lowering.truth(self.builder, cells)
        if source.is_floating_point() and not out.is_floating_point():
            cells = self.builder.each("trunc", cells)
        return self._stored(cells, out)

    def _move(self, func: Any, name: str, args: tuple, kwargs: dict) -> Cells:
        indexed = name in ("index", "index_select", "gather")
        if indexed and any(map(self.varies, indices := _tensors(args[1:]))):
            on_first_axis = args[1] == 0 if name == "index_select" else len(args[1]) == 1
            if not on_first_axis or indices[0].dtype == torch.bool:
                raise UnrecordableError("it selects elements by a mask or by several indices")
            return self._look_up(args[0], indices[0])
        count = 1 if indexed else len(args)
        cells = _mapped(lambda tensor: torch.from_numpy(np.asarray(self.read(tensor))), args[:count])
        return func(*cells, *args[count:], **kwargs).numpy()

    def _look_up(self, table: Tensor, ids: Tensor) -> Cells:
        if self.varies(table):
            raise UnrecordableError("it combines the rows of different tokens")
        rows = table.detach().reshape(len(table), -1)
        weight = ops.Weight.plain((rows if rows.dtype in backends.FLOAT_DTYPES else rows.float()).contiguous())
        return self.builder.lookup(self.read(ids), weight).reshape(*ids.shape, *table.shape[1:])

    def _multiply(self, left: Tensor, right: Tensor) -> Cells:
        if left.ndim == 2:
            return self._multiply(left[None], right[None])[0]
        if (self.varies(left) and self.varies(right)) or left.shape[2] == 1:
            return lowering.multiply_out(self.builder, self.read(left), self.read(right))
        if self.varies(right):
            return self._multiply(right.mT, left.mT).swapaxes(1, 2)
        x, matrices = self.read(left), right.detach().mT
        if matrices.stride(0) == 0:
            x, matrices = x.reshape(1, -1, x.shape[2]), matrices[:1]
        return self.builder.product(x, self.builder.pack(matrices)).reshape(*left.shape[:2], -1)


def _is_masked_fill(target: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> bool:
    by_mask = len(indices) == 1 and indices[0] is not None and indices[0].dtype == torch.bool
    return by_mask and value.numel() == 1 and not accumulate


def _call_again(func: Any, template: list, kwargs: dict, *tensors: Tensor) -> Tensor:
    given = iter(tensors)
    return func(*(next(given) if arg is Tensor else arg for arg in template), **kwargs)
