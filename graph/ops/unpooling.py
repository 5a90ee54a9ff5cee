"""MediaPipe's max pooling with argmax, and its inverse. The windows do not overlap.

An index counts the elements of a window in column-major order, as in XNNPACK, which runs these operators in the host.
"""

from __future__ import annotations

from ..builder import Builder
from ..expression import Expr, load, load_result, maximum, minimum, select, take
from ..sizes import is_known_equal
from ..tensor import I32, Shape, Tensor
from .window import Window, extract_windows


def build_max_pool_with_argmax(builder: Builder, x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Return the maximum of each `window` of `x`, and its index in the window. Padding replicates the edge."""
    padding = [(0, 0), *window.compute_padding(x.shape[1:3]), (0, 0)]
    shape = tuple(extent + sum(pair) for extent, pair in zip(x.shape, padding))
    if not is_known_equal(shape, x.shape):
        clamped = {
            axis: minimum(maximum(builder.build_index(shape, axis) - padding[axis][0], 0), x.shape[axis] - 1)
            for axis in (1, 2)
        }
        x = builder.add_elementwise(take(x, clamped), shape=shape)
    windows = extract_windows(builder, x, Window(window.size, window.stride, window.dilation, is_same_padding=False))
    maxima = builder.reduce("maximum", load(windows), window.axes)
    index = _build_window_index(builder, windows.shape, *window.axes)
    element_count = window.size[0] * window.size[1]
    index_if_maximum = select(load(windows).equals(load(maxima)), index, index.to_operand(element_count))
    # No element equals the maximum of a window of NaNs, which gets index 0.
    epilogue = select(load_result(I32) < element_count, load_result(I32), index.to_operand(0))
    indices = builder.reduce("minimum", index_if_maximum, window.axes, epilogue, keep_axes=False)
    return builder.reshape(maxima, indices.shape), indices


def build_max_unpool(builder: Builder, x: Tensor, indices: Tensor, window_size: Shape) -> Tensor:
    """Expand each element of `x` to a window of zeros that has the element at its entry of `indices`."""
    batch_size, height, width, channel_count = x.shape
    window_height, window_width = window_size
    value, index = (load(builder.reshape(y, (batch_size, height, 1, width, 1, channel_count))) for y in (x, indices))
    shape = (batch_size, height, window_height, width, window_width, channel_count)
    is_selected = index.equals(_build_window_index(builder, shape, 2, 4))
    windows = builder.add_elementwise(select(is_selected, value, value.to_operand(0)), shape=shape)
    return builder.reshape(windows, (batch_size, height * window_height, width * window_width, channel_count))


def _build_window_index(builder: Builder, shape: Shape, row_axis: int, column_axis: int) -> Expr:
    """Return the column-major index within the window that `row_axis` and `column_axis` of `shape` span."""
    column, row = builder.build_index(shape, column_axis), builder.build_index(shape, row_axis)
    return builder.precompute(column * shape[row_axis] + row)
