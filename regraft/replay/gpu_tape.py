"""A step as a list of calls, for any number of tokens and logit rows.

The model's forward is traced at three sizes, with the kernels left out. An integer argument that differs between the
first two traces is fitted as a linear function of one of the two sizes, and the third and largest trace must agree.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from regraft.kernels import backend as backends
from regraft.kernels import operations as ops
from regraft.parallel_linear import PackedTensor
from regraft.replay.graph import UnrecordableError

aten = torch.ops.aten

SMALL_SIZES = (3, 2), (4, 4)  # tokens and logit rows; no larger step lies on the line through these
_LEAVES_TORCH = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_READ_BY_PYTHON = "Python code reads a value that changes from step to step"
_CHANGES = "its operations change with the number of tokens"


@dataclass(frozen=True)
class Value:
    number: int


@dataclass(frozen=True)
class Size:
    """`factor * (tokens or logit rows) + offset`"""

    which: int
    factor: int
    offset: int


class Form(NamedTuple):
    """Of a value, in the first trace."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    growing: tuple[int, ...] = ()  # the axes whose length depends on the step


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]
    args: list
    kwargs: dict[str, Any]
    outs: list[Value]
    operation: ops.Operation | None = None  # if a kernel runs it
    has_effect: bool = False  # it writes to a tensor or to the cache

    @property
    def name(self) -> str:
        return self.function.overloadpacket.__name__ if isinstance(self.function, torch._ops.OpOverload) else ""

    @property
    def is_view(self) -> bool:
        return self.name == "_unsafe_view" or getattr(self.function, "is_view", False)

    @property
    def reads(self) -> list[Value]:
        return [item for item in leaves([self.args, self.kwargs]) if isinstance(item, Value)]


@dataclass
class Tape:
    inputs: list[Value] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)  # by value
    output: Value = Value(0)


def leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from leaves(each)
    else:
        yield item


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, dict):
        return {key: mapped(function, each) for key, each in item.items()}
    return [mapped(function, each) for each in item] if isinstance(item, list | tuple) else function(item)


def tensors_in(item: Any) -> list[Tensor]:
    return [each for each in leaves(item) if isinstance(each, Tensor)]


def _storage(tensor: Tensor) -> Any:
    return tensor if isinstance(tensor, PackedTensor) else tensor.untyped_storage()


class _Escapes(TorchFunctionMode):
    """Sees the ways out of PyTorch that do not pass its dispatcher."""

    def __init__(self, tracer: "_Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _LEAVES_TORCH and not self._tracer.paused and self._tracer.varies(args[0]):
            self._tracer.fail(_READ_BY_PYTHON)
        return func(*args, **kwargs or {})


class _Tracer(TorchDispatchMode):
    """Holds no tensor that the model has let go of, so a trace needs no more memory than a step."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.tape, self.paused = Tape(), False
        self.failure: UnrecordableError | None = None
        self.values = WeakIdKeyDictionary()  # of tensors
        self._varying = WeakIdKeyDictionary()  # for each storage that the step made: whether the inputs reach it
        self.tape.inputs = [self._define(tensor) for tensor in inputs]
        self._varying.update((_storage(tensor), True) for tensor in inputs)

    def fail(self, reason: str) -> None:
        self.failure = UnrecordableError(reason)
        raise self.failure

    def varies(self, tensor: Tensor) -> bool:
        return self._varying.get(_storage(tensor), False)

    def kernel(self, operation: ops.Operation, execute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if self.paused:
            return execute(*inputs)
        self.paused = True
        try:
            held = [*vars(operation).values(), getattr(getattr(operation, "scoring", None), "sinks", None)]
            if any(map(self.varies, tensors_in(held))):
                self.fail(f"a parameter of {type(operation).__name__} changes from step to step")
            if isinstance(operation, ops.Callback):
                out = execute(*inputs).clone()
            else:
                shape, dtype = operation.output_shape(*inputs), operation.output_dtype(*inputs)
                out = inputs[0].new_zeros(len(inputs[0]), *shape, dtype=dtype)
            self._varying[_storage(out)] = True
            args = mapped(self._refer, inputs)
            self.tape.calls.append(Call(execute, args, {}, [self._define(out)], operation, operation.mutates))
            return out
        finally:
            self.paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        in_place = func._schema.is_mutable
        if not in_place:
            args, kwargs = tree_map_only(PackedTensor, PackedTensor.unpacked, (args, kwargs))
        given = tensors_in([args, kwargs])
        if any(type(tensor) not in (Tensor, torch.nn.Parameter, PackedTensor) for tensor in given):
            self.fail("it computes with a subclass of Tensor")
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.fail(f"it draws random numbers in {func}")
        if func is aten.as_strided.default or torch.Tag.inplace_view in func.tags:
            self.fail(f"it depends on the layout of a tensor, in {func}")
        if in_place and ("out" in kwargs or not isinstance(args[0], Tensor) or _storage(args[0]) not in self._varying):
            self.fail("it writes to memory that outlasts the step")
        varies, arguments = any(map(self.varies, given)), mapped(self._refer, [args, kwargs])
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        if varies and (not outputs or _waits_for_device(func, args)):
            self.fail(_READ_BY_PYTHON)
        if func is aten.lift_fresh.default:  # a literal, which the step may go on to write
            func = aten.clone.default
            arguments[0][0] = result.clone()
        for tensor in outputs:
            if not (func.is_view or func is aten._unsafe_view.default):
                self._varying[_storage(tensor)] = varies
        if outputs:
            given, named = arguments
            self.tape.calls.append(Call(func, given, named, list(map(self._define, outputs)), has_effect=in_place))
        return result

    def _refer(self, item: Any) -> Any:
        return self.values.get(item, item) if isinstance(item, Tensor) else item

    def _define(self, tensor: Tensor) -> Value:
        self.values[tensor] = value = Value(len(self.tape.forms))
        self.tape.forms.append(Form(tensor.shape, tensor.stride(), tensor.dtype))
        return value


def _waits_for_device(func: Any, args: tuple) -> bool:
    """Whether the host must learn a value before it can launch this."""
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        masks = [index for index in tensors_in(args[1]) if index.dtype == torch.bool]
        fills = func.overloadpacket is not aten.index and len(args[1]) == 1 and args[2].numel() == 1
        return bool(masks) and not fills
    return torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags


def _trace(forward: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tape:
    tracer = _Tracer(inputs)
    token = backends.recorder.set(tracer.kernel)
    try:
        with _Escapes(tracer), tracer:
            output = forward(*inputs)
    finally:
        backends.recorder.reset(token)
    if tracer.failure:  # the model's code may have caught it
        raise tracer.failure
    tracer.tape.output = tracer.values[output]
    return tracer.tape


def _unify(items: Sequence[Any], sizes: Sequence[tuple[int, int]]) -> Any:
    """The one argument that stands for what each trace had in its place."""
    first = items[0]
    if any(type(item) is not type(first) for item in items):
        raise UnrecordableError(_CHANGES)
    if isinstance(first, dict) and all(item.keys() == first.keys() for item in items):
        return {key: _unify([item[key] for item in items], sizes) for key in first}
    if isinstance(first, list) and all(len(item) == len(first) for item in items):
        return [_unify(each, sizes) for each in zip(*items, strict=True)]
    if isinstance(first, Tensor):
        if all(item is first or item.is_set_to(first) or torch.equal(item, first) for item in items):
            return first
    elif not isinstance(first, list | dict) and all(item == first or item is first for item in items):
        return first
    elif type(first) is int:
        for which in (0, 1):
            factor = (items[1] - first) // (sizes[1][which] - sizes[0][which])
            offset = first - factor * sizes[0][which]
            if all(item == factor * size[which] + offset for item, size in zip(items, sizes, strict=True)):
                return Size(which, factor, offset)
    raise UnrecordableError(_CHANGES)


def trace(
    forward: Callable[..., Tensor], examples: Callable[[int, int], Sequence[Tensor]], largest: tuple[int, int]
) -> Tape:
    """`examples(tokens, logit_rows)` gives inputs: each has a number for every token, and the last for every row."""
    tokens = max(largest[0], 8)
    sizes = [*SMALL_SIZES, (tokens, min(max(largest[1], 5), tokens))]
    tapes = [_trace(forward, examples(*size)) for size in sizes]
    kinds = [[type(call.operation) if call.operation else call.function for call in tape.calls] for tape in tapes]
    if not kinds[0] == kinds[1] == kinds[2]:
        raise UnrecordableError(_CHANGES)
    calls = []
    for alike in zip(*(tape.calls for tape in tapes), strict=True):
        args, kwargs, _ = _unify([[call.args, call.kwargs, call.outs] for call in alike], sizes)
        calls.append(dataclasses.replace(alike[0], args=args, kwargs=kwargs))
    forms = [
        form._replace(growing=tuple(axis for axis, size in enumerate(form.shape) if size != large.shape[axis]))
        for form, large in zip(tapes[0].forms, tapes[2].forms, strict=True)
    ]
    return Tape(tapes[0].inputs, calls, forms, tapes[0].output)


def written_values(tape: Tape) -> set[Value]:
    """The values that share memory with the target of a later write."""
    written: set[Value] = set()
    for call in reversed(tape.calls):
        if call.operation is None and (call.has_effect or (call.is_view and not written.isdisjoint(call.outs))):
            written.update(call.reads[:1])
    return written


def share_views(tape: Tape) -> None:
    """Take each view once, so that calls which read the same rows have the same value."""
    same: dict[Value, Value] = {}
    first: dict[tuple, Call] = {}
    for call in tape.calls:
        call.args, call.kwargs = mapped(
            lambda item: same.get(item, item) if isinstance(item, Value) else item, [call.args, call.kwargs]
        )
        if call.is_view and not tensors_in([call.args, call.kwargs]):
            earlier = first.setdefault((call.function, repr([call.args, call.kwargs])), call)
            same.update(zip(call.outs, earlier.outs, strict=True))


def fold_constants(tape: Tape) -> None:
    """Compute once whatever depends on the weights alone, such as their casts and transposes."""
    known: dict[Value, Tensor] = {}
    written, kept = written_values(tape), []
    for call in tape.calls:
        call.args, call.kwargs = mapped(
            lambda item: known.get(item, item) if isinstance(item, Value) else item, [call.args, call.kwargs]
        )
        fixed = not any(isinstance(item, Value | Size) for item in leaves([call.args, call.kwargs]))
        if fixed and call.operation is None and written.isdisjoint(call.outs):
            known.update(zip(call.outs, tensors_in(call.function(*call.args, **call.kwargs)), strict=True))
        else:
            kept.append(call)
    tape.calls = kept


def drop_unused(tape: Tape) -> None:
    wanted, kept = {tape.output}, []
    for call in reversed(tape.calls):
        if call.has_effect or not wanted.isdisjoint(call.outs):
            wanted.update(call.reads)
            kept.append(call)
    tape.calls = kept[::-1]
