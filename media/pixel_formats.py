"""The memory layout and colour space of each camera pixel format."""

from __future__ import annotations

import mmap
from typing import NamedTuple

from ..compiler.cpu.samplers import ChannelLayout
from ..graph.tensor import Array, ceil_div, round_up
from ..kernels.cpu.sampling import ColorConversion


class _PackedFormat(NamedTuple):
    """A format whose channels are interleaved in one plane."""

    pixel_bytes: int
    channel_offsets: tuple[int, int, int]


class _ColourSpace(NamedTuple):
    """The coefficients of red and blue in luma, and whether luma is limited to the range 16 to 235."""

    red_weight: float
    blue_weight: float
    is_limited_range: bool


_PACKED_FORMATS = {
    **dict.fromkeys(("RGB", "BGR888"), _PackedFormat(3, (0, 1, 2))),
    **dict.fromkeys(("BGR", "RGB888"), _PackedFormat(3, (2, 1, 0))),
    "XRGB8888": _PackedFormat(4, (2, 1, 0)),
    "XBGR8888": _PackedFormat(4, (0, 1, 2)),
    "YUYV": _PackedFormat(2, (0, 1, 3)),
}
"""The names with numbers are DRM's and libcamera's, which list the channels from the last byte to the first."""
YUV_FORMATS = {"YUYV": "bt601", "YUV420": "jpeg", "NV12": "bt601"}
"""The default colour space of each YUV format. YUV420 is the format of picamera2's previews and stills, which are
full-range. USB cameras (YUYV) and video decoders (NV12) use the limited range."""
FORMATS = tuple(dict.fromkeys((*_PACKED_FORMATS, *YUV_FORMATS)))
COLOUR_SPACES = {
    "bt601": _ColourSpace(0.299, 0.114, True),
    "bt709": _ColourSpace(0.2126, 0.0722, True),
    "jpeg": _ColourSpace(0.299, 0.114, False),
}


class FrameLayout(NamedTuple):
    """The size of a frame in pixels, and the position of each channel in its buffer."""

    width: int
    height: int
    channels: tuple[ChannelLayout, ...]
    """Red, green and blue; or Y, U and V."""


class _BufferGeometry(NamedTuple):
    """The extents and byte strides of a frame's buffer, including any padding and chroma rows."""

    row_count: int
    column_count: int
    row_stride: int
    pixel_stride: int
    channel_stride: int = 1


def get_colour_matrix(colour_space: str) -> ColorConversion:
    """Return the YUV-to-RGB conversion of `colour_space`."""
    if colour_space not in COLOUR_SPACES:
        raise ValueError(f"the colour space must be one of {', '.join(COLOUR_SPACES)}, not {colour_space!r}")
    red, blue, is_limited_range = COLOUR_SPACES[colour_space]
    green = 1 - red - blue
    luma_offset, luma_scale, chroma_scale = (16, 255 / 219, 255 / 224) if is_limited_range else (0, 1, 1)
    u, v = (2 * (1 - weight) * chroma_scale for weight in (blue, red))
    return ColorConversion(luma_offset, luma_scale, ((0, v), (-u * blue / green, -v * red / green), (u, 0)))


def infer_frame_layout(
    frame: Array, format_name: str, size: tuple[int, int] | None, stride: int | None, plane_height: int | None
) -> FrameLayout:
    """Return the layout of `frame`, which is an array of pixels, of rows of bytes, or flat.

    Raise `ValueError` unless every byte that the layout addresses lies within `frame`.
    """
    is_planar = format_name not in _PACKED_FORMATS
    subject = f"a frame of shape {frame.shape} in {format_name}"
    row_count, column_count, row_stride, pixel_stride, channel_stride = _infer_geometry(
        frame, format_name, size, stride, subject
    )
    if plane_height is not None and not (is_planar and size and plane_height >= size[1] and plane_height % 2 == 0):
        raise ValueError(
            f"plane_height needs YUV420 or NV12 and a size, and must be even and at least the height; "
            f"got {plane_height} for {format_name} with size {size}"
        )
    if is_planar and not size and row_count % 3:
        raise ValueError(f"{subject} must have one and a half times as many rows as the image, got {row_count} rows")
    width, height = size or (column_count, row_count * 2 // 3 if is_planar else row_count)
    if not (0 < width <= column_count and 0 < height * (1.5 if is_planar else 1) <= row_count):
        raise ValueError(f"{subject} does not hold {width}x{height} pixels")
    if format_name in YUV_FORMATS and (width % 2 or (is_planar and (height % 2 or row_stride % 2))):
        raise ValueError(f"{subject} cannot have an odd size, got {width}x{height} with a stride of {row_stride} bytes")
    if is_planar:
        _check_plane_height(subject, frame.ndim == 1, row_count, row_stride, height, plane_height)
    luma_bytes = (plane_height or height) * row_stride
    if format_name == "YUYV":
        starts = (channel_stride, channel_stride + pixel_stride)
        chroma = [ChannelLayout(start, row_stride, 2 * pixel_stride, (1, 0)) for start in starts]
    elif format_name == "NV12":
        chroma = [ChannelLayout(start, row_stride, 2, (1, 1)) for start in (luma_bytes, luma_bytes + 1)]
    elif format_name == "YUV420":
        starts = (luma_bytes, luma_bytes + luma_bytes // 4)
        chroma = [ChannelLayout(start, row_stride // 2, 1, (1, 1)) for start in starts]
    else:
        offsets = _PACKED_FORMATS[format_name].channel_offsets
        channels = (ChannelLayout(offset * channel_stride, row_stride, pixel_stride) for offset in offsets)
        return FrameLayout(width, height, tuple(channels))
    return FrameLayout(width, height, (ChannelLayout(0, row_stride, pixel_stride), *chroma))


def compute_frame_bytes(format_name: str, width: int, height: int, stride: int = 0) -> tuple[int, int]:
    """Return the row stride and the minimum size of a frame, in bytes. A `stride` of 0 means unpadded rows."""
    row_bytes = width * _get_pixel_bytes(format_name)
    stride = stride or row_bytes
    if format_name in _PACKED_FORMATS:
        return stride, (height - 1) * stride + row_bytes
    return stride, ceil_div(height * stride * 3, 2)


def get_max_unpadded_bytes(row_stride: int, height: int, page_bytes: int) -> int:
    """Return the size of the longest planar frame whose planes are certainly not padded.

    A mapped buffer is rounded up to whole pages. That is unambiguous if an aligned luma plane would not fit.
    """
    smallest_padded_size = (round_up(height + 1, 8) + height // 2) * row_stride
    return min(round_up(height * 3 // 2 * row_stride, page_bytes), smallest_padded_size - 1)


def _get_pixel_bytes(format_name: str) -> int:
    """Return the bytes of one pixel in the first plane of the format `format_name`."""
    return _PACKED_FORMATS[format_name].pixel_bytes if format_name in _PACKED_FORMATS else 1


def _infer_geometry(
    frame: Array, format_name: str, size: tuple[int, int] | None, stride: int | None, subject: str
) -> _BufferGeometry:
    """Return the extents and strides of `frame`. `subject` describes it in error messages."""
    is_planar = format_name not in _PACKED_FORMATS
    pixel_bytes = _get_pixel_bytes(format_name)
    if frame.ndim == 3 and not is_planar:
        if frame.shape[2] not in (pixel_bytes, 3 if pixel_bytes == 4 else pixel_bytes):
            raise ValueError(f"{subject} must have {pixel_bytes} bytes for each pixel")
        return _BufferGeometry(frame.shape[0], frame.shape[1], *frame.strides)
    if frame.ndim == 2 and frame.strides[1] == 1 and (format_name != "YUV420" or frame.flags.c_contiguous):
        return _BufferGeometry(len(frame), frame.shape[1] // pixel_bytes, frame.strides[0], pixel_bytes)
    if frame.ndim == 1 and frame.flags.c_contiguous and size:
        row_stride = stride or size[0] * pixel_bytes
        last_row_padding = 0 if is_planar else row_stride - size[0] * pixel_bytes  # The buffer may omit it.
        row_count = (len(frame) + last_row_padding) // max(row_stride, 1)
        return _BufferGeometry(row_count, row_stride // pixel_bytes, row_stride, pixel_bytes)
    raise ValueError(f"{subject} must be {'' if is_planar else 'pixels, '}contiguous rows, or flat with a size")


def _check_plane_height(
    subject: str, is_flat: bool, row_count: int, row_stride: int, height: int, plane_height: int | None
) -> None:
    """Raise `ValueError` unless the chroma planes' offset is known and they lie within `row_count` rows."""
    if plane_height is not None:
        if row_count < plane_height * 3 // 2:
            raise ValueError(
                f"{subject} has {row_count} rows, but plane_height={plane_height} needs {plane_height * 3 // 2}"
            )
        return
    required_rows = height * 3 // 2
    is_page_padding = is_flat and row_count * row_stride <= get_max_unpadded_bytes(row_stride, height, mmap.PAGESIZE)
    if row_count > required_rows and not is_page_padding:
        raise ValueError(
            f"{subject} has {row_count} rows of {row_stride} bytes, but a height of {height} needs {required_rows}, so "
            f"the offset of its chroma is unknown; give plane_height, the luma plane's row count with padding "
            f"(such as {row_count // 3 * 2}, or {height} if the extra bytes are at the end)"
        )
