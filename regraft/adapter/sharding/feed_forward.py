"""MLPs and experts, split by their inner width, and experts dealt out whole.

How a fused gate is stored, and whether the activation treats channels apart, is found by running the module's code.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter import compat
from regraft.adapter.check.comparison import noise
from regraft.adapter.rewrite.twin import own_code, twin
from regraft.adapter.sharding.plan import ShardPlan, can_cut, kind_of, put, tensors_of
from regraft.layers.experts import weight_names
from regraft.layers.parallel import dispatched, on_own_tokens
from regraft.parallel_linear.shards import Cut, Shares, dealt, fused, summed

_CPU = torch.device("cpu")
_NARROW = 8  # the hidden width of a trial
_BOTTLENECK = 16  # an MLP that is this much narrower inside than outside is not worth a collective


def _layouts(inner: int, width: int, ranks: int) -> list[Shares]:
    """The ways in which `width` outputs can feed `inner` channels: one to one, as two halves, or in pairs."""
    shares = dealt(inner, ranks)
    return [shares] if width == inner else [fused(shares, shares), dealt(inner, ranks, 2)]


def _same(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-3, atol=1e-4)


def _stand_in(module: nn.Module, keep: Callable[[str], bool]) -> Any:
    """A twin in which the tensors that are to be kept are real, on the CPU, and all ones."""
    copy = twin(module)
    for name, tensor in tensors_of(copy).items():
        if keep(name):
            put(copy, name, torch.ones(tensor.shape, device=_CPU))
    return copy


def takes_one_input(module: nn.Module) -> bool:
    parameters = inspect.signature(own_code(module)).parameters.values()
    return sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) == 2


def _inner_activations(mlp: nn.Module, down: str, ups: list[str], cut: Cut | None) -> Tensor:
    """What reaches the down projection, with random weights or a slice of them."""
    trial, seen = _stand_in(mlp, lambda name: name.split(".")[0] not in (down, *ups)), []
    for seed, name in enumerate(ups, 1):
        linear, weight = getattr(trial, name), noise(getattr(mlp, name).out_features, _NARROW, device=_CPU, seed=seed)
        linear.weight, linear.bias = nn.Parameter(cut.take(weight) if cut else weight, False), None
    setattr(trial, down, last := nn.Identity())
    last.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    trial(noise(1, 3, _NARROW, device=_CPU))
    (inner,) = seen
    return inner


class MlpSplitter:
    def __init__(self, plan: ShardPlan) -> None:
        self._plan = plan
        self._found: dict[tuple, tuple[str, Shares] | None] = {}

    def __call__(self, name: str, mlp: Any) -> bool:
        """Returns whether the module has the shape of an MLP."""
        linears = {key: child for key, child in mlp.named_children() if isinstance(child, nn.Linear)}
        downs = [key for key in linears if self._is_down(key, linears)]
        if not downs or not all(map(can_cut, linears.values())) or not takes_one_input(mlp):
            return False
        if (kind := kind_of(mlp)) not in self._found:
            self._found[kind] = self._find(mlp, downs, linears)
        if (found := self._found[kind]) is None:
            self._plan.left[type(mlp).__name__] = "its channels depend on each other"
            return True
        down, shares = found
        for key, linear in linears.items():
            if key == down:
                self._plan.by_inputs(f"{name}.{key}", linear, dealt(linear.in_features, self._plan.ranks), summed)
            else:
                self._plan.by_outputs(f"{name}.{key}", linear, shares)
        return True

    def _is_down(self, down: str, linears: dict[str, Any]) -> bool:
        hidden, inner = linears[down].weight.shape
        shapes = {tuple(linear.weight.shape) for key, linear in linears.items() if key != down}
        wide_enough = inner >= self._plan.ranks and inner * _BOTTLENECK > hidden
        return wide_enough and shapes in ({(inner, hidden)}, {(2 * inner, hidden)})

    def _find(self, mlp: nn.Module, downs: list[str], linears: dict[str, Any]) -> tuple[str, Shares] | None:
        """All ranks try the last rank's slice, so that they come to the same result."""
        ranks = self._plan.ranks
        for down in reversed(downs):
            ups, inner = [key for key in linears if key != down], linears[down].in_features
            for shares in _layouts(inner, linears[ups[0]].out_features, ranks):
                try:
                    whole = _inner_activations(mlp, down, ups, None)
                    sliced = _inner_activations(mlp, down, ups, Cut(0, shares, ranks - 1))
                    if _same(sliced, Cut(-1, dealt(inner, ranks), ranks - 1).take(whole)):
                        return down, shares
                except Exception:  # its code may rely on the whole width in any way
                    continue
        return None


def _gate_layout(experts: Any, inner: int, ranks: int) -> Shares | None:
    trial = _stand_in(experts, lambda name: "." in name)
    activate, width = (compat.apply_gate(trial), 2 * inner) if experts.has_gate else (trial.act_fn, inner)
    x, own = noise(3, width, device=_CPU), Cut(1, dealt(inner, ranks), ranks - 1)
    for shares in _layouts(inner, width, ranks):
        try:
            if _same(activate(Cut(1, shares, ranks - 1).take(x)), own.take(activate(x.clone()))):
                return shares
        except Exception:  # as for an MLP
            continue
    return None


def split_experts(plan: ShardPlan, name: str, experts: Any) -> None:
    """Every rank gets a slice of each expert. The weighted sum is linear, so one reduction follows it."""
    (up, down), outputs = weight_names(experts), 2 if experts.is_transposed else 1
    inner = getattr(experts, down).shape[3 - outputs]
    if getattr(experts, "has_post_expert_norm", False):
        plan.left[type(experts).__name__] = "a norm follows each expert"
    elif inner < plan.ranks or (shares := _gate_layout(experts, inner, plan.ranks)) is None:
        plan.left[type(experts).__name__] = "its channels depend on each other"
    else:
        plan.cut(f"{name}.{up}", outputs, shares)
        plan.cut(f"{name}.{down}", 3 - outputs, dealt(inner, plan.ranks))
        if experts.has_bias:
            plan.cut(f"{name}.{up}_bias", 1, shares)
            plan.add_once(f"{name}.{down}_bias", getattr(experts, f"{down}_bias"))
        plan.wraps[name].append(summed)


def deal_experts(plan: ShardPlan, name: str, experts: Any, block: str) -> None:
    """`block` is the module that runs on a rank's own tokens: the experts and their router, or the experts alone."""
    count = len(experts.down_proj)
    if getattr(experts, "has_post_expert_norm", False):
        plan.left[type(experts).__name__] = "a norm follows each expert"
        return
    plan.limits[f"{count} experts"] = list(range(1, count + 1))
    for key in weight_names(experts):
        for leaf in (key, f"{key}_bias") if experts.has_bias else (key,):
            cut = plan.cut(f"{name}.{leaf}", 0, dealt(count, plan.ranks))
    plan.settings[name] |= {"num_experts": cut.width, "cut": cut}
    plan.wraps[name].append(dispatched)
    plan.wraps[block].append(on_own_tokens)
