"""The recurrences of Mamba-1, Mamba-2 and gated delta nets, in float32.

A program keeps some columns of one request's state in registers from the first row to the last. The target slot may be
the source slot, so all its threads have read before any writes. Segments of more than `longest` rows are left to a
provider.
"""

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton.common import Segments, block_for, cdiv, dense_rows, load_rows, load_slots, only_if

ANY_LENGTH = 2**31 - 1
WIDEST_CHUNKED_KEY = 256


@triton.jit(do_not_specialize=["longest"])
def _selective_scan(
    x, step, write, read, out, states, segments, rates,
    x_stride, step_stride, write_stride, read_stride, state_stride, channels, size, longest,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    first_row, length, _ = load_rows(segments, tl.program_id(0))
    if length > longest:
        return
    source, target = load_slots(segments, tl.program_id(0))
    columns, cells = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, SIZE)
    places = cells[:, None] * channels + columns[None, :]
    inside = (cells < size)[:, None] & (columns < channels)[None, :]
    rate = tl.load(rates + places, inside, 0.0)
    state = tl.load(states + source * state_stride + places, only_if(inside, source >= 0), 0.0)
    for token in tl.range(0, length, num_stages=STAGES):
        row = first_row + token
        value = tl.load(x + row * x_stride + columns, columns < channels, 0.0).to(tl.float32)
        time = tl.load(step + row * step_stride + columns, columns < channels, 0.0).to(tl.float32)
        written = tl.load(write + row * write_stride + cells, cells < size, 0.0).to(tl.float32)
        wanted = tl.load(read + row * read_stride + cells, cells < size, 0.0).to(tl.float32)
        state = tl.exp(time[None, :] * rate) * state + written[:, None] * (time * value)[None, :]
        tl.store(out + row * channels + columns, tl.sum(wanted[:, None] * state, 0), columns < channels)
    tl.debug_barrier()
    tl.store(states + target * state_stride + places, state, inside)


def selective_scan(op: ops.SelectiveScan, *inputs: Tensor, longest: int = ANY_LENGTH) -> Tensor:
    (size, channels), step = op.rate.shape, Segments.of(op.states.batch, *inputs)
    rows = [dense_rows(x, width) for x, width in zip(inputs, (channels, channels, size, size), strict=True)]
    out = rows[0].new_empty(rows[0].shape)
    # A prompt is a long chain of small steps: many programs of one warp, which load ahead and never wait on another.
    block, warps, stages = (128, 4, 1) if step.single == step.total else (32, 1, 4)
    _selective_scan[step.total, cdiv(channels, block)](
        *rows, out, op.states.data, step.table, op.rate, *(x.stride(0) for x in rows), op.states.data.stride(0),
        channels, size, longest, block_for(size), block, stages, num_warps=warps,
    )  # fmt: skip
    return out


@triton.jit
def _exact(a, b):
    """Three passes through the tensor cores keep the precision of float32."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _invert(lower, CHUNK: tl.constexpr):
    """The inverse of the identity plus the part of `lower` below the diagonal, by blocks that double in size."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse, size = tl.where(i == j, 1.0, tl.where((i == j + 1) & (i % 2 == 1), -lower, 0.0)), 2
    while size < CHUNK:
        corners = tl.where((i // size == j // size + 1) & (i // size % 2 == 1), lower, 0.0)
        inverse -= _exact(_exact(inverse, corners), inverse)
        size *= 2
    return inverse


@triton.jit
def _advance_chunk(state, value, query, key, decay, strength, CHUNK: tl.constexpr):
    """The state after CHUNK rows, and their outputs, from matrix products."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    # What is left at row i of the state before the chunk, and of what row j wrote.
    of_state = tl.cumprod(decay, 0)[:, None]
    of_row = tl.where(i >= j, tl.cumprod(tl.where(i > j, decay[:, None], 1.0), 0), 0.0)
    if strength is not None:  # what a row writes depends on what the rows before it wrote
        overlap = strength[:, None] * of_row * _exact(key, tl.trans(key))
        value = _exact(_invert(overlap, CHUNK), strength[:, None] * (value - of_state * _exact(key, state)))
    out = of_state * _exact(query, state) + _exact(of_row * _exact(query, tl.trans(key)), value)
    at_end = tl.sum(tl.where(i == CHUNK - 1, of_row, 0.0), 0)[:, None]
    return tl.sum(tl.where(i == CHUNK - 1, of_state, 0.0)) * state + _exact(tl.trans(key), at_end * value), out


@triton.jit(do_not_specialize=["decay_stride", "strength_stride", "group", "shortest", "longest"])
def _matrix_scan(
    values, queries, keys, decays, strengths, out, states, segments,
    value_stride, query_stride, key_stride, decay_stride, strength_stride, state_stride, group, shortest, longest,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DECAY_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    first_row, length, _ = load_rows(segments, tl.program_id(0))
    if (length < shortest) | (length > longest):
        return
    source, target = load_slots(segments, tl.program_id(0))
    head, out_stride = tl.program_id(1), tl.num_programs(1) * VALUE_DIM
    cells, columns = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    in_key, in_value = cells < KEY_DIM, columns < VALUE_DIM
    key_at, value_at = head // group * KEY_DIM + cells, head * VALUE_DIM + columns
    places, inside = (
        (head * KEY_DIM + cells)[:, None] * VALUE_DIM + columns[None, :],
        in_key[:, None] & in_value[None, :],
    )
    state = tl.load(states + source * state_stride + places, only_if(inside, source >= 0), 0.0)

    for token in range(0, length, CHUNK):
        if CHUNK == 1:
            row = first_row + token
            value = tl.load(values + row * value_stride + value_at, in_value, 0.0).to(tl.float32)
            query = tl.load(queries + row * query_stride + key_at, in_key, 0.0).to(tl.float32)[:, None]
            key = tl.load(keys + row * key_stride + key_at, in_key, 0.0).to(tl.float32)[:, None]
            decay = tl.load(decays + row * decay_stride + head * DECAY_DIM + cells % DECAY_DIM).to(tl.float32)
            state *= decay[:, None]
            if strengths is not None:
                strength = tl.load(strengths + row * strength_stride + head).to(tl.float32)
                value = strength * (value - tl.sum(key * state, 0))
            state += key * value[None, :]
            tl.store(out + row * out_stride + value_at, tl.sum(query * state, 0), in_value)
        else:
            tokens = token + tl.arange(0, CHUNK)
            rows, present = first_row + tokens, tokens < length
            of_keys, of_values = present[:, None] & in_key[None, :], present[:, None] & in_value[None, :]
            value = tl.load(values + rows[:, None] * value_stride + value_at[None, :], of_values, 0.0).to(tl.float32)
            query = tl.load(queries + rows[:, None] * query_stride + key_at[None, :], of_keys, 0.0).to(tl.float32)
            key = tl.load(keys + rows[:, None] * key_stride + key_at[None, :], of_keys, 0.0).to(tl.float32)
            decay = tl.load(decays + rows * decay_stride + head, present, 1.0).to(tl.float32)
            if strengths is None:
                state, result = _advance_chunk(state, value, query, key, decay, None, CHUNK)
            else:
                strength = tl.load(strengths + rows * strength_stride + head, present, 0.0).to(tl.float32)
                state, result = _advance_chunk(state, value, query, key, decay, strength, CHUNK)
            tl.store(out + rows[:, None] * out_stride + value_at[None, :], result, of_values)
    tl.debug_barrier()
    tl.store(states + target * state_stride + places, state, inside)


def matrix_scan(op: ops.MatrixScan, *inputs: Tensor, longest: int = ANY_LENGTH) -> Tensor:
    step, (values, queries, keys, decay, *rest) = Segments.of(op.states.batch, *inputs), inputs
    (heads, value_dim), (key_heads, key_dim) = values.shape[1:], keys.shape[1:]
    decay_dim = 1 if decay.shape[2] == 1 else key_dim
    values, decay = dense_rows(values, heads - heads % key_heads, value_dim), dense_rows(decay, heads, decay_dim)
    queries, keys = dense_rows(queries, key_heads, key_dim), dense_rows(keys, key_heads, key_dim)
    strength, out = dense_rows(rest[0], heads) if rest else None, values.new_empty(values.shape)
    rows, block = (values, queries, keys, decay, strength), block_for(value_dim, 16, 32)

    def scan(shortest: int, longest: int, chunk: int) -> None:
        _matrix_scan[step.total, heads, cdiv(value_dim, block)](
            *rows, out, op.states.data, step.table, *(0 if x is None else x.stride(0) for x in rows),
            op.states.data.stride(0), heads // key_heads, shortest, longest,
            key_dim, value_dim, decay_dim, block_for(key_dim, 16), block, chunk, num_stages=1,
        )  # fmt: skip

    if decay_dim > 1 or key_dim > WIDEST_CHUNKED_KEY:
        scan(1, longest, 1)
        return out
    if step.single:
        scan(1, 1, 1)
    if step.single < step.total:
        scan(2, longest, 32 if key_dim <= 128 else 16)
    return out
