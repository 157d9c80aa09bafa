"""Attention on ordinary tensors, for models that run with no engine."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels import choose_backend
from regraft.kernels.backend import FLOAT_DTYPES
from regraft.kernels.operations import Scoring
from regraft.kernels.reference import attention as reference

_backend_on = functools.cache(functools.partial(choose_backend, "auto"))


def plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring, causal: bool, dropout: float
) -> Tensor:
    """See `Backend.plain_attention`. Whatever the kernels cannot take part in goes through PyTorch."""
    if dropout:
        weights = functional.dropout(reference.attention_weights(queries, keys, mask, scoring, causal), dropout)
        return (weights.to(values.dtype) @ reference.repeat_heads(values, queries)).transpose(1, 2).contiguous()
    tensors = [tensor for tensor in (queries, keys, values, mask, scoring.sinks) if tensor is not None]
    if _is_traced(tensors) or keys.dtype not in FLOAT_DTYPES:
        return reference.plain_attention(queries, keys, values, mask, scoring, causal)
    return _backend_on(queries.device).plain_attention(queries, keys, values, mask, scoring, causal)


def _is_traced(tensors: list[Tensor]) -> bool:
    """Whether autograd, a compiler or a transform needs to see the operations."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return True
    return any(type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()) for x in tensors)
