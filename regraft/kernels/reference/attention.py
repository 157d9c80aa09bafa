"""Attention, on pages laid out as [entries, heads, width]."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels import operations as ops

QUERY_BLOCK = 256  # keeps the scores of a long prompt linear in its length


def _locate(pages: ops.Pages, segment: int, entries: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    writers = (entries.cpu() + 1) * pages.ratio - 1
    numbers = pages.batch.page_tables[pages.group, segment, writers // pages.page_size].long()
    slots = pages.data.unflatten(1, (-1, pages.heads, ops.row_elements(pages.width, pages.data.dtype)))
    return slots, (numbers, writers % pages.page_size // pages.ratio)


def read_entries(pages: ops.Pages, segment: int, entries: Tensor) -> Tensor:
    """float32 [*entries.shape, heads, width]"""
    slots, where = _locate(pages, segment, entries)
    return _decoded(slots[where], pages.width) if pages.is_coded else slots[where].float()


def _coded(rows: Tensor) -> Tensor:
    width = rows.shape[-1]
    groups = functional.pad(rows.float(), (0, -width % ops.ROW_GROUP)).unflatten(-1, (-1, ops.ROW_GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16()
    codes = (groups * scales.float().reciprocal().where(scales > 2.0**-100, 0)).clamp(-127, 127).round()
    return torch.cat([codes.flatten(-2)[..., : width + width % 2].to(torch.int8), scales[..., 0].view(torch.int8)], -1)


def _decoded(rows: Tensor, width: int) -> Tensor:
    scales = rows[..., width + width % 2 :].contiguous().view(torch.bfloat16).float()
    return rows[..., :width] * scales.repeat_interleave(ops.ROW_GROUP, -1)[..., :width]


def keys_and_values(pages: ops.Pages, rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows[..., : pages.key_dim], rows.narrow(-1, pages.value_start, pages.value_dim)


def cache_write(op: ops.CacheWrite, keys: Tensor, *values: Tensor) -> Tensor:
    both, ratio = torch.cat([keys, *values], -1), op.pages.ratio
    both = both.clamp(-448, 448) if op.pages.data.dtype == torch.float8_e4m3fn else both
    both = _coded(both) if op.pages.is_coded else both.to(op.pages.data.dtype)
    for index, segment in enumerate(op.pages.batch.segments):
        entries = torch.arange(segment.position // ratio, (segment.position + segment.length) // ratio, device="cpu")
        slots, where = _locate(op.pages, index, entries)
        slots[where] = both[segment.rows][(-segment.position - 1) % ratio :: ratio]
    return keys.new_empty(len(keys), 0)


def paged_attention(op: ops.PagedAttention, queries: Tensor, *extras: Tensor) -> Tensor:
    parts, (ahead, bias, sinks) = [], map(op.named(extras).get, ("ahead", "bias", "sinks"))
    for index, segment in enumerate(op.pages.batch.segments):
        begin, end = op.mask_spec.first_visible(segment.position), segment.position + segment.length
        end = segment.source_length if op.mask_spec.cross else end
        positions = torch.arange(begin, end, device=queries.device)
        keys, values = keys_and_values(op.pages, read_entries(op.pages, index, positions).transpose(0, 1)[None])
        for rows in torch.arange(segment.first_row, segment.rows.stop, device=queries.device).split(QUERY_BLOCK):
            at = rows - segment.first_row + segment.position
            mask, distance = op.mask_spec.mask(at, positions)[None], positions - at[:, None]
            if ahead is not None:
                mask |= (distance > 0) & (distance <= ahead[rows, None])
            added = []
            if op.bias is not None:
                reach = op.bias.shape[1] // 2
                added.append(op.bias[:, distance.clamp(-reach, reach) + reach])
            if bias is not None:
                places = (-distance).clamp(0, bias.shape[2] - 1).expand(bias.shape[1], -1, -1)
                added.append(bias[rows].float().transpose(0, 1).gather(2, places))
            if op.slopes is not None:
                added.append(op.slopes[:, None, None] * distance)
            if added:
                mask = sum(added[1:], added[0]).where(mask, -torch.inf)
            block = queries[rows].float().transpose(0, 1)[None]
            scoring = op.scoring if sinks is None else dataclasses.replace(op.scoring, sinks=sinks[rows].float().T)
            parts.append(plain_attention(block, keys, values, mask[None], scoring, False)[0])
    return torch.cat(parts)


def plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: ops.Scoring, causal: bool
) -> Tensor:
    """See `Backend.plain_attention`. This one is differentiable."""
    if not scoring.softcap and scoring.sinks is None:
        if mask is not None and mask.is_floating_point():
            mask = mask.to(queries.dtype)
        out = functional.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=causal, scale=scoring.scale, enable_gqa=True
        )
        return out.transpose(1, 2).contiguous()
    out = attention_weights(queries, keys, mask, scoring, causal).to(values.dtype) @ repeat_heads(values, queries)
    return out.transpose(1, 2).contiguous()


def repeat_heads(keys: Tensor, queries: Tensor) -> Tensor:
    return keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)


def attention_weights(queries: Tensor, keys: Tensor, mask: Tensor | None, scoring: ops.Scoring, causal: bool) -> Tensor:
    """float32 [batch, heads, queries, keys]"""
    scores = (queries @ repeat_heads(keys, queries).transpose(2, 3)).float() * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.reshape(len(scoring.sinks), -1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
