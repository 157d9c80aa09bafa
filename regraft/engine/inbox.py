"""Calls that wait to enter the loop, and the search for the one that made a step fail."""

from collections import deque
from collections.abc import Collection, Sequence

from regraft.runtime.requests import Request


def calls_of(requests: Collection[Request]) -> list[list[Request]]:
    """The requests that still run, grouped by caller, in order of arrival."""
    calls: dict[int, list[Request]] = {}
    for request in requests:
        if not request.done and not request.withdrawn:
            calls.setdefault(id(request.outbox), []).append(request)
    return list(calls.values())


def forget_fork(request: Request) -> None:
    """Lets a sample start by itself. The prefix cache does what is left of the fork."""
    request.followers, request.follows = (), False


class Inbox(deque[Sequence[Request]]):
    """A queue of calls. After a failed step, the calls that shared it enter again one at a time, the newest first.

    Each must get further than it had before the next enters. So a call that fails steps is soon alone in one.
    """

    def __init__(self) -> None:
        super().__init__()
        self._suspects = 0  # the first calls of the queue
        self._on_trial: dict[Request, int] = {}  # how far each request had got

    def put_back(self, calls: list[list[Request]]) -> None:
        for call in calls:
            for request in call:
                forget_fork(request)
        self._on_trial = {}
        self.extendleft(calls)
        self._suspects = min(self._suspects + len(calls), len(self))

    def next_may_enter(self) -> bool:
        trial = self._on_trial.items()
        return not trial or any(each.done or each.withdrawn or each.first_wanted > start for each, start in trial)

    def note_entry(self) -> None:
        """The first call has entered."""
        self._on_trial = {request: request.first_wanted for request in self[0]} if self._suspects else {}
        self._suspects = max(self._suspects - 1, 0)
        self.popleft()
