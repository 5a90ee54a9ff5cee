"""Lists the exact Winograd methods for an 8-bit convolution, with the extents of their items and their costs.

Costs are in the unit of `Costs`: the issue time of one vector multiply.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from itertools import product
from typing import NamedTuple

from ....graph.layers import Convolution
from ....graph.sizes import is_symbolic
from ....graph.tensor import BYTES, I8, ceil_div, round_up
from ....kernels.cpu.convolution_operands import get_weight_range
from ....kernels.cpu.packing import WeightFormat
from ....kernels.cpu.tile_epilogue import EpilogueMethod
from ....kernels.cpu.winograd.integer_lowering import IntegerWinogradMethod, count_slice_channels
from ....kernels.cpu.winograd.integer_matrices import INTEGER_MATRICES, compute_gain, get_max_sum
from ....kernels.cpu.winograd.layout import ItemLayout
from ....kernels.cpu.winograd.matrices import Matrices
from ....kernels.targets.factored_products import FactoredMicroKernel
from ....kernels.targets.micro_kernels import MicroKernel
from ...settings import Settings
from . import costs
from .bounds_inference import get_row_axis
from .choices import Band, Candidate, MemoryRequirements
from .gemm_candidates import MAX_UNROLLED_MULTIPLIES, NEUTRAL_ROW_LENGTH, SCRATCH_BYTES, Family
from .winograd_candidates import SECOND_KERNEL_FACTOR, THREAD_COUNT

MIN_CHANNELS = 8
"""With fewer input or output channels, the transforms cost more than the products that they save."""
ITEM_TILE_COUNTS = (10, 16, 20, 32)
"""The limits on the tiles of an item that are tried. More tiles would amortize the weights no further."""
MIN_GAIN = 1.1
"""The direct method has less code and needs no scratch memory, so it is kept unless it is this many times slower."""


class _LayerSpec(NamedTuple):
    """The extents for which an item is chosen."""

    batch: int
    height: int
    width: int
    input_channels: int
    output_channels: int
    max_slice_channels: int
    """The largest number of input channels whose sums are exact."""
    thread_count: int
    byte_cost: float
    """The cost of reading one byte of weights from memory."""


class _Item(NamedTuple):
    """A division of a layer into items and slices, and the cost of the whole layer with it."""

    cost: float
    layout: ItemLayout
    slice_count: int


def iter_integer_winograd_families(
    layer: Convolution, epilogue: EpilogueMethod, settings: Settings, band: Band | None, direct_cost: float
) -> Iterator[Family]:
    """Yield a family for each tile that is exact for `layer`, with costs on the scale of `direct_cost`."""
    isa = settings.target.isa
    if not (isa.winograd_micro_kernel and settings.fuse and _is_8_bit_3x3(layer)):
        return
    micro_kernel = isa.winograd_micro_kernel(isa)
    batch, height, width, output_channels = layer.output.shape
    if band and get_row_axis(layer.output) == 0:
        batch = band.row_count
    elif band and get_row_axis(layer.output) == 1:
        height = band.row_count
    byte_cost = costs.get_weight_fetch_cost(settings) / isa.vector_bytes
    direct_time = layer.weights.size * (batch * height * width / isa.costs.byte_products + byte_cost)
    scale = MIN_GAIN * direct_cost / direct_time

    def iter_members(items: list[_Item]) -> Iterator[Candidate]:
        for cost, layout, slice_count in items:
            method = IntegerWinogradMethod(layout, slice_count, epilogue, MAX_UNROLLED_MULTIPLIES)
            yield Candidate(method, cost / items[0].cost)

    for matrices in INTEGER_MATRICES:
        if layer.stride != (matrices.stride, matrices.stride):
            continue
        if max_slice_channels := _count_exact_channels(layer, matrices, micro_kernel):
            shape = (batch, height, width, layer.input.shape[-1], output_channels)
            spec = _LayerSpec(*shape, max_slice_channels, 1 if band else THREAD_COUNT, byte_cost)
            if items := _rank_items(spec, matrices, micro_kernel):
                yield Family(items[0].cost * scale, partial(iter_members, items))


def get_integer_winograd_memory_requirements(layer: Convolution, method: IntegerWinogradMethod) -> MemoryRequirements:
    layout = method.layout
    return MemoryRequirements(
        layer.weights.size // 9 * _count_filter_bytes(layout),
        input_passes=ceil_div(layer.output.shape[-1], layout.panel_channels),
        tile_rows=layout.vertical.tile_size,
    )


def _count_filter_bytes(layout: ItemLayout) -> int:
    """Return the stored bytes for one input channel and one output channel."""
    return 9 if layout.transforms_weights else 2 * layout.weight_point_count


def _is_8_bit_3x3(layer: Convolution) -> bool:
    """Return whether `layer` has the types and the window of the method. An int16 layer has int16 weights."""
    if not (layer.has_plain_weights and layer.weights.dtype in BYTES and layer.input.dtype.kind != "f"):
        return False
    if is_symbolic(*layer.output.shape) or layer.weights.shape[1:-1] != (3, 3):
        return False
    has_min_channels = min(layer.input.shape[-1], layer.output.shape[-1]) >= MIN_CHANNELS
    return has_min_channels and layer.dilation == (1, 1) and layer.groups == 1


def _count_exact_channels(layer: Convolution, matrices: Matrices, micro_kernel: MicroKernel) -> int:
    """Return how many input channels of `layer` can be summed exactly, or 0 if a transformed value can overflow."""
    weight_range = get_weight_range(layer.weights)
    assert weight_range
    max_weight = max(-weight_range.lowest, weight_range.highest, 1)
    max_input = 128 if layer.input.dtype == I8 else 255  # An int16 input holds bytes of either signedness.
    operands = (max_input * compute_gain(matrices.input), max_weight * compute_gain(matrices.weights))
    if (sum(operands) if isinstance(micro_kernel, FactoredMicroKernel) else max(operands)) >= 2**15:
        return 0
    return get_max_sum(matrices) // (9 * max_input * max_weight)


@lru_cache(maxsize=256)
def _rank_items(spec: _LayerSpec, matrices: Matrices, micro_kernel: MicroKernel) -> list[_Item]:
    """Return the divisions of `spec` whose scratch memory stays in a core's cache, the cheapest first."""
    tile_size, output_channels = matrices.tile_size, spec.output_channels
    max_scratch_bytes = min(micro_kernel.isa.costs.cache_bytes // THREAD_COUNT, SCRATCH_BYTES)
    weight_format, height_costs = _choose_register_tiles(micro_kernel, output_channels)
    block_count = ceil_div(output_channels, weight_format.block)
    panel_sizes = {min(weight_format.block * ceil_div(block_count, count), output_channels) for count in (1, 2, 4, 8)}
    transformed_bytes = 2 * len(matrices.weights) ** 2 * spec.input_channels * output_channels
    weight_forms = (True, False) if transformed_bytes <= 1.25 * max_scratch_bytes else (True,)
    items = []
    for image_count, tile_rows, tile_columns in _list_item_shapes(spec, tile_size):
        tile_count = image_count * tile_rows * tile_columns
        height = min(height_costs, key=lambda height: round_up(tile_count, height) * height_costs[height])
        extents = (image_count, tile_rows * tile_size, min(tile_columns * tile_size, spec.width))
        for panel_channels, transforms_weights in product(sorted(panel_sizes), weight_forms):
            for slice_count in _list_slice_counts(spec.input_channels, spec.max_slice_channels):
                length = count_slice_channels(spec.input_channels, slice_count)
                channel_counts = (panel_channels, length, length)
                layout = ItemLayout(
                    matrices, matrices, weight_format, height, transforms_weights, *extents, *channel_counts
                )
                layout = layout._replace(chunk_depth=layout.depth)
                buffers = layout.list_scratch_buffers().values()
                if sum(dtype.itemsize * count for dtype, count in buffers) <= max_scratch_bytes:
                    cost = _estimate_layer(spec, layout, slice_count, height_costs[height])
                    items.append(_Item(cost, layout, slice_count))
                    break
    return sorted(items, key=lambda item: item.cost)


@cache
def _choose_register_tiles(micro_kernel: MicroKernel, channel_count: int) -> tuple[WeightFormat, dict[int, float]]:
    """Return the weight format, and the relative cost of a product for each height of a register tile."""
    if isinstance(micro_kernel, FactoredMicroKernel):  # A register tile has one vector of a block's channels.
        block = 16 if round_up(channel_count, 8) % 16 == 0 else 8
        return WeightFormat(micro_kernel, block // micro_kernel.lanes), {5: 1, 4: 1.02, 3: 1.06, 2: 1.14}
    options = []
    for block in (8, 16, 24):
        vector_count = block // micro_kernel.lanes
        tiles = costs.rank_gemm_tiles(micro_kernel, NEUTRAL_ROW_LENGTH, block, 64)
        if heights := {tile.position_count: tile.cost for tile in tiles if tile.vector_count == vector_count}:
            options.append((min(heights.values()) * ceil_div(channel_count, block), vector_count, heights))
    _, vector_count, heights = min(options)
    best_cost = min(heights.values())
    return WeightFormat(micro_kernel, vector_count), {height: cost / best_cost for height, cost in heights.items()}


def _list_item_shapes(spec: _LayerSpec, tile_size: int) -> list[tuple[int, int, int]]:
    """Return the images of an item, and its rows and columns of tiles, for each of `ITEM_TILE_COUNTS`."""
    row_count, column_count = ceil_div(spec.height, tile_size), ceil_div(spec.width, tile_size)
    shapes = set()
    for max_tiles in ITEM_TILE_COUNTS:
        columns = ceil_div(column_count, ceil_div(column_count, max_tiles))
        image_count = math.gcd(spec.batch, 1 << max(max_tiles // (row_count * column_count), 1).bit_length() - 1)
        shapes.add((image_count, min(max_tiles // columns, row_count), columns))
    return sorted(shapes)


@cache
def _list_slice_counts(channel_count: int, max_slice_channels: int) -> list[int]:
    """Return the slice counts to try, in increasing order. Counts that give whole registers of channels are favored."""
    counts = []
    for limit in (128, 64, 32):
        limit = min(limit, max_slice_channels)
        first = ceil_div(channel_count, limit)
        options = [
            count for count in range(first, channel_count + 1) if count_slice_channels(channel_count, count) <= limit
        ]
        counts.append(
            min(options, key=lambda count: count * (round_up(count_slice_channels(channel_count, count), 16) + 8))
        )
    return sorted(set(counts))


def _estimate_layer(spec: _LayerSpec, layout: ItemLayout, slice_count: int, tile_cost: float) -> float:
    """Return the cost of `spec` with items of `layout`, whose register tile multiplies each product's cost."""
    matrices, micro_kernel = layout.vertical, layout.weight_format.micro_kernel
    isa, depth, point_count, tile_size = micro_kernel.isa, layout.depth, matrices.point_count, matrices.tile_size
    lanes, points = isa.lanes, point_count**2
    whole_bands, last_rows = divmod(ceil_div(spec.height, tile_size), layout.row_count // tile_size)
    row_tiles = layout.image_count * layout.tile_columns
    padded_tiles = whole_bands * layout.tile_count + round_up(last_rows * row_tiles, layout.tile_positions)
    tile_count, band_count = ceil_div(spec.height, tile_size) * row_tiles, whole_bands + (last_rows > 0)
    strip_count = spec.batch // layout.image_count * ceil_div(spec.width, layout.column_count)
    panel_count = ceil_div(spec.output_channels, layout.panel_channels)
    channel_count = round_up(spec.output_channels, layout.weight_format.block)

    store_cost = 2.2 + 1.3 * isa.costs.load  # The transforms have about two operations and one load for each store.
    if isinstance(micro_kernel, FactoredMicroKernel):  # Any 16 products take two units, and so do the 8 of a remainder.
        sum_cost = 2.0 * ceil_div(depth, 16) + 1
    else:
        sum_cost = (depth / micro_kernel.group_size + 2) / lanes
    input_stores = point_count * (tile_size * matrices.stride + point_count) * ceil_div(depth, 2 * lanes)
    output_stores = tile_size * (point_count + 2 * tile_size) * channel_count / lanes
    cost = padded_tiles * points * channel_count * sum_cost * tile_cost
    cost += tile_count * (input_stores * panel_count + output_stores) * store_cost
    if layout.transforms_weights:
        cost += band_count * layout.weight_point_count * depth * channel_count / (2 * lanes) * store_cost

    # The loss from idle threads counts half, since a program may have only one thread.
    item_count = band_count * strip_count * panel_count
    imbalance = round_up(item_count, spec.thread_count) / item_count
    if spec.width % layout.column_count or spec.output_channels % layout.panel_channels:
        cost *= SECOND_KERNEL_FACTOR
    weight_bytes = depth * channel_count * _count_filter_bytes(layout)
    return slice_count * (cost * strip_count * (1 + imbalance) / 2 + weight_bytes * spec.byte_cost)
