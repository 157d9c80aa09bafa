"""Attention on the paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.attention_backends.latent import Latent
from regraft.cache.specs import PagedSpec
from regraft.cache.step import Step
from regraft.kernels.operations import CacheWrite, MaskSpec, PagedAttention, Pages, Scoring


@dataclass(frozen=True)
class AttentionCall:
    """What a probe learnt about one of the attention calls in a forward pass."""

    mask_spec: MaskSpec
    dtype: torch.dtype
    shares_with: int | None = None  # an earlier call that was given the same keys and values
    latent: Latent | None = None

    def store(self, step: Step, keys: Tensor, values: Tensor) -> Pages:
        """keys and values: [tokens, heads, dim]"""
        if self.shares_with is not None:
            return step.attention_pages[self.shares_with]
        pages = step.next_pages(PagedSpec(keys.shape[1], keys.shape[2], values.shape[2], self.dtype, self.mask_spec))
        if self.mask_spec.cross == step.writes_sources:
            step.backend.run(CacheWrite(pages), keys, values)
        return pages

    def attend(
        self,
        step: Step,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scoring: Scoring,
        bias: Tensor | None = None,
        slopes: Tensor | None = None,
    ) -> Tensor:
        """All are [tokens, heads, dim]. Cross-attention's keys and values count only in the pass that writes them."""
        pages = self.store(step, keys, values)
        step.attention_pages.append(pages)
        if step.writes_sources:
            return queries.new_zeros(*queries.shape[:2], values.shape[2])
        if self.latent:
            queries = self.latent.absorb(step.backend, queries)
        ahead = () if step.ahead is None else (step.ahead,)
        out = step.backend.run(PagedAttention(pages, scoring, self.mask_spec, bias, slopes), queries, *ahead)
        return self.latent.expand(step.backend, out) if self.latent else out
