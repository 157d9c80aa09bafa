"""What the kernels know about the requests in a step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Segment(NamedTuple):
    """Consecutive rows of one request."""

    first_row: int
    length: int
    position: int  # of the first row
    source_slot: int = -1  # the recurrent state before the first row; -1 is all zeros
    target_slot: int = 0  # where the state after the last row goes

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.length)


class Batch:
    """The tables are on the host and never move, so a recorded step can keep their addresses."""

    def __init__(self, max_segments: int, max_pages: int, page_groups: int) -> None:
        self.segments: Sequence[Segment] = ()
        self.segment_table = torch.empty(max_segments, len(Segment._fields), dtype=torch.int64, device="cpu")
        self.page_tables = torch.empty(page_groups, max_segments, max_pages, dtype=torch.int32, device="cpu")
        self._segment_table, self._page_tables = self.segment_table.numpy(), self.page_tables.numpy()

    def fill(self, segments: Sequence[Segment], pages: Sequence[Sequence[Sequence[int]]]) -> None:
        """`pages[segment][group]` lists a request's pages from position 0 on."""
        self.segments = segments
        self._segment_table[: len(segments)] = segments
        for segment, tables in enumerate(pages):
            for group, table in enumerate(tables):
                self._page_tables[group, segment, : len(table)] = table
