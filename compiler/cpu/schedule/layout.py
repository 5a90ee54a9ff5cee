"""Assigns a view to every tensor, so that reshapes, padding and concatenations copy as little as possible."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

from ....graph.control_flow import Loop, LoopResult
from ....graph.graph import Graph
from ....graph.layers import (
    Computation,
    ConvolutionBase,
    DynamicUpdateSlice,
    IndexSelection,
    InsertSlices,
    Layer,
    NonMaxSuppression,
    RealFourier,
    Rearrangement,
    Reshape,
    Strided,
)
from ....graph.tensor import Tensor
from ....kernels.view import View
from ...passes.data_movement import is_concatenation, is_copy


def assign_views(graph: Graph, fixed_views: Mapping[Tensor, View], in_place: Container[Layer]) -> dict[Tensor, View]:
    """Return a view for every tensor of `graph`. `fixed_views` must have at least those of its inputs and outputs.

    Each layer in `in_place` may overwrite an input that is not live afterwards.
    """
    views = dict(fixed_views)
    for layer in graph.layers:
        for tensor in layer.inputs:
            if tensor.data is not None and tensor not in views:
                views[tensor] = View.from_array(tensor.data)
    consumers = graph.find_consumers()
    producers = {layer.output: layer for layer in graph.layers}
    contiguous_tensors = _find_contiguous_tensors(graph)

    def try_assign(tensor: Tensor, view: View | None) -> None:
        """Assign `view` to `tensor`, unless it has one already or needs a contiguous last axis that `view` lacks."""
        if view and (
            tensor not in contiguous_tensors or not view.shape or view.shape[-1] == 1 or view.strides[-1] == 1
        ):
            views.setdefault(tensor, view)

    def is_written_by_copies(tensor: Tensor) -> bool:
        producer = producers.get(tensor)
        if len(consumers[tensor]) == 1 and (is_concatenation(producer) or isinstance(producer, Reshape)):
            return all(map(is_written_by_copies, producer.inputs))
        return is_copy(producer)

    def ensure_view(tensor: Tensor) -> View:
        return views.setdefault(tensor, View.make_dense(tensor.shape, tensor.dtype))

    # Reverse pass: propagate each consumer's view to its producer, so that concatenation and padding need no copy.
    for layer in reversed(graph.layers):
        if isinstance(layer, InsertSlices):
            output = ensure_view(layer.output)
            for tensor, origin in zip(layer.slices, layer.origins):
                try_assign(tensor, output.make_subview(origin, tensor.shape, enumerate(layer.spacing)))
        elif layer.output not in views:
            continue
        elif isinstance(layer, DynamicUpdateSlice) and consumers[layer.base] == {layer.output}:
            try_assign(layer.base, views[layer.output])
        elif isinstance(layer, Reshape):
            try_assign(layer.input, views[layer.output].try_reshape(layer.input.shape))
        elif isinstance(layer, Strided):
            permutation = layer.permutation
            # If the last axis moved, any producer but a copy would have to scatter its vectors.
            if permutation and (permutation[-1] == len(permutation) - 1 or is_written_by_copies(layer.input)):
                axis_steps = [(permutation.index(axis), 1) for axis in range(len(permutation))]
                try_assign(layer.input, views[layer.output].make_subview((), layer.input.shape, axis_steps))

    # Forward pass: make each remaining output a view of its input, or let it overwrite an input at its last use.
    last_reads = {tensor: index for index, layer in enumerate(graph.layers) for tensor in layer.inputs}
    last_uses = {view.buffer: math.inf for view in views.values()}
    for index, layer in enumerate(graph.layers):
        if isinstance(layer, Rearrangement):
            try_assign(layer.output, get_rearranged_view(layer, views[layer.input]))
        elif isinstance(layer, Computation) and layer in in_place:
            for tensor in layer.expression.tensors:
                if last_uses[views[tensor].buffer] == index and can_overwrite(layer, tensor, views):
                    try_assign(layer.output, views[tensor])
                    break
        buffer = ensure_view(layer.output).buffer
        last_uses[buffer] = max(last_uses.get(buffer, 0), last_reads.get(layer.output, 0))
    return views


def _find_contiguous_tensors(graph: Graph) -> set[Tensor]:
    """Return the tensors of `graph` whose kernels need a stride of 1 along the last axis."""
    tensors: set[Tensor] = set()
    for layer in graph.layers:
        if isinstance(layer, ConvolutionBase):
            tensors.add(layer.input)
        elif isinstance(layer, RealFourier | IndexSelection | NonMaxSuppression):
            tensors.update(layer.inputs, [layer.output])
        elif isinstance(layer, Loop):  # A convolution in the loop's body may read any of these.
            tensors.update(layer.sequences, layer.captured)
        elif isinstance(layer, LoopResult):
            tensors.add(layer.output)
    return tensors


def can_overwrite(layer: Computation, tensor: Tensor, tensor_views: Mapping[Tensor, View]) -> bool:
    """Return whether `layer` reads each element of the buffer of `tensor` only for the output at the same index."""
    view = tensor_views[tensor]
    is_only_loaded = all(node.op == "load" for node in layer.expression.nodes if node.tensor is tensor)
    is_read_once = [tensor_views[other].buffer for other in layer.inputs].count(view.buffer) == 1
    has_output_type = (tensor.shape, tensor.dtype) == (layer.output.shape, layer.output.dtype)
    return has_output_type and is_only_loaded and is_read_once and view.is_dense


def get_rearranged_view(layer: Rearrangement, source: View) -> View | None:
    """Return the output of `layer` as a view of its input `source`, or None if strides cannot express it."""
    if isinstance(layer, Strided):
        return source.make_subview(layer.origin, layer.output.shape, layer.axis_steps)
    return source.try_reshape(layer.output.shape)
