"""Beam search for one prompt, with the results of transformers'. It knows nothing of where the logits come from."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.sampling import sampler
from regraft.sampling.generation import Choice, Generation
from regraft.sampling.resolution import ResolvedSampling

Tokens = tuple[int, ...]

# transformers' score for a beam that only fills a place. Such beams come out if too few outputs are allowed.
_FILLER = np.float32(-1e9)


class Candidates(NamedTuple):
    """The best ways to go on from some tokens."""

    choices: list[Choice]
    scores: list[float]  # their log-probabilities after the processors
    ranks: list[float]  # what they are chosen by: the same, or when sampling with Gumbel noise
    observed: tuple[Tensor, Tensor] | None  # raw logits and processed scores, each [vocabulary]


class Hypothesis(NamedTuple):
    tokens: Tokens
    score: np.float32
    choices: tuple[Choice, ...] = ()
    parents: tuple[int, ...] = ()  # for each token, the number of the beam that it followed


class _Step(NamedTuple):
    running: list[Hypothesis]  # after it
    observed: list[Any]  # for each beam before it


class _State(NamedTuple):
    running: list[Hypothesis]
    finished: list[Hypothesis]  # the best first; their scores are divided by a power of their length
    trail: tuple[_Step, ...] = ()
    settled_at: int | None = None  # the step after which `finished` stays as it is
    has_ended: bool = False


class BeamSearch:
    """The beams of one prompt. All its progress is one assignment, so an interrupted step can run again.

    `generation` has the settings and the processors, and stays empty.
    """

    # Whether the beams leave a trail and go on after the result is settled, as in transformers while a batch runs.
    outlasts_result = False
    keeps_scores = False  # whether the trail has every beam's logits and scores

    def __init__(self, generation: Generation) -> None:
        self.generation, self.width = generation, generation.settings.num_beams
        first = [Hypothesis((), _FILLER if number else np.float32(0)) for number in range(self.width)]
        self.state = _State(first, [])

    @property
    def settings(self) -> ResolvedSampling:
        return self.generation.settings

    @property
    def candidates_each(self) -> int:
        """Enough that `width` of them go on, even if all that can end do."""
        return max(2, 1 + len(self.settings.eos_token_ids)) * self.width

    @property
    def steps(self) -> int:
        return len(self.state.running[0].tokens)

    @property
    def wanted(self) -> list[Tokens]:
        """The distinct outputs so far, whose candidates `advance` needs."""
        return [] if self.state.has_ended else list(dict.fromkeys(beam.tokens for beam in self.state.running))

    def best(self, rank: int) -> Hypothesis:
        finished = self.state.finished
        return finished[min(rank, len(finished) - 1)]

    def advance(self, found: Mapping[Tokens, Candidates | Exception]) -> Exception | None:
        """One token for each beam. Returns the error that ends the search instead, if there is one."""
        if error := next((each for each in found.values() if isinstance(each, Exception)), None):
            return error
        try:
            self.state = self._next_state(found)  # type: ignore[arg-type]
        except Exception as error:  # from the user's criteria or tokenizer
            return error
        return None

    def _next_state(self, found: Mapping[Tokens, Candidates]) -> _State:
        state, settings, length = self.state, self.settings, self.steps + 1
        options = [
            (beam.score + np.float32(rank), beam.score + np.float32(score), number, choice)
            for number, beam in enumerate(state.running)
            for choice, score, rank in zip(*found[beam.tokens][:3], strict=True)
        ]
        options = sorted(options, key=lambda option: -option[0])[: self.candidates_each]
        longer = []
        for _, score, number, choice in sorted(options, key=lambda option: -option[1]):
            tokens, _, choices, parents = state.running[number]
            longer.append(Hypothesis((*tokens, choice.token), score, (*choices, choice), (*parents, number)))
        if not longer[0].score > -math.inf:
            raise sampler.nothing_left()
        ends = self.generation.which_end([beam.tokens for beam in longer])

        going_on = [beam._replace(score=beam.score + _FILLER * end) for beam, end in zip(longer, ends, strict=True)]
        running, finished, settled_at = _best(going_on, self.width), state.finished, state.settled_at
        if settled_at is None:
            ending = [beam for beam, end in zip(longer[: self.width], ends, strict=False) if end]
            divisor = np.float32(length**settings.length_penalty)
            ending = [beam._replace(score=beam.score / divisor) for beam in ending if beam.score > -math.inf]
            finished = _best(finished + ending, self.width)
            settled_at = length if all(ends) or not self._may_improve(running[0], finished, length) else None
        step = _Step(running, [found[beam.tokens].observed for beam in state.running])
        has_ended = length >= self.generation.limit if self.outlasts_result else settled_at is not None
        return _State(running, finished, (*state.trail, step) if self.outlasts_result else (), settled_at, has_ended)

    def _may_improve(self, best: Hypothesis, finished: list[Hypothesis], length: int) -> bool:
        penalty, early_stopping = self.settings.length_penalty, self.settings.early_stopping
        is_full = len(finished) == self.width
        if is_full and early_stopping is True:
            return False
        length = self.generation.limit if early_stopping == "never" and penalty > 0 else length
        return not finished or bool(
            best.score / np.float32(length**penalty) > (finished[-1].score if is_full else _FILLER)
        )


def _best(beams: list[Hypothesis], count: int) -> list[Hypothesis]:
    return sorted(beams, key=lambda beam: -beam.score)[:count]


def candidates(logits: Tensor, beams: Sequence[tuple[BeamSearch, Tokens]]) -> list[Candidates | Exception]:
    """For each row of `logits` [beams, vocabulary], with one copy from the device. An error ends that search."""
    raw = logits.float()
    own = raw.log_softmax(1)
    scores, failures = own.clone(), dict[int, Exception]()
    for row, (search, tokens) in enumerate(beams):
        try:
            if search.settings.make_processors:
                scores[row] = sampler.processed(own[row], search.generation, tokens)
        except Exception as error:
            failures[row] = error
    ranks = scores.clone() if any(search.settings.do_sample for search, _ in beams) else scores
    for row, (search, tokens) in enumerate(beams):
        if search.settings.do_sample:
            ranks[row] += _gumbel(search.generation, tokens, ranks.shape[1]).to(ranks.device)
    best = ranks.topk(min(max(search.candidates_each for search, _ in beams), ranks.shape[1]))
    top = own.topk(max(search.settings.top_logprobs for search, _ in beams))
    parts = [best.indices, own.gather(1, best.indices), scores.gather(1, best.indices), best.values, *reversed(top)]
    table = torch.cat([part.double() for part in parts], 1).cpu().split([part.shape[1] for part in parts], 1)

    def of_row(row: int, search: BeamSearch) -> Candidates | Exception:
        tokens, logprobs, values, keys, top_ids, top_values = (part[row].tolist() for part in table)
        if row in failures:
            return failures[row]
        if any(map(math.isnan, values)):
            return sampler.not_finite() if any(map(math.isnan, logprobs)) else sampler.nan_from_processor()
        count, wanted = search.candidates_each, search.settings.top_logprobs
        likeliest = dict(zip(map(int, top_ids[:wanted]), top_values, strict=False)) or None
        choices = [Choice(int(token), logprob, likeliest) for token, logprob in zip(tokens, logprobs, strict=True)]
        observed = (raw[row].clone(), scores[row].clone()) if search.keeps_scores else None
        return Candidates(choices[:count], values[:count], keys[:count], observed)

    return [of_row(row, search) for row, (search, _) in enumerate(beams)]


def _gumbel(generation: Generation, tokens: Tokens, count: int) -> Tensor:
    """With this noise, the greatest scores are a draw without replacement, across all beams."""
    seed = hashlib.blake2b(repr((generation.uniform(), tokens)).encode(), digest_size=8).digest()
    return torch.from_numpy(np.random.default_rng(list(seed)).gumbel(size=count)).float()
