"""Finds what the user has done to a live model between calls.

PyTorch has no sign of a write through `.data` or NumPy, or under `inference_mode`, so tensors are known by content.
"""

import collections
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class _Content(NamedTuple):
    place: int | None  # a recording on a GPU holds the address
    layout: tuple
    content: int | None  # a checksum, or for the engine's own weights a version; None if it is not known


@dataclass
class Changes:
    """How a model differs from what its watch knows."""

    paths: set[str]
    snapshot: Snapshot  # of the model as it is now, with its tensors' contents
    contents: dict[str, Any]
    only_values: bool = False  # the same tensors hold other numbers, and nothing else differs
    moved: bool = False  # some of those are at another address

    @property
    def tensors(self) -> list[Tensor]:
        """If only values differ."""
        return [self.snapshot.tensors[path] for path in self.paths]


class ModelWatch:
    """Tells whether a model has changed since this was made, or since its last changes were accepted."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._snapshot = model, Snapshot(model)
        self._backends: dict[torch.device, Backend] = {}
        self._contents = self._contents_of(self._snapshot)
        self._bookkeeping: set[str] = set()
        self.excused: set[str] = set()  # the paths that have changed, and were excusable
        self.updates = 0  # how often changes have been accepted
        self._outdated = False  # the model changed while it was being read

    @property
    def has_foreign_code(self) -> bool:
        """From outside the frameworks and the ecosystem."""
        return not self._snapshot.origins.isdisjoint((Origin.USER, Origin.INSTALLED))

    @property
    def has_users_code(self) -> bool:
        return Origin.USER in self._snapshot.origins

    @property
    def has_engine_weights(self) -> bool:
        return bool(self._snapshot.engine_weights)

    @property
    def has_bookkeeping(self) -> bool:
        return bool(self._bookkeeping)

    @property
    def tensors(self) -> list[Tensor]:
        return list(filter(has_memory, self._snapshot.tensors.values()))

    def settle(self, run: Callable[[], Any]) -> None:
        """After a build. What `run` alters is the model's own bookkeeping, such as a list of its outputs.

        Any other change came during the build, which may hold either value. If parameters change while it runs,
        another thread is training, and nothing is taken for bookkeeping.
        """
        if self._differences(()).paths:
            before = ModelWatch(self._model)
            run()
            paths, tensors = before._differences(()).paths, before._snapshot.tensors
            self._bookkeeping = set() if any(type(tensors.get(path)) is nn.Parameter for path in paths) else paths
            self._outdated |= bool(self._differences(self._bookkeeping).paths)

    def changes(self, excusable: Collection[str] = ()) -> Changes | None:
        """`excusable` are paths whose changes reach the engine in another way."""
        if self._outdated:
            return Changes(set(), self._snapshot, self._contents)
        found = self._differences(self._bookkeeping | self.excused)
        if excused := {each for each in excusable if any(f"{path}.".startswith(f"{each}.") for path in found.paths)}:
            self.excused |= excused
            found = self._differences(self._bookkeeping | self.excused)
        return found if found.paths else None

    def accept(self, changes: Changes) -> None:
        """Once the new values have been copied. A tensor that was written meanwhile counts as changed again."""
        now = self._contents_of(changes.snapshot, changes.paths)
        unsure = {path: now[path]._replace(content=None) for path in now if now[path] != changes.contents[path]}
        self._snapshot, self._contents = changes.snapshot, changes.contents | unsure
        self.updates += 1

    def _differences(self, skipped: Collection[str]) -> Changes:
        old = self._snapshot
        new = old if old.is_intact() else Snapshot(self._model, skipped)
        contents = self._contents_of(new)
        facts = set() if new is old else _differing(old.facts, new.facts)
        beneath = tuple(f"{path}." for path in skipped)
        paths = {path for path in _differing(self._contents, contents) | facts if not f"{path}.".startswith(beneath)}
        grown = tuple(path.removesuffix("keys") for path in skipped if path.endswith(".keys"))
        paths = {path for path in paths if path in old.facts or not path.startswith(grown)}
        if not paths:
            self._snapshot, self._contents = new, contents
        if not (paths.isdisjoint(facts) and new.tensors.keys() >= paths):
            return Changes(paths, new, contents)
        pairs = [(self._contents[path], contents[path]) for path in paths]
        same_layout = all(now.layout == before.layout and now.content is not None for before, now in pairs)
        return Changes(paths, new, contents, same_layout, any(now.place != before.place for before, now in pairs))

    def _contents_of(self, snapshot: Snapshot, only: Collection[str] | None = None) -> dict[str, Any]:
        """Of the snapshot's arrays and tensors, or `only` of some tensors."""
        contents: dict[str, Any] = {} if only else {path: array_content(x) for path, x in snapshot.arrays.items()}
        to_read: dict[torch.device, dict[str, Tensor]] = collections.defaultdict(dict)
        with torch_compat.DisableTorchFunction():
            for path in only or snapshot.tensors:
                if not has_memory(tensor := snapshot.tensors[path]):
                    contents[path] = _Content(None, (tensor.dtype,), None)
                    continue
                if tensor.layout is not torch.strided:
                    tensor, place = tensor.to_dense(), None
                else:
                    place = tensor.data_ptr()
                version = None
                if id(tensor) in snapshot.engine_weights:
                    version = 0 if tensor.is_inference() else version_of(tensor)
                elif holds_its_elements(tensor):  # the alias keeps the memory, should another thread replace it
                    to_read[tensor.device][path] = tensor.detach()
                contents[path] = _Content(place, (tensor.dtype, tensor.device, tensor.shape, tensor.stride()), version)
            for device, tensors in to_read.items():
                if device not in self._backends:
                    self._backends[device] = choose_backend("auto", device)
                for path, checksum in zip(tensors, self._backends[device].checksums([*tensors.values()]), strict=True):
                    contents[path] = _Content(*contents[path][:2], checksum)
        return contents


def array_content(array: np.ndarray) -> tuple:
    return array.dtype, array.shape, zlib.crc32(array.tobytes())


def _differing(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return set() if old == new else {path for path in old | new if old.get(path, ...) != new.get(path, ...)}
