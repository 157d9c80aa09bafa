"""The runner of one stage of a pipeline.

Every rank plans the same batches, and computes its own layers of each as soon as it is planned. So the cache needs to
know nothing of the pipeline: only a batch's tokens arrive late, when as many batches as there are stages have begun.
"""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from regraft.engine.parallel.runner import SplitRunner, portable, room_for
from regraft.engine.requests import Generating, Reading, Request, Scoring
from regraft.engine.sampler import choose
from regraft.engine.scheduler import Share
from regraft.parallel_linear.collectives import Mail


class _Batch(NamedTuple):
    readers: list[Reading]
    samples: list[Generating]  # each leader, then its followers
    results: Mail | None  # None if no row is wanted


class PipelineRunner(SplitRunner):
    @property
    def batches_in_flight(self) -> int:  # type: ignore[override]
        return len(self._in_flight)

    def restart(self, give_back_memory: bool = False) -> None:
        self._in_flight: deque[_Batch] = deque()
        super().restart(give_back_memory)

    def step(self) -> list[Request]:
        scheduler, stages, before = self.scheduler, self._ranks.stages, self.scheduler.preemptions
        # Equal batches keep all stages busy.
        requests = min(len(scheduler.running) + len(scheduler.waiting), scheduler._limits.requests)
        scheduler.most_shares = -(-requests // stages)
        self._shares = shares = scheduler.plan()
        self.counters.preemptions += scheduler.preemptions - before
        if shares:
            self._in_flight.append(self._launch(shares))
        if not self._in_flight:
            return self._refuse_first()
        if not shares or len(self._in_flight) == stages:
            return self._land(self._in_flight.popleft())
        return []

    def _launch(self, shares: list[Share]) -> _Batch:
        inputs, eager, stage = self._inputs(shares), self.adapted.hooks.active, self.adapted.part.stage
        assert stage is not None
        if not eager:
            self.executor.program(inputs.head, bool(inputs.adapters))  # a rehearsal must not reach the next stage
        with stage.live():
            outputs = self.executor.run(inputs, eager)
        self._shares = []

        readings: dict[Reading, slice] = {}
        samples: dict[Generating, int] = {}
        row, room = 0, 0
        for request, count, wanted in shares:
            self.scheduler.cache.commit(request.lease, count)
            if wanted and isinstance(request, Reading):
                readings[request] = slice(row, row + wanted)
                room += 32 + 16 * wanted
            elif wanted and isinstance(request, Generating):
                samples |= dict.fromkeys([request, *request.followers], row)
            row += wanted
        if not row:
            return _Batch([], [], None)
        self.scheduler.busy.update(share.request for share in shares if share.wanted)
        generations, results = [sample.generation for sample in samples], None
        if self._ranks.rank == self._ranks.sampler:
            choices = choose(outputs[list(samples.values())], generations) if samples else []
            results = [_summary(each, outputs[rows]) for each, rows in readings.items()], list(map(portable, choices))
        return _Batch(list(readings), list(samples), self._announce(results, room + room_for(generations)))

    def _land(self, batch: _Batch) -> list[Request]:
        if batch.results is None:
            return []
        ((summaries, choices),) = batch.results.read()
        self.scheduler.busy.difference_update(batch.readers, batch.samples)
        for reader, summary in zip(batch.readers, summaries, strict=True):
            if isinstance(reader, Scoring):
                reader.take_scores(summary)
            else:
                reader.take(summary.to(self.adapted.backend.device))
        for sample, choice in zip(batch.samples, choices, strict=True):
            if not sample.withdrawn:
                sample.accept(choice)
                self.counters.generated_tokens += 1
        for leader in batch.samples:
            followers, leader.followers = leader.followers, []
            for follower in followers:
                follower.cached_tokens, follower.follows = leader.cached_tokens, False
                if not (follower.done or follower.withdrawn):
                    self.executor.copy_pages(self.scheduler.fork(leader, follower))
        ended = [request for request in (*batch.readers, *batch.samples) if request.done]
        if ended:
            self.scheduler.drop_ended()
        return ended


def _summary(request: Reading, outputs: Tensor) -> Any:
    """Logits stay on the last stage."""
    return request.scores_of(outputs) if isinstance(request, Scoring) else outputs.to("cpu", copy=True)
