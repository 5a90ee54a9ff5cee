"""Programs that read an image frame in place. The frame's geometry is in tables, so few programs are compiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ...graph.graph import Graph
from ...graph.tensor import I16, I32, I64, U8, Array, DType, Encoding, Shape, Tensor
from ...kernels.cpu.axes import Axis, make_strides
from ...kernels.cpu.loop_nest import Kernel, Launch
from ...kernels.cpu.sampling import (
    FIXED_POINT_ONE,
    ColorConversion,
    DynamicResample,
    PickBytes,
    PixelLayout,
    Resample,
    ShuffleWindows,
    plan_shuffle_windows,
)
from ...kernels.targets.cpu import LINE_BYTES
from ...kernels.view import View
from ...runtime.executable import CompiledProgram, Executable
from ...runtime.process.python_threads import run_off_main_thread
from ...runtime.program import FIRST_EXTERNAL_BASE, LayerLabel, Program, load_program, store_program
from ..routine_sets import load_driver
from ..settings import Settings


class ChannelLayout(NamedTuple):
    """The address of one channel in a frame.

    Its byte for pixel (x, y) is at `start + (y >> shifts[1]) * row_stride + (x >> shifts[0]) * step`.
    """

    start: int
    row_stride: int
    step: int
    shifts: tuple[int, int] = (0, 0)


class Area(NamedTuple):
    """A rectangle of pixels."""

    x: int
    y: int
    width: int
    height: int


class SamplingPlan(NamedTuple):
    """A kernel, and the tables that are its operands after the output and the frame."""

    kernel: Kernel
    tables: dict[str, Array]

    def load_or_compile(self, settings: Settings) -> CompiledProgram:
        item_count = 1 if isinstance(self.kernel, DynamicResample) else len(self.tables["rows"]) - 1
        return _load_or_compile(self.kernel, item_count, settings)


class Sampler:
    """A callable that runs a `SamplingPlan`. Only one thread may call it at a time."""

    def __init__(self, plan: SamplingPlan, settings: Settings) -> None:
        self._plan = plan  # The executable holds only the addresses of its tables.
        self._executable = Executable(plan.load_or_compile(settings))
        self._executable.externals[2:] = [table.ctypes.data for table in plan.tables.values()]
        self._context = self._executable.context.ctypes.data

    def __call__(self, output_address: int, frame_address: int) -> None:
        externals = self._executable.externals
        externals[0], externals[1] = output_address, frame_address
        self._executable.call(self._context)


def create_copy_sampler(shape: Shape, strides: Shape, itemsize: int, settings: Settings) -> Sampler:
    """Return a sampler that copies a [height, width, channels] array with byte `strides` to a dense array.

    A row of the source must span at least 16 bytes.
    """
    return Sampler(_plan_copy(shape, strides, itemsize, settings.target.isa.vector_bytes), settings)


@lru_cache(maxsize=16)
def _plan_copy(shape: Shape, strides: Shape, itemsize: int, vector_bytes: int) -> SamplingPlan:
    height, *row_shape = shape
    byte_offsets = np.tensordot([*strides[1:], 1], np.indices([*row_shape, itemsize]), 1).ravel()
    lowest, row_bytes = byte_offsets.min(), len(byte_offsets)
    tiles = np.pad(byte_offsets - lowest, (0, -row_bytes % vector_bytes), "edge").reshape(-1, 1, vector_bytes)
    windows = plan_shuffle_windows(tiles, [int(byte_offsets.max() + 1 - lowest)])
    row_offsets = np.arange(height, dtype=I64)[:, None] * strides[0] + lowest
    make_kernel = partial(PickBytes, window_counts=windows.counts, width=row_bytes)
    return _make_plan(make_kernel, U8, row_bytes, _make_tables(row_offsets, windows))


def plan_resampling(
    channels: Sequence[ChannelLayout],
    frame_width: int,
    source: Area,
    target: View,
    color_conversion: ColorConversion | None,
    scales: tuple[float, ...],
    offsets: tuple[float, ...],
    settings: Settings,
    row_margins: tuple[int, int] | None = None,
) -> SamplingPlan:
    """Plan a bilinear resize of the area `source` of a frame to `target`, of shape [height, width, channels].

    A row of each of the frame's `channels` must span at least 16 bytes. With `row_margins`, the kernel does not depend
    on the sizes of `source` and `target`. The margins are the pixel counts to the left and right of `target`, which the
    kernel may overwrite if `target` is narrower than a tile.
    """
    height, width, _ = target.shape
    lanes = settings.target.isa.vector_bytes // 2
    layout = _choose_pixel_layout(target, color_conversion)
    tile_starts, kernel_width = np.arange(0, width, lanes), width
    if row_margins:
        kernel_width = min(lanes, width + sum(row_margins))
        tile_starts = np.minimum(tile_starts, max(width - kernel_width, -row_margins[0]))
    target_columns = (tile_starts[:, None] + np.arange(lanes)).ravel().clip(0, width - 1)
    columns, horizontal_weights = (taps[target_columns] for taps in _compute_taps(source.x, source.width, width))
    rows, vertical_weights = _compute_taps(source.y, source.height, height)

    # The byte range of a row: each channel has its own with a color conversion, and otherwise they share one.
    first_bytes = np.array([channel.start for channel in channels])
    last_bytes = first_bytes + [(frame_width - 1 >> channel.shifts[0]) * channel.step for channel in channels]
    lowest, highest = np.minimum(first_bytes, last_bytes), np.maximum(first_bytes, last_bytes)
    if not color_conversion:
        lowest, highest = np.full(3, lowest.min()), np.full(3, highest.max())
    byte_offsets = np.stack(
        [channel.start - low + (columns >> channel.shifts[0]) * channel.step for channel, low in zip(channels, lowest)],
        axis=1,
    )
    if layout == "in order":
        horizontal_weights = horizontal_weights.repeat(3)
    else:
        byte_offsets = byte_offsets.reshape(-1, lanes, 3, 2).swapaxes(1, 2)
    windows = plan_shuffle_windows(byte_offsets.reshape(-1, 3, 2 * lanes), (highest + 1 - lowest).tolist())
    row_offsets = [low + (rows >> channel.shifts[1]) * channel.row_stride for channel, low in zip(channels, lowest)]
    tables = _make_tables(np.hstack([*row_offsets, vertical_weights]), windows)
    tables["weights"] = horizontal_weights.astype(I16)

    tile_pixels = lanes * (source.width / width)
    line_counts = tuple(
        min(math.ceil(tile_pixels * abs(plane.step) / 2 ** plane.shifts[0] / LINE_BYTES), lanes)
        for plane in (channels if color_conversion else channels[:1])
    )
    make_kernel: Callable[..., Kernel]
    if row_margins:
        make_kernel = partial(DynamicResample, window_counts=(), line_counts=())
        tables["tile_offsets"] = (tile_starts * target.strides[1]).astype(I32)
        tables["counts"] = np.array([height, len(tile_starts), *windows.counts, *line_counts], I32)
    else:
        make_kernel = partial(Resample, window_counts=windows.counts, line_counts=line_counts)
    make_kernel = partial(
        make_kernel,
        width=kernel_width,
        color_conversion=color_conversion,
        layout=layout,
        channel_stride=target.strides[2],
        scales=scales,
        offsets=offsets,
    )
    return _make_plan(make_kernel, target.dtype, target.strides[0], tables)


def _choose_pixel_layout(target: View, color_conversion: ColorConversion | None) -> PixelLayout:
    if target.shape[2] == 1:
        return "gray"
    if target.strides[2] != 1:
        return "planar"
    return "interleaved" if color_conversion else "in order"


def _compute_taps(first: int, input_count: int, output_count: int) -> tuple[Array, Array]:
    """Return each output's two input indices, from `first`, and the second one's weight. Centers are at half pixels."""
    centers = ((np.arange(output_count)[:, None] + 0.5) * (input_count / output_count) - 0.5).clip(0, input_count - 1)
    indices, weights = np.divmod(np.rint(centers * FIXED_POINT_ONE).astype(I64), FIXED_POINT_ONE)
    return first + np.hstack([indices, indices + (weights > 0)]), weights


def _make_tables(row_entries: Array, windows: ShuffleWindows) -> dict[str, Array]:
    """Return the tables that every sampling kernel reads. "rows" gets one extra entry, for the last row's prefetch."""
    rows = np.vstack([row_entries, row_entries[:1]]).astype(I64)
    return {"rows": rows, "starts": windows.starts, "shuffles": windows.shuffles}


def _make_plan(
    make_kernel: Callable[..., Kernel], output_dtype: DType, output_row_stride: int, tables: dict[str, Array]
) -> SamplingPlan:
    operands = (("output", output_dtype), ("frame", U8), *((name, table.dtype) for name, table in tables.items()))
    kernel = make_kernel(operands, make_strides({"output": output_row_stride, "rows": tables["rows"].shape[1]}))
    return SamplingPlan(kernel, {name: np.ascontiguousarray(table) for name, table in tables.items()})


@lru_cache(maxsize=64)
def _load_or_compile(kernel: Kernel, item_count: int, settings: Settings) -> CompiledProgram:
    name, directory = f"{kernel} {item_count} {settings.key}", settings.cache_directory

    def get_program() -> CompiledProgram:
        program = load_program(directory, name)
        if not program:
            program = store_program(directory, name, _compile_launch(kernel, item_count, settings))
        return CompiledProgram(program, settings.target.name, load_driver(directory))

    return run_off_main_thread(get_program)


def _compile_launch(kernel: Kernel, item_count: int, settings: Settings) -> Program:
    """Return a program of one launch of `kernel`, whose operands the caller provides."""
    # These imports stay here to keep the compiler out of a warm start.
    from .lowering import LoweredGroup, StageBlock
    from .pipeline import LoweredGraph, build_program

    views = {name: View.make_dense((1,), dtype) for name, dtype in kernel.operands}
    launch = Launch(kernel, views, [Axis(item_count, kernel.item_strides)], cycles_per_item=0)
    kernel_name = type(kernel).__name__
    label = LayerLabel("frame", kernel_name, "", "", False, (kernel_name,), ())
    graph = Graph(tuple(Tensor(view.shape, Encoding(view.dtype)) for view in views.values()), ())
    addresses = {view.buffer: (base, 0) for base, view in enumerate(views.values(), FIRST_EXTERNAL_BASE)}
    blocks = [StageBlock([LoweredGroup(label, [[launch]])])]
    return build_program(LoweredGraph(graph, blocks, addresses, [], arena_bytes=0, aliased_inputs={}), settings)
