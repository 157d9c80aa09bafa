"""A batch of sequences that grow a token at a time, and whose rows can be dropped, repeated and reordered."""

from collections.abc import Sequence

import torch
from torch import Tensor

from regraft.adapter.fallback.batching import Batching, Job
from regraft.adapter.fallback.inputs import Origin, join, lay_out
from regraft.adapter.fallback.model import Run

_IDLE_SHARE = 8  # dropping rows copies the cache, so it waits until one in this many is idle


class Decoding:
    """Sequences that share their forward passes. Call `logits`, then `select` if need be, then `append`, and again.

    Only `logits` computes. A model has one decoding at a time, and after an exception that one is spent.

    Args:
        origins: One for each row, all of one form; a repeated one is computed once. Widths may differ only if
            `Batching.pads` allows it.
    """

    def __init__(self, batching: Batching, origins: Sequence[Origin]) -> None:
        self._batching, self._origins = batching, list(origins)
        self._tokens: list[list[int]] = [[] for _ in origins]
        self._run: Run | None = None
        self._places: list[int] = []  # of the rows, in the run
        self.start = 0  # after a pass: how many tokens the decoder starts with, padding included
        self.eos = frozenset[int]()  # after a pass: see `Handover`

    @property
    def appended(self) -> int:
        """The tokens that each row has after its prompt."""
        return len(self._tokens[0])

    def select(self, rows: Sequence[int]) -> None:
        """Row i goes on from what was row `rows[i]`. Rows may be repeated or left out."""
        self._origins, self._tokens = [self._origins[row] for row in rows], [self._tokens[row].copy() for row in rows]
        self._places = [self._places[row] for row in rows] if self._run else []

    def append(self, tokens: Sequence[int]) -> None:
        """One token for each row."""
        for row, token in zip(self._tokens, tokens, strict=True):
            row.append(token)

    def logits(self) -> Tensor:
        """[rows, vocabulary], for each row's next token. The caller must not write to them."""
        return self._catch_up(every=False)[:, -1]

    def logits_along(self, continuations: Sequence[list[int]]) -> Tensor:
        """[rows, tokens, vocabulary]: those that predict each token of a continuation. For a new decoding."""
        longest = max(map(len, continuations))
        self._tokens = [(tokens + tokens[-1:] * longest)[: longest - 1] for tokens in continuations]
        return self._catch_up(every=True)

    def _catch_up(self, every: bool) -> Tensor:
        """[rows, tokens, vocabulary]: of the last pass, or of every one."""
        batching, first = self._batching, self._origins[0].inputs
        if self._run and self._has_repeats() and not self._reorders(self._run):
            self._run = None  # everything is fed again
        if self._run is None:
            may_repeat = len(set(self._origins)) < len(self._origins) and batching.reorders(first)
            parts, self._places = lay_out(self._origins, may_repeat)
            if len(parts) > 1 and not batching.joins(Job.DECODE, first):
                return self._each_alone(every)
            self._run = Run(batching.model, join(parts, batching.model.pad_id))
            self.start, self.eos = self._run.start, self._run.eos
            if self.appended and self._has_repeats() and not self._reorders(self._run):
                return self._each_alone(every)
        run, found = self._run, []
        while run.fed < self.appended:
            if every:
                found.append(self._latest(run))
            self._feed(run)
        return torch.cat([*found, self._latest(run)], 1) if found else self._latest(run)

    def _has_repeats(self) -> bool:
        return len(set(self._places)) < len(self._places)

    def _reorders(self, run: Run) -> bool:
        return not run.reads_media_again and self._batching.reorders(self._origins[0].inputs)

    def _latest(self, run: Run) -> Tensor:
        return run.logits if self._places == list(range(run.rows)) else run.logits[self._places]

    def _feed(self, run: Run) -> None:
        idle = run.rows - len(self._places)
        if self._has_repeats() or (idle * _IDLE_SHARE >= run.rows and self._reorders(run)):
            run.reorder(self._places)
            self._places = list(range(run.rows))
        at_once = self.appended - run.fed > 1 and self._batching.feeds_at_once(self._origins[0].inputs)
        new = slice(run.fed, None if at_once else run.fed + 1)
        tokens = [self._tokens[0][new]] * run.rows  # an idle row takes any
        for place, row in zip(self._places, self._tokens, strict=True):
            tokens[place] = row[new]
        run.feed(tokens)

    def _each_alone(self, every: bool) -> Tensor:
        self._run, found = None, []
        for origin, tokens in zip(self._origins, self._tokens, strict=True):
            alone = Decoding(self._batching, [origin])
            alone._tokens = [tokens]
            found.append(alone._catch_up(every))
            self.start, self.eos = alone.start, alone.eos
        return torch.cat(found)
