"""Reads the content parts that hold a medium, in transformers' format or OpenAI's."""

import re
from collections.abc import Mapping
from typing import Any

from regraft.text.media import BadMediumError, Base64, Picture, Sound

_TYPE = re.compile("(?:input_)?(image|audio|video)")
_TYPES = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio")
_SOURCES = {
    "image": ("image", "url", "path", "base64", "image_url"),
    "audio": ("audio", "url", "path", "base64", "audio_url", "input_audio"),
}
# OpenAI wraps a source in a dict, and so do `datasets` and the speech pipeline. Best first: `path` may be only a name.
_INNER_SOURCES = ("array", "raw", "bytes", "data", "url", "path")
_TEXT_TYPES = ("input_text", "output_text")


def kind_of(part: Any) -> str | None:
    """The medium that a part's type names: "image", "audio" or "video"."""
    match = _TYPE.match(str(part.get("type"))) if isinstance(part, Mapping) else None
    return match[1] if match else None


def as_plain_part(part: Any) -> Any:
    """A part that holds no medium, in the form that a processor takes."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {**part, "type": "text"} if isinstance(part, Mapping) and part.get("type") in _TEXT_TYPES else part


def read_medium(part: Mapping[str, Any], processor: Any) -> tuple[Picture | Sound, dict[str, Any]]:
    """The part's medium, and its other keys, which only a template could read. Nothing is opened yet."""
    kind, fields = str(kind_of(part)), _given(part)
    if kind == "video":
        raise BadMediumError(
            "is not something that chat takes; call engine.processor, and give that to engine.generate"
        )
    if fields.pop("type") not in _TYPES:
        raise BadMediumError(f"has the type {part['type']!r}; use {kind!r}")
    reader = _reader(kind, processor)
    keys = [key for key in _SOURCES[kind] if key in fields]
    if len(keys) != 1:
        has = f"has both {keys[0]!r} and {keys[1]!r}" if keys else "has no source"
        raise BadMediumError(f"{has}; give one of the keys {kind!r}, 'url', 'path' and 'base64'")
    key, source = keys[0], fields.pop(keys[0])
    if hasattr(source, "get_all_samples"):  # the decoder that `datasets` gives for an audio column
        source = {"array": source["array"], "sampling_rate": source["sampling_rate"]}
    if isinstance(source, Mapping) and (inner := [name for name in _INNER_SOURCES if name in _given(source)]):
        labels = (*inner, "format")  # a file's first bytes say what its format is
        fields |= {name: value for name, value in _given(source).items() if name not in labels}
        key, source = inner[0], source[inner[0]]
    if key in ("base64", "data") and isinstance(source, str):
        source = Base64(source)
    if fields.get("detail") == "auto":
        del fields["detail"]
    if kind == "image":
        return Picture(source), fields
    backend = getattr(processor, "audio_kwargs", {}).get("load_audio_backend", "auto")
    return Sound(source, reader.sampling_rate, fields.pop("sampling_rate", None), backend), fields


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table gives each part the keys of all parts, with None where it has none."""
    return {key: value for key, value in fields.items() if value is not None}


def _reader(kind: str, processor: Any) -> Any:
    names = ["image_processor"] if kind == "image" else ["audio_processor", "feature_extractor"]
    for reader in (getattr(processor, name, None) for name in names):
        if reader is not None and (kind == "image" or hasattr(reader, "sampling_rate")):
            return reader
    raise BadMediumError(f"is of no use to {type(processor).__name__}, which takes no {kind}; leave it out")
