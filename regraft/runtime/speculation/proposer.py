"""How much to propose for a request, whoever proposes it."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.runtime.requests import GenerateRequest

SPARE_ROWS = 32  # past about this many rows in a step, one more costs as much as a token of its own
LONGEST_PAUSE = 64  # steps


@dataclass
class _Pace:
    length: int = 2
    pause: int = 0  # steps until the next proposal
    debt: float = 0.0  # how far the recent proposals have cost more than they gave, in steps


class Proposer(ABC):
    """A cheap source of likely next tokens, with the pace at which each request gets them."""

    longest = 4

    def __init__(self, backend: Backend) -> None:
        # Of proposing and checking one token, as a share of a step. A GPU's step takes no longer with a few more rows.
        self.cost = 0.1 if backend.name == "triton" else 0.25
        self._paces: weakref.WeakKeyDictionary[GenerateRequest, _Pace] = weakref.WeakKeyDictionary()
        self.state: dict[GenerateRequest, Any] = {}  # a subclass's own. Not weak: an entry must go through `_forget`

    def is_due(self, requests: Sequence[GenerateRequest]) -> bool:
        """Whether proposals are likely once these have their next tokens. If not, a step goes by without any."""
        paces = {request: self._paces.setdefault(request, _Pace()) for request in requests[: SPARE_ROWS + 1]}
        if len(requests) <= SPARE_ROWS and any(not pace.pause and self.may_guess(x) for x, pace in paces.items()):
            return True
        for pace in paces.values():
            pace.pause = max(pace.pause - 1, 0)
        return False

    def may_guess(self, request: GenerateRequest) -> bool:
        """Judged without its newest token."""
        return True

    def propose(self, requests: Sequence[GenerateRequest], room: Sequence[int]) -> None:
        """Sets the `draft` of requests that are decoding, each to at most its room."""
        most, asked = min(self.longest, SPARE_ROWS // max(len(requests), 1)), []
        for request, limit in zip(requests, room, strict=True):
            pace = self._paces.setdefault(request, _Pace())
            if pace.pause:
                pace.pause -= 1
            elif (count := min(pace.length, most, limit)) > 0:
                asked.append((request, count))
        for (request, count), draft in zip(asked, self.guess(asked) if asked else (), strict=True):
            request.draft = draft[:count]

    def judge(self, request: GenerateRequest, proposed: int, accepted: int) -> None:
        """Proposals grow while they are right. Once they stop paying, they come at ever longer intervals."""
        pace = self._paces[request]
        pace.length = min(2 * pace.length, self.longest) if accepted == proposed else max(accepted, pace.length // 2, 1)
        pace.debt = min(max(pace.debt + self.cost * proposed - accepted, -4), 2)
        if pace.debt > 0 and accepted < proposed:
            pace.pause = min(int(16**pace.debt), LONGEST_PAUSE)

    @abstractmethod
    def guess(self, asked: Sequence[tuple[GenerateRequest, int]]) -> list[list[int]]:
        """Up to that many tokens to follow each request's last."""

    def observe(self, request: GenerateRequest, hidden: Tensor) -> None:  # noqa: B027
        """The head's input at the row that gave the request's last token. It is valid until the next step."""

    def keep_only(self, requests: Sequence[object]) -> None:
        """The others have ended or been preempted."""
        for request in set(self.state).difference(requests):
            self._forget(self.state.pop(request))

    def _forget(self, state: Any) -> None:  # noqa: B027
        """Frees what the state of a request holds."""

    def reset(self, give_back_memory: bool) -> None:
        """As for the stepper."""
        self.state.clear()
