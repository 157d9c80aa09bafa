"""Lets a kernel start before the one in front of it has ended, on GPUs from Hopper on.

A decode step is hundreds of kernels of a few microseconds, and memory idles while each one starts and drains. A kernel
that is launched with `early_start` must call `take_turn` before it touches anything but weights and the step's tables.
At least one of its programs must do so, since the next kernel waits only for this one.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from regraft.kernels.triton.card import card_of
from regraft.kernels.triton.common import INTERPRETED


def early_start(tensor: Tensor) -> dict[str, bool]:
    """The options of a launch on this tensor's device."""
    return {"launch_pdl": True} if not INTERPRETED and card_of(tensor.device).capability >= 90 else {}


@triton.jit
def take_turn():
    """Lets the next kernel start, and waits until all earlier ones have ended."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def skip_turn():
    """For a program that has nothing to do, and so should not hold its place on a processor."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        take_turn()


@triton.jit
def prefetch(addresses, wanted):
    """Starts to bring the 128 bytes at each address into the L2 cache."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
        tl.inline_asm_elementwise(code, "=r,l,r", [addresses.to(tl.int64), wanted.to(tl.int32)], tl.int32, False, 1)
