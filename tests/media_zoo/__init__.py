"""Tiny random-weight models that read an image, a sound or a source text, and requests for them.

`python -m tests.media_zoo [model_type ...]` says which of them stock `generate` runs correctly.
"""

from .checks import measure, uncached_logprobs
from .core import CORE_TYPES, END, PLACEHOLDER, START, VIDEO, VOCAB
from .inputs import batched, sample_inputs, sample_video
from .media import VIDEO_TYPES
from .models import EXCLUDED, MODEL_TYPES, tiny_model

__all__ = [
    "CORE_TYPES",
    "END",
    "EXCLUDED",
    "MODEL_TYPES",
    "PLACEHOLDER",
    "START",
    "VIDEO",
    "VIDEO_TYPES",
    "VOCAB",
    "batched",
    "measure",
    "sample_inputs",
    "sample_video",
    "tiny_model",
    "uncached_logprobs",
]
