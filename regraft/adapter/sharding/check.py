"""The self-check of a split: a block that runs on all ranks, against its own code on the tensors put back together."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter.check.comparison import require_close
from regraft.adapter.rewrite.twin import twin, widen
from regraft.adapter.sharding.plan import ShardPlan, put, tensors_of
from regraft.parallel_linear.shards import Collectives
from regraft.torch_compat import tree_leaves, tree_map_only


def check_blocks(
    plan: ShardPlan, model: Any, run: Callable[[Any], Tensor], collectives: Collectives, tolerance: float
) -> float:
    """`model` is connected, and `run` is its forward pass. Only one whole block is in memory at a time."""
    seen: dict[str, tuple[Any, Any]] = {}
    inputs: dict[str, Any] = {}
    trial = widen(twin(model, "eager"), collectives.backend)

    def watch(name: str, block: nn.Module) -> None:
        def before(module: nn.Module, args: tuple, kwargs: dict) -> None:
            inputs[name] = tree_map_only(Tensor, Tensor.clone, (args, kwargs))

        def after(module: nn.Module, args: tuple, output: Any) -> None:
            seen.setdefault(name, (inputs[name], tree_leaves(output)[0].clone()))

        block.register_forward_pre_hook(before, with_kwargs=True)
        block.register_forward_hook(after)

    for name in plan.wholes:
        watch(name, trial.get_submodule(name))
    run(trial)
    errors = [0.0]
    for name, ((args, kwargs), actual) in seen.items():
        if _borrows_keys(plan.wholes[name], [*args, *kwargs.values()]):
            continue
        whole, own = twin(plan.wholes[name]), tensors_of(model.get_submodule(name))
        for key in tensors_of(whole):
            tensor, cut = own[key].detach().clone(), plan.cuts.get(f"{name}.{key}")  # the clone is unpacked
            put(whole, key, cut.put_together(tensor, collectives.group) if cut else tensor)
        with torch.no_grad():
            expected = tree_leaves(widen(whole, collectives.backend)(*args, **kwargs))[0]
        errors.append(require_close(f"{name}, split over {plan.ranks} ranks,", actual, expected, tolerance))
    return max(errors)


def _borrows_keys(block: nn.Module, arguments: list[Any]) -> bool:
    """A layer that is handed another's keys gets only this rank's heads of them, which a whole block cannot use."""
    shares = any(isinstance(each, Mapping) and each for each in arguments)
    return shares and (getattr(block, "k_proj", None) is None or getattr(block, "is_kv_shared_layer", False))
