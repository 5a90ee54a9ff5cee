"""Makes every operator that takes float32 take float16 too, by converting its operands and results.

A consumer reads its producer's float32 result, so only the conversions at the edges of a graph remain. The backend
decides which layers compute in float16.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.builder import Builder
from ..graph.expression import cast, load
from ..graph.ops.compressed import CompressedTensor
from ..graph.tensor import F16, F32, DType, Encoding, Tensor, WidenedFloat16
from .model import ModelNode
from .registry import Operator

_STORAGE_OPERATORS = frozenset(
    {
        *("DENSIFY", "DEQUANTIZE", "STABLEHLO_COMPOSITE", "WHERE"),
        *("IF", "WHILE", "READ_VARIABLE", "ASSIGN_VARIABLE"),
    }
)
"""The operators whose lowerings always receive float16 tensors as they are."""
_COPYING_OPERATORS = frozenset(
    {"DYNAMIC_UPDATE_SLICE", "GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"}
)
"""The operators that work directly on a stored float16 tensor, of which they may access only a small part."""


def has_float16_operands(node: ModelNode) -> bool:
    """Return whether `node` uses float16 tensors other than as compressed constants, which few host kernels can."""
    if node.op in ("DENSIFY", "DEQUANTIZE"):
        return False
    return any(source and source.dtype == F16 for source in (*node.inputs, *node.outputs))


class Float16Converter:
    """Converts tensors between float16 and float32 in one graph."""

    def __init__(self) -> None:
        self._float32_sources: dict[Tensor, Tensor] = {}
        """For each result of `narrow`, the tensor that it rounds."""

    def needs_widening(self, node: ModelNode, operator: Operator, inputs: Sequence[Tensor | None]) -> bool:
        """Return whether the lowering of `node` must receive float32 tensors in place of the float16 `inputs`."""
        if node.op in _STORAGE_OPERATORS or not has_float16_operands(node):
            return False
        if node.op in _COPYING_OPERATORS:
            return inputs[operator.data_input or 0] in self._float32_sources
        return True

    def widen(self, builder: Builder, tensor: Tensor) -> Tensor:
        """Return `tensor` in float32 if it is float16, and otherwise unchanged."""
        if tensor.dtype != F16 or isinstance(tensor, CompressedTensor):
            return tensor
        if tensor in self._float32_sources:
            return self._float32_sources[tensor]
        if tensor.data is not None:
            return WidenedFloat16(tensor.shape, Encoding(F32), tensor.data.astype(F32), tensor.name)
        return builder.memoize(("widened", tensor), lambda: _add_conversion(builder, tensor, F32))

    def narrow(self, builder: Builder, tensor: Tensor, must_round: bool) -> Tensor:
        """Return the float32 `tensor` in float16. `widen` returns the unrounded values, unless `must_round` is set."""
        narrowed = _add_conversion(builder, tensor, F16)
        if not must_round:
            self._float32_sources[narrowed] = tensor
        return narrowed


def _add_conversion(builder: Builder, tensor: Tensor, dtype: DType) -> Tensor:
    """Add a layer that converts `tensor` to `dtype`, and that has the name of `tensor`."""
    node_name = builder.name
    builder.name = tensor.name or node_name
    converted = builder.add_elementwise(cast(load(tensor), dtype))
    builder.name = node_name
    return converted
