"""Winograd's inner product (1968), for a core that multiplies in one of its two vector pipes and adds in both.

x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1. The last two terms each depend on one operand, so a matrix product
computes them once for each row and each column. Two additions then replace every second multiplication.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph.tensor import F32, I16, I32, Array
from ..language import Pointer, Value
from .micro_kernels import MicroKernel
from .neon_micro_kernels import emit_neon


class FactoredMicroKernel(MicroKernel):
    """Two adds, smlal and smlal2 for 16 products. An input plus a weight must fit in int16, and the sums may wrap.

    Vectors run along the depth, so nothing is broadcast, and each channel has an accumulator of its own. The caller
    cancels the extra terms with `emit_input_term` and `compute_weight_terms`. An odd last group has none.
    """

    activation = weight = I16
    group_size = 8

    def emit_input_term(self, source: Pointer, input_count: int) -> Value:
        """Return the sum of x0 x1 over the `input_count` inputs at `source`, in every lane."""
        total = source.function.make_constant(0, I32, self.lanes)
        for start in range(0, input_count - 2 * self.group_size + 1, 2 * self.group_size):
            total = sum(_multiply_halves(*self._load_groups(source + start, 2)), total)
        for _ in range(2):
            total = emit_neon("addp.v4i32", I32, 4, total, total)
        return total

    def compute_weight_terms(self, weights: Array) -> Array:
        """Return the sums of w0 w1 for `weights` [channels, taps, depth], with w0 and w1 from each pair of taps.

        The result is int32 [taps, taps, channels]. The term of a combination of the taps is its quadratic form. The
        weights must be bytes in an int16 array, and `depth` at most 2048, so that float32 sums are exact.
        """
        step_channels = 2 * self.group_size
        paired = np.ascontiguousarray(weights[..., : weights.shape[-1] // step_channels * step_channels])
        groups = paired.view(f"V{self.group_size * paired.itemsize}")  # numpy copies whole groups faster.
        first, second = (groups[..., start::2].copy().view(paired.dtype).astype(F32) for start in range(2))
        terms: Array = np.einsum("cid,cjd->ijc", first, second).astype(I32)
        return terms

    def multiply_runs(
        self, sums: list[Value], sources: Sequence[Pointer], input_count: int, weights: Pointer, group_stride: int
    ) -> None:
        """Add to `sums` the products of one vector of channels with `input_count` inputs at each of `sources`.

        `input_count` is a multiple of `group_size`. The groups of `weights` are `group_stride` elements apart.
        """
        group_count = input_count // self.group_size
        for first in range(0, group_count, 2):
            groups = range(first, min(first + 2, group_count))
            columns = list(zip(*(self._load_groups(weights + group * group_stride, self.lanes) for group in groups)))
            for position, source in enumerate(sources):
                inputs = self._load_groups(source + first * self.group_size, len(groups))
                for index, column in enumerate(columns, position * self.lanes):
                    factors = inputs[0], column[0]
                    if len(groups) == 2:
                        factors = inputs[0] + column[1], inputs[1] + column[0]
                    sums[index] = sum(_multiply_halves(*factors), sums[index])
                self.isa.pin(sums[position * self.lanes : (position + 1) * self.lanes])

    def finalize_accumulators(self, sums: list[Value], position_count: int) -> list[list[Value]]:
        for _ in range(2):
            sums = [emit_neon("addp.v4i32", I32, 4, *pair) for pair in zip(sums[::2], sums[1::2])]
        return super().finalize_accumulators(sums, position_count)

    def _load_groups(self, source: Pointer, count: int) -> list[Value]:
        return [(source + index * self.group_size).load(self.group_size) for index in range(count)]


def _multiply_halves(first: Value, second: Value) -> list[Value]:
    return [emit_neon("smull.v4i32", I32, 4, *halves) for halves in zip(first.split(4), second.split(4))]
