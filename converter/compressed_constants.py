"""Builds a `CompressedTensor` from a constant that the model dequantizes, or that an `Encoding` cannot describe."""

from __future__ import annotations

import numpy as np

from ..graph.ops.compressed import CompressedTensor
from ..graph.tensor import F16, F32, Array, Encoding, require
from .block_parameters import read_block_parameters
from .model import ModelTensor
from .registry import QUANTIZED_TYPES

PACKED_TYPE_BITS = {"int4": 4, "uint4": 4, "int2": 2}
"""The width of each type that is packed into bytes, lowest bits first."""


def needs_compressed_tensor(source: ModelTensor) -> bool:
    """Return whether `source` is a constant with blockwise scales or per-channel zero points."""
    return bool(source.read and not source.unsupported_reason and (source.is_blockwise or len(source.zero_points) > 1))


def build_compressed_tensor(
    source: ModelTensor, is_dequantized: bool = False, is_transposed: bool = False
) -> CompressedTensor:
    """Return the constant `source` with its quantization parameters. Set `is_dequantized` for DEQUANTIZE's output.

    `is_transposed` swaps the last two axes of a `source` that has a `block_shape`.
    """
    assert source.read
    values = source.read()
    scales, zero_points = np.ones((), F32), np.zeros((), F32)
    block_size = source.block_size
    if source.block_shape:
        require(
            values.dtype in QUANTIZED_TYPES and not source.is_sparse,
            f"the blockwise '{source.name}' must be dense, with integers of up to 16 bits",
        )
        order = list(range(values.ndim))
        if is_transposed:
            order[-2:] = reversed(order[-2:])
            values = np.ascontiguousarray(values.transpose(order))
        scales, zero_points, block_size = read_block_parameters(source, tuple(order))
    elif source.block_size:
        scales = _read_block_parameters(source, source.block_scales)
        require(scales.dtype in (F16, F32), f"the scales of '{source.name}' are {scales.dtype}, not float16 or float32")
        if source.block_zero_points:
            block_zero_points = _read_block_parameters(source, source.block_zero_points)
            if block_zero_points.any():
                zero_points = block_zero_points.astype(F32)
    elif values.dtype != F16:
        require(source.stored_scales, f"'{source.name}' has 0 quantization scales, not one")
        scales = _align_to_quantized_axis(source, np.frombuffer(source.stored_scales, F32))
        if source.stored_zero_points:
            zero_points = np.frombuffer(source.stored_zero_points, "i4").astype(F32)
        else:
            zero_points = np.array(source.zero_points or [0], F32)
        zero_points = _align_to_quantized_axis(source, zero_points)
    is_uint4 = source.type_name == "uint4"
    if is_uint4:  # Kernels unpack signed fields.
        values, zero_points = values - 8, np.asarray(zero_points - 8)
    is_as_stored = not (source.is_sparse or is_transposed)
    return CompressedTensor(
        values.shape,
        Encoding(F32),
        values,
        source.name,
        scales=scales,
        zero_points=zero_points,
        block=block_size,
        stored=source.stored if is_as_stored else None,
        bits=PACKED_TYPE_BITS.get(source.type_name, 8) if is_as_stored else 8,
        stored_sign_bits=0x88 if is_uint4 else 0,
        is_dequantized=is_dequantized,
    )


def _align_to_quantized_axis(source: ModelTensor, parameters: Array) -> Array:
    """Reshape the scales or zero points `parameters` so that they broadcast to the shape of `source`."""
    axis, count = source.quantized_axis, len(parameters)
    if count == 1:
        return parameters.reshape(())
    require(source.shape[axis:][:1] == (count,), f"{count} scales do not fit axis {axis} of '{source.name}'")
    return parameters.reshape(-1, *[1] * (len(source.shape) - 1 - axis))


def _read_block_parameters(source: ModelTensor, parameters: ModelTensor | None) -> Array:
    """Read the scales or zero points `parameters`, in the shape of `source` with its last axis counting blocks."""
    shape, block_size = source.shape, source.block_size
    require(
        shape and shape[-1] % block_size == 0,
        f"the block size {block_size} does not divide the last dimension of '{source.name}', {list(shape)}",
    )
    block_shape = (*shape[:-1], shape[-1] // block_size)
    values = parameters.read() if parameters and parameters.read else None
    require(
        values is not None and values.size == np.prod(block_shape),
        f"'{source.name}' needs constant quantization parameters for {list(block_shape)} blocks",
    )
    return np.reshape(np.asarray(values), block_shape)
