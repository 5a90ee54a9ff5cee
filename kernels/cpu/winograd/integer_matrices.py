"""Winograd transforms with integer factors, and the bounds within which they give the exact sums.

The transformed inputs and weights must fit in int16. The int32 products and the output transform may wrap around: the
result is `scale`**2 times the true sum, modulo 2**32. Multiplying by a modular inverse removes the odd part of that
factor, and a right shift removes the power of two, which costs as many high bits of the sum.
"""

from __future__ import annotations

from .matrices import Matrices, Matrix


def get_shift(matrices: Matrices) -> int:
    """Return the exponent of the power of two in `matrices.scale`**2."""
    return 2 * ((matrices.scale & -matrices.scale).bit_length() - 1)


def get_inverse_scale(matrices: Matrices) -> int:
    """Return the int32 inverse, modulo 2**32, of the odd part of `matrices.scale`**2."""
    return (pow(matrices.scale**2 >> get_shift(matrices), -1, 2**32) + 2**31) % 2**32 - 2**31


def get_max_sum(matrices: Matrices) -> int:
    """Return the largest magnitude of a sum that the shift leaves intact."""
    return (1 << 31 - get_shift(matrices)) - 1


def compute_gain(matrix: Matrix) -> float:
    """Return the largest factor by which the two-dimensional transform by `matrix` increases a magnitude."""
    return max(sum(map(abs, row)) for row in matrix) ** 2


# The points are 0, 1, -1, 2, -2 and infinity. The last row of `weights` would overflow with a factor of 24, so it has
# 6, and `output` has the remaining 4.
TILE_OF_4 = Matrices(
    stride=1,
    scale=24,
    input=(
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ),
    weights=((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
    output=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 4)),
)

# With a stride of 2, the outer taps are a filter of two taps over the even inputs, for which the points 0, 1, -1, 2 and
# infinity give four outputs. The middle tap multiplies the odd inputs directly. That is 9 products in place of 12.
STRIDED_TILE_OF_4 = Matrices(
    stride=2,
    scale=6,
    input=(
        (2, 0, -1, 0, -2, 0, 1, 0, 0),
        (0, 0, 2, 0, 1, 0, -1, 0, 0),
        (0, 0, -2, 0, 3, 0, -1, 0, 0),
        (0, 0, -1, 0, 0, 0, 1, 0, 0),
        (0, 0, 2, 0, -1, 0, -2, 0, 1),
        (0, 1, 0, 0, 0, 0, 0, 0, 0),
        (0, 0, 0, 1, 0, 0, 0, 0, 0),
        (0, 0, 0, 0, 0, 1, 0, 0, 0),
        (0, 0, 0, 0, 0, 0, 0, 1, 0),
    ),
    weights=((3, 0, 0), (3, 0, 3), (1, 0, -1), (1, 0, 2), (0, 0, 6), (0, 6, 0)),
    output=(
        (1, 1, 1, 1, 0, 1, 0, 0, 0),
        (0, 1, -1, 2, 0, 0, 1, 0, 0),
        (0, 1, 1, 4, 0, 0, 0, 1, 0),
        (0, 1, -1, 8, 1, 0, 0, 0, 1),
    ),
)

INTEGER_MATRICES = (TILE_OF_4, STRIDED_TILE_OF_4)
