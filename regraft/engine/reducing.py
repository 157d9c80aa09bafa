"""Turns prompts' hidden states into results while later prompts still run, so that few are held at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from regraft.engine.submission import Submission
from regraft.runtime.requests import EmbedRequest

HELD_TOKENS = 2048  # their hidden states are reduced together


class StatesRequest(EmbedRequest):
    """The last hidden states of a prompt, which it holds only until they are taken."""

    def take_states(self) -> Tensor:
        states, self._progress = self.result(), (self.first_wanted, [])
        return states


def reduced(
    submission: Submission,
    requests: Sequence[StatesRequest],
    reduce: Callable[[list[StatesRequest]], Sequence[Tensor]],
) -> Iterator[tuple[int, Tensor]]:
    """Runs the requests, and gives each one's index and what `reduce` makes of it."""
    submission.add(requests)
    waiting: list[Any] = []
    tokens = 0
    for count, (request, _) in enumerate(submission, 1):
        waiting.append(request)
        tokens += len(request.prompt)
        if tokens >= HELD_TOKENS or count == len(requests):
            yield from zip([each.index for each in waiting], reduce(waiting), strict=True)
            waiting, tokens = [], 0
