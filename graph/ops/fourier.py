"""The FFT of real signals, and access to the real and imaginary parts of complex tensors."""

from __future__ import annotations

from ..builder import Builder
from ..expression import Expr, bitcast, cast, load
from ..layers import ColumnFourier, Elementwise, RealFourier, Reshape
from ..sizes import symbolic_max, symbolic_min
from ..tensor import C64, F32, I32, I64, Encoding, Tensor, require, require_shape

MAX_LENGTH = 2**16
"""The longest transform that a layer may have. A backend holds a whole row or column in scratch memory."""


def split_complex(builder: Builder, z: Tensor) -> tuple[Expr, Expr]:
    """Return the real and the imaginary part of the complex64 tensor `z`.

    If `build_real_fft_2d` produced `z`, the parts are read from the transform's output, and are never interleaved.
    """
    producer = builder.get_producer(z)
    if isinstance(producer, Reshape):
        producer = builder.get_producer(producer.input)
    if isinstance(producer, Elementwise) and producer.expression.op == "bitcast" and len(producer.inputs) == 2:
        real, imaginary = (load(builder.reshape(part, z.shape)) for part in producer.inputs)
        return real, imaginary
    bits = bitcast(load(z), I64)
    return bitcast(cast(bits, I32), F32), bitcast(cast(bits >> 32, I32), F32)


def build_real_fft_2d(builder: Builder, x: Tensor, height: int, width: int) -> Tensor:
    """Transform the last two axes of `x`, after cropping or zero-padding them to `height` and `width`."""
    for length in (height, width):
        require(
            0 < length <= MAX_LENGTH and length.bit_count() == 1,
            f"FFT length {length} is not a power of two up to {MAX_LENGTH}",
        )
    require_shape(x.rank >= 2, f"'{x.name}' must have rank 2 or more, got {x.rank}")
    *batch, row_count, column_count = x.shape
    cropped_shape = (*batch, symbolic_min(row_count, height), symbolic_min(column_count, width))
    cropped = builder.slice(x, (0,) * x.rank, cropped_shape)
    padding = [(0, symbolic_max(size - extent, 0)) for size, extent in zip((*batch, height, width), cropped.shape)]
    planes = _transform_rows(builder, builder.reshape(builder.pad(cropped, padding), (-1, width)))
    if height > 1:
        planes = _transform_columns(builder, planes, height)
    real, imaginary = (builder.add_strided(planes, planes.shape[::2], [(0, 1), (2, 1)], (0, i, 0)) for i in (0, 1))
    real_bits, imaginary_bits = (cast(bitcast(load(part), I32), I64) for part in (real, imaginary))
    interleaved = bitcast((real_bits & (2**32 - 1)) | (imaginary_bits << 32), C64)
    spectrum = builder.add(Elementwise(Tensor(real.shape, Encoding(C64)), interleaved))
    return builder.reshape(spectrum, (*batch, height, width // 2 + 1))


def _transform_rows(builder: Builder, x: Tensor) -> Tensor:
    """Transform `x` of shape [rows, length] to [rows, 2, length / 2 + 1]."""
    row_count, length = x.shape
    if length == 1:
        return builder.pad(builder.reshape(x, (row_count, 1, 1)), [(0, 0), (0, 1), (0, 0)])
    return builder.add(RealFourier(Tensor((row_count, 2, length // 2 + 1), Encoding(F32)), x))


def _transform_columns(builder: Builder, x: Tensor, height: int) -> Tensor:
    """Transform the columns of `x`, a result of `_transform_rows` that has `height` rows for each image."""
    images = builder.reshape(x, (-1, height, *x.shape[1:]))
    return builder.reshape(builder.add(ColumnFourier(Tensor(images.shape, x.encoding), images)), x.shape)
