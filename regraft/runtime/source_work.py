"""The steps of an encoder-decoder that are its encoder's."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor

from regraft.adapter.prepared_model import PreparedModel
from regraft.layers.lora import selecting
from regraft.runtime.executor import Executor
from regraft.runtime.requests import PrefillRequest, Request
from regraft.runtime.scheduler import Scheduler

_STATES_IN_A_PASS = 4096  # bounds the activations


def _take_some(queue: deque) -> list:
    """The first requests, as long as they have one adapter and fit in a pass."""
    taken, states = [queue.popleft()], 0
    while queue and queue[0].adapter == taken[0].adapter:
        if (states := states + len(taken[-1].prompt.source)) + len(queue[0].prompt.source) > _STATES_IN_A_PASS:
            break
        taken.append(queue.popleft())
    return taken


class SourceWork:
    """Encodes the sources of requests, and writes their keys and values to the cache before the decoder reads them."""

    def __init__(self, prepared: PreparedModel, executor: Executor, scheduler: Scheduler) -> None:
        self._prepared, self._executor, self._cache = prepared, executor, scheduler.cache
        self.to_embed: deque[PrefillRequest] = deque()  # these want the encoder's states, and no decoder

    def write(self, requests: Sequence[Request]) -> None:
        queue = deque(each for each in requests if each.sequence.source and not each.sequence.source.is_written)
        while queue:
            group = _take_some(queue)
            with selecting(self._prepared.adapters.get(group[0].adapter)):
                self._executor.write_sources(self._states(group), [each.sequence.page_tables for each in group])
            for request in group:
                self._cache.sources.commit(request.sequence.source)

    def embed(self) -> list[Request]:
        """Ends some of `to_embed`, and returns them."""
        group = [request for request in _take_some(self.to_embed) if not request.withdrawn]
        for request, states in zip(group, self._states(group), strict=True):
            request.take(request.summary(states[request.first_wanted :]))
        return group

    def _states(self, requests: Sequence[Request]) -> list[Tensor]:
        sources = [request.prompt.source for request in requests if request.prompt.source]
        texts = {source.name: source.text for source in sources if source.text is not None}
        encoded = dict(zip(texts, self._prepared.media.encode_texts(list(texts.values())), strict=True))
        return [encoded[source.name] if source.states is None else source.states for source in sources]
