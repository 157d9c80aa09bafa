"""Gives each value of a graph its memory. A buffer is used again once its value has been read for the last time."""

import collections
from typing import NamedTuple

from regraft.kernels.cpu.row_program import OVERRUN
from regraft.replay.cpu.fusion import Bundle, may_skip_wait
from regraft.replay.cpu.graph import Graph, RowNode


class Place(NamedTuple):
    offset: int  # in floats
    stride: int | None  # in floats; None in the scratch memory of a thread, which holds one token's values


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._sizes: dict[int, int] = {}

    def take(self, floats: int) -> int:
        floats = _rounded(floats) + OVERRUN
        if self._free[floats]:
            return self._free[floats].pop()
        offset, self.size = self.size, self.size + floats
        self._sizes[offset] = floats
        return offset

    def give_back(self, offset: int) -> None:
        self._free[self._sizes[offset]].append(offset)


def _rounded(floats: int) -> int:
    return -(-floats // OVERRUN) * OVERRUN


def _stride(width: int, overruns: bool) -> int:
    stride = _rounded(width) + (OVERRUN if overruns else 0)
    return stride + OVERRUN if stride % 256 == 0 else stride  # or all rows would compete for a few cache sets


class Placement:
    def __init__(self, graph: Graph, bundles: list[Bundle], max_rows: dict[int, int]) -> None:
        last_bundle = {value: index for index, bundle in enumerate(bundles) for node in bundle for value in node.reads}
        last_bundle[graph.output] = len(bundles)
        arena, ending = _Arena(), collections.defaultdict(list)
        inputs = {value: graph.values[value] for value in graph.inputs}
        self.places = {value: Place(arena.take(max_rows[x.rows] * x.width), x.width) for value, x in inputs.items()}
        self.scratch_floats, ended = 0, list[int]()
        for index, bundle in enumerate(bundles):
            scratch, last_node = _Arena(), {value: node for node in bundle for value in node.reads}
            for node in bundle:
                value = graph.values[node.out]
                if isinstance(node, RowNode) and last_bundle.get(node.out, index) == index:
                    self.places[node.out] = Place(scratch.take(value.width), None)
                else:
                    stride = _stride(value.width, isinstance(node, RowNode) and node.length % OVERRUN != 0)
                    self.places[node.out] = Place(arena.take(stride * max_rows[value.rows]), stride)
                    ending[last_bundle.get(node.out, index)].append(self.places[node.out].offset)
                for read in node.reads:
                    if self.places[read].stride is None and last_node[read] is node:
                        scratch.give_back(self.places[read].offset)
            self.scratch_floats = max(self.scratch_floats, scratch.size)
            ended += ending.pop(index, ())
            if not may_skip_wait(bundle):  # or a slow thread may still read what a fast one would write over
                for offset in ended:
                    arena.give_back(offset)
                ended.clear()
        self.arena_floats = arena.size
