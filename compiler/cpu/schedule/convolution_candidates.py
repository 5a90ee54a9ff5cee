"""Lists the direct, Winograd and sparse methods for a `Convolution`, with their tiles and weight formats."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from ....graph.layers import Convolution
from ....graph.sizes import get_size_estimate, is_symbolic
from ....graph.tensor import F16, F32, I8, get_stored_dtype
from ....kernels.cpu.convolution import ConvolutionNest
from ....kernels.cpu.convolution_operands import get_weight_range
from ....kernels.cpu.low_bit_weights import WeightStorage
from ....kernels.cpu.outliers import get_packed_weight_range
from ....kernels.cpu.sparse import SparseMethod
from ....kernels.targets.micro_kernels import MicroKernel, NarrowMicroKernel
from ...settings import Settings
from . import costs
from .bounds_inference import get_row_axis
from .choices import Band, Candidate
from .fast_fir_candidates import iter_fast_fir_families
from .gemm_candidates import (
    MAX_UNROLLED_MULTIPLIES,
    Family,
    GemmSpec,
    is_in_weight_store,
    iter_gemm_methods,
)
from .integer_winograd_candidates import iter_integer_winograd_families
from .launch_methods import choose_epilogue_method
from .low_bit_candidates import find_low_bit_family
from .winograd_candidates import iter_winograd_families

MIN_SPARSE_TILE_VECTORS = 10
"""Equal tiles of up to this size have enough accumulators to hide the latency of a multiply-add."""
SPARSE_TILE_BYTES = 24 * 1024
"""A larger tile shares each weight among more positions, as long as its inputs stay in the L1 cache."""


def iter_convolution_candidates(
    layer: Convolution, nest: ConvolutionNest, settings: Settings, band: Band | None
) -> Iterator[Candidate]:
    """Yield the candidates for `layer` one family at a time, starting with the cheapest family."""
    families = list(_iter_families(layer, nest, settings, band))
    for best_cost, iter_members in sorted(families, key=lambda family: family.best_cost):
        yield from (member._replace(cost=member.cost * best_cost) for member in iter_members())


def _iter_families(
    layer: Convolution, nest: ConvolutionNest, settings: Settings, band: Band | None
) -> Iterator[Family]:
    isa, channel_count = settings.target.isa, layer.output.shape[-1] // layer.groups
    row_length, position_count = nest.row.extent, math.prod(layer.output.shape[len(layer.weight_batch) : -1])
    if band:  # A row of positions may continue through several rows of the image.
        position_count = band.row_count * math.prod(layer.output.shape[get_row_axis(layer.output) + 1 : -1])
        row_length = min(row_length, position_count)
    if low_bit_family := find_low_bit_family(layer, nest, settings):
        yield low_bit_family
        return
    micro_kernels = _list_micro_kernels(layer, nest, settings)
    fetch_cost = costs.get_weight_fetch_cost(settings)
    bits = _choose_weight_bits(layer, nest, micro_kernels[0], settings)
    if bits:
        del micro_kernels[1:]
    direct_cost = costs.estimate_direct(layer, fetch_cost / 2 if bits else fetch_cost)
    size_estimates = [get_size_estimate(size) for size in (channel_count, nest.tap_count, nest.run_length)]
    step_counts = [costs.estimate_steps(micro_kernel, *size_estimates) for micro_kernel in micro_kernels]
    for micro_kernel, step_count in zip(micro_kernels, step_counts):
        spec = GemmSpec(
            "direct" if layer.stride else "gemm",
            micro_kernel,
            row_length,
            channel_count,
            nest.compute_depth(micro_kernel),
            is_in_weight_store(layer.weights, settings),
            choose_epilogue_method(nest.epilogue),
            bits,
            position_count,
            is_banded=bool(band),
            max_unrolled_multiplies=MAX_UNROLLED_MULTIPLIES * (2 if layer.block_scales else 1),
            is_large_dense=not layer.stride and layer.has_plain_weights and is_in_weight_store(layer.weights, settings),
        )
        members = partial(_iter_direct_candidates, spec, nest.run_length)
        yield Family(direct_cost * step_count / min(step_counts), members)

    yield from iter_winograd_families(layer, choose_epilogue_method(nest.epilogue), settings, band)
    yield from iter_integer_winograd_families(layer, choose_epilogue_method(nest.epilogue), settings, band, direct_cost)

    yield from iter_fast_fir_families(layer, nest, micro_kernels[0], settings)

    if _supports_sparse_method(layer, isa.lanes):
        cached_vectors = SPARSE_TILE_BYTES // (layer.input.shape[-1] * isa.vector_bytes)
        tile_vectors = min(max(cached_vectors, MIN_SPARSE_TILE_VECTORS), isa.register_count * 5 // 8)
        sparse = Candidate(SparseMethod(tile_vectors), 1, rounding=("sparse",))
        yield Family(direct_cost * costs.estimate_sparse_cost_ratio(layer, isa), lambda: iter([sparse]))


def _supports_sparse_method(layer: Convolution, lanes: int) -> bool:
    is_pointwise = layer.has_plain_weights and set(layer.weights.shape[1:-1] + layer.stride) <= {1}
    is_float = layer.input.dtype == layer.weights.dtype == F32
    if not (is_pointwise and layer.groups == 1 and is_float) or is_symbolic(*layer.output.shape):
        return False
    position_count = math.prod(layer.output.shape[:-1])
    # The kernel's table holds the offsets of the padded planes as int32.
    return position_count >= 4 * lanes and (position_count + 32) * layer.input.shape[-1] < 2**31


def _list_micro_kernels(layer: Convolution, nest: ConvolutionNest, settings: Settings) -> list[MicroKernel]:
    """Return the full-width micro-kernel for `layer`, and then any that split a channel's sum among lanes."""
    isa, dtype = settings.target.isa, layer.input.dtype
    if not layer.has_plain_weights:
        return [isa.select_convolution_micro_kernel(dtype)]
    allows_bfloat16 = settings.fast_math or layer.output.name in settings.tuned.bfloat16
    allows_bfloat16 &= settings.fuse and dtype == layer.weights.dtype == F32
    if allows_bfloat16 and isa.bfloat16_micro_kernel and nest.run_length >= isa.bfloat16_micro_kernel.group_size:
        return [isa.bfloat16_micro_kernel(isa)]
    if dtype == I8 and isa.matrix_micro_kernel and nest.run_length > 4 and layer.output.shape[-1] > 2:
        return [isa.matrix_micro_kernel(isa)]
    full_width = isa.select_convolution_micro_kernel(dtype, get_packed_weight_range(layer))
    is_simple = full_width.group_parts == full_width.positions_per_step == 1
    if layer.block_scales or not is_simple or full_width.activation.itemsize != full_width.weight.itemsize:
        return [full_width]
    lane_counts = (count for count in (2, 4, 8, 16) if count <= full_width.lanes)
    return [full_width, *(NarrowMicroKernel(isa, full_width, count) for count in lane_counts)]


def _choose_weight_bits(
    layer: Convolution, nest: ConvolutionNest, micro_kernel: MicroKernel, settings: Settings
) -> int:
    """Return the fewest bits that hold each weight of `layer`, or 0 to store the micro-kernel's own type.

    Fewer bits help only if the weights are so large that memory bandwidth limits the layer.
    """
    weights = layer.weights
    if not (layer.has_plain_weights and is_in_weight_store(weights, settings)):
        return 0
    full_bits = 8 * micro_kernel.weight.itemsize
    if weight_range := get_weight_range(weights):
        options = [bits for bits in (2, 4, 8) if weight_range.fits_in(bits)]
        if layer.stride:  # A convolution uses each weight at many positions, so bytes are no faster than int16.
            full_bits = 8
    else:
        options = [16] if get_stored_dtype(weights) == F16 else []
    for bits in options:
        if bits < full_bits and nest.run_length % WeightStorage(micro_kernel, bits).inputs_per_iteration == 0:
            return bits
    return 0


def _iter_direct_candidates(spec: GemmSpec, run_length: int) -> Iterator[Candidate]:
    micro_kernel = spec.micro_kernel
    rounding: tuple[object, ...] = ()
    if micro_kernel.activation.kind == "f":
        is_sequential = micro_kernel.activation == micro_kernel.weight == F32 and micro_kernel.group_size == 1
        rounding = (str(micro_kernel), 0 if is_sequential else run_length)
    for method, cost in iter_gemm_methods(spec):
        yield Candidate(method, cost, rounding)
