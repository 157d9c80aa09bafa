"""The checksum of a tensor's memory, from its first element to its last.

That memory is read as 32-bit words, the last padded with zeros. Each word has a multiple of its place added and is
scrambled, and the results are summed modulo 2**32. Scrambling is one to one, so a change to one word always shows.
"""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 1 << 22  # bytes at a time, which bounds the temporary tensors


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def stretch_table(tensors: Sequence[Tensor], task_bytes: int) -> tuple[array, int]:
    """For the kernels: each tensor's address, its bytes and the number of its first task; and the count of tasks."""
    table, tasks = array("q"), 0
    for tensor in tensors:
        size = span(tensor)
        table.extend((tensor.data_ptr(), size, tasks))
        tasks += -(-size // task_bytes)
    return table, tasks


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    sums = [_checksum(tensor) for tensor in tensors]
    return [total % (1 << 32) for total in torch.stack(sums).tolist()] if sums else []


def _checksum(tensor: Tensor) -> Tensor:
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    memory.set_(tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize, (span(tensor),), (1,))
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(memory), _CHUNK):
        chunk = memory[start : start + _CHUNK]
        words = functional.pad(chunk, (0, -len(chunk) % 4)).clone().view(torch.int32)
        places = torch.arange(start // 4, start // 4 + len(words), device=words.device).int()
        words += places * _signed(0x9E3779B1)
        words = _folded(words, 16) * _signed(0x7FEB352D)
        words = _folded(words, 15) * _signed(0x846CA68B)
        total += _folded(words, 16).sum()
    return total


def _folded(words: Tensor, shift: int) -> Tensor:
    """`x ^ x >> shift` for unsigned words, which PyTorch cannot shift."""
    return words ^ (words >> shift & (1 << 32 - shift) - 1)


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)
