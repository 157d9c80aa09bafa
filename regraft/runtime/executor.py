"""Computes a step: by replay where it can, and else through the model's own code."""

import functools
import random
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.adapter.check.comparison import MismatchError
from regraft.adapter.check.verify import require_same_outputs
from regraft.adapter.paged_model import PagedModel
from regraft.cache.manager import Capacity
from regraft.cache.storage import Layout, Storage
from regraft.errors import UnsupportedModelError, describe
from regraft.kernels.batch import Segment
from regraft.replay import Replay, UnrecordableError, as_tensors, record
from regraft.runtime.scheduler import Limits
from regraft.runtime.step_inputs import StepInputs


class CacheOutOfMemoryError(torch.OutOfMemoryError):
    """The cache itself does not fit, as opposed to a step."""


class ReplayStatus(NamedTuple):
    """What the report says of the recording that a model's usual step runs from."""

    why_not: str | None  # there is none
    batch_invariant: bool = False
    decode_steps: str | None = None


class Executor:
    """Owns the cache's memory and the recordings of one paged model, on any backend.

    There is a recording for each kind of step: with or without the head, and with or without adapters.
    """

    def __init__(
        self, model: PagedModel, layout: Layout, capacity: Capacity, limits: Limits, max_length: int, vocabulary: int
    ) -> None:
        self._model, self._limits, self._vocabulary = model, limits, vocabulary
        self._max_tokens = max(limits.tokens, max_length if limits.whole_prompts else 0)
        self._allocate = functools.partial(Storage, layout, capacity.pages, capacity.slots, limits.requests, max_length)
        # The native kernels keep activations in float32, except in a float16 model, whose overflows must show.
        self._wide = model.backend.name == "cpu" and model.dtype != torch.float16
        self._storage: Storage | None = None
        self._replays: dict[tuple[bool, bool], Replay | None] = {}
        self._why_not: dict[tuple[bool, bool], str] = {}
        self._mismatched: set[tuple[bool, bool]] = set()  # these may pass their check with other weights
        self.replay(model.has_head)

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            try:
                self._storage = self._allocate()
            except torch.OutOfMemoryError as error:
                raise CacheOutOfMemoryError(*error.args) from None
        return self._storage

    def replay(self, head: bool, adapters: bool = False) -> Replay | None:
        """The recording of this kind of step, which is made on first use. None if the step cannot be recorded."""
        if (kind := (head, adapters)) not in self._replays:
            try:
                self._replays[kind] = self._record(*kind)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the model's own code is still right
                self._why_not[kind] = str(error) if isinstance(error, UnrecordableError) else describe(error)
                self._replays[kind] = None
                self._mismatched |= {kind} if isinstance(error, MismatchError) else set()
        return self._replays[kind]

    def renew(self, changed: set[int]) -> None:
        """Brings the recordings up to date with new values of the tensors and weights that have these ids."""
        for kind, replay in list(self._replays.items()):
            if not replay.renew(changed) if replay else kind in self._mismatched:
                del self._replays[kind]

    def status(self) -> ReplayStatus:
        """It records nothing, so any thread may ask. While the memory is given back, it is the last that was known."""
        if replay := self._replays.get(kind := (self._model.has_head, False)):
            self._status = ReplayStatus(None, replay.batch_invariant, replay.decode_steps)
        elif kind in self._why_not:
            self._status = ReplayStatus(self._why_not[kind])
        return self._status

    def listing(self) -> list[str]:
        """The usual step as lines of text."""
        model, replay = self._model, self.replay(self._model.has_head)
        return replay.listing(model.wide_module if self._wide else model.module) if replay else []

    def replay_for(self, inputs: StepInputs) -> Replay | None:
        return None if "embeddings" in inputs.named else self.replay(inputs.head, "adapters" in inputs.named)

    def run(self, inputs: StepInputs, replay: Replay | None) -> Tensor:
        """[logit rows, width], valid until the next step. With no replay, the model's own code runs."""
        self.storage.batch.fill(inputs.segments, inputs.pages)
        if replay is not None:
            return replay.run(inputs.named, len(inputs.segments))
        return self._forward(inputs)[: len(inputs.named["logit_rows"])]

    def try_adapters(self) -> None:
        """Raises if a step cannot run with the loaded adapters. An error later would reach other requests too."""
        if self.replay(self._model.has_head, adapters=True):
            return
        try:
            self._forward(self._rehearsal(self._model.has_head, 3, [0, 2], adapters=True))
        except RuntimeError as error:
            raise UnsupportedModelError(
                f"The adapter cannot run beside other requests ({describe(error)}). "
                "Load it with PEFT, and give that model to regraft.wrap."
            ) from error

    def copy_pages(self, copies: list[tuple[int, int, int]]) -> None:
        for group, source, target in copies:
            pool = self.storage.page_pools[group]
            pool[target] = pool[source]

    def release(self) -> None:
        """Gives the memory back. Recordings hold its addresses, so they go too unless those stay valid."""
        if self._model.backend.name == "cpu":
            self.storage.discard()
            for replay in filter(None, self._replays.values()):
                replay.release()
        else:
            self._status, self._replays, self._storage = self.status(), {}, None
            if self._model.backend.device.type != "cpu":
                torch.accelerator.empty_cache()

    def _forward(self, inputs: StepInputs, wide: bool = False) -> Tensor:
        tensors = as_tensors(inputs.named, self._model.backend.device)
        return self._model.forward(self.storage, tensors, inputs.head, wide)

    def _rehearsal(self, head: bool, tokens: int, logit_rows: list[int], adapters: bool) -> StepInputs:
        """A step on the scratch pages and slot, with the batch filled for it."""
        storage, choices = self.storage, random.Random(tokens)
        ids = [choices.randrange(self._vocabulary // 8, self._vocabulary // 2 + 1) for _ in range(tokens)]
        # The largest trace may be longer than a table of positions. On a GPU, a read past it ends the CUDA context.
        named = {"ids": ids, "positions": [token % 8 for token in range(tokens)], "logit_rows": logit_rows}
        if original := self._model.rope_scaling.original:
            named["rope_lengths"] = [original] * tokens
        if adapters:
            named["adapters"] = [token % 2 for token in range(tokens)]
        segment, pages = Segment(0, tokens, 0, -1, storage.scratch_slot), [storage.scratch_pages]
        inputs = StepInputs(head, [segment], [pages * len(storage.page_pools)], named)
        storage.batch.fill(inputs.segments, inputs.pages)
        return inputs

    def _record(self, head: bool, adapters: bool) -> Replay:
        model = self._model

        def example(tokens: int, logit_rows: int) -> dict[str, Tensor]:
            inputs = self._rehearsal(head, tokens, list(range(logit_rows)), adapters)
            return as_tensors(inputs.named, model.backend.device)

        forward = functools.partial(model.forward, self.storage, head=head, wide=self._wide)
        largest = self._max_tokens, self._limits.logit_rows if head else self._max_tokens
        replay = record(forward, example, model.backend, largest, self.storage if head else None)

        other = self._rehearsal(head, 5, [1, 2, 4], adapters)
        expected, actual = self._forward(other, self._wide), replay.run(other.named, 1)
        require_same_outputs("the replayed step", actual, expected, model.rounded or model.dtype != torch.float32)
        return replay
