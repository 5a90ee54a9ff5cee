"""Parses the `--frame` values of `neonlite export`, and plans their preprocessing for each target."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.settings import Settings
from ..export.signatures import ModelSignature
from ..export.standalone_template import FrameConversion
from ..graph.tensor import BOOL, U8
from ..media.frame_plans import FramePlanner
from ..media.pixel_formats import FrameLayout, compute_frame_bytes, get_max_unpadded_bytes, infer_frame_layout
from ..media.pixels import parse_image_shape
from .inputs import parse_numbers
from .model import Model

MAX_PAGE_BYTES = 2**14
"""The page size of a Pi 5, which is the largest on any supported board."""
_FRAME_PATTERN = re.compile(r"(\w+):([1-9]\d{0,4})x([1-9]\d{0,4})(?::([1-9]\d{0,5})(?::([1-9]\d{0,4}))?)?")


class FrameSpec(NamedTuple):
    """A parsed `--frame` value."""

    description: str
    """The value and its preprocessing, for the user."""
    signature_name: str | None
    input_details: Mapping[str, Any]
    format: str
    layout: FrameLayout
    stride: int
    frame_bytes: int
    max_frame_bytes: int
    planner: FramePlanner


def parse_frame(model: Model, text: str, flags: Mapping[str, Any]) -> FrameSpec:
    """Parse the `--frame` value `text`, with the preprocessing `flags`.

    The frame feeds the first image input of the selected signature of `model`, in the last shape given for it.
    """
    input_name = next((name for name, shape in model.shapes.items() if parse_image_shape(shape, (1, 3))), None)
    if input_name is None:
        raise ValueError("--frame needs an input that takes a single image, and the model has none")
    match = _FRAME_PATTERN.fullmatch(text)
    if not match:
        raise ValueError(
            f"'{text}' is not a frame such as YUV420:1280x720, RGB:1000x750:3008 with the row stride in bytes, or "
            "NV12:1920x1080:1920:1088 with the luma plane's padded height too"
        )
    format = match[1].upper()
    width, height = int(match[2]), int(match[3])
    plane_height = int(match[5]) if match[5] else None
    details = {**model.inputs[input_name], "shape": model.shapes[input_name]}
    metadata = model.get_input_metadata(input_name)
    mean, std = parse_numbers(flags["mean"]), parse_numbers(flags["std"])
    planner = FramePlanner(
        details, metadata, format, flags["fit"], flags["colour_space"], mean, std, flags["channel_order"]
    )
    stride, frame_bytes = compute_frame_bytes(format, width, plane_height or height, int(match[4] or 0))
    layout = infer_frame_layout(np.empty(frame_bytes, U8), format, (width, height), stride, plane_height)
    max_frame_bytes = 0
    if format in ("NV12", "YUV420") and plane_height is None:
        max_frame_bytes = get_max_unpadded_bytes(stride, height, MAX_PAGE_BYTES)
    description = f"{text}, {planner.description}"
    return FrameSpec(
        description, model.signature, details, format, layout, stride, frame_bytes, max_frame_bytes, planner
    )


def plan_frames(
    frames: Sequence[FrameSpec], signatures: Sequence[ModelSignature], settings: Settings
) -> list[FrameConversion]:
    """Return the conversion of each of `frames` for the target of `settings`."""
    return [_plan_frame(frame, signatures, settings) for frame in frames]


def _plan_frame(frame: FrameSpec, signatures: Sequence[ModelSignature], settings: Settings) -> FrameConversion:
    plan = frame.planner.plan_frame(frame.layout, None, settings)
    if plan.gather_offsets is not None:
        raise ValueError(f"a frame of {frame.layout.width} columns is too narrow to be converted")
    details = frame.input_details
    border_values = np.zeros(details["shape"], details["dtype"])
    is_border = np.zeros(details["shape"], BOOL)
    for region, values in plan.borders:
        border_values[region] = values
        is_border[region] = True
    if frame.signature_name:
        signature_index = [signature.name for signature in signatures].index(frame.signature_name)
    else:
        signature_index = [signature.subgraph_index for signature in signatures].index(0)
    return FrameConversion(
        format=frame.format,
        width=frame.layout.width,
        height=frame.layout.height,
        stride=frame.stride,
        frame_bytes=frame.frame_bytes,
        max_frame_bytes=frame.max_frame_bytes,
        signature_index=signature_index,
        input_index=[entry.tensor.index for entry in signatures[signature_index].inputs].index(details["index"]),
        source_area=plan.mapping.source,
        target_area=plan.mapping.target,
        sampling=plan.sampling,
        image_offset_bytes=plan.offset_bytes,
        border_values=border_values,
        is_border=is_border,
    )
