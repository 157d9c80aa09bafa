"""A smaller model proposes its own greedy continuation, from a paged cache of its own."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.checkpoint.gguf.files import GgufCheckpoint, open_checkpoint
from regraft.adapter.checkpoint.loading import load_model
from regraft.adapter.lora.modules import base_of
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.prepared_model import PreparedModel
from regraft.cache.manager import CachedSequence, CacheManager
from regraft.cache.sizing import plan_capacity
from regraft.cache.storage import Layout
from regraft.errors import UnsupportedModelError
from regraft.options import Draft, EngineOptions
from regraft.runtime.executor import Executor
from regraft.runtime.requests import GenerateRequest
from regraft.runtime.scheduler import Limits
from regraft.runtime.speculation.proposer import SPARE_ROWS, Proposer
from regraft.runtime.step_inputs import StepInputs

_TOKENS = 512  # in a step
_PAGE_SIZE = 16


def _prepare(choice: Draft, main: PreparedModel) -> tuple[Any, PreparedModel]:
    def adapt(module: Any, owned: bool) -> tuple[Any, PreparedModel]:
        if not (hasattr(module, "can_generate") and module.can_generate()):
            raise TypeError(f"Draft takes a language model, its Hub id or its folder, not a {type(module).__name__}.")
        return module, PreparedModel(module, EngineOptions(backend=main.backend.name), owned)

    if not isinstance(choice.model, str | os.PathLike):
        return adapt(base_of(choice.model), owned=False)
    return choice.once(main.backend.device, lambda: adapt(_load(choice, main), owned=True))


def _load(choice: Draft, main: PreparedModel) -> Any:
    place: dict[str, Any] = {"dtype": main.dtype, "device": main.backend.device}
    if isinstance(checkpoint := open_checkpoint(choice.model, **choice.access), GgufCheckpoint):
        return checkpoint.load(**place)[0]
    return load_model(checkpoint, text_only=True, **place)


class DraftProposer(Proposer):
    """Proposals from a smaller model. It commits only tokens that the main one chose, so a rejection undoes nothing."""

    def __init__(self, choice: Draft, main: PreparedModel, max_length: int, cache_tokens: int) -> None:
        super().__init__(main.backend)
        module, prepared = _prepare(choice, main)
        if not isinstance(model := prepared.model, PagedModel):
            raise UnsupportedModelError(
                f"The draft model cannot use the paged cache: {prepared.reason}. Choose another."
            )
        if model.has_source:
            raise UnsupportedModelError("The draft model is an encoder-decoder. Choose a decoder.")
        # Models of one family pad their vocabularies differently, but by little.
        if not 0.9 < prepared.vocabulary / main.vocabulary < 1.1:
            raise ValueError(
                f"The draft model has {prepared.vocabulary} tokens and the main one {main.vocabulary}. "
                "Choose a draft model with the same tokenizer."
            )
        self.cost += min(module.num_parameters() / main.parameters, 0.5)
        self._vocabulary, self._known = min(prepared.vocabulary, main.vocabulary), prepared.vocabulary
        self._max_length = min(max_length, prepared.trained_length, model.rope_scaling.original or max_length)
        layout = Layout(model.specs, _PAGE_SIZE, model.backend)
        tokens = min(cache_tokens, SPARE_ROWS * self._max_length)
        capacity, _ = plan_capacity(layout, tokens, SPARE_ROWS, SPARE_ROWS, self._max_length)
        self._cache, self._rope_length = CacheManager(capacity), model.rope_scaling.original
        limits = Limits(_TOKENS, SPARE_ROWS, SPARE_ROWS)
        self._executor = Executor(model, layout, self._cache, limits, self._max_length, prepared.vocabulary)

    def reset(self, give_back_memory: bool) -> None:
        self._cache.reset()
        super().reset(give_back_memory)
        if give_back_memory:
            self._executor.release()

    def _forget(self, state: CachedSequence) -> None:
        self._cache.release(state)

    def guess(self, asked: Sequence[tuple[GenerateRequest, int]]) -> list[list[int]]:
        counts = {}
        for request, count in asked:
            tokens = request.sequence.tokens
            if request.prompt.embeddings is None and len(tokens) + count <= self._max_length:
                if request not in self.state and len(self.state) < SPARE_ROWS:
                    sequence = CachedSequence(tokens, len(tokens), salt=None)
                    if self._cache.admit(sequence, list(self.state.values())):
                        self.state[request] = sequence
                if request in self.state:
                    counts[self.state[request]] = count
        # Tokens stay on the device, each as a tensor of one, so the host waits only at the end.
        drafts = {sequence: [token] for sequence, token in self._catch_up(list(counts)).items()}
        room = {sequence: self._cache.reserve(sequence, counts[sequence] - 1, keep_state=True) for sequence in drafts}
        for ahead in range(max(room.values(), default=0)):
            going = [sequence for sequence in drafts if room[sequence] > ahead]
            chosen = self._run([(each, ahead, [0]) for each in going], torch.cat([drafts[each][-1] for each in going]))
            for sequence, token in zip(going, chosen, strict=True):
                drafts[sequence].append(token)
        for sequence in drafts:
            self._cache.abandon(sequence)
        found = iter(torch.cat([token for draft in drafts.values() for token in draft]).tolist() if drafts else ())
        listed = {sequence: list(itertools.islice(found, len(draft))) for sequence, draft in drafts.items()}
        return [listed.get(self.state[request], []) if request in self.state else [] for request, _ in asked]

    def _catch_up(self, sequences: list[CachedSequence]) -> dict[CachedSequence, Tensor]:
        """Computes the tokens that are new since the last proposal. Returns the next token of each that found room."""
        following: dict[CachedSequence, Tensor] = {}
        while True:
            parts, budget = [], _TOKENS
            for sequence in sequences:
                if count := self._cache.reserve(sequence, min(len(sequence.tokens) - sequence.computed, budget)):
                    ids = sequence.tokens[sequence.computed : sequence.computed + count]
                    parts.append((sequence, 0, [token if token < self._known else 0 for token in ids]))
                    budget -= count
            if not parts:
                return following
            for (sequence, _, ids), token in zip(parts, self._run(parts), strict=True):
                self._cache.commit(sequence, len(ids))
                if sequence.computed == len(sequence.tokens):
                    following[sequence] = token

    def _run(self, parts: list[tuple[CachedSequence, int, list[int]]], given: Tensor | None = None) -> Sequence[Tensor]:
        """Each part is a sequence, how far past its committed tokens it is, and ids. Returns the best next tokens.

        `given` takes the place of all ids.
        """
        inputs = StepInputs.empty()
        for sequence, ahead, ids in parts:
            start = sequence.computed + ahead
            inputs.add(sequence, ids, range(start, start + len(ids)), wanted=1, uncommitted=ahead)
        if self._rope_length:
            inputs.named["rope_lengths"] = [self._rope_length] * len(inputs.named["ids"])
        if given is not None:
            inputs.named["ids"] = given.tolist() if given.is_cpu else given
        logits = self._executor.run(inputs, self._executor.replay_for(inputs))
        return logits[:, : self._vocabulary].argmax(1).split(1)
