"""32-bit Arm with NEON: the Raspberry Pi 2, and later models under a 32-bit operating system.

It has half as many registers as AArch64, and each half of a register can be addressed separately. Its vector
instructions flush denormals to zero, and cannot divide or round.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.tensor import F16, F32, I8, I16, I32, DType
from ..language import Pointer, Value, concatenate
from ..machines import ARMV7
from . import neon_micro_kernels
from .costs import Costs
from .micro_kernels import MicroKernel
from .neon import Neon
from .neon_micro_kernels import ByLaneFloatMicroKernel, emit_neon
from .portable import InstructionSet


def _load_register_pair(source: Pointer) -> list[Value]:
    """Load two consecutive registers from `source` with one instruction."""
    function = source.function
    vector = function.make_constant(0, source.dtype, 16 // source.dtype.itemsize)
    name = f"arm.neon.vld1x2.{vector.type_name}.p0"
    return function.call_multi_result_intrinsic(name, [source], source.dtype, vector.lanes, 2)


def _split_into_halves(registers: Sequence[Value]) -> list[Value]:
    return [half for register in registers for half in register.split(8)]


class _PairLoadingMicroKernel(MicroKernel):
    """A base for micro-kernels that load their weights two registers at a time."""

    def load_columns(self, source: Pointer, count: int) -> list[Value]:
        column_size = self.lanes * self.group_size
        columns: list[Value] = []
        if type(source) is Pointer:  # A subclass points to low-bit weights, which it unpacks as it loads them.
            for pair in range(count // 2):
                columns += _load_register_pair(source + 2 * pair * column_size)
        return columns + super().load_columns(source + len(columns) * column_size, count - len(columns))


class UnfusedMicroKernel(_PairLoadingMicroKernel, ByLaneFloatMicroKernel):
    """vmla, which rounds the product. The fused vfma cannot take its activation from a lane."""

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return sums + weights * activations


class PairwiseMicroKernel(_PairLoadingMicroKernel, neon_micro_kernels.PairwiseMicroKernel):
    """vmull, vmlal and vpadal. One load broadcasts both pairs of activations of a group."""

    groups_per_load = 1
    temporary_count = 5

    def broadcast(self, source: Pointer, count: int) -> list[Value]:
        if count < self.group_size:
            pairs = self.isa.load(source, count, self.group_size).bitcast(I16)
            halves = [pairs.shuffle([pair] * 4) for pair in range(2)]
        else:
            function = source.function
            alignment = function.make_constant(1, I32)
            halves = function.call_multi_result_intrinsic("arm.neon.vld2dup.v4i16.p0", [source, alignment], I16, 4, 2)
        return [concatenate([half.bitcast(I8) for half in halves])]

    def accumulate_row(self, sums: Sequence[Value], activations: Value, columns: Sequence[Value]) -> list[Value]:
        totals = []
        for total, column in zip(sums, columns):
            operand_pairs = zip(activations.split(8), column.split(8))
            terms = [emit_neon("smull.v8i16", I16, 8, *operands) for operands in operand_pairs]
            if self.adds_in_16_bits:
                terms = [terms[0] + terms[1]]
            for term in terms:
                total = emit_neon("vpadals.v4i32.v8i16", I32, 4, total, term)
            totals.append(total)
        self.isa.pin(totals)
        return totals


class FullRangePairwiseMicroKernel(PairwiseMicroKernel):
    """The pairwise micro-kernel for weights that reach -128, where two products of -128 * -128 overflow 16 bits."""

    lowest_byte_weight = -128
    adds_in_16_bits = False


class Neon32(Neon):
    """Armv7-A with NEON and VFPv4."""

    machine = ARMV7
    register_count = 16
    costs = Costs(load=1, lookup=40, weight_fetch=21, cache_bytes=2**19)
    has_rounding = reloads_constants = False
    float_micro_kernel = UnfusedMicroKernel
    pairwise_micro_kernel = PairwiseMicroKernel
    full_range_micro_kernel = FullRangePairwiseMicroKernel
    winograd_micro_kernel = neon_micro_kernels.ByLaneWordMicroKernel
    update_extremum = InstructionSet.update_extremum
    make_opaque = InstructionSet.make_opaque

    def cast(self, x: Value, dtype: DType) -> Value:
        # LLVM has no float16 vectors on Armv7, and would convert lane by lane.
        if (x.dtype, dtype) == (F16, F32):
            registers = [emit_neon("vcvthf2fp", F32, 4, register) for register in x.bitcast(I16).split(4)]
        elif (x.dtype, dtype) == (F32, F16):
            registers = [emit_neon("vcvtfp2hf", I16, 4, register) for register in x.split(4)]
        else:
            return super().cast(x, dtype)
        return concatenate(registers).resize(x.lanes).bitcast(dtype)

    def shuffle_bytes(self, windows: Sequence[Pointer], indices: Value) -> Value:
        table = windows[0].load(16).split(8)
        return concatenate([emit_neon("vtbl2", indices.dtype, 8, *table, half) for half in indices.split(8)])

    def lookup(self, table: Pointer, indices: Value) -> Value:
        # One instruction covers 32 bytes of the table, and ignores the indices that are out of that range.
        registers = indices.split(16)
        entries: list[Value] = []
        for start in range(0, 256, 32):
            subtable = _split_into_halves(_load_register_pair(table + start))
            halves = _split_into_halves(registers)
            if entries:
                entries = [
                    emit_neon("vtbx4", table.dtype, 8, entry, *subtable, half) for entry, half in zip(entries, halves)
                ]
            else:
                entries = [emit_neon("vtbl4", table.dtype, 8, *subtable, half) for half in halves]
            registers = [(register - 32).make_opaque("w") for register in registers]
        return concatenate(entries).resize(indices.lanes)
