"""Lists the fast FIR methods for a strided float `Convolution`, with their cost."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ....graph.layers import Convolution
from ....graph.sizes import is_symbolic
from ....graph.tensor import ceil_div, round_up
from ....kernels.cpu.convolution import ConvolutionNest
from ....kernels.cpu.fast_fir.lowering import FastFirMethod, make_axis_terms
from ....kernels.cpu.winograd.exactness import has_sparse_filter
from ....kernels.targets.micro_kernels import MicroKernel
from ...settings import Settings
from . import costs
from .choices import Candidate
from .gemm_candidates import SCRATCH_BYTES, Family, GemmSpec, iter_gemm_methods
from .launch_methods import choose_epilogue_method
from .winograd_candidates import is_winograd_accurate

PANEL_BYTES = 256 * 1024
"""The weights that share one transform of the inputs. With its terms, they stay in a core's L2 cache."""
MAX_WINDOW_SIZE = 7
"""The transform of a tile is unrolled."""
COST_MARGIN = 1.12
"""A smaller estimated gain is not worth the longer code."""
OUTPUT_COST = 32
"""The operations that store, add up and check the parts of one tile, for each vector of output channels."""


def iter_fast_fir_families(
    layer: Convolution, nest: ConvolutionNest, micro_kernel: MicroKernel, settings: Settings
) -> Iterator[Family]:
    """Yield the family of fast FIR methods, if `layer` supports them."""
    if not (settings.fuse and _is_supported(layer, nest, micro_kernel)):
        return
    vertical, horizontal = make_axis_terms(layer)
    input_channels, output_channels, lanes = layer.input.shape[-1], layer.output.shape[-1], micro_kernel.lanes
    term_count = len(vertical.inputs) * len(horizontal.inputs)
    weight_count = len(vertical.weights) * len(horizontal.weights) * input_channels
    itemsize = layer.input.dtype.itemsize
    if term_count * input_channels * itemsize * 4 > SCRATCH_BYTES:
        return

    def choose_panel_channels(block: int) -> int:
        """Return the size of the fewest equal panels of whole blocks with about `PANEL_BYTES` of weights."""
        block_count = ceil_div(output_channels, block)
        panel_count = ceil_div(block_count, max(round(PANEL_BYTES / (weight_count * itemsize * block)), 1))
        return min(ceil_div(block_count, panel_count) * block, output_channels)

    def iter_members() -> Iterator[Candidate]:
        # Where sparse weights give a sum of zero products, the differences would leave rounding error.
        if not is_winograd_accurate(layer) or has_sparse_filter(layer.weights):
            return
        row_tiles, depth = layer.output.shape[2] // 2, 4 * input_channels
        spec = GemmSpec("gemm", micro_kernel, row_tiles, output_channels, depth, False, choose_epilogue_method(()))
        for products, cost in iter_gemm_methods(spec):
            if products.tile_positions * term_count * input_channels * itemsize <= SCRATCH_BYTES:
                products = products._replace(panel_channels=choose_panel_channels(products.weights.block))
                yield Candidate(FastFirMethod(products, choose_epilogue_method(nest.epilogue)), cost, ("fast FIR",))

    # Each term takes about a subtraction, a load and a store, for each panel.
    panel_count = ceil_div(output_channels, choose_panel_channels(2 * lanes))
    transform_cost = (
        (2.2 + 2 * micro_kernel.isa.costs.load) * term_count * round_up(input_channels, lanes) * panel_count
    )
    cost_per_tile = (term_count * input_channels + OUTPUT_COST) * output_channels + transform_cost
    fetch_cost = costs.get_weight_fetch_cost(settings) * weight_count * output_channels
    cost = math.prod(layer.output.shape[:-1]) // 4 * cost_per_tile + fetch_cost
    yield Family(cost * COST_MARGIN, iter_members)


def _is_supported(layer: Convolution, nest: ConvolutionNest, micro_kernel: MicroKernel) -> bool:
    is_float = layer.input.dtype.kind == "f" and layer.input.dtype == layer.weights.dtype == micro_kernel.weight
    if not (is_float and layer.has_plain_weights and layer.has_bias and layer.dilation == (1, 1) and layer.groups == 1):
        return False
    if layer.required_method or is_symbolic(*layer.output.shape, *layer.input.shape, nest.run_length):
        return False
    window_size = layer.weights.shape[1:3]
    has_pairs = all(stride < size <= MAX_WINDOW_SIZE for size, stride in zip(window_size, layer.stride))
    has_whole_tiles = all(extent % 2 == 0 for extent in layer.output.shape[1:3])
    has_contiguous_channels = nest.run_length >= layer.input.shape[-1]
    return layer.stride != (1, 1) and has_pairs and has_whole_tiles and has_contiguous_channels
