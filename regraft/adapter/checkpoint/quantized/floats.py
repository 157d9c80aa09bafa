"""Matrices in FP8, MXFP4 and NVFP4. The libraries agree on the layouts, and differ in the names."""

from collections.abc import Collection

import torch
from torch import Tensor

from regraft.adapter.checkpoint.quantized.matrices import Parts
from regraft.kernels.quantized import Codes, floats

Block = tuple[int, int]  # the outputs and inputs that share a scale. 0 is all of them.
TENSOR, CHANNEL, MICROSCALED = (0, 0), (1, 0), (1, 32)
SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")  # each multiplies, whatever its name

_FP8_MAX, _FP4_MAX = 448, 6
_EXPONENTS = torch.float8_e8m0fnu


def decode_floats(parts: Parts, blocks: Collection[Block]) -> Codes:
    """`blocks` are those that the settings allow FP8. The scales' shape alone would not show that they were cut."""
    names = [name for name in SCALES if name in parts]
    if len(names) > 1 or {"weight", "weight_packed"} <= parts.keys():
        raise ValueError(f"it has all of {', '.join(parts)}")
    if "weight_zero_point" in parts and parts["weight_zero_point"].float().any():
        raise ValueError("its codes are floats, and it has zero points")
    if "weight_g_idx" in parts and (parts["weight_g_idx"] >= 0).any():
        raise ValueError("its codes are floats, and it has a g_idx")
    codes = parts["weight_packed" if "weight_packed" in parts else "weight"]
    scales = _scales(parts[names[0] if names else "weight_scale"])
    factors = [name for name in ("weight_global_scale", "weight_scale_2") if name in parts]
    if codes.dtype in (torch.uint8, torch.int8) and (factors or scales.dtype == torch.float8_e4m3fn):
        divides = "weight_packed" in parts
        factor = finite(parts["weight_global_scale" if divides else "weight_scale_2"])
        if divides and not factor.all():
            raise ValueError("its weight_global_scale is 0")
        return floats.nvfp4(codes.view(torch.uint8), scales, factor, divides)
    if factors:
        raise ValueError(f"its codes are {codes.dtype}, and it has a {factors[0]}")
    if codes.dtype in (torch.uint8, torch.int8):
        return floats.mxfp4(codes.view(torch.uint8), _as_exponents(scales))
    return _fp8(codes, scales, blocks)


def decode_blocks(parts: Parts) -> Codes:
    """gpt-oss's MXFP4, in which the 16 bytes that share a scale have an axis of their own."""
    return floats.mxfp4(parts["weight_blocks"].flatten(-2), _scales(parts["weight_scales"]))


def input_limit(parts: Parts) -> Tensor | None:
    """The greatest input that a static scale can represent."""
    if "input_zero_point" in parts and parts["input_zero_point"].float().any():
        raise ValueError("its inputs are floats, and it has an input_zero_point")
    if "input_global_scale" in parts:
        return _FP8_MAX * _FP4_MAX / parts["input_global_scale"].float()
    scale = parts.get("input_scale", parts.get("activation_scale"))
    return None if scale is None else scale.float() * _FP8_MAX * (_FP4_MAX if "weight_scale_2" in parts else 1)


def finite(values: Tensor) -> Tensor:
    """The values, if none is NaN or infinite. Kernels need not treat the bits of those as PyTorch does."""
    if not values.numel() or not values.is_floating_point():
        raise ValueError(f"it has {values.dtype} {list(values.shape)} where floats belong")
    if values.itemsize > 1:
        sound = bool(values.isfinite().all())
    else:  # they are the greatest bytes of each sign
        greatest = [values.view(kind).max().view(values.dtype) for kind in (torch.uint8, torch.int8)]
        sound = all(each.float().isfinite() for each in greatest)
    if not sound:
        raise ValueError(f"its {values.dtype} values include NaN or infinity")
    return values


def _scales(stored: Tensor) -> Tensor:
    return finite(stored.view(_EXPONENTS) if stored.dtype == torch.uint8 else stored)


def _as_exponents(scales: Tensor) -> Tensor:
    if scales.dtype != _EXPONENTS and not torch.equal(scales.to(_EXPONENTS).float(), scales.float()):
        raise ValueError("its codes are 4-bit floats, and its scales are not powers of two")
    return scales.to(_EXPONENTS)


def _fp8(codes: Tensor, scales: Tensor, blocks: Collection[Block]) -> Codes:
    if codes.itemsize > 1 or codes.ndim not in (2, 3):
        raise ValueError(f"it has scales, and its weight is {codes.dtype} {list(codes.shape)}")
    *stack, columns, depth = codes.shape
    allowed = [(rows or columns, inputs or depth) for rows, inputs in blocks]
    if TENSOR in blocks and stack:  # one for an expert's gate and one for its up projection, or one for all experts
        allowed.append((columns // 2, depth))
        scales = scales.reshape(1).expand(stack) if scales.numel() == 1 else scales
    if scales.dtype == _EXPONENTS:
        allowed.append(MICROSCALED)
    for rows, inputs in allowed:
        grid = *stack, -(-columns // rows), -(-depth // inputs)
        if [size for size in grid if size != 1] == [size for size in scales.shape if size != 1]:
            return floats.fp8(finite(codes), scales.reshape(grid), (rows, inputs))
    raise ValueError(f"its scales {list(scales.shape)} do not fit {list(codes.shape)} codes in blocks of {allowed}")
