"""Operations as instructions for the native kernels.

An instruction is a list of 64-bit words that the C++ reads as the struct of the same name, so the order of the words
here is the order of the fields there. Activations are float32, ids included.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.cpu.panels import DTYPE_CODES, PANEL, CodePanels
from regraft.kernels.quantized import Feedback, QuantizedWeight
from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent, SparseAttention

Words = list[int]

TOKENS, LOGIT_ROWS = -1, -2  # row counts that are given when the program runs
NO_WAIT = 256  # added to the opcode of an instruction that the next one need not wait for


class Opcode(IntEnum):
    pack = 0
    linear = 1
    grouped_linear = 2
    lookup = 3
    cache_write = 4
    paged_attention = 5
    plain_attention = 6
    convolution = 7
    selective_scan = 8
    matrix_scan = 9
    row_program = 10
    quantized_pack = 11
    quantized_linear = 12
    quantized_grouped_linear = 13
    quantized_lookup = 14
    gated_linear = 15
    gated_grouped_linear = 16
    touch = 17
    checksum = 18
    choose_keys = 19
    sparse_attention = 20
    read_recent = 21
    draw = 22


class Rows(NamedTuple):
    """float32 rows, each contiguous."""

    address: int
    stride: int  # in floats
    count: int  # type: ignore[assignment]
    shape: tuple[int, ...]  # of one row

    @classmethod
    def of(cls, tensor: Tensor) -> "Rows":
        return cls(tensor.data_ptr(), tensor.stride(0), len(tensor), tuple(tensor.shape[1:]))

    @property
    def words(self) -> tuple[int, int]:
        return self.address, self.stride


def instruction(opcode: Opcode, *words: int) -> Words:
    return [opcode, len(words) + 2, *words]


def with_weight(weight: ops.Weight | None, opcode: Opcode, *words: int) -> Words:
    """A quantised weight has an instruction of its own, which begins with its format."""
    if not isinstance(weight, QuantizedWeight):
        return instruction(opcode, *words)
    if not isinstance(weight, CodePanels):
        raise TypeError("a quantised weight must be packed by the backend that runs it")
    return instruction(Opcode[f"quantized_{opcode.name}"], *weight.format_words(), *words)


def _feedback(weight: QuantizedWeight, feedback: Feedback | None) -> Words:
    if feedback is None:
        return [weight.format.group_size, 1, 0, 0, 0]
    groups, blocks, block = feedback.order.shape
    if groups not in (1, weight.groups) or blocks != -(-weight.depth // block) or block % weight.format.group_size:
        raise ValueError(f"feedback for {list(feedback.order.shape)} inputs does not fit its weight")
    return [block, groups, feedback.order.data_ptr(), floats(feedback.shares), floats(feedback.importance)]


def pack(matrices: Tensor, memory: Tensor, weight: ops.Weight | None = None, feedback: Feedback | None = None) -> Words:
    """Lays [columns, depth] or [groups, columns, depth] out in `memory`, in the format of any `weight`."""
    shape, strides = (1, *matrices.shape)[-3:], (0, *matrices.stride())[-3:]
    if weight is not None:  # the kernel trusts these
        fits = isinstance(weight, QuantizedWeight) or matrices.dtype == memory.dtype
        if not fits or shape != (weight.groups, weight.columns, weight.depth):
            raise ValueError(f"{matrices.dtype} {list(shape)} does not fit the weight that it is to replace")
    source = DTYPE_CODES[matrices.dtype], matrices.data_ptr(), *shape, *strides
    rounding = _feedback(weight, feedback) if isinstance(weight, QuantizedWeight) else []
    return with_weight(weight, Opcode.pack, *rounding, *source, memory.data_ptr())


def floats(tensor: Tensor | None) -> int:
    """The address of a parameter that the kernels read as a plain array."""
    if tensor is None:
        return 0
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise TypeError(f"a kernel's parameter must be contiguous float32, not {tensor.dtype} {tensor.stride()}")
    return tensor.data_ptr()


def scoring(settings: ops.Scoring) -> Words:
    return [*struct.unpack("2q", struct.pack("2d", settings.scale, settings.softcap)), floats(settings.sinks)]


def _require_shape(rows: Rows, *shape: int) -> None:
    """The kernels trust their sizes, so a mismatch must stop here."""
    if rows.shape != shape:
        raise ValueError(f"a kernel expected rows of shape {shape}, and got {rows.shape}")


def _matrix(op: ops.Linear | ops.GroupedLinear, out: Rows) -> Words:
    return [op.weight.data.data_ptr(), floats(op.bias), op.weight.columns, *out.words]


def _pages(pages: ops.Pages, query_heads: int) -> Words:
    data, table = pages.data, pages.batch.page_tables[pages.group]
    dtype, coded = (torch.bfloat16, ops.row_elements(pages.width, data.dtype)) if pages.is_coded else (data.dtype, 0)
    layout = [data.data_ptr(), data.stride(0) * data.itemsize, DTYPE_CODES[dtype], pages.page_size]
    tables = [table.data_ptr(), table.stride(0), pages.batch.segment_table.data_ptr()]
    rows = [pages.width if pages.rows else 0, pages.value_start, pages.ratio, coded]
    return [*layout, *tables, query_heads, pages.heads, pages.key_dim, pages.value_dim, *rows]


def _optional(rows: Rows | None) -> tuple[int, int]:
    return rows.words if rows else (0, 0)


def _states(states: ops.States) -> Words:
    return [states.data.data_ptr(), states.data.stride(0), states.batch.segment_table.data_ptr()]


def linears(siblings: Sequence[ops.Linear], outs: Sequence[Rows], x: Rows) -> Words:
    """One instruction for weights of one kind that take the same input."""
    weight = siblings[0].weight
    _require_shape(x, weight.depth)
    matrices = [word for op, out in zip(siblings, outs, strict=True) for word in _matrix(op, out)]
    head = [x.count, weight.depth, DTYPE_CODES[weight.dtype], *x.words, len(siblings)]
    return with_weight(weight, Opcode.linear, *head, *matrices)


def _grouped_linear(op: ops.GroupedLinear, out: Rows, x: Rows, ids: Rows) -> Words:
    weight, (choices,), shared = op.weight, ids.shape, x.shape[0] == 1
    _require_shape(x, 1 if shared else choices, weight.depth)
    head = [x.count, weight.depth, DTYPE_CODES[weight.dtype], *x.words, *ids.words, weight.groups, choices]
    return with_weight(weight, Opcode.grouped_linear, *head, 0 if shared else weight.depth, *_matrix(op, out))


def can_gate(op: ops.Gated) -> bool:
    gate, up = op.gate.weight, op.up.weight
    plain = op.gate.bias is None and op.up.bias is None
    alike = op.gate is op.up or (
        isinstance(op.gate, ops.Linear)
        and isinstance(op.up, ops.Linear)
        and (gate.kind, gate.depth) == (up.kind, up.depth)
    )
    return plain and alike and not any(size % PANEL for size in (op.gate_first, op.up_first, op.columns))


def _gated(op: ops.Gated, out: Rows, *inputs: Rows) -> Words:
    if not can_gate(op):
        raise ValueError("a gated product takes whole panels of weights of one kind, with no bias")
    if isinstance(op.up.weight, CodePanels):
        return encode(replace(op.up, weight=op.up.weight.gated(op)), out, *inputs)
    depth = op.up.weight.depth + op.up.weight.depth % 2
    gate, up = op.gate.weight.data[op.gate_first * depth :], op.up.weight.data[op.up_first * depth :]
    opcode, _, *words = encode(replace(op.up, weight=replace(op.up.weight, data=up, columns=op.columns)), out, *inputs)
    head = [ops.GATE_ACTIVATIONS.index(op.activation), gate.data_ptr() - up.data_ptr(), op.up.weight.columns]
    return instruction(Opcode[f"gated_{Opcode(opcode).name}"], *head, *words)


def _lookup(op: ops.Lookup, out: Rows, ids: Rows) -> Words:
    weight, data = op.weight, op.weight.data
    if not weight.packed and data.stride(2) != 1:
        raise TypeError("the rows of an embedding table must be contiguous")
    table = [data.data_ptr(), DTYPE_CODES[weight.dtype], weight.columns, weight.depth]
    head = [ids.count, *ids.words, *out.words, torch.Size(ids.shape).numel()]
    return with_weight(weight, Opcode.lookup, *head, *table, 0 if weight.packed else data.stride(1))


def _take_rows(op: ops.TakeRows, out: Rows, rows: Rows, x: Rows) -> Words:
    table = [x.address, DTYPE_CODES[torch.float32], x.count if x.count >= 0 else 1 << 24, x.shape[0], x.stride]
    return instruction(Opcode.lookup, rows.count, *rows.words, *out.words, 1, *table)


def _cache_write(op: ops.CacheWrite, out: Rows, keys: Rows, values: Rows | None = None) -> Words:
    _require_shape(keys, op.pages.heads, op.pages.key_dim)
    _require_shape(values or Rows(0, 0, 0, (op.pages.heads, 0)), op.pages.heads, op.pages.width - op.pages.key_dim)
    return instruction(Opcode.cache_write, *_pages(op.pages, op.pages.heads), *keys.words, *_optional(values))


def _query_heads(pages: ops.Pages, queries: Rows, *by_head: Tensor | None) -> int:
    heads = queries.shape[0]
    _require_shape(queries, heads - heads % pages.heads, pages.key_dim)
    if any(table is not None and len(table) != heads for table in by_head):
        raise ValueError(f"a kernel got sinks, slopes or a bias for other than its {heads} heads")
    return heads


def _paged_attention(op: ops.PagedAttention, out: Rows, queries: Rows, *extras: Rows) -> Words:
    heads, mask = _query_heads(op.pages, queries, op.scoring.sinks, op.bias, op.slopes), op.mask_spec
    ahead, bias, sinks = map(op.named(extras).get, ("ahead", "bias", "sinks"))
    reach = 0 if op.bias is None else op.bias.shape[1] // 2
    if bias:
        _require_shape(bias, heads, (reach := bias.shape[-1] - 1) + 1)
    if sinks:
        _require_shape(sinks, heads)
    settings = [*scoring(op.scoring), mask.window, mask.chunk, mask.causal, mask.cross, floats(op.bias), reach]
    settings += [floats(op.slopes), *_optional(ahead), *_optional(bias), *_optional(sinks)]
    return instruction(Opcode.paged_attention, *_pages(op.pages, heads), *queries.words, *out.words, *settings)


def _choose_keys(
    op: ChooseKeys, out: Rows, queries: Rows, weights: Rows | None = None, within: Rows | None = None
) -> Words:
    heads = _query_heads(op.pages, queries)
    if weights:
        _require_shape(weights, heads)
    inputs = [*queries.words, *_optional(weights), *_optional(within), within.shape[-1] if within else 0]
    settings = [op.count, op.block, op.first, op.last, op.counts_unfinished, op.within_block, op.tail]
    return instruction(Opcode.choose_keys, *_pages(op.pages, heads), *inputs, *out.words, *settings)


def _sparse_attention(op: SparseAttention, out: Rows, queries: Rows, chosen: Rows | None = None) -> Words:
    heads = _query_heads(op.pages, queries, op.scoring.sinks)
    lists, count = chosen.shape if chosen else (1, 0)
    if chosen and lists != 1:
        _require_shape(chosen, op.pages.heads, count)
    pages = [*_pages(op.pages, heads), *_pages(op.recent or op.pages, heads)]
    settings = [*scoring(op.scoring), *_optional(chosen), lists, count, op.block, op.window]
    return instruction(Opcode.sparse_attention, *pages, *queries.words, *out.words, *settings)


def _read_recent(op: ReadRecent, out: Rows, tokens: Rows) -> Words:
    return instruction(Opcode.read_recent, *_pages(op.pages, 1), *out.words, op.count)


def _convolution(op: ops.Convolution, out: Rows, x: Rows) -> Words:
    taps, channels = op.weight.shape
    _require_shape(x, channels)
    parameters = [channels, taps, floats(op.weight), floats(op.bias)]
    return instruction(Opcode.convolution, *_states(op.states), *x.words, *out.words, *parameters)


def _selective_scan(op: ops.SelectiveScan, out: Rows, *inputs: Rows) -> Words:
    size, channels = op.rate.shape
    for rows, width in zip(inputs, (channels, channels, size, size), strict=True):
        _require_shape(rows, width)
    activations = [word for rows in (*inputs, out) for word in rows.words]
    return instruction(Opcode.selective_scan, *_states(op.states), *activations, channels, size, floats(op.rate))


def _matrix_scan(
    op: ops.MatrixScan, out: Rows, values: Rows, queries: Rows, keys: Rows, decay: Rows, strength: Rows | None = None
) -> Words:
    (heads, value_dim), (key_heads, key_dim) = values.shape, keys.shape
    _require_shape(values, heads - heads % key_heads, value_dim)
    _require_shape(queries, key_heads, key_dim)
    _require_shape(decay, heads, 1 if decay.shape[1] == 1 else key_dim)
    activations = [*queries.words, *keys.words, *values.words, *decay.words, *_optional(strength)]
    sizes = [heads, key_heads, key_dim, value_dim, decay.shape[1]]
    return instruction(Opcode.matrix_scan, *_states(op.states), *activations, *out.words, *sizes)


_ENCODERS: dict[type, Callable[..., Words]] = {
    ops.Linear: lambda op, out, x: linears([op], [out], x),
    ops.GroupedLinear: _grouped_linear,
    ops.Gated: _gated,
    ops.Lookup: _lookup,
    ops.TakeRows: _take_rows,
    ops.CacheWrite: _cache_write,
    ops.PagedAttention: _paged_attention,
    ChooseKeys: _choose_keys,
    SparseAttention: _sparse_attention,
    ReadRecent: _read_recent,
    ops.Convolution: _convolution,
    ops.SelectiveScan: _selective_scan,
    ops.MatrixScan: _matrix_scan,
}


def encode(operation: ops.Operation, out: Rows, *inputs: Rows) -> Words:
    return _ENCODERS[type(operation)](operation, out, *inputs)
