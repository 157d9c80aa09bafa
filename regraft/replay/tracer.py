"""Runs a step once, and writes each of its calls on a tape. Kernels that read the step's inputs are left out."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regraft import torch_compat
from regraft.kernels import backend as backends
from regraft.kernels import operations as ops
from regraft.parallel_linear import PackedTensor
from regraft.replay.tape import Call, Form, Tape, UnrecordableError, Value, is_view, mapped, name_of, tensors_in

Forward = Callable[[Mapping[str, Tensor]], Tensor]

STATELESS = (ops.Linear, ops.GroupedLinear, ops.Lookup, ops.TakeRows)
READS_SHAPE = frozenset(
    "empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full".split()
)
_LEAVES_TORCH = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_READ_BY_PYTHON = "Python code reads a value that changes from step to step"


def trace(forward: Forward, inputs: Mapping[str, Tensor]) -> Tape:
    """The tape of one call of `forward`. Raises UnrecordableError for what no backend could repeat."""
    tracer = _Tracer(inputs)
    token = backends.recorder.set(tracer.kernel)
    try:
        with torch.inference_mode(False), torch.no_grad(), _Escapes(tracer), tracer:
            output = forward(inputs)
    finally:
        backends.recorder.reset(token)
    if tracer.failure:  # the model's code may have caught it
        raise tracer.failure
    tracer.tape.output = tracer.refer(output)
    return tracer.tape


class _Escapes(TorchFunctionMode):
    """Sees the ways out of PyTorch that do not pass its dispatcher."""

    def __init__(self, tracer: "_Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _LEAVES_TORCH and not self._tracer.paused:
            self._tracer.read_on_host(args[:1])
        if func is Tensor.data_ptr and not self._tracer.paused:  # as Triton does to launch a kernel
            self._tracer.fail("it hands a tensor's address to a kernel that is none of PyTorch's operators")
        return func(*args, **kwargs or {})


class _Tracer(torch_compat.WithoutDynamo):
    """Holds no tensor that the model has let go of, so a trace needs no more memory than a step."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.tape, self.paused = Tape(), False
        self.failure: UnrecordableError | None = None
        self._values: dict[int, tuple[weakref.ref, Value]] = {}  # by a tensor's id
        # For each storage that the step has made: whether the inputs reach it.
        self._varying = weakref.WeakKeyDictionary({tensor.untyped_storage(): True for tensor in inputs.values()})
        self.tape.inputs = {name: self._define(tensor) for name, tensor in inputs.items()}

    def fail(self, reason: str) -> NoReturn:
        self.failure = UnrecordableError(reason)
        raise self.failure

    def varies(self, tensor: Tensor) -> bool:
        return type(tensor) is not PackedTensor and self._varying.get(tensor.untyped_storage(), False)

    def read_on_host(self, tensors: Sequence[Tensor]) -> None:
        if any(map(self.varies, tensors)):
            self.fail(_READ_BY_PYTHON)
        self.tape.host_reads += map(self.refer, tensors)

    def refer(self, item: Any) -> Any:
        """What stands for an argument on the tape."""
        if not isinstance(item, Tensor):
            return item
        if (known := self._values.get(id(item))) and known[0]() is item:
            return known[1]
        if self.varies(item):
            self.fail("it computes with a subclass of Tensor, or a tensor that PyTorch's operators did not make")
        return item

    def kernel(self, operation: ops.Operation, execute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if self.paused:
            return execute(*inputs)
        self.paused = True
        try:
            fields = operation.settings
            if any(map(self.varies, tensors_in(fields))):
                self.fail(f"a parameter of {type(operation).__name__} changes from step to step")
            held = {name: value for name, each in fields.items() if type(value := self.refer(each)) is Value}
            varies = not isinstance(operation, STATELESS) or any(map(self.varies, inputs))
            if not varies or isinstance(operation, ops.Callback):
                out = execute(*inputs).clone()
            else:
                shape, dtype = operation.output_shape(*inputs), operation.output_dtype(*inputs)
                out = inputs[0].new_zeros(len(inputs[0]), *shape, dtype=dtype)
            self._varying[out.untyped_storage()] = varies
            args = mapped(self.refer, inputs)
            self.tape.calls.append(Call(execute, args, {}, [self._define(out)], operation, operation.mutates, held))
            return out
        finally:
            self.paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or (PackedTensor in types and func is torch.ops.aten.detach.default):
            return func(*args, **kwargs)
        name, in_place = name_of(func), torch_compat.schema_of(func).is_mutable
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.fail(f"it draws random numbers in {name}")
        if in_place and ("out" in kwargs or not self._was_made_here(args[0])):
            self.fail("it writes to memory that outlasts the step")
        if PackedTensor in types:
            args, kwargs = mapped(self._unpacked, [args, kwargs])
        given, arguments = tensors_in([args, kwargs]), mapped(self.refer, [args, kwargs])
        varies = name not in READS_SHAPE and any(map(self.varies, given))
        if needs_values := _needs_values_on_host(func, name, args):
            self.read_on_host(given)
        result = func(*args, **kwargs)
        if not (outputs := tensors_in(result)):
            self.read_on_host([] if needs_values else given)
            return result
        if varies and any(type(tensor) is not Tensor for tensor in outputs):
            self.fail("it computes with a subclass of Tensor")
        if name == "lift_fresh":  # a literal, which the step may go on to write
            func, arguments[0][0] = torch.ops.aten.clone.default, result.clone()
        if not is_view(func):
            self._varying.update((tensor.untyped_storage(), varies) for tensor in outputs)
        self.tape.calls.append(Call(func, arguments[0], arguments[1], list(map(self._define, outputs)), None, in_place))
        return result

    def _was_made_here(self, item: Any) -> bool:
        return type(item) is Tensor and item.untyped_storage() in self._varying

    def _unpacked(self, item: Any) -> Any:
        if not isinstance(item, PackedTensor):
            return item
        plain = item.unpacked()
        self.tape.calls.append(Call(PackedTensor.unpacked, [item], {}, [self._define(plain)]))
        return plain

    def _define(self, tensor: Tensor) -> Value:
        value = Value(len(self.tape.forms))
        self._values[id(tensor)] = weakref.ref(tensor), value
        self.tape.forms.append(Form(tensor.shape, tensor.stride(), tensor.dtype))
        return value


def _needs_values_on_host(func: Any, name: str, args: tuple) -> bool:
    """Whether the result's shape, or the launch itself, depends on what the tensors hold."""
    if name in ("index", "index_put", "index_put_"):
        has_mask = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        return has_mask and (name == "index" or len(args[1]) != 1 or args[2].numel() != 1)
    return torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags
