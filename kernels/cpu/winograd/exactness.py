"""Compile-time tests for weights whose direct sums can be exact, which Winograd's transforms would round.

The tests depend only on the weights, because the operator that needs the exact value may run outside this graph.
"""

from __future__ import annotations

import numpy as np

from ....graph.tensor import F16, F32, Array, Tensor, get_stored_dtype

FIXED_POINT_BITS = 12
"""This leaves half of a float32 significand to the inputs and the sum. Trained filters need more, even in float16."""
SPARSE_ZERO_FRACTION = 1 / 64
"""The fraction of zeros from which weights count as sparse. Underflow in training or in float16 leaves fewer."""
_SAMPLE_LENGTH = 32


def has_fixed_point_filter(weights: Tensor) -> bool:
    """Return whether an output channel of `weights` has `FIXED_POINT_BITS`-bit integers times one power of two."""
    filters = weights.values.reshape(weights.shape[0], -1)
    # A short sample rejects nearly every trained filter.
    filters = filters[_is_fixed_point(filters[:, :_SAMPLE_LENGTH])]
    return bool(_is_fixed_point(_drop_negligible_filters(filters, weights)).any())


def has_sparse_filter(weights: Tensor) -> bool:
    """Return whether an output channel has so many zero `weights` that a nonzero window can give only zeros."""
    filters = weights.values.reshape(weights.shape[0], -1)
    is_sparse = np.count_nonzero(filters, axis=1) <= (1 - SPARSE_ZERO_FRACTION) * filters.shape[1]
    return len(_drop_negligible_filters(filters[is_sparse], weights)) > 0


def compute_max_weight(weights: Tensor) -> float:
    """Return the largest magnitude in `weights`, which is NaN if any is."""
    # The bit patterns of magnitudes order as the floats do, and numpy compares float16 slowly.
    values = weights.values
    bits = values.view(f"i{values.itemsize}")
    magnitudes = np.array([bits.max(), bits.view(f"u{values.itemsize}").max()]).astype(bits.dtype)
    return float(np.abs(magnitudes.view(values.dtype)).max())


def compute_noise_bounds(weights: Tensor) -> Array:
    """Return each output channel's bound on the rounding error of the method, for inputs of magnitude 1."""
    taps = weights.values.reshape(weights.shape[0], -1, weights.shape[-1]).astype(F32)
    sums, absolute_sums = taps.sum(axis=2), np.abs(taps).sum(axis=2)
    # The transforms amplify the rounding of each product. The factors are measured, on sparse and on dense inputs.
    product_error = 64 * np.linalg.norm(taps, axis=(1, 2)) + 8 * absolute_sums.sum(axis=1)
    # A sum of equal terms rounds in the same direction at each step, so its error grows with the channel count.
    # `same_sign_fractions` is 1 for a tap whose weights have one sign, and near 0 for random signs.
    same_sign_fractions = np.abs(sums) / np.maximum(absolute_sums, np.finfo(F32).tiny)
    accumulation_error = weights.shape[-1] * (np.abs(sums) * same_sign_fractions).sum(axis=1)
    bounds: Array = (product_error + accumulation_error) * np.finfo(F32).eps
    return bounds


def _is_fixed_point(filters: Array) -> Array:
    with np.errstate(invalid="ignore"):
        _, exponents = np.frexp(np.abs(filters).max(axis=1, keepdims=True))
        scaled = np.ldexp(filters.astype(F32), FIXED_POINT_BITS - exponents)
        is_integer: Array = (scaled == np.rint(scaled)).all(axis=1)
    return is_integer


def _drop_negligible_filters(filters: Array, weights: Tensor) -> Array:
    """Drop rows of zeros, which stay exact, and rows that have few bits only because they underflowed in float16."""
    limit = 0.0
    if get_stored_dtype(weights) == F16:
        limit = float(np.finfo(F16).smallest_subnormal) * 2**FIXED_POINT_BITS
    return filters[np.abs(filters).max(axis=1) > limit]
