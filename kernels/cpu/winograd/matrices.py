"""The Toom-Cook matrices of Winograd's method, and multiplication by them in few operations."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ....graph.tensor import Array
from ...language import Value
from ...targets.portable import InstructionSet

Matrix = tuple[tuple[float, ...], ...]
Reload = Callable[[int], Value]

INTERPOLATION_POINTS = {2: (1,), 4: (11 / 16, 3 / 2)}
"""For each tile size, the polynomials are evaluated at 0, at both signs of these points, and at infinity.

The standard points 1 and 2 would give over twice the error. These keep the transforms' factors exact in float32.
"""


class Matrices(NamedTuple):
    """The three transforms, which Lavin and Gray call B.T, G and A.T.

    If `weights` has fewer rows than `input`, its last row serves all the remaining points.
    """

    input: Matrix
    weights: Matrix
    output: Matrix
    stride: int = 1
    scale: int = 1
    """The factor that the result has along each axis."""

    @property
    def tile_size(self) -> int:
        """The number of outputs in a tile."""
        return len(self.output)

    @property
    def point_count(self) -> int:
        return len(self.input)

    def count_inputs(self, output_count: int) -> int:
        return (output_count - 1) * self.stride + 3


@cache
def compute_matrices(tile_size: int) -> Matrices:
    points = [0, *(sign * point for point in INTERPOLATION_POINTS[tile_size] for sign in (1, -1))]
    other_points = [[other for other in points if other != point] for point in points]
    input_rows = [[*np.poly(roots)[::-1], 0] for roots in other_points] + [np.poly(points)[::-1]]
    weight_rows = [
        np.power(point, range(3)) / np.prod(np.subtract(point, roots)) for point, roots in zip(points, other_points)
    ]
    output_rows = [[*(point**power for point in points), power == tile_size - 1] for power in range(tile_size)]
    return Matrices(_to_matrix(input_rows), _to_matrix([*weight_rows, (0, 0, 1)]), _to_matrix(output_rows))


def _to_matrix(rows: Iterable[Iterable[float]]) -> Matrix:
    return tuple(tuple(float(factor) + 0.0 for factor in row) for row in rows)  # Adding 0.0 turns -0.0 into 0.0.


def transform_array(vertical: Matrix, horizontal: Matrix, values: Array) -> list[Array]:
    """Return the elements of `vertical @ values @ horizontal.T` over the first two axes, in row-major order."""

    def multiply(matrix: Matrix, arrays: Array) -> Iterator[Array]:
        # This avoids a matrix product: numpy's BLAS starts threads, and ends the process when memory is short.
        for row in matrix:
            terms = (array * values.dtype.type(factor) for factor, array in zip(row, arrays) if factor)
            yield reduce(operator.iadd, terms)

    return [element for line in multiply(vertical, values) for element in multiply(horizontal, line)]


def multiply_by_matrix(
    isa: InstructionSet, matrix: Matrix, values: Sequence[Value], reload: Reload | None = None
) -> list[Value]:
    """Emit `matrix @ values`.

    Opposite interpolation points give rows, or columns, that differ only in the signs of their odd entries. Each such
    pair shares its operations. `reload(index)` may load a value again, for a multiply-add that overwrites it.
    """
    rows, values = [list(row) for row in matrix], list(values)
    indices = {value: index for index, value in enumerate(values)}

    def combine(factors: Sequence[float], operands: Sequence[Value]) -> Value:
        terms = [(factor, value) for factor, value in zip(factors, operands) if factor]
        terms.sort(key=lambda term: term[0] != 1)
        if not terms:
            return operands[0].constant_like(0)
        first_factor, first = terms[0]
        if reload and first_factor == 1 and first in indices and len(terms) > 1 and abs(terms[1][0]) != 1:
            terms[0] = (1, reload(indices[first]))
        return _sum_terms(isa, terms)

    for index, column_pair in enumerate(pairwise(zip(*matrix))):
        if len(matrix) < len(values) and _are_mirrored(*column_pair):
            first, second = values[index : index + 2]
            values[index : index + 2] = first + second, first - second
            for row_index, row in enumerate(rows):
                row[index : index + 2] = (0, row[index]) if row_index % 2 else (row[index], 0)
    results: list[Value] = []
    while len(results) < len(rows):
        row, *next_rows = rows[len(results) :]
        if not (next_rows and _are_mirrored(row, next_rows[0])):
            results.append(combine(row, values))
            continue
        odd_scale = next(factor for factor in reversed(row[1::2]) if factor)
        even = combine(row[::2], values[::2])
        odd = combine([factor / odd_scale for factor in row[1::2]], values[1::2])
        results += (combine((1, sign * odd_scale), (even, odd)) for sign in (1, -1))
    return results


def _are_mirrored(first: Sequence[float], second: Sequence[float]) -> bool:
    """Return whether `second` is `first` with its odd entries negated, and some of those are nonzero."""
    mirrored = [-factor if index % 2 else factor for index, factor in enumerate(first)]
    return any(first[1::2]) and mirrored == list(second)


def _sum_terms(isa: InstructionSet, terms: Sequence[tuple[float, Value]]) -> Value:
    (first_factor, total), *other_terms = terms
    if first_factor != 1:
        total = total * first_factor
    for factor, value in other_terms:
        if factor == 1:
            total = total + value
        elif factor == -1:
            total = total - value
        else:
            total = isa.multiply_add(value, value.constant_like(factor), total)
    return total
