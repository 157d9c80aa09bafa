"""Host memory that is reserved at once and becomes resident only when written."""

import contextlib
import errno
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


class Reservation:
    """Zeroed bytes at a fixed address. They are unmapped when the last tensor that views them is gone."""

    def __init__(self, size: int) -> None:
        # The default, a shared mapping, gets no huge pages and is not copied on a fork.
        options = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        try:
            self._map = mmap.mmap(-1, size + HUGE_PAGE, **options)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            raise MemoryError(
                f"Cannot reserve {size / 2**20:,.0f} MiB. Lower cache_tokens, max_requests or max_batch_tokens, or "
                "raise the limit on this process's memory (ulimit -v)."
            ) from None
        self._advise("MADV_HUGEPAGE")
        # Linux joins neighbouring mappings with the same flags, and refuses to fork a process with one that is larger
        # than the machine's memory. So the last page, which is spare, gets a flag of its own.
        self._advise("MADV_DONTDUMP", start=(len(self._map) - 1) // mmap.PAGESIZE * mmap.PAGESIZE)
        whole = torch.frombuffer(self._map, dtype=torch.uint8)
        start = -whole.data_ptr() % HUGE_PAGE
        self.bytes: Tensor = whole[start : start + size]
        self._claimed = 0

    def claim(self, size: int, huge_pages: int) -> Tensor | None:
        """Those of the first `size` bytes that no call has returned yet, rounded up to runs of so many huge pages."""
        if size <= self._claimed:
            return None
        start, run = self._claimed, huge_pages * HUGE_PAGE
        self._claimed += -(-(size - start) // run) * run
        return self.bytes[start : self._claimed]

    def discard(self) -> None:
        """Give the memory back to the system. The addresses stay valid."""
        self._claimed = 0
        self._advise("MADV_DONTNEED")

    def _advise(self, advice: str, start: int = 0) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system has it
            self._map.madvise(getattr(mmap, advice), start)


class Slabs:
    """Cuts many tensors from a few reservations, so that small weights share huge pages."""

    SIZE = 64 << 20

    def __init__(self, place: Callable[[int, int], object] | None = None) -> None:
        """`place` is given the address and size of each reservation, before any of it is written."""
        self._place = place
        self._rest = torch.empty(0, dtype=torch.uint8, device="cpu")

    def empty(self, elements: int, dtype: torch.dtype) -> Tensor:
        size = elements * dtype.itemsize
        if size > self.SIZE // 4:
            return self._reserve(size).view(dtype)
        if size > len(self._rest):
            self._rest = self._reserve(self.SIZE)
        taken, self._rest = self._rest[:size], self._rest[-(-size // 64) * 64 :]
        return taken.view(dtype)

    def _reserve(self, size: int) -> Tensor:
        memory = Reservation(size).bytes
        if self._place:
            self._place(memory.data_ptr(), size)
        return memory
