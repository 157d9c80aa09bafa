"""Puts a quantised checkpoint's matrices into a model as codes, without ever holding them as floats.

transformers' conversions rename, stack, join and split matrices. They are run on two numbers for each row, which show
where it went, and the codes then follow.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as core
from transformers.pytorch_utils import Conv1D

from regraft.adapter import compat
from regraft.adapter.checkpoint.activation_scales import take_grids
from regraft.adapter.checkpoint.keys import Keys
from regraft.adapter.checkpoint.schemes import Scheme, unreadable
from regraft.adapter.checkpoint.stored import values_of
from regraft.adapter.checkpoint.tensor_files import Reader
from regraft.errors import CheckpointError, describe
from regraft.kernels.quantized import Codes
from regraft.kernels.reference import ReferenceBackend
from regraft.parallel_linear import PackedTensor
from regraft.torch_compat import parameters_of


def load_codes(
    checkpoint: str, scheme: Scheme, model: Any, keys: Keys, readers: dict[str, Reader], device: torch.device, part: Any
) -> set[str]:
    """Takes the quantised modules' tensors out of `readers`. Returns the names of the parameters that they filled."""
    empty = model.state_dict()
    sources: list[Codes] = []  # of the job that is running

    def read(module: str, parts: dict[str, Reader]) -> Tensor:
        first = sum(source.columns for source in sources)
        try:
            sources.append(scheme.decode({part: values_of(each()).to(device) for part, each in parts.items()}))
        except KeyError as error:
            raise CheckpointError(
                f"{checkpoint!r} lacks {module}.{error.args[0]}. Download or save it again."
            ) from None
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise CheckpointError(f"Cannot read {module} of {checkpoint!r}. {describe(error)}") from error
        return torch.arange(2 * first, 2 * (first + sources[-1].columns), device=device).view(-1, 2)

    jobs: dict[str, Any] = {}
    modules = [key.removesuffix(f".{scheme.marker}") for key in readers if key.endswith(f".{scheme.marker}")]
    for module in sorted(modules, key=core.dot_natural_key):
        key, bias = f"{module}.weight", f"{module}.bias"
        if (target := keys.target(key)[0]) not in empty:
            continue
        parts = {part: readers.pop(f"{module}.{part}") for part in scheme.parts if f"{module}.{part}" in readers}
        if bias in readers and keys.target(bias)[0] not in empty and not readers[bias]().any():
            del readers[bias]  # some packers write one for every linear
        if key in readers:
            raise CheckpointError(f"{checkpoint!r} has both {key} and codes for it. Download or save it again.")
        if isinstance(linear := model.get_submodule(target.rpartition(".")[0]), nn.Linear | Conv1D):
            take_grids(checkpoint, linear, module, readers, is_split=part is not None and target in part.plan.cuts)
        keys.add_to(jobs, key, functools.partial(read, module, parts))

    filled, backend = set(), ReferenceBackend(device)
    for target, job in jobs.items():
        sources.clear()
        try:
            converted = job.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise CheckpointError(f"Cannot put {target} of {checkpoint!r} together. {describe(error)}") from error
        for name, marks in converted.items():
            path, _, leaf = name.rpartition(".")
            owner, like = model.get_submodule(path), empty[name]
            codes, transposed = _follow(checkpoint, name, marks[0] if isinstance(marks, list) else marks, sources)
            transposed ^= isinstance(owner, Conv1D)  # packers treat it as a linear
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
    return filled


def _follow(checkpoint: str, name: str, marks: Tensor, sources: list[Codes]) -> tuple[Codes, bool]:
    """The rows that `marks` names, and whether the conversion transposed them."""
    transposed = marks.ndim > 1 and marks.shape[-1] != 2
    marks = marks.mT if transposed else marks
    if marks.ndim not in (2, 3) or marks.shape[-1] != 2 or (marks % 2 != torch.arange(2, device=marks.device)).any():
        raise unreadable(checkpoint, f"with {name} stored in a shape that transformers converts")
    rows = marks[..., 0].reshape(-1, marks.shape[-2]) // 2  # [groups, columns]
    if len({(each.depth, dataclasses.replace(each.format, has_zeros=False)) for each in sources}) > 1:
        raise unreadable(checkpoint, f"with the parts of {name} in different formats")

    def gathered(tensors: list[Tensor]) -> Tensor:
        return (torch.cat(tensors, 1) if len(tensors) > 1 else tensors[0])[0, rows]

    zeros = order = None
    if any(each.zeros is not None for each in sources):
        zeros = gathered([torch.zeros_like(each.scales) if each.zeros is None else each.zeros for each in sources])
    if any(each.order is not None for each in sources):
        plain = torch.arange(sources[0].depth, dtype=torch.int32, device=rows.device)[None]
        orders, which = torch.cat([plain if each.order is None else each.order for each in sources]).unique(
            dim=0, return_inverse=True
        )
        which = gathered([index.expand(1, each.columns) for index, each in zip(which, sources, strict=True)])
        if (which != which[:, :1]).any():
            raise unreadable(checkpoint, f"with the parts of {name} in different activation orders")
        order = orders[which[:, 0]]
    data, scales = gathered([each.data for each in sources]), gathered([each.scales for each in sources])
    format = dataclasses.replace(sources[0].format, has_zeros=zeros is not None)
    sizes = rows.shape[0], rows.shape[1], sources[0].depth
    return Codes(data, *sizes, format=format, order=order, scales=scales, zeros=zeros), transposed
