"""The cores and memory that this process may use, given its CPU affinity and its cgroups (version 1 or 2)."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")

_UNLIMITED_BYTES = 2**62
"""A version 1 cgroup without a limit reports one above this."""
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
"""For each kind of limit: its file, the file of the usage, and the keys in `memory.stat` of reclaimable page cache."""


def count_usable_cores() -> int:
    """Return the number of cores in the affinity mask, capped by the smallest CPU quota, which is rounded up."""
    core_count = len(os.sched_getaffinity(0))
    for directory in _iter_cgroup_directories("cpu"):
        fields = _read_fields(directory / "cpu.max")
        if not fields:
            fields = _read_fields(directory / "cpu.cfs_quota_us") + _read_fields(directory / "cpu.cfs_period_us")
        if len(fields) == 2 and fields[0].isdigit():  # No quota is "max" or "-1".
            core_count = min(core_count, math.ceil(int(fields[0]) / int(fields[1])))
    return core_count


def get_available_memory_bytes() -> int:
    """Return how much more memory can be used without swapping or exceeding a cgroup's limit."""
    fields = Path("/proc/meminfo").read_text().split()
    available_bytes = int(fields[fields.index("MemAvailable:") + 1]) * 1024
    for directory in _iter_cgroup_directories("memory"):
        for limit_name, usage_name, page_cache_keys in _MEMORY_FILES:
            limit = _read_fields(directory / limit_name)
            if not limit or limit == ["max"] or int(limit[0]) >= _UNLIMITED_BYTES:
                continue
            fields = _read_fields(directory / "memory.stat")
            page_cache_bytes = sum(int(size) for key, size in zip(fields[::2], fields[1::2]) if key in page_cache_keys)
            usage_bytes = sum(map(int, _read_fields(directory / usage_name)))
            available_bytes = min(available_bytes, int(limit[0]) - usage_bytes + page_cache_bytes)
    return max(available_bytes, 0)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup for `controller` and of its ancestors, whose limits also apply.

    Some may not exist: a container without a cgroup namespace has its own cgroup mounted as the root.
    """
    for line in _read_text(CGROUP_MEMBERSHIP_PATH).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount_point = CGROUP_ROOT
        elif controller in controllers.split(","):
            mount_point = CGROUP_ROOT / controller
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            yield mount_point / ancestor


def _read_fields(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    """Return an empty string if `path` is absent or inaccessible, as it is where a controller is not enabled."""
    try:
        return os.fsdecode(path.read_bytes())
    except (FileNotFoundError, PermissionError):
        return ""
