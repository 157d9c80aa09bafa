"""The recurrences of Mamba-1, Mamba-2 and gated delta nets, in float32.

A program carries some columns of one request's state from the first row to the last. The target slot may be the
source slot, so all its threads have read before any writes. Segments of more than `longest` rows are left to another
kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton.common import Segments, block_for, cdiv, dense_rows, load_rows, load_slots, only_if

ANY_LENGTH = 2**31 - 1
CHUNK = 32  # rows of a prompt that a matrix scan takes at once


@triton.jit(do_not_specialize=["longest"])
def _selective_scan(
    x, step, write, read, out, states, segments, rates,
    x_stride, step_stride, write_stride, read_stride, state_stride, channels, size, longest,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    first_row, length, _ = load_rows(segments, tl.program_id(0))
    if (length == 0) | (length > longest):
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
    block, warps, stages = (128, 4, 1) if step.all_single else (32, 1, 4)
    _selective_scan[step.total, cdiv(channels, block)](
        *rows, out, op.states.data, step.table, op.rate, *(x.stride(0) for x in rows), op.states.data.stride(0),
        channels, size, longest, block_for(size), block, stages, num_warps=warps,
    )  # fmt: skip
    return out


@triton.jit
def _exact(a, b, total=None):
    """Three passes through the tensor cores keep the precision of float32."""
    return tl.dot(a, b, total, input_precision="tf32x3")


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
def _load_block(rows, present, columns, width):
    inside = present[:, None] & (columns < width)[None, :]
    return tl.load(rows[:, None] + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def _match(
    rows, key_rows, present, state_at, remembered, columns, key_dim, value_dim,
    VALUES: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The products of a chunk's queries, or of its keys, with the state and with its keys."""
    with_state, with_keys = tl.zeros((CHUNK, VALUES), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for block in range(0, key_dim, KEYS):
        cells = block + tl.arange(0, KEYS)
        x = _load_block(rows, present, cells, key_dim)
        state = _load_block(state_at + cells * value_dim, cells < remembered, columns, value_dim)
        with_state = _exact(x, state, with_state)
        with_keys = _exact(x, tl.trans(_load_block(key_rows, present, cells, key_dim)), with_keys)
    return with_state, with_keys


@triton.jit(do_not_specialize=["decay_stride", "strength_stride", "group", "longest"])
def _scan_by_chunks(
    values, queries, keys, decays, strengths, out, states, segments,
    value_stride, query_stride, key_stride, decay_stride, strength_stride, state_stride, group, longest,
    key_dim, value_dim, VALUES: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """CHUNK rows at a time, as matrix products. Their operands fill the registers, so the state stays in its slot."""
    first_row, length, _ = load_rows(segments, tl.program_id(0))
    if (length <= 1) | (length > longest):
        return
    source, target = load_slots(segments, tl.program_id(0))
    head, columns = tl.program_id(1), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    states += head * key_dim * value_dim
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]

    for first in range(0, length, CHUNK):
        tokens = first + tl.arange(0, CHUNK)
        rows, present = first_row + tokens, tokens < length
        query_rows = queries + rows * query_stride + head // group * key_dim
        key_rows = keys + rows * key_stride + head // group * key_dim
        before, remembered = states + source * state_stride, tl.where(source >= 0, key_dim, 0)

        # What is left at row i of the state before the chunk, and of what row j wrote.
        decay = tl.load(decays + rows * decay_stride + head, present, 1.0).to(tl.float32)
        of_state = tl.cumprod(decay, 0)[:, None]
        of_row = tl.where(i >= j, tl.cumprod(tl.where(i > j, decay[:, None], 1.0), 0), 0.0)
        written = _load_block(values + rows * value_stride + head * value_dim, present, columns, value_dim)
        if strengths is not None:  # what a row writes depends on what the rows before it wrote
            key_state, key_key = _match(
                key_rows, key_rows, present, before, remembered, columns, key_dim, value_dim, VALUES, KEYS, CHUNK
            )
            strength = tl.load(strengths + rows * strength_stride + head, present, 0.0).to(tl.float32)[:, None]
            written = _exact(_invert(strength * of_row * key_key, CHUNK), strength * (written - of_state * key_state))
        # Only now: held through the inversion, the queries' products would not fit in the registers.
        query_state, query_key = _match(
            query_rows, key_rows, present, before, remembered, columns, key_dim, value_dim, VALUES, KEYS, CHUNK
        )
        places = (rows * tl.num_programs(1) + head)[:, None] * value_dim + columns[None, :]
        result = _exact(of_row * query_key, written, of_state * query_state)
        tl.store(out + places, result, present[:, None] & (columns < value_dim)[None, :])

        written *= tl.sum(tl.where(i == CHUNK - 1, of_row, 0.0), 0)[:, None]
        kept = tl.sum(tl.where(i == CHUNK - 1, of_state, 0.0))
        for block in range(0, key_dim, KEYS):
            cells = block + tl.arange(0, KEYS)
            state = _load_block(before + cells * value_dim, cells < remembered, columns, value_dim)
            state = _exact(tl.trans(_load_block(key_rows, present, cells, key_dim)), written, kept * state)
            tl.debug_barrier()
            inside = (cells < key_dim)[:, None] & (columns < value_dim)[None, :]
            tl.store(states + target * state_stride + cells[:, None] * value_dim + columns[None, :], state, inside)
        tl.debug_barrier()
        source = target


@triton.jit(do_not_specialize=["decay_stride", "strength_stride", "group", "longest"])
def _scan_by_rows(
    values, queries, keys, decays, strengths, out, states, segments,
    value_stride, query_stride, key_stride, decay_stride, strength_stride, state_stride, group, longest,
    key_dim, value_dim, VALUES: tl.constexpr, KEYS: tl.constexpr, DECAY_DIM: tl.constexpr,
):  # fmt: skip
    first_row, length, _ = load_rows(segments, tl.program_id(0))
    if (length == 0) | (length > longest):
        return
    source, target = load_slots(segments, tl.program_id(0))
    head, cells, columns = tl.program_id(1), tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    in_key, in_value = cells < key_dim, columns < value_dim
    key_at, value_at = head // group * key_dim + cells, head * value_dim + columns
    places, inside = (
        (head * key_dim + cells)[:, None] * value_dim + columns[None, :],
        in_key[:, None] & in_value[None, :],
    )
    state = tl.load(states + source * state_stride + places, only_if(inside, source >= 0), 0.0)
    for token in range(0, length):
        row = first_row + token
        value = tl.load(values + row * value_stride + value_at, in_value, 0.0).to(tl.float32)
        query = tl.load(queries + row * query_stride + key_at, in_key, 0.0).to(tl.float32)[:, None]
        key = tl.load(keys + row * key_stride + key_at, in_key, 0.0).to(tl.float32)[:, None]
        state *= tl.load(decays + row * decay_stride + head * DECAY_DIM + cells % DECAY_DIM).to(tl.float32)[:, None]
        if strengths is not None:
            value = tl.load(strengths + row * strength_stride + head).to(tl.float32) * (value - tl.sum(key * state, 0))
        state += key * value[None, :]
        tl.store(out + row * tl.num_programs(1) * value_dim + value_at, tl.sum(query * state, 0), in_value)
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
    grid, strides = (step.total, heads, cdiv(value_dim, block)), [0 if x is None else x.stride(0) for x in rows]
    shared = *rows, out, op.states.data, step.table, *strides, op.states.data.stride(0), heads // key_heads
    chunked = decay_dim == 1 and not step.all_single
    if chunked:
        _scan_by_chunks[grid](*shared, longest, key_dim, value_dim, block, 32, CHUNK, num_stages=1)
    if step.has_single or not chunked:
        sizes = key_dim, value_dim, block, block_for(key_dim), decay_dim
        _scan_by_rows[grid](*shared, 1 if chunked else longest, *sizes, num_stages=1)
    return out
