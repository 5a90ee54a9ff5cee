"""Micro-kernels that multiply int8 activations by 4-bit or 2-bit weights, without extending the weights' signs.

Each byte of a register of weights has one bit field for each of several vectors of output channels. A field holds its
weight plus an offset that makes it unsigned, so a mask extracts it. That adds the offset times the sum of the
activations to every channel, and the accumulators start from the negative of that term.

The accumulators cover one segment of the inputs at a time. A segment's header holds their initial values.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from ...graph.ops.functions import ROUNDING_BIAS, ROUNDING_BIAS_BITS
from ...graph.tensor import F32, I8, I16, I32, U8, Array
from ..language import Pointer, Value
from .micro_kernels import MicroKernel
from .neon_micro_kernels import DotMicroKernel, PairwiseMicroKernel, emit_neon


@dataclass(frozen=True)
class LowBitMicroKernel(MicroKernel):
    """The base class, whose accumulators have two int16 lanes for each channel. Each gets half of the products."""

    bits: int
    activation = weight = I8
    group_size = 4
    min_block_vectors = 2
    max_tile_positions: ClassVar[dict[int, int]]
    """The tallest tile that fits in the registers, for each value of `bits`."""

    @property
    def field_count(self) -> int:
        return 8 // self.bits

    @property
    def block_vectors(self) -> int:
        """The number of vectors of output channels in a tile."""
        return max(self.field_count, self.min_block_vectors)

    @property
    def offset(self) -> int:
        return 1 << self.bits - 1

    @property
    def max_segment_inputs(self) -> int:
        """The longest segment whose sums cannot overflow.

        A lane starts from half of the correction, so half of the inputs contribute up to 128 (3 offset / 2 - 1) each,
        and the others up to 128 offset / 2. That is 30720 in all for 4 bits, and 24576 for 2 bits.
        """
        return 32 if self.bits == 4 else 128

    @property
    def header_bytes(self) -> int:
        return I32.itemsize

    def encode_weights(self, weights: Array) -> Array:
        """Return the bytes [..., register] that hold the int8 `weights` [..., fields, register]."""
        fields = (weights + self.offset).view(U8)
        encoded: Array = fields[..., 0, :].copy()
        for index in range(1, self.field_count):
            encoded |= fields[..., index, :] * np.uint8(1 << index * self.bits)
        return encoded

    def store_header(self, header: Pointer, input_sum: Value) -> None:
        """Write the `header` of a segment whose inputs add up to the int32 `input_sum`."""
        header.cast(I32).store((input_sum * (-self.offset // 2) & 0xFFFF) * 0x10001)

    def load_header(self, header: Pointer) -> list[Value]:
        """Return the initial accumulators of one position."""
        return [header.cast(I32).load().splat(self.lanes).bitcast(I16)] * self.block_vectors

    def multiply(self, sums: list[Value], sources: Sequence[Pointer], input_count: int, weights: Pointer) -> None:
        vector_count, register_bytes = self.block_vectors, self.isa.vector_bytes
        register_count = vector_count // self.field_count
        activations: dict[int, list[Value]] = {}
        for group in range(input_count // self.group_size):
            starts = (weights + (group * register_count + index) * register_bytes for index in range(register_count))
            columns = [field for start in starts for field in self.extract_fields(start.load(register_bytes))]
            for position, source in enumerate(sources):
                if group % self.groups_per_load == 0:
                    start = source + group * self.group_size
                    activations[position] = self.broadcast(start, self.groups_per_load * self.group_size)
                row = slice(position * vector_count, (position + 1) * vector_count)
                sums[row] = self.accumulate_row(sums[row], activations[position][group % self.groups_per_load], columns)
            self.isa.pin(sums)

    def extract_fields(self, register: Value) -> list[Value]:
        """Return one register of multiplicands for each field of the bytes in `register`."""
        unsigned = register.bitcast(U8)
        shifted = [unsigned, *(unsigned >> start for start in range(self.bits, 8, self.bits))]
        return [(field & 2 * self.offset - 1).bitcast(I8) for field in shifted]

    def convert_to_integers(self, sums: Sequence[Value]) -> list[Value]:
        """Return the int32 sums of products that `sums`, the accumulators of one position, represent."""
        raise NotImplementedError

    def convert_to_floats(self, sums: Sequence[Value], input_count: int) -> list[Value]:
        """Return those sums, over `input_count` inputs, as float32 and multiplied by `list_float_factors`."""
        return [total.cast(F32) for total in self.convert_to_integers(sums)]

    def list_float_factors(self, input_count: int) -> list[int]:
        """Return the power of two by which `convert_to_floats` multiplies each vector."""
        return [1] * self.block_vectors


class Avx2LowBitMicroKernel(LowBitMicroKernel):
    """vpmaddubsw and vpaddw. The fields are too small for the multiply to saturate."""

    temporary_count = 3
    max_tile_positions: ClassVar[dict[int, int]] = {4: 5, 2: 2}

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        function = sums.function
        products = function.call_intrinsic("x86.avx2.pmadd.ub.sw", [weights, activations.bitcast(I8)], I16, sums.lanes)
        # LLVM would reassociate the additions of an unrolled segment, and spill the products.
        total = (sums + products).make_opaque("x")
        function.force_evaluation([total], "x")
        return total

    def convert_to_integers(self, sums: Sequence[Value]) -> list[Value]:
        function = sums[0].function
        ones = sums[0].constant_like(1)
        return [function.call_intrinsic("x86.avx2.pmadd.wd", [total, ones], I32, self.lanes) for total in sums]


class PairwiseLowBitMicroKernel(LowBitMicroKernel):
    """smlal and smlal2, with one saddlp for each segment."""

    group_parts = groups_per_load = 2
    min_block_vectors = 4  # Four vectors share the two `dup` instructions of a group.
    temporary_count = 5
    max_tile_positions: ClassVar[dict[int, int]] = {4: 4, 2: 4}
    broadcast = PairwiseMicroKernel.broadcast

    def load_header(self, header: Pointer) -> list[Value]:
        return [header.cast(I16).load(8, is_volatile=True) for _ in range(self.block_vectors)]

    @property
    def header_bytes(self) -> int:
        return self.isa.vector_bytes  # Loading a whole register occupies no vector pipe, and a broadcast does.

    def store_header(self, header: Pointer, input_sum: Value) -> None:
        header.cast(I16).store((input_sum * (-self.offset // 2)).cast(I16).splat(8))

    def accumulate_row(self, sums: Sequence[Value], activations: Value, columns: Sequence[Value]) -> list[Value]:
        low_pair, _, _, high_pair = activations.split(8)
        for half, pair in enumerate((low_pair, high_pair)):
            products = (emit_neon("smull.v8i16", I16, 8, pair, column.split(8)[half]) for column in columns)
            sums = [total + product for total, product in zip(sums, products)]
            self.isa.pin(sums)
        return list(sums)

    def convert_to_integers(self, sums: Sequence[Value]) -> list[Value]:
        return [emit_neon("saddlp.v4i32.v8i16", I32, 4, total) for total in sums]


class DotLowBitMicroKernel(LowBitMicroKernel):
    """sdot on fields that are masked in place, so that nothing is shifted.

    Accumulator k multiplies fields 0 to k as one number, and the last one multiplies the whole signed byte, which needs
    no mask. The difference of accumulators k and k - 1 is then the sum for field k, times 2 ** (k * bits).
    """

    groups_per_load = 4
    temporary_count = 2
    max_tile_positions: ClassVar[dict[int, int]] = {4: 5, 2: 4}
    accumulate = DotMicroKernel.accumulate

    @property
    def max_segment_inputs(self) -> int:
        return 2**16

    @property
    def header_bytes(self) -> int:
        return (self.field_count - 1) * self.isa.vector_bytes

    def encode_weights(self, weights: Array) -> Array:
        encoded: Array = super().encode_weights(weights) ^ np.uint8(0x80)  # The top field has no offset.
        return encoded

    def store_header(self, header: Pointer, input_sum: Value) -> None:
        total_offset = 0
        for index in range(self.field_count - 1):
            total_offset += self.offset << index * self.bits
            initial = input_sum * -total_offset + ROUNDING_BIAS_BITS
            (header.cast(I32) + index * self.lanes).store(initial.splat(self.lanes))

    def load_header(self, header: Pointer) -> list[Value]:
        # A second load occupies no vector pipe, and a copy of the register does.
        indices = [*range(self.field_count - 1), self.field_count - 2]
        return [(header.cast(I32) + index * self.lanes).load(self.lanes, is_volatile=True) for index in indices]

    def extract_fields(self, register: Value) -> list[Value]:
        return [*(register & (1 << end) - 1 for end in range(self.bits, 8, self.bits)), register]

    def convert_to_integers(self, sums: Sequence[Value]) -> list[Value]:
        differences = ((sums[index] - sums[index - 1]) >> index * self.bits for index in range(1, len(sums)))
        return [sums[0] - ROUNDING_BIAS_BITS, *differences]

    def convert_to_floats(self, sums: Sequence[Value], input_count: int) -> list[Value]:
        if not self._has_float_bits(input_count):
            return super().convert_to_floats(sums, input_count)
        biased = [total.bitcast(F32) for total in sums]
        return [biased[0] - ROUNDING_BIAS, *(high - low for low, high in pairwise(biased))]

    def list_float_factors(self, input_count: int) -> list[int]:
        if not self._has_float_bits(input_count):
            return super().list_float_factors(input_count)
        return [1 << start for start in range(0, 8, self.bits)]

    def _has_float_bits(self, input_count: int) -> bool:
        """Return whether each accumulator has the bits of `ROUNDING_BIAS` plus its sum, which must be under 2**22."""
        max_weight = sum(self.offset << start for start in range(0, 8, self.bits))
        return input_count * 128 * max_weight < 2**22
