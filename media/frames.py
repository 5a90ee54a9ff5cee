"""Preprocesses raw camera frames directly into a model's input tensor."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.cpu.samplers import Area, Sampler
from ..delegate.host import interpreters
from ..delegate.options import parse_options
from ..delegate.zero_copy.host_tensors import find_partition
from ..delegate.zero_copy.runner_buffers import RunnerInputBuffer
from ..graph.tensor import U8, Array
from ..runtime.buffers import as_array
from ..runtime.dma_buf import READ, sync_cpu_access
from ..runtime.memory import view_bytes
from .detector_recognition import describe_input, detector_of
from .frame_plans import FramePlan, FramePlanner
from .metadata import TensorMetadata
from .model_file import ModelFile, find_model_file
from .pixel_formats import infer_frame_layout
from .pixels import LETTERBOX_GREY, Fit, FrameMapping, parse_image_shape

MAX_CACHED_PLANS = 16


class FrameInput:
    """Crops, resizes, converts, normalizes and quantizes frames into a model's input, in one generated kernel.

        camera = neonlite.FrameInput(interpreter, format="YUV420", fit="letterbox")
        mapping = camera.set(frame)
        interpreter.invoke()

    `interpreter` may also be a signature runner, which is then called without this input.
    `fit`, `channel_order`, `mean` and `std` default to the model's, as in `neonlite run`.
    """

    def __init__(
        self,
        interpreter: Any,
        tensor: int | str | None = None,
        *,
        format: str = "RGB",
        fit: Fit | None = None,
        size: tuple[int, int] | None = None,
        stride: int | None = None,
        plane_height: int | None = None,
        colour_space: str | None = None,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        channel_order: str | None = None,
        fill: ArrayLike = LETTERBOX_GREY,
        model: str | os.PathLike[str] | None = None,
    ) -> None:
        is_runner = interpreters.is_signature_runner(interpreter)
        owner = interpreters.get_runner_interpreter(interpreter) if is_runner else interpreter
        subgraph = [interpreters.get_runner_subgraph_index(interpreter)] if is_runner else []
        inputs = _list_named_details(interpreter.get_input_details())
        details = _find_image_input(inputs, tensor)
        self._shape = tuple(details["shape"].tolist())
        native_interpreter = interpreters.get_native_interpreter(owner)
        native_interpreter.AllocateTensors(*subgraph)
        partition = find_partition(native_interpreter, details["index"], *subgraph)
        file = ModelFile(model) if model else find_model_file(owner, partition and partition.context)
        if file:
            outputs = _list_named_details(interpreter.get_output_details())
            detector = detector_of(file, [entry for _, entry in inputs], [entry for _, entry in outputs])
            main_inputs = [] if any(subgraph) else [entry["index"] for entry in owner.get_input_details()]
            metadata = describe_input(file, detector, details["index"], main_inputs, len(inputs))
        elif partition or (mean is not None and std is not None):
            metadata = TensorMetadata()
        else:
            raise ValueError("NeonLite runs none of this model, and cannot see its metadata: pass its path as `model`")
        self._planner = FramePlanner(details, metadata, format, fit, colour_space, mean, std, channel_order, fill)
        self._format = format
        self._size = size
        self._stride = stride
        self._plane_height = plane_height
        self._settings = partition.settings if partition else parse_options({}).settings
        self._plans: dict[object, tuple[FramePlan, Sampler]] = {}
        self._get_input_array: Callable[[], Array]
        if is_runner:
            dtype = np.dtype(details["dtype"])
            buffer = RunnerInputBuffer.from_runner(interpreter, details["index"], self._shape, dtype)
            self._get_input_array = partial(buffer.get_array, interpreter)
            self._get_input_array()  # From now on the runner may be called without this input.
        else:
            self._get_input_array = interpreter.tensor(details["index"])

    def set(self, frame: Any, *, region: Sequence[int] | None = None, dma_buf: Any = None) -> FrameMapping:
        """Convert `frame` into the input tensor, and return the mapping between their coordinates.

        No reference to `frame` is retained. `region` is the part of it to use, as (x, y, width, height).
        `dma_buf` is the file descriptor that the frame is mapped from, if the caller has not synchronized that.
        """
        if dma_buf is not None:
            with sync_cpu_access(dma_buf, READ):
                return self.set(frame, region=region)
        pixels = frame if type(frame) is np.ndarray else as_array(frame)[1]
        if pixels.dtype != U8:
            raise ValueError(f"frame must be an array of uint8, not of {pixels.dtype}")
        area = None if region is None else Area(*map(int, region))
        key = (pixels.shape, pixels.strides, area)
        if key not in self._plans:
            layout = infer_frame_layout(pixels, self._format, self._size, self._stride, self._plane_height)
            # The first geometry gets a specialized program. All later ones share a second program.
            plan = self._planner.plan_frame(layout, area, self._settings, is_dynamic=bool(self._plans))
            self._plans[key] = (plan, Sampler(plan.sampling, self._settings))
            if len(self._plans) > MAX_CACHED_PLANS:
                del self._plans[next(iter(self._plans))]
        plan, sampler = self._plans[key]
        target = self._get_input_array()
        if target.shape != self._shape:
            raise ValueError(f"the input has been resized to {target.shape}; create a new FrameInput for that shape")
        if plan.gather_offsets is not None:
            pixels = _gather_bytes(pixels, plan.gather_offsets)
        sampler(target.ctypes.data + plan.offset_bytes, pixels.ctypes.data)
        for index, fill_row in plan.borders:
            target[index] = fill_row
        return plan.mapping


def _list_named_details(details: Any) -> list[tuple[str, Any]]:
    """Return `(name, details)` pairs for a signature runner's dict of tensor `details`, or an interpreter's list."""
    if isinstance(details, dict):
        return list(details.items())
    return [(entry["name"], entry) for entry in details]


def _find_image_input(inputs: Sequence[tuple[str, Any]], tensor: int | str | None) -> Any:
    """Return the details of the first image in `inputs` whose name or index is `tensor`. None matches any."""
    for name, details in inputs:
        if tensor in (None, name, details["index"]) and parse_image_shape(tuple(details["shape"]), (1, 3)):
            return details
    subject = "input" if tensor is None else f"input {tensor!r}"
    raise ValueError(f"the model has no {subject} with the shape of one image")


def _gather_bytes(frame: Array, offsets: Array) -> Array:
    """Return the bytes at `offsets` from the first element of `frame`. An offset may be negative."""
    span = view_bytes(frame.ctypes.data + int(offsets.min()), int(np.ptp(offsets)) + 1)
    gathered: Array = span[offsets - offsets.min()]
    return gathered
