"""Reads files of tensors, and notices when one changes meanwhile.

safetensors' own reader maps the file, even with its `pread` backend, so the header is parsed here.
"""

import functools
import hashlib
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from regraft.adapter import compat
from regraft.adapter.checkpoint.stored import Block, Span, StoredTensor, values_of
from regraft.errors import CheckpointError, UnsupportedModelError, describe

Reader = Callable[[], Tensor]  # the tensor may be a `StoredTensor`

_PIECE = 2 << 20  # bytes that one thread reads at a time
_LONGEST_HEADER = 100_000_000  # bytes, by the format's rules


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in any error. Parsers raise errors of many types, and few of them do."""
    try:
        yield
    except (MemoryError, CheckpointError, UnsupportedModelError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"Cannot read {path}. If it is damaged or incomplete, download or save it again. ({describe(error)})"
        ) from error


def open_tensors(paths: Sequence[Path]) -> dict[str, Reader]:
    """A function for each tensor's name, which gives it.

    A file closes when nothing is left that could read it.
    """
    readers = dict[str, Reader]()
    for file in open_files(paths):
        with file.unchanged():
            readers |= _safetensors(file) if file.path.suffix == ".safetensors" else _unpickle(file)
    return readers


def open_files(paths: Sequence[Path]) -> list["OpenFile"]:
    """All at once, so that a save over any of them is noticed."""
    threads = ThreadPoolExecutor(torch.get_num_threads())
    return [OpenFile(path, threads) for path in paths]


def read_tensors(path: Path) -> dict[str, Tensor]:
    """All tensors of a file, in memory of their own."""
    return {name: values_of(read()).detach() for name, read in open_tensors([path]).items()}


def file_digests(paths: Iterable[Path]) -> list[bytes]:
    def digest(path: Path) -> bytes:
        with reading(path), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(digest, paths))


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class OpenFile:
    """An open file that must stay as it was when it was opened."""

    def __init__(self, path: Path, threads: ThreadPoolExecutor) -> None:
        self.path, self._threads, self._lock = path, threads, threading.Lock()
        with reading(path):
            self.raw = path.open("rb")
            weakref.finalize(self, self.raw.close)
            self.status = os.fstat(self.raw.fileno())

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around any read. A change explains whatever else went wrong, so it is reported first."""
        with reading(self.path):
            try:
                yield
            finally:
                versions = {_version(self.status), _version(os.fstat(self.raw.fileno()))}
                with suppress(FileNotFoundError):  # a deleted file still reads as it did
                    versions.add(_version(self.path.stat()))
                if len(versions) > 1:
                    raise CheckpointError(
                        f"{self.path} changed while it was being read. Load it again once it has been written."
                    )

    def fill(self, spans: Sequence[Span]) -> None:
        pieces = [(at + done, out[done : done + _PIECE]) for at, out in spans for done in range(0, len(out), _PIECE)]
        count = max(min(torch.get_num_threads(), sum(len(out) for _, out in spans) // _PIECE), 1)
        queue = iter(pieces)

        def work() -> None:
            for offset, out in queue:
                self._read(offset, out)

        with self.unchanged():
            helpers = [self._threads.submit(work) for _ in range(count - 1)]
            work()
            for helper in helpers:
                helper.result()

    def _read(self, offset: int, out: memoryview) -> None:
        while out:
            if hasattr(os, "preadv"):
                count = os.preadv(self.raw.fileno(), [out], offset)
            else:
                with self._lock:
                    self.raw.seek(offset)
                    count = self.raw.readinto(out)
            if not count:
                raise EOFError("it ends inside a tensor")
            offset, out = offset + count, out[count:]


def _safetensors(file: OpenFile) -> dict[str, Reader]:
    length = int.from_bytes(file.raw.read(8), "little")
    if not 0 < length <= min(file.status.st_size - 8, _LONGEST_HEADER):
        raise ValueError("it does not start with a whole safetensors header")
    header = {name: entry for name, entry in json.loads(file.raw.read(length)).items() if name != "__metadata__"}

    def stored(offset: int, entry: dict[str, Any]) -> Tensor:
        layout = torch.empty(entry["shape"], dtype=compat.dtypes_of(safetensors.torch)[entry["dtype"]], device="meta")
        return StoredTensor(layout.shape, layout.dtype, [Block(file.fill, offset, layout, (0,) * layout.ndim)])

    readers, reached = dict[str, Reader](), 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if (dtype := compat.dtypes_of(safetensors.torch).get(entry["dtype"])) is None:
            raise ValueError(f"{name} has the dtype {entry['dtype']}")
        size = torch.Size(entry["shape"]).numel() * dtype.itemsize
        if entry["data_offsets"] != [reached, reached + size] or min(entry["shape"], default=0) < 0:
            raise ValueError(f"the offsets of {name} do not fit its shape")
        readers[name], reached = functools.partial(stored, 8 + length + reached, entry), reached + size
    if 8 + length + reached != file.status.st_size:
        raise ValueError(f"it has {file.status.st_size} bytes, and its header says {8 + length + reached}")
    return readers


def _unpickle(file: OpenFile) -> dict[str, Reader]:
    tensors = dict(torch.load(file.raw, map_location="cpu", weights_only=True, mmap=False))

    # Tensors in a pickle can share memory, hence the copy. The original goes with its reader.
    return {name: tensor.detach().clone for name, tensor in tensors.items()}
