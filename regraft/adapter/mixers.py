"""Recurrent mixers on a packed row.

transformers writes its mixers around a few module-level functions. A mixer keeps its own `forward`, with those names
bound to the functions here. A mixer that uses its cache in any other way runs whole, once for each request.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from regraft.adapter import recurrences
from regraft.adapter.media.layers import by_name
from regraft.adapter.rewrite.rebinding import with_globals
from regraft.adapter.rewrite.twin import names_used, override, own_code
from regraft.layers import recurrent
from regraft.layers.own_mixer import OwnMixer


def _convolution(
    conv: nn.Conv1d, x: Tensor, cache: None, layer_idx: int, activation: str | None = None, **kwargs: Any
) -> Tensor:
    """x [1, channels, tokens]"""
    out = recurrent.convolve(x[0].T, conv.weight[:, 0], conv.bias)
    return (ACT2FN[activation](out) if activation else out).T[None]


def _selective_scan(
    x: Tensor,
    time_step: Tensor,
    rate: Tensor,
    write: Tensor,
    read: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor | None,
    **kwargs: Any,
) -> Tensor:
    """x, time_step and z [1, channels, tokens], write and read [1, size, tokens]"""
    rows, steps = x[0].T.float(), recurrent.time_steps(time_step[0].T, delta_bias)
    out = recurrent.selective_scan(rows, steps, rate, write[0].T, read[0].T) + rows * D.float()
    return (out * functional.silu(z[0].T.float())).to(x.dtype).T[None]


def _mamba(
    mixer: Any, x: Tensor, time_step: Tensor, write: Tensor, read: Tensor, gate: Tensor, cache: None, **kwargs: Any
) -> Tensor:
    rate = -torch.exp(mixer.A_log.float())
    return _selective_scan(x, time_step, rate, write.mT, read.mT, mixer.D, gate, mixer.dt_proj.bias)


def _mamba2(
    mixer: Any, x: Tensor, write: Tensor, read: Tensor, time_step: Tensor, cache: None, **kwargs: Any
) -> Tensor:
    """All are [1, tokens, width]."""
    heads = x[0].float().unflatten(1, (mixer.num_heads, mixer.head_dim))
    steps = recurrent.time_steps(time_step[0], mixer.dt_bias).clamp(*mixer.time_step_limit)[..., None]
    decay = torch.exp(steps * -torch.exp(mixer.A_log.float())[:, None])
    queries, keys = (each[0].unflatten(1, (mixer.n_groups, -1)) for each in (read, write))
    out = recurrent.matrix_scan(heads * steps, queries, keys, decay) + heads * mixer.D.float()[:, None]
    return out.flatten(1)[None].to(x.dtype)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool, **kwargs: Any
) -> tuple[Tensor, None]:
    """query, key and value [1, tokens, heads, dim]; the log of the decay, g, is for each head or each key channel."""
    prepare = recurrent.unit_length if use_qk_l2norm_in_kernel else Tensor.float
    queries, keys = prepare(query[0]) * query.shape[-1] ** -0.5, prepare(key[0])
    decay = g[0].float().exp().reshape(*value.shape[1:3], -1)
    return recurrent.matrix_scan(value[0], queries, keys, decay, beta[0])[None].to(query.dtype), None


SCANS: dict[str, Callable] = {
    "mamba_scan_forward": _mamba,
    "mamba_selective_scan": _selective_scan,
    "mamba2_scan_forward": _mamba2,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "rwkv_linear_attention": recurrences.weighted_values,
}
FUNCTIONS: dict[str, Callable] = {"causal_conv1d_forward": _convolution, **SCANS}
_STATE_METHODS = {"get_conv_state", "update_conv_state", "get_recurrent_state", "get_linear_cache"}


def runs_on_kernels(module: nn.Module) -> bool:
    names = names_used(module)
    return bool(names & SCANS.keys() or (names & FUNCTIONS.keys() and not names & _STATE_METHODS))


def _on_kernels(original: Callable) -> Callable:
    return with_globals(original, FUNCTIONS)


def _by_request(original: Callable) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.own_mixer(original.__get__(self), by_name(self, args, kwargs))

    return forward


def adapt_mixers(model: nn.Module, called: Collection[str]) -> list[str]:
    """Returns a description of each mixer that was changed. `called` names the modules that a forward pass runs."""
    changed, whole = [], list[str]()
    for name, module in model.named_modules():
        if runs_on_kernels(module):
            override(module, "forward", _on_kernels)
            changed.append(f"{type(module).__name__} on kernels")
        elif names_used(module) & _STATE_METHODS and "cache" in inspect.signature(own_code(module)).parameters:
            vars(module)["own_mixer"] = OwnMixer()
            override(module, "forward", _by_request)
            changed.append(f"{type(module).__name__} by request")
            whole.append(f"{name}.")
    others = sorted(name for name in called if not name.startswith(tuple(whole)))
    return changed + recurrences.adapt_recurrences(model, others)
