"""Joins the products of a tape with each other, as for queries, keys and values, and with the gates that follow."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.triton import TritonBackend, products
from regraft.kernels.triton import fused_operations as fused
from regraft.replay.gpu.sizes import SMALL_SIZES
from regraft.replay.passes import written_values
from regraft.replay.tape import Call, Size, Tape, Value, computed, fixed_arguments, mapped, tensors_in


def share_views(tape: Tape) -> None:
    """Takes each view once, so that calls which read the same rows have the same value."""
    same: dict[Value, Value] = {}
    first: dict[tuple, Call] = {}
    for call in tape.calls:
        call.substitute(lambda item: same.get(item, item) if isinstance(item, Value) else item)
        if call.is_view and not fixed_arguments([call]):
            earlier = first.setdefault((call.function, repr([call.args, call.kwargs])), call)
            same.update(zip(call.outs, earlier.outs, strict=True))


def join_products(tape: Tape, backend: TritonBackend) -> Counter[str]:
    """Returns how many joins of each kind it made. The tape must hold no unused call, and no view twice."""
    readers, written, found = _readers(tape), written_values(tape), Counter[str]()
    groups: dict[tuple, list[Call]] = defaultdict(list)
    writes = 0  # one between two products could change their rows
    for call in tape.calls:
        writes += call.has_effect and call.operation is None
        if isinstance(call.operation, ops.Linear) and call.reads and call.outs[0] not in written:
            dtype = tape.forms[call.outs[0]].dtype
            if products.can_join(call.operation.weight, dtype):
                groups[call.reads[0], writes, call.operation.weight.kind].append(call)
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
        function = functools.partial(_project, backend, operation, linears, activation)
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
    backend: TritonBackend,
    operation: fused.Products,
    linears: list[ops.Linear],
    activation: fused.GatedActivation | None,
    x: Tensor,
) -> Tensor | Sequence[Tensor]:
    if backend.joins(operation.weights[0], x):
        out = backend.execute(operation, x)
        return out if activation else out.split_with_sizes(operation.widths, 1)
    outs = backend.large_products(linears, x)
    return backend.execute(activation, *(outs if len(outs) == 2 else outs[0].chunk(2, 1))) if activation else outs


def _readers(tape: Tape) -> dict[Value, list[Call | None]]:
    readers: dict[Value, list[Call | None]] = defaultdict(list, {tape.output: [None]})
    for call in tape.calls:
        for value in call.reads:
            readers[value].append(call)
    return readers


def _gate_of_halves(product: Call, tape: Tape, readers: dict[Value, list[Call | None]]) -> Call | None:
    """The gated activation of the two halves of a product's columns, if nothing else reads the product."""
    shape = tape.forms[product.outs[0]].shape
    places = torch.arange(shape.numel(), device="cpu").view(shape)
    seen, ends = {product.outs[0]: places}, set[Call | None]()
    for value in (queue := list(seen)):
        for call in readers[value]:
            if call is None or not call.is_view or tape.forms[call.outs[0]].dtype != tape.forms[value].dtype:
                ends.add(call)
                continue
            args = mapped(lambda x: x.at(SMALL_SIZES[0]) if isinstance(x, Size) else x, call.args[1:])
            seen.update(zip(call.outs, tensors_in(call.function(seen[value], *args, **call.kwargs)), strict=True))
            queue += call.outs
    gate, *others = ends or [None]
    if others or gate is None or not isinstance(gate.operation, fused.GatedActivation) or shape[-1] % 2:
        return None
    halves = zip(gate.args, places.chunk(2, -1), strict=True)
    return gate if all(x in seen and torch.equal(seen[x].flatten(), half.flatten()) for x, half in halves) else None


def finish_products(tape: Tape, backend: TritonBackend) -> Counter[str]:
    """Has a product apply the gate between its own halves, and all products with the same ids share one sort."""
    readers, written, found = _readers(tape), written_values(tape), Counter[str]()
    replaced: dict[Call, list[Call]] = {}
    sorts: dict[tuple[Value, int], Value] = {}

    def new_value(like: Value) -> Value:
        tape.forms.append(tape.forms[like])
        return Value(len(tape.forms) - 1)

    for call in tape.calls:
        if not isinstance(linear := call.operation, ops.Linear | ops.GroupedLinear):
            continue
        has_experts, args, outs, calls = isinstance(linear, ops.GroupedLinear), call.args, call.outs, []
        can_gate = has_experts or products.can_join(linear.weight, tape.forms[outs[0]].dtype)
        gate = _gate_of_halves(call, tape, readers) if can_gate and outs[0] not in written else None
        activation: Any = gate and gate.operation
        if gate:
            form, outs = tape.forms[gate.outs[0]], [new_value(outs[0])]
            shape = [-1 if axis in form.growing else size for axis, size in enumerate(form.shape)]
            replaced[gate] = [Call(torch.ops.aten.view.default, [outs[0], shape], {}, gate.outs)]
            found["gated products"] += 1
        operation = fused.Products((linear.weight,), linear.bias, activation and activation.activation)
        if isinstance(linear, ops.GroupedLinear):
            if type(ids := args[1]) is Value and ids not in written:
                if (key := (ids, linear.weight.groups)) not in sorts:
                    sort, sorts[key] = fused.SortByExpert(key[1]), new_value(ids)
                    calls.append(Call(functools.partial(backend.execute, sort), [ids], {}, [sorts[key]], sort))
                args = [*args, sorts[key]]
            function = functools.partial(backend.execute, operation)
        elif gate:
            function = functools.partial(_project, backend, operation, [linear], activation)
        else:
            continue
        replaced[call] = [*calls, Call(function, args, {}, outs, operation, held=call.held)]
    tape.calls = [each for call in tape.calls for each in replaced.get(call, [call])]
    return found
