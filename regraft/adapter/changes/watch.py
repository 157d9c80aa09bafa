"""Finds what the user has done to a live model between calls.

PyTorch has no sign of a write through `.data` or NumPy, or under `inference_mode`, so tensors are known by content.
"""

import collections
import zlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regraft import torch_compat
from regraft.adapter.changes.origins import Origin
from regraft.adapter.changes.snapshot import Snapshot
from regraft.kernels import choose_backend
from regraft.kernels.backend import Backend
from regraft.kernels.reference.checksum import span
from regraft.torch_compat import version_of


def holds_its_elements(tensor: Tensor) -> bool:
    """FSDP and offloading tools free a tensor's memory and keep its shape. To read it then would end the process."""
    return tensor.storage_offset() * tensor.itemsize + span(tensor) <= tensor.untyped_storage().nbytes()


def has_memory(tensor: Tensor) -> bool:
    """False on the meta device, and for a subclass that only wraps other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or tensor.is_meta or nn.parameter.is_lazy(tensor))


class ModelWatch:
    """Tells whether a model has changed since this was made."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._snapshot = model, Snapshot(model)
        self._backends: dict[torch.device, Backend] = {}
        self._contents = self._contents_of(self._snapshot)
        self._bookkeeping: set[str] = set()
        self.excused: set[str] = set()  # the paths that have changed, and were excusable
        self._changed = False

    @property
    def has_foreign_code(self) -> bool:
        """From outside the frameworks and the ecosystem."""
        return not self._snapshot.origins.isdisjoint((Origin.USER, Origin.INSTALLED))

    @property
    def has_users_code(self) -> bool:
        return Origin.USER in self._snapshot.origins

    @property
    def tensors(self) -> list[Tensor]:
        return list(filter(has_memory, self._snapshot.tensors.values()))

    def settle(self, run: Callable[[], Any]) -> None:
        """After a build. What `run` alters is the model's own bookkeeping, such as a list of its outputs.

        Any other change came during the build, which may hold either value. If parameters change while it runs,
        another thread is training, and nothing is taken for bookkeeping.
        """
        if self._differences(()):
            before = ModelWatch(self._model)
            run()
            paths, tensors = before._differences(()), before._snapshot.tensors
            self._bookkeeping = set() if any(type(tensors.get(path)) is nn.Parameter for path in paths) else paths
            self._changed |= bool(self._differences(self._bookkeeping))

    def changed(self, excusable: Collection[str] = ()) -> bool:
        """`excusable` are paths whose changes reach the engine in another way."""
        if not self._changed and (paths := self._differences(self._bookkeeping | self.excused)):
            self.excused |= {each for each in excusable if any(f"{path}.".startswith(f"{each}.") for path in paths)}
            self._changed = not self.excused or bool(self._differences(self._bookkeeping | self.excused))
        return self._changed

    def _differences(self, skipped: Collection[str]) -> set[str]:
        old = self._snapshot
        new = old if old.is_intact() else Snapshot(self._model, skipped)
        contents = self._contents_of(new)
        paths = _differing(self._contents, contents) | (set() if new is old else _differing(old.facts, new.facts))
        beneath = tuple(f"{path}." for path in skipped)
        paths = {path for path in paths if not f"{path}.".startswith(beneath)}
        grown = tuple(path.removesuffix("keys") for path in skipped if path.endswith(".keys"))
        paths = {path for path in paths if path in old.facts or not path.startswith(grown)}
        if not paths:
            self._snapshot, self._contents = new, contents
        return paths

    def _contents_of(self, snapshot: Snapshot) -> dict[str, Any]:
        contents: dict[str, Any] = {path: _array_content(array) for path, array in snapshot.arrays.items()}
        to_read: dict[torch.device, dict[str, Tensor]] = collections.defaultdict(dict)
        with torch_compat.DisableTorchFunction():
            for path, tensor in snapshot.tensors.items():
                if not has_memory(tensor):
                    contents[path] = tensor.dtype
                    continue
                if tensor.layout is not torch.strided:
                    tensor, place = tensor.to_dense(), None
                else:  # a recording on a GPU holds the address
                    place = tensor.data_ptr()
                contents[path] = place, tensor.dtype, tensor.shape, tensor.stride()
                if id(tensor) in snapshot.engine_weights:
                    contents[path] += (0 if tensor.is_inference() else version_of(tensor),)
                elif holds_its_elements(tensor):  # the alias keeps the memory, should another thread replace it
                    to_read[tensor.device][path] = tensor.detach()
            for device, tensors in to_read.items():
                if device not in self._backends:
                    self._backends[device] = choose_backend("auto", device)
                for path, checksum in zip(tensors, self._backends[device].checksums([*tensors.values()]), strict=True):
                    contents[path] += (checksum,)
        return contents


def _array_content(array: np.ndarray) -> tuple:
    return array.dtype, array.shape, zlib.crc32(array.tobytes())


def _differing(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return set() if old == new else {path for path in old | new if old.get(path, ...) != new.get(path, ...)}
