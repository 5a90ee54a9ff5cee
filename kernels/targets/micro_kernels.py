"""Micro-kernels: the instruction sequences that multiply activations by weights and add the products to accumulators.

The class names appear in method strings, which tuning files store.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import numpy as np

from ...graph.tensor import F16, F32, I8, I16, I32, Array, DType, ceil_div
from ..language import Pointer, Value, concatenate, round_up_to_power_of_two
from .portable import InstructionSet


class WeightRange(NamedTuple):
    """The range of constant integer weights, after their zero point is subtracted."""

    lowest: int
    highest: int

    def contains(self, other: WeightRange) -> bool:
        return self.lowest <= other.lowest and other.highest <= self.highest

    def fits_in(self, bits: int) -> bool:
        """Return whether a signed integer of `bits` bits holds every weight."""
        return WeightRange(-(1 << bits - 1), (1 << bits - 1) - 1).contains(self)


@dataclass(frozen=True)
class MicroKernel:
    """An operation that adds `group_size` products to each of the `lanes` lanes of an accumulator.

    A convolution gives every lane the same activations (`broadcast`). A depthwise convolution gives each lane its own
    (`interleave`).
    """

    isa: InstructionSet
    activation: ClassVar[DType]
    weight: ClassVar[DType]
    group_size = 1
    group_parts = 1
    """2 if a register of weights holds the first half of every lane's group, followed by the second halves."""
    groups_per_load = 1
    """The groups in one load of activations. It exceeds 1 if a multiply can take its activations from a lane."""
    vectors_per_load = 1
    """The number of accumulators that one register of activations feeds in a depthwise convolution."""
    positions_per_step = registers_per_sum = 1
    terms_per_step = 1
    """If over 1, a depthwise convolution sums this many products in an int16 subtotal, by `accumulate_subtotal`."""
    temporary_count = 0
    """The number of scratch registers that `accumulate` needs."""
    lowest_byte_weight = -128
    """The lowest int8 weight for which a convolution's sums are exact."""
    max_block_terms = 0
    """If nonzero, a convolution sums blocks of this many products and then adds the subtotals, to limit rounding."""
    max_terms_after_bias = 0
    """If nonzero, a longer sum starts from zero, since a large bias would enlarge the rounding error of each term."""

    def __str__(self) -> str:
        return f"{type(self).__name__.removesuffix('MicroKernel')}{self.lanes}"

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def overlaps_groups(self) -> bool:
        """Whether a partial last group may reread inputs with zero weights. A float infinity would then give NaN."""
        return bool(self.activation.kind != "f")

    def convert_weights(self, weights: Array) -> Array:
        """Return `weights` as a contiguous array of the type that the micro-kernel reads."""
        return np.ascontiguousarray(weights, self.weight)

    def load_weights(self, source: Pointer) -> Value:
        """Load one group of weights for each lane from `source`."""
        return source.load(self.lanes * self.group_size)

    def load_columns(self, source: Pointer, count: int) -> list[Value]:
        """Load `count` consecutive vectors of weights from `source`."""
        return [self.load_weights(source + index * self.lanes * self.group_size) for index in range(count)]

    def init_accumulators(self, bias: Pointer, position_count: int, vector_count: int) -> list[Value]:
        """Return the accumulators of a tile of `position_count` by `vector_count` vectors, initialized from `bias`."""

        @cache
        def load_row(source: Pointer) -> list[Value]:
            return [(source + vector * self.lanes).load(self.lanes) for vector in range(vector_count)]

        return [total for _ in range(position_count) for total in load_row(self.isa.make_opaque(bias))]

    def multiply(self, sums: list[Value], sources: Sequence[Pointer], input_count: int, weights: Pointer) -> None:
        """Add to `sums` the products of `weights` with `input_count` consecutive inputs at each of `sources`."""
        weights_per_vector = self.lanes * self.group_size
        vector_count = len(sums) // len(sources)
        activations: dict[int, list[Value]] = {}
        for group in range(ceil_div(input_count, self.group_size)):
            columns = self.load_columns(weights + group * vector_count * weights_per_vector, vector_count)
            group_in_load = group % self.groups_per_load
            for position, source in enumerate(sources):
                if group_in_load == 0:
                    start = group * self.group_size
                    count = min(input_count - start, self.groups_per_load * self.group_size)
                    activations[position] = self.broadcast(source + start, count)
                row = slice(position * vector_count, (position + 1) * vector_count)
                sums[row] = self.accumulate_row(sums[row], activations[position][group_in_load], columns)
            self.isa.pin(sums)

    def finalize_accumulators(self, sums: list[Value], position_count: int) -> list[list[Value]]:
        """Return, for each of `position_count` positions, its `sums` as registers with one lane per channel."""
        vector_count = len(sums) // position_count
        return [sums[start : start + vector_count] for start in range(0, len(sums), vector_count)]

    def broadcast(self, source: Pointer, count: int) -> list[Value]:
        """Load `count` activations from `source`, and return each group of them repeated for every lane."""
        group_count = ceil_div(count, self.group_size)
        if self.group_size > 1 and count % self.group_size == 0:
            groups = self.isa.load(source.cast(I32), group_count, round_up_to_power_of_two(group_count))
        else:
            loaded = self.isa.load(source, count, max(self.group_size, round_up_to_power_of_two(count)))
            groups = loaded if self.group_size == 1 else loaded.bitcast(I32)
        return [groups.shuffle([index] * self.lanes) for index in range(group_count)]

    def interleave(self, taps: Sequence[Value]) -> list[Value]:
        """Rearrange `taps`, `group_size` vectors of channels, so that each lane holds the group of its channel."""
        return self.isa.interleave(taps)

    def accumulate_row(self, sums: Sequence[Value], activations: Value, columns: Sequence[Value]) -> list[Value]:
        """Return each of `sums` plus the products of `activations` with the corresponding weights in `columns`."""
        return [self.accumulate(total, activations, column) for total, column in zip(sums, columns)]

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        """Return `sums` plus the products of `activations` and `weights`, which may have been bitcast to any type."""
        raise NotImplementedError

    def accumulate_subtotal(self, subtotal: Value | None, activations: Value, weights: Value) -> Value:
        """Return the int16 products of `activations` and `weights`, plus `subtotal` unless it is None."""
        raise NotImplementedError

    def add_subtotal(self, sums: Value, subtotal: Value) -> Value:
        """Return `sums` plus the int16 `subtotal`."""
        raise NotImplementedError


class FloatMicroKernel(MicroKernel):
    """One float multiply-add per lane."""

    activation = weight = F32

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return self.isa.multiply_add(weights, activations, sums)


class WideningMicroKernel(MicroKernel):
    """One product per lane, of bytes widened to 16 bits. That width holds any weight minus its zero point."""

    activation, weight = I8, I16
    vectors_per_load = 2
    temporary_count = 1

    def interleave(self, taps: Sequence[Value]) -> list[Value]:
        return taps[0].cast(I16).split(self.lanes)

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return sums + activations.cast(I32) * weights.cast(I32)


class WordPairMicroKernel(MicroKernel):
    """Two products of 16-bit integers per lane. On x86, LLVM compiles this to one pmaddwd."""

    activation = weight = I16
    group_size = vectors_per_load = 2
    temporary_count = 1

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return sums + _add_adjacent_lanes(activations.bitcast(I16).cast(I32) * weights.cast(I32))


@dataclass(frozen=True)
class NarrowMicroKernel(MicroKernel):
    """A micro-kernel for layers with too few channels to fill a register: `lanes_per_channel` lanes share each sum."""

    full_width_kernel: MicroKernel
    lanes_per_channel: int

    def __post_init__(self) -> None:
        kernel = self.full_width_kernel
        vars(self).update(
            activation=kernel.activation,
            weight=kernel.weight,
            temporary_count=kernel.temporary_count,
            max_block_terms=kernel.max_block_terms,
            max_terms_after_bias=kernel.max_terms_after_bias,
            group_size=kernel.group_size * self.lanes_per_channel,
        )

    def __str__(self) -> str:
        return f"{self.full_width_kernel}/{self.lanes_per_channel}"

    @property
    def lanes(self) -> int:
        return self.full_width_kernel.lanes // self.lanes_per_channel

    def init_accumulators(self, bias: Pointer, position_count: int, vector_count: int) -> list[Value]:
        # The first lane of each channel gets its bias, and the others get zero.
        mask = [
            self.lanes if lane % self.lanes_per_channel else lane // self.lanes_per_channel
            for lane in range(self.full_width_kernel.lanes)
        ]
        biases = super().init_accumulators(bias, 1, vector_count)
        return [vector.shuffle(mask, vector.constant_like(0)) for vector in biases] * position_count

    def broadcast(self, source: Pointer, count: int) -> list[Value]:
        word_dtype = np.dtype(f"i{min(self.group_size * source.dtype.itemsize, 8)}")
        words = self.isa.load(source, count, self.group_size).bitcast(word_dtype)
        return [words.shuffle([*range(words.lanes)] * self.lanes).bitcast(source.dtype)]

    def accumulate(self, sums: Value, activations: Value, weights: Value) -> Value:
        return self.full_width_kernel.accumulate(sums, activations, weights)

    def finalize_accumulators(self, sums: list[Value], position_count: int) -> list[list[Value]]:
        def reduce_channels(vectors: list[Value]) -> list[Value]:
            totals = concatenate(vectors)
            for _ in range(self.lanes_per_channel.bit_length() - 1):
                totals = _add_adjacent_lanes(totals)
            return totals.split(self.full_width_kernel.lanes)[: ceil_div(len(vectors), self.lanes_per_channel)]

        return [reduce_channels(vectors) for vectors in super().finalize_accumulators(sums, position_count)]


class GemmInstructionSet(InstructionSet):
    """An instruction set with a micro-kernel for each activation type. It is the base class for every target."""

    float_micro_kernel: type[MicroKernel] = FloatMicroKernel
    byte_micro_kernel: type[MicroKernel] = WideningMicroKernel
    word_micro_kernel: type[MicroKernel] = WordPairMicroKernel
    half_micro_kernel: type[MicroKernel] | None = None
    bfloat16_micro_kernel: type[MicroKernel] | None = None
    """The micro-kernel that multiplies float32 operands at bfloat16 precision."""
    matrix_micro_kernel: type[MicroKernel] | None = None
    """The micro-kernel for constant int8 weights, in layers that are wide and deep enough to fill its groups."""
    winograd_micro_kernel: type[MicroKernel] | None = None
    """The int16 micro-kernel for integer Winograd, or None if the direct method's dot products are faster."""

    def select_low_bit_micro_kernel(self, bits: int) -> MicroKernel | None:
        """Return the `LowBitMicroKernel` for dense weights of `bits` bits, or None if they are widened to bytes."""
        return None

    def list_bounded_depthwise_micro_kernels(self, activation: DType) -> dict[MicroKernel, float]:
        """Return the depthwise micro-kernels for small weights, with their costs relative to the general one's."""
        general = self.select_depthwise_micro_kernel(activation)
        # Larger weights would need a second plane of multiplies.
        return {general: 0.66} if general.weight == I8 else {}

    def select_depthwise_micro_kernel(self, activation: DType) -> MicroKernel:
        """Return the general depthwise micro-kernel for inputs of type `activation`."""
        classes = {F32: self.float_micro_kernel, F16: self.half_micro_kernel, I16: self.word_micro_kernel}
        return (classes.get(activation) or self.byte_micro_kernel)(self)

    def select_convolution_micro_kernel(self, activation: DType, weights: WeightRange | None = None) -> MicroKernel:
        """Return the convolution micro-kernel for inputs of type `activation`. `weights` is None if it is unknown."""
        return self.select_depthwise_micro_kernel(activation)


def _add_adjacent_lanes(vector: Value) -> Value:
    return vector.shuffle(range(0, vector.lanes, 2)) + vector.shuffle(range(1, vector.lanes, 2))
