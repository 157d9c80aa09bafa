"""Calls one of the user's hooks, and takes up whatever it does to the model."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from regraft.adapter.changes.contents import is_dense
from regraft.adapter.changes.field_mirror import Field, FieldMirror
from regraft.adapter.changes.hook_guard import HookGuard, Writes, memory_of
from regraft.adapter.changes.origins import Origin, origin
from regraft.adapter.changes.updates import Updates
from regraft.adapter.rewrite.twin import is_plain
from regraft.torch_compat import parameters_of


class PackedWeights:
    """A linear's weights on both sides. A pre-hook may write to the user's, as one that fakes quantisation does."""

    def __init__(self, name: str, owner: nn.Module, target: Any) -> None:
        self._name, self._owner, self._target = name, owner, target
        self._seen = self._checksums()

    def follow(self) -> list[Field]:
        """Returns the twin's field that has changed, if one has."""
        if (now := self._checksums()) == self._seen:
            return []
        self._seen = now
        self._target.take_weights(self._owner.weight, self._owner.bias)
        return [(self._name, "operation")]

    def _checksums(self) -> list[int]:
        return self._target.backend.checksums([each for each in parameters_of(self._owner).values() if is_plain(each)])


class HookCaller:
    """Calls hooks on the user's modules, with both sides seeing what the other has set."""

    def __init__(
        self,
        pairs: dict[str, tuple[nn.Module, nn.Module]],
        written: set[Field],
        guard: HookGuard | None,
        updates: Updates | None,
    ) -> None:
        configs = {
            f"{name}.config".lstrip("."): (module.config, target.config)
            for name, (module, target) in pairs.items()
            if isinstance(vars(module).get("config"), PreTrainedConfig)
        }
        self._written, self._guard, self._updates = written, guard, updates
        self.outward, self._root = FieldMirror(pairs | configs), pairs.get("")
        self.memory_written: set[int] = set()  # by hooks, since it was last cleared
        with_own_code = {
            name: (target, module)
            for name, (module, target) in pairs.items()
            if "forward" in vars(module) or origin(type(module)) is Origin.USER
        }
        self._inward = FieldMirror(with_own_code)
        self.changed_model = False  # in a way that a recording would miss

    @functools.cached_property
    def _tensors(self) -> dict[int, list[Tensor]]:
        """The model's, by their memory."""
        found = collections.defaultdict(list)
        for tensor in filter(is_dense, (*self._root[0].parameters(), *self._root[0].buffers()) if self._root else ()):
            found[memory_of(tensor)].append(tensor)
        return found

    def take_notes(self) -> None:
        """Those that the model's own code has made on the twin."""
        self._written.update(notes := self._inward.copy())
        self.changed_model |= bool(notes)

    def __call__(self, owner: nn.Module, weights: PackedWeights | None, hook: Callable, _: Any, *args: Any) -> Any:
        self.take_notes()
        training, owner.training = owner.training, False  # NEFTune's hook adds noise otherwise
        try:
            with Writes() as writes:
                result = hook(owner, *args)
        finally:
            owner.training = training
        self.memory_written |= writes.memory
        if tensors := [tensor for memory in writes.memory for tensor in self._tensors.get(memory, ())]:
            self.changed_model = True
            if self._updates:
                self._updates.follow(tensors)
        # Pruning and weight normalisation set their module's weight.
        fields, repacked = self.outward.copy(), weights.follow() if weights else []
        self._written.update(fields, repacked)
        if self._guard and not self.changed_model:
            is_read = any(self._guard.is_read(field) for _, field in fields)
            self.changed_model = is_read or bool(repacked) or not self._guard.holds()
        return result
