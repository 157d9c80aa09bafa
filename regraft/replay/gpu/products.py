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
from regraft.replay.passes import written_values
from regraft.replay.tape import Call, Tape, Value, computed, fixed_arguments


def share_views(tape: Tape) -> None:
    """Takes each view once, so that calls which read the same rows have the same value."""
    same: dict[Value, Value] = {}
    first: dict[tuple, Call] = {}
    for call in tape.calls:
        call.substitute(lambda item: same.get(item, item) if isinstance(item, Value) else item)
        if call.is_view and not fixed_arguments([call]):
            earlier = first.setdefault((call.function, repr([call.args, call.kwargs])), call)
            same.update(zip(call.outs, earlier.outs, strict=True))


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
            dtype = tape.forms[call.outs[0]].dtype
            if products.can_read(call.operation, dtype):
                groups[call.reads[0], writes].append(call)
            if call.operation.bias is not None:  # cuBLAS takes it in the dtype of the rows
                bias = call.held.get("bias", call.operation.bias)
                call.held["bias"] = cast = tape.add_constant(Call(Tensor.to, [bias, dtype], {}, []))
                tape.keep(cast.tensor, cast)
                call.operation = dataclasses.replace(call.operation, bias=cast.tensor)
                call.function = functools.partial(backend.execute, call.operation)

    replaced: dict[Call, Call | None] = {}

    def join(calls: Sequence[Call], place: Call, activation: fused.GatedActivation | None) -> None:
        linears: list[Any] = [call.operation for call in calls]
        weights, biases = tuple(each.weight for each in linears), [call.held.get("bias") for call in calls]
        recipe = Call(_joined_biases, [biases, [weight.columns for weight in weights]], {}, [])
        held = {"bias": tape.add_constant(recipe)} if any(biases) else {}
        for bias in held.values():
            tape.keep(bias.tensor, bias)
        operation = fused.Products(weights, computed(held.get("bias")), activation.activation if activation else None)
        function = functools.partial(_project, backend.execute, operation, linears, activation)
        outs = calls[0].outs if activation else [call.outs[0] for call in calls]
        replaced.update(dict.fromkeys(calls) | {place: Call(function, place.args, {}, outs, operation, held=held)})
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
                replaced[reader] = Call(torch.ops.aten.alias.default, [value], {}, reader.outs)
        rest = [call for call in group if call not in replaced]
        for start in range(0, len(rest) - 1, products.MOST_MATRICES):
            join(rest[start : start + products.MOST_MATRICES], rest[start], None)
    tape.calls = [kept for call in tape.calls if (kept := replaced.get(call, call))]
    return found


def _joined_biases(biases: list[Tensor | None], widths: list[int]) -> Tensor:
    like = next(bias for bias in biases if bias is not None)
    return torch.cat([like.new_zeros(n) if bias is None else bias for bias, n in zip(biases, widths, strict=True)])


def _after_views(value: Value, readers: dict[Value, list[Call | None]]) -> Value:
    """The value in its last shape, as far as nothing else reads it on the way."""
    while len(readers[value]) == 1 and (view := readers[value][0]) and view.name in ("view", "unsafe_view"):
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
