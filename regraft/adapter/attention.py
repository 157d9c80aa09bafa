"""The attention function that models call inside the engine, and the plan that it follows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from regraft.adapter.check.probe import Probe, SeenAttention, use_eager_attention
from regraft.adapter.computed.indexers import adapt_indexers, chooses_keys
from regraft.adapter.computed.relative import adapt_relative_weights
from regraft.adapter.computed.stand_ins import PastTokens
from regraft.adapter.lora.modules import is_adapted
from regraft.adapter.rewrite.twin import names_used, override
from regraft.attention_backends.latent import Latent
from regraft.attention_backends.paged import AttentionCall, Biases
from regraft.cache.step import Step
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.kernels.operations import RowLayout, Scoring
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
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, dim] -> [1, tokens, heads, value_dim]"""
    step = Step.current()
    if attention_mask is not None and attention_mask.numel():
        raise UnsupportedModelError(f"{type(module).__name__} is given a mask that the model built itself")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    scoring = Scoring(scale, float(softcap or 0), float_parameter(s_aux))
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    call, table, token_bias = step.next_call, None, None
    if position_bias is not None and not call.mask_spec.cross:  # there the probe saw zeros
        if position_bias.ndim == 2:  # from `adapt_biases`
            table = float_parameter(position_bias)
        else:  # from `adapt_relative_weights`
            token_bias = position_bias[0].transpose(0, 1)
    biases = Biases(table, float_parameter(alibi_slopes), token_bias, None if sinks is None else sinks[0, :, :, 0].T)
    return call.attend(step, queries, keys, values, scoring, biases)[None], None


def plan_calls(seen: Sequence[SeenAttention], backend: Backend) -> list[AttentionCall]:
    """What each attention call that a probe saw must do on the cache, in float32 as in the probe."""
    calls, stored = [], list[tuple[tuple, Sequence[Tensor]]]()
    for call in seen:
        latent = _latent(call, backend)
        in_keys = bool(latent) or call.values_are_keys
        rows = RowLayout(values_in_keys=in_keys) if in_keys or call.chooses else None
        own = (call.mask_spec, rows), call.latent_inputs if latent and call.latent_inputs else (call.keys, call.values)
        same = (number for number, earlier in enumerate(stored) if _is_the_same(earlier, own))
        calls.append(AttentionCall(call.mask_spec, torch.float32, next(same, None), latent, rows, call.chooses))
        stored.append(own)
    return calls


def _is_the_same(first: tuple[tuple, Sequence[Tensor]], second: tuple[tuple, Sequence[Tensor]]) -> bool:
    """Of how two calls store their keys and values, and the tensors that they store."""
    return first[0] == second[0] and all(map(Tensor.is_set_to, first[1], second[1]))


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

    def get_query_offset(self, layer_idx: int = 0) -> PastTokens:
        return PastTokens()

    def get_mask_sizes(self, length: int, layer_idx: int = 0) -> tuple[int, int]:
        return length, 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _with_row_offsets(original: Callable) -> Callable:
    return lambda self, *args, **kwargs: original(self, *args, **kwargs | {"cache": _RowOffsets()})


def adapt_attention(model: nn.Module, probe: Probe, calls: Sequence[AttentionCall]) -> set[str]:
    """Returns the names of the modules that no longer give what the model's own give."""
    changed = set(adapt_relative_weights(model))
    for name in probe.within_tokens:
        use_eager_attention(model.get_submodule(name))
    for name, call in {seen.name: call for seen, call in zip(probe.attention, calls, strict=True)}.items():
        module = model.get_submodule(name)
        if chooses_keys(module):
            changed.update(f"{name}.{inner}" for inner in adapt_indexers(module))
        if call.latent:
            override(module, "expand_kv", _keep_latent)
        if names_used(module) & {"get_seq_length", "get_query_offset"}:
            override(module, "forward", _with_row_offsets)
    return changed


AttentionInterface.register(NAME, paged_attention)
