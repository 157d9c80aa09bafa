"""One caller's requests, from their submission until each has ended or the caller has left."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from tqdm.auto import tqdm

from regraft.engine.loop import BEFORE_LOOKING, Loop, TooEarlyError, as_arrived
from regraft.errors import RequestError
from regraft.runtime.requests import GenerateRequest, Request
from regraft.text.results import Piece

REFRESH = 0.25  # seconds between updates of a progress bar

Result = TypeVar("Result")


async def in_background(loop: Loop, work: Callable[[], Result]) -> Result:
    """The result of `work`, which looks for changes and tokenises, with the event loop left free."""
    arrival = loop.arrival()
    await asyncio.sleep(0)  # the tasks that start together arrive before any is prepared, and so share one look
    return await asyncio.wrap_future(loop.prepare_in_background(work, arrival))


def before_looking(loop: Loop, work: Callable[[], Result]) -> Callable[[], Result]:
    """Does `work` now, on the model as it was last seen, so that bad input is refused at once.

    Returns the rest of the preparation: the look for changes, and `work` again if there were any.
    """
    lifecycle, builds = loop.lifecycle, loop.lifecycle.builds
    if lifecycle.stepper is None and lifecycle.model is not None:  # it is being rebuilt
        return work
    try:
        early = as_arrived(BEFORE_LOOKING).run(work)
    except TooEarlyError:  # a tower would hold up the event loop
        return work
    except RequestError:  # the input may suit a model that has changed
        early = work()

    def rest() -> Result:
        loop.prepare()
        return early if lifecycle.builds == builds else work()

    return rest


class _Progress:
    def __init__(self, loop: Loop, total: int) -> None:
        self._counters, self.bar = loop.counters, tqdm(total=total, unit="prompt", smoothing=0)
        self._first = self._counters.generated_tokens, self._counters.prompt_tokens
        self._started = self._shown = time.monotonic()

    def show(self, ended: int, last: bool = False) -> None:
        if last or time.monotonic() - self._shown >= REFRESH:
            self._shown, self.bar.n = time.monotonic(), ended
            tokens = self._counters.generated_tokens - self._first[0] or self._counters.prompt_tokens - self._first[1]
            self.bar.set_postfix_str(f"{tokens / max(self._shown - self._started, 1e-9):,.0f} tokens/s")


class Update(NamedTuple):
    """News of a request: the next piece of its stream, or with no piece that it has ended."""

    request: Request
    piece: Piece | None = None


class Submission:
    """One caller's requests in the engine. Make one with `engine.submit`.

    Iterating over it, with `for` or `async for`, runs steps and gives an `Update` for each piece and each end, until
    no request is open. Leaving its `with` block cancels those that still are. One thread or task uses it at a time.
    """

    def __init__(self, loop: Loop, progress: bool) -> None:
        self._loop, self._wants_progress = loop, progress
        self._progress: _Progress | None = None
        self._outbox: deque[Request] = deque()  # the loop hands ended requests in, and knows the caller by it
        self._open: dict[Request, None] = {}
        self._streams: dict[Any, int] = {}  # how many of each one's pieces were given out
        self._ended = 0

    def add(self, requests: Iterable[Request]) -> None:
        """They join the next step. The samples of one prompt must come together."""
        requests = list(requests)
        if any(getattr(request, "engine_key", None) is not self._loop.key for request in requests):
            raise RequestError("Only requests from this engine's request_builder() can be submitted to it.")
        if any(request.submitted for request in requests):
            raise RequestError("A request was submitted before. Make a new one with engine.request_builder().")
        if {each for one in requests for each in one.followers} != {each for each in requests if each.follows}:
            raise RequestError("The samples of one prompt were split up. Add them in one call.")
        for request in requests:
            request.outbox, request.submitted, self._open[request] = self._outbox, True, None
            if isinstance(request, GenerateRequest) and request.pieces is not None:
                self._streams[request] = 0
        if self._progress:
            self._progress.bar.total += len(requests)
        elif self._wants_progress and requests:
            self._progress = _Progress(self._loop, len(requests))
        self._loop.submit(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Frees what these hold, without waiting. No update comes for them any more."""
        requests = list(requests)
        if any(request.outbox is not self._outbox for request in requests):
            raise RequestError("A request is not in this submission. Cancel it in the one that it was added to.")
        self._loop.withdraw(requests)
        for request in requests:
            self._open.pop(request, None)
            self._streams.pop(request, None)

    def wait(self, until: Callable[[], object]) -> None:
        """Runs steps, or waits for the thread that does, until a condition on the open requests holds."""
        while not until():
            if len(self._outbox) >= len(self._open) and set(self._outbox.copy()).issuperset(self._open) and not until():
                raise RuntimeError("All requests of this submission have ended, and the condition does not hold.")
            self._loop.advance(until, self._outbox)
            self._show_progress()

    def close(self) -> None:
        self.cancel(self._open)
        if progress := self._progress:
            self._progress = None
            progress.show(self._ended, last=True)
            progress.bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Update]:
        while self._open:
            self.wait(self._has_news)
            yield from self.news()

    async def __aiter__(self) -> AsyncIterator[Update]:
        while self._open:
            if not self._has_news():
                await asyncio.shield(asyncio.wrap_future(self._loop.advance_in_background()))
                self._show_progress()
            for update in self.news():
                yield update

    def _show_progress(self) -> None:
        if self._progress:
            self._progress.show(self._ended)

    def _has_news(self) -> bool:
        return bool(self._outbox) or any(given < len(request.pieces) for request, given in self._streams.items())

    def news(self) -> Iterator[Update]:
        """The updates that have come so far. It runs no step."""
        for request in list(self._streams):
            yield from self._new_pieces(request)
        while self._outbox:
            yield from self._new_pieces(request := self._outbox.popleft())
            if request in self._open:  # an interrupt may hand one in twice
                del self._open[request]
                self._streams.pop(request, None)
                self._ended += 1
                yield Update(request)

    def _new_pieces(self, request: Any) -> Iterator[Update]:
        while (given := self._streams.get(request)) is not None and given < len(request.pieces):
            self._streams[request] = given + 1
            yield Update(request, request.parsed(request.pieces[given]))
