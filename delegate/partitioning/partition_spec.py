"""A partition's description as plain values, and the shape keys that select among its programs."""

import math
from itertools import islice
from typing import NamedTuple

from ...graph.tensor import MAX_RANK, MAX_SHAPE_INPUT_ELEMENTS, Shape

Shapes = tuple[Shape, ...]
ShapePattern = tuple[int | None, ...]
"""A shape key with None for each symbolic entry. It identifies the programs that are compiled for matching keys."""


class InputSignature(NamedTuple):
    """The shapes of a partition's inputs and the values of its shape arguments, as native code records them."""

    shapes: Shapes
    argument_values: Shapes = ()

    @property
    def shape_key(self) -> tuple[int, ...]:
        """The signature as a flat sequence: its total length, each input's rank and extents, and then the values."""
        entries = [entry for shape in self.shapes for entry in (len(shape), *shape)]
        entries += [value for values in self.argument_values for value in values]
        return (1 + len(entries), *entries)


class SplitSpec(NamedTuple):
    """How a partition differs from its compiled form when it runs as several steps of a fallback."""

    host_nodes: frozenset[int]
    changed_constants: frozenset[int] = frozenset()
    """The constant tensors that the application has overwritten, which become inputs."""
    workload_nodes: tuple[int, ...] = ()
    """The nodes that must not share a nested partition with those of the CPU backend."""


class PartitionSpec(NamedTuple):
    """One partition, or one phase of it, described by node and tensor indices."""

    nodes: tuple[int, ...]
    """In execution order. It includes the nodes of other partitions that produce its folded constants."""
    inputs: tuple[int, ...]
    input_types: tuple[int, ...]
    outputs: tuple[int, ...]
    input_shapes: Shapes = ()
    """The shapes that the model file declares."""
    dynamic_axes: Shapes = ()
    """For each input, the axes that are -1 in its shape signature."""
    shape_arguments: tuple[int, ...] = ()
    """The inputs whose values determine shapes. An input whose count of nonzero elements does so is `~index`."""
    shared_nodes: frozenset[int] = frozenset()
    """The members of `nodes` that belong to other partitions, or whose folded constants other partitions read."""
    debug_outputs: tuple[int, ...] = ()
    """Further outputs for the option `debug-data`, which are stored in NeonLite's own memory."""
    constants: tuple[int, ...] = ()
    """The constants that programs read in place, from the model's memory."""
    has_valid_shapes: bool = False
    """Whether the partition can be compiled for `input_shapes`."""
    loaded_variables: tuple[tuple[str, Shape, bool], ...] = ()
    """The variables that follow a program's inputs. Each has a name, a shape, and whether the model declares that."""
    assigned_variables: tuple[str, ...] = ()
    """The names of the variables that follow a program's outputs."""
    needs_variable_sync: bool = False
    """Whether the partition loads or assigns a variable, or has a CALL_ONCE."""
    is_later_phase: bool = False
    """Whether it runs in the same node of the host as the previous spec, whose results determine its shapes."""
    host_nodes: tuple[tuple[int, str], ...] = ()
    """The index and the reason of each unsupported node that the partition runs on the host's kernels."""
    workload_nodes: tuple[int, ...] = ()
    """The nodes that are assigned to registered backends, rather than to the CPU backend."""

    @property
    def is_split(self) -> bool:
        """Whether it always runs as several steps, and so has no program of its own."""
        return bool(self.host_nodes or self.workload_nodes)

    @property
    def first_output(self) -> int:
        """The index of the first output among a program's inputs and outputs."""
        return len(self.inputs) + len(self.loaded_variables) + len(self.constants)

    @property
    def declared_signature(self) -> InputSignature:
        """The signature with the shapes of the model file."""
        return InputSignature(self.input_shapes)

    @property
    def max_shape_key_length(self) -> int:
        return 1 + len(self.inputs) * (2 + MAX_RANK) + len(self.shape_arguments) * MAX_SHAPE_INPUT_ELEMENTS

    def list_nonzero_count_signatures(self) -> list[InputSignature]:
        """Return the declared shapes with some sample counts of nonzero elements, if those are the only arguments."""
        if not self.shape_arguments or max(self.shape_arguments) >= 0:
            return []
        sizes = [math.prod(self.input_shapes[self.inputs.index(~index)]) for index in self.shape_arguments]
        return [InputSignature(self.input_shapes, tuple((min(count, size),) for size in sizes)) for count in (16, 1, 0)]

    def parse_shape_key(self, shape_key: tuple[int, ...]) -> InputSignature:
        """Return the signature that has `shape_key`. Every entry except a rank may be a symbolic size."""
        entries = iter(shape_key[1:])
        shapes = []
        for _ in self.inputs:
            rank = next(entries)
            shapes.append(tuple(islice(entries, rank)))
        argument_values = []
        for index in self.shape_arguments:
            value_count = 1 if index < 0 else math.prod(shapes[self.inputs.index(index)])
            argument_values.append(tuple(islice(entries, value_count)))
        return InputSignature(tuple(shapes), tuple(argument_values))

    def get_shape_pattern(self, signature: InputSignature) -> ShapePattern:
        """Return the shape key of `signature`, with None for each entry that should be compiled as a symbol."""
        if self.has_valid_shapes and signature == self.declared_signature:
            return signature.shape_key
        entries: list[int | None] = []
        inputs = zip(self.inputs, signature.shapes, self.input_shapes, self.dynamic_axes)
        for index, shape, declared_shape, dynamic_axes in inputs:
            symbolic_axes = set()
            if index not in self.shape_arguments:
                symbolic_axes = _find_varying_axes(shape, declared_shape, dynamic_axes)
            entries.append(len(shape))
            # An empty axis is never symbolic.
            entries += [None if extent and axis in symbolic_axes else extent for axis, extent in enumerate(shape)]
        for values in signature.argument_values:
            entries += [None if -(2**31) <= value < 2**31 else value for value in values]
        return (1 + len(entries), *entries)


def _find_varying_axes(shape: Shape, declared_shape: Shape, dynamic_axes: tuple[int, ...]) -> set[int]:
    """Return the axes of `shape` that are in `dynamic_axes` or that differ from `declared_shape`."""
    if len(shape) != len(declared_shape):
        return set(range(len(shape)))
    axes = {axis for axis, extent in enumerate(shape) if extent != declared_shape[axis] or axis in dynamic_axes}
    if len(shape) == 4 and axes & {1, 2} and 1 not in declared_shape[1:3]:
        axes |= {1, 2}  # An image's height and width change together.
    return axes
