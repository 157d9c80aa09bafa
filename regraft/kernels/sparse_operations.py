"""The operations of attention over chosen keys. Their pages have a `RowLayout`, and the step's entries are written.

A token sees the entries that it or an earlier token has written.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.kernels.operations import Operation, Pages, Scoring


@dataclass(frozen=True, eq=False)
class ChooseKeys(Operation):
    """An indexer's choice: queries [T, heads, key_dim] -> int32 [T, heads, count], on pages of one head.

    A candidate is a run of `block` entries, and its score is the greatest of `query @ key` in it. Each list has the
    best candidates in ascending order, and -1 in the places that are left over. Of equal ones, the earlier wins.

    With weights [T, heads] there is one list, [T, 1, count], and an entry's score is `weights @ relu(queries @ key)`.
    A third input [T, 1, n] limits the choice to those runs of `within_block` candidates, unless all candidates fit.
    """

    pages: Pages
    count: int
    block: int = 1
    first: int = 0  # so many of the first and last candidates are always chosen, and are part of the count
    last: int = 0
    counts_unfinished: bool = False  # the entry that is still to be written is a candidate too, with a score of 0
    within_block: int = 1
    tail: bool = False  # each list gets one more place, with the number of the entry that is written next

    def __post_init__(self) -> None:
        if self.count < max(self.first + self.last, 1):
            raise ValueError(f"an indexer has a budget of {self.count}, and must choose {self.first + self.last or 1}")

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (1 if len(inputs) > 1 else inputs[0].shape[1], self.count + self.tail)

    def output_dtype(self, *inputs: Tensor) -> torch.dtype:
        return torch.int32


@dataclass(frozen=True, eq=False)
class SparseAttention(Operation):
    """queries [T, query heads, key_dim], chosen [T, 1 or heads, count] -> [T, query heads, value_dim]

    `chosen` numbers runs of `block` entries in ascending order, with -1 anywhere for none. No other entry is read.
    Without it, all entries are chosen. The same softmax also takes the last `window` tokens of `recent`.
    """

    pages: Pages
    scoring: Scoring
    block: int = 1
    recent: Pages | None = None  # with rows like those of `pages`
    window: int = 0

    def __post_init__(self) -> None:
        forms = {(x.heads, x.key_dim, x.width, x.data.dtype) for x in (self.pages, self.recent or self.pages)}
        if len(forms) > 1:
            raise ValueError("an attention call has keys of two shapes")

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (inputs[0].shape[1], self.pages.value_dim)


@dataclass(frozen=True, eq=False)
class ReadRecent(Operation):
    """The rows that the last `count` tokens wrote, with zeros before position 0: any [T, ...] -> [T, count, width]"""

    pages: Pages  # of one head
    count: int

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (self.count, self.pages.width)
