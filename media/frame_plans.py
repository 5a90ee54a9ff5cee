"""Plans the conversion of camera frames with a given layout into a model's image input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.cpu.samplers import Area, ChannelLayout, SamplingPlan, plan_resampling
from ..compiler.settings import Settings
from ..graph.tensor import F16, F32, I8, I16, U8, Array
from ..kernels.targets.portable import SHUFFLE_BYTES
from ..kernels.view import View
from .metadata import TensorMetadata
from .pixel_formats import FORMATS, YUV_FORMATS, FrameLayout, get_colour_matrix
from .pixels import LETTERBOX_GREY, Fit, FrameMapping, TensorDetails, fit_region, parse_image_shape
from .preprocessing import choose_preprocessing
from .tensors import round_to_dtype


class FramePlan(NamedTuple):
    """The steps that convert a frame of one layout and region into the input tensor."""

    mapping: FrameMapping
    sampling: SamplingPlan
    offset_bytes: int
    """The offset of `mapping.target` in the input tensor."""
    borders: Sequence[tuple[Any, Array]]
    """The letterbox borders: for each, a numpy index into the input tensor and one row of fill values."""
    gather_offsets: Array | None
    """For a frame that is too narrow for the kernel's vector loads, the byte offsets that gather a wider copy."""


class FramePlanner:
    """Chooses the preprocessing for one image input, and builds a `FramePlan` for each frame geometry."""

    def __init__(
        self,
        details: TensorDetails,
        metadata: TensorMetadata,
        format: str,
        fit: Fit | None,
        colour_space: str | None,
        mean: ArrayLike | None,
        std: ArrayLike | None,
        channel_order: str | None,
        fill: ArrayLike = LETTERBOX_GREY,
    ) -> None:
        if format not in FORMATS:
            raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
        self._dtype = np.dtype(details["dtype"])
        image_shape = parse_image_shape(tuple(map(int, details["shape"])), (1, 3))
        assert image_shape
        if self._dtype not in (F32, F16, U8, I8, I16):
            raise ValueError(f"input '{details['name']}' is {self._dtype}, which frame preprocessing does not support")
        self._image_shape = image_shape
        self._preprocessing = choose_preprocessing(details, image_shape, metadata, fit, channel_order, mean, std)
        self._colour_matrix = None
        self.description = self._preprocessing.description
        if format in YUV_FORMATS:
            colour_space = colour_space or YUV_FORMATS[format]
            self._colour_matrix = get_colour_matrix(colour_space)
            self.description = f"{colour_space} colours, {self.description}"
        normalization = self._preprocessing.normalization
        self._fill = round_to_dtype(np.asarray(fill) * normalization.scales + normalization.offsets, self._dtype)

    def plan_frame(
        self, layout: FrameLayout, region: Area | None, settings: Settings, is_dynamic: bool = False
    ) -> FramePlan:
        """Return the plan for `region` of a frame with `layout`, or for the whole frame if `region` is None.

        If `is_dynamic`, the plan's kernel is the same for every `layout` and `region`.
        """
        height, width, depth, is_planar = self._image_shape
        region = region or Area(0, 0, layout.width, layout.height)
        fits_horizontally = 0 <= region.x < region.x + region.width <= layout.width
        fits_vertically = 0 <= region.y < region.y + region.height <= layout.height
        if not (fits_horizontally and fits_vertically):
            raise ValueError(f"the region {tuple(region)} does not lie in a frame of {layout.width}x{layout.height}")
        mapping = fit_region(region, width, height, self._preprocessing.fit)
        gather_offsets = None
        row_spans = (abs(channel.step) * ((layout.width - 1) >> channel.shifts[0]) for channel in layout.channels)
        if min(row_spans) < SHUFFLE_BYTES:
            gather_offsets, layout = _widen_layout(layout)
        channels = layout.channels
        colour_matrix = self._colour_matrix
        if self._preprocessing.is_bgr and colour_matrix:
            colour_matrix = colour_matrix._replace(chroma=colour_matrix.chroma[::-1])
        elif self._preprocessing.is_bgr:
            channels = channels[::-1]
        target = mapping.target
        strides = (width, 1, width * height) if is_planar else (width * depth, depth, 1)
        view = View.make_dense((target.height, target.width, depth), self._dtype)._replace(strides=strides)
        # The kernel may overwrite these margins, because the borders are filled after it has run.
        row_margins = (target.x, width - target.x - target.width) if is_dynamic else None
        scales, offsets, _ = self._preprocessing.normalization
        sampling = plan_resampling(
            channels, layout.width, mapping.source, view, colour_matrix, scales, offsets, settings, row_margins
        )
        offset_bytes = (target.y * strides[0] + target.x * strides[1]) * self._dtype.itemsize
        return FramePlan(mapping, sampling, offset_bytes, self._plan_borders(target), gather_offsets)

    def _plan_borders(self, target: Area) -> list[tuple[Any, Array]]:
        """Return `FramePlan.borders` for the non-empty strips of the input above, below and beside `target`."""
        height, width, _, is_planar = self._image_shape
        top, bottom = target.y, target.y + target.height
        borders: list[tuple[Any, Array]] = []
        for rows, columns in [
            (slice(0, top), slice(0, width)),
            (slice(bottom, height), slice(0, width)),
            (slice(top, bottom), slice(0, target.x)),
            (slice(top, bottom), slice(target.x + target.width, width)),
        ]:
            if rows.start < rows.stop and columns.start < columns.stop:
                fill_row = np.tile(self._fill, (columns.stop - columns.start, 1))
                if is_planar:
                    borders.append(((..., rows, columns), fill_row.T[:, None].copy()))
                else:
                    borders.append(((..., rows, columns, slice(None)), fill_row))
        return borders


def _widen_layout(layout: FrameLayout) -> tuple[Array, FrameLayout]:
    """Return the byte offsets that gather a copy of a frame with its last column repeated, and that copy's layout."""
    width = layout.width + SHUFFLE_BYTES
    rows, columns = np.indices((layout.height, width))
    columns = columns.clip(None, layout.width - 1)
    offsets = [
        channel.start + (rows >> channel.shifts[1]) * channel.row_stride + (columns >> channel.shifts[0]) * channel.step
        for channel in layout.channels
    ]
    channels = tuple(ChannelLayout(start, 3 * width, 3) for start in range(3))
    return np.stack(offsets, -1), FrameLayout(width, layout.height, channels)
