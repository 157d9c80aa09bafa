"""transformers' `rope_parameters` from a GGUF file, which keeps some kinds of scaling as tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.checkpoint.gguf.settings import Settings

THETA = 10_000.0  # where a file has none
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(settings: Settings, head_dim: int, may_be_partial: bool = False) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", THETA)}
    width = settings.get("rope.dimension_count", head_dim)
    if may_be_partial:
        share = width / head_dim
        rope["partial_rotary_factor"] = share if int(share * head_dim) == width else math.nextafter(share, 1)
    elif width != head_dim:
        raise settings.refused("rope.dimension_count")
    settings.get("rope.scaling.finetuned")  # says only how the model was trained
    original = settings.get("rope.scaling.original_context_length") or settings["context_length"]
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1.0
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise settings.refused("rope.scaling.type")
    if kind == "yarn":
        return rope | _yarn(settings, factor) | {"original_max_position_embeddings": original}
    if kind == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    elif (long := settings.take_vector("rope_factors_long.weight")) is not None:
        short = settings.take_vector("rope_factors_short.weight")
        scale = settings.get("rope.scaling.attn_factor", 1.0)
        return rope | _by_frequency(settings, width, short, long, original) | {"attention_factor": scale}
    elif (divisors := settings.take_vector("rope_freqs.weight")) is not None:
        same = _by_frequency(settings, width, divisors, divisors, settings["context_length"])
        rope |= _llama3(divisors, rope["rope_theta"]) or same | {"attention_factor": 1.0}
    elif kind == "longrope":
        raise settings.file.unsupported("LongRoPE without its factors")
    settings.expect("rope.scaling.attn_factor", 1)
    return rope


def _yarn(settings: Settings, factor: float) -> dict[str, Any]:
    settings.expect("rope.scaling.yarn_ext_factor", 1, -1)
    keys = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}
    given = {name: settings.get(f"rope.scaling.yarn_{key}") for name, key in keys.items()}
    rope = {"rope_type": "yarn", "factor": factor} | {name: value for name, value in given.items() if value}
    if (more := settings.get("rope.scaling.attn_factor", 1)) != 1:
        rope["attention_factor"] = more * rope.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    # gpt-oss does not round the ends of its ramp, and its first files do not say so.
    return rope | {"truncate": settings.get("rope.scaling.yarn_truncate", settings.architecture != "gpt-oss")}


def _by_frequency(settings: Settings, width: int, short: Tensor | None, long: Tensor, original: int) -> dict[str, Any]:
    """LongRoPE is the one kind in transformers that takes a divisor for each frequency."""
    if short is None or {len(short), len(long)} != {width // 2} or not (torch.cat([short, long]) > 0).all():
        raise ValueError(f"its rope factors are not {width // 2} positive numbers")
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "factor": settings["context_length"] / original,
        "original_max_position_embeddings": original,
    }


def _llama3(divisors: Tensor, theta: float) -> dict[str, Any] | None:
    """Llama 3's own parameters, if they give these divisors. Its tables need no look at a request's length."""
    factor, (low, high, original) = divisors.max().item(), _LLAMA3.values()
    turns = original / (2 * math.pi) * theta ** -(torch.arange(len(divisors), device="cpu") / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    fits = torch.allclose(1 / ((1 - kept) / factor + kept), divisors, rtol=1e-5, atol=0)
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3} if fits else None
