"""The order in which the convolution kernel reads its weights: by blocks of output channels, and then by depth."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...graph.tensor import Array, Shape, ceil_div, round_up
from ..targets.micro_kernels import MicroKernel
from ..view import View, WeightPacker
from .convolution_operands import pad_to_multiple
from .low_bit_weights import WeightStorage
from .tasks import CopyTask, Task, make_fill_task

CHUNK_BYTES = 2**20
"""Constant weights are packed in chunks of about this size, so that no whole copy of them is ever in memory."""


class WeightFormat(NamedTuple):
    """The packed layout of weights, in blocks of `vectors` vectors of output channels."""

    micro_kernel: MicroKernel
    vectors: int
    bits: int = 0
    """See `WeightStorage.bits`."""

    def __str__(self) -> str:
        bits = f" {self.bits}-bit" if self.bits else ""
        return f"{self.micro_kernel}{bits} block {self.block}"

    @property
    def storage(self) -> WeightStorage:
        return WeightStorage(self.micro_kernel, self.bits)

    @property
    def block(self) -> int:
        """The number of output channels in a block."""
        return self.vectors * self.micro_kernel.lanes

    def pack_constants(
        self, source_key: str, shape: Shape, run_length: int, read_channels: Callable[[int, int, int], Array]
    ) -> View:
        """Return a view [matrices..., packed weights] of a buffer that packs constant weights on demand.

        `shape` is [matrices..., channels, taps], and each tap has `run_length` weights. `source_key` identifies their
        values. `read_channels(matrix, start, stop)` returns those of a range of channels, minus their zero point.
        """
        micro_kernel, storage = self.micro_kernel, self.storage
        *matrix_shape, channel_count, tap_count = shape
        depth = tap_count * round_up(run_length, micro_kernel.group_size)
        chunk_channels = round_up(max(CHUNK_BYTES // (depth * micro_kernel.weight.itemsize), 1), self.block)

        def iter_chunks() -> Iterator[Array]:
            for matrix in range(math.prod(matrix_shape)):
                for start in range(0, channel_count, chunk_channels):
                    weights = read_channels(matrix, start, min(start + chunk_channels, channel_count))
                    weights = _pad_runs_to_groups(micro_kernel, weights.reshape(-1, tap_count, run_length))
                    if self.bits:
                        weights = np.ascontiguousarray(weights, storage.dtype)
                    else:
                        weights = micro_kernel.convert_weights(weights)
                    yield storage.encode(self.pack_array(View.from_array(weights)))

        packer = WeightPacker(f"{source_key} {shape} {run_length} {self}", iter_chunks)
        matrix_size = round_up(channel_count, micro_kernel.lanes) * depth // storage.fields_per_element
        return View.make_dense((*matrix_shape, matrix_size), storage.dtype, packer=packer)

    def pack_scales(self, scales: Array) -> View:
        """Return `scales`, of shape [channels, blocks of inputs], in the order that the kernel reads them."""
        padded = pad_to_multiple(scales, 0, self.micro_kernel.lanes)
        last_block_start = len(scales) // self.block * self.block
        whole_blocks = padded[:last_block_start].reshape(-1, self.block, scales.shape[1]).transpose(0, 2, 1)
        return View.from_array(np.concatenate([whole_blocks.ravel(), padded[last_block_start:].T.ravel()]))

    def pack_at_run_time(self, source: View) -> tuple[View, list[Task]]:
        """Return a view for the packed form of `source` [..., channels of one panel, depth], and tasks that fill it."""
        packed = View.make_dense(self._get_packed_shape(source), source.dtype)
        regions = self._list_regions(source, packed)
        return packed, [CopyTask(target, values) if values else make_fill_task(target, 0) for target, values in regions]

    def pack_array(self, source: View) -> Array:
        """Return the packed form of the constant `source` [..., channels, depth], in its own type."""
        packed = np.zeros(self._get_packed_shape(source), source.dtype)
        for target, values in self._list_regions(source, View.from_array(packed)):
            if values:  # numpy copies short rows slowly, so each innermost row is copied as one element.
                row_bytes = target.shape[-1] * source.dtype.itemsize
                row_dtype = np.dtype(f"V{row_bytes}" if row_bytes > 8 else f"u{row_bytes}")
                target.to_array().view(row_dtype)[...] = values.to_array().view(row_dtype)
        return packed

    def _get_packed_shape(self, source: View) -> Shape:
        *outer_shape, channel_count, depth = source.shape
        return (*outer_shape, round_up(channel_count, self.micro_kernel.lanes) * depth)

    def _list_regions(self, source: View, packed: View) -> list[tuple[View, View | None]]:
        """Return each nonempty strided region of `packed`, with its view in `source`, or with None if it is padding.

        The regions are the whole blocks, the last block's whole vectors, its last vector's channels, and the padding.
        """
        *outer_shape, channel_count, depth = source.shape
        channel_stride, depth_stride = source.strides[-2:]
        micro_kernel, block = self.micro_kernel, self.block
        lanes, group_size = micro_kernel.lanes, micro_kernel.group_size
        part_size, register_size = group_size // micro_kernel.group_parts, lanes * group_size

        def make_region(first: int, channel_shape: tuple[int, int, int], block_vectors: int) -> tuple[View, View]:
            """Return the two views of the channels [blocks, vectors, lanes] that start at channel `first`."""
            shape = (*outer_shape, *channel_shape, depth // group_size, micro_kernel.group_parts, part_size)
            strides = (block * depth, register_size, part_size, block_vectors * register_size, lanes * part_size, 1)
            offset = first // block * block * depth + first % block // lanes * register_size + first % lanes * part_size
            target = packed._replace(shape=shape, strides=packed.strides[:-1] + strides, offset=offset)
            source_strides = (
                *source.strides[:-2],
                *(channel_stride * step for step in (block, lanes, 1)),
                *(depth_stride * step for step in (group_size, part_size, 1)),
            )
            return target, source._replace(shape=shape, strides=source_strides).shift(first * channel_stride)

        block_count, remainder = divmod(channel_count, block)
        last_block_vectors = ceil_div(remainder, lanes)
        regions: list[tuple[View, View | None]] = [
            make_region(0, (block_count, self.vectors, lanes), self.vectors),
            make_region(channel_count - remainder, (1, remainder // lanes, lanes), last_block_vectors),
            make_region(channel_count - remainder % lanes, (1, 1, remainder % lanes), last_block_vectors),
            (make_region(channel_count, (1, 1, -remainder % lanes), last_block_vectors)[0], None),
        ]
        return [(target, values) for target, values in regions if 0 not in target.shape]


def _pad_runs_to_groups(micro_kernel: MicroKernel, weights: Array) -> Array:
    """Return `weights` [channels, taps, run length] as [channels, depth], with each run padded to whole groups.

    If a run's last group overlaps the previous one, it gets zeros for the inputs that the previous one has covered.
    """
    run_length, group_size = weights.shape[-1], micro_kernel.group_size
    if run_length > group_size and run_length % group_size and micro_kernel.overlaps_groups:
        weights = np.insert(weights, [run_length - run_length % group_size] * (-run_length % group_size), 0, axis=-1)
    return pad_to_multiple(weights, 2, group_size).reshape(len(weights), -1)
