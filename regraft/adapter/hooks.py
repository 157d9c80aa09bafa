"""Carries the forward hooks of the user's model, global ones too, over to the engine's twin of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from regraft.adapter.snapshot import path_of

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")


def _is_users(hook: Callable) -> bool:
    """transformers leaves hooks behind for `output_hidden_states` and for gradients, which change no result."""
    module, name = getattr(hook, "__module__", None), getattr(hook, "__name__", "")
    is_for_gradients = name.startswith("make_inputs_require_grad") and str(module).startswith(("transformers", "peft"))
    return module != "transformers.utils.output_capturing" and not is_for_gradients


def _table(module: nn.Module, name: str) -> dict[int, Any]:
    """Global hooks run first. Every registration has a key of its own."""
    return getattr(torch_module, f"_global{name}", {}) | vars(module)[name]


def _global_keys() -> set[int]:
    return {key for name in _HOOKS for key in getattr(torch_module, f"_global{name}")}


def is_hooked(module: nn.Module) -> bool:
    return any(_is_users(hook) for name in _HOOKS for hook in _table(module, name).values())


def any_hooked(model: nn.Module) -> bool:
    own = (module for module in model.modules() if module._forward_pre_hooks or module._forward_hooks)
    return any(map(is_hooked, (model, *own)))


@contextlib.contextmanager
def noting_calls(model: nn.Module) -> Iterator[set[str]]:
    """The names of the modules that are called."""
    called: set[str] = set()
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *args, name=name: called.add(name)))
        yield called


def _call_as(owner: nn.Module, written: set[str], hook: Callable, module: nn.Module, *args: Any) -> Any:
    before = dict(vars(owner))
    result = hook(owner, *args)
    # Pruning and weight normalisation are hooks that set their module's weight.
    written.update(name for name, value in vars(owner).items() if before.get(name, before) is not value)
    _copy_fields(owner, module, written)
    return result


def _copy_fields(owner: nn.Module, target: nn.Module, names: set[str]) -> None:
    vars(target).update({name: vars(owner)[name] for name in names & vars(owner).keys()})


class HookBridge:
    """A hook is handed the user's own module. What it sets there is set on the twin too."""

    def __init__(self, source: nn.Module, target: nn.Module) -> None:
        twins = dict(target.named_modules(remove_duplicate=False))
        self._pairs = {name: (module, twins[name]) for name, module in source.named_modules() if name in twins}
        self._written: dict[str, set[str]] = {}  # the fields that hooks have set, by module
        # A stage has no twins in other stages' layers, yet must step as they do.
        self._fields = [vars(module) for module in source.modules()]
        self._copied: list[int] = []
        self._global_at_first = _global_keys()

    @property
    def active(self) -> bool:
        return bool(self._copied)

    def differ(self) -> bool:
        return self._present() != self._copied

    def left_traces(self) -> bool:
        """Whether the twin or its recordings may hold the work of a hook that has gone.

        Global hooks also reach modules outside the model, as which transformers runs some of its functions.
        """
        return not self._global_at_first <= _global_keys() or (any(self._written.values()) and self.differ())

    def follow_writes(self) -> set[str]:
        """Brings the fields that hooks set up to date, and returns their paths."""
        written = {name: set(fields) for name, fields in list(self._written.items()) if fields}
        for name, fields in written.items():
            _copy_fields(*self._pairs[name], fields)
        return {path_of(name, field) for name, fields in written.items() for field in fields}

    def update(self) -> None:
        present = self._present()
        for module_name, (module, target) in self._pairs.items() if present or self._copied else ():
            call = functools.partial(_call_as, module, self._written.setdefault(module_name, set()))
            for name in _HOOKS:
                hooks = {key: hook for key, hook in _table(module, name).items() if _is_users(hook)}
                vars(target)[name] = {key: functools.partial(call, hook) for key, hook in hooks.items()}
            vars(target).update({name: _table(module, name) for name in _HOOK_FLAGS})
        self._copied = present

    def _present(self) -> list[int]:
        tables = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
        tables += [fields[name] for fields in self._fields for name in _HOOKS]
        return [key for table in tables if table for key, hook in list(table.items()) if _is_users(hook)]
