"""Runs the user's very modules, where all else runs twins: to see that a twin does the same, or because it does not.

Code can tell a module from its twin, as in `if self is ablated` or `gains[id(self)]`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter import compat
from regraft.adapter.changes.hooks import is_hooked
from regraft.adapter.changes.origins import Origin, origin
from regraft.adapter.check.comparison import EXACT
from regraft.adapter.check.faithfulness import keep_weights_private, unpaged_outputs
from regraft.adapter.lora.modules import base_of
from regraft.adapter.rewrite.interposed import stock_of
from regraft.adapter.rewrite.twin import StockRebinder, quiet_fields, twin
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.torch_compat import modules_of

# Each gives what its one child gives. A subclass may not.
_WRAPPERS = {
    "torch": ("OptimizedModule", "DistributedDataParallel", "DataParallel", "FullyShardedDataParallel"),
    "deepspeed": ("DeepSpeedEngine",),
}


@contextlib.contextmanager
def _as_a_twin_is(model: nn.Module) -> Iterator[None]:
    """In eval mode, with no hooks, autocast or compilation. What the user's own classes note down is undone too."""
    rebind, saved = StockRebinder((module, module) for module in model.modules()), []
    try:
        for module in model.modules():
            fields, changes = vars(module), quiet_fields(module)
            if "forward" in fields:
                changes["forward"] = rebind(fields["forward"])
            names = None if origin(type(module)) is Origin.USER else [*changes, compat.captures_outputs.name]
            saved.append((fields, dict(fields), names))
            fields.update(changes)
            fields.pop(compat.captures_outputs.name, None)  # it goes with the hooks
        yield
    finally:
        for fields, before, names in saved:
            for name in names or {*fields, *before}:
                if name in before:
                    fields[name] = before[name]
                else:
                    fields.pop(name, None)


def _differs(run: Callable[[], Tensor], expected: Callable[[], Tensor]) -> bool:
    """Both sides do the same arithmetic, in the model's own dtype."""
    try:
        actual: Tensor | None = run()
    except Exception:
        actual = None
    try:
        own = expected()
    except Exception:  # it needs other inputs: there is nothing to compare with
        return False
    return actual is None or actual.shape != own.shape or not torch.allclose(actual, own, EXACT, EXACT, equal_nan=True)


def _head_outputs(model: nn.Module, ids: Tensor) -> Tensor:
    """`unpaged_outputs` ends with the body of a model that does not generate."""
    return model(input_ids=ids[None])[0][0]


def twin_differs(source: Any, backend: Backend, ids: Tensor) -> bool:
    copied = keep_weights_private(twin(source), backend)
    with _as_a_twin_is(source):
        runs = [unpaged_outputs] if source.can_generate() else [unpaged_outputs, _head_outputs]
        return any(_differs(functools.partial(run, copied, ids), functools.partial(run, source, ids)) for run in runs)


def leading_to(source: nn.Module) -> Any:
    """A twin whose modules each call the user's, with that one's hooks."""
    model = twin(source)
    for own, copied in zip(source.modules(), model.modules(), strict=True):
        vars(copied)["forward"] = functools.update_wrapper(functools.partial(own), own.forward, updated=())
    return model


def _has_users_forward(module: nn.Module) -> bool:
    forward: Any = stock_of(vars(module).get("forward"))
    while inner := getattr(forward, "__func__", None) or getattr(forward, "func", None):
        forward = inner
    code = forward if isinstance(forward, FunctionType) else type(forward)
    return origin(code) in (Origin.USER, Origin.INSTALLED)


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile` and of data parallelism."""
    wrapper = base_of(model)
    kind = type(wrapper)
    if kind.__name__ not in _WRAPPERS.get(kind.__module__.partition(".")[0], ()):
        return model
    if is_hooked(wrapper, with_global=False) or _has_users_forward(wrapper):
        raise UnsupportedModelError(
            f"The {kind.__name__} has a hook or a `forward` of its own. The engine runs only the model inside, so put "
            "it there."
        )
    return unwrapped(next(wrapper.children()))


def outer_modules(model: nn.Module, base: nn.Module) -> list[nn.Module]:
    """PEFT's modules around the transformers model. The engine runs none of them, and nor does their `generate`."""
    return [] if model is base else [model, *outer_modules(modules_of(model).get("base_model") or base, base)]


def _hooked_outer_modules(model: nn.Module, base: nn.Module) -> list[nn.Module]:
    return [module for module in outer_modules(model, base) if is_hooked(module, with_global=False)]


def outer_additions(model: nn.Module, base: nn.Module) -> tuple:
    """What the user has put on those modules, in a form that can be compared with an earlier one."""
    forwards = (module.forward for module in outer_modules(model, base) if _has_users_forward(module))
    return *_hooked_outer_modules(model, base), *forwards


@torch.no_grad()
def require_idle_outer_modules(model: nn.Module, base: Any, ids: Tensor) -> None:
    remedy = "The engine runs only `model.get_base_model()`, so put it there."
    if _hooked_outer_modules(model, base):
        raise UnsupportedModelError(f"The {type(model).__name__} itself has a forward hook. {remedy}")
    with _as_a_twin_is(model):
        if _differs(lambda: base(input_ids=ids[None])[0][0], lambda: model(input_ids=ids[None])[0][0]):
            raise UnsupportedModelError(f"A `forward` set on the {type(model).__name__} changes its output. {remedy}")
