"""Finds fixed-point arithmetic that gives every entry of a byte table, as it can for a rescaling or a leaky ReLU.

The form is `clamp((high_product(x * gain + offset, factor) + bias) >> shift)` in int16, where the factor may depend on
the sign of its operand. The slope is proportional to `gain * factor`, so searching over both gives it more bits than
one int16 has.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...graph.expression import Expr, cast, clamp, make_literal, multiply_high, select
from ...graph.tensor import I16, Array, DType, get_limits

_MAX_INT16 = 2**15 - 1
_GAINS = np.array([128, 64, 32, *range(126, 65, -1), *range(62, 33, -1)])
"""A power of two needs only a shift. The others fit in a byte, so that the multiplication can also widen."""
_SHIFTS = range(8, 0, -1)
_MAX_VERIFIED_CANDIDATES = 8


class LinearForm(NamedTuple):
    """The constants of the arithmetic. `factors` has the factor for a negative operand, and then for the others."""

    gain: int
    offset: int
    factors: tuple[int, int]
    bias: int
    shift: int
    product_shift: int
    bounds: tuple[int, int]

    def build_expression(self, source: Expr, dtype: DType) -> Expr:
        """Return the function of the byte `source`, as `dtype`."""
        operand = cast(source, I16) * self.gain + self.offset
        factor = make_literal(self.factors[1], I16)
        if self.factors[0] != self.factors[1]:
            factor = select(operand < 0, make_literal(self.factors[0], I16), factor)
        wide = (multiply_high(operand, factor, self.product_shift) + self.bias) >> self.shift
        return clamp(cast(clamp(wide, *get_limits(dtype)), dtype), *self.bounds)

    def evaluate(self, inputs: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """Return the results for `inputs`, or None if a constant or an intermediate value does not fit in int16."""
        operands = inputs * self.gain + self.offset
        products = operands * np.where(operands < 0, *self.factors) >> self.product_shift
        values = np.concatenate([operands, products, products + self.bias, [self.offset, self.bias, *self.factors]])
        if np.abs(values).max() > _MAX_INT16:
            return None
        return np.clip((products + self.bias) >> self.shift, *self.bounds)


class _Table:
    """A table in the order of its inputs. The real value that an entry is the floor of lies in `lows` to `highs`."""

    def __init__(self, inputs: Array, entries: Array, bounds: tuple[int, int], product_shift: int) -> None:
        order = np.argsort(inputs)
        self.inputs, self.entries = inputs[order].astype(np.int64), entries[order].astype(np.int64)
        self.product_shift = product_shift
        self.bounds = bounds
        self.lows = np.where(self.entries == self.bounds[0], -np.inf, self.entries)
        self.highs = np.where(self.entries == self.bounds[1], np.inf, self.entries + 1)

    def fit_through(self, zero_point: int) -> LinearForm | None:
        """Return a form that rounds to the nearest integer, with the entry for `zero_point` as its exact origin."""
        distances = self.inputs - zero_point
        if not (distances == 0).any():
            return None
        origin = int(self.entries[distances == 0][0])
        limits = (self.lows - (origin + 0.5), self.highs - (origin + 0.5))
        negative, positive = (
            _find_slope_range(distances[side], *(limit[side] for limit in limits))
            for side in (distances < 0, distances > 0)
        )
        common = (max(negative[0], positive[0]), min(negative[1], positive[1]))
        for slope_ranges in ([common, common], [negative, positive]):
            if any(low > high for low, high in slope_ranges):
                continue
            for shift in _SHIFTS:
                (first, first_fits), (second, second_fits) = (self._round_slope(*pair, shift) for pair in slope_ranges)
                bias = (2 * origin + 1) << (shift - 1)
                for index in np.flatnonzero(first_fits & second_fits)[:_MAX_VERIFIED_CANDIDATES]:
                    gain, factors = int(_GAINS[index]), (int(first[index]), int(second[index]))
                    if form := self._verify(gain, -zero_point * gain, factors, bias, shift):
                        return form
        return None

    def fit_line(self) -> LinearForm | None:
        """Return a form with one factor and any intercept."""
        is_unsaturated = np.isfinite(self.lows) & np.isfinite(self.highs)
        inputs, entries = self.inputs[is_unsaturated], self.entries[is_unsaturated]
        if inputs.size and np.abs(entries - np.interp(inputs, inputs[[0, -1]], entries[[0, -1]])).max() > 1:
            return None  # Every entry is within half a step of the line, and so within one step of this chord.
        distances = self.inputs[:, None] - self.inputs
        is_pair = distances != 0
        differences = self.lows[:, None] - self.highs
        slope_range = _find_slope_range(distances[is_pair], differences[is_pair], -differences.T[is_pair])
        for shift in _SHIFTS:
            factors, fits = self._round_slope(*slope_range, shift)
            for index in np.flatnonzero(fits)[:_MAX_VERIFIED_CANDIDATES]:
                gain, factor = int(_GAINS[index]), int(factors[index])
                unit = 2 ** (self.product_shift + shift)
                products = self.inputs * gain * factor
                intercept = ((self.lows * unit - products).max() + (self.highs * unit - products).min()) / 2
                # The bias gives the intercept's high bits, and the best of these offsets gives its low bits.
                offsets = np.arange(-64, 64) - gain * int(self.inputs.mean())
                biases = (intercept - offsets * factor) / 2**self.product_shift
                best = np.abs(biases - np.rint(biases)).argmin()
                if form := self._verify(gain, int(offsets[best]), (factor, factor), round(biases[best]), shift):
                    return form
        return None

    def _round_slope(self, low: float, high: float, shift: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return for each gain a factor, and whether it is an int16 that gives a slope between `low` and `high`."""
        units = _GAINS / 2 ** (self.product_shift + shift)
        if np.isfinite(low) and np.isfinite(high):
            factors = np.rint((low + high) / 2 / units)
        elif low > 0:
            factors = np.floor(low / units) + 1
        elif high < 0:
            factors = np.ceil(high / units) - 1
        else:
            factors = np.zeros_like(units)
        return factors, (low <= factors * units) & (factors * units <= high) & (np.abs(factors) <= _MAX_INT16)

    def _verify(self, gain: int, offset: int, factors: tuple[int, int], bias: int, shift: int) -> LinearForm | None:
        form = LinearForm(gain, offset, factors, bias, shift, self.product_shift, self.bounds)
        results = form.evaluate(self.inputs)
        return form if results is not None and (results == self.entries).all() else None


def fit_linear_form(inputs: Array, entries: Array, zero_points: Sequence[int], product_shift: int) -> LinearForm | None:
    """Return a form that maps the 256 `inputs` to `entries`, or None if the search finds none.

    The slope may change at one of `zero_points`. `product_shift` is the parameter of the device's `multiply_high`.
    """
    entry_range = (int(entries.min()), int(entries.max()))
    if entry_range[0] == entry_range[1]:
        return None
    lowest, highest = get_limits(entries.dtype)
    for bounds in dict.fromkeys([(int(lowest), int(highest)), entry_range]):  # The first need no clamp of their own.
        table = _Table(inputs, entries, bounds, product_shift)
        if form := next(filter(None, map(table.fit_through, zero_points)), None) or table.fit_line():
            return form
    return None


def _find_slope_range(distances: Array, lows: Array, highs: Array) -> tuple[float, float]:
    """Return the range of the slopes whose product with each of `distances` is within its `lows` and `highs`."""
    first, second = lows / distances, highs / distances
    return float(np.minimum(first, second).max(initial=-np.inf)), float(np.maximum(first, second).min(initial=np.inf))
