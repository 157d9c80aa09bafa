"""Attention, split by heads."""

from typing import Any

from torch import nn

from regraft.adapter.sharding.plan import ShardPlan, can_cut
from regraft.parallel_linear.shards import dealt, summed

_USUAL = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
_COLUMNS, _ROWS = ("colwise", "unit_colwise"), ("rowwise", "unit_rowwise")
_OF_KEYS = ("k_proj", "v_proj")


def _value_dim(block: nn.Module) -> int | None:
    return next((size for name in ("v_head_dim", "head_dim", "head_size") if (size := getattr(block, name, 0))), None)


def _is_usual(block: Any) -> bool:
    """Four projections, and besides them only sinks and norms that all heads share."""
    if not hasattr(block, "num_key_value_groups") or not all(hasattr(block, name) for name in _USUAL):
        return False
    others = [(name, each) for name, each in block.named_parameters() if name.split(".")[0] not in (*_USUAL, "sinks")]
    return all("norm" in name and each.shape == (block.head_dim,) for name, each in others)


def split_attention(plan: ShardPlan, name: str, block: Any) -> bool:
    """By the model's plan, or for the usual layout without one. Returns whether the block is of this sort."""
    value_dim = _value_dim(block)
    if value_dim is None:
        return False
    styles = {key: plan.style(f"{name}.{key}") for key, child in block.named_children() if isinstance(child, nn.Linear)}
    if not any(styles.values()) and _is_usual(block):
        styles = dict(_USUAL)
    columns, rows = ([key for key, style in styles.items() if style in kinds] for kinds in (_COLUMNS, _ROWS))
    if not columns or not rows:
        return False
    if not all(can_cut(getattr(block, key)) for key in (*columns, *rows)):
        plan.left[type(block).__name__] = "its projections are not plain linears"
        return True
    heads = getattr(block, rows[-1]).in_features // value_dim
    key_heads = heads // getattr(block, "num_key_value_groups", 1)
    if not plan.divides(f"{heads} attention heads over {key_heads} KV heads", heads, key_heads):
        return True

    plan.check_later(name, block)
    for key in columns:
        linear, units = getattr(block, key), key_heads if key in _OF_KEYS else heads
        plan.by_outputs(f"{name}.{key}", linear, dealt(units, plan.ranks, linear.out_features // units))
    for key in rows:
        linear = getattr(block, key)
        plan.by_inputs(f"{name}.{key}", linear, dealt(linear.in_features, plan.ranks), summed)
    for key, parameter in block.named_parameters(recurse=False):
        if key == "sinks" or plan.style(name, key) in _COLUMNS:
            plan.cut(f"{name}.{key}", 0, dealt(len(parameter), plan.ranks))
    own, own_keys = heads // plan.ranks, max(key_heads // plan.ranks, 1)
    plan.resize(name, block, "num_heads num_attention_heads", heads, own)
    plan.resize(name, block, "num_key_value_heads num_kv_heads", key_heads, own_keys)
    plan.resize(name, block, "num_key_value_groups", heads // key_heads, own // own_keys)
    return True
