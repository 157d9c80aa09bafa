"""Convolutions and scans over the running step's requests. Every tensor has one row per token.

The scans' arithmetic around the recurrence is done here in float32, where a recorded step can fuse it.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from regraft.cache.step import Step
from regraft.kernels.operations import Convolution, EffectCallback, MatrixScan, SelectiveScan, States
from regraft.parallel_linear.packed_tensor import float_parameter


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [tokens, channels], weight [channels, taps]"""
    step, (channels, taps) = Step.current(), weight.shape
    bias = weight.new_zeros(channels) if bias is None else bias
    states = step.next_states(taps - 1, channels)
    return step.backend.run(Convolution(states, float_parameter(weight.T), float_parameter(bias)), x)


def selective_scan(x: Tensor, time_step: Tensor, rate: Tensor, write: Tensor, read: Tensor) -> Tensor:
    """Mamba-1. x and time_step [tokens, channels], rate [channels, size], write and read [tokens, size]"""
    step, (channels, size) = Step.current(), rate.shape
    operation = SelectiveScan(step.next_states(size, channels), float_parameter(rate.T))
    return step.backend.run(operation, x.float(), time_step, write, read)


def matrix_scan(values: Tensor, queries: Tensor, keys: Tensor, decay: Tensor, *strength: Tensor) -> Tensor:
    """See `MatrixScan`."""
    step, (_, heads, value_dim) = Step.current(), values.shape
    operation = MatrixScan(step.next_states(heads * keys.shape[2], value_dim))
    return step.backend.run(operation, values.float(), queries, keys, decay, *strength)


def previous(x: Tensor) -> Tensor:
    """x [tokens, channels] -> the row before each in its request, and zeros before the first."""
    return convolve(x, functional.pad(x.new_ones(x.shape[1], 1), (0, 1)), None)


def linear_scan(x: Tensor, log_decay: Tensor) -> Tensor:
    """The state, which is also the output, becomes `exp(log_decay) * state + x`. All are [tokens, channels]."""
    steps = (-log_decay).clamp(1e-12, 80)  # a selective scan multiplies its input by these
    ones = torch.ones_like(steps[:, :1])
    return selective_scan(x.float() / steps, steps, -steps.new_ones(x.shape[1], 1), ones, ones)


def running_peak(x: Tensor, fading: Tensor) -> tuple[Tensor, Tensor]:
    """The state becomes `max(state + fading, x)`. Returns it after and before each row; all are [tokens, channels].

    Sums of `exp(x)` that are kept relative to it neither overflow nor vanish.
    """
    step = Step.current()
    scan = functools.partial(running_max, step.next_states(1, x.shape[1]))
    peak = step.backend.run(EffectCallback("running maximum", scan), x, fading)
    return peak, previous(peak)


def running_max(states: States, x: Tensor, fading: Tensor) -> Tensor:
    out, width = torch.empty_like(x), x.shape[1]
    for segment in states.batch.segments:
        state = states.data[segment.source_slot, :width] if segment.source_slot >= 0 else x.new_zeros(width)
        for row in range(segment.first_row, segment.first_row + segment.length):
            state = torch.maximum(state + fading[row], x[row], out=out[row])
        states.data[segment.target_slot, :width] = state
    return out


def time_steps(raw: Tensor, bias: Tensor | None) -> Tensor:
    return functional.softplus(raw.float() if bias is None else raw.float() + bias.float())


def unit_length(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
