"""The two ways in which a lowering applies an elementwise function: to real values, or to stored values."""

from __future__ import annotations

from collections.abc import Callable

from ...graph.expression import Expr, load
from ...graph.ops.quantized import UNBOUNDED, ClampBounds, encode_real, load_real
from ...graph.tensor import Tensor
from ..registry import NodeContext, require_per_tensor_scale, require_same_type

UnaryFunction = Callable[[Expr], Expr]
BinaryFunction = Callable[[Expr, Expr], Expr]


def apply_to_real(
    node: NodeContext, function: Callable[..., Expr], *inputs: Tensor, bounds: ClampBounds = UNBOUNDED
) -> Tensor:
    """Dequantize `inputs`, apply `function`, clamp the result to `bounds`, and encode it as the output of `node`."""
    require_per_tensor_scale(node, *inputs)
    require_same_type(*inputs)
    value = function(*map(load_real, inputs))
    return node.builder.add_elementwise(encode_real(value, node.output, bounds), node.output)


def apply_to_stored(node: NodeContext, function: Callable[..., Expr], *inputs: Tensor) -> Tensor:
    """Apply `function` to the stored values of `inputs`, for operators whose reference kernel ignores quantization."""
    require_same_type(*inputs)
    value = function(*map(load, inputs))
    return node.builder.add_elementwise(value, node.output if value.dtype == node.output.dtype else None)
