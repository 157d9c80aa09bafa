"""Prompt lookup: where the last tokens have occurred before, what followed them then is proposed."""

from collections.abc import Sequence

from regraft.runtime.requests import GenerateRequest
from regraft.runtime.speculation.proposer import Proposer

SHORTEST_MATCH = 3


class _Index:
    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each run of tokens last ended
        self._indexed = SHORTEST_MATCH
        self._distance = 0  # back to the passage that was being copied

    def continuation(self, tokens: list[int], count: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - SHORTEST_MATCH : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        latest = self._ends.get(tuple(tokens[-SHORTEST_MATCH:]))
        if latest is None:
            return []
        distances = (self._distance, len(tokens) - latest)
        matched, self._distance = max((_matched(tokens, distance, 2 * count + 8), distance) for distance in distances)
        # A short match is often chance. A passage that runs into its own copy repeats.
        source = tokens[-self._distance :][:count]
        return [source[at % len(source)] for at in range(min(count, matched - SHORTEST_MATCH + 1))]


def _matched(tokens: list[int], distance: int, most: int) -> int:
    limit = min(most, len(tokens) - distance) if distance else 0
    return next((at for at in range(limit) if tokens[-1 - at] != tokens[-1 - at - distance]), limit)


class NgramProposer(Proposer):
    """Proposals from earlier passages of the same request."""

    longest = 23  # with the token before them, a whole number of the kernels' tiles

    def may_guess(self, request: GenerateRequest) -> bool:
        return bool(self.guess([(request, 1)])[0])

    def guess(self, asked: Sequence[tuple[GenerateRequest, int]]) -> list[list[int]]:
        drafts = []
        for request, count in asked:
            # A prompt of embeddings has no ids to look up.
            tokens = request.sequence.tokens if request.prompt.embeddings is None else request.generation.token_ids
            drafts.append(self.state.setdefault(request, _Index()).continuation(tokens, count))
        return drafts
