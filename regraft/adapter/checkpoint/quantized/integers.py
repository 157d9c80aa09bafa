"""Matrices of integers, as GPTQ, AWQ and compressed-tensors store them."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from regraft.adapter.checkpoint.quantized.matrices import Parts
from regraft.kernels.backend import FLOAT_DTYPES
from regraft.kernels.quantized import GROUP_UNIT, Codes, split_bytes

BITS, COMPRESSED_BITS = (4, 8), (4, 5, 6, 8)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight columns lies


def _fields(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, n * 32 / bits], from each word's lowest bits up."""
    if words.dtype != torch.int32 or words.ndim != 2 or bits not in BITS:
        raise ValueError(f"{words.dtype} {list(words.shape)} is not a matrix of packed 4-bit or 8-bit codes")
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return split_bytes(data) if bits == 4 else data


def _dense_fields(words: Tensor, bits: int) -> Tensor:
    """The same for any width. A field may span two words, and eight fields are `bits` bytes."""
    if bits in BITS or words.dtype != torch.int32 or words.ndim != 2 or bits not in COMPRESSED_BITS:
        return _fields(words, bits)
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    runs = functional.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
    eights = functional.pad(runs, (0, 8 - bits)).view(torch.int64)
    return torch.cat([(eights >> bits * place).to(torch.uint8) for place in range(8)], -1).flatten(1) & (1 << bits) - 1


def pack_densely(fields: Tensor, bits: int) -> Tensor:
    """The inverse of that."""
    count, eights = -(-fields.shape[1] * bits // 32), functional.pad(fields, (0, -fields.shape[1] % 32))
    eights = eights.unflatten(1, (-1, 8))
    joined = functools.reduce(torch.bitwise_or, (eights[..., at, None].long() << bits * at for at in range(8)))
    return joined.view(torch.uint8)[..., :bits].flatten(1).contiguous().view(torch.int32)[:, :count]


def _signed(fields: Tensor, bits: int) -> Tensor:
    return (fields - (1 << bits - 1)).view(torch.int8)


def decode_gptq(parts: Parts, sizes: list[int], less_one: bool) -> Codes:
    """Codes are packed along the depth, and zeros along the columns. A module may have bits of its own."""
    scales, zeros = parts["scales"].T, parts["qzeros"]
    bits = 32 * zeros.shape[1] // len(scales)
    if less_one:  # subtracted from whole words, so that a zero of 0 borrows from its neighbour
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    codes, zeros = (_signed(_fields(words, bits), bits) for words in (parts["qweight"].T, zeros))
    return _codes(codes, bits, scales, zeros.T, parts.get("g_idx"), sizes)


def decode_awq(parts: Parts, sizes: list[int]) -> Codes:
    """Codes and zeros are both packed along the columns."""

    def unpacked(words: Tensor) -> Tensor:
        return _signed(_fields(words, 4).T.unflatten(0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1), 4)

    return _codes(unpacked(parts["qweight"]), 4, parts["scales"].T, unpacked(parts["qzeros"]), None, sizes)


def decode_compressed(parts: Parts, sizes: list[int]) -> Codes:
    scales, zeros = parts["weight_scale"], parts.get("weight_zero_point")
    if "weight" in parts:
        if "weight_packed" in parts:
            raise ValueError("it has both a weight and a weight_packed")
        codes, bits = parts["weight"], 8
    else:
        words, (columns, depth) = parts["weight_packed"], parts["weight_shape"].tolist()
        bits = next((bits for bits in (4, 8, 5, 6) if words.shape[1] == -(-depth * bits // 32)), 8)
        codes = _signed(_dense_fields(words, bits)[:, :depth], bits)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _signed(_dense_fields(zeros.T, bits)[:, :columns], bits).T
    if scales.numel() == 1:
        scales, zeros = (None if each is None else each.reshape(1, 1).expand(len(codes), 1) for each in (scales, zeros))  # type: ignore[assignment]
    runs = parts.get("weight_g_idx")
    return _codes(codes, bits, scales, zeros, None if runs is None or (runs < 0).all() else runs, sizes)


def _codes(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, run_of: Tensor | None, sizes: list[int]
) -> Codes:
    """`run_of` gives each input's scale. With activation order they are scattered, and sorting makes runs of them."""
    if codes.dtype != torch.int8 or scales.dtype not in FLOAT_DTYPES:
        raise ValueError(f"its codes are {codes.dtype} and its scales {scales.dtype}")
    (columns, depth), runs = codes.shape, scales.shape[-1]
    fitting = [size for size in (*sizes, depth // runs) if size > 0 and -(-depth // size) == runs]
    size = depth + -depth % GROUP_UNIT if runs == 1 else next(iter(fitting), 1)
    if size % GROUP_UNIT or scales.shape != (columns, runs) or (zeros is not None and zeros.shape != scales.shape):
        raise ValueError(f"its scales {list(scales.shape)} or its zeros do not fit {columns} x {depth} codes")
    order, in_runs = None, torch.arange(depth, device=codes.device) // size
    if run_of is not None and not torch.equal(run_of.long(), in_runs):
        in_order, order = run_of.long().sort(stable=True)
        if not torch.equal(in_order, in_runs):
            raise ValueError(f"its g_idx does not make groups of {size}")
        codes, order = codes[:, order], order.int()[None]
    return Codes.of(
        codes[None], bits, size, scales[None], zeros[None] if zeros is not None and zeros.any() else None, order
    )
