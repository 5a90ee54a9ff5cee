"""Builds a graph layer by layer, with shape inference and constant folding."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .evaluate import evaluate, is_constant
from .expression import Expr, cast, load, load_result, make_literal
from .folding import fold_layer
from .graph import Graph
from .layers import Combine, Computation, CumulativeSum, Elementwise, InsertSlices, Layer, Reduce, Reshape, Strided
from .ops.quantized import encode_real, load_real
from .sizes import is_known_equal, is_symbolic
from .tensor import (
    I32,
    U8,
    DType,
    Encoding,
    Shape,
    ShapeMismatchError,
    Tensor,
    make_constant,
    require,
    require_shape,
    require_size,
    require_storable,
)

Memoized = TypeVar("Memoized")


class Transposition(NamedTuple):
    """Describes a tensor that equals `numpy.transpose(source, order)`."""

    source: Tensor
    order: tuple[int, ...]


class Builder:
    """Collects the layers of a graph. Each method that adds layers returns the output tensor.

    Elementwise operations, slices, pads and concatenations are hoisted above reshapes and transpositions, so that they
    can fuse with their producers. Models converted from channels-first frameworks wrap each convolution in a pair of
    transpositions, which then become adjacent and cancel.
    """

    def __init__(self, outer: Builder | None = None) -> None:
        """Start an empty graph. For a loop body, `outer` is the builder of the enclosing graph."""
        self._outer = outer
        self.name: str = outer.name if outer else ""
        """The name for the output tensors of the layers that are added from now on."""
        self._producers: dict[Tensor, Layer] = {}
        self._sequence_numbers: dict[Tensor, int] = {}
        self._checks: dict[Tensor, str] = {}
        self._memoized: dict[Hashable, Any] = {}

    @property
    def layers(self) -> list[Layer]:
        return list(self._producers.values())

    def add(self, layer: Layer) -> Tensor:
        """Validate and add `layer`. Return its output, or a new constant tensor if the layer can be folded."""
        output = layer.output
        # Every extent is compared, to record guards from which the compiler knows which tensors are empty.
        are_positive = [extent > 0 for extent in output.shape]
        if all(are_positive) and not isinstance(layer, Strided):
            require_storable(output.shape)
        if isinstance(layer, Computation | Reshape):
            dtype = layer.expression.dtype if isinstance(layer, Computation) else layer.input.dtype
            require(dtype == output.dtype, f"the output is {output.dtype}, not {dtype}")
        if (values := fold_layer(layer)) is not None:
            return Tensor(output.shape, output.encoding, values)
        output.name = output.name or self.name
        self.register(layer)
        return output

    def register(self, layer: Layer) -> None:
        """Record `layer` as the producer of its output, without validation or constant folding."""
        self._producers[layer.output] = layer
        self._sequence_numbers[layer.output] = len(self._sequence_numbers) + 1

    def get_producer(self, tensor: Tensor) -> Layer | None:
        """Return the layer that computes `tensor` in this graph or an enclosing one."""
        if tensor in self._producers:
            return self._producers[tensor]
        return self._outer.get_producer(tensor) if self._outer else None

    def memoize(self, key: Hashable, build: Callable[[], Memoized]) -> Memoized:
        """Return the result of `build`, which is called only for the first request with this `key`."""
        if key not in self._memoized:
            self._memoized[key] = build()
        value: Memoized = self._memoized[key]
        return value

    def add_check(self, failure: Expr, message: str) -> None:
        """Make a run fail with `message` if `failure` is true at any position.

        Other layers may still run after the failure, so they must be memory-safe for the invalid values.
        """
        rank = len(infer_shape(failure))
        flag = self.reduce("maximum", cast(failure, U8), range(rank), keep_axes=False)
        require_shape(flag.data is None or not flag.data, message)
        if flag.data is None:
            self._checks[flag] = message

    def take_checks(self) -> dict[Tensor, str]:
        """Remove and return the checks that were added since the last call, as messages by error flag."""
        checks, self._checks = self._checks, {}
        return checks

    def add_checks(self, checks: dict[Tensor, str]) -> None:
        self._checks.update(checks)

    def finish(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], checks: dict[Tensor, str] | None = None
    ) -> Graph:
        """Return the graph that computes `outputs`, `checks` and the pending checks from `inputs`.

        An output that is an input, a constant or a repeat of another output is replaced by a copy.
        """
        checks = {**(checks or {}), **self.take_checks()}
        layers = dict(self._producers)
        distinct_outputs: dict[Tensor, None] = {}
        for tensor in (*outputs, *checks):
            if tensor in distinct_outputs or tensor not in layers:
                copy = Reshape(Tensor(tensor.shape, tensor.encoding, name=tensor.name), tensor)
                layers[copy.output] = copy
                tensor = copy.output
            distinct_outputs[tensor] = None
        graph = Graph(tuple(inputs), tuple(distinct_outputs), errors=tuple(checks.values()))
        return graph.with_layers(layers.values())

    def add_elementwise(self, expression: Expr, encoding: Encoding | None = None, shape: Shape | None = None) -> Tensor:
        """Evaluate `expression` over `shape`, which defaults to the broadcast shape of the loaded tensors."""
        encoding = encoding or Encoding(expression.dtype)
        if shape is None:
            shape = infer_shape(expression)
        if expression.op == "load" and is_known_equal(expression.tensors[0].shape, shape):
            return self.reshape(expression.tensors[0], shape, encoding)
        if any(node.op in ("take", "lookup") for node in expression.nodes):
            return self.add(Elementwise(Tensor(shape, encoding), expression))
        hoisted = self._hoist_above_reshape(expression, encoding, shape)
        return hoisted or self._hoist_above_transposition(expression, encoding, shape)

    def precompute(self, expression: Expr) -> Expr:
        """Return a load of the values of `expression`: a constant if possible, otherwise computed once per run."""
        if is_constant(expression):
            return load(make_constant(evaluate(expression)))
        return load(self.add_elementwise(expression))

    def build_index(self, shape: Shape, axis: int, dtype: DType = I32) -> Expr:
        """Return an expression for the index along `axis` of `shape`."""
        require_size(shape)
        extents = (shape[axis], *[1] * (len(shape) - 1 - axis))
        if not is_symbolic(shape[axis]):
            return load(make_constant(np.arange(shape[axis], dtype=dtype).reshape(extents)))
        ones = self.add_elementwise(make_literal(1, dtype), shape=extents)
        return load(self.add(CumulativeSum(Tensor(extents, ones.encoding), ones, 0, exclusive=True, reverse=False)))

    def convert(self, tensor: Tensor, encoding: Encoding) -> Tensor:
        """Return a tensor that stores the real values of `tensor` in `encoding`."""
        if tensor.encoding == encoding:
            return tensor
        return self.add_elementwise(encode_real(load_real(tensor), encoding), encoding)

    def reduce(
        self,
        combine: Combine,
        term: Expr,
        axes: Sequence[int],
        expression: Expr | None = None,
        encoding: Encoding | None = None,
        keep_axes: bool = True,
    ) -> Tensor:
        """Reduce `term` along `axes` with `combine`, then apply the epilogue `expression`."""
        shape = infer_shape(term)
        expression = expression or load_result(term.dtype)
        axes = tuple(sorted({normalize_axis(axis, len(shape)) for axis in axes}))
        output_shape = tuple(
            1 if axis in axes else extent for axis, extent in enumerate(shape) if keep_axes or axis not in axes
        )
        output = Tensor(output_shape, encoding or Encoding(expression.dtype))
        return self.add(Reduce(output, expression, combine, term, shape, axes))

    def reshape(self, tensor: Tensor, shape: Sequence[int], encoding: Encoding | None = None) -> Tensor:
        """Reshape `tensor`. One extent of `shape` may be -1. A new `encoding` reinterprets the stored values."""
        shape = _resolve_shape(shape, tensor)
        encoding = encoding or tensor.encoding
        tensor = self._strip_reshape(tensor)
        if encoding == tensor.encoding:
            if is_known_equal(shape, tensor.shape):
                return tensor
            transposition = self.get_transposition(tensor)
            if transposition and (order := _find_order_after_reshape(transposition, shape)):
                untransposed = self.reshape(transposition.source, [shape[axis] for axis in np.argsort(order)])
                return self.transpose(untransposed, order)
        return self.add(Reshape(Tensor(shape, encoding), tensor))

    def add_strided(
        self, tensor: Tensor, shape: Shape, axis_steps: Sequence[tuple[int, int]], origin: Shape | None = None
    ) -> Tensor:
        """Add a `Strided` view of `tensor`. The default `origin` is its first element."""
        output = Tensor(shape, tensor.encoding)
        return self.add(Strided(output, tensor, origin or (0,) * tensor.rank, tuple(axis_steps)))

    def slice(
        self, tensor: Tensor, origin: Sequence[int], shape: Sequence[int], steps: Sequence[int] | None = None
    ) -> Tensor:
        """Select `shape` elements of `tensor`, starting at `origin` and `steps` apart."""
        steps = steps or [1] * tensor.rank
        for start, count, step, extent in zip(origin, shape, steps, tensor.shape):
            is_inside = count == 0 or (count > 0 and 0 <= start < extent and 0 <= start + (count - 1) * step < extent)
            require_shape(
                is_inside, f"a slice of shape {list(shape)} at {list(origin)} does not lie in {list(tensor.shape)}"
            )
        if is_known_equal(tuple(shape), tensor.shape) and set(steps) <= {1}:
            return tensor
        transposition = self.get_transposition(tensor)
        if transposition and transposition.order[-1] != tensor.rank - 1:
            # Slicing before the transposition lets consumers read along the contiguous axis.
            source, order = transposition
            origin, shape, steps = (
                [values[order.index(axis)] for axis in range(tensor.rank)] for values in (origin, shape, steps)
            )
            return self.transpose(self.slice(source, origin, shape, steps), order)
        return self.add_strided(tensor, tuple(shape), list(enumerate(steps)), tuple(origin))

    def slice_along(self, tensor: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """Select `count` elements along `axis` of `tensor`, starting at `start` and `step` apart."""
        axis = normalize_axis(axis, tensor.rank)
        origin = replace_item((0,) * tensor.rank, axis, start)
        steps = replace_item((1,) * tensor.rank, axis, step)
        return self.slice(tensor, origin, replace_item(tensor.shape, axis, count), steps)

    def split(self, tensor: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
        """Split `tensor` along `axis` into consecutive slices with these `lengths`."""
        extent = tensor.shape[normalize_axis(axis, tensor.rank)]
        is_valid = lengths and sum(lengths) == extent and are_non_negative(lengths)
        require_shape(is_valid, f"{extent} elements of '{tensor.name}' do not split into {list(lengths)}")
        starts = accumulate(lengths, initial=0)
        return [self.slice_along(tensor, axis, start, length) for start, length in zip(starts, lengths)]

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """Permute the axes of `tensor` as `numpy.transpose` does. Consecutive transpositions are merged."""
        axes = [normalize_axis(axis, tensor.rank) for axis in order]
        require_shape(sorted(axes) == list(range(tensor.rank)), f"{list(order)} is not an order of {tensor.rank} axes")
        shape = tuple(tensor.shape[axis] for axis in axes)
        if transposition := self.get_transposition(tensor):
            return self.transpose(transposition.source, [transposition.order[axis] for axis in axes])
        non_unit_axes = [axis for axis in axes if not is_known_equal(tensor.shape[axis], 1)]
        if non_unit_axes == sorted(non_unit_axes):
            return self.reshape(tensor, shape)
        return self.add_strided(tensor, shape, [(axis, 1) for axis in axes])

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        """Concatenate the stored values of `tensors` along `axis`. The output has the first tensor's encoding."""
        first = tensors[0]
        axis = normalize_axis(axis, first.rank)
        other_extents = replace_item(first.shape, axis)
        is_valid = all(
            tensor.rank == first.rank and replace_item(tensor.shape, axis) == other_extents for tensor in tensors
        )
        require_shape(is_valid, f"shapes {[list(tensor.shape) for tensor in tensors]} differ outside axis {axis}")
        if len(tensors) == 1:
            return first
        if order := self._find_common_order(tensors):
            sources = [self._transpose_back(tensor, order) for tensor in tensors]
            return self.transpose(self.concatenate(sources, order[axis]), order)
        *starts, total = accumulate((tensor.shape[axis] for tensor in tensors), initial=0)
        origins = tuple(replace_item((0,) * first.rank, axis, start) for start in starts)
        output = Tensor(replace_item(first.shape, axis, total), first.encoding)
        return self.add(InsertSlices(output, tuple(tensors), origins, (1,) * first.rank))

    def pad(self, tensor: Tensor, padding: Sequence[Sequence[int]], fill: Expr | float | None = None) -> Tensor:
        """Add (before, after) elements to each axis of `tensor`, with the stored value `fill` or the zero point."""
        shape = compute_padded_shape(tensor.shape, padding)
        if is_known_equal(shape, tensor.shape):
            return tensor
        if order := self._find_common_order([tensor]):
            source_padding = [padding[order.index(axis)] for axis in range(tensor.rank)]
            return self.transpose(self.pad(self._transpose_back(tensor, order), source_padding, fill), order)
        origin = tuple(before for before, _ in padding)
        if isinstance(fill, Expr):
            value = fill
        else:
            value = make_literal(tensor.encoding.zero_point if fill is None else fill, tensor.dtype)
        layer = InsertSlices(Tensor(shape, tensor.encoding), (tensor,), (origin,), (1,) * tensor.rank, value)
        return self.memoize((tensor, shape, origin, fill), lambda: self.add(layer))

    def get_transposition(self, tensor: Tensor) -> Transposition | None:
        """Return the transposition that produces `tensor`, or None if its producer is anything else."""
        producer = self._producers.get(tensor)
        if isinstance(producer, Strided) and (order := producer.permutation):
            return Transposition(producer.input, order)
        return None

    def _strip_reshape(self, tensor: Tensor) -> Tensor:
        """Return the input of the `Reshape` that produces `tensor`, or `tensor` if there is none."""
        producer = self._producers.get(tensor)
        return producer.input if isinstance(producer, Reshape) else tensor

    def _find_common_order(self, tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
        """Return the axis order if all non-constant `tensors` are produced by transpositions with the same one."""
        orders = {}
        for tensor in tensors:
            if tensor.data is None:
                transposition = self.get_transposition(tensor)
                orders[tensor] = transposition.order if transposition else None
        order = next(filter(None, orders.values()), None)
        if order is None:
            return None

        def has_order(tensor: Tensor) -> bool:
            if orders[tensor] or not isinstance(self._producers.get(tensor), Reshape):
                return orders[tensor] == order
            # A transposition that moves only axes of length 1 has been built as a reshape.
            non_unit_axes = [axis for axis, extent in zip(order, tensor.shape) if not is_known_equal(extent, 1)]
            return tensor.rank == len(order) and non_unit_axes == sorted(non_unit_axes)

        return order if all(map(has_order, orders)) else None

    def _transpose_back(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """Apply the inverse of the transposition `order` to `tensor`, after adding any missing leading axes."""
        if tensor.rank != len(order):
            tensor = self.reshape(tensor, _extend_rank(tensor.shape, len(order)))
        return self.transpose(tensor, np.argsort(order).tolist())

    def _hoist_above_transposition(self, expression: Expr, encoding: Encoding, shape: Shape) -> Tensor:
        """Add an elementwise layer, before the transposition that its full-size operands share if there is one."""
        operands = [tensor for tensor in expression.tensors if is_known_equal(tensor.shape, shape)]
        if order := self._find_common_order(operands):
            loads = {tensor: load(self._transpose_back(tensor, order)) for tensor in expression.tensors}
            return self.transpose(self.add_elementwise(expression.substitute_loads(loads), encoding), order)
        return self.add(Elementwise(Tensor(shape, encoding), expression))

    def _hoist_above_reshape(self, expression: Expr, encoding: Encoding, shape: Shape) -> Tensor | None:
        """Add an elementwise layer before an operand's reshape or added leading axes. Return None if impossible."""
        operands = [
            tensor for tensor in expression.tensors if is_known_equal(_extend_rank(tensor.shape, len(shape)), shape)
        ]
        if not operands:
            return None
        # The layer can only fuse with the operand that is computed last.
        latest = max(operands, key=lambda tensor: self._sequence_numbers.get(self._strip_reshape(tensor), 0))
        source = self._strip_reshape(latest)
        if source not in self._producers or (source is latest and source.rank >= len(shape)):
            return None
        operand_shapes = {}
        for tensor in expression.tensors:
            operand_shape = _find_equivalent_broadcast(tensor.shape, shape, source.shape)
            if operand_shape is None:
                return None
            operand_shapes[tensor] = operand_shape
        loads = {tensor: self._load_reshaped(tensor, new_shape) for tensor, new_shape in operand_shapes.items()}
        hoisted = self._hoist_above_transposition(expression.substitute_loads(loads), encoding, source.shape)
        return self.reshape(hoisted, shape)

    def _load_reshaped(self, tensor: Tensor, shape: Shape) -> Expr:
        """Load the stored values of `tensor` in `shape`. The loaded tensor may have another quantization."""
        source = self._strip_reshape(tensor)
        return load(source if is_known_equal(source.shape, shape) else self.reshape(tensor, shape))


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index. A negative `axis` counts from the end."""
    require_shape(-rank <= axis < rank, f"axis {axis} does not exist at rank {rank}")
    return axis % rank


def are_non_negative(numbers: Iterable[int]) -> bool:
    """Return whether all `numbers` are at least 0. Unlike `min`, this records no guard between two sizes."""
    return all(number >= 0 for number in numbers)


def replace_item(items: Sequence[int], index: int, *replacements: int) -> Shape:
    """Return `items` with the item at `index` replaced by any number of `replacements`."""
    return (*items[:index], *replacements, *items[index + 1 :])


def compute_padded_shape(shape: Shape, padding: Sequence[Sequence[int]]) -> Shape:
    """Validate `padding`, which has a (before, after) pair for each axis, and return `shape` with it added."""
    require_shape(len(padding) == len(shape), f"{len(padding)} paddings are given for {len(shape)} axes")
    require(all(map(are_non_negative, padding)), "padding cannot be negative")
    return tuple(extent + sum(pair) for extent, pair in zip(shape, padding))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to, by numpy's rules. A static extent is preferred to a symbolic one."""
    rank = max(map(len, shapes), default=0)
    common_shape = []
    for extents in zip(*(_extend_rank(shape, rank) for shape in shapes)):
        non_unit_extents = [extent for extent in extents if not is_known_equal(extent, 1)]
        common, *others = sorted(non_unit_extents, key=is_symbolic) or [1]
        for other in others:
            if common != other and other != 1:
                if common != 1:
                    listed = " and ".join(str(list(shape)) for shape in shapes)
                    raise ShapeMismatchError(f"shapes {listed} do not broadcast")
                common = other
        common_shape.append(common)
    return tuple(common_shape)


def infer_shape(expression: Expr) -> Shape:
    """Return the broadcast shape of the tensors that `expression` loads."""
    return broadcast_shapes(*(node.tensors[0].shape for node in expression.nodes if node.op == "load"))


def _extend_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _find_order_after_reshape(transposition: Transposition, shape: Shape) -> list[int] | None:
    """Return the axis order with which `transposition` and a following reshape to `shape` can be swapped.

    That is possible if the reshape only splits axes, or merges axes that the transposition keeps adjacent.
    """
    source, order = transposition
    if is_symbolic(*source.shape, *shape) or not source.size:
        return None
    # Source axes that stay adjacent form a group, which is described by its last axis and its element count.
    last_axes: list[int] = []
    element_counts: list[int] = []
    for axis in order:
        if source.shape[axis] == 1:
            continue
        if last_axes and last_axes[-1] < axis and math.prod(source.shape[last_axes[-1] + 1 : axis]) == 1:
            last_axes[-1] = axis
            element_counts[-1] *= source.shape[axis]
        else:
            last_axes.append(axis)
            element_counts.append(source.shape[axis])
    source_axes = []
    group = 0
    for extent in shape:
        while extent > 1 and element_counts[group] == 1:
            group += 1
        if element_counts[group] % extent:
            return None
        element_counts[group] //= extent
        source_axes.append(last_axes[group] if extent > 1 else -1)
    return np.argsort(np.argsort(source_axes, kind="stable")).tolist()


def _resolve_shape(shape: Sequence[int], tensor: Tensor) -> Shape:
    """Validate `shape` as a new shape for `tensor`, and return it with an extent of -1 inferred."""
    known_size = math.prod(extent for extent in shape if extent != -1)
    resolved = tuple(tensor.size // max(known_size, 1) if extent == -1 else extent for extent in shape)
    is_valid = math.prod(resolved) == tensor.size and are_non_negative(resolved) and list(shape).count(-1) <= 1
    require_shape(is_valid, f"shape {list(tensor.shape)} cannot be reshaped to {list(shape)}")
    return resolved


def _find_equivalent_broadcast(operand_shape: Shape, old_shape: Shape, new_shape: Shape) -> Shape | None:
    """Return the shape in which an operand that broadcasts to `old_shape` gives the same values over `new_shape`.

    Return None unless the operand is a scalar, or spans exactly a prefix or a suffix of the axes of both shapes.
    """
    operand_shape = _extend_rank(operand_shape, len(old_shape))
    size = math.prod(operand_shape)
    if is_known_equal(operand_shape, old_shape):
        return new_shape
    if is_known_equal(size, 1):
        return ()
    for old_split in range(len(old_shape)):
        is_suffix = is_known_equal(operand_shape, (1,) * old_split + old_shape[old_split:])
        is_prefix = is_known_equal(operand_shape, old_shape[:old_split] + (1,) * (len(old_shape) - old_split))
        for new_split in range(len(new_shape)):
            if is_suffix and is_known_equal(math.prod(new_shape[new_split:]), size):
                return new_shape[new_split:]
            if is_prefix and is_known_equal(math.prod(new_shape[:new_split]), size):
                return new_shape[:new_split] + (1,) * (len(new_shape) - new_split)
    return None
