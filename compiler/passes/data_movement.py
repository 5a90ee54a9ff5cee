"""Removes copies, or moves them to where they run while their data is in the cache. No result changes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import TypeGuard

from ...graph.expression import load
from ...graph.formula import linearize_expression
from ...graph.graph import Graph
from ...graph.layers import ConvolutionBase, Elementwise, InsertSlices, Layer, Reshape, Strided
from ...graph.sizes import is_known_equal, is_symbolic
from ...graph.tensor import Shape, Tensor


def rejoin_splits(graph: Graph) -> Graph:
    """Replace the parts of a split tensor with that tensor, in each concatenation that has them all in order.

    The tensor's producer then writes into the concatenation, and the parts are views of it.
    """
    producers = {layer.output: layer for layer in graph.layers}

    def rejoin(layer: Layer) -> Layer:
        if not is_concatenation(layer) or is_symbolic(*layer.output.shape):
            return layer
        # Each key is a source, and the origin that all of it would have in the concatenation.
        parts_by_source: dict[tuple[Tensor, Shape], list[tuple[Tensor, Shape]]] = defaultdict(list)
        for tensor, origin in zip(layer.slices, layer.origins):
            source, source_origin = tensor, origin
            producer = producers.get(tensor)
            if isinstance(producer, Strided) and _is_contiguous_slice(producer):
                source = producer.input
                source_origin = tuple(start - offset for start, offset in zip(origin, producer.origin))
            parts_by_source[source, source_origin].append((tensor, origin))
        slices = []
        for (source, source_origin), parts in parts_by_source.items():
            if len(parts) > 1 and sum(tensor.size for tensor, _ in parts) == source.size:
                slices.append((source, source_origin))
            else:
                slices += parts
        if len(slices) == len(layer.slices):
            return layer
        tensors, origins = zip(*sorted(slices, key=lambda item: item[1]))
        return replace(layer, slices=tensors, origins=origins)

    return graph.with_layers(map(rejoin, graph.layers))


def share_pads(graph: Graph) -> Graph:
    """Replace the spatial pads of one convolution input with views of a single pad, which its producer writes into."""
    convolution_inputs = {layer.input for layer in graph.layers if isinstance(layer, ConvolutionBase)}
    pads_by_source: dict[object, list[InsertSlices]] = defaultdict(list)
    for layer in graph.layers:
        if isinstance(layer, InsertSlices) and layer.fill and layer.output in convolution_inputs:
            [source] = layer.slices
            if not is_symbolic(*layer.output.shape, *source.shape) and source.shape[-1] == layer.output.shape[-1]:
                fill = linearize_expression(layer.fill, lambda node: (node.tensor, *node.params))
                pads_by_source[source, fill].append(layer)

    replacements: list[Layer] = []
    for pads in pads_by_source.values():
        if len(pads) == 1:
            continue
        axes = range(pads[0].output.rank)
        origin = tuple(max(pad.origins[0][axis] for pad in pads) for axis in axes)
        view_origins = [tuple(origin[axis] - pad.origins[0][axis] for axis in axes) for pad in pads]
        shape = tuple(
            max(start[axis] + pad.output.shape[axis] for pad, start in zip(pads, view_origins)) for axis in axes
        )
        shared = replace(pads[0].output, shape=shape)
        if shared.size > sum(pad.output.size for pad in pads):
            continue
        replacements.append(replace(pads[0], output=shared, origins=(origin,)))
        for pad, start in zip(pads, view_origins):
            replacements.append(Strided(pad.output, shared, start, tuple((axis, 1) for axis in axes)))
    return graph.with_layers([*graph.layers, *replacements])


def transpose_before_padding(graph: Graph) -> Graph:
    """Swap each pad with the transposition that brings it to a convolution, which then writes into the pad.

    Otherwise a channels-first input of the graph is copied twice, and the first copy is too early to run in bands.
    """
    producers = {layer.output: layer for layer in graph.layers}
    consumers = graph.find_consumers()
    replacements: list[Layer] = []
    for layer in graph.layers:
        transposition = producers.get(layer.input) if isinstance(layer, ConvolutionBase) else None
        if not isinstance(transposition, Strided) or not (order := transposition.permutation):
            continue
        pad = producers.get(transposition.input)
        if not isinstance(pad, InsertSlices) or not pad.fill or consumers[pad.output] != {transposition.output}:
            continue
        if pad.fill.tensors:
            continue
        [source], [origin] = pad.slices, pad.origins
        transposed = replace(transposition.output, shape=tuple(source.shape[axis] for axis in order))
        origin = tuple(origin[axis] for axis in order)
        replacements.append(replace(transposition, output=transposed, input=source))
        replacements.append(replace(pad, output=transposition.output, slices=(transposed,), origins=(origin,)))
    return graph.with_layers([*graph.layers, *replacements])


def transpose_slices_early(graph: Graph, min_bytes: int) -> Graph:
    """Give each slice of a large concatenation that is then transposed a copy of its own, right after its producer.

    A backend can make those copies write to the transposed tensor, so that the concatenation is never stored. Detectors
    end in this pattern. A concatenation of fewer than `min_bytes` stays in the cache, and is left alone.
    """
    producers = {layer.output: layer for layer in graph.layers}
    consumers = graph.find_consumers()
    replacements: list[Layer] = []

    def insert_copies(tensor: Tensor) -> Tensor:
        """Return a tensor with the values of `tensor`, which only copies write."""
        producer = producers.get(tensor)
        if len(consumers[tensor]) == 1 and is_concatenation(producer):
            replacements.append(replace(producer, slices=tuple(map(insert_copies, producer.slices))))
            return tensor
        if len(consumers[tensor]) == 1 and isinstance(producer, Reshape) and _keeps_last_axis(producer):
            replacements.append(replace(producer, input=insert_copies(producer.input)))
            return tensor
        copy = Elementwise(replace(tensor, data=None), load(tensor))
        replacements.append(copy)
        return copy.output

    for layer in graph.layers:
        if not isinstance(layer, Strided) or is_symbolic(*layer.output.shape) or None not in consumers[layer.output]:
            continue
        order = layer.permutation
        is_large = layer.output.size * layer.output.dtype.itemsize >= min_bytes
        reads_concatenation = is_concatenation(producers.get(layer.input)) and len(consumers[layer.input]) == 1
        if order and order[-1] != len(order) - 1 and is_large and reads_concatenation:
            insert_copies(layer.input)
    return graph.with_layers([*graph.layers, *replacements])


def is_copy(layer: Layer | None) -> bool:
    """Return whether `layer` is an elementwise layer that stores its input unchanged."""
    if not isinstance(layer, Elementwise) or layer.expression.op != "load":
        return False
    return is_known_equal(layer.inputs[0].shape, layer.output.shape)


def is_concatenation(layer: Layer | None) -> TypeGuard[InsertSlices]:
    return isinstance(layer, InsertSlices) and not layer.fill and set(layer.spacing) == {1}


def _is_contiguous_slice(layer: Strided) -> bool:
    has_unit_steps = layer.axis_steps == tuple((axis, 1) for axis in range(layer.input.rank))
    return has_unit_steps and not is_symbolic(*layer.input.shape, *layer.origin)


def _keeps_last_axis(layer: Reshape) -> bool:
    return not is_symbolic(*layer.input.shape) and layer.input.shape[-1:] == layer.output.shape[-1:]
