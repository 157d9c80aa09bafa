"""Puts transformers' own code back where a Hub kernel or Liger has taken its place, if the two give the same.

The tracer cannot see into such kernels, and the replay fuses what they fuse. Other replaced code is never taken out:
it may differ only on inputs that no probe has.
"""

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter import compat
from regraft.adapter.check.comparison import EXACT, ROUNDED, require_close
from regraft.adapter.check.faithfulness import unpaged_outputs
from regraft.adapter.rewrite.peft_layers import settle_peft_layers
from regraft.adapter.rewrite.rebinding import with_globals
from regraft.adapter.rewrite.twin import override, own_code, twin
from regraft.torch_compat import tree_leaves, tree_map_only


def restore_stock_code(model: nn.Module, ids: Tensor) -> None:
    """`model` is a twin, whose weights are not packed yet."""
    if not any(map(_has_kernels, model.modules())):
        return
    trial, verdicts = twin(model), dict[nn.Module, list[bool]]()
    settle_peft_layers(trial)  # or PEFT might write to the user's weights
    for module, copied in zip(model.modules(), trial.modules(), strict=True):
        if _has_kernels(module):
            _take_kernels_out(stock := twin(copied))
            vars(copied)["forward"] = functools.partial(
                _compare, copied.forward, stock, verdicts.setdefault(module, [])
            )
    with contextlib.suppress(Exception):  # a call that meets the error will report it
        unpaged_outputs(trial, ids)
    for module, found in verdicts.items():
        if found and all(found):
            _take_kernels_out(module)


def _compare(forward: Callable, stock: nn.Module, verdicts: list[bool], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module with its kernels, and notes whether it gives the same without. Kernels may write to inputs."""
    stock_args, stock_kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    result = forward(*args, **kwargs)
    try:
        for actual, expected in zip(
            _tensors(stock.forward(*stock_args, **stock_kwargs)), _tensors(result), strict=True
        ):
            require_close("", actual.float(), expected.float(), EXACT if actual.dtype == torch.float32 else ROUNDED)
        verdicts.append(True)
    except Exception:
        verdicts.append(False)
    return result


def _tensors(result: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))


def _is_ligers(function: Any) -> bool:
    return isinstance(function, FunctionType) and str(function.__globals__.get("__name__")).startswith("liger_kernel.")


def _has_kernel_as_forward(module: nn.Module) -> bool:
    """Not if a wrapper has been put around it since."""
    code = getattr(vars(module).get("forward"), "__func__", None)
    layer = compat.loaded_kernel_layers.get(vars(module).get(compat.kernel_repository.name))
    return _is_ligers(code) or (layer is not None and code is layer.forward)


def _replaced_functions(forward: Any) -> dict[str, Callable]:
    """The originals of the functions that `forward` calls, and that Liger has replaced in its modeling file."""
    scope = getattr(forward, "__globals__", {})
    names = forward.__code__.co_names if scope.get("__name__", "").startswith("transformers.models.") else ()
    return {name: getattr(_unpatched(scope["__name__"]), name) for name in names if _is_ligers(scope.get(name))}


@functools.cache
def _unpatched(name: str) -> ModuleType:
    """A second import of a modeling file. Liger keeps no reference to what it replaces."""
    spec: Any = sys.modules[name].__spec__
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
    return fresh


def _with_stock_functions(original: Callable) -> Callable:
    return with_globals(original, _replaced_functions(inspect.unwrap(original)))


def _has_kernels(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    functions = vars(module).get(compat.kernel_functions.name, {}).values()
    return any(map(_has_kernel_as_forward, (module, *functions))) or bool(_replaced_functions(own_code(module)))


def _take_kernels_out(module: nn.Module) -> None:
    fields = vars(module)
    if _has_kernel_as_forward(module):
        del fields["forward"]
    if functions := fields.get(compat.kernel_functions.name):  # they are modules, which twins share with the user
        stock = {name: type(each)() for name, each in functions.items() if _has_kernel_as_forward(each)}
        fields[compat.kernel_functions.name] = functions | stock
    if _replaced_functions(own_code(module)):
        override(module, "forward", _with_stock_functions)
