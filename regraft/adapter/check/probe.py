"""Watches one stock forward pass, to learn what each attention call sees and what each mixer computes."""

import contextlib
import copy
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, eager_mask

from regraft.adapter import compat, mixers
from regraft.adapter.computed import indexers, relative
from regraft.adapter.rewrite.rebinding import with_globals
from regraft.adapter.rewrite.twin import override, own_code, twin, widen
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.kernels.operations import CROSS, MaskSpec
from regraft.torch_compat import tree_leaves, tree_map_only

NAME = "regraft_probe"
TOKENS = 12
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "position_bias", "alibi_slopes"}
# The window and causality are read from the mask, which is what eager attention obeys.
_HARMLESS = {"sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "logits_to_keep"}

_KERNEL_LOG = logging.getLogger("transformers.integrations.hub_kernels")
_current: ContextVar["Probe"] = ContextVar("probe")


class _ClampedIndices(TorchFunctionMode):
    """A mask's rule may look up the type of each token. Positions past the probe's text are given its last."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and all(isinstance(x, Tensor) for x in args[1]):
            args = args[0], tuple(index.clamp(max=n - 1) for index, n in zip(args[1], args[0].shape, strict=False))
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class MaskRule:
    function: Callable[..., Tensor]
    span: int  # of the window or chunk; 0 if there is none
    device: torch.device

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        zero = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with _ClampedIndices():
            return self.function(zero, zero, queries[:, None], keys[None]).expand(len(queries), len(keys))

    def mask_spec(self) -> MaskSpec:
        span = self.span
        edges = [0, span, 2 * span, 3 * span + span // 2, 1 << 17]
        positions = torch.tensor(sorted({max(at + by, 0) for at in edges for by in range(-3, 4)}), device=self.device)
        visible = self.visible(positions, positions)
        both_ways = MaskSpec(span + 1, causal=False), MaskSpec(span, causal=False)
        local = [MaskSpec(window=span), MaskSpec(chunk=span), *both_ways]
        for mask_spec in (MaskSpec(), MaskSpec(causal=False), *local):
            if torch.equal(mask_spec.mask(positions, positions), visible):
                return mask_spec
        raise UnsupportedModelError("an attention mask is neither causal, full, a window nor chunks")


@dataclass
class SeenAttention:
    module: nn.Module
    name: str
    eager: Callable
    queries: Tensor
    keys: Tensor
    values: Tensor
    arguments: dict[str, Any]
    rule: MaskRule | None
    mask_spec: MaskSpec
    latent_inputs: tuple[Tensor, Tensor] | None  # what the keys and values were expanded from
    biased_by: Any = None  # the module whose `compute_bias` gave the `position_bias`
    chooses: bool = False  # whether the model hides some of the keys that `rule` shows, or adds others
    has_token_biases: bool = False  # a bias by distance, or sinks, that each token computes

    @property
    def is_computed(self) -> bool:
        """Whether it takes more than `arguments` to repeat the call."""
        return self.chooses or self.has_token_biases

    @property
    def values_are_keys(self) -> bool:
        return self.keys.is_set_to(self.values)


@dataclass
class SeenFunction:
    name: str
    args: tuple
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Probe:
    """A float32 twin with eager attention, and what its attention calls and mixers were seen to do."""

    model: Any
    attention: list[SeenAttention] = field(default_factory=list)
    functions: dict[tuple, SeenFunction] = field(default_factory=dict)  # one for each name and shapes
    names: dict[int, str] = field(default_factory=dict)
    masks: list[tuple[Tensor, MaskRule, MaskSpec]] = field(default_factory=list)
    expansion: tuple[Any, Any] = (None, (None, None))
    biases: list[tuple[Tensor, nn.Module]] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)  # of the latest attention module that may choose its keys
    within_tokens: set[str] = field(default_factory=set)  # modules that attend among each token's own vectors
    tokens: int = TOKENS
    source_length: int = 0  # of an encoder-decoder, and not the number of tokens

    @classmethod
    def of(cls, model: nn.Module, backend: Backend) -> "Probe":
        probe = cls(widen(twin(model, NAME), backend))
        for name, module in probe.model.named_modules():
            probe.names[id(module)] = name
            if mixers.runs_on_kernels(module):
                override(module, "forward", _watch_functions)
            if indexers.chooses_keys(module):
                override(module, "forward", _watch_inputs)
            if indexers.needs_eager_name(module):
                use_eager_attention(module)
            if hasattr(module, "expand_kv"):
                override(module, "expand_kv", _watch_expansion)
            if hasattr(module, "compute_bias") and hasattr(module, "relative_attention_max_distance"):
                override(module, "compute_bias", _watch_bias)
        return probe

    def watch(self, forward: Callable[[Any], Tensor]) -> Tensor:
        self.attention, self.masks, self.biases = [], [], []
        token = _current.set(self)
        try:
            with quiet_about_kernels():
                return forward(self.model)
        finally:
            _current.reset(token)


@contextlib.contextmanager
def quiet_about_kernels() -> Iterator[None]:
    """transformers warns that its scans are slow, which is true of the checks alone."""
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    try:
        _KERNEL_LOG.addFilter(is_from_elsewhere)
        yield
    finally:
        _KERNEL_LOG.removeFilter(is_from_elsewhere)


def use_eager_attention(module: Any) -> None:
    """For one module of a twin."""
    module.config = copy.copy(module.config)
    compat.own_attention_name.set(module.config, "eager")


def _mask(**arguments: Any) -> Tensor:
    mask = eager_mask(**arguments | {"allow_is_bidirectional_skip": False})
    rule = MaskRule(arguments["mask_function"], arguments.get("local_size") or 0, mask.device)
    _current.get().masks.append((mask, rule, rule.mask_spec()))
    return mask


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    """A caller may give the `eager` function to check against, and the `mask_rule` that its own mask follows."""
    probe, eager, own_rule = _current.get(), kwargs.pop("eager", None), kwargs.pop("mask_rule", None)
    name = probe.names.get(id(module), type(module).__name__)
    eager = eager or own_code(module).__globals__.get("eager_attention_forward")
    if eager and attention_mask is None and query.shape[1] == key.shape[1] == probe.tokens != query.shape[2]:
        probe.within_tokens.add(name)
        return eager(module, query, key, value, attention_mask, **kwargs)
    made = (own_rule, own_rule.mask_spec()) if own_rule else _made_mask(probe, [attention_mask])
    if chooses := attention_mask is not None and not made:
        if not indexers.chooses_keys(module):
            raise UnsupportedModelError(f"{name} computes an attention mask of its own")
        made = _made_mask(probe, probe.inputs) or (MaskRule(causal_mask_function, 0, query.device), MaskSpec())
    rule, spec = made or (None, MaskSpec(causal=False))
    if key.shape[2] == probe.source_length and spec == MaskSpec(causal=False):
        spec = CROSS

    bias = kwargs.get("position_bias")
    biased_by = next((owner for each, owner in probe.biases if each is bias), None)
    biases = {"position_bias", "sinks"} if relative.has_relative_bias(module) and spec.causal else set()
    computed = biases | ({"indices", "block_indices"} if chooses else set())
    for keyword, given in kwargs.items():
        is_off = given is None or given is False or (keyword == "dropout" and not given)
        if not is_off and keyword not in _UNDERSTOOD | _HARMLESS | computed:
            raise UnsupportedModelError(f"{name} passes `{keyword}` to its attention function")
    if (
        bias is not None
        and not biases
        and (biased_by is not None or bias.any() if spec == CROSS else biased_by is None)
    ):
        raise UnsupportedModelError(f"{name} passes `position_bias` to its attention function")
    if eager is None:
        raise UnsupportedModelError(f"{name} has no `eager_attention_forward` to check against")
    if len(query) != 1 or (query.shape[2] != key.shape[2] and spec != CROSS and not chooses):
        raise UnsupportedModelError(f"{name} attends to something other than the tokens of its input")

    inputs, (expanded_key, expanded_value) = probe.expansion
    latent_inputs = inputs if expanded_key is key and expanded_value is value else None
    arguments = {keyword: given for keyword, given in kwargs.items() if keyword not in {"position_bias", *computed}}
    seen = SeenAttention(module, name, eager, query, key, value, arguments, rule, spec, latent_inputs, biased_by)
    seen.chooses, seen.has_token_biases = chooses, bool(biases)
    probe.attention.append(seen)
    return eager(module, query, key, value, attention_mask, **kwargs)


def _made_mask(probe: Probe, among: list[Any]) -> tuple[MaskRule, MaskSpec] | None:
    """What is known of the first of these that transformers made as a mask."""
    return next(((rule, spec) for mask, rule, spec in probe.masks for each in among if _is_same(mask, each)), None)


def _is_same(made: Tensor, given: Any) -> bool:
    return isinstance(given, Tensor) and made.is_set_to(given)


def _watch_inputs(original: Callable) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        _current.get().inputs = tree_leaves((args, kwargs))
        return original(self, *args, **kwargs)

    return forward


def _watch_expansion(original: Callable) -> Callable:
    def expand_kv(self: Any, *inputs: Tensor, **kwargs: Any) -> Any:
        result = original(self, *inputs, **kwargs)
        if (probe := _current.get(None)) and len(inputs) == len(result) == 2:
            probe.expansion = inputs, result
        return result

    return expand_kv


def _watch_bias(original: Callable) -> Callable:
    def compute_bias(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        bias = original(self, *args, **kwargs)
        if probe := _current.get(None):
            probe.biases.append((bias, self))
        return bias

    return compute_bias


def _watch_functions(original: Callable) -> Callable:
    def watched(name: str, function: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            kind = name, *(each.shape for each in args if isinstance(each, Tensor))
            if kind not in (seen := _current.get().functions):
                seen[kind] = SeenFunction(name, *tree_map_only(Tensor, Tensor.clone, (args, kwargs, result)))
            return result

        return call

    names = inspect.unwrap(original).__globals__
    return with_globals(original, {name: watched(name, names[name]) for name in mixers.FUNCTIONS.keys() & names})


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
