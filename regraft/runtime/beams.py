"""Beam search on forks of the cache. The scheduler sees each beam as a request of its own."""

from dataclasses import dataclass, field

from regraft.runtime.executor import Executor
from regraft.runtime.requests import BeamRequest, Request
from regraft.runtime.scheduler import Scheduler
from regraft.sampling.beams import BeamSearch, Candidates, Tokens


class Beam(Request):
    """One output of a search, so far. With its candidates, it waits for those of the other beams."""

    def __init__(self, owner: BeamRequest, tokens: Tokens) -> None:
        super().__init__(owner.index, owner.prompt)
        self.search, self.tokens, self.adapter = owner.search, tokens, owner.adapter
        self.found: Candidates | Exception | None = None
        self.restart()

    def later_tokens(self) -> list[int]:
        return list(self.tokens)

    def extend(self, token: int) -> None:
        self.tokens, self.found, self.is_idle = (*self.tokens, token), None, False
        self.sequence.tokens.append(token)

    @property
    def complete(self) -> bool:
        return False  # it is withdrawn when its search has no more use for it

    @property
    def first_wanted(self) -> int:
        return len(self.sequence.tokens) - 1

    def _result(self) -> None:
        return None


@dataclass
class _Open:
    requests: list[BeamRequest]  # one for each output that is to be returned
    beams: list[Beam] = field(default_factory=list)


class Searches:
    """The open searches of a stepper."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._scheduler, self._executor = scheduler, executor
        self._open: dict[BeamSearch, _Open] = {}

    def add(self, request: BeamRequest) -> None:
        if request.search in self._open:
            return self._open[request.search].requests.append(request)
        beams = [Beam(request, tokens) for tokens in request.search.wanted]
        self._open[request.search] = _Open([request], beams)
        for beam in beams:
            beam.places = request.search.width / len(beams)
            self._scheduler.add(beam)

    def drop_withdrawn(self) -> None:
        for search, each in list(self._open.items()):
            if all(request.withdrawn for request in each.requests):
                self._close(search)

    def take(self, beam: Beam, found: Candidates | Exception) -> list[BeamRequest]:
        """Returns the requests that have ended."""
        if beam.withdrawn:
            return []
        search, own = beam.search, self._open[beam.search]
        for request in own.requests:
            request.cached_tokens = beam.cached_tokens if request.cached_tokens is None else request.cached_tokens
        beam.found, beam.is_idle = found, True
        known = {each.tokens: each.found for each in own.beams if each.found}
        if len(known) < len(own.beams) and not isinstance(found, Exception):
            return []
        if error := search.advance(known):
            for request in own.requests:
                request.error = error
        if own.requests[0].done:
            return self._close(search)
        self._branch(search, own)
        return []

    def _close(self, search: BeamSearch) -> list[BeamRequest]:
        own = self._open.pop(search)
        for beam in own.beams:
            beam.withdrawn = True
        self._scheduler.drop_ended(also_waiting=True)
        return own.requests

    def _branch(self, search: BeamSearch, own: _Open) -> None:
        """A beam's first child takes its place, and the others are forked from it."""
        scheduler, wanted = self._scheduler, search.wanted
        heirs = {tokens[:-1]: tokens for tokens in reversed(wanted)}
        parents = {beam.tokens: beam for beam in own.beams}
        for tokens, beam in parents.items():
            beam.withdrawn = tokens not in heirs
        scheduler.drop_ended()
        own.beams = []
        for tokens in wanted:
            parent = parents[tokens[:-1]]
            is_cached = parent.sequence.computed > 0  # or it has made way for another
            if is_cached and heirs[tokens[:-1]] == tokens:
                own.beams.append(beam := parent)
                beam.extend(tokens[-1])
            else:
                own.beams.append(beam := Beam(own.requests[0], tokens))
                if is_cached:
                    self._executor.copy_pages(scheduler.fork(parent, beam))
                else:
                    scheduler.add(beam, first=True)
            beam.places = search.width / len(wanted)
