"""A weight as the kernels read it: floats or codes, one matrix or one for each expert."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from regraft.kernels.operations import Weight
from regraft.kernels.quantized import GROUP_UNIT, Codes
from regraft.kernels.quantized.format import table_on


class Matrix(NamedTuple):
    """A kernel's argument. The fields in capitals are constants. `Format` explains those of codes."""

    data: Any  # floats, or words of 32 bits
    columns: int
    group_stride: int
    column_stride: int
    depth_stride: int = 1
    BITS: Any = tl.constexpr(0)  # 0 for floats
    scales: Any = None
    zeros: Any = None
    offsets: Any = None
    super_scales: Any = None
    super_offsets: Any = None
    table: Any = None
    order: Any = None
    padded: int = 0
    super_size: int = 0
    GROUP: Any = None
    SPAN: Any = None  # a power of two that divides the group
    LOWEST: Any = None
    CODE: Any = None
    SCALE: Any = None
    DIVIDES: Any = None

    @classmethod
    def of(cls, weight: Weight) -> "Matrix":
        if not isinstance(weight, Codes):
            return cls(weight.data, weight.columns, *weight.data.stride())
        format, scales, words = weight.format, weight.scales, weight.data.view(torch.int32)
        code, scale = (str(dtype).removeprefix("torch.") for dtype in (format.float8, scales.dtype))
        lowest, span = 0 if format.float8 else format.lowest, min(format.group_size, GROUP_UNIT)
        return cls(
            words, weight.columns, words.stride(0), words.stride(1), words.stride(2), tl.constexpr(format.bits),
            scales.view(torch.uint8) if "float8" in scale else scales, weight.zeros,
            scales if scales.dtype == torch.uint8 else weight.offsets, weight.super_scales, weight.super_offsets,
            table_on(format.table, scales.device) if format.table else None, weight.order,
            format.padded(weight.depth), format.super_size,
            *map(tl.constexpr, (format.group_size, span, lowest, code, scale, format.super_divides)),
        )  # fmt: skip


def unit_of(weight: Weight, x: torch.Tensor) -> int | None:
    """How many inputs 16 bytes of a column stand for. None unless `fetch` and `weigh` can take these."""
    if not isinstance(weight, Codes):
        return 8 if weight.data.stride(2) == 1 and weight.data.itemsize == 2 else None
    format = weight.format
    is_simple = format.bits in (4, 8) and not format.table and format.float8 in (None, torch.float8_e4m3fn)
    in_quads = x.itemsize == 2 and weight.depth % 4 == x.stride(0) % 4 == x.data_ptr() % 8 == 0
    return 128 // format.bits if is_simple and in_quads and weight.order is None else None


@triton.jit
def _widen(x, KIND: tl.constexpr):
    """To float32. Floats of one byte come as integers, since not every GPU converts them."""
    if KIND == "float8_e4m3fn":
        x = (x.to(tl.int32) << 24 >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    elif KIND == "float8_e5m2":
        x = (x.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    elif KIND == "float8_e8m0fnu":
        x = (x.to(tl.int32) << 23 | tl.where((x == 0) | (x == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def _of_runs(part, m, group, columns, starts, size):
    """[columns, starts], from a part that has one number for each `size` inputs. Past its end it repeats the last."""
    lines = part + (group * m.columns + columns) * (m.padded // size)
    places = lines[:, None] + (tl.minimum(starts, m.padded - 1) // size)[None, :]
    return tl.reshape(tl.load(tl.ravel(places)), places.shape)  # or neighbouring threads would take columns


@triton.jit
def _scale_and_offset(m, group, columns, starts):
    """float32 [columns, starts]. A weight is `scale * value + offset`, once its zero is taken off the value."""
    stored = _of_runs(m.scales, m, group, columns, starts, m.GROUP)
    scale = _widen(stored & 15 if m.SCALE == "uint8" else stored, m.SCALE)
    if m.super_scales is not None:
        upper = _of_runs(m.super_scales, m, group, columns, starts, m.super_size).to(tl.float32)
        scale = scale / upper if m.DIVIDES else scale * upper
    offset = tl.zeros_like(scale)
    if m.offsets is not None:
        stored = _of_runs(m.offsets, m, group, columns, starts, m.GROUP)
        offset = (stored >> 4 if m.SCALE == "uint8" else stored).to(tl.float32)
        if m.super_offsets is not None:
            offset *= _of_runs(m.super_offsets, m, group, columns, starts, m.super_size).to(tl.float32)
    return scale, offset


@triton.jit
def _lines(m, group, columns):
    return m.data + group * m.group_stride + columns * m.column_stride


@triton.jit
def _plane(m, lines, begin, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """What one of the planes that bits.py describes adds to the codes, int32 [lines, DEPTH] from `begin` on."""
    FIRST: tl.constexpr = m.BITS & -2 * WIDTH
    at, members = tl.arange(0, DEPTH * WIDTH // 32), tl.arange(0, 32 // WIDTH)
    at = begin // 32 * m.BITS + (at if WIDTH == m.BITS else at // WIDTH * m.BITS + FIRST + at % WIDTH)
    data = tl.load(lines[:, None] + at[None, :], (at < m.column_stride)[None, :], 0)
    fields = data[:, :, None] >> (members % 4 * 8 + members // 4 * WIDTH)[None, None, :] & (1 << WIDTH) - 1
    return tl.reshape(fields, (lines.shape[0], DEPTH)) << FIRST


@triton.jit
def load_tile(m, group, columns, begin, depth, DEPTH: tl.constexpr):
    """The weights [columns, DEPTH] from `begin` on, which are finite past the depth. Indices have 64 bits."""
    lines = _lines(m, group, columns)
    if m.BITS == 0:
        at = begin + tl.arange(0, DEPTH)
        values = tl.load(lines[:, None] + at.to(tl.int64)[None, :] * m.depth_stride, (at < depth)[None, :], 0.0)
    else:
        codes = tl.zeros((columns.shape[0], DEPTH), tl.int32)
        for power in tl.static_range(4):
            if m.BITS >> power & 1:
                codes |= _plane(m, lines, begin, 1 << power, DEPTH)
        if m.table is not None:
            values = tl.load(m.table + codes)
        elif m.CODE != "None":
            values = _widen(codes, m.CODE)
        else:  # a conversion takes as long as eight of these
            values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 - m.LOWEST)
        values = tl.reshape(values, (columns.shape[0], DEPTH // m.SPAN, m.SPAN))
        starts = begin + m.SPAN * tl.arange(0, DEPTH // m.SPAN)
        if m.zeros is not None:
            values -= _of_runs(m.zeros, m, group, columns, starts, m.GROUP).to(tl.float32)[:, :, None]
        scale, offset = _scale_and_offset(m, group, columns, starts)
        values *= scale[:, :, None]
        if m.offsets is not None:
            values += offset[:, :, None]
        values = tl.reshape(values, (columns.shape[0], DEPTH))
    return values


@triton.jit
def fetch(m, group, columns, begin, depth, UNITS: tl.constexpr, UNIT: tl.constexpr):
    """What `weigh` needs of the weights from `begin` on: floats or words, and each unit's scale and offset."""
    lines = _lines(m, group, columns)[:, None]
    if m.BITS == 0:
        at = (begin + tl.arange(0, UNITS * UNIT))[None, :]
        data, scale, offset = tl.load(lines + at, at < depth, 0.0, eviction_policy="evict_first"), 1.0, 0.0
    else:
        at, starts = (begin // UNIT * 4 + tl.arange(0, UNITS * 4))[None, :], begin + tl.arange(0, UNITS) * UNIT
        data = tl.load(lines + at, at < m.column_stride, 0, eviction_policy="evict_first")
        scale, offset = _scale_and_offset(m, group, columns, starts)
        offset += scale * m.LOWEST
        if m.zeros is not None:
            offset -= scale * _of_runs(m.zeros, m, group, columns, starts, m.GROUP).to(tl.float32)
    return data, scale, offset


@triton.jit
def weigh(m, fetched, x, begin, depth):
    """The products of what `fetch` gave with the row `x`, as float32 [columns, terms that are still to be summed].

    A code is multiplied where it lies in its word, as a denormal number, so one instruction decodes it. The inputs are
    made large for that, and the sum is short of a factor. They are read four at a time, for the bytes of a word.
    """
    data, scale, offset = fetched
    COLUMNS: tl.constexpr = data.shape[0]
    WIDTH: tl.constexpr = data.shape[1]
    at = tl.arange(0, WIDTH)  # with one axis, so that the inputs take the layout of the weights, and not the reverse
    if m.BITS == 0:
        total = data.to(tl.float32) * tl.load(x + begin + at, begin + at < depth, 0.0)[None, :].to(tl.float32)
    else:
        total, inputs = tl.zeros(data.shape, tl.float32), tl.zeros((1, WIDTH), tl.float32)
        for field in tl.static_range(8 // m.BITS):
            quads = begin // 4 + at * (8 // m.BITS) + field
            quad = tl.load(x.to(tl.pointer_type(tl.int64)) + quads, quads < depth // 4, 0)[None, :]
            for byte in tl.static_range(4):
                one = (quad >> 16 * byte).to(tl.int16).to(x.dtype.element_ty, bitcast=True).to(tl.float32)
                inputs += one
                if m.CODE != "None":
                    bits, one = data << 24 - 8 * byte >> 4 & -0x78100000, one * 2.0**56
                else:
                    bits = data >> byte // 3 * 8 & (2**m.BITS - 1) * 2 ** ((byte - byte // 3) * 8 + 4 * field)
                    one *= 2.0 ** (85 - (byte - byte // 3) * 8 - 4 * field)
                total += bits.to(tl.float32, bitcast=True) * one
        total = tl.sum(tl.reshape(total, (COLUMNS, WIDTH // 4, 4)), 2) * 2.0**64 * scale
        if m.CODE == "None":
            total += offset * tl.sum(tl.reshape(inputs, (1, WIDTH // 4, 4)), 2)
    return total
