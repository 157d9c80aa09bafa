"""Mamba-1 mixers split by channel, and Mamba-2 mixers by head. Their state follows, since a probe learns its shape."""

from typing import Any

from torch import nn

from regraft.adapter.rewrite.twin import names_used
from regraft.adapter.sharding.plan import ShardPlan, can_cut
from regraft.layers.parallel import normed_across_ranks
from regraft.parallel_linear.shards import Shares, dealt, fused, summed
from regraft.torch_compat import buffers_of


def split_mixer(plan: ShardPlan, name: str, mixer: Any) -> bool:
    """Returns whether the module is a Mamba mixer."""
    scans = names_used(mixer)
    if "mamba_scan_forward" in scans:
        split, linears = _by_channel, ("in_proj", "x_proj", "dt_proj", "out_proj")
    elif "mamba2_scan_forward" in scans:
        split, linears = _by_head, ("in_proj", "out_proj")  # type: ignore[assignment]
    else:
        return False
    if all(can_cut(getattr(mixer, key, None)) for key in linears) and can_cut(mixer.conv1d, nn.Conv1d):
        split(plan, name, mixer)
    else:
        plan.left[type(mixer).__name__] = "its projections are not those of Mamba"
    return True


def _convolution(plan: ShardPlan, name: str, conv: nn.Conv1d, shares: Shares) -> int:
    for key, _ in conv.named_parameters():
        width = plan.cut(f"{name}.conv1d.{key}", 0, shares).width
    plan.resize(f"{name}.conv1d", conv, "in_channels out_channels groups", conv.groups, width)
    return width


def _by_channel(plan: ShardPlan, name: str, mixer: Any) -> None:
    inner = mixer.out_proj.in_features
    channels = dealt(inner, plan.ranks)
    plan.check_later(name, mixer)
    plan.by_outputs(f"{name}.in_proj", mixer.in_proj, fused(channels, channels))
    plan.resize(name, mixer, "intermediate_size", inner, _convolution(plan, name, mixer.conv1d, channels))
    plan.by_inputs(f"{name}.x_proj", mixer.x_proj, channels, summed)
    plan.by_outputs(f"{name}.dt_proj", mixer.dt_proj, channels)
    for key in ("A_log", "D"):
        plan.cut(f"{name}.{key}", 0, channels)
    plan.by_inputs(f"{name}.out_proj", mixer.out_proj, channels, summed)


def _by_head(plan: ShardPlan, name: str, mixer: Any) -> None:
    count, groups, inner, ranks = mixer.num_heads, mixer.n_groups, mixer.out_proj.in_features, plan.ranks
    if not plan.divides(f"{count} Mamba heads in {groups} groups", count, groups):
        return
    heads, channels, states = dealt(count, ranks), dealt(inner, ranks), dealt(groups, ranks, mixer.ssm_state_size)
    projected = fused(channels, channels, states, states, heads)  # gate, x, B, C and the time step
    plan.check_later(name, mixer)
    plan.by_outputs(f"{name}.in_proj", mixer.in_proj, projected)
    if "mup_vector" in buffers_of(mixer):  # Falcon-H1 scales each of these outputs
        plan.cut(f"{name}.mup_vector", -1, projected)
    width = _convolution(plan, name, mixer.conv1d, fused(channels, states, states))
    for key in ("dt_bias", "A_log", "D"):
        plan.cut(f"{name}.{key}", 0, heads)
    plan.by_inputs(f"{name}.out_proj", mixer.out_proj, channels, summed)
    own = {"num_heads": count // ranks, "n_groups": max(groups // ranks, 1), "intermediate_size": inner // ranks}
    plan.settings[name] |= own | {"conv_dim": width}

    if (norm := getattr(mixer, "norm", None)) is not None:
        plan.cut(f"{name}.norm.weight", 0, channels)
        norm_groups = inner // norm.group_size if hasattr(norm, "group_size") else getattr(norm, "n_groups", 1)
        if norm_groups % ranks == 0:
            plan.resize(f"{name}.norm", norm, "n_groups", norm_groups, norm_groups // ranks)
        else:
            plan.settings[f"{name}.norm"]["whole_groups"] = norm_groups
            plan.wraps[f"{name}.norm"].append(normed_across_ranks)
