"""The table of CPUs that NeonLite generates code for. A warm start imports it, but none of the instruction sets."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from ..machines import ARMV7, MACHINES
from .cpu import DEFAULT_CACHE_BYTES, KB, detect_core, detect_features

if TYPE_CHECKING:
    from .micro_kernels import GemmInstructionSet


@dataclass(frozen=True)
class Target:
    """A family of CPUs that run the same generated code."""

    name: str
    machine: str
    """The architecture, as a key of `MACHINES`."""
    instruction_set: str
    """The `GemmInstructionSet` class, as `module.Class` relative to this package."""
    llvm_cpu: str
    llvm_features: str = ""
    required_features: tuple[str, ...] = ()
    """The CPU features that the code uses, by their names in /proc/cpuinfo."""
    cache_bytes: int = DEFAULT_CACHE_BYTES
    """The cache size that bands are sized for. It changes no result, so code for another size can be reused."""

    @property
    def is_runnable(self) -> bool:
        """Whether the CPU of this process can run the target's code."""
        return self.machine == platform.machine() and detect_features().issuperset(self.required_features)

    @property
    def has_half_arithmetic(self) -> bool:
        return "asimdhp" in self.required_features

    @property
    def llvm_arguments(self) -> tuple[str, str, str]:
        """The `machine`, `cpu` and `features` arguments of `compile_to_object`."""
        return self.machine, self.llvm_cpu, self.llvm_features

    @property
    def isa(self) -> GemmInstructionSet:
        return _load_instruction_set(self.instruction_set, self.cache_bytes)

    @property
    def baseline(self) -> Target:
        """The target that every supported CPU of this architecture can run."""
        return [target for target in TARGETS if target.machine == self.machine][-1]


_AVX2 = ("avx2", "fma", "bmi1", "bmi2", "f16c", "movbe", "abm")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_vnni")
_AVX512_FEATURES = "+ermsb,+avx512vnni,-prefer-256-bit"
_DOT = ("asimddp", "asimdhp")
_A53_FIX = "+fix-cortex-a53-835769"
"""All code that a Cortex-A53 can run needs this: there a 64-bit multiply-add after a load or store can be wrong."""

# LLVM schedules for a Cortex-A76 as if it were an A57. The Neoverse N1 is the same design, and has its own model.
_PI5 = Target("neon-dot", "aarch64", "neon.NeonDot", "neoverse-n1", required_features=_DOT, cache_bytes=2048 * KB)
_PI4 = Target("neon", "aarch64", "neon.Neon", "cortex-a72", _A53_FIX, cache_bytes=1024 * KB)
_PI3 = Target("neon-in-order", "aarch64", "neon.NeonInOrder", "cortex-a53", _A53_FIX)
# With the CPU name cortex-a7, LLVM would split each vmla into two instructions.
_ARMV7 = Target(
    "neon-32", ARMV7, "armv7.Neon32", "generic", "+armv7-a,+neon,+vfp4,+hwdiv-arm", ("neon", "vfpv4", "idiva")
)
TARGETS = (
    Target("neon-i8mm", "aarch64", "neon.NeonMatrix", "neoverse-n1", "+i8mm,+bf16", (*_DOT, "i8mm", "bf16")),
    _PI5,
    _PI4,
    _PI3,
    Target("portable", "aarch64", "micro_kernels.GemmInstructionSet", "generic", _A53_FIX),
    Target(
        "avx512-vbmi",
        "x86_64",
        "x86.Avx512Vbmi",
        "x86-64-v4",
        f"{_AVX512_FEATURES},+avx512vbmi,+gfni",
        (*_AVX512, "avx512vbmi", "gfni"),
    ),
    Target("avx512-vnni", "x86_64", "x86.Avx512", "x86-64-v4", _AVX512_FEATURES, _AVX512),
    Target("avx2", "x86_64", "x86.Avx2", "x86-64-v3", required_features=_AVX2),
    Target("portable", "x86_64", "micro_kernels.GemmInstructionSet", "x86-64"),
    _ARMV7,
)
"""All targets. Within an architecture the fastest comes first."""
BOARDS = {"pi3": _PI3, "pi4": _PI4, "pi5": _PI5, "pi2-32": _ARMV7, "pi3-32": _ARMV7}
"""For each board name, the target that NeonLite would select when running on that board."""
BOARDS |= {f"{name}-32": replace(_ARMV7, cache_bytes=BOARDS[name].cache_bytes) for name in ("pi4", "pi5")}
PYTHON_BASELINES = {target.baseline for target in TARGETS if MACHINES[target.machine].word_bytes == 8}
"""The baseline of each architecture that NeonLite itself runs on. The others run only exported libraries."""


def list_available_targets() -> list[Target]:
    """Return the targets that this CPU can run, fastest first. The list is empty on an unsupported platform."""
    if platform.system() != "Linux" or sys.maxsize < 2**32 or platform.machine() not in ("aarch64", "x86_64"):
        return []
    return list(_detect_runnable_targets())


@cache
def _detect_runnable_targets() -> list[Target]:
    core = detect_core()
    cache_bytes = min(max(core.cache_bytes, 256 * KB), 2048 * KB)
    targets = rank_targets(TARGETS, core.is_in_order)
    return [replace(target, cache_bytes=cache_bytes) for target in targets if target.is_runnable]


def rank_targets(targets: Iterable[Target], is_in_order: bool) -> list[Target]:
    """Sort `targets`, fastest first, for an in-order core if `is_in_order` and otherwise for an out-of-order one."""
    mistuned_name = _PI4.name if is_in_order else _PI3.name
    names = [target.name for target in TARGETS]
    return sorted(
        targets, key=lambda target: (target.name == "portable", target.name == mistuned_name, names.index(target.name))
    )


def find_target(name: str | None = None, *, allow_cross_compile: bool = False) -> Target:
    """Return the target or board called `name`, or by default the fastest target for this CPU.

    Raise `ValueError` if `name` is unknown, or if this CPU cannot run it and `allow_cross_compile` is false.
    """
    available = list_available_targets()
    if not available:
        raise ValueError(describe_unsupported_platform())
    if name is None:
        return available[0]
    named = [*((target.name, target) for target in (*available, *TARGETS)), *BOARDS.items()]
    usable = {key: target for key, target in reversed(named) if allow_cross_compile or target.is_runnable}
    if name in usable:
        return usable[name]
    reason = "does not run on this CPU" if name in dict(named) else "is unknown"
    raise ValueError(f"target '{name}' {reason}; choose from {', '.join(sorted(usable))}")


def describe_unsupported_platform() -> str:
    """Return the error message for a platform on which `list_available_targets` is empty."""
    if sys.maxsize < 2**32:
        return (
            "NeonLite needs a 64-bit Python, and this one is 32-bit. On a Raspberry Pi, install the 64-bit edition of"
            " Raspberry Pi OS; or run `neonlite export --target pi4-32` on another machine, and copy the library."
        )
    return f"NeonLite needs 64-bit Linux on Arm or x86, not {platform.system()} on {platform.machine()}"


@cache
def _load_instruction_set(class_path: str, cache_bytes: int) -> GemmInstructionSet:
    """Import the instruction set only now, which keeps the kernel language out of a warm start."""
    module_name, class_name = class_path.split(".")
    isa: GemmInstructionSet = getattr(import_module(f"{__name__}.{module_name}"), class_name)(cache_bytes)
    return isa
