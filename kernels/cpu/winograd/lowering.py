"""Lowers a float convolution by Winograd's method to the kernels in `float_kernel`, and packs its weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ....graph.layers import Convolution
from ....graph.tensor import F32, I64, Array, DType, Tensor, ceil_div, get_stored_dtype, round_up
from ...view import View, WeightPacker
from ..axes import UNIT_AXIS, Operands, make_axes
from ..convolution_operands import bind_convolution_operands, pad_to_multiple
from ..loop_nest import make_launch
from ..tasks import Task, TaskStages, make_fill_task
from ..tile_epilogue import EpilogueMethod
from .exactness import compute_max_weight, compute_noise_bounds, has_sparse_filter
from .float_kernel import FloatInputTransform, FloatWinograd, get_magnitude_stride
from .launches import interleave_taps, make_item_launches, pack_taps
from .layout import ItemLayout
from .magnitudes import get_magnitude_dtype
from .matrices import transform_array

MAX_PRODUCT = 2.0**20
"""A float32 product of this magnitude or more may not cancel accurately. Trained networks stay far below it."""
PACKED_CHUNK_WEIGHTS = 2**15
"""About this many weights are transformed at a time, so that numpy's temporary arrays stay in the cache."""


class WinogradMethod(NamedTuple):
    """Winograd's method for floats."""

    layout: ItemLayout
    shares_inputs: bool
    """Whether a first stage transforms the inputs for all the panels. An item then has all the rows and columns."""
    epilogue: EpilogueMethod
    max_unrolled_multiplies: int

    @property
    def name(self) -> str:
        suffix = " on the fly" if self.layout.transforms_weights else ""
        return f"winograd {self.layout.vertical.tile_size}x{self.layout.horizontal.tile_size}{suffix}"

    def __str__(self) -> str:
        return f"{self.name}, {self.layout}{' shared' if self.shares_inputs else ''}"


def lower_winograd(layer: Convolution, tensor_views: Mapping[Tensor, View], method: WinogradMethod) -> TaskStages:
    layout = method.layout
    operands, epilogue = bind_convolution_operands(layer, tensor_views)
    batch, rows, columns, channels = make_axes(operands, layer.output.shape)
    constants, channel_strides = _bind_constants(layer, layout)
    _, row_stride, column_stride, _ = tensor_views[layer.input].strides
    kernel = partial(
        FloatWinograd,
        input_strides=(row_stride, column_stride),
        epilogue=epilogue,
        epilogue_method=method.epilogue,
        max_unrolled_multiplies=method.max_unrolled_multiplies,
    )
    stages: TaskStages = []
    if method.shares_inputs:
        layout = layout._replace(row_count=max(layout.row_count, rows.extent))
        buffers, tasks = _lower_shared_inputs(operands["input"], layout, (row_stride, column_stride))
        stages.append(tasks)
        operands |= buffers
        batch = batch.with_strides(**{name: view.strides[0] // layout.image_count for name, view in buffers.items()})
    axes = [batch, rows, columns, channels.with_strides(**channel_strides)]
    return [*stages, make_item_launches(kernel, layout, operands | constants, axes)]


def _lower_shared_inputs(
    source: View, layout: ItemLayout, input_strides: tuple[int, int]
) -> tuple[Operands, list[Task]]:
    """Return the buffers of the transformed inputs and of the magnitudes, and the tasks that fill them.

    `source` has the output's shape, and `layout.image_count` must divide its batch size.
    """
    batch, rows, columns, _ = make_axes({"input": source}, source.shape)
    image_count, tile_size = layout.image_count, layout.vertical.tile_size
    group_count, tile_rows = batch.extent // image_count, ceil_div(rows.extent, tile_size)
    # Each group's stride is a multiple of its images, so that it can be expressed as a stride of the batch.
    group_stride = round_up(layout.point_count * layout.input_stride, image_count * layout.operand_lanes)
    transformed = View.make_dense((group_count, group_stride), layout.operand_dtype)
    magnitude_stride, row_stride = get_magnitude_stride(layout), layout.tile_columns * layout.tile_stride
    magnitude_dtype = get_magnitude_dtype(layout.operand_dtype)
    magnitudes = View.make_dense((group_count, image_count * tile_rows * magnitude_stride), magnitude_dtype)
    row_counts = View.from_array(np.arange(rows.extent, 0, -tile_size, dtype=I64))
    grid = [
        batch.with_step(image_count, group_count).with_strides(
            output=group_stride, output_magnitudes=magnitudes.strides[0]
        ),
        batch.with_extent(image_count).with_strides(
            output=tile_rows * row_stride, output_magnitudes=tile_rows * magnitude_stride
        ),
        rows.with_step(tile_size, tile_rows).with_strides(
            output=row_stride, output_magnitudes=magnitude_stride, row_count=1
        ),
    ]
    kernel = partial(
        FloatInputTransform,
        layout=layout,
        images=UNIT_AXIS,
        rows=UNIT_AXIS,
        columns=columns,
        channels=UNIT_AXIS,
        input_strides=input_strides,
        epilogue=(),
        epilogue_method=EpilogueMethod(is_deferred=False, vector_count=1),
        max_unrolled_multiplies=0,
    )
    operands = {"output": transformed, "output_magnitudes": magnitudes, "input": source, "row_count": row_counts}
    cycles = 4 * layout.point_count * row_stride // layout.operand_lanes
    tasks: list[Task] = [make_launch(kernel, operands, grid, cycles)]
    tile_count = image_count * tile_rows * layout.tile_columns
    if padding_count := -tile_count % layout.tile_positions:
        shape = (group_count, layout.point_count, padding_count * layout.tile_stride)
        axis_steps = [(0, 1), (1, layout.input_stride), (1, 1)]
        tasks.append(
            make_fill_task(transformed.make_subview((0, tile_count * layout.tile_stride), shape, axis_steps), 0)
        )
    return {"transformed_inputs": transformed, "magnitudes": magnitudes}, tasks


def _bind_constants(layer: Convolution, layout: ItemLayout) -> tuple[Operands, dict[str, int]]:
    """Return the constant operands of `FloatWinograd`, and their strides for one output channel."""
    weights, block = layer.weights, layout.weight_format.block
    stored_dtype = get_stored_dtype(weights)

    def pack_weights(form: str, tap_count: int, dtype: DType, pack_chunk: Callable[[Array], Array]) -> View:
        chunk_channels = round_up(max(PACKED_CHUNK_WEIGHTS // (9 * layout.depth), 1), block)
        starts = range(0, weights.shape[0], chunk_channels)
        key = f"{weights.digest} {weights.shape} winograd {form} {layout.weight_format} {dtype}"
        packer = WeightPacker(key, lambda: (pack_chunk(weights.values[start:][:chunk_channels]) for start in starts))
        return View.make_dense((round_up(weights.shape[0], block), tap_count * layout.depth), dtype, packer=packer)

    taps = pack_weights(
        "taps", 9, stored_dtype, lambda chunk: interleave_taps(layout, pack_taps(layout, chunk, stored_dtype))
    )
    operands = {"taps": taps, "weights": taps}
    if not layout.transforms_weights:
        form = f"{layout.vertical.tile_size}x{layout.horizontal.tile_size}"
        operands["weights"] = pack_weights(
            form, layout.point_count, layout.operand_dtype, partial(_transform_weights, layout)
        )
    operands["bias"] = View.from_array(pad_to_multiple(layer.bias.values, 0, block))
    # In float16, most outputs would lie within the noise bound.
    if layout.operand_dtype == F32 and has_sparse_filter(weights):
        operands["noise_bounds"] = View.from_array(pad_to_multiple(compute_noise_bounds(weights), 0, block))
    strides = {name: view.strides[0] for name, view in operands.items()}
    operands["input_limit"] = View.from_array(np.array([_compute_input_limit(weights, layout)], layout.operand_dtype))
    return operands, strides


def _transform_weights(layout: ItemLayout, weights: Array) -> Array:
    """Return the transformed `weights` of some output channels, as [blocks, points, `layout.block_size`]."""
    with np.errstate(over="ignore", invalid="ignore"):
        points = transform_array(layout.vertical.weights, layout.horizontal.weights, pack_taps(layout, weights, F32))
        return np.stack(points, axis=1).astype(layout.operand_dtype, copy=False)


def _compute_input_limit(weights: Tensor, layout: ItemLayout) -> float:
    """Return the magnitude from which an input may overflow in its transform, or give `MAX_PRODUCT`."""
    max_value, max_weight = float(np.finfo(layout.operand_dtype).max), compute_max_weight(weights)
    if not max_weight < max_value / 4:  # The transformed weights may not be finite.
        return 0
    gain = math.prod(
        max(sum(map(abs, row)) for row in matrices.input) for matrices in (layout.vertical, layout.horizontal)
    )
    limit = 0.99 * max_value / gain
    return min(limit, MAX_PRODUCT / max_weight) if max_weight else limit
