"""A server of OpenAI's API for an engine. Nothing here imports torch or FastAPI until a server is made."""

import asyncio
import atexit
import importlib.util
import os
import socket
import threading
import weakref
from typing import TYPE_CHECKING, Any, Self

from regraft.server import connections
from regraft.server.settings import LOOPBACK, Pooling, Settings

if TYPE_CHECKING:
    from regraft.engine.engine import Engine

_LIBRARIES = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")
_BACKLOG = 2048
_KEEP_ALIVE = 75  # seconds. It is longer than clients' own, or one could send on a connection as it is closed
_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()


def serve(
    engine: "Engine",
    *,
    host: str = Settings.host,
    port: int = Settings.port,
    api_key: str | None = None,
    name: str | None = None,
    pooling: Pooling | None = None,
    max_queue: int = Settings.max_queue,
    max_body_bytes: int = Settings.max_body_bytes,
    allow_media_urls: bool = False,
    media_folder: str | os.PathLike | None = None,
) -> "Server":
    """Serves an engine with OpenAI's API, on threads of its own, and returns once it takes requests.

    Args:
        host: The address to listen on. Any but 127.0.0.1 needs `api_key`.
        port: 0 takes a free one.
        api_key: What clients must send as their bearer token.
        name: The model's name in requests. By default it is the checkpoint's.
        pooling: For embeddings, if not as the checkpoint's sentence-transformers files say.
        max_queue: The most requests that run or wait. More are answered with 429.
        max_body_bytes: The largest request. A larger one is answered with 413.
        allow_media_urls: Fetch any http(s) URL that a request names as a picture.
        media_folder: Read the pictures in this folder that a request names by `file://` URLs.
    """
    from regraft.engine.engine import Engine

    if not isinstance(engine, Engine):
        raise TypeError(f"serve takes an engine, not a {type(engine).__name__}. Make one with regraft.load or wrap.")
    settings = Settings(
        host=host,
        port=port,
        api_key=api_key,
        name=name,
        pooling=pooling,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        allow_media_urls=allow_media_urls,
        media_folder=media_folder,
    )
    server = Server(settings)
    try:
        server.start(engine)
    except BaseException:
        server.close(cancel=True)
        raise
    return server


class Server:
    """A running server. It ends with `close`, with its `with` block, with its engine, or with the process.

    Attributes:
        url: Its address, such as "http://127.0.0.1:8000".
        name: The model's name in requests.
    """

    def __init__(self, settings: Settings) -> None:
        if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
            raise ImportError(f"The server needs {missing[0]}. Install regraft with its `serve` extra.")
        self._settings, self.name = settings, settings.name or ""
        host = LOOPBACK if settings.host == "localhost" else settings.host
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, settings.port), family=family, backlog=_BACKLOG)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such address"
            raise OSError(error.errno, f"Cannot listen on {host}, port {settings.port}: {cause}") from None
        # Connections inherit it. Without it, each answer on a kept connection waits 40 ms for an acknowledgement.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._http: Any = None
        self._ended = threading.Event()
        _servers.add(self)

    @property
    def base_url(self) -> str:
        """What an OpenAI client takes."""
        return f"{self.url}/v1"

    def start(self, engine: "Engine") -> None:
        import uvicorn

        from regraft.server.app import make_app
        from regraft.server.service import Service

        service = Service(engine, self._settings, on_engine_closed=lambda: self.stop(cancel=True))
        self._service, self.name = service, service.name
        # The access log is off, and the program's own logging is left as it is.
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        protocols: dict[str, Any] = {"ws": "none", "lifespan": "off", "proxy_headers": False}
        http = uvicorn.Server(uvicorn.Config(make_app(service), timeout_keep_alive=_KEEP_ALIVE, **quiet, **protocols))

        async def listen() -> None:
            watching = connections.drop_stalled(http.server_state.connections, lambda: service.is_cancelled)
            watcher = asyncio.create_task(watching)
            await http.serve([self._socket])
            watcher.cancel()

        def run() -> None:
            try:
                with service:
                    asyncio.run(listen())
            finally:
                self._socket.close()
                atexit.unregister(self._close_at_exit)
                self._ended.set()

        atexit.register(self._close_at_exit)  # a thread that is in a kernel as Python ends would abort the process
        threading.Thread(target=run, name="regraft server", daemon=True).start()
        self._http = http
        while not http.started:
            if self._ended.wait(0.01):
                raise RuntimeError("The server ended as it started. Its error is printed above.")

    def stop(self, cancel: bool = False) -> None:
        """As `close`, but it does not wait."""
        if self._http is None:
            self._socket.close()
            self._ended.set()
            return
        self._http.should_exit = True
        if cancel:
            self._service.cancel_all()

    def wait(self) -> None:
        """Returns once the server has ended."""
        self._ended.wait()

    def close(self, cancel: bool = False) -> None:
        """Takes no more requests, and finishes those that it has, or with `cancel` ends them. The engine stays open."""
        self.stop(cancel)
        self.wait()

    def _forget_in_child(self) -> None:
        clients = self._http.server_state.connections if self._http else ()
        connections.let_go_of([self._socket, *(each.transport.get_extra_info("socket") for each in clients)])
        self._http = None
        self._ended.set()

    def _close_at_exit(self) -> None:
        self.close(cancel=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self.close(cancel=kind is not None)

    def __repr__(self) -> str:
        return f"Server({self.name!r}, {'closed' if self._ended.is_set() else self.base_url})"


def _after_fork() -> None:
    for server in _servers:
        server._forget_in_child()  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
