"""Lowers a tape to a graph over the row of one token. Each call runs on the traced inputs, and on their cells."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.kernels import backend as backends
from regraft.kernels import operations as ops
from regraft.kernels.cpu import CpuBackend
from regraft.replay import rules
from regraft.replay.cpu.builder import Builder
from regraft.replay.cpu.constants import ConstantPool
from regraft.replay.cpu.graph import Cells, Graph, constant
from regraft.replay.tape import (
    Call,
    Form,
    Tape,
    UnrecordableError,
    Value,
    computed,
    fixed_arguments,
    mapped,
    sources_of,
    tensors_in,
)
from regraft.replay.tracer import READS_SHAPE, STATELESS
from regraft.torch_compat import schema_of

_EXACT_INTEGERS = 1 << 24  # in float32
_ROUNDINGS = {torch.float16: "round_f16", torch.float8_e4m3fn: "round_e4m3"}
# These only move elements, so running them on cells does the same to the cells.
_MOVES = frozenset("clone cat stack repeat flip roll index index_select slice_scatter select_scatter".split())


def lower(tape: Tape, inputs: Mapping[str, Tensor], pool: ConstantPool, backend: CpuBackend) -> Graph:
    """The graph has its inputs in the order of the tape's."""
    lowering = _Lowering(tape, pool, Builder(tape, pool, backend, len(inputs["ids"]), len(inputs["logit_rows"])))
    tensors = {value: inputs[name].clone() for name, value in tape.inputs.items()}
    for tensor in tensors.values():
        lowering.write(tensor, lowering.builder.input(tensor.shape))

    def resolved(item: Any) -> Any:
        return tensors[item] if type(item) is Value else computed(item)

    for call in tape.calls:
        args, kwargs = mapped(resolved, [call.args, call.kwargs])
        with lowering.following(fixed_arguments([call])):
            if call.operation is None:
                outputs = lowering.operator(call, args, kwargs)
            else:
                outputs = [lowering.kernel(call, call.operation, args, tape.forms[call.outs[0]])]
        tensors.update(zip(call.outs, outputs, strict=True))
    return lowering.builder.finish(lowering.read(tensors[tape.output]))


def _on_tensors(function: Callable[[Tensor], Any], item: Any) -> Any:
    return mapped(lambda each: function(each) if isinstance(each, Tensor) else each, item)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class _Lowering:
    def __init__(self, tape: Tape, pool: ConstantPool, builder: Builder) -> None:
        self._tape, self._pool, self.builder = tape, pool, builder
        # By their tensors' ids: the constants and the model's tensors that this call has, and those not yet followed.
        self._fixed: dict[int, Any] = {}
        self._baked: dict[int, Any] = {}
        # By storage, so that views need no rule. A string says why it cannot be replayed, which matters only if the
        # output depends on it.
        self._storages: dict[torch.UntypedStorage, tuple[torch.dtype, Cells | str]] = {}

    @contextlib.contextmanager
    def following(self, items: list[Any]) -> Iterator[None]:
        """Around one call. Whichever of its fixed arguments goes into the graph with no recipe must stay as it is."""
        self._fixed = {id(computed(item)): item for item in items}
        self._baked = dict(self._fixed)
        yield
        self._tape.assume(list(self._baked.values()))

    def _source(self, tensor: Tensor) -> Any:
        """What stands for a tensor that is the same in every step. The caller keeps its recipe."""
        self._baked.pop(id(tensor), None)
        return self._fixed.get(id(tensor), tensor)

    def _viewed(self, tensor: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
        """`view(tensor)`, with its recipe if the tensor has one."""
        if id(tensor) not in self._fixed:
            return view(tensor)
        item = self._tape.add_constant(Call(view, [self._source(tensor)], {}, []))
        self._fixed[id(item.tensor)] = item
        return item.tensor

    def varies(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def read(self, tensor: Tensor) -> Cells:
        """A complex tensor's cells have a last axis for the two parts."""
        tensor = _as_real(tensor)
        if tensor.dtype == torch.float64:
            raise UnrecordableError(f"it computes in {tensor.dtype}")
        if self.varies(tensor):
            return self._view(tensor).copy()
        if id(tensor) in self._fixed and sources_of([item := self._source(tensor)]):
            return self._pool.cells(item)
        # A copy: NumPy would pin the memory of a weight for good, and FSDP has to free it.
        return constant(tensor.detach().to(torch.float32, copy=True).numpy())

    def write(self, tensor: Tensor, cells: Cells | str) -> None:
        tensor = _as_real(tensor)
        key, size = tensor.untyped_storage(), tensor.untyped_storage().nbytes() // tensor.itemsize
        if isinstance(cells, str):
            self._storages[key] = tensor.dtype, cells
            return
        if key not in self._storages:
            whole = tensor.detach().as_strided((size,), (1,), 0)
            self._storages[key] = tensor.dtype, np.empty(size, np.int64) if size == tensor.numel() else self.read(whole)
        self._view(tensor)[...] = cells

    def _view(self, tensor: Tensor) -> Cells:
        dtype, cells = self._storages[tensor.untyped_storage()]
        if isinstance(cells, str):
            raise UnrecordableError(cells)
        if dtype != tensor.dtype:
            raise UnrecordableError(f"it reinterprets {dtype} as {tensor.dtype}")
        strides = [8 * stride for stride in tensor.stride()]
        return np.ndarray(
            tensor.shape, np.int64, cells, 8 * int(tensor.storage_offset()) * bool(tensor.numel()), strides
        )

    def kernel(self, call: Call, operation: ops.Operation, inputs: Sequence[Tensor], form: Form) -> Tensor:
        if isinstance(operation, STATELESS) and not any(map(self.varies, inputs)):
            self._tape.assume([call])
            return call.function(*inputs)
        out = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="cpu").zero_()
        cells, dtypes = [self.read(tensor) for tensor in inputs], [tensor.dtype for tensor in inputs]
        if isinstance(operation, ops.Linear):  # it may have any number of rows for each token
            result = self.builder.product(cells[0][None], operation.weight, operation.bias)[0]
        else:
            result = self.builder.kernel(operation, cells, dtypes, out.shape)
        if out.numel():
            self.write(out, self._stored(result, out))
        return out

    def operator(self, call: Call, args: list, kwargs: dict) -> list[Tensor]:
        func: Any = call.function
        moves_nothing = call.is_view or call.name in READS_SHAPE or torch.Tag.inplace_view in func.tags
        if moves_nothing or not any(map(self.varies, tensors_in([args, kwargs]))):
            return tensors_in(func(*args, **kwargs))
        # A tensor that is about to be overwritten must be read first.
        given = [args[0].clone(), *args[1:]] if call.has_effect and not self.varies(args[0]) else args
        outputs = tensors_in(func(*args, **kwargs))
        try:
            cells = self._lower(func, call.name.removesuffix("_"), given, kwargs, outputs[0])
            for tensor, each in zip(outputs, cells if isinstance(cells, tuple) else (cells,), strict=True):
                self.write(tensor, each)
        except UnrecordableError as error:
            for tensor in outputs:
                self.write(tensor, str(error))
        return outputs

    def _stored(self, cells: Cells, tensor: Tensor) -> Cells:
        """The cells of a computed result, as the tensor's dtype holds it."""
        if tensor.dtype in _ROUNDINGS:
            return self.builder.each(_ROUNDINGS[tensor.dtype], cells)
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype not in backends.FLOAT_DTYPES):
            raise UnrecordableError(f"it computes in {tensor.dtype}")
        if not tensor.is_floating_point() and tensor.long().abs().max() >= _EXACT_INTEGERS:
            raise UnrecordableError("it computes with integers that float32 cannot hold")
        return cells

    def _lower(self, func: Any, name: str, args: list, kwargs: dict, out: Tensor) -> Any:
        if any(tensor.is_complex() for tensor in tensors_in([args, out])):
            return self._complex(name, args, out)
        if name in ("to_copy", "copy"):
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
            return self._look_up(self._viewed(args[0], lambda x: x.reshape(-1, 1)), args[2])[..., 0]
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

    def _compute(self, func: Any, name: str, args: list, kwargs: dict) -> Any:
        if name in ("mm", "bmm"):
            return self._multiply(*args)
        if name == "addmm" and not kwargs:
            return self.builder.each("add", self._multiply(*args[1:]), self.read(args[0]))
        tensors = tensors_in(args)
        rule = rules.LOGIC.get(name) if all(tensor.dtype == torch.bool for tensor in tensors) else None
        if rule := rule or rules.RULES.get(name):
            named = {key: _on_tensors(self.read, value) for key, value in kwargs.items()}
            return rule(self.builder, *_on_tensors(self.read, args), **named)
        if torch.Tag.pointwise in func.tags and not schema_of(func).is_mutable and len(schema_of(func).returns) == 1:
            template = [Tensor if isinstance(arg, Tensor) else arg for arg in args]
            callback = ops.Callback(name, functools.partial(_call_again, func, template, kwargs))
            return self.builder.callback(
                callback, _on_tensors(self.read, tensors), [tensor.dtype for tensor in tensors]
            )
        raise UnrecordableError(f"there is no rule for {func}")

    def _complex(self, name: str, args: list, out: Tensor) -> Cells:
        """What rotary embeddings do with complex numbers."""
        each, (x, *others) = self.builder.each, _on_tensors(self.read, args)
        if name == "polar":
            return np.stack([each("mul", x, each(part, others[0])) for part in ("cos", "sin")], -1)
        if name == "mul" and isinstance(args[1], int | float):
            return each("mul", x, args[1])
        if name == "mul" and all(tensor.is_complex() for tensor in tensors_in(args)) and len(tensors_in(args)) == 2:
            (real, imaginary), (by_real, by_imaginary) = np.moveaxis(x, -1, 0), np.moveaxis(others[0], -1, 0)
            first = each("sub", each("mul", real, by_real), each("mul", imaginary, by_imaginary))
            return np.stack([first, each("add", each("mul", real, by_imaginary), each("mul", imaginary, by_real))], -1)
        if name in ("clone", "to_copy") and args[0].dtype == out.dtype:
            return x
        raise UnrecordableError(f"there is no rule for {name} on complex numbers")

    def _convert(self, source: Tensor, out: Tensor) -> Cells:
        if source.dtype == out.dtype or not self.varies(source):
            return self.read(source.to(out.dtype))
        cells = self.read(source)
        if out.dtype == torch.bool:
            return rules.truth(self.builder, cells)
        if source.is_floating_point() and not out.is_floating_point():
            cells = self.builder.each("trunc", cells)
        return self._stored(cells, out)

    def _move(self, func: Any, name: str, args: list, kwargs: dict) -> Cells:
        indexed = name in ("index", "index_select", "gather")
        if indexed and any(map(self.varies, indices := tensors_in(args[1:]))):
            on_first_axis = args[1] == 0 if name == "index_select" else len(args[1]) == 1
            if not on_first_axis or indices[0].dtype == torch.bool:
                raise UnrecordableError("it selects elements by a mask or by several indices")
            return self._look_up(args[0], indices[0])
        count = 1 if indexed else len(args)
        cells = _on_tensors(lambda tensor: torch.from_numpy(np.asarray(self.read(tensor))), args[:count])
        return func(*cells, *args[count:], **kwargs).numpy()

    def _look_up(self, table: Tensor, ids: Tensor) -> Cells:
        if self.varies(table):
            raise UnrecordableError("it combines the rows of different tokens")
        rows = self._source(self._viewed(table, lambda x: x.reshape(len(x), -1)))
        weight = self.builder.pack(rows, table.dtype if table.dtype in backends.FLOAT_DTYPES else torch.float32)
        return self.builder.lookup(self.read(ids), weight).reshape(*ids.shape, *table.shape[1:])

    def _multiply(self, left: Tensor, right: Tensor) -> Cells:
        if left.ndim == 2:
            return self._multiply(*(self._viewed(each, lambda x: x[None]) for each in (left, right)))[0]
        if (self.varies(left) and self.varies(right)) or left.shape[2] == 1:
            return self.builder.multiply_out(self.read(left), self.read(right))
        if self.varies(right):
            return self._multiply(right.mT, self._viewed(left, lambda x: x.mT)).swapaxes(1, 2)
        groups = len(right) if right.stride(0) else 1
        weight = self.builder.pack_narrow(self._source(self._viewed(right, lambda x: x[:groups].mT)))
        return self.builder.product(self.read(left).reshape(groups, -1, left.shape[2]), weight).reshape(
            *left.shape[:2], -1
        )


def _is_masked_fill(target: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> bool:
    by_mask = len(indices) == 1 and indices[0] is not None and indices[0].dtype == torch.bool
    return by_mask and value.numel() == 1 and not accumulate


def _call_again(func: Any, template: list, kwargs: dict, *tensors: Tensor) -> Tensor:
    given = iter(tensors)
    return func(*(next(given) if arg is Tensor else arg for arg in template), **kwargs)
