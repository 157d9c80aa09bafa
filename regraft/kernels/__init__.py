"""One signature per operation, and the backends that run them."""

import functools
import importlib

import torch

from regraft.errors import warn
from regraft.kernels.backend import Backend
from regraft.kernels.cpu import CpuBackend, levels
from regraft.kernels.reference import ReferenceBackend

BACKENDS = ("auto", "cpu", "triton", "torch")


def choose_backend(name: str, device: torch.device, quietly: bool = False) -> Backend:
    """With `quietly`, an automatic choice of the PyTorch kernels gives no warning."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {name!r}")
    if device.type == "mps":
        raise ValueError(
            "regraft cannot run on mps, which has no float64 and none of its kernels. "
            'Use device="cpu", or move the model there: the native kernels use all of a Mac\'s cores.'
        )
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"backend='cpu' cannot run a model that is on {device}; use backend='auto'")
    if name == "triton" or (name == "auto" and device.type == "cuda"):
        return _triton_backend(device, name == "triton", quietly)
    if name == "torch" or device.type != "cpu":
        return ReferenceBackend(device)
    if levels.available():
        return CpuBackend(levels.chosen())
    if name == "cpu":
        raise RuntimeError(f"backend='cpu' is not available. {levels.NOT_BUILT}")
    if not quietly:
        _warn_not_built()
    return ReferenceBackend(device)


def _triton_backend(device: torch.device, required: bool, quietly: bool) -> Backend:
    obstacle = _triton_obstacle(device)
    if obstacle is None:
        from regraft.kernels.triton import TritonBackend

        return TritonBackend(device)
    if required:
        raise RuntimeError(f"backend='triton' is not available: {obstacle}")
    if not quietly:
        _warn_without_triton(obstacle)
    return ReferenceBackend(device)


def _triton_obstacle(device: torch.device) -> str | None:
    try:
        library = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run `pip install triton`"
    if tuple(map(int, library.__version__.split(".")[:2])) < (3, 6):
        return f"Triton is at {library.__version__}, and 3.6 or later is needed"
    if library.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return (
            f"the model is on {device}; move it to a GPU, or set TRITON_INTERPRET=1 to interpret the kernels on a CPU"
        )
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return f"the kernels need an NVIDIA GPU from Ampere on, and this is {torch.cuda.get_device_name(device)}"
    return None


@functools.cache
def _warn_without_triton(obstacle: str) -> None:
    warn(f"regraft is using its slower PyTorch kernels: {obstacle}")


@functools.cache
def _warn_not_built() -> None:
    warn(f"regraft is using its slower PyTorch kernels. {levels.NOT_BUILT}")
