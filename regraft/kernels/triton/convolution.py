"""The causal convolution in front of a recurrent mixer."""

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton import common
from regraft.kernels.triton.common import FIELDS, block_for, cdiv, find_tile, load_rows, load_slots, only_if


@triton.jit
def _history(rows, row_stride, state, channels, at, wanted, remembered, TAPS: tl.constexpr):
    """The inputs at offsets `at` from the segment's first row. Negative ones are in the state."""
    at = at.to(tl.int64)[:, None]
    recent = tl.load(rows[None, :] + at * row_stride, wanted & (at >= 0), 0.0).to(tl.float32)
    return recent + tl.load(state[None, :] + (at + TAPS - 1) * channels, only_if(wanted & (at < 0), remembered), 0.0)


@triton.jit(do_not_specialize=["count"])
def _convolve(
    x, out, states, segments, weight, bias, row_stride, state_stride, count, channels,
    TAPS: tl.constexpr, SINGLE: tl.constexpr, ROWS: tl.constexpr, KEPT: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    if SINGLE:
        segment, first = tl.program_id(0), tl.zeros((), tl.int32)
    else:
        segment, first = find_tile(segments, FIELDS, count, tl.program_id(0), 1, ROWS)
    first_row, length, _ = load_rows(segments, segment)
    if first >= length:
        return
    source, target = load_slots(segments, segment)
    at, columns = first + tl.arange(0, ROWS), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    inside = columns < channels
    wanted = (at < length)[:, None] & inside[None, :]
    rows, state = x + first_row * row_stride + columns, states + source * state_stride + columns

    total = tl.zeros((ROWS, CHANNELS), tl.float32) + tl.load(bias + columns, inside)[None, :]
    for tap in tl.static_range(TAPS):
        inputs = _history(rows, row_stride, state, channels, at + tap - (TAPS - 1), wanted, source >= 0, TAPS)
        total += inputs * tl.load(weight + tap * channels + columns, inside)[None, :]
    tl.store(out + (first_row + at)[:, None] * channels + columns[None, :], total, wanted)

    # The target may be the source. Only a segment's first tile reaches into the state, so that one replaces it.
    if first == 0:
        kept = tl.arange(0, KEPT)
        keeps = (kept < TAPS - 1)[:, None] & inside[None, :]
        last = _history(rows, row_stride, state, channels, length - (TAPS - 1) + kept, keeps, source >= 0, TAPS)
        tl.debug_barrier()
        tl.store(states + target * state_stride + kept[:, None] * channels + columns[None, :], last, keeps)


def convolution(op: ops.Convolution, x: Tensor) -> Tensor:
    (taps, channels), step = op.weight.shape, common.Segments.of(op.states.batch, x)
    x, out, single = common.dense_rows(x, channels), x.new_empty(x.shape), step.all_single
    rows, block = (1, 512) if single else (block_for(taps, 16), 128)
    _convolve[step.total if single else len(x) // rows + step.total, cdiv(channels, block)](
        x, out, op.states.data, step.table, op.weight, op.bias, x.stride(0), op.states.data.stride(0),
        step.total, channels, taps, single, rows, block_for(taps - 1), block,
    )  # fmt: skip
    return out
