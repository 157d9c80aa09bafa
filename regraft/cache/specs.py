"""What each cached call of a model stores. The specs are learnt from a probe, and matched to calls by their order."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.kernels.batch import Batch
from regraft.kernels.operations import MaskSpec, Pages, RowLayout, row_elements


@dataclass(frozen=True)
class PagedSpec:
    """What one attention call caches for each token."""

    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    mask_spec: MaskSpec
    rows: RowLayout | None = None

    @property
    def stores_values(self) -> bool:
        return self.value_dim > 0 and not (self.rows and self.rows.values_in_keys)

    def page_elements(self, page_size: int, backend: Backend) -> int:
        if self.rows is None:
            return backend.page_elements(page_size, self.heads, self.key_dim, self.value_dim)
        width = self.key_dim + self.value_dim * self.stores_values
        return -(-page_size // self.rows.ratio) * self.heads * row_elements(width, self.dtype)

    def pages(self, data: Tensor, page_size: int, batch: Batch, group: int) -> Pages:
        return Pages(data, page_size, self.heads, self.key_dim, self.value_dim, batch, group, self.rows)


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
