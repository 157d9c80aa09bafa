"""Attention on ordinary tensors, for models that run with no engine."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from regraft import torch_compat
from regraft.kernels import choose_backend
from regraft.kernels.backend import FLOAT_DTYPES
from regraft.kernels.operations import Scoring
from regraft.kernels.reference import attention as reference

_backend_on = functools.cache(functools.partial(choose_backend, "auto"))


def plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring, causal: bool, dropout: float
) -> Tensor:
    """See `Backend.plain_attention`. Whatever the kernels cannot take part in goes through PyTorch."""
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        mask = mask.to(queries.dtype)
    if dropout:
        weights = functional.dropout(reference.attention_weights(queries, keys, mask, scoring, causal), dropout)
        return (weights.to(values.dtype) @ reference.repeat_heads(values, queries)).transpose(1, 2).contiguous()
    tensors = (tensor for tensor in (queries, keys, values, mask, scoring.sinks) if tensor is not None)
    is_native = keys.dtype in FLOAT_DTYPES and not _is_faster_in_torch(queries, keys, values, scoring)
    if is_native and not is_transformed() and all(map(_is_bare_memory, tensors)):
        return _backend_on(queries.device).plain_attention(queries, keys, values, mask, scoring, causal)
    return reference.plain_attention(queries, keys, values, mask, scoring, causal)


def is_transformed() -> bool:
    """Whether a compiler, a tracer or a transform such as vmap needs to see every operation."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch_compat.are_functorch_transforms_active()


def _is_faster_in_torch(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> bool:
    """The native kernel first lays out the keys, which one float32 query cannot repay if sdpa has a fused form."""
    is_fused = not scoring.softcap and scoring.sinks is None and keys.shape[3] == values.shape[3]
    return is_fused and queries.shape[2] == 1 and queries.dtype == keys.dtype == torch.float32


def _is_bare_memory(tensor: Tensor) -> bool:
    """Whether a kernel may read it through a pointer, unseen by autograd."""
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return type(tensor) in (Tensor, nn.Parameter) and not needs_gradient and tensor.numel() > 0
