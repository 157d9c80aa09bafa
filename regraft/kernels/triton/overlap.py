"""Lets a kernel start before the one in front of it has ended, on GPUs from Hopper on.

A decode step is hundreds of kernels of a few microseconds, and memory idles while each one starts and drains. A kernel
that is launched with `early_start` must call `take_turn` on every path, before it touches anything but weights.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from regraft.kernels.triton.common import INTERPRETED

LINE = tl.constexpr(64)  # elements of 16 bits in a line of the cache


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
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def fetch_ahead(starts, length, MOST: tl.constexpr, STEP: tl.constexpr):
    """Asks the L2 cache for the first elements of some rows. `starts` [rows, 1] points at each."""
    if not INTERPRETED and MOST > 0 and cuda_capability_geq(9, 0):
        lines = starts + tl.minimum(tl.arange(0, MOST // STEP) * STEP, length - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)
