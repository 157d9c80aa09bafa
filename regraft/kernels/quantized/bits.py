"""How codes are laid out in bytes.

A block of 32 codes of b bits is b words of 32 bits. Codes are cut into planes of 8, 4, 2 or 1 bits, the lowest bits
first, and a plane of w bits takes w words. Four neighbouring codes, a quad, lie at the same place in the four bytes of
one word, so that a shift and a mask give them as bytes. Quads fill a word from its lowest bits.
"""

import torch
from torch import Tensor

_EACH_BYTE = 0x01010101


def _planes(bits: int) -> list[tuple[int, int]]:
    """The width of each plane, and its first bit in a code, which is also its first word in a block."""
    return [(width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width]


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., 32 n] -> uint8 [..., 4 n bits]"""
    if bits == 8:
        return codes.contiguous()
    quads = codes.contiguous().view(torch.int32).unflatten(-1, (-1, 8))
    words = quads.new_zeros(*quads.shape[:-1], bits)
    for width, first in _planes(bits):
        plane = quads >> first & ((1 << width) - 1) * _EACH_BYTE if width < bits else quads
        for place in range(8 // width):
            words[..., first : first + width] |= plane[..., place :: 8 // width] << place * width
    return words.flatten(-2).view(torch.uint8)


def unpack_bits(data: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return data
    words = data.contiguous().view(torch.int32).unflatten(-1, (-1, bits))
    quads = words.new_zeros(*words.shape[:-1], 8)
    for width, first in _planes(bits):
        for place in range(8 // width):
            plane = words[..., first : first + width] >> place * width & ((1 << width) - 1) * _EACH_BYTE
            quads[..., place :: 8 // width] |= plane << first
    return quads.flatten(-2).view(torch.uint8)


def split_bytes(data: Tensor) -> Tensor:
    """uint8 [..., n] -> [..., 2n], with each byte's low half first."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)
