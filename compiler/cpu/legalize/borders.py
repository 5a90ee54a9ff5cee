"""Avoids padding by splitting a layer's output into regions, each of which uses only the taps inside the input.

The CPU kernels have no border path, so padding is normally a layer whose buffer the producer writes into. Regions
replace it where that layer would cost as much as the computation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, product
from typing import NamedTuple

from ....graph.builder import Builder
from ....graph.layers import InsertSlices
from ....graph.ops.window import Window
from ....graph.sizes import is_symbolic
from ....graph.tensor import Shape, Tensor

MAX_REGIONS = 25
MIN_COPIED_BYTES = 64 * 1024
MIN_PADDED_FRACTION = 0.5
"""A smaller fraction of the padded input is cheaper to fill than small regions are to compute."""


class Segment(NamedTuple):
    """Consecutive outputs along one axis, the taps that they use, and the inputs that those taps read."""

    outputs: range
    taps: range
    inputs: range


Region = tuple[Segment, ...]
"""One segment for each spatial axis."""


def split_dilated_window(source: Tensor, weights: Tensor, window: Window) -> list[Region]:
    """Return regions if dilation makes padding most of the padded `source`, and otherwise an empty list.

    The padding must also be larger than the copies of `weights` that the regions need.
    """
    if max(window.dilation) == 1 or weights.data is None or is_symbolic(*source.shape) or not source.size:
        return []
    extents = source.shape[1:-1]
    padded_area = math.prod(extent + sum(pair) for extent, pair in zip(extents, window.compute_padding(extents)))
    if math.prod(extents) > padded_area * (1 - MIN_PADDED_FRACTION):
        return []
    regions = _split_into_regions(window, extents)
    tap_count = sum(math.prod(len(segment.taps) for segment in region) for region in regions)
    added_weights = weights.size * (tap_count / math.prod(window.size) - 1)
    padding_elements = source.size * (padded_area / math.prod(extents) - 1)
    return regions if added_weights <= padding_elements else []


def split_graph_input(builder: Builder, source: Tensor, window: Window) -> list[Region]:
    """Return regions if padding would copy the large graph input `source`, and otherwise an empty list.

    This is for pools and depthwise convolutions, which take about as long as that copy.
    """
    if builder.get_producer(source) or source.data is not None or is_symbolic(*source.shape, *window.size):
        return []
    extents = source.shape[1:-1]
    is_padded = any(map(any, window.compute_padding(extents)))
    if is_padded and source.size * source.dtype.itemsize >= MIN_COPIED_BYTES:
        return _split_into_regions(window, extents)
    return []


def build_regions(
    builder: Builder,
    source: Tensor,
    window: Window,
    regions: list[Region],
    build_region: Callable[[Region, Tensor, Window], Tensor],
) -> Tensor:
    """Build each of `regions` and assemble the output.

    `build_region` takes a region, its slice of `source`, and a window without padding over that slice.
    """
    outputs = []
    for region in regions:
        region_input = source
        for axis, segment in enumerate(region, 1):
            region_input = builder.slice_along(region_input, axis, segment.inputs.start, len(segment.inputs))
        size = tuple(len(segment.taps) for segment in region)
        outputs.append(build_region(region, region_input, replace(window, size=size, explicit_padding=())))
    if len(outputs) == 1:
        return outputs[0]
    origins = tuple((0, *(segment.outputs.start for segment in region), 0) for region in regions)
    shape = (source.shape[0], *window.compute_output_extents(source.shape[1:-1]), outputs[0].shape[-1])
    return builder.add(InsertSlices(Tensor(shape, outputs[0].encoding), tuple(outputs), origins, (1,) * source.rank))


def _split_into_regions(window: Window, extents: Shape) -> list[Region]:
    """Return the regions, or an empty list if there would be more than `MAX_REGIONS` or an output has no tap."""
    axes = [_split_axis(window, extents, axis) for axis in range(len(extents))]
    if math.prod(map(len, axes)) > MAX_REGIONS or not all(segment.taps for axis in axes for segment in axis):
        return []
    return list(product(*axes))


def _split_axis(window: Window, extents: Shape, axis: int) -> list[Segment]:
    size, stride, dilation = window.size[axis], window.stride[axis], window.dilation[axis]
    padding_before = window.compute_padding(extents)[axis][0]

    def find_taps(output: int) -> range:
        start = output * stride - padding_before
        return range(max(-(start // dilation), 0), min((extents[axis] - 1 - start) // dilation + 1, size))

    segments = []
    for taps, group in groupby(range(window.compute_output_extents(extents)[axis]), find_taps):
        outputs = list(group)
        first_input = outputs[0] * stride + taps.start * dilation - padding_before
        last_input = outputs[-1] * stride + (taps.stop - 1) * dilation - padding_before
        segments.append(Segment(range(outputs[0], outputs[-1] + 1), taps, range(first_input, last_input + 1)))
    return segments
