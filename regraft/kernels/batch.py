"""What the kernels know about the requests in a step."""

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.kernels.transfers import upload

SHORTEST_SHARED = 128  # keys
LEAST_SAVED = 1 << 14  # reads of a key in a step, which take about as long as one more launch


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
    sharing: Tensor  # see `Batch.share_prefixes`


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
        self._uploaded, self._uploaded_pages = False, np.empty(0)
        self._sharing: np.ndarray | None = None
        self._is_padded_for_decoding: bool | None = None

    def fill(self, segments: Sequence[Segment], pages: Sequence[Sequence[Sequence[int]]]) -> None:
        """`pages[segment][group]` lists a request's pages from position 0 on."""
        self.segments, self._width, self._sharing, self._is_padded_for_decoding = segments, 0, None, None
        self._write(0, segments, pages)

    def pad(self, segments: Sequence[Segment], pages: Sequence[Sequence[Sequence[int]]], decoding: bool) -> None:
        """Adds segments, which may be empty. From now on launches must suit any step of this size and kind."""
        self._write(len(self.segments), segments, pages)
        self.segments, self._is_padded_for_decoding = [*self.segments, *segments], decoding

    @property
    def is_padded(self) -> bool:
        return self._is_padded_for_decoding is not None

    @property
    def single_rows(self) -> tuple[bool, bool]:
        """Whether any segment may have one row, and whether all have."""
        if self._is_padded_for_decoding is not None:
            return True, self._is_padded_for_decoding
        all_single = self.segments[-1].rows.stop == len(self.segments)
        return all_single or any(segment.length == 1 for segment in self.segments), all_single

    @property
    def shares(self) -> bool:
        return self._sharing is not None

    def share_prefixes(self, page_size: int) -> None:
        """Looks for runs of one-row segments whose first pages are the same, if reading those once would pay.

        For each page group and segment, that gives the run's first segment, its length, and the keys that it shares.
        """
        count = len(self.segments)
        tables = self.page_tables.numpy()[:, :count, : self._width]
        if count < 2 or not tables.size or not (tables[:, 1:, 0] == tables[:, :-1, 0]).any():
            return
        _, lengths, positions = self.segment_table.numpy()[:count, :3].T
        cached = np.where(lengths == 1, positions // page_size, 0)
        same = (tables[:, 1:] == tables[:, :-1]) & (tables[:, 1:] >= 0)
        common = np.minimum(np.logical_and.accumulate(same, 2).sum(2), np.minimum(cached[1:], cached[:-1])) * page_size
        sharing = np.zeros((len(tables), len(self.segment_table), 3), np.int32)
        for group, keys in enumerate(common):
            # Groups of samples may share much, and all of them a little. Either kind of run may save more.
            if len(long := np.sort(keys[keys >= SHORTEST_SHARED])):
                saved, runs = max((_runs(keys, least) for least in {long[0], long[len(long) // 2]}), key=lambda x: x[0])
                if saved >= LEAST_SAVED:
                    sharing[group, :count], self._sharing = runs, sharing

    def _write(self, start: int, segments: Sequence[Segment], pages: Sequence[Sequence[Sequence[int]]]) -> None:
        self._uploaded, first = False, start * len(Segment._fields)
        fields = array("q", itertools.chain.from_iterable(segments))
        self._segment_words[first : first + len(fields)] = fields
        _, most_segments, stride = self.page_tables.shape
        for group, tables in enumerate(zip(*pages, strict=True)):
            self._width = max(self._width, *map(len, tables))
            if self._width > stride:
                raise ValueError(f"a request has {self._width} pages, and the table has room for {stride}")
            for at, table in zip(itertools.count((group * most_segments + start) * stride, stride), tables):
                self._page_words[at : at + len(table)] = table if type(table) is array else array("i", table)

    def on_device(self, device: torch.device) -> DeviceTables:
        """Copies of the tables that never move either. The first call after `fill` uploads the part in use."""
        if self._device_tables is None:
            segments, tables = (torch.zeros_like(x, device=device) for x in (self.segment_table, self.page_tables))
            sharing = torch.zeros(*self.page_tables.shape[:2], 3, dtype=torch.int32, device=device)
            self._device_tables = DeviceTables(segments, tables, sharing)
        if not self._uploaded:
            count, width = len(self.segments), self._width
            if width and not np.array_equal(pages := self.page_tables.numpy()[:, :count, :width], self._uploaded_pages):
                self._uploaded_pages, pages = np.empty(0), pages.copy()
                upload(self._device_tables.pages[:, :count, :width], torch.from_numpy(pages))
                self._uploaded_pages = pages
            if self._sharing is not None:
                upload(self._device_tables.sharing, torch.from_numpy(self._sharing))
            # Last, since the pages' upload may end in a kernel, with which one that starts early must not overlap.
            upload(self._device_tables.segments[:count], self.segment_table[:count])
            self._uploaded = True
        return self._device_tables


def _runs(common: np.ndarray, least: int) -> tuple[int, np.ndarray]:
    """From the keys that each segment has in common with the next: the reads that are saved, and the runs."""
    is_linked = np.append(common >= least, False)
    firsts = np.flatnonzero(np.append(True, ~is_linked[:-1]))
    members = np.diff(firsts, append=len(is_linked))
    keys = np.minimum.reduceat(np.where(is_linked, np.append(common, 0), 1 << 30), firsts) * (members > 1)
    return int(((members - 1) * keys).sum()), np.stack([firsts, members, keys], 1).repeat(members, 0)
