"""The settings of a GGUF file's architecture, with a record of which have been used."""

import math
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.checkpoint.gguf.reader import FLOATS, GgufFile
from regraft.adapter.checkpoint.stored import values_of
from regraft.errors import CheckpointError, UnsupportedModelError


class Settings:
    """The values under `ARCHITECTURE.`, by the rest of their keys. `settings[key]` is one that the file must have."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.metadata["general.architecture"]
        prefix = f"{self.architecture}."
        self._values = {key[len(prefix) :]: value for key, value in file.metadata.items() if key.startswith(prefix)}
        self._unread = set(self._values)
        for key, value in self._values.items():
            if (isinstance(value, float) and not math.isfinite(value)) or (key == "rope.freq_base" and not value > 0):
                raise CheckpointError(f"{file.path} has {prefix}{key} = {value}. Download or convert it again.")

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise CheckpointError(f"{self.file.path} lacks {self.architecture}.{key}. Download or convert it again.")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def per_layer(self, key: str) -> list[Any]:
        return self[key] if isinstance(self[key], list) else [self[key]] * self["block_count"]

    def expect(self, key: str, *values: Any) -> None:
        """For a setting that transformers' class has no field for, and so only these values of."""
        if self.get(key, values[0]) not in values:
            raise self.refused(key)

    def refused(self, key: str) -> UnsupportedModelError:
        return self.file.unsupported(f"{self.architecture}.{key} = {self._values.get(key)!r}")

    def require_all_read(self) -> None:
        """A count, a scale or a cap of 0 is one that is not there."""
        for key in sorted(self._unread):
            if self._values[key] != 0 or self._values[key] is False:
                raise self.refused(key)

    def has(self, tensor: str) -> bool:
        """Whether any layer has a tensor such as "attn_q.bias"."""
        return any(name.endswith(f".{tensor}") for name in self.file.tensors)

    def take_vector(self, name: str) -> Tensor | None:
        """A tensor that holds what transformers has in the config."""
        if (tensor := self.file.tensors.pop(name, None)) is None:
            return None
        if tensor.type not in FLOATS or len(tensor.shape) != 1:
            raise self.file.unsupported(f"{name} as {tensor.type} {list(tensor.shape)}")
        return values_of(tensor.stored()).detach().to(torch.float32)
