"""Detects the features and the core type of the CPU that this process runs on, from what Linux reports."""

import ctypes
import platform
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..machines import ARMV7

KB = 1024
LINE_BYTES = 64
DEFAULT_CACHE_BYTES = 512 * KB

_AT_HWCAP, _AT_HWCAP2 = 16, 26
HWCAPS = {
    "aarch64": {
        "asimdhp": (_AT_HWCAP, 10),
        "asimddp": (_AT_HWCAP, 20),
        "i8mm": (_AT_HWCAP2, 13),
        "bf16": (_AT_HWCAP2, 14),
    },
    ARMV7: {"neon": (_AT_HWCAP, 12), "vfpv4": (_AT_HWCAP, 16), "idiva": (_AT_HWCAP, 17)},
}
"""For each architecture and feature, the `getauxval` key and the bit that reports the feature."""


class Core(NamedTuple):
    """A CPU core design."""

    name: str
    cache_bytes: int
    """The size of the last-level cache of a typical board on Arm, and of the L2 cache on x86."""
    is_in_order: bool = False


ARM_CORES = {
    0xD03: Core("Cortex-A53", 512 * KB, is_in_order=True),
    0xD04: Core("Cortex-A35", 256 * KB, is_in_order=True),
    0xD05: Core("Cortex-A55", 256 * KB, is_in_order=True),
    0xD07: Core("Cortex-A57", 2048 * KB),
    0xD08: Core("Cortex-A72", 1024 * KB),
    0xD09: Core("Cortex-A73", 1024 * KB),
    0xD0B: Core("Cortex-A76", 2048 * KB),
    0xD0C: Core("Neoverse N1", 1024 * KB),
    0xD40: Core("Neoverse V1", 1024 * KB),
    0xD49: Core("Neoverse N2", 1024 * KB),
}
"""Arm's cores, by the part number in their MIDR register."""


@cache
def detect_features() -> frozenset[str]:
    """Return the features of this CPU, by their names in /proc/cpuinfo."""
    if platform.machine() == "aarch64":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return frozenset(name for name, (key, bit) in HWCAPS["aarch64"].items() if getauxval(key) >> bit & 1)
    with Path("/proc/cpuinfo").open() as lines:
        return frozenset(next(line for line in lines if line.startswith("flags")).split())


@cache
def detect_core() -> Core:
    """Return the core of this CPU. On a big.LITTLE CPU this is the big core, since it does most of the work."""
    levels = "23" if platform.machine() == "aarch64" else "2"
    size_paths = Path("/sys/devices/system/cpu").glob(f"cpu[0-9]*/cache/index[{levels}]/size")
    return find_biggest_core(Path("/proc/cpuinfo").read_text(), [path.read_text() for path in size_paths])


def find_biggest_core(cpuinfo: str, cache_sizes: list[str]) -> Core:
    """Return the biggest core that the text `cpuinfo` lists, with the largest of `cache_sizes`, such as "512K"."""
    part_numbers = re.findall(r"implementer\s*: 0x41\n(?:.*\n){2}CPU part\s*: (\w+)", cpuinfo)
    model_name = re.search(r"model name\s*: (.*)", cpuinfo)
    unknown_core = Core(model_name[1] if model_name else platform.machine(), DEFAULT_CACHE_BYTES)
    cores = [ARM_CORES.get(int(part_number, 16), unknown_core) for part_number in part_numbers]
    biggest = min(cores, key=lambda core: (core.is_in_order, -core.cache_bytes), default=unknown_core)
    reported_bytes = max((int(size) * KB for size in re.findall(r"(\d+)K", " ".join(cache_sizes))), default=0)
    return biggest._replace(cache_bytes=reported_bytes or biggest.cache_bytes)
