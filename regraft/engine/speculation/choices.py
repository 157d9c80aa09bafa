"""What a user can pass as `speculation`, besides "ngram"."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Source:
    """Where a proposer's weights come from. Each engine has its own copy, which keeps them from build to build."""

    _kept: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def once(self, kind: Hashable, read: Callable[[], _T]) -> _T:
        """What `read` gave before, so that the files are not needed again, unless the model is of a new `kind`."""
        if kind not in self._kept:
            self._kept.clear()
            self._kept[kind] = read()
        return self._kept[kind]


@dataclass(frozen=True, eq=False)
class Draft(Source):
    """A smaller model with the same tokenizer proposes tokens: a Hub id, a folder or a live transformers model."""

    model: Any


@dataclass(frozen=True)
class Medusa(Source):
    """Medusa heads propose tokens: a Hub id or a folder that holds `medusa_lm_head.safetensors` or `.pt`."""

    path: str | os.PathLike
