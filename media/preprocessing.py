"""Chooses an image input's fit, channel order and value range, for `run`, `export --frame` and `FrameInput` alike."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, get_args

from numpy.typing import ArrayLike

from .metadata import TensorMetadata
from .pixels import Fit, ImageShape, Normalization, TensorDetails, choose_normalization


class Convention(NamedTuple):
    """The preprocessing that a family of models is trained with."""

    fit: Fit = "stretch"
    channel_order: str = "RGB"
    std: float | None = None
    """The divisor of the pixel values, with a mean of 0. None if the family has no single value range."""


CONVENTIONS = {
    "": Convention(),
    "SSD": Convention(),
    "YOLO": Convention("letterbox", std=255),
    "YOLOX": Convention("letterbox", "BGR", std=1),
    "YOLO classifier": Convention("crop", std=255),
    "RT-DETR": Convention("stretch", std=255),
}
_FIT_DESCRIPTIONS = {"stretch": "resized", "crop": "cropped", "letterbox": "letterboxed"}


class Preprocessing(NamedTuple):
    """The steps that turn an image into an input's values."""

    fit: Fit
    is_bgr: bool
    normalization: Normalization
    """Its scales and offsets are in the input's channel order."""
    description: str


def choose_preprocessing(
    details: TensorDetails,
    shape: ImageShape,
    metadata: TensorMetadata,
    fit: Fit | None,
    channel_order: str | None,
    mean: ArrayLike | None,
    std: ArrayLike | None,
) -> Preprocessing:
    """Return the preprocessing for the input that `details` and `shape` describe.

    Each setting that is None comes from `metadata` if that declares it, and otherwise from the model's family.
    """
    convention = CONVENTIONS[metadata.model_family]
    fit = fit or convention.fit
    channel_order = channel_order or convention.channel_order
    if fit not in get_args(Fit):
        raise ValueError(f"the fit must be stretch, crop or letterbox, not {fit!r}")
    if channel_order not in ("RGB", "BGR"):
        raise ValueError(f"the channel order must be RGB or BGR, not {channel_order!r}")
    if convention.std and not metadata.std:
        metadata = replace(metadata, mean=(0,), std=(convention.std,))
    normalization = choose_normalization(details, shape.channels, metadata, mean, std)
    is_bgr = channel_order == "BGR" and shape.channels >= 3
    steps = [f"{_FIT_DESCRIPTIONS[fit]} to {shape.width}x{shape.height}", normalization.description]
    if is_bgr:
        steps.append("in BGR order")
    return Preprocessing(fit, is_bgr, normalization, ", ".join(steps))
