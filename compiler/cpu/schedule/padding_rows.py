"""Lets one row stand for all the padding of a prompt that is shorter than its prefill signature.

A row-wise layer computes each row of its output from the same row of its inputs, so equal rows give equal results. A
run finds where the equal rows at the end of its inputs start, and the row-wise layers stop after the first of them.
That row is repeated for any other consumer, so every result is the same as if all the rows had been computed.

Rows are located by a stride, which a reshape preserves: element `i` is in row `i // row_stride % row_count`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ....graph.expression import (
    bitcast,
    cast,
    load,
    load_constant,
    load_result,
    make_literal,
    maximum,
    minimum,
    select,
    take,
)
from ....graph.graph import Graph
from ....graph.layers import (
    Attention,
    Convolution,
    DynamicUpdateSlice,
    Elementwise,
    InsertSlices,
    Layer,
    Rearrangement,
    Reduce,
    Reshape,
    Strided,
)
from ....graph.sizes import Symbols
from ....graph.tensor import I32, I64, Encoding, Tensor
from ...passes.matching import NoMatchError, require_match
from .bounds_inference import InputRegion, slice_layer
from .groups import RowLimit, SingleLayerGroup

GRANULE_BITS = 2
GRANULE_ROWS = 1 << GRANULE_BITS
"""The computed rows are a multiple of this, so that each layer needs few kernels for its last tiles."""
MIN_ROWS = 16
"""With fewer rows, reading the weights takes longer than the arithmetic."""


@dataclass(frozen=True, eq=False)
class GranuleCount(Reduce):
    """Counts the granules of rows that later row-wise layers compute. The driver then resizes their launches."""


class PaddingPlan(NamedTuple):
    """A graph whose row-wise layers have a run-time number of rows."""

    graph: Graph
    row_limits: Mapping[Tensor, RowLimit] = {}
    """The limit of each row-wise layer, by its output."""
    symbols: Symbols | None = None
    """Its one symbol is the result of the latest `GranuleCount`."""


class _Rows(NamedTuple):
    """The rows of `tensor`, which start `stride` elements apart."""

    tensor: Tensor
    stride: int


class _RowWiseLayer(NamedTuple):
    """The rows of a layer's output, and those of the inputs that they depend on."""

    output: _Rows
    inputs: list[_Rows]


def plan_padding_rows(graph: Graph) -> PaddingPlan:
    """Return the plan for `graph`, which changes only a static graph that updates a cache for many positions."""
    dense_layers = [
        layer
        for layer in graph.layers
        if isinstance(layer, Convolution) and layer.has_plain_weights and not layer.stride and layer.output.size
    ]
    updates_cache = any(isinstance(layer, DynamicUpdateSlice) for layer in graph.layers)
    if graph.symbols or not dense_layers or not updates_cache:
        return PaddingPlan(graph)
    largest = max(dense_layers, key=lambda layer: layer.output.size * layer.input.shape[-1])
    row_count = math.prod(largest.output.shape[:-1])
    if row_count < MIN_ROWS or row_count % GRANULE_ROWS:
        return PaddingPlan(graph)
    row_wise_layers = _find_row_wise_layers(graph, set(dense_layers), row_count)
    return _PlanBuilder(graph, row_wise_layers, row_count).build()


def has_restricted_rows(symbols: Symbols) -> bool:
    """Return whether a guard was added to the `symbols` of a plan. A run cannot fail one, so it must use the hint."""
    return list(symbols.guards.values()) != [(1, symbols.hints[0])]


def _find_row_wise_layers(graph: Graph, seeds: set[Convolution], row_count: int) -> dict[Layer, _RowWiseLayer]:
    """Return the row-wise layers that are connected to any of `seeds` through other row-wise layers."""
    producers = {layer.output: layer for layer in graph.layers}
    matches: dict[Layer, _RowWiseLayer] = {}
    row_strides: dict[Tensor, int] = {}

    def add_with_producers(match: _RowWiseLayer) -> None:
        pending = [match]
        while pending:
            output, inputs = match = pending.pop()
            matches[producers[output.tensor]] = match
            row_strides[output.tensor] = output.stride
            for rows in inputs:
                producer = producers.get(rows.tensor)
                # The rows of a slice may be equal where those of its input are not.
                is_slice = isinstance(producer, Strided) and producer.output.size < producer.input.size
                if producer and not is_slice and rows.tensor not in row_strides:
                    with suppress(NoMatchError):
                        pending.append(_match_rows(producer, rows.stride, row_count))

    for layer in graph.layers:
        if layer not in seeds and row_strides.keys().isdisjoint(layer.inputs):
            continue
        strides = [row_strides[layer.input]] if isinstance(layer, Reshape) else _list_strides(layer.output, row_count)
        for stride in strides:
            with suppress(NoMatchError):
                match = _match_rows(layer, stride, row_count)
                if layer in seeds or any(row_strides.get(tensor) == stride for tensor, stride in match.inputs):
                    add_with_producers(match)
                    break

    # Rows are cheaper to repeat before a transposition, while they are contiguous.
    used_rows: set[_Rows] = set()
    for layer in reversed(graph.layers):
        if layer in matches and isinstance(layer, Rearrangement) and matches[layer].output not in used_rows:
            del matches[layer]
        elif layer in matches:
            used_rows.update(matches[layer].inputs)
    return matches


def _get_stride(tensor: Tensor, axis: int) -> int:
    return math.prod(tensor.shape[axis + 1 :])


def _list_strides(tensor: Tensor, row_count: int) -> dict[int, int]:
    """Return the axes of `tensor` that have `row_count` elements, by their strides."""
    return {_get_stride(tensor, axis): axis for axis, extent in enumerate(tensor.shape) if extent == row_count}


def _match_rows(layer: Layer, stride: int, row_count: int) -> _RowWiseLayer:
    """Return `layer` as a row-wise layer whose output has the row `stride`, or raise `NoMatchError`."""
    output = _Rows(layer.output, stride)
    require_match(all(tensor.size for tensor in (layer.output, *layer.inputs)))
    if isinstance(layer, Reshape):
        inputs = [_Rows(layer.input, stride)]
    else:
        axes = _list_strides(layer.output, row_count)
        require_match(stride in axes)
        if isinstance(layer, Strided):
            inputs = [_trace_strided_rows(layer, axes[stride], row_count)]
        else:
            inputs = list(_iter_input_rows(layer, axes[stride], row_count))
    require_match(all(rows.tensor.data is None for rows in inputs))  # The rows of a constant usually all differ.
    return _RowWiseLayer(output, inputs)


def _trace_strided_rows(layer: Strided, axis: int, row_count: int) -> _Rows:
    """Return the rows of the input of `layer` that are those along `axis` of its output, or raise `NoMatchError`."""
    strides = [_get_stride(layer.input, input_axis) * step for input_axis, step in layer.axis_steps]
    period = strides[axis] * row_count
    require_match(period > 0 and layer.input.size % period == 0)
    offset = sum(start * _get_stride(layer.input, input_axis) for input_axis, start in enumerate(layer.origin))
    spans = [(extent - 1) * (stride % period) for extent, stride in zip(layer.output.shape, strides)]
    require_match(offset % period + sum(spans) - spans[axis] < strides[axis])
    return _Rows(layer.input, strides[axis])


def _iter_input_rows(layer: Layer, axis: int, row_count: int) -> Iterator[_Rows]:
    """Yield the input rows for those along `axis` of the output of `layer`, or raise `NoMatchError`."""
    is_last_axis = axis == layer.output.rank - 1
    if isinstance(layer, Convolution):
        require_match(layer.has_plain_weights and not layer.stride and not is_last_axis)
    elif isinstance(layer, Attention):
        require_match(not is_last_axis and layer.keys.shape[axis] == layer.values.shape[axis] == 1)
    else:
        require_match(isinstance(layer, Elementwise | Reduce | InsertSlices))
    for region in SingleLayerGroup((layer,)).infer_regions(axis).sliced[1:]:
        require_match(region == InputRegion(region.tensor, region.axis))
        require_match(region.tensor.shape[region.axis] == row_count)
        yield _Rows(region.tensor, _get_stride(region.tensor, region.axis))


class _PlanBuilder:
    """Rewrites the layers of a graph in order.

    A row-wise layer writes a partial tensor, in place of its output. The number of granules only grows during a run,
    when an input that is not row-wise has more distinct rows. Partial tensors from before that are then completed.
    """

    def __init__(self, graph: Graph, row_wise_layers: Mapping[Layer, _RowWiseLayer], row_count: int) -> None:
        self._graph = graph
        self._row_wise_layers = row_wise_layers
        self._row_count = row_count
        self._layers: list[Layer] = []
        self._granule_count: Tensor | None = None
        self._current: dict[_Rows, Tensor] = {}
        """The partial tensors that have `_granule_count` granules."""
        self._incomplete: dict[Tensor, tuple[_Rows, Tensor]] = {}
        """For each tensor that has only a partial form so far, that form's rows and its number of granules."""
        self._counted: set[_Rows] = set()
        """The rows whose distinct ones are all within `_granule_count` granules."""

    def build(self) -> PaddingPlan:
        symbols, max_granules = Symbols(), self._row_count // GRANULE_ROWS
        symbols.is_built = True
        computed_rows = symbols.create_symbol(0, max_granules, max_granules, (1, max_granules)) * GRANULE_ROWS
        graph_inputs = set(self._graph.inputs)
        for match in self._row_wise_layers.values():  # Counting these first spares the completion of partial tensors.
            for rows in match.inputs:
                if rows.tensor in graph_inputs:
                    self._count_granules(rows)
        row_limits = {}
        for layer in self._graph.layers:
            if layer not in self._row_wise_layers:
                self._append(layer)
                continue
            output, inputs = self._row_wise_layers[layer]
            for rows in inputs:
                self._count_granules(rows)
            self._counted.add(output)
            if self._granule_count is None or (isinstance(layer, Reshape) and inputs[0] not in self._current):
                self._append(layer)
                continue
            partial = self._current[output] = replace(output.tensor)
            if isinstance(layer, Rearrangement):
                layer = replace(layer, output=partial, input=self._current.get(inputs[0], layer.input))
            if not isinstance(layer, Reshape):  # A reshape is usually a view, and otherwise copies all the rows.
                axis = _list_strides(partial, self._row_count)[output.stride]
                row_limits[partial] = RowLimit(axis, computed_rows)
                if not isinstance(layer, Strided):
                    layer = slice_layer(layer, axis, 0, self._row_count, self._get_partial_tensor)
            self._append(layer)
            self._incomplete[output.tensor] = (_Rows(partial, output.stride), self._granule_count)
        for tensor in self._graph.outputs:
            self._define_tensor(tensor)
        return PaddingPlan(replace(self._graph, layers=tuple(self._layers)), row_limits, symbols)

    def _get_partial_tensor(self, region: InputRegion) -> Tensor:
        return self._current.get(_Rows(region.tensor, _get_stride(region.tensor, region.axis)), region.tensor)

    def _append(self, layer: Layer) -> None:
        for tensor in layer.inputs:
            self._define_tensor(tensor)
        self._layers.append(layer)

    def _make_row_view(self, rows: _Rows) -> Tensor:
        """Return a new tensor for the elements of `rows`, whose second of three axes runs along the rows."""
        outer_size = rows.tensor.size // (self._row_count * rows.stride)
        return replace(rows.tensor, shape=(outer_size, self._row_count, rows.stride))

    def _define_tensor(self, tensor: Tensor) -> None:
        """Define `tensor` by repeating the last computed row of its partial form, unless it is defined already."""
        if tensor not in self._incomplete:
            return
        rows, granule_count = self._incomplete.pop(tensor)
        source, target = self._make_row_view(rows), self._make_row_view(rows)
        last_row = cast(load(granule_count), I32) * GRANULE_ROWS - 1
        row = minimum(load_constant(np.arange(self._row_count)[:, None], I32), last_row)
        self._layers += [
            Reshape(source, rows.tensor),
            Elementwise(target, take(source, {1: row})),
            Reshape(tensor, target),
        ]

    def _count_granules(self, rows: _Rows) -> None:
        """Raise the number of granules so that they include the first of the bitwise equal last `rows`."""
        if rows in self._counted:
            return
        source = self._make_row_view(rows)
        self._append(Reshape(source, rows.tensor))
        values = [load(source), take(source, {1: make_literal(self._row_count - 1, I32)})]
        if source.dtype.kind == "f":
            values = [bitcast(value, np.dtype(f"i{source.dtype.itemsize}")) for value in values]
        next_row = load_constant(np.arange(1, self._row_count + 1)[:, None], I32)
        term = select(values[0].equals(values[1]), make_literal(0, I32), next_row)
        count = cast(load_result(I32) >> GRANULE_BITS, I64) + 1
        if self._granule_count:
            count = maximum(count, load(self._granule_count))
        self._granule_count = Tensor((), Encoding(I64), name="padding rows")
        self._append(GranuleCount(self._granule_count, count, "maximum", term, source.shape, (0, 1, 2)))
        self._current.clear()
        self._counted.add(rows)
