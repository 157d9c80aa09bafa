"""Reads how a sentence-transformers checkpoint makes one vector of a text."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from regraft.adapter.checkpoint.files import Checkpoint, read_json
from regraft.adapter.checkpoint.tensor_files import read_tensors, reading
from regraft.errors import CheckpointError, UnsupportedModelError

# In the order in which sentence-transformers joins them.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")  # in the settings' name
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Settings that are followed only if they have these values, or none.
_BODY_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "modality_config": _TEXT_ONLY,
    "module_output_name": "token_embeddings",
}
_VECTOR_DEFAULTS = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_NO_EFFECT = ("unpad_inputs", "query_length", "document_length")  # on `encode` with no task


@dataclass(frozen=True)
class SentenceRecipe:
    """What `SentenceTransformer.encode` does before and after the model."""

    max_seq_length: int | None
    do_lower_case: bool
    prompts: Mapping[str, str | None]
    default_prompt_name: str | None
    modes: tuple[str, ...]
    include_prompt: bool
    stages: tuple[Callable[[Tensor], Tensor], ...]  # on pooled vectors
    truncate_dim: int | None

    def pool(self, states: Tensor, prompt_length: int) -> Tensor:
        """[tokens, hidden] -> [modes * hidden]. The first `prompt_length` tokens are the checkpoint's prompt."""
        start = 0 if self.include_prompt else prompt_length
        return torch.cat([_pooled(mode, states[start:], start) for mode in self.modes])

    def finish(self, vectors: Tensor, normalize: bool | None) -> Tensor:
        """`normalize` adds a last Normalize, or if false leaves the checkpoint's out."""
        is_left_out = normalize is False and self.stages[-1:] == (_normalized,)
        for stage in self.stages[:-1] if is_left_out else self.stages:
            vectors = stage(vectors)
        vectors = vectors[:, : self.truncate_dim]
        return _normalized(vectors) if normalize else vectors


def _normalized(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1)


def _pooled(mode: str, states: Tensor, start: int) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return states[0 if mode == "cls" else -1]
    if mode == "max":
        return states.amax(0)
    if mode == "weightedmean":
        weights = torch.arange(start + 1, start + len(states) + 1, device=states.device)[:, None]
        return (states * weights).sum(0) / weights.sum()
    return states.sum(0) / (len(states) if mode == "mean" else len(states) ** 0.5)


def read_recipe(checkpoint: Checkpoint) -> SentenceRecipe | None:
    """None if the checkpoint is not one of sentence-transformers'."""
    if (listing := checkpoint.find("modules.json")) is None:
        return None
    files = _Files(checkpoint)
    with reading(listing):
        modules = [(_kind(each["type"]), str(each["path"])) for each in json.loads(listing.read_bytes())]
    model = files.settings("config_sentence_transformers.json", required=False)
    if (kind := model.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise files.refusal(f"its model_type is {kind}")
    for place, (kind, _) in enumerate(modules):
        if kind not in ([("Transformer",), ("Pooling",)][place] if place < 2 else ("Dense", "Normalize", "Dropout")):
            raise files.refusal(f"module {place} of its modules.json is a {kind}")
    if len(modules) < 2:
        raise files.refusal("its modules.json has no Pooling")
    if modules[0][1] not in ("", "."):
        raise files.refusal(f"its Transformer is in the folder {modules[0][1]}")
    body, (modes, include_prompt) = files.body(), files.pooling(modules[1][1])
    stages = [files.dense(path) if x == "Dense" else files.normalize(path) for x, path in modules[2:] if x != "Dropout"]
    prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(each, str | None) for each in prompts.values()):
        raise files.damage("prompts", prompts)
    if default is not None and default not in [*prompts]:
        raise files.damage("default_prompt_name", default)
    length, width = files.count(body, "max_seq_length"), files.count(model, "truncate_dim")
    lower = bool(body.get("do_lower_case"))
    return SentenceRecipe(length, lower, prompts, default, modes, include_prompt, tuple(stages), width)


def _kind(reference: str) -> str:
    """The library's own classes have moved between its packages. Any other class keeps its whole name."""
    return reference.rpartition(".")[2] if reference.startswith("sentence_transformers.") else reference


class _Files:
    """The settings and weights of each module."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def refusal(self, what: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"embed cannot follow the sentence-transformers files of {self._checkpoint.name!r}: {what}. "
            "Give a pooling, or load it with SentenceTransformer and give that to regraft.patch."
        )

    def damage(self, name: str, value: Any) -> CheckpointError:
        return CheckpointError(f"The sentence-transformers files of {self._checkpoint.name!r} have {name}={value!r}.")

    def count(self, settings: Mapping[str, Any], name: str) -> int | None:
        if (value := settings.get(name)) is not None and (type(value) is not int or value < 1):
            raise self.damage(name, value)
        return value

    def settings(self, name: str, folder: str = "", required: bool = True) -> dict[str, Any]:
        path = (self._checkpoint.require if required else self._checkpoint.find)(self._inside(folder, name))
        return read_json(path) if path else {}

    def body(self) -> dict[str, Any]:
        found = (self.settings(f"sentence_{family}_config.json", required=False) for family in _FAMILIES)
        settings = next(filter(None, found), {})
        self._require_known("Transformer", settings, ("max_seq_length", "do_lower_case", *_NO_EFFECT), _BODY_DEFAULTS)
        return settings

    def pooling(self, folder: str) -> tuple[tuple[str, ...], bool]:
        settings = self.settings("config.json", folder)
        known = ("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *_MODE_FLAGS)
        self._require_known("Pooling", settings, known, {})
        modes = settings.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if settings.get(flag)]
        modes = (modes or ["mean"]) if isinstance(modes, list) else [modes]
        if unknown := [mode for mode in modes if mode not in _MODE_FLAGS.values()]:
            raise self.refusal(f"its Pooling has the mode {unknown[0]!r}")
        return tuple(modes), bool(settings.get("include_prompt", True))

    def normalize(self, folder: str) -> Callable[[Tensor], Tensor]:
        self._require_known("Normalize", self.settings("config.json", folder, required=False), (), _VECTOR_DEFAULTS)
        return _normalized

    def dense(self, folder: str) -> Callable[[Tensor], Tensor]:
        settings = self.settings("config.json", folder)
        known = ("in_features", "out_features", "bias", "activation_function", "use_residual")
        self._require_known("Dense", settings, known, _VECTOR_DEFAULTS)
        activation = self._activation(str(settings.get("activation_function", "torch.nn.Tanh")))
        path = self._checkpoint.require(*(self._inside(folder, x) for x in ("model.safetensors", "pytorch_model.bin")))
        tensors = {name: tensor.float() for name, tensor in read_tensors(path).items()}
        with reading(path):
            weight, bias = tensors["linear.weight"], tensors["linear.bias"] if settings.get("bias", True) else None
            (rows, width), has_residual = weight.shape, settings.get("use_residual")
            residual = tensors["residual.weight"] if has_residual and rows != width else None

        def dense(vectors: Tensor) -> Tensor:
            if vectors.shape[1] != width:
                raise CheckpointError(f"{path} is for vectors of {width} numbers, and these have {vectors.shape[1]}.")
            out = activation(functional.linear(vectors, weight.to(vectors), None if bias is None else bias.to(vectors)))
            if not has_residual:
                return out
            return out + (vectors if residual is None else functional.linear(vectors, residual.to(vectors)))

        return dense

    def _activation(self, reference: str) -> nn.Module:
        """Only PyTorch's own, with no weights: nothing that a checkpoint names is imported."""
        name = reference.rpartition(".")[2]
        if reference.startswith("torch.nn.") and name in (*nn.modules.activation.__all__, "Identity"):
            try:
                if not (activation := getattr(nn, name)().eval()).state_dict():
                    return activation
            except TypeError:  # it needs arguments
                pass
        raise self.refusal(f"its Dense has the activation_function {reference}")

    def _require_known(self, module: str, settings: dict[str, Any], known: tuple, defaults: dict[str, Any]) -> None:
        for name, value in settings.items():
            if name not in known and value not in (None, {}, defaults.get(name)):
                raise self.refusal(f"its {module} sets {name} to {value!r}")

    def _inside(self, folder: str, name: str) -> str:
        if (path := PurePosixPath(folder, name)).is_absolute() or ".." in path.parts:
            raise self.damage("path", folder)
        return str(path)
