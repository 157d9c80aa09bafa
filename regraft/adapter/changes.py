"""Follows what the user does to a live model between calls: new weights, new modules and hooks."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import register_optimizer_step_post_hook

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_SETTINGS = frozenset({bool, int, float, str})
_PEFT_STATE = ("_active_adapter", "merged_adapters", "scaling")  # lists and dicts
_PLAIN = (Tensor, nn.Parameter)


def _tensor_mark(tensor: Tensor) -> tuple:
    version = 0 if tensor.is_inference() else tensor._version
    return id(tensor), tensor.data_ptr() if type(tensor) in _PLAIN else 0, tensor.dtype, version


def _is_watched(module: nn.Module) -> bool:
    """accelerate moves offloaded weights in and out on every call."""
    return not getattr(vars(module).get("_hf_hook"), "offload", "_hf_hook" in vars(module))


def _follows_length(module: nn.Module) -> bool:
    """Some kinds of rope rewrite their buffers and settings for the last sequence that they saw."""
    kinds = str(vars(module).get("rope_type"))  # one, or one for each type of layer
    return "dynamic" in kinds or "longrope" in kinds


def _tensors(module: nn.Module) -> list[Tensor]:
    buffers = () if _follows_length(module) else module._buffers.values()
    return [tensor for tensor in (*module._parameters.values(), *buffers) if tensor is not None]


def _marks(model: Any) -> list:
    configs = (model.config, model.config.get_text_config(decoder=True))
    marks: list = [value for config in configs for value in vars(config).values() if type(value) in _SETTINGS]
    for module in model.modules():
        fields = vars(module)
        marks += id(module), id(fields.get("forward"))
        if not _is_watched(module):
            continue
        marks += map(_tensor_mark, _tensors(module))
        if not _follows_length(module):
            marks += [value for name, value in fields.items() if type(value) in _SETTINGS and name != "training"]
        marks += [str(fields[name]) for name in _PEFT_STATE if name in fields]
    return marks


def _global_hooks() -> set[int]:
    return {*torch_module._global_forward_pre_hooks, *torch_module._global_forward_hooks}


class WeightWatch:
    """Tells whether a model has changed since this was made. It cannot see a write through `.data`."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._marks = model, _marks(model)
        # An id or address that is freed could be given to its replacement.
        parts = [module for module in model.modules() if _is_watched(module)]
        tensors = [tensor for module in parts for tensor in _tensors(module)]
        storages = [tensor.untyped_storage() for tensor in tensors if type(tensor) in _PLAIN]
        self._alive = [weakref.ref(each) for each in (*model.modules(), *tensors, *storages)]
        self._parameters = {id(parameter) for parameter in model.parameters()}
        self._stepped = False
        self._global_hooks = _global_hooks()  # they reach every twin, so a recording holds what they did
        # Fused optimizers leave version counters alone, and this hook is the only other sign of their step.
        handle = register_optimizer_step_post_hook(functools.partial(self._note_step, weakref.ref(self)))
        weakref.finalize(self, handle.remove)

    @staticmethod
    def _note_step(reference: Callable[[], Any], optimizer: torch.optim.Optimizer, *args: Any) -> None:
        if (self := reference()) is not None and not self._stepped:
            stepped = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
            self._stepped = not self._parameters.isdisjoint(stepped)

    def changed(self) -> bool:
        if not self._global_hooks <= _global_hooks():
            return True
        return self._stepped or any(each() is None for each in self._alive) or _marks(self._model) != self._marks


def _call_as(owner: nn.Module, hook: Callable, module: nn.Module, *args: Any) -> Any:
    result = hook(owner, *args)
    # Pruning and weight normalisation are hooks that set their module's weight.
    vars(module).update({name: value for name, value in vars(owner).items() if isinstance(value, Tensor)})
    return result


def _is_users(hook: Callable) -> bool:
    """transformers leaves hooks behind after `output_hidden_states=True`, which do nothing in other calls."""
    return getattr(hook, "__module__", None) != "transformers.utils.output_capturing"


def is_hooked(module: nn.Module) -> bool:
    return any(_is_users(hook) for name in _HOOKS for hook in vars(module)[name].values())


@contextlib.contextmanager
def noting_calls(model: nn.Module) -> Iterator[set[str]]:
    """The names of the modules that are called."""
    called: set[str] = set()
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *args, name=name: called.add(name)))
        yield called


class HookBridge:
    """Gives a twin the forward hooks of the user's model. A hook is handed the module that it was registered on."""

    def __init__(self, source: nn.Module, target: nn.Module) -> None:
        twins = dict(target.named_modules(remove_duplicate=False))
        self._pairs = [(module, twins[name]) for name, module in source.named_modules() if name in twins]
        self._modules = list(source.modules())  # a stage has no twins in other stages' layers, yet must step as they do
        self._copied: list[int] = []

    @property
    def active(self) -> bool:
        return bool(self._copied)

    def differ(self) -> bool:
        return self._present() != self._copied

    def update(self) -> None:
        present = self._present()
        for module, target in self._pairs:
            for name in _HOOKS:
                hooks = {key: hook for key, hook in getattr(module, name).items() if _is_users(hook)}
                vars(target)[name] = {key: functools.partial(_call_as, module, hook) for key, hook in hooks.items()}
            vars(target).update({name: dict(getattr(module, name)) for name in _HOOK_FLAGS})
        self._copied = present

    def _present(self) -> list[int]:
        """Every registration has a key of its own."""
        tables = [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]
        tables += [vars(module)[name] for module in self._modules for name in _HOOKS]
        return [key for table in tables if table for key, hook in table.items() if _is_users(hook)]
