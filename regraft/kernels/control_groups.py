"""The control groups through which a container limits this process."""

import os
from collections.abc import Iterator
from pathlib import Path


def groups_of(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and of its ancestors, each with whether it is of version 1."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            yield from ((mount / each, bool(controllers)) for each in (group, *group.parents))


def read(path: Path) -> str:
    """Empty if this container cannot see the file."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
