"""The simplifications of a tape that suit every backend."""

from typing import Any

from regraft.replay.tape import Constant, Tape, Value, is_fixed, mapped
from regraft.replay.tracer import STATELESS


def written_values(tape: Tape) -> set[Value]:
    """The values that share memory with the target of a later write."""
    written: set[Value] = set()
    for call in reversed(tape.calls):
        if call.operation is None and (call.has_effect or (not written.isdisjoint(call.outs) and call.is_view)):
            written.update(call.reads[:1])
    return written


def fold_constants(tape: Tape) -> None:
    """Whatever depends on the weights alone, such as their casts and transposes, becomes a constant's recipe."""
    known: dict[Value, Constant] = {}
    written, kept = written_values(tape), []

    def replace(item: Any) -> Any:
        return known.get(item, item) if type(item) is Value else item

    for call in tape.calls:
        if known:
            call.substitute(replace)
        is_pure = call.operation is None or isinstance(call.operation, STATELESS)
        if is_pure and written.isdisjoint(call.outs) and is_fixed(call):
            known.update((value, tape.add_constant(call, index)) for index, value in enumerate(call.outs))
        else:
            kept.append(call)
        for name, item in call.held.items():
            if type(item) is Value:
                tape.assume([item])
            elif call.operation:
                tape.keep(call.operation.settings[name], item)
    tape.calls, tape.host_reads = kept, mapped(replace, tape.host_reads)
    tape.assume(tape.host_reads)


def drop_unused(tape: Tape) -> None:
    """Removes the calls that neither the output nor an effect needs."""
    wanted, kept = {tape.output}, []
    for call in reversed(tape.calls):
        if call.has_effect or not wanted.isdisjoint(call.outs):
            wanted.update(call.reads, call.held.values())
            kept.append(call)
    tape.calls = kept[::-1]
