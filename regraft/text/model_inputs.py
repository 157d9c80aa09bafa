"""Reads a processor's output into tensors, and finds the rows that no model should be given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_NUMBERS = 1 << 28  # in the media of one request
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "decoder_input_ids")


class BadInputsError(Exception):
    """Its message is the cause, for all rows."""


def as_batch(given: Mapping[str, Any]) -> dict[str, Any]:
    """With arrays and lists of numbers as tensors, and a first axis on the tokens of a lone request."""
    batch = {name: _as_tensor(name, value) for name, value in given.items() if value is not None}
    lone = {name: x[None] for name in _PER_TOKEN if isinstance(x := batch.get(name), Tensor) and x.ndim == 1}
    return batch | lone


def _as_tensor(name: str, value: Any) -> Any:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(value, Tensor) or not isinstance(first, np.ndarray | np.number | int | float) or np.isscalar(value):
        return value
    try:
        tensor = torch.tensor(np.asarray(value))
    except (TypeError, ValueError):
        raise BadInputsError(
            f'its {name} is not one array; call the processor with padding=True and return_tensors="pt"'
        ) from None
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def faults(batch: Mapping[str, Any], rows: int) -> dict[int, str]:
    """The cause for each bad row. A tensor that has no part for each row counts against all."""
    media = {name: x for name, x in batch.items() if isinstance(x, Tensor) and x.is_floating_point()}
    if (numbers := sum(map(Tensor.numel, media.values())) // rows) > MAX_NUMBERS:
        cause = f"its media hold {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}; give fewer or smaller ones"
        return dict.fromkeys(range(rows), cause)
    found: dict[int, str] = {}
    for name, tensor in media.items():
        parts = tensor if tensor.shape[:1] == (rows,) else tensor.expand(rows, *tensor.shape)
        if not tensor.isfinite().all():
            cause = f"its {name} holds NaN or infinity; check the medium that it was made from"
            found |= {row: cause for row, part in enumerate(parts) if not part.isfinite().all()}
    return found
