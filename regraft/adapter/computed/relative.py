"""Weights that each token computes for earlier ones, by their distance: attention's bias, or a convolution's."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter.rewrite.rebinding import with_globals
from regraft.adapter.rewrite.twin import names_used, override, own_code
from regraft.attention_backends.sparse import recent_rows


def _is_relative_bias(module: nn.Module) -> bool:
    if "rel_extent" not in names_used(module):
        return False
    return not {"relative_distance", "key_positions"}.isdisjoint(inspect.signature(own_code(module)).parameters)


def has_relative_bias(attention: nn.Module) -> bool:
    return any(map(_is_relative_bias, attention.children()))


def _by_distance(original: Callable) -> Callable:
    """The bias [1, heads, tokens, keys] is for distances from 0 to the extent. All further keys share the last."""
    takes_distances = "relative_distance" in inspect.signature(original).parameters

    def forward(self: Any, states: Tensor, _: Tensor, last: Tensor) -> Tensor:
        tokens, distances = states.shape[1], torch.arange(self.rel_extent + 1, device=states.device)
        if takes_distances:
            return original(self, states, distances.expand(tokens, -1), last)
        return original(self, states, distances.new_zeros(tokens), -distances)

    return forward


def _on_recent_rows(original: Callable) -> Callable:
    """The model's own convolution gets each token as a sequence of its own, after the tokens that it needs."""
    own = inspect.unwrap(inspect.unwrap(original).__globals__["dynamic_causal_conv1d_fn"])

    def convolve(x: Tensor, static: Tensor, dynamic: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return own(recent_rows(x[0], dynamic.shape[-1]).mT, static, dynamic.transpose(0, 1)).transpose(0, 1)

    return with_globals(original, {"dynamic_causal_conv1d_forward": convolve})


def adapt_relative_weights(model: nn.Module) -> list[str]:
    """Returns the names of the modules that no longer give what the model's own give."""
    changed = []
    for name, module in model.named_modules():
        if "dynamic_causal_conv1d_forward" in names_used(module):
            override(module, "forward", _on_recent_rows)
        elif _is_relative_bias(module):
            override(module, "forward", _by_distance)
            changed.append(name)
    return changed
