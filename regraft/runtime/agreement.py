"""Agrees on when calls start and when they are withdrawn. Either takes effect once every rank has reported it."""

import collections
import hashlib
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from regraft.adapter.sharding.ranks import Ranks
from regraft.errors import RankError
from regraft.parallel_linear.collectives import PendingMessages
from regraft.runtime.requests import BeamRequest, GenerateRequest, Request
from regraft.sampling import constraints
from regraft.sampling.processors import ONLY_FROM_CALLER

# Threads may submit their calls in another order on each rank, so a call with no match waits this long for one.
_PATIENCE, _PAUSE = 100, 0.02  # rounds, and seconds between them
_SETTINGS = ["stop_strings", "logprobs", "top_logprobs", "do_sample", "temperature", "top_k", "top_p", "min_p"]
_SETTINGS += ["num_beams", "length_penalty", "early_stopping"]
_GIVEN = ["min_new_tokens", "repetition_penalty", "no_repeat_ngram_size", *ONLY_FROM_CALLER, *constraints.FIELDS]
_SEED_BYTES = 4  # at the end of a fingerprint


def fingerprint(requests: Sequence[Request]) -> bytes:
    """The caller's own processors are left out: functions cannot be compared between processes."""
    digest, seeds = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=_SEED_BYTES)
    for request in requests:
        facts: list = [type(request).__name__, request.prompt.token_ids, request.adapter]
        facts += [getattr(request, name, None) for name in ("targets", "top_count", "pooling")]
        if isinstance(request, GenerateRequest | BeamRequest):
            settings = request.generation.settings
            facts += [request.generation.limit, sorted(settings.eos_token_ids)]
            facts += [getattr(settings, name) for name in _SETTINGS]
            if calls := settings.constraint and settings.constraint.calls:
                facts += [calls.functions, calls.is_optional, calls.is_parallel]
            if settings.given:
                facts += [getattr(settings.given, name) for name in _GIVEN]
                seeds.update(f"{settings.given.seed},".encode())
        digest.update(repr(facts).encode())
        if request.prompt.embeddings is not None:
            digest.update(request.prompt.embeddings.detach().to("cpu", torch.float32).numpy().tobytes())
    return digest.digest() + seeds.digest()


class Agreed(NamedTuple):
    calls: list[Sequence[Request]]
    withdrawn: list[Request]


class Agreement:
    """One rank's view of which calls all ranks have made, and which requests all have withdrawn.

    `submit` and `withdraw` may be called by anyone at any time, and all else by the holder of the loop's lock.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._submitted: deque[tuple[bytes, Sequence[Request]]] = deque()
        self._leaving: deque[Request] = deque()
        self._rounds: deque[PendingMessages] = deque()  # posted, and not yet read
        self._unmatched: dict[bytes, deque[Sequence[Request]]] = {}  # this rank's calls
        self._offers: dict[bytes, list[int]] = {}  # how many such calls each rank has that are not matched
        self._numbers: dict[Request, int] = {}  # of open requests; they are the same on all ranks
        self._requests: dict[int, Request] = {}
        self._votes: dict[int, set[int]] = collections.defaultdict(set)  # the ranks that have withdrawn a request
        self._count = self._idle_rounds = 0

    @property
    def has_calls(self) -> bool:
        return bool(self._submitted or self._unmatched)

    def submit(self, requests: Sequence[Request]) -> None:
        if requests:
            self._submitted.append((fingerprint(requests), requests))

    def withdraw(self, requests: Sequence[Request]) -> None:
        self._leaving.extend([request for request in requests if not request.done])

    def forget(self, request: Request) -> None:
        if (number := self._numbers.pop(request, None)) is not None:
            del self._requests[number]
            self._votes.pop(number, None)

    def round(self, state: Any, lag: int) -> Agreed:
        """Reports this rank's news and `state`, which must be the same everywhere.

        The last `lag` rounds stay unread, so that the first stage of a pipeline does not wait for the last.
        """
        calls, leaving = [], []
        while self._submitted:
            key, requests = self._submitted.popleft()
            self._unmatched.setdefault(key, deque()).append(requests)
            calls.append(key)
        for _ in range(len(self._leaving)):
            if (request := self._leaving.popleft()) in self._numbers:
                leaving.append(self._numbers[request])
            elif not (request.done or request.withdrawn):  # its call has yet to start
                self._leaving.append(request)
        self._rounds.append(self._ranks.post("running a call", (state, calls, leaving)))
        agreed = Agreed([], [])
        while len(self._rounds) > lag:
            self._take_up(self._ranks.read(self._rounds.popleft()), agreed)
        return agreed

    def note_progress(self, made: bool) -> list[Sequence[Request]]:
        """Settles the unmatched calls, on all ranks in the same round, once they have long been all that there is.

        Those that differ only in their seeds are returned, since only one rank draws tokens. The others fail.
        """
        self._idle_rounds = 0 if made else self._idle_rounds + 1
        if self._idle_rounds < _PATIENCE:
            if not made:
                time.sleep(_PAUSE)
            return []
        self._idle_rounds = 0
        if calls := self._match_across_seeds():
            return calls
        first = next(iter(self._offers.values()), [])
        having = ", ".join(str(rank) for rank, count in enumerate(first) if count)
        error = RankError(
            f"The ranks were given different prompts or settings: a call was made only on rank {having} of "
            f"{self._ranks.count}. Every rank must make the same calls, so do not split the data by rank."
        )
        for request in (request for calls in self._unmatched.values() for call in calls for request in call):
            request.error = error
            request.outbox.append(request)
        self._unmatched, self._offers = {}, {}
        return []

    def _match_across_seeds(self) -> list[Sequence[Request]]:
        alike: dict[bytes, list[list[bytes]]] = {}  # each rank's fingerprints
        for key, counts in self._offers.items():
            for keys, count in zip(alike.setdefault(key[:-_SEED_BYTES], [[] for _ in counts]), counts, strict=True):
                keys += [key] * count
        return [self._match(keys) for each in alike.values() for keys in zip(*each, strict=False)]

    def _take_up(self, messages: list[Any], agreed: Agreed) -> None:
        for rank, (state, calls, leaving) in enumerate(messages):
            if state != messages[0][0]:
                raise self._ranks.out_of_step(f"rank {rank} differs from rank 0 in its hooks, cache or requests")
            for key in calls:
                counts = self._offers.setdefault(key, [0] * len(messages))
                counts[rank] += 1
                if all(counts):
                    agreed.calls.append(self._match([key] * len(messages)))
            for number in filter(self._requests.__contains__, leaving):
                self._votes[number].add(rank)
                if len(self._votes[number]) == len(messages):
                    agreed.withdrawn.append(self._requests[number])
                    self.forget(self._requests[number])

    def _match(self, keys: Sequence[bytes]) -> Sequence[Request]:
        """Takes one call from each rank, and returns this rank's."""
        for rank, key in enumerate(keys):
            self._offers[key][rank] -= 1
            if not any(self._offers[key]):
                del self._offers[key]
        own = keys[self._ranks.rank]
        requests = self._unmatched[own].popleft()
        if not self._unmatched[own]:
            del self._unmatched[own]
        for request in requests:
            self._count += 1
            self._numbers[request], self._requests[self._count] = self._count, request
        return requests
