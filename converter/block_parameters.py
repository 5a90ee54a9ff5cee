"""Expands the scales and zero points of `block_shape` quantization, so that only the last axis has blocks."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..graph.tensor import F32, Array, Shape, UnsupportedError, ceil_div, require
from .model import ModelTensor

_SCALE_TYPES = ("float32", "float16", "bfloat16")
_ZERO_POINT_TYPES = ("float32", "int32", "int16", "int8")


class BlockParameters(NamedTuple):
    """The fields of a `CompressedTensor` that decompress it."""

    scales: Array
    zero_points: Array
    block_size: int


def read_block_parameters(source: ModelTensor, order: Shape) -> BlockParameters:
    """Return the parameters of the constant `source`, which has a `block_shape`, after a transposition by `order`."""
    require(
        len(source.block_shape) == len(source.shape) and min(source.block_shape + source.shape) > 0,
        f"blocks of shape {list(source.block_shape)} do not fit '{source.name}', {list(source.shape)}",
    )
    scales = _read_array(source, source.block_scales, _SCALE_TYPES)
    zero_points = np.zeros([1] * scales.ndim, F32)
    if source.block_zero_points:
        zero_points = _read_array(source, source.block_zero_points, _ZERO_POINT_TYPES).astype(F32)
    require(
        np.isfinite(scales).all() and np.isfinite(zero_points).all(),
        f"'{source.name}' has a scale or a zero point that is not finite",
    )
    scales, zero_points = scales.transpose(order), zero_points.transpose(order)
    for axis in range(zero_points.ndim):
        first = zero_points.take([0], axis)
        if (zero_points == first).all():
            zero_points = first
    shape, block_shape = ([extents[axis] for axis in order] for extents in (source.shape, source.block_shape))
    # A shorter last block makes every block as short as their common divisor.
    has_blocks = max(scales.shape[-1], zero_points.shape[-1]) > 1
    block_size = math.gcd(block_shape[-1], shape[-1]) if has_blocks else shape[-1]
    counts = (*shape[:-1], shape[-1] // block_size)
    repeats = (*block_shape[:-1], block_shape[-1] // block_size)
    scales = np.ascontiguousarray(np.broadcast_to(_repeat(scales, repeats, counts), counts))
    if zero_points.size == 1:
        zero_points = zero_points.reshape(())
    else:
        zero_points = _repeat(zero_points, repeats, counts)
        zero_points = np.ascontiguousarray(np.broadcast_to(zero_points, (*counts[:-1], zero_points.shape[-1])))
    return BlockParameters(scales if has_blocks else scales.astype(F32), zero_points, block_size if has_blocks else 0)


def _read_array(source: ModelTensor, parameters: ModelTensor | None, type_names: tuple[str, ...]) -> Array:
    """Validate and read `parameters`, which are the scales or the zero points of `source`."""
    if not (parameters and parameters.read and parameters.type_name in type_names):
        raise UnsupportedError(f"'{source.name}' needs constant quantization parameters of {' or '.join(type_names)}")
    block_counts = list(map(ceil_div, source.shape, source.block_shape))
    require(
        len(parameters.shape) == len(block_counts)
        and all(extent in (1, count) for extent, count in zip(parameters.shape, block_counts)),
        f"'{parameters.name}' has shape {list(parameters.shape)}, but '{source.name}' has {block_counts} blocks",
    )
    return parameters.read()


def _repeat(parameters: Array, repeats: Shape, counts: Shape) -> Array:
    """Repeat each element `repeats` times along the axes that are not broadcast, and crop those axes to `counts`."""
    for axis, (repeat, count) in enumerate(zip(repeats, counts)):
        if parameters.shape[axis] > 1 and repeat > 1:
            parameters = parameters.take(np.arange(count) // repeat, axis)
    return parameters
