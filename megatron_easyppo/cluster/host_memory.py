"""How much of a node's memory this job may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For cgroup v2 and v1: the controller's name, the files of the limit and the use, and the page cache's counters.
_MEMORY_CONTROLLERS = [
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
]


def host_memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or the limit of a Slurm job's or a container's cgroup if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _control_groups(root))])


def free_host_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *(limit - in_use for limit, in_use in _control_groups(root))])


def _control_groups(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the memory limit of each cgroup that holds this process, and its usage without the page cache."""
    memberships = dict(line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines())
    for controller, limit, used, cache in _MEMORY_CONTROLLERS:
        own = Path(memberships.get(controller, "/").lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError, KeyError):  # no such controller here, or no limit
                counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                in_use = int((folder / used).read_text()) - sum(int(counters[name]) for name in cache)
                yield int((folder / limit).read_text()), in_use
