"""Rounds activations to a 4-bit block format, as a model that was trained with that format expects."""

from __future__ import annotations

import math

import numpy as np

from ..builder import Builder
from ..expression import Expr, bitcast, cast, clamp, load, load_result, maximum, select
from ..tensor import F32, I32, Tensor
from .functions import round_to_even

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


def round_to_scaled_int4(builder: Builder, x: Tensor, block_size: int, dilation: float) -> Tensor:
    """Return the float32 `x` with each block along its last axis rounded to int4 multiples of a power of two.

    That is the least power that is not below the block's largest magnitude divided by 7 + `dilation`.
    """
    blocks = load(builder.reshape(x, (*x.shape[:-1], x.shape[-1] // block_size, block_size)))
    min_scale = maximum(load_result(F32) / float(np.float32(7) + np.float32(dilation)), 2.0**-126)
    scale = load(builder.reduce("maximum", abs(blocks), [-1], _round_up_to_power_of_two(min_scale)))
    return builder.reshape(builder.add_elementwise(round_to_even(clamp(blocks / scale, -8, 7)) * scale), x.shape)


def _round_up_to_power_of_two(value: Expr) -> Expr:
    """Return exp2(ceil(log2(`value`))) for a normal float32, where the logarithm is rounded to float32."""
    bits = bitcast(value, I32)
    biased_exponent = bits >> _MANTISSA_BITS
    exponent = cast(biased_exponent - _EXPONENT_BIAS, F32)
    # The logarithm rounds to the exponent only for a tiny mantissa, where it is linear.
    excess = cast(bits & (1 << _MANTISSA_BITS) - 1, F32) * (2.0**-_MANTISSA_BITS / math.log(2))
    rounded_up = select(exponent + excess > exponent, biased_exponent + 1, biased_exponent)
    return bitcast(rounded_up << _MANTISSA_BITS, F32)
