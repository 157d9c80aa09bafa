"""What the kernels know about the requests in a step."""

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels.transfers import upload


class Segment(NamedTuple):
    """Consecutive rows of one request."""

    first_row: int
    length: int
    position: int  # of the first row
    source_slot: int = -1  # the recurrent state before the first row; -1 is all zeros
    target_slot: int = 0  # where the state after the last row goes
    source_length: int = 1  # how many keys cross-attention sees

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.length)


class DeviceTables(NamedTuple):
    """A batch's tables where a GPU can read them, with the shapes that they have on the host."""

    segments: Tensor
    pages: Tensor


class Batch:
    """The segments and page tables of a step. They never move, so a recording can keep their addresses."""

    def __init__(self, max_segments: int, max_pages: int, page_groups: int) -> None:
        self.segments: Sequence[Segment] = ()
        self.segment_table = torch.empty(max_segments, len(Segment._fields), dtype=torch.int64, device="cpu")
        self.page_tables = torch.empty(page_groups, max_segments, max_pages, dtype=torch.int32, device="cpu")
        # After a step has swept the processor's caches, a call into numpy costs as much as a hundred of these writes.
        self._segment_words = self.segment_table.view(-1).numpy().view("q").data
        self._page_words = self.page_tables.view(-1).numpy().view("i").data  # int32 is "l" on Windows
        self._width = 0  # of the longest page table in use
        self._device_tables: DeviceTables | None = None
        self._uploaded = False

    def fill(self, segments: Sequence[Segment], pages: Sequence[Sequence[Sequence[int]]], keep: int = 0) -> None:
        """`pages[segment][group]` lists a request's pages from position 0 on. The first `keep` segments stay."""
        self.segments, self._width = ([*self.segments[:keep], *segments], self._width) if keep else (segments, 0)
        self._uploaded, first = False, keep * len(Segment._fields)
        fields = array("q", itertools.chain.from_iterable(segments))
        self._segment_words[first : first + len(fields)] = fields
        _, most_segments, stride = self.page_tables.shape
        for group, tables in enumerate(zip(*pages, strict=True)):
            self._width = max(self._width, *map(len, tables))
            if self._width > stride:
                raise ValueError(f"a request has {self._width} pages, and the table has room for {stride}")
            for at, table in zip(itertools.count((group * most_segments + keep) * stride, stride), tables):
                self._page_words[at : at + len(table)] = table if type(table) is array else array("i", table)

    def on_device(self, device: torch.device) -> DeviceTables:
        """Copies of the tables that never move either. The first call after `fill` uploads the part in use."""
        if self._device_tables is None:
            tables = (torch.zeros_like(table, device=device) for table in (self.segment_table, self.page_tables))
            self._device_tables = DeviceTables(*tables)
        if not self._uploaded:
            count, width = len(self.segments), self._width
            upload(self._device_tables.segments[:count], self.segment_table[:count])
            if width:
                upload(self._device_tables.pages[:, :count, :width], self.page_tables[:, :count, :width])
            self._uploaded = True
        return self._device_tables
