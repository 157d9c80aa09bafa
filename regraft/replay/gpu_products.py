"""Joins the dense products of a tape that read the same rows, such as those for queries, keys and values."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend
from regraft.kernels.triton import fused_operations as fused
from regraft.kernels.triton import products
from regraft.replay.gpu_tape import Call, Tape, Value, aten, written_values


def join_products(tape: Tape, backend: Backend) -> Counter[str]:
    """Returns how many joins of each kind it made. The tape must hold no unused call, and no view twice."""
    written, found = written_values(tape), Counter[str]()
    readers: dict[Value, list[Call | None]] = defaultdict(list, {tape.output: [None]})
    groups: dict[tuple[Value, int], list[Call]] = defaultdict(list)
    writes = 0  # one between two products could change their rows
    for call in tape.calls:
        writes += call.has_effect and call.operation is None
        for value in call.reads:
            readers[value].append(call)
        if isinstance(call.operation, ops.Linear) and call.reads and call.outs[0] not in written:
            dtype = tape.forms[call.outs[0].number].dtype
            if products.can_read(call.operation, dtype):
                groups[call.reads[0], writes].append(call)
            if call.operation.bias is not None:  # cuBLAS takes it in the dtype of the rows
                call.operation = dataclasses.replace(call.operation, bias=call.operation.bias.to(dtype))
                call.function = functools.partial(backend.execute, call.operation)

    replaced: dict[Call, Call | None] = {}

    def join(calls: Sequence[Call], place: Call, activation: fused.GatedActivation | None) -> None:
        linears: list[Any] = [call.operation for call in calls]
        biases = [
            each.weight.data.new_zeros(each.weight.columns) if each.bias is None else each.bias for each in linears
        ]
        bias = torch.cat(biases) if any(each.bias is not None for each in linears) else None
        weights = tuple(each.weight for each in linears)
        operation = fused.Products(weights, bias, activation.activation if activation else None)
        function = functools.partial(_project, backend.execute, operation, linears, activation)
        outs = calls[0].outs if activation else [call.outs[0] for call in calls]
        replaced.update(dict.fromkeys(calls) | {place: Call(function, place.args, {}, outs, operation)})
        found["gated products" if activation else "joined products"] += 1

    for group in groups.values():
        ends = {_after_views(call.outs[0], readers): call for call in group}
        for value, gate in ends.items():
            reader = readers[value][0] if len(readers[value]) == 1 else None
            if reader is None or not isinstance(reader.operation, fused.GatedActivation) or reader.args[0] != value:
                continue
            up = ends.get(reader.args[1])
            if up is not None and len(readers[reader.args[1]]) == 1:
                # The gate's value now holds the whole product, and its views give that the right shape.
                join([gate, up], min(gate, up, key=group.index), reader.operation)
                replaced[reader] = Call(aten.alias.default, [value], {}, reader.outs)
        rest = [call for call in group if call not in replaced]
        for start in range(0, len(rest) - 1, products.MOST_MATRICES):
            join(rest[start : start + products.MOST_MATRICES], rest[start], None)
    tape.calls = [kept for call in tape.calls if (kept := replaced.get(call, call))]
    return found


def _after_views(value: Value, readers: dict[Value, list[Call | None]]) -> Value:
    """The value in its last shape, as far as nothing else reads it on the way."""
    while len(readers[value]) == 1 and (view := readers[value][0]) and view.name in ("view", "_unsafe_view"):
        value = view.outs[0]
    return value


def _project(
    execute: Callable,
    operation: fused.Products,
    linears: list[ops.Linear],
    activation: fused.GatedActivation | None,
    x: Tensor,
) -> Tensor | Sequence[Tensor]:
    if products.tile_for(len(x)):
        out = execute(operation, x)
        return out if activation else out.split_with_sizes([weight.columns for weight in operation.weights], 1)
    outs = [execute(linear, x) for linear in linears]
    return execute(activation, *outs) if activation else outs
