"""The FFT and complex-number operators with which audio front ends compute spectrograms."""

from __future__ import annotations

from ...graph.expression import cast
from ...graph.ops import fourier
from ...graph.ops.functions import sqrt
from ...graph.tensor import C64, F32, F64, Tensor, require
from ..registry import NodeContext, lowers


@lowers("REAL", types=[C64])
def real(node: NodeContext, z: Tensor) -> Tensor:
    return node.builder.add_elementwise(fourier.split_complex(node.builder, z)[0])


@lowers("IMAG", types=[C64])
def imag(node: NodeContext, z: Tensor) -> Tensor:
    return node.builder.add_elementwise(fourier.split_complex(node.builder, z)[1])


@lowers("COMPLEX_ABS", types=[C64])
def complex_abs(node: NodeContext, z: Tensor) -> Tensor:
    """Compute the magnitude in float64, where the squares can neither overflow nor underflow."""
    x, y = (cast(part, F64) for part in fourier.split_complex(node.builder, z))
    return node.builder.add_elementwise(cast(sqrt(x * x + y * y), F32))


@lowers("RFFT2D", types=[F32], limits=f"Constant lengths, each up to {fourier.MAX_LENGTH}")
def rfft2d(node: NodeContext, x: Tensor, lengths: Tensor) -> Tensor:
    require(lengths.shape == (2,), f"'{lengths.name}' must have shape [2], got {list(lengths.shape)}")
    return fourier.build_real_fft_2d(node.builder, x, *node.get_constant_ints(lengths))
