"""One signature per operation, and the backends that run them."""

import functools
import warnings

import torch

from regraft.kernels.backend import Backend
from regraft.kernels.cpu import CpuBackend, levels
from regraft.kernels.reference import ReferenceBackend

BACKENDS = ("auto", "cpu", "torch")


def choose_backend(name: str, device: torch.device) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {name!r}")
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"backend='cpu' cannot run a model that is on {device}; use backend='auto'")
    if name == "torch" or device.type != "cpu":
        return ReferenceBackend(device)
    if levels.available():
        return CpuBackend(levels.chosen())
    if name == "cpu":
        raise RuntimeError(f"backend='cpu' is not available. {levels.NOT_BUILT}")
    _warn_not_built()
    return ReferenceBackend(device)


@functools.cache
def _warn_not_built() -> None:
    warnings.warn(f"regraft is using its slower PyTorch kernels. {levels.NOT_BUILT}", stacklevel=5)
