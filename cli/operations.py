"""A model's nodes as plain values, and the amount of arithmetic in each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ..converter.float16_tensors import has_float16_operands
from ..converter.model import ModelNode
from ..delegate.host.subgraph import Subgraph
from ..delegate.host.verification import verify_host
from ..delegate.tuning import compute_tuning_checksum
from ..delegate.visitor import SubgraphVisitor
from ..graph.tensor import Shape
from ..runtime.cache.disk_cache import get_default_cache_directory


@dataclass(frozen=True)
class Operation:
    """A description of a node that holds none of the host's memory."""

    subgraph: int
    index: int
    op: str
    name: str
    """The name of the first output."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operand_shapes: tuple[Shape, ...]
    """The declared shapes of the inputs and then of the first output."""
    has_8_bit_arithmetic: bool
    has_float16_tensors: bool
    has_float32_weights: bool
    """Whether it is a convolution or a matrix product whose operands are all float32."""
    is_constant: bool
    """Whether all its inputs are constant, as they are when it unpacks weights."""
    body: tuple[Operation, ...] = ()
    """The decomposition of a composite."""

    @property
    def key(self) -> tuple[object, ...]:
        """The fields that identify the node in any interpreter of its model."""
        return self.index, self.op, self.name, self.outputs


class NodeCollector:
    """Lists the nodes and the tuning checksums of each subgraph to which its `delegate` is applied."""

    def __init__(self) -> None:
        self.delegate = SubgraphVisitor(self._visit_subgraph, get_default_cache_directory())
        self.operations: list[Operation] = []
        self.checksums: list[str] = []

    def _visit_subgraph(self, context: Any) -> None:
        subgraph = Subgraph(context, verify_host(context, get_default_cache_directory()))
        constants: set[int] = set()
        self.operations += [_describe_node(subgraph.index or 0, node, constants) for node in subgraph.nodes.values()]
        self.checksums.append(compute_tuning_checksum(subgraph))


def _describe_node(subgraph_index: int, node: ModelNode, constants: set[int]) -> Operation:
    """Describe `node`. `constants` has the tensors that earlier constant nodes produce, and receives its own."""
    inputs = [tensor for tensor in node.inputs if tensor]
    input_types = {tensor.type_name for tensor in inputs}
    is_constant = bool(inputs) and all(tensor.read or tensor.index in constants for tensor in inputs)
    if is_constant:
        constants.update(tensor.index for tensor in node.outputs)
    is_product = "CONV" in node.op or node.op in ("FULLY_CONNECTED", "BATCH_MATMUL")
    body_nodes = []
    if node.op == "STABLEHLO_COMPOSITE":
        body_nodes = [body_node for body in node.bodies for body_node in body.nodes]
    return Operation(
        subgraph=subgraph_index,
        index=node.index,
        op=node.op,
        name=node.outputs[0].name if node.outputs else "",
        inputs=tuple(tensor.index for tensor in inputs),
        outputs=tuple(tensor.index for tensor in node.outputs),
        operand_shapes=tuple(tensor.shape for tensor in (*inputs, *node.outputs[:1])),
        has_8_bit_arithmetic=bool(input_types & {"int8", "uint8", "int4", "int2"}) and "int16" not in input_types,
        has_float16_tensors=has_float16_operands(node),
        has_float32_weights=is_product and input_types - {"int32"} == {"float32"},
        is_constant=is_constant,
        body=tuple(_describe_node(subgraph_index, body_node, set()) for body_node in body_nodes),
    )


def count_arithmetic(operation: Operation) -> int:
    """Return the multiply-adds of a convolution or matrix product, or the output size of another computing node."""
    *inputs, output = operation.operand_shapes or [()]
    match operation.op, inputs:
        case "STABLEHLO_COMPOSITE", _:
            return sum(map(count_arithmetic, operation.body))
        case (("CONV_2D" | "FULLY_CONNECTED"), [_, weights, *_]):
            return math.prod(output) * math.prod(weights[1:])
        case (("DEPTHWISE_CONV_2D" | "CONV_3D"), [_, weights, *_]):
            return math.prod(output) * math.prod(weights[:-1])
        case ("TRANSPOSE_CONV", [_, weights, source, *_]) | ("Convolution2DTransposeBias", [source, weights, *_]):
            return math.prod(source) * math.prod(weights[:-1])
        case "BATCH_MATMUL", [[*_, rows, depth], _] if len(output) >= 2:
            return math.prod(output) * rows * depth // max(output[-2], 1)
        case (("LSTM" | "UNIDIRECTIONAL_SEQUENCE_LSTM"), [source, *parameters]):
            return math.prod(source[:-1]) * sum(math.prod(shape) for shape in parameters[:8] if len(shape) == 2)
    return 0 if operation.op == "RESHAPE" or operation.is_constant else math.prod(output)
