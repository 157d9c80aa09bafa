"""The thread that runs the engine's steps for all HTTP requests, and hands their results to the event loop.

Each request has a submission of its own, so that a failed step fails only the one that caused it. All work beside the
steps takes a core from the kernels, and costs several times as much just after a step has emptied the processor's
caches. So it is done in rounds, which are further apart as there are more requests.
"""

import asyncio
import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from regraft.engine.engine import Engine
from regraft.engine.request_builder import RequestBuilder
from regraft.engine.submission import Submission
from regraft.runtime.requests import Request

Build = Callable[[RequestBuilder], Sequence[Request]]
News = list[tuple[int, Any]]  # the positions of a job's requests, each with its result or with a stream's next piece

_FEW = 16  # jobs
_IDLE = 0.25  # seconds between looks at whether the engine has been closed
_PAUSE_FOR_A_JOB, _LONGEST_PAUSE = 0.003, 0.2  # seconds


class Job:
    """The engine's requests for one HTTP request. Iterating gives their news, and raises the first error."""

    def __init__(self, build: Build, streams: bool) -> None:
        self.build, self.streams, self.loop = build, streams, asyncio.get_running_loop()
        self.is_cancelled = False
        self._mail: asyncio.Queue[News | Exception | None] = asyncio.Queue()
        # The rest is the driver's.
        self.positions: dict[Request, int] = {}  # of those that have not ended
        self.held_back: deque[Request] = deque()
        self.unsent: News = []

    def deliver(self, item: News | Exception | None) -> None:
        self._mail.put_nowait(item)

    def cancel(self) -> None:
        self.is_cancelled = True

    async def admitted(self) -> None:
        """Raises if the requests are refused. A stream must know that before its answer begins."""
        if self.streams:
            await self._next()

    async def __aiter__(self) -> AsyncIterator[News]:
        while (news := await self._next()) is not None:
            yield news

    async def results(self) -> list[Any]:
        """In the order of the requests."""
        found = {position: result async for news in self for position, result in news}
        return [found[position] for position in sorted(found)]

    async def _next(self) -> News | None:
        if isinstance(item := await self._mail.get(), Exception):
            try:
                raise item
            finally:
                del item  # or it, its traceback and the request's body would wait for the cycle collector
        return item


class Driver:
    def __init__(self, engine: Engine, on_engine_closed: Callable[[], None]) -> None:
        self._engine, self._on_engine_closed = engine, on_engine_closed
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._open: dict[Job, Submission] = {}
        self._mail: list[tuple[Job, News | Exception | None]] = []
        self._is_closed, self._last_round = False, 0.0
        self._thread = threading.Thread(target=self._run, name="regraft steps", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._arrivals.put(None)
        self._thread.join()

    def add(self, build: Build, streams: bool) -> Job:
        self._arrivals.put(job := Job(build, streams))
        return job

    def _run(self) -> None:
        while not self._is_closed:
            try:
                self._admit()
                self._send()
                if self._open:
                    self._step()
                    self._collect()
                    self._send()
                # The clients that were just answered send their next requests during this step, and so join this round.
                if len(self._open) > _FEW:
                    self._engine.step()
            except Exception as error:  # the model cannot be built any more, or the engine is closed
                for job in list(self._open):
                    self._end(job, error)
            self._send()
            if self._engine.model is None:
                self._on_engine_closed()
        for job in list(self._open):
            self._end(job, None)

    def _admit(self) -> None:
        jobs, builder = [], None
        with contextlib.suppress(queue.Empty):
            jobs.append(self._arrivals.get(block=not self._open, timeout=_IDLE))
            jobs += [self._arrivals.get_nowait() for _ in range(self._arrivals.qsize())]
        for job in (job for job in jobs if job and not job.is_cancelled):
            try:
                builder = builder or self._engine.request_builder()  # one look for changes serves all that have come
                job.positions = {request: at for at, request in enumerate(job.build(builder))}
                job.held_back, self._open[job] = deque(job.positions), self._engine.submit(look_for_changes=False)
                self._top_up(job)
                self._mail += [(job, [])] if job.streams else []
            except Exception as error:
                self._mail.append((job, error))

    def _top_up(self, job: Job) -> None:
        """A job has no more requests in the engine than can run at once, so a later job does not wait for them all."""
        held, more = job.held_back, list[Request]()
        room = self._engine.max_requests - (len(job.positions) - len(held))
        while held and (len(more) < room or held[0].follows):
            more.append(held.popleft())
        if more:
            self._open[job].add(more)

    def _step(self) -> None:
        """Runs steps until the next round is due."""
        due = self._last_round + min(_PAUSE_FOR_A_JOB * (len(self._open) - 1), _LONGEST_PAUSE)
        self._engine.step()
        while time.monotonic() < due and any(
            each.submitted and not each.done for x in self._open for each in x.positions
        ):
            self._engine.step()
        self._last_round = time.monotonic()

    def _collect(self) -> None:
        for job, submission in list(self._open.items()):
            if job.is_cancelled:
                self._end(job, None)
                continue
            try:
                self._read(job, submission)
                self._top_up(job)
            except Exception as error:
                self._end(job, error)
                continue
            if not job.positions:
                self._end(job, None)
            elif job.streams and job.unsent:
                self._mail.append((job, job.unsent))
                job.unsent = []

    @staticmethod
    def _read(job: Job, submission: Submission) -> None:
        for request, piece in submission.news():
            if piece is not None:
                job.unsent.append((job.positions[request], piece))
            else:
                last_piece = getattr(request, "last_piece", None) if job.streams else None
                job.unsent.append((job.positions.pop(request), (last_piece or request.result)()))

    def _end(self, job: Job, error: Exception | None) -> None:
        with contextlib.suppress(Exception):  # a fault of the engine's own will show in the next step
            self._open.pop(job).close()
        self._mail += [(job, job.unsent), (job, error)] if job.unsent else [(job, error)]

    def _send(self) -> None:
        mail, self._mail = self._mail, []
        if mail:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                mail[0][0].loop.call_soon_threadsafe(_deliver, mail)


def _deliver(mail: list[tuple[Job, News | Exception | None]]) -> None:
    for job, item in mail:
        job.deliver(item)
