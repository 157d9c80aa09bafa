"""The step loop of one rank among several.

A step that fails on one rank leaves the others inside a collective, which cannot be mended. So the rank hangs up,
they all raise, and the engine is finished.
"""

from collections import deque
from collections.abc import Sequence

from regraft.engine.loop import Loop
from regraft.engine.ranks_lifecycle import RanksLifecycle
from regraft.errors import RankError, describe
from regraft.runtime.agreement import Agreement
from regraft.runtime.requests import Request
from regraft.runtime.stepper import Stepper


class RanksLoop(Loop):
    """A loop in which calls start and are withdrawn only once all ranks agree."""

    def __init__(self, lifecycle: RanksLifecycle) -> None:
        self._ranks, self._agreement = lifecycle.ranks, Agreement(lifecycle.ranks)
        try:
            super().__init__(lifecycle)
        except BaseException:
            self._ranks.close()
            raise

    def submit(self, requests: Sequence[Request]) -> None:
        self._agreement.submit(requests)

    def withdraw(self, requests: Sequence[Request]) -> None:
        self._agreement.withdraw(requests)

    def close(self) -> None:
        self._refuse_nesting()
        self.lifecycle.model = None
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:  # a step on another thread may be waiting for a rank that will never make it
            self._ranks.abandon("This engine is closed.")
        super().close()
        self._ranks.close()

    def _end(self, request: Request) -> None:
        self._agreement.forget(request)
        super()._end(request)

    def _blame(self, error: Exception, outbox: deque[Request] | None) -> None:
        raise error

    def _step(self, outbox: deque[Request] | None) -> None:
        try:
            self._mend()
            if not (self._open or self._agreement.has_calls):
                return
            stepper = self.stepper
            assert isinstance(stepper, Stepper)
            state = stepper.resets, stepper.prepared.hooks.active, len(self._open), self.counters.generated_tokens
            calls, withdrawn = self._agreement.round(state, lag=len(stepper.tickets))
            self._inbox.extend(calls)
            for request in withdrawn:
                request.withdrawn = self._withdrawals = True
            self._inbox.extend(self._agreement.note_progress(bool(self._open or calls or stepper.tickets)))
            super()._step(outbox)
        except BaseException as error:
            stopped = f"This engine has stopped, after a step failed ({describe(error)}). Start all ranks again."
            self._ranks.abandon(str(error) if isinstance(error, RankError) else stopped)
            raise
