"""Runs the scheduler's steps on the paged model."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from regraft.adapter.adapted import Adapted
from regraft.adapter.attention import ModelStep
from regraft.adapter.paged_model import PagedModel
from regraft.cache.manager import CacheManager, Capacity
from regraft.cache.sizing import plan_capacity
from regraft.cache.storage import Layout
from regraft.engine.executor import Executor, StepInputs
from regraft.engine.generation import Choice, Generation
from regraft.engine.hand_out import Outcome, hand_out
from regraft.engine.options import Options
from regraft.engine.requests import Generating, Request
from regraft.engine.runner import Counters, Row, Runner
from regraft.engine.sampler import choose
from regraft.engine.scheduler import Limits, Scheduler, Share, kind_of
from regraft.engine.speculation.setup import make_proposer
from regraft.kernels.batch import Segment

DEFAULT_REQUESTS = 128
LOGIT_ROWS = 128  # in a step, unless more requests run; it bounds the memory of scoring a long text


class PagedRunner(Runner):
    executor_class: Any = Executor
    default_tokens, default_requests = 512, DEFAULT_REQUESTS

    def __init__(self, adapted: Adapted, model: PagedModel, options: Options, counters: Counters) -> None:
        super().__init__(adapted, options, counters)
        layout, capacity, requests = self._plan_cache(model)
        longest = capacity.longest(self.max_length)
        if longest < (options.max_length or 0):
            remedy = "raise cache_tokens" if options.cache_tokens else "free some memory"
            raise ValueError(
                f"max_length={options.max_length}, but the cache holds {longest} tokens; lower it or {remedy}"
            )
        self.max_length, self._horizons = longest, model.horizons
        tokens = options.max_batch_tokens or self.default_tokens
        limits = Limits(tokens, max(requests, LOGIT_ROWS), requests, not model.causal)
        self.scheduler = Scheduler(CacheManager(capacity), limits, model.horizons)
        self._model, self._proposer = model, make_proposer(options.speculation, adapted, longest, options.cache_tokens)
        self.executor = self.executor_class(model, layout, capacity, limits, longest, adapted.vocabulary)
        self._shares: list[Share] = []
        self.restart()

    @property
    def pages_in_use(self) -> int:  # type: ignore[override]
        return self.scheduler.cache.pages_in_use

    @property
    def states_in_use(self) -> int:  # type: ignore[override]
        return self.scheduler.cache.states_in_use

    def add(self, request: Request) -> None:
        if not (isinstance(request, Generating) and request.follows):
            self.scheduler.add(request)

    def try_adapters(self) -> None:
        self.executor.try_adapters(self._model.has_head)

    def drop_withdrawn(self) -> None:
        self.scheduler.drop_ended(also_waiting=True)
        if self._proposer:
            self._proposer.keep_only(self.scheduler.running)

    def restart(self, give_back_memory: bool = False) -> None:
        self._shares = []
        self.scheduler.restart(self.options.prefix_cache and not self.adapted.hooks.active)
        if self._proposer:
            self._proposer.restart(give_back_memory)
        if give_back_memory:
            self.executor.release()

    def rows(self) -> list[Row]:
        if not self._shares:
            return []
        only_wanted = ModelStep.current().head_was_called
        rows = [
            Row(request.index, request.lease.computed + offset)
            for request, count, wanted in self._shares
            for offset in range(count - wanted if only_wanted else 0, count)
        ]
        first = self._shares[0].request
        return rows or [Row(first.index, first.lease.computed)]  # the head gets the first row if none is wanted

    def step(self) -> list[Request]:
        decoding = self._propose()
        started, preemptions = time.perf_counter(), self.scheduler.preemptions
        self._shares = shares = self.scheduler.plan()
        if not shares:
            return self._refuse_first()
        inputs = self._inputs(shares)
        planned = time.perf_counter()
        self.executor.storage.prepare(self.scheduler.cache.extents)
        outputs = self.executor.run(inputs, eager=self.adapted.hooks.active)
        self._shares = []
        extra = self._model.head_input_width if inputs.head else 0
        outcome = hand_out(shares, outputs[:, :-extra] if extra else outputs, self._choose)
        followers = outcome.followers
        if self._proposer and extra:
            for sampled_by, row in outcome.last_rows.items():
                self._proposer.observe(sampled_by, outputs[row, -extra:])
        sampled = time.perf_counter()

        for share in shares:
            self._commit(share, outcome)
        for request in decoding:
            request.draft = []
        for leader, follower in followers:
            if not follower.done:
                self.executor.copy_pages(self.scheduler.fork(leader, follower))
        ended: list[Request] = [share.request for share in shares if share.request.done]
        if ended:
            self.scheduler.drop_ended()
        if self._proposer:
            self._proposer.keep_only(self.scheduler.running)
        self.counters.generated_tokens += outcome.tokens
        self.counters.preemptions += self.scheduler.preemptions - preemptions
        self.counters.scheduling_seconds += planned - started + time.perf_counter() - sampled
        return ended + [follower for _, follower in followers if follower.done]

    def _plan_cache(self, model: PagedModel) -> tuple[Layout, Capacity, int]:
        options, layout = self.options, Layout(model.specs, self.options.page_size, model.backend)
        sizes = options.cache_tokens, options.max_requests, self.default_requests, self.max_length
        return layout, *plan_capacity(layout, *sizes)

    def _choose(self, logits: torch.Tensor, generations: Sequence[Generation]) -> list[Choice | Exception]:
        return choose(logits, generations)

    def _refuse_first(self) -> list[Request]:
        """A request that cannot move with the cache to itself was accepted before a rebuild made the cache smaller."""
        first = next(iter(self.scheduler.running or self.scheduler.waiting), None)
        stuck = [] if first is None else [first, *getattr(first, "followers", ())]
        for request in stuck:
            request.error = MemoryError(f"The cache now holds only {self.max_length} tokens. Free memory and refresh.")
        self.scheduler.drop_ended(also_waiting=True)
        return stuck

    def _propose(self) -> list[Generating]:
        """Returns the requests that may have been given a draft. A hook is to see no token that is thrown away."""
        if self._proposer is None or self.adapted.hooks.active:
            return []
        decoding, room = [], []
        for request in self.scheduler.running:
            if not isinstance(request, Generating):
                continue
            length, generated = len(request.lease.tokens), len(request.generation.token_ids)
            if generated and request.lease.computed == length - 1:
                decoding.append(request)
                room.append(request.generation.limit - generated - 1)
                if not self._horizons.dynamic and length <= self._horizons.original:  # past it all keys change
                    room[-1] = min(room[-1], self._horizons.original - length)
        self._proposer.propose(decoding, room)
        return decoding

    def _commit(self, share: Share, outcome: Outcome) -> None:
        request, count, _ = share
        cache, right = self.scheduler.cache, count
        if self._proposer and isinstance(request, Generating) and request in outcome.accepted:
            right = 1 + outcome.accepted[request]
            self._proposer.judge(request, count - 1, right - 1)
            self.counters.proposed_tokens += count - 1
            self.counters.accepted_tokens += right - 1
        if right < count and cache.capacity.slots:  # state cannot be cut back, so the next step computes these again
            cache.abandon(request.lease)
        else:
            cache.commit(request.lease, right)

    def _inputs(self, shares: list[Share]) -> StepInputs:
        kind = kind_of(shares[0].request)
        inputs, embeddings = StepInputs(kind.head), []
        adapted = any(share.request.adapter is not None for share in shares)
        for request, count, wanted in shares:
            lease, row = request.lease, len(inputs.ids)
            start, end = lease.computed, lease.computed + count
            inputs.segments.append(Segment(row, count, start, lease.slot, max(lease.next_slot, 0)))
            inputs.pages.append(lease.tables)
            inputs.ids += lease.tokens[start:end] + request.draft[: count - 1]
            if adapted:
                inputs.adapters += [len(self.adapted.adapters) if request.adapter is None else request.adapter] * count
            inputs.positions += self._model.positions(request.prompt.token_ids and lease.tokens, start, end)
            inputs.logit_rows += range(row + count - wanted, row + count)
            if self._horizons.original:
                inputs.horizons += self._horizons.of_tokens(range(start, end), *request.lengths())
            if kind.embeddings and request.prompt.embeddings is not None:
                embeddings.append(
                    request.prompt.embeddings[start:end].to(self.adapted.backend.device, self.adapted.dtype)
                )
        inputs.embeddings = torch.cat(embeddings) if embeddings else None
        return inputs
