"""Operators that call other subgraphs, and those that access resource variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...graph.builder import Builder
from ...graph.expression import load
from ...graph.ops.loops import LoopBody
from ...graph.tensor import BOOL, F16, I32, Tensor, UnsupportedError, make_constant, require, require_shape
from ..model import ModelNode, Variable
from ..registry import COPYABLE_TYPES, OPERATORS, NodeContext, lowers, require_type
from ..variables import VariableValues, find_assigned_variables, iter_variable_accesses

_SUBGRAPH_LIMITS = "Subgraphs of supported operators"
_VARIABLE_LIMITS = "Falls back if the variable changes its type or shape"


@lowers(
    "STABLEHLO_COMPOSITE", types=COPYABLE_TYPES, limits="Any composite whose decomposition has only supported operators"
)
def stablehlo_composite(node: NodeContext, *inputs: Tensor) -> Sequence[Tensor]:
    _require_bodies(node, 1)
    return node.inline_body(0, node.builder, inputs, node.variables)


@lowers("IF", types=COPYABLE_TYPES, data_input=None, limits=f"{_SUBGRAPH_LIMITS}, with equal output shapes")
def if_(node: NodeContext, condition: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    """Build two branches in sequence, with opposite conditions, that write the same states."""
    _require_bodies(node, 2)
    builder = node.builder
    predicate = _to_predicate(builder, condition)
    if predicate.data is not None:
        return node.inline_body(0 if predicate.data else 1, builder, inputs, node.variables)
    assigned_variables = find_assigned_variables([node.source])

    def inline_branch(body_index: int, body: LoopBody) -> list[Tensor]:
        variables = node.variables.copy()
        outputs = node.inline_body(body_index, body.builder, inputs, variables)
        return [*outputs, *(variables.read(body.builder, variable) for variable in assigned_variables)]

    then_body = LoopBody(builder)
    then_results = inline_branch(0, then_body)
    for result in then_results:
        then_body.add_uninitialized_state(result)
    states = then_body.finish_branch(predicate, then_results)
    else_body = LoopBody(builder)
    else_results = inline_branch(1, else_body)
    _require_same_signature([else_body.add_state(state) for state in states], else_results, "between the branches")
    results = else_body.finish_branch(builder.add_elementwise(~load(predicate)), else_results)
    return _assign_trailing_results(node, assigned_variables, results)


@lowers("WHILE", types=COPYABLE_TYPES, data_input=None, limits=f"{_SUBGRAPH_LIMITS}, with loop-invariant shapes")
def while_(node: NodeContext, *inputs: Tensor) -> Sequence[Tensor]:
    """Evaluate the condition once before the loop, and again at the end of the body."""
    _require_bodies(node, 2)
    subgraph = node.source.bodies[1]
    assigned_variables = find_assigned_variables([node.source])
    require(
        len(subgraph.outputs) == len(inputs), f"the body must have {len(inputs)} outputs, got {len(subgraph.outputs)}"
    )
    # An input that the body returns unchanged is not loop-carried, so weights among them stay constant.
    carried = [i for i, pair in enumerate(zip(subgraph.inputs, subgraph.outputs)) if pair[0] is not pair[1]]
    for i in carried:
        require(not subgraph.outputs[i].variable, f"the body replaces the resource handle at position {i}")

    def inline_condition(builder: Builder, values: Sequence[Tensor], variables: VariableValues) -> Tensor:
        outputs = node.inline_body(0, builder, values, variables)
        require(len(outputs) == 1, f"the condition must have 1 output, got {len(outputs)}")
        return _to_predicate(builder, outputs[0])

    def merge_with_invariants(carried_values: Sequence[Tensor]) -> list[Tensor]:
        values_by_position = dict(zip(carried, carried_values))
        return [values_by_position.get(position, tensor) for position, tensor in enumerate(inputs)]

    first_condition = inline_condition(node.builder, inputs, node.variables)
    body = LoopBody(node.builder)
    initial_values = [inputs[i] for i in carried]
    initial_values += [node.variables.read(node.builder, variable) for variable in assigned_variables]
    states = [body.add_state(value) for value in initial_values]
    variables = node.variables.copy()
    variables.assigned.update(zip(assigned_variables, states[len(carried) :]))
    outputs = node.inline_body(1, body.builder, merge_with_invariants(states), variables)
    next_states = [outputs[i] for i in carried]
    _require_same_signature(states, next_states, "between iterations")
    next_condition = inline_condition(body.builder, outputs, variables)
    next_states += [variables.assigned[variable] for variable in assigned_variables]
    results = body.finish_while_loop(first_condition, next_condition, next_states)
    return merge_with_invariants(_assign_trailing_results(node, assigned_variables, results))


@lowers("CALL_ONCE", types=(), data_input=None, limits="Must precede every variable access")
def call_once(node: NodeContext) -> Sequence[Tensor]:
    """Add no layers. The host's kernel records whether it has run, so it is called before the program."""
    require(len(node.source.bodies) == 1, "its subgraph cannot be read")
    require(node.variables.is_empty, "a variable is accessed before the initialization subgraph runs")
    return []


@lowers("VAR_HANDLE", types=(), data_input=None)
def var_handle(node: NodeContext) -> Tensor:
    """Return a placeholder. Consumers find the variable through `ModelTensor.variable`."""
    return make_constant(np.zeros((), I32))


@lowers("READ_VARIABLE", types=COPYABLE_TYPES, data_input=None, limits=_VARIABLE_LIMITS)
def read_variable(node: NodeContext, _handle: Tensor) -> Tensor:
    variable = _get_variable(node)
    value = node.variables.read(node.builder, variable)
    require_type(value, *COPYABLE_TYPES, F16)
    for output in node.source.outputs:
        require(
            output.shape in ((), value.shape),
            f"the variable '{variable.name}' of shape {list(value.shape)} is read with shape {list(output.shape)}",
        )
    return value


@lowers("ASSIGN_VARIABLE", types=COPYABLE_TYPES, data_input=1, limits=_VARIABLE_LIMITS)
def assign_variable(node: NodeContext, _handle: Tensor, value: Tensor) -> Sequence[Tensor]:
    node.variables.assign(node.builder, _get_variable(node), value)
    return []


def _get_variable(node: NodeContext) -> Variable:
    access = next(iter_variable_accesses([node.source]), None)
    if access is None:
        raise UnsupportedError("the resource handle is computed at run time")
    return access.variable


def _assign_trailing_results(
    node: NodeContext, variables: Sequence[Variable], results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Assign the last of `results` to `variables`, and return the others."""
    output_count = len(results) - len(variables)
    node.variables.assigned.update(zip(variables, results[output_count:]))
    return results[:output_count]


def _to_predicate(builder: Builder, condition: Tensor) -> Tensor:
    """Return `condition` as a Boolean scalar."""
    require_type(condition, BOOL)
    require_shape(condition.size == 1, f"'{condition.name}' must hold one value, got {condition.size}")
    return builder.reshape(condition, ())


def _require_same_signature(firsts: Sequence[Tensor], seconds: Sequence[Tensor], context: str) -> None:
    """Require that `firsts` and `seconds` agree pairwise in type and shape. `context` completes the message."""
    for first, second in zip(firsts, seconds):
        if not (first.dtype == second.dtype and first.shape == second.shape):
            raise UnsupportedError(
                f"a result differs {context}: {first.dtype}{list(first.shape)} and {second.dtype}{list(second.shape)}"
            )


def _require_bodies(node: NodeContext, count: int) -> None:
    """Require that `node` has `count` subgraphs, with only supported operators and initialized variables.

    A shape mismatch ends a conversion early and may go away after a resize. Checking first keeps it from hiding an
    unsupported operator.
    """
    require(len(node.source.bodies) == count, "its subgraphs cannot be read")
    for nested in _iter_nested_nodes(node.source):
        is_supported = nested.op in OPERATORS and nested.op != "CALL_ONCE"
        require(is_supported, f"its subgraph has {nested.op}, which is not supported")
    for access in iter_variable_accesses([node.source]):
        require(access.variable.is_initialized, f"the variable '{access.variable.name}' has no initial value")


def _iter_nested_nodes(node: ModelNode) -> Iterator[ModelNode]:
    for body in node.bodies:
        for nested in body.nodes:
            yield nested
            yield from _iter_nested_nodes(nested)
