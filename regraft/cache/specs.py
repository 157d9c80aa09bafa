"""What each cached call of a model stores. The specs are learnt from a probe, and matched to calls by their order."""

from dataclasses import dataclass, field

import torch

from regraft.kernels.operations import MaskSpec


@dataclass(frozen=True)
class PagedSpec:
    """What one attention call caches for each token."""

    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    mask_spec: MaskSpec


@dataclass(frozen=True)
class StateSpec:
    rows: int
    width: int


@dataclass
class CacheSpecs:
    """The specs of all cached calls of a model, in the order of the calls."""

    paged: list[PagedSpec] = field(default_factory=list)
    states: list[StateSpec] = field(default_factory=list)
    shared_groups: list[MaskSpec] | None = None  # of all stages of a pipeline, which one scheduler serves

    @property
    def groups(self) -> list[MaskSpec]:
        """Calls with the same mask need the same positions, so they share page numbers. A source's come last."""
        masks = dict.fromkeys(spec.mask_spec for spec in self.paged)
        return self.shared_groups or sorted(masks, key=lambda mask_spec: mask_spec.cross)
