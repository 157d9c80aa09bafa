"""Reads a LoRA adapter as PEFT saves it."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.checkpoint.files import Checkpoint, read_json
from regraft.adapter.checkpoint.tensor_files import read_tensors
from regraft.errors import CheckpointError, UnsupportedModelError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# When PEFT saves the embeddings too, it writes the insides of the modules that it wraps, which repeat or go unused.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.[^.]+$")
TOKEN_ROWS = "trainable_tokens_delta"  # despite its name, it replaces the rows of `trainable_token_indices`
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.token_adapter)?(?P<nesting>(?:\.base_layer)*)\."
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
_NOT_SERVED = ("alora_invocation_tokens", "layer_replication")


@dataclass
class Part:
    key: str
    tensor: Tensor
    rows: Tensor | None = None  # where the tensor's rows go, if they are only some of a parameter's


@dataclass
class LoraFile:
    """A LoRA adapter's settings and tensors."""

    source: str
    config: dict[str, Any]
    # By module, and by parameter or else depth of nesting: PEFT wraps a module once for each parameter that it adapts.
    factors: dict[tuple[str, str], dict[str, Part]] = field(default_factory=dict)
    saved: dict[str, dict[str, Part]] = field(default_factory=dict)  # whole parameters, by module and name
    # Once `Names.fit` has renamed it: the names that the config knows. None where the factors are scaled already.
    origins: dict[str, str | None] = field(default_factory=dict)
    is_fitted: bool = False
    left_out: str | None = None  # a module that it changes and `Names.fit` has dropped, which only media pass through

    def scaling(self, name: str, rank: int) -> float:
        module, _, leaf = name.rpartition(".")
        known = self.origins.get(name, f"{self.origins[module]}.{leaf}" if module in self.origins else name)
        if known is None:
            return 1.0
        patterns = self.config.get("alpha_pattern") or {}
        spellings = (known, known.removesuffix(".weight"))  # a router was once a linear, and is now a parameter
        matching = (
            alpha for each in spellings for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", each)
        )
        return next(matching, self.config.get("lora_alpha", 8)) / (rank**0.5 if self.config.get("use_rslora") else rank)

    def require_shape(self, part: Part, *shape: int) -> None:
        if part.tensor.shape != shape:
            raise self.misfit(part, f"has the shape {list(part.tensor.shape)}, and the model needs {list(shape)}")

    def misfit(self, part: Part, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.source!r} does not fit this model: {part.key} {problem}. Load it with its base model."
        )


def read_adapter(files: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings and tensors of any PEFT adapter."""
    config, tensors = read_json(files.require(ADAPTER_CONFIG)), read_tensors(files.require(*ADAPTER_WEIGHTS))
    if not tensors:
        raise CheckpointError(f"The adapter {files.name!r} holds no tensors. Save it again.")
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise CheckpointError(
                f"In the adapter {files.name!r}, {key} holds NaN or infinity. Train or save it again."
            )
    return config, {key: tensor for key, tensor in tensors.items() if not _SPARE_COPY.search(key)}


def read_lora(
    path: str | os.PathLike, revision: str | None = None, token: str | bool | None = None, subfolder: str | None = None
) -> LoraFile:
    source = os.fspath(path)
    try:
        config, tensors = read_adapter(Checkpoint(path, revision, token, subfolder=subfolder))
    except CheckpointError as error:
        raise CheckpointError(f"Cannot read the adapter {source!r}. {error}") from error
    _refuse_variants(source, config)
    adapter = LoraFile(source, config)
    for key, tensor in tensors.items():
        part, match = Part(key, tensor), _KEY.fullmatch(key)
        if match is None:
            raise adapter.misfit(part, "names no module")
        if role := _PARTS.get(match["part"]):
            adapter.factors.setdefault((match["module"], match["nesting"]), {})[role] = part
        else:
            part.rows = _token_rows(adapter, match["module"], part) if match["part"] == TOKEN_ROWS else None
            adapter.saved.setdefault(match["module"], {})[match["part"]] = part
    for parts in adapter.factors.values():
        needed = {"down", "up", *(["magnitude"] if config.get("use_dora") else [])}
        if not needed <= parts.keys():
            key = next(iter(parts.values())).key
            raise CheckpointError(
                f"In the adapter {source!r}, a tensor that goes with {key} is missing. Save it again."
            )
    return adapter


def _token_rows(adapter: LoraFile, module: str, part: Part) -> Tensor:
    rows = adapter.config.get("trainable_token_indices")
    if isinstance(rows, dict):  # a tied head has the rows of its embedding
        rows = next((each for name, each in rows.items() if module.endswith(name)), next(iter(rows.values()), None))
    if not isinstance(rows, list) or len(rows) != len(part.tensor) or not all(type(row) is int for row in rows):
        raise CheckpointError(f"In the adapter {adapter.source!r}, {part.key} does not match trainable_token_indices.")
    return torch.tensor(rows)


def refuse_changed_inputs(config: Any) -> None:
    """`config` is one of PEFT's."""
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) or config.peft_type == "XLORA":
        raise UnsupportedModelError(
            f"PEFT's {type(config).__name__} changes the model's inputs, which the engine does not serve. "
            "Use the model's own generate."
        )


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
            "Pass the adapter itself to regraft.load, or load it with PEFT and give that model to regraft.wrap."
        )
