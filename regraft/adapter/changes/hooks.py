"""Carries the forward hooks of the user's model, global ones too, over to the engine's twin of it."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from regraft import torch_compat
from regraft.adapter.changes.field_mirror import NOT_MIRRORED, Field, FieldMirror
from regraft.adapter.changes.origins import Origin, origin
from regraft.adapter.changes.snapshot import path_of
from regraft.adapter.rewrite.twin import HOOK_TABLES, is_plain
from regraft.parallel_linear import ParallelLinear
from regraft.torch_compat import hooks_of, parameters_of, pre_hooks_of

_DATA = (list, dict, set, collections.deque, Tensor)


def _is_users(hook: Callable) -> bool:
    """transformers leaves hooks behind for `output_hidden_states` and for gradients, which change no result."""
    module, name = getattr(hook, "__module__", None), getattr(hook, "__name__", "")
    is_for_gradients = name.startswith("make_inputs_require_grad") and str(module).startswith(("transformers", "peft"))
    return module != "transformers.utils.output_capturing" and not is_for_gradients


def _table(module: nn.Module, name: str) -> dict[int, Any]:
    """Global hooks run first. Every registration has a key of its own."""
    return getattr(torch_module, torch_compat.GLOBAL_HOOK_PREFIX + name, {}) | vars(module)[name]


def _global_keys() -> set[int]:
    return {key for name in HOOK_TABLES for key in getattr(torch_module, torch_compat.GLOBAL_HOOK_PREFIX + name)}


def is_hooked(module: nn.Module, with_global: bool = True) -> bool:
    tables = (_table(module, name) if with_global else vars(module)[name] for name in HOOK_TABLES)
    return any(_is_users(hook) for table in tables for hook in table.values())


def any_hooked(model: nn.Module) -> bool:
    own = (module for module in model.modules() if pre_hooks_of(module) or hooks_of(module))
    return any(map(is_hooked, (model, *own)))


@contextlib.contextmanager
def noting_calls(model: nn.Module) -> Iterator[set[str]]:
    """The names of the modules that are called."""
    called: set[str] = set()
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *args, name=name: called.add(name)))
        yield called


class _PackedWeights:
    """A linear's weights on both sides. A pre-hook may write to the user's, as one that fakes quantisation does."""

    def __init__(self, name: str, owner: nn.Module, target: Any, written: set[Field]) -> None:
        self._name, self._owner, self._target, self._written = name, owner, target, written
        self._seen = self._checksums()

    def follow(self) -> None:
        if (now := self._checksums()) != self._seen:
            self._seen = now
            self._target.take_weights(self._owner.weight, self._owner.bias)
            self._written.add((self._name, "operation"))  # so that the engine is rebuilt when the hook goes

    def _checksums(self) -> list[int]:
        return self._target.backend.checksums([each for each in parameters_of(self._owner).values() if is_plain(each)])


class _Caller:
    """Calls hooks on the user's modules, with both sides seeing what the other has set."""

    def __init__(self, pairs: dict[str, tuple[nn.Module, nn.Module]], written: set[Field]) -> None:
        self.written, self.outward = written, FieldMirror(pairs)
        with_own_code = {
            name: (target, module)
            for name, (module, target) in pairs.items()
            if "forward" in vars(module) or origin(type(module)) is Origin.USER
        }
        self._inward = FieldMirror(with_own_code)

    def __call__(self, owner: nn.Module, weights: _PackedWeights | None, hook: Callable, _: Any, *args: Any) -> Any:
        self.written.update(self._inward.copy())
        training, owner.training = owner.training, False  # NEFTune's hook adds noise otherwise
        try:
            result = hook(owner, *args)
        finally:
            owner.training = training
        self.written.update(self.outward.copy())  # pruning and weight normalisation set their module's weight
        if weights:
            weights.follow()
        return result


class HookBridge:
    """The link by which the user's forward hooks run on the engine's twin.

    A hook is handed the user's own module, in eval mode. What it sets on any module is set on the twin too.
    """

    def __init__(self, source: nn.Module, target: nn.Module | None) -> None:
        """With no `target`, the user's own modules run."""
        twins = {} if target is None else dict(target.named_modules(remove_duplicate=False))
        self._pairs = {name: (module, twins[name]) for name, module in source.named_modules() if name in twins}
        # A stage has no twins in other stages' layers, yet must step as they do.
        self._fields = [vars(module) for module in source.modules()]
        self._copied: list[int] = []
        self._global_at_first = _global_keys()
        self._written: set[Field] = set()  # by hooks
        self._shared: set[Field] = set()  # those that hold data, the same on both sides
        self._caller: _Caller | None = None

    @property
    def active(self) -> bool:
        return bool(self._copied)

    @property
    def have_written(self) -> bool:
        """To a field of a module."""
        return bool(self._written)

    def differ(self) -> bool:
        return self._present() != self._copied

    def left_traces(self) -> bool:
        """Whether the twin or its recordings may hold the work of a hook that has gone.

        Global hooks also reach modules outside the model, as which transformers runs some of its functions.
        """
        return not self._global_at_first <= _global_keys() or (bool(self._written) and self.differ())

    def live_paths(self) -> set[str]:
        """The fields whose changes need no rebuild while hooks keep steps from being replayed. Updates the twin's."""
        if self._caller is None:
            return set()
        fields = self._written | self._shared
        for field in fields:
            self._caller.outward.copy_one(*field)
        return {path_of(*field) for field in fields}

    def update(self) -> None:
        present = self._present()
        if not (present or self._copied):
            return
        caller = _Caller(self._pairs, self._written)
        for module_name, (module, target) in self._pairs.items():
            has_pre_hooks = isinstance(target, ParallelLinear) and pre_hooks_of(module)
            weights = _PackedWeights(module_name, module, target, self._written) if has_pre_hooks else None
            for name, followed in zip(HOOK_TABLES, (weights, None), strict=True):
                hooks = {key: hook for key, hook in _table(module, name).items() if _is_users(hook)}
                vars(target)[name] = {key: functools.partial(caller, module, followed, x) for key, x in hooks.items()}
            vars(target).update({name: _table(module, name) for name in torch_compat.HOOK_FLAGS})
        self._shared = {
            (name, field)
            for name, (module, target) in self._pairs.items()
            for field, value in vars(module).items()
            if isinstance(value, _DATA) and vars(target).get(field) is value and field not in NOT_MIRRORED
        }
        self._caller, self._copied = caller if present else None, present

    def _present(self) -> list[int]:
        tables = [getattr(torch_module, torch_compat.GLOBAL_HOOK_PREFIX + name) for name in HOOK_TABLES]
        tables += [fields[name] for fields in self._fields for name in HOOK_TABLES]
        return [key for table in tables if table for key, hook in list(table.items()) if _is_users(hook)]
