"""A processor's output, and which models read one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_PLACEHOLDER_FIELDS = [f"{medium}_token_{end}" for medium in ("image", "video", "audio") for end in ("id", "index")]


@dataclass(frozen=True, eq=False)
class InputRow:
    """One request of a processor's output. Only the model's own code knows which media go with which row."""

    batch: Mapping[str, Any]  # as `generate` takes it, with any padding; all its rows hold the same object
    row: int
    rows: int


def is_only_text(modalities: str | Collection[str]) -> bool:
    return ({modalities} if isinstance(modalities, str) else set(modalities)) == {"text"}


def reads_media(model: Any) -> bool:
    """Whether it takes more than a text to go on from: pictures, sound, or the input of an encoder."""
    has_parts = model.config.is_encoder_decoder or model.config.get_text_config(decoder=True) is not model.config
    return bool(model.can_generate() and (has_parts or not is_only_text(model.input_modalities)))


def main_inputs(model: Any) -> list[str]:
    """The inputs that can take the place of tokens. Some models declare none, or one that no processor gives."""
    return [model.main_input_name, "input_features", "input_values", "pixel_values"] if reads_media(model) else []


def writes_text(model: Any) -> bool:
    return bool(model.can_generate() and is_only_text(model.output_modalities))


def placeholders_of(model: Any) -> frozenset[int]:
    """The tokens that stand for a medium's features, as far as the config names them."""
    named = (getattr(model.config, field, None) for field in _PLACEHOLDER_FIELDS) if reads_media(model) else ()
    return frozenset(token for token in named if isinstance(token, int) and token >= 0)


def count_placeholders(ids: Tensor, placeholders: frozenset[int]) -> int:
    return sum(int((ids == token).sum()) for token in placeholders)
