"""Rewrites a pool as a reduction over a strided view of its padded input."""

from __future__ import annotations

import math

from ....graph.builder import Builder
from ....graph.expression import Expr, cast, load, load_result, make_literal, maximum, minimum
from ....graph.layers import Pool
from ....graph.ops.quantized import TIE_BREAK
from ....graph.ops.reductions import choose_accumulator_dtype
from ....graph.ops.window import Window, extract_windows
from ....graph.sizes import is_known_equal
from ....graph.tensor import F32, F64, I32, Shape, Tensor, get_limits
from .borders import Region, build_regions, split_graph_input


def legalize_pool(builder: Builder, layer: Pool) -> Tensor:
    """Add the layers that compute `layer`, and return their output."""
    dilation = (1,) * len(layer.stride)
    window = Window(layer.window_size, layer.stride, dilation, is_same_padding=False, explicit_padding=layer.padding)

    def build_region(region: Region, source: Tensor, region_window: Window) -> Tensor:
        return _add_reduction(builder, layer, source, region_window, tuple(len(segment.outputs) for segment in region))

    if regions := split_graph_input(builder, layer.input, window):
        return build_regions(builder, layer.input, window, regions, build_region)
    return _add_reduction(builder, layer, layer.input, window, layer.output.shape[1:-1])


def _add_reduction(builder: Builder, layer: Pool, source: Tensor, window: Window, output_extents: Shape) -> Tensor:
    """Add the reduction that applies `layer` to `source` with `window`."""
    encoding = layer.output.encoding
    fill = get_limits(source.dtype)[0] if layer.kind == "maximum" else 0
    value = load(extract_windows(builder, source, window, fill, output_extents))
    if layer.kind == "maximum":
        return builder.reduce("maximum", value, window.axes, layer.expression, encoding, keep_axes=False)
    if layer.kind == "mean_square":
        term = value * value
    else:
        term = cast(value, choose_accumulator_dtype(source.dtype, math.prod(window.size)))
    counts = _count_window_elements(builder, window, source.shape[1:-1], output_extents)
    factors = builder.precompute(cast(1 / cast(counts, F64) * (1 if source.dtype == F32 else TIE_BREAK), F32))
    expression = layer.expression.substitute_result(cast(load_result(term.dtype), F32) * factors)
    return builder.reduce("add", term, window.axes, expression, encoding, keep_axes=False)


def _count_window_elements(builder: Builder, window: Window, extents: Shape, output_extents: Shape) -> Expr:
    """Return the number of input elements, excluding padding, in the window at each output position."""
    count = make_literal(1, I32)
    axes = zip(extents, window.compute_padding(extents), window.size, window.stride)
    for axis, (extent, padding, size, stride) in enumerate(axes):
        if is_known_equal(padding, (0, 0)):
            count *= size
        else:
            start = builder.build_index((*output_extents, 1), axis) * stride - padding[0]
            count *= minimum(start + size, extent) - maximum(start, 0)
    return count
