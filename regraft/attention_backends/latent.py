"""Latent attention without expanding keys and values.

A head's key is `[key_matrix @ latent, rotary]` and its value `value_matrix @ latent`. Moving the first matrix to the
query and the second to the output leaves one shared head, with the key `[latent, rotary]` and the value `latent`.
"""

import torch
from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.kernels.operations import GroupedLinear


class Latent:
    def __init__(self, backend: Backend, key_matrices: Tensor, value_matrices: Tensor) -> None:
        """Both are [heads, dim, latent]."""
        self.heads, self.plain_dim, self.width = key_matrices.shape
        self._absorb = GroupedLinear(backend.pack(key_matrices.mT))
        self._expand = GroupedLinear(backend.pack(value_matrices))

    def absorb(self, backend: Backend, queries: Tensor) -> Tensor:
        absorbed = backend.run(self._absorb, queries[..., : self.plain_dim], self._head_ids(queries))
        return torch.cat([absorbed, queries[..., self.plain_dim :]], -1)

    def expand(self, backend: Backend, latents: Tensor) -> Tensor:
        return backend.run(self._expand, latents, self._head_ids(latents))

    def _head_ids(self, x: Tensor) -> Tensor:
        return torch.arange(self.heads, device=x.device).expand(len(x), -1)
