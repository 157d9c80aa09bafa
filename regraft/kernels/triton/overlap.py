"""Lets a kernel start before the one in front of it has ended, on GPUs from Hopper on.

A decode step is hundreds of kernels of a few microseconds, and memory idles while each one starts and drains. A kernel
that is launched with `early_start` must call `take_turn` on every path, before it touches anything but weights.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from regraft.kernels.triton.common import INTERPRETED


@functools.cache
def _can_overlap(device: torch.device) -> bool:
    return not INTERPRETED and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def early_start(tensor: Tensor) -> dict[str, bool]:
    """The options of a launch on this tensor's device."""
    return {"launch_pdl": True} if _can_overlap(tensor.device) else {}


@triton.jit
def take_turn():
    """Lets the next kernel start, and waits until all earlier ones have ended."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
