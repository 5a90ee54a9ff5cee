"""AArch64 instruction sets: Armv8.0 (Raspberry Pi 3 and 4), dot products and float16 (Pi 5), and matrix multiplies."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.ops.functions import ROUNDING_BIAS, ROUNDING_BIAS_BITS
from ...graph.tensor import BYTES, F16, F32, I8, I16, I32, DType
from ..language import Number, Pointer, Value, concatenate
from .costs import Costs
from .factored_products import FactoredMicroKernel
from .low_bit_micro_kernels import DotLowBitMicroKernel, PairwiseLowBitMicroKernel
from .micro_kernels import GemmInstructionSet, MicroKernel, WeightRange
from .neon_micro_kernels import (
    BrainFloatMicroKernel,
    ByLaneFloatMicroKernel,
    ByLaneWordMicroKernel,
    ByteProductMicroKernel,
    ByteTripleMicroKernel,
    DotMicroKernel,
    FullRangePairwiseMicroKernel,
    HalfMicroKernel,
    MatrixMicroKernel,
    PairwiseMicroKernel,
    WholeRegisterWordMicroKernel,
    emit_neon,
    zip_registers,
)


def _saturate_to_words(biased: Value, zero_point: int) -> Value:
    """Return the floats `biased`, minus `ROUNDING_BIAS` and plus `zero_point`, saturated to int16."""
    integers = biased.bitcast(I32).call_intrinsic("ssub.sat", ROUNDING_BIAS_BITS - zero_point)
    return concatenate([emit_neon("sqxtn.v4i16", I16, 4, register) for register in integers.split(4)])


def _saturate_to_bytes(words: Value, dtype: DType) -> Value:
    narrowing = "sqxtn.v8i8" if dtype == I8 else "sqxtun.v8i8"
    return concatenate([emit_neon(narrowing, dtype, 8, register) for register in words.split(8)])


class Neon(GemmInstructionSet):
    """Armv8.0, tuned for the Cortex-A72."""

    machine = "aarch64"
    register_count = 32
    unroll_scale = 1.6
    high_product_shift = 15
    costs = Costs(weight_fetch=21, cache_bytes=2**20)  # A Pi 4 does 24 billion multiply-adds and 4.5 GB per second.
    has_multiply_add = has_rounding = has_float16 = True
    float_micro_kernel = ByLaneFloatMicroKernel
    word_micro_kernel = WholeRegisterWordMicroKernel
    pairwise_micro_kernel: type[MicroKernel] = PairwiseMicroKernel
    full_range_micro_kernel: type[MicroKernel] = FullRangePairwiseMicroKernel
    winograd_micro_kernel: type[MicroKernel] | None = FactoredMicroKernel
    reloads_constants = has_slow_division = True

    def select_convolution_micro_kernel(self, activation: DType, weights: WeightRange | None = None) -> MicroKernel:
        if activation == I16:
            return ByLaneWordMicroKernel(self)
        if activation.kind == "f" or self.byte_micro_kernel is DotMicroKernel:
            return super().select_convolution_micro_kernel(activation)
        if weights is None or weights.lowest == -128:
            return self.full_range_micro_kernel(self)
        return self.pairwise_micro_kernel(self)

    def select_low_bit_micro_kernel(self, bits: int) -> MicroKernel | None:
        if self.matrix_micro_kernel or self.register_count < 32:  # smmla is faster, and Armv7 has too few registers.
            return None
        if self.byte_micro_kernel is DotMicroKernel:
            return DotLowBitMicroKernel(self, bits)
        return PairwiseLowBitMicroKernel(self, bits)

    def list_bounded_depthwise_micro_kernels(self, activation: DType) -> dict[MicroKernel, float]:
        if activation == I8 and self.byte_micro_kernel is not DotMicroKernel:
            return {ByteTripleMicroKernel(self): 0.58, ByteProductMicroKernel(self): 0.66}
        return super().list_bounded_depthwise_micro_kernels(activation)

    def make_opaque(self, pointer: Pointer) -> Pointer:
        return pointer.address.make_opaque("r").as_pointer(pointer.dtype)

    def copy_constant(self, constant: Value) -> Value:
        return constant.function.reload_constant(constant) if self.reloads_constants else constant

    def pin(self, values: Sequence[Value]) -> None:
        registers = [register for value in values for register in value.split(16 // value.dtype.itemsize)]
        values[0].function.force_evaluation(registers, "w")

    def interleave(self, vectors: Sequence[Value]) -> list[Value]:
        if len(vectors) == 1:
            return super().interleave(vectors)
        first, second, third, fourth = (vector.resize(16) for vector in vectors)
        pairs = zip(zip_registers(first, second, I8), zip_registers(third, fourth, I8))
        return [register for pair in pairs for register in zip_registers(*pair, I16)]

    def multiply_add(self, x: Value, factor: Value, addend: Value) -> Value:
        # fmla overwrites its addend. Copying a constant there occupies a vector pipe, and loading it does not.
        register_count = max(x.lanes, factor.lanes) * addend.dtype.itemsize // 16
        if self.reloads_constants and register_count and addend.number is not None:
            register = addend.splat(16 // addend.dtype.itemsize)
            addend = concatenate([x.function.reload_constant(register) for _ in range(register_count)])
        return super().multiply_add(x, factor, addend)

    def reciprocal(self, x: Value) -> Value:
        if not self.has_slow_division or x.lanes < 4 or x.dtype != F32:
            return super().reciprocal(x)
        # An 8-bit estimate is refined by two Newton-Raphson steps. Infinity gives zero.
        registers = x.split(4)
        estimates = [emit_neon("frecpe.v4f32", F32, 4, register) for register in registers]
        for _ in range(2):
            estimates = [
                estimate * emit_neon("frecps.v4f32", F32, 4, register, estimate)
                for register, estimate in zip(registers, estimates)
            ]
        return concatenate(estimates)

    def inverse_root(self, x: Value) -> Value:
        def invert_register(register: Value) -> Value:
            # An 8-bit estimate is refined by two Newton-Raphson steps. These keep zero and infinity, unless a NaN
            # from their product enters.
            estimate = emit_neon("frsqrte.v4f32", F32, 4, register)
            root = self.update_extremum(register.constant_like(0), register * estimate, "maximum")
            factor = emit_neon("frsqrts.v4f32", F32, 4, root, estimate)
            estimate *= factor
            return estimate * emit_neon("frsqrts.v4f32", F32, 4, root * factor, estimate)

        return concatenate([invert_register(register) for register in x.splat(4).split(4)]).resize(x.lanes)

    def minimum(self, x: Value, bound: Number) -> Value:
        return x.call_intrinsic("minimum", bound) if x.dtype in (F16, F32) else super().minimum(x, bound)

    def maximum(self, x: Value, bound: Number) -> Value:
        return x.call_intrinsic("maximum", bound) if x.dtype in (F16, F32) else super().maximum(x, bound)

    def update_extremum(self, extremum: Value, x: Value, operation: str) -> Value:
        if x.dtype in (F16, F32):
            return extremum.call_intrinsic("maxnum" if operation == "maximum" else "minnum", x)
        return super().update_extremum(extremum, x, operation)

    def accumulate_bytes(self, sums: Value, values: Value) -> Value:
        # LLVM merges the second pairwise addition with the accumulation.
        pairs = emit_neon(f"{'s' if values.dtype == I8 else 'u'}addlp.v8i16.v16i8", I16, 8, values)
        return sums + emit_neon("saddlp.v4i32.v8i16", I32, 4, pairs)

    def to_biased_float(self, x: Value, zero_point: int) -> Value:
        # Widening in two separate steps lets the second include the integer addition.
        words = concatenate([register.make_opaque("w") for register in x.cast(I16).split(8)]).resize(x.lanes)
        return super().to_biased_float(words, zero_point)

    def subtract_zero_point(self, x: Value, zero_point: int) -> Value:
        if x.lanes < 4 or x.dtype not in (*BYTES, I16):
            return super().subtract_zero_point(x, zero_point)
        # scvtf has a quarter of the throughput of fsub.
        return self.to_biased_float(x, 0) - (ROUNDING_BIAS + zero_point)

    def quantize(self, x: Value, dtype: DType, zero_point: int, is_small: bool) -> Value:
        # fcvtns has a quarter of the throughput of fadd. Beyond the range of the rounding bias the bits of the sum are
        # wrong, but they are still monotonic, so they saturate to the correct limit.
        if is_small and dtype in BYTES:
            parity = zero_point % 2  # Adding an odd number before rounding would make ties round the other way.
            words = (x + (ROUNDING_BIAS + zero_point - parity)).bitcast(I32).cast(I16)
            if parity:
                words = words + parity
        else:
            words = _saturate_to_words(x + ROUNDING_BIAS, zero_point)
        return (_saturate_to_bytes(words, dtype) if dtype in BYTES else words).resize(x.lanes)

    def saturate_biased(self, x: Value, is_small: bool) -> Value:
        words = x.bitcast(I32).cast(I16) if is_small else _saturate_to_words(x, 0)
        return _saturate_to_bytes(words, I8).resize(x.lanes)

    def multiply_by_fraction(self, x: Value, fraction: Value) -> Value:
        return emit_neon("sqrdmulh.v8i16", I16, 8, x, fraction)

    def multiply_high(self, x: Value, factor: Value) -> Value:
        pairs = zip(x.split(8), factor.split(8))
        return concatenate([emit_neon("sqdmulh.v8i16", I16, 8, *pair) for pair in pairs]).resize(x.lanes)

    def shuffle_bytes(self, windows: Sequence[Pointer], indices: Value) -> Value:
        return emit_neon("tbl1.v16i8", indices.dtype, 16, windows[0].load(16), indices)

    def lookup(self, table: Pointer, indices: Value) -> Value:
        # One instruction covers 64 bytes of the table, and ignores the indices that are out of that range.
        registers = indices.split(16)
        entries: list[Value] = []
        for start in range(0, 256, 64):
            quarter = [(table + start + offset).load(16) for offset in range(0, 64, 16)]
            if entries:
                registers = [(register - 64).make_opaque("w") for register in registers]
                entries = [self._merge_lookup(entry, quarter, register) for entry, register in zip(entries, registers)]
            else:
                entries = [emit_neon("tbl4.v16i8", table.dtype, 16, *quarter, register) for register in registers]
        return concatenate(entries).resize(indices.lanes)

    def _merge_lookup(self, entries: Value, quarter: Sequence[Value], indices: Value) -> Value:
        """Fill in the lanes of `entries` whose `indices` are inside `quarter`, which is 64 bytes of the table."""
        return emit_neon("tbx4.v16i8", entries.dtype, 16, entries, *quarter, indices)


class NeonInOrder(Neon):
    """Armv8.0, tuned for the Cortex-A53, where a 128-bit load takes two cycles and no multiply-add issues beside it."""

    # A Pi 3 does 22 billion multiply-adds and 2.2 GB per second.
    costs = Costs(load=2, stall=1, byte_products=4.5, weight_fetch=40, cache_bytes=2**19)
    winograd_micro_kernel = ByLaneWordMicroKernel
    reloads_constants = False


class NeonDot(Neon):
    """Armv8.2 with dot products and float16 arithmetic, tuned for the Cortex-A76."""

    # A Pi 5 does 77 billion multiply-adds and 10 GB per second.
    costs = Costs(weight_fetch=31, core_transfer=1.3, cache_bytes=2**21)
    byte_micro_kernel = DotMicroKernel
    winograd_micro_kernel = None
    half_micro_kernel = HalfMicroKernel
    has_slow_division = False

    @property
    def core_cache_bytes(self) -> int:
        return self.cache_bytes // 4  # A Pi 5 has 512 KB in each core, and shares 2 MB.

    def accumulate_bytes(self, sums: Value, values: Value) -> Value:
        mnemonic = "sdot" if values.dtype == I8 else "udot"
        return emit_neon(f"{mnemonic}.v4i32.v16i8", I32, 4, sums, values, values.constant_like(1))

    def _merge_lookup(self, entries: Value, quarter: Sequence[Value], indices: Value) -> Value:
        # On these cores tbx is slower than tbl followed by orr.
        return entries | emit_neon("tbl4.v16i8", entries.dtype, 16, *quarter, indices)


class NeonMatrix(NeonDot):
    """Armv8.6 with int8 and bfloat16 matrix multiplies."""

    bfloat16_micro_kernel = BrainFloatMicroKernel
    matrix_micro_kernel = MatrixMicroKernel
