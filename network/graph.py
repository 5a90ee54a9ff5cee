"""Builds a network, in plain calls or as a stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..compiler.backend import Backend, choose_backend
from ..compiler.backend_registry import REGISTRY
from ..compiler.nodes import GraphNode, GraphTensor, Hints
from ..graph.builder import Builder
from ..graph.tensor import UnsupportedError, require
from ..runtime.cache.disk_cache import get_default_cache_directory
from ..runtime.handles import LAYOUTS, TensorHandle
from ..runtime.memory import MemoryPool
from .layer import Constant, Layer, as_constant, get_input_layout
from .movement import Permute, Reshape
from .network import Network

DEFAULT_BACKENDS = ("CpuAcc",)


@dataclass(frozen=True)
class Output:
    """In a stream, marks the current tensors as outputs. A single one can be written to `handle`."""

    handle: TensorHandle | None = None


@dataclass(frozen=True)
class SupportStatus:
    """The result of `is_layer_supported`. It is true if `reason` is empty."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason


class Stream:
    """A position in a graph, from which `stream << item` continues.

    `item` is a layer, hints for the following layers, a handle as a new input, an `Output`, or the inputs of the next
    layer: a tensor, a branch, or a list of them.
    """

    def __init__(self, graph: Graph, hints: Hints, tensors: Sequence[GraphTensor] = ()) -> None:
        self.graph, self.hints, self.tensors = graph, hints, list(tensors)

    def branch(self) -> Stream:
        """Return a new stream that starts from this one's current tensors."""
        return Stream(self.graph, self.hints, self.tensors)

    def __lshift__(self, item: Layer | Hints | TensorHandle | Output | GraphTensor | Stream | Sequence[Any]) -> Stream:
        match item:
            case Layer():
                self.tensors = list(self.graph._add_node(item, self.tensors, None, self.hints).outputs)
            case Hints():
                self.hints |= item
            case TensorHandle():
                self.tensors = [self.graph.input(item)]
            case Output():
                for tensor in self.tensors:
                    self.graph.output(tensor, item.handle)
            case GraphTensor():
                self.tensors = [item]
            case Stream():
                self.tensors = list(item.tensors)
            case list() | tuple():
                self.tensors = [tensor for part in item for tensor in (self.branch() << part).tensors]
            case _:
                raise TypeError(f"a {type(item).__name__} cannot be streamed into a graph")
        return self


class Graph(Stream):
    """A network under construction. Adding an invalid layer raises nothing; `validate` returns the reasons."""

    def __init__(self, hints: Hints | None = None) -> None:
        super().__init__(self, hints or Hints())
        self.nodes: list[GraphNode] = []
        self._inputs: dict[GraphTensor, TensorHandle] = {}
        self._outputs: dict[GraphTensor, TensorHandle | None] = {}
        self._tensors: set[GraphTensor] = set()

    def input(self, handle: TensorHandle, name: str | None = None) -> GraphTensor:
        """Add an input. `finalize` allocates `handle` if it has no memory and cannot import any."""
        tensor = _describe_handle(handle, name or f"input{len(self._inputs)}")
        self._inputs[tensor] = handle
        self._tensors.add(tensor)
        return tensor

    def constant(self, values: Constant, name: str = "constant", layout: str = "NHWC") -> GraphTensor:
        """Add a constant operand, which holds a copy of `values`."""
        data = as_constant(values, name, keep_type=True)
        tensor = GraphTensor(name, data.shape, data.encoding, getattr(values, "layout", layout), data)
        self._tensors.add(tensor)
        return tensor

    def add(self, layer: Layer, *inputs: GraphTensor, name: str | None = None, hints: Hints | None = None) -> Any:
        """Apply `layer` to `inputs`, and return its output, or a list if it has several."""
        outputs = self._add_node(layer, inputs, name, self.hints | hints).outputs
        return outputs[0] if len(outputs) == 1 else list(outputs)

    def output(self, tensor: GraphTensor, handle: TensorHandle | None = None) -> None:
        """Mark `tensor` as an output, which is written to `handle` if there is one."""
        self._require_own_tensors([tensor])
        if handle and tensor.encoding and (handle.shape, handle.encoding) != (tensor.shape, tensor.encoding):
            raise ValueError(
                f"'{tensor.name}' is {tensor} with {tensor.quantization}, unlike {handle} with {handle.quantization}"
            )
        if tensor in self._inputs or tensor in self._outputs or tensor.constant:
            tensor = self.add(Reshape(tensor.shape), tensor)
        self._outputs[tensor] = handle

    def validate(self, backends: Sequence[str] = DEFAULT_BACKENDS) -> list[str]:
        """Return the reasons that the graph cannot be finalized for `backends`, if any. Nothing is compiled."""
        errors = [] if self._outputs else ["the graph has no output"]
        for tensor, handle in self._inputs.items():
            if handle.shape != tensor.shape:
                errors.append(f"{tensor.name}: its handle has been extended to {list(handle.shape)} since it was added")
        for node in self.nodes:
            if all(tensor.encoding for tensor in node.inputs):
                _, reason = _assign_backend(node, backends)
                if reason:
                    errors.append(f"{node.name}: {reason}")
        return errors

    def finalize(
        self,
        backends: Sequence[str] = DEFAULT_BACKENDS,
        *,
        pool: MemoryPool | None = None,
        memory_plan: str = "offsets",
        cache_dir: Path | str | None = None,
    ) -> Network:
        """Compile each layer on the first of `backends` that supports it. An empty `cache_dir` disables the cache."""
        if errors := self.validate(backends):
            raise ValueError("the graph is not valid:\n" + "\n".join(errors))
        live_tensors = set(self._outputs)
        assignments = []
        for node in reversed(self.nodes):
            if live_tensors.intersection(node.outputs):
                backend, _ = _assign_backend(node, backends)
                assert backend
                live_tensors.update(node.inputs)
                assignments.append((node, backend))
        if cache_dir is None:
            directory = get_default_cache_directory()
        else:
            directory = Path(cache_dir).absolute() if cache_dir else None
        return Network(assignments[::-1], self._inputs, self._outputs, pool or MemoryPool(), memory_plan, directory)

    def __str__(self) -> str:
        lines = [f"{tensor.name} = input {tensor} {tensor.layout}" for tensor in self._inputs]
        for node in self.nodes:
            call = f"{type(node.layer).__name__}({', '.join(tensor.name for tensor in node.inputs)})"
            lines.append(f"{node.name} = {call} {node.error or ', '.join(map(str, node.outputs))}")
        lines += [f"output {tensor.name}" for tensor in self._outputs]
        return "\n".join(lines)

    def to_dot(self) -> str:
        """Return the graph in Graphviz's DOT format."""
        vertex_names = {tensor: f"n{index}" for index, node in enumerate(self.nodes) for tensor in node.outputs}
        lines = [
            f"n{index} [shape=box, label={_format_dot_label(node.name, type(node.layer).__name__)}]"
            for index, node in enumerate(self.nodes)
        ]
        edges = [(tensor, f"n{index}") for index, node in enumerate(self.nodes) for tensor in node.inputs]
        for index, tensor in enumerate(self._outputs):
            lines.append(f'out{index} [label="output {index}"]')
            edges.append((tensor, f"out{index}"))
        for tensor, consumer in edges:
            if tensor not in vertex_names:
                vertex_names[tensor] = f"in{len(vertex_names)}"
                lines.append(f"{vertex_names[tensor]} [label={_format_dot_label(tensor.name)}]")
            lines.append(f"{vertex_names[tensor]} -> {consumer} [label={_format_dot_label(str(tensor))}]")
        return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"

    def _add_node(self, layer: Layer, inputs: Sequence[GraphTensor], name: str | None, hints: Hints) -> GraphNode:
        self._require_own_tensors(inputs)
        self.nodes.append(_create_node(layer, inputs, name or f"{type(layer).__name__}{len(self.nodes)}", hints))
        self._tensors.update(self.nodes[-1].outputs)
        return self.nodes[-1]

    def _require_own_tensors(self, tensors: Sequence[GraphTensor]) -> None:
        for tensor in tensors:
            if not isinstance(tensor, GraphTensor) or tensor not in self._tensors:
                raise ValueError(f"expected a tensor of this graph, got a {type(tensor).__name__} that is not one")


def is_layer_supported(
    layer: Layer, *inputs: TensorHandle, hints: Hints | None = None, backend: str = "CpuAcc"
) -> SupportStatus:
    """Return whether `backend` supports `layer`. The handles in `inputs` only describe tensors, and need no memory."""
    node = _create_node(layer, [_describe_handle(handle, "input") for handle in inputs], "layer", hints or Hints())
    return SupportStatus(_assign_backend(node, [backend])[1])


def _assign_backend(node: GraphNode, names: Sequence[str]) -> tuple[Backend | None, str]:
    """Return the backend for `node`: the one that it hints at, or the first in `names`; or None, with the reason."""
    if node.error:
        return None, node.error
    if node.hints.backend:
        names = [node.hints.backend, *names]
    return choose_backend(node, [REGISTRY.get(name) for name in dict.fromkeys(names)])


def _describe_handle(handle: TensorHandle, name: str) -> GraphTensor:
    return GraphTensor(name, handle.shape, handle.encoding, handle.layout)


def _create_node(layer: Layer, inputs: Sequence[GraphTensor], name: str, hints: Hints) -> GraphNode:
    """Return a node with inferred outputs, or with its `error` set. Building `layer` is the only validity check."""
    node = GraphNode(name, layer, tuple(inputs), (GraphTensor(name),), hints)
    try:
        require(all(tensor.encoding for tensor in inputs), "a layer before it is not valid")
        layouts = {tensor.layout for tensor in inputs if not tensor.constant}
        require(len(layouts) <= 1, f"its inputs have different layouts: {', '.join(sorted(layouts))}")
        layout = get_input_layout(inputs)
        if isinstance(layer, Permute) and layer.layout:
            layout = layer.layout
        require(layout in LAYOUTS, f"layout {layout!r} is not NHWC or NCHW")
        results = node.build(Builder(), {})
    except (UnsupportedError, ValueError) as error:
        return replace(node, error=str(error))
    outputs = [
        GraphTensor(name if len(results) == 1 else f"{name}:{index}", result.shape, result.encoding, layout)
        for index, result in enumerate(results)
    ]
    return replace(node, outputs=tuple(outputs))


def _format_dot_label(*lines: str) -> str:
    """Return `lines` as one DOT label, escaping the backslashes, quotes and HTML entities that Graphviz interprets."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join("".join(char if char.isprintable() else " " for char in line) for line in escaped) + '"'
