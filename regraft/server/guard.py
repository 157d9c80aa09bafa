"""What every request passes before a route sees it, and what ends it when its client leaves."""

import asyncio
import contextlib
import hmac
import re
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from regraft.server import settings
from regraft.server.errors import ApiError
from regraft.server.service import CLEAN_UP, Service

_LOCAL = r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?"
_UNQUEUED = ("GET", "HEAD")
_CLIENT_LEFT = 499  # as nginx counts it
_PART = 1 << 18  # bytes


class Guard:
    """ASGI middleware. `count` takes each request's route, status and seconds."""

    def __init__(self, app: ASGIApp, service: Service, count: Callable[[str, int, float], None]) -> None:
        self._app, self._service, self._settings, self._count = app, service, service.settings, count
        self._bytes_held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), _CLIENT_LEFT

        async def send_in_parts(message: Message) -> None:
            """Each waits for the client, so an answer that is not read keeps its place in the queue."""
            nonlocal status
            status, body = message.get("status", status), message.get("body", b"")
            starts = range(0, len(body), _PART)
            for start in starts[:-1]:
                await send({**message, "body": body[start : start + _PART], "more_body": True})
            await send({**message, "body": body[starts[-1] :]} if starts else message)

        with contextlib.ExitStack() as clean_up, contextlib.suppress(ConnectionError):
            scope[CLEAN_UP] = clean_up
            clean_up.callback(lambda: self._count(_route_of(scope), status, time.perf_counter() - started))
            try:
                self._admit(scope, headers := Headers(scope=scope), clean_up)
                await self._service.cancellable(self._serve(scope, headers, receive, send_in_parts, clean_up))
            except ConnectionError:
                raise
            except Exception as error:
                if status == _CLIENT_LEFT:  # so no answer has begun
                    await ApiError.of(error).response()(scope, receive, send_in_parts)

    def _admit(self, scope: Scope, headers: Headers, clean_up: contextlib.ExitStack) -> None:
        if (key := self._settings.api_key) is None:
            # A web page can reach this port, under its own name too if it controls that name's address.
            if not re.fullmatch(_LOCAL, headers.get("host", ""), re.IGNORECASE):
                raise ApiError(403, "With no API key, the Host header must be localhost or 127.0.0.1.")
            if not re.fullmatch(f"https?://{_LOCAL}", headers.get("origin", "http://localhost"), re.IGNORECASE):
                raise ApiError(403, "With no API key, requests from other sites' pages are refused.")
        elif scope["path"] != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
                raise ApiError(401, "Send the server's API key as a bearer token.", code="invalid_api_key")
        if scope["method"] not in _UNQUEUED:
            clean_up.enter_context(self._service.place_in_queue())

    async def _serve(
        self, scope: Scope, headers: Headers, receive: Receive, send: Send, clean_up: contextlib.ExitStack
    ) -> None:
        messages = [{"type": "http.request", "body": await self._body(headers, receive, clean_up)}]
        handler = asyncio.current_task()
        assert handler is not None

        async def receive_again() -> Message:
            return messages.pop() if messages else await asyncio.Future()

        async def cancel_on_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            handler.cancel()

        watcher = asyncio.create_task(cancel_on_hang_up())
        try:
            await self._app(scope, receive_again, send)
        finally:
            watcher.cancel()

    async def _body(self, headers: Headers, receive: Receive, clean_up: contextlib.ExitStack) -> bytes:
        limit, parts, size = self._settings.max_body_bytes, [], 0
        too_large = ApiError(413, f"A request may have up to {limit:,} bytes.", code="request_too_large")
        if int(headers.get("content-length", 0)) > limit:
            raise too_large

        @clean_up.callback
        def let_go() -> None:
            self._bytes_held -= size

        try:
            async with asyncio.timeout(settings.PATIENCE):
                while (message := await receive())["type"] == "http.request":
                    parts.append(message.get("body", b""))
                    size, self._bytes_held = size + len(parts[-1]), self._bytes_held + len(parts[-1])
                    if size > limit:
                        raise too_large
                    if size and self._bytes_held > settings.BODIES_HELD * limit:
                        raise ApiError(429, "The server holds too many large requests. Try again.", code="queue_full")
                    if not message.get("more_body"):
                        return b"".join(parts)
        except TimeoutError:
            raise ApiError(408, f"The request's body did not arrive in {settings.PATIENCE} seconds.") from None
        raise ConnectionResetError


def _route_of(scope: Scope) -> str:
    """Not the path, of which a client could make any number."""
    return getattr(scope.get("route"), "path", "none")
