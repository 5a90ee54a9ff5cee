"""The CPU backend's passes, in the order in which they run."""

from __future__ import annotations

from itertools import takewhile

from ....graph.graph import Graph
from ....graph.layers import Convolution, ConvolutionBase
from ....graph.tensor import I8
from ....kernels.cpu.winograd.exactness import has_fixed_point_filter
from ....kernels.targets.micro_kernels import MicroKernel
from ...passes.activations import find_silu
from ...passes.broadcasts import convert_before_broadcasting
from ...passes.data_movement import rejoin_splits, share_pads, transpose_before_padding, transpose_slices_early
from ...passes.fusion import fuse_elementwise, fuse_into_reductions, hoist_above_concatenation
from ...passes.lookup_tables import build_lookup_tables
from ...passes.ordering import schedule_small_results_early
from ...passes.pooling import reduce_rows_first
from ...passes.resampling import convolve_before_resampling
from ...passes.runner import Pass, run_passes
from ...passes.scaling import fold_scaling
from ...settings import Settings
from ..legalize import legalize_graph
from .attention import fuse_attention
from .coarse_activations import approximate_requantized_activations
from .float16.conversion import convert_to_float16
from .functions import expand_functions
from .fused_rounding import fuse_rounding
from .operands import fit_weights, store_activations_as
from .requantization import shorten_requantization

MAX_FUSED_NODES = 96
"""An epilogue is repeated for each row of a register tile, so a longer one would outgrow the instruction cache."""
MAX_FUSED_TENSORS = 8
MIN_SLICE_CHANNELS = 8
"""The epilogue of a producer with fewer channels would leave most vector lanes idle."""
MIN_BROADCAST_FACTOR = 32
"""Converting an operand in advance pays for the extra stage if each element is used this many times."""
MIN_BANDED_BYTES = 256 * 1024
"""A smaller tensor stays in a core's cache. This is the same for every target, since it decides the order of sums."""


def _is_fusion_enabled(settings: Settings) -> bool:
    return settings.fuse


def _is_float16_enabled(settings: Settings) -> bool:
    return settings.uses_float16


def _convert_to_float16(graph: Graph, settings: Settings) -> Graph:
    names = None if settings.half_precision else settings.tuned.float16
    return convert_to_float16(graph, names, settings.float32_layers)


def _select_int8_micro_kernel(settings: Settings) -> MicroKernel:
    return settings.target.isa.select_convolution_micro_kernel(I8)


def _rewrite_requantization(graph: Graph, settings: Settings) -> Graph:
    """Fuse the rounding where the scales allow it, and shorten the requantization of the other convolutions."""
    has_multiply_add = settings.target.isa.has_multiply_add
    graph = fuse_rounding(graph, has_multiply_add)
    return shorten_requantization(graph, has_multiply_add) if settings.fuse else graph


def _has_exact_sums(layer: ConvolutionBase) -> bool:
    """Return whether the weights of `layer` allow exact sums, which scaling them would prevent."""
    return isinstance(layer, Convolution) and has_fixed_point_filter(layer.weights)


PASSES = (
    Pass("requantization", _rewrite_requantization),
    Pass("attention", lambda graph, settings: fuse_attention(graph, settings.target.isa), _is_fusion_enabled),
    Pass("scaling", lambda graph, _: fold_scaling(graph, _has_exact_sums), _is_fusion_enabled),
    Pass("resampling", lambda graph, _: convolve_before_resampling(graph), _is_fusion_enabled),
    Pass("splits", lambda graph, _: rejoin_splits(graph), _is_fusion_enabled),
    Pass("transposed pads", lambda graph, _: transpose_before_padding(graph), _is_fusion_enabled),
    Pass("shared pads", lambda graph, _: share_pads(graph), _is_fusion_enabled),
    Pass("concatenations", lambda graph, _: hoist_above_concatenation(graph, MIN_SLICE_CHANNELS), _is_fusion_enabled),
    Pass(
        "activations",
        lambda graph, settings: store_activations_as(graph, _select_int8_micro_kernel(settings).activation),
        follows=("requantization",),
    ),
    Pass(
        "weights",
        lambda graph, settings: fit_weights(graph, _select_int8_micro_kernel(settings).weight),
        follows=("requantization", "activations"),
    ),
    Pass(
        "fusion",
        lambda graph, _: fuse_elementwise(graph, MAX_FUSED_NODES, MAX_FUSED_TENSORS),
        _is_fusion_enabled,
        follows=("attention", "scaling", "resampling", "concatenations", "activations"),
    ),
    Pass("reductions", lambda graph, _: fuse_into_reductions(graph), _is_fusion_enabled, follows=("fusion",)),
    Pass("silu", lambda graph, _: find_silu(graph), _is_fusion_enabled, follows=("fusion",)),
    Pass("float16", _convert_to_float16, _is_float16_enabled, follows=("fusion", "silu")),
    Pass(
        "coarse activations",
        lambda graph, _: approximate_requantized_activations(graph),
        _is_fusion_enabled,
        follows=("silu",),
    ),
    Pass(
        "functions",
        lambda graph, settings: expand_functions(graph, settings.target.isa),
        follows=("silu", "float16", "coarse activations"),
    ),
    Pass(
        "lookup tables",
        lambda graph, settings: build_lookup_tables(
            graph, settings.target.isa.min_table_operations, settings.target.isa.high_product_shift
        ),
        follows=("fusion",),
    ),
    Pass("broadcasts", lambda graph, _: convert_before_broadcasting(graph, MIN_BROADCAST_FACTOR), _is_fusion_enabled),
    Pass("global pools", lambda graph, _: reduce_rows_first(graph, MIN_BANDED_BYTES), _is_fusion_enabled),
    Pass(
        "transposed slices",
        lambda graph, _: transpose_slices_early(graph, MIN_BANDED_BYTES),
        _is_fusion_enabled,
        follows=("fusion",),
    ),
    # The other passes restore the default order, so this one is last.
    Pass("order", lambda graph, _: schedule_small_results_early(graph), _is_fusion_enabled),
)


def optimize_graph(graph: Graph, settings: Settings, stop_before: str = "") -> Graph:
    """Legalize `graph` for the CPU and run the `PASSES`, up to but excluding the one named `stop_before`."""
    passes = list(takewhile(lambda graph_pass: graph_pass.name != stop_before, PASSES))
    return run_passes(legalize_graph(graph), settings, passes)
