"""Fuses elementwise layers into their producers or their consumers. Integer results are bit-identical."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ...graph.decompositions import count_primitive_nodes
from ...graph.expression import load
from ...graph.graph import Graph
from ...graph.layers import Computation, Elementwise, InsertSlices, Layer, Reduce, Reshape
from ...graph.sizes import get_size_estimate, is_known_equal
from ...graph.tensor import F32, Shape, Tensor
from .data_movement import is_copy

MAX_RECOMPUTED_OPERATIONS = 4
_CHEAP_OPS = {"load", "literal", "add", "subtract", "multiply"}


def fuse_elementwise(graph: Graph, max_nodes: int, max_tensors: int) -> Graph:
    """Make each elementwise layer the epilogue of a producer that has no other consumer.

    A fused expression has at most `max_nodes` primitive nodes, and reads at most `max_tensors` tensors.
    """
    consumers = graph.find_consumers()
    layers: dict[Tensor, Layer] = {}

    def fuse_with_producer(layer: Elementwise) -> Computation | None:
        producers = [layers.get(tensor) for tensor in layer.inputs]
        # Elementwise producers are tried first: fusing one can leave this layer the only consumer of another.
        for producer in sorted(producers, key=lambda producer: not isinstance(producer, Elementwise)):
            if not isinstance(producer, Computation) or consumers[producer.output] != {layer.output}:
                continue
            expression = layer.expression.substitute_loads({producer.output: producer.expression})
            if producer.output.shape != layer.output.shape or producer.output in expression.tensors:
                continue
            if count_primitive_nodes(expression) <= max_nodes and len(expression.tensors) <= max_tensors:
                for tensor in producer.inputs:
                    consumers[tensor] = consumers[tensor] - {producer.output} | {layer.output}
                fused_names = (*producer.fused_names, producer.output.name, *layer.fused_names)
                return replace(producer, output=layer.output, expression=expression, fused_names=fused_names)
        return None

    for layer in graph.layers:
        while isinstance(layer, Elementwise) and (fused := fuse_with_producer(layer)):
            layer = fused
        layers[layer.output] = _replace_copy_with_reshape(layer)
    return graph.with_layers(layers.values())


def hoist_above_concatenation(graph: Graph, min_channels: int) -> Graph:
    """Apply an elementwise layer to the slices of the concatenation before it, so that it fuses with their producers.

    Each slice must have at least `min_channels` channels, and may be a reshape or another concatenation.
    """
    consumers = graph.find_consumers()
    layers = {layer.output: layer for layer in graph.layers}

    def can_hoist(tensor: Tensor, other_operands: list[Tensor]) -> bool:
        """Return whether an expression of `tensor` and `other_operands` can join every producer of `tensor`."""
        if len(consumers[tensor]) > 1 or not tensor.rank or get_size_estimate(tensor.shape[-1]) < min_channels:
            return False
        if not all(_can_broadcast(operand.shape, tensor.shape) for operand in other_operands):
            return False
        producer = layers.get(tensor)
        if isinstance(producer, InsertSlices) and not producer.fill:
            is_distinct = len(set(producer.slices)) == len(producer.slices)
            return is_distinct and all(can_hoist(part, other_operands) for part in producer.slices)
        if isinstance(producer, Reshape):
            keeps_channels = is_known_equal(producer.input.shape[-1:], tensor.shape[-1:])
            is_per_channel = all(is_known_equal(math.prod(operand.shape[:-1]), 1) for operand in other_operands)
            return keeps_channels and is_per_channel and can_hoist(producer.input, other_operands)
        return isinstance(producer, Computation)

    def hoist(layer: Elementwise, operand: Tensor, tensor: Tensor, output: Tensor) -> Tensor:
        """Define `output` as the expression of `layer`, with `tensor` for its `operand`. Return `output`."""

        def hoist_into(source: Tensor) -> Tensor:
            result = replace(layer.output, shape=source.shape)
            consumers[result] = {output}
            return hoist(layer, operand, source, result)

        producer = layers[tensor]
        if isinstance(producer, InsertSlices):
            layers[output] = replace(producer, output=output, slices=tuple(map(hoist_into, producer.slices)))
        elif isinstance(producer, Reshape):
            layers[output] = Reshape(output, hoist_into(producer.input))
        else:
            layers[output] = Elementwise(output, layer.expression.substitute_loads({operand: load(tensor)}))
        return output

    for layer in graph.layers:
        if not isinstance(layer, Elementwise) or any(node.op == "take" for node in layer.expression.nodes):
            continue
        operand = next((tensor for tensor in layer.inputs if isinstance(layers.get(tensor), InsertSlices)), None)
        if not operand or not is_known_equal(operand.shape, layer.output.shape):
            continue
        if can_hoist(operand, [tensor for tensor in layer.inputs if tensor is not operand]):
            hoist(layer, operand, operand, layer.output)
    return graph.with_layers(layers.values()) if len(layers) > len(graph.layers) else graph


def fuse_into_reductions(graph: Graph) -> Graph:
    """Inline each cheap elementwise layer that a reduction reads into all of its consumers.

    For example, the squares of a norm, or the normalized values that are quantized next, are then never stored.
    """
    consumers = graph.find_consumers()
    layers = {layer.output: layer for layer in graph.layers}

    def iter_uses(tensor: Tensor) -> Iterator[tuple[Layer | None, Tensor]]:
        """Yield each consumer of `tensor` with the tensor that it reads, looking through added leading axes."""
        for output in consumers[tensor]:
            consumer = layers[output] if output else None
            if isinstance(consumer, Reshape) and is_known_equal(consumer.output.shape[-tensor.rank :], tensor.shape):
                yield from iter_uses(consumer.output)
            else:
                yield consumer, tensor

    for tensor in list(layers):
        layer = layers[tensor]
        if not isinstance(layer, Elementwise) or not _is_cheap(layer):
            continue
        uses = list(iter_uses(tensor))
        inlined = (_inline_producer(consumer, operand, layer) for consumer, operand in uses if consumer)
        replacements = {consumer.output: consumer for consumer in inlined if consumer}
        if len(replacements) == len(uses) and any(isinstance(consumer, Reduce) for consumer in replacements.values()):
            layers.update(replacements)
    return graph.with_layers(layers.values())


def _can_broadcast(shape: Shape, target_shape: Shape) -> bool:
    if len(shape) > len(target_shape):
        return False
    pairs = zip(shape[::-1], target_shape[::-1])
    return all(is_known_equal(extent, 1) or is_known_equal(extent, target) for extent, target in pairs)


def _is_cheap(layer: Elementwise) -> bool:
    """Return whether `layer` is a short float32 function of one full-size tensor, which is worth recomputing."""
    nodes = layer.expression.nodes
    if not all(node.op in _CHEAP_OPS and node.dtype == F32 for node in nodes):
        return False
    operation_count = sum(bool(node.args) for node in nodes)
    full_size_inputs = tuple(tensor for tensor in layer.inputs if is_known_equal(tensor.size, layer.output.size))
    # A reduction is vectorized for the layout of the first tensor that it reads.
    return operation_count <= MAX_RECOMPUTED_OPERATIONS and full_size_inputs == layer.inputs[:1]


def _inline_producer(consumer: Layer, operand: Tensor, producer: Elementwise) -> Layer | None:
    """Return `consumer` with the expression of `producer` for its loads of `operand`, or None if impossible."""
    values = {operand: producer.expression}
    if isinstance(consumer, Reduce) and is_known_equal(consumer.shape, operand.shape):
        term = consumer.term.substitute_loads(values)
        if operand in (*term.tensors, *consumer.expression.tensors):
            return None
        fused_names = (*producer.fused_names, producer.output.name, *consumer.fused_names)
        return replace(consumer, term=term, fused_names=fused_names)
    if isinstance(consumer, Elementwise) and is_known_equal(consumer.output.shape, operand.shape):
        expression = consumer.expression.substitute_loads(values)
        return None if operand in expression.tensors else replace(consumer, expression=expression)
    return None


def _replace_copy_with_reshape(layer: Layer) -> Layer:
    """Return a `Reshape`, which needs no kernel, if `layer` only copies its input. Otherwise return `layer`."""
    return Reshape(layer.output, layer.inputs[0]) if is_copy(layer) else layer
