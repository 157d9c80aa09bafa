"""Computes a step on the Triton backend: as a CUDA graph where it can, else by replay, else by the model's code."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from regraft.adapter.verify import require_same_outputs
from regraft.cache.storage import Storage
from regraft.engine.executor import Executor, StepInputs
from regraft.kernels.transfers import to_device
from regraft.kernels.triton import TritonBackend
from regraft.replay.cuda_graphs import DecodeGraphs
from regraft.replay.gpu_program import GpuProgram

LARGEST_TRACE = 8192  # tokens


class CacheOutOfMemoryError(torch.OutOfMemoryError):
    """The cache itself does not fit, as opposed to a step."""


class GpuExecutor(Executor):
    def __init__(self, *args: Any) -> None:
        self._graphs: dict[bool, DecodeGraphs] = {}  # with and without adapters
        super().__init__(*args)

    @property
    def most_requests(self) -> int:
        return self._limits.requests

    @property
    def storage(self) -> Storage:
        try:
            return super().storage
        except torch.OutOfMemoryError as error:
            raise CacheOutOfMemoryError(*error.args) from None

    def has_graphs(self, adapters: bool) -> bool:
        self.program(True, adapters)
        return adapters in self._graphs

    def run(self, inputs: StepInputs, eager: bool) -> Tensor:
        adapters = bool(inputs.adapters)
        program: Any = None if eager or inputs.embeddings is not None else self.program(inputs.head, adapters)
        decoding = inputs.head and len(inputs.ids) == len(inputs.segments) == len(inputs.logit_rows)
        if program is not None and decoding and self.has_graphs(adapters):
            return self.decode(inputs)
        self.storage.batch.fill(inputs.segments, inputs.pages)
        out = program.run(*self._tensors(inputs)) if isinstance(program, GpuProgram) else self._forward(inputs)
        return out[: len(inputs.logit_rows)]

    def decode(self, inputs: StepInputs, ids: Tensor | None = None) -> Tensor:
        """A step of one token for each request. `ids` on the device take the place of those in `inputs`."""
        graphs = self._graphs[bool(inputs.adapters)]
        logits = graphs.run(inputs.segments, inputs.pages, inputs.numbers, ids)
        cast(TritonBackend, self._model.backend).served["decode steps"] = {graphs.description}
        return logits

    def release(self) -> None:
        """Recordings and graphs hold the cache's addresses, so they go with it."""
        self._graphs, self._storage, self._programs = {}, None, {}
        torch.cuda.empty_cache()

    def _tensors(self, inputs: StepInputs) -> list[Tensor]:
        columns = [each or [0] for each in inputs.numbers]
        joined = to_device([number for column in columns for number in column], self._model.backend.device)
        return list(joined.split(list(map(len, columns))))

    def _record(self, head: bool, adapters: bool) -> Any:
        def examples(tokens: int, rows: int) -> Sequence[Tensor]:
            return self._tensors(self._rehearsal(head, tokens, list(range(rows)), adapters))

        model, tokens = self._model, min(self._max_tokens, LARGEST_TRACE)
        largest = tokens, self._limits.logit_rows if head else tokens
        program = GpuProgram(functools.partial(self._step, head, False), examples, model.backend, largest)

        other = self._rehearsal(head, 5, [1, 2, 4], adapters)
        expected, actual = self._forward(other), program.run(*self._tensors(other))
        require_same_outputs("the replayed step", actual, expected, model.rounded or model.dtype != torch.float32)
        if head and program.on_host:
            cast(TritonBackend, model.backend).served["decode steps"] = {f"replay, for {program.on_host}"}
        elif head:
            self._graphs[adapters] = DecodeGraphs(program, self.storage, actual)
        return program
