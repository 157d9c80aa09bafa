"""The measure of the self-check."""

import torch
from torch import Tensor

from regraft.errors import UnsupportedModelError

EXACT = 1e-3  # float32 on both sides
ROUNDED = 2e-2  # one side rounds the inputs of its products to bfloat16
INTEGERS = 5e-2  # or to as few as 8 bits


class MismatchError(UnsupportedModelError):
    """A check found other numbers than it expected. With other weights, the same model may pass."""


def noise(*shape: int, device: torch.device, seed: int = 0) -> Tensor:
    """float32 values that bfloat16 holds exactly, drawn without touching the global generator."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    return values.bfloat16().float().to(device)


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float = EXACT) -> float:
    """Returns the greatest error, as a share of the greatest value."""
    if actual.shape != expected.shape:
        raise UnsupportedModelError(f"{what} gives the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    error = ((actual - expected).abs().max() / expected.abs().max().clamp_min(1e-30)).item()
    if not error <= tolerance:
        raise MismatchError(f"{what} differs from the model's own by {error:.2g} of its size")
    return error
