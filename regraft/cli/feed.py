"""Keeps the loop busy from a source of requests that is too long to hold in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

from regraft.engine.engine import Engine
from regraft.runtime.requests import GenerateRequest, Request

Key = TypeVar("Key")

OPEN_TOKENS = 1 << 20  # of prompts, beyond which no more are read


def feed(
    engine: Engine, groups: Iterable[tuple[Key, list[GenerateRequest]]]
) -> Iterator[tuple[Key, list[GenerateRequest]]]:
    """Each group once all its requests have ended, with a result or an error. Later groups are read as room frees."""
    source, most_requests, tokens = iter(groups), 2 * engine.max_requests, 0
    group_of: dict[Request, tuple[Key, list[GenerateRequest]]] = {}
    unfinished: Counter[Request] = Counter()  # by a group's first request
    with engine.submit(look_for_changes=False) as submission:  # the builder of the requests has just looked
        updates = iter(submission)
        while True:
            while len(group_of) < most_requests and tokens < OPEN_TOKENS and (group := next(source, None)):
                requests = group[1]
                group_of.update(dict.fromkeys(requests, group))
                unfinished[requests[0]] = len(requests)
                tokens += len(requests[0].prompt)
                submission.add(requests)
            if not group_of:
                return
            first = (group := group_of.pop(next(updates).request))[1][0]
            unfinished[first] -= 1
            if not unfinished[first]:
                del unfinished[first]
                tokens -= len(first.prompt)
                yield group
