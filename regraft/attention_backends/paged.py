"""Attention on the paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from regraft.attention_backends.latent import Latent
from regraft.attention_backends.sparse import Selection
from regraft.cache.specs import PagedSpec
from regraft.cache.step import Step
from regraft.errors import UnsupportedModelError
from regraft.kernels.operations import CacheWrite, MaskSpec, Operation, PagedAttention, Pages, RowLayout, Scoring
from regraft.kernels.sparse_operations import SparseAttention


@dataclass(frozen=True)
class Biases:
    """What is added to the scores of a call. See `PagedAttention`."""

    table: Tensor | None = None
    slopes: Tensor | None = None
    token_bias: Tensor | None = None
    token_sinks: Tensor | None = None


@dataclass(frozen=True)
class AttentionCall:
    """What a probe learnt about one of the attention calls in a forward pass."""

    mask_spec: MaskSpec
    dtype: torch.dtype
    shares_with: int | None = None  # an earlier call that was given the same keys and values
    latent: Latent | None = None
    rows: RowLayout | None = None
    chooses: bool = False  # whether the step has a `Selection` for it
    narrow_dtype: torch.dtype | None = None  # of its pages, in the place of `dtype`

    def store(self, step: Step, keys: Tensor, values: Tensor) -> Pages:
        """keys and values: [tokens, heads, dim]"""
        if self.shares_with is not None:
            return step.attention_pages[self.shares_with]
        dtype, rows = self.narrow_dtype or self.dtype, self.rows or (RowLayout() if self.narrow_dtype else None)
        spec = PagedSpec(keys.shape[1], keys.shape[2], values.shape[2], dtype, self.mask_spec, rows)
        pages = step.next_pages(spec)
        if self.mask_spec.cross == step.writes_sources:
            step.backend.run(CacheWrite(pages), keys, *[values] * spec.stores_values)
        return pages

    def attend(
        self, step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, biases: Biases
    ) -> Tensor:
        """All are [tokens, heads, dim]. Cross-attention's keys and values count only in the pass that writes them."""
        selection, step.selection = step.selection or Selection(), None
        if self.latent:
            queries = self.latent.absorb(step.backend, queries)
        if selection.key_bias is not None:  # it is one more dimension of the product
            keys = torch.cat([keys, (selection.key_bias / scoring.scale).to(keys.dtype)[..., None]], -1)
            queries = functional.pad(queries, (0, 1), value=1.0)
        pages = self.store(step, keys, values)
        step.attention_pages.append(pages)
        if step.writes_sources:
            return queries.new_zeros(*queries.shape[:2], values.shape[2])
        given = {"ahead": step.ahead, "bias": biases.token_bias, "sinks": biases.token_sinks}
        extras = {name: tensor for name, tensor in given.items() if tensor is not None}
        operation: Operation = PagedAttention(
            pages, scoring, self.mask_spec, biases.table, biases.slopes, tuple(extras)
        )
        if selection.compressed or selection.chosen is not None:
            if extras or biases.table is not None or biases.slopes is not None:
                raise UnsupportedModelError("its attention has both a choice of keys, and a bias or later keys")
            operation = self._sparse(pages, scoring, selection)
            extras = {} if selection.chosen is None else {"chosen": selection.chosen}
        out = step.backend.run(operation, queries, *extras.values())
        return self.latent.expand(step.backend, out) if self.latent else out

    def _sparse(self, pages: Pages, scoring: Scoring, selection: Selection) -> SparseAttention:
        window = self.mask_spec.window
        if self.mask_spec != MaskSpec(window) or bool(window) != bool(selection.compressed) or not self.chooses:
            raise UnsupportedModelError("its attention chooses keys under a mask that the kernels do not know")
        return SparseAttention(
            selection.compressed or pages, scoring, selection.block, pages if window else None, window
        )
