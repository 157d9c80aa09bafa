"""The kinds of work: generating, searching, scoring and embedding.

Ctrl-C may come between any two lines, so each kind commits its progress with one assignment or append, and `restart`
derives everything else from that.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.cache.manager import CachedSequence
from regraft.cache.sources import CachedSource
from regraft.sampling.beams import BeamSearch
from regraft.sampling.generation import Generation
from regraft.sampling.sampler import Choice, TokenScore, token_scores
from regraft.text.messages import Reply
from regraft.text.prompts import Prompt
from regraft.text.results import Completion, Piece, Score

POOLINGS = ("mean", "first", "last", None)


class Row(NamedTuple):
    """One row of a forward pass, as a hook sees it."""

    index: int  # type: ignore[assignment]  # of the prompt, in its call
    position: int


class Request(ABC):
    """One prompt on its way through the engine, with its progress, and at the end its result or error."""

    head = True  # whether it reads logits, or hidden states
    followers: Sequence["GenerateRequest"] = ()  # other samples of the prompt, which wait for this one to compute it
    follows = False
    places: float = 1  # how many running requests it will stand for, as a prompt does for its beams
    is_idle = False  # it has nothing to compute, and keeps its cache only until others are ready

    def __init__(self, index: int, prompt: Prompt) -> None:
        self.index, self.prompt = index, prompt
        self.engine_key: object = None  # of the engine that it was built for
        self.outbox: deque[Request] = deque()  # where its call waits for it
        self.error: Exception | None = None
        self.submitted = self.withdrawn = False
        self.cached_tokens: int | None = None  # known once it has been admitted
        self.rope_length = 0
        self.adapter: str | None = None
        self.draft: list[int] = []  # tokens that are proposed to follow, for the coming step
        self.hidden_states: dict[int, Tensor] | None = None  # if wanted: by position, every layer's side by side
        self.sequence = CachedSequence([], 0)

    def restart(self) -> None:
        """Start again with nothing cached."""
        given = self.prompt.decoder_ids
        sequence = CachedSequence(given + self.later_tokens(), len(given))
        if media := self.prompt.media:
            sequence.marks, sequence.spans = media.marks, media.spans
        if source := self.prompt.source:
            sequence.source = CachedSource(len(source))
        self.sequence, self.draft = sequence, []

    @property
    def feeds_embeddings(self) -> bool:
        """To the decoder."""
        return self.prompt.embeddings is not None and self.prompt.source is None

    def later_tokens(self) -> list[int]:
        """The tokens after the prompt that go through the model."""
        return []

    def lengths(self) -> tuple[int, int]:
        """Of the first forward pass that transformers would make, and of the whole sequence."""
        return self.sequence.prompt_length, len(self.sequence.tokens)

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

    def result(self) -> Any:
        """What the request has produced. Raises the error that ended it, if one did."""
        self._require_success()
        return self._result()

    def _require_success(self) -> None:
        if self.error is not None or not self.complete:
            raise self.error or RuntimeError("This request has not ended, or was cancelled. It has no result.")

    @abstractmethod
    def _result(self) -> Any: ...


class GenerateRequest(Request):
    """One sample of a prompt. Its result is a Completion."""

    def __init__(self, prompt: Prompt, generation: Generation) -> None:
        super().__init__(generation.index, prompt)
        self.generation = generation
        self.pieces: list[Piece] | None = None  # of a stream: all so far, but for the last
        self.reply: Reply | None = None  # of a chat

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
    def done(self) -> bool:  # without a second call, as every step asks this of every request
        return self.error is not None or self.generation.finish_reason is not None

    @property
    def first_wanted(self) -> int:
        return len(self.sequence.tokens) - 1

    def accept(self, choice: Choice | Exception) -> None:
        if isinstance(choice, Exception):
            self.error = choice
            return
        try:
            self.generation.accept(choice)
            self.sequence.tokens.append(choice.token)
            if self.pieces is not None and not self.complete and (piece := self._take_piece()):
                self.pieces.append(piece)
        except Exception as error:  # from the user's streamer or tokenizer
            self.error = error

    def last_piece(self) -> Piece:
        """The piece that ends a stream, and holds the result."""
        self._require_success()
        return self.parsed(self._take_piece())

    def parsed(self, piece: Piece) -> Piece:
        """For each piece in turn. It is left to the reader, so that a step which is interrupted loses nothing."""
        return self.reply.with_delta(piece) if self.reply else piece

    def _take_piece(self) -> Any:
        return self.generation.take_piece(self.cached_tokens or 0)

    def _result(self) -> Completion:
        completion = self.generation.completion(self.cached_tokens or 0)
        return self.reply.with_message(completion) if self.reply else completion


class BeamRequest(Request):
    """The output of a beam search that has this `rank` among its best. Its result is a Completion."""

    def __init__(self, prompt: Prompt, search: BeamSearch, rank: int) -> None:
        super().__init__(search.generation.index, prompt)
        self.search, self.rank, self.generation = search, rank, search.generation
        self.reply: Reply | None = None

    @property
    def complete(self) -> bool:
        return self.search.state.has_ended

    @property
    def first_wanted(self) -> int:
        return self.search.steps

    def last_piece(self) -> Piece:
        """The only piece of a stream, since any token may change until the search ends."""
        completion = self.result()
        piece = Piece(completion.text, completion.token_ids, completion, completion.logprobs, completion.top_logprobs)
        return self.reply.with_delta(piece) if self.reply else piece

    def _result(self) -> Completion:
        completion = self.generation.with_output(self.search.best(self.rank).choices).completion(
            self.cached_tokens or 0
        )
        return self.reply.with_message(completion) if self.reply else completion


class PrefillRequest(Request):
    """A request whose tokens are all known in advance, and which only reads their outputs."""

    top_count = 0  # of the likeliest tokens in each place that its result names

    @abstractmethod
    def summary(self, outputs: Tensor) -> Any:
        """What to keep of [rows, width], from `first_wanted` on, or an exception. Only the last stage computes it."""

    def take(self, summary: Any) -> None:
        if isinstance(summary, Exception):
            self.error = summary
        else:
            self._advance(summary)

    @abstractmethod
    def _advance(self, summary: Any) -> None: ...


class ScoreRequest(PrefillRequest):
    """The log-probabilities of given tokens after a prompt. Its result is a Score."""

    def __init__(self, index: int, prompt: Prompt, targets: list[int]) -> None:
        super().__init__(index, prompt)
        self.targets = targets
        self._scores: list[TokenScore] = []

    @property
    def _given(self) -> int:
        return len(self.prompt.source.start if self.prompt.source else self.prompt)

    def later_tokens(self) -> list[int]:
        return self.targets[:-1]

    def lengths(self) -> tuple[int, int]:
        return (self._given + len(self.targets),) * 2

    @property
    def complete(self) -> bool:
        return len(self._scores) == len(self.targets)

    @property
    def first_wanted(self) -> int:
        return self._given - 1 + len(self._scores)

    def summary(self, outputs: Tensor) -> list[TokenScore] | Exception:
        try:
            first = len(self._scores)
            return token_scores(outputs, self.targets[first : first + len(outputs)], self.top_count)
        except FloatingPointError as error:
            return error

    def _advance(self, summary: list[TokenScore]) -> None:
        self._scores += summary

    def _result(self) -> Score:
        logprobs, is_greedy = [each[0] for each in self._scores], all(each[1] for each in self._scores)
        likeliest = [each[2] or {} for each in self._scores] if self.top_count else None
        return Score(self.targets, logprobs, is_greedy, likeliest)


class EmbedRequest(PrefillRequest):
    """The last hidden states of a prompt, pooled or not. Its result is a tensor."""

    head = False

    def __init__(self, index: int, prompt: Prompt, pooling: str | None) -> None:
        super().__init__(index, prompt)
        self.pooling = pooling
        self._progress: tuple[int, list[Tensor]] = (len(prompt) - 1 if pooling == "last" else 0, [])

    @property
    def complete(self) -> bool:
        return self.first_wanted == len(self.prompt)

    @property
    def first_wanted(self) -> int:
        return self._progress[0]

    def summary(self, outputs: Tensor) -> Tensor | Exception:
        if not outputs.isfinite().all():
            return FloatingPointError(
                "The model's hidden states are NaN or infinite. If it runs in float16, load it in bfloat16 or float32."
            )
        return outputs.to(torch.float32, copy=True)  # the next step overwrites them

    def _advance(self, summary: Tensor) -> None:
        position, parts = self._progress
        if self.pooling == "mean":
            parts = [sum(parts, summary.double().sum(0) / len(self.prompt))]
        elif self.pooling is None or not parts:
            parts = [*parts, summary if self.pooling is None else summary[0].clone()]
        self._progress = position + len(summary), parts

    def _result(self) -> Tensor:
        return torch.cat(self._progress[1]).float()
