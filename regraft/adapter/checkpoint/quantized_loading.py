"""Puts a quantised checkpoint's matrices into a model as codes, without ever holding them as floats.

transformers' conversions rename, stack, join and split matrices. They are run on two numbers for each row, which show
where it went, and the codes then follow.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft import progress
from regraft.adapter import compat
from regraft.adapter.checkpoint.activation_scales import drop_cache_scales, limit_inputs, take_grids
from regraft.adapter.checkpoint.keys import Keys, listed
from regraft.adapter.checkpoint.quantized.experts import stack_experts, unstack_experts
from regraft.adapter.checkpoint.quantized.matrices import StoredMatrix, find_matrices, is_transposed, transposition
from regraft.adapter.checkpoint.quantized.own import as_own
from regraft.adapter.checkpoint.schemes import Scheme, unreadable
from regraft.adapter.checkpoint.stored import values_of
from regraft.adapter.checkpoint.tensor_files import Reader
from regraft.errors import CheckpointError, describe, warn
from regraft.kernels.quantized import Codes, gather_rows
from regraft.kernels.reference import ReferenceBackend
from regraft.parallel_linear import PackedTensor
from regraft.torch_compat import parameters_of


def load_codes(
    checkpoint: str, scheme: Scheme, model: Any, keys: Keys, readers: dict[str, Reader], device: torch.device, part: Any
) -> set[str]:
    """Takes the quantised modules' tensors out of `readers`. Returns the names of the parameters that they filled."""
    unstack_experts(checkpoint, model, keys, readers, is_split=part is not None)
    stack_experts(model, keys, readers)
    empty = model.state_dict()
    sources: list[Codes] = []  # of the job that is running
    limits: list[Tensor] = []  # of those sources' inputs

    def read(matrix: StoredMatrix, stored: dict[str, Reader]) -> Tensor:
        first = sum(source.groups * source.columns for source in sources)
        parts = {name: values_of(each()).to(device) for name, each in stored.items()}
        parts, transposed = _by_rows(model, keys, matrix, parts)
        try:
            sources.append(codes := scheme.decode(parts))
            if (limit := scheme.input_limit(parts)) is not None:
                limits.append(limit.flatten())
        except KeyError as error:
            raise CheckpointError(
                f"{checkpoint!r} lacks {matrix.key_of(error.args[0])}. Download or save it again."
            ) from None
        except NotImplementedError as error:
            raise unreadable(checkpoint, f"{matrix.module} has {error}") from None
        except (ValueError, IndexError, ZeroDivisionError, TypeError) as error:
            raise CheckpointError(f"Cannot read {matrix.module} of {checkpoint!r}. {describe(error)}") from error
        marks = 2 * first + torch.arange(2 * codes.groups * codes.columns, device=device).view(codes.groups, -1, 2)
        return (marks.mT if transposed else marks).squeeze(0)

    if scheme.quantizes_cache:
        drop_cache_scales(keys, readers)
        warn(f"{checkpoint!r} asks for a quantised key-value cache. The cache keeps the model's dtype instead.")

    jobs: dict[str, Any] = {}
    for matrix in find_matrices(scheme.markers, scheme.parts, keys, readers):
        stored, bias = {name: readers.pop(key) for name, key in matrix.parts.items()}, f"{matrix.module}.bias"
        if bias in readers and keys.target(bias)[0] not in empty and not readers[bias]().any():
            del readers[bias]  # some packers write one for every linear
        if matrix.key in readers:
            raise CheckpointError(f"{checkpoint!r} has both {matrix.key} and codes for it. Download or save it again.")
        linear = model.get_submodule(matrix.target.rpartition(".")[0])
        if scheme.has_grids and isinstance(linear, nn.Linear | Conv1D):
            is_split = part is not None and matrix.target in part.plan.cuts
            take_grids(checkpoint, linear, matrix.module, readers, is_split)
        keys.add_to(jobs, matrix.key, functools.partial(read, matrix, stored))
    if "weight" in scheme.parts:
        _require_scales(checkpoint, keys, readers, empty)

    filled, unlimited, backend = set(), [], ReferenceBackend(device)
    for target, job in progress.counted("reading codes", jobs.items()):
        sources.clear()
        limits.clear()
        try:
            converted = job.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise CheckpointError(f"Cannot put {target} of {checkpoint!r} together. {describe(error)}") from error
        for name, marks in converted.items():
            path, _, leaf = name.rpartition(".")
            owner, like = model.get_submodule(path), empty[name]
            transposed = is_transposed(owner, leaf)
            codes = _follow(checkpoint, name, marks[0] if isinstance(marks, list) else marks, transposed, sources)
            codes = as_own(codes) if codes.format.bits in scheme.own_bits else codes
            sizes = (codes.depth, codes.columns) if transposed else (codes.columns, codes.depth)
            if (shape := [codes.groups, *sizes][codes.groups == 1 and like.ndim == 2 :]) != list(like.shape):
                raise CheckpointError(
                    f"Tensor {name} of {checkpoint!r} has shape {shape}, where the config needs {list(like.shape)}."
                )
            parameter: Any = PackedTensor(codes, backend, like, transposed)
            parameter = parameter if part is None else part.keep(name, parameter)
            compat.is_initialized.set(parameter, True)
            compat.is_parameter.set(parameter, True)
            parameters_of(owner)[leaf] = parameter
            filled.add(name)
            if limits and isinstance(owner, nn.Linear | Conv1D):
                limit_inputs(checkpoint, owner, path, torch.cat(limits).max().item())
            elif limits:
                unlimited.append(name)
    if unlimited:
        warn(f"{checkpoint!r} has static scales for the inputs of {listed(unlimited)}, which are not clipped to them.")
    return filled


def _require_scales(checkpoint: str, keys: Keys, readers: dict[str, Reader], empty: dict[str, Tensor]) -> None:
    """For schemes in which codes have the name of the floats, so that only their dtype shows that scales were lost."""
    for key, read in readers.items():
        like = empty.get(keys.target(key)[0])
        is_matrix = like is not None and like.ndim > 1 and like.is_floating_point()
        if is_matrix and (dtype := read().dtype).itemsize == 1 and dtype != torch.int8:
            raise CheckpointError(f"{checkpoint!r} lacks the scales of {key}, which is {dtype}. Download it again.")


def _by_rows(model: Any, keys: Keys, matrix: StoredMatrix, parts: dict[str, Tensor]) -> tuple[dict[str, Tensor], bool]:
    """The parts with a row for each output, and whether the conversion expects [..., inputs, outputs].

    Codes that are called `weight` lie as the floats did. Others are stored by rows, and so are a Conv1D's.
    """
    path, _, leaf = matrix.target.rpartition(".")
    owner, step = model.get_submodule(path), transposition(keys, matrix.key)
    in_file = expected = is_transposed(owner, leaf) ^ (step is not None)
    if (weight := parts.get("weight")) is None or isinstance(owner, Conv1D):
        return parts, expected
    if step is not None and step.check_dims and weight.shape[:-1] == keys.shapes[matrix.target][:-1]:
        in_file = not expected  # the step would leave this tensor alone, but never the marks
    turned = {name: each.mT for name, each in parts.items() if in_file and each.ndim == weight.ndim > 1}
    return parts | turned, expected


def _follow(checkpoint: str, name: str, marks: Tensor, transposed: bool, sources: list[Codes]) -> Codes:
    """The rows that `marks` names."""
    marks = marks.mT if transposed and marks.ndim > 1 else marks
    if marks.ndim not in (2, 3) or marks.shape[-1] != 2 or (marks % 2 != torch.arange(2, device=marks.device)).any():
        raise unreadable(checkpoint, f"with {name} stored in a shape that transformers converts")
    try:
        return gather_rows(sources, marks[..., 0].reshape(-1, marks.shape[-2]) // 2)
    except ValueError as error:
        raise unreadable(checkpoint, f"with the parts of {name} {error}") from None
