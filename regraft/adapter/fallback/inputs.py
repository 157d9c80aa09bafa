"""A model's inputs for some rows, and the ways to pad and join them."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from regraft.errors import RequestError

ONE_BY_ONE = "Give a list of one-request mappings, each from its own call of the processor."
_TOKENS = ("input_ids", "inputs_embeds")
_NO_LABEL = -100


def _is_per_token(name: str) -> bool:
    return name in (*_TOKENS, "attention_mask") or name.endswith("token_type_ids")


def _padded(tensor: Tensor, width: int, value: int, left: bool) -> Tensor:
    if (missing := width - tensor.shape[1]) == 0:
        return tensor
    padding = tensor.new_full((len(tensor), missing, *tensor.shape[2:]), value)
    return torch.cat([padding, tensor] if left else [tensor, padding], 1)


@dataclass(frozen=True, eq=False)
class Inputs:
    """What a model is given for one row, or for a batch that only the model's own code could split.

    Attributes:
        values: By the model's names. If they hold tokens, they hold an `attention_mask`.
        left: Whether padding goes on the left.
        has_media: Whether they come from a processor, so that only `generate` knows what to do with them.
        labels: [rows, tokens], for an encoder-decoder to score.
    """

    values: Mapping[str, Any]
    left: bool
    rows: int = 1
    has_media: bool = False
    labels: Tensor | None = None

    @classmethod
    def of_text(
        cls, text: list[int] | Tensor, left: bool, types: list[int] | None = None, labels: list[int] | None = None
    ) -> Self:
        """One row of token ids or embeddings."""
        values = {"inputs_embeds": text[None]} if isinstance(text, Tensor) else {"input_ids": torch.tensor([text])}
        values["attention_mask"] = torch.ones(1, len(text), dtype=torch.long)
        if types is not None:
            values["token_type_ids"] = torch.tensor([types])
        return cls(values, left, labels=None if labels is None else torch.tensor([labels]))

    @classmethod
    def of_media(cls, batch: Mapping[str, Any], rows: int, left: bool) -> "Inputs":
        """A processor's output, with its padding moved to that side and cut to the least."""
        if isinstance(mask := batch.get("decoder_attention_mask"), Tensor) and not mask.all():
            raise RequestError(f"Padding in decoder_input_ids would change the results. {ONE_BY_ONE}")
        inputs = cls(batch, left, rows, has_media=True)
        if inputs.width and "attention_mask" not in batch:
            return inputs.with_values({"attention_mask": torch.ones(rows, inputs.width, dtype=torch.long)})
        return inputs._aligned() if inputs.is_padded else inputs

    def _aligned(self) -> "Inputs":
        mask = self.values["attention_mask"].bool()
        order = (mask if self.left else ~mask).to(torch.uint8).argsort(dim=1, stable=True)
        if self.unclear:
            if torch.equal(mask.gather(1, order), mask):
                return self
            side = "left" if self.left else "right"
            raise RequestError(f"These inputs have {self.unclear[0]}, so they must be padded on the {side}.")
        longest = int(mask.sum(1).max())
        order = (order[:, -longest:] if self.left else order[:, :longest]).cpu()
        rows = torch.arange(self.rows)[:, None]
        return self.with_values({name: self.values[name][rows, order] for name in self._per_token})

    def with_values(self, values: Mapping[str, Any]) -> "Inputs":
        return dataclasses.replace(self, values={**self.values, **values})

    @functools.cached_property
    def width(self) -> int:
        """In tokens, with the padding. Speech has none."""
        return next((self.values[name].shape[1] for name in _TOKENS if name in self.values), 0)

    @property
    def shape(self) -> tuple[int, int]:
        """The widths of the tokens and of the labels."""
        return self.width, 0 if self.labels is None else self.labels.shape[1]

    @functools.cached_property
    def is_padded(self) -> bool:
        return bool(self.width) and not self.values["attention_mask"].all()

    @property
    def is_plain(self) -> bool:
        """Whether they are token ids and no more, for which any other ids can stand in a check."""
        return not self.has_media and self.values.keys() == {"input_ids", "attention_mask"}

    @functools.cached_property
    def _per_token(self) -> list[str]:
        return [name for name in self.values if self.width and _is_per_token(name)]

    @functools.cached_property
    def unclear(self) -> list[str]:
        """The values that may have a part for each token, and whose padding is unknown."""
        others = {name: x for name, x in self.values.items() if isinstance(x, Tensor) and not _is_per_token(name)}
        axes = {name: x.shape[1:2] if x.is_floating_point() else x.shape[1:] for name, x in others.items()}
        return [name for name, sizes in axes.items() if self.width in sizes and not name.startswith("decoder_")]

    @functools.cached_property
    def form(self) -> Hashable:
        """Equal for inputs that can be joined."""
        if self.rows > 1:
            return id(self)
        found: dict[str, Hashable] = {}
        for name, value in self.values.items():
            if isinstance(value, Tensor) and value.ndim:
                is_free = name in self._per_token and not self.unclear
                found[name] = (value.shape[2 * is_free :], value.dtype, value.device)
            elif isinstance(value, str | int | float):
                found[name] = value
            else:
                return id(self)
        if isinstance(ids := self.values.get("decoder_input_ids"), Tensor):
            found["start"] = tuple(ids[0, :1].tolist())  # `generate` adds a start token only if no row has one
        return frozenset(found.items()), self.left, self.has_media, self.labels is None

    def padded(self, shape: tuple[int, int], pad_id: int) -> "Inputs":
        if shape == self.shape:
            return self
        guessed = [name for name in self.unclear if self.values[name].shape[1] == self.width]  # only a check pads these
        fills = {name: pad_id if name == "input_ids" else 0 for name in self._per_token + guessed}
        values = {name: _padded(self.values[name], shape[0], fill, self.left) for name, fill in fills.items()}
        labels = None if self.labels is None else _padded(self.labels, shape[1], _NO_LABEL, left=False)
        return dataclasses.replace(self, values={**self.values, **values}, labels=labels)

    def span(self, row: int) -> slice:
        """Where a row's own tokens are."""
        length = int(self.values["attention_mask"][row].sum()) if self.is_padded else self.width
        return slice(self.width - length, self.width) if self.left else slice(0, length)


class Origin(NamedTuple):
    """The row of some inputs that one sequence starts from."""

    inputs: Inputs
    row: int = 0


def join(parts: Sequence[Inputs], pad_id: int) -> Inputs:
    """One batch from inputs of the same form."""
    if len(parts) == 1:
        return parts[0]
    shape = max(part.shape[0] for part in parts), max(part.shape[1] for part in parts)
    first, *_ = parts = [part.padded(shape, pad_id) for part in parts]
    names = [name for name, value in first.values.items() if isinstance(value, Tensor)]
    values = {**first.values, **{name: torch.cat([part.values[name] for part in parts]) for name in names}}
    labels = [part.labels for part in parts if part.labels is not None]
    rows = sum(part.rows for part in parts)
    return dataclasses.replace(first, values=values, rows=rows, labels=torch.cat(labels) if labels else None)


def lay_out(origins: Sequence[Origin], may_repeat: bool = True) -> tuple[list[Inputs], list[int]]:
    """The parts of a batch that holds these rows, and each row's place in it. Without `may_repeat`, places differ."""
    starts: dict[tuple[Inputs, int], int] = {}
    seen: dict[Origin, int] = {}
    places, total = [], 0
    for origin in origins:
        copy = seen[origin] = 0 if may_repeat else seen.get(origin, -1) + 1
        if (origin.inputs, copy) not in starts:
            starts[origin.inputs, copy] = total
            total += origin.inputs.rows
        places.append(starts[origin.inputs, copy] + origin.row)
    return [inputs for inputs, _ in starts], places
