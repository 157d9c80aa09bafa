"""`Codes` from the blocks of a GGUF tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from regraft.kernels.quantized.codes import Codes
from regraft.kernels.quantized.floats import MXFP4
from regraft.kernels.quantized.format import Format

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
Parts = dict[str, Tensor]


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """[blocks, bytes] -> [blocks, fields]. Each `run` bytes give their lowest bits, then the next, and so on."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _four_bits(scale: Tensor, codes: Tensor) -> Parts:
    return {"scales": _half(scale), "data": _fields(codes, 4, 16)}


def _five_bits(scale: Tensor, high: Tensor, low: Tensor) -> Parts:
    return {"scales": _half(scale), "data": _fields(low, 4, 16) | _fields(high, 1, 1) << 4}


def _with_offset(parts: Callable[..., Parts]) -> Callable[..., Parts]:
    return lambda scale, offset, *rest: parts(scale, *rest) | {"offsets": _half(offset)}


def _q8_0(scale: Tensor, codes: Tensor) -> Parts:
    return {"scales": _half(scale), "data": codes ^ 128}


def _mxfp4(scale: Tensor, codes: Tensor) -> Parts:
    return {"scales": scale.view(MXFP4.scale_dtype), "data": _fields(codes, 4, 16)}


def _q2_k(scales: Tensor, codes: Tensor, upper: Tensor, minimum: Tensor) -> Parts:
    supers = {"super_scales": _half(upper), "super_offsets": -_half(minimum)}
    return supers | {"scales": scales, "data": _fields(codes, 2, 32)}


def _q3_k(high: Tensor, low: Tensor, scales_low: Tensor, scales_high: Tensor, upper: Tensor) -> Parts:
    scales = (_fields(scales_low, 4, 8) | _fields(scales_high, 2, 4) << 4).view(torch.int8) - 32
    return {"scales": scales, "super_scales": _half(upper), "data": _fields(low, 2, 32) | _fields(high, 1, 32) << 2}


def _q4_k(upper: Tensor, minimum: Tensor, scales: Tensor, offsets: Tensor, rest: Tensor, codes: Tensor) -> Parts:
    """Of eight 6-bit numbers, four have a byte each. The others have its top two bits, and half a byte of `rest`."""
    return {
        "scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
        "offsets": torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], 1),
        "super_scales": _half(upper),
        "super_offsets": -_half(minimum),
        "data": _fields(codes, 4, 32),
    }


def _q5_k(*fields: Tensor) -> Parts:
    *header, high, low = fields
    parts = _q4_k(*header, low)  # type: ignore[call-arg]
    parts["data"] |= _fields(high, 1, 32) << 4
    return parts


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, upper: Tensor) -> Parts:
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {"scales": scales.view(torch.int8), "super_scales": _half(upper), "data": codes}


def _iq4_xs(upper: Tensor, scales_high: Tensor, scales_low: Tensor, codes: Tensor) -> Parts:
    scales = (_fields(scales_low, 4, 1) | _fields(scales_high, 2, 1) << 4).view(torch.int8) - 32
    return {"scales": scales, "super_scales": _half(upper), "data": _fields(codes, 4, 16)}


# Each format, the bytes of each field of its block, and what reads those fields.
_BLOCKS: list[tuple[Format, list[int], Callable[..., Parts]]] = [
    (Format(4, 32, torch.float16, title="Q4_0"), [2, 16], _four_bits),
    (Format(4, 32, torch.float16, has_offsets=True, title="Q4_1"), [2, 2, 16], _with_offset(_four_bits)),
    (Format(5, 32, torch.float16, title="Q5_0"), [2, 4, 16], _five_bits),
    (Format(5, 32, torch.float16, has_offsets=True, title="Q5_1"), [2, 2, 4, 16], _with_offset(_five_bits)),
    (Format(8, 32, torch.float16, coarse_inputs=True, title="Q8_0"), [2, 32], _q8_0),
    (Format(2, 16, torch.uint8, has_offsets=True, super_size=256, title="Q2_K"), [16, 64, 2, 2], _q2_k),
    (Format(3, 16, torch.int8, super_size=256, title="Q3_K"), [32, 64, 8, 4, 2], _q3_k),
    (Format(4, 32, torch.int8, has_offsets=True, super_size=256, title="Q4_K"), [2, 2, 4, 4, 4, 128], _q4_k),
    (Format(5, 32, torch.int8, has_offsets=True, super_size=256, title="Q5_K"), [2, 2, 4, 4, 4, 32, 128], _q5_k),
    (Format(6, 16, torch.int8, super_size=256, title="Q6_K"), [128, 64, 16, 2], _q6_k),
    (Format(4, 32, torch.float16, table=_IQ4, title="IQ4_NL"), [2, 16], _four_bits),
    (Format(4, 32, torch.int8, table=_IQ4, super_size=256, title="IQ4_XS"), [2, 2, 4, 128], _iq4_xs),
    (MXFP4, [1, 16], _mxfp4),
]
GGUF_TYPES = {block[0].name: block for block in _BLOCKS}


def from_blocks(blocks: Tensor, type_name: str) -> Codes:
    """`blocks` is uint8 [columns, bytes] or [groups, columns, bytes], of one of `GGUF_TYPES`. It is only read."""
    format, sizes, parts_of = GGUF_TYPES[type_name]
    count, rest = divmod(blocks.shape[-1], sum(sizes))
    if rest or not blocks.numel():
        raise ValueError(f"rows of {blocks.shape[-1]} bytes are not whole blocks of {type_name}")
    flat = blocks.flatten(0, -2)

    def read(rows: slice) -> Parts:
        parts = parts_of(*flat[rows].reshape(-1, sum(sizes)).split(sizes, 1))
        return {name: part.reshape(rows.stop - rows.start, -1) for name, part in parts.items()}

    return Codes.build(format, (*blocks.shape[:-1], count * format.padded(1)), read, blocks.device)
