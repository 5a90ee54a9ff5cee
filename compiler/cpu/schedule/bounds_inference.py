"""Bounds inference: the rows of its inputs that a layer needs for some rows of its output.

A tensor's rows lie along its first axis that is longer than 1: an image's height, a batch, or a matrix's rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....graph.builder import replace_item
from ....graph.expression import Expr, load
from ....graph.layers import (
    Attention,
    Computation,
    Convolution,
    ConvolutionBase,
    InsertSlices,
    Layer,
    RealFourier,
    Reduce,
    Reshape,
    Strided,
)
from ....graph.sizes import is_known_equal
from ....graph.tensor import Tensor, ceil_div


class InputRegion(NamedTuple):
    """The dependence of output row r on `span` indices along `axis` of `tensor`, starting at `r * step + offset`."""

    tensor: Tensor
    axis: int
    step: int = 1
    offset: int = 0
    span: int = 1
    table: tuple[int, ...] = ()
    """If nonempty, row r depends on index `table[r]` instead, which the kernel counts from the tensor's start."""
    spacing: int = 1
    """If it is over 1, the tensor has an index only for each multiple of this in that range."""
    dilation: int = 1
    """The distance between the indices of the span that are really read."""

    def get_rows(self, output_rows: range) -> range:
        """Return the indices along `axis` that `output_rows` depend on."""
        if self.table:
            return range(self.table[output_rows.start], self.table[output_rows.stop - 1] + 1)
        start = output_rows.start * self.step + self.offset
        stop = (output_rows.stop - 1) * self.step + self.offset + self.span
        return range(
            *(min(max(ceil_div(bound, self.spacing), 0), self.tensor.shape[self.axis]) for bound in (start, stop))
        )

    def list_read_rows(self, output_rows: range) -> list[range]:
        """Return the parts of `get_rows` that are really read. A dilated window leaves gaps between few rows."""
        if not output_rows:
            return []
        rows, tap_length = self.get_rows(output_rows), (len(output_rows) - 1) * self.step + 1
        if tap_length >= self.dilation:
            return [rows] if rows else []
        return [rows[start : start + tap_length] for start in range(0, self.span, self.dilation)]

    def extrapolate_stop(self, output_stop: int) -> int:
        """Return the end of the indices that the rows before `output_stop` depend on, as if no axis had bounds."""
        if not self.table:
            return ceil_div((output_stop - 1) * self.step + self.offset + self.span, self.spacing)
        row = min(max(output_stop - 1, 0), len(self.table) - 1)
        return self.table[row] + 1 + (output_stop - 1 - row) * self.tensor.shape[self.axis] // len(self.table)


SliceFactory = Callable[[InputRegion], Tensor]
"""A function that returns the tensor that stands for a region in a sliced layer."""


def get_row_axis(tensor: Tensor) -> int:
    """Return the first axis of `tensor` whose extent is not known to be 1, or its rank if there is none."""
    for axis, extent in enumerate(tensor.shape):
        if not is_known_equal(extent, 1):
            return axis
    return tensor.rank


def get_height(tensor: Tensor) -> int:
    return tensor.shape[get_row_axis(tensor)]


def is_divisible(layer: Layer) -> bool:
    """Return whether `layer` can be computed in bands of its output's rows, with the same bits."""
    axis = get_row_axis(layer.output)
    if axis >= layer.output.rank - 1 or not all(tensor.size for tensor in (layer.output, *layer.inputs)):
        return False
    match layer:
        case Convolution():
            return layer.has_plain_weights
        case InsertSlices():
            return True
        case Strided():
            return all(step > 0 for input_axis, step in layer.axis_steps if input_axis == layer.axis_steps[axis][0])
        case Reshape():
            return get_height(layer.input) % get_height(layer.output) == 0
        case RealFourier():
            return axis < layer.input.rank - 1
    return isinstance(layer, Computation)


def slice_layer(layer: Layer, axis: int, first_row: int, row_count: int, make_slice: SliceFactory) -> Layer:
    """Return the layer that computes `row_count` rows along `axis` of the output of `layer`, from `first_row`.

    `make_slice` supplies the replacement for the output, and then for each input that is read in part.
    """
    output = make_slice(InputRegion(layer.output, axis))
    height = layer.output.shape[axis]
    unsliced_reads: dict[Expr, Expr] = {}

    def slice_expression(expression: Expr, negative_axis: int = axis - output.rank) -> Expr:
        """Return `expression` with its reads sliced along `negative_axis`, which counts from the last axis."""

        def slice_read(node: Expr) -> Expr | None:
            if not node.tensor or node.op == "lookup":
                return None
            tensor_axis = node.tensor.rank + negative_axis
            if tensor_axis < 0:
                return None
            if tensor_axis in node.params:
                index = node.args[node.params.index(tensor_axis)]
                table = _get_monotonic_table(unsliced_reads.get(index, index), negative_axis, height)
                if not table:
                    return None
                return replace(node, tensor=make_slice(InputRegion(node.tensor, tensor_axis, table=table)))
            if node.tensor.shape[tensor_axis] == 1:
                return None
            sliced_read = replace(node, tensor=make_slice(InputRegion(node.tensor, tensor_axis)))
            unsliced_reads[sliced_read] = node
            return sliced_read

        return expression.rewrite(slice_read)

    if isinstance(layer, Computation):
        layer = replace(layer, expression=slice_expression(layer.expression))
    match layer:
        case ConvolutionBase():
            region = InputRegion(layer.input, axis)
            spatial_axis = axis - (output.rank - 1 - len(layer.stride))
            if spatial_axis >= 0:
                span = (layer.weights.shape[1 + spatial_axis] - 1) * layer.dilation[spatial_axis] + 1
                region = region._replace(
                    step=layer.stride[spatial_axis], span=span, dilation=layer.dilation[spatial_axis]
                )
            layer = replace(layer, input=make_slice(region))
        case Attention():  # The rows must share their keys and values.
            queries, *ranges = (slice_expression(load(tensor)).tensors[0] for tensor in (layer.queries, *layer.ranges))
            layer = replace(layer, queries=queries, ranges=tuple(ranges), logit=slice_expression(layer.logit))
        case RealFourier():
            layer = replace(layer, input=make_slice(InputRegion(layer.input, axis)))
        case Reduce():
            rank = len(layer.shape)
            term_axis = [index for index in range(rank) if index not in layer.axes or output.rank == rank][axis]
            term = slice_expression(layer.term, term_axis - rank)
            layer = replace(layer, term=term, shape=replace_item(layer.shape, term_axis, row_count))
        case InsertSlices():
            slices = tuple(
                make_slice(InputRegion(tensor, axis, offset=-origin[axis], spacing=layer.spacing[axis]))
                for tensor, origin in zip(layer.slices, layer.origins)
            )
            band_origins = list_band_origins(layer, axis, first_row, row_count)
            origins = tuple(replace_item(origin, axis, row) for origin, row in zip(layer.origins, band_origins))
            layer = replace(layer, slices=slices, origins=origins, fill=layer.fill and slice_expression(layer.fill))
        case Strided():
            input_axis, step = layer.axis_steps[axis]
            # Other output axes, such as those of a sliding window, may run along the same input axis.
            other_axes = zip(layer.axis_steps, replace_item(layer.output.shape, axis, 1))
            span = 1 + sum(distance * (extent - 1) for (source, distance), extent in other_axes if source == input_axis)
            sliced_input = make_slice(InputRegion(layer.input, input_axis, step, layer.origin[input_axis], span))
            layer = replace(layer, input=sliced_input, origin=replace_item(layer.origin, input_axis, 0))
        case Reshape():
            step = get_height(layer.input) // get_height(layer.output)
            region = InputRegion(layer.input, get_row_axis(layer.input), step, span=step)
            layer = replace(layer, input=make_slice(region))
    return replace(layer, output=output)


def list_band_origins(layer: InsertSlices, axis: int, first_row: int, row_count: int) -> list[int]:
    """Return the row at which each slice of `layer` starts, within the `row_count` rows from `first_row`."""
    distances = (origin[axis] - first_row for origin in layer.origins)
    return [min(max(distance, distance % layer.spacing[axis]), row_count) for distance in distances]


def _get_monotonic_table(index: Expr, negative_axis: int, height: int) -> tuple[int, ...]:
    """Return the value of `index` for each of `height` rows, if those are constant and never decrease, as in a resize.

    Otherwise return an empty tuple.
    """
    values = index.tensors[0].data if index.op == "load" else None
    if values is None or values.ndim < -negative_axis or not values.size == values.shape[negative_axis] == height:
        return ()
    return tuple(values.ravel().tolist()) if (np.diff(values.ravel()) >= 0).all() else ()
