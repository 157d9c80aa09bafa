"""The cores that this process may use. Threads spin while they wait, so one too many holds all the others up."""

import math
import os
from pathlib import Path

from regraft.kernels.control_groups import groups_of, read

SETTING = "REGRAFT_CPU_THREADS"
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def quota(root: Path = Path("/")) -> float:
    """The tightest limit on this process's time, in cores."""
    limits = [math.inf]
    for group, is_version_1 in groups_of("cpu", root):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        words = " ".join(read(group / name) for name in names).split()
        if len(words) == 2 and words[0].isdigit():  # else "max", or -1
            limits.append(int(words[0]) / int(words[1]))
    return min(limits)


def _allowed() -> set[int] | None:
    """None if unknown. When OpenMP pins its threads, this one's mask is a single core."""
    pinned = any(name in os.environ for name in _PINNING)
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") and not pinned else None


def usable() -> int:
    allowed = _allowed()
    return math.ceil(min(len(allowed) if allowed else os.cpu_count() or 1, quota()))


def forced() -> int | None:
    if not (text := os.environ.get(SETTING)):
        return None
    if not (text.isdecimal() and 0 < int(text) <= 4096):
        raise ValueError(f"{SETTING} must be a number of threads from 1 to 4096, not {text!r}")
    return int(text)


def memory_nodes(root: Path = Path("/")) -> list[int]:
    """The NUMA nodes that hold any of this process's cores."""
    allowed, nodes = _allowed(), set[int]()
    for core in (root / "sys/devices/system/node").glob("node[0-9]*/cpu[0-9]*"):
        if allowed is None or int(core.name.removeprefix("cpu")) in allowed:
            nodes.add(int(core.parent.name.removeprefix("node")))
    return sorted(nodes)
