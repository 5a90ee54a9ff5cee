"""Lowers an 8-bit convolution to launches of the kernel in `integer_kernel`, and packs its weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ....graph.layers import Convolution
from ....graph.tensor import I8, I16, I32, Array, Tensor, round_up
from ...targets.factored_products import FactoredMicroKernel
from ...view import View, WeightPacker
from ..axes import make_axes, make_axis
from ..convolution_operands import (
    bind_convolution_operands,
    compute_initial_accumulators,
    get_weight_range,
    pad_to_multiple,
)
from ..loop_nest import Stage
from ..tile_epilogue import EpilogueMethod
from .integer_kernel import IntegerWinograd, count_bias_vectors, get_factored_kernel
from .integer_matrices import get_inverse_scale
from .launches import interleave_taps, make_item_launches, pack_taps
from .layout import ItemLayout
from .matrices import transform_array


class IntegerWinogradMethod(NamedTuple):
    """Winograd's method in exact integer arithmetic."""

    layout: ItemLayout
    """The layout of a whole item."""
    slice_count: int
    """The number of slices of the input channels, each of which has its own transforms."""
    epilogue: EpilogueMethod
    max_unrolled_multiplies: int

    @property
    def name(self) -> str:
        return f"winograd {self.layout.vertical.tile_size}x{self.layout.horizontal.tile_size} integer"

    def __str__(self) -> str:
        suffix = " on the fly" if self.layout.transforms_weights else ""
        return f"{self.name}{suffix}, {self.layout} depth {self.layout.input_channels}"


def count_slice_channels(channel_count: int, slice_count: int) -> int:
    """Return the length of each slice. Slices start `channel_count // slice_count` apart, and so may overlap."""
    return channel_count // slice_count + channel_count % slice_count


def lower_integer_winograd(layer: Convolution, views: Mapping[Tensor, View], method: IntegerWinogradMethod) -> Stage:
    operands, epilogue = bind_convolution_operands(layer, views)
    *position_axes, channels = make_axes(operands, layer.output.shape)
    weights, bias = _pack_weights(layer.weights, method), _pack_bias(layer, method)
    slice_step = layer.input.shape[-1] // method.slice_count
    _, row_stride, column_stride, _ = views[layer.input].strides
    kernel = partial(
        IntegerWinograd,
        slices=make_axis(method.slice_count, input=slice_step, weights=weights.strides[0], bias=bias.strides[0]),
        input_strides=(row_stride, column_stride),
        epilogue=epilogue,
        epilogue_method=method.epilogue,
        max_unrolled_multiplies=method.max_unrolled_multiplies,
    )
    axes = [*position_axes, channels.with_strides(weights=weights.strides[1], bias=bias.strides[1])]
    return make_item_launches(kernel, method.layout, operands | {"weights": weights, "bias": bias}, axes)


def _pack_weights(weights: Tensor, method: IntegerWinogradMethod) -> View:
    """Return the packed blocks of `weights`, with the shape [slices, channels, elements for each channel]."""
    layout, block = method.layout, method.layout.weight_format.block
    dtype = I16
    if layout.transforms_weights and (weight_range := get_weight_range(weights)):
        dtype = I8 if weight_range.lowest >= -128 and weight_range.highest <= 127 else I16

    def pack_slice(values: Array) -> Array:
        taps = pack_taps(layout, values, dtype)
        if layout.transforms_weights:
            return interleave_taps(layout, taps)
        return np.stack(transform_array(layout.vertical.weights, layout.horizontal.weights, taps), axis=1)

    key = f"{_format_key(weights, method)} {'taps' if layout.transforms_weights else layout.vertical}"
    packer = WeightPacker(key, lambda: map(pack_slice, _iter_slices(weights, method.slice_count)))
    shape = (method.slice_count, round_up(weights.shape[0], block), layout.stored_block_size // block)
    return View.make_dense(shape, dtype, packer=packer)


def _pack_bias(layer: Convolution, method: IntegerWinogradMethod) -> View:
    """Return the vectors of `count_bias_vectors`, with the shape [slices, channels, elements for each channel]."""
    layout, lanes = method.layout, method.layout.sum_lanes
    bias = np.zeros((method.slice_count, round_up(layer.output.shape[-1], layout.weight_format.block), 1), I32)
    bias[0, : layer.output.shape[-1], 0] = compute_initial_accumulators(layer)
    micro_kernel = get_factored_kernel(layout)
    if not micro_kernel:
        return View.from_array(bias)

    def iter_chunks() -> Iterator[Array]:
        for slice_bias, weights in zip(bias, _iter_slices(layer.weights, method.slice_count)):
            rows = np.vstack([slice_bias.T, _compute_corrections(layout, micro_kernel, weights)])
            yield rows.reshape(len(rows), -1, lanes).swapaxes(0, 1)

    source = f"{layer.bias.digest} {layer.input.encoding.zero_point} {_format_key(layer.weights, method)}"
    packer = WeightPacker(f"{source} bias {layout.vertical}", iter_chunks)
    return View.make_dense((*bias.shape[:2], count_bias_vectors(layout)), I32, packer=packer)


def _compute_corrections(layout: ItemLayout, micro_kernel: FactoredMicroKernel, weights: Array) -> Array:
    """Return the int32 [outputs of a tile, channels] that cancel the terms of a slice of `weights` before the shift."""
    matrices = layout.vertical
    padded = pad_to_multiple(pad_to_multiple(weights, 0, layout.weight_format.block), 3, layout.step_channels)
    terms = micro_kernel.compute_weight_terms(padded.reshape(len(padded), 9, -1))
    # Along one axis, this maps the products of two taps to the outputs.
    weight_matrix = np.take(matrices.weights, range(matrices.point_count), axis=0, mode="clip")
    pair_matrix = np.einsum("op,pi,pj->oij", matrices.output, weight_matrix, weight_matrix).reshape(-1, 9).tolist()
    terms_by_axis = terms.reshape(3, 3, 3, 3, -1).swapaxes(1, 2).reshape(9, 9, -1)
    outputs = np.stack(transform_array(pair_matrix, pair_matrix, terms_by_axis))
    return np.asarray(outputs * np.int32(-get_inverse_scale(matrices)))


def _format_key(weights: Tensor, method: IntegerWinogradMethod) -> str:
    """Return the part of a packer's key that identifies `weights` and their division into slices and blocks."""
    source = f"{weights.digest} {weights.encoding.zero_point} {weights.shape}"
    return f"{source} winograd {method.slice_count} {method.layout.weight_format}"


def _iter_slices(weights: Tensor, slice_count: int) -> Iterator[Array]:
    """Yield each slice of `weights` minus their zero point, as int16. It has zeros where the next one overlaps it."""
    step, length = weights.shape[-1] // slice_count, count_slice_channels(weights.shape[-1], slice_count)
    for index in range(slice_count):
        values = np.subtract(weights.values[..., index * step :][..., :length], weights.encoding.zero_point, dtype=I16)
        if index < slice_count - 1:
            values[..., step:] = 0
        yield values
