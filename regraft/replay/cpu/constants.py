"""The numbers that constant cells stand for."""

import bisect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.kernels.reference.checksum import span
from regraft.replay.cpu.graph import FROM_MODEL, OFFSET, Cells
from regraft.replay.tape import UnrecordableError, computed


class ConstantPool:
    """Numbers the elements of a tape's constants and of the model's tensors, so that cells can name them.

    A cell that held such an element's bits could not tell where its next value comes from.
    """

    def __init__(self) -> None:
        self._items: list[Any] = []  # tensors and the tape's constants
        self._starts = [FROM_MODEL]  # the first cell of each, and of the next
        self._places: dict[int, int] = {}  # by an item's id

    def cells(self, item: Any) -> Cells:
        """Elements that share memory, as those of an expanded tensor do, share a cell."""
        tensor = computed(item)
        if (place := self._places.setdefault(id(item), len(self._items))) == len(self._items):
            self._items.append(item)
            self._starts.append(self._starts[-1] + span(tensor) // tensor.itemsize)
            if self._starts[-1] > OFFSET:
                raise UnrecordableError("it computes element by element with too many weights")
        cells = np.full(tensor.shape, self._starts[place], np.int64)
        for index, stride in zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True):
            cells += index * stride
        return cells

    def items_in(self, cells: Cells) -> list[Any]:
        return [self._items[place] for place in self._places_in(cells)]

    def numbers(self, cells: Cells) -> Tensor:
        """The present float32 values of constant cells."""
        numbers = cells.astype(np.uint32).view(np.float32)
        for place in self._places_in(cells):
            start, end = self._starts[place : place + 2]
            memory = computed(self._items[place]).detach().as_strided((end - start,), (1,))
            within = (start <= cells) & (cells < end)
            numbers[within] = memory[torch.from_numpy(cells[within] - start)].float().numpy()
        return torch.from_numpy(numbers)

    def _places_in(self, cells: Cells) -> list[int]:
        if not (named := cells[cells >= FROM_MODEL]).size:
            return []
        first, last = (bisect.bisect(self._starts, int(cell)) - 1 for cell in (named.min(), named.max()))
        return [first] if first == last else (np.unique(np.searchsorted(self._starts, named, "right")) - 1).tolist()
