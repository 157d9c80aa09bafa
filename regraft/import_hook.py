"""Imports one module as soon as another has been imported."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(leader: str, follower: str) -> None:
    if leader in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(leader, follower))


class _Watcher:
    """Lets the other finders find the leader, and gives it a loader that goes on to the follower."""

    def __init__(self, leader: str, follower: str) -> None:
        self._leader, self._follower, self._is_asking = leader, follower, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._leader or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._follower)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, own: Any, follower: str) -> None:
        self._own, self._follower = own, follower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._own  # type: ignore[union-attr]
        self._own.exec_module(module)
        importlib.import_module(self._follower)
