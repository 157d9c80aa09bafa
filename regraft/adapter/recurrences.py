"""The recurrences of RWKV, xLSTM, RecurrentGemma and Qwen4's n-grams on a packed row, as convolutions and scans."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from regraft.adapter import compat
from regraft.adapter.rewrite.twin import override
from regraft.cache.step import Step
from regraft.layers import recurrent


def weighted_values(decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
    """RWKV-4: each channel's mean of the values so far, weighted by `exp(key)`. Both are [1, tokens, channels]."""
    keys, values = key[0].float(), value[0].float()
    # A request's state starts as zeros, which must not count as an earlier key.
    is_first = Step.current().positions[:, None] == 0
    fading = torch.where(is_first, -1e30, -decay.float().exp())
    peak, earlier_peak = recurrent.running_peak(keys, fading)
    earlier_peak = torch.where(is_first, -1e30, earlier_peak)
    weights, kept = (keys - peak).exp(), earlier_peak + fading - peak
    sums = recurrent.linear_scan(torch.cat([weights * values, weights], 1), torch.cat([kept, kept], 1))
    total, count = recurrent.previous(sums).chunk(2, 1)
    top = torch.maximum(earlier_peak, keys + bonus.float())
    past, own = (earlier_peak - top).exp(), (keys + bonus.float() - top).exp()
    return ((past * total + own * values) / (past * count + own)).to(key.dtype)[None], None


def _matrix_lstm(original: Callable) -> Callable:
    def forward(self: Any, query: Tensor, key: Tensor, value: Tensor, igate: Tensor, fgate: Tensor, **_: Any) -> Any:
        """All are [1, heads, tokens, ...]."""
        queries, keys, values, inputs, forgets = (
            x[0].transpose(0, 1).float() for x in (query, key, value, igate, fgate)
        )
        fading = -functional.softplus(-forgets)
        peak, earlier_peak = recurrent.running_peak(inputs, fading)
        # The normaliser is the state of one more column, whose value is always 1.
        written = functional.pad(values, (0, 1), value=1.0) * (inputs - peak).exp()[..., None]
        decay = (earlier_peak + fading - peak).exp()[..., None]
        out = recurrent.matrix_scan(written, queries * queries.shape[-1] ** -0.5, keys, decay)
        out = out[..., :-1] / (torch.maximum(out[..., -1].abs(), (-peak).exp()) + self.config.eps)[..., None]
        return out.to(query.dtype).transpose(0, 1)[None], None

    return forward


def _gated_scan(original: Callable) -> Callable:
    def scan(self: Any, hidden_states: Tensor, recurrent_gate: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        """Both are [1, tokens, channels]. A request's state starts as zeros, so it needs no reset."""
        out = recurrent.linear_scan(hidden_states[0], recurrent_gate[0].float().log())
        return out.to(hidden_states.dtype)[None], None

    return scan


class _PlainProducts(TorchFunctionMode):
    """A recording packs the weights of `bmm`, and has no rule for `baddbmm`."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[0] + torch.bmm(*args[1:]) if func is torch.baddbmm and not kwargs else func(*args, **kwargs or {})


def _with_plain_products(original: Callable) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _PlainProducts():
            return original(self, *args, **kwargs)

    return forward


def _shifted(original: Callable) -> Callable:
    return lambda self, x: recurrent.previous(x[0])[None]


def _convolved(original: Callable) -> Callable:
    """Of what a padded convolution gives, its caller keeps as many columns as there are tokens."""
    return lambda self, x: recurrent.convolve(x[0].T, self.weight[:, 0], self.bias).T[None]


def _dilated(original: Callable) -> Callable:
    def convolve(self: Any, x: Tensor, cache: None, **kwargs: Any) -> Tensor:
        """x [1, tokens, channels]. The taps are spread out, with zeros between them."""
        (dilation,), taps = self.conv1d.dilation, self.conv1d.weight.mT
        spread = functional.pad(taps, (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
        return functional.silu(recurrent.convolve(x[0], spread, self.conv1d.bias))[None]

    return convolve


def _is_causal_convolution(module: nn.Module) -> bool:
    if type(module) is not nn.Conv1d or not module.groups == module.in_channels == module.out_channels:
        return False
    settings = module.padding, module.stride, module.dilation, module.padding_mode
    return module.kernel_size[0] > 1 and settings == ((module.kernel_size[0] - 1,), (1,), (1,), "zeros")


def adapt_recurrences(model: nn.Module, called: Collection[str]) -> list[str]:
    """Changes those of the `called` modules that reach back to earlier tokens. Returns a description of each."""
    changed = []
    for module in map(model.get_submodule, called):
        if type(module) is nn.ZeroPad2d and tuple(module.padding) == (0, 0, 1, -1):
            override(module, "forward", _shifted)
        elif _is_causal_convolution(module):
            override(module, "forward", _convolved)
        elif hasattr(module, compat.short_conv.name):
            override(module, compat.short_conv.name, _dilated)
        elif hasattr(module, compat.rnn_scan.name):
            override(module, compat.rnn_scan.name, _gated_scan)
            override(module, "forward", _with_plain_products)
        elif hasattr(module, "chunkwise_kernel_fn"):
            override(module, "forward", _matrix_lstm)
            config: Any = module.config
            config.max_inference_chunksize = sys.maxsize  # the scheduler cuts prompts, and a step must stay whole
        else:
            continue
        changed.append(f"{type(module).__name__} on kernels")
    return changed
