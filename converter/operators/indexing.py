"""Gathers, scatters and other operators whose indices may be computed at run time."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...graph.builder import normalize_axis
from ...graph.expression import cast, load, select, subtract_zero_point
from ...graph.ops import indexing
from ...graph.ops.compressed import CompressedTensor, gather_rows
from ...graph.tensor import BYTES, F32, I8, I16, I32, I64, Tensor, require, require_shape
from ..compressed_constants import PACKED_TYPE_BITS, build_compressed_tensor
from ..registry import ALL_TYPES, NodeContext, exclude_type, lowers, require_rank, require_same_type, require_type
from .casts import load_channel_scales


def require_index_type(indices: Tensor) -> None:
    require_type(indices, I32, I64, I16)


def _gather_compressed_rows(node: NodeContext, table: CompressedTensor, indices: Tensor) -> Tensor:
    """Return the rows `indices` of `table` in float32, without decompressing the whole table if possible."""
    if table.is_rowwise and table.shape[1] * table.bits % 8 == 0:
        return gather_rows(node.builder, table, indices)
    return indexing.gather(node.builder, table.decompressed, indices, 0)


@lowers("GATHER", "axis batch_axes", ALL_TYPES, compressed_input=0)
def gather(node: NodeContext, x: Tensor, indices: Tensor) -> Tensor:
    require_index_type(indices)
    if isinstance(x, CompressedTensor):
        require(x.is_dequantized, f"'{x.name}' has blockwise quantization or per-channel zero points")
        if node.options.axis == node.options.batch_axes == 0:
            return _gather_compressed_rows(node, x, indices)
        x = x.decompressed
    return indexing.gather(node.builder, x, indices, node.options.axis, node.options.batch_axes)


@lowers("GATHER_ND", types=ALL_TYPES)
def gather_nd(node: NodeContext, x: Tensor, indices: Tensor) -> Tensor:
    require_index_type(indices)
    return indexing.gather_nd(node.builder, x, indices)


@lowers(
    "EMBEDDING_LOOKUP",
    types=ALL_TYPES,
    data_input=1,
    limits="int8 may have a float32 output; int4, int2 and blockwise tables need one; without a `block_shape`, rows "
    "are byte-aligned",
    compressed_input=1,
)
def embedding_lookup(node: NodeContext, indices: Tensor, table: Tensor) -> Tensor:
    require_rank(1, indices)
    require_index_type(indices)
    source = node.source.inputs[1]
    assert source
    if source.block_shape and isinstance(table, CompressedTensor):
        require(table.rank >= 2, f"the table '{table.name}' must have rank 2 or more, got {table.rank}")
        rows = _gather_compressed_rows(node, table.to_matrix(1), indices)
        return node.builder.reshape(rows, (*indices.shape, *table.shape[1:]))
    if bits := PACKED_TYPE_BITS.get(source.type_name):
        # The host starts each row at a byte boundary although the file packs rows densely, and unpacks only to float.
        row_bits = math.prod(table.shape[1:]) * bits
        require(
            node.output.dtype == F32 and row_bits % 8 == 0,
            f"the {source.type_name} table '{table.name}' needs rows of whole bytes and a float32 output, "
            f"got {row_bits} bits and {node.output.dtype}",
        )
    if isinstance(table, CompressedTensor):
        require(table.is_dequantized or not table.zero_points.any(), f"'{table.name}' has nonzero zero points")
        return _gather_compressed_rows(node, table, indices)
    if node.output.dtype != F32 or table.dtype == F32:
        return indexing.gather(node.builder, table, indices, 0)
    # The output is the dequantized rows. The host ignores a zero point here.
    require_type(table, I8)
    quantization = table.encoding.quantization
    require(quantization and quantization.axis == 0, f"'{table.name}' needs one scale, or one for each row")
    if source.read and table.rank == 2:
        symmetric_table = replace(build_compressed_tensor(source), zero_points=np.zeros((), F32))
        return _gather_compressed_rows(node, symmetric_table, indices)
    rows = indexing.gather(node.builder, table, indices, 0)
    scales = node.builder.add_elementwise(load_channel_scales(table.encoding, table))
    if scales.size > 1:
        scales = indexing.gather(node.builder, scales, indices, 0)
    return node.builder.add_elementwise(subtract_zero_point(load(rows), 0) * load(scales))


@lowers("SCATTER_ND", types=exclude_type(ALL_TYPES, I16), data_input=1)
def scatter_nd(node: NodeContext, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    require_index_type(indices)
    zero_point = node.output.zero_point if updates.dtype in BYTES else 0
    return indexing.scatter_nd(node.builder, indices, updates, node.get_sizes(shape), zero_point)


@lowers("DYNAMIC_UPDATE_SLICE", types=ALL_TYPES)
def dynamic_update_slice(node: NodeContext, x: Tensor, update: Tensor, origin: Tensor) -> Tensor:
    require_same_type(x, update)
    require_index_type(origin)
    return indexing.update_slice(node.builder, x, update, origin)


@lowers("ONE_HOT", "axis", exclude_type(ALL_TYPES, I16), data_input=2)
def one_hot(node: NodeContext, indices: Tensor, depth: Tensor, on_value: Tensor, off_value: Tensor) -> Tensor:
    require_same_type(on_value, off_value)
    require_index_type(indices)
    builder = node.builder
    axis = normalize_axis(node.options.axis, indices.rank + 1)
    class_count = node.get_size(depth)
    require_shape(class_count >= 0, f"the depth '{depth.name}' must be non-negative, got {class_count}")
    outer_shape, inner_shape = indices.shape[:axis], indices.shape[axis:]
    index = load(builder.reshape(indices, (*outer_shape, 1, *inner_shape)))
    is_on = index.equals(cast(builder.build_index((*outer_shape, class_count, *inner_shape), axis), index.dtype))
    on, off = (load(builder.reshape(value, ())) for value in (on_value, off_value))
    return builder.add_elementwise(select(is_on, on, off), on_value.encoding)
