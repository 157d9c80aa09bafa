"""The output of a job, which is also its only record of what is done."""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from regraft.cli.messages import CommandError

_START = b'{"line": '  # of every result
_END_IN_0_1 = re.compile(rb'"digest": "\w+-\w+"}\s*$')  # later digests have a third part
_PIECE = 1 << 26  # bytes; another kind of file may be one vast line
_SYNC = 5.0  # seconds between writes to the disk itself; a kill loses nothing even without them


class ResultFile:
    def __init__(self, name: str, data: IO[bytes], resumable: bool) -> None:
        self.name, self._data, self._resumable = name, data, resumable
        self._synced = time.monotonic()

    def finished(self) -> Iterator[tuple[int, str]]:
        """The input's line and the digest of each result on file.

        Only after the last has been taken, and so accepted, is a half-written line removed.
        """
        if not self._resumable:
            return
        self._data.seek(0)
        number, end, last = 0, 0, b"\n"
        while start := self._data.readline(64):  # another kind of file may be one vast line
            number += 1
            # After a power cut, a file may end in NULs.
            head = start.removeprefix(b"\xef\xbb\xbf").strip(b"\0 \t\r\n")
            if not _START.startswith(head[: len(_START)]):
                raise self._foreign(number)
            line = start if start.endswith(b"\n") else start + self._data.readline()
            try:
                record = json.loads(line) if line.strip() else None
            except ValueError:
                if line.endswith(b"\n"):
                    raise self._foreign(number) from None
                self._data.truncate(end)
                break
            if record is not None:
                if type(record.get("line")) is not int or not isinstance(record.get("digest"), str):
                    raise self._foreign(number)
                yield record["line"], record["digest"]
            end, last = end + len(line), line
        self._data.seek(0, os.SEEK_END)
        if not last.endswith(b"\n"):
            self._data.write(b"\n")

    def write(self, record: dict[str, Any]) -> None:
        # A lone surrogate comes out as its JSON escape.
        self._data.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._data.flush()
        if self._resumable and time.monotonic() - self._synced > _SYNC:
            os.fsync(self._data.fileno())
            self._synced = time.monotonic()

    def _foreign(self, number: int) -> CommandError:
        return CommandError(
            f"{self.name}, line {number}: this is not a result of regraft generate. "
            "Remove the line if it is damaged, or choose another --output."
        )


def was_begun_by_0_1(path: Path | None) -> bool:
    """Whether an output holds any result of version 0.1.0."""
    if path is None or str(path) == "-" or not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as data:  # `open_results` reports what is wrong
        return any(_END_IN_0_1.search(line[-64:]) for line in iter(lambda: data.readline(_PIECE), b""))
    return False


@contextlib.contextmanager
def open_results(path: Path | None) -> Iterator[ResultFile]:
    if path is None or str(path) == "-":
        yield ResultFile("standard output", sys.stdout.buffer, resumable=False)
        return
    resumable = path.is_file() or not path.exists()  # and not a pipe or a device
    with contextlib.ExitStack() as stack:
        try:
            data = stack.enter_context(path.open("a+b" if resumable else "ab"))
        except OSError as error:
            raise CommandError(f"Cannot write {path}: {error.strerror}. Check the path after --output.") from None
        if resumable:
            _lock(path, data)
        yield ResultFile(str(path), data, resumable)


def _lock(path: Path, data: IO[bytes]) -> None:
    """Two jobs on one output would repeat each other's lines. The lock ends with the process, however that ends."""
    try:
        import fcntl

        fcntl.flock(data, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CommandError(f"Another job is writing {path}. Wait for it, or choose another --output.") from None
    except (ImportError, OSError):
        pass  # Windows, and some network file systems
