"""Adds nodes to a graph, from operations on whole arrays of cells."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from regraft.kernels import operations as ops
from regraft.kernels.cpu import CpuBackend
from regraft.kernels.cpu.encoding import LOGIT_ROWS, TOKENS
from regraft.replay.cpu.constants import ConstantPool
from regraft.replay.cpu.graph import (
    OFFSET,
    TOKEN_SHIFT,
    VALUE_SHIFT,
    WITHOUT_TOKEN,
    Cells,
    Graph,
    KernelNode,
    RowNode,
    constant,
    is_contiguous,
)
from regraft.replay.tape import Call, Tape, UnrecordableError, computed

SHORTEST_RUN = 8  # an operand in shorter pieces is gathered first
UNROLLED = 32  # a sum of up to this many scattered terms becomes additions of whole runs
SMALL_MATRIX = 1 << 16  # up to this size a matrix is kept in float32, so that routers see unrounded inputs
_MIXES = "it combines the rows of different tokens"


def _runs(row: Cells) -> int:
    """The greatest length of equal runs in which the cells are consecutive, or all the same."""
    if len(row) == 1 or row.max() <= OFFSET:  # constants are laid out to suit
        return len(row)
    steps = row[1:] - row[:-1]
    steps[(row[1:] <= OFFSET) & (row[:-1] <= OFFSET)] = 1
    if steps[0] not in (0, 1):
        return 1
    return int(np.gcd.reduce(np.flatnonzero(steps != steps[0]) + 1, initial=len(row)))


def _filled_in(tokens: np.ndarray, count: int) -> np.ndarray:
    for axis in (axis for axis, size in enumerate(tokens.shape) if size == count):
        along = np.arange(1, count + 1, dtype=np.uint8).reshape(-1, *[1] * (tokens.ndim - axis - 1))
        if ((tokens == along) | (tokens == 0)).all():
            return np.broadcast_to(along, tokens.shape)
    return tokens


class Builder:
    """A graph under construction. Each method adds the nodes for one operation, and returns its result's cells."""

    def __init__(self, tape: Tape, pool: ConstantPool, backend: CpuBackend, tokens: int, logit_rows: int) -> None:
        assert tokens != logit_rows, "the number of rows tells which kind they are"
        self.graph, self._tape, self._pool, self._backend = Graph(), tape, pool, backend
        self._kinds = {tokens: TOKENS, logit_rows: LOGIT_ROWS}
        self._products: dict[int, RowNode] = {}

    def input(self, shape: Sequence[int]) -> Cells:
        self.graph.inputs.append(self.graph.new_value(self._kinds[shape[0]], math.prod(shape[1:])))
        return self._cells(self.graph.inputs[-1], shape[0]).reshape(shape)

    def finish(self, cells: Cells) -> Graph:
        """The output is [logit rows, width]."""
        row, graph = self._row(cells), self.graph
        graph.output = int(row[0]) >> VALUE_SHIFT
        if not np.array_equal(row, graph.whole(graph.output)):
            graph.output = self._node("copy", [row], self._kinds[len(cells)])
        return graph

    def each(self, code: str, *operands: Cells | float) -> Cells:
        """An operation on each element, with broadcasting."""
        arrays = np.broadcast_arrays(*(x if isinstance(x, np.ndarray) else constant(x) for x in operands))
        order, rows = self._by_token([array.reshape(-1, 1) for array in arrays], arrays[0].shape)
        return self._placed(self._node(code, rows, self._kinds[len(order)]), order).reshape(arrays[0].shape)

    def along(self, code: str, *operands: Cells, extra: int = 0) -> Cells:
        """An operation on whole runs along the last axis. The result's last axis has its outputs for one run."""
        outer, length = operands[0].shape[:-1], operands[0].shape[-1]
        order, rows = self._by_token([operand.reshape(-1, operand.shape[-1]) for operand in operands])
        kind, blocks = self._kinds[len(order)], order.shape[1]
        if code == "sum" and length <= UNROLLED and blocks >= SHORTEST_RUN and _runs(rows[0]) % length:
            return self._unrolled_sum(operands[0])[..., None]
        if code == "sum" and (factors := self._factors(rows[0])):
            code, rows = "dot", factors
        rows = [row if self._is_in_runs(row, len(row) // blocks) else self._copied(row, kind) for row in rows]
        out = self.graph.new_value(kind, blocks * {"top": extra, "take": extra, "put": length}.get(code, 1))
        self.graph.nodes.append(RowNode(rows, out, code, blocks, length, extra))
        return self._placed(out, order).reshape(*outer, -1)

    def reduce(self, code: str, x: Cells, axes: Sequence[int], keepdim: bool) -> Cells:
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        lines = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, -1)
        out = (lines if lines.shape[-1] == 1 else self.along(code, lines))[..., 0]
        return np.expand_dims(out, tuple(axes)) if keepdim else out

    def top(self, x: Cells, count: int, dim: int) -> Cells:
        return np.moveaxis(self.along("top", np.moveaxis(x, dim, -1), extra=count), -1, dim)

    def gather(self, x: Cells, dim: int, index: Cells) -> Cells:
        x, index = np.moveaxis(x, dim, -1), np.moveaxis(index, dim, -1)
        x = x[tuple(slice(size) for size in index.shape[:-1])]
        return np.moveaxis(self.along("take", x, index, extra=index.shape[-1]), -1, dim)

    def scatter(self, x: Cells, dim: int, index: Cells, source: Cells | float) -> Cells:
        if isinstance(source, np.ndarray):
            source = source[tuple(slice(size) for size in index.shape)]
        else:
            source = np.broadcast_to(constant(source), index.shape)
        lines = [np.moveaxis(each, dim, -1) for each in (x, index, source)]
        return np.moveaxis(self.along("put", *lines, extra=index.shape[dim]), -1, dim)

    def multiply_out(self, left: Cells, right: Cells) -> Cells:
        """A small batched matrix product, term by term."""
        if math.prod(left.shape) * right.shape[-1] > 1 << 22:
            raise UnrecordableError("it multiplies two large activations")
        return self.reduce("sum", self.each("mul", left[:, :, None], right.swapaxes(1, 2)[:, None]), [3], False)

    def kernel(
        self, operation: ops.Operation, inputs: Sequence[Cells], dtypes: Sequence[torch.dtype], shape: Sequence[int]
    ) -> Cells:
        """Inputs and output have one row for each token, or for each logit row."""
        if any(len(cells) not in self._kinds for cells in inputs):
            raise UnrecordableError(f"{type(operation).__name__} is given other rows than one for each token")
        rows = [self._row(cells) for cells in inputs]
        kinds = [self._kinds[len(cells)] for cells in inputs]
        rows = [row if is_contiguous(row) else self._copied(row, kind) for row, kind in zip(rows, kinds, strict=True)]
        out = self.graph.new_value(kinds[0], math.prod(shape[1:]))
        self.graph.nodes.append(KernelNode(rows, out, operation, [cells.shape[1:] for cells in inputs], list(dtypes)))
        return self._cells(out, shape[0]).reshape(shape)

    def product(self, x: Cells, weight: ops.Weight, bias: torch.Tensor | None = None) -> Cells:
        """x [groups, rows, depth] times each group's matrix -> [groups, rows, columns]"""
        flat = x.reshape(-1, weight.depth)
        order, _ = self._by_token([flat])
        (count, each), out = order.shape, np.empty((len(flat), weight.columns), np.int64)
        if each == 1 and weight.groups == 1:
            shape = count, weight.columns
            out[order[:, 0]] = self.kernel(ops.Linear(weight, bias), [flat[order[:, 0]]], [torch.float32], shape)
        else:
            inputs = [flat[order], constant(order // x.shape[1])]
            operation = ops.GroupedLinear(weight, None if bias is None else bias.expand(weight.groups, -1).contiguous())
            out[order] = self.kernel(operation, inputs, [torch.float32] * 2, (count, each, weight.columns))
        return out.reshape(*x.shape[:2], -1)

    def pack(self, matrices: Any, dtype: torch.dtype) -> ops.Weight:
        """A constant, or a tensor of the model, as a weight that the program owns and keeps up to date."""
        converted = self._tape.add_constant(Call(torch.Tensor.to, [matrices, dtype], {}, []))
        self._tape.keep(weight := self._backend.pack(converted.tensor), converted)
        return weight

    def pack_narrow(self, matrices: Any) -> ops.Weight:
        """As `pack`, in the narrowest dtype that holds them exactly."""

        def fits() -> bool:
            return torch.equal(computed(matrices).bfloat16(), computed(matrices))

        if computed(matrices).numel() <= SMALL_MATRIX or not fits():
            return self.pack(matrices, torch.float32)
        self._tape.assume([matrices], fits)
        return self.pack(matrices, torch.bfloat16)

    def lookup(self, ids: Cells, table: ops.Weight) -> Cells:
        order, _ = self._by_token([ids.reshape(-1, 1)])
        out = np.empty((ids.size, table.depth), np.int64)
        out[order] = self.kernel(ops.Lookup(table), [ids.reshape(-1)[order]], [torch.long], (*order.shape, table.depth))
        return out.reshape(*ids.shape, -1)

    def callback(self, operation: ops.Callback, operands: Sequence[Cells], dtypes: Sequence[torch.dtype]) -> Cells:
        """An operation on each element, which PyTorch runs."""
        arrays = np.broadcast_arrays(*operands)
        order, _ = self._by_token([array.reshape(-1, 1) for array in arrays])
        out = np.empty(order.size, np.int64)
        out[order] = self.kernel(operation, [array.reshape(-1)[order] for array in arrays], dtypes, order.shape)
        return out.reshape(arrays[0].shape)

    def _cells(self, value: int, count: int) -> Cells:
        return np.arange(1, count + 1)[:, None] << TOKEN_SHIFT | self.graph.whole(value)

    def _placed(self, value: int, order: np.ndarray) -> Cells:
        out = np.empty((order.size, self.graph.values[value].width // order.shape[1]), np.int64)
        out[order] = self._cells(value, len(order)).reshape(*order.shape, -1)
        return out

    def _by_token(self, operands: list[Cells], shape: Sequence[int] = ()) -> tuple[np.ndarray, list[Cells]]:
        """Sorts the lines of [lines, width] arrays by token. Returns [tokens, lines each], and each operand's row."""
        greatest = [operand[:, 0] if operand.shape[1] == 1 else operand.max(1) for operand in operands]
        tokens = (np.maximum.reduce(greatest) >> TOKEN_SHIFT).astype(np.uint8)
        count = int(tokens.max())
        if count in shape and not tokens.all():  # constants belong to the token that their neighbours do
            tokens = _filled_in(tokens.reshape(shape), count).ravel()
        if count not in self._kinds or len(tokens) % count:
            raise UnrecordableError(_MIXES)
        order = np.argsort(tokens, kind="stable").reshape(count, -1)
        return order, [self._row(operand.take(order, 0)) for operand in operands]

    def _row(self, cells: Cells) -> Cells:
        """The one row that each token's part of [tokens, ...] stands for."""
        cells = cells.reshape(len(cells), -1)
        row = cells[0] & WITHOUT_TOKEN
        expected = (np.arange(1, len(cells) + 1)[:, None] << TOKEN_SHIFT) * (row > OFFSET) + row
        if not np.array_equal(cells, expected):
            self._require_same_numbers(cells[cells != expected], expected[cells != expected])
        return row

    def _require_same_numbers(self, cells: Cells, expected: Cells) -> None:
        """Of cells that differ between tokens. A weight that is repeated for each token is still the same for all."""
        if max(cells.max(), expected.max()) <= OFFSET:
            first, second = self._pool.table(cells), self._pool.table(expected)

            def holds() -> bool:
                return torch.equal(first.numbers(), second.numbers())

            if holds():
                return self._tape.assume(first.items + second.items, holds)
        raise UnrecordableError("it depends on a token's place in the row" if expected.min() <= OFFSET else _MIXES)

    def _node(self, code: str, rows: list[Cells], kind: int) -> int:
        width, runs = len(rows[0]), [_runs(row) for row in rows]
        length = math.gcd(*runs)
        if length < min(SHORTEST_RUN, width) and code != "copy":
            rows = [row if run == width else self._copied(row, kind) for row, run in zip(rows, runs, strict=True)]
            length = width
        node = RowNode(rows, self.graph.new_value(kind, width), code, width // length, length)
        self.graph.nodes.append(node)
        if code == "mul":
            self._products[node.out] = node
        return node.out

    def _copied(self, row: Cells, kind: int) -> Cells:
        return self.graph.whole(self._node("copy", [row], kind))

    def _unrolled_sum(self, terms: Cells) -> Cells:
        """Over the last axis. Products, such as weighted experts, are taken as they are added, and never stored."""
        values = (terms & WITHOUT_TOKEN) >> VALUE_SHIFT
        node = self._products.get(int(values.flat[0])) if (values == values.flat[0]).all() else None
        if node is None:
            code, parts, total = "add", [terms], terms[..., 0]
        else:
            factors = [row[terms & OFFSET] for row in node.operands]
            code, parts = "add_product", [cells + (terms & ~WITHOUT_TOKEN) * (cells > OFFSET) for cells in factors]
            total = self.each("mul", *(part[..., 0] for part in parts))
        for term in range(1, terms.shape[-1]):
            total = self.each(code, total, *(part[..., term] for part in parts))
        return total

    def _factors(self, row: Cells) -> list[Cells] | None:
        """If the row is a product, its factors."""
        node = self._products.get(int(row[0]) >> VALUE_SHIFT)
        if node is None or not np.array_equal(row, self.graph.whole(node.out)):
            return None
        return node.operands

    @staticmethod
    def _is_in_runs(row: Cells, length: int) -> bool:
        if length == 1 or row.max() <= OFFSET:
            return True
        return _runs(row) % length == 0 and row[0] != row[1]
