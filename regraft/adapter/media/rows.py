"""What media change in one request, found by comparing the layers' arguments with those of its tokens as text."""

import bisect
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.media.layers import AHEAD, Field, Place
from regraft.adapter.media.towers import digest
from regraft.adapter.switch import DeferredMask
from regraft.errors import UnsupportedModelError

Arguments = Mapping[Place, Any]
# A step has its own positions and cache, and outside the layers' calls these are what the other arguments come from.
_NOT_COMPARED = ("position_ids", "cache_position", "cache", "use_cache", "input_ids")


@dataclass(frozen=True, eq=False)
class MediaRows:
    """A prompt's media as the layers get them."""

    ids: list[int]  # the prompt, with 0 for any placeholder that the vocabulary lacks
    positions: list[int]
    rows: list[int]  # those that differ from text, in order
    values: dict[Field, Tensor]  # float32 [rows, width]
    spans: list[range]  # in each, tokens see later ones, so no step may end inside it
    marks: dict[int, bytes]  # by the token's number: what names the prefix from there on, beside the ids

    @property
    def shift(self) -> int:
        """What to add to a later token's number to get its position."""
        return self.positions[-1] + 1 - len(self.positions)

    def extended(self, tokens: list[int]) -> "MediaRows":
        """With more text at the end of the prompt."""
        positions = self.positions_between(0, len(self.ids) + len(tokens))
        return dataclasses.replace(self, ids=self.ids + tokens, positions=positions)

    def between(self, start: int, end: int) -> slice:
        """The part of `rows` and `values` for these tokens."""
        return slice(bisect.bisect_left(self.rows, start), bisect.bisect_left(self.rows, end))

    def positions_between(self, start: int, end: int) -> list[int]:
        return [*self.positions[start:end], *range(max(start, len(self.ids)) + self.shift, end + self.shift)]


def fields_of(chunks: Sequence[tuple[MediaRows | None, int, int]]) -> tuple[Field, ...]:
    """Those that a step needs, for chunks of (media, start, end)."""
    present = (media for media, start, end in chunks if media and media.rows[media.between(start, end)])
    return tuple(sorted({field for media in present for field in media.values}))


def media_input(chunks: Sequence[tuple[MediaRows | None, int, int]], fields: Sequence[Field], device: Any) -> Tensor:
    """[tokens, all fields' widths], with zeros for text."""
    widths, first = [field.width for field in fields], 0
    table = torch.zeros(sum(end - start for _, start, end in chunks), sum(widths), dtype=torch.float32, device=device)
    columns = dict(zip(fields, table.split(widths, 1), strict=True))
    for media, start, end in chunks:
        if media and (rows := media.rows[part := media.between(start, end)]):
            at = torch.tensor(rows, device=device) + (first - start)
            for field, values in media.values.items():
                columns[field][at] = values[part]
        first += end - start
    return table


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == 1 and value.shape[2] == value.shape[3]


def _visible(mask: Any, row: int, kept: Tensor) -> Tensor:
    """[kept, kept]"""
    if isinstance(mask, DeferredMask):
        mask = mask.visible if mask.dense is None else mask.dense
    if mask is None:
        return kept[:, None] >= kept
    own = mask[row % len(mask), 0][kept[:, None], kept]
    return own if own.dtype == torch.bool else own == 0


def _ahead(with_media: Any, as_text: Any, row: int, kept: Tensor) -> Tensor:
    """[kept, 1]: how many later tokens each sees."""
    if all(isinstance(x, DeferredMask) and x.visible is x.dense is None for x in (with_media, as_text)):
        return kept.new_zeros(len(kept), 1)
    seen, usual = _visible(with_media, row, kept), _visible(as_text, row, kept)
    counts, numbers = (seen & ~usual).sum(1, keepdim=True), torch.arange(len(kept), device=kept.device)[:, None]
    ends = numbers + counts
    if not torch.equal(seen, usual | ((numbers < numbers.T) & (ends >= numbers.T))) or (ends.diff(dim=0) < 0).any():
        raise UnsupportedModelError("media change its attention mask by more than spans that see ahead")
    return counts


def _own_rows(tensor: Tensor, axis: int, row: int, kept: Tensor) -> Tensor:
    """[kept, ...] of one request. The axis before the tokens' is the batch's, or 1 if it is the same for all."""
    own = tensor.narrow(axis - 1, row % tensor.shape[axis - 1], 1) if axis else tensor
    return own.index_select(axis, kept).movedim(axis, 0).float()


def _differences(
    with_media: Arguments, as_text: Arguments, axes: Mapping[Place, int], row: int, kept: Tensor
) -> dict[Field, Tensor]:
    alike: dict[tuple[int, int], list[Place]] = {}
    for place in dict.fromkeys([*with_media, *as_text]):
        if place.argument not in _NOT_COMPARED:
            alike.setdefault((id(with_media.get(place)), id(as_text.get(place))), []).append(place)
    found = {}
    for places in alike.values():
        ours, theirs = with_media.get(place := places[0]), as_text.get(place)
        both = isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.ndim == theirs.ndim
        if "mask" in place.argument and _is_mask(ours) and _is_mask(theirs):
            ahead = tuple(Place(each.layer, AHEAD) for each in places)
            found[Field(ahead, 0, (1,))] = _ahead(ours, theirs, row, kept).float()
        elif both and (axis := axes.get(place)) is not None:
            rows = _own_rows(ours, axis, row, kept) - _own_rows(theirs, axis, row, kept)  # type: ignore[arg-type]
            found[Field(tuple(places), axis, tuple(rows.shape[1:]))] = rows.flatten(1)
        elif not _is_same(ours, theirs):
            raise UnsupportedModelError(f"media reach its layers as `{place.argument}`, which has no row for a token")
    return {field: rows for field, rows in found.items() if rows.any()}


def _is_same(ours: Any, theirs: Any) -> bool:
    tensors = [each for each in (ours, theirs) if isinstance(each, Tensor)]
    if len(tensors) == 2:
        return torch.equal(*tensors)
    return not tensors and (ours == theirs or not (ours or theirs))


def _runs(numbers: Sequence[int]) -> list[slice]:
    """The parts of a sorted list in which the numbers are consecutive."""
    starts = [at for at, number in enumerate(numbers) if not at or number != numbers[at - 1] + 1]
    return [slice(*bounds) for bounds in itertools.pairwise([*starts, len(numbers)])]


def media_rows(
    with_media: Arguments,
    as_text: Arguments,
    axes: Mapping[Place, int],
    row: int,
    kept: Tensor,
    ids: list[int],
    positions: list[int],
) -> MediaRows:
    """For one `row` of a batch. `kept` are its columns that are not padding, and `axes` are those of the tokens."""
    found = _differences(with_media, as_text, axes, row, kept)
    differs, looks_ahead = kept.new_zeros(2, len(kept), dtype=torch.bool)
    for field, each in found.items():
        differs |= each.any(1)
        looks_ahead |= (each[:, 0] > 0) & field.is_ahead
    values = {field: each[differs] for field, each in found.items()}
    rows, looking = (each.nonzero()[:, 0].tolist() for each in (differs, looks_ahead))
    spans = [range(looking[run.start], looking[run.stop - 1] + 2) for run in _runs(looking)]

    shifts = [position - at for at, position in enumerate(positions)]
    named: dict[int, list[Any]] = {at: [x] for at, x in enumerate(shifts) if x != (shifts[at - 1] if at else 0)}
    # A span's keys depend on all of it, so its first token is named by all of it.
    marked = sorted({*rows, *itertools.chain(*spans)})
    for run in _runs(marked):
        start, end = marked[run.start], marked[run.stop - 1] + 1
        part = slice(bisect.bisect_left(rows, start), bisect.bisect_left(rows, end))
        content = [ids[start:end], positions[start:end], rows[part], list(values)]
        named.setdefault(start, []).extend([*content, *(each[part] for each in values.values())])
    return MediaRows(ids, positions, rows, values, spans, {at: digest(at, *items) for at, items in named.items()})
