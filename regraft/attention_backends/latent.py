"""Latent attention without expanding keys and values.

A head's key is `[key_matrix @ latent, rotary]` and its value `value_matrix @ latent`. Moving the first matrix to the
query and the second to the output leaves one shared head, with the key `[latent, rotary]` and the value `latent`.
"""

import torch
from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.kernels.derived import Derived
from regraft.kernels.operations import GroupedLinear, Weight


class Latent:
    """The two matrices of each head, cut from the weight [heads * (plain_dim + value_dim), latent] that expands."""

    def __init__(self, backend: Backend, weight: Weight, heads: int, value_dim: int) -> None:
        self.heads, self.plain_dim = heads, weight.columns // heads - value_dim

        def by_head() -> Tensor:
            return backend.unpack(weight)[0].unflatten(0, (heads, -1))

        recipes = (lambda: by_head()[:, :-value_dim].mT), (lambda: by_head()[:, -value_dim:])
        weights = [backend.pack(recipe()) for recipe in recipes]
        self._absorb, self._expand = map(GroupedLinear, weights)
        self.derived = [Derived(each, (id(weight),), recipe) for each, recipe in zip(weights, recipes, strict=True)]

    def absorb(self, backend: Backend, queries: Tensor) -> Tensor:
        absorbed = backend.run(self._absorb, queries[..., : self.plain_dim], self._head_ids(queries))
        return torch.cat([absorbed, queries[..., self.plain_dim :]], -1)

    def expand(self, backend: Backend, latents: Tensor) -> Tensor:
        return backend.run(self._expand, latents, self._head_ids(latents))

    def _head_ids(self, x: Tensor) -> Tensor:
        return torch.arange(self.heads, device=x.device).expand(len(x), -1)
