"""Slices a matrix that a checkpoint stores as integers, without turning it into floats."""

import math
from typing import Any

import torch

from regraft.errors import UnsupportedModelError
from regraft.kernels.quantized import GROUP_UNIT, Codes, split_bytes
from regraft.parallel_linear import PackedTensor
from regraft.parallel_linear.shards import Cut


def slice_codes(name: str, whole: PackedTensor, cut: Cut) -> PackedTensor:
    """A slice of a matrix that a checkpoint stores as integers, with the same codes and scales."""
    codes: Any = whole.weight
    axis = cut.dim + 3 - whole.ndim  # in [groups, columns, depth]
    cut = cut.along(3 - axis if axis and whole.transposed else axis)
    bits, group_size, order = codes.format.bits, codes.format.group_size, codes.order
    values = codes.data.view(torch.int8) if bits == 8 else split_bytes(codes.data).view(torch.int8) - 8
    scale_cut, repeats = cut, 1
    if cut.dim == 2:
        smaller = math.gcd(group_size, *(run.start for runs in cut.shares for run in runs))
        if order is not None or smaller % GROUP_UNIT:
            why = (
                "is quantised in activation order"
                if order is not None
                else f"would not be cut at multiples of {GROUP_UNIT}"
            )
            raise UnsupportedModelError(f"{name} {why}, so its inputs cannot be split. Use pipeline_parallel.")
        group_size, repeats = smaller, group_size // smaller
        shares = tuple(
            tuple(range(run.start // smaller, -(-run.stop // smaller)) for run in runs) for runs in cut.shares
        )
        scale_cut = Cut(2, shares, cut.rank)
    scales, zeros = (
        None if each is None else scale_cut.take(each.repeat_interleave(repeats, 2))
        for each in (codes.scales, codes.zeros)
    )
    assert scales is not None
    order = cut.take(order) if order is not None and cut.dim == 0 else order
    own = Codes.of(cut.take(values[..., : codes.depth]), bits, group_size, scales, zeros, order)
    sizes = [own.groups, *((own.depth, own.columns) if whole.transposed else (own.columns, own.depth))]
    like = torch.empty(sizes[-whole.ndim :], dtype=whole.dtype, device="meta")
    return PackedTensor(own, whole.backend, like, whole.transposed)
