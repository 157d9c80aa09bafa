"""Beam searches that share the padded passes of fallback mode."""

from collections.abc import Mapping

from regraft.adapter.fallback.batching import Batching
from regraft.adapter.fallback.decoding import Decoding
from regraft.adapter.fallback.inputs import Origin
from regraft.sampling.beams import BeamSearch, Candidates, Tokens, candidates


class SearchBatch:
    """A row for each distinct beam. A search that has been restarted is first fed the tokens that it had."""

    def __init__(self, batching: Batching) -> None:
        self._batching, self.depth = batching, 0  # the tokens that each row of the next pass has
        self._decoding: Decoding | None = None
        self._rows: dict[tuple[BeamSearch, Tokens], int] = {}

    def advance(self, searches: Mapping[BeamSearch, Origin]) -> dict[BeamSearch, Exception]:
        """One pass for these, which may be fewer than before. Returns the errors of those that have failed."""
        beams = list(dict.fromkeys((search, tokens[: self.depth]) for search in searches for tokens in search.wanted))
        if self._decoding is None:
            self._decoding = Decoding(self._batching, [searches[search] for search, _ in beams])
        else:
            self._decoding.select([self._rows[search, tokens[:-1]] for search, tokens in beams])
            self._decoding.append([tokens[-1] for _, tokens in beams])
        logits, self._rows = self._decoding.logits(), {beam: row for row, beam in enumerate(beams)}
        for search in () if self.depth else searches:
            search.generation.follow_generate(search.generation.limit, self._decoding.eos)
        ready = [beam for beam in beams if beam[0].steps == self.depth]
        self.depth += 1
        found: dict[BeamSearch, dict[Tokens, Candidates | Exception]] = {}
        rows = [self._rows[beam] for beam in ready]
        for (search, tokens), each in zip(ready, candidates(logits[rows], ready) if ready else [], strict=True):
            found.setdefault(search, {})[tokens] = each
        return {search: error for search, own in found.items() if (error := search.advance(own))}
