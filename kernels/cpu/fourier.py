"""The fast Fourier transform of real rows, and of complex columns.

Even and odd samples become the two parts of a complex signal of half the length. Each lane transforms its own
subsequence of that, in Stockham's order, which needs no bit reversal. A last short transform combines the lanes, and
the spectra of the even and odd samples are then separated and combined.

Columns use the same passes, with one column in each lane.
"""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph.tensor import F32, Array
from ..language import Pointer, Value, round_up_to_power_of_two
from ..targets.portable import InstructionSet
from ..view import View
from .axes import Axis, make_axes, make_axis, tile_axis
from .copies import transpose_vectors
from .loop_nest import Cursor, Kernel, Stage, make_launch

_PART_PADDING = 16
"""One cache line of floats between the real and the imaginary parts in scratch memory, so that their sets differ."""


class FourierMethod(NamedTuple):
    """The method of a `RealFourier` or a `ColumnFourier` layer."""

    radix: int
    lanes: int
    """The number of subsequences of a row, or of contiguous columns, that are transformed together."""


class _Complex(NamedTuple):
    """A vector of complex numbers, as one value for each part."""

    real: Value
    imaginary: Value

    @staticmethod
    def load(source: Pointer, imaginary_offset: int, lanes: int) -> _Complex:
        return _Complex(source.load(lanes), (source + imaginary_offset).load(lanes))

    def store(self, target: Pointer, imaginary_offset: int) -> None:
        target.store(self.real)
        (target + imaginary_offset).store(self.imaginary)

    def add(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def subtract(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def multiply(self, isa: InstructionSet, other: _Complex) -> _Complex:
        return _Complex(
            isa.multiply_add(-self.imaginary, other.imaginary, self.real * other.real),
            isa.multiply_add(self.imaginary, other.real, self.real * other.imaginary),
        )

    def scale(self, factor: float) -> _Complex:
        return _Complex(self.real * factor, self.imaginary * factor)

    def reverse_lanes(self) -> _Complex:
        return _Complex(*(part.shuffle(range(part.lanes)[::-1]) for part in self))


def _transform_in_registers(isa: InstructionSet, values: Sequence[_Complex]) -> list[_Complex]:
    """Emit the unrolled FFT of `values`, whose count is a power of two."""
    count = len(values)
    if count == 1:
        return list(values)
    even_bins, odd_bins = _transform_in_registers(isa, values[::2]), _transform_in_registers(isa, values[1::2])
    low_bins, high_bins = [], []
    for index, (even, odd) in enumerate(zip(even_bins, odd_bins)):
        if 4 * index == count:  # The twiddle factor is -i, which only swaps the parts.
            low_bins.append(_Complex(even.real + odd.imaginary, even.imaginary - odd.real))
            high_bins.append(_Complex(even.real - odd.imaginary, even.imaginary + odd.real))
            continue
        if index:
            twiddle = cmath.exp(-2j * cmath.pi * index / count)
            odd = odd.multiply(
                isa, _Complex(odd.real.constant_like(twiddle.real), odd.real.constant_like(twiddle.imag))
            )
        low_bins.append(even.add(odd))
        high_bins.append(even.subtract(odd))
    return low_bins + high_bins


class _StockhamPasses(NamedTuple):
    """A complex FFT of `length` vectors, in which each of the `lanes` is a separate signal."""

    length: int
    lanes: int
    max_radix: int
    imaginary_offset: int
    twiddle_count: int
    """The number of roots of unity in the operand "twiddles". It is a multiple of `length`."""

    def emit(self, isa: InstructionSet, cursor: Cursor, source: Pointer, target: Pointer) -> tuple[Pointer, Pointer]:
        """Emit passes that alternate between `source` and `target`. Return the one with the result, then the other."""
        remaining = self.length
        while remaining > 1:
            radix = min(self.max_radix, remaining)
            self._emit_pass(isa, cursor.with_pointers(source=source, target=target), remaining, radix)
            source, target = target, source
            remaining //= radix
        return source, target

    def _emit_pass(self, isa: InstructionSet, cursor: Cursor, remaining: int, radix: int) -> None:
        """Split each transform of `remaining` vectors into `radix` shorter ones."""
        lanes, offset, size = self.lanes, self.imaginary_offset, self.length * self.lanes
        stride = size // remaining
        twiddle_strides = {f"power{power}": power * self.twiddle_count // remaining for power in range(1, radix)}
        groups = make_axis(remaining // radix, source=stride, target=radix * stride, **twiddle_strides)
        for group in cursor.with_pointers(**dict.fromkeys(twiddle_strides, cursor["twiddles"])).iter_axis(groups):
            twiddles = []
            if groups.extent > 1:
                twiddles = [_Complex.load(group[name], self.twiddle_count, 1) for name in twiddle_strides]
            for step in group.iter_axis(make_axis(stride // lanes, source=lanes, target=lanes)):
                values = [
                    _Complex.load(step["source"] + index * size // radix, offset, lanes) for index in range(radix)
                ]
                for index, value in enumerate(_transform_in_registers(isa, values)):
                    if index and twiddles:
                        value = value.multiply(isa, twiddles[index - 1])
                    value.store(step["target"] + index * stride, offset)


@dataclass(frozen=True)
class RealFourier(Kernel):
    """Transforms one row in each item. The imaginary parts lie `imaginary_offset` elements after the real ones."""

    half_length: int
    """The length of the complex signal."""
    lanes: int
    radix: int
    imaginary_offset: int

    @property
    def _scratch_offset(self) -> int:
        """The distance from the real to the imaginary parts in scratch memory."""
        return self.half_length + _PART_PADDING

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        offset, lanes = self._scratch_offset, self.lanes
        source, target = (cursor.function.alloca(F32, 2 * offset) for _ in range(2))
        vectors = make_axis(self.half_length // lanes, input=2 * lanes, target=lanes)
        for step in cursor.with_pointers(target=source).iter_axis(vectors):
            samples = step["input"].load(2 * lanes)
            _Complex(*(samples.shuffle(range(part, 2 * lanes, 2)) for part in (0, 1))).store(step["target"], offset)
        passes = _StockhamPasses(vectors.extent, lanes, self.radix, offset, twiddle_count=2 * self.half_length)
        source, target = passes.emit(isa, cursor, source, target)
        self._combine_lanes(isa, cursor.with_pointers(source=source, target=target))
        self._store_real_spectrum(isa, cursor.with_pointers(source=target))

    def _combine_lanes(self, isa: InstructionSet, cursor: Cursor) -> None:
        """Combine the spectra of the lanes' subsequences in "source" into the complex spectrum in "target"."""
        offset, lanes = self._scratch_offset, self.lanes
        length = self.half_length // lanes
        for tile in cursor.iter_axis(make_axis(length // lanes, source=lanes**2, target=lanes, lane_twiddles=lanes**2)):
            rows = []
            for start in range(0, lanes**2, lanes):
                row = _Complex.load(tile["source"] + start, offset, lanes)
                rows.append(row.multiply(isa, _Complex.load(tile["lane_twiddles"] + start, self.half_length, lanes)))
            columns = list(map(_Complex, *(transpose_vectors(list(parts), lanes) for parts in zip(*rows))))
            for index, value in enumerate(_transform_in_registers(isa, columns)):
                value.store(tile["target"] + index * length, offset)

    def _store_real_spectrum(self, isa: InstructionSet, cursor: Cursor) -> None:
        """Compute bins k and `half_length` - k of the real signal from the same two bins of the complex signal."""
        half, offset, lanes = self.half_length, self._scratch_offset, self.lanes
        _Complex.load(cursor["source"], offset, 1).store(cursor["source"] + half, offset)
        if half > 1:
            middle = _Complex.load(cursor["source"] + half // 2, offset, 1)
            _Complex(middle.real, -middle.imaginary).store(cursor["output"] + half // 2, self.imaginary_offset)
        last = half - lanes + 1
        cursor = cursor.with_pointers(mirror_source=cursor["source"] + last, mirror_output=cursor["output"] + last)
        strides = dict.fromkeys(("source", "output", "twiddles"), lanes)
        strides |= dict.fromkeys(("mirror_source", "mirror_output"), -lanes)
        for step in cursor.iter_axis(make_axis(max(half // 2 // lanes, 1), **strides)):
            bins = _Complex.load(step["source"], offset, lanes)
            mirrored = _Complex.load(step["mirror_source"], offset, lanes).reverse_lanes()
            bins, mirrored = bins.scale(0.5), mirrored.scale(0.5)
            even = _Complex(bins.real + mirrored.real, bins.imaginary - mirrored.imaginary)
            odd = _Complex(bins.imaginary + mirrored.imaginary, mirrored.real - bins.real)
            odd = odd.multiply(isa, _Complex.load(step["twiddles"], 2 * half, lanes))
            even.add(odd).store(step["output"], self.imaginary_offset)
            conjugate = _Complex(even.real - odd.real, odd.imaginary - even.imaginary)
            conjugate.reverse_lanes().store(step["mirror_output"], self.imaginary_offset)


def lower_real_fourier(output: View, source: View, method: FourierMethod) -> Stage:
    """Transform `source` [..., length] to `output` [..., 2, length / 2 + 1]. Both need a last stride of 1."""
    length, lanes = source.shape[-1], method.lanes
    grid = make_axes({"output": output.drop_last_axes(2), "input": source.drop_last_axes(1)}, source.shape[:-1])
    lane_exponents = np.arange(length // 2 // lanes)[:, None] * np.arange(lanes)
    operands = {
        "output": output,
        "input": source,
        "twiddles": _make_twiddles(np.arange(length) / length),
        "lane_twiddles": _make_twiddles(2 * lane_exponents / length),
    }
    kernel = partial(
        RealFourier, half_length=length // 2, lanes=lanes, radix=method.radix, imaginary_offset=output.strides[-2]
    )
    return [make_launch(kernel, operands, grid, length * length.bit_length() // lanes)]


@dataclass(frozen=True)
class ColumnFourier(Kernel):
    """Transforms `column_count` adjacent columns in each item, in a contiguous copy."""

    rows: Axis
    parts: Axis
    """The axis from the real to the imaginary part."""
    column_count: int
    radix: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        count, length = self.column_count, self.rows.extent
        lanes = round_up_to_power_of_two(count)
        offset = length * lanes + _PART_PADDING
        source, target = (cursor.function.alloca(F32, 2 * offset) for _ in range(2))
        axes = [self.rows.with_strides(buffer=lanes), self.parts.with_strides(buffer=offset)]
        for step in cursor.with_pointers(buffer=source).iter_axes(axes, unroll=self.parts.extent):
            step["buffer"].store(isa.load(step["input"], count, lanes))
        passes = _StockhamPasses(length, lanes, self.radix, offset, twiddle_count=length)
        result, _ = passes.emit(isa, cursor, source, target)
        for step in cursor.with_pointers(buffer=result).iter_axes(axes, unroll=self.parts.extent):
            isa.store(step["output"], step["buffer"].load(lanes), count)


def lower_column_fourier(output: View, source: View, method: FourierMethod) -> Stage:
    """Transform `source` [batch, length, 2, columns] along axis 1."""
    operands = {"output": output, "input": source}
    batch, rows, parts, columns = make_axes(operands, source.shape)
    length = rows.extent
    twiddles = _make_twiddles(np.arange(length) / length)
    cycles = 2 * length * length.bit_length()
    is_contiguous = columns.strides == {"output": 1, "input": 1}
    launches = []
    for tiled in tile_axis(operands, columns, method.lanes if is_contiguous else 1):
        kernel = partial(ColumnFourier, rows=rows, parts=parts, column_count=tiled.tile.extent, radix=method.radix)
        launches.append(make_launch(kernel, tiled.operands | {"twiddles": twiddles}, [batch, tiled.tiles], cycles))
    return launches


def _make_twiddles(fractions: Array) -> View:
    """Return a constant with the real parts of `exp(-2j * pi * fractions)`, and then the imaginary parts."""
    return View.from_array(np.array([np.cos(2 * np.pi * fractions), -np.sin(2 * np.pi * fractions)], F32))
