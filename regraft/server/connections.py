"""Ends the connections that would otherwise outlast their use, and keep the server from stopping."""

import asyncio
import os
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from regraft.server import settings

_LOOK = 0.25  # seconds


async def drop_stalled(connections: Collection[Any], is_cancelled: Callable[[], bool]) -> None:
    """Runs for ever. asyncio closes a connection only once its client has read all that was sent."""
    stalled: dict[Any, tuple[int, float]] = {}  # the bytes that wait for each, and since when none has been taken
    while True:
        await asyncio.sleep(_LOOK)
        before, stalled, now = stalled, {}, time.monotonic()
        for transport in [each.transport for each in connections]:
            if waiting := transport.get_write_buffer_size():
                earlier, since = before.get(transport, (0, now))
                stalled[transport] = waiting, since if waiting == earlier else now
                if now - stalled[transport][1] > (0 if is_cancelled() else settings.PATIENCE):
                    transport.abort()


def let_go_of(sockets: Iterable[Any]) -> None:
    """In a forked child, whose copies would keep the port taken. Their numbers stay in use, as objects hold them."""
    with open(os.devnull) as nothing:
        for number in (each.fileno() for each in sockets):
            if number >= 0:
                os.dup2(nothing.fileno(), number, inheritable=False)
