"""Turns each run of small operations on a tape into one generated kernel. There are no patterns for norms or routers.

A group of calls stays open while only its own calls read its values. It is launched where the first other call does.
Each result is rounded to its dtype, as the model's own code would round it.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import FLOAT_DTYPES, Backend
from regraft.kernels.triton.common import block_for, cdiv
from regraft.kernels.triton.fused_operations import RowProgram
from regraft.replay import rules
from regraft.replay.gpu.row_source import PART, Block, RowSource
from regraft.replay.tape import Call, Constant, Form, Size, Tape, UnrecordableError, Value, computed, leaves, mapped

LARGEST_BLOCK = 1 << 15  # elements, which the registers of one program hold
_FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None}
_SELECTS = ("gather", "scatter", "topk", "sort", "max", "min", "argmax", "to_copy", "clone")  # these may have integers


def fuse_rows(tape: Tape, backend: Backend) -> Counter[str]:
    """Returns how many row programs it made. The tape must hold no unused call."""
    groups = _Grouping(tape, backend.device).run()
    read_by = {tape.output: {-1}}
    for number, item in enumerate(groups):
        for call in item.calls if isinstance(item, _Group) else [item]:
            for value in call.reads:
                read_by.setdefault(value, set()).add(number)
    tape.calls = []
    for number, item in enumerate(groups):
        if not isinstance(item, _Group):
            tape.calls.append(item)
        elif outs := [out for call in item.calls for out in call.outs if read_by.get(out, set()) - {number}]:
            tape.calls.append(_as_call(item, outs, tape, backend))
    return Counter("row programs" for call in tape.calls if isinstance(call.operation, RowProgram))


def _row_axis(form: Form) -> int:
    if len(form.growing) != 1 or 0 in form.shape:
        raise UnrecordableError("a value has no rows")
    return form.growing[0]


def _used_axes(block: Block) -> list[int]:
    return block.axes if block.row is None else [block.row, *block.axes]


def _layout(form: Form) -> list[tuple[int, int]]:
    """Two values of one memory that agree on this are the same block."""
    return [(form.shape[axis], form.strides[axis]) for axis in _used_axes(Block("", form.shape, _row_axis(form)))]


class _Writer:
    """Runs calls through the rules. Raises UnrecordableError for one that a row program cannot hold."""

    def __init__(self, tape: Tape, device: torch.device, cut: int = 0) -> None:
        self.source, self._forms, self._device = RowSource(cut), tape.forms, device
        self.inputs: list[tuple[Any, Block]] = []
        self.memory: dict[Value, Value] = {}  # for each value, the first that has its memory
        self._blocks: dict[Any, Block] = {}  # by such a value, or by a constant's id

    def block(self, item: Any) -> Any:
        if isinstance(item, Size):
            raise UnrecordableError("it depends on the number of rows")
        key: Any
        if type(item) is Value:
            form = self._forms[item]
            key, shape, row, dtype = self.memory.get(item, item), form.shape, _row_axis(form), form.dtype
        elif isinstance(item, Tensor | Constant):
            if (tensor := computed(item)).device != self._device or not tensor.numel():
                raise UnrecordableError("a tensor is elsewhere")
            key, shape, row, dtype = (id(item),), tensor.shape, None, tensor.dtype
        else:
            return item
        if dtype not in (*FLOAT_DTYPES, torch.bool, torch.int32, torch.int64):
            raise UnrecordableError(f"it computes in {dtype}")
        if key not in self._blocks:
            self._blocks[key] = self.source.load(shape, row, is_weight=row is None)
            self.inputs.append((item, self._blocks[key]))
        return Block(self._blocks[key].name, tuple(shape), row)

    def add(self, call: Call) -> None:
        forms = [self._forms[out] for out in call.outs]
        if call.is_view:
            self.memory[call.outs[0]] = self.memory[call.args[0]]
            return
        results = self._compute(call, forms[0])
        for out, form, result in zip(
            call.outs, forms, results if isinstance(results, tuple) else [results], strict=True
        ):
            if (result.shape, result.row) != (tuple(form.shape), _row_axis(form)):
                raise UnrecordableError("a result has another shape")
            self.memory[out] = self.memory.get(call.args[0], out) if call.has_effect else out
            self._blocks[self.memory[out]] = self.source.rounded(result, form.dtype)

    def _compute(self, call: Call, form: Form) -> Any:
        name, source = call.name.removesuffix("_"), self.source
        if form.dtype not in (*FLOAT_DTYPES, torch.bool, *[torch.int32, torch.int64] * (name in _SELECTS)):
            raise UnrecordableError(f"it computes in {form.dtype}")
        if call.kwargs.get("device") not in (None, self._device):
            raise UnrecordableError("a tensor goes elsewhere")
        if name in _FILLS:
            number = call.args[1] if _FILLS[name] is None else _FILLS[name]
            return source.filled(form.shape, _row_axis(form), self.block(number))
        args, kwargs = mapped(self.block, [call.args, call.kwargs])
        dtypes = [self._dtype(item) for item in leaves([call.args]) if isinstance(item, Value | Tensor | Constant)]
        if name in ("to_copy", "clone"):
            if form.dtype in (torch.int32, torch.int64) and dtypes[0].is_floating_point:
                raise UnrecordableError("float32 may not hold its integers")
            return rules.truth(source, args[0]) if form.dtype == torch.bool else source.each("copy", args[0])
        if name == "bmm" and args[0].shape[2] == 1:
            return source.each("mul", *args)
        rule = rules.LOGIC.get(name) if set(dtypes) == {torch.bool} else None
        if rule := rule or rules.RULES.get(name):
            return rule(source, *args, **kwargs)
        raise UnrecordableError(f"there is no rule for {name}")

    def _dtype(self, item: Any) -> torch.dtype:
        return self._forms[item].dtype if type(item) is Value else computed(item).dtype


@dataclass(eq=False)
class _Group:
    calls: list[Call] = field(default_factory=list)
    largest: int = 1
    sizes: frozenset[int] = frozenset()
    whole_sizes: frozenset[int] = frozenset()

    @property
    def cut(self) -> int:
        """The size of the axes that are dealt out to several programs, or 0."""
        longest = max(self.sizes, default=0)
        return longest if longest > PART and longest not in self.whole_sizes else 0

    @property
    def fits(self) -> bool:
        return self.largest // (block_for(self.cut) // PART if self.cut else 1) <= LARGEST_BLOCK

    def __add__(self, other: "_Group") -> "_Group":
        sizes = self.sizes | other.sizes, self.whole_sizes | other.whole_sizes
        return _Group(self.calls + other.calls, max(self.largest, other.largest), *sizes)


class _Grouping:
    def __init__(self, tape: Tape, device: torch.device) -> None:
        self._tape, self._device = tape, device
        self._done: list[Call | _Group] = []
        self._open: list[_Group] = []
        self._small_integers: set[Value] = set()  # places along an axis, which float32 holds exactly

    def run(self) -> list[Call | _Group]:
        for call in self._tape.calls:
            reads = set(call.reads)
            makers = [group for group in self._open if any(reads.intersection(each.outs) for each in group.calls)]
            own = self._alone(call, makers)
            beside = [x for x in self._open if x not in makers and any(reads.intersection(c.reads) for c in x.calls)]
            for others in ([*makers, *beside], makers) if own else ():
                if (joined := sum(others, _Group()) + own).fits:  # type: ignore[operator]
                    self._open = [*(group for group in self._open if group not in others), joined]
                    break
            else:
                writes = call.has_effect and (call.operation is None or isinstance(call.operation, ops.Callback))
                self._close(self._open if writes else makers)
                is_new_group = own and own.fits and not (call.is_view or call.has_effect)
                (self._open if is_new_group else self._done).append(own if is_new_group else call)  # type: ignore[arg-type]
        self._close(self._open)
        return self._done

    def _close(self, groups: Sequence[_Group]) -> None:
        self._done += groups
        self._open = [group for group in self._open if group not in groups]

    def _alone(self, call: Call, makers: list[_Group]) -> _Group | None:
        """A group of this one call, if a row program can hold it. A view or a write must be of such a program's own."""
        forms, made = self._tape.forms, {out for group in makers for each in group.calls for out in each.outs}
        if call.operation or not call.name or not call.reads:
            return None
        integers = {value for value in call.reads if forms[value].dtype in (torch.int32, torch.int64)}
        is_float_cast = call.name == "to_copy" and forms[call.outs[0]].dtype.is_floating_point
        if (call.name in _SELECTS and integers <= self._small_integers) or (
            call.is_view and integers & self._small_integers
        ):
            self._small_integers.update(call.outs)
        if (call.is_view or call.has_effect) and not (type(call.args[0]) is Value and call.args[0] in made):
            return None
        try:
            if call.is_view:
                before, after, *more = (forms[value] for value in (call.args[0], *call.outs))
                is_same = not more and before.dtype == after.dtype and _layout(before) == _layout(after)
                return _Group([call]) if is_same else None
            if not (is_float_cast or integers <= self._small_integers):
                return None
            (writer := _Writer(self._tape, self._device)).add(call)
        except UnrecordableError:
            return None
        return _Group(
            [call], writer.source.largest, frozenset(writer.source.sizes), frozenset(writer.source.whole_sizes)
        )


class _Output(NamedTuple):
    """How to make a value for any number of rows."""

    form: Form
    axes: list[int]  # the row's first
    first: int  # the first output that has the same memory

    def make(self, rows: int, earlier: list[tuple[Tensor, list[int]]], device: torch.device) -> Tensor:
        shape, strides = list(self.form.shape), self.form.strides
        shape[self.axes[0]] = rows
        if self.first == len(earlier):
            order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
            return torch.empty_permuted(shape, order, dtype=self.form.dtype, device=device)
        tensor, own = earlier[self.first][0], dict(zip(self.axes, earlier[self.first][1], strict=True))
        return tensor.as_strided(shape, [own.get(axis, strides[axis]) for axis in range(len(shape))])


def _as_call(group: _Group, outs: list[Value], tape: Tape, backend: Backend) -> Call:
    writer, outputs, firsts = _Writer(tape, backend.device, group.cut), [], dict[Value, int]()
    for call in group.calls:
        writer.add(call)
    for place, out in enumerate(outs):
        if (first := firsts.setdefault(writer.memory[out], place)) == place:
            writer.source.store(writer.block(out))
        outputs.append(_Output(tape.forms[out], _used_axes(writer.block(out)), first))
    name = " ".join(call.name for call in group.calls if not call.is_view)
    parts, warps = cdiv(group.cut, PART) or 1, block_for(writer.source.largest // 256, 1, 16)
    operation = RowProgram(name, writer.source.text(), parts, warps)
    # Of a call that only fills, any value that it is given has the rows.
    args = [*(item for item, _ in writer.inputs), counted := group.calls[0].reads[0]]
    axes = [_used_axes(block) for _, block in writer.inputs]
    function = functools.partial(_launch, backend.execute, operation, axes, _row_axis(tape.forms[counted]), outputs)
    return dataclasses.replace(group.calls[0], function=function, args=args, kwargs={}, outs=outs, operation=operation)


def _launch(
    execute: Callable, operation: RowProgram, axes: list[list[int]], row: int, outputs: list[_Output], *inputs: Tensor
) -> list[Tensor]:
    rows, arguments, made = inputs[-1].shape[row], list[Any](), list[tuple[Tensor, list[int]]]()
    for tensor, used in zip(inputs, axes, strict=False):
        arguments += tensor, *map(tensor.stride, used)
    for output in outputs:
        tensor = output.make(rows, made, inputs[-1].device)
        strides = list(map(tensor.stride, output.axes))
        if output.first == len(made):
            arguments += tensor, *strides
        made.append((tensor, strides))
    execute(operation, rows, *arguments)
    return [tensor for tensor, _ in made]
