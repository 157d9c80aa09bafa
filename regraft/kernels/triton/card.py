"""What the kernels need to know of a GPU, to size their tiles and grids."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # that one program may have


WITHOUT_GPU = Card(80, 2, 99 << 10)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return WITHOUT_GPU
    found = torch.cuda.get_device_properties(device)
    return Card(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)
