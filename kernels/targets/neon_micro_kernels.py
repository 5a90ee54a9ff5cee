"""The micro-kernels of Arm cores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph.tensor import F16, F32, I8, I16, I32, I64, Array, DType, ceil_div
from ..language import BFLOAT16, Pointer, Value, concatenate, round_up_to_power_of_two
from ..machines import ARMV7
from .micro_kernels import FloatMicroKernel, MicroKernel, WideningMicroKernel

_ARMV7_NAMES = {
    "frecpe": "vrecpe",
    "frecps": "vrecps",
    "frsqrte": "vrsqrte",
    "frsqrts": "vrsqrts",
    "saddlp": "vpaddls",
    "smull": "vmulls",
    "sqdmulh": "vqdmulh",
    "sqrdmulh": "vqrdmulh",
    "sqxtn": "vqmovns",
    "sqxtun": "vqmovnsu",
    "uaddlp": "vpaddlu",
}


def emit_neon(name: str, dtype: DType, lanes: int, *args: Value) -> Value:
    """Call the NEON intrinsic `name`, which returns `lanes` lanes of `dtype`.

    An instruction that both AArch64 and Armv7 have is given by its AArch64 name.
    """
    function = args[0].function
    if function.machine != ARMV7:
        return function.call_intrinsic(f"aarch64.neon.{name}", args, dtype, lanes)
    mnemonic, dot, types = name.partition(".")
    return function.call_intrinsic(f"arm.neon.{_ARMV7_NAMES.get(mnemonic, mnemonic)}{dot}{types}", args, dtype, lanes)


def zip_registers(first: Value, second: Value, element_dtype: DType) -> list[Value]:
    """Return zip1 and zip2 of `first` and `second`: their low halves interleaved, and their high halves."""
    left, right = first.bitcast(element_dtype), second.bitcast(element_dtype)

    def zip_half(lanes: range) -> Value:
        zipped = left.shuffle([lane + offset for lane in lanes for offset in (0, left.lanes)], right)
        return zipped.make_opaque("w").bitcast(first.dtype)  # LLVM would otherwise merge zips into a slower `tbl`.

    # The high halves come first, so that the low halves can be interleaved in place.
    high = zip_half(range(left.lanes // 2, left.lanes))
    return [zip_half(range(left.lanes // 2)), high]


class ByLaneFloatMicroKernel(FloatMicroKernel):
    """fmla, with its activation taken from a lane of a register."""

    groups_per_load = 4


class HalfMicroKernel(ByLaneFloatMicroKernel):
    """fmla on float16 operands and accumulators."""

    activation = weight = F16
    max_block_terms = 96
    max_terms_after_bias = 64

    @property
    def lanes(self) -> int:
        return 8


class ByLaneWordMicroKernel(MicroKernel):
    """smlal, with its activation taken from a lane of a register."""

    activation = weight = I16
    groups_per_load = 4

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return sums + emit_neon("smull.v4i32", I32, 4, weights, activations)


class WholeRegisterWordMicroKernel(WideningMicroKernel):
    """smlal and smlal2 on the two halves of a register of channels, for depthwise convolutions."""

    activation = I16
    vectors_per_load = 1
    registers_per_sum = 2

    @property
    def lanes(self) -> int:
        return 8


class PairwiseMicroKernel(MicroKernel):
    """smull, smlal2 and sadalp: bytes are multiplied into 16 bits, and adjacent products are added to the sums."""

    activation = weight = I8
    group_size = 4
    group_parts = groups_per_load = 2
    temporary_count = 7
    lowest_byte_weight = -127
    adds_in_16_bits = True
    """Whether two products are added before they are widened."""

    def broadcast(self, source: Pointer, count: int) -> list[Value]:
        pairs = self.isa.load(source, count, max(4, round_up_to_power_of_two(count))).bitcast(I16)
        # LLVM uses the high-half multiply only if the operand is a whole register.
        repeated = [pairs.shuffle([pair] * 8).bitcast(I8) for pair in range(2 * ceil_div(count, 4))]
        return [concatenate([low, high.make_opaque("w")]) for low, high in zip(repeated[::2], repeated[1::2])]

    def accumulate_row(self, sums: Sequence[Value], activations: Value, columns: Sequence[Value]) -> list[Value]:
        # Each instruction is issued for all the columns in turn, so that an in-order core never waits for a result.
        low_pair, _, _, high_pair = activations.split(8)
        low_weights, high_weights = zip(*(column.split(8) for column in columns))
        low_products = [emit_neon("smull.v8i16", I16, 8, low_pair, weights) for weights in low_weights]
        self.isa.pin(low_products)
        high_products = [emit_neon("smull.v8i16", I16, 8, high_pair, weights) for weights in high_weights]
        term_rows = [low_products, high_products]
        if self.adds_in_16_bits:
            term_rows = [[low + high for low, high in zip(low_products, high_products)]]
            self.isa.pin(term_rows[0])
        for terms in term_rows:
            sums = [total + emit_neon("saddlp.v4i32.v8i16", I32, 4, term) for total, term in zip(sums, terms)]
            self.isa.pin(sums)
        return list(sums)


class FullRangePairwiseMicroKernel(PairwiseMicroKernel):
    """The pairwise micro-kernel for weights that reach -128, where two products of -128 * -128 overflow 16 bits."""

    lowest_byte_weight = -128
    adds_in_16_bits = False


class ByteProductMicroKernel(MicroKernel):
    """smull, smlal and saddw, for depthwise weights within +-127, where two products fit in 16 bits."""

    activation = weight = I8
    vectors_per_load = terms_per_step = registers_per_sum = temporary_count = 2

    @property
    def lanes(self) -> int:
        return 8

    def interleave(self, taps: Sequence[Value]) -> list[Value]:
        return taps[0].split(8)

    def accumulate_subtotal(self, subtotal: Value | None, activations: Value, weights: Value) -> Value:
        products = emit_neon("smull.v8i16", I16, 8, activations, weights)
        return products if subtotal is None else subtotal + products

    def add_subtotal(self, sums: Value, subtotal: Value) -> Value:
        return sums + subtotal.make_opaque("w").cast(I32)


class ByteTripleMicroKernel(ByteProductMicroKernel):
    """The same instructions for depthwise weights so small that three products fit in 16 bits."""

    terms_per_step = 3


class DotMicroKernel(MicroKernel):
    """sdot: four products of bytes per lane."""

    activation = weight = I8
    group_size = groups_per_load = vectors_per_load = 4

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return emit_neon("sdot.v4i32.v16i8", I32, 4, sums, weights, activations.bitcast(I8))


class MatrixMicroKernel(MicroKernel):
    """smmla: each accumulator holds two channels at each of two positions."""

    activation = weight = I8
    group_size = 8
    groups_per_load = positions_per_step = 2

    def init_accumulators(self, bias: Pointer, position_count: int, vector_count: int) -> list[Value]:
        sums = []
        for _ in range(ceil_div(position_count, 2)):
            bias_pairs = self.isa.make_opaque(bias).cast(I64)
            sums += [bias_pairs[pair].splat(2).bitcast(bias.dtype) for pair in range(2 * vector_count)]
        return sums

    def multiply(self, sums: list[Value], sources: Sequence[Pointer], input_count: int, weights: Pointer) -> None:
        source_pairs = [sources[row : row + 2] for row in range(0, len(sources), 2)]
        column_count = len(sums) // len(source_pairs)
        load_size = 2 * self.group_size
        for start in range(0, input_count, load_size):
            count = min(input_count - start, load_size)
            rows = [self._load_position_pair([source + start for source in pair], count) for pair in source_pairs]
            for group in range(ceil_div(count, self.group_size)):
                first_column = (start // self.group_size + group) * column_count
                for column in range(column_count):
                    column_weights = (weights + (first_column + column) * load_size).load(load_size)
                    for index, row in zip(range(column, len(sums), column_count), rows):
                        sums[index] = self.accumulate(sums[index], row[group], column_weights)
                    if column % 2:  # Pinning after every second column lets the weights load in pairs.
                        self.isa.pin(sums[column - 1 :: column_count] + sums[column::column_count])

    def finalize_accumulators(self, sums: list[Value], position_count: int) -> list[list[Value]]:
        vector_pairs = [zip_registers(low, high, I64) for low, high in zip(sums[::2], sums[1::2])]
        vector_count = len(vector_pairs) // ceil_div(position_count, 2)
        return [
            [pair[position % 2] for pair in vector_pairs[position // 2 * vector_count :][:vector_count]]
            for position in range(position_count)
        ]

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return emit_neon("smmla.v4i32.v16i8", I32, 4, sums, activations, weights)

    def _load_position_pair(self, sources: Sequence[Pointer], count: int) -> list[Value]:
        """Load `count` inputs from one or two `sources`. Return a register per group, with that group from each."""
        loaded = [self.isa.load(source, count, 8 if count <= 8 else 16).resize(16) for source in sources]
        return zip_registers(loaded[0], loaded[-1], I64)


class BrainFloatMicroKernel(MatrixMicroKernel):
    """bfmmla: float32 inputs are rounded to bfloat16, which has eight bits of precision, and summed in float32."""

    activation, weight = F32, BFLOAT16
    group_size = 4

    def convert_weights(self, weights: Array) -> Array:
        bits = np.ascontiguousarray(weights, F32).view(np.uint32)
        rounded_to_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.asarray(np.where(np.isnan(weights), 0x7FC0, rounded_to_even), BFLOAT16)

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return emit_neon("bfmmla", F32, 4, sums, activations, weights)

    def _load_position_pair(self, sources: Sequence[Pointer], count: int) -> list[Value]:
        loaded = [self.isa.load(source, count, 8).split(4) for source in sources]
        return [concatenate(pair).cast(BFLOAT16) for pair in zip(loaded[0], loaded[-1])]
