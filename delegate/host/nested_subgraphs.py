"""Reads the subgraphs that nodes call: composite decompositions, branches, loop bodies and initializers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ...runtime.process.libc import get_address, libc
from . import abi
from .abi import ffi, read_ints
from .io_vectors import IO_VECTOR_LOCATOR

MAX_NESTING_DEPTH = 8
_CALLING_OPERATORS = (abi.COMPOSITE, abi.IF, abi.WHILE, abi.CALL_ONCE)


class NodeStructs(NamedTuple):
    """Copies of the host's `Node` and `Registration` for one node."""

    node_index: int
    node: Any
    registration: Any


class NestedSubgraph(NamedTuple):
    """A subgraph as the model file defines it, regardless of the nodes that delegates have claimed since."""

    context: Any
    subgraph_index: int
    structs: list[NodeStructs]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    bodies: dict[int, tuple[NestedSubgraph, ...]]
    """The subgraphs that its own nodes call, by node index."""


class _Call(NamedTuple):
    """A subgraph that a node calls, and how many inputs and outputs it must have."""

    subgraph_index: int
    input_count: int
    output_count: int


class SubgraphUsage:
    """How the claimed nodes of one interpreter use its nested subgraphs, which the host passes to a delegate later."""

    def __init__(self) -> None:
        self.inlined: dict[int, int | None] = {}
        """By context address, the subgraph index of each inlined body, or None if a node of the host also runs it."""
        self.called: set[int] = set()
        """The context addresses of the subgraphs that claimed nodes run when they fall back."""


class SubgraphUsageRegistry:
    """Weak references to the `SubgraphUsage` of each interpreter. The interpreter's partitions keep it alive."""

    def __init__(self) -> None:
        self._usages: WeakValueDictionary[int, SubgraphUsage] = WeakValueDictionary()

    def find(self, interpreter_address: int) -> SubgraphUsage | None:
        return self._usages.get(interpreter_address)

    def get_or_create(self, interpreter_address: int) -> SubgraphUsage:
        return self._usages.setdefault(interpreter_address, SubgraphUsage())


SUBGRAPH_USAGES = SubgraphUsageRegistry()


def iter_nested_subgraphs(subgraphs: Iterable[NestedSubgraph]) -> Iterator[NestedSubgraph]:
    """Yield each of `subgraphs`, followed by all that it calls directly or indirectly."""
    for subgraph in subgraphs:
        yield subgraph
        for callees in subgraph.bodies.values():
            yield from iter_nested_subgraphs(callees)


def read_variable_name(node: Any) -> str:
    """Return the name of the variable of the VAR_HANDLE `node`, which is unique since it includes the container."""
    options = ffi.cast("Handle *", node.builtin_data)
    if not options:
        return ""
    container, name = (
        ffi.string(pointer).decode(errors="backslashreplace") if pointer else ""
        for pointer in (options.container, options.name)
    )
    return f"{container}\0{name}" if container else name


def copy_node(context: Any, index: int) -> NodeStructs:
    """Return shallow copies of the structs of node `index`, which the host moves when it adds nodes."""
    node, registration = abi.get_node_and_registration(context, index)
    return NodeStructs(index, ffi.new("Node *", node[0])[0], ffi.new("Registration *", registration[0])[0])


@contextmanager
def acquire_subgraph(context: Any, subgraph_index: int) -> Iterator[Any]:
    """Yield the context of subgraph `subgraph_index` of the same interpreter. Its nodes are readable in the block."""
    subgraph_context = ffi.new("Context **")
    if (status := context.AcquireSubgraphContext(context, subgraph_index, subgraph_context)) != abi.OK:
        raise RuntimeError(f"AcquireSubgraphContext failed for subgraph {subgraph_index} with status {status}")
    try:
        yield subgraph_context[0]
    finally:
        context.ReleaseSubgraphContext(context, subgraph_index)


def has_subgraph(context: Any, subgraph_index: int) -> bool:
    """Return whether the interpreter of `context` has a subgraph `subgraph_index`.

    The host can only report an error for a missing one, and would add that to the program's next exception. So its
    reporter is temporarily replaced with a function that ignores its arguments.
    """
    reporter, context.ReportError = context.ReportError, ffi.cast("void *", get_address(libc.sched_yield))
    try:
        with acquire_subgraph(context, subgraph_index):
            return True
    except RuntimeError:
        return False
    finally:
        context.ReportError = reporter


def read_nested_subgraphs(
    context: Any, structs: Iterable[NodeStructs], call_stack: tuple[int, ...]
) -> dict[int, tuple[NestedSubgraph, ...]]:
    """Return the subgraphs that each node in `structs` calls, by node index. A node is omitted if any is unreadable.

    `call_stack` has the indices of the subgraph of `context` and of its callers.
    """
    if len(call_stack) > MAX_NESTING_DEPTH:
        return {}
    callees_by_node = {}
    for index, node, registration in structs:
        if registration.builtin_code in _CALLING_OPERATORS and node.builtin_data:
            callees = [_read_callee(context, call, call_stack) for call in _list_calls(node, registration.builtin_code)]
            if all(callees):
                callees_by_node[index] = tuple(filter(None, callees))
    return callees_by_node


def _list_calls(node: Any, builtin_code: int) -> list[_Call]:
    indices = ffi.cast("int *", node.builtin_data)
    input_count, output_count = node.inputs.size, node.outputs.size
    if builtin_code == abi.WHILE:
        return [_Call(indices[0], input_count, 1), _Call(indices[1], input_count, output_count)]
    if builtin_code == abi.IF:
        return [_Call(index, input_count - 1, output_count) for index in indices[0:2]]
    if builtin_code == abi.COMPOSITE:
        return [_Call(ffi.cast("Composite *", node.builtin_data).subgraph, input_count, output_count)]
    return [_Call(indices[0], input_count, output_count)]


def _read_callee(caller_context: Any, call: _Call, call_stack: tuple[int, ...]) -> NestedSubgraph | None:
    """Read the subgraph of `call`. Return None if the call is recursive, or the inputs and outputs are not found."""
    if call.subgraph_index <= 0 or call.subgraph_index in call_stack:
        return None
    with acquire_subgraph(caller_context, call.subgraph_index) as context:
        structs = []
        # Delegates append their nodes after those of the file, which keep their indices.
        for index in range(max(abi.get_execution_plan(context), default=-1) + 1):
            node_structs = copy_node(context, index)
            if node_structs.registration.builtin_code == abi.DELEGATE:
                break
            structs.append(node_structs)
        produced_tensors = {index for _, node, _ in structs for index in read_ints(node.outputs) if index >= 0}
        io_tensors = IO_VECTOR_LOCATOR.find_io(context, call.input_count, call.output_count, produced_tensors)
        if not io_tensors:
            return None
        callees = read_nested_subgraphs(context, structs, (*call_stack, call.subgraph_index))
        return NestedSubgraph(context, call.subgraph_index, structs, *io_tensors, callees)
