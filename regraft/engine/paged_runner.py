"""Runs the scheduler's steps on the paged model."""

import time

import torch
from torch import Tensor

from regraft.adapter.adapted import Adapted
from regraft.adapter.attention import ModelStep
from regraft.adapter.paged_model import PagedModel
from regraft.cache.manager import CacheManager
from regraft.cache.sizing import plan_capacity
from regraft.cache.storage import Layout
from regraft.engine.executor import Executor, StepInputs
from regraft.engine.options import Options
from regraft.engine.requests import Generating, Reading, Request
from regraft.engine.runner import Counters, Row, Runner
from regraft.engine.sampler import choose
from regraft.engine.scheduler import Limits, Scheduler, Share, kind_of
from regraft.kernels.batch import Segment

DEFAULT_REQUESTS = 128
LOGIT_ROWS = 128  # in a step, unless more requests run; it bounds the memory of scoring a long text


class PagedRunner(Runner):
    def __init__(self, adapted: Adapted, model: PagedModel, options: Options, counters: Counters) -> None:
        super().__init__(adapted, options, counters)
        layout = Layout(model.specs, options.page_size, model.backend)
        capacity, requests = plan_capacity(
            layout, options.cache_tokens, options.max_requests, DEFAULT_REQUESTS, self.max_length
        )
        longest = capacity.longest(self.max_length)
        if longest < (options.max_length or 0):
            remedy = "raise cache_tokens" if options.cache_tokens else "free some memory"
            raise ValueError(
                f"max_length={options.max_length}, but the cache holds {longest} tokens; lower it or {remedy}"
            )
        self.max_length, self._horizons = longest, model.horizons
        limits = Limits(options.max_batch_tokens, max(requests, LOGIT_ROWS), requests, not model.causal)
        self.scheduler = Scheduler(CacheManager(capacity), limits, model.horizons)
        self.executor = Executor(model, layout, capacity, limits, longest, adapted.vocabulary)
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

    def drop_withdrawn(self) -> None:
        self.scheduler.drop_ended(also_waiting=True)

    def restart(self, give_back_memory: bool = False) -> None:
        self._shares = []
        self.scheduler.restart(self.options.prefix_cache and not self.adapted.hooks.active)
        if give_back_memory:
            self.executor.release()

    def rows(self) -> list[Row]:
        if not self._shares:
            return []
        only_wanted = ModelStep.current().head_was_called
        return [
            Row(request.index, request.lease.computed + offset)
            for request, count, wanted in self._shares
            for offset in range(count - wanted if only_wanted else 0, count)
        ]

    def step(self) -> list[Request]:
        started, preemptions = time.perf_counter(), self.scheduler.preemptions
        self._shares = shares = self.scheduler.plan()
        if not shares:
            return []
        inputs = self._inputs(shares)
        planned = time.perf_counter()
        outputs = self.executor.run(inputs, eager=self.adapted.hooks.active)
        self._shares = []
        followers = self._hand_out(shares, outputs)
        sampled = time.perf_counter()

        for request, count, _ in shares:
            self.scheduler.cache.commit(request.lease, count)
        for leader, follower in followers:
            if not follower.done:
                self.executor.copy_pages(self.scheduler.fork(leader, follower))
        ended: list[Request] = [share.request for share in shares if share.request.done]
        if ended:
            self.scheduler.drop_ended()
        self.counters.preemptions += self.scheduler.preemptions - preemptions
        self.counters.scheduling_seconds += planned - started + time.perf_counter() - sampled
        return ended + [follower for _, follower in followers if follower.done]

    def _inputs(self, shares: list[Share]) -> StepInputs:
        kind = kind_of(shares[0].request)
        inputs, embeddings = StepInputs(kind.head), []
        for request, count, wanted in shares:
            lease, row = request.lease, len(inputs.ids)
            start, end = lease.computed, lease.computed + count
            inputs.segments.append(Segment(row, count, start, lease.slot, max(lease.next_slot, 0)))
            inputs.pages.append(lease.tables)
            inputs.ids += lease.tokens[start:end]
            inputs.positions += range(start, end)
            inputs.logit_rows += range(row + count - wanted, row + count)
            if self._horizons.original:
                inputs.horizons += self._horizons.of_tokens(range(start, end), *request.lengths())
            if kind.embeddings and request.prompt.embeddings is not None:
                embeddings.append(
                    request.prompt.embeddings[start:end].to(self.adapted.backend.device, self.adapted.dtype)
                )
        inputs.embeddings = torch.cat(embeddings) if embeddings else None
        return inputs

    def _hand_out(self, shares: list[Share], outputs: Tensor) -> list[tuple[Generating, Generating]]:
        """Gives each request its rows. Returns the samples that have begun, each with the one that it follows."""
        sampling: list[Generating] = []
        rows, followers, row = [], [], 0
        for request, _, wanted in shares:
            if wanted and isinstance(request, Reading):
                request.take(outputs[row : row + wanted])
            elif wanted and isinstance(request, Generating):
                sampling.append(request)
                rows.append(row)
                for follower in request.followers:
                    follower.cached_tokens, follower.follows = request.cached_tokens, False
                    followers.append((request, follower))
                    sampling.append(follower)
                    rows.append(row)
                request.followers = []
            row += wanted
        if sampling:
            logits = outputs if not followers and len(rows) == len(outputs) else outputs[rows]
            for request, choice in zip(sampling, choose(logits, [each.generation for each in sampling]), strict=True):
                request.accept(choice)
            self.counters.generated_tokens += len(sampling)
        return followers
