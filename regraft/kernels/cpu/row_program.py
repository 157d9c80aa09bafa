"""Encodes chains of small operations that run one token at a time. See csrc/row_program.h."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from regraft.kernels.cpu.encoding import Opcode, Words, instruction

OVERRUN = 16  # loads and stores come in runs of up to this many floats
IN_SCRATCH = -1  # as a stride: the address counts from the thread's scratch memory
WRITTEN_HERE = 1  # added to the stride of a value that a row program writes
IS_COPIED = 2  # the word of the instruction that has every thread compute the only token for itself

RowCode = IntEnum(
    "RowCode",
    "copy neg abs exp log log1p sqrt rsqrt sin cos floor trunc tanh erf sigmoid silu gelu gelu_tanh softplus round "
    "round_f16 round_e4m3 add sub mul div pow maximum minimum eq lt le where add_product sum dot max top take put",
    start=0,
)


class Operand(NamedTuple):
    places: np.ndarray  # int64 [blocks, 2]: where each run starts, as an address and a stride per token, in bytes
    step: int  # 1, or 0 if one float stands for the whole run


class RowStep(NamedTuple):
    code: str
    blocks: int
    length: int
    extra: int
    out: tuple[int, int]
    operands: Sequence[Operand]


def row_program(rows: int, scratch_floats: int, steps: Sequence[RowStep]) -> Words:
    """The words point into each operand's `places`, which the caller keeps alive."""
    words = [False, rows, scratch_floats, len(steps)]
    for step in steps:
        words += RowCode[step.code], step.blocks, step.length, step.extra, *step.out
        for operand in step.operands:
            words += operand.places.ctypes.data, operand.step
        words += [0, 0] * (3 - len(step.operands))
    return instruction(Opcode.row_program, *words)
