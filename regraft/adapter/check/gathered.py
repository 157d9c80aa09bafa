"""Checks that a model's weights are whole and in memory. FSDP and DeepSpeed keep them so only while gathered."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from regraft import torch_compat
from regraft.adapter.changes.contents import has_memory, holds_its_elements
from regraft.errors import UnsupportedModelError
from regraft.torch_compat import modules_of, parameters_of


class ShardedError(UnsupportedModelError):
    """The model cannot run on the engine until its weights are gathered."""


def require_gathered(model: nn.Module) -> None:
    if reason := next(_reasons(model), None):
        raise ShardedError(f"{reason}. Gather the weights before this call.")


def _reasons(model: nn.Module) -> Iterator[str]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if _is_shard(tensor):
            yield f"The parameter {name} is sharded"
        elif has_memory(tensor) and tensor.layout is torch.strided and not holds_its_elements(tensor):
            yield f"The memory of {name} has been freed"
    # With `use_orig_params`, FSDP1's shards are plain vectors, and its outermost wrapper is not part of the model.
    for name, module in model.named_modules():
        is_unit = torch_compat.fsdp_module.name in modules_of(module)
        weight = parameters_of(module).get("weight") if isinstance(module, nn.Linear | nn.Embedding) else None
        if (is_unit and module.training_state.name != "SUMMON_FULL_PARAMS") or getattr(weight, "ndim", 2) == 1:
            yield f"The module {name} is sharded"


def _is_shard(tensor: Tensor) -> bool:
    """A DTensor, FSDP1's flat parameter, or what ZeRO-3 leaves of a parameter."""
    is_partitioned = hasattr(tensor, "ds_numel") and tensor.numel() < tensor.ds_numel
    return is_partitioned or hasattr(tensor, "placements") or hasattr(tensor, torch_compat.is_flat_parameter.name)
