"""Loop-invariant code motion. A backend applies it after legalizing a body, which adds layers that prepare operands."""

from __future__ import annotations

from dataclasses import replace

from ...graph.builder import Builder
from ...graph.control_flow import Loop, LoopResult
from ...graph.graph import Graph
from ...graph.layers import Layer, Rearrangement, Reshape
from ...graph.ops.loops import create_loop
from ...graph.tensor import Tensor


def hoist_loop_invariants(outer: Builder, loop: Loop) -> Loop:
    """Move the loop-invariant layers in the body of `loop` to `outer`, and return the loop without them.

    The hoisted layers run only if the loop has an iteration. A branch is returned with all its layers.
    """
    body = replace(loop.body, inputs=loop.body.inputs[: len(loop.initial) + len(loop.sequences)])
    if loop.kind != "if":
        body = _hoist_from_body(outer, body, loop.initial[0] if loop.kind == "while" else None)
    return replace(create_loop(loop.kind, loop.iteration_count, loop.initial, loop.sequences, body), output=loop.output)


def _hoist_from_body(outer: Builder, body: Graph, condition: Tensor | None) -> Graph:
    """Return `body` without the layers that were moved to `outer`. `condition` is None for a counted loop."""
    always_runs = condition is None or (condition.data is not None and bool(condition.data))
    varying = set(body.inputs)
    remaining = []
    conditional: dict[Tensor, Layer] = {}
    for layer in body.layers:
        if isinstance(layer, Loop) or layer.output in body.outputs or not varying.isdisjoint(layer.inputs):
            varying.add(layer.output)
            remaining.append(layer)
        elif always_runs or (isinstance(layer, Rearrangement) and layer.input not in conditional):
            outer.register(layer)
        else:
            conditional[layer.output] = layer
    if condition and conditional:
        results = dict.fromkeys(tensor for layer in remaining for tensor in layer.inputs if tensor in conditional)
        _add_branch(outer, condition, replace(body, outputs=tuple(results), layers=tuple(conditional.values())))
    return replace(body, layers=tuple(remaining))


def _add_branch(outer: Builder, condition: Tensor, graph: Graph) -> None:
    """Add a branch that runs the layers of `graph` if `condition` holds. Its outputs become tensors of `outer`."""
    results = graph.outputs
    states = tuple(Tensor(tensor.shape, tensor.encoding, name=tensor.name) for tensor in (condition, *results))
    copy = Reshape(Tensor(condition.shape, condition.encoding), states[0])
    body = replace(graph, inputs=states, outputs=(copy.output, *results), layers=(copy, *graph.layers))
    branch = outer.add(create_loop("if", 1, (condition, *[None] * len(results)), (), body))
    for index, result in enumerate(results, 1):
        outer.add(LoopResult(result, branch, index))
