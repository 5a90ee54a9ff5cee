"""Input signatures on which the exporter tries a partition's symbolic programs, to find those that have no code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from ..delegate.partitioning.partition_converter import PartitionConverter
from ..delegate.partitioning.partition_spec import InputSignature, PartitionSpec, Shapes
from ..graph.sizes import get_size_hint
from ..graph.tensor import Shape, UnsupportedError

TRIAL_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 33, 64, 100, 255, 1000, 4096)
"""The sizes on which to test the guards of a symbolic program. Guards mostly exclude small sizes."""
_SINGLE_AXIS_SIZES = (1, 2, 3, 16)
"""The sizes for an axis that varies by itself. There are few, since many models reject each at a conversion's cost."""
_TRIAL_VALUES = (4, 1, 0, 16)
_MAX_AXIS_FACTOR = 64
_MAX_GUESSES = 200


def iter_neighbors(spec: PartitionSpec, example: InputSignature) -> Iterator[InputSignature]:
    """Yield variations of the symbols of `example`: equal ones together, then all, then one axis or value at a time.

    Zeros come last, since the number of programs is limited and an empty tensor is the least likely input.
    """
    key = example.shape_key
    first_value_index = len(InputSignature(example.shapes).shape_key)
    symbols = [index for index, fixed in enumerate(spec.get_shape_pattern(example)) if fixed is None]
    equal_groups = [tuple(other for other in symbols if key[other] == key[index]) for index in symbols]
    equal_groups.append(tuple(symbols))
    # An axis varies in all inputs at once. Otherwise each input that can broadcast would add programs.
    axes = [None, *(axis for shape in example.shapes for axis in (None, *range(len(shape))))]
    labels = {index: (axes[index], key[index]) if index < first_value_index else index for index in symbols}
    axis_groups = [tuple(other for other in symbols if labels[other] == labels[index]) for index in symbols]
    zero_groups = [
        group for group in equal_groups + axis_groups if min(group) >= first_value_index or spec.is_later_phase
    ]
    changes = [
        *itertools.product(equal_groups, TRIAL_SIZES),
        *itertools.product(axis_groups, _SINGLE_AXIS_SIZES),
        *itertools.product(zero_groups, [0]),
    ]
    for group, size in dict.fromkeys(changes):
        yield spec.parse_shape_key(tuple(size if index in group else word for index, word in enumerate(key)))


def iter_argument_guesses(converter: PartitionConverter) -> Iterator[InputSignature]:
    """Yield candidate values for the shape arguments of `converter`, for use when there is no example input."""
    spec = converter.spec
    for shapes in dict.fromkeys((_scale_dynamic_axes(spec, _MAX_AXIS_FACTOR), spec.input_shapes)):
        known_shapes = [*shapes, *(tensor.shape for tensor in converter.tensors.values())]
        counts = (1 if index < 0 else math.prod(shapes[spec.inputs.index(index)]) for index in spec.shape_arguments)
        candidates = [_list_candidates(count, shapes, known_shapes) for count in counts]
        for values in itertools.islice(itertools.product(*candidates), _MAX_GUESSES):
            yield InputSignature(shapes, values)


def iter_shape_guesses(spec: PartitionSpec) -> Iterator[InputSignature]:
    """Yield multiples of the file's input shapes, for dynamic axes of `spec` that reject the default trial sizes."""
    if any(spec.dynamic_axes) and not spec.shape_arguments:
        for factor in range(2, _MAX_AXIS_FACTOR + 1):
            yield InputSignature(_scale_dynamic_axes(spec, factor))


def has_nonempty_outputs(converter: PartitionConverter, signature: InputSignature) -> bool:
    """Return whether the partition can be converted for `signature`, and then has no empty output."""
    try:
        graph = converter.convert(signature, converter.spec.get_shape_pattern(signature)).graph
    except UnsupportedError:
        return False
    return all(get_size_hint(output.size) for output in graph.outputs)


def _scale_dynamic_axes(spec: PartitionSpec, factor: int) -> Shapes:
    return tuple(
        tuple(extent * factor if axis in dynamic_axes else extent for axis, extent in enumerate(shape))
        for shape, dynamic_axes in zip(spec.input_shapes, spec.dynamic_axes)
    )


def _list_candidates(count: int, input_shapes: Shapes, known_shapes: Sequence[Shape]) -> list[Shape]:
    """Return values for an argument of `count` elements: uniform ones, shapes, and those for a reshape or a split."""
    ones = (1,) * count
    totals = [
        *map(math.prod, input_shapes),
        *(extent - count + 1 for shape in input_shapes for extent in shape if extent >= count),
    ]
    candidates = [
        *((value,) * count for value in _TRIAL_VALUES),
        *(shape for shape in known_shapes if len(shape) == count),
        *((total, *ones[1:]) for total in totals if count > 1),
        *((*ones[:index], -1, *ones[index + 1 :]) for index in range(count)),
    ]
    return list(dict.fromkeys(candidates))
