"""A TensorFlow Lite graph as plain Python values, independent of the host that it was read from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..graph.tensor import Array, DType, Shape


@dataclass(eq=False)
class Variable:
    """A resource variable, as far as one subgraph and those that it calls describe it."""

    name: str
    dtype: DType | None = None
    shape: Shape | None = None
    is_shape_declared: bool = False
    """Whether a READ_VARIABLE declares `shape`. Otherwise it is the shape of the initial value."""
    is_initialized: bool = False
    """Whether a CALL_ONCE subgraph assigns an initial value."""


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """A tensor as the model declares it."""

    index: int
    name: str
    type_name: str
    dtype: DType | None
    """None for a type that numpy lacks."""
    shape: Shape
    stored_scales: bytes = b""
    """The quantization scales, as float32."""
    zero_points: tuple[int, ...] = ()
    """The distinct zero points."""
    quantized_axis: int = 0
    read: Callable[[], Array] | None = None
    """For a constant, a function that returns its values as a dense array."""
    is_variable: bool = False
    stored: Array | None = None
    """For a constant, a flat view of its data in the model's memory."""
    is_sparse: bool = False
    unsupported_reason: str = ""
    """If no operator can use the tensor, the reason, as a predicate that follows its name."""
    stored_zero_points: bytes = b""
    """The per-channel zero points as int32, if they differ."""
    block_size: int = 0
    """For blockwise quantization, the number of elements along the last axis that share a scale."""
    block_shape: Shape = ()
    """For the later form of blockwise quantization, which has no `block_size`, a block's extent along each axis."""
    block_scales: ModelTensor | None = None
    block_zero_points: ModelTensor | None = None
    variable: Variable | None = None
    """For a resource handle, the variable that it refers to."""

    @property
    def is_blockwise(self) -> bool:
        return bool(self.block_size or self.block_shape)

    @property
    def scales(self) -> tuple[float, ...]:
        """The scales, unpacked on each access: as Python floats they would take a third of the weights' memory."""
        return tuple(memoryview(self.stored_scales).cast("f"))


@dataclass(frozen=True, eq=False)
class ModelNode:
    """An operator as the model declares it."""

    index: int
    op: str
    inputs: tuple[ModelTensor | None, ...]
    """None stands for an omitted optional input."""
    outputs: tuple[ModelTensor, ...]
    options: bytes = b""
    """A custom operator's options, or the prefix of the host's options struct that the lowering declares."""
    intermediates: tuple[ModelTensor, ...] = ()
    """Tensors that only carry the quantization of internal values."""
    version: int = 1
    unsupported_reason: str = ""
    """If the node cannot be converted regardless of its tensors, the reason."""
    bodies: tuple[ModelBody, ...] = ()
    """The subgraphs that the node calls, in the order of its options. Empty if one of them cannot be read."""
    quant_spec: bytes = b""
    """For FULLY_CONNECTED, the FlexBuffers map that names a quantization scheme other than the standard one."""


@dataclass(frozen=True)
class ModelBody:
    """A subgraph that a node calls. Its tensor indices are independent of the caller's."""

    nodes: tuple[ModelNode, ...]
    inputs: tuple[ModelTensor | None, ...]
    """None stands for an input that the host has removed as unused."""
    outputs: tuple[ModelTensor, ...]
