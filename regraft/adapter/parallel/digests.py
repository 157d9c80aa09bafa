"""Short marks by which ranks see that they were given different weights."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from regraft.adapter.lora_files import LoraFile
from regraft.adapter.tensor_files import reading
from regraft.adapter.twin import is_plain
from regraft.kernels.reference.checksum import checksums

_SAMPLES = 16  # the least of each file
_PLACES, _PLACE_BYTES = 1024, 64  # in all files of a checkpoint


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


def files_digest(paths: Sequence[Path]) -> bytes:
    """Ranks that each read their own part of a checkpoint may have no tensor in common. This rests on samples."""
    digest, places = hashlib.blake2b(digest_size=8), max(_PLACES // len(paths), _SAMPLES)
    for path in paths:
        with reading(path), path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            for place in range(places):
                file.seek(size * place // places)
                digest.update(file.read(_PLACE_BYTES))
    return digest.digest()
