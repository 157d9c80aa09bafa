"""Convolutions and scans over the running step's requests. Every tensor has one row per token.

The scans' arithmetic around the recurrence is done here in float32, where a recorded step can fuse it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from regraft.cache.step import Step
from regraft.kernels.operations import Convolution, MatrixScan, SelectiveScan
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


def time_steps(raw: Tensor, bias: Tensor | None) -> Tensor:
    return functional.softplus(raw.float() if bias is None else raw.float() + bias.float())


def unit_length(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
