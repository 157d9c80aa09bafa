"""A fused graph as instructions for the native kernels."""

import functools
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.kernels.cpu import CpuBackend, encoding
from regraft.kernels.cpu.encoding import LOGIT_ROWS, TOKENS, Rows, Words
from regraft.kernels.cpu.row_program import IN_SCRATCH, OVERRUN, WRITTEN_HERE, Operand, RowStep, row_program
from regraft.kernels.derived import Derived
from regraft.kernels.memory import Reservation
from regraft.replay.cpu.constants import ConstantPool
from regraft.replay.cpu.fusion import Bundle, fuse
from regraft.replay.cpu.graph import OFFSET, VALUE_SHIFT, Cells, Graph, KernelNode, RowNode
from regraft.replay.cpu.instructions import Instructions
from regraft.replay.cpu.lowering import lower
from regraft.replay.cpu.placement import Placement
from regraft.replay.interface import Replay
from regraft.replay.passes import drop_unused, fold_constants
from regraft.replay.printer import Printer
from regraft.replay.tape import Tape, sources_of

_ON_WHOLE_RUNS = {"sum", "dot", "max", "top", "take", "put"}


@dataclass
class _Callback:
    function: Callable[..., Tensor]
    rows: int
    inputs: list[Tensor]
    dtypes: list[torch.dtype]
    out: Tensor
    takes_out: bool
    _views: tuple[int, list[Tensor], Tensor] | None = None  # most steps have as many rows as the one before

    def run(self, count: int) -> None:
        if self._views is None or self._views[0] != count:
            self._views = count, [tensor[:count] for tensor in self.inputs], self.out[:count]
        _, inputs, out = self._views
        if self.takes_out:
            self.function(*inputs, out=out)
            return
        given = [x if x.dtype == dtype else x.to(dtype) for x, dtype in zip(inputs, self.dtypes, strict=True)]
        result = self.function(*given)
        out.copy_(result if result.ndim == 2 else result.reshape(count, -1))


class CpuReplay(Replay):
    """A step as one native program, which returns to Python only for the calls that PyTorch must run."""

    def __init__(
        self, tape: Tape, example: Mapping[str, Tensor], backend: CpuBackend, largest: tuple[int, int]
    ) -> None:
        super().__init__(tape, backend)
        fold_constants(tape)
        drop_unused(tape)
        tape.verify()
        graph = lower(tape, example, pool := ConstantPool(), backend)
        self._backend, bundles = backend, fuse(graph)
        max_rows = {TOKENS: max(largest[0], 8), LOGIT_ROWS: max(largest[1], 8)}
        encoder = _Encoder(graph, bundles, pool, max_rows)
        self._parts: list[Instructions | _Callback] = []
        for before, bundle in zip([None, *bundles], bundles, strict=False):
            part = encoder.encode(bundle)
            if isinstance(part, _Callback):
                self._parts.append(part)
                continue
            if not (self._parts and isinstance(last := self._parts[-1], Instructions)):
                self._parts.append(last := Instructions(backend, min(max_rows.values())))
            last.append(part, encoder.copies(bundle), _reads_what_is_written(before, bundle))
        tape.derived += encoder.derived
        tape.forget_constants()
        shapes = (tuple(example[name].shape[1:]) for name in tape.inputs)
        buffers = (encoder.tensor(graph.whole(x), shape).numpy() for x, shape in zip(graph.inputs, shapes, strict=True))
        self._inputs = dict(zip(tape.inputs, buffers, strict=True))
        output = encoder.tensor(graph.whole(graph.output), (graph.values[graph.output].width,))
        # A step's weights push PyTorch's code out of the caches, so even a slice takes tens of microseconds.
        self._first_rows = functools.lru_cache(1)(lambda count: output[:count])
        self._memory, self._pointed_at = encoder.memory, encoder.pointed_at
        self.bundles = [[vars(node).get("code") or vars(node)["operation"] for node in bundle] for bundle in bundles]
        # PyTorch's own functions give other bits for other shapes.
        self.batch_invariant = not any(isinstance(part, _Callback) for part in self._parts)

    def run(self, inputs: Mapping[str, Any], segments: int) -> Tensor:
        for name, buffer in self._inputs.items():
            buffer[: len(inputs[name])] = inputs[name]
        tokens, logit_rows = len(inputs["ids"]), len(inputs["logit_rows"])
        threads = self._backend.threads  # the same for all parts, which share the threads' copies
        for part in self._parts:
            if isinstance(part, Instructions):
                part.run(tokens, logit_rows, segments, threads)
            elif count := tokens if part.rows == TOKENS else logit_rows:
                part.run(count)
        return self._first_rows(logit_rows)

    def stages(self) -> list[int]:
        """Repeats the last step, which had one token. Gives the threads that had work between each two barriers."""
        stages: list[int] = []
        for part in self._parts:
            if isinstance(part, Instructions):
                census = array("q", bytes(32 * len(self.bundles)))
                stages += census[: part.run(1, 1, 1, self._backend.threads, census)]
        return stages

    def listing(self, model: nn.Module) -> list[str]:
        printer = Printer(model)
        fused = [f"{number}: {' '.join(map(printer.kernel, bundle))}" for number, bundle in enumerate(self.bundles)]
        return ["The fused instructions:", *fused, "", "The tape that they were made from:", *printer.tape(self._tape)]

    def release(self) -> None:
        self._memory.discard()


def _reads_what_is_written(before: Bundle | None, bundle: Bundle) -> bool:
    write, read = (vars(each[0]).get("operation") if each else None for each in (before, bundle))
    return isinstance(write, ops.CacheWrite) and isinstance(read, ops.PagedAttention) and read.pages is write.pages


class _Encoder:
    def __init__(self, graph: Graph, bundles: list[Bundle], pool: ConstantPool, max_rows: dict[int, int]) -> None:
        self._graph, self._pool, self._max_rows = graph, pool, max_rows
        placement = Placement(graph, bundles, max_rows)
        self._places, self._scratch_floats = placement.places, placement.scratch_floats
        self.memory = Reservation(4 * placement.arena_floats)
        self.pointed_at: list[Any] = []  # whatever the instructions hold an address of
        self._arena = self.memory.bytes.view(torch.float32)
        self._constants: dict[bytes, Tensor] = {}  # by their cells
        self.derived: list[Derived] = []  # those of them that come from the model
        self._starts = np.zeros((len(graph.values), 2), np.int64)  # each value's address and stride, in bytes
        base = self._arena.data_ptr()
        for value, (offset, stride) in self._places.items():
            self._starts[value] = (4 * offset, IN_SCRATCH) if stride is None else (base + 4 * offset, 4 * stride)
        written = [node.out for bundle in bundles for node in bundle if isinstance(node, RowNode)]
        self._starts[written, 1] |= WRITTEN_HERE

    def tensor(self, row: Cells, shape: tuple[int, ...]) -> Tensor:
        value = int(row[0]) >> VALUE_SHIFT
        (offset, stride), count = self._places[value], self._max_rows[self._graph.values[value].rows]
        start = int(self._arena.storage_offset()) + offset + (int(row[0]) & OFFSET)
        return self._arena.as_strided((count, len(row)), (stride or 0, 1), start).view(count, *shape)

    def encode(self, bundle: Bundle) -> Words | _Callback:
        first, rows = bundle[0], self._graph.values[bundle[0].out].rows
        if not isinstance(first, KernelNode):
            steps = [self._step(node) for node in bundle if isinstance(node, RowNode)]
            return row_program(rows, self._scratch_floats, steps)
        given = list(zip(first.operands, first.shapes, strict=True))
        if isinstance(first.operation, ops.Callback):
            out = self._graph.whole(first.out)
            tensors = [self.tensor(*each) for each in given]
            as_stored = all(x.ndim == 2 and x.dtype == dtype for x, dtype in zip(tensors, first.dtypes, strict=True))
            takes_out = first.operation.takes_out and as_stored
            return _Callback(
                first.operation.function, rows, tensors, first.dtypes, self.tensor(out, out.shape), takes_out
            )
        operations: list[Any] = [node.operation for node in bundle if isinstance(node, KernelNode)]
        self.pointed_at += operations
        inputs = [self._rows(int(row[0]), shape) for row, shape in given]
        outs = [self._rows(node.out << VALUE_SHIFT, (self._graph.values[node.out].width,)) for node in bundle]
        if len(bundle) > 1:
            return encoding.linears(operations, outs, *inputs)
        return encoding.encode(first.operation, outs[0], *inputs)

    def copies(self, bundle: Bundle) -> dict[int, int]:
        """The address and stride, in bytes, of each of a kernel's inputs that a row program has written."""
        cells = [int(row[0]) for row in bundle[0].operands] if isinstance(bundle[0], KernelNode) else []
        inputs = (self._rows(cell, ()) for cell in cells if self._starts[cell >> VALUE_SHIFT, 1] & WRITTEN_HERE)
        return {rows.address: 4 * rows.stride for rows in inputs}

    def _rows(self, cell: int, shape: tuple[int, ...]) -> Rows:
        address, stride = self._starts[cell >> VALUE_SHIFT].tolist()
        return Rows(address + 4 * (cell & OFFSET), stride // 4, self._graph.values[cell >> VALUE_SHIFT].rows, shape)

    def _step(self, node: RowNode) -> RowStep:
        operands = [self._operand(row, node.blocks, node.code in _ON_WHOLE_RUNS) for row in node.operands]
        address, stride = self._starts[node.out].tolist()
        return RowStep(node.code, node.blocks, node.length, node.extra, (address, stride), operands)

    def _operand(self, row: Cells, blocks: int, whole_runs: bool) -> Operand:
        runs = row.reshape(blocks, -1)
        firsts = runs[:, 0]
        step = int(whole_runs or bool((runs != runs[:, :1]).any()))
        places = self._starts[firsts >> VALUE_SHIFT]
        places[:, 0] += 4 * (firsts & OFFSET)
        if (constant := firsts <= OFFSET).any():
            table = runs[constant] if step else runs[constant, :1]
            apart = 0 if (table == table[0]).all() else table.shape[1]
            address = self._constant(table if apart else table[0])
            places[constant, 0] = address + 4 * apart * np.arange(len(table))
        self.pointed_at.append(places)
        return Operand(places, step)

    def _constant(self, cells: Cells) -> int:
        if (key := cells.tobytes()) not in self._constants:
            table = self._pool.table(cells.ravel())
            self._constants[key] = numbers = functional.pad(table.numbers(), (0, OVERRUN))
            self.pointed_at.append(numbers)
            if sources := sources_of(table.items):
                self.derived.append(Derived(numbers[: cells.size], sources, table.numbers))
        return self._constants[key].data_ptr()
