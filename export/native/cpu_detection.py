"""Native code that chooses among a library's targets for the CPU on which it is loaded, and counts usable cores."""

from __future__ import annotations

from functools import reduce

from ...graph.tensor import I32, I64, U8
from ...kernels.language import Pointer, Value
from ...kernels.native_functions import define_native_function, iter_elements
from ...kernels.targets import Target, cpu
from ...runtime.process import resource_limits
from ..records import VariantRecord
from .builder import ExportBuilder

_CPUID_BITS = {
    **{"fma": (0, 2, 12), "movbe": (0, 2, 22), "f16c": (0, 2, 29), "abm": (2, 2, 5)},
    **{"bmi1": (1, 1, 3), "avx2": (1, 1, 5), "bmi2": (1, 1, 8), "avx512f": (1, 1, 16), "avx512dq": (1, 1, 17)},
    **{"avx512cd": (1, 1, 28), "avx512bw": (1, 1, 30), "avx512vl": (1, 1, 31)},
    **{"avx512vbmi": (1, 2, 1), "gfni": (1, 2, 8), "avx512_vnni": (1, 2, 11)},
}
"""For each x86 feature: glibc's index of the CPUID leaf, the register, and the bit."""
_FIRST_USABLE_REGISTER = 4
"""glibc's record of a leaf has the four registers that the CPU reports, and then their bits that the kernel enables."""
_CPU_SET_BYTES = 128
_CPUINFO_LINE_BYTES = 256
_PATH_BYTES = 1024
_CGROUP_PATTERNS = ("0::%[^\n]", "%*d:cpu:%[^\n]", "%*d:cpu,cpuacct:%[^\n]")
"""The `scanf` formats of the lines in /proc/self/cgroup that have the CPU controller, in version 2 and version 1."""


def get_feature_mask(target: Target) -> int:
    """Return the `VariantRecord.feature_mask` of `target`."""
    feature_names = list(cpu.HWCAPS.get(target.machine, _CPUID_BITS))
    return sum(1 << feature_names.index(name) for name in target.required_features)


@define_native_function("choose_variant")
def choose_variant(builder: ExportBuilder) -> None:
    """Return the best `VariantRecord` that this CPU can run, or null."""
    function, header = builder.function, builder.header
    features = _detect_features(builder)
    is_in_order = function.make_variable(0)
    if function.machine == "aarch64":
        with function.if_then(header.variant_count > 1):
            _detect_in_order_cores(builder, is_in_order)
    best_variant = function.make_variable(0)
    best_rank = function.make_variable(header.variant_count)
    variants = VariantRecord(builder.constants_segment + header.variants_offset)
    for _, variant in iter_elements(variants, header.variant_count):
        rank = variant.ranks[is_in_order[0]]
        with function.if_then((variant.feature_mask & ~features).equals(0) & (rank < best_rank[0])):
            best_variant[0] = variant
            best_rank[0] = rank
    function.emit_return(best_variant[0])


@define_native_function("count_usable_cores")
def count_usable_cores(builder: ExportBuilder) -> None:
    """Return the number of cores in the process's affinity mask, limited by its CPU quota."""
    cpu_set = builder.function.alloca(U8, _CPU_SET_BYTES)
    builder.return_if(builder.call_libc("sched_getaffinity", 0, _CPU_SET_BYTES, cpu_set, returns=I32).differs(0), 1)
    affinity_count = builder.call_libc("__sched_cpucount", _CPU_SET_BYTES, cpu_set, returns=I32)
    core_count = builder.function.make_variable(affinity_count)
    _apply_cpu_quotas(builder, core_count)
    builder.function.emit_return(core_count[0])


NATIVE_FUNCTIONS = (choose_variant, count_usable_cores)


def _apply_cpu_quotas(builder: ExportBuilder, core_count: Pointer) -> None:
    """Lower `core_count` to the quota of each cgroup of the process, as `resource_limits.count_usable_cores` does."""
    function = builder.function
    line = function.alloca(U8, _PATH_BYTES)
    cgroup = function.alloca(U8, _PATH_BYTES)
    file = builder.call_libc("fopen", str(resource_limits.CGROUP_MEMBERSHIP_PATH), "re")
    with function.if_then(file.differs(0)):
        with function.while_true() as line_loop:
            line_loop.break_if(builder.call_libc("fgets", line, _PATH_BYTES, file).equals(0))
            matches = [
                builder.call_libc("sscanf", line, pattern, cgroup, returns=I32).equals(1)
                for pattern in _CGROUP_PATTERNS
            ]
            with function.if_then(reduce(Value.__or__, matches)), function.while_true() as ancestor_loop:
                quota, period = _read_cpu_quota(builder, cgroup)
                # This rounds `quota / period` up without a division, which would need libgcc on Armv7.
                with function.if_then(quota > 0), function.while_true() as rounding_loop:
                    rounding_loop.break_if((core_count[0] - 1).cast(I64) * period.cast(I64) < quota.cast(I64))
                    core_count[0] -= 1
                last_slash = builder.call_libc("strrchr", cgroup, ord("/")).as_pointer(U8)
                ancestor_loop.break_if(last_slash.is_null)
                last_slash[0] = 0
        builder.call_libc("fclose", file)


def _read_cpu_quota(builder: ExportBuilder, cgroup: Pointer) -> tuple[Value, Value]:
    """Return the quota and the period of the path `cgroup`, in microseconds. With no quota, the first is 0 or -1."""
    function = builder.function
    path = function.alloca(U8, _PATH_BYTES)
    quota = function.make_variable(0, I32)
    period = function.make_variable(0, I32)
    for path_format, contents_format, results in (
        ("%s%s/cpu.max", "%d %d", (quota, period)),
        ("%s/cpu%s/cpu.cfs_quota_us", "%d", (quota,)),
        ("%s/cpu%s/cpu.cfs_period_us", "%d", (period,)),
    ):
        builder.call_libc("snprintf", path, _PATH_BYTES, path_format, str(resource_limits.CGROUP_ROOT), cgroup)
        file = builder.call_libc("fopen", path, "re")
        with function.if_then(file.differs(0)):
            builder.call_libc("fscanf", file, contents_format, *results)
            builder.call_libc("fclose", file)
    return quota[0], period[0]


def _detect_features(builder: ExportBuilder) -> Value:
    """Return the CPU's features, with the bits that `get_feature_mask` assigns."""
    if hwcaps := cpu.HWCAPS.get(builder.function.machine):
        bits = [builder.call_libc("getauxval", entry, returns=I64) >> bit for entry, bit in hwcaps.values()]
    else:
        leaves = [builder.call_libc("__x86_get_cpuid_feature_leaf", index).as_pointer(I32) for index in range(3)]
        bits = [
            leaves[leaf][_FIRST_USABLE_REGISTER + register].cast(I64) >> bit
            for leaf, register, bit in _CPUID_BITS.values()
        ]
    return reduce(Value.__or__, ((bit & 1) << index for index, bit in enumerate(bits)))


def _detect_in_order_cores(builder: ExportBuilder, is_in_order: Pointer) -> None:
    """Set `is_in_order` to whether all cores execute in order. Among mixed cores, the big one decides."""
    function = builder.function
    line = function.alloca(U8, _CPUINFO_LINE_BYTES)
    part_number = function.alloca(I32)
    file = builder.call_libc("fopen", "/proc/cpuinfo", "re")
    with function.if_then(file.differs(0)):
        with function.while_true() as loop:
            loop.break_if(builder.call_libc("fgets", line, _CPUINFO_LINE_BYTES, file).equals(0))
            is_part_line = builder.call_libc("sscanf", line, "CPU part : %x", part_number, returns=I32).equals(1)
            with function.if_then(is_part_line):
                matches = (part_number[0].equals(number) for number, core in cpu.ARM_CORES.items() if core.is_in_order)
                is_in_order[0] = reduce(Value.__or__, matches).cast(I64)
                loop.break_if(is_in_order[0].equals(0))
        builder.call_libc("fclose", file)
