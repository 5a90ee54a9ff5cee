"""Reads an image file, and preprocesses it into a model's input with Pillow."""

from __future__ import annotations

import os
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ..compiler.cpu.samplers import Area
from ..graph.tensor import U8, Array
from .image_files import read_frames
from .metadata import TensorMetadata
from .pixels import LETTERBOX_GREY, Fit, FrameMapping, TensorDetails, fit_region, parse_image_shape
from .preprocessing import choose_preprocessing
from .tensors import round_to_dtype

_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageInput(NamedTuple):
    """A preprocessed image."""

    values: Array
    """The contents of the input tensor."""
    mapping: FrameMapping
    description: str
    """The preprocessing steps, as text for the user."""


def read_picture(path: str | os.PathLike[str]) -> Image.Image:
    """Return the image at `path`, upright and with 8 bits per channel. Raise `ValueError` if it has several frames."""
    image, *extra_frames = islice(read_frames(path), 2)
    if extra_frames:
        raise ValueError(f"{path} has several frames, but one image is expected")
    return image


def flatten_transparency(image: Image.Image) -> Image.Image:
    """Composite `image` over white, as viewers do. Dropping its alpha would reveal erased pixels."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def picture_input(
    image: Image.Image,
    details: TensorDetails,
    metadata: TensorMetadata,
    fit: Fit | None = None,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    channel_order: str | None = None,
) -> ImageInput:
    """Resize, normalize and quantize `image` for the input tensor that `details` and `metadata` describe.

    A photo is much larger than an input, so unlike a camera frame it is antialiased when it is downscaled.
    """
    tensor_shape = tuple(map(int, details["shape"]))
    image_shape = parse_image_shape(tensor_shape)
    if not image_shape:
        raise ValueError(f"input '{details['name']}' has shape {list(tensor_shape)}, which is not that of an image")
    height, width, channels, is_planar = image_shape
    preprocessing = choose_preprocessing(details, image_shape, metadata, fit, channel_order, mean, std)
    description = preprocessing.description
    mapping = fit_region(Area(0, 0, *image.size), width, height, preprocessing.fit)
    mode = _MODES_BY_CHANNEL_COUNT[channels]
    if mode != "RGBA" and image.has_transparency_data:
        image = flatten_transparency(image)
        description = f"composited over white, {description}"
    source, target = mapping.source, mapping.target
    source_box = (source.x, source.y, source.x + source.width, source.y + source.height)
    canvas = Image.new(mode, (width, height), (LETTERBOX_GREY,) * channels)
    canvas.paste(image.convert(mode).resize((target.width, target.height), box=source_box), (target.x, target.y))
    pixels = np.atleast_3d(np.asarray(canvas))
    if preprocessing.is_bgr:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    scales, offsets, _ = preprocessing.normalization
    values = round_to_dtype(pixels * np.array(scales) + offsets, np.dtype(details["dtype"]))
    if is_planar:
        values = values.transpose(2, 0, 1)
    return ImageInput(values.reshape(tensor_shape), mapping, description)


def restore_image(
    values: Array,
    details: TensorDetails,
    metadata: TensorMetadata,
    mean: ArrayLike | None,
    std: ArrayLike | None,
    channel_order: str | None,
) -> Image.Image:
    """Return the image that `picture_input` would turn into `values`, which have an image input's shape."""
    image_shape = parse_image_shape(values.shape)
    assert image_shape
    preprocessing = choose_preprocessing(details, image_shape, metadata, None, channel_order, mean, std)
    scales, offsets, _ = preprocessing.normalization
    values = values.reshape(values.shape[-3:])
    if image_shape.is_planar:
        values = values.transpose(1, 2, 0)
    pixels = round_to_dtype(np.nan_to_num((values.astype(float) - offsets) / scales), U8)[..., :3]
    if preprocessing.is_bgr:
        pixels = pixels[..., ::-1]
    return Image.fromarray(np.broadcast_to(pixels, (image_shape.height, image_shape.width, 3)).copy())
