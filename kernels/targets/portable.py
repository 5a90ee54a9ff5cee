"""The vector primitives that kernels are written in, in a portable form that LLVM can compile for any CPU.

Each instruction set overrides those that its CPU does faster. Integer results are the same for all of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from ...graph.ops.functions import ROUNDING_BIAS, ROUNDING_BIAS_BITS
from ...graph.tensor import F16, F32, I8, I16, I32, I64, U8, DType, get_limits
from ..language import Function, Number, Pointer, Value, broadcast_values, concatenate
from ..machines import ARMV7
from .costs import Costs

SHUFFLE_BYTES, SHUFFLE_ZERO = 16, 0x80


class InstructionSet:
    """The parameters and vector operations of a CPU whose cache holds `cache_bytes`. Each method emits IR."""

    machine = ""
    """The architecture that the code is specific to, or "" if it suits any 64-bit one."""
    vector_bytes = 16
    register_count = 16
    has_multiply_add = has_rounding = has_float16 = has_slow_division = False
    costs = Costs()
    min_table_operations = 2
    """The shortest 8-bit expression that becomes a lookup table. A single rescaling is usually faster to compute."""
    high_product_shift = 16
    """The number of low bits that `multiply_high` drops."""
    long_copy_bytes = math.inf
    """The length from which `copy` is faster than a loop."""
    unroll_scale = 1.0
    """The factor on the default limit for unrolled code."""

    def __init__(self, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes

    @property
    def lanes(self) -> int:
        """The number of 32-bit values in a register."""
        return self.vector_bytes // 4

    @property
    def band_bytes(self) -> int:
        """The largest working set for layers that run band by band."""
        return self.cache_bytes

    @property
    def core_cache_bytes(self) -> int:
        """The size of each core's own L2 cache, or 0 if the cores share theirs."""
        return 0

    def make_opaque(self, pointer: Pointer) -> Pointer:
        """Return an alias of `pointer` through which LLVM loads a value again, instead of copying its register.

        On Arm such a copy occupies a vector pipe, and a load does not.
        """
        return pointer

    def copy_constant(self, constant: Value) -> Value:
        """Return the register `constant` as the operand of an instruction that overwrites it."""
        return constant

    def pin(self, values: Sequence[Value]) -> None:
        """Force `values` to be computed at this point of the code.

        LLVM would otherwise sink multiply-adds to where their results are stored, and spill their operands.
        """

    def load(self, source: Pointer, count: int, lanes: int) -> Value:
        """Read exactly `count` elements from `source` into a vector of `lanes` lanes. The other lanes are zero."""
        itemsize = source.dtype.itemsize
        if count == lanes:
            return source.load(lanes)
        if count == 0:
            return source.function.make_constant(0, source.dtype, lanes)
        if 1 < count < lanes <= 16 // itemsize:
            vector = source.function.make_constant(0, source.dtype, lanes)
            for start, word_dtype in _split_into_words(count, source.dtype):
                word = (source + start).cast(word_dtype).load()
                vector = vector.bitcast(word_dtype).insert_lane(start * itemsize // word_dtype.itemsize, word)
            return vector.bitcast(source.dtype)
        half = lanes // 2
        low_count = min(count, half)
        return concatenate([self.load(source, low_count, half), self.load(source + half, count - low_count, half)])

    def store(self, target: Pointer, value: Value, count: int) -> None:
        """Write exactly the first `count` lanes of `value` to `target`."""
        start = 0
        while start < count:
            width = 1 << (count - start).bit_length() - 1
            (target + start).store(value if width == value.lanes else value.shuffle(range(start, start + width)))
            start += width

    def copy(self, target: Pointer, source: Pointer, count: int) -> None:
        """Copy `count` elements, which take at least `long_copy_bytes`, from `source` to `target`."""
        raise NotImplementedError

    def interleave(self, vectors: Sequence[Value]) -> list[Value]:
        """Return registers that hold lane 0 of each of `vectors`, then lane 1 of each, and so on.

        An instruction set supports as many vectors as the `group_size` of its micro-kernels.
        """
        if len(vectors) == 1:
            return list(vectors)
        first, second = (vector.resize(2 * self.lanes) for vector in vectors)
        mask = [lane + offset for lane in range(first.lanes) for offset in (0, first.lanes)]
        return first.shuffle(mask, second).split(first.lanes)

    def multiply_add(self, x: Value, factor: Value, addend: Value) -> Value:
        if self.has_multiply_add and x.dtype.kind == "f":
            return x.call_intrinsic("fma", factor, addend)
        return x * factor + addend

    def reciprocal(self, x: Value) -> Value:
        """Return `1 / x` to within two ulps, for `x >= 1`."""
        return x.constant_like(1) / x

    def inverse_root(self, x: Value) -> Value:
        """Return `1 / sqrt(x)` to within four ulps, for float32 `x`. A scalar rounds as a vector does."""
        return x.constant_like(1) / x.call_intrinsic("sqrt")

    def minimum(self, x: Value, bound: Number) -> Value:
        """Return the lower of `x` and `bound`. A NaN in `x` propagates."""
        # LLVM recognizes a minimum only if the comparison and the select have identical operands.
        x, bound = broadcast_values(x, x.constant_like(bound))
        return (x > bound).select(bound, x)

    def maximum(self, x: Value, bound: Number) -> Value:
        """Return the higher of `x` and `bound`. A NaN in `x` propagates."""
        x, bound = broadcast_values(x, x.constant_like(bound))
        return (x < bound).select(bound, x)

    def update_extremum(self, extremum: Value, x: Value, operation: str) -> Value:
        """Combine `extremum` and `x` by `operation`, which is "minimum" or "maximum". A NaN in `x` is ignored."""
        return (x > extremum if operation == "maximum" else x < extremum).select(x, extremum)

    def has_non_finite_lane(self, x: Value) -> Value:
        """Return whether any lane of `x` is infinite or NaN."""
        return (~(abs(x) < math.inf)).reduce_or()

    def accumulate_bytes(self, sums: Value, values: Value) -> Value:
        """Add a register of bytes, `values`, to the int32 `sums`, four to each lane. The grouping is unspecified."""
        pairs = reduce(Value.__add__, values.cast(I16).split(2 * self.lanes))
        return reduce(Value.__add__, pairs.cast(I32).split(self.lanes), sums)

    def round_to_integer(self, x: Value, mode: str) -> Value:
        """Round the floats `x` by `mode`: "floor", "ceil", or "rint", which rounds ties to even."""
        if self.has_rounding:
            return x.call_intrinsic(mode)
        threshold = 2.0 ** np.finfo(x.dtype).nmant  # Every float of this magnitude or more is an integer.
        has_fraction = abs(x) < threshold
        nearest = has_fraction.select(((abs(x) + threshold) - threshold).call_intrinsic("copysign", x), x)
        if mode == "rint":
            return nearest
        has_overshot, correction = (nearest > x, -1) if mode == "floor" else (nearest < x, 1)
        return has_overshot.select(nearest + correction, nearest).call_intrinsic("copysign", x)

    def cast(self, x: Value, dtype: DType) -> Value:
        """Convert `x` like `Value.cast`, but without the library call that LLVM uses where a CPU lacks float16."""
        if self.has_float16 or F16 not in (x.dtype, dtype):
            return x.cast(dtype)
        if x.dtype == F16:
            bits = x.bitcast(I16).cast(I32)
            magnitude = (((bits & 0x7FFF) << 13).bitcast(F32) * 2.0**112).bitcast(I32)
            is_finite = (bits & 0x7FFF) < 0x7C00
            return (is_finite.select(magnitude, magnitude | 0x7F800000) | (bits >> 15 << 31)).bitcast(F32)
        # Adding a power of two that is 13 bits above the value rounds it to float16's precision.
        magnitude = self.minimum(abs(x), 65536)
        bias = self.maximum((magnitude.bitcast(I32) & 0x7F800000).bitcast(F32), 2.0**-14) * 2.0**13
        is_number = magnitude.equals(magnitude)
        bits = is_number.select((((magnitude + bias) - bias) * 2.0**-112).bitcast(I32) >> 13, 0x7E00)
        return (bits | (x.bitcast(I32) >> 16 & 0x8000)).cast(I16).bitcast(F16)

    def extract_signed_bits(self, x: Value, start: int, bit_count: int) -> Value:
        """Return the `bit_count` bits from bit `start` of each lane of `x`, sign-extended."""
        width = 8 * x.dtype.itemsize
        if start + bit_count < width:
            x = x << (width - start - bit_count)
        return x >> (width - bit_count)

    def to_biased_float(self, x: Value, zero_point: int) -> Value:
        """Return `ROUNDING_BIAS + x - zero_point` as float32, for integers `x` of up to 16 bits."""
        return (x.cast(I32) + (ROUNDING_BIAS_BITS - zero_point)).bitcast(F32)

    def subtract_zero_point(self, x: Value, zero_point: int) -> Value:
        """Return `x - zero_point` as float32, for integers `x`."""
        return (x.cast(I32) - zero_point if zero_point else x.cast(I32)).cast(F32)

    def quantize(self, x: Value, dtype: DType, zero_point: int, is_small: bool) -> Value:
        """Round the floats `x` to even, add `zero_point`, and saturate to `dtype`.

        If `is_small`, the caller has proved that `x` fits in 16 bits, which saves one saturation.
        """
        low, high = get_limits(dtype)
        clamped = self.minimum(self.maximum(x, low - zero_point), high - zero_point)
        return ((clamped + ROUNDING_BIAS).bitcast(I32) - (ROUNDING_BIAS_BITS - zero_point)).cast(dtype)

    def saturate_biased(self, x: Value, is_small: bool) -> Value:
        """Return `x - ROUNDING_BIAS` saturated to int8. If `is_small`, the caller has proved that it fits in int16."""
        return self.minimum(self.maximum(x, ROUNDING_BIAS - 128), ROUNDING_BIAS + 127).bitcast(I32).cast(I8)

    def multiply_by_fraction(self, x: Value, fraction: Value) -> Value:
        """Multiply the int16 register `x` by the Q15 register `fraction`, which must not be -1. Ties round up."""
        return ((x.cast(I32) * fraction.cast(I32) + 2**14) >> 15).cast(I16)

    def multiply_high(self, x: Value, factor: Value) -> Value:
        """Return the products of the int16 vectors `x` and `factor`, shifted right by `high_product_shift` bits."""
        return (x.cast(I32) * factor.cast(I32) >> self.high_product_shift).cast(I16)

    def split_base_and_delta(self, pairs: Value) -> tuple[Value, Value]:
        """Return `64 * a` and `64 * (b - a)` as int16, for each pair `(a, b)` in the uint8 register `pairs`."""
        words = pairs.bitcast(I16)
        base = (words & 0xFF) << 6
        return base, (words >> 2 & 0xFF << 6) - base

    def shuffle_bytes(self, windows: Sequence[Pointer], indices: Value) -> Value:
        """Gather the bytes at `indices`. Block i of `SHUFFLE_BYTES` lanes reads `windows[i]`; `SHUFFLE_ZERO` is 0."""
        result = indices
        for lane, index in enumerate((indices & SHUFFLE_BYTES - 1).split(1)):
            result = result.insert_lane(lane, windows[lane // SHUFFLE_BYTES][index])
        return (indices < SHUFFLE_BYTES).select(result, 0)

    def lookup(self, table: Pointer, indices: Value) -> Value:
        """Return the entry of the 256-byte `table` for each byte of `indices`."""
        entries = indices.bitcast(table.dtype)
        for lane, index in enumerate(indices.bitcast(U8).split(1)):
            entries = entries.insert_lane(lane, table[index])
        return entries


def _split_into_words(count: int, dtype: DType) -> Iterator[tuple[int, DType]]:
    """Cover `count` elements, under 16 bytes in all, with the fewest integers. Yield each one's start and type."""
    byte_count, offset = count * dtype.itemsize, 0
    for word_bytes in (8, 4, 2, 1):
        if byte_count & word_bytes:
            yield offset // dtype.itemsize, np.dtype(f"i{word_bytes}")
            offset += word_bytes


def emit_spin_hint(function: Function) -> None:
    """Emit the instruction that tells the core that `function` is busy-waiting."""
    if function.machine == "x86_64":
        function.call_intrinsic("x86.sse2.pause", [])
    else:  # `yield` takes no time on Cortex cores, and `isb` does.
        prefix = "arm" if function.machine == ARMV7 else "aarch64"
        function.call_intrinsic(f"{prefix}.isb", [function.make_constant(15, I32)])


def get_float_mode(function: Function) -> Value:
    """Emit a read of the calling thread's rounding mode and denormal handling, as an int64."""
    if function.machine == "aarch64":
        return function.call_intrinsic("aarch64.get.fpcr", [], I64)
    if function.machine == ARMV7:  # The other bits only record comparisons and past exceptions.
        return (function.call_intrinsic("arm.get.fpscr", [], I32) & 0x07C00000).cast(I64)
    mxcsr = function.alloca(I32)
    function.call_intrinsic("x86.sse.stmxcsr", [mxcsr])
    return (mxcsr[0] & ~0x3F).cast(I64)  # The low bits only record past exceptions.


def set_float_mode(mode: Value) -> None:
    """Emit a write of `mode`, a result of `get_float_mode`, for the calling thread."""
    function = mode.function
    if function.machine == "aarch64":
        function.call_intrinsic("aarch64.set.fpcr", [mode])
    elif function.machine == ARMV7:
        function.call_intrinsic("arm.set.fpscr", [mode.cast(I32)])
    else:
        function.call_intrinsic("x86.sse.ldmxcsr", [function.make_variable(mode.cast(I32))])
