"""Runs requests one after another, on the model's own forward pass and cache."""

from collections import deque
from collections.abc import Iterator

from torch import Tensor

from regraft.adapter.fallback import FallbackModel
from regraft.adapter.prepared_model import PreparedModel
from regraft.layers.lora import selecting
from regraft.options import EngineOptions
from regraft.runtime.counters import Counters
from regraft.runtime.requests import EmbedRequest, GenerateRequest, Request, Row, ScoreRequest
from regraft.runtime.speculation.setup import refuse_speculation
from regraft.sampling.sampler import choose


class FallbackStepper:
    """What the loop drives in place of a `Stepper`, for a model that cannot use the paged cache."""

    _queue: deque[Request]
    _decoding: Iterator[Tensor] | None  # holds the first request's cache

    def __init__(
        self, prepared: PreparedModel, model: FallbackModel, options: EngineOptions, counters: Counters
    ) -> None:
        self.prepared, self._model, self._counters = prepared, model, counters
        self.max_length, self.max_requests = prepared.length_limit(options.max_length), 1
        if options.speculation is not None:
            refuse_speculation(prepared)
        self.reset()

    def add(self, request: Request) -> None:
        self._queue.append(request)

    def drop_withdrawn(self) -> None:
        if self._queue and self._queue[0].withdrawn:
            self._decoding = None
        self._queue = deque(request for request in self._queue if not request.withdrawn)

    def reset(self, give_back_memory: bool = False) -> None:
        self._model.all_logits = self.prepared.hooks.active
        self._queue, self._decoding = deque(), None

    def rows(self) -> list[Row]:
        return [Row(self._queue[0].index, position) for position in self._model.positions] if self._queue else []

    def step(self) -> list[Request]:
        if not self._queue:
            return []
        request = self._queue[0]
        self._counters.steps += 1
        try:
            with selecting(self.prepared.adapters[request.adapter] if request.adapter else None):
                self._advance(request)
        except Exception as error:  # it belongs to this request's caller, whoever runs the step
            request.error = error
        if not request.done:
            return []
        self._decoding = None
        return [self._queue.popleft()]

    def _advance(self, request: Request) -> None:
        prompt = request.prompt.token_ids if request.prompt.embeddings is None else request.prompt.embeddings
        if isinstance(request, GenerateRequest):
            self._decoding = self._decoding or self._model.decode(prompt, request.generation.token_ids)
            request.accept(*choose(next(self._decoding), [request.generation]))
            self._counters.generated_tokens += 1
        elif isinstance(request, ScoreRequest):
            request.take(request.summary(self._model.logits(prompt, request.targets, request.lengths()[1])))
        elif isinstance(request, EmbedRequest):
            states = self._model.hidden_states(prompt, request.prompt.token_types)
            request.take(request.summary(states[request.first_wanted :]))
