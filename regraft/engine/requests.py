"""The three kinds of work: generating, scoring and embedding.

Ctrl-C may come between any two lines, so each kind commits its progress with one assignment or append, and `restart`
derives everything else from that.
"""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import torch
from torch import Tensor

from regraft.cache.manager import Lease
from regraft.engine.generation import Generation
from regraft.engine.prompts import Prompt
from regraft.engine.results import Piece, Score
from regraft.engine.sampler import Choice, token_scores

POOLINGS = ("mean", "first", "last", None)


class Request(ABC):
    head = True  # whether it reads logits, or hidden states

    def __init__(self, index: int, prompt: Prompt) -> None:
        self.index, self.prompt = index, prompt
        self.outbox: deque[Request] = deque()  # where its call waits for it
        self.error: Exception | None = None
        self.withdrawn = False
        self.cached_tokens: int | None = None  # known once it has been admitted
        self.horizon = 0
        self.adapter: int | None = None  # its number among those that are loaded
        self.draft: list[int] = []  # tokens that are proposed to follow, for the coming step
        self.lease = Lease([], 0)

    def restart(self) -> None:
        """Start again with nothing cached."""
        given = self.prompt.token_ids or [0] * len(self.prompt)
        self.lease, self.draft = Lease(given + self.later_tokens(), len(given)), []

    def later_tokens(self) -> list[int]:
        """The tokens after the prompt that go through the model."""
        return []

    def lengths(self) -> tuple[int, int]:
        """Of the first forward pass that transformers would make, and of the whole sequence."""
        return self.lease.prompt_length, len(self.lease.tokens)

    @property
    def done(self) -> bool:
        return self.error is not None or self.complete

    @property
    @abstractmethod
    def complete(self) -> bool: ...

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The outputs from this position on are still needed."""

    @abstractmethod
    def result(self) -> Any: ...


class Generating(Request):
    def __init__(self, prompt: Prompt, generation: Generation, streaming: bool = False) -> None:
        super().__init__(generation.index, prompt)
        self.generation = generation
        self.pieces: list[Piece] | None = [] if streaming else None  # all so far, but for the last
        self.followers: list[Generating] = []  # other samples of the prompt, which wait for this one to compute it
        self.follows = False

    def restart(self) -> None:
        self.generation.recover()
        if self.pieces is not None and not self.complete:
            self.generation.resume_after(self.pieces)
        super().restart()

    def later_tokens(self) -> list[int]:
        return self.generation.token_ids

    @property
    def complete(self) -> bool:
        return self.generation.finish_reason is not None

    @property
    def first_wanted(self) -> int:
        return len(self.lease.tokens) - 1

    def accept(self, choice: Choice | Exception) -> None:
        if isinstance(choice, Exception):
            self.error = choice
            return
        try:
            self.generation.accept(choice)
            self.lease.tokens.append(choice.token)
            if self.pieces is not None and not self.complete and (piece := self.last_piece()):
                self.pieces.append(piece)
        except Exception as error:  # from the user's streamer or tokenizer
            self.error = error

    def last_piece(self) -> Piece | None:
        return self.generation.take_piece(self.cached_tokens or 0)

    def result(self) -> Any:
        return self.generation.completion(self.cached_tokens or 0)


class Reading(Request):
    """Takes the outputs for tokens that are all known in advance."""

    @abstractmethod
    def take(self, outputs: Tensor) -> None:
        """[rows, width], from `first_wanted` on. The next step overwrites them."""


class Scoring(Reading):
    def __init__(self, index: int, prompt: Prompt, targets: list[int]) -> None:
        super().__init__(index, prompt)
        self.targets = targets
        self._scores: list[tuple[float, bool]] = []

    def later_tokens(self) -> list[int]:
        return self.targets[:-1]

    def lengths(self) -> tuple[int, int]:
        return (len(self.prompt) + len(self.targets),) * 2

    @property
    def complete(self) -> bool:
        return len(self._scores) == len(self.targets)

    @property
    def first_wanted(self) -> int:
        return len(self.prompt) - 1 + len(self._scores)

    def take(self, outputs: Tensor) -> None:
        self.take_scores(self.scores_of(outputs))

    def scores_of(self, outputs: Tensor) -> list[tuple[float, bool]] | Exception:
        try:
            scores = token_scores(outputs, self.targets[len(self._scores) : len(self._scores) + len(outputs)])
            return list(zip(*scores, strict=True))
        except FloatingPointError as error:
            return error

    def take_scores(self, scores: list[tuple[float, bool]] | Exception) -> None:
        if isinstance(scores, Exception):
            self.error = scores
        else:
            self._scores += scores

    def result(self) -> Score:
        return Score(self.targets, [logprob for logprob, _ in self._scores], all(best for _, best in self._scores))


class Embedding(Reading):
    head = False

    def __init__(self, index: int, prompt: Prompt, pooling: str | None) -> None:
        super().__init__(index, prompt)
        self._pooling = pooling
        self._progress: tuple[int, list[Tensor]] = (len(prompt) - 1 if pooling == "last" else 0, [])

    @property
    def complete(self) -> bool:
        return self.first_wanted == len(self.prompt)

    @property
    def first_wanted(self) -> int:
        return self._progress[0]

    def take(self, outputs: Tensor) -> None:
        position, parts = self._progress
        if not outputs.isfinite().all():
            self.error = FloatingPointError(
                "The model's hidden states are NaN or infinite. If it runs in float16, load it in bfloat16 or float32."
            )
            return
        if self._pooling == "mean":
            parts = [sum(parts, outputs.double().sum(0) / len(self.prompt))]
        elif self._pooling is None or not parts:
            parts = [*parts, (outputs if self._pooling is None else outputs[0]).to(torch.float32, copy=True)]
        self._progress = position + len(outputs), parts

    def result(self) -> Tensor:
        return torch.cat(self._progress[1]).float()
