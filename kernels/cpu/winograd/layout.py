"""The extents of one item of Winograd's method, and the strides of its scratch buffers."""

from __future__ import annotations

import math
from typing import NamedTuple

from ....graph.tensor import I32, DType, ceil_div, round_up
from ...targets.cpu import LINE_BYTES
from ..packing import WeightFormat
from .matrices import Matrices


class ItemLayout(NamedTuple):
    """An item is a rectangle of outputs in each of `image_count` images, for a panel of output channels.

    A point is one element of a transformed tile. Each point has its own matrix product of tiles by channels.
    """

    vertical: Matrices
    horizontal: Matrices
    weight_format: WeightFormat
    tile_positions: int
    """The number of Winograd tiles in a register tile of the matrix products."""
    transforms_weights: bool
    """Whether the weights are stored untransformed, and each item transforms one chunk of one block at a time."""
    image_count: int
    row_count: int
    column_count: int
    panel_channels: int
    input_channels: int
    """The number of input channels that are transformed together."""
    chunk_depth: int
    """The number of input channels whose products are summed in registers, before they are added to the totals."""

    def __str__(self) -> str:
        item = f"{self.image_count}x{self.row_count}x{self.column_count}x{self.panel_channels}"
        return f"gemm {self.tile_positions}x{self.weight_format.block} {self.weight_format} item {item}"

    @property
    def operand_dtype(self) -> DType:
        """The type of transformed inputs and weights."""
        return self.weight_format.micro_kernel.activation

    @property
    def operand_lanes(self) -> int:
        if self.operand_dtype.kind == "f":
            return self.sum_lanes
        return int(self.weight_format.micro_kernel.isa.vector_bytes // self.operand_dtype.itemsize)

    @property
    def sum_dtype(self) -> DType:
        return self.operand_dtype if self.operand_dtype.kind == "f" else I32

    @property
    def sum_lanes(self) -> int:
        return self.weight_format.micro_kernel.lanes

    @property
    def point_count(self) -> int:
        return self.vertical.point_count * self.horizontal.point_count

    @property
    def weight_point_count(self) -> int:
        """The number of points that have distinct weights."""
        return len(self.vertical.weights) * len(self.horizontal.weights)

    @property
    def tile_rows(self) -> int:
        return ceil_div(self.row_count, self.vertical.tile_size)

    @property
    def tile_columns(self) -> int:
        return ceil_div(self.column_count, self.horizontal.tile_size)

    @property
    def tile_count(self) -> int:
        """The number of tiles, rounded up to whole register tiles."""
        return round_up(self.image_count * self.tile_rows * self.tile_columns, self.tile_positions)

    @property
    def input_columns(self) -> int:
        """The number of input columns that `tile_columns` whole tiles read."""
        return self.horizontal.count_inputs(self.tile_columns * self.horizontal.tile_size)

    @property
    def step_channels(self) -> int:
        """The number of input channels in one step of the matrix products."""
        return self.weight_format.micro_kernel.group_size * self.weight_format.micro_kernel.groups_per_load

    @property
    def depth(self) -> int:
        return round_up(self.input_channels, self.step_channels)

    @property
    def block_count(self) -> int:
        return ceil_div(self.panel_channels, self.weight_format.block)

    @property
    def block_size(self) -> int:
        """The number of weights in a block, for one tap or one point."""
        return self.depth * self.weight_format.block

    @property
    def stored_block_size(self) -> int:
        return self.block_size * (9 if self.transforms_weights else self.weight_point_count)

    @property
    def tile_stride(self) -> int:
        """The distance between the transformed inputs of consecutive tiles, or between the columns of a line."""
        return round_up(self.input_channels, math.lcm(self.step_channels, self.operand_lanes))

    @property
    def input_stride(self) -> int:
        """The distance between the transformed inputs of consecutive points."""
        return _pad_stride(self.tile_count * self.tile_stride, self.operand_dtype)

    @property
    def weight_stride(self) -> int:
        """The distance between the transformed weights of consecutive points."""
        if self.transforms_weights:
            return _pad_stride(self.chunk_depth * self.weight_format.block, self.operand_dtype)
        return self.block_size

    @property
    def product_stride(self) -> int:
        """The distance between the products of consecutive tiles, which have a block for each point in turn."""
        return _pad_stride(self.point_count * self.weight_format.block, self.sum_dtype)

    @property
    def line_stride(self) -> int:
        """The distance between the lines that result from the vertical transform of one row of tiles."""
        return _pad_stride(self.input_columns * self.tile_stride, self.operand_dtype)

    @property
    def sum_strides(self) -> tuple[int, int]:
        """The distances between the sums of consecutive rows, and of consecutive columns."""
        column_stride = self.block_count * self.weight_format.block
        return self.tile_columns * self.horizontal.tile_size * column_stride, column_stride

    def list_scratch_buffers(self) -> dict[str, tuple[DType, int]]:
        """Return the type and the length of each buffer. The lines of the input transform also use "products"."""
        line_bytes = self.vertical.point_count * self.line_stride * self.operand_dtype.itemsize
        product_count = max(self.tile_count * self.product_stride, line_bytes // self.sum_dtype.itemsize)
        sum_rows = self.image_count * self.tile_rows * self.vertical.tile_size
        buffers = {
            "transformed_inputs": (self.operand_dtype, self.point_count * self.input_stride),
            "products": (self.sum_dtype, product_count),
            "sums": (self.sum_dtype, sum_rows * self.sum_strides[0]),
        }
        if self.transforms_weights:
            buffers["transformed_weights"] = (self.operand_dtype, self.weight_point_count * self.weight_stride)
        return buffers


def _pad_stride(length: int, dtype: DType) -> int:
    """Return `length` rounded up to an odd number of cache lines, so that rows with this stride use different sets."""
    line_length = LINE_BYTES // dtype.itemsize
    return int((ceil_div(length, line_length) | 1) * line_length)
