"""Finds the gated activations and rotary embeddings of a tape, which a product or a cache write can take on.

Dataflow only proposes a part. It is taken if, run in float64 on noise of several sizes, it gives what the fused
operation's reference gives. A part may hold only smooth arithmetic, so no clamp can lie in wait beyond that noise.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import FLOAT_DTYPES, Backend
from regraft.kernels.triton import fused_operations as fused
from regraft.replay.gpu.sizes import SMALL_SIZES
from regraft.replay.tape import (
    Call,
    Constant,
    Form,
    Size,
    Tape,
    Value,
    computed,
    fixed_arguments,
    leaves,
    mapped,
    tensors_in,
)

_ARITHMETIC = frozenset(["add", "sub", "mul", "div", "neg", "pow", "to_copy"])
_ACTIVATION = _ARITHMETIC | {"silu", "gelu", "relu", "sigmoid", "tanh", "erf"}
_MOVES = (
    "cat stack clone slice split split_with_sizes select unbind unsqueeze squeeze view unsafe_view transpose permute"
)
_ROTARY = _ARITHMETIC | {*_MOVES.split(), "expand", "alias"}
_MOST_CALLS = 64  # in one part
_SCALES = (1e-3, 3.0, 1e3)


def fuse(tape: Tape, backend: Backend) -> Counter[str]:
    """Returns how many parts of each kind were replaced. The calls that they leave unused are still on the tape."""
    return _Fusion(tape, backend).run()


def _same(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= 1e-6 * expected.abs().max())


def _in_float64(calls: Sequence[Call], given: dict[Value, Tensor]) -> dict[Value, Tensor]:
    """All values of these calls, in the smallest step that was traced."""
    values = dict(given)

    def widened(item: Any) -> Any:
        if isinstance(item, Value | Size):
            return values[item] if isinstance(item, Value) else item.at(SMALL_SIZES[0])
        if isinstance(item, Tensor | Constant):
            return computed(item).double()
        return torch.float64 if isinstance(item, torch.dtype) and item in FLOAT_DTYPES else item

    for call in calls:
        function = torch.reshape if call.name in ("view", "unsafe_view") else call.function
        args, kwargs = mapped(widened, [call.args, call.kwargs])
        values.update(zip(call.outs, tensors_in(function(*args, **kwargs)), strict=True))
    return values


class _Fusion:
    def __init__(self, tape: Tape, backend: Backend) -> None:
        self._tape, self._backend = tape, backend
        self._made_at = {value: index for index, call in enumerate(tape.calls) for value in call.outs}
        self._writes = [0, *itertools.accumulate(call.has_effect and call.operation is None for call in tape.calls)]
        self._replaced: dict[int, Call] = {}
        self._taken_over: set[Value] = set()  # the values that a fused call makes in place of the original one
        self._found: Counter[str] = Counter()
        self._generator = torch.Generator().manual_seed(0)

    def run(self) -> Counter[str]:
        for index, call in enumerate(self._tape.calls):
            if call.name == "mul" and len(call.reads) == 2:
                self._gated_activation(index)
            elif isinstance(call.operation, ops.CacheWrite) and not call.operation.pages.rows:
                self._rotary(index, call.operation.pages)
        calls = (self._replaced.get(index, call) for index, call in enumerate(self._tape.calls))
        kept = set(self._replaced.values())
        self._tape.calls = [call for call in calls if call in kept or self._taken_over.isdisjoint(call.outs)]
        return self._found

    def _form(self, value: Value) -> Form:
        return self._tape.forms[value]

    def _alike(self, *values: Value) -> bool:
        forms = {(form.shape, form.growing, form.dtype) for form in map(self._form, values)}
        form = self._form(values[0])
        return len(forms) == 1 and form.dtype in FLOAT_DTYPES and len(form.shape) - 1 not in (-1, *form.growing)

    def _may_join(self, call: Call, names: frozenset[str]) -> bool:
        """Whether a call may be in a fused part. Noise of one shape cannot show a dependence on the step's size."""
        by_size = call.name in _ARITHMETIC and any(isinstance(item, Size) for item in leaves([call.args, call.kwargs]))
        return call.name in names and not by_size and all(self._form(out).dtype in FLOAT_DTYPES for out in call.outs)

    def _replace(self, kind: str, index: int, part: Sequence[int], call: Call) -> None:
        """The fused call runs at `index`. A write to a tensor within its span could change what it reads."""
        span = [*part, index]
        if index not in self._replaced and self._writes[min(span)] == self._writes[max(span) + 1]:
            self._replaced[index] = call
            self._taken_over.update(call.outs)
            self._found[kind] += 1
            self._tape.assume(fixed_arguments(self._calls(part)))  # a number may be the very reason why the part fits

    def _noise(self, value: Value, scale: float) -> Tensor:
        noise = torch.randn(self._form(value).shape, generator=self._generator, dtype=torch.float64, device="cpu")
        return noise.to(self._backend.device) * scale

    def _calls(self, part: Sequence[int]) -> list[Call]:
        return [self._tape.calls[index] for index in sorted(part)]

    def _evaluate(self, part: Sequence[int], given: dict[Value, Tensor]) -> dict[Value, Tensor]:
        return _in_float64(self._calls(part), given)

    def _parts_behind(self, values: Sequence[Value], names: frozenset[str]) -> Iterator[tuple[list[int], list[Value]]]:
        """Ever larger sets of calls that compute `values`, each with the values that it starts from."""
        part, sources = list[int](), set(values)
        while sources and len(part) < _MOST_CALLS:
            index = max(self._made_at.get(value, -1) for value in sources)
            call = self._tape.calls[index]
            if index < 0 or not self._may_join(call, names):
                return
            part.append(index)
            sources = sources - set(call.outs) | set(call.reads)
            yield list(part), sorted(sources)

    def _gated_activation(self, index: int) -> None:
        product = self._tape.calls[index]
        if not self._alike(*product.reads, *product.outs):
            return
        for activated, up in itertools.permutations(product.reads):
            for part, (gate, *others) in (each for each in self._parts_behind([activated], _ACTIVATION) if each[1]):
                if others or not self._alike(gate, up):
                    continue
                samples = [self._noise(gate, scale) for scale in _SCALES]
                results = [self._evaluate(part, {gate: sample})[activated] for sample in samples]
                for name, activation in fused.ACTIVATIONS.items():
                    if all(_same(result, activation(sample)) for sample, result in zip(samples, results, strict=True)):
                        operation = fused.GatedActivation(name)
                        function = functools.partial(self._backend.execute, operation)
                        call = Call(function, [gate, up], {}, product.outs, operation)
                        return self._replace("gated activation", index, part, call)

    def _rotary(self, index: int, pages: ops.Pages) -> None:
        attention = self._tape.calls[index + 1]
        if not isinstance(attention.operation, ops.PagedAttention) or attention.operation.pages is not pages:
            return
        (keys, values), (queries, *others) = self._tape.calls[index].args, attention.args
        for part, sources in self._parts_behind([queries, keys], _ROTARY):
            forms = list(map(self._form, sources))
            if len(sources) != 4 or any(len(form.growing) != 1 or form.dtype not in FLOAT_DTYPES for form in forms):
                continue
            if match := self._as_rotary(pages, part, sources, queries, keys):
                operation, inputs = match
                axes = [self._form(value).growing[0] for value in inputs]
                function = functools.partial(_rotate, self._backend.execute, operation, axes)
                # Other calls may read the turned queries before this place, so attention gets a value of its own.
                turned = Value(len(self._tape.forms))
                self._tape.forms.append(self._form(queries))
                call = Call(function, [*inputs, values], {}, [turned], operation, has_effect=True)
                self._replace("rotary with cache write", index, part, call)
                if self._replaced.get(index) is call:
                    attention.args = [turned, *others]
                return

    def _as_rotary(
        self, pages: ops.Pages, part: list[int], sources: list[Value], *turned: Value
    ) -> tuple[fused.RotaryCacheWrite, tuple[Value, ...]] | None:
        """The operation, and which sources are its queries, keys, cos and sin."""
        given = {value: self._noise(value, 1.0) for value in sources}
        results = self._evaluate(part, given)
        rows = {value: given[value].movedim(self._form(value).growing[0], 0).flatten(1) for value in sources}
        for *inputs, cos, sin in itertools.permutations(sources):
            fits = all(
                rows[x].shape == results[out].flatten(1).shape and self._form(x).dtype == self._form(out).dtype
                for x, out in zip(inputs, turned, strict=True)
            )
            if not fits or rows[cos].shape != rows[sin].shape or len(rows[cos]) != len(rows[inputs[0]]):
                continue
            for interleaved, per_pair in itertools.product((False, True), repeat=2):
                operation, width = fused.RotaryCacheWrite(pages, interleaved, per_pair), rows[cos].shape[1] << per_pair
                if width > pages.key_dim or width % 2:
                    continue
                heads = {out: rows[x].reshape(results[out].shape) for x, out in zip(inputs, turned, strict=True)}
                if all(_same(results[out], operation.turn(x, rows[cos], rows[sin])) for out, x in heads.items()):
                    return operation, (*inputs, cos, sin)
        return None


def _rotate(execute: Callable, operation: fused.RotaryCacheWrite, axes: list[int], *inputs: Tensor) -> Tensor:
    """`axes` says where the queries, keys, cos and sin have their tokens. The values come last."""
    queries, keys, cos, sin = (x.movedim(axis, 0) for x, axis in zip(inputs, axes, strict=False))
    heads = [x.reshape(len(x), -1, operation.pages.key_dim) for x in (queries, keys)]
    return execute(operation, *heads, inputs[4], cos.flatten(1), sin.flatten(1))
