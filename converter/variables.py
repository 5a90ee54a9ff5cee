"""Resource variables. The host stores them between runs, and within a run they are ordinary graph values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..graph.builder import Builder
from ..graph.sizes import is_symbolic
from ..graph.tensor import Encoding, Tensor, UnsupportedError, require, require_size
from .model import ModelNode, Variable

READ = "READ_VARIABLE"
ASSIGN = "ASSIGN_VARIABLE"


class VariableResizedError(UnsupportedError):
    """A variable is assigned values of varying shape, but a program's variables have fixed memory."""


class VariableAccess(NamedTuple):
    """A READ_VARIABLE or ASSIGN_VARIABLE node, and its variable."""

    node: ModelNode
    variable: Variable
    is_nested: bool
    """Whether the node is in a nested subgraph, and so may not run."""


def iter_variable_accesses(nodes: Iterable[ModelNode], is_nested: bool = False) -> Iterator[VariableAccess]:
    """Yield the accesses of `nodes` and their subgraphs in order, except those of CALL_ONCE, which precedes a run."""
    for node in nodes:
        if node.op in (READ, ASSIGN) and node.inputs and node.inputs[0] and node.inputs[0].variable:
            yield VariableAccess(node, node.inputs[0].variable, is_nested)
        if node.op != "CALL_ONCE":
            for body in node.bodies:
                yield from iter_variable_accesses(body.nodes, is_nested=True)


def find_read_variables(nodes: Iterable[ModelNode]) -> list[Variable]:
    """Return the variables whose values from before `nodes` may be needed."""
    first_accesses = {access.variable: access for access in reversed(list(iter_variable_accesses(nodes)))}
    return [variable for variable, access in first_accesses.items() if access.is_nested or access.node.op == READ]


def find_assigned_variables(nodes: Iterable[ModelNode]) -> list[Variable]:
    """Return the variables that `nodes` may assign, in order of first assignment."""
    return list(dict.fromkeys(access.variable for access in iter_variable_accesses(nodes) if access.node.op == ASSIGN))


def describe_variables(nodes: list[ModelNode]) -> None:
    """Fill in the type, shape and initialization of each `Variable` that a subgraph's `nodes` access."""
    initial_shapes = {}
    initializers = (body for node in nodes if node.op == "CALL_ONCE" for body in node.bodies)
    for body in initializers:
        for node, variable, is_nested in iter_variable_accesses(body.nodes):
            if node.op == ASSIGN and not is_nested and len(node.inputs) == 2 and (value := node.inputs[1]):
                variable.is_initialized = True
                initial_shapes[variable] = value.shape if value.read else None
    # The order is reversed so that the first read of each variable decides.
    for node, variable, _ in reversed(list(iter_variable_accesses(nodes))):
        if node.op == READ and node.outputs:
            output = node.outputs[0]
            variable.dtype = output.dtype
            variable.is_shape_declared = bool(output.shape)
            variable.shape = output.shape or initial_shapes.get(variable)


class VariableValues:
    """The value of each resource variable at one point of a graph."""

    def __init__(self) -> None:
        self._inputs: dict[Variable, Tensor] = {}
        self.assigned: dict[Variable, Tensor] = {}

    @property
    def is_empty(self) -> bool:
        """Whether no variable has been read or assigned yet."""
        return not self._inputs and not self.assigned

    def copy(self) -> VariableValues:
        """Return the values for a nested subgraph, which shares the graph inputs but has its own assignments."""
        nested = VariableValues()
        nested._inputs = self._inputs
        nested.assigned = dict(self.assigned)
        return nested

    def get_input(self, variable: Variable) -> Tensor:
        """Return the flat graph input that holds `variable` at the start of a run."""
        name, shape = variable.name, variable.shape
        if variable.dtype is None or shape is None:
            raise UnsupportedError(f"the type and shape of the variable '{name}' are not known")
        require(min(shape, default=0) >= 0, f"the variable '{name}' has invalid shape {list(shape)}")
        require_size(shape)
        return self._inputs.setdefault(variable, Tensor((math.prod(shape),), Encoding(variable.dtype), name=name))

    def read(self, builder: Builder, variable: Variable) -> Tensor:
        """Return the current value of `variable`."""
        return self.assigned.get(variable) or builder.reshape(self.get_input(variable), variable.shape or ())

    def assign(self, builder: Builder, variable: Variable, value: Tensor) -> None:
        """Make `value` the current value of `variable`, whose type and shape must not change."""
        if variable.shape is None:
            if is_symbolic(*value.shape):
                raise VariableResizedError(f"the shape of the variable '{variable.name}' varies")
        elif not (value.shape == variable.shape and value.dtype == variable.dtype):
            raise UnsupportedError(
                f"the assignment changes the type or shape of the variable '{variable.name}', "
                f"from {variable.dtype}{list(variable.shape)} to {value.dtype}{list(value.shape)}"
            )
        self.assigned[variable] = builder.reshape(value, tuple(map(int, value.shape)), Encoding(value.dtype))
