"""Attention over chosen keys, and the choice itself."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.operations import Pages
from regraft.kernels.reference.attention import keys_and_values, plain_attention, read_entries
from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent, SparseAttention

QUERY_BLOCK = 32  # each query has keys of its own, which bounds the memory that they take


def _query_blocks(pages: Pages) -> Iterator[tuple[int, Tensor, Tensor]]:
    """A segment's number, some of its rows, and for each [rows, 1] the count of tokens up to and with it."""
    for index, segment in enumerate(pages.batch.segments):
        for rows in torch.arange(segment.first_row, segment.rows.stop, device=pages.data.device).split(QUERY_BLOCK):
            yield index, rows, (rows - segment.first_row + segment.position + 1)[:, None]


def _read_present(pages: Pages, segment: int, entries: Tensor, present: Tensor) -> Tensor:
    """[*entries.shape, heads, width], with zeros for the others."""
    rows = entries.new_zeros(*entries.shape, pages.heads, pages.width, dtype=torch.float32)
    rows[present] = read_entries(pages, segment, entries[present])
    return rows


def read_recent(op: ReadRecent, tokens: Tensor) -> Tensor:
    back = torch.arange(-op.count, 0, device=tokens.device)
    blocks = _query_blocks(op.pages)
    return torch.cat(
        [_read_present(op.pages, index, ends + back, ends + back >= 0)[:, :, 0] for index, _, ends in blocks]
    )


def choose_keys(op: ChooseKeys, queries: Tensor, weights: Tensor | None = None, within: Tensor | None = None) -> Tensor:
    parts, ratio = [], op.pages.ratio
    for index, rows, lengths in _query_blocks(op.pages):
        entries = torch.arange(int(lengths[-1]) // ratio, device=rows.device)
        scores = queries[rows].float() @ read_entries(op.pages, index, entries)[:, 0].T
        scores = scores if weights is None else (weights[rows, :, None].float() * scores.relu()).sum(1, keepdim=True)
        numbers = torch.arange(max(len(entries) // op.block + 1, op.count), device=rows.device)
        scores = scores.masked_fill((entries >= lengths // ratio)[:, None], -torch.inf)
        scores = functional.pad(scores, (0, len(numbers) * op.block - len(entries)), value=-torch.inf)
        scores, candidates = scores.unflatten(2, (-1, op.block)).amax(3), -(lengths // ratio // -op.block)
        if op.counts_unfinished:
            unfinished = lengths % ratio > 0
            scores = scores.masked_fill((unfinished & (numbers == candidates))[:, None], 0)
            candidates = candidates + unfinished
        if within is not None:
            allowed = (within[rows, 0, :, None] == numbers // op.within_block).any(1) | (candidates <= op.count)
            scores = scores.masked_fill(~allowed[:, None], -torch.inf)
        forced = ((numbers < op.first) | (numbers >= candidates - op.last)) & (numbers < candidates)
        best, chosen = scores.masked_fill(forced[:, None], torch.inf).sort(dim=2, descending=True, stable=True)
        chosen = chosen.masked_fill(best == -torch.inf, len(numbers))[..., : op.count].sort(2).values
        tail = (lengths // ratio)[:, None].expand(-1, chosen.shape[1], int(op.tail))
        parts.append(torch.cat([chosen.masked_fill(chosen == len(numbers), -1), tail], 2))
    return torch.cat(parts)


def sparse_attention(op: SparseAttention, queries: Tensor, chosen: Tensor | None = None) -> Tensor:
    parts, pages, device = [], op.pages, queries.device
    heads = torch.arange(pages.heads, device=device)
    for index, rows, lengths in _query_blocks(pages):
        written = (lengths // pages.ratio)[:, None]
        if chosen is None:
            entries = torch.arange(int(written[-1]), device=device).expand(len(rows), 1, -1)
        else:
            entries = (chosen[rows, :, :, None].long() * op.block + torch.arange(op.block, device=device)).flatten(2)
        sources = [(pages, entries, (entries >= 0) & (entries < written))]
        if op.recent:
            entries = (lengths + torch.arange(-op.window, 0, device=device))[:, None].expand(-1, entries.shape[1], -1)
            sources.append((op.recent, entries, entries >= 0))
        read = torch.cat([_read_present(source, index, *which) for source, *which in sources], 2)
        # [rows, lists, keys, heads, width]: each head takes its own list, or the only one.
        keys, values = keys_and_values(pages, read[:, heads % read.shape[1], :, heads].transpose(0, 1))
        mask = torch.cat([present for *_, present in sources], 2)[:, :, None]
        mask = mask.repeat_interleave(queries.shape[1] // mask.shape[1], 1)
        parts.append(plain_attention(queries[rows, :, None].float(), keys, values, mask, op.scoring, False)[:, 0])
    return torch.cat(parts)
