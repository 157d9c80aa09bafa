"""Matrices in bitsandbytes' NF4 and FP4."""

import json

import torch

from regraft.adapter.checkpoint.quantized.floats import finite
from regraft.adapter.checkpoint.quantized.matrices import Parts
from regraft.kernels.quantized import Codes, floats

STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind.upper() for kind in ("nf4", "fp4")}  # JSON, as bytes
PARTS = ("weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map", *STATES)


def decode_bitsandbytes(parts: Parts) -> Codes:
    """Scales that are themselves quantised become float32, as in the library's own kernels."""
    name = next((name for name in STATES if name in parts), next(iter(STATES)))
    state = json.loads(parts[name].cpu().numpy().tobytes())
    match state:
        case {"blocksize": int(block), "shape": [int(), int()] as shape} if min(block, *shape) > 0:
            pass
        case _:
            raise ValueError(f"its quant_state is {state}")
    scales = parts["weight.absmax"].flatten()
    if "nested_offset" in state or scales.dtype == torch.uint8:
        match state:
            case {"nested_blocksize": int(size), "nested_offset": float(offset)} if size > 0:
                table, upper = parts["weight.nested_quant_map"], parts["weight.nested_absmax"]
            case _:
                raise ValueError(f"its absmax is quantised, and its quant_state is {state}")
        if scales.dtype != torch.uint8 or table.shape != (256,) or upper.shape != (-(-len(scales) // size),):
            raise ValueError(f"its nested_absmax or nested_quant_map does not fit {len(scales)} {scales.dtype} scales")
        scales = table.float()[scales.long()] * upper.float().repeat_interleave(size)[: len(scales)] + offset
    pairs = parts["weight"].flatten().view(torch.uint8)  # for FSDP, the bytes may be saved as floats
    return floats.tabled(STATES[name], pairs, finite(parts["weight.quant_map"]), finite(scales).float(), block, shape)
