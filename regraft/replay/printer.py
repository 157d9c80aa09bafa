"""A tape as text, a line for each constant and each call."""

from typing import Any

from torch import Tensor, nn

from regraft.kernels import operations as ops
from regraft.parallel_linear import PackedTensor
from regraft.replay.tape import Call, Constant, Size, Tape, leaves, mapped


class _Text(str):
    __repr__ = str.__str__


class Printer:
    """Writes calls and kernels, with the model's tensors under their own names."""

    def __init__(self, model: nn.Module) -> None:
        tensors = reversed([*model.named_parameters(), *model.named_buffers()])
        self._names = {_address(tensor): name for name, tensor in tensors}
        self._constants: dict[Constant, str] = {}
        self._recipes: list[str] = []

    def tape(self, tape: Tape) -> list[str]:
        """The shapes are those of the step that was traced."""

        def typed(value: int) -> str:
            form = tape.forms[value]
            return f"{value!r}: {str(form.dtype).removeprefix('torch.')}{list(form.shape)}"

        inputs = [f"{typed(value)} = input {name}" for name, value in tape.inputs.items()]
        calls = [f"{', '.join(map(typed, call.outs))} = {self._call(call)}" for call in tape.calls]
        reads = [f"Python has read {self._argument(item)}" for item in tape.host_reads]
        return [*inputs, *self._recipes, *dict.fromkeys(reads), *calls, f"return {tape.output!r}"]

    def kernel(self, operation: ops.Operation | str) -> str:
        if isinstance(operation, str):  # the code of an operation on rows
            return operation
        parts = [operation.gate, operation.up] if isinstance(operation, ops.Gated) else [operation]
        weights = [each for each in leaves([vars(part) for part in parts]) if isinstance(each, ops.Weight)]
        details = [operation.name] if hasattr(operation, "name") else list(map(self._argument, weights))
        return type(operation).__name__ + (f"[{', '.join(details)}]" if details else "")

    def _call(self, call: Call) -> str:
        name = self.kernel(call.operation) if call.operation else call.name or call.function.__name__
        named = mapped(self._argument, call.kwargs | call.held)
        arguments = [*map(repr, mapped(self._argument, call.args)), *(f"{key}={each!r}" for key, each in named.items())]
        return f"{name}({', '.join(arguments)})"

    def _argument(self, item: Any) -> Any:
        if isinstance(item, Constant):
            if item not in self._constants:
                recipe, self._constants[item] = self._call(item.recipe), f"c{len(self._constants)}"
                self._recipes.append(f"{self._constants[item]} = {recipe}" + f"[{item.index}]" * bool(item.index))
            return _Text(self._constants[item])
        if isinstance(item, Size):
            return _Text(f"{item.factor} * {('tokens', 'logit_rows')[item.which]} + {item.offset}")
        if isinstance(item, Tensor | ops.Weight):
            shape = list(item.shape) if isinstance(item, Tensor) else [item.groups, item.columns, item.depth]
            return _Text(self._names.get(_address(item), f"tensor{shape}"))
        return item


def _address(item: Tensor | ops.Weight) -> int:
    held = item.weight if isinstance(item, PackedTensor) else item
    return (held.data if isinstance(held, ops.Weight) else held).data_ptr()
