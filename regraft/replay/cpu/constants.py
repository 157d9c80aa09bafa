"""The numbers that constant cells stand for."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.kernels.reference.checksum import span
from regraft.replay.cpu.graph import FROM_MODEL, OFFSET, Cells
from regraft.replay.tape import UnrecordableError, computed


class _Part(NamedTuple):
    item: Any  # a constant, or a tensor of the model
    span: int  # its memory, in elements
    offsets: Tensor  # in that memory
    places: Tensor  # in the table


class Table(NamedTuple):
    """Some numbers, with where each comes from."""

    literals: Tensor  # float32, and right wherever no part has a place
    parts: list[_Part]

    @property
    def items(self) -> list[Any]:
        return [part.item for part in self.parts]

    def numbers(self) -> Tensor:
        """As they are now."""
        numbers = self.literals.clone()
        for item, size, offsets, places in self.parts:
            numbers.put_(places, computed(item).detach().as_strided((size,), (1,)).take(offsets).float())
        return numbers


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

    def table(self, cells: Cells) -> "Table":
        """Of flat constant cells."""
        named = np.flatnonzero(cells >= FROM_MODEL)
        places, parts = np.searchsorted(self._starts, cells[named], "right") - 1, []
        for place in np.unique(places).tolist():
            at, (start, end) = named[places == place], self._starts[place : place + 2]
            parts.append(
                _Part(self._items[place], end - start, torch.from_numpy(cells[at] - start), torch.from_numpy(at))
            )
        return Table(torch.from_numpy(cells.astype(np.uint32).view(np.float32)), parts)
