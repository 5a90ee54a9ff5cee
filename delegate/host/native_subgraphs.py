"""Emits native code that reads the host's subgraphs, for an exported library, which has no Python.

The host's C interface does not expose a subgraph's inputs and outputs, so `_find_io_vectors` searches the private C++
object for them, as `nested_subgraphs.py` does. It accepts only vectors that have the lengths the calling node implies.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...graph.tensor import I32, I64, U8
from ...kernels.language import ADDRESS, Pointer, Value
from ...kernels.native_functions import iter_elements, iter_int_array
from . import abi
from .structs import TfLiteCompositeParams, TfLiteContext, TfLiteDelegateParams, TfLiteNode, TfLiteRegistration

_SEARCHED_WORDS = 64
_VECTOR_WORDS = 3
"""A `std::vector` is three pointers: its start, its end and the end of its capacity."""
_MIN_ADDRESS = 4096


class CalledSubgraph(NamedTuple):
    """A subgraph that a node calls. `inputs` and `outputs` point to int32 tensor indices, in the node's order."""

    context: TfLiteContext
    inputs: Pointer
    input_count: Value
    outputs: Pointer
    output_count: Value


def fetch_node(context: TfLiteContext, node_index: Value | int) -> tuple[TfLiteNode, TfLiteRegistration]:
    """Return the node of `context` that has `node_index`, and its registration."""
    node_slot = context.function.alloca(ADDRESS)
    registration_slot = context.function.alloca(ADDRESS)
    context.GetNodeAndRegistration(context, node_index, node_slot, registration_slot)
    return TfLiteNode(node_slot.load_pointer(U8)), TfLiteRegistration(registration_slot.load_pointer(U8))


def iter_nodes(context: TfLiteContext) -> Iterator[tuple[Value, TfLiteNode, TfLiteRegistration]]:
    """Emit a loop over the execution plan of `context`. Yield each node's index, the node and its registration.

    The loop's body must not get the plan of `context` again, since the host then frees the earlier array.
    """
    plan_slot = context.function.alloca(ADDRESS)
    with context.function.if_then(context.GetExecutionPlan(context, plan_slot).equals(abi.OK)):
        for _, node_index in iter_int_array(plan_slot.load_pointer(I32)):
            yield node_index, *fetch_node(context, node_index)


def iter_subsets(context: TfLiteContext, node_indices: Pointer) -> Iterator[TfLiteDelegateParams]:
    """Emit a loop over the partitions that the host would make of the nodes in the int array `node_indices`."""
    function = context.function
    first_slot = function.alloca(ADDRESS)
    count = function.make_variable(0, I32)
    context.PreviewPartitioning(context, node_indices, first_slot, count)
    for _, subset in iter_elements(TfLiteDelegateParams(first_slot.load_pointer(U8)), count[0]):
        yield subset


def iter_called_subgraphs(context: TfLiteContext, node: TfLiteNode, builtin_code: Value) -> Iterator[CalledSubgraph]:
    """Emit a loop over the subgraphs of an IF, WHILE or composite `node`. Each is acquired during its iteration."""
    function = context.function
    options = node.builtin_data
    is_if, is_while, is_composite = (builtin_code.equals(code) for code in (abi.IF, abi.WHILE, abi.COMPOSITE))
    with function.if_then((is_if | is_while | is_composite) & ~options.is_null):
        # The options of IF and WHILE start with their two subgraph indices.
        composite_index = TfLiteCompositeParams(options).get_pointer(TfLiteCompositeParams.subgraph)
        subgraph_indices = is_composite.select(composite_index.address, options.address).as_pointer(I32)
        input_count = node.inputs[0].cast(I64) - is_if.cast(I64)
        one = function.make_constant(1, I64)
        for position in function.for_range(is_composite.select(one, 2)):
            is_condition = is_while & position.equals(0)
            output_count = is_condition.select(one, node.outputs[0].cast(I64))
            subgraph_index = subgraph_indices[position]
            context_slot = function.alloca(ADDRESS)
            with function.if_then(context.AcquireSubgraphContext(context, subgraph_index, context_slot).equals(abi.OK)):
                called_context = TfLiteContext(context_slot.load_pointer(U8))
                vectors = _find_io_vectors(called_context, input_count, output_count)
                with function.if_then(~vectors.is_null):
                    inputs = vectors.load_pointer(I32)
                    outputs = (vectors + _VECTOR_WORDS).load_pointer(I32)
                    yield CalledSubgraph(called_context, inputs, input_count, outputs, output_count)
                context.ReleaseSubgraphContext(context, subgraph_index)


def _find_io_vectors(context: TfLiteContext, input_count: Value, output_count: Value) -> Pointer:
    """Return the first two adjacent `std::vector<int>` of these lengths that follow `context`, or null."""
    function = context.function
    words = (context + 1).pointer.as_words()
    address = function.make_variable(0, ADDRESS)
    for word_index in function.for_range(function.make_constant(_SEARCHED_WORDS, I64)):
        inputs = words + word_index
        is_match = _is_int_vector(inputs, input_count) & _is_int_vector(inputs + _VECTOR_WORDS, output_count)
        with function.if_then(is_match & address[0].equals(0)):
            address[0] = inputs
    return address.load_pointer(U8).as_words()


def _is_int_vector(words: Pointer, length: Value) -> Value:
    start, end, capacity_end = (words[index] for index in range(_VECTOR_WORDS))
    has_storage = length.equals(0) | (start > _MIN_ADDRESS)
    return has_storage & (end - start).equals(length.cast(ADDRESS) * 4) & (end <= capacity_end)
