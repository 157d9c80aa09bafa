"""What a backend's sampler is told of each row, and what it answers."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from regraft.kernels.transfers import download

COLUMNS = 5


@dataclass(slots=True)
class DrawRow:
    """How one row's token is chosen.

    Its logits get the biases, then the penalties, and lose the tokens that are ruled out or not allowed. Or else
    `scores` take their place. The token is that at `uniform` of the filtered distribution, in order of id.
    """

    uniform: float = -1.0  # negative for the best token
    inverse_temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    wants_logprobs: bool = False
    top_count: int = 0
    target: int = -1  # a token whose log-probability is wanted, in the place of the chosen one's
    scores: Tensor | None = None  # contiguous float32 [vocabulary]
    repetition: float = 1.0  # for all tokens of `history`
    presence: float = 0.0  # this and the next, for those from `first_new` on
    frequency: float = 0.0
    history: array | None = None  # this and the other lists of ids are int32
    first_new: int = 0
    biased: array | None = None  # distinct, and within the vocabulary
    biases: array | None = None  # float32
    ruled_out: array | None = None
    allowed: array | None = None  # bytes, with a bit for each token


class Draws(NamedTuple):
    """A sampler's answer, which a GPU may still be working on.

    A row's first `COLUMNS` numbers are the token, the largest logit, the largest score, and the token's own and
    sampled log-probabilities. The likeliest ids follow, as many as any row wants, and then their log-probabilities.
    """

    wait: Callable[[], list[list[float]]]
    ids: Tensor | None = None  # the tokens, on the device. Each is in the vocabulary, even that of a row which failed.

    @classmethod
    def of(cls, numbers: Tensor, ids: Tensor) -> "Draws":
        arrival = download(numbers)
        return cls(lambda: arrival().tolist(), ids)
