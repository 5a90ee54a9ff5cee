"""Pooling in two and three dimensions, and MediaPipe's pooling with argmax and unpooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...graph.expression import bitcast, load
from ...graph.ops import reductions, unpooling
from ...graph.ops.quantized import UNBOUNDED
from ...graph.ops.window import Window
from ...graph.tensor import BYTES, F32, I8, I16, I32, DType, Tensor, get_limits, require, require_shape
from ..registry import REAL_TYPES, NodeContext, lowers, require_rank, require_type
from .convolutions import make_window

_POOL_OPTIONS = "padding stride_w stride_h width height activation"
_ARGMAX_LIMITS = "The stride equals the window size; indices are stored as int32 bits, even in a float32 tensor"
_XNNPACK_POOL_TYPES = {"MAX_POOL_2D": (F32, *BYTES), "AVERAGE_POOL_2D": (F32,)}
"""The pools that XNNPACK runs. If a VALID window is larger than the input, the builtin kernels give an empty output.
XNNPACK gives one element, and divides an average by the size of the whole window."""


def _make_pool_window(node: NodeContext, x: Tensor) -> Window:
    require_rank(4, x)
    return make_window(node, (node.options.height, node.options.width))


def _register_pool_2d(name: str, build_pool: Callable[..., Tensor], types: Sequence[DType] = REAL_TYPES) -> None:
    @lowers(name, _POOL_OPTIONS, types)
    def lower(node: NodeContext, x: Tensor) -> Tensor:
        window = _make_pool_window(node, x)
        deficits = [
            0 if window.is_same_padding or extent >= size else size - extent
            for size, extent in zip(window.size, x.shape[1:3])
        ]
        is_too_small = x.size and any(deficits)
        has_no_gaps = all(stride <= size for stride, size in zip(window.stride, window.size))
        runs_on_xnnpack = has_no_gaps and x.dtype in _XNNPACK_POOL_TYPES.get(name, ())
        if is_too_small and runs_on_xnnpack and node.should_follow_xnnpack():
            fill = get_limits(x.dtype)[0] if name == "MAX_POOL_2D" else 0
            x = node.builder.pad(x, [(0, 0), *((0, deficit) for deficit in deficits), (0, 0)], fill)
        return build_pool(node.builder, x, window, node.output, node.activation_bounds)


def _register_pool_3d(name: str, build_pool: Callable[..., Tensor]) -> None:
    @lowers(name, types=(F32, I8, I16))
    def lower(node: NodeContext, x: Tensor) -> Tensor:
        require_rank(5, x)
        options = node.parse_custom_options()
        size, stride = tuple(options.get("ksize", ())), tuple(options.get("strides", ()))
        data_format, padding = options.get("data_format"), options.get("padding")
        require(data_format == "NDHWC", f"data_format must be NDHWC, got {data_format!r}")
        require(padding in ("SAME", "VALID"), f"padding must be SAME or VALID, got {padding!r}")
        require(
            len(size) == len(stride) == 5 and size[::4] == stride[::4] == (1, 1),
            f"ksize and strides must have the form [1, depth, height, width, 1], got {list(size)} and {list(stride)}",
        )
        window = Window(size[1:4], stride[1:4], (1, 1, 1), padding == "SAME")
        return build_pool(node.builder, x, window, node.output, UNBOUNDED)


_register_pool_2d("MAX_POOL_2D", reductions.build_max_pool)
_register_pool_2d("AVERAGE_POOL_2D", reductions.build_average_pool)
_register_pool_2d("L2_POOL_2D", reductions.build_l2_pool, [F32])
_register_pool_3d("MaxPool3D", reductions.build_max_pool)
_register_pool_3d("AveragePool3D", reductions.build_average_pool)


def _make_non_overlapping_window(node: NodeContext, x: Tensor) -> Window:
    window = _make_pool_window(node, x)
    require(
        window.size == window.stride,
        f"the stride must equal the window size, got {list(window.stride)} and {list(window.size)}",
    )
    node.require_no_activation()
    return window


@lowers("MaxPoolingWithArgmax2D", _POOL_OPTIONS, [F32], limits=_ARGMAX_LIMITS)
def max_pooling_with_argmax_2d(node: NodeContext, x: Tensor) -> Sequence[Tensor]:
    require_shape(x.size, f"'{x.name}' is empty, with shape {list(x.shape)}")
    values, indices = unpooling.build_max_pool_with_argmax(node.builder, x, _make_non_overlapping_window(node, x))
    if node.outputs[-1].dtype == F32:
        indices = node.builder.add_elementwise(bitcast(load(indices), F32))
    return values, indices


@lowers("MaxUnpooling2D", _POOL_OPTIONS, [F32], limits=_ARGMAX_LIMITS)
def max_unpooling_2d(node: NodeContext, x: Tensor, indices: Tensor) -> Tensor:
    require_type(indices, F32, I32)
    require_shape(
        indices.shape == x.shape,
        f"'{indices.name}' and '{x.name}' must have one shape, got {list(indices.shape)} and {list(x.shape)}",
    )
    window = _make_non_overlapping_window(node, x)
    indices = node.builder.add_elementwise(bitcast(load(indices), I32))
    return unpooling.build_max_unpool(node.builder, x, indices, window.size)
