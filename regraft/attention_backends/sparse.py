"""What indexers keep in the paged cache, and their choice of keys. Every tensor has one row per token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.cache.specs import PagedSpec
from regraft.cache.step import Step
from regraft.kernels.operations import CacheWrite, MaskSpec, Pages, RowLayout
from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent


@dataclass(frozen=True)
class Selection:
    """What a model has computed for its next attention call, in the place of a mask."""

    chosen: Tensor | None = None  # [tokens, 1 or key heads, count]; None is all
    block: int = 1  # the entries that each of those numbers stands for
    compressed: Pages | None = None  # the choice is from these, and the call's own keys are seen as its mask says
    key_bias: Tensor | None = None  # [tokens, key heads]: added to every score of the token's key


def _written(rows: Tensor, value_dim: int, mask_spec: MaskSpec, ratio: int) -> Pages:
    step = Step.current()
    pages = step.next_pages(
        PagedSpec(1, rows.shape[1], value_dim, step.dtype, mask_spec, RowLayout(ratio, value_dim > 0))
    )
    step.backend.run(CacheWrite(pages), rows[:, None])
    return pages


def store_keys(keys: Tensor, ratio: int = 1, as_values: bool = False) -> Pages:
    """keys [tokens, dim], of which only those that end a run of `ratio` tokens are kept."""
    return _written(keys, keys.shape[1] * as_values, MaskSpec(), ratio)


def recent_rows(rows: Tensor, count: int) -> Tensor:
    """[tokens, width] -> [tokens, count, width]: the rows up to each token's own, with zeros before position 0."""
    return Step.current().backend.run(ReadRecent(_written(rows, 0, MaskSpec(window=count), 1), count), rows)


def choose(keys: Pages, queries: Tensor, *inputs: Tensor, **settings: Any) -> Tensor:
    """See `ChooseKeys`. Indexers widen their queries from the cache's dtype, so narrowing them loses nothing."""
    return Step.current().backend.run(ChooseKeys(keys, **settings), queries.to(keys.data.dtype), *inputs)


def equal_weights(queries: Tensor) -> Tensor:
    return queries.new_ones(queries.shape[:2], dtype=torch.float32)
