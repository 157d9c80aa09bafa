"""The attention function that models call inside the engine, and the plan that it follows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from regraft.adapter.check.probe import SeenAttention
from regraft.adapter.lora.modules import is_adapted
from regraft.adapter.rewrite.twin import names_used, override
from regraft.attention_backends.latent import Latent
from regraft.attention_backends.paged import AttentionCall
from regraft.cache.step import Step
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.kernels.operations import Scoring
from regraft.parallel_linear import ParallelLinear
from regraft.parallel_linear.packed_tensor import float_parameter

NAME = "regraft_paged"  # no mask function has this name, so models build no masks


def paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, dim] -> [1, tokens, heads, value_dim]"""
    step = Step.current()
    if attention_mask is not None:
        raise UnsupportedModelError(f"{type(module).__name__} is given a mask that the model built itself")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    scoring = Scoring(scale, float(softcap or 0), float_parameter(s_aux))
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    call = step.calls[len(step.attention_pages)]
    # It is a table from `adapt_biases`, or else the zeros that the probe saw in cross-attention.
    bias = None if call.mask_spec.cross else float_parameter(position_bias)
    return call.attend(step, queries, keys, values, scoring, bias, float_parameter(alibi_slopes))[None], None


def plan_calls(seen: Sequence[SeenAttention], backend: Backend) -> list[AttentionCall]:
    """What each attention call that a probe saw must do on the cache, in float32 as in the probe."""
    calls = []
    for index, call in enumerate(seen):
        same = (number for number, earlier in enumerate(seen[:index]) if _reads_the_same(earlier, call))
        calls.append(AttentionCall(call.mask_spec, torch.float32, next(same, None), _latent(call, backend)))
    return calls


def _reads_the_same(first: SeenAttention, second: SeenAttention) -> bool:
    same_tensors = first.keys.is_set_to(second.keys) and first.values.is_set_to(second.values)
    return same_tensors and first.mask_spec == second.mask_spec


def _latent(call: SeenAttention, backend: Backend) -> Latent | None:
    projection = getattr(call.module, "kv_b_proj", None)
    if call.latent_inputs is None or not isinstance(projection, ParallelLinear) or projection.bias is not None:
        return None
    if is_adapted(projection):  # its matrices differ from row to row
        return None
    _, heads, _, value_dim = call.values.shape
    return Latent(backend, projection.operation.weight, heads, value_dim)


def unexpanded(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotary], -1), latent


def _keep_latent(original: Callable) -> Callable:
    return lambda self, latent, rotary: unexpanded(latent, rotary)


class _RowOffsets:
    """Stands in for a cache, for code that takes a token's position to be its row plus the length of the cache."""

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        positions = Step.current().positions
        return positions - torch.arange(len(positions), device=positions.device)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _with_row_offsets(original: Callable) -> Callable:
    return lambda self, *args, **kwargs: original(self, *args, **kwargs | {"cache": _RowOffsets()})


def adapt_attention(model: nn.Module, names: Sequence[str], calls: Sequence[AttentionCall]) -> None:
    for name, call in dict(zip(names, calls, strict=True)).items():
        module = model.get_submodule(name)
        if call.latent:
            override(module, "expand_kv", _keep_latent)
        if "get_seq_length" in names_used(module):
            override(module, "forward", _with_row_offsets)


AttentionInterface.register(NAME, paged_attention)
