"""Lists Winograd's methods for a float `Convolution`, with their costs.

Costs are in vector multiply-adds, until they are converted to the scalar ones of the direct method's estimate.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from ....graph.layers import Convolution
from ....graph.ops.filters import get_winograd_unsupported_reason
from ....graph.sizes import get_size_estimate, is_symbolic
from ....graph.tensor import F16, ceil_div, get_stored_dtype, round_up
from ....kernels.cpu.packing import WeightFormat
from ....kernels.cpu.tile_epilogue import EpilogueMethod
from ....kernels.cpu.winograd.exactness import compute_max_weight, has_fixed_point_filter
from ....kernels.cpu.winograd.layout import ItemLayout
from ....kernels.cpu.winograd.lowering import WinogradMethod
from ....kernels.cpu.winograd.matrices import compute_matrices
from ....kernels.targets.micro_kernels import MicroKernel
from ....runtime.threads import WORKER_SCRATCH_BYTES
from ...settings import Settings
from . import costs
from .bounds_inference import get_row_axis
from .choices import Band, BandLimit, Candidate, MemoryRequirements
from .gemm_candidates import MAX_UNROLLED_MULTIPLIES, NEUTRAL_ROW_LENGTH, Family

MAX_WINOGRAD_WEIGHT = 2**10
"""The transform mixes a window's weights, so the rounding error of a larger weight would dominate the others."""
TILE_SHAPES = ((2, 2), (4, 2), (4, 4))
ITEM_TILE_COUNTS = (5, 10, 16, 25, 40, 64)
"""The numbers of tiles for which items are tried."""
MAX_CHUNK_DEPTH = 64
"""This bounds the rounding error of a float16 sum, and the scratch memory for weights that an item transforms."""
MAX_LISTED_ITEMS = 6
THREAD_COUNT = 4
"""Costs are the mean of those on one thread and on this many."""
BARRIER_COST = 24_000
TILE_COST_PER_OUTPUT = 6
"""The cost of the magnitude tests and the loops of one tile, which does not depend on the channels."""
CORE_CACHE_BYTES = 512 * 1024
"""The typical size of a core's own cache. The detected size must not select a method, which would change bits."""
CORE_CACHE_LOAD_COST, SHARED_CACHE_LOAD_COST = 0.7, 2
"""The delay of loading a register from a core's own second-level cache, and from the shared cache."""
SECOND_KERNEL_FACTOR = 1.04
"""The penalty for items of unequal sizes, which doubles the time to compile them."""


class _LayerSpec(NamedTuple):
    """All that the costs of a layer depend on. A symbolic extent is replaced by its estimate."""

    micro_kernel: MicroKernel
    batch: int
    height: int
    width: int
    input_channels: int
    output_channels: int
    stored_itemsize: int
    fetch_cost: float
    has_symbolic_batch: bool
    has_symbolic_image: bool
    is_banded: bool


class _RankedItem(NamedTuple):
    cost: float
    layout: ItemLayout
    shares_inputs: bool


def iter_winograd_families(
    layer: Convolution, epilogue: EpilogueMethod, settings: Settings, band: Band | None
) -> Iterator[Family]:
    """Yield for each tile shape the family with transformed weights, and the one that transforms them on the fly."""
    if get_winograd_unsupported_reason(layer):
        return
    if not (layer.required_method or (settings.fuse and is_winograd_accurate(layer))):
        return
    spec = _describe_layer(layer, settings, band)

    def iter_members(ranked: list[_RankedItem]) -> Iterator[Candidate]:
        for cost, layout, shares_inputs in ranked:
            method = WinogradMethod(layout, shares_inputs, epilogue, MAX_UNROLLED_MULTIPLIES)
            band_limit = None
            if shares_inputs and layout.row_count < spec.height:
                band_limit = BandLimit(axis=1, row_count=layout.row_count)
            yield Candidate(method, cost / ranked[0].cost, (method.name,), band_limit)

    for tile_shape, transforms_weights in product(TILE_SHAPES, (False, True)):
        if transforms_weights and tile_shape == (4, 4) and layer.input.dtype == F16:
            continue  # Transforming weights in float16 would add to the error of the least accurate tile.
        if ranked := _rank_items(spec, tile_shape, transforms_weights):
            yield Family(ranked[0].cost * spec.micro_kernel.lanes, partial(iter_members, ranked))


def get_winograd_memory_requirements(layer: Convolution, method: WinogradMethod) -> MemoryRequirements:
    layout = method.layout
    setup_cost = layout.weight_format.micro_kernel.isa.costs.weight_transform if layout.transforms_weights else 0
    return MemoryRequirements(
        _count_stored_bytes(layout, layer.output.shape[-1], get_stored_dtype(layer.weights).itemsize),
        tile_rows=layout.vertical.tile_size,
        thread_scratch_bytes=_count_private_bytes(layout, method.shares_inputs),
        stage_count=2 if method.shares_inputs else 1,
        setup_positions=setup_cost * layout.point_count / 9,
        item_positions=layout.image_count * layout.row_count * layout.column_count,
    )


def is_winograd_accurate(layer: Convolution) -> bool:
    """Return whether the weights of `layer` let Winograd's method keep the accuracy of a direct sum."""
    is_in_range = compute_max_weight(layer.weights) <= MAX_WINOGRAD_WEIGHT  # This also rejects NaN.
    return is_in_range and not has_fixed_point_filter(layer.weights)


def _describe_layer(layer: Convolution, settings: Settings, band: Band | None) -> _LayerSpec:
    shape = [get_size_estimate(extent) for extent in layer.output.shape]
    if band:
        shape[get_row_axis(layer.output)] = band.row_count
    batch, height, width, output_channels = shape
    return _LayerSpec(
        settings.target.isa.select_convolution_micro_kernel(layer.input.dtype),
        batch,
        height,
        width,
        layer.input.shape[-1],
        output_channels,
        get_stored_dtype(layer.weights).itemsize,
        costs.get_weight_fetch_cost(settings),
        has_symbolic_batch=is_symbolic(layer.output.shape[0]),
        has_symbolic_image=is_symbolic(*layer.output.shape[1:3]),
        is_banded=bool(band),
    )


@lru_cache(maxsize=512)
def _rank_items(spec: _LayerSpec, tile_shape: tuple[int, int], transforms_weights: bool) -> list[_RankedItem]:
    """Return the cheapest items, all of which give the same bits."""
    micro_kernel, output_channels = spec.micro_kernel, spec.output_channels
    weight_format = WeightFormat(micro_kernel, _choose_block_vectors(micro_kernel, output_channels))
    vertical, horizontal = map(compute_matrices, tile_shape)
    base = ItemLayout(vertical, horizontal, weight_format, 1, transforms_weights, 1, 1, 1, 1, spec.input_channels, 1)
    chunk_count = ceil_div(base.depth, MAX_CHUNK_DEPTH) if transforms_weights or base.sum_dtype == F16 else 1
    base = base._replace(chunk_depth=round_up(ceil_div(base.depth, chunk_count), base.step_channels))
    block_count = ceil_div(output_channels, weight_format.block)
    panel_sizes = {min(ceil_div(block_count, count) * weight_format.block, output_channels) for count in (1, 2, 4)}
    items = [
        (_resize_item(base, extents, panel_channels), False)
        for extents in {_choose_extents(spec, tile_shape, tile_count) for tile_count in ITEM_TILE_COUNTS}
        for panel_channels in panel_sizes
    ]
    if block_count > 1 and not (spec.has_symbolic_image or spec.is_banded):
        tile_bytes = base.point_count * base.tile_stride * base.operand_dtype.itemsize
        max_tile_count = micro_kernel.isa.costs.cache_bytes // 2 // tile_bytes
        for tile_count in {*ITEM_TILE_COUNTS[1:], max(min(max_tile_count, 2 * ITEM_TILE_COUNTS[-1]), 1)}:
            image_count, row_count, _ = _choose_extents(spec, tile_shape, tile_count)
            items.append((_resize_item(base, (image_count, row_count, spec.width), weight_format.block), True))
    ranked = [
        _RankedItem(_estimate_cost(spec, layout, shares_inputs), layout, shares_inputs)
        for layout, shares_inputs in dict.fromkeys(items)
        if _count_private_bytes(layout, shares_inputs) <= WORKER_SCRATCH_BYTES // 2
    ]
    return sorted(ranked, key=lambda item: (item.cost, item.layout[5:]))[:MAX_LISTED_ITEMS]


@lru_cache(maxsize=64)
def _list_step_costs(micro_kernel: MicroKernel) -> dict[tuple[int, int], float]:
    """Return the cost of one input channel for each register tile, by its positions and its vectors."""
    tiles = costs.rank_gemm_tiles(micro_kernel, NEUTRAL_ROW_LENGTH, costs.MAX_TILE_VECTORS * micro_kernel.lanes, 64)
    # Half of the loads overlap with multiplies, and two pipelines with a latency of four need eight accumulators.
    return {
        (height, width): max(height * width, 8)
        + micro_kernel.isa.costs.load * (width + height / micro_kernel.groups_per_load) / 2
        for _, height, width in tiles
    }


@lru_cache(maxsize=256)
def _choose_block_vectors(micro_kernel: MicroKernel, output_channels: int) -> int:
    """Return the vectors in a block. They depend on no other size, so that all input shapes share packed weights."""

    def estimate_tile(tile: tuple[int, int]) -> float:
        height, width = tile
        block_count = ceil_div(output_channels, width * micro_kernel.lanes)
        # Blocks are items for the threads where the weights are large, and tall tiles waste more on padding.
        imbalance = round_up(block_count, THREAD_COUNT) / block_count if block_count > 2 else 1
        return _list_step_costs(micro_kernel)[tile] / height * block_count * (1 + 0.1 * imbalance + 0.01 * height)

    return min((tile for tile in _list_step_costs(micro_kernel) if tile[0] >= 3), key=estimate_tile)[1]


def _choose_extents(spec: _LayerSpec, tile_shape: tuple[int, int], tile_count: int) -> tuple[int, int, int]:
    """Return the images, rows and columns of equal items of at most `tile_count` tiles."""
    tile_rows, tile_columns = ceil_div(spec.height, tile_shape[0]), ceil_div(spec.width, tile_shape[1])
    column_count = _split_evenly(tile_columns, tile_count)
    row_count = _split_evenly(tile_rows, tile_count // column_count)
    image_count = 1
    if row_count == tile_rows and column_count == tile_columns and not spec.has_symbolic_batch:
        counts = range(1, tile_count // (row_count * column_count) + 1)
        image_count = max(count for count in counts if spec.batch % count == 0)
    width = column_count * tile_shape[1]
    return image_count, row_count * tile_shape[0], width if spec.has_symbolic_image else min(width, spec.width)


def _split_evenly(extent: int, max_size: int) -> int:
    """Return the size of the fewest equal parts of `extent` within `max_size`."""
    return ceil_div(extent, ceil_div(extent, max_size))


def _resize_item(base: ItemLayout, extents: tuple[int, int, int], panel_channels: int) -> ItemLayout:
    """Return `base` with these extents, and with the register tile that is cheapest for them."""
    image_count, row_count, column_count = extents
    layout = base._replace(
        image_count=image_count, row_count=row_count, column_count=column_count, panel_channels=panel_channels
    )
    micro_kernel, vector_count, _ = base.weight_format
    tile_count = layout.tile_count
    _, height = min(
        (ceil_div(tile_count, height) * cost, height)
        for (height, width), cost in _list_step_costs(micro_kernel).items()
        if width == vector_count
    )
    return layout._replace(tile_positions=height)


def _count_stored_bytes(layout: ItemLayout, output_channels: int, stored_itemsize: int) -> int:
    itemsize = stored_itemsize if layout.transforms_weights else layout.operand_dtype.itemsize
    return ceil_div(output_channels, layout.weight_format.block) * layout.stored_block_size * itemsize


def _count_private_bytes(layout: ItemLayout, shares_inputs: bool) -> int:
    """Return the scratch memory of one thread."""
    buffers = layout.list_scratch_buffers()
    if shares_inputs:
        del buffers["transformed_inputs"]
    return sum(dtype.itemsize * length for dtype, length in buffers.values())


def _estimate_cost(spec: _LayerSpec, layout: ItemLayout, shares_inputs: bool) -> float:
    """Return the cost of the whole layer. A rectangle is the images, rows and columns of an item."""
    micro_kernel, vector_count, _ = layout.weight_format
    isa, point_count, block = micro_kernel.isa, layout.point_count, layout.weight_format.block
    tile_height, tile_width = layout.vertical.tile_size, layout.horizontal.tile_size
    tile_count = spec.batch * ceil_div(spec.height, tile_height) * ceil_div(spec.width, tile_width)
    band_count = ceil_div(spec.height, layout.row_count)
    rectangle_count = spec.batch // layout.image_count * band_count * ceil_div(spec.width, layout.column_count)
    block_count = ceil_div(spec.output_channels, block)
    panel_count = ceil_div(spec.output_channels, layout.panel_channels)

    # The operations on each point grow with the tile's size, and `transform` is for 6x6 points.
    cost_per_vector = point_count * isa.costs.transform * (tile_height + tile_width + 4) / 12
    input_cost = (
        cost_per_vector * layout.tile_stride / micro_kernel.lanes + TILE_COST_PER_OUTPUT * tile_height * tile_width
    )
    cost = tile_count * (
        input_cost * (1 if shares_inputs else panel_count) + cost_per_vector * block_count * vector_count
    )

    item_tiles = layout.image_count * layout.tile_rows * layout.tile_columns
    register_tile_count = tile_count / item_tiles * layout.tile_count / layout.tile_positions
    store_cost = (2 * ceil_div(layout.depth, layout.chunk_depth) - 1) * layout.tile_positions * vector_count + 4
    step_cost = _list_step_costs(micro_kernel)[layout.tile_positions, vector_count]
    cost += point_count * register_tile_count * block_count * (layout.depth * step_cost + store_cost)

    stored_bytes = _count_stored_bytes(layout, spec.output_channels, spec.stored_itemsize)
    private_bytes = _count_private_bytes(layout, shares_inputs)
    is_near = isa.core_cache_bytes and stored_bytes + private_bytes <= CORE_CACHE_BYTES * 3 // 4
    weight_cost = CORE_CACHE_LOAD_COST if is_near else SHARED_CACHE_LOAD_COST
    if layout.transforms_weights:
        weight_cost = isa.costs.weight_transform * (tile_height + tile_width + 4) / 12
    cost += rectangle_count * point_count * layout.depth * block_count * vector_count * weight_cost

    if not spec.is_banded:
        items_per_stage = panel_count * rectangle_count // (band_count if shares_inputs else 1)
        cost *= _estimate_imbalance(items_per_stage)
    if spec.width % layout.column_count or spec.output_channels % layout.panel_channels:
        cost *= SECOND_KERNEL_FACTOR

    if shares_inputs:
        # The first stage has an item for each row of tiles.
        idle_fraction = _estimate_imbalance(spec.batch * layout.tile_rows) - 1
        cost += BARRIER_COST * (2 * band_count - 1) + tile_count * input_cost * idle_fraction
    fetched_bytes = sum(
        _estimate_traffic(spec, layout, shares_inputs, rectangle_count, thread_count)
        for thread_count in (1, THREAD_COUNT)
    )
    return cost + spec.fetch_cost * fetched_bytes / (2 * isa.vector_bytes)


def _estimate_imbalance(item_count: int) -> float:
    """Return the factor by which idle threads lengthen a stage of `item_count` equal items."""
    return (1 + round_up(item_count, THREAD_COUNT) / item_count) / 2


def _estimate_traffic(
    spec: _LayerSpec, layout: ItemLayout, shares_inputs: bool, rectangle_count: int, thread_count: int
) -> float:
    """Return the bytes of weights and of scratch memory that pass between the last cache and memory."""
    isa = spec.micro_kernel.isa
    block_count = ceil_div(spec.output_channels, layout.weight_format.block)
    stored_bytes = _count_stored_bytes(layout, spec.output_channels, spec.stored_itemsize)
    private_bytes = _count_private_bytes(layout, shares_inputs)
    input_bytes = layout.point_count * layout.input_stride * layout.operand_dtype.itemsize
    # The shared cache holds the scratch memory of all the threads, unless the cores have their own caches for it.
    core_cache_bytes = CORE_CACHE_BYTES if isa.core_cache_bytes else 0
    scratch_bytes = private_bytes + (thread_count - 1) * max(private_bytes - core_cache_bytes, 0)
    if shares_inputs:
        scratch_bytes += input_bytes
    # Threads that run at the same time read the same weights or, if they share them, the same inputs.
    weight_passes = rectangle_count if shares_inputs else ceil_div(rectangle_count, thread_count)
    input_passes = rectangle_count * (ceil_div(block_count, thread_count) if shares_inputs else block_count)
    pixel_bytes = (spec.input_channels + spec.output_channels) * layout.operand_dtype.itemsize
    tensor_bytes = layout.image_count * layout.row_count * layout.column_count * pixel_bytes
    weight_miss_rate = _estimate_miss_rate((stored_bytes + scratch_bytes + tensor_bytes) / isa.costs.cache_bytes)
    input_miss_rate = _estimate_miss_rate((stored_bytes / block_count + scratch_bytes) / isa.costs.cache_bytes)
    # The other layers evict part of the scratch memory. In a cascade, only the first band fetches anything.
    first_use_bytes = 0 if spec.is_banded else stored_bytes + scratch_bytes
    return (
        first_use_bytes
        + stored_bytes * (weight_passes - 1) * weight_miss_rate
        + input_bytes * input_passes * input_miss_rate
    )


def _estimate_miss_rate(cache_fraction: float) -> float:
    """Return the miss rate of data that is read repeatedly, in a working set of `cache_fraction` of the cache."""
    return min(max((cache_fraction - 0.7) * 2, 0), 1)
