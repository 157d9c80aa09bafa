"""Decides how far each request advances in a step. There is no prefill phase and no decode phase."""

from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from regraft.cache.manager import CachedSequence, CacheManager
from regraft.layers.rotary import RopeScaling
from regraft.runtime.requests import GenerateRequest, Request


class Kind(NamedTuple):
    """Requests share a step only if they agree on what goes into the model and what comes out."""

    head: bool
    embeddings: bool
    hidden_states: bool  # of every layer and token, beside the rest


class Chunk(NamedTuple):
    """One request's part of a step."""

    request: Request
    count: int  # type: ignore[assignment]  # tokens, from the sequence's `computed` on
    wanted: int  # how many of the last of them need an output


class Plan(NamedTuple):
    """The next step. The cache has room for its chunks; with none, the oldest step in flight must end first."""

    chunks: list[Chunk]
    depth: int = 0  # how many steps may stay in flight once this one is launched
    decoding: bool = False  # each chunk is the one token that the step in flight is choosing


@dataclass(frozen=True)
class Limits:
    """The most that one step may hold."""

    tokens: int
    logit_rows: int
    requests: int
    whole_prompts: bool = False  # bidirectional attention cannot take a prompt in chunks
    stages: int = 1  # of a pipeline, each of which works on a step of its own


def kind_of(request: Request) -> Kind:
    sequence = request.sequence
    embeddings = request.feeds_embeddings and sequence.computed < sequence.prompt_length
    return Kind(request.head, embeddings, request.hidden_states is not None)


def _is_decoding(request: Request) -> bool:
    sequence = request.sequence
    return isinstance(request, GenerateRequest) and sequence.prompt_length <= sequence.computed == request.first_wanted


def _needs_only_its_token(request: Request) -> bool:
    """Whether the step after this request's can be planned before its results are known."""
    is_plain = not (request.followers or request.draft) and request.hidden_states is None
    return is_plain and isinstance(request, GenerateRequest)


def save_state_earlier(cache: CacheManager, sequence: CachedSequence, shared_pages: int) -> None:
    """Has a recurrent state saved a page before the prompts part too, for when reuse must end there."""
    if cache.capacity.slots and shared_pages > 1:
        cache.announce(replace(sequence, reusable=min((shared_pages - 1) * cache.page_size, len(sequence.tokens))))


class Scheduler:
    """The queue of requests, and all policy: who is admitted, who advances, who is preempted and when to run ahead."""

    def __init__(self, cache: CacheManager, limits: Limits, rope_scaling: RopeScaling) -> None:
        self.cache, self.limits, self._rope_scaling = cache, limits, rope_scaling
        self.preemptions = 0
        self.before_admission: Callable[[Request], None] | None = None  # it may lower the sequence's `reusable`
        self.reset(share_prefixes=True)

    def reset(self, share_prefixes: bool) -> None:
        self.cache.reset()
        self._share_prefixes = share_prefixes and not self.limits.whole_prompts
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self._last_kind: Kind | None = None

    def add(self, request: Request, first: bool = False) -> None:
        self._salt(request)
        self.cache.announce(request.sequence)
        if self.before_admission:
            save_state_earlier(self.cache, request.sequence, request.sequence.shared_pages)
        self.waiting.insert(0 if first else len(self.waiting), request)

    def fork(self, parent: Request, child: Request) -> list[tuple[int, int, int]]:
        """Start `child` from all that `parent` has computed, or queue it. Returns the pages to copy."""
        child.rope_length, child.sequence.salt = parent.rope_length, parent.sequence.salt
        child.sequence.keys = parent.sequence.keys[: parent.sequence.computed // self.cache.page_size]
        copies = self.cache.fork(parent.sequence, child.sequence) if len(self.running) < self.limits.requests else None
        if copies is None:
            self.add(child, first=True)
        else:
            self.running.append(child)
        return copies or []

    def drop_ended(self, also_waiting: bool = False) -> None:
        going_on = []
        for request in self.running:
            if request.done or request.withdrawn:  # read once, as another thread may withdraw it at any moment
                self.cache.release(request.sequence)
            else:
                going_on.append(request)
        self.running = going_on
        if also_waiting:
            self.waiting = deque(request for request in self.waiting if not (request.done or request.withdrawn))

    def room_for_drafts(self) -> dict[GenerateRequest, int]:
        """The requests that are decoding, each with the most tokens that may be proposed for it."""
        rope, room = self._rope_scaling, {}
        for request in filter(_is_decoding, self.running):
            assert isinstance(request, GenerateRequest)
            length, generation = len(request.sequence.tokens), request.generation
            most = generation.limit - len(generation.token_ids) - 1
            # Past the original length, such a model changes the frequencies of all its tokens.
            crosses = not rope.dynamic and length <= rope.original
            room[request] = min(most, rope.original - length) if crosses else most
        return room

    def plan(self, in_flight: Set[Request] = frozenset(), can_run_ahead: bool = False) -> Plan:
        """`in_flight` wait for results. With `can_run_ahead`, a step may take their next tokens from the device."""
        if self._rope_scaling.original:
            for request in self.running[::-1]:
                is_stale = self._rope_scaling.of_cache(*request.lengths()) != request.rope_length
                if is_stale and not request.is_idle and request not in in_flight:
                    self._requeue(request)
        if self.limits.stages > 1:
            return Plan(self._chunks_with_room(in_flight, frozenset()), self.limits.stages - 1)
        if not can_run_ahead:
            return Plan([] if in_flight else self._chunks_with_room(in_flight, frozenset()))
        ahead = self._going_on(in_flight)
        if in_flight and (chunks := self._decode_ahead(in_flight, ahead)):
            return Plan(chunks, depth=1, decoding=True)
        chunks = self._chunks_with_room(in_flight, ahead)
        return Plan(chunks, depth=int(all(_needs_only_its_token(chunk.request) for chunk in chunks)))

    def _chunks_with_room(self, in_flight: Set[Request], ahead: Set[Request]) -> list[Chunk]:
        chunks = self._chunks(in_flight - ahead, ahead, admit=True)
        while not chunks and not in_flight and (idle := [each for each in self.running if each.is_idle]):
            self.running.remove(idle[-1])
            self.cache.release(idle[-1].sequence)
            chunks = self._chunks(in_flight, ahead, admit=True)
        # Requests with no room wait while others finish. Only when nobody can move does the youngest make way.
        while not chunks and not in_flight and len(self.running) > 1:
            self._requeue(self.running[-1])
            self.preemptions += 1
            chunks = self._chunks(in_flight, ahead, admit=False)
        return chunks

    def _going_on(self, in_flight: Set[Any]) -> Set[Request]:
        """Those that will need another step after the token which is being chosen, on the keys that they have."""
        rope = self._rope_scaling
        going_on = {each for each in in_flight if len(each.generation.token_ids) + 1 < each.generation.limit}
        if rope.original and not rope.dynamic:
            return {each for each in going_on if len(each.sequence.tokens) != rope.original}
        return going_on

    def _decode_ahead(self, in_flight: Set[Request], ahead: Set[Request]) -> list[Chunk]:
        """One token for each running request, if that is all there is to do."""
        has_room = self.waiting and len(self.running) < self.limits.requests
        if has_room or not in_flight >= set(self.running):
            return []
        reserve = self.cache.reserve
        return [Chunk(request, 1, 1) for request in self.running if request in ahead and reserve(request.sequence, 1)]

    def _salt(self, request: Request) -> None:
        request.rope_length = self._rope_scaling.of_cache(*request.lengths())
        shared = self._share_prefixes and not request.feeds_embeddings and request.hidden_states is None
        salt = f"{request.rope_length} {request.adapter!r}".encode()
        if (source := request.prompt.source) and request.sequence.source:
            salt += source.name
            request.sequence.source.name = salt if self._share_prefixes else None
        request.sequence.salt = salt if shared else None
        request.sequence.reusable = request.first_wanted

    def _requeue(self, request: Request) -> None:
        self.running.remove(request)
        self.cache.release(request.sequence)
        self._salt(request)
        request.sequence.keys, request.sequence.shared_pages, request.draft = [], 0, []
        self.waiting.appendleft(request)

    def _next_kind(self) -> Kind | None:
        kinds = sorted({kind_of(request) for request in self.running if not request.is_idle})
        later = [kind for kind in kinds if self._last_kind is None or kind > self._last_kind]
        return (later or kinds)[0] if kinds else None

    def _chunks(self, held: Set[Request], ahead: Set[Request], admit: bool) -> list[Chunk]:
        """`ahead` each have one token more than their sequences show."""
        kind, chunks, limits = self._next_kind(), list[Chunk](), self.limits
        tokens, rows = limits.tokens, limits.logit_rows
        # Each stage of a pipeline gets an equal batch, so that none idles.
        most = -(-min(len(self.running) + len(self.waiting), limits.requests) // limits.stages)
        # Decoding comes first, so that a long prompt does not stall it.
        ready = [each for each in self.running if not each.is_idle and each not in held]
        queue = deque(sorted(ready, key=lambda each: len(each.sequence.tokens) - each.sequence.computed > 1))
        while tokens > 0 and rows > 0 and (queue or admit) and len(chunks) < most:
            request = queue.popleft() if queue else self._admit()
            if request is None:
                break
            kind = kind or kind_of(request)
            if kind_of(request) != kind:
                continue
            sequence = request.sequence
            count = (sequence.prompt_length if kind.embeddings else len(sequence.tokens)) - sequence.computed
            count += len(request.draft) + (request in ahead)
            if limits.whole_prompts and count > tokens and chunks:
                break
            if not limits.whole_prompts:
                unwanted = max(request.first_wanted - sequence.computed, 0)
                count = min(count, tokens, unwanted + rows if kind.head else count)
            if sequence.spans and (span := sequence.span_around(sequence.computed + count)):
                # The step grows to hold a span that no other prompt's tokens come before.
                grows = span.start <= sequence.computed and all(chunk.count == chunk.wanted for chunk in chunks)
                count = max((span.stop if grows else span.start) - sequence.computed, 0)
            count = count and self.cache.reserve(sequence, count, keep_state=bool(request.draft))
            if sequence.spans and (span := sequence.span_around(sequence.computed + count)):  # for lack of pages
                count = max(span.start - sequence.computed, 0)
            if not count:
                admit = False
                continue
            wanted = min(max(sequence.computed + count - request.first_wanted, 0), count)
            chunks.append(Chunk(request, count, wanted))
            tokens, rows = tokens - count, rows - (wanted if kind.head else 0)
        self._last_kind = kind
        return chunks

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) >= self.limits.requests:
            return None
        request, others = self.waiting[0], [each.sequence for each in self.running]
        if self.running and round(sum([each.places for each in self.running]) + request.places) > self.limits.requests:
            return None
        if request.sequence.shared_pages and any(self.cache.will_provide(other, request.sequence) for other in others):
            return None
        if self.before_admission:
            self.before_admission(request)
        if not self.cache.admit(request.sequence, others):
            return None
        if request.cached_tokens is None:
            request.cached_tokens = request.sequence.computed
        self.running.append(self.waiting.popleft())
        return request
