"""The few weights of an 8-bit convolution that are too large for its micro-kernel.

uint8 weights minus their zero point can need nine bits, but usually only the extremes that set the tensor's scale do.
The packed weights are then clipped, and each block of channels has a list of extra groups with the excess.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...graph.layers import Convolution
from ...graph.tensor import BYTES, I8, I32, I64, Array
from ..language import Pointer, Value
from ..targets.micro_kernels import MicroKernel, WeightRange
from ..view import View
from .axes import Axis, Operands
from .convolution_operands import get_weight_range
from .loop_nest import Cursor
from .packing import WeightFormat

CLIPPED_RANGE = WeightRange(-127, 127)
"""Every 8-bit micro-kernel is exact for weights in this range."""
CHANNELS_PER_OUTLIER = 8
"""With more outliers than this allows, their groups would cost more than a correction of every sum."""
MAX_SEARCHED_WEIGHTS = 2**24
"""The search needs a byte of memory for each weight."""


def find_outliers(layer: Convolution) -> Array | None:
    """Return the flat indices of the weights outside `CLIPPED_RANGE`, or None if `layer` cannot list them."""
    weights = layer.weights
    is_supported = layer.has_plain_weights and layer.groups == 1 and not (layer.block_scales or layer.zero_points)
    if not is_supported or weights.dtype not in BYTES or not 0 < weights.size <= MAX_SEARCHED_WEIGHTS:
        return None
    values, zero_point = weights.values.ravel(), weights.encoding.zero_point
    lowest, highest = np.clip(np.add(CLIPPED_RANGE, zero_point), np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
    is_outlier = (values < values.dtype.type(lowest)) | (values > values.dtype.type(highest))
    if np.count_nonzero(is_outlier) > 2 + weights.shape[0] // CHANNELS_PER_OUTLIER:
        return None
    return np.flatnonzero(is_outlier)


def get_packed_weight_range(layer: Convolution) -> WeightRange | None:
    """Return the range of the weights of `layer` that an 8-bit micro-kernel must support, or None if it is unknown."""
    weight_range = get_weight_range(layer.weights)
    if weight_range and not CLIPPED_RANGE.contains(weight_range) and find_outliers(layer) is not None:
        return CLIPPED_RANGE
    return weight_range


def needs_clipping(layer: Convolution, micro_kernel: MicroKernel) -> bool:
    """Return whether `layer` has constant weights that `micro_kernel` does not support."""
    if micro_kernel.weight != I8 or not layer.has_plain_weights:
        return False
    weight_range = get_weight_range(layer.weights)
    return weight_range is not None and not WeightRange(micro_kernel.lowest_byte_weight, 127).contains(weight_range)


def pack_outliers(layer: Convolution, weight_format: WeightFormat, taps: Sequence[Axis], run_length: int) -> Operands:
    """Return the operands of `iter_outlier_groups`, for a window with a run of `run_length` inputs at each of `taps`.

    "outlier_starts" has the first group of each channel's block, and of the end of the channels. For each group,
    "outlier_indices" has its start in the run and then its index along each tap, and "outlier_weights" has a block.
    """
    outliers = find_outliers(layer)
    assert outliers is not None
    channel_count, block = layer.weights.shape[0], weight_format.block
    group_size = weight_format.micro_kernel.group_size
    excesses = layer.weights.values.ravel()[outliers].astype(I32) - layer.weights.encoding.zero_point
    excesses -= excesses.clip(*CLIPPED_RANGE)
    coordinates = np.unravel_index(outliers, (channel_count, *(tap.extent for tap in taps), run_length))
    first_channels, indices, packed_blocks = [], [], []
    for channel, *tap_indices, run_index, excess in zip(*coordinates, excesses):
        first_channel = channel // block * block
        start = min(run_index, max(run_length - group_size, 0))
        while excess:  # An excess of 128 needs two groups.
            weights = np.zeros((min(block, channel_count - first_channel), group_size), I8)
            part = weights[channel - first_channel, run_index - start] = np.clip(excess, *CLIPPED_RANGE)
            excess -= part
            first_channels.append(first_channel)
            indices.append([start, *tap_indices])
            packed_blocks.append(np.resize(weight_format.pack_array(View.from_array(weights)), block * group_size))
    return {
        "outlier_starts": View.from_array(np.searchsorted(first_channels, range(channel_count + block)).astype(I32)),
        "outlier_indices": View.from_array(np.array(indices, I32)),
        "outlier_weights": View.from_array(np.array(packed_blocks, I8)),
    }


def iter_outlier_groups(
    cursor: Cursor, weight_format: WeightFormat, taps: Sequence[Axis], sums: list[Value]
) -> Iterator[tuple[Pointer, Pointer]]:
    """Emit a loop that carries `sums` over the groups of the block at `cursor`. Yield their inputs and weights."""
    first, end = cursor["outlier_starts"][0], cursor["outlier_starts"][weight_format.block]
    with cursor.function.if_then(first < end, sums, is_unlikely=True):
        for index in cursor.function.for_range(end - first, sums):
            indices = cursor["outlier_indices"] + (first + index) * (len(taps) + 1)
            source = cursor["input"] + indices[0]
            for axis_index, tap in enumerate(taps, 1):
                source += indices[axis_index].cast(I64) * tap.strides["input"]
            group_weights = weight_format.block * weight_format.micro_kernel.group_size
            yield source, cursor["outlier_weights"] + (first + index) * group_weights
