"""One caller's requests, from their submission until each has ended or the caller has left."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from regraft.engine.loop import Loop, as_arrived
from regraft.engine.requests import Generating, Request
from regraft.engine.results import Piece
from regraft.errors import RequestError

REFRESH = 0.25  # seconds between updates of a progress bar

Prepared = TypeVar("Prepared")


async def prepared(loop: Loop, work: Callable[[], Prepared]) -> Prepared:
    """The result of `work`, which looks for changes and tokenises, with the event loop left free."""
    arrival = loop.arrival()
    await asyncio.sleep(0)  # the tasks that start together arrive before any is prepared, and so share one look
    return await asyncio.wrap_future(loop.prepare_in_background(work, arrival))


def before_looking(loop: Loop, work: Callable[[], Prepared]) -> Callable[[], Prepared]:
    """Does `work` now, on the model as it was last seen, so that bad input is refused at once.

    Returns the rest of the preparation: the look for changes, and `work` again if there were any.
    """
    builds = loop.builds
    if loop.is_rebuilding:
        return work
    try:
        early = as_arrived(-1).run(work)
    except RequestError:  # the input may suit a model that has changed
        early = work()

    def rest() -> Prepared:
        loop.prepare()
        return early if loop.builds == builds else work()

    return rest


class Progress:
    def __init__(self, loop: Loop, total: int, shown: bool) -> None:
        self._counters = loop.counters
        self._bar = tqdm(total=total, unit="prompt", smoothing=0) if shown and total else None
        self._first = self._counters.generated_tokens, self._counters.prompt_tokens
        self._started = self._shown = time.monotonic()

    def update(self, ended: int, last: bool = False) -> None:
        if self._bar is None or (time.monotonic() - self._shown < REFRESH and not last):
            return
        self._shown = time.monotonic()
        tokens = self._counters.generated_tokens - self._first[0] or self._counters.prompt_tokens - self._first[1]
        self._bar.n = ended
        self._bar.set_postfix_str(f"{tokens / max(self._shown - self._started, 1e-9):,.0f} tokens/s")
        if last:
            self._bar.close()


class Call:
    """Iterating gives the requests as they end, and for a streamed one its pieces before that."""

    def __init__(self, loop: Loop, requests: Sequence[Request], progress: bool = False) -> None:
        self._loop, self.requests, self._shown = loop, requests, progress
        self._outbox: deque[Request] = deque()
        self._ended: set[Request] = set()  # after an interrupted step, a request may be handed in twice
        for request in requests:
            request.outbox = self._outbox
        streamed = requests[0] if len(requests) == 1 else None
        self._pieces = streamed.pieces if isinstance(streamed, Generating) and streamed.pieces is not None else []
        self._delivered = 0  # of the pieces

    def __iter__(self) -> Iterator[Any]:
        progress = Progress(self._loop, len(self.requests), self._shown)
        try:
            self._loop.submit(self.requests)
            while len(self._ended) < len(self.requests):
                self._loop.advance(self._has_news, self._outbox)
                yield from self._news()
                progress.update(len(self._ended))
        finally:
            self._loop.withdraw(self.requests)
            progress.update(len(self._ended), last=True)

    async def __aiter__(self) -> AsyncIterator[Any]:
        progress = Progress(self._loop, len(self.requests), self._shown)
        try:
            self._loop.submit(self.requests)
            while len(self._ended) < len(self.requests):
                if not self._has_news():
                    await asyncio.shield(asyncio.wrap_future(self._loop.advance_in_background()))
                for item in self._news():
                    yield item
                progress.update(len(self._ended))
        finally:
            self._loop.withdraw(self.requests)
            progress.update(len(self._ended), last=True)

    def _has_news(self) -> bool:
        return bool(self._outbox) or self._delivered < len(self._pieces)

    def _news(self) -> Iterator[Request | Piece]:
        while self._has_news():
            if self._delivered < len(self._pieces):
                self._delivered += 1
                yield self._pieces[self._delivered - 1]
            elif (request := self._outbox.popleft()) not in self._ended:
                if request.error is not None:
                    raise request.error
                self._ended.add(request)
                yield request
