"""What each cached call of a model stores. The specs are learnt from a probe, and matched to calls by their order."""

from dataclasses import dataclass, field

import torch

from regraft.kernels.operations import Reach


@dataclass(frozen=True)
class PagedSpec:
    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    reach: Reach


@dataclass(frozen=True)
class StateSpec:
    rows: int
    width: int


@dataclass
class CacheSpecs:
    paged: list[PagedSpec] = field(default_factory=list)
    states: list[StateSpec] = field(default_factory=list)

    @property
    def groups(self) -> list[Reach]:
        """Calls with the same reach need the same positions, so they share page numbers."""
        return list(dict.fromkeys(spec.reach for spec in self.paged))
