"""Convolutions and scans, one request and one token at a time, in float32."""

from collections.abc import Callable

import torch
from torch import Tensor

from regraft.kernels import operations as ops


def _scan(
    states: ops.States, shape: tuple[int, ...], advance: Callable[[Tensor, int], tuple[Tensor, Tensor]]
) -> Tensor:
    """`advance(state, row)` returns the next state and the row's output."""
    outputs = []
    for segment in states.batch.segments:
        source = segment.source_slot
        state = states.data[source].view(shape) if source >= 0 else states.data.new_zeros(shape)
        for row in range(segment.first_row, segment.first_row + segment.length):
            state, output = advance(state, row)
            outputs.append(output)
        states.data[segment.target_slot] = state.flatten()
    return torch.stack(outputs)


def convolution(op: ops.Convolution, x: Tensor) -> Tensor:
    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        window = torch.cat([state, x[row : row + 1].float()])
        return window[1:], (window * op.weight).sum(0) + op.bias

    taps, channels = op.weight.shape
    return _scan(op.states, (taps - 1, channels), advance)


def selective_scan(op: ops.SelectiveScan, *inputs: Tensor) -> Tensor:
    x, step, write, read = (tensor.float() for tensor in inputs)

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = torch.exp(step[row] * op.rate) * state + torch.outer(write[row], step[row] * x[row])
        return state, read[row] @ state

    return _scan(op.states, op.rate.shape, advance)


def matrix_scan(op: ops.MatrixScan, *inputs: Tensor) -> Tensor:
    values, queries, keys, decay, *strength = (tensor.float() for tensor in inputs)
    _, heads, value_dim = values.shape
    queries, keys = (x.repeat_interleave(heads // x.shape[1], 1) for x in (queries, keys))

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state, key, written = state * decay[row, :, :, None], keys[row, :, :, None], values[row]
        if strength:
            written = strength[0][row, :, None] * (written - (key * state).sum(1))
        state = state + key * written[:, None]
        return state, (queries[row, :, :, None] * state).sum(1)

    return _scan(op.states, (heads, keys.shape[2], value_dim), advance)
