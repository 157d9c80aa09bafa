"""How large the cache may grow."""

import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from regraft.cache.manager import Capacity
from regraft.cache.storage import Layout
from regraft.kernels.control_groups import groups_of, read

SHARE_OF_FREE_MEMORY = 0.6  # the rest is for activations and the user's own work
SHARE_OF_A_FREE_GPU = 0.9  # after `load`, once the largest step has its memory
SHARE_FOR_SPILLS = 0.125  # of the host's free memory
IDLE_TOKENS = 1 << 15  # prefixes that no request uses may make the cache grow to this
IDLE_SLOTS = 32


class _Accounts(NamedTuple):
    """The names under which one version of control groups reports a group's memory."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # in memory.stat


# Past memory.high a process is throttled almost to a stop. A checkpoint that was read twice is on the active list.
_VERSION_1 = _Accounts(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_VERSION_2 = _Accounts(
    ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file", "slab_reclaimable")
)


def container_headroom(root: Path = Path("/")) -> int | None:
    """The bytes left under the tightest limit of this process's control group and its ancestors."""
    headrooms: list[int] = []
    for group, is_version_1 in groups_of("memory", root):
        headrooms += _headrooms(group, _VERSION_1 if is_version_1 else _VERSION_2)
    return min(headrooms, default=None)


def _headrooms(group: Path, accounts: _Accounts) -> list[int]:
    """Under each limit that is a number. There are none if it is "max", or if this container cannot see the group."""
    limits = [int(text) for name in accounts.limits if (text := read(group / name)).isdigit()]
    stat = dict(line.split() for line in read(group / "memory.stat").splitlines())
    used = int(read(group / accounts.usage) or 0) - sum(int(stat.get(name, 0)) for name in accounts.reclaimable)
    return [max(limit - max(used, 0), 0) for limit in limits]


def process_headroom() -> int | None:
    """The bytes that this process may still map under `ulimit -v` and `ulimit -d`, which count untouched pages too."""
    if sys.platform != "linux":  # elsewhere they are not enforced on a mapping
        return None
    import resource

    mapped = psutil.Process().memory_info()
    limits = (
        (resource.getrlimit(resource.RLIMIT_AS)[0], mapped.vms),
        (resource.getrlimit(resource.RLIMIT_DATA)[0], mapped.data),
    )
    return min((max(limit - used, 0) for limit, used in limits if limit != resource.RLIM_INFINITY), default=None)


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take on a device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    bounds = psutil.virtual_memory().available, container_headroom(), process_headroom()
    return min(bound for bound in bounds if bound is not None)


def plan_capacity(
    layout: Layout,
    cache_tokens: int | None,
    max_requests: int | None,
    default_requests: int,
    max_length: int,
    free: int | None = None,
    share: float = SHARE_OF_FREE_MEMORY,
) -> tuple[Capacity, int]:
    """The pools' sizes, and how many requests may run at once."""
    free = free_memory(layout.backend.device) if free is None else free
    budget, slot_bytes, page_size = int(free * share), layout.slot.stride, layout.page_size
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
        idle_pages = pages if share > SHARE_OF_FREE_MEMORY else min(idle_pages, pages // 4)
    return Capacity(page_size, layout.specs.groups, pages, idle_pages, slots, idle_slots), requests


def spilled_pages(layout: Layout) -> int:
    """How many pages of each group the host may keep for a GPU."""
    return int(free_memory(torch.device("cpu")) * SHARE_FOR_SPILLS) // max(layout.page_bytes, 1)


def _require_room(option: str, needed: int, free: int) -> None:
    if needed > free:
        raise ValueError(f"{option} needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free; lower it")
