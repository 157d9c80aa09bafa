"""A step as a dataflow graph over the row of one token.

A recorded tensor is described by an int64 array of its shape, which holds a *cell* for each element:

    token << 56 | value << 36 | offset

That is: the element is float number `offset` in that token's row of that value. Tokens count from 1. A constant has
token 0 and value 0. Its offset is its float32 bits, or if it comes from the model's tensors, its number in a
`ConstantPool`. Views, slices, concatenations and copies only rearrange cells, so they cost nothing in a replay; and an
operation whose cells name two tokens at once is seen to mix requests.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from regraft.kernels.operations import Operation

Cells = np.ndarray

TOKEN_SHIFT, VALUE_SHIFT = 56, 36
WITHOUT_TOKEN, OFFSET = (1 << TOKEN_SHIFT) - 1, (1 << VALUE_SHIFT) - 1
FROM_MODEL = 1 << 32  # the first offset that is not a float's bits


def constant(numbers: float | np.ndarray) -> Cells:
    with np.errstate(over="ignore"):
        return np.asarray(numbers, dtype=np.float32).view(np.uint32).astype(np.int64)


def values_in(row: Cells) -> list[int]:
    """The values that a row of cells with no token reads."""
    first, last = int(row.min()) >> VALUE_SHIFT, int(row.max()) >> VALUE_SHIFT
    found = [first] if first == last else np.unique(row >> VALUE_SHIFT).tolist()
    return [value for value in found if value]


def is_contiguous(row: Cells) -> bool:
    """Whether the cells are consecutive floats of one value."""
    return bool(row[0] >> VALUE_SHIFT) and bool((row[1:] - row[:-1] == 1).all())


@dataclass
class RowValue:
    rows: int  # TOKENS or LOGIT_ROWS
    width: int


@dataclass(eq=False)
class Node:
    operands: list[Cells]  # each flat, with no token
    out: int
    reads: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = list({value: None for operand in self.operands for value in values_in(operand)})


@dataclass(eq=False)
class RowNode(Node):
    """One of the row program's operations, on `blocks` runs of `length` floats."""

    code: str
    blocks: int
    length: int
    extra: int = 0


@dataclass(eq=False)
class KernelNode(Node):
    """Its operands are contiguous."""

    operation: Operation
    shapes: list[tuple[int, ...]]  # of one row of each operand
    dtypes: list[torch.dtype]


@dataclass
class Graph:
    """A step as operations on the row of one token, in order."""

    values: list[RowValue] = field(default_factory=lambda: [RowValue(0, 0)])  # number 0 stands for constants
    nodes: list[Node] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    output: int = 0

    def new_value(self, rows: int, width: int) -> int:
        self.values.append(RowValue(rows, width))
        return len(self.values) - 1

    def whole(self, value: int) -> Cells:
        return np.arange(value << VALUE_SHIFT, (value << VALUE_SHIFT) + self.values[value].width)
