"""Converts a partition to a layer graph, for static shapes or for a shape pattern. A warm start does not import it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...converter.conversion import Conversion, UnsupportedNodeError, is_folded
from ...converter.mapped_constants import bind_constants_as_inputs
from ...converter.model import ModelNode, ModelTensor
from ...graph.graph import Graph
from ...graph.sizes import Symbols, get_size_hint
from ...graph.tensor import MAX_EXTENT, Shape, Tensor, UnsupportedError
from ...runtime.cancellation import raise_if_cancelled
from .errors import UnsupportedShapeError
from .partition_spec import InputSignature, PartitionSpec, ShapePattern

ESTIMATED_BATCH, ESTIMATED_EXTENT, ESTIMATED_VALUE = 4, 128, 32
"""The sizes for which methods are chosen where the model file has only a placeholder."""
_TRIAL_EXTENTS = ((2, 1024), (2, 64), (0, 1024), (0, 64), (0, 19200))
"""Pairs of a batch size, where 0 means the declared one, and an extent for any other dynamic axis. The last extent is a
multiple of the common audio frame lengths."""


class ConvertedPartition(NamedTuple):
    """A partition's layer graph, and whether the host can run its nodes only with XNNPACK."""

    graph: Graph
    needs_xnnpack: bool


class PartitionConverter(NamedTuple):
    """Converts the `nodes` of `spec`. It can be pickled, for a conversion in the background."""

    spec: PartitionSpec
    nodes: Sequence[ModelNode]
    follows_xnnpack: bool

    @property
    def tensors(self) -> dict[int, ModelTensor]:
        """The inputs and outputs of the nodes, by tensor index."""
        return {tensor.index: tensor for node in self.nodes for tensor in (*node.inputs, *node.outputs) if tensor}

    def convert(self, signature: InputSignature, pattern: ShapePattern) -> ConvertedPartition:
        """Return a graph with a symbol for each None in `pattern`, whose hint is the entry in `signature`."""
        symbols = None
        if None in pattern:
            symbols = Symbols()
            signature = self.spec.parse_shape_key(tuple(self._create_sizes(symbols, signature, pattern)))
        try:
            conversion = self.convert_nodes(signature, {})
        except UnsupportedNodeError as error:
            raise UnsupportedShapeError(error, symbols) from None
        graph = self.convert_constants_to_inputs(self.finish_graph(conversion))
        return ConvertedPartition(replace(graph, symbols=symbols), conversion.needs_xnnpack)

    def convert_nodes(self, signature: InputSignature, folded: Mapping[int, Tensor]) -> Conversion:
        """Convert the nodes for `signature`, except those whose constant results are already in `folded`."""
        shapes = dict(zip(self.spec.inputs, signature.shapes))
        values = dict(zip(self.spec.shape_arguments, signature.argument_values))
        conversion = Conversion(shapes, values, self.follows_xnnpack, folded)
        for node in self.nodes:
            raise_if_cancelled()
            if not is_folded(node, folded):
                conversion.add_node(node)
        return conversion

    def finish_graph(self, conversion: Conversion) -> Graph:
        """Return the graph of this partition's nodes in `conversion`."""
        get_tensor = self.tensors.__getitem__
        inputs = map(get_tensor, self.spec.inputs)
        outputs = map(get_tensor, self.spec.outputs)
        debug_outputs = map(get_tensor, self.spec.debug_outputs)
        return conversion.finish(self.nodes, inputs, outputs, debug_outputs)

    def convert_constants_to_inputs(self, graph: Graph) -> Graph:
        """Return `graph` with an input for each constant that programs read in place."""
        tensors = self.tensors
        return bind_constants_as_inputs(graph, [tensors[index] for index in self.spec.constants])

    def convert_for_dynamic_axes(self) -> tuple[InputSignature, ConvertedPartition] | None:
        """Convert symbolically with guessed extents for the dynamic axes. Return None if no guess is valid."""
        spec = self.spec
        if spec.shape_arguments or not any(spec.dynamic_axes):
            return None
        for batch_size, extent in _TRIAL_EXTENTS:
            inputs = zip(spec.input_shapes, spec.dynamic_axes)
            shapes = tuple(_fill_dynamic_axes(shape, axes, batch_size, extent) for shape, axes in inputs)
            signature = InputSignature(shapes)
            with suppress(UnsupportedError):
                converted = self.convert(signature, spec.get_shape_pattern(signature))
                if converted.graph.symbols and all(get_size_hint(output.size) for output in converted.graph.outputs):
                    return signature, converted
        return None

    def _create_sizes(self, symbols: Symbols, signature: InputSignature, pattern: ShapePattern) -> Iterator[int]:
        """Yield a size for each entry of the shape key, adding it to `symbols`. A static entry gets a guard too."""
        estimates: list[int | None] = [0]
        for shape, declared_shape in zip(signature.shapes, self.spec.input_shapes):
            estimates += [0, *_estimate_shape(len(shape), declared_shape)]
        estimates += [None] * (len(pattern) - len(estimates))  # These entries are the values of shape arguments.
        for position, (entry, static_entry, estimate) in enumerate(zip(signature.shape_key, pattern, estimates)):
            if static_entry is not None or (estimate is not None and entry > MAX_EXTENT):
                symbols.create_symbol(position, entry, entry, (entry, entry))
                yield entry
            elif estimate is None:
                yield symbols.create_symbol(position, entry, ESTIMATED_VALUE, (-(2**31), 2**31 - 1))
            else:
                yield symbols.create_symbol(position, entry, estimate, (1, MAX_EXTENT))


def _fill_dynamic_axes(shape: Shape, dynamic_axes: tuple[int, ...], batch_size: int, extent: int) -> Shape:
    """Return `shape` with `batch_size` in a dynamic batch axis, unless it is 0, and `extent` in the others."""
    extents = list(shape)
    for axis in set(dynamic_axes).intersection(range(len(shape))):
        is_batch = axis == 0 and len(shape) > 1
        extents[axis] = (batch_size or shape[0]) if is_batch else extent
    return tuple(extents)


def _estimate_shape(rank: int, declared_shape: Shape) -> Iterator[int]:
    """Yield a typical extent for each of `rank` axes. A declared extent of 1 may be only a placeholder."""
    for axis in range(rank):
        if len(declared_shape) == rank and declared_shape[axis] > 1:
            yield declared_shape[axis]
        elif axis == 0 and rank > 2:
            yield ESTIMATED_BATCH
        else:
            yield ESTIMATED_EXTENT
