"""The mask and attention functions behind `attn_implementation="regraft"`.

Model code treats a name that it does not know as eager, so both keep eager's contract: the mask is additive, and it
alone says what a query sees. That also keeps a model right if it ignores the name and does its own attention.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel, masking_utils

from regraft import torch_compat
from regraft.attention_backends.plain import is_transformed, plain_attention
from regraft.errors import UnsupportedModelError, warn
from regraft.kernels.operations import Scoring
from regraft.torch_compat import tree_map_only

NAME = "regraft"

# These concern other parts of the model, or repeat for flash attention what the mask says.
_HARMLESS = frozenset({
    "position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict", "num_items_in_batch",
    "output_hidden_states", "output_router_logits", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k",
    "seq_idx", "deterministic", "indices",
})  # fmt: skip


def _register() -> None:
    AttentionInterface.register(NAME, attend)
    # For a name with no mask function, transformers drops padding, causality and windows.
    masking_utils.AttentionMaskInterface.register(NAME, make_mask)
    # A model asks this before it builds its layers. transformers has no hook there.
    PreTrainedModel.get_correct_attn_implementation = _entering_tables(PreTrainedModel.get_correct_attn_implementation)


def _entering_tables(choose: Callable[..., str]) -> Callable[..., str]:
    """Some models look the name up in a table of attention classes. There it comes to mean their eager class."""

    @functools.wraps(choose)
    def choose_and_enter(model: Any, *args: Any, **kwargs: Any) -> str:
        if (chosen := choose(model, *args, **kwargs)) == NAME:
            modules = filter(None, (sys.modules.get(each.__module__) for each in type(model).__mro__))
            for table in [each for module in modules for each in vars(module).values() if type(each) is dict]:
                if isinstance(eager := table.get("eager"), type) and issubclass(eager, nn.Module):
                    table.setdefault(NAME, eager)
        return chosen

    return choose_and_enter


class DeferredMask(Tensor):
    """Eager's mask, [batch, 1, queries, keys], whose values are computed only if model code uses them.

    Most models hand it straight to `attend`, which reads `visible` instead: booleans, or None if the mask is plainly
    causal. A long prompt then takes no quadratic memory.
    """

    visible: Tensor | None
    dense: Tensor | None
    build: Callable[[], Tensor]

    @staticmethod
    def of(visible: Tensor | None, arguments: dict[str, Any]) -> "DeferredMask":
        shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        mask: Any = torch_compat.make_wrapper_subclass(
            DeferredMask,
            shape if visible is None else visible.shape,
            dtype=arguments.get("dtype", torch.float32),
            device=arguments.get("device", "cpu"),
        )

        dtype, device = mask.dtype, mask.device  # a reference to the mask itself would be a cycle

        # The arguments are not evaluated again: a static cache advances its offset in place.
        def build() -> Tensor:
            seen = visible
            if seen is None:
                seen = _causal(*shape[2:], device).expand(shape)
            return torch.where(seen, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)

        mask.visible, mask.dense, mask.build = visible, None, build
        return mask

    def materialise(self) -> Tensor:
        if self.dense is None:
            self.dense = self.build()
        return self.dense

    __torch_function__ = torch_compat.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(DeferredMask, DeferredMask.materialise, (args, kwargs or {}))
        return function(*args, **kwargs)


def _causal(queries: int, keys: int, device: torch.device) -> Tensor:
    """What a skipped mask stands for: a lone query sees every key, and otherwise query i sees keys 0 to i."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys if queries == 1 else 0)


def make_mask(**arguments: Any) -> Tensor | None:
    if is_transformed():
        return masking_utils.eager_mask(**arguments)
    # A lone query at the start of a static cache must not see the empty slots after it.
    may_skip = arguments.get("allow_is_causal_skip", True) and (
        arguments["q_length"] > 1
        or bool(arguments.get("q_offset", 0) + 1 >= arguments.get("kv_offset", 0) + arguments["kv_length"])
    )
    visible = masking_utils.sdpa_mask(**arguments | {"allow_is_causal_skip": may_skip})
    if visible is None and arguments.get("allow_is_bidirectional_skip"):
        return None
    mask = DeferredMask.of(visible, arguments)
    # A padding token may see nothing. Eager then averages the values, and some recurrent layers carry that forward.
    return mask if visible is None or visible.is_meta or visible.any(-1).all() else mask.materialise()


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    """[batch, heads, tokens, dim] -> [batch, tokens, heads, value_dim], and the weights if they are asked for."""
    rest = {name: each for name, each in arguments.items() if each is not None and name not in _HARMLESS}
    dropout = rest.pop("dropout", 0.0)
    sinks, bias = rest.pop("s_aux", None), rest.pop("position_bias", None)
    scoring = Scoring(
        float(rest.pop("scaling", query.shape[-1] ** -0.5)),
        float(rest.pop("softcap", 0.0)),
        None if sinks is None else sinks.float().flatten(),
    )
    is_causal, window = rest.pop("is_causal", None), rest.pop("sliding_window", None)
    wants_weights = rest.pop("output_attentions", False)
    owner: type = type(module)
    if (rest or wants_weights) and (eager := _eager_if_needed(owner, tuple(rest), wants_weights)):
        return eager(module, query, key, value, attention_mask, **arguments)

    mask, causal = attention_mask, False
    if isinstance(attention_mask, DeferredMask):
        # Once it has values, model code may have written to them.
        mask = attention_mask.visible if attention_mask.dense is None else attention_mask.dense
        causal = mask is None and query.shape[2] > 1
    elif mask is None:
        causal = _is_causal_with_no_mask(module, is_causal, window, query.shape[2], key.shape[2])
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)][..., : key.shape[2]]
    if bias is not None:
        mask, causal = _add_bias(bias, _causal(query.shape[2], key.shape[2], query.device) if causal else mask), False
    return plain_attention(query, key, value, mask, scoring, causal, dropout if module.training else 0.0), None


def _add_bias(bias: Tensor, mask: Tensor | None) -> Tensor:
    bias = bias[(None,) * (4 - bias.ndim)]
    if mask is None:
        return bias
    return torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else bias + mask


def _is_causal_with_no_mask(module: nn.Module, flag: bool | None, window: Any, queries: int, keys: int) -> bool:
    """transformers' own models always build the mask that they need. Other code may count on a flag, as with sdpa."""
    if flag is None and not type(module).__module__.startswith("transformers."):
        flag = getattr(module, "is_causal", False) and getattr(getattr(module, "config", None), "is_causal", True)
    if flag and (1 < queries != keys or (window is not None and keys > window)):
        raise _unsupported(type(module), "asks for causal attention over a cache or a window, and passes no mask")
    return bool(flag) and queries > 1


@functools.cache
def _eager_if_needed(owner: Any, names: tuple[str, ...], wants_weights: bool) -> Callable[..., Any] | None:
    """The module's own eager function, if that makes use of arguments that the kernels do not know.

    Most unknown arguments were meant for the model, which passes all of its keywords down.
    """
    forward = inspect.unwrap(owner.forward)
    candidates = [name for name in forward.__code__.co_names if name.endswith("eager_attention_forward")]
    eager = forward.__globals__.get(candidates[0]) if len(candidates) == 1 else None
    used = [name for name in names if eager is not None and _reads(eager, name)]
    written = {name for each in forward.__code__.co_consts if isinstance(each, tuple) for name in each}
    # One that the module spells out, and eager ignores, may stand in for a mask that it builds only for eager.
    if lost := [name for name in names if name not in used and (eager is None or name in written)]:
        raise _unsupported(owner, f"passes {', '.join(lost)} to its attention function")
    if used:
        warn(f"{owner.__name__} keeps its eager attention, because it uses {', '.join(used)}.")
    return eager if used or wants_weights else None


def _reads(function: Callable[..., Any], keyword: str) -> bool:
    function = inspect.unwrap(function)
    signature = inspect.getfullargspec(function)
    if keyword in (*signature.args, *signature.kwonlyargs):
        return True
    # From Python 3.13, one instruction can load a pair of variables.
    operands = (each.argval for each in dis.get_instructions(function))
    return signature.varkw is not None and any(
        signature.varkw in (each if isinstance(each, tuple) else (each,)) for each in operands
    )


def _unsupported(owner: type, problem: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f'{owner.__name__} {problem}, which attn_implementation="regraft" cannot honour. Use "eager" for this model.'
    )


_register()  # `import regraft` has this module imported along with transformers' models
