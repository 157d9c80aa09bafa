"""The native sampler's instruction. `sampling/device_draws.py` and the logits processors are its reference."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.kernels.cpu.encoding import Opcode, instruction

_ROW = struct.Struct("5q7d10q")


def _list(items: array | None) -> tuple[int, int]:
    return (0, 0) if items is None else items.buffer_info()


@dataclass(slots=True)
class DrawRow:
    """How one row's token is chosen.

    Its logits get the biases, then the penalties, and lose the tokens that are ruled out or not allowed. Or else
    `scores` take their place. The token is that at `uniform` of the filtered distribution, in order of id.
    """

    scores: Tensor | None = None  # contiguous float32 [vocabulary]
    target: int = -1  # a token whose log-probability is wanted, in the place of the chosen one's
    wants_logprobs: bool = False
    top_count: int = 0
    top_k: int = 0
    uniform: float = -1.0  # negative for the best token
    inverse_temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0  # for all tokens of `history`
    presence: float = 0.0  # this and the next, for those from `first_new` on
    frequency: float = 0.0
    history: array | None = None  # this and the other lists of ids are int32
    first_new: int = 0
    biased: array | None = None  # all within the vocabulary
    biases: array | None = None  # float32
    ruled_out: array | None = None
    allowed: array | None = None  # bytes, with a bit for each token

    def packed(self) -> bytes:
        return _ROW.pack(
            0 if self.scores is None else self.scores.data_ptr(), self.target, self.wants_logprobs, self.top_count,
            self.top_k, self.uniform, self.inverse_temperature, self.top_p, self.min_p,
            self.repetition, self.presence, self.frequency, *_list(self.history), self.first_new,
            *_list(self.biased), _list(self.biases)[0], *_list(self.ruled_out), *_list(self.allowed),
        )  # fmt: skip


def draw_instruction(logits: Tensor, rows: Sequence[DrawRow], out: array, top_count: int) -> array:
    count, vocabulary = logits.shape
    if logits.dtype != torch.float32 or logits.stride(1) != 1 or count != len(rows) or top_count > vocabulary:
        raise ValueError(f"{len(rows)} draws do not fit logits of {logits.dtype} {list(logits.shape)}")
    fields = logits.data_ptr(), logits.stride(0), count, vocabulary, out.buffer_info()[0], top_count
    words = array("q", instruction(Opcode.draw, *fields))
    words.frombytes(b"".join([row.packed() for row in rows]))
    words[1] = len(words)
    return words
