"""A run of native instructions, and its form for a step of one token.

There a row program would keep one thread busy while all others wait. So each thread runs it for itself, into the row of
its own index, and goes straight on to a kernel that reads that copy.
"""

from array import array
from collections.abc import Mapping

import numpy as np

from regraft.kernels.cpu import CpuBackend
from regraft.kernels.cpu.encoding import NO_WAIT, Opcode, Words
from regraft.kernels.cpu.row_program import IS_COPIED


class Instructions:
    """`rows` is how many every buffer has, and so the most threads that can have copies."""

    def __init__(self, backend: CpuBackend, rows: int) -> None:
        self._backend, self._rows, self._words = backend, rows, array("q")
        self._added: dict[int, int] = {}  # to some words, for one token
        self._strides: dict[int, int] = {}  # of the words that are addresses of copies
        self._last = 0
        self._for_one_token = np.empty((0, 0), np.int64)  # [threads, words]

    def append(self, words: Words, copies: Mapping[int, int], follows_own_write: bool) -> None:
        """`copies` has the address and stride of each of a kernel's inputs that a row program has written."""
        start = len(self._words)
        if words[0] == Opcode.row_program:
            self._added |= {start: NO_WAIT, start + IS_COPIED: 1}
        if follows_own_write and start:  # attention waits for the writes that it needs
            self._added[self._last] = NO_WAIT
        self._strides |= {start + at: copies[word] for at, word in enumerate(words) if word in copies}
        self._last = start
        self._words.extend(words)

    def run(self, tokens: int, logit_rows: int, segments: int, threads: int, census: array | None = None) -> int:
        """Returns how often the threads have waited for each other. `census` is as in team.h."""
        (address, length), apart = self._words.buffer_info(), 0
        if tokens == 1 and logit_rows <= 1 < threads <= self._rows:
            if len(self._for_one_token) != threads:
                self._prepare(threads)
            address, apart = self._address, length
        counts = census.buffer_info()[0] if census else 0
        return self._backend.run_words(address, length, apart, tokens, logit_rows, segments, threads, counts)

    def _prepare(self, threads: int) -> None:
        words = np.tile(np.array(self._words), (threads, 1))
        words[:, list(self._added)] += np.array(list(self._added.values()), np.int64)
        words[:, list(self._strides)] += np.arange(threads)[:, None] * np.array(list(self._strides.values()), np.int64)
        self._address, self._for_one_token = words.ctypes.data, words
