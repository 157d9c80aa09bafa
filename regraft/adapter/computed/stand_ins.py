"""What an indexer's code gets in the place of a cache, its keys and their scores. None of them has a row per token.

They only note the queries and each head's weight, so that one kernel can score the keys and choose. A positive factor
for all keys changes no choice, and is dropped. The self-check shows any code that means something else.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from regraft.attention_backends import sparse
from regraft.cache.step import Step
from regraft.errors import UnsupportedModelError
from regraft.kernels.operations import Pages


@dataclass(frozen=True)
class Scores:
    """Stands for the cached keys, and once it has queries, for their products with those."""

    keys: Pages
    queries: Tensor | None = None  # [tokens, heads, dim]
    weights: Tensor | None = None  # [tokens, heads]

    def _unchanged(self, *args: Any, **kwargs: Any) -> Self:
        return self

    float = transpose = unsqueeze = squeeze = relu = sum = _unchanged

    def __mul__(self, factor: Any) -> Self:
        if isinstance(factor, Tensor):
            return replace(self, weights=factor[0].flatten(1))
        if not factor > 0:
            raise UnsupportedModelError(f"an indexer multiplies its scores by {factor}")
        return self

    def __truediv__(self, divisor: Any) -> Self:
        return self * (1 / divisor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> "Scores":
        if func is functional.relu:
            return args[0]
        if func is not torch.matmul or not isinstance(args[0], Tensor):
            raise UnsupportedModelError(f"an indexer scores its keys with {func.__name__}")
        left, scores = args
        return replace(scores, queries=left[0]) if scores.queries is None else scores * left

    def best(self, count: int, tail: bool = False) -> Tensor:
        assert self.queries is not None
        weights = sparse.equal_weights(self.queries) if self.weights is None else self.weights
        return sparse.choose(self.keys, self.queries, weights, count=count, tail=tail)


class IndexerCache:
    """Keeps no unfinished group: each token finds the rows of the group that it would end in the paged cache."""

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> None:
        return None

    def update_compressed_states(self, keys: Tensor, *args: Any, group_size: int = 1, **kwargs: Any) -> Scores:
        return Scores(sparse.store_keys(keys[0], group_size))


class Compressed(Exception):
    """Leaves a compressor's code once it has its keys, before it builds a mask. Holds their pages."""


class CompressorCache(IndexerCache):
    def update_compressed_states(self, keys: Tensor, *args: Any, group_size: int = 1, **kwargs: Any) -> Scores:
        raise Compressed(sparse.store_keys(keys[0], group_size, as_values=True))


@dataclass(frozen=True)
class PastTokens:
    """Stands for the count of tokens before the step, or of groups. Adding the rows' numbers gives each row's own."""

    group_size: int = 1

    def __getitem__(self, index: Any) -> Self:
        return self

    def __floordiv__(self, group_size: int) -> "PastTokens":
        return PastTokens(group_size)

    def __add__(self, row_numbers: Tensor) -> Tensor:
        return ((Step.current().positions + 1) // self.group_size - 1)[None]

    def __radd__(self, row_numbers: Tensor) -> Tensor:
        return (self + row_numbers)[0]
