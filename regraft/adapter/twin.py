"""Copies of a model that share its tensors, so that it can be rewritten and stay as it was."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from regraft.kernels.backend import Backend
from regraft.kernels.operations import Weight
from regraft.parallel_linear import PackedTensor, ParallelLinear

_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_NARROW = (torch.bfloat16, torch.float16)


def twin(model: nn.Module, attention: str | None = None) -> Any:
    """A copy in eval mode with no hooks. Each module is a shallow copy, which keeps the user's edits."""
    modules: dict[int, nn.Module] = {id(module): object.__new__(type(module)) for module in model.modules()}
    configs: dict[int, Any] = {}

    def translate(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in modules:
            return MethodType(value.__func__, modules[id(value.__self__)])
        if isinstance(value, PreTrainedConfig):
            return configs.get(id(value)) or _configure(copy.deepcopy(value, configs), attention)
        return value

    for module in model.modules():
        fields = vars(modules[id(module)])
        for name, value in vars(module).items():
            is_hook_table = isinstance(value, dict) and name.startswith("_") and "hooks" in name
            fields[name] = type(value)() if is_hook_table else translate(value)
        fields.pop("generate", None)  # a patched one leads back to an engine
        fields.update(training=False, _compiled_call_impl=None)
        fields["_modules"] = {name: modules.get(id(child)) for name, child in module._modules.items()}
        fields["_parameters"], fields["_buffers"] = dict(module._parameters), dict(module._buffers)
        if isinstance(module, PreTrainedModel):  # it would read the ids, and the engine never pads
            fields["warn_if_padding_and_no_attention_mask"] = _do_nothing
        if "rope_type" in fields:  # some kinds of rope write their frequencies in place
            fields["_buffers"] = copy.deepcopy(module._buffers)
        if isinstance(copied := modules[id(module)], ParallelLinear):
            copied.make_weight_private()
    return modules[id(model)]


def _do_nothing(*args: Any) -> None:
    pass


def _configure(config: PreTrainedConfig, attention: str | None) -> PreTrainedConfig:
    for name in _EXTRA_OUTPUTS:
        if getattr(config, name, False):
            setattr(config, name, False)
    config.return_dict = True
    if attention:
        config._attn_implementation_internal = attention
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            _configure(part, attention)
    return config


def widen(model: Any, backend: Backend) -> Any:
    """Make a twin compute in float32. Matrices stay as they are stored, and are converted only while in use."""
    for module in model.modules():
        for table in (module._parameters, module._buffers):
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
