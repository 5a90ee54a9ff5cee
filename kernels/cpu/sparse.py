"""Pointwise convolutions whose weights are mostly zero. Vectors lie along positions, so that each zero is skipped."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph.expression import load
from ...graph.layers import Convolution
from ...graph.tensor import F32, I32, I64, Array, Encoding, Tensor, ceil_div
from ..language import Value, round_up_to_power_of_two
from ..targets.portable import InstructionSet
from ..view import View
from .axes import make_axis, tile_axis
from .loop_nest import Cursor, Kernel, make_launch
from .tasks import CopyTask, ElementwiseTask, TaskStages


class SparseMethod(NamedTuple):
    """The method that skips zero weights. It transposes the input and the output to one plane for each channel."""

    max_tile_vectors: int
    """The positions are divided into the fewest equal tiles of at most this many vectors."""

    @property
    def name(self) -> str:
        return "sparse"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class SparseProduct(Kernel):
    """Computes all output channels of `position_count` positions in each item. The input and output are planar.

    For each output channel, "terms" has the bias and the term count, and then each term's weight and input channel.
    "all_terms" also has the zero weights. It is used if an input is not finite, since zero times that is NaN.
    """

    position_count: int
    input_channels: int
    output_channels: int
    plane_stride: int
    channel_mask: int
    """If nonzero, a term is one word: its channel is in these bits, which are zero in every weight."""

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        function, lanes = cursor.function, isa.lanes
        vector_lengths = {
            start: min(self.position_count - start, lanes) for start in range(0, self.position_count, lanes)
        }

        def load_plane(offset: Value | int) -> list[Value]:
            plane = cursor["input"] + offset
            return [isa.load(plane + start, length, lanes) for start, length in vector_lengths.items()]

        input_sums = [function.make_constant(0, F32, lanes)] * len(vector_lengths)
        for channel in function.for_range(function.make_constant(self.input_channels, I32), input_sums):
            input_sums[:] = map(Value.__add__, input_sums, load_plane(channel * self.plane_stride))
        has_non_finite = (~(abs(sum(input_sums[1:], input_sums[0])) < math.inf)).reduce_or()
        table = has_non_finite.select(cursor["all_terms"].address, cursor["terms"].address).as_pointer(I32)
        pointers = [cursor["output"], table]
        for _ in function.repeat_times(self.output_channels, pointers):
            output, header = pointers
            sums = [header.cast(F32).load().splat(lanes)] * len(vector_lengths)
            term = [header + 2]
            for _ in function.repeat_times(header[1], sums, term):
                if self.channel_mask:
                    word = term[0].load()
                    weight, channel = (word & ~self.channel_mask).bitcast(F32), word & self.channel_mask
                else:
                    weight, channel = term[0].cast(F32).load(), term[0][1]
                plane = load_plane(channel.cast(I64) * self.plane_stride)
                sums[:] = [isa.multiply_add(inputs, weight, total) for inputs, total in zip(plane, sums)]
                term[0] += 1 if self.channel_mask else 2
            for (start, length), total in zip(vector_lengths.items(), sums):
                isa.store(output + start, total, length)
            pointers[:] = output + self.plane_stride, term[0]


def lower_sparse_convolution(
    isa: InstructionSet, layer: Convolution, tensor_views: Mapping[Tensor, View], method: SparseMethod
) -> TaskStages:
    position_shape, output_channels = layer.output.shape[:-1], layer.output.shape[-1]
    position_count = math.prod(position_shape)
    weights, bias = layer.weights.values.reshape(output_channels, -1), layer.bias.values
    input_channels = weights.shape[1]
    plane_stride = (ceil_div(position_count, 16) | 1) * 16  # An odd number of cache lines avoids set conflicts.

    def allocate_planes(channel_count: int) -> View:
        strides = (*View.make_dense(position_shape, F32).strides, plane_stride)
        planes = View.make_dense((channel_count, plane_stride), F32)
        return planes._replace(shape=(*position_shape, channel_count), strides=strides)

    input_planes, output_planes = allocate_planes(input_channels), allocate_planes(output_channels)
    channel_mask = round_up_to_power_of_two(input_channels) - 1
    if (weights.view(I32) & channel_mask).any():  # Weights that were stored as float16 have 13 bits to spare.
        channel_mask = 0
    terms = _pack_terms(weights, bias, weights != 0, channel_mask)
    all_terms = _pack_terms(weights, bias, np.ones_like(weights, bool), channel_mask)
    vector_count = ceil_div(position_count, isa.lanes)
    tile_positions = ceil_div(vector_count, ceil_div(vector_count, method.max_tile_vectors)) * isa.lanes
    operands = {"output": output_planes, "input": input_planes, "terms": terms, "all_terms": all_terms}
    launches = []
    for tiled in tile_axis(operands, make_axis(position_count, output=1, input=1), tile_positions):
        kernel = partial(
            SparseProduct,
            position_count=tiled.tile.extent,
            input_channels=input_channels,
            output_channels=output_channels,
            plane_stride=plane_stride,
            channel_mask=channel_mask,
        )
        cycles = int(np.count_nonzero(weights)) * tiled.tile.extent // isa.lanes
        launches.append(make_launch(kernel, tiled.operands, [tiled.tiles], cycles))
    stages: TaskStages = [[CopyTask(input_planes, tensor_views[layer.input])], launches]

    output, sums = tensor_views[layer.output], Tensor(layer.output.shape, Encoding(F32))
    epilogue = layer.expression.rewrite(lambda node: load(sums) if node.op == "result" else None)
    if epilogue.op == "load":
        return [*stages, [CopyTask(output, output_planes)]]
    dense_sums = View.make_dense(sums.shape, F32)
    epilogue_task = ElementwiseTask(output, epilogue, {**tensor_views, sums: dense_sums})
    return [*stages, [CopyTask(dense_sums, output_planes)], [epilogue_task]]


def _pack_terms(weights: Array, bias: Array, is_included: Array, channel_mask: int) -> View:
    """Return the int32 table that `SparseProduct` reads, with a term for each weight where `is_included` is true."""
    is_included[:, 0] |= ~is_included.any(axis=1)  # The generated loop runs at least once.
    channels = np.broadcast_to(np.arange(weights.shape[1], dtype=I32), weights.shape)
    words = [weights.view(I32) | channels] if channel_mask else [weights.view(I32), channels]
    terms = np.stack(words, axis=-1).reshape(len(weights), -1)
    table = np.column_stack([bias.view(I32), is_included.sum(axis=1, dtype=I32), terms])
    is_stored = np.column_stack([np.ones((len(weights), 2), bool), is_included.repeat(len(words), axis=1)])
    return View.from_array(table[is_stored])
