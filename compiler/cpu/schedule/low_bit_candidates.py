"""Lists the methods of a dense layer that multiplies int8 activations by large 4-bit or 2-bit weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ....graph.layers import Convolution
from ....graph.sizes import is_known_equal, is_symbolic
from ....graph.tensor import I8, I16, ceil_div, round_up
from ....kernels.cpu.convolution import ConvolutionNest, GemmMethod
from ....kernels.cpu.convolution_operands import get_weight_range
from ....kernels.cpu.low_bit_dense.layout import STEP_INPUTS
from ....kernels.cpu.packing import WeightFormat
from ....kernels.targets.low_bit_micro_kernels import LowBitMicroKernel
from ...settings import Settings
from . import costs
from .choices import Candidate
from .gemm_candidates import (
    MAX_TILES_PER_STRIP,
    MIN_STRIP_PANEL_CHANNELS,
    PREFETCH_BYTES,
    STREAM_PREFETCH_BYTES,
    Family,
    is_in_weight_store,
)
from .launch_methods import choose_epilogue_method

STREAM_COUNT = 2
"""The streams of weights for one position. With four, the totals no longer fit in the registers of AVX2."""
MAX_BLOCK_SCALE = 2.0**64
"""A micro-kernel may hold float32 totals at 64 times their value, which must not overflow."""


def find_low_bit_family(layer: Convolution, nest: ConvolutionNest, settings: Settings) -> Family | None:
    """Return the candidates of the target's `LowBitMicroKernel` for `layer`, or None if it does not apply."""
    micro_kernel = _select_micro_kernel(layer, nest, settings)
    if micro_kernel is None:
        return None
    weight_format = WeightFormat(micro_kernel, micro_kernel.block_vectors, micro_kernel.bits)

    def iter_candidates() -> Iterator[Candidate]:
        max_height = micro_kernel.max_tile_positions[micro_kernel.bits]
        row_length = nest.row.extent
        if not is_symbolic(row_length):
            max_height = ceil_div(row_length, ceil_div(row_length, max_height))
        for height in range(max_height, 0, -1):
            strip_positions = MAX_TILES_PER_STRIP * height
            if not is_symbolic(row_length):
                strip_positions = round_up(ceil_div(row_length, ceil_div(row_length, strip_positions)), height)
            method = GemmMethod(
                "gemm",
                weight_format,
                tile_positions=height,
                tile_blocks=1,
                panel_channels=MIN_STRIP_PANEL_CHANNELS,
                strip_positions=strip_positions,
                min_widened_positions=0,
                max_unrolled_multiplies=0,
                prefetch_bytes=PREFETCH_BYTES,
                epilogue=choose_epilogue_method(nest.epilogue),
                has_long_remainder=True,
            )
            if is_known_equal(nest.row_count * row_length, 1):
                method = method._replace(
                    panel_channels=weight_format.block, prefetch_bytes=STREAM_PREFETCH_BYTES, stream_count=STREAM_COUNT
                )
            # A tile extracts the fields once for all its positions, which takes about as long as one position.
            yield Candidate(method, (1 + 1 / height) / (1 + 1 / max_height))

    return Family(costs.estimate_direct(layer, costs.get_weight_fetch_cost(settings) / 2), iter_candidates)


def _select_micro_kernel(layer: Convolution, nest: ConvolutionNest, settings: Settings) -> LowBitMicroKernel | None:
    weights = layer.weights
    if layer.stride or not (layer.has_plain_weights and is_in_weight_store(weights, settings)):
        return None
    # With int8 weights, int16 activations are widened int8 values.
    if weights.dtype != I8 or layer.input.dtype not in (I8, I16):
        return None
    depth = weights.shape[-1]
    block_inputs = depth // layer.block_scales.shape[1] if layer.block_scales else depth
    if block_inputs % STEP_INPUTS or not is_known_equal(nest.run_length, depth):
        return None
    weight_range = get_weight_range(weights)
    if weight_range is None or not weight_range.fits_in(4):
        return None
    if layer.block_scales and not float(np.abs(layer.block_scales.values).max()) < MAX_BLOCK_SCALE:
        return None
    micro_kernel = settings.target.isa.select_low_bit_micro_kernel(2 if weight_range.fits_in(2) else 4)
    return micro_kernel if isinstance(micro_kernel, LowBitMicroKernel) else None
