"""Where the names in a file go in a model, by transformers' key conversions."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

ONE_FOR_EACH_HEAD = re.compile(r"\b(enorm|embed_norm|mtp_emb_norm|pre_fc_norm_embedding)\.")
_LAYER = re.compile(r"^model\.(?:language_model\.)?layers\.(\d+)\.")


class _Renaming:
    """What transformers' `WeightRenaming` does for one known key, without compiling a pattern for it."""

    def __init__(self, name: str) -> None:
        self.target_patterns, self.layer_targets = [name], {name: set[str]()}
        self._reads: list[Callable[[], Tensor]] = []

    def add_tensor(self, name: str, key: str, pattern: str, read: Callable[[], Tensor]) -> None:
        self.layer_targets[name].add(key)
        self._reads.append(read)

    def convert(self, name: str, **context: Any) -> dict[str, Tensor]:
        first, self._reads = self._reads[0], []
        return {name: first()}


class Keys:
    """The conversions of one model, which is not kept. `shapes` are those of its state dict.

    `transforms` take the place of those that transformers has for the model.
    """

    def __init__(self, model: Any, transforms: list | None = None) -> None:
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict(keep_vars=True).items()}
        self.prefix: str = model.base_model_prefix
        self.transforms = get_model_conversion_mapping(model) if transforms is None else transforms
        self._renamings = [each for each in self.transforms if isinstance(each, core.WeightRenaming)]
        self._converters = [each for each in self.transforms if isinstance(each, core.WeightConverter)]
        self.converter_of = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._found: dict[str, tuple[str, str | None]] = {}

    def target(self, key: str) -> tuple[str, str | None]:
        """The key's new name, which the model may not have, and the pattern of the converter that it goes through."""
        if key not in self._found:
            name, pattern = core.rename_source_key(key, self._renamings, self._converters, self.prefix, self.shapes)
            self._found[key] = (key, None) if name not in self.shapes and key in self.shapes else (name, pattern)
        return self._found[key]

    def add(self, name: str, shape: torch.Size) -> None:
        """For a parameter that the model has been given since."""
        self.shapes[name] = shape
        self._found = {key: found for key, found in self._found.items() if found[0] in self.shapes}

    def filled_by(self, key: str) -> set[str]:
        """The tensors of the model that the key goes into. A converter may split it into several."""
        name, pattern = self.target(key)
        parts = self.converter_of[pattern].target_patterns if pattern else [name]
        return {name.replace(parts[0], part) for part in parts} if name in self.shapes else set()

    def add_to(self, jobs: dict[str, Any], key: str, read: Callable[[], Tensor]) -> None:
        """Add a key to the conversion of its target. `read` gives the tensor when the conversion runs."""
        name, pattern = self.target(key)
        if name not in jobs:
            jobs[name] = copy.deepcopy(self.converter_of[pattern]) if pattern else _Renaming(name)
        jobs[name].add_tensor(name, key, pattern or key, read)


def listed(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, for a message."""
    names = sorted(names, key=core.dot_natural_key)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def is_inside(name: str, modules: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def poolers_of(model: Any) -> list[str]:
    """The poolers that nothing reads: a bare encoder's own, and those of the encoders in a model that generates."""
    if not model.can_generate():
        return ["pooler"] if model.base_model is model else []
    inner = ((name, each) for name, each in model.named_modules() if name and isinstance(each, PreTrainedModel))
    return [f"{name}.pooler" for name, each in inner if may_lack_pooler(each)]


def may_lack_pooler(model: Any) -> bool:
    return "add_pooling_layer" in inspect.signature(type(model).__init__).parameters


def towers_of(model: Any) -> list[str]:
    """The modules of a multimodal model that text does not pass through: other encoders, and their projectors."""
    if model.config.is_encoder_decoder or model.config.get_text_config(decoder=True) is model.config:
        return []
    text = {id(model.get_input_embeddings()), id(model.get_output_embeddings())}

    def search(owner: nn.Module, path: str) -> Iterable[str]:
        for name, child in owner.named_children():
            if not any(id(each) in text for each in child.modules()):
                # A table beside the language model may embed some of its tokens, as Gemma 3n's do.
                if isinstance(child, PreTrainedModel) or not any(hasattr(m, "num_embeddings") for m in child.modules()):
                    yield path + name
            elif isinstance(child, PreTrainedModel) and child.config.get_text_config(decoder=True) is not child.config:
                yield from search(child, f"{path}{name}.")

    # Only beside a language model of its own: otherwise the layers themselves are the siblings of the embedding.
    inner = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each.config is not model.config]
    has_language_model = any(id(part) in text for each in inner for part in each.modules())
    return list(search(model, "")) if has_language_model else []


def in_head_layers(keys: Collection[str], config: Any) -> set[str]:
    """Those of prediction heads that are stored as layers after the model's last."""
    layers = {key: int(found[1]) for key in keys if (found := _LAYER.match(key))}
    heads = {layer for key, layer in layers.items() if ONE_FOR_EACH_HEAD.search(key)}
    return {
        key for key, layer in layers.items() if layer in heads and layer >= config.get_text_config().num_hidden_layers
    }
