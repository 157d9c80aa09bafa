"""Tells whether a hook has changed anything that the forward pass reads. A recording would not follow that."""

from typing import Any

from torch import Tensor, nn

from regraft import torch_compat
from regraft.adapter.changes.contents import array_content, checksums, is_dense
from regraft.adapter.changes.snapshot import UNWATCHED_FIELDS, Snapshot
from regraft.parallel_linear import ParallelLinear, ReplicatedEmbedding
from regraft.torch_compat import buffers_of, parameters_of, schema_of, tree_leaves

_MOST_READ = 1 << 16  # elements; only `Writes` sees what is written to a larger tensor


def memory_of(tensor: Tensor) -> int:
    """The same for a tensor, its views and its `.data`."""
    return tensor.untyped_storage().data_ptr()


class Writes(torch_compat.WithoutDynamo):
    """Notes the memory that PyTorch's operators write to."""

    def __init__(self) -> None:
        super().__init__()
        self.memory: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if schema_of(func).is_mutable:
            targets = tree_leaves(kwargs.get("out", args[:1]))
            self.memory.update(memory_of(each) for each in targets if is_dense(each))
        return result


class _WhatCodeReads(Snapshot):
    """Leaves out the modules' own tables, which a `FieldMirror` follows, and the fields that no code mentions."""

    def _visit_module(self, path: str, module: nn.Module) -> None:
        fields = [item for item in vars(module).items() if item[0] not in UNWATCHED_FIELDS]
        self._follow(path, [("__class__", type(module)), *parameters_of(module).items(), *buffers_of(module).items()])
        for mentions in (self._by_any_code, self._by_users_code):
            self._queue.extend(mentions.offer(path, fields))


class HookGuard:
    """It is asked after every hook, so it does not read the matrices that the kernels hold."""

    def __init__(self, source: nn.Module, pairs: list[tuple[nn.Module, nn.Module]]) -> None:
        self._snapshot = _WhatCodeReads(source)
        on_kernels = (
            x for x, twin in pairs if isinstance(twin, ParallelLinear | ReplicatedEmbedding) or "grouped" in vars(twin)
        )
        matrices = {id(each) for module in on_kernels for each in module.parameters(recurse=False) if each.ndim > 1}
        self._tensors = [
            each for each in self._snapshot.tensors.values() if is_dense(each) and id(each) not in matrices
        ]
        self._small = [x for x in self._tensors if x.numel() <= _MOST_READ]
        self._places, self._contents = self._present_places(), self._present_contents()

    def is_read(self, field: str) -> bool:
        """Whether any code of the model mentions a field of this name."""
        return self._snapshot.mentions(field)

    def holds(self) -> bool:
        # A tensor that has moved may have no memory to read.
        same = self._snapshot.is_intact() and self._present_places() == self._places
        return same and self._present_contents() == self._contents

    def _present_places(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors))

    def _present_contents(self) -> list:
        return [*checksums(self._small), *map(array_content, self._snapshot.arrays.values())]
