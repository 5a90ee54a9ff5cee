"""The layout and normalization of an image input, and the mapping between its coordinates and a frame's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.cpu.samplers import Area
from ..graph.tensor import I8, Array, Shape
from .metadata import TensorMetadata

TensorDetails = Mapping[str, Any]
"""An entry of the host's `get_input_details()` or `get_output_details()`."""
Fit = Literal["stretch", "crop", "letterbox"]
LETTERBOX_GREY = 114
_DEFAULT_MEAN = _DEFAULT_STD = (127.5,)


class ImageShape(NamedTuple):
    """The dimensions of a tensor that holds one image."""

    height: int
    width: int
    channels: int
    is_planar: bool
    """Whether the channel axis comes first (CHW), not last (HWC)."""


def parse_image_shape(shape: Shape, channel_counts: Sequence[int] = (1, 3, 4)) -> ImageShape | None:
    """Interpret `shape` as one HWC or CHW image with one of `channel_counts`. Return None if it is neither."""
    match shape:
        case (1, height, width, channels) | (height, width, channels) if channels in channel_counts:
            return ImageShape(height, width, channels, False)
        case (1, channels, height, width) | (channels, height, width) if channels in channel_counts:
            return ImageShape(height, width, channels, True)
    return None


class Normalization(NamedTuple):
    """An affine map for each channel: a pixel value from 0 to 255 is stored as `value * scale + offset`."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    description: str


def choose_normalization(
    details: TensorDetails, channel_count: int, metadata: TensorMetadata, mean: ArrayLike | None, std: ArrayLike | None
) -> Normalization:
    """Return the normalization and quantization of the input that `details` describes, as one affine map.

    `mean` and `std` take precedence over `metadata`. Without either, pixels span the range of an 8-bit input.
    """
    dtype = np.dtype(details["dtype"])
    scale, zero_point = details["quantization"]
    is_integer = dtype.kind in "iu"
    is_explicit = mean is not None or std is not None
    lowest = -128 if dtype == I8 else 0
    raw_pixels = Normalization(
        (1,) * channel_count, (lowest,) * channel_count, f"pixels stored from {lowest} to {lowest + 255}"
    )
    if is_integer and not is_explicit and (not scale or (dtype.itemsize == 1 and not metadata.std)):
        return raw_pixels
    means = _broadcast_to_channels("mean", (metadata.mean or _DEFAULT_MEAN) if mean is None else mean, channel_count)
    deviations = _broadcast_to_channels("std", (metadata.std or _DEFAULT_STD) if std is None else std, channel_count)
    if not deviations.all():
        raise ValueError(f"the std cannot be zero, got {_format_channel_values(deviations)}")
    if not (scale and is_integer):
        scale, zero_point = 1, 0
    scales = 1 / deviations / scale
    offsets = zero_point - means / deviations / scale
    if dtype.itemsize == 1 and not is_explicit:
        # A model that was quantized for raw pixels differs from them at 0 and 255 only by the rounding of its scale.
        endpoint_errors = np.abs([offsets - lowest, (scales - 1) * 255 + offsets - lowest])
        if endpoint_errors.max() < 1.5:
            return raw_pixels
    description = f"(pixel - {_format_channel_values(means)}) / {_format_channel_values(deviations)}"
    return Normalization(tuple(scales.tolist()), tuple(offsets.tolist()), description)


def _format_channel_values(values: Array) -> str:
    """Join `values` with commas, or format only the first if all are equal."""
    return ",".join(f"{value:g}" for value in (values if np.ptp(values) else values[:1]))


def _broadcast_to_channels(name: str, values: ArrayLike, channel_count: int) -> Array:
    """Return `channel_count` finite floats from `values`, or raise `ValueError` about the parameter `name`."""
    try:
        return np.broadcast_to(np.asarray_chkfinite(values, float), channel_count)
    except ValueError:
        raise ValueError(
            f"the {name} must be one number, or one for each of {channel_count} channels, not {values!r}"
        ) from None


@dataclass(frozen=True)
class FrameMapping:
    """Maps the region `source` of a frame to the region `target` of an input. Each is (x, y, width, height)."""

    source: Area
    target: Area
    input_size: tuple[int, int]
    """The input's width and height."""

    def to_frame(self, points: ArrayLike, normalized: bool = False) -> Array:
        """Map `points` from the input's pixels to the frame's. If `normalized`, they are fractions of `input_size`.

        The last axis alternates x and y, so it may be a point, or a box as left, top, right and bottom.
        """
        coordinates = np.asarray(points, float)
        pairs = coordinates.reshape(*coordinates.shape[:-1], coordinates.shape[-1] // 2, 2)
        if normalized:
            pairs = pairs * self.input_size
        mapped: Array = (pairs - self.target[:2]) * np.divide(self.source[2:], self.target[2:]) + self.source[:2]
        return mapped.reshape(coordinates.shape)


def fit_region(region: Area, width: int, height: int, fit: Fit) -> FrameMapping:
    """Return the mapping that stretches, crops or letterboxes `region` of a frame to `width` by `height` pixels."""
    source, target = region, Area(0, 0, width, height)
    if fit == "crop":
        source = _find_centred_area(source, width / height)
    elif fit == "letterbox":
        target = _find_centred_area(target, region.width / region.height)
    return FrameMapping(source, target, (width, height))


def _find_centred_area(outer: Area, aspect_ratio: float) -> Area:
    """Return the largest area in the centre of `outer` whose ratio of width to height is `aspect_ratio`."""
    width = max(min(outer.width, round(outer.height * aspect_ratio)), 1)
    height = max(min(outer.height, round(outer.width / aspect_ratio)), 1)
    return Area(outer.x + (outer.width - width) // 2, outer.y + (outer.height - height) // 2, width, height)
