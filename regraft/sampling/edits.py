"""The logits processors that the sampler applies itself. Their `__call__` serves a chain that has others too."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from regraft.kernels.draws import DrawRow


class Edit:
    """A processor that can describe itself to the sampler."""

    turn = 0  # the sampler applies edits in this order. Those of turn 0 only rule tokens out, so any place will do
    keeps_state = False  # whether it must be shown only tokens that stand

    def describe(self, row: DrawRow, ids: array) -> None:
        """`ids` are the row's tokens so far."""
        raise NotImplementedError


class RuledOut(Edit):
    """Rules out some tokens while a row has one of these `lengths`."""

    def __init__(self, tokens: Sequence[int], lengths: range) -> None:
        self._tokens, self._lengths = array("i", (token for token in tokens if 0 <= token < 1 << 31)), lengths

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] not in self._lengths:
            return scores
        tokens = [token for token in self._tokens if token < scores.shape[1]]
        return scores.index_fill(1, torch.tensor(tokens, dtype=torch.long, device=scores.device), -math.inf)

    def describe(self, row: DrawRow, ids: array) -> None:
        if len(ids) in self._lengths:
            row.ruled_out = row.ruled_out + self._tokens if row.ruled_out else self._tokens


class Bias(Edit):
    """Adds to the logits of some tokens, which are distinct and within the vocabulary."""

    turn = 1

    def __init__(self, pairs: Sequence[tuple[int, float]]) -> None:
        self._tokens, self._biases = array("i", (token for token, _ in pairs)), array("f", (bias for _, bias in pairs))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = torch.tensor(self._tokens, dtype=torch.long, device=scores.device)
        return scores.index_add(1, tokens, scores.new_tensor(self._biases)[None])

    def describe(self, row: DrawRow, ids: array) -> None:
        row.biased, row.biases = self._tokens, self._biases


@dataclass
class _Repetition(Edit):
    """Stands for transformers' processor."""

    turn = 2
    penalty: float

    def describe(self, row: DrawRow, ids: array) -> None:
        row.history, row.repetition = ids, self.penalty


@dataclass
class UsePenalties(Edit):
    """Lowers the logit of each token of the output: by `presence`, and by `frequency` for each use."""

    turn = 3
    presence: float
    frequency: float
    first_new: int

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        new = input_ids[:, self.first_new :]
        uses = torch.zeros_like(scores).scatter_add_(1, new, scores.new_ones(new.shape))
        return scores - (uses * self.frequency + (uses > 0) * self.presence)

    def describe(self, row: DrawRow, ids: array) -> None:
        row.history, row.first_new, row.presence, row.frequency = ids, self.first_new, self.presence, self.frequency


def as_edits(chain: Sequence[Any]) -> list[Edit] | None:
    """None unless the sampler can do all that these processors do."""
    edits = [_Repetition(each.penalty) if _is_plain_repetition(each) else each for each in chain]
    if not all(isinstance(each, Edit) for each in edits):
        return None
    turns = [each.turn for each in edits if each.turn]
    return edits if turns == sorted(set(turns)) else None


def _is_plain_repetition(processor: Any) -> bool:
    return type(processor) is RepetitionPenaltyLogitsProcessor and processor.prompt_ignore_length is None
