"""Bundles a graph's nodes into instructions. Threads meet only between those, and values inside one stay cached."""

import dataclasses

import numpy as np

from regraft.kernels import operations as ops
from regraft.kernels.cpu.encoding import LOGIT_ROWS, TOKENS
from regraft.replay.cpu.gating import with_gated_products
from regraft.replay.cpu.graph import VALUE_SHIFT, Cells, Graph, KernelNode, Node, RowNode

Bundle = list[Node]  # a chain of row nodes, linears with one input, or any one other kernel


def fuse(graph: Graph) -> list[Bundle]:
    nodes = _needed(graph, _only_for_logit_rows(graph, _needed(graph, graph.nodes)))
    nodes = _needed(graph, with_gated_products(graph, nodes))
    bundles: list[Bundle] = []
    siblings: dict[tuple, Bundle] = {}
    for node in nodes:
        if isinstance(node, KernelNode) and isinstance(node.operation, ops.Linear):
            # A sibling's input is ready when the first one's is, so it may run that early.
            key = int(node.operands[0][0]), node.operation.weight.depth, node.operation.weight.kind
            if key not in siblings:
                bundles.append(siblings.setdefault(key, []))
            siblings[key].append(node)
        elif isinstance(node, RowNode) and bundles and _continues(graph, bundles[-1][-1], node):
            bundles[-1].append(node)
        else:
            bundles.append([node])
    return bundles


def may_skip_wait(bundle: Bundle) -> bool:
    """Whether in a step of one token, a thread may go on to the next bundle before the others have finished this."""
    return not isinstance(bundle[0], KernelNode) or isinstance(bundle[0].operation, ops.CacheWrite)


def _continues(graph: Graph, last: Node, node: RowNode) -> bool:
    return isinstance(last, RowNode) and graph.values[last.out].rows == graph.values[node.out].rows


def _needed(graph: Graph, nodes: list[Node]) -> list[Node]:
    wanted, kept = {graph.output}, []
    for node in reversed(nodes):
        if node.out in wanted or (isinstance(node, KernelNode) and node.operation.mutates):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


def _renamed(row: Cells, names: dict[int, int]) -> Cells:
    out = row.copy()
    for old, new in names.items():
        out[row >> VALUE_SHIFT == old] += (new - old) << VALUE_SHIFT
    return out


def _only_for_logit_rows(graph: Graph, nodes: list[Node]) -> list[Node]:
    """What follows the last layer's attention or scan matters only for the rows that the head sees."""
    takes = [node for node in nodes if isinstance(node, KernelNode) and isinstance(node.operation, ops.TakeRows)]
    if len(takes) != 1:
        return nodes
    (take,) = takes
    at = nodes.index(take)
    early, late = list[Node](), list[Node]()
    read_for_all = {value for node in nodes[at + 1 :] for value in node.reads}
    for node in reversed(nodes[:at]):
        stateless = not isinstance(node, KernelNode) or isinstance(node.operation, ops.Linear | ops.GroupedLinear)
        if stateless and node.out not in read_for_all and graph.values[node.out].rows == TOKENS:
            late.insert(0, node)
        else:
            early.insert(0, node)
            read_for_all.update(node.reads)
    width = graph.values[take.out].width
    late.append(RowNode([take.operands[1]], take.out, "copy", 1, width))

    made, taken = {node.out for node in late}, dict[int, int]()
    for value in dict.fromkeys(value for node in late for value in node.reads if value not in made):
        width = graph.values[value].width
        taken[value] = graph.new_value(LOGIT_ROWS, width)
        operands: list[np.ndarray] = [take.operands[0], graph.whole(value)]
        early.append(KernelNode(operands, taken[value], take.operation, [(), (width,)], take.dtypes))
    for node in late:
        graph.values[node.out].rows = LOGIT_ROWS
        names = {value: taken[value] for value in node.reads if value in taken}
        early.append(dataclasses.replace(node, operands=[_renamed(row, names) for row in node.operands]))
    return early + nodes[at + 1 :]
