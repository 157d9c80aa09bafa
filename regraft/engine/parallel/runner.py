"""The paged runner of one rank among several: all have a cache of one size, and one of them chooses the tokens."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.paged_model import PagedModel
from regraft.adapter.parallel.adapted import SplitAdapted
from regraft.adapter.parallel.ranks import Ranks
from regraft.cache.manager import Capacity
from regraft.cache.sizing import free_memory, plan_capacity
from regraft.cache.specs import CacheSpecs
from regraft.cache.storage import Layout, Record
from regraft.engine.generation import Choice, Generation
from regraft.engine.options import Options
from regraft.engine.paged_runner import LOGIT_ROWS, PagedRunner
from regraft.engine.requests import Generating
from regraft.engine.runner import Counters
from regraft.engine.sampler import choose
from regraft.errors import RankError, UnsupportedModelError, describe
from regraft.kernels.operations import Reach
from regraft.parallel_linear.collectives import Mail


class _SharedSpecs(CacheSpecs):
    """A stage's own calls, in the page groups of all stages, so that one scheduler's tables serve them all."""

    def __init__(self, own: CacheSpecs, groups: list[Reach]) -> None:
        super().__init__(own.paged, own.states)
        self._groups = groups

    @property
    def groups(self) -> list[Reach]:
        return self._groups


def portable(item: Any) -> Any:
    """A choice or an error, in a form that another process can unpickle and use."""
    if isinstance(item, Choice) and item.observed is not None:
        return item._replace(observed=(item.observed[0].cpu(), item.observed[1].cpu()))
    if isinstance(item, Exception):
        try:
            pickle.loads(pickle.dumps(item))
        except Exception:  # an error may hold anything
            return RuntimeError(describe(item))
    return item


def room_for(generations: Sequence[Generation]) -> int:
    """Bytes that usually hold the pickled choices."""
    return 128 + sum(40 + 16 * each.settings.top_logprobs for each in generations)


class SplitRunner(PagedRunner):
    adapted: SplitAdapted
    batches_in_flight = 0

    def __init__(
        self, ranks: Ranks, adapted: SplitAdapted, model: PagedModel, options: Options, counters: Counters
    ) -> None:
        self._ranks, self.restarts = ranks, 0
        if model.backend.name == "triton":
            self._prepare_gpu(model, options)
        super().__init__(adapted, model, options, counters)
        # A replay on a CPU sends float32, and the model's own code its dtype, so a stage's ranks must do the same.
        is_eager = isinstance(self.executor.program(model.has_head), str)
        if len(set(ranks.share("recording a step", (ranks.stage, is_eager)))) > ranks.stages:
            raise RankError("Only some of the ranks could record a step. Check that all have the same packages.")

    def restart(self, give_back_memory: bool = False) -> None:
        self.restarts += 1
        super().restart(give_back_memory)

    def _prepare_gpu(self, model: PagedModel, options: Options) -> None:
        """Steps are replayed as on one GPU. A collective keeps them out of CUDA graphs."""
        from regraft.engine.gpu_runner import GpuRunner, default_step_tokens, run_largest_step  # Triton is optional

        self.executor_class = GpuRunner.executor_class
        self.default_tokens = min(self._ranks.share("sizing a step", default_step_tokens(model.backend.device)))
        self.default_requests = GpuRunner.default_requests
        if model.backend.device.type == "cuda":
            torch.cuda.empty_cache()
            tokens, requests = (
                options.max_batch_tokens or self.default_tokens,
                options.max_requests or self.default_requests,
            )
            run_largest_step(model, tokens, max(requests, LOGIT_ROWS))

    def _plan_cache(self, model: PagedModel) -> tuple[Layout, Capacity, int]:
        """For the rank with the largest pages and slots, in the least free memory."""
        ranks, options = self._ranks, self.options
        own, free = Layout(model.specs, options.page_size, model.backend), free_memory(model.backend.device)
        pages = dict(zip(model.specs.groups, own.pages, strict=True))
        facts = pages, own.slot, free // ranks.neighbours, (model.horizons, model.causal, self.max_length)
        every_pages, slots, frees, lengths = zip(*ranks.share("sizing the cache", facts), strict=True)
        if len(set(lengths)) > 1:
            raise UnsupportedModelError("The stages of this model treat long sequences differently; use one stage.")
        groups = list(dict.fromkeys(reach for each in every_pages for reach in each))
        layout, largest = (Layout(_SharedSpecs(model.specs, groups), own.page_size, model.backend) for _ in range(2))
        largest.slot = max(slots, key=lambda record: record.stride)
        largest.pages = [
            max((each.get(reach, Record([])) for each in every_pages), key=lambda record: record.stride)
            for reach in groups
        ]
        sizes = options.cache_tokens, options.max_requests, self.default_requests, self.max_length
        return layout, *plan_capacity(largest, *sizes, free=min(frees))

    def _announce(self, message: Any, room: int) -> Mail:
        return self._ranks.control.post(message, room, speaker=self._ranks.sampler)

    def _choose(self, logits: Tensor, generations: Sequence[Generation]) -> list[Choice | Exception]:
        is_sampler = self._ranks.rank == self._ranks.sampler
        own = choose(logits, generations) if is_sampler else []
        (told,) = self._announce(list(map(portable, own)), room_for(generations)).read()
        return own or told

    def _propose(self) -> list[Generating]:
        if decoding := super()._propose():
            (drafts,) = self._announce([request.draft for request in decoding], 32 + 48 * len(decoding)).read()
            for request, draft in zip(decoding, drafts, strict=True):
                request.draft = draft
        return decoding
