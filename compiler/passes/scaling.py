"""Folds batch normalization into the weights and bias of the preceding convolution."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...graph.graph import Graph
from ...graph.layers import ConvolutionBase, Elementwise
from ...graph.ops.compressed import CompressedTensor
from ...graph.tensor import F32, make_constant
from .matching import NoMatchError, match_affine_function, require_match


def fold_scaling(graph: Graph, must_preserve_weights: Callable[[ConvolutionBase], bool] = lambda _: False) -> Graph:
    """Fold each elementwise layer that scales and shifts the channels of a float convolution into that convolution.

    This changes how results are rounded, so it skips the convolutions for which `must_preserve_weights` is true.
    """
    consumers = graph.find_consumers()
    layers = {layer.output: layer for layer in graph.layers}
    for layer in graph.layers:
        variables = [tensor for tensor in layer.inputs if tensor.data is None]
        if not isinstance(layer, Elementwise) or len(variables) != 1:
            continue
        producer = layers.get(variables[0])
        if isinstance(producer, ConvolutionBase) and consumers[producer.output] == {layer.output}:
            with suppress(NoMatchError):
                folded = _fold_into_convolution(layer, producer)
                if not must_preserve_weights(producer):
                    layers[layer.output] = folded
    return graph.with_layers(layers.values())


def _fold_into_convolution(layer: Elementwise, convolution: ConvolutionBase) -> ConvolutionBase:
    """Return one layer that computes `layer` applied to `convolution`, or raise `NoMatchError`."""
    weights, bias = convolution.weights, convolution.bias
    require_match(convolution.expression.op == "result" and convolution.has_plain_weights and bias.data is not None)
    require_match(weights.dtype == F32 and not isinstance(weights, CompressedTensor))
    require_match(layer.output.shape == convolution.output.shape)
    with np.errstate(all="ignore"):
        scale, shift = match_affine_function(layer.expression, convolution.output)
    # A scale alone, a shift alone, or a pair of scalars is cheap in an epilogue, where it keeps its own rounding.
    if scale is None or shift is None or not (scale.ndim or shift.ndim):
        raise NoMatchError
    channel_count = weights.shape[0]
    for values in (scale, shift):
        is_per_channel = values.size == 1 or values.size == values.shape[-1] == channel_count
        require_match(is_per_channel and np.isfinite(values).all())
    scale, shift = (np.broadcast_to(values.ravel(), channel_count) for values in (scale, shift))
    return replace(
        convolution,
        output=layer.output,
        weights=make_constant((weights.values.T * scale).T),
        bias=make_constant(bias.values * scale + shift),
    )
