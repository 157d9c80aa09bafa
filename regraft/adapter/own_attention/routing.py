"""Hands the queries, keys and values of a module's own attention to one of transformers' attention functions.

The module's `forward` runs as it is written, but its scores, masks and weights are never computed.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from regraft.adapter import attention
from regraft.adapter.check import probe
from regraft.adapter.own_attention.pairs import Pairs
from regraft.adapter.own_attention.products import LazyProducts, lazy_mask
from regraft.adapter.own_attention.rule import Rule
from regraft.adapter.rewrite.rebinding import with_names
from regraft.adapter.rewrite.twin import names_used, override, own_code, set_attention, wrap_outside
from regraft.cache.step import Step
from regraft.errors import UnsupportedModelError
from regraft.torch_compat import tree_map_only

NAME = "regraft_own"  # eager attention, with lazy masks
_PADDING = 8  # dimensions that a key gains to carry its bias


@dataclass(frozen=True, eq=False)
class Route:
    rule: Rule
    group: int  # how many heads in a row the module gives the same keys and values
    factor: float  # see `Pairs`


def calls_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names_used(module)


def _eager(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return own_code(module).__globals__["eager_attention_forward"](module, *args, **kwargs)


def _mask(**arguments: Any) -> Any:
    if arguments["batch_size"] != 1 or arguments["attention_mask"] is not None:
        return masking_utils.eager_mask(**arguments)
    return lazy_mask(*(arguments[name] for name in ("mask_function", "q_length", "kv_length", "dtype", "device")))


def _by_formula(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, alibi_slopes: Any
) -> tuple[Tensor, None]:
    """The queries are those of the last keys."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    logits = torch.ops.aten.matmul(query, key.mT) * scaling + mask  # `@` would be put off, and lead here again
    keys = torch.arange(key.shape[2], device=key.device)
    if alibi_slopes is not None:
        logits += alibi_slopes[:, None, None] * (keys - keys[-query.shape[2] :, None])
    return (logits.softmax(-1) @ value).transpose(1, 2), None


def _attend(module: Any, logits: Pairs, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """All are [1, heads, tokens, dim]."""
    route, name = module.own_attention
    rule, mask, arguments = route.rule, None, dict[str, Any]()
    if not math.isclose(logits.factor, route.factor):
        raise UnsupportedModelError(f"{type(module).__name__} has changed the scale of its scores since it was checked")
    if name == attention.NAME:
        positions = Step.current().positions
    else:
        positions = torch.arange(keys.shape[2], device=keys.device)
        mask = torch.where(rule.mask_spec.mask(positions, positions), 0.0, -torch.inf)
        visible = probe.MaskRule(
            lambda _, __, q, k: rule.mask_spec.mask(q[:, 0], k[0]), rule.mask_spec.window, keys.device
        )
        arguments = {"eager": _by_formula, "mask_rule": visible}
    if rule.by_key is not None:  # as one more term of the product
        bias = (rule.by_key[positions] / rule.scale).to(keys.dtype).T[None, ..., None]
        keys = functional.pad(torch.cat([keys, bias], -1), (0, _PADDING - 1))
        queries = functional.pad(queries, (0, _PADDING), value=1.0)
    keys, values = keys[:, :: route.group], values[:, :: route.group]
    arguments |= {"scaling": rule.scale, "alibi_slopes": rule.slopes}
    return ALL_ATTENTION_FUNCTIONS[name](module, queries, keys, values, mask, **arguments)[0].transpose(1, 2)


def _routed(original: Callable) -> Callable:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if "cache" in kwargs:  # as when it was observed; `adapt_attention` may have put a stand-in there
            kwargs["cache"] = None
        with LazyProducts(functools.partial(_attend, self)):
            result = original(self, *args, **kwargs)
        # As the interface does, it returns no weights.
        return tree_map_only(Pairs, lambda pairs: pairs if pairs.logits is None else None, result)

    return forward


def _mask_makers(forward: Callable) -> dict[str, Any]:
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    used = {name: forward.__globals__.get(name) for name in names if name.startswith("create_")}
    return {
        name: each for name, each in used.items() if each is not None and each is getattr(masking_utils, name, None)
    }


def _without_positions(make: Callable, *args: Any, **kwargs: Any) -> Any:
    return make(*args, **{name: each for name, each in kwargs.items() if name != "position_ids"})


def _masking_one_text(original: Callable) -> Callable:
    """transformers reads the positions to find where packed texts start, and a recording cannot."""
    makers = _mask_makers(inspect.unwrap(original))
    forward = with_names(original, {name: functools.partial(_without_positions, make) for name, make in makers.items()})
    return lambda *args, **kwargs: forward(*args, **kwargs)


def route(model: nn.Module, routes: Mapping[str, Route], function: str) -> None:
    """Changes a twin so that these modules call the attention function that is registered under this name."""
    set_attention(model, NAME)
    for module in model.modules():
        if _mask_makers(own_code(module)):
            override(module, "forward", _masking_one_text)
    for name, each in routes.items():
        vars(module := model.get_submodule(name))["own_attention"] = each, function
        wrap_outside(module, _routed)


AttentionInterface.register(NAME, _eager)
AttentionMaskInterface.register(NAME, _mask)
