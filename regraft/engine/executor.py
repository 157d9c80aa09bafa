"""Owns the cache's memory, and computes a step: by replay where it can, else through the model's own code."""

import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from regraft.adapter.paged_model import PagedModel
from regraft.adapter.verify import require_same_outputs
from regraft.cache.manager import Capacity
from regraft.cache.storage import Layout, Storage
from regraft.engine.scheduler import Limits
from regraft.errors import UnsupportedModelError, describe
from regraft.kernels.batch import Segment
from regraft.kernels.cpu import CpuBackend
from regraft.layers.lora import selecting
from regraft.replay import Program, UnrecordableError, record


@dataclass
class StepInputs:
    head: bool
    segments: list[Segment] = field(default_factory=list)
    pages: list[Sequence[Sequence[int]]] = field(default_factory=list)  # [segment][group]
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    horizons: list[int] = field(default_factory=list)  # empty if the model has none
    adapters: list[int] = field(default_factory=list)  # empty if no request has one
    logit_rows: list[int] = field(default_factory=list)
    embeddings: Tensor | None = None  # in place of the ids

    @property
    def numbers(self) -> tuple[list[int], ...]:
        adapters = [self.adapters] if self.adapters else []
        return self.ids, self.positions, self.horizons or self.positions, *adapters, self.logit_rows


class Executor:
    def __init__(
        self, model: PagedModel, layout: Layout, capacity: Capacity, limits: Limits, max_length: int, vocabulary: int
    ) -> None:
        self._model, self._limits, self._vocabulary = model, limits, vocabulary
        self._max_tokens = max(limits.tokens, max_length if limits.whole_prompts else 0)
        self._allocate = functools.partial(Storage, layout, capacity.pages, capacity.slots, limits.requests, max_length)
        self._storage: Storage | None = None
        self._programs: dict[tuple[bool, bool], Program | str] = {}  # a string says why there is none
        self.program(model.has_head)

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            self._storage = self._allocate()
        return self._storage

    def program(self, head: bool, adapters: bool = False) -> Program | str:
        if (kind := (head, adapters)) not in self._programs:
            try:
                self._programs[kind] = self._record(*kind)
            except UnrecordableError as error:
                self._programs[kind] = str(error)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the model's own code is still right
                self._programs[kind] = describe(error)
        return self._programs[kind]

    def run(self, inputs: StepInputs, eager: bool) -> Tensor:
        """[logit rows, width], valid until the next step."""
        program = None if eager or inputs.embeddings is not None else self.program(inputs.head, bool(inputs.adapters))
        self.storage.batch.fill(inputs.segments, inputs.pages)
        if isinstance(program, Program):
            return program.run(inputs.numbers, len(inputs.segments))
        return self._forward(inputs)[: len(inputs.logit_rows)]

    def try_adapters(self, head: bool) -> None:
        if isinstance(self.program(head, adapters=True), Program):
            return
        try:
            self._forward(self._rehearsal(head, 3, [0, 2], adapters=True))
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
        if self._model.backend.device.type != "cpu":
            self._storage = None
            torch.accelerator.empty_cache()
            return
        self.storage.discard()
        for program in self._programs.values():
            if isinstance(program, Program):
                program.discard()

    def _tensors(self, inputs: StepInputs) -> list[Tensor]:
        # Code around the head cannot be relied on to take no rows at all.
        return [torch.tensor(each or [0], device=self._model.backend.device) for each in inputs.numbers]

    def _forward(self, inputs: StepInputs, wide: bool = False) -> Tensor:
        ids, *others = self._tensors(inputs)
        return self._step(inputs.head, wide, ids if inputs.embeddings is None else inputs.embeddings, *others)

    def _step(self, head: bool, wide: bool, *tensors: Tensor) -> Tensor:
        given, positions, horizons, *adapters, rows = tensors
        with selecting(adapters[0][:, None] if adapters else None):
            return self._model.forward(self.storage, given, positions, horizons, rows, head, wide)

    def _rehearsal(self, head: bool, tokens: int, logit_rows: list[int], adapters: bool = False) -> StepInputs:
        """A step on the scratch pages and slot, with the batch filled for it."""
        storage, choices = self.storage, random.Random(tokens)
        inputs = StepInputs(head, positions=list(range(tokens)), logit_rows=logit_rows)
        inputs.ids = [choices.randrange(self._vocabulary // 8, self._vocabulary // 2 + 1) for _ in range(tokens)]
        inputs.horizons = [self._model.horizons.original or tokens] * tokens
        inputs.adapters = [token % 2 for token in range(tokens)] if adapters else []
        inputs.segments = [Segment(0, tokens, 0, -1, storage.scratch_slot)]
        storage.batch.fill(inputs.segments, [[storage.scratch_pages] * len(storage.page_pools)])
        return inputs

    def _record(self, head: bool, adapters: bool) -> Program:
        model, backend = self._model, self._model.backend
        if not isinstance(backend, CpuBackend):
            raise UnrecordableError(f"the {backend.name} backend has no replay")
        # A replay keeps activations in float32, except for a float16 model, whose overflows are part of its answer.
        wide = model.dtype != torch.float16
        forward = functools.partial(self._step, head, wide)
        rows = self._limits.logit_rows if head else self._max_tokens
        examples = self._tensors(self._rehearsal(head, 3, [0, 2], adapters))
        program = record(forward, examples, backend, max(self._max_tokens, 8), max(rows, 8))

        other = self._rehearsal(head, 5, [1, 2, 4], adapters)
        expected = self._forward(other, wide)
        actual = program.run(other.numbers, 1)
        require_same_outputs("the replayed step", actual, expected, model.rounded or model.dtype != torch.float32)
        return program
