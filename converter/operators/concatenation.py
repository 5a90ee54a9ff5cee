"""Operators that join tensors along an axis, or split one."""

from __future__ import annotations

from ...graph.builder import normalize_axis, replace_item
from ...graph.ops.repetitions import concatenate_before_repeating
from ...graph.ops.split_products import join_concatenated_products
from ...graph.tensor import I64, U8, Tensor, require
from ..registry import (
    ALL_TYPES,
    NUMERIC_TYPES,
    NodeContext,
    exclude_type,
    lowers,
    require_per_tensor_scale,
    require_same_type,
)
from .shapes import insert_unit_axis


@lowers("CONCATENATION", "axis activation", ALL_TYPES, limits="No fused activation; only uint8 may be rescaled")
def concatenation(node: NodeContext, *inputs: Tensor) -> Tensor:
    node.require_no_activation()
    require_same_type(*inputs)

    def requantize(x: Tensor) -> Tensor:
        if x.encoding == node.output or not (x.encoding.quantization and node.output.quantization):
            return x
        require(
            x.dtype == node.output.dtype == U8,
            f"'{x.name}' and the output differ in quantization, which is supported only for uint8",
        )
        require_per_tensor_scale(node, x)
        return node.builder.convert(x, node.output)

    requantized = [requantize(x) for x in inputs]
    builder = node.builder
    # A reshape to the same shape may give a new tensor, which would hide that two inputs are equal.
    parts = [x if x.rank else builder.reshape(x, (1,)) for x in requantized]
    axis = normalize_axis(node.options.axis, parts[0].rank)
    if axis == parts[0].rank - 1 and (product := join_concatenated_products(builder, parts)):
        return product
    return concatenate_before_repeating(builder, parts, axis) or builder.concatenate(parts, axis)


@lowers("PACK", "count axis", NUMERIC_TYPES)
def pack(node: NodeContext, *inputs: Tensor) -> Tensor:
    require_same_type(*inputs)
    axis = node.options.axis
    return node.builder.concatenate([insert_unit_axis(node, x, axis) for x in inputs], axis)


@lowers("UNPACK", "count axis", exclude_type(ALL_TYPES, I64))
def unpack(node: NodeContext, x: Tensor) -> list[Tensor]:
    axis = normalize_axis(node.options.axis, x.rank)
    slices = node.builder.split(x, axis, [1] * len(node.outputs))
    return [node.builder.reshape(output, replace_item(x.shape, axis)) for output in slices]


@lowers("SPLIT", types=NUMERIC_TYPES, data_input=1, limits="A constant axis")
def split(node: NodeContext, axis_tensor: Tensor, x: Tensor) -> list[Tensor]:
    axis = normalize_axis(node.get_constant_int(axis_tensor), x.rank)
    output_count = len(node.outputs)
    return node.builder.split(x, axis, [x.shape[axis] // output_count] * output_count)


@lowers("SPLIT_V", types=NUMERIC_TYPES, limits="A constant axis")
def split_v(node: NodeContext, x: Tensor, sizes: Tensor, axis_tensor: Tensor) -> list[Tensor]:
    """A length of -1 in `sizes` takes the remainder of the axis."""
    axis = normalize_axis(node.get_constant_int(axis_tensor), x.rank)
    lengths = node.get_sizes(sizes)
    require(lengths, f"'{sizes.name}' is empty")
    remainder = x.shape[axis] - sum(lengths) - 1
    return node.builder.split(x, axis, [remainder if length == -1 else length for length in lengths])
