"""Lowers a convolution to launches of the fast FIR kernel, and packs the sums of its weights."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ....graph.expression import load_result
from ....graph.layers import Convolution, ConvolutionBase
from ....graph.tensor import F32, I64, Array, Tensor
from ...view import View
from .. import gemm
from ..axes import UNIT_AXIS, Strides, make_axes, tile_axis
from ..convolution import GemmMethod, get_float_block_iterations
from ..convolution_operands import bind_convolution_operands, pad_to_multiple
from ..loop_nest import Stage, make_launch
from ..tile_epilogue import EpilogueMethod
from ..vector_emitter import bind_expression
from ..winograd.lowering import MAX_PRODUCT
from .kernel import FastFir
from .terms import AxisTerms, build_axis_terms


class FastFirMethod(NamedTuple):
    """The fast FIR method. The positions of a tile of `products` are 2x2 tiles of outputs."""

    products: GemmMethod
    epilogue: EpilogueMethod

    @property
    def name(self) -> str:
        return "fir 2x2"

    def __str__(self) -> str:
        return f"{self.name}, {self.products}"


def make_axis_terms(layer: ConvolutionBase) -> tuple[AxisTerms, AxisTerms]:
    """Return the vertical and the horizontal terms of the window of `layer`."""
    vertical, horizontal = map(build_axis_terms, layer.weights.shape[1:3], layer.stride)
    return vertical, horizontal


def lower_fast_fir(layer: Convolution, tensor_views: Mapping[Tensor, View], method: FastFirMethod) -> Stage:
    """Return the launches of `layer`, whose output must have an even height and width."""
    vertical, horizontal = make_axis_terms(layer)
    products, input_channels = method.products, layer.input.shape[-1]
    lanes = products.weights.micro_kernel.lanes
    operands, epilogue = bind_convolution_operands(layer, tensor_views)
    batch, rows, columns, channels = make_axes(operands, layer.output.shape)
    taps = [
        (row, column, row_index * len(horizontal.weights) + column_index)
        for (row_index, row), (column_index, column) in product(enumerate(vertical.taps), enumerate(horizontal.taps))
    ]
    operands |= {
        "weights": _pack_weights(layer, method),
        "bias": View.from_array(pad_to_multiple(layer.bias.values, 0, lanes)),
        "zeros": View.from_array(np.zeros(products.weights.block, layer.input.dtype)),
        "taps": View.from_array(np.array(taps, I64)),
    }
    channels = channels.with_strides(bias=1, weights=len(vertical.weights) * len(horizontal.weights) * input_channels)
    products_per_tile = len(vertical.inputs) * len(horizontal.inputs) * input_channels

    launches = []
    for panels in tile_axis(operands, channels, products.panel_channels):
        for strips in tile_axis(panels.operands, columns.with_step(2, columns.extent // 2), products.tile_positions):
            kernel = partial(
                FastFir,
                vertical=vertical,
                horizontal=horizontal,
                tiles=strips.tile,
                rows=rows.with_extent(2),
                columns=columns.with_extent(2),
                channels=panels.tile,
                input_channels=input_channels,
                input_strides=tensor_views[layer.input].strides[1:3],
                own_product=_make_product(products, horizontal.own_count * input_channels, vertical.own_count),
                shared_product=_make_product(products, horizontal.shared_count * input_channels, vertical.own_count),
                weight_scale=_get_weight_scale(layer),
                epilogue=epilogue,
                epilogue_method=method.epilogue,
            )
            grid = [panels.tiles, batch, rows.with_step(2, rows.extent // 2), strips.tiles]
            cycles = strips.tile.extent * panels.tile.extent * products_per_tile // (2 * lanes)
            launches.append(make_launch(kernel, strips.operands, grid, cycles))
    return launches


def _get_weight_scale(layer: Convolution) -> float:
    """Return the power of two that makes `MAX_PRODUCT` overflow. It is 1 for float16, which overflows earlier."""
    return 2.0**128 / MAX_PRODUCT if layer.input.dtype == F32 else 1.0


def _make_product(method: GemmMethod, run_length: int, max_tap_count: int) -> gemm.Convolution:
    """Return the kernel that sums runs of `run_length` terms, and stores the sums unchanged. It has no loops yet."""
    storage = method.weights.storage
    iteration_count, tail_inputs = divmod(run_length, storage.inputs_per_iteration)
    block_iterations = get_float_block_iterations(storage, run_length, run_length * max_tap_count)
    block_count = iteration_count // block_iterations if block_iterations else 0
    return gemm.Convolution(
        operands=(),
        item_strides=Strides(),
        weight_format=method.weights,
        positions=UNIT_AXIS,
        channels=UNIT_AXIS,
        tile_positions=method.tile_positions,
        tile_blocks=1,
        taps=(),
        accumulation_block_iterations=block_iterations,
        accumulation_block_count=block_count,
        tail_iterations=iteration_count - block_count * block_iterations,
        gathered_inputs=range(0),
        tail_inputs=tail_inputs,
        epilogue=bind_expression(load_result(storage.micro_kernel.activation), (), {}, {}),
        epilogue_method=method.epilogue,
        max_unrolled_multiplies=method.max_unrolled_multiplies,
        prefetch_bytes=0,
        widens_ahead=False,
    )


def _pack_weights(layer: Convolution, method: FastFirMethod) -> View:
    """Return the packed weights, whose depth is [row weights, column weights, input channels]."""
    weights, axis_terms = layer.weights, make_axis_terms(layer)

    def sum_taps(_: int, start: int, stop: int) -> Array:
        values = np.multiply(weights.values[start:stop], _get_weight_scale(layer), dtype=F32)
        for axis, terms in enumerate(axis_terms, 1):
            values = np.stack([values.take(taps, axis).sum(axis) for taps in terms.weights], axis)
        return values

    depth = len(axis_terms[0].weights) * len(axis_terms[1].weights) * weights.shape[-1]
    key = f"{weights.digest} fast FIR {weights.shape} {layer.stride}"
    return method.products.weights.pack_constants(key, (weights.shape[0], 1), depth, sum_taps)
