"""How the ranks meet, and each builds its shard of one model."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from regraft.adapter.sharding.digests import adapter_digest, weights_digest
from regraft.adapter.sharding.ranks import Ranks
from regraft.adapter.sharding.shard import Shard
from regraft.adapter.sharding.sharded_model import ShardedModel
from regraft.engine.lifecycle import Lifecycle
from regraft.errors import RankError, UnsupportedModelError, describe
from regraft.kernels import choose_backend
from regraft.options import EngineOptions
from regraft.runtime.ranks import ManyRanks


def join(options: EngineOptions, device: torch.device) -> Ranks:
    sizes = options.tensor_parallel, options.pipeline_parallel
    return Ranks(*sizes, options.expert_parallel, options.rank_timeout, device)


@contextlib.contextmanager
def choosing_shard(options: EngineOptions, device: torch.device) -> Iterator[Callable[[Any], Shard] | None]:
    """For the loader. The ranks meet first, so that one which cannot read its part is missed at once."""
    if options.ranks == 1:
        yield None
        return
    ranks = join(options, device)
    try:
        yield functools.partial(Shard, ranks)
    except BaseException:
        ranks.close()
        raise


def own_device(device: Any, backend: str) -> Any:
    """What "auto" means for a rank: the GPU that the launcher numbered for it."""
    if device in ("auto", "cuda") and torch.cuda.is_available() and backend != "cpu":
        return int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return device


class RanksLifecycle(Lifecycle):
    """The life cycle on one rank. All ranks build together, and all raise if one does."""

    def __init__(self, model: Any, options: EngineOptions, owned: bool) -> None:
        super().__init__(model, options, owned)
        self._loaded: Shard | None = vars(model).pop("loaded_shard") if owned else None
        self.ranks = self._loaded.ranks if self._loaded else join(options, model.device)

    def _prepare(self, *arguments: Any) -> tuple[ShardedModel, ManyRanks]:
        ranks = self.ranks
        self._require_same_model()
        ranks.connect()
        try:
            prepared = ShardedModel(ranks, self._loaded, self.model, *arguments)
        except RankError:
            ranks.disconnect("Another rank could not prepare the model.")
            self._share_verdict(None)
            raise
        except Exception as error:
            ranks.disconnect("This rank could not prepare the model.")  # the others may be waiting for it
            self._share_verdict(error)
            raise
        except BaseException:
            ranks.abandon("This engine has stopped, after an interrupt. Start all ranks again.")
            raise
        self._share_verdict(None)
        absorbed = ranks.share("finding absorbed modules", prepared.absorbed)
        refusal = prepared.watch_absorbed(self.model, set().union(*absorbed))
        self._share_verdict(refusal)
        if refusal:
            raise refusal
        return prepared, ManyRanks(prepared.shard)

    def _share_verdict(self, failure: Exception | None) -> None:
        verdict = failure and (describe(failure), isinstance(failure, UnsupportedModelError))
        for rank, other in enumerate(self.ranks.share("checking the model", verdict)):
            if other and not failure:
                raise (UnsupportedModelError if other[1] else RankError)(f"On rank {rank}: {other[0]}")

    def _require_same_model(self) -> None:
        ranks, loaded, options = self.ranks, self._loaded, self.options
        settings = vars(options) | {"speculation": type(options.speculation).__name__, "rank_timeout": None}
        # Kernels that round differently could make the ranks of a stage choose different experts for a token.
        kernels = choose_backend(options.backend, self.model.device).description
        share_files = len(set(ranks.share("finding the checkpoint", loaded and loaded.checkpoint.identity))) == 1
        facts = {
            "options": (None, repr(settings)),
            "checkpoints": (None, None if share_files else loaded and loaded.checkpoint.digest),
            "adapters": (None, [(name, adapter_digest(each)) for name, each in self.adapters.items()]),
            "dtypes": (None, str(self.model.dtype)),
            "kernels": (ranks.stage, kernels),
            "weights": (loaded and ranks.stage, weights_digest(self.model, loaded.plan.cuts if loaded else ())),
        }
        everybody = ranks.share("preparing the model", facts)
        for what in facts:
            first: dict[Any, tuple[int, Any]] = {}  # among ranks that must be alike
            for rank, (peers, value) in enumerate(each[what] for each in everybody):
                if first.setdefault(peers, (rank, value))[1] != value:
                    raise RankError(
                        f"Ranks {first[peers][0]} and {rank} have different {what}. Give every rank the same."
                    )
