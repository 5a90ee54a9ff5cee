"""Weights and embedding tables that keep the compact form that they have in the model file."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..builder import Builder
from ..expression import Expr, cast, load, load_constant, subtract_zero_point
from ..tensor import F16, F32, I8, I32, U8, Array, Tensor, WidenedFloat16, make_constant
from .indexing import gather


@dataclass(eq=False, kw_only=True)
class CompressedTensor(Tensor):
    """A float32 constant whose value is (data - zero_points) * scales. Only dense layers and gathers read it as is.

    `scales` and `zero_points` broadcast to the shape, or with `block`, to a shape whose last axis counts blocks.
    """

    scales: Array
    zero_points: Array
    block: int = 0
    """The number of consecutive elements that share a scale, or 0 without block quantization."""
    stored: Array | None = None
    """The packed bytes in the model file."""
    bits: int = 8
    """The number of bits for each element in `stored`."""
    stored_sign_bits: int = 0
    """The bits to flip in each byte of `stored` to get the fields of `data`, which are signed."""
    is_dequantized: bool = False
    """Whether the model computes on it in float32. Otherwise a product may quantize its other operand to 8 bits."""

    @cached_property
    def digest(self) -> str:
        """The hash of the compressed values and of the parameters that decompress them."""
        digests = [make_constant(array).digest for array in (self.values, self.scales, self.zero_points)]
        return hashlib.sha256(f"{digests} {self.block} {self.is_dequantized}".encode()).hexdigest()

    @cached_property
    def decompressed(self) -> Tensor:
        """The equivalent plain float32 constant."""
        values = self.values.astype(F32)
        if self.values.dtype == F16:
            return WidenedFloat16(self.shape, self.encoding, values, self.name)
        blocks = values.reshape(*self.shape[:-1], -1, self.block) if self.block else values[..., None]
        blocks -= self.zero_points[..., None]
        blocks *= self.scales[..., None]
        return Tensor(self.shape, self.encoding, values, self.name)

    @property
    def is_rowwise(self) -> bool:
        """Whether it is an 8-bit or float16 matrix with parameters for each row, or for each block of a row."""
        if self.rank != 2 or not self.size or self.values.dtype not in (I8, U8, F16):
            return False
        return bool(self.block) or all(array.shape[-1:] in ((), (1,)) for array in (self.zero_points, self.scales))

    def to_matrix(self, row_rank: int) -> CompressedTensor:
        """Return the matrix whose rows are the first `row_rank` axes. The last axis must not be the quantized one."""
        shape = (math.prod(self.shape[:row_rank]), math.prod(self.shape[row_rank:]))
        block = self.block or self.shape[-1]
        block_counts = (*self.shape[:-1], self.shape[-1] // block)

        def flatten(parameters: Array) -> Array:
            return np.broadcast_to(parameters, block_counts).reshape(shape[0], -1)

        return replace(
            self,
            shape=shape,
            data=self.values.reshape(shape),
            scales=flatten(self.scales),
            zero_points=flatten(self.zero_points) if self.zero_points.ndim else self.zero_points,
            block=block if block < shape[1] else 0,
        )


def sum_scaled_rows(values: Array, block_scales: Array) -> Array:
    """Return the sum of each row of the integer matrix `values`, with each block multiplied by its `block_scales`."""
    block_totals = values.reshape(*block_scales.shape, -1).sum(-1, I32)
    totals: Array = (block_totals * block_scales.astype(F32)).sum(-1, float)
    return totals


def gather_rows(builder: Builder, table: CompressedTensor, indices: Tensor) -> Tensor:
    """Return the rows of the row-wise `table` at `indices`, in float32. Only those rows are read and decompressed."""
    row_count, width = table.shape
    elements_per_byte = max(8 // table.bits, 1)
    if elements_per_byte == 1:
        rows = gather(builder, make_constant(table.values), indices, 0)
    else:
        assert table.stored is not None
        packed_table = make_constant(table.stored[: table.size // elements_per_byte].reshape(row_count, -1, 1))
        packed = cast(load(gather(builder, packed_table, indices, 0)), I32)
        if table.stored_sign_bits:
            packed ^= table.stored_sign_bits
        # Each bit field is shifted to the top of an int32 and back, which extends its sign.
        fields = [packed << shift >> 32 - table.bits for shift in range(32 - table.bits, 23, -table.bits)]
        rows = builder.concatenate([builder.add_elementwise(cast(field, I8)) for field in fields], -1)

    def load_row_parameters(parameters: Array) -> Expr:
        if parameters.size == 1:
            return load_constant(parameters.ravel(), F32)
        return cast(load(gather(builder, make_constant(parameters.reshape(row_count, -1, 1)), indices, 0)), F32)

    block_size = table.block or width
    value = load(builder.reshape(rows, (*indices.shape, width // block_size, block_size)))
    if rows.dtype == F16:
        value = cast(value, F32)
    else:
        value = subtract_zero_point(value, 0)
        if table.zero_points.any():
            value -= load_row_parameters(table.zero_points)
        value *= load_row_parameters(table.scales)
    return builder.reshape(builder.add_elementwise(value), (*indices.shape, width))
