"""Lists rows by expert on the device, so that the host never sees the ids.

A pair is one token's use of one expert. All ids that name no expert count as one more group, which gives zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.triton.common import block_for
from regraft.kernels.triton.fused_operations import SortByExpert
from regraft.kernels.triton.overlap import early_start, take_turn


def needs_sorting(ids: Tensor, groups: int) -> bool:
    """Few pairs have little to share, and one token's nothing."""
    return len(ids) > 1 and 2 * ids.numel() > groups


@triton.jit
def group_of(ids, pairs, present, groups):
    group = tl.load(ids + pairs, present, -1)
    return tl.where((group >= 0) & (group < groups), group, groups).to(tl.int32)


@triton.jit(do_not_specialize=["count", "groups"])
def _sort(ids, listed, count, groups, BLOCK: tl.constexpr):
    """Each program lists the pairs of one group."""
    take_turn()
    group, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        earlier += (group_of(ids, pairs, pairs < count, groups) < group).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(listed + count + group, place)
    for first in range(0, count, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        mine = (group_of(ids, pairs, pairs < count, groups) == group) & (pairs < count)
        tl.store(listed + place + tl.cumsum(mine.to(tl.int32), 0) - 1, pairs, mine)
        place += tl.sum(mine.to(tl.int32))
    if group == groups:
        tl.store(listed + count + groups + 1, place)


def sort_by_expert(op: SortByExpert, ids: Tensor) -> Tensor:
    count = ids.numel()
    listed = ids.new_empty(count + op.groups + 2, dtype=torch.int32)
    if needs_sorting(ids, op.groups):
        block = 1024 if count <= 4096 else 8192
        _sort[(op.groups + 1,)](
            ids.contiguous(), listed, count, op.groups, block, num_warps=block_for(block // 512, 4), **early_start(ids)
        )
    return listed
