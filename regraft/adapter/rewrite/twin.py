"""Copies of a model that share its tensors, so that it can be rewritten and stay as it was."""

import collections
import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig, PreTrainedModel

from regraft import torch_compat
from regraft.adapter import compat
from regraft.adapter.rewrite.interposed import stock_fields, stock_of
from regraft.adapter.rewrite.rebinding import Rebinder
from regraft.kernels.backend import Backend
from regraft.kernels.operations import Weight
from regraft.parallel_linear import PackedTensor, ParallelLinear
from regraft.torch_compat import buffers_of, modules_of, parameters_of

HOOK_TABLES = (torch_compat.pre_hooks_of.name, torch_compat.hooks_of.name)
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_NARROW = (torch.bfloat16, torch.float16)
# A patched `generate` leads back to an engine, and is dropped. The others are made anew.
_NOT_REBOUND = frozenset(
    {"generate", torch_compat.compiled_call.name, modules_of.name, parameters_of.name, buffers_of.name}
)


@functools.cache
def _call_without_global_hooks() -> Callable[..., Any]:
    """PyTorch's own way to call a module. `HookBridge` runs the global hooks, on the user's modules."""
    names = vars(torch_module)
    blind: dict[str, dict] = {name: {} for name in names if name.startswith(torch_compat.GLOBAL_HOOK_PREFIX)}
    return FunctionType(torch_compat.call_impl(nn.Module).__code__, names | blind)


class StockRebinder(Rebinder):
    """Leads past a patched method too, wherever a wrapper holds one."""

    def __call__(self, value: Any) -> Any:
        return super().__call__(stock_of(value))


def twin(model: nn.Module, attention: str | None = None) -> Any:
    """A copy in eval mode with no hooks. Each module is a shallow copy, which keeps the user's edits."""
    pairs = [(module, object.__new__(type(module))) for module in model.modules()]
    configs: dict[int, Any] = {}
    rebind = StockRebinder(pairs, lambda config: _configure(copy.deepcopy(config, configs), attention))
    for module, copied in pairs:
        fields = vars(copied)
        for name, value in stock_fields(vars(module)).items():
            if isinstance(value, dict) and name.startswith("_") and "hooks" in name:
                fields[name] = type(value)()
            elif name not in _NOT_REBOUND:
                fields[name] = rebind(value)
        fields[modules_of.name] = {name: rebind(child) for name, child in modules_of(module).items()}
        fields.update(quiet_fields(copied))
        fields.pop(compat.captures_outputs.name, None)  # or transformers would count on hooks that the twin lacks
        fields[parameters_of.name], fields[buffers_of.name] = dict(parameters_of(module)), dict(buffers_of(module))
        if isinstance(module, PreTrainedModel):  # it would read the ids, and the engine never pads
            fields["warn_if_padding_and_no_attention_mask"] = _do_nothing
        if "rope_type" in fields:  # some kinds of rope write their frequencies in place
            fields[buffers_of.name] = copy.deepcopy(buffers_of(module))
        if isinstance(copied, ParallelLinear):
            copied.make_weight_private()
    return pairs[0][1]


def reached_from(model: nn.Module, source: nn.Module) -> list[nn.Module]:
    """The user's modules that a twin may run: a `forward` on an instance can lead back to them unseen."""
    return list(source.modules()) if any("forward" in vars(module) for module in model.modules()) else []


@contextlib.contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def quiet_fields(module: nn.Module) -> dict[str, Any]:
    """Those that put a module in eval mode, with no forward hooks, and keep FSDP from gathering or sharding it."""
    call = functools.partial(_call, weakref.ref(module))
    fields: dict[str, Any] = {name: collections.OrderedDict() for name in HOOK_TABLES}
    if torch_compat.fsdp_module.name in modules_of(module):
        fields["forward"] = MethodType(_call_gathered, module)
    return fields | {"training": False, torch_compat.compiled_call.name: call}


def _call_gathered(unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return torch_compat.fsdp_module(unit)(*args, **kwargs)


def _call(module: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call_without_global_hooks()(module(), *args, **kwargs)


def _do_nothing(*args: Any) -> None:
    pass


def _configure(config: PreTrainedConfig, attention: str | None) -> PreTrainedConfig:
    for name in _EXTRA_OUTPUTS:
        if getattr(config, name, False):
            setattr(config, name, False)
    config.return_dict = True
    if attention:
        compat.own_attention_name.set(config, attention)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            _configure(part, attention)
    return config


def set_attention(model: nn.Module, attention: str) -> None:
    """For a twin, whose configs are its own."""
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            _configure(config, attention)


def widen(model: Any, backend: Backend) -> Any:
    """Make a twin compute in float32. Matrices stay as they are stored, and are converted only while in use."""
    for module in model.modules():
        for table in (parameters_of(module), buffers_of(module)):
            table.update({name: _widened(tensor, backend) for name, tensor in table.items()})
        if getattr(getattr(module, "config", None), "dtype", None) in _NARROW:
            module.config.dtype = torch.float32
    return model


def _widened(tensor: Tensor | None, backend: Backend) -> Tensor | None:
    if tensor is None or tensor.dtype not in _NARROW:
        return tensor
    if isinstance(tensor, PackedTensor):
        return tensor.seen_as(torch.float32)
    if not is_plain(tensor):
        return tensor
    if tensor.ndim in (2, 3) and tensor.numel() > 1 << 16:
        return PackedTensor(Weight.plain(tensor), backend, tensor).seen_as(torch.float32)
    return tensor.detach().float()


def is_plain(tensor: Any) -> bool:
    """Quantised and sharded tensors are subclasses, often with no data of their own."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def override(module: nn.Module, method: str, wrap: Callable[[Callable], Callable]) -> None:
    """Replace a method of one module by `wrap(method)`.

    This changes its class: a method on the instance would make a cycle, and weights would wait for the collector.
    """
    module.__class__ = _subclass(type(module), method, wrap)  # type: ignore[arg-type]


def wrap_outside(module: nn.Module, wrap: Callable[[Callable], Callable]) -> None:
    """As `override` for `forward`, but around any wrapper that the instance has."""
    if (inner := vars(module).get("forward")) is None:
        override(module, "forward", wrap)
    else:
        vars(module)["forward"] = MethodType(wrap(lambda self, *args, **kwargs: inner(*args, **kwargs)), module)


@functools.cache
def _subclass(base: type, method: str, wrap: Callable[[Callable], Callable]) -> type:
    original = getattr(base, method)
    members = {method: functools.wraps(original)(wrap(original)), "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def own_code(module: nn.Module) -> Any:
    """The function that the module's author wrote as `forward`, without its decorators."""
    return inspect.unwrap(type(module).forward)


def names_used(module: nn.Module) -> set[str]:
    """The globals and attributes that the module's `forward` mentions."""
    code = getattr(own_code(module), "__code__", None)
    return set(code.co_names) if code else set()
