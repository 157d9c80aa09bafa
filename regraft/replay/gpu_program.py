"""A recorded step for the Triton backend: fused where it can be, and replayed without the model's Python."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend
from regraft.replay import gpu_tape
from regraft.replay.gpu_fusion import fuse
from regraft.replay.gpu_products import join_products
from regraft.replay.gpu_tape import Call, Size, Value, aten, leaves, mapped

# A fused call may lay its output out differently from the call that it replaced.
_ANY_LAYOUT: dict[Any, Callable[..., Any]] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
}


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    args: list
    kwargs: dict[str, Any]
    plain: list[tuple[int, int]]  # the place of each argument that is a value, and its number
    nested: list[int]  # the places of those that hold values or sizes in another way
    outs: list[int]
    last_reads: list[int]


class GpuProgram:
    batch_invariant = False  # cuBLAS chooses its kernels by shape

    def __init__(
        self,
        forward: Callable[..., Tensor],
        examples: Callable[[int, int], Sequence[Tensor]],
        backend: Backend,
        largest: tuple[int, int],
    ) -> None:
        """See `gpu_tape.trace`."""
        tape = gpu_tape.trace(forward, examples, largest)
        gpu_tape.fold_constants(tape)
        self.fused = fuse(tape, backend)
        gpu_tape.share_views(tape)
        gpu_tape.drop_unused(tape)
        self.fused += join_products(tape, backend)
        gpu_tape.drop_unused(tape)
        callbacks = (call.operation.name for call in tape.calls if isinstance(call.operation, ops.Callback))
        self.on_host = next(callbacks, None)  # a part that a graph cannot hold
        self.input_count = len(tape.inputs)
        self._inputs, self._output, self._count = tape.inputs, tape.output.number, len(tape.forms)
        self._instructions: list[_Instruction] = []
        read_later = {tape.output}
        for call in reversed(tape.calls):
            self._instructions.append(_instruction(call, {*call.reads, *call.outs} - read_later))
            read_later.update(call.reads)
        self._instructions.reverse()

    def run(self, *inputs: Tensor) -> Tensor:
        """[logit rows, width]. The batch must be filled."""
        values: list[Any] = [None] * self._count
        sizes = len(inputs[0]), len(inputs[-1])
        for value, tensor in zip(self._inputs, inputs, strict=True):
            values[value.number] = tensor

        def resolved(item: Any) -> Any:
            if isinstance(item, Size):
                return item.factor * sizes[item.which] + item.offset
            return values[item.number] if isinstance(item, Value) else item

        for function, template, kwargs, plain, nested, outs, last_reads in self._instructions:
            args = template.copy()
            for place, number in plain:
                args[place] = values[number]
            for place in nested:
                args[place] = mapped(resolved, args[place])
            result = function(*args, **mapped(resolved, kwargs)) if kwargs else function(*args)
            if isinstance(result, Tensor):
                values[outs[0]] = result
            else:
                for number, tensor in zip(outs, gpu_tape.tensors_in(result), strict=True):
                    values[number] = tensor
            for number in last_reads:
                values[number] = None
        return values[self._output]


def _instruction(call: Call, last_reads: set[Value]) -> _Instruction:
    plain = [(place, arg.number) for place, arg in enumerate(call.args) if isinstance(arg, Value)]
    nested = [
        place
        for place, arg in enumerate(call.args)
        if not isinstance(arg, Value) and any(isinstance(item, Value | Size) for item in leaves(arg))
    ]
    outs, freed = ([value.number for value in values] for values in (call.outs, last_reads))
    return _Instruction(
        _ANY_LAYOUT.get(call.function, call.function), call.args, call.kwargs, plain, nested, outs, freed
    )
