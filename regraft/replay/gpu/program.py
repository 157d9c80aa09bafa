"""A recorded step for the Triton backend: fused where it can be, and replayed without the model's Python."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regraft.cache.storage import Storage
from regraft.kernels import operations as ops
from regraft.kernels.triton import TritonBackend
from regraft.replay.gpu.cuda_graphs import StepGraphs
from regraft.replay.gpu.fusion import fuse
from regraft.replay.gpu.products import finish_products, join_products, share_views
from regraft.replay.gpu.row_programs import fuse_rows
from regraft.replay.gpu.sizes import SMALL_SIZES
from regraft.replay.interface import Replay, as_tensors
from regraft.replay.passes import drop_unused, fold_constants
from regraft.replay.printer import Printer
from regraft.replay.tape import Call, Constant, Size, Tape, Value, computed, fixed_arguments, leaves, mapped, tensors_in

MOST_WIDE_ROWS = 512  # in a graph that takes media, or gives hidden states


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    args: list
    kwargs: dict[str, Any]
    plain: list[tuple[int, Value]]  # the arguments that are values, with their places
    nested: list[int]  # the places of those that hold values or sizes in another way
    outs: list[Value]
    last_reads: set[Value]


class GpuReplay(Replay):
    """Launches a tape's fused calls one by one, or as a graph. cuBLAS chooses its kernels by shape."""

    _backend: TritonBackend

    def __init__(self, tape: Tape, backend: TritonBackend) -> None:
        super().__init__(tape, backend)
        fold_constants(tape)
        self.fused = fuse(tape, backend)
        share_views(tape)
        for simplify in (join_products, finish_products, fuse_rows):
            drop_unused(tape)
            self.fused += simplify(tape, backend)
        tape.verify()
        self._device, names = backend.device, {x: name for name, x in tape.inputs.items()}
        # Callbacks that need not run in their place are taken out, so that a graph can hold the rest.
        callbacks = {call: call.operation for call in tape.calls if isinstance(call.operation, ops.Callback)}
        before = [call for call, each in callbacks.items() if each.place == "before" and names.keys() >= {*call.args}]
        self._before = {repr(call.outs[0]): (call.function, [names[x] for x in call.args]) for call in before}
        self._after = [call for call, each in callbacks.items() if each.place == "after"]
        self._inputs = tape.inputs | {repr(call.outs[0]): call.outs[0] for call in before}
        self._outputs = [tape.output, *(call.args[0] for call in self._after)]
        inside = [each for call, each in callbacks.items() if call not in (*before, *self._after)]
        self._has_collectives = bool(inside)
        self._on_host = next((each.name for each in inside if each.place != "device"), None)

        self._instructions: list[_Instruction] = []
        read_later = set(self._outputs)
        for call in reversed([call for call in tape.calls if call not in (*before, *self._after)]):
            self._instructions.append(_instruction(call, {*call.reads, *call.outs} - read_later))
            read_later.update(call.reads)
        self._instructions.reverse()
        for constant in filter(None, dict.fromkeys(map(_owner_of_memory, fixed_arguments(tape.calls)))):
            tape.keep(constant.tensor, constant)
        tape.forget_constants()
        self._operations = {type(call.operation) for call in tape.calls}
        self.graphs: StepGraphs | None = None

    def use_graphs(
        self, storage: Storage, largest: tuple[int, int], rehearse: Callable[[int], Mapping[str, Any]]
    ) -> None:
        if self._on_host:
            return
        forms, self._batch = self._tape.forms, storage.batch
        if self._after or "media" in self._inputs:  # their buffers are wide
            largest = min(largest[0], MOST_WIDE_ROWS), largest[1]
        inputs, outputs = {name: forms[x] for name, x in self._inputs.items()}, [forms[x] for x in self._outputs]
        backend, room = self._backend, self._token_bytes()
        self.graphs = StepGraphs(inputs, outputs, storage, self._device, largest, room, lambda: backend.can_capture)
        self.has_graphs = True
        if backend.trials.enabled or self._has_collectives:
            for tokens in sorted({1, min(4, largest[0])}):  # the first run is the plain one, the second the graph's
                plain, captured = (self.run(rehearse(tokens), 1).float().clone() for _ in range(2))
                bound = float(plain.nan_to_num(0, 0, 0).abs().max()) / 50
                if not (self.graphs.failure or torch.allclose(captured, plain, 0, bound, equal_nan=True)):
                    self.graphs.give_up("a step gives another result from a graph")

    def _token_bytes(self) -> int:
        """About the most that a step holds at once, for each token: a few of its widest values."""
        forms, tokens = self._tape.forms, SMALL_SIZES[0][0]
        made = (forms[out] for call in self._tape.calls if not call.is_view for out in call.outs)
        by_token = (form for form in made if form.growing and form.shape[form.growing[0]] % tokens == 0)
        return 4 * max((form.shape.numel() * form.dtype.itemsize // tokens for form in by_token), default=0)

    @property
    def decode_steps(self) -> str | None:  # type: ignore[override]
        return self.graphs.description if self.graphs else self._on_host and f"replay, for {self._on_host}"

    def run(self, inputs: Mapping[str, Any], segments: int) -> Tensor:
        for name, (function, given) in self._before.items():
            inputs = {**inputs, name: function(*(torch.as_tensor(inputs[each], device="cpu") for each in given))}
        if self.graphs and self._fits_a_graph(len(inputs["positions"]), self.graphs.most_rows):
            output, *others = self.graphs.run(self._launch, inputs)
        else:
            moved = {name: inputs[name].to(self._device, non_blocking=True) for name in self._before}
            output, *others = self._launch(as_tensors({**inputs, **moved}, self._device))
        for call, rows in zip(self._after, others, strict=True):
            call.function(rows)
        return output[: len(inputs["logit_rows"])]

    def _fits_a_graph(self, rows: int, most: int) -> bool:
        """A provider's launches depend on the lengths of the prompts that it takes."""
        shortest = self._backend.shortest_provided(self._operations)
        is_provided = rows >= shortest and any(x.length >= shortest for x in self._batch.segments)
        return rows <= most and not is_provided

    def listing(self, model: nn.Module) -> list[str]:
        fused = ", ".join(f"{count} {kind}" for kind, count in self.fused.items()) or "nothing"
        return [f"The tape, with {fused} fused:", *Printer(model).tape(self._tape)]

    def _launch(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        values: list[Any] = [None] * len(self._tape.forms)
        sizes = len(inputs["ids"]), len(inputs["logit_rows"])
        for name, value in self._inputs.items():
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
        return [values[number] for number in self._outputs]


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
