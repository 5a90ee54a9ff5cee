"""The nodes that backends are offered: graph API layers or model operators, with their tensors and hints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..graph.builder import Builder
from ..graph.graph import Graph
from ..graph.tensor import DType, Encoding, Quantization, Shape, Tensor, require
from ..runtime.buffers import Source
from ..runtime.handles import TensorHandle

CONVOLUTION_METHODS = ("default", "gemm", "direct", "winograd")
DEPTHWISE_METHODS = ("default", "generic", "3x3")


@dataclass(frozen=True)
class Hints:
    """Choices of how layers run. Only `fast_math` can change what a layer computes.

    A field that is None inherits its value: the hints of a layer override those of its graph.
    """

    backend: str | None = None
    """The name of a backend to try before those that are passed to `finalize`."""
    target: str | None = None
    threads: int | None = None
    """The thread count. 0 means every core that the process may use."""
    convolution: str | None = None
    depthwise: str | None = None
    fast_math: bool | None = None

    def __or__(self, overrides: Hints | None) -> Hints:
        if overrides is None:
            return self
        return replace(self, **{name: value for name, value in vars(overrides).items() if value is not None})

    def check(self) -> None:
        """Raise `UnsupportedError` if a field has an invalid value."""
        for method, choices in ((self.convolution, CONVOLUTION_METHODS), (self.depthwise, DEPTHWISE_METHODS)):
            require(method is None or method in choices, f"method {method!r} is not one of {', '.join(choices)}")
        require((self.threads or 0) >= 0, f"threads must be non-negative, got {self.threads}")


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """An input or output of a node. `encoding` is None if its producer, or an earlier node, is not valid."""

    name: str
    shape: Shape = ()
    encoding: Encoding | None = field(default=None, repr=False)
    layout: str = "NHWC"
    constant: Tensor | None = field(default=None, repr=False)

    @property
    def dtype(self) -> DType | None:
        return self.encoding.dtype if self.encoding else None

    @property
    def quantization(self) -> Quantization | None:
        return self.encoding.quantization if self.encoding else None

    def to_tensor(self) -> Tensor:
        """Return a layer graph tensor that represents it: its constant, or else a new one."""
        assert self.encoding
        return self.constant or Tensor(self.shape, self.encoding, name=self.name)

    def create_handle(self) -> TensorHandle:
        """Return a dense handle without memory. Its dtype may be any that a model can have."""
        assert self.encoding
        handle = TensorHandle.from_encoding(self.shape, self.encoding)
        handle.layout = self.layout
        handle.import_from = Source.NONE
        return handle

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.encoding else "invalid"


class Operation(Protocol):
    """The computation of a node: a graph API layer, or an operator of a model."""

    def build_node(self, builder: Builder, node: GraphNode, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Add the layers that compute `node` from `inputs` to `builder`, and return the outputs."""

    def find_sub_tensor_origins(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> list[Shape] | None:
        """Return each part's coordinates in the whole if the operation only joins or splits tensors, else None."""


@dataclass(frozen=True, eq=False)
class GraphNode:
    """One application of `layer` to `inputs`. Nodes are the unit that is assigned to a backend."""

    name: str
    layer: Operation
    inputs: Sequence[GraphTensor]
    outputs: Sequence[GraphTensor]
    hints: Hints
    error: str = ""
    """The reason that the node is not valid on any backend, or an empty string."""

    def build(self, builder: Builder, tensors: Mapping[GraphTensor, Tensor]) -> list[Tensor]:
        """Add the node's layers to `builder`, and return its outputs. `tensors` maps the inputs that already exist."""
        self.hints.check()
        builder.name = self.name
        return self.layer.build_node(
            builder, self, [tensors.get(tensor) or tensor.to_tensor() for tensor in self.inputs]
        )

    def build_graph(self) -> Graph:
        """Return the layer graph of this node alone."""
        inputs = [tensor for tensor in dict.fromkeys(self.inputs) if not tensor.constant]
        return build_layer_graph([self], inputs, self.outputs)


def build_layer_graph(
    nodes: Sequence[GraphNode], inputs: Sequence[GraphTensor], outputs: Sequence[GraphTensor]
) -> Graph:
    """Return the device-neutral layer graph that computes `outputs` from `inputs` through `nodes`."""
    builder = Builder()
    tensors = {tensor: tensor.to_tensor() for tensor in inputs}
    for node in nodes:
        tensors.update(zip(node.outputs, node.build(builder, tensors)))
    return builder.finish([tensors[tensor] for tensor in inputs], [tensors[tensor] for tensor in outputs])
