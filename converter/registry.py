"""The table of supported operators, and the context and validation helpers that a lowering uses."""

from __future__ import annotations

import inspect
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

from ..graph.builder import Builder
from ..graph.ops.compressed import CompressedTensor
from ..graph.ops.quantized import UNBOUNDED, ClampBounds
from ..graph.tensor import (
    BOOL,
    BYTES,
    C64,
    F16,
    F32,
    I16,
    I32,
    I64,
    DType,
    Encoding,
    Shape,
    Tensor,
    UnsupportedError,
    require,
    require_shape,
)
from .model import ModelNode
from .shape_arguments import ShapeArguments
from .variables import ASSIGN, VariableValues
from .versions import HIGHEST_VERSIONS

QUANTIZED_TYPES = (*BYTES, I16)
REAL_TYPES = (F32, *QUANTIZED_TYPES)
NUMERIC_TYPES = (*REAL_TYPES, I32, I64)
ALL_TYPES = (*NUMERIC_TYPES, BOOL)
COPYABLE_TYPES = (*ALL_TYPES, C64)
"""The types of operators that only copy elements."""

ACTIVATION_BOUNDS: dict[int, ClampBounds] = {0: UNBOUNDED, 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}
"""The output range of each `TfLiteFusedActivation` that is a clamp: NONE, RELU, RELU_N1_TO_1 and RELU6."""


@dataclass(frozen=True)
class NodeContext:
    """The first argument of a lowering: the node being converted, and the state of the conversion."""

    builder: Builder
    options: SimpleNamespace
    """The fields that `Operator.options` declares."""
    outputs: Sequence[Encoding]
    """The declared encoding of each output."""
    source: ModelNode
    arguments: ShapeArguments
    should_follow_xnnpack: Callable[[], bool]
    """Returns whether the host's default interpreter accepts shapes that only XNNPACK runs.

    Call it only for such shapes, since it marks the conversion as dependent on XNNPACK's semantics.
    """
    inline_body: Callable[[int, Builder, Sequence[Tensor], VariableValues], list[Tensor]]
    """Converts the subgraph `source.bodies[index]` into a builder, on the given inputs, and returns its outputs."""
    variables: VariableValues

    @property
    def output(self) -> Encoding:
        """The declared encoding of the first output."""
        return self.outputs[0]

    @property
    def output_name(self) -> str:
        return self.source.outputs[0].name

    @property
    def activation_bounds(self) -> ClampBounds:
        """The output range of the fused activation."""
        code = self.options.activation
        require(code in ACTIVATION_BOUNDS, f"fused activation {code} is not supported, only the ReLU variants")
        return ACTIVATION_BOUNDS[code]

    def require_no_activation(self) -> None:
        code = self.options.activation
        require(code == 0, f"fused activation {code} is not supported for this operator")

    def get_constant_ints(self, tensor: Tensor) -> Shape:
        """Return the values of the integer `tensor`, which may depend only on constants and shapes."""
        _require_integer_type(tensor)
        return tuple(map(int, self.arguments.evaluate_constant(tensor)))

    def get_constant_int(self, tensor: Tensor) -> int:
        """Return the only value of `get_constant_ints(tensor)`."""
        require(tensor.size == 1, f"'{tensor.name}' must hold one value, got {tensor.size}")
        return self.get_constant_ints(tensor)[0]

    def get_sizes(self, tensor: Tensor) -> Shape:
        """Return the values of `tensor` as sizes, which may be symbolic and may depend on small integer inputs."""
        if self.source.op != "RANGE":
            _require_integer_type(tensor)
        return self.arguments.evaluate_dynamic(tensor)

    def get_size(self, tensor: Tensor) -> int:
        """Return the only value of `get_sizes(tensor)`."""
        require(tensor.size == 1, f"'{tensor.name}' must hold one value, got {tensor.size}")
        return self.get_sizes(tensor)[0]

    def is_shape_derived(self, tensor: Tensor) -> bool:
        """Return whether `tensor` depends only on constants and shapes."""
        return not self.arguments.find_graph_inputs(tensor)

    def parse_custom_options(self) -> dict[str, Any]:
        """Return the options of a custom operator, which are a FlexBuffers map."""
        return parse_flexbuffers_map(self.source.options, "the custom options")


def parse_flexbuffers_map(data: bytes, description: str) -> dict[str, Any]:
    """Return the map that `data` serializes. `description` names `data` in the error for anything else."""
    from flatbuffers import flexbuffers  # It is slow to import, and few models need it.

    try:
        return dict(flexbuffers.Loads(data))
    except Exception:
        raise UnsupportedError(f"{description} must be a FlexBuffers map") from None


Lowering = Callable[..., Tensor | Sequence[Tensor]]
"""Takes a `NodeContext` and the inputs, and returns the outputs and then any updated states, or raises
`UnsupportedError`.

Only the stored values of a result count, and it gets the encoding that the model declares. So an operator that only
copies elements ignores quantization, as the host's kernels do.
"""
LoweringT = TypeVar("LoweringT", bound=Lowering)


@dataclass(frozen=True)
class Operator:
    """A row of `OPERATORS`."""

    lower: Lowering
    highest_version: int
    """A node of a later version is unsupported."""
    options: str = ""
    """The leading fields of the host's options struct: `name` for an int, or `name:code` with a `struct` format."""
    types: Sequence[DType] = REAL_TYPES
    """The supported types of the input `data_input`. Float32 implies float16, through `float16_tensors.py`."""
    data_input: int | None = 0
    """The position of the input that `types` restricts, or None for control flow, which validates its own inputs."""
    state_inputs: tuple[int, ...] = ()
    """The positions of the variable tensors that the operator updates in place."""
    limits: str = ""
    """A note for the operator table in the docs."""
    compressed_input: int | None = None
    """The position of the input that may be a `CompressedTensor`."""

    @property
    def option_layout(self) -> struct.Struct:
        return struct.Struct("".join(field.partition(":")[2] or "i" for field in self.options.split()))

    def parse_options(self, raw_options: bytes) -> SimpleNamespace:
        """Unpack the struct `raw_options`. A node that was saved without options has zeros."""
        layout = self.option_layout
        names = (field.partition(":")[0] for field in self.options.split())
        return SimpleNamespace(**dict(zip(names, layout.unpack_from(raw_options.ljust(layout.size, b"\0")))))

    def validate_node(self, node: ModelNode) -> None:
        """Raise `UnsupportedError` unless the version and the input and output counts of `node` are supported."""
        require(
            node.version <= self.highest_version,
            f"operator version {node.version} is above the highest supported version, {self.highest_version}",
        )
        require(not node.unsupported_reason, node.unsupported_reason)
        input_count = len(node.inputs)
        min_count, max_count = _get_arity(self.lower, input_count)
        is_valid = min_count <= input_count <= max_count and all(node.inputs[:min_count])
        if self.data_input is not None:
            is_valid = is_valid and input_count > self.data_input and bool(node.outputs or node.op == ASSIGN)
        require(
            is_valid, f"invalid operand counts or an omitted input: {input_count} inputs, {len(node.outputs)} outputs"
        )

    def validate_inputs(self, node: ModelNode, inputs: Sequence[Tensor | None]) -> None:
        """Raise `UnsupportedError` unless the lowering can take `inputs`, the converted inputs of `node`."""
        if self.data_input is None:
            if None in inputs:
                raise UnsupportedError(f"input {inputs.index(None)} is omitted, but is not optional")
            return
        data = inputs[self.data_input]
        assert data
        if not isinstance(data, CompressedTensor) and not (data.dtype == F16 and F32 in self.types):
            require_type(data, *self.types)
        for source in node.inputs[1:] if node.op == ASSIGN else node.inputs:
            if source and source.variable:
                raise UnsupportedError(f"'{source.name}' is a resource handle, which this operator does not support")


OPERATORS: dict[str, Operator] = {}
"""The supported operators by name. Importing `converter.operators` fills it."""


def lowers(
    name: str,
    options: str = "",
    types: Sequence[DType] = REAL_TYPES,
    data_input: int | None = 0,
    state_inputs: tuple[int, ...] = (),
    limits: str = "",
    compressed_input: int | None = None,
) -> Callable[[LoweringT], LoweringT]:
    """Return a decorator that registers a lowering for the operator `name`. `Operator` describes the parameters."""

    def register(lower: LoweringT) -> LoweringT:
        OPERATORS[name] = Operator(
            lower, HIGHEST_VERSIONS[name], options, types, data_input, state_inputs, limits, compressed_input
        )
        return lower

    return register


def exclude_type(types: Sequence[DType], excluded: DType) -> tuple[DType, ...]:
    return tuple(dtype for dtype in types if dtype != excluded)


def require_type(tensor: Tensor, *types: DType) -> None:
    if tensor.dtype not in types:
        raise UnsupportedError(f"'{tensor.name}' is {tensor.dtype}, not {' or '.join(map(str, types))}")


def require_same_type(first: Tensor, *others: Tensor) -> None:
    for other in others:
        require_type(other, first.dtype)


def require_rank(rank: int, *tensors: Tensor) -> None:
    """Require that each of `tensors` has `rank`. A mismatch is a shape error unless the tensor is a constant."""
    for tensor in tensors:
        check = require_shape if tensor.data is None else require
        check(tensor.rank == rank, f"'{tensor.name}' has rank {tensor.rank}, not {rank}")


def require_per_tensor_scale(node: NodeContext, *tensors: Tensor) -> None:
    """Require that each of `tensors` and the output of `node` has exactly one scale, if its type is quantized."""
    named_encodings = [*((tensor.name, tensor.encoding) for tensor in tensors), (node.output_name, node.output)]
    for name, encoding in named_encodings:
        scale_count = len(encoding.quantization.scales) if encoding.quantization else 0
        if encoding.dtype in QUANTIZED_TYPES and scale_count != 1:
            raise UnsupportedError(f"'{name}' has {scale_count} quantization scales, not one")


def _require_integer_type(tensor: Tensor) -> None:
    if tensor.dtype.kind != "i":
        raise UnsupportedError(f"'{tensor.name}' is {tensor.dtype}, not an integer type")


@cache
def _get_arity(lower: Lowering, input_count: int) -> tuple[int, int]:
    """Return how many inputs `lower` requires, and how many it accepts, for a node with `input_count` inputs.

    A lowering whose only input parameter is variadic requires all of them.
    """
    _, *parameters = inspect.signature(lower).parameters.values()
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        required_count = input_count if len(parameters) == 1 else len(parameters) - 1
        return required_count, input_count
    return sum(parameter.default is inspect.Parameter.empty for parameter in parameters), len(parameters)
