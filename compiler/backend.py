"""The backend protocol, which the graph API and the delegate share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # A warm start imports this module, and needs none of these.
    from ..graph.graph import Graph
    from ..graph.layers import Layer
    from ..runtime.handles import TensorHandle
    from ..runtime.memory import MemoryPool
    from ..runtime.threads import ThreadPool
    from .nodes import GraphNode, GraphTensor, Hints

Workload = Callable[[], None]
"""Calling a workload reads its input handles and writes its output handles, which have memory only while it runs."""


class Resources(NamedTuple):
    """The memory, cache and threads that a network's workloads share. Two workloads never run at the same time."""

    scratch: MemoryPool
    memory_plan: str
    cache_directory: Path | None
    thread_pools: dict[int, ThreadPool]
    """The pools that have been started, by thread count."""


class Backend:
    """A device or library that runs layers.

    A subclass has a `name`, and works at one of two levels. For whole nodes, it overrides `validate` and `configure`.
    For the device-neutral layer graph, it overrides `validate_layer`, `compile` and optionally `legalize`; that one
    implementation then serves every graph API layer and every TensorFlow Lite operator that converts to such layers.
    """

    name = ""
    fuses = False
    """Whether `configure` receives a run of consecutive nodes with the same hints, rather than one node."""

    def is_available(self) -> bool:
        """Return whether the backend can run on this machine."""
        return True

    def validate(self, node: GraphNode) -> str:
        """Return the reason that the backend cannot run the valid `node`, or an empty string if it can."""
        for layer in node.build_graph().layers:
            if reason := self.validate_layer(layer):
                return reason
        return ""

    def validate_layer(self, layer: Layer) -> str:
        """Return the reason that the backend cannot run `layer` of the layer graph, or an empty string if it can."""
        raise NotImplementedError(f"backend {self.name!r} must override validate or validate_layer")

    def configure(
        self,
        nodes: Sequence[GraphNode],
        inputs: Mapping[GraphTensor, TensorHandle],
        outputs: Mapping[GraphTensor, TensorHandle],
        resources: Resources,
    ) -> Workload:
        """Return a workload that runs `nodes` from the handles in `inputs` to those in `outputs`.

        A backend that does not fuse receives one node, and a handle for each of its inputs and outputs.
        """
        from .nodes import build_layer_graph  # This keeps the graph builder out of a warm start.

        runtime_inputs = {tensor: handle for tensor, handle in inputs.items() if not tensor.constant}
        graph = build_layer_graph(nodes, list(runtime_inputs), list(outputs))
        hints = nodes[0].hints
        return self.compile(
            self.legalize(graph, hints), [*runtime_inputs.values(), *outputs.values()], hints, resources
        )

    def legalize(self, graph: Graph, hints: Hints) -> Graph:
        """Return the device-neutral `graph` rewritten to the layers and operations that `compile` accepts."""
        return graph

    def compile(self, graph: Graph, handles: Sequence[TensorHandle], hints: Hints, resources: Resources) -> Workload:
        """Return a workload for the legalized `graph`. `handles` has one for each input and then for each output."""
        raise NotImplementedError(f"backend {self.name!r} must override configure or compile")

    def create_tensor(self, tensor: GraphTensor) -> TensorHandle:
        """Return a handle without memory for `tensor`, which one of this backend's workloads writes."""
        return tensor.create_handle()

    def create_sub_tensor(self, parent: TensorHandle, shape: Sequence[int], coordinates: Sequence[int]) -> TensorHandle:
        """Return a handle for the region of `parent` that has `shape` and starts at `coordinates`."""
        return parent.sub_tensor(shape, coordinates)


def choose_backend(node: GraphNode, candidates: Sequence[Backend]) -> tuple[Backend | None, str]:
    """Return the first of `candidates` that supports `node`; or None, with each candidate's reason."""
    reasons = []
    for backend in candidates:
        reason = backend.validate(node) if backend.is_available() else "it cannot run on this machine"
        if not reason:
            return backend, ""
        reasons.append(f"{backend.name}: {reason}")
    return None, "; ".join(reasons) or "the list of backends is empty"
