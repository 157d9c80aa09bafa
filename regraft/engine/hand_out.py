"""Gives each request its rows of a step's output."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from regraft.engine.requests import Generating, Reading
from regraft.engine.sampler import choose
from regraft.engine.scheduler import Share


@dataclass
class Outcome:
    followers: list[tuple[Generating, Generating]] = field(
        default_factory=list
    )  # samples that began, after their leader
    last_rows: dict[Generating, int] = field(default_factory=dict)  # which gave each request its last token
    accepted: dict[Generating, int] = field(default_factory=dict)  # how many proposed tokens were right
    tokens: int = 0


def _take(outputs: Tensor, rows: list[int]) -> Tensor:
    if rows != list(range(rows[0], rows[0] + len(rows))):
        return outputs[rows]
    return outputs if len(rows) == outputs.shape[0] else outputs[rows[0] : rows[-1] + 1]


def hand_out(shares: list[Share], outputs: Tensor, choose: Callable[..., list] = choose) -> Outcome:
    outcome, row = Outcome(), 0
    sampling: list[tuple[Generating, int, list[int]]] = []  # each with its row, and the proposals in the rows after it
    for request, _, wanted in shares:
        if wanted and isinstance(request, Reading):
            request.take(outputs[row : row + wanted])
        elif wanted and isinstance(request, Generating):
            sampling.append((request, row, request.draft[: wanted - 1]))
            if wanted > 1:
                outcome.accepted[request] = 0
            for follower in request.followers:
                follower.cached_tokens, follower.follows = request.cached_tokens, False
                outcome.followers.append((request, follower))
                sampling.append((follower, row, []))
            request.followers = []
        row += wanted
    while sampling:
        rows = [row for _, row, _ in sampling]
        choices, going_on = choose(_take(outputs, rows), [request.generation for request, _, _ in sampling]), []
        for (request, row, draft), choice in zip(sampling, choices, strict=True):
            request.accept(choice)
            outcome.last_rows[request] = row
            if draft and not request.done and request.lease.tokens[-1] == draft[0]:
                outcome.accepted[request] += 1
                going_on.append((request, row + 1, draft[1:]))
        outcome.tokens += len(sampling)
        sampling = going_on
    return outcome
