"""Lists the tiles and weight formats of a matrix product, which direct and Winograd convolutions both use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ....graph.sizes import get_size_estimate, is_symbolic
from ....graph.tensor import I16, Tensor, ceil_div, round_up
from ....kernels.cpu.convolution import GemmMethod
from ....kernels.cpu.gemm import MAX_UNWIDENED_TILES
from ....kernels.cpu.packing import WeightFormat
from ....kernels.cpu.tile_epilogue import EpilogueMethod
from ....kernels.targets.micro_kernels import MicroKernel, NarrowMicroKernel
from ...memory.constants import is_stored
from ...settings import Settings
from . import costs
from .choices import Candidate

PANEL_BYTES = 128 * 1024
"""The weights that one pass over the input uses. They stay in the L2 cache of every core that we tune for."""
SCRATCH_BYTES = 320 * 1024
"""The limit on the weights that an item widens or transforms for itself, so that they stay in its core's L2 cache."""
MAX_TILES_PER_STRIP = 32
"""The number of tiles that share one panel of widened weights."""
MIN_PARALLEL_PANELS = 32
"""With this many panels, the panels are items enough to balance the threads."""
MAX_UNROLLED_MULTIPLIES = 96
"""The limit on the unrolled inner loops of a tile. It is doubled for weights with a scale for each block."""
PREFETCH_BYTES = 4096
"""Widening low-bit weights fills the core's instruction window, so the loads do not run far enough ahead."""
STREAM_PREFETCH_BYTES = 1024
"""The prefetch distance in each of several streams. Four times this is 10% slower on a Zen 3."""
MAX_STREAMS = 4
MIN_WIDENED_BYTE_POSITIONS = 48
"""On a Zen 3, widening int8 weights to int16 ahead is 4% faster for 64 positions, and 10% slower for 20."""
MIN_STRIP_PANEL_CHANNELS = 32
"""These channels reuse a tile's inputs in the L1 cache, and a small layer still has items for every thread."""
NEUTRAL_ROW_LENGTH = math.lcm(*range(1, costs.MAX_TILE_POSITIONS + 1))
"""A number of positions that every tile height divides, so that it favors none."""


class Family(NamedTuple):
    """Candidates that differ only in their tiles. They are listed lazily, with costs relative to the best one's."""

    best_cost: float
    iter_members: Callable[[], Iterator[Candidate]]


class GemmSpec(NamedTuple):
    """The description of a matrix product for which tiles are chosen."""

    name: str
    micro_kernel: MicroKernel
    row_length: int
    """The number of positions in one row."""
    channel_count: int
    depth: int
    has_stored_weights: bool
    epilogue: EpilogueMethod
    bits: int = 0
    position_count: int = 0
    """The number of positions in all the rows that use the same weights."""
    is_banded: bool = False
    max_unrolled_multiplies: int = MAX_UNROLLED_MULTIPLIES
    is_large_dense: bool = False
    """Whether it is a dense layer with weights in the weight store, so that each pass over them reads from memory."""


def is_in_weight_store(weights: Tensor, settings: Settings) -> bool:
    return weights.data is not None and is_stored(weights.data.nbytes, settings)


def iter_gemm_methods(spec: GemmSpec) -> Iterator[tuple[GemmMethod, float]]:
    """Yield a method for each tile of `spec`, with its cost relative to the best tile's.

    Weights in the weight store have one format for any number of positions, so that all input shapes share them.
    """
    micro_kernel, bits = spec.micro_kernel, spec.bits
    row_length, position_count = spec.row_length, spec.position_count
    is_one_row = not spec.is_banded and not is_symbolic(row_length, position_count) and row_length == position_count
    if is_symbolic(position_count):
        position_count = NEUTRAL_ROW_LENGTH
    if is_symbolic(row_length):
        row_length = NEUTRAL_ROW_LENGTH
    depth = get_size_estimate(spec.depth)
    has_symbolic_channels = is_symbolic(spec.channel_count)
    channel_count = 4 * micro_kernel.lanes if has_symbolic_channels else spec.channel_count
    ranked = costs.rank_gemm_tiles(micro_kernel, row_length, channel_count, depth)
    stored_block_vectors = costs.rank_gemm_tiles(micro_kernel, NEUTRAL_ROW_LENGTH, channel_count, depth)[0].vector_count
    # A narrow micro-kernel combines the accumulators of adjacent blocks.
    can_stream = spec.is_large_dense and position_count == 1 and not isinstance(micro_kernel, NarrowMicroKernel)
    has_symbolic_strips = spec.is_large_dense and is_symbolic(spec.row_length)
    for cost, height, width in ranked:
        block_vectors = stored_block_vectors if spec.has_stored_weights else width
        # The channels that the streams leave run one block at a time, with too few accumulators.
        has_streams = (
            can_stream and not spec.is_banded and channel_count % (width * micro_kernel.lanes) <= channel_count // 8
        )
        # A tile of one position may span several blocks, but short streams of low-bit weights are slower than one.
        if width != block_vectors and not (height == 1 and width % block_vectors == 0 and (has_streams or not bits)):
            continue
        stream_count = width // block_vectors if has_streams else 1
        if stream_count > MAX_STREAMS:
            continue
        width //= stream_count
        tile_channels = width * micro_kernel.lanes
        tile_weight_bytes = tile_channels * depth * micro_kernel.weight.itemsize
        tiles_per_panel = 1 if has_symbolic_channels else max(PANEL_BYTES // tile_weight_bytes, 1)
        panel_channels = min(tile_channels * tiles_per_panel, channel_count)
        widens_ahead = (
            bool(bits)
            and position_count > MAX_UNWIDENED_TILES * height
            and micro_kernel.isa.costs.widening > 0.05 * height
        )
        widens_ahead &= tile_weight_bytes <= SCRATCH_BYTES
        if bits == 8 and micro_kernel.weight == I16:
            widens_ahead &= not is_symbolic(spec.position_count) and position_count >= MIN_WIDENED_BYTE_POSITIONS
        # A partial tile runs after all the whole tiles, and would fetch large weights again.
        is_short_row = is_one_row and height < row_length <= MAX_TILES_PER_STRIP * height
        refetches_weights = spec.has_stored_weights and is_short_row and row_length % height != 0
        strip_positions = 0
        if widens_ahead or (refetches_weights and channel_count >= MIN_PARALLEL_PANELS * tile_channels):
            # Equal strips of one tile's channels give the threads enough items of one size.
            strip_count = ceil_div(row_length, MAX_TILES_PER_STRIP * height)
            strip_positions = round_up(ceil_div(row_length, strip_count), height)
            panel_channels = min(tile_channels, panel_channels)
        elif has_symbolic_strips:
            strip_positions = MAX_TILES_PER_STRIP * height
            panel_channels = min(round_up(MIN_STRIP_PANEL_CHANNELS, tile_channels), panel_channels)
        prefetch_bytes = PREFETCH_BYTES if bits else 0
        if stream_count > 1:
            panel_channels, prefetch_bytes = tile_channels, STREAM_PREFETCH_BYTES
        method = GemmMethod(
            spec.name,
            WeightFormat(micro_kernel, block_vectors, bits),
            tile_positions=height,
            tile_blocks=width // block_vectors,
            panel_channels=panel_channels,
            strip_positions=strip_positions,
            min_widened_positions=1 if widens_ahead else 0,
            max_unrolled_multiplies=spec.max_unrolled_multiplies,
            prefetch_bytes=prefetch_bytes,
            epilogue=spec.epilogue,
            stream_count=stream_count,
            has_long_remainder=has_symbolic_strips,
        )
        yield method, cost / ranked[0].cost
