"""Keeps the loop busy from a source of requests that is too long to hold in memory."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

from regraft.engine.loop import Loop
from regraft.engine.paged_runner import DEFAULT_REQUESTS
from regraft.engine.requests import Generating, Request

Key = TypeVar("Key")

OPEN_TOKENS = 1 << 20  # of prompts, beyond which no more are read


def feed(loop: Loop, groups: Iterable[tuple[Key, list[Generating]]]) -> Iterator[tuple[Key, list[Generating]]]:
    """Each group once all its requests have ended, with a result or an error. Later groups are read as room frees."""
    most_requests = 2 * (loop.options.max_requests or DEFAULT_REQUESTS)
    source = iter(groups)
    outbox: deque[Request] = deque()
    group_of: dict[Request, tuple[Key, list[Generating]]] = {}
    unfinished: Counter[Request] = Counter()  # by a group's first request
    tokens = 0
    try:
        while True:
            while len(group_of) < most_requests and tokens < OPEN_TOKENS and (group := next(source, None)):
                requests = group[1]
                for request in requests:
                    request.outbox, group_of[request] = outbox, group
                unfinished[requests[0]] = len(requests)
                tokens += len(requests[0].prompt)
                loop.submit(requests)
            if not group_of:
                return
            loop.advance(lambda: outbox, outbox)
            while outbox:
                # After an interrupted step, a request may be handed in twice.
                if group := group_of.pop(outbox.popleft(), None):
                    first = group[1][0]
                    unfinished[first] -= 1
                    if not unfinished[first]:
                        del unfinished[first]
                        tokens -= len(first.prompt)
                        yield group
    finally:
        loop.withdraw(list(group_of))
