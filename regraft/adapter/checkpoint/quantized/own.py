"""What brings weights that regraft has rounded back from a checkpoint exactly as they were.

Those that transformers could not read as codes are saved as floats. Their scales lie in a file of their own, which
other programs pass over, and a division by them gives the codes again.
"""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regraft.adapter import compat
from regraft.adapter.checkpoint.quantized.matrices import is_transposed
from regraft.adapter.checkpoint.stored import parts_of, values_of
from regraft.adapter.checkpoint.tensor_files import read_tensors
from regraft.errors import warn
from regraft.kernels.quantized import ROUNDED, Codes, Format, QuantizedWeight, float8_by_column
from regraft.kernels.quantized.bits import unpack_bits
from regraft.kernels.reference import ReferenceBackend
from regraft.parallel_linear import PackedTensor
from regraft.torch_compat import parameters_of

SCALES_FILE, HAS_SCALES = "rounding_scales.safetensors", "has_rounding_scales"  # the second is a field of the config
GROUP_PREFIX = "regraft_"  # of the name of a group of compressed-tensors that holds such weights


def is_own(weight: QuantizedWeight) -> bool:
    return weight.format in (*ROUNDED.values(), float8_by_column(weight.depth))


def as_own(codes: Codes) -> Codes:
    """Stored codes in the format that they were rounded to. Experts are all saved in the widest that any has."""
    own = float8_by_column(codes.depth) if codes.format.float8 else ROUNDED.get(codes.format.bits, codes.format)
    stored = dataclasses.replace(own, coarse_inputs=False, title=codes.format.title, scale_dtype=codes.scales.dtype)
    if stored == codes.format and (scales := codes.scales.to(own.scale_dtype)).eq(codes.scales).all():
        codes = dataclasses.replace(codes, format=own, scales=scales)
    return _narrowed(codes) if codes.groups > 1 and codes.format in ROUNDED.values() else codes


def _narrowed(codes: Codes) -> Codes:
    if codes.format.bits == min(ROUNDED):
        return codes
    values = (unpack_bits(codes.data, codes.format.bits)[..., : codes.depth] + codes.format.lowest).view(torch.int8)
    least, most = map(int, torch.aminmax(values))
    format = next(each for each in ROUNDED.values() if each.lowest <= least and most < -each.lowest)
    if format == codes.format:
        return codes
    return dataclasses.replace(
        Codes.of(values, format.bits, format.group_size, codes.scales, None, None), format=format
    )


def restore_codes(model: Any, scales_file: Path, device: torch.device) -> None:
    """Turns the matrices that have scales in the file back into codes."""
    stale, replacements, named = [], {}, dict(model.named_parameters(remove_duplicate=False))
    for name, scales in read_tensors(scales_file).items():
        if (floats := named.get(name)) is None:  # of a tower that is left out
            continue
        path, _, leaf = name.rpartition(".")
        transposed = is_transposed(model.get_submodule(path), leaf)
        if (codes := _codes_of(floats, transposed, values_of(scales).to(device))) is None:
            stale.append(name)
            continue
        replacements[id(floats)] = packed = PackedTensor(codes, ReferenceBackend(device), floats, transposed)
        compat.is_parameter.set(packed, True)
    for name, parameter in named.items():
        if id(parameter) in replacements:
            path, _, leaf = name.rpartition(".")
            parameters_of(model.get_submodule(path))[leaf] = replacements[id(parameter)]
    if stale:
        warn(f"{scales_file} does not fit {len(stale)} of the matrices, such as {stale[0]}. They stay as floats.")


def _codes_of(floats: Tensor, transposed: bool, scales: Tensor) -> Codes | None:
    """None if the floats are not those that the scales were saved with."""
    if floats.ndim not in (2, 3) or isinstance(floats, PackedTensor):
        return None
    values = parts_of(floats, 0, [range(len(floats))]).detach()
    values = (values.mT if transposed else values).reshape(-1, *(values.mT if transposed else values).shape[-2:])
    depth, is_float8 = values.shape[-1], scales.dtype == torch.float32
    format: Format = float8_by_column(depth) if is_float8 else ROUNDED[8]
    if scales.shape != (*values.shape[:2], -(-depth // format.group_size)) or scales.dtype != format.scale_dtype:
        return None
    flat, flat_scales, misfits = values.flatten(0, 1), scales.flatten(0, 1), []

    def read(rows: slice) -> dict[str, Tensor]:
        each = flat_scales[rows].float().repeat_interleave(format.group_size, 1)[:, :depth]
        ratios = (flat[rows] / each).nan_to_num(0)
        codes = ratios.clamp(-448, 448).to(torch.float8_e4m3fn) if is_float8 else ratios.round().clamp(-128, 127)
        # Whatever dtype they are loaded in, they may have been saved in one of 16 bits.
        misfits.append(not torch.allclose(codes.float() * each, flat[rows].float(), rtol=2**-7, atol=2**-24))
        data = codes.view(torch.uint8) if is_float8 else (codes + 128).to(torch.uint8)
        return {"data": data, "scales": flat_scales[rows]}

    codes = Codes.build(format, values.shape, read, values.device)
    return None if any(misfits) else codes if is_float8 else _narrowed(codes)
