"""A twin whose layers do no work: given hidden states take their place, and all that follows them runs as it is."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regraft.adapter.paged_model import body_of
from regraft.adapter.rewrite.twin import twin
from regraft.errors import UnsupportedModelError
from regraft.torch_compat import tree_flatten, tree_leaves, tree_unflatten


class SeenPass(NamedTuple):
    """One forward pass of a whole model."""

    output: Any
    states: Tensor  # [batch, tokens, hidden], the body's last
    calls: dict[str, Any]  # by name, the outputs of the modules that lead up to those


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _holds(output: Any, states: Tensor) -> bool:
    return any(torch.equal(each, states) for each in tensors_in(output))


def observe(model: nn.Module, inputs: Mapping[str, Any]) -> SeenPass:
    """Runs a twin. If its body gives more than hidden states, as with a pooler, the calls are of the body's parts."""
    body, running, parts, bodies = body_of(model), list[nn.Module](), list[tuple[str, Any]](), []
    inside = set(body.modules())

    def after(name: str, module: nn.Module, args: tuple, output: Any) -> None:
        running.pop()
        if module is body:
            bodies.append((name, output))
        elif running[-1:] == [body]:
            parts.append((name, output))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if module in inside:
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: running.append(module)))
                hooks.enter_context(module.register_forward_hook(functools.partial(after, name)))
        output = model(**inputs)
    if len(bodies) != 1:
        raise UnsupportedModelError(f"its forward pass calls its body {len(bodies)} times")
    states = bodies[0][1][0]
    if len(tensors_in(bodies[0][1])) == 1:
        return SeenPass(output, states, dict(bodies))
    while parts and not _holds(parts[-1][1], states):
        parts.pop()
    if not parts:
        raise UnsupportedModelError("no module of its body gives the last hidden states")
    return SeenPass(output, states, dict(parts))


class _StandIn:
    """In place of a module's `forward`. Its output has the form that was seen, and the present batch's sizes."""

    def __init__(self, output: Any, seen: Tensor, present: list[Tensor]) -> None:
        leaves, self._form = tree_flatten(output)
        self._leaves = [each if isinstance(each, Tensor) else None for each in leaves]
        self._are_states = [_holds(each, seen) for each in leaves]
        self._seen_sizes, self._present = seen.shape[:2], present

    def __call__(self, *args: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
        states, kinds = self._present[0], zip(self._leaves, self._are_states, strict=True)
        output = tree_unflatten([states if wanted else self._blank(x, states) for x, wanted in kinds], self._form)
        return output.to_tuple() if return_dict is False and hasattr(output, "to_tuple") else output

    def _blank(self, seen: Tensor | None, states: Tensor) -> Tensor | None:
        """The body's own code may read its shape, to make a mask."""
        if seen is None:
            return None
        sizes = zip(seen.shape, self._seen_sizes, states.shape, strict=False)
        shape = [now if size == then else size for size, then, now in sizes] + list(seen.shape[2:])
        return (states if seen.is_floating_point() else seen).new_zeros(()).expand(shape)


class HeadTwin:
    """A twin of a model, with stand-ins for the calls of a pass that was seen. One thread runs it at a time."""

    def __init__(self, model: nn.Module, seen: SeenPass) -> None:
        self._model, self._present = twin(model), list[Tensor]()
        for name, output in seen.calls.items():
            vars(self._model.get_submodule(name))["forward"] = _StandIn(output, seen.states, self._present)

    def __call__(self, states: Tensor, inputs: Mapping[str, Any]) -> Any:
        """What the model gives for these inputs, if its last hidden states [batch, tokens, hidden] are those."""
        self._present[:] = [states]
        try:
            return self._model(**inputs)
        finally:
            self._present.clear()
