"""Makes a tape that holds for any number of tokens and logit rows.

The step is traced at three sizes. An integer argument that differs between the first two traces is fitted as a linear
function of one of the two sizes, and the third and largest trace must agree.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.parallel_linear import PackedTensor
from regraft.replay.tape import Size, Tape, UnrecordableError, tensors_in
from regraft.replay.tracer import Forward, trace

SMALL_SIZES = (3, 2), (4, 4)  # tokens and logit rows; no larger step lies on the line through these
LARGEST_TRACE = 8192  # tokens
_CHANGES = "its operations change with the number of tokens"


def trace_any_size(
    forward: Forward, example: Callable[[int, int], Mapping[str, Tensor]], largest: tuple[int, int]
) -> Tape:
    tokens = min(max(largest[0], 8), LARGEST_TRACE)
    sizes = [*SMALL_SIZES, (tokens, min(max(largest[1], 5), tokens))]
    tapes = [trace(forward, example(*size)) for size in sizes]
    kinds = [[type(call.operation) if call.operation else call.function for call in tape.calls] for tape in tapes]
    if not kinds[0] == kinds[1] == kinds[2]:
        raise UnrecordableError(_CHANGES)
    calls = []
    for alike in zip(*(tape.calls for tape in tapes), strict=True):
        call = alike[0]
        if call.name == "as_strided" or torch.Tag.inplace_view in getattr(call.function, "tags", ()):
            raise UnrecordableError(f"it depends on the layout of a tensor, in {call.name}")
        if {type(each) for each in tensors_in([call.args, call.kwargs])} - {Tensor, torch.nn.Parameter, PackedTensor}:
            raise UnrecordableError("it computes with a subclass of Tensor")
        args, kwargs, _ = _unify([[each.args, each.kwargs, each.outs] for each in alike], sizes)
        calls.append(dataclasses.replace(call, args=args, kwargs=kwargs))
    forms = [
        form._replace(growing=tuple(axis for axis, size in enumerate(form.shape) if size != large.shape[axis]))
        for form, large in zip(tapes[0].forms, tapes[2].forms, strict=True)
    ]
    return dataclasses.replace(tapes[0], calls=calls, forms=forms)


def _unify(items: Sequence[Any], sizes: Sequence[tuple[int, int]]) -> Any:
    """The one argument that stands for what each trace had in its place."""
    first = items[0]
    if any(type(item) is not type(first) for item in items):
        raise UnrecordableError(_CHANGES)
    if isinstance(first, dict) and all(item.keys() == first.keys() for item in items):
        return {key: _unify([item[key] for item in items], sizes) for key in first}
    if isinstance(first, list) and all(len(item) == len(first) for item in items):
        return [_unify(each, sizes) for each in zip(*items, strict=True)]
    if isinstance(first, PackedTensor):
        if all(item.weight is first.weight for item in items):
            return first
    elif isinstance(first, Tensor):
        if all(item is first or item.is_set_to(first) or torch.equal(item, first) for item in items):
            return first
    elif not isinstance(first, list | dict) and all(item == first or item is first for item in items):
        return first
    elif type(first) is int:
        for which in (0, 1):
            factor = (items[1] - first) // (sizes[1][which] - sizes[0][which])
            offset = first - factor * sizes[0][which]
            if all(item == factor * size[which] + offset for item, size in zip(items, sizes, strict=True)):
                return Size(which, factor, offset)
    raise UnrecordableError(_CHANGES)
