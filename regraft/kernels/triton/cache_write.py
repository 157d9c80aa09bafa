"""Writes keys and values to their pages, and can apply the rotary embedding on the way."""

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton.common import FIELDS, SEARCH_BLOCK, Segments, block_for, cdiv, dense_rows, load_rows
from regraft.kernels.triton.fused_operations import RotaryCacheWrite

BLOCK = 2048  # elements of queries, or of keys, for each program


@triton.jit
def _move(
    source, target, target_stride, heads, cos, sin,
    DIM: tl.constexpr, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Copy this program's heads of one token, turning the first TURNED elements of each."""
    each, columns = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (each < heads) & (columns < DIM)
    x = tl.load(source + each * DIM + columns, inside, 0.0).to(tl.float32)
    if TURNED:
        distance: tl.constexpr = 1 if INTERLEAVED else TURNED // 2
        leads, turns = (columns % 2 == 0) if INTERLEAVED else (columns < distance), columns < TURNED
        ahead = tl.load(source + each * DIM + columns + distance, inside & turns & leads, 0.0).to(tl.float32)
        behind = tl.load(source + each * DIM + columns - distance, inside & turns & ~leads, 0.0).to(tl.float32)
        x *= tl.load(cos + columns, turns, 1.0).to(tl.float32)
        x += (behind - ahead) * tl.load(sin + columns, turns, 0.0).to(tl.float32)
    tl.store(target + each * target_stride + columns, x, inside)


@triton.jit(do_not_specialize=["table_stride", "count", "query_heads", "heads"])
def _write(
    queries, keys, values, cos, sin, out, pages, tables, segments,
    query_stride, key_stride, value_stride, cos_stride, sin_stride, page_stride, table_stride,
    count, query_heads, heads,
    PAGE_SIZE: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if TURNED:
        cos, sin = cos + row * cos_stride, sin + row * sin_stride
        turned = out + row * query_heads * KEY_DIM
        _move(
            queries + row * query_stride,
            turned,
            KEY_DIM,
            query_heads,
            cos,
            sin,
            KEY_DIM,
            TURNED,
            INTERLEAVED,
            HEADS,
            WIDTH,
        )
    if tl.program_id(1) * HEADS >= heads:
        return

    segment = -1
    for first in range(0, count, SEARCH_BLOCK):
        each = first + tl.arange(0, SEARCH_BLOCK)
        segment += tl.sum((tl.load(segments + each * FIELDS, each < count, row + 1) <= row).to(tl.int32))
    first_row, _, position = load_rows(segments, segment)
    position += (row - first_row).to(tl.int32)
    page = tl.load(tables + segment.to(tl.int64) * table_stride + position // PAGE_SIZE).to(tl.int64)
    BOTH: tl.constexpr = KEY_DIM + VALUE_DIM
    slot = pages + page * page_stride + position % PAGE_SIZE * heads * BOTH
    _move(keys + row * key_stride, slot, BOTH, heads, cos, sin, KEY_DIM, TURNED, INTERLEAVED, HEADS, WIDTH)
    _move(values + row * value_stride, slot + KEY_DIM, BOTH, heads, None, None, VALUE_DIM, 0, False, HEADS, WIDTH)


def _launch(pages: ops.Pages, inputs: tuple[Tensor | None, ...], out: Tensor | None, interleaved: bool) -> None:
    """`inputs` are queries, keys, values, cos and sin."""
    queries, keys, values, cos, sin = inputs
    assert keys is not None
    assert values is not None
    step = Segments.of(pages.batch, *(x for x in inputs if x is not None))
    keys, values = dense_rows(keys, pages.heads, pages.key_dim), dense_rows(values, pages.heads, pages.value_dim)
    inputs, tables = (queries, keys, values, cos, sin), step.pages[pages.group]
    query_heads, width = 0 if queries is None else queries.shape[1], block_for(max(pages.key_dim, pages.value_dim))
    heads = block_for(max(query_heads, pages.heads), 1, max(BLOCK // width, 1))
    _write[len(keys), cdiv(max(query_heads, pages.heads), heads)](
        *inputs, out, pages.data, tables, step.table, *(0 if x is None else x.stride(0) for x in inputs),
        pages.data.stride(0), tables.stride(0), step.total, query_heads, pages.heads,
        pages.page_size, pages.key_dim, pages.value_dim, 0 if cos is None else cos.shape[1], interleaved, heads, width,
    )  # fmt: skip


def cache_write(op: ops.CacheWrite, keys: Tensor, values: Tensor) -> Tensor:
    _launch(op.pages, (None, keys, values, None, None), None, False)
    return keys.new_empty(len(keys), 0)


def rotary_cache_write(
    op: RotaryCacheWrite, queries: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    turned = min(cos.shape[1], op.pages.key_dim) // 2 * 2
    queries, out = dense_rows(queries, queries.shape[1], op.pages.key_dim), queries.new_empty(queries.shape)
    _launch(op.pages, (queries, keys, values, dense_rows(cos, turned), dense_rows(sin, turned)), out, op.interleaved)
    return out
