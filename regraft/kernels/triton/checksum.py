"""The checksums of many tensors in one launch. reference/checksum.py defines the sum."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.reference import checksum as reference

BLOCK = 2048  # words that a program reads at a time
BLOCKS = 16  # in a task


@triton.jit(do_not_specialize=["count"])
def _checksums(stretches, sums, count, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    task = tl.program_id(0)
    # The task's stretch is the last whose first task is not after it.
    low, high = task * 0, task * 0 + count
    while high - low > 1:
        middle = (low + high) // 2
        later = tl.load(stretches + 3 * middle + 2) > task
        low, high = tl.where(later, low, middle), tl.where(later, middle, high)
    words = tl.load(stretches + 3 * low).to(tl.pointer_type(tl.uint32))
    length = tl.load(stretches + 3 * low + 1) // 4
    first = (task - tl.load(stretches + 3 * low + 2)) * BLOCK * BLOCKS
    total = tl.zeros((BLOCK,), tl.uint32)
    for block in range(BLOCKS):
        places = first + block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(words + places, places < length, 0) + places.to(tl.uint32) * 0x9E3779B1
        x = (x ^ (x >> 16)) * 0x7FEB352D
        x = (x ^ (x >> 15)) * 0x846CA68B
        total += tl.where(places < length, x ^ (x >> 16), 0)
    tl.atomic_add(sums + low, tl.sum(total).to(tl.int64))


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """A GPU reads only whole, aligned words, so other tensors go to the reference."""
    is_whole = [not (tensor.data_ptr() | reference.span(tensor)) % 4 for tensor in tensors]
    whole = iter(_of_whole_words([tensor for tensor, fits in zip(tensors, is_whole, strict=True) if fits]))
    others = iter(reference.checksums([tensor for tensor, fits in zip(tensors, is_whole, strict=True) if not fits]))
    return [next(whole if fits else others) for fits in is_whole]


def _of_whole_words(tensors: Sequence[Tensor]) -> list[int]:
    table, tasks = reference.stretch_table(tensors, 4 * BLOCK * BLOCKS)
    if not tasks:
        return [0] * len(tensors)
    stretches = torch.frombuffer(table, dtype=torch.int64).to(tensors[0].device)
    sums = stretches.new_zeros(len(tensors))
    _checksums[(tasks,)](stretches, sums, len(tensors), BLOCK, BLOCKS)
    return [total % (1 << 32) for total in sums.tolist()]
