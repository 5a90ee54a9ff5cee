"""Cost estimates for methods and tiles, from a target's `Costs`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ....graph.layers import Convolution
from ....graph.sizes import get_size_estimate
from ....graph.tensor import ceil_div, round_up
from ....kernels.cpu.depthwise import DepthwiseTile, WindowAxis
from ....kernels.language import round_up_to_power_of_two
from ....kernels.targets.micro_kernels import MicroKernel, NarrowMicroKernel
from ....kernels.targets.portable import InstructionSet
from ...settings import Settings

MAX_TILE_POSITIONS, MAX_TILE_VECTORS = 9, 8
MAX_DEPTHWISE_ROWS, MAX_DEPTHWISE_COLUMNS = 8, 14
MAX_DEPTHWISE_MULTIPLIES = 128
"""The limit for one unrolled tile. Twice this runs no faster on a Zen 5, and takes 50% longer to compile."""


class RankedGemmTile(NamedTuple):
    """A register tile of a matrix product, and the cost of the whole product with that tile."""

    cost: float
    position_count: int
    vector_count: int


def get_weight_fetch_cost(settings: Settings) -> float:
    """Return the cost of fetching one weight. A program too small for the weight store finds them in a near cache."""
    return settings.target.isa.costs.weight_fetch / (1 if settings.shares_weights else 3)


def estimate_direct(layer: Convolution, fetch_cost: float) -> float:
    """Return the cost of the direct method for `layer`, in scalar multiply-adds."""
    *position_shape, channel_count = map(get_size_estimate, layer.output.shape)
    depth = get_size_estimate(math.prod(layer.weights.shape[len(layer.weight_batch) + 1 :]))
    return (math.prod(position_shape) + fetch_cost) * channel_count * depth


def estimate_sparse_cost_ratio(layer: Convolution, isa: InstructionSet) -> float:
    """Return the sparse method's cost over the direct method's, with a margin that discounts a gain under 10%."""
    input_channels, output_channels = layer.input.shape[-1], layer.output.shape[-1]
    position_count = math.prod(layer.output.shape[:-1])
    product_cost = int(np.count_nonzero(layer.weights.values)) * isa.costs.sparse_product
    cost_per_position = product_cost + isa.costs.transposition * (input_channels + 2 * output_channels)
    direct_cost = 0.9 * input_channels * output_channels * position_count
    return cost_per_position * round_up(position_count, isa.lanes) / direct_cost


def estimate_steps(micro_kernel: MicroKernel, channel_count: int, tap_count: int, run_length: int) -> float:
    """Return the micro-kernel steps for one position, whose window has `tap_count` runs of `run_length` inputs."""
    vector_count = ceil_div(channel_count, micro_kernel.lanes)
    group_count = tap_count * ceil_div(run_length, micro_kernel.group_size)
    # With one or two vectors, loading the activations takes as long as multiplying.
    cost = group_count * (vector_count + 0.3 / micro_kernel.groups_per_load)
    if isinstance(micro_kernel, NarrowMicroKernel):
        return 1.1 * (cost + 1.5 * (vector_count + micro_kernel.lanes_per_channel.bit_length()))
    return cost


@lru_cache(maxsize=1024)
def rank_gemm_tiles(
    micro_kernel: MicroKernel, position_count: int, channel_count: int, depth: int
) -> list[RankedGemmTile]:
    """Return the tiles that fit in the registers, starting with the cheapest.

    Here a tile's `height` counts positions, and its `width` counts vectors of channels.
    """
    isa, vector_count = micro_kernel.isa, ceil_div(channel_count, micro_kernel.lanes)

    def count_accumulators(height: int, width: int) -> int:
        return round_up(height, micro_kernel.positions_per_step) * width

    def can_fit(height: int, width: int) -> bool:
        accumulator_count = count_accumulators(height, width)
        if accumulator_count > isa.register_count * 3 // 4:  # LLVM starts to spill before the last register is used.
            return False
        activation_count = height if micro_kernel.groups_per_load > 1 else 1
        return accumulator_count + width + activation_count + micro_kernel.temporary_count <= isa.register_count

    @cache
    def estimate_tile(height: int, width: int) -> float:
        load_count = width + 0.5 * height / micro_kernel.groups_per_load
        # Products that pass through temporaries need four dependency chains at each position to hide their latency.
        stall_cost = isa.costs.stall * height * max(4 - width, 0) if micro_kernel.temporary_count else 0
        # Two pipelines with a latency of four need eight accumulators. Loads and the loop's branch add a little.
        step_cost = max(count_accumulators(height, width), 8) + isa.costs.load * load_count + stall_cost + 0.5
        store_count = ceil_div(width, 4) + (width % 4 == 3) if micro_kernel.group_size > 1 else 0
        return step_cost * depth / micro_kernel.group_size + 3 * height * store_count + 8

    def estimate_total(height: int, width: int) -> float:
        shapes = list(product(_count_tiles(position_count, height), _count_tiles(vector_count, width)))
        total = sum(
            rows.tile_count * columns.tile_count * estimate_tile(rows.size, columns.size) for rows, columns in shapes
        )
        return total * (1 + 0.01 * len(shapes))

    heights = range(1, min(position_count, MAX_TILE_POSITIONS) + 1)
    widths = range(1, min(vector_count, MAX_TILE_VECTORS) + 1)
    return sorted(RankedGemmTile(estimate_total(*tile), *tile) for tile in product(heights, widths) if can_fit(*tile))


def rank_depthwise_tiles(
    micro_kernel: MicroKernel,
    vertical: WindowAxis,
    horizontal: WindowAxis,
    channel_count: int,
    plane_count: int,
    lookup_count: int,
) -> list[tuple[float, DepthwiseTile]]:
    """Return the tiles that fit in the registers and the instruction cache with their costs, the cheapest first.

    `vertical` and `horizontal` have the extents of the whole output. `lookup_count` counts the epilogue's lookups.
    """
    channel_vectors = round_up_to_power_of_two(ceil_div(channel_count, micro_kernel.lanes))
    max_vector_count = min(micro_kernel.vectors_per_load, channel_vectors)
    return _rank_depthwise_tiles(micro_kernel, vertical, horizontal, max_vector_count, plane_count, lookup_count)


@lru_cache(maxsize=1024)
def _rank_depthwise_tiles(
    micro_kernel: MicroKernel,
    vertical: WindowAxis,
    horizontal: WindowAxis,
    max_vector_count: int,
    plane_count: int,
    lookup_count: int,
) -> list[tuple[float, DepthwiseTile]]:
    """Rank the tiles of up to `max_vector_count` vectors. Layers with different channel counts share the result."""
    isa, group_size = micro_kernel.isa, micro_kernel.group_size

    @cache
    def resize_axis(axis: WindowAxis, output_count: int) -> WindowAxis:
        return replace(axis, output_count=output_count)

    @cache
    def count_column_work(row_count: int) -> tuple[int, int]:
        """Return a tile's loads for one input column, and its multiplies for one column of the window."""
        groups = resize_axis(vertical, row_count).compute_input_groups(group_size)
        return len(groups) * group_size, sum(map(len, groups.values())) * plane_count

    def count_multiplies(row_count: int, column_count: int, vector_count: int) -> int:
        return count_column_work(row_count)[1] * horizontal.window_size * column_count * vector_count

    @cache
    def estimate_tile(row_count: int, column_count: int, vector_count: int) -> float:
        rows, columns = resize_axis(vertical, row_count), resize_axis(horizontal, column_count)
        # An interleaved load also costs its shuffles, however little of the register is used.
        cost_per_load = 0.5 * vector_count if group_size == 1 else 1 + vector_count / 2
        load_cost = count_column_work(row_count)[0] * len(columns.input_uses) * cost_per_load
        lookup_cost = lookup_count * isa.costs.lookup * vector_count * micro_kernel.lanes / isa.vector_bytes
        cost_per_store = 3 * vector_count + 2 * (group_size > 1) + lookup_cost
        weight_loads = _count_weight_registers(micro_kernel, rows, columns, vector_count, plane_count)
        if not can_hold_weights(micro_kernel, rows, columns, vector_count, plane_count):
            weight_loads *= column_count
        multiply_count = count_multiplies(row_count, column_count, vector_count)
        return multiply_count + load_cost + row_count * column_count * cost_per_store + weight_loads / 2 + 4

    def estimate_total(row_count: int, column_count: int, vector_count: int) -> float:
        height, width = vertical.output_count, horizontal.output_count
        total = sum(
            rows.tile_count * columns.tile_count * estimate_tile(rows.size, columns.size, vector_count)
            for rows, columns in product(_count_tiles(height, row_count), _count_tiles(width, column_count))
        )
        return total / vector_count * (1 + 0.04 * bool(height % row_count) + 0.04 * bool(width % column_count))

    def can_fit(row_count: int, column_count: int, vector_count: int) -> bool:
        if count_multiplies(row_count, column_count, vector_count) > MAX_DEPTHWISE_MULTIPLIES * isa.unroll_scale:
            return False
        rows, columns = resize_axis(vertical, row_count), resize_axis(horizontal, column_count)
        return _count_live_registers(micro_kernel, rows, columns, vector_count) <= isa.register_count

    tiles = product(
        range(1, min(vertical.output_count, MAX_DEPTHWISE_ROWS) + 1),
        range(1, min(horizontal.output_count, MAX_DEPTHWISE_COLUMNS) + 1),
        [count for count in (1, 2, 4) if count <= max_vector_count],
    )
    ranked = sorted((estimate_total(*tile), DepthwiseTile(*tile)) for tile in tiles if can_fit(*tile))
    return ranked or [(1, DepthwiseTile(1, 1, 1))]


def can_hold_weights(
    micro_kernel: MicroKernel, vertical: WindowAxis, horizontal: WindowAxis, vector_count: int, plane_count: int
) -> bool:
    """Return whether all the weights of a depthwise tile fit in registers beside its other live values."""
    weight_count = _count_weight_registers(micro_kernel, vertical, horizontal, vector_count, plane_count)
    live_count = _count_live_registers(micro_kernel, vertical, horizontal, vector_count)
    return live_count + weight_count <= micro_kernel.isa.register_count


def _count_weight_registers(
    micro_kernel: MicroKernel, vertical: WindowAxis, horizontal: WindowAxis, vector_count: int, plane_count: int
) -> int:
    return vector_count * _count_patterns(vertical, micro_kernel.group_size) * horizontal.window_size * plane_count


@lru_cache(maxsize=256)
def _count_patterns(vertical: WindowAxis, group_size: int) -> int:
    return len(vertical.list_patterns(group_size))


def _count_live_registers(
    micro_kernel: MicroKernel, vertical: WindowAxis, horizontal: WindowAxis, vector_count: int
) -> int:
    """Count a depthwise tile's accumulators, one column of inputs, and six for the epilogue and the current weight."""
    accumulator_count = max(horizontal.max_live_outputs - 1, 1) * vertical.output_count * micro_kernel.registers_per_sum
    if horizontal.max_live_outputs > 1:
        operand_count = ceil_div(len(vertical.input_uses), micro_kernel.group_size)
    else:  # An input that only one output column uses dies at once, but its weights stay live for all the rows.
        operand_count = vertical.output_count
    return (accumulator_count + operand_count) * vector_count + 6 + micro_kernel.temporary_count


class _TileCount(NamedTuple):
    """The number of tiles of one size."""

    tile_count: int
    size: int


@lru_cache(maxsize=1024)
def _count_tiles(extent: int, tile_size: int) -> tuple[_TileCount, ...]:
    """Return the whole tiles and the partial tile that cover `extent`, omitting whichever is absent."""
    counts = (_TileCount(extent // tile_size, tile_size), _TileCount(1, extent % tile_size))
    return tuple(tiles for tiles in counts if tiles.tile_count and tiles.size)
