"""Quantised weights of every form, for the kernels' tests."""

import pytest
import torch

from regraft.kernels.quantized import Codes

# bits, group size, the scales' dtype, zeros, activation order
FORMS = [
    (4, 32, torch.bfloat16, False, False),
    (8, 64, torch.bfloat16, False, False),
    (4, 128, torch.float16, True, True),
    (8, 96, torch.float32, True, True),
    (4, 64, torch.float32, True, False),
]
every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)).replace("torch.", ""))


def random_codes(form, groups, columns, depth, device="cpu"):
    """Returns them with the float32 matrices that they stand for."""
    bits, size, dtype, has_zeros, ordered = form
    generator, half, runs = torch.Generator().manual_seed(depth), 1 << bits - 1, -(-depth // size)

    def integers(width):
        return torch.randint(-half, half, (groups, columns, width), generator=generator, dtype=torch.int8)

    codes, zeros = integers(depth), integers(runs) * has_zeros
    scales = (torch.randn(groups, columns, runs, generator=generator) / half).to(dtype)
    orders = [torch.randperm(depth, generator=generator) if ordered else torch.arange(depth) for _ in range(groups)]
    run = torch.arange(depth) // size
    values = (codes.float() - zeros[..., run]) * scales[..., run]
    matrices = torch.stack([matrix[:, order.argsort()] for matrix, order in zip(values, orders, strict=True)])
    zeros, order = zeros.to(device) if has_zeros else None, torch.stack(orders).int().to(device) if ordered else None
    return Codes.of(codes.to(device), bits, size, scales.to(device), zeros, order), matrices.to(device)
