"""How large the cache may grow."""

import contextlib
from pathlib import Path

import psutil
import torch

from regraft.cache.manager import Capacity
from regraft.cache.storage import Layout

SHARE_OF_FREE_MEMORY = 0.6  # the rest is for activations and the user's own work
IDLE_TOKENS = 1 << 15  # prefixes that no request uses may make the cache grow to this
IDLE_SLOTS = 32

# For each version of control groups: the limit, the usage, and the part of the usage that can be reclaimed.
_CONTROL_GROUPS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def container_headroom(root: Path = Path("/")) -> int | None:
    """The bytes left under the tightest limit of this process's control group and its ancestors."""
    try:
        memberships = [line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return None
    headrooms = []
    for controller, path in memberships:
        if controller not in _CONTROL_GROUPS:
            continue
        limit, usage, reclaimable = _CONTROL_GROUPS[controller]
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such group in this container, or a limit of "max"
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(stat.get(reclaimable, 0))
                headrooms.append(max(int((folder / limit).read_text()) - used, 0))
    return min(headrooms, default=None)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available, headroom = psutil.virtual_memory().available, container_headroom()
    return available if headroom is None else min(available, headroom)


def plan_capacity(
    layout: Layout,
    cache_tokens: int | None,
    max_requests: int | None,
    default_requests: int,
    max_length: int,
    free: int | None = None,
) -> tuple[Capacity, int]:
    """The pools' sizes, and how many requests may run at once."""
    free = free_memory(layout.backend.device) if free is None else free
    budget, slot_bytes, page_size = int(free * SHARE_OF_FREE_MEMORY), layout.slot.stride, layout.page_size
    requests, slots, idle_slots = max_requests or default_requests, 0, 0
    if slot_bytes:
        affordable = budget // (2 if layout.pages else 1) // slot_bytes
        requests = max_requests or max(min(requests, affordable // 2), 1)
        _require_room(f"max_requests={requests}", requests * slot_bytes, free)
        idle_slots = min(IDLE_SLOTS, affordable // 4)
        slots = 2 * requests + idle_slots
        budget -= min(slots, affordable) * slot_bytes
    if cache_tokens is not None:
        pages = idle_pages = -(-cache_tokens // page_size)
        _require_room(f"cache_tokens={cache_tokens}", pages * layout.page_bytes, free)
    else:
        idle_pages = IDLE_TOKENS // page_size
        useful = requests * -(-max_length // page_size) + idle_pages
        pages = max(min(budget // max(layout.page_bytes, 1), useful), 1)
        idle_pages = min(idle_pages, pages // 4)
    return Capacity(page_size, layout.specs.groups, pages, idle_pages, slots, idle_slots), requests


def _require_room(option: str, needed: int, free: int) -> None:
    if needed > free:
        raise ValueError(f"{option} needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free; lower it")
