"""The memory layouts of a low-bit dense layer's weights and inputs.

The weights of a block of channels are one stream, in which each scale block is followed by its scales. A row of inputs
is a sequence of segments, each of which is followed by its header.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....graph.layers import Convolution
from ....graph.tensor import F32, I8, I32, U8, Array, DType, ceil_div, round_up
from ...language import Pointer, Value
from ...targets.low_bit_micro_kernels import LowBitMicroKernel
from ...view import View, WeightPacker
from ..convolution_operands import pad_to_multiple, subtract_weight_zero_point
from ..packing import CHUNK_BYTES

STEP_INPUTS = 32
"""The inputs in one iteration of the inner loop. The depth and the size of a scale block are multiples of this."""
PAIRED_SCALES = np.dtype("u2")
"""The storage of scales that bfloat16 holds exactly. An int32 lane has those of two vectors, and one operation on it
gives either as float32. Converting from float16 takes a Cortex-A76 four times as long."""


class LowBitLayout(NamedTuple):
    """The layouts for `micro_kernel` and a row of `depth` inputs."""

    micro_kernel: LowBitMicroKernel
    depth: int
    block_inputs: int
    """The number of inputs that share a scale. It is `depth` if the weights have no block scales."""
    scale_dtype: DType | None
    """The storage of the block scales, or None if there are none."""

    @staticmethod
    def from_layer(layer: Convolution, micro_kernel: LowBitMicroKernel) -> LowBitLayout:
        depth = layer.weights.shape[-1]
        if not layer.block_scales:
            return LowBitLayout(micro_kernel, depth, depth, None)
        scales = layer.block_scales.values
        is_bfloat16 = not (scales.astype(F32).view(np.uint32) & 0xFFFF).any()
        scale_dtype = PAIRED_SCALES if is_bfloat16 else scales.dtype
        return LowBitLayout(micro_kernel, depth, depth // scales.shape[1], scale_dtype)

    @property
    def block_channels(self) -> int:
        return self.micro_kernel.block_vectors * self.micro_kernel.lanes

    @property
    def segment_inputs(self) -> int:
        """The length of the longest equal segments of a scale block that the accumulators can sum."""
        max_inputs = min(self.micro_kernel.max_segment_inputs, self.block_inputs)
        return next(count for count in range(max_inputs, 0, -STEP_INPUTS) if self.block_inputs % count == 0)

    @property
    def segment_bytes(self) -> int:
        return self.segment_inputs + self.micro_kernel.header_bytes

    @property
    def row_bytes(self) -> int:
        return self.depth // self.segment_inputs * self.segment_bytes

    @property
    def scale_bytes(self) -> int:
        """The size of the scales that follow the weights of one scale block."""
        return 0 if self.scale_dtype is None else self.block_channels * self.scale_dtype.itemsize

    @property
    def stream_bytes(self) -> int:
        """The size of the weights and scales of one block of channels."""
        return self.count_weight_bytes(self.depth) + self.depth // self.block_inputs * self.scale_bytes

    def count_weight_bytes(self, input_count: int) -> int:
        """Return the size of a block of channels' weights for `input_count` inputs."""
        return input_count * self.block_channels // self.micro_kernel.field_count

    def load_scales(self, source: Pointer) -> list[Value]:
        """Load the scales at `source`, as one float32 register for each vector of a block of channels."""
        assert self.scale_dtype is not None
        isa, lanes, vector_count = self.micro_kernel.isa, self.micro_kernel.lanes, self.micro_kernel.block_vectors
        if self.scale_dtype != PAIRED_SCALES:
            scales = source.cast(self.scale_dtype)
            return [isa.cast((scales + index * lanes).load(lanes), F32) for index in range(vector_count)]
        pairs = [(source.cast(I32) + index * lanes).load(lanes) for index in range(vector_count // 2)]
        return [bits.bitcast(F32) for pair in pairs for bits in (pair << 16, pair & -0x10000)]

    def pack_weights(self, layer: Convolution) -> View:
        """Return a view of a buffer that packs the weights and block scales of `layer` on demand."""
        weights, block_scales = layer.weights, layer.block_scales
        channel_count, zero_point = weights.shape[0], weights.encoding.zero_point
        chunk_channels = round_up(max(CHUNK_BYTES // self.depth, 1), self.block_channels)

        def iter_chunks() -> Iterator[Array]:
            for start in range(0, channel_count, chunk_channels):
                channels = slice(start, start + chunk_channels)
                parts = [self._encode_weights(subtract_weight_zero_point(weights.values[channels], zero_point))]
                if block_scales:
                    parts.append(self._encode_scales(block_scales.values[channels]))
                yield np.concatenate(parts, axis=2)

        micro_kernel = self.micro_kernel
        key = f"{weights.digest} {zero_point} {block_scales and block_scales.digest} {micro_kernel} {micro_kernel.bits}"
        size = ceil_div(channel_count, self.block_channels) * self.stream_bytes
        return View.make_dense((size,), I8, packer=WeightPacker(key, iter_chunks))

    def _encode_weights(self, weights: Array) -> Array:
        """Return `weights` [channels, depth] as bytes [blocks of channels, scale blocks, bytes]."""
        micro_kernel = self.micro_kernel
        padded = np.ascontiguousarray(pad_to_multiple(weights, 0, self.block_channels), I8)
        block_count = len(padded) // self.block_channels
        # A lane's part of a group is moved as one integer, since numpy copies short rows slowly.
        parts = padded.view(f"u{micro_kernel.group_size // micro_kernel.group_parts}")
        parts = parts.reshape(block_count, micro_kernel.block_vectors, micro_kernel.lanes, -1, micro_kernel.group_parts)
        # Fields are combined before the transposition, which then has fewer bytes to move.
        fields = parts.reshape(-1, micro_kernel.field_count, parts[0, 0].size).view(I8)
        encoded = micro_kernel.encode_weights(fields).view(parts.dtype).reshape(block_count, -1, *parts.shape[2:])
        registers = np.ascontiguousarray(encoded.transpose(0, 3, 1, 4, 2))
        return registers.reshape(block_count, self.depth // self.block_inputs, -1).view(U8)

    def _encode_scales(self, scales: Array) -> Array:
        """Return `scales` [channels, scale blocks] as bytes [blocks of channels, scale blocks, bytes]."""
        padded = pad_to_multiple(scales, 0, self.block_channels)
        ordered = padded.reshape(-1, self.block_channels, scales.shape[1]).transpose(0, 2, 1)
        if self.scale_dtype == PAIRED_SCALES:
            halves = (ordered.astype(F32).view(np.uint32) >> 16).astype(PAIRED_SCALES)
            pairs = halves.reshape(*ordered.shape[:2], -1, 2, self.micro_kernel.lanes).swapaxes(-1, -2)
            ordered = pairs.reshape(ordered.shape)
        return np.ascontiguousarray(ordered).view(U8)
