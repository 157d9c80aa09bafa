"""Writes keys and values to their pages, and can apply the rotary embedding on the way."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton.common import Segments, block_for, cdiv, dense_rows, find_entries, find_row, only_if
from regraft.kernels.triton.fused_operations import RotaryCacheWrite
from regraft.kernels.triton.overlap import early_start, take_turn

BLOCK = 2048  # elements of queries, or of keys, for each program


@triton.jit
def _turned(heads, inside, columns, cos, sin, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr, PER_PAIR: tl.constexpr):
    """`heads` points at the elements of some heads of one token."""
    x = tl.load(heads, inside, 0.0).to(tl.float32)
    if TURNED:
        distance: tl.constexpr = 1 if INTERLEAVED else TURNED // 2
        leads, turns = (columns % 2 == 0) if INTERLEAVED else (columns < distance), columns < TURNED
        ahead = tl.load(heads + distance, inside & turns & leads, 0.0).to(tl.float32)
        behind = tl.load(heads - distance, inside & turns & ~leads, 0.0).to(tl.float32)
        angles = (columns // 2 if INTERLEAVED else columns % distance) if PER_PAIR else columns
        x = x * tl.load(cos + angles, turns, 1.0).to(tl.float32)
        x += (behind - ahead) * tl.load(sin + angles, turns, 0.0).to(tl.float32)
    return x


@triton.jit
def _narrowed(x, pages):
    """FP8 has no infinity, so what is too large for it becomes its greatest number."""
    if pages.dtype.element_ty == tl.float8e4nv:
        x = x.to(tl.float32)
        x = tl.where(x > 448, 448, tl.where(x < -448, -448, x))
    return x


@triton.jit(do_not_specialize=["table_stride", "count", "query_heads", "heads"])
def _write(
    queries, keys, values, cos, sin, out, pages, tables, segments,
    query_stride, key_stride, value_stride, cos_stride, sin_stride, page_stride, table_stride,
    count, query_heads, heads,
    PAGE_SIZE: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    RATIO: tl.constexpr, TURNED: tl.constexpr = 0, INTERLEAVED: tl.constexpr = False, PER_PAIR: tl.constexpr = False,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    places = head * KEY_DIM + columns
    segment, position = find_row(segments, count, row)
    table, width, is_due = (
        tables + segment.to(tl.int64) * table_stride,
        KEY_DIM + VALUE_DIM,
        (position + 1) % RATIO == 0,
    )
    slots = pages + find_entries(table, position // RATIO, is_due, page_stride, heads * width, PAGE_SIZE, RATIO)
    slots += head * width + columns
    take_turn()
    # All is loaded before anything is stored, so that the loads are on their way together.
    has_key = only_if((head < heads) & (columns < KEY_DIM), is_due)
    has_value = only_if((head < heads) & (columns < VALUE_DIM), is_due)
    if VALUE_DIM:
        value = tl.load(values + row * value_stride + head * VALUE_DIM + columns, has_value)
    if TURNED:
        cos, sin = cos + row * cos_stride, sin + row * sin_stride
        inside = (head < query_heads) & (columns < KEY_DIM)
        query = _turned(queries + row * query_stride + places, inside, columns, cos, sin, TURNED, INTERLEAVED, PER_PAIR)
    key = _turned(keys + row * key_stride + places, has_key, columns, cos, sin, TURNED, INTERLEAVED, PER_PAIR)
    if TURNED:
        tl.store(out + row * query_heads * KEY_DIM + places, query, inside)
    tl.store(slots, _narrowed(key, pages), has_key)
    if VALUE_DIM:
        tl.store(slots + KEY_DIM, _narrowed(value, pages), has_value)


def _launch(pages: ops.Pages, inputs: list[Any], out: Tensor | None, *rotation: int) -> None:
    """`inputs` are queries, keys, values, cos and sin, of which only the keys must be there."""
    step = Segments.of(pages.batch, *(x for x in inputs if x is not None))
    inputs[1] = dense_rows(inputs[1], pages.heads, pages.key_dim)
    value_dim = pages.width - pages.key_dim  # that is stored
    inputs[2] = dense_rows(inputs[2], pages.heads, value_dim) if value_dim else None
    query_heads, width = 0 if out is None else out.shape[1], block_for(max(pages.key_dim, value_dim))
    heads, tables = block_for(max(query_heads, pages.heads), 1, max(BLOCK // width, 1)), step.pages[pages.group]
    _write[len(inputs[1]), cdiv(max(query_heads, pages.heads), heads)](
        *inputs, out, pages.data, tables, step.table, *(0 if x is None else x.stride(0) for x in inputs),
        pages.data.stride(0), tables.stride(0), step.searched, query_heads, pages.heads,
        pages.page_size, pages.key_dim, value_dim, heads, width, pages.ratio, *rotation, **early_start(pages.data),
    )  # fmt: skip


def cache_write(op: ops.CacheWrite, keys: Tensor, values: Tensor | None = None) -> Tensor:
    _launch(op.pages, [None, keys, values, None, None], None)
    return keys.new_empty(len(keys), 0)


def rotary_cache_write(
    op: RotaryCacheWrite, queries: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    per_angle = 2 if op.angle_per_pair else 1
    turned = min(cos.shape[1] * per_angle, op.pages.key_dim) // 2 * 2
    tables = [dense_rows(table, turned // per_angle) for table in (cos, sin)]
    queries, out = dense_rows(queries, queries.shape[1], op.pages.key_dim), queries.new_empty(queries.shape)
    _launch(op.pages, [queries, keys, values, *tables], out, turned, op.interleaved, op.angle_per_pair)
    return out
