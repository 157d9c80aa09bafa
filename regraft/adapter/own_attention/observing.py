"""Finds the modules that do their own attention, and learns the rule of each from a short text and from the longest."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft import torch_compat
from regraft.adapter import lengths
from regraft.adapter.check.comparison import noise
from regraft.adapter.own_attention import routing
from regraft.adapter.own_attention.hollow import Hollow, hollow_kernel
from regraft.adapter.own_attention.pairs import Pairs
from regraft.adapter.own_attention.products import LazyProducts
from regraft.adapter.own_attention.rule import Rule, fit, require_followed
from regraft.adapter.rewrite.twin import twin, widen
from regraft.errors import UnsupportedModelError, describe
from regraft.kernels.backend import Backend, recorder
from regraft.torch_compat import tree_leaves

_SHORT = 23  # tokens; no other axis is likely to have this size
_UNSTATED = 1 << 15  # tokens, for a model whose config states no greatest length
_DENSE_ELEMENTS = 1 << 26  # in the largest mask that the model may build in full

Run = Callable[[Any, Tensor], Any]  # a model's forward pass over some ids


class _Call(NamedTuple):
    name: str
    logits: Pairs
    group: int  # how many heads in a row have the same keys and values


@dataclass
class OwnAttention:
    """What has been learnt of a model."""

    routes: dict[str, routing.Route] = field(default_factory=dict)  # by a module's name
    # The modules whose hooks could change a rule unseen, or would miss the scores: any hooks, or those that run before.
    absorbed: set[str] = field(default_factory=set)
    given_masks: set[str] = field(default_factory=set)


class _Tally(TorchFunctionMode):
    """Counts a pass's operations, and the elements for each pair of tokens in its largest tensor of pairs."""

    calls = dense = 0

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result, self.calls = func(*args, **kwargs or {}), self.calls + 1
        if isinstance(result, Tensor) and result.shape[-2:] == (_SHORT, _SHORT) and not torch_compat.is_view(result):
            self.dense = max(self.dense, result.shape[:-2].numel())
        return result


def _watch(model: Any, run: Run, ids: Tensor, attend: Callable[..., Tensor], found: OwnAttention) -> None:
    """`attend` is given a module's name, and then what `Product.attend` is."""
    running, products = [""], LazyProducts(attend)
    listeners = [attend]  # emptied at the end: `attend` keeps Pairs, which lead back here, and the cycle holds tensors

    def unwatched(*args: Any) -> Tensor:
        with torch_compat.DisableTorchFunction():
            return listeners[0](*args)

    def before(name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        running.append(name)
        products.attend = functools.partial(unwatched, name)
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, Pairs) and each.product:
                found.absorbed.add(name)
            elif isinstance(each, Pairs) or (ids.is_meta and isinstance(each, Tensor) and _may_be_bias(each)):
                found.given_masks.add(name)

    def after(name: str, module: nn.Module, args: tuple, result: Any) -> None:
        running.pop()
        products.attend = functools.partial(unwatched, running[-1])
        if ids.is_meta and not any(isinstance(each, Tensor) and each.is_meta for each in tree_leaves(result)):
            found.absorbed.add(name)

    with contextlib.ExitStack() as hooks:
        hooks.callback(listeners.clear)
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(before, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(after, name)))
        with products:
            run(model, ids)


def _may_be_bias(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.ndim > 2


def _with_noise(module: nn.Module, args: tuple, result: Any) -> Any:
    """So that two heads have the same keys only if the code repeats them, whatever the weights."""
    return result + noise(*result.shape, device=result.device) if isinstance(result, Tensor) else result


def _group(keys: Tensor, values: Tensor) -> int:
    heads = keys.shape[1]
    sizes = (size for size in range(heads, 1, -1) if not heads % size)
    both = torch.cat([keys, values], -1)
    return next((size for size in sizes if torch.equal(both[:, ::size].repeat_interleave(size, 1), both)), 1)


def _short_calls(model: Any, run: Run, ids: Tensor, found: OwnAttention) -> list[_Call]:
    def attend(name: str, logits: Pairs, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        calls.append(_Call(name, logits, _group(keys, values)))
        return values

    calls: list[_Call] = []
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                hooks.enter_context(module.register_forward_hook(_with_noise))
        _watch(model, run, ids, attend, found)
    return calls


def _longest(model: Any, dense: int) -> int:
    length, most = lengths.trained_length(model), math.isqrt(_DENSE_ELEMENTS // dense) if dense else lengths.UNLIMITED
    if length >= lengths.UNLIMITED:
        return min(_UNSTATED, most)
    if length > most:
        raise UnsupportedModelError(f"it builds a mask in full, which is too large to check for its {length} positions")
    return length


def _is_same(first: Any, second: Any) -> bool:
    """Whether two layers' logits come from the same operations on the same numbers."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return not (first.is_meta or second.is_meta) and torch.equal(first, second)
    if not isinstance(first, Pairs):
        return bool(first == second)
    is_product = first.product and second.product and not first.args
    forms = [(each.shape, each.dtype, len(each.args), list(each.kwargs)) for each in (first, second)]
    operands = [(*each.args, *each.kwargs.values()) for each in (first, second)]
    same_function = is_product or first.function is second.function
    return bool(same_function) and forms[0] == forms[1] and all(map(_is_same, *operands))


def _learn(short: list[_Call], model: Any, run: Run, length: int, most_calls: int, found: OwnAttention) -> None:
    calls = iter(short)
    last: tuple[Pairs, Rule] | None = None

    def attend(name: str, logits: Pairs, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        nonlocal last
        call, known = next(calls, None), found.routes.get(name)  # a module may be called again, with the same rule
        if call is None or call.name != name or logits.shape[-1] != length:
            raise UnsupportedModelError(f"{name} attends in another way to a long text")
        try:
            if known or not (last and _is_same(last[0], logits)):
                last = logits, known.rule if known else fit(logits)
                require_followed(last[1], logits)
            require_followed(rule := last[1], call.logits)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{name} {error}") from None
        group = math.gcd(call.group, known.group if known else 0) if rule.by_key is None else 1
        found.routes[name] = routing.Route(rule, group, logits.factor)
        return values

    token = recorder.set(hollow_kernel)
    try:
        with Hollow(short[0].logits.device, most_calls):
            _watch(model, run, torch.empty(length, dtype=torch.long, device="meta"), attend, found)
    except (RuntimeError, IndexError) as error:
        raise UnsupportedModelError(f"its attention cannot be tried on {length} tokens ({describe(error)})") from error
    finally:
        recorder.reset(token)
    if left := next(calls, None):
        raise UnsupportedModelError(f"{left.name} attends in another way to a long text")


def observe(model: Any, backend: Backend, run: Run, ids: Tensor) -> OwnAttention | None:
    """None if no module has attention code of its own. Raises if one has, and the kernels cannot follow it."""
    # A pass may change a model: BigBird turns to full attention for good once it has met a short text.
    for_short, for_long = (widen(twin(model, routing.NAME), backend) for _ in range(2))
    found = OwnAttention()
    ids = ids.repeat(_SHORT)[: min(_SHORT, lengths.trained_length(model))]
    try:
        with _Tally() as tally:
            short = _short_calls(for_short, run, ids, found)
        # What the probe has refused in a call of the interface stays refused, but for ALiBi in a mask, as Falcon's.
        refused = (call for call in short if routing.calls_interface(model.get_submodule(call.name)))
        if not short or any(fit(call.logits).slopes is None for call in refused):
            return None
    except Exception:  # the model's code may fail in any way on Pairs
        return None
    _learn(short, for_long, run, _longest(model, tally.dense), 4 * tally.calls, found)
    found.given_masks |= found.routes.keys()
    return found
