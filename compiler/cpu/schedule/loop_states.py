"""Assigns views to the inputs and outputs of a loop's body, so that few states are copied after each iteration."""

from __future__ import annotations

from collections.abc import Container, Mapping

from ....graph.control_flow import Loop, LoopResult
from ....graph.graph import Graph
from ....graph.layers import Computation, DynamicUpdateSlice, Layer, Reshape
from ....graph.tensor import Tensor
from ....kernels.view import Buffer, View
from .layout import can_overwrite


def assign_body_io_views(loop: Loop, graph: Graph, outer_views: dict[Tensor, View]) -> dict[Tensor, View]:
    """Return views for the inputs, outputs and constants of the body of `loop`, which is a layer of `graph`.

    A state uses the view of its `LoopResult` if that is a whole buffer, and its next value gets a new buffer. The
    body's constants are added to `outer_views`, so that loops which read the same constant share one copy.
    """
    body, state_count = loop.body, len(loop.initial)
    result_views = {
        layer.output_index: outer_views[layer.output]
        for layer in graph.layers
        if isinstance(layer, LoopResult) and layer.loop is loop.output
    }
    constants = {tensor: tensor.data for layer in body.layers for tensor in layer.inputs if tensor.data is not None}
    for tensor, data in constants.items():
        if tensor not in outer_views:
            outer_views[tensor] = View.from_array(data)
    views = {tensor: outer_views[tensor] for tensor in (*loop.captured, *constants)}
    for element, sequence in zip(body.inputs[state_count:], loop.sequences):
        views[element] = _get_element_view(outer_views[sequence])
    for index, output in enumerate(body.outputs):
        views[output] = View.make_dense(output.shape, output.dtype)
        result = result_views.get(index)
        if index < state_count:
            state = body.inputs[index]
            views[state] = result if result and result.is_whole else View.make_dense(output.shape, output.dtype)
        elif result:
            views[output] = _get_element_view(result)
    return views


def _get_element_view(sequence: View) -> View:
    """Return the view of the current iteration's element along the first axis of `sequence`."""
    shape, strides = sequence.shape[1:], sequence.strides[1:]
    return sequence._replace(shape=shape, strides=strides, iteration_stride=sequence.strides[0])


def update_states_in_place(
    loop: Loop, views: Mapping[Tensor, View], in_place_layers: Container[Layer]
) -> dict[Tensor, View]:
    """Return the body's `views` with each state's next value in the state's own buffer, where that is safe."""
    body, replacements = loop.body, {}
    for state, next_state in zip(body.inputs[: len(loop.initial)], body.outputs):
        old_buffer, new_buffer = views[state].buffer, views[next_state].buffer
        if _can_share_buffer(body, views, in_place_layers, old_buffer, new_buffer):
            replacements[new_buffer] = old_buffer
    return {tensor: view._replace(buffer=replacements.get(view.buffer, view.buffer)) for tensor, view in views.items()}


def _can_share_buffer(
    body: Graph, views: Mapping[Tensor, View], in_place_layers: Container[Layer], old_buffer: Buffer, new_buffer: Buffer
) -> bool:
    """Return whether `body` reads no element of `old_buffer` after it writes that element of `new_buffer`."""
    written_tensors = {
        layer.loop if isinstance(layer, LoopResult) else layer.output
        for layer in body.layers
        if views[layer.output].buffer is new_buffer
    }
    writer_index = next(index for index, layer in enumerate(body.layers) if layer.output in written_tensors)
    writer = body.layers[writer_index]
    if writer not in in_place_layers:
        return False
    reads = [
        (layer, tensor)
        for layer in body.layers[writer_index:]
        for tensor in layer.inputs
        if views[tensor].buffer is old_buffer
    ]
    if len(reads) != 1:
        return not reads
    [(reader, source)] = reads
    if reader is not writer or not (views[source].is_whole and views[writer.output].is_whole):
        return False
    if isinstance(writer, Computation):
        return source in writer.expression.tensors and can_overwrite(writer, source, views)
    return isinstance(writer, DynamicUpdateSlice | Reshape) and source is writer.inputs[0]
