"""One rank's part of a LoRA adapter. A low-rank product is sliced as its weight is, and shares its collective."""

import dataclasses

import torch

from regraft.adapter.lora import files
from regraft.adapter.lora.files import LoraFile
from regraft.adapter.sharding.shard import Shard
from regraft.errors import UnsupportedModelError
from regraft.layers.parallel import on_own_tokens
from regraft.parallel_linear.shards import Cut

Factors = dict[str, files.Part]


def slice_adapter(shard: Shard, adapter: LoraFile) -> LoraFile:
    adapter, cuts = shard.names.fit(adapter), shard.plan.cuts
    routed = tuple(f"{name}." for name, wraps in shard.plan.wraps.items() if on_own_tokens in wraps)
    for name in (*adapter.saved, *(name for name, _ in adapter.factors)):
        if f"{name}.".startswith(routed):
            raise _refusal(adapter, f"changes {name}, which expert_parallel deals out", "Leave expert_parallel out")
    saved = {
        name: {
            leaf: _take(adapter, each, cuts.get(f"{name}.{leaf if each.rows is None else 'weight'}"))
            for leaf, each in tensors.items()
        }
        for name, tensors in adapter.saved.items()
        if shard.holds(name)
    }
    factors = {
        key: _slice(shard, adapter, key[0], each) for key, each in adapter.factors.items() if shard.holds(key[0])
    }
    return dataclasses.replace(adapter, saved=saved, factors=factors)


def _refusal(adapter: LoraFile, cause: str, remedy: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"The adapter {adapter.source!r} {cause}. {remedy}, or merge it with PEFT first.")


def _take(adapter: LoraFile, stored: files.Part, cut: Cut | None) -> files.Part:
    if cut is None:
        return stored
    if stored.rows is not None and cut.dim == 0:
        if not all(0 <= row < cut.size for row in stored.rows.tolist()):
            raise adapter.misfit(stored, f"is for tokens beyond the model's {cut.size}")
        places, own = (cut.take(torch.arange(cut.size))[:, None] == stored.rows).nonzero().unbind(1)
        return files.Part(stored.key, stored.tensor[own], places)
    if stored.tensor.ndim <= cut.dim or stored.tensor.shape[cut.dim] != cut.size:
        raise adapter.misfit(stored, f"has the shape {list(stored.tensor.shape)}, and the model needs {cut.size} there")
    return files.Part(stored.key, cut.take(stored.tensor), stored.rows)


def _slice(shard: Shard, adapter: LoraFile, name: str, factors: Factors) -> Factors:
    """The change is `up @ down`: [columns, rank] and [rank, depth]."""
    cuts = shard.plan.cuts
    if cut := cuts.get(f"{name}.weight"):
        by_outputs = (cut.dim == 0) != ("lora_embedding" in factors["down"].key)  # a table is stored transposed
    elif down := cuts.get(f"{name}.down_proj"):
        by_outputs = factors["down"].tensor.shape[-1] == shard.hidden_size
        gate = cuts.get(f"{name}.gate_up_proj") or cuts[f"{name}.up_proj"]
        by_outputs = by_outputs and len(factors["up"].tensor) == gate.size
        cut = gate if by_outputs else down
    else:
        return factors
    if by_outputs:
        return {role: _take(adapter, each, None if role == "down" else cut.along(0)) for role, each in factors.items()}
    if "magnitude" in factors:
        raise _refusal(adapter, f"uses DoRA on {name}, whose rows are split over ranks", "Use pipeline_parallel")
    sliced = factors | {"down": _take(adapter, factors["down"], cut.along(1))}
    if (shift := factors.get("shift")) and cut.rank:  # a bias is added once
        sliced["shift"] = files.Part(shift.key, shift.tensor * 0)
    return sliced
