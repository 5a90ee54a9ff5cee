"""x86-64 instruction sets: AVX2, and AVX-512 with VNNI."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...graph.ops.functions import ROUNDING_BIAS_BITS
from ...graph.tensor import BOOL, BYTES, F32, I8, I16, I32, I64, U8, DType
from ..language import Pointer, Value, concatenate
from .costs import Costs
from .low_bit_micro_kernels import Avx2LowBitMicroKernel
from .micro_kernels import GemmInstructionSet, MicroKernel, WordPairMicroKernel

_BLOCK_BYTES = 16
"""Pack, unpack and byte shuffle instructions work within blocks of this size."""


class Avx2WordPairMicroKernel(WordPairMicroKernel):
    """vpmaddwd. It also serves 8-bit activations, stored in 16 bits, because the byte multiply of AVX2 saturates."""

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        args = [activations.bitcast(I16), weights]
        return sums + sums.function.call_intrinsic("x86.avx2.pmadd.wd", args, I32, self.lanes)


class VnniWordPairMicroKernel(WordPairMicroKernel):
    """vpdpwssd: two products of 16-bit integers per lane."""

    temporary_count = 0

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        args = [sums, activations.bitcast(I32), weights.bitcast(I32)]
        return sums.function.call_intrinsic("x86.avx512.vpdpwssd.512", args, I32, self.lanes)


class VnniMicroKernel(MicroKernel):
    """vpdpbusd: four products of unsigned by signed bytes per lane."""

    activation, weight = U8, I8
    group_size = vectors_per_load = 4

    def load_weights(self, source: Pointer) -> Value:
        return source.cast(I32).load(self.lanes)

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        args = [sums, activations.bitcast(I32), weights.bitcast(I32)]
        return sums.function.call_intrinsic("x86.avx512.vpdpbusd.512", args, I32, self.lanes)


class Avx2(GemmInstructionSet):
    """AVX2 with FMA and F16C."""

    vector_bytes = 32
    has_multiply_add = has_rounding = has_float16 = True
    byte_micro_kernel: type[MicroKernel] = Avx2WordPairMicroKernel
    word_micro_kernel: type[MicroKernel] = Avx2WordPairMicroKernel
    winograd_micro_kernel: type[MicroKernel] | None = Avx2WordPairMicroKernel
    costs = Costs(transposition=8, sparse_product=1.4, byte_products=16, core_transfer=14)  # Measured on a Zen 5.

    @property
    def band_bytes(self) -> int:
        return 8 * self.cache_bytes  # This stands for the L3 cache.

    @property
    def core_cache_bytes(self) -> int:
        return self.cache_bytes

    def select_low_bit_micro_kernel(self, bits: int) -> MicroKernel | None:
        is_avx2 = self.byte_micro_kernel is Avx2WordPairMicroKernel  # VNNI multiplies widened bytes at full speed.
        return Avx2LowBitMicroKernel(self, bits) if is_avx2 else None

    def interleave(self, vectors: Sequence[Value]) -> list[Value]:
        if len(vectors) == 1:
            return super().interleave(vectors)
        # Distributing each register's 32-bit words over the blocks first makes the unpacks leave the lanes in order.
        register_lanes = self.vector_bytes // vectors[0].dtype.itemsize
        block_count = self.vector_bytes // _BLOCK_BYTES
        run_length = 4 // len(vectors)
        mask = [
            (word // run_length * block_count + block) * run_length + word % run_length
            for block in range(block_count)
            for word in range(4)
        ]
        permuted = [
            vector.resize(register_lanes).bitcast(I32).shuffle(mask).bitcast(vector.dtype) for vector in vectors
        ]
        registers = self._unpack(*permuted[:2])
        if len(vectors) == 4:
            pairs = zip(registers, self._unpack(*permuted[2:]))
            registers = [half for low, high in pairs for half in self._unpack(low.bitcast(I16), high.bitcast(I16))]
        return registers

    def quantize(self, x: Value, dtype: DType, zero_point: int, is_small: bool) -> Value:
        if dtype not in BYTES:
            return super().quantize(x, dtype, zero_point, is_small)
        # The conversion turns anything that is too large for int32 into the most negative value.
        clamped = x if is_small else self.minimum(x, 2**16)
        integers = [self._round_to_int32(register) for register in clamped.split(self.lanes)]
        return self._saturate_to_bytes(integers, dtype, zero_point).resize(x.lanes)

    def saturate_biased(self, x: Value, is_small: bool) -> Value:
        # The subtraction would wrap around for the bits of a negative float.
        bits = x.bitcast(I32) if is_small else self.maximum(x.bitcast(I32), 0)
        return self._saturate_to_bytes((bits - ROUNDING_BIAS_BITS).split(self.lanes), I8, 0).resize(x.lanes)

    def _saturate_to_bytes(self, integers: Sequence[Value], dtype: DType, zero_point: int) -> Value:
        """Return the int32 registers `integers` plus `zero_point`, saturated to the 8-bit `dtype` and concatenated."""
        block_count = self.vector_bytes // _BLOCK_BYTES
        order_mask = [block * 4 + vector for vector in range(4) for block in range(block_count)]
        results = []
        for start in range(0, len(integers), 4):
            group = integers[start : start + 4]
            pairs = [group[:2], group[2:]] if len(group) == 4 else [[group[0], group[-1]]]
            words = [self._pack("packssdw", I16, *pair) for pair in pairs]
            if zero_point:
                words = [register.call_intrinsic("sadd.sat", zero_point) for register in words]
            packed = self._pack("packsswb" if dtype == I8 else "packuswb", dtype, words[0], words[-1])
            results.append(packed.bitcast(I32).shuffle(order_mask).bitcast(dtype))
        return concatenate(results)

    def inverse_root(self, x: Value) -> Value:
        function = x.function
        estimates = [function.call_intrinsic("x86.avx.rsqrt.ps.256", [part], F32, 8) for part in x.splat(8).split(8)]
        estimate = concatenate(estimates).resize(x.lanes)
        # This is one Newton-Raphson step. For zero and infinity its factor is NaN, which the minimum discards.
        factor = self.multiply_add(x * estimate, estimate * -0.5, x.constant_like(1.5))
        result = [estimate * self.update_extremum(x.constant_like(1.5), factor, "minimum")]
        # The estimate takes a denormal for zero, which makes the result negative infinity.
        is_suspect = result[0].equals(-math.inf)
        with function.if_then(is_suspect.splat(8).reduce_or(), result, is_unlikely=True):
            result[0] = is_suspect.select(super().inverse_root(x), result[0])
        return result[0]

    def accumulate_bytes(self, sums: Value, values: Value) -> Value:
        function = sums.function
        if values.dtype == U8:  # Each 64-bit sum of absolute differences is an int32 sum and a zero.
            args = [values, values.constant_like(0)]
            return sums + function.call_intrinsic("x86.avx2.psad.bw", args, I64, self.lanes // 2).bitcast(I32)
        pairs = function.call_intrinsic("x86.avx2.pmadd.ub.sw", [values.constant_like(1), values], I16, 2 * self.lanes)
        return Avx2WordPairMicroKernel(self).accumulate(sums, pairs, pairs.constant_like(1))

    def multiply_by_fraction(self, x: Value, fraction: Value) -> Value:
        return x.function.call_intrinsic(self._get_intrinsic_name("pmul.hr.sw"), [x, fraction], I16, x.lanes)

    def split_base_and_delta(self, pairs: Value) -> tuple[Value, Value]:
        function, pair_count = pairs.function, pairs.lanes // 2
        name = self._get_intrinsic_name("pmadd.ub.sw" if pair_count == 16 else "pmaddubs.w")
        base, delta = (
            function.call_intrinsic(name, [pairs, function.make_constant(factors, I8, pair_count)], I16, pair_count)
            for factors in ([64, 0], [-64, 64])
        )
        return base, delta

    def shuffle_bytes(self, windows: Sequence[Pointer], indices: Value) -> Value:
        args = [concatenate([window.load(_BLOCK_BYTES) for window in windows]), indices]
        return indices.function.call_intrinsic(self._get_intrinsic_name("pshuf.b"), args, indices.dtype, indices.lanes)

    def lookup(self, table: Pointer, indices: Value) -> Value:
        registers = indices.bitcast(U8).split(self.vector_bytes)
        return concatenate([self._lookup_register(table, register) for register in registers]).resize(indices.lanes)

    def _lookup_register(self, table: Pointer, indices: Value) -> Value:
        """Look up one register of `indices`, with one shuffle for each 16 entries of `table`."""

        # LLVM would share the table's loads between registers, and spill them.
        table = table.address.make_opaque("r").as_pointer(table.dtype)

        def shuffle_block(start: int, block_indices: Value) -> Value:
            entries = (table + start).load(_BLOCK_BYTES).shuffle([lane % _BLOCK_BYTES for lane in range(indices.lanes)])
            args = [entries, block_indices]
            return table.function.call_intrinsic(self._get_intrinsic_name("pshuf.b"), args, table.dtype, indices.lanes)

        # A shuffle uses the low four bits of an index, and returns zero if the top bit is set. Blends test the others.
        flipped = indices ^ 0x80
        shifted = [indices.bitcast(I8)]
        for _ in range(3):
            shifted.append(shifted[-1] + shifted[-1])

        def select_block(start: int, bit: int) -> Value:
            if bit == 3:
                return shuffle_block(start, indices) | shuffle_block(start + 128, flipped)
            low = select_block(start, bit - 1)
            return (shifted[7 - bit] < 0).select(select_block(start + 2**bit, bit - 1), low)

        return select_block(0, 6)

    def _get_intrinsic_name(self, mnemonic: str) -> str:
        return f"x86.avx2.{mnemonic}"

    def _round_to_int32(self, x: Value) -> Value:
        return x.function.call_intrinsic("x86.avx.cvt.ps2dq.256", [x], I32, self.lanes)

    def _pack(self, mnemonic: str, dtype: DType, low: Value, high: Value) -> Value:
        return low.function.call_intrinsic(self._get_intrinsic_name(mnemonic), [low, high], dtype, 2 * low.lanes)

    def _unpack(self, first: Value, second: Value) -> list[Value]:
        """Interleave `first` and `second` within each block. Return the results for the low and the high halves."""
        block_lanes = _BLOCK_BYTES // first.dtype.itemsize
        low_mask = [
            offset + start + lane
            for start in range(0, first.lanes, block_lanes)
            for lane in range(block_lanes // 2)
            for offset in (0, first.lanes)
        ]
        high_mask = [lane + block_lanes // 2 for lane in low_mask]
        return [first.shuffle(low_mask, second), first.shuffle(high_mask, second)]


class Avx512(Avx2):
    """AVX-512 with VNNI."""

    vector_bytes = 64
    register_count = 32
    long_copy_bytes = 2048
    """AVX2 copies with a loop, since `rep movsb` has half its speed on a Zen 1, and is no faster on a Zen 3."""
    byte_micro_kernel = VnniMicroKernel
    word_micro_kernel = VnniWordPairMicroKernel
    winograd_micro_kernel = None

    def load(self, source: Pointer, count: int, lanes: int) -> Value:
        if not self._needs_mask(source, count, lanes):
            return super().load(source, count, lanes)
        function = source.function
        zeros = function.make_constant(0, source.dtype, lanes)
        args: list[Value | Pointer] = [source, function.make_constant(1, I32), _make_prefix_mask(zeros, count), zeros]
        return function.call_intrinsic(f"masked.load.{zeros.type_name}.p0", args, source.dtype, lanes)

    def store(self, target: Pointer, value: Value, count: int) -> None:
        if not self._needs_mask(target, count, value.lanes):
            return super().store(target, value, count)
        function = target.function
        args: list[Value | Pointer] = [value, target, function.make_constant(1, I32), _make_prefix_mask(value, count)]
        function.call_intrinsic(f"masked.store.{value.type_name}.p0", args)

    def copy(self, target: Pointer, source: Pointer, count: int) -> None:
        # This becomes `rep movsb`, which writes whole cache lines without fetching them first.
        function = source.function
        byte_count = function.make_constant(count * source.dtype.itemsize, I64)
        is_volatile = function.make_constant(0, BOOL)
        function.call_intrinsic("memcpy.inline.p0.p0.i64", [target, source, byte_count, is_volatile])

    def _needs_mask(self, pointer: Pointer, count: int, lanes: int) -> bool:
        """Return whether the last register of `count` elements needs over two unmasked accesses.

        Two or fewer are preferred, because a masked store delays nearby loads.
        """
        access_count = (count * pointer.dtype.itemsize % self.vector_bytes).bit_count()
        return access_count > 2 and lanes * pointer.dtype.itemsize >= 16

    def extract_signed_bits(self, x: Value, start: int, bit_count: int) -> Value:
        if x.dtype != I8:
            return super().extract_signed_bits(x, start, bit_count)
        # x86 cannot shift bytes, so this shifts words, and sign-extends each field as (field ^ sign_bit) - sign_bit.
        words, sign_bit = x.bitcast(I32), 1 << bit_count - 1
        fields = (words >> start if start else words) & 0x01010101 * (2 * sign_bit - 1)
        return (fields ^ 0x01010101 * sign_bit).bitcast(I8) - sign_bit

    def accumulate_bytes(self, sums: Value, values: Value) -> Value:
        ones = values.constant_like(1)
        unsigned, signed = (values, ones) if values.dtype == U8 else (ones, values)
        return VnniMicroKernel(self).accumulate(sums, unsigned, signed)

    def _get_intrinsic_name(self, mnemonic: str) -> str:
        return f"x86.avx512.{mnemonic}.512"

    def _round_to_int32(self, x: Value) -> Value:
        function = x.function
        all_lanes, current_rounding = function.make_constant(-1, I16), function.make_constant(4, I32)
        args = [x, function.make_constant(0, I32, self.lanes), all_lanes, current_rounding]
        return function.call_intrinsic("x86.avx512.mask.cvtps2dq.512", args, I32, self.lanes)


class Avx512Vbmi(Avx512):
    """AVX-512 with VNNI, VBMI and GFNI."""

    costs = Avx2.costs._replace(lookup=4)
    min_table_operations = 1

    def extract_signed_bits(self, x: Value, start: int, bit_count: int) -> Value:
        if (x.dtype, x.lanes) != (I8, 64):
            return super().extract_signed_bits(x, start, bit_count)
        # This is one affine transform over GF(2). Its matrix has a byte for each result bit, the highest bit first.
        matrix = np.array([1 << start + min(bit, bit_count - 1) for bit in reversed(range(8))] * 8, U8).view(I8)
        args = [x, x.function.make_constant(matrix.tolist(), I8), x.function.make_constant(0, I8)]
        return x.function.call_intrinsic("x86.vgf2p8affineqb.512", args, I8, 64)

    def _lookup_register(self, table: Pointer, indices: Value) -> Value:
        def lookup_half(start: int) -> Value:
            args = [(table + start).load(64), indices, (table + start + 64).load(64)]
            return table.function.call_intrinsic("x86.avx512.vpermi2var.qi.512", args, table.dtype, 64)

        return (indices < 128).select(lookup_half(0), lookup_half(128))


def _make_prefix_mask(vector: Value, count: int) -> Value:
    """Return a mask with the width of `vector` that selects its first `count` lanes."""
    return vector.function.make_constant([lane < count for lane in range(vector.lanes)], BOOL)
