"""The native sampler's instruction."""

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from regraft.kernels.cpu.encoding import Opcode, instruction
from regraft.kernels.draws import DrawRow

_ROW = struct.Struct("5q7d10q")


def _list(items: array | None) -> tuple[int, int]:
    return (0, 0) if items is None else items.buffer_info()


def _packed(row: DrawRow) -> bytes:
    return _ROW.pack(
        0 if row.scores is None else row.scores.data_ptr(), row.target, row.wants_logprobs, row.top_count,
        row.top_k, row.uniform, row.inverse_temperature, row.top_p, row.min_p,
        row.repetition, row.presence, row.frequency, *_list(row.history), row.first_new,
        *_list(row.biased), _list(row.biases)[0], *_list(row.ruled_out), *_list(row.allowed),
    )  # fmt: skip


def draw_instruction(logits: Tensor, rows: Sequence[DrawRow], out: array, top_count: int) -> array:
    count, vocabulary = logits.shape
    if logits.dtype != torch.float32 or logits.stride(1) != 1 or count != len(rows) or top_count > vocabulary:
        raise ValueError(f"{len(rows)} draws do not fit logits of {logits.dtype} {list(logits.shape)}")
    fields = logits.data_ptr(), logits.stride(0), count, vocabulary, out.buffer_info()[0], top_count
    words = array("q", instruction(Opcode.draw, *fields))
    words.frombytes(b"".join(map(_packed, rows)))
    words[1] = len(words)
    return words
