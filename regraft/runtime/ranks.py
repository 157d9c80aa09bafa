"""What a step needs from the ranks. All plan the same steps on a cache of one size, and one chooses the tokens."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.paged_model import PagedModel
from regraft.adapter.sharding.shard import Shard
from regraft.cache.sizing import free_memory
from regraft.cache.specs import CacheSpecs
from regraft.cache.storage import Layout, Record
from regraft.errors import RankError, UnsupportedModelError, describe
from regraft.kernels.backend import Backend
from regraft.sampling import sampler
from regraft.sampling.generation import Choice, Generation
from regraft.sampling.sampler import Pending

Guesses = Sequence[Sequence[int]]

_NOTHING = contextlib.nullcontext()


class SingleRank:
    """A process that runs the whole model, and so agrees with nobody."""

    stages = 1

    def least(self, tokens: int) -> int:
        """The smallest of the ranks' sizes."""
        return tokens

    def cache_layout(self, model: PagedModel, page_size: int, max_length: int) -> tuple[Layout, Layout, int | None]:
        """This rank's layout; and the layout and free memory by which the cache is sized."""
        layout = Layout(model.specs, page_size, model.backend)
        return layout, layout, None

    def require_same_replay(self, is_replayed: bool) -> None:
        """A replay on a CPU sends float32, and the model's own code its dtype, so a stage's ranks must do the same."""

    def passing_activations(self) -> contextlib.AbstractContextManager:
        """A context in which a pipeline's stage receives from the one before it, and sends to the next."""
        return _NOTHING

    def sample(self, logits: Tensor, generations: Sequence[Generation], backend: Backend, guesses: Guesses) -> Pending:
        return sampler.start(logits, generations, backend, guesses)

    def decide(self, compute: Callable[[], list], room: int) -> Pending:
        """What `compute` gives on the one rank that chooses tokens. `room` is its usual size as a pickle."""
        return Pending.of(compute())

    def on_outputs(self, compute: Callable[[], list], room: int) -> Pending:
        """As `decide`, for what steers no later step. With one stage, each rank has the outputs and asks nobody."""
        return self.decide(compute, room) if self.stages > 1 else Pending.of(compute())


class ManyRanks(SingleRank):
    """A process that runs one shard of the model."""

    def __init__(self, shard: Shard) -> None:
        self._ranks, self._stage, self.stages = shard.ranks, shard.stage, shard.ranks.stages

    def least(self, tokens: int) -> int:
        return min(self._ranks.share("sizing a step", tokens))

    def cache_layout(self, model: PagedModel, page_size: int, max_length: int) -> tuple[Layout, Layout, int | None]:
        """Each stage has the page groups of all, so that one scheduler's tables serve them all."""
        own, free = Layout(model.specs, page_size, model.backend), free_memory(model.backend.device)
        pages = dict(zip(model.specs.groups, own.pages, strict=True))
        facts = pages, own.slot, free // self._ranks.neighbours, (model.rope_scaling, model.causal, max_length)
        every_pages, slots, frees, lengths = zip(*self._ranks.share("sizing the cache", facts), strict=True)
        if len(set(lengths)) > 1:
            raise UnsupportedModelError("The stages of this model treat long sequences differently; use one stage.")
        groups = list(dict.fromkeys(group for each in every_pages for group in each))
        specs = CacheSpecs(model.specs.paged, model.specs.states, groups)
        layout, largest = (Layout(specs, page_size, model.backend) for _ in range(2))
        largest.slot = max(slots, key=lambda record: record.stride)
        largest.pages = [
            max((each.get(group, Record([])) for each in every_pages), key=lambda record: record.stride)
            for group in groups
        ]
        return layout, largest, min(frees)

    def require_same_replay(self, is_replayed: bool) -> None:
        if len(set(self._ranks.share("recording a step", (self._ranks.stage, is_replayed)))) > self.stages:
            raise RankError("Only some of the ranks could record a step. Check that all have the same packages.")

    def passing_activations(self) -> contextlib.AbstractContextManager:
        return self._stage.live() if self._stage else _NOTHING

    def sample(self, logits: Tensor, generations: Sequence[Generation], backend: Backend, guesses: Guesses) -> Pending:
        ranks, room = self._ranks, sum(40 + 16 * each.settings.top_logprobs for each in generations)
        own = sampler.start(logits, generations, backend, guesses) if ranks.rank == ranks.sampler else Pending()
        if self.stages > 1 or backend.name != "triton":
            return self.decide(own.wait, room)

        def ids() -> Tensor:
            """From device to device, so that no rank's host waits for them."""
            return ranks.tensor.sum(own.ids() if own.ids else logits.new_zeros(len(logits), dtype=torch.int64))

        sampled = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

        def wait() -> list:
            if sampled is not None:
                ranks.tensor.await_device(sampled.query)
            return self.decide(own.wait, room).wait()

        return Pending(wait, ids)

    def decide(self, compute: Callable[[], list], room: int) -> Pending:
        ranks = self._ranks
        own = compute() if ranks.rank == ranks.sampler else []
        messages = ranks.control.post(list(map(_portable, own)), 128 + room, speaker=ranks.sampler)

        def wait() -> list:
            (told,) = messages.read()
            return own or [each.to(ranks.device) if isinstance(each, Tensor) else each for each in told]

        return Pending(wait)


def _portable(item: Any) -> Any:
    """A result in a form that another process can unpickle and use."""
    if isinstance(item, Choice) and item.observed is not None:
        return item._replace(observed=(item.observed[0].cpu(), item.observed[1].cpu()))
    if isinstance(item, Exception):
        try:
            pickle.loads(pickle.dumps(item))
        except Exception:  # an error may hold anything
            return RuntimeError(describe(item))
    return item.cpu() if isinstance(item, Tensor) else item
