"""Decides how far each request advances in a step. There is no prefill phase and no decode phase."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from regraft.cache.manager import CacheManager
from regraft.engine.requests import Generating, Request
from regraft.layers.rotary import Horizons


class Kind(NamedTuple):
    """Requests share a step only if they agree on what goes into the model and what comes out."""

    head: bool
    embeddings: bool


class Share(NamedTuple):
    request: Request
    count: int  # type: ignore[assignment]  # tokens, from the lease's `computed` on
    wanted: int  # how many of the last of them need an output


@dataclass(frozen=True)
class Limits:
    tokens: int  # in a step
    logit_rows: int
    requests: int
    whole_prompts: bool = False  # bidirectional attention cannot take a prompt in chunks


def kind_of(request: Request) -> Kind:
    lease = request.lease
    return Kind(request.head, request.prompt.embeddings is not None and lease.computed < lease.prompt_length)


class Scheduler:
    def __init__(self, cache: CacheManager, limits: Limits, horizons: Horizons) -> None:
        self.cache, self._limits, self._horizons = cache, limits, horizons
        self.preemptions = 0
        self.most_shares = limits.requests  # in a step
        self.restart(share_prefixes=True)

    def restart(self, share_prefixes: bool) -> None:
        self.cache.reset()
        self._share_prefixes = share_prefixes and not self._limits.whole_prompts
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.busy: set[Request] = set()  # running, with outputs that are still on their way through a pipeline
        self._last_kind: Kind | None = None

    def add(self, request: Request, first: bool = False) -> None:
        self._salt(request)
        self.cache.announce(request.lease)
        self.waiting.insert(0 if first else len(self.waiting), request)

    def fork(self, parent: Request, child: Generating) -> list[tuple[int, int, int]]:
        """Start `child` from all that `parent` has computed, or queue it. Returns the pages to copy."""
        child.horizon, child.lease.salt = parent.horizon, parent.lease.salt
        copies = self.cache.fork(parent.lease, child.lease) if len(self.running) < self._limits.requests else None
        if copies is None:
            self.add(child, first=True)
        else:
            self.running.append(child)
        return copies or []

    def drop_ended(self, also_waiting: bool = False) -> None:
        for request in self.running:
            if request.done or request.withdrawn:
                self.cache.release(request.lease)
        self.running = [request for request in self.running if not (request.done or request.withdrawn)]
        if also_waiting:
            self.waiting = deque(request for request in self.waiting if not (request.done or request.withdrawn))

    def plan(self) -> list[Share]:
        """The cache has room for the returned shares. They are empty only if there is no request, or some are busy."""
        if self._horizons.original:
            for request in self.running[::-1]:
                if self._horizons.of_cache(*request.lengths()) != request.horizon:
                    self._requeue(request)
        shares = self._plan(admit=True)
        # Requests with no room wait while others finish. Only when nobody can move does the youngest make way.
        while not shares and not self.busy and len(self.running) > 1:
            self._requeue(self.running[-1])
            self.preemptions += 1
            shares = self._plan(admit=False)
        return shares

    def _salt(self, request: Request) -> None:
        request.horizon = self._horizons.of_cache(*request.lengths())
        shared = self._share_prefixes and request.prompt.embeddings is None
        request.lease.salt = f"{request.horizon} {request.adapter}".encode() if shared else None
        request.lease.reusable = request.first_wanted

    def _requeue(self, request: Request) -> None:
        self.running.remove(request)
        self.cache.release(request.lease)
        self._salt(request)
        request.lease.keys, request.lease.shared_pages, request.draft = [], 0, []
        self.waiting.appendleft(request)

    def _next_kind(self) -> Kind | None:
        kinds = sorted({kind_of(request) for request in self.running})
        later = [kind for kind in kinds if self._last_kind is None or kind > self._last_kind]
        return (later or kinds)[0] if kinds else None

    def _plan(self, admit: bool) -> list[Share]:
        kind, shares = self._next_kind(), list[Share]()
        tokens, rows = self._limits.tokens, self._limits.logit_rows
        # Decoding comes first, so that a long prompt does not stall it.
        ready = [each for each in self.running if each not in self.busy] if self.busy else self.running
        queue = deque(sorted(ready, key=lambda each: len(each.lease.tokens) - each.lease.computed > 1))
        while tokens > 0 and rows > 0 and (queue or admit) and len(shares) < self.most_shares:
            request = queue.popleft() if queue else self._admit()
            if request is None:
                break
            kind = kind or kind_of(request)
            if kind_of(request) != kind:
                continue
            lease = request.lease
            count = (lease.prompt_length if kind.embeddings else len(lease.tokens)) - lease.computed
            count += len(request.draft)
            if self._limits.whole_prompts and count > tokens and shares:
                break
            if not self._limits.whole_prompts:
                count = min(count, tokens, request.first_wanted - lease.computed + rows if kind.head else count)
            count = self.cache.reserve(lease, count, keep_state=bool(request.draft))
            if not count:
                admit = False
                continue
            wanted = min(max(lease.computed + count - request.first_wanted, 0), count)
            shares.append(Share(request, count, wanted))
            tokens, rows = tokens - count, rows - (wanted if kind.head else 0)
        self._last_kind = kind
        return shares

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) >= self._limits.requests:
            return None
        request, others = self.waiting[0], [each.lease for each in self.running]
        if request.lease.shared_pages and any(self.cache.will_provide(other, request.lease) for other in others):
            return None
        if not self.cache.admit(request.lease, others):
            return None
        if request.cached_tokens is None:
            request.cached_tokens = request.lease.computed
        self.running.append(self.waiting.popleft())
        return request
