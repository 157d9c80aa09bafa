"""Reads a LoRA adapter as PEFT saves it."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from regraft.errors import CheckpointError, UnsupportedModelError, describe

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<nesting>(?:\.base_layer)*)\."
    r"(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?|[^.]+)"
)
_PARTS = {
    "lora_A.weight": "down",
    "lora_embedding_A": "down",
    "lora_B.weight": "up",
    "lora_embedding_B": "up",
    "lora_B.bias": "shift",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_SERVED = {"use_dora", "use_rslora", "eva_config", "megatron_config"}  # of the settings that select a variant
_NOT_SERVED = ("alora_invocation_tokens", "layer_replication", "trainable_token_indices")


@dataclass
class Part:
    key: str
    tensor: Tensor


@dataclass
class LoraFile:
    source: str
    config: dict[str, Any]
    # By module and depth of nesting: PEFT wraps a module once for each of its parameters that it adapts.
    factors: dict[tuple[str, str], dict[str, Part]] = field(default_factory=dict)
    saved: dict[str, dict[str, Part]] = field(default_factory=dict)  # whole parameters, by module and name

    def scaling(self, name: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", name))
        return next(matching, self.config.get("lora_alpha", 8)) / (rank**0.5 if self.config.get("use_rslora") else rank)

    def misfit(self, part: Part, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.source!r} does not fit this model: {part.key} {problem}. Load it with its base model."
        )


def read_lora(path: str | os.PathLike) -> LoraFile:
    source = os.fspath(path)
    try:
        config = json.loads(Path(_find(source, _CONFIG)).read_text("utf-8-sig"))
        weights = _find(source, *_WEIGHTS)
        tensors = (
            load_file(weights) if weights.endswith(".safetensors") else torch.load(weights, "cpu", weights_only=True)
        )
    except Exception as error:
        raise CheckpointError(
            f"Cannot read the adapter {source!r} ({describe(error)}). Give a folder or Hub id that PEFT saved."
        ) from error
    _refuse_variants(source, config)
    adapter = LoraFile(source, config)
    for key, tensor in tensors.items():
        part, match = Part(key, tensor.clone()), _KEY.fullmatch(key)  # a copy, as the file may be saved over
        if match is None:
            raise adapter.misfit(part, "names no module")
        if not tensor.isfinite().all():
            raise CheckpointError(f"In the adapter {source!r}, {key} holds NaN or infinity. Train or save it again.")
        if role := _PARTS.get(match["part"]):
            adapter.factors.setdefault((match["module"], match["nesting"]), {})[role] = part
        else:
            adapter.saved.setdefault(match["module"], {})[match["part"]] = part
    if not tensors:
        raise CheckpointError(f"The adapter {source!r} holds no tensors. Save it again.")
    for parts in adapter.factors.values():
        needed = {"down", "up", *(["magnitude"] if config.get("use_dora") else [])}
        if not needed <= parts.keys():
            key = next(iter(parts.values())).key
            raise CheckpointError(
                f"In the adapter {source!r}, a tensor that goes with {key} is missing. Save it again."
            )
    return adapter


def _find(source: str, *names: str) -> str:
    for name in names:
        if found := cached_file(source, name, _raise_exceptions_for_missing_entries=False):
            return found
    raise FileNotFoundError(f"it has no {names[0]}")


def _refuse_variants(source: str, config: dict[str, Any]) -> None:
    variants = [name for name in config if name.startswith("use_") or name.endswith("_config")]
    found = [name for name in (*variants, *_NOT_SERVED) if config.get(name) and name not in _SERVED]
    if config.get("peft_type", "LORA") != "LORA":
        found = [f"peft_type={config['peft_type']!r}"]
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start not in ("gaussian", "eva", "orthogonal"):  # the others change the base model
        found.append(f"init_lora_weights={start!r}")
    if found:
        raise UnsupportedModelError(
            f"The adapter {source!r} uses {found[0]}, which load_adapter does not serve. "
            "Load it with PEFT, and give that model to regraft.wrap."
        )
