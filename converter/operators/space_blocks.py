"""Operators that move spatial blocks to or from the channel or batch axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...graph.tensor import I16, Shape, Tensor, require, require_shape
from ..registry import ALL_TYPES, NUMERIC_TYPES, NodeContext, exclude_type, lowers, require_rank
from .padding import get_padding_pairs

_SWAP_MIDDLE_AXES = (0, 1, 3, 2, 4, 5)


def _permute_blocks(
    node: NodeContext, x: Tensor, split_shape: Sequence[int], order: Sequence[int], output_shape: Sequence[int]
) -> Tensor:
    """Reshape `x` to `split_shape`, transpose it by `order`, and reshape it to `output_shape`."""
    return node.builder.reshape(node.builder.transpose(node.builder.reshape(x, split_shape), order), output_shape)


def _get_block_size(node: NodeContext) -> int:
    block_size: int = node.options.block_size
    require(block_size > 0, f"block_size must be positive, got {block_size}")
    return block_size


def _get_block_shape(node: NodeContext, x: Tensor, tensor: Tensor) -> Shape:
    """Return the values of `tensor`: a positive block size for each spatial axis of `x`."""
    block = node.get_constant_ints(tensor)
    is_valid = tensor.rank == 1 and min(block, default=0) > 0
    require(is_valid, f"'{tensor.name}' must be a vector of positive sizes, got {list(block)}")
    require_shape(len(block) == x.rank - 2, f"'{tensor.name}' must hold {x.rank - 2} sizes, got {len(block)}")
    return block


@lowers("DEPTH_TO_SPACE", "block_size", exclude_type(NUMERIC_TYPES, I16))
def depth_to_space(node: NodeContext, x: Tensor) -> Tensor:
    require_rank(4, x)
    batch, height, width, channels = x.shape
    block = _get_block_size(node)
    depth = channels // block**2
    split_shape = (batch, height, width, block, block, depth)
    return _permute_blocks(node, x, split_shape, _SWAP_MIDDLE_AXES, (batch, height * block, width * block, depth))


@lowers("SPACE_TO_DEPTH", "block_size", exclude_type(NUMERIC_TYPES, I16))
def space_to_depth(node: NodeContext, x: Tensor) -> Tensor:
    require_rank(4, x)
    batch, height, width, channels = x.shape
    block = _get_block_size(node)
    rows, columns = height // block, width // block
    split_shape = (batch, rows, block, columns, block, channels)
    return _permute_blocks(node, x, split_shape, _SWAP_MIDDLE_AXES, (batch, rows, columns, channels * block**2))


@lowers("SPACE_TO_BATCH_ND", types=ALL_TYPES, limits="A constant block shape")
def space_to_batch_nd(node: NodeContext, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    block = _get_block_shape(node, x, block_shape)
    padding = [(0, 0), *get_padding_pairs(node, paddings, len(block)), (0, 0)]
    padded = node.builder.pad(x, padding, node.output.zero_point)
    batch, *extents, channels = padded.shape
    block_counts = [extent // size for extent, size in zip(extents, block)]
    split_shape = (batch, *(size for pair in zip(block_counts, block) for size in pair), channels)
    channel_axis = len(split_shape) - 1
    order = (*range(2, channel_axis, 2), 0, *range(1, channel_axis, 2), channel_axis)
    return _permute_blocks(node, padded, split_shape, order, (batch * math.prod(block), *block_counts, channels))


@lowers("BATCH_TO_SPACE_ND", types=ALL_TYPES, limits="A constant block shape")
def batch_to_space_nd(node: NodeContext, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    block = _get_block_shape(node, x, block_shape)
    spatial_rank = len(block)
    input_batch, *block_counts, channels = x.shape
    batch = input_batch // math.prod(block)
    extents = [count * size for count, size in zip(block_counts, block)]
    split_shape = (*block, batch, *block_counts, channels)
    spatial_order = (axis for i in range(spatial_rank) for axis in (spatial_rank + 1 + i, i))
    order = (spatial_rank, *spatial_order, 2 * spatial_rank + 1)
    uncropped = _permute_blocks(node, x, split_shape, order, (batch, *extents, channels))
    pairs = [(0, 0), *get_padding_pairs(node, crops, spatial_rank), (0, 0)]
    shape = [extent - sum(pair) for extent, pair in zip(uncropped.shape, pairs)]
    return node.builder.slice(uncropped, [before for before, _ in pairs], shape)
