"""Carries the forward hooks of the user's model, global ones too, over to the engine's twin of it."""

import collections
import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from regraft import torch_compat
from regraft.adapter import compat
from regraft.adapter.changes.field_mirror import NOT_MIRRORED, Field
from regraft.adapter.changes.hook_caller import HookCaller, PackedWeights
from regraft.adapter.changes.hook_guard import HookGuard
from regraft.adapter.changes.snapshot import path_of
from regraft.adapter.changes.updates import Updates
from regraft.adapter.rewrite.twin import HOOK_TABLES
from regraft.parallel_linear import ParallelLinear
from regraft.torch_compat import hooks_of, pre_hooks_of

_DATA = (list, dict, set, collections.deque, Tensor)
_WITHOUT_EFFECT = ("transformers.utils.output_capturing", "torch.distributed.fsdp.", "deepspeed.")
_CHANGES_MODEL = "a hook changes the model, or the model's code leaves notes for it"


class Site(NamedTuple):
    """Where hooks run."""

    name: str  # of the module
    after: bool  # its forward pass, or else before
    with_kwargs: bool  # whether any of them is given the module's keywords

    def __str__(self) -> str:
        return self.name or "the model"


def _is_users(hook: Callable) -> bool:
    """transformers leaves hooks behind for `output_hidden_states` and for gradients, which change no result.

    Those of FSDP and DeepSpeed gather and shard weights, and the engine runs only a model that is gathered.
    """
    module, name = getattr(hook, "__module__", None), getattr(hook, "__name__", "")
    is_for_gradients = name.startswith("make_inputs_require_grad") and str(module).startswith(("transformers", "peft"))
    return not (is_for_gradients or str(module).startswith(_WITHOUT_EFFECT))


def _table(module: nn.Module, name: str) -> dict[int, Any]:
    """Global hooks run first. Every registration has a key of its own."""
    return getattr(torch_module, torch_compat.GLOBAL_HOOK_PREFIX + name, {}) | vars(module)[name]


def _global_keys() -> set[int]:
    return {key for name in HOOK_TABLES for key in getattr(torch_module, torch_compat.GLOBAL_HOOK_PREFIX + name)}


def is_hooked(module: nn.Module, with_global: bool = True, only_before: bool = False) -> bool:
    names = [pre_hooks_of.name] if only_before else HOOK_TABLES
    tables = (_table(module, name) if with_global else vars(module)[name] for name in names)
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


class _Relay(nn.Module):
    """Calls one of a twin's tables of hooks as PyTorch does, with no module's work between them."""

    def __init__(self, target: nn.Module, table: str) -> None:
        super().__init__()
        vars(self).update({name: vars(target)[name] for name in (table, *torch_compat.HOOK_FLAGS)})
        self.outputs: list[Any] = []

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.outputs.pop() if self.outputs else (args, kwargs)


class HookBridge:
    """The link by which the user's forward hooks run on the engine's twin, or at the stops of a recording.

    A hook is handed the user's own module, in eval mode. What it sets on any module is set on the twin too.
    """

    def __init__(self, source: nn.Module, target: nn.Module | None, can_replay: bool = False) -> None:
        """With no `target`, the user's own modules run. `can_replay` is false in fallback mode and on ranks."""
        twins = {} if target is None else dict(target.named_modules(remove_duplicate=False))
        self._pairs = {name: (module, twins[name]) for name, module in source.named_modules() if name in twins}
        self._source, self._can_replay = source, can_replay
        # A stage has no twins in other stages' layers, yet must step as they do.
        self._fields = [vars(module) for module in source.modules()]
        self._copied: list[int] = []
        self._global_at_first = _global_keys()
        self._written: set[Field] = set()  # by hooks
        self._shared: set[Field] = set()  # those that hold data, the same on both sides
        self._caller: HookCaller | None = None
        self._guard: HookGuard | None = None
        self._relays: dict[Site, _Relay] = {}
        self._code: set[Any] = set()  # of the hooks
        self._tried: set[Any] = set()  # the code that has run for a whole step and left the model alone
        self._why_not: str | None = None
        self.updates: Updates | None = None  # takes up what hooks write to the model's tensors
        self.at_logit_rows: bool | None = None  # during a stop: whether its hooks see only those

    @property
    def active(self) -> bool:
        return bool(self._copied)

    @property
    def have_written(self) -> bool:
        """To a field of a module."""
        return bool(self._written)

    @property
    def sites(self) -> tuple[Site, ...]:
        return tuple(self._relays)

    @property
    def why_not_replayed(self) -> str | None:
        """Once it is set, it stays until the hooks change."""
        return self._why_not or (_CHANGES_MODEL if self._caller and self._caller.changed_model else None)

    @why_not_replayed.setter
    def why_not_replayed(self, reason: str) -> None:
        self._why_not = reason

    @property
    def may_be_replayed(self) -> bool:
        return self._code <= self._tried and self.why_not_replayed is None

    def note_trial(self) -> None:
        """After a step on the model's own code. A hook that changes the model is thus seldom met in a replay."""
        if self._caller:
            self._caller.take_notes()
            self._caller.memory_written.clear()
        self._tried = self._tried - self._code if self.why_not_replayed else self._tried | self._code

    def note_update(self) -> None:
        """New weights fail the guard in a step of a stream that is open. That was no hook's doing."""
        if self._caller and self.why_not_replayed == _CHANGES_MODEL:
            self._why_not, self._caller.changed_model = None, False
            self._tried -= self._code

    def take_memory_written(self) -> set[int]:
        """By the hooks of the last stop."""
        assert self._caller is not None
        memory, self._caller.memory_written = self._caller.memory_written, set()
        return memory

    def note_changes(self, paths: Collection[str]) -> None:
        """Of those `live_paths` that have changed. Recordings hold their old values."""
        if self._guard and any(self._guard.is_read(path.rpartition(".")[2]) for path in paths):
            self._why_not = "data that the model reads has changed while it had hooks"

    def call(self, site: Site, at_logit_rows: bool, args: tuple, kwargs: dict, output: Any) -> tuple[tuple, dict, Any]:
        """Runs the hooks at a stop. Returns the last three arguments as they leave them."""
        relay, self.at_logit_rows = self._relays[site], at_logit_rows
        relay.outputs[:] = [output] if site.after else []
        try:
            result = relay(*args, **kwargs)
        finally:
            self.at_logit_rows = None
        if site.after:
            return args, kwargs, result
        return result[0], {name: result[1][name] for name in kwargs if name in result[1]} | result[1], None

    def differ(self) -> bool:
        return self._present() != self._copied

    def left_traces(self) -> bool:
        """Whether the twin or its recordings may hold the work of a hook that has gone.

        Global hooks also reach modules outside the model, as which transformers runs some of its functions.
        """
        return not self._global_at_first <= _global_keys() or (bool(self._written) and self.differ())

    def live_paths(self) -> set[str]:
        """The fields whose changes need no rebuild while there are hooks. Updates the twin's."""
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
        self._why_not = self.why_not_replayed if present == self._copied else None
        if present and (_global_keys() or not self._can_replay):
            self._why_not = f"a module has a {'global ' * self._can_replay}forward hook"
        elif present and not (self._guard and self._guard.holds()):
            self._guard = HookGuard(self._source, list(self._pairs.values()))
        caller = HookCaller(self._pairs, self._written, None if self._why_not else self._guard, self.updates)
        self._relays, self._code = {}, set()
        for name, (module, target) in self._pairs.items():
            self._attach(caller, name, module, target)
        self._shared = {
            (name, field)
            for name, (module, target) in self._pairs.items()
            for field, value in vars(module).items()
            if isinstance(value, _DATA) and vars(target).get(field) is value and field not in NOT_MIRRORED
        }
        self._caller, self._copied = caller if present else None, present

    def _attach(self, caller: HookCaller, name: str, module: nn.Module, target: nn.Module) -> None:
        # transformers adds hooks of its own to a tower, which PyTorch can do only to an OrderedDict.
        vars(target).update({flags: OrderedDict(_table(module, flags)) for flags in torch_compat.HOOK_FLAGS})
        vars(target).pop(compat.captures_outputs.name, None)  # it must add them again
        for after, table in enumerate(HOOK_TABLES):
            hooks = {key: hook for key, hook in _table(module, table).items() if _is_users(hook)}
            is_packed = hooks and not after and isinstance(target, ParallelLinear) and pre_hooks_of(module)
            weights = PackedWeights(name, module, target) if is_packed else None
            bridged = ((key, functools.partial(caller, module, weights, hook)) for key, hook in hooks.items())
            vars(target)[table] = OrderedDict(bridged)
            if hooks:
                with_kwargs = not hooks.keys().isdisjoint(vars(target)[torch_compat.HOOK_FLAGS[after]])
                self._relays[Site(name, bool(after), with_kwargs)] = _Relay(target, table)
                self._code.update(map(_code_of, hooks.values()))

    def _present(self) -> list[int]:
        tables = [getattr(torch_module, torch_compat.GLOBAL_HOOK_PREFIX + name) for name in HOOK_TABLES]
        tables += [fields[name] for fields in self._fields for name in HOOK_TABLES]
        return [key for table in tables if table for key, hook in list(table.items()) if _is_users(hook)]


def _code_of(hook: Any) -> Any:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return getattr(hook, "__code__", type(hook))
