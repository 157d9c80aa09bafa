"""A recorded step for the Triton backend: fused where it can be, and replayed without the model's Python."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regraft.cache.storage import Storage
from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend
from regraft.replay.gpu.cuda_graphs import DecodeGraphs
from regraft.replay.gpu.fusion import fuse
from regraft.replay.gpu.products import join_products, share_views
from regraft.replay.interface import Replay, as_tensors
from regraft.replay.passes import drop_unused, fold_constants
from regraft.replay.printer import Printer
from regraft.replay.tape import Call, Constant, Size, Tape, Value, computed, fixed_arguments, leaves, mapped, tensors_in


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    args: list
    kwargs: dict[str, Any]
    plain: list[tuple[int, Value]]  # the arguments that are values, with their places
    nested: list[int]  # the places of those that hold values or sizes in another way
    outs: list[Value]
    last_reads: set[Value]


class GpuReplay(Replay):
    """Launches a tape's fused calls one by one, or a decode step as a graph. cuBLAS chooses its kernels by shape."""

    def __init__(self, tape: Tape, backend: Backend, storage: Storage | None) -> None:
        super().__init__(tape, backend)
        fold_constants(tape)
        self.fused = fuse(tape, backend)
        share_views(tape)
        drop_unused(tape)
        self.fused += join_products(tape, backend)
        drop_unused(tape)
        tape.verify()
        self._device = backend.device
        self._instructions: list[_Instruction] = []
        read_later = {tape.output}
        for call in reversed(tape.calls):
            self._instructions.append(_instruction(call, {*call.reads, *call.outs} - read_later))
            read_later.update(call.reads)
        self._instructions.reverse()
        for constant in filter(None, dict.fromkeys(map(_owner_of_memory, fixed_arguments(tape.calls)))):
            tape.keep(constant.tensor, constant)
        tape.forget_constants()
        callbacks = (call.operation.name for call in tape.calls if isinstance(call.operation, ops.Callback))
        self._on_host = next(callbacks, None)  # a part that a graph cannot hold
        self.graphs: DecodeGraphs | None = None
        if storage is not None and self._on_host is None:
            self.graphs = DecodeGraphs(list(tape.inputs), tape.forms[tape.output], storage, backend.device)
            self.has_graphs = True

    @property
    def decode_steps(self) -> str | None:  # type: ignore[override]
        return self.graphs.description if self.graphs else self._on_host and f"replay, for {self._on_host}"

    def run(self, inputs: Mapping[str, Any], segments: int) -> Tensor:
        logit_rows = len(inputs["logit_rows"])
        if self.graphs and len(inputs["positions"]) == segments == logit_rows:
            return self.graphs.run(self._launch, inputs, segments)
        return self._launch(as_tensors(inputs, self._device))[:logit_rows]

    def listing(self, model: nn.Module) -> list[str]:
        fused = ", ".join(f"{count} {kind}" for kind, count in self.fused.items()) or "nothing"
        return [f"The tape, with {fused} fused:", *Printer(model).tape(self._tape)]

    def _launch(self, inputs: Mapping[str, Tensor]) -> Tensor:
        values: list[Any] = [None] * len(self._tape.forms)
        sizes = len(inputs["ids"]), len(inputs["logit_rows"])
        for name, value in self._tape.inputs.items():
            values[value] = inputs[name]

        def resolved(item: Any) -> Any:
            return values[item] if type(item) is Value else item.at(sizes) if type(item) is Size else item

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
                for number, tensor in zip(outs, tensors_in(result), strict=True):
                    values[number] = tensor
            for number in last_reads:
                values[number] = None
        return values[self._tape.output]


def _owner_of_memory(item: Any) -> Constant | None:
    """The constant that an argument is, or is a view of. None for the model's tensors, which are not copied."""
    while type(item) is Constant and item.recipe.is_view:
        item = item.recipe.args[0]
    return item if type(item) is Constant else None


def _instruction(call: Call, last_reads: set[Value]) -> _Instruction:
    args, kwargs = mapped(computed, [call.args, call.kwargs])
    plain = [(place, arg) for place, arg in enumerate(args) if isinstance(arg, Value)]
    nested = [
        place
        for place, arg in enumerate(args)
        if not isinstance(arg, Value) and any(isinstance(item, Value | Size) for item in leaves([arg]))
    ]
    # A fused call may lay its output out differently from the call that it replaced.
    is_reshape = call.name in ("view", "unsafe_view") and isinstance(args[1], list)
    function = torch.reshape if is_reshape else call.function
    return _Instruction(function, args, kwargs, plain, nested, call.outs, last_reads)
