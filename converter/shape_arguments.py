"""Resolves shape arguments: the tensors whose values determine an operator's shapes, such as RESHAPE's second input.

In the graph, a shape argument is the output of ordinary layers that read constants, sizes and possibly small inputs.
Those layers are evaluated on symbolic sizes. They are then dead, unless something else reads them.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..graph.builder import Builder
from ..graph.tensor import (
    I32,
    I64,
    MAX_SHAPE_INPUT_ELEMENTS,
    Shape,
    ShapeMismatchError,
    Tensor,
    UnsupportedError,
    require,
    require_shape,
)
from .scalar_expressions import to_integer_if_exact
from .shape_evaluation import ShapeEvaluator


class ShapeArguments:
    """Resolves the shape arguments of one node, and records which ones its lowering reads."""

    def __init__(
        self, builder: Builder, get_input_values: Callable[[Tensor, bool], Shape | None], is_dry_run: bool
    ) -> None:
        """`get_input_values(tensor, is_count)` returns the values of a graph input, or else its nonzero count.

        In a dry run, which only tests whether nodes are supported, those are unknown and it returns None.
        """
        self._builder = builder
        self._get_input_values = get_input_values
        self._is_dry_run = is_dry_run
        self.value_arguments: list[Tensor] = []
        """The arguments whose values were read."""
        self.count_arguments: list[Tensor] = []
        """The arguments whose count of nonzero elements was read."""
        self.data_dependent_arguments: list[Tensor] = []
        """The arguments that must be computed and read back before the node can be compiled."""
        self.uses_placeholders = False
        """Whether unknown values were replaced with ones, to test whether the node is otherwise supported."""

    def find_graph_inputs(self, tensor: Tensor) -> list[Tensor]:
        """Return the graph inputs whose values `tensor` depends on."""
        if tensor.data is not None:
            return []
        visited = {tensor: None}
        pending = [tensor]
        while pending:
            if layer := self._builder.get_producer(pending.pop()):
                unvisited = dict.fromkeys(operand for operand in layer.inputs if operand not in visited)
                visited.update(unvisited)
                pending += unvisited
        return [source for source in visited if source.data is None and not self._builder.get_producer(source)]

    def evaluate_constant(self, tensor: Tensor) -> Shape:
        """Return the values of `tensor`, which may depend only on constants and shapes."""
        require(not self.find_graph_inputs(tensor), f"'{tensor.name}' is computed at run time, and must be a constant")
        return self._evaluate(tensor)

    def evaluate_dynamic(self, tensor: Tensor) -> Shape:
        """Return the values of `tensor`, which may also depend on the values of small integer inputs."""
        self.value_arguments.append(tensor)
        try:
            return self._evaluate(tensor)
        except UnsupportedError as error:
            if isinstance(error, ShapeMismatchError) or not (self._is_dry_run and _can_be_shape_input(tensor)):
                raise
        return self._defer(tensor, tensor.size)

    def count_nonzero(self, tensor: Tensor) -> int:
        """Return the number of nonzero elements in `tensor`."""
        self.count_arguments.append(tensor)
        values = None if self._is_dry_run else self._get_input_values(tensor, True)
        return (values or self._defer(tensor, 1))[0]

    def _defer(self, tensor: Tensor, value_count: int) -> Shape:
        """Record that `tensor` is data-dependent, and return `value_count` placeholders."""
        self.uses_placeholders = True
        self.data_dependent_arguments.append(tensor)
        return (1,) * value_count

    def _evaluate(self, tensor: Tensor) -> Shape:
        sources = self.find_graph_inputs(tensor)
        unsupported_reason = f"'{tensor.name}' is computed from data at run time"
        require(all(map(_can_be_shape_input, sources)), unsupported_reason)
        source_values = {source: self._get_input_values(source, False) for source in sources}
        self.uses_placeholders |= None in source_values.values()
        inputs = {
            source: np.array(values or [1] * source.size, object).reshape(source.shape)
            for source, values in source_values.items()
        }
        numbers = ShapeEvaluator(self._builder, inputs, unsupported_reason).evaluate_tensor(tensor).ravel().tolist()
        if tensor.dtype.kind == "f":
            numbers = [to_integer_if_exact(number) for number in numbers]
            check = require_shape if sources else require
            check(all(number is not None for number in numbers), f"'{tensor.name}' holds a non-integer value")
        return tuple(numbers)


def _can_be_shape_input(tensor: Tensor) -> bool:
    """Return whether the values of `tensor` can be symbols of a program."""
    return tensor.dtype in (I32, I64) and tensor.size <= MAX_SHAPE_INPUT_ELEMENTS
