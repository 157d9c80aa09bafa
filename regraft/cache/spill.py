"""Prefixes that a GPU's cache has evicted, in the host's memory. Reading a page back is quicker than computing it."""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor

SLAB_BYTES = 64 << 20  # pinning memory is slow, and PyTorch rounds its size up to a power of two


class Move(NamedTuple):
    """A copy between a number of a pool and a place on the host."""

    number: int
    place: int
    to_host: bool


class Spill:
    """Which content is at which place on the host, and the copies that must be made before the pool is next used."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.moves = capacity, list[Move]()
        self._places: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def touch(self, key: bytes) -> None:
        self._places.move_to_end(key)

    def store(self, key: bytes, number: int) -> None:
        if key not in self._places:
            is_full = len(self._places) == self.capacity
            self._places[key] = self._places.popitem(last=False)[1] if is_full else len(self._places)
            self.moves.append(Move(number, self._places[key], True))
        self.touch(key)

    def restore(self, key: bytes, number: int) -> None:
        self.moves.append(Move(number, self._places[key], False))


class HostPages:
    """The memory behind a spill's places, which is taken as they come into use."""

    def __init__(self, pool: Tensor) -> None:
        self._pool, self._slabs = pool, list[Tensor]()

    def carry_out(self, moves: list[Move]) -> None:
        """In order with the steps. The host does not wait."""
        pool, width = self._pool, self._pool.shape[1]
        each = max(SLAB_BYTES // max(width, 1), 1)
        for number, place, to_host in moves if width else ():  # a pipeline's stage may have no layer of this group
            while len(self._slabs) <= place // each:
                self._slabs.append(torch.empty(each, width, dtype=pool.dtype, device="cpu", pin_memory=pool.is_cuda))
            there, here = self._slabs[place // each][place % each], pool[number]
            (there if to_host else here).copy_(here if to_host else there, non_blocking=True)
        moves.clear()
