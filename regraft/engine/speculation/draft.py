"""A smaller model proposes its own greedy continuation, from a paged cache of its own."""

import os
from collections.abc import Sequence
from typing import Any

from regraft.adapter.adapted import Adapted
from regraft.adapter.loading import load_model
from regraft.adapter.lora import base_of
from regraft.adapter.paged_model import PagedModel
from regraft.cache.manager import CacheManager, Lease
from regraft.cache.sizing import plan_capacity
from regraft.cache.storage import Layout
from regraft.engine.executor import Executor, StepInputs
from regraft.engine.requests import Generating
from regraft.engine.scheduler import Limits
from regraft.engine.speculation.choices import Draft
from regraft.engine.speculation.proposer import SPARE_ROWS, Proposer
from regraft.errors import UnsupportedModelError
from regraft.kernels.batch import Segment

_TOKENS = 512  # in a step
_PAGE_SIZE = 16


def _adapted(choice: Draft, main: Adapted) -> tuple[Any, Adapted]:
    def adapt(module: Any, owned: bool) -> tuple[Any, Adapted]:
        if not (hasattr(module, "can_generate") and module.can_generate()):
            raise TypeError(f"Draft takes a language model, its Hub id or its folder, not a {type(module).__name__}.")
        return module, Adapted(module, main.backend.name, strict=False, owned=owned)

    if not isinstance(choice.model, str | os.PathLike):
        return adapt(base_of(choice.model), owned=False)
    device = main.backend.device
    return choice.once(device, lambda: adapt(load_model(choice.model, dtype=main.dtype, device=device), owned=True))


class DraftProposer(Proposer):
    """Only tokens that the main model has chosen are committed to the cache, so a rejection has nothing to undo."""

    def __init__(self, choice: Draft, main: Adapted, max_length: int, cache_tokens: int) -> None:
        super().__init__()
        module, adapted = _adapted(choice, main)
        if not isinstance(model := adapted.model, PagedModel):
            raise UnsupportedModelError(
                f"The draft model cannot use the paged cache: {adapted.reason}. Choose another."
            )
        # Models of one family pad their vocabularies differently, but by little.
        if not 0.9 < adapted.vocabulary / main.vocabulary < 1.1:
            raise ValueError(
                f"The draft model has {adapted.vocabulary} tokens and the main one {main.vocabulary}. "
                "Choose a draft model with the same tokenizer."
            )
        self.cost += min(module.num_parameters() / main.parameters, 0.5)
        self._vocabulary, self._known = min(adapted.vocabulary, main.vocabulary), adapted.vocabulary
        self._max_length = min(max_length, adapted.trained_length, model.horizons.original or max_length)
        layout = Layout(model.specs, _PAGE_SIZE, model.backend)
        tokens = min(cache_tokens, SPARE_ROWS * self._max_length)
        capacity, _ = plan_capacity(layout, tokens, SPARE_ROWS, SPARE_ROWS, self._max_length)
        self._cache, self._horizon = CacheManager(capacity), model.horizons.original
        limits = Limits(_TOKENS, SPARE_ROWS, SPARE_ROWS)
        self._executor = Executor(model, layout, capacity, limits, self._max_length, adapted.vocabulary)
        self._leases: dict[Generating, Lease] = {}

    def restart(self, give_back_memory: bool) -> None:
        self._cache.reset()
        self._leases = {}
        if give_back_memory:
            self._executor.release()

    def keep_only(self, requests: Sequence[object]) -> None:
        for request in set(self._leases).difference(requests):
            self._cache.release(self._leases.pop(request))

    def guess(self, asked: Sequence[tuple[Generating, int]]) -> list[list[int]]:
        counts = {}
        for request, count in asked:
            tokens = request.lease.tokens
            if request.prompt.embeddings is None and len(tokens) + count <= self._max_length:
                if request not in self._leases and len(self._leases) < SPARE_ROWS:
                    lease = Lease(tokens, len(tokens), salt=None)
                    if self._cache.admit(lease, list(self._leases.values())):
                        self._leases[request] = lease
                if request in self._leases:
                    counts[self._leases[request]] = count
        drafts = {lease: [token] for lease, token in self._catch_up(list(counts)).items()}
        room = {lease: self._cache.reserve(lease, counts[lease] - 1, keep_state=True) for lease in drafts}
        for ahead in range(max(room.values(), default=0)):
            going = [lease for lease in drafts if room[lease] > ahead]
            for lease, token in zip(
                going, self._run([(each, ahead, drafts[each][-1:]) for each in going]), strict=True
            ):
                drafts[lease].append(token)
        for lease in drafts:
            self._cache.abandon(lease)
        return [drafts.get(self._leases[request], []) if request in self._leases else [] for request, _ in asked]

    def _catch_up(self, leases: list[Lease]) -> dict[Lease, int]:
        """Computes the tokens that are new since the last proposal. Returns the next token of each that found room."""
        following: dict[Lease, int] = {}
        while True:
            parts, budget = [], _TOKENS
            for lease in leases:
                if count := self._cache.reserve(lease, min(len(lease.tokens) - lease.computed, budget)):
                    ids = lease.tokens[lease.computed : lease.computed + count]
                    parts.append((lease, 0, [token if token < self._known else 0 for token in ids]))
                    budget -= count
            if not parts:
                return following
            for (lease, _, ids), token in zip(parts, self._run(parts), strict=True):
                self._cache.commit(lease, len(ids))
                if lease.computed == len(lease.tokens):
                    following[lease] = token

    def _run(self, parts: list[tuple[Lease, int, list[int]]]) -> list[int]:
        """Each part is a lease, how far past its committed tokens it is, and ids. Returns the best token after each."""
        inputs = StepInputs(head=True)
        for lease, ahead, ids in parts:
            start, source = lease.computed + ahead, lease.next_slot if ahead else lease.slot
            inputs.segments.append(Segment(len(inputs.ids), len(ids), start, source, max(lease.next_slot, 0)))
            inputs.pages.append(lease.tables)
            inputs.ids += ids
            inputs.positions += range(start, start + len(ids))
            inputs.logit_rows.append(len(inputs.ids) - 1)
        inputs.horizons = [self._horizon] * len(inputs.ids) if self._horizon else []
        return self._executor.run(inputs, eager=False)[:, : self._vocabulary].argmax(1).tolist()
