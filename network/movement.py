"""Layers that move elements. Their axes count in the tensor's own layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..graph.builder import normalize_axis, replace_item
from ..graph.tensor import Shape, Tensor, require
from .layer import BuildContext, Layer


class _Movement(Layer):
    """A layer that only moves elements, and so needs no float16 conversion."""

    is_arithmetic = False


def _compute_origins(parts: Sequence[Shape], axis: int) -> list[Shape]:
    """Return the coordinates of each shape in `parts` when they are concatenated along `axis`."""
    rank = len(parts[0])
    return [
        replace_item((0,) * rank, axis % rank, start)
        for start in accumulate((part[axis] for part in parts[:-1]), initial=0)
    ]


@dataclass(frozen=True)
class Reshape(_Movement):
    """Reshapes the input to `shape`, in which one extent may be -1."""

    shape: Sequence[int]

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        return context.builder.reshape(inputs[0], self.shape)


@dataclass(frozen=True)
class Flatten(_Movement):
    """Merges all axes except the first."""

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        return context.builder.reshape(inputs[0], (*inputs[0].shape[:1], -1))


@dataclass(frozen=True)
class Permute(_Movement):
    """Permutes axes by `order`, as `numpy.transpose` does. The result has `layout`, by default the input's."""

    order: Sequence[int]
    layout: str | None = None

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        return context.builder.transpose(inputs[0], self.order)


@dataclass(frozen=True)
class ChannelShuffle(_Movement):
    """Interleaves the channels of `groups` equal groups."""

    groups: int

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        def compute(x: Tensor) -> Tensor:
            require(
                self.groups > 0 and x.shape[3] % self.groups == 0,
                f"{x.shape[3]} channels do not make {self.groups} groups",
            )
            grouped = context.builder.reshape(x, (*x.shape[:3], self.groups, x.shape[3] // self.groups))
            return context.builder.reshape(context.builder.transpose(grouped, (0, 1, 2, 4, 3)), x.shape)

        return context.apply_channels_last(inputs[0], compute)


@dataclass(frozen=True)
class Concatenate(_Movement):
    """Concatenates along `axis`, by default the channels. The result has the first input's quantization."""

    axis: int | None = None
    input_count = None

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        require(len({x.encoding.quantization is None for x in inputs}) == 1, "only some of its inputs are quantized")
        operands = [context.builder.convert(x, inputs[0].encoding) for x in inputs]
        return context.builder.concatenate(operands, context.channel_axis if self.axis is None else self.axis)

    def find_sub_tensor_origins(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> list[Shape]:
        return _compute_origins(inputs, _find_split_axis(inputs[0], outputs[0]))


@dataclass(frozen=True)
class Split(_Movement):
    """Splits along `axis`, by default the channels. `parts` is a count of equal parts, or their lengths."""

    parts: int | Sequence[int]
    axis: int | None = None

    def build(self, context: BuildContext, *inputs: Tensor) -> list[Tensor]:
        [x] = inputs
        axis = normalize_axis(context.channel_axis if self.axis is None else self.axis, x.rank)
        lengths = [x.shape[axis] // max(self.parts, 1)] * self.parts if isinstance(self.parts, int) else self.parts
        return context.builder.split(x, axis, lengths)

    def find_sub_tensor_origins(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> list[Shape]:
        return _compute_origins(outputs, _find_split_axis(inputs[0], outputs[0]))


@dataclass(frozen=True)
class StridedSlice(_Movement):
    """Computes `x[starts[0]:ends[0]:strides[0], ...]` as Python does. Later axes are not sliced."""

    starts: Sequence[int | None]
    ends: Sequence[int | None]
    strides: Sequence[int] = ()

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        ranges = self._compute_ranges(inputs[0].shape)
        return context.builder.slice(
            inputs[0], [indices.start for indices in ranges], [*map(len, ranges)], [indices.step for indices in ranges]
        )

    def find_sub_tensor_origins(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> list[Shape] | None:
        if not set(self.strides) <= {1} or 0 in outputs[0]:
            return None
        return [tuple(indices.start for indices in self._compute_ranges(inputs[0]))]

    def _compute_ranges(self, shape: Shape) -> list[range]:
        strides = self.strides or [1] * len(self.starts)
        is_valid = len(self.starts) == len(self.ends) == len(strides) <= len(shape) and all(strides)
        require(
            is_valid, f"starts, ends and strides must be equally many, for up to {len(shape)} axes, and no stride zero"
        )
        slices = [*map(slice, self.starts, self.ends, strides), *[slice(None)] * len(shape)]
        return [range(extent)[axis_slice] for extent, axis_slice in zip(shape, slices)]


class Slice(StridedSlice):
    """A `StridedSlice` whose strides are all 1."""

    def __init__(self, starts: Sequence[int | None], ends: Sequence[int | None]) -> None:
        super().__init__(starts, ends)


@dataclass(frozen=True)
class Pad(_Movement):
    """Adds zeros to each axis. `padding` has a (before, after) pair for each."""

    padding: Sequence[Sequence[int]]

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        require(all(len(sides) == 2 for sides in self.padding), "each axis needs an amount before and one after")
        return context.builder.pad(inputs[0], self.padding)


def _find_split_axis(part: Shape, whole: Shape) -> int:
    return next((axis for axis, extent in enumerate(part) if extent != whole[axis]), 0)
