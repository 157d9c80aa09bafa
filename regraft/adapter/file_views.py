"""Tensors that view a checkpoint's file. A weight that is about to be packed or cut is then copied once, not twice."""

import contextlib
import mmap
import weakref
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from regraft.adapter.twin import is_plain

_views: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # by address


class MappedFile:
    """One mapping serves all views, since each mapping holds a file descriptor. It goes with the last of them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._mapping: weakref.ref[mmap.mmap] | None = None

    def view(self, begin: int, end: int, dtype: torch.dtype) -> Tensor | None:
        """The bytes from `begin` to `end`, resident from when they are read until the tensor is freed.

        None if they cannot be mapped.
        """
        if begin == end or begin % dtype.itemsize:
            return None
        mapping = self._mapping() if self._mapping else None
        if mapping is None:
            try:
                mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
            except OSError:  # the file system cannot, or the file is larger than memory
                return None
            self._mapping = weakref.ref(mapping)
        stored = np.frombuffer(mapping, np.uint8, end - begin, begin)
        weakref.finalize(stored, _evict, mapping, begin, end).atexit = False
        _views[stored.ctypes.data] = stored
        return torch.from_numpy(stored).view(dtype)


def _evict(mapping: mmap.mmap, begin: int, end: int) -> None:
    """Only whole pages: those at the edges are shared with a neighbour, which may have been written to."""
    begin, end = -(-begin // mmap.PAGESIZE) * mmap.PAGESIZE, end // mmap.PAGESIZE * mmap.PAGESIZE
    if begin < end:
        with contextlib.suppress(AttributeError, OSError):  # not every system has it
            mapping.madvise(mmap.MADV_DONTNEED, begin, end - begin)


def leave_file(tensor: Tensor) -> None:
    """If `tensor` views a file, give it memory of its own, so that the file may be changed or deleted."""
    if is_plain(tensor) and tensor.untyped_storage().data_ptr() in _views:
        tensor.data = tensor.data.clone()
