"""The step loop of one rank among several.

A step that fails on one rank leaves the others inside a collective, which cannot be mended. So the rank hangs up,
they all raise, and the engine is finished.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from regraft.adapter.parallel.adapted import SplitAdapted
from regraft.adapter.parallel.digests import adapter_digest, weights_digest
from regraft.adapter.parallel.part import Part
from regraft.adapter.parallel.ranks import Ranks
from regraft.engine.loop import Loop
from regraft.engine.options import Options
from regraft.engine.parallel.agreement import Agreement
from regraft.engine.parallel.pipeline import PipelineRunner
from regraft.engine.parallel.runner import SplitRunner
from regraft.engine.requests import Request
from regraft.engine.runner import Runner
from regraft.errors import RankError, UnsupportedModelError, describe
from regraft.kernels import choose_backend


def join(options: Options, device: torch.device) -> Ranks:
    sizes = options.tensor_parallel, options.pipeline_parallel
    return Ranks(*sizes, options.expert_parallel, options.rank_timeout, device)


@contextlib.contextmanager
def choosing_part(options: Options, device: torch.device) -> Iterator[Callable[[Any], Part] | None]:
    """For the loader. The ranks meet first, so that one which cannot read its part is missed at once."""
    if options.ranks == 1:
        yield None
        return
    ranks = join(options, device)
    try:
        yield functools.partial(Part, ranks)
    except BaseException:
        ranks.close()
        raise


def own_device(device: Any, backend: str) -> Any:
    """What "auto" means for a rank: the GPU that the launcher numbered for it."""
    if device in ("auto", "cuda") and torch.cuda.is_available() and backend != "cpu":
        return int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return device


class RanksLoop(Loop):
    def __init__(self, model: Any, options: Options, owned: bool) -> None:
        loaded: Part | None = vars(model).pop("loaded_part") if owned else None
        self._ranks = ranks = loaded.ranks if loaded else join(options, model.device)
        self._agreement, self._loaded = Agreement(ranks), loaded
        try:
            super().__init__(model, options, owned)
        except BaseException:
            ranks.close()
            raise

    def submit(self, requests: Sequence[Request]) -> None:
        self._agreement.submit(requests)

    def withdraw(self, requests: Sequence[Request]) -> None:
        self._agreement.withdraw(requests)

    def close(self) -> None:
        self._refuse_nesting()
        self.model = None
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:  # a step on another thread may be waiting for a rank that will never make it
            self._ranks.abandon("This engine is closed.")
        super().close()
        self._ranks.close()

    def _runner_class(self, backend: str) -> Callable[..., Runner]:
        return functools.partial(PipelineRunner if self._ranks.stages > 1 else SplitRunner, self._ranks)

    def _adapt(self, *arguments: Any) -> SplitAdapted:
        """Every rank checks its own part, and all raise if one does."""
        ranks = self._ranks
        self._require_same_model()
        ranks.connect()
        try:
            adapted = SplitAdapted(ranks, self._loaded, *arguments)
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
        absorbed = ranks.share("finding absorbed modules", adapted.absorbed)
        refusal = adapted.watch_absorbed(self.model, set().union(*absorbed))
        self._share_verdict(refusal)
        if refusal:
            raise refusal
        return adapted

    def _share_verdict(self, failure: Exception | None) -> None:
        verdict = failure and (describe(failure), isinstance(failure, UnsupportedModelError))
        for rank, other in enumerate(self._ranks.share("checking the model", verdict)):
            if other and not failure:
                raise (UnsupportedModelError if other[1] else RankError)(f"On rank {rank}: {other[0]}")

    def _require_same_model(self) -> None:
        ranks, loaded, options = self._ranks, self._loaded, self.options
        settings = vars(options) | {"speculation": type(options.speculation).__name__, "rank_timeout": None}
        # Kernels that round differently could make the ranks of a stage choose different experts for a token.
        kernels = choose_backend(options.backend, self.model.device).description
        share_files = len(set(ranks.share("finding the checkpoint", loaded and loaded.checkpoint.identity))) == 1
        facts = {
            "options": (None, repr(settings)),
            "checkpoints": (None, None if share_files else loaded and loaded.checkpoint.digest),
            "adapters": (None, [(name, adapter_digest(each)) for name, each in self._adapters.items()]),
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

    def _end(self, request: Request) -> None:
        self._agreement.forget(request)
        super()._end(request)

    def _blame(self, error: Exception, outbox: deque[Request] | None) -> None:
        raise error

    def _step(self, outbox: deque[Request] | None) -> None:
        try:
            self._mend()
            if not (self._open or self._agreement.has_calls):
                return
            runner: Any = self.runner
            state = runner.restarts, runner.adapted.hooks.active, len(self._open), self.counters.generated_tokens
            calls, withdrawn = self._agreement.round(state, lag=runner.batches_in_flight)
            self._inbox.extend(calls)
            for request in withdrawn:
                request.withdrawn = self._withdrawals = True
            self._inbox.extend(self._agreement.note_progress(bool(self._open or calls or runner.batches_in_flight)))
            super()._step(outbox)
        except BaseException as error:
            stopped = f"This engine has stopped, after a step failed ({describe(error)}). Start all ranks again."
            self._ranks.abandon(str(error) if isinstance(error, RankError) else stopped)
            raise
