"""What the routes share: the engine, its names, the queue and the threads."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from fastapi import Request

from regraft.engine.engine import Engine
from regraft.errors import UnsupportedModelError
from regraft.server.driver import Build, Driver, Job
from regraft.server.errors import ApiError
from regraft.server.settings import Settings

CLEAN_UP = "regraft.clean_up"  # in an ASGI scope: an ExitStack that is closed however the request ends
_WORKERS = 4  # each may hold one request's decoded media
_LARGE_BODY = 1 << 15  # bytes. To tokenise more on the driver's thread would hold up all other requests

Result = TypeVar("Result")


class Service:
    """An engine as it is served. Its threads run inside its `with` block."""

    def __init__(self, engine: Engine, settings: Settings, on_engine_closed: Callable[[], None]) -> None:
        if engine.model is None:
            raise RuntimeError("This engine is closed. Make a new one with regraft.load or regraft.wrap.")
        if engine.tokenizer is None:
            raise UnsupportedModelError("The server needs a tokenizer. Give one to regraft.wrap.")
        if engine.options.ranks > 1:
            raise UnsupportedModelError("The server runs on one rank. Serve an engine with no parallelism.")
        self.engine, self.settings, self.created = engine, settings, int(time.time())
        self.name: str = settings.name or engine.model.name_or_path or type(engine.model).__name__
        if self.name in engine.adapters:
            raise ValueError(f"{self.name!r} names both the model and an adapter. Give one of them another name.")
        self.queued = 0
        self._driver = Driver(engine, on_engine_closed)
        self._workers = ThreadPoolExecutor(_WORKERS, "regraft server")
        self._handlers: set[asyncio.Task] = set()
        self.is_cancelled = False

    def __enter__(self) -> Self:
        self._driver.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._driver.close()
        self._workers.shutdown(cancel_futures=True)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.engine.adapters]

    def adapter_for(self, model: str | None, may_be_adapter: bool = True) -> str | None:
        """None for the model itself."""
        if model in (None, self.name):
            return None
        if model not in self.engine.adapters:
            served = ", ".join(map(repr, self.names))
            message = f"The model {str(model)[:200]!r} does not exist. This server has {served}."
            raise ApiError(404, message, "model", "model_not_found")
        if not may_be_adapter:
            raise ApiError(400, f"An adapter only generates and scores. Name the model {self.name!r}.", "model")
        return model

    @contextlib.contextmanager
    def place_in_queue(self) -> Iterator[None]:
        if self.queued >= self.settings.max_queue:
            raise ApiError(429, f"The server has {self.queued} requests, its limit. Try again.", code="queue_full")
        self.queued += 1
        try:
            yield
        finally:
            self.queued -= 1

    async def run(self, request: Request, build: Build, streams: bool = False) -> Job:
        """A job whose requests are in the engine. They are cancelled if the HTTP request ends first."""
        if int(request.headers.get("content-length", _LARGE_BODY)) >= _LARGE_BODY:
            built = await self.in_thread(lambda: build(self.engine.request_builder()))
            return await self._add(request, lambda _: built, streams)
        return await self._add(request, build, streams)

    async def _add(self, request: Request, build: Build, streams: bool) -> Job:
        request.scope[CLEAN_UP].callback((job := self._driver.add(build, streams)).cancel)
        await job.admitted()
        return job

    async def in_thread(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work, *arguments)

    async def cancellable(self, handling: Coroutine[Any, Any, None]) -> None:
        """Runs it as a task of its own, whose cancelling is no error unless the server is stopping."""
        self._handlers.add(task := asyncio.create_task(handling))
        try:
            if self.is_cancelled:
                task.cancel()
            await asyncio.wait([task])
        finally:
            self._handlers.remove(task)
            task.cancel()
        error = None if task.cancelled() else task.exception()
        if (task.cancelled() and self.is_cancelled) or (error and self.engine.model is None):
            raise ApiError(503, "The server is stopping.")
        if error:
            try:
                raise error
            finally:
                del error, task  # or the request's body would wait for the cycle collector

    def cancel_all(self) -> None:
        """From any thread."""
        self.is_cancelled = True
        for task in self._handlers.copy():
            with contextlib.suppress(RuntimeError):  # the loop has ended
                task.get_loop().call_soon_threadsafe(task.cancel)
