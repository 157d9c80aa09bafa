"""Attention on ordinary tensors, with the masks, soft caps and sinks that PyTorch's fused kernels lack."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.backend import dense_operands
from regraft.kernels.operations import Scoring
from regraft.kernels.triton.common import cdiv
from regraft.kernels.triton.softmax import absorb, finish, load_part, score, start, store_rows, tiles


@triton.jit(do_not_specialize=["mask_batch", "mask_head", "mask_row", "group", "tokens", "length"])
def _attend(
    queries, keys, values, mask, sinks, out,
    query_batch, query_head, query_row, key_batch, key_head, key_row,
    value_batch, value_head, value_row, mask_batch, mask_head, mask_row,
    group, tokens, length, scale, softcap,
    CAUSAL: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_MAIN: tl.constexpr,
    KEY_REST: tl.constexpr, VALUES: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The arguments that end in _batch, _head and _row are strides."""
    tile_count = tl.cdiv(tokens * group, QUERIES)
    batch, head = (tl.program_id(0) // tile_count).to(tl.int64), tl.program_id(1).to(tl.int64)
    members = tl.program_id(0) % tile_count * QUERIES + tl.arange(0, QUERIES)
    present = members < tokens * group
    token, heads = members // group, head * group + members % group

    rows = queries + batch * query_batch + heads * query_head + token.to(tl.int64) * query_row
    main = load_part(rows, present, 0, KEY_MAIN, KEY_DIM)
    rest = load_part(rows, present, KEY_MAIN, KEY_REST, KEY_DIM) if KEY_REST else main
    greatest, weight, total = start(sinks, heads, present, VALUES)
    end = tl.minimum(length, tl.max(token) + 1) if CAUSAL else length
    for block in range(0, end, KEYS):
        at = block + tl.arange(0, KEYS)
        key_rows = keys + batch * key_batch + head * key_head + at.to(tl.int64) * key_row
        scores = score(main, rest, key_rows, at < end, scale, softcap, KEY_REST, KEY_DIM)
        visible = present[:, None] & (at < end)[None, :]
        if CAUSAL:
            visible &= at[None, :] <= token[:, None]
        if mask is not None:
            mask_rows = mask + batch * mask_batch + heads * mask_head + token.to(tl.int64) * mask_row
            given = tl.load(mask_rows[:, None] + at[None, :], visible, 0)
            if given.dtype.is_floating():
                scores += given.to(tl.float32)
            else:
                visible &= given != 0
        value_rows = values + batch * value_batch + head * value_head + at.to(tl.int64) * value_row
        seen = load_part(value_rows, at < end, 0, VALUES, VALUE_DIM).to(main.dtype)
        greatest, weight, total = absorb(greatest, weight, total, tl.where(visible, scores, float("-inf")), seen)

    places = (batch * tokens + token) * tl.num_programs(1) * group + heads
    store_rows(out + places * VALUE_DIM, present, finish(weight, total), VALUE_DIM)


def plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring, causal: bool
) -> Tensor:
    """See `Backend.plain_attention`."""
    operands = dense_operands(queries, keys, values, mask)
    (batch, heads, tokens, key_dim), (_, key_heads, length, value_dim) = operands[0].shape, values.shape
    inputs, strides = operands[:3], [stride for tensor in operands[:3] for stride in tensor.stride()[:3]]
    if mask is not None:
        mask = operands[3].view(torch.uint8) if mask.dtype == torch.bool else operands[3]
    group, out = heads // key_heads, queries.new_empty(batch, tokens, heads, value_dim)
    config = tiles(key_dim, value_dim, max(tensor.itemsize for tensor in inputs), group if tokens == 1 else None)
    if mask is not None:  # its tiles need room too
        config["QUERIES"] = min(config["QUERIES"], 64)
    _attend[batch * cdiv(tokens * group, config["QUERIES"]), key_heads](
        *inputs, mask, scoring.sinks, out, *strides, *((0, 0, 0) if mask is None else mask.stride()[:3]),
        group, tokens, length, float(scoring.scale), float(scoring.softcap) or None, CAUSAL=causal, **config,
    )  # fmt: skip
    return out
