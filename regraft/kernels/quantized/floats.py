"""`Codes` from the tensors of formats whose codes are not integers. A `ValueError` says what does not fit.

Codes are [columns, ...] or [groups, columns, ...], and their scales have as many dimensions.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from regraft.kernels.quantized.bits import split_bytes
from regraft.kernels.quantized.codes import Codes
from regraft.kernels.quantized.format import E2M1, GROUP_UNIT, Format

MXFP4 = Format(4, 32, torch.float8_e8m0fnu, table=E2M1, title="MXFP4")
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu)


def fp8(weight: Tensor, scales: Tensor, block: Sequence[int]) -> Codes:
    """`weight * scales`, with a scale for each `block` of [columns, inputs]."""
    if weight.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2) or weight.ndim not in (2, 3):
        raise ValueError(f"its codes are {weight.dtype} {list(weight.shape)}")
    columns, depth = weight.shape[-2:]
    if scales.shape != (*weight.shape[:-2], -(-columns // block[0]), -(-depth // block[1])):
        raise ValueError(f"its scales {list(scales.shape)} do not fit {list(weight.shape)} codes")
    size = depth + -depth % GROUP_UNIT if block[1] >= depth else block[1]
    scales = scales[..., torch.arange(columns, device=scales.device) // block[0], :]
    format = Format(8, size, scales.dtype, float8=weight.dtype, title="FP8")
    return _codes(format, weight.view(torch.uint8), scales.reshape(*weight.shape[:-1], -1))


def mxfp4(pairs: Tensor, scales: Tensor) -> Codes:
    """`pairs` has two codes in a byte, the first in its low half. `scales` are exponents plus 127, one for 32 codes."""
    return _codes(MXFP4, pairs, scales.view(MXFP4.scale_dtype) if scales.dtype == torch.uint8 else scales)


def nvfp4(pairs: Tensor, scales: Tensor, global_scale: Tensor, divides: bool) -> Codes:
    """As `mxfp4`, with a scale for 16 codes. A matrix's scales are multiplied or divided by its `global_scale`."""
    depth, upper = 2 * pairs.shape[-1], global_scale.float().reshape(-1, 1)
    if len(upper) not in (1, pairs.shape[:-2].numel()):
        raise ValueError(f"it has {len(upper)} global scales")
    format = Format(
        4, 16, scales.dtype, table=E2M1, title="NVFP4",
        super_size=depth + -depth % GROUP_UNIT, super_dtype=torch.float32, super_divides=divides,
    )  # fmt: skip
    return _codes(format, pairs, scales, super_scales=upper.expand((1, *pairs.shape)[-3:-1])[..., None])


def tabled(name: str, pairs: Tensor, table: Tensor, scales: Tensor, block: int, shape: Sequence[int]) -> Codes:
    """bitsandbytes' layout: flat bytes with the first code in the high half, and flat scales that may span rows."""
    count, size = math.prod(shape), math.gcd(block, shape[-1])
    if size % 16:
        raise NotImplementedError(f"{name} in rows of {shape[-1]} inputs, which is not a multiple of 16")
    if table.shape != (16,) or pairs.numel() != count // 2 or scales.numel() != -(-count // block):
        raise ValueError(f"its {pairs.numel()} bytes, {scales.numel()} scales or its table do not fit {list(shape)}")
    scales = scales.flatten().repeat_interleave(block // size)[: count // size].view(*shape[:-1], -1)
    format = Format(4, size, scales.dtype, table=tuple(table.float().tolist()), title=name)
    return _codes(format, pairs.reshape(*shape[:-1], -1), scales, high_first=True)


def _codes(format: Format, data: Tensor, scales: Tensor, high_first: bool = False, **others: Tensor) -> Codes:
    if data.dtype != torch.uint8 or scales.dtype != format.scale_dtype or scales.dtype not in _SCALE_DTYPES:
        raise ValueError(f"its codes are {data.dtype} and its scales {scales.dtype}")
    shape, size = (*data.shape[:-1], data.shape[-1] * 8 // format.bits), format.group_size
    if len(shape) not in (2, 3) or 0 in shape or scales.shape != (*shape[:-1], -(-shape[-1] // size)):
        raise ValueError(f"its scales {list(scales.shape)} do not fit {list(shape)} codes")
    flat = {name: part.flatten(0, -2) for name, part in {"data": data, "scales": scales, **others}.items()}

    def read(rows: slice) -> dict[str, Tensor]:
        parts = {name: part[rows] for name, part in flat.items()}
        for name, dtype in (("data", format.float8), ("scales", format.scale_dtype)):
            if dtype == torch.float8_e4m3fn and (parts[name].view(torch.uint8) & 127).max() == 127:
                raise ValueError(f"it has a NaN in its {'codes' if name == 'data' else name}")
        if format.bits == 4:
            pairs = parts["data"]
            parts["data"] = split_bytes(pairs << 4 | pairs >> 4 if high_first else pairs)
        return parts

    return Codes.build(format, shape, read, data.device)
