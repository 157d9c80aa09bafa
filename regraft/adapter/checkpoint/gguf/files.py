"""Finds the files of a GGUF checkpoint, in a folder or on the Hub."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from regraft.adapter.checkpoint.files import Checkpoint
from regraft.errors import CheckpointError

MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class GgufCheckpoint(Checkpoint):
    """One file, or the numbered parts of one. Whatever lies beside them belongs to another checkpoint."""

    def __init__(
        self, source: str | os.PathLike, file: str, revision: str | None, token: str | bool | None, **options: Any
    ) -> None:
        if given := next((name for name in ("variant", "code_revision") if options.get(name) is not None), None):
            raise ValueError(f"{given} has no meaning for a GGUF file; leave it out")
        super().__init__(source, revision, token, **options)
        self.file, self._names = file, [file]
        if (match := _PART.fullmatch(file)) and int(match[2]):
            self._names = [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(int(match[2]))]

    def find(self, filename: str) -> Path | None:
        return super().find(filename) if filename in self._names else None

    def paths(self) -> list[Path]:
        return [self.require(name) for name in self._names]

    def load(self, **options: Any) -> tuple[Any, Any]:
        """The model and its tokenizer; see `load_gguf`."""
        from regraft.adapter.checkpoint.gguf.loading import load_gguf  # only here, as `gguf` is slow to import

        return load_gguf(self, **options)


def open_checkpoint(
    source: str | os.PathLike,
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
    gguf_file: str | os.PathLike | None = None,
    **options: Any,
) -> Checkpoint:
    """A `GgufCheckpoint` if `gguf_file` or `source` names such a file, and otherwise an ordinary one."""
    path = Path(os.path.expanduser(source))
    if gguf_file is not None:
        if not isinstance(gguf_file, str | os.PathLike) or not os.fspath(gguf_file):
            raise TypeError(f"gguf_file must be the name of a file, not {gguf_file!r}")
        if os.path.isfile(path):
            raise CheckpointError(f"{path} is a file. Leave gguf_file out, or pass the folder that holds it.")
        return GgufCheckpoint(source, os.fspath(gguf_file), revision, token, **options)
    if not os.path.isdir(path) and (path.suffix.lower() == ".gguf" or _starts_as_gguf(path)):
        if not os.path.isfile(path):
            raise CheckpointError(f"There is no file {path}. For one on the Hub, pass the id and gguf_file apart.")
        return GgufCheckpoint(path.absolute().parent, path.name, revision, token, **options)
    return Checkpoint(source, revision, token, trust_remote_code, **options)


def _starts_as_gguf(path: Path) -> bool:
    """Ollama names its files by their digests."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False
