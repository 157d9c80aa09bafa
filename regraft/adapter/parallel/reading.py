"""Reads a slice of a parameter from a checkpoint, without the rest."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as core

from regraft.adapter.checkpoint import Reader
from regraft.errors import UnsupportedModelError
from regraft.kernels.quantised import GROUP_UNIT, Codes, split_bytes
from regraft.parallel_linear import PackedTensor
from regraft.parallel_linear.shards import Cut


def read_slice(job: Any, readers: Mapping[str, Reader], cut: Cut, shape: torch.Size) -> Tensor | None:
    """`job` is transformers' conversion for one parameter of this `shape`.

    Renaming, stacking experts and joining matrices are followed back to the file. For any other conversion the result
    is None: the parameter must then be read whole, and cut afterwards.
    """
    steps = list(getattr(job, "operations", ()))
    stacks = bool(steps) and type(steps[0]) is core.MergeModulelist and steps[0].dim == 0
    joins = steps[stacks:]
    if len(job.target_patterns) > 1 or [type(step) for step in joins] not in ([], [core.Concatenate]):
        return None
    keys = [[read.args[0] for read in job.collected_tensors.get(pattern, ())] for pattern in job.source_patterns]
    joined, dim = joins[0].dim % len(shape) if joins else 0, cut.dim % len(shape)
    if any(len(each) != (shape[0] if stacks else 1) for each in keys) or (len(keys) > 1 and not joins):
        return None

    # Where the file can be mapped, only the pages that are copied get read. Each list is one operand of the join.
    operands = [[readers[key](mapped=True) for key in each] for each in keys]
    shapes = [[len(each), *each[0].shape] if stacks else list(each[0].shape) for each in operands]
    alike = all(tensor.shape == each[0].shape for each in operands for tensor in each)
    found = torch.cat([torch.empty(each, device="meta") for each in shapes], joined).shape
    if not alike or found != shape:
        stored = sorted({str(list(tensor.shape)) for each in operands for tensor in each})
        raise ValueError(f"it is stored in the shape {' and '.join(stored)}, and the config needs {list(shape)}")

    def narrow(operand: list[Tensor], start: int, stop: int) -> Tensor:
        if not stacks:
            return operand[0].narrow(dim, start, stop - start)
        return torch.stack(
            [each.narrow(dim - 1, start, stop - start) for each in operand] if dim else operand[start:stop]
        )

    pieces = []
    for run in cut.shares[cut.rank]:
        if dim != joined and len(operands) > 1:
            pieces.append(torch.cat([narrow(each, run.start, run.stop) for each in operands], joined))
            continue
        offset = 0
        for operand, size in zip(operands, (each[dim] for each in shapes), strict=True):
            if (start := max(run.start - offset, 0)) < (stop := min(run.stop - offset, size)):
                pieces.append(narrow(operand, start, stop))
            offset += size
    return torch.cat(pieces, dim)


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
