"""Writes the Triton source of a row program: small operations that a program runs for one row, in its registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from regraft.kernels.triton.common import block_for
from regraft.replay.tape import UnrecordableError

PART = 1024  # elements of the longest axis for each program, where a row can be cut
MOST_CHOSEN = 64  # by a top-k, which takes a turn for each

_FUNCTIONS = "abs exp log rsqrt sqrt sin cos floor erf sigmoid"
_CODES = {name: f"tl.{name}({{0}})" for name in _FUNCTIONS.split()} | {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "{0} * -1.0",
    "trunc": "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))",
    "tanh": "tanh({0})",
    "log1p": "log1p({0})",
    "softplus": "tl.where({0} > 20, {0}, log1p(tl.exp({0})))",
    "silu": "activated({0}, 'silu')",
    "gelu": "activated({0}, 'gelu')",
    "gelu_tanh": "activated({0}, 'gelu_tanh')",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "eq": "({0} == {1}).to(tl.float32)",
    "lt": "({0} < {1}).to(tl.float32)",
    "le": "({0} <= {1}).to(tl.float32)",
    "where": "tl.where({0} != 0, {1}, {2})",
}
_NARROW = {torch.bfloat16: "tl.bfloat16", torch.float16: "tl.float16"}


@dataclass(frozen=True)
class Block:
    """One row of a tensor, as a variable of float32. It has the `axes`, each padded to a power of two."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    row: int | None  # the axis that has the rows, unless it is the same for all

    @property
    def axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size > 1 and axis != self.row]

    @property
    def sizes(self) -> list[int]:
        return [self.shape[axis] for axis in self.axes]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _spread(text: str, own: Sequence[int], axes: Sequence[int]) -> str:
    """A variable that has some of the axes, with all of them."""
    if not own or len(own) == len(axes):
        return text
    return f"{text}[{', '.join(':' if axis in own else 'None' for axis in axes)}]"


class RowSource:
    """A kernel under construction, and a builder for `replay/rules.py`. Axes of the size `cut` span programs."""

    def __init__(self, cut: int = 0) -> None:
        self.largest, self.sizes, self.whole_sizes = 1, set[int](), set[int]()  # the last must not be cut
        self._cut, self._count = cut, 0
        self._parameters: list[str] = []
        self._early: list[str] = []
        self._lines: list[str] = []

    def text(self) -> str:
        lines = ["row = tl.program_id(0).to(tl.int64)", *self._early, "take_turn()", *self._lines]
        return f"def run({', '.join(self._parameters)}):\n" + "".join(f"    {line}\n" for line in lines)

    def load(self, shape: Sequence[int], row: int | None, is_weight: bool) -> Block:
        block = self._new(shape, row)
        line = f"{block.name} = tl.load({', '.join(self._access(block))}).to(tl.float32)"
        (self._early if is_weight else self._lines).append(line)
        return block

    def store(self, block: Block) -> None:
        places, *mask = self._access(block)
        self._lines.append(f"tl.store({', '.join([places, block.name, *mask])})")

    def filled(self, shape: Sequence[int], row: int | None, number: float) -> Block:
        padded = tuple(map(self._padded, Block("", tuple(shape), row).sizes))
        return self._define(f"tl.full({padded}, float('{float(number)!r}'), tl.float32)", shape, row)

    def rounded(self, x: Block, dtype: torch.dtype) -> Block:
        return self._define(f"{x.name}.to({_NARROW[dtype]}).to(tl.float32)", x.shape, x.row) if dtype in _NARROW else x

    def each(self, code: str, *operands: Block | float) -> Block:
        blocks = [x if isinstance(x, Block) else self.filled((), None, x) for x in operands]
        shape = tuple(torch.broadcast_shapes(*(x.shape for x in blocks)))
        rows = {x.row + len(shape) - x.ndim for x in blocks if x.row is not None}
        if code not in _CODES or len(rows) > 1:
            raise UnrecordableError(code)
        out = Block("", shape, rows.pop() if rows else None)
        texts = (_spread(x.name, [axis + out.ndim - x.ndim for axis in x.axes], out.axes) for x in blocks)
        return self._define(_CODES[code].format(*texts), shape, out.row)

    def reduce(self, code: str, x: Block, axes: Sequence[int], keepdim: bool) -> Block:
        for axis in sorted(axes, reverse=True):
            if axis == x.row:
                raise UnrecordableError("it combines the rows of different tokens")
            text = x.name
            if axis in x.axes:
                self.whole_sizes.add(x.shape[axis])
                text, place = self._masked(x, axis, "0.0" if code == "sum" else "float('-inf')"), x.axes.index(axis)
                text = f"tl.sum({text}, {place})" if code == "sum" else f"greatest({text}, {place})"
            row = x.row - 1 if x.row is not None and x.row > axis and not keepdim else x.row
            x = self._define(text, (*x.shape[:axis], *[1] * keepdim, *x.shape[axis + 1 :]), row)
        return x

    def top(self, x: Block, count: int, dim: int) -> Block:
        self._along_last(dim, count, x)
        inside = f"{self._places(x.shape[-1])} < {x.shape[-1]}"
        return self._with_last(f"top({x.name}, {inside}, {count}, {block_for(count)})", x, count)

    def gather(self, x: Block, dim: int, index: Block) -> Block:
        self._along_last(dim, index.shape[-1], x, index)
        return self._with_last(f"take({x.name}, {self._explicit_last(index)})", index, index.shape[-1])

    def scatter(self, x: Block, dim: int, index: Block, source: Block | float) -> Block:
        source = source if isinstance(source, Block) else self.filled(index.shape, index.row, source)
        if source.shape != index.shape:
            raise UnrecordableError("it scatters a part of a tensor")
        self._along_last(dim, index.shape[-1], x, index, source)
        named = self._define(self._masked(index, index.ndim - 1, "-1.0"), index.shape, index.row)
        return self._define(
            f"put({x.name}, {self._explicit_last(named)}, {self._explicit_last(source)})", x.shape, x.row
        )

    def _along_last(self, dim: int, count: int, x: Block, *others: Block) -> None:
        alike = all((each.shape[:-1], each.row) == (x.shape[:-1], x.row) for each in others)
        if not alike or x.axes[-1:] != [dim % x.ndim] or dim % x.ndim != x.ndim - 1 or count > MOST_CHOSEN:
            raise UnrecordableError("it selects along another axis than the last, or much")
        self.whole_sizes |= {x.shape[-1], count}
        self.largest = max(self.largest, math.prod(map(self._padded, x.sizes)) * block_for(count))

    @staticmethod
    def _explicit_last(x: Block) -> str:
        return x.name if x.shape[-1] > 1 else f"tl.expand_dims({x.name}, -1)"

    def _with_last(self, text: str, like: Block, count: int) -> Block:
        return self._define(text if count > 1 else f"tl.sum({text}, -1)", (*like.shape[:-1], count), like.row)

    def _padded(self, size: int) -> int:
        return PART if size == self._cut else block_for(size)

    def _places(self, size: int) -> str:
        return f"({f'tl.program_id(1) * {PART} + ' * (size == self._cut)}tl.arange(0, {self._padded(size)}))"

    def _inside(self, x: Block, axis: int) -> str | None:
        size = x.shape[axis]
        return _spread(f"({self._places(size)} < {size})", [axis], x.axes) if size % self._padded(size) else None

    def _masked(self, x: Block, axis: int, other: str) -> str:
        inside = self._inside(x, axis)
        return f"tl.where({inside}, {x.name}, {other})" if inside else x.name

    def _access(self, x: Block) -> list[str]:
        """Adds a tensor and its strides to the parameters. Gives the row's pointers, and any mask."""
        tensor = f"t{len(self._parameters)}"
        factors: dict[Any, str] = {} if x.row is None else {x.row: "row"}
        factors |= {axis: _spread(f"{self._places(x.shape[axis])}.to(tl.int64)", [axis], x.axes) for axis in x.axes}
        self._parameters += [tensor, *(f"{tensor}_{axis}" for axis in factors)]
        places = " + ".join([tensor, *(f"{factor} * {tensor}_{axis}" for axis, factor in factors.items())])
        masks = list(filter(None, (self._inside(x, axis) for axis in x.axes)))
        return [places, " & ".join(masks)] if masks else [places]

    def _new(self, shape: Sequence[int], row: int | None) -> Block:
        self._count += 1
        block = Block(f"x{self._count}", tuple(shape), row)
        self.largest = max(self.largest, math.prod(map(self._padded, block.sizes)))
        self.sizes.update(block.sizes)
        self.whole_sizes.update(size for size in block.sizes if block.sizes.count(size) > 1)
        return block

    def _define(self, text: str, shape: Sequence[int], row: int | None) -> Block:
        block = self._new(shape, row)
        self._lines.append(f"{block.name} = {text}")
        return block
