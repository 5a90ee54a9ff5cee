"""Decodes image files, including those with several frames."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

MJPEG_SUFFIXES = (".mjpeg", ".mjpg")
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_VIDEO_SUFFIXES = (".3gp", ".avi", ".h264", ".h265", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm")
_SINGLE_FRAME_FORMATS = ("MPO", "PSD")
"""Formats whose additional images are gain maps, depth maps, previews or layers."""
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
"""Matches a segment marker, but not byte stuffing, fill bytes or the restart markers within a scan."""


def read_frames(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Yield each frame or page of the file at `path`, upright and with 8 bits for each channel."""
    path = Path(path)
    frame_count = 0
    if path.suffix.lower() in _VIDEO_SUFFIXES:
        raise ValueError(
            f"{path} cannot be read as an image: {path.suffix[1:].upper()} video is not supported; convert it with "
            "`ffmpeg -i INPUT -q:v 2 video.mjpeg`"
        )
    with path.open("rb") as file:
        try:
            for frame in _decode_frames(file.read(), path.suffix.lower() in MJPEG_SUFFIXES):
                yield _convert_to_8_bits(frame)
                frame_count += 1
        except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            subject = f"frame {frame_count} of {path}" if frame_count else path
            raise ValueError(f"{subject} cannot be read as an image: {_describe_error(error, path)}") from None


def _decode_frames(contents: bytes, is_mjpeg: bool) -> Iterator[Image.Image]:
    """Yield the frames of the file `contents`. Unless `is_mjpeg`, a JPEG stream is detected by its second frame."""
    # A capture from HTTP has multipart headers before each frame.
    image = Image.open(io.BytesIO(contents[max(contents.find(_JPEG_START), 0) :] if is_mjpeg else contents))
    if image.format in _SINGLE_FRAME_FORMATS:
        yield image
    elif image.format == "JPEG":
        # Phones append thumbnails, gain maps and clips to a photo. A stream has a second frame of the same size.
        spans = _find_jpeg_spans(contents)
        first_spans = list(islice(spans, 2))
        if not is_mjpeg and len(first_spans) == 2 and first_spans[0].stop == first_spans[1].start:
            is_mjpeg = Image.open(io.BytesIO(contents[first_spans[1]])).size == image.size
        if is_mjpeg:
            yield from (Image.open(io.BytesIO(contents[span])) for span in chain(first_spans, spans))
        else:
            yield image
    else:
        yield from ImageSequence.Iterator(image)


def _find_jpeg_spans(contents: bytes) -> Iterator[slice]:
    """Yield the byte range of each top-level JPEG. Segments are skipped by length, as they may embed a thumbnail."""
    offset = 0
    while (start := contents.find(_JPEG_START, offset)) >= 0:
        offset = start + 2
        while (marker := _JPEG_MARKER.search(contents, offset)) and marker[0] != _JPEG_END:
            offset = marker.end() + int.from_bytes(contents[marker.end() : marker.end() + 2], "big")
        offset = marker.end() if marker else len(contents)
        yield slice(start, offset)


def _convert_to_8_bits(frame: Image.Image) -> Image.Image:
    """Return `frame` rotated by its EXIF orientation, with 16-bit samples scaled to 8 bits."""
    if frame.mode == "F" or (frame.mode == "I" and frame.format == "TIFF"):
        raise ValueError("its float or signed samples have no defined range; convert it to 8 or 16 bits, or to .npy")
    upright = ImageOps.exif_transpose(frame)
    if upright.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them.
        return Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright


def _describe_error(error: Exception, path: Path) -> str:
    """Return the cause of the decoding `error` for the file at `path`, with a remedy if there is one."""
    if not isinstance(error, UnidentifiedImageError):
        return str(error)
    if not path.stat().st_size:
        return "it is empty"
    if path.suffix.lower() in _HEIF_SUFFIXES:
        return "HEIC/HEIF is not supported; convert it with `heif-convert INPUT photo.jpg`"
    return "its contents are in no supported image format; convert it to PNG or JPEG"
