"""Runs steps on the Triton backend, and keeps the GPU a step ahead of the host while requests decode.

A decode step needs nothing from the one before it but the sampled ids, and those are on the device. So it is launched
before the host has seen them. A request that turns out to have ended has then cost one row too many; its pages can be
given away at once, since the device runs whatever writes to them next after that row.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from regraft.adapter.adapted import Adapted
from regraft.adapter.paged_model import PagedModel
from regraft.cache.storage import ProbeStorage
from regraft.engine.executor import StepInputs
from regraft.engine.gpu_executor import CacheOutOfMemoryError, GpuExecutor
from regraft.engine.options import Options
from regraft.engine.paged_runner import LOGIT_ROWS, PagedRunner
from regraft.engine.requests import Generating, Request
from regraft.engine.runner import Counters
from regraft.engine.sampler import choose_on_device
from regraft.kernels.batch import Segment
from regraft.kernels.transfers import to_device

SAMPLING_BYTES = 24  # for each logit: its float32 copies, and its share of the sampler's temporaries


class Launched(NamedTuple):
    requests: list[Generating]
    logits: Tensor


def default_step_tokens(device: torch.device) -> int:
    """The large GPUs are also those that compute 2,048 tokens in less time than the host takes to launch them."""
    large = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > 38 << 30
    return 8192 if large else 2048


def run_largest_step(model: PagedModel, tokens: int, logit_rows: int) -> None:
    """torch keeps the memory that this takes, so what is free afterwards is free for the cache."""
    storage, positions = ProbeStorage(model.backend, 1, tokens), torch.arange(tokens, device=model.backend.device)
    storage.batch.fill([Segment(0, tokens, 0)], [storage.table(0)])
    zeros = torch.zeros_like(positions)  # as positions, they suit a model with a short table of them
    out = model.forward(storage, zeros, zeros, zeros + 1, positions[:logit_rows], model.has_head)
    out.new_empty(out.numel() * SAMPLING_BYTES, dtype=torch.uint8)


class GpuRunner(PagedRunner):
    executor: GpuExecutor
    executor_class = GpuExecutor
    default_requests = 256

    def __init__(self, adapted: Adapted, model: PagedModel, options: Options, counters: Counters) -> None:
        self._launched: Launched | None = None
        self.default_tokens = default_step_tokens(model.backend.device)
        self._step_tokens = options.max_batch_tokens or self.default_tokens
        self._most_requests = options.max_requests or self.default_requests
        with self._naming_options():
            if model.backend.device.type == "cuda":
                torch.cuda.empty_cache()
                run_largest_step(model, self._step_tokens, max(self._most_requests, LOGIT_ROWS))
            super().__init__(adapted, model, options, counters)
        self._most_requests = self.executor.most_requests

    def restart(self, give_back_memory: bool = False) -> None:
        self._launched = None
        super().restart(give_back_memory)

    def step(self) -> list[Request]:
        with self._naming_options():
            if self._launched is None and self._only_decoding():
                self._launched = self._launch(cast(list[Generating], self.scheduler.running), None)
            return super().step() if self._launched is None else self._finish(self._launched)

    def _only_decoding(self) -> bool:
        """Whether the scheduler's next step would be one token for each running request, and a graph can run it."""
        running = self.scheduler.running
        if not running or self._may_admit(len(running)) or len(running) > self._step_tokens:
            return False
        if self._horizons.original or self._model.skips_pad_positions or self.adapted.hooks.active or self._proposer:
            return False
        decoding = (
            isinstance(each, Generating) and each.lease.prompt_length <= each.lease.computed == each.first_wanted
            for each in running
        )
        adapters = {False, any(each.adapter is not None for each in running)}
        return all(decoding) and all(map(self.executor.has_graphs, adapters))

    def _may_admit(self, running: int) -> bool:
        """A step with prompts has no graph and costs the host as much as ten others, so places are filled in groups."""
        waiting = len(self.scheduler.waiting)
        return waiting > 0 and self._most_requests - running >= min(waiting, max(self._most_requests // 8, 1))

    def _launch(self, requests: Sequence[Generating], ids: Tensor | None, rows: Sequence[int] = ()) -> Launched | None:
        """One token for each request that has room. Their ids are `ids[rows]`, or else their last tokens."""
        reserve = self.scheduler.cache.reserve
        with_room = [index for index, each in enumerate(requests) if reserve(each.lease, 1)]
        if not with_room:
            return None
        if ids is not None and len(with_room) < len(ids):
            ids = ids[to_device([rows[index] for index in with_room], ids.device)]
        requests = [requests[index] for index in with_room]
        return Launched(requests, self.executor.decode(self._decode_inputs(requests), ids))

    def _decode_inputs(self, requests: Sequence[Generating]) -> StepInputs:
        """`_inputs` for the steps that `_only_decoding` allows, at a fraction of its cost for each request."""
        leases, inputs = [request.lease for request in requests], StepInputs(head=True)
        inputs.segments = [
            Segment(row, 1, lease.computed, lease.slot, max(lease.next_slot, 0)) for row, lease in enumerate(leases)
        ]
        inputs.pages, inputs.logit_rows = [lease.tables for lease in leases], list(range(len(leases)))
        inputs.ids, inputs.positions = [lease.tokens[-1] for lease in leases], [lease.computed for lease in leases]
        if self.adapted.adapters and any(request.adapter is not None for request in requests):
            none = len(self.adapted.adapters)
            inputs.adapters = [none if request.adapter is None else request.adapter for request in requests]
        return inputs

    def _finish(self, launched: Launched) -> list[Request]:
        """Samples from a step that is running, and launches the next before it waits for the result."""
        self._launched = None
        rows = [row for row, request in enumerate(launched.requests) if not (request.done or request.withdrawn)]
        requests, logits = [launched.requests[row] for row in rows], launched.logits
        if len(rows) < len(logits):
            logits = logits[to_device(rows, logits.device)]
        generations = [request.generation for request in requests]

        def look_ahead(ids: Tensor) -> None:
            started = time.perf_counter()
            for request in requests:
                self.scheduler.cache.commit(request.lease, 1)
            going_on = [row for row, each in enumerate(generations) if len(each.token_ids) + 1 < each.limit]
            if len(requests) == len(self.scheduler.running) and not self._may_admit(len(going_on)):
                self._launched = self._launch([requests[row] for row in going_on], ids, going_on)
            self.counters.scheduling_seconds += time.perf_counter() - started

        choices = choose_on_device(logits, generations, look_ahead)
        for request, choice in zip(requests, choices, strict=True):
            request.accept(choice)
        self.counters.generated_tokens += len(requests)
        ended: list[Request] = [request for request in requests if request.done]
        if ended:
            self.scheduler.drop_ended()
        if not self.scheduler.running:
            self._launched = None
        return ended

    @contextlib.contextmanager
    def _naming_options(self) -> Iterator[None]:
        """The loop forgets the cache after any error, so the engine can be used again."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            if isinstance(error, CacheOutOfMemoryError):
                what, options = "its cache", f"cache_tokens or max_requests (now {self._most_requests})"
            else:
                what = "a step"
                options = f"max_batch_tokens (now {self._step_tokens}), max_requests (now {self._most_requests})"
                options += " or cache_tokens"
            # Without its frames, which a notebook would keep, along with the step's activations.
            cause = error.with_traceback(None)
            raise torch.OutOfMemoryError(
                f"The GPU has no memory left for {what}. Free some and call again, or make the engine with a lower "
                f"{options}."
            ) from cause
