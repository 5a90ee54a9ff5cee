"""Lists the methods by which a single layer can be computed on a target, starting with the cheapest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ....graph.layers import Attention, Convolution, ConvolutionBase, Depthwise, Layer, Reduce
from ....graph.sizes import is_symbolic
from ....graph.tensor import BYTES, F32, I32, Tensor, ceil_div
from ....kernels.cpu.attention.lowering import build_attention_nest
from ....kernels.cpu.axes import Axis
from ....kernels.cpu.convolution import GemmMethod, build_convolution_nest
from ....kernels.cpu.convolution_operands import bind_convolution_operands
from ....kernels.cpu.depthwise import DepthwiseMethod, find_exact_channels, make_window_axes, split_weight_planes
from ....kernels.cpu.elementwise import MapNest, build_reduction_nest
from ....kernels.cpu.fast_fir.lowering import FastFirMethod, make_axis_terms
from ....kernels.cpu.loop_nest import Method
from ....kernels.cpu.reduction import ReductionMethod
from ....kernels.cpu.sparse import SparseMethod
from ....kernels.cpu.winograd.integer_lowering import IntegerWinogradMethod
from ....kernels.cpu.winograd.lowering import WinogradMethod
from ....kernels.targets.low_bit_micro_kernels import LowBitMicroKernel
from ....kernels.targets.micro_kernels import GemmInstructionSet, MicroKernel
from ....kernels.view import View
from ...settings import Settings
from . import costs
from .attention_candidates import list_attention_candidates
from .bounds_inference import get_row_axis
from .choices import Band, Candidate, MemoryRequirements
from .convolution_candidates import iter_convolution_candidates
from .integer_winograd_candidates import get_integer_winograd_memory_requirements
from .launch_methods import choose_epilogue_method
from .winograd_candidates import get_winograd_memory_requirements

MAX_SYMBOLIC_DEPTHWISE_TILE = 4
"""The largest tile along a symbolic axis. The outputs that such tiles leave are computed one at a time."""
DEPTHWISE_FALLBACK_COST = 1.3
"""The cost of the general depthwise micro-kernel for one output at a time, relative to its cost in a tile."""
MAX_UNROLLED_TERMS = 9
"""A reduction unrolls its innermost loops up to this many terms, which covers a 3x3 pool."""


def iter_candidates(
    layer: Layer, tensor_views: Mapping[Tensor, View], settings: Settings, band: Band | None
) -> Iterator[Candidate]:
    """Yield the candidates for `layer`. A layer that can be computed in only one way has none."""
    isa = settings.target.isa
    match layer:
        case Convolution():
            yield from iter_convolution_candidates(layer, build_convolution_nest(layer, tensor_views), settings, band)
        case Depthwise():
            yield from _iter_depthwise_candidates(layer, tensor_views, isa, band)
        case Reduce():
            yield from _list_reduction_candidates(build_reduction_nest(layer, tensor_views))
        case Attention():
            yield from list_attention_candidates(layer, build_attention_nest(layer, tensor_views), isa)


def get_memory_requirements(layer: Layer, method: Method) -> MemoryRequirements:
    if not isinstance(layer, ConvolutionBase) or layer.weights.data is None:
        return MemoryRequirements()
    weight_bytes = layer.weights.data.nbytes
    if isinstance(layer, Convolution) and isinstance(method, WinogradMethod):
        return get_winograd_memory_requirements(layer, method)
    if isinstance(layer, Convolution) and isinstance(method, IntegerWinogradMethod):
        return get_integer_winograd_memory_requirements(layer, method)
    if isinstance(method, FastFirMethod):
        weight_count = math.prod(len(terms.weights) for terms in make_axis_terms(layer))
        return MemoryRequirements(
            weight_bytes * weight_count // math.prod(layer.weights.shape[1:3]),
            input_passes=ceil_div(layer.output.shape[-1], method.products.panel_channels),
            tile_rows=2,
        )
    if isinstance(method, SparseMethod):  # It transposes its input and its output.
        plane_bytes = (layer.input.size + layer.output.size) * F32.itemsize
        return MemoryRequirements(weight_bytes, scratch_bytes=plane_bytes, stage_count=3)
    if isinstance(method, GemmMethod):
        stored_bytes = layer.weights.size * method.weights.bits // 8 or weight_bytes
        input_passes = ceil_div(layer.output.shape[-1], method.panel_channels)
        if isinstance(method.weights.micro_kernel, LowBitMicroKernel):  # It copies its input first.
            return MemoryRequirements(stored_bytes, input_passes, scratch_bytes=layer.input.size, stage_count=2)
        return MemoryRequirements(stored_bytes, input_passes)
    return MemoryRequirements(weight_bytes)


def _choose_depthwise_micro_kernels(
    layer: Depthwise, isa: GemmInstructionSet
) -> tuple[MicroKernel, MicroKernel | None]:
    """Return the cheapest micro-kernel for `layer`, and a fallback if it is not exact for every channel."""
    general = isa.select_depthwise_micro_kernel(layer.input.dtype)
    best_cost = 1.0
    best: tuple[MicroKernel, MicroKernel | None] = general, None
    for micro_kernel, cost in isa.list_bounded_depthwise_micro_kernels(layer.input.dtype).items():
        typical_channels = micro_kernel.lanes * micro_kernel.vectors_per_load // 2
        is_exact = find_exact_channels(micro_kernel, layer.weights, typical_channels)
        mean_cost = float(np.where(is_exact, cost, DEPTHWISE_FALLBACK_COST).mean())
        if mean_cost < best_cost:
            best_cost, best = mean_cost, (micro_kernel, None if is_exact.all() else general)
    return best


def _iter_depthwise_candidates(
    layer: Depthwise, tensor_views: Mapping[Tensor, View], isa: GemmInstructionSet, band: Band | None
) -> Iterator[Candidate]:
    micro_kernel, fallback = _choose_depthwise_micro_kernels(layer, isa)
    plane_count = 1 if fallback else len(split_weight_planes(micro_kernel, layer.weights))
    height, width = (MAX_SYMBOLIC_DEPTHWISE_TILE if is_symbolic(size) else size for size in layer.output.shape[1:3])
    if band and get_row_axis(layer.output) == 1:
        height = band.granule
    vertical, horizontal = make_window_axes(layer, height, width)
    lookup_count = sum(node.op == "lookup" for node in layer.expression.nodes)
    ranked = costs.rank_depthwise_tiles(
        micro_kernel, vertical, horizontal, layer.output.shape[-1], plane_count, lookup_count
    )
    _, epilogue = bind_convolution_operands(layer, tensor_views)
    for cost, tile in ranked:
        # A band has too few rows to distribute among threads.
        method = DepthwiseMethod(
            micro_kernel, tile, splits_rows=bool(band), epilogue=choose_epilogue_method(epilogue), fallback=fallback
        )
        yield Candidate(method, cost / ranked[0][0])


def _list_reduction_candidates(nest: MapNest) -> list[Candidate]:
    """Prefer the direction in which vectors are contiguous, and if both are, the one with no horizontal reduction."""
    assert nest.reduction
    term, reduced_axes = nest.reduction.term, nest.reduction.axes
    first_operand = next((instruction.params[0] for instruction in term if instruction.op in ("load", "take")), "")
    operations = [(instruction.op, instruction.dtype) for instruction in term]
    sums_bytes = nest.reduction.combine == "add" and any(
        operations == [("load", dtype), ("cast", I32)] for dtype in BYTES
    )

    def is_contiguous(axis: Axis) -> bool:
        return axis.extent != 0 and axis.strides[first_operand] == 1

    def make_candidate(along_rows: bool, cost: float, row_length: int) -> Candidate:
        rounding = (row_length,) if term[-1].dtype.kind == "f" else ()
        return Candidate(ReductionMethod(along_rows, sums_bytes, MAX_UNROLLED_TERMS), cost, rounding)

    candidates = [make_candidate(along_rows=False, cost=1 if is_contiguous(nest.axes[-1]) else 4, row_length=0)]
    if reduced_axes and is_contiguous(reduced_axes[-1]):
        candidates.append(make_candidate(along_rows=True, cost=2, row_length=reduced_axes[-1].extent))
    return sorted(candidates, key=lambda candidate: candidate.cost)
