"""Quantised weights of every form, for the kernels' tests."""

import dataclasses
import functools
import re

import gguf
import numpy as np
import pytest
import torch

from regraft.kernels.quantized import Codes, floats
from regraft.kernels.quantized.gguf_blocks import GGUF_TYPES, from_blocks

# bits, group size, the scales' dtype, zeros, activation order
INTEGER_FORMS = [
    (4, 32, torch.bfloat16, False, False),
    (8, 64, torch.bfloat16, False, False),
    (4, 128, torch.float16, True, True),
    (8, 96, torch.float32, True, True),
    (4, 64, torch.float32, True, False),
]
FLOAT_FORMS = ["FP8 blocks", "FP8 channels", "FP8 e5m2", "NVFP4 divided", "NVFP4 multiplied", "NF4"]
FORMS = [*INTEGER_FORMS, *GGUF_TYPES, *FLOAT_FORMS]
every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: re.sub(r"torch\.|[(),]", "", str(form)))
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


@functools.cache
def random_codes(form, groups, columns, depth, device="cpu"):
    """Returns them with the float32 matrices that they stand for."""
    make = _integers if form in INTEGER_FORMS else _gguf_blocks if form in GGUF_TYPES else _floats
    with torch.random.fork_rng([]):
        torch.manual_seed(depth)
        codes, matrices = make(form, groups, columns, depth)
    if codes.depth > depth:
        codes = codes.take_inputs([range(depth)])
    moved = {name: each.to(device) for name, each in vars(codes).items() if isinstance(each, torch.Tensor)}
    return dataclasses.replace(codes, **moved), matrices[..., :depth].to(device)


def _integers(form, groups, columns, depth):
    bits, size, dtype, has_zeros, ordered = form
    half, runs = 1 << bits - 1, -(-depth // size)
    codes, zeros = (torch.randint(-half, half, (groups, columns, width), dtype=torch.int8) for width in (depth, runs))
    scales = (torch.randn(groups, columns, runs) / half).to(dtype)
    orders = [torch.randperm(depth) if ordered else torch.arange(depth) for _ in range(groups)]
    run = torch.arange(depth) // size
    values = (codes.float() - zeros[..., run] * has_zeros) * scales[..., run]
    matrices = torch.stack([matrix[:, order.argsort()] for matrix, order in zip(values, orders, strict=True)])
    order = torch.stack(orders).int() if ordered else None
    return Codes.of(codes, bits, size, scales, zeros if has_zeros else None, order), matrices


def _gguf_blocks(name, groups, columns, depth):
    """Blocks of random bytes whose weights are of a usual size, and what the gguf package makes of them."""
    kind = gguf.GGMLQuantizationType[name]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    pool = torch.randint(256, (4000, size), dtype=torch.uint8)
    with np.errstate(all="ignore"):
        largest = torch.from_numpy(gguf.quants.dequantize(pool.numpy(), kind)).abs().amax(1)
    pool = pool[(largest > 0.5) & (largest < 50)]
    blocks = pool[torch.randint(len(pool), (groups, columns, -(-depth // length)))].flatten(2)
    return from_blocks(blocks, name), torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), kind))


def _floats(name, groups, columns, depth):
    depth += -depth % 32
    shape = groups, columns, depth
    if name.startswith("FP8"):
        sizes = torch.randn(shape) * 2.0 ** torch.randint(-10, 6, shape)
        weight = sizes.to(torch.float8_e5m2 if "e5m2" in name else torch.float8_e4m3fn)
        block, dtype = {"FP8 blocks": ((24, 64), torch.float32), "FP8 e5m2": ((1, 32), torch.float8_e8m0fnu)}.get(
            name, ((1, depth), torch.bfloat16)
        )
        height, width = block
        scales = (torch.rand(groups, -(-columns // height), -(-depth // width)) + 0.1).to(dtype)
        spread = scales.float().repeat_interleave(height, 1).repeat_interleave(width, 2)[:, :columns, :depth]
        return floats.fp8(weight, scales, block), weight.float() * spread
    codes = torch.randint(16, shape, dtype=torch.uint8)
    even, odd = codes[..., 0::2], codes[..., 1::2]
    if name == "NF4":
        table, scales = torch.arange(16.0).sin(), torch.rand(-(-codes.numel() // 64))
        spread = scales.repeat_interleave(64)[: codes.numel()].view(shape)
        return floats.tabled(name, (even << 4 | odd).flatten(), table, scales, 64, shape), table[codes.int()] * spread
    scales, upper = (torch.rand(groups, columns, depth // 16) * 9).to(torch.float8_e4m3fn), torch.rand(groups, 1, 1) + 1
    spread = (scales.float() / upper if "divided" in name else scales.float() * upper).repeat_interleave(16, 2)
    return floats.nvfp4(odd << 4 | even, scales, upper, "divided" in name), E2M1[codes.int()] * spread
