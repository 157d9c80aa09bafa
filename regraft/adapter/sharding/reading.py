"""Slices a matrix that a checkpoint stores as codes, without turning it into floats."""

from typing import Any

import torch

from regraft.errors import UnsupportedModelError
from regraft.kernels.quantized import gather_rows
from regraft.parallel_linear import PackedTensor
from regraft.parallel_linear.shards import Cut


def slice_codes(name: str, whole: PackedTensor, cut: Cut) -> PackedTensor:
    """A slice of a matrix that a checkpoint stores as codes, with the same codes and scales."""
    codes: Any = whole.weight
    axis = cut.dim + 3 - whole.ndim  # in [groups, columns, depth]
    cut = cut.along(3 - axis if axis and whole.transposed else axis)
    if cut.dim == 2:
        try:
            for runs in cut.shares:  # so that all ranks refuse alike
                codes.format_of_inputs(runs)
        except ValueError as error:
            raise UnsupportedModelError(
                f"{name}, stored as {codes.format.name}, {error}, so its inputs cannot be split. Use pipeline_parallel."
            ) from None
        own = codes.take_inputs(cut.shares[cut.rank])
    else:
        own = gather_rows([codes], cut.take(torch.arange(codes.groups * codes.columns).view(codes.groups, -1)))
    sizes = [own.groups, *((own.depth, own.columns) if whole.transposed else (own.columns, own.depth))]
    like = torch.empty(sizes[-whole.ndim :], dtype=whole.dtype, device="meta")
    return PackedTensor(own, whole.backend, like, whole.transposed)
