"""Finds activation(gate(x)) * up(x) in a graph, and makes it one kernel: these are a step's largest activations."""

import collections
from typing import NamedTuple

import numpy as np

from regraft.kernels import operations as ops
from regraft.kernels.cpu.encoding import can_gate
from regraft.replay.cpu.graph import OFFSET, VALUE_SHIFT, Cells, Graph, KernelNode, Node, RowNode


class _Columns(NamedTuple):
    """The same consecutive columns of a product, for each of its choices."""

    node: KernelNode
    product: ops.Linear | ops.GroupedLinear
    first: int
    width: int


class _Finder:
    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self._graph, self._makers = graph, {node.out: node for node in nodes}
        self._readers: dict[int, set[Node | None]] = collections.defaultdict(set, {graph.output: {None}})
        for node in nodes:
            for value in node.reads:
                self._readers[value].add(node)

    def joined(self, node: Node) -> Node:
        if not (isinstance(node, RowNode) and node.code == "mul"):
            return node
        return self._gated(node, *node.operands) or self._gated(node, *node.operands[::-1]) or node

    def _gated(self, product: RowNode, activated: Cells, factor: Cells) -> KernelNode | None:
        activation = self._makers.get(int(activated[0]) >> VALUE_SHIFT)
        if not (isinstance(activation, RowNode) and activation.code in ops.GATE_ACTIVATIONS):
            return None
        gate, up = self._columns(activation.operands[0]), self._columns(factor)
        if not (gate and up and np.array_equal(activated, self._graph.whole(activation.out))):
            return None
        operation = ops.Gated(gate.product, up.product, gate.first, up.first, up.width, activation.code)
        same_inputs = all(map(np.array_equal, gate.node.operands, up.node.operands))
        readers = self._readers[gate.node.out] | self._readers[up.node.out] | self._readers[activation.out]
        if not (same_inputs and readers == {activation, product} and can_gate(operation)):
            return None
        return KernelNode(up.node.operands, product.out, operation, up.node.shapes, up.node.dtypes)

    def _columns(self, row: Cells) -> _Columns | None:
        node = self._makers.get(int(row[0]) >> VALUE_SHIFT)
        if not (isinstance(node, KernelNode) and isinstance(node.operation, ops.Linear | ops.GroupedLinear)):
            return None
        choices = self._graph.whole(node.out).reshape(-1, node.operation.weight.columns)
        first, width = int(row[0]) & OFFSET, len(row) // len(choices)
        is_slice = np.array_equal(row, choices[:, first : first + width].ravel())
        return _Columns(node, node.operation, first, width) if is_slice else None


def with_gated_products(graph: Graph, nodes: list[Node]) -> list[Node]:
    """The nodes that a gated product replaces stay in the list, with no reader."""
    return list(map(_Finder(graph, nodes).joined, nodes))
