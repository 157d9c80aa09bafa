"""Short marks by which ranks see that they were given different weights."""

import functools
import hashlib
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from regraft.adapter.checkpoint.tensor_files import file_digests, reading
from regraft.adapter.lora.files import LoraFile
from regraft.adapter.rewrite.twin import is_plain
from regraft.kernels.reference.checksum import checksums


def _of_tensors(tensors: Iterable[Tensor], label: str = "") -> bytes:
    digest = hashlib.blake2b(label.encode(), digest_size=8)
    for tensor in tensors:
        digest.update(checksums([tensor.detach().contiguous()])[0].to_bytes(4))
    return digest.digest()


def weights_digest(model: Any, skipped: Iterable[str] = ()) -> bytes:
    skipped = set(skipped)
    kept = (tensor for name, tensor in model.named_parameters() if is_plain(tensor) and name not in skipped)
    return _of_tensors(kept, type(model).__name__)


def adapter_digest(adapter: LoraFile) -> bytes:
    parts = (part for each in (*adapter.factors.values(), *adapter.saved.values()) for part in each.values())
    return _of_tensors(part.tensor for part in sorted(parts, key=lambda part: part.key))


class CheckpointFiles:
    """The files from which a rank has read its part. Ranks that do so may have no tensor in common to compare.

    Attributes:
        identity: The same for ranks that have read the very same files, whose content then need not be read again.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self.identity = _short([socket.gethostname().encode(), *map(_identity, paths)])

    @functools.cached_property
    def digest(self) -> bytes:
        return _short(file_digests(self._paths))


def _short(parts: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=8).digest()


def _identity(path: Path) -> bytes:
    with reading(path):
        status = path.stat()
    return repr((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)).encode()
