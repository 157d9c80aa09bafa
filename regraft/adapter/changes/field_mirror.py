"""Keeps the fields of a twin's modules equal to the user's, while hooks run on one side and `forward` on the other."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from regraft.adapter.changes.snapshot import UNWATCHED_FIELDS
from regraft.kernels.addresses import addresses

Field = tuple[str, str]  # the names of a module and of its field
NOT_MIRRORED = UNWATCHED_FIELDS | {"config", "forward"}  # a twin has its own


class FieldMirror:
    """One direction. It is asked around every hook, so it finds what was set without a loop in Python."""

    def __init__(self, pairs: Mapping[str, tuple[Any, Any]]) -> None:
        self._fields = {name: (vars(origin), vars(target)) for name, (origin, target) in pairs.items()}
        self._origins = [origin for origin, _ in self._fields.values()]
        self._addresses = addresses(self._origins)
        self._names, self._values = self._present_names(), self._present_values()

    def copy(self) -> list[Field]:
        """Copies, and returns, the fields that were set since the last time."""
        if (held := addresses(self._origins)) == self._addresses:
            return []
        self._addresses, values = held, self._present_values()
        if len(values) == len(self._values):
            changed = list(itertools.compress(self._names, map(operator.is_not, values, self._values)))
        else:
            before, self._names = dict(zip(self._names, self._values, strict=True)), self._present_names()
            now = zip(self._names, values, strict=False)
            changed = [field for field, value in now if before.get(field, before) is not value]
        self._values = values
        return [field for field in changed if field[1] not in NOT_MIRRORED and self.copy_one(*field)]

    def copy_one(self, module: str, field: str) -> bool:
        """Returns whether the two differed."""
        origin, target = self._fields[module]
        if field not in origin or target.get(field, target) is origin[field]:
            return False
        target[field] = origin[field]
        return True

    def _present_names(self) -> list[Field]:
        return [(name, field) for name, (origin, _) in self._fields.items() for field in origin]

    def _present_values(self) -> list:
        return list(itertools.chain.from_iterable(map(dict.values, self._origins)))
