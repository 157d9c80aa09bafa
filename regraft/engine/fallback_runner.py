"""Runs requests one after another, on the model's own forward pass and cache."""

from collections import deque
from collections.abc import Iterator

from torch import Tensor

from regraft.adapter.adapted import Adapted
from regraft.adapter.fallback import FallbackModel
from regraft.engine.options import Options
from regraft.engine.requests import Embedding, Generating, Request, Scoring
from regraft.engine.runner import Counters, Row, Runner
from regraft.engine.sampler import choose
from regraft.engine.speculation.setup import make_proposer
from regraft.layers.lora import selecting


class FallbackRunner(Runner):
    _queue: deque[Request]
    _decoding: Iterator[Tensor] | None  # holds the first request's cache

    def __init__(self, adapted: Adapted, model: FallbackModel, options: Options, counters: Counters) -> None:
        super().__init__(adapted, options, counters)
        make_proposer(options.speculation, adapted, self.max_length, None)  # it refuses any
        self._model = model
        self.restart()

    def add(self, request: Request) -> None:
        self._queue.append(request)

    def drop_withdrawn(self) -> None:
        if self._queue and self._queue[0].withdrawn:
            self._decoding = None
        self._queue = deque(request for request in self._queue if not request.withdrawn)

    def restart(self, give_back_memory: bool = False) -> None:
        self._model.all_logits = self.adapted.hooks.active
        self._queue = deque()
        self._decoding = None

    def rows(self) -> list[Row]:
        return [Row(self._queue[0].index, position) for position in self._model.positions] if self._queue else []

    def step(self) -> list[Request]:
        if not self._queue:
            return []
        request = self._queue[0]
        try:
            with selecting(request.adapter):
                self._advance(request)
        except Exception as error:  # it belongs to this request's caller, whoever runs the step
            request.error = error
        if not request.done:
            return []
        self._decoding = None
        return [self._queue.popleft()]

    def _advance(self, request: Request) -> None:
        prompt = request.prompt.token_ids if request.prompt.embeddings is None else request.prompt.embeddings
        if isinstance(request, Generating):
            self._decoding = self._decoding or self._model.decode(prompt, request.generation.token_ids)
            request.accept(*choose(next(self._decoding), [request.generation]))
            self.counters.generated_tokens += 1
        elif isinstance(request, Scoring):
            request.take(self._model.logits(prompt, request.targets, request.lengths()[1]))
        elif isinstance(request, Embedding):
            request.take(self._model.hidden_states(prompt)[request.first_wanted :])
