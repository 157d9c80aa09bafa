"""What a user can pass as `speculation`, besides "ngram"."""

import os
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Draft:
    """A smaller model with the same tokenizer proposes tokens: a Hub id, a folder or a live transformers model."""

    model: Any


@dataclass(frozen=True)
class Medusa:
    """Medusa heads propose tokens: a Hub id or a folder that holds `medusa_lm_head.safetensors` or `.pt`."""

    path: str | os.PathLike
