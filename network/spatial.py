"""Layers with weights or windows. Weights are OHWI for NHWC and OIHW for NCHW."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..graph.expression import load, load_result
from ..graph.ops import filters, normalization, reductions
from ..graph.ops.filters import EpilogueSpec
from ..graph.ops.quantized import UNBOUNDED
from ..graph.ops.resize import ResizeCoordinates, resize_area, resize_bilinear, resize_nearest
from ..graph.ops.window import Window, extract_windows, pad_for_window
from ..graph.tensor import F32, I32, Quantization, Shape, Tensor, make_constant, require
from .layer import BuildContext, Constant, Layer, Pair, as_constant, as_pair, get_output_encoding, require_choice

Padding = str | int | Sequence[Pair]
"""Padding is "same", "valid", an amount for every side, or one for each axis, which may be (before, after)."""


def _create_window(size: Shape, stride: Pair, padding: Padding, dilation: Pair = 1) -> Window:
    steps = (as_pair(stride, "stride"), as_pair(dilation, "dilation"))
    if isinstance(padding, str):
        require_choice(padding, ("same", "valid"), "padding")
        return Window(size, *steps, is_same_padding=padding == "same")
    amounts = [as_pair(amount, "padding") for amount in ([padding] * 2 if isinstance(padding, int) else padding)]
    require(len(amounts) == 2, f"the padding must be for two axes, not {padding}")
    return Window(
        size, *steps, is_same_padding=False, explicit_padding=tuple((before, after) for before, after in amounts)
    )


def _require_output(output: Tensor, x: Tensor) -> Tensor:
    require(output.size or not x.size, f"the window does not fit in an input of shape {list(x.shape)}")
    return output


@dataclass(frozen=True, eq=False)
class _Weighted(Layer):
    """The base class of the layers that have weights and a bias."""

    weights: Constant
    bias: Constant | None = None
    """The bias is real, or for a quantized input it may be integers with scale input_scale * weight_scale."""
    quantization: Quantization | None = None
    """The output's quantization."""

    def _prepare_operands(self, context: BuildContext, x: Tensor, rank: int) -> tuple[Tensor, EpilogueSpec]:
        """Return the weights, checked to have `rank` axes and made OHWI, and the epilogue for the input `x`."""
        weights = as_constant(self.weights, "weights")
        encoding = get_output_encoding(x, self.quantization)
        require(weights.rank == rank, f"the weights have shape {list(weights.shape)}, and must have {rank} axes")
        weight_dtypes = filters.WEIGHT_TYPES.get(x.dtype, ())
        require(weights.dtype in weight_dtypes, f"{weights.dtype} weights do not go with a {x.dtype} input")
        if rank == 4 and context.layout == "NCHW":
            weights = context.builder.transpose(weights, (0, 2, 3, 1))
        if self.bias is None:
            return weights, EpilogueSpec(None, encoding)
        bias = as_constant(self.bias, "bias").values
        if x.dtype != F32 and bias.dtype.kind == "f":
            bias = np.rint(
                bias / (x.encoding.scale * filters.get_weight_scales(weights, weights.shape[0]).astype(float))
            )
        require(x.dtype == F32 or (np.abs(bias) < 2**31).all(), "the bias does not fit in int32 at these scales")
        return weights, EpilogueSpec(make_constant(bias.astype(F32 if x.dtype == F32 else I32)), encoding)


@dataclass(frozen=True, eq=False)
class FullyConnected(_Weighted):
    """A dense layer with weights [outputs, inputs]. An input whose last axis has another length is flattened first."""

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        [x] = inputs
        weights, epilogue = self._prepare_operands(context, x, rank=2)
        rows = x if x.shape[-1:] == weights.shape[1:] else context.builder.reshape(x, (*x.shape[:1], -1))
        return filters.build_dense(context.builder, rows, weights, epilogue)


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(_Weighted):
    """A 2D convolution, which may be strided, dilated or grouped."""

    stride: Pair = 1
    padding: Padding = "valid"
    dilation: Pair = 1
    groups: int = 1

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        def compute(x: Tensor) -> Tensor:
            weights, epilogue = self._prepare_operands(context, x, rank=4)
            channels = weights.shape[-1] * self.groups
            require(
                x.shape[-1] == channels,
                f"the input has {x.shape[-1]} channels, but the weights and groups take {channels}",
            )
            window = _create_window(weights.shape[1:3], self.stride, self.padding, self.dilation)
            if context.hints.convolution == "gemm":
                return _require_output(filters.build_gemm_convolution(context.builder, x, weights, window, epilogue), x)
            methods = {"direct": "direct", "winograd": "winograd 4x4" if context.hints.fast_math else "winograd 2x2"}
            method = methods.get(context.hints.convolution or "default", "")
            return _require_output(filters.build_convolution(context.builder, x, weights, window, epilogue, method), x)

        return context.apply_channels_last(inputs[0], compute)


@dataclass(frozen=True, eq=False, kw_only=True)
class DepthwiseConvolution(_Weighted):
    """A depthwise convolution with weights [outputs, height, width], where outputs is a multiple of the channels."""

    stride: Pair = 1
    padding: Padding = "valid"
    dilation: Pair = 1

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        def compute(x: Tensor) -> Tensor:
            weights, epilogue = self._prepare_operands(context, x, rank=3)
            size, method = weights.shape[1:], context.hints.depthwise
            require(
                method != "3x3" or size == (3, 3), f"the 3x3 method cannot apply to a window of {size[0]}x{size[1]}"
            )
            window = _create_window(size, self.stride, self.padding, self.dilation)
            return _require_output(
                filters.build_depthwise(
                    context.builder, x, weights, window, epilogue, "generic" if method == "generic" else ""
                ),
                x,
            )

        return context.apply_channels_last(inputs[0], compute)


@dataclass(frozen=True, eq=False, kw_only=True)
class Deconvolution(_Weighted):
    """The transpose of a convolution. `inner_border` adds last rows and columns, fewer than the stride."""

    stride: Pair = 1
    padding: Padding = "valid"
    inner_border: Pair = 0

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        def compute(x: Tensor) -> Tensor:
            weights, epilogue = self._prepare_operands(context, x, rank=4)
            window = _create_window(weights.shape[1:3], self.stride, self.padding)
            border = as_pair(self.inner_border, "inner_border")
            is_valid = all(
                0 <= extra < (1 if window.is_same_padding else stride) for extra, stride in zip(border, window.stride)
            )
            require(is_valid, f"an inner border of {border} must be under the stride, and 0 for 'same'")
            extents = tuple(
                count + extra for count, extra in zip(window.compute_transposed_extents(x.shape[1:3]), border)
            )
            return filters.build_transposed_convolution(context.builder, x, weights, window, extents, epilogue)

        return context.apply_channels_last(inputs[0], compute)


@dataclass(frozen=True)
class Pooling(Layer):
    """A "max", "average" or "l2" pool. `size` defaults to the whole image, and `stride` to `size`."""

    kind: str
    size: Pair | None = None
    stride: Pair | None = None
    padding: Padding = "valid"
    exclude_padding: bool = True

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        pools = {
            "max": reductions.build_max_pool,
            "average": reductions.build_average_pool,
            "l2": reductions.build_l2_pool,
        }
        require_choice(self.kind, pools, "kind")

        def compute(x: Tensor) -> Tensor:
            require(self.kind != "l2" or x.dtype == F32, f"an l2 pool needs floats, not {x.dtype}")
            require(self.kind == "max" or x.dtype != I32, "an average pool cannot take int32")
            size = x.shape[1:3] if self.size is None else as_pair(self.size, "size")
            window = _create_window(size, size if self.stride is None else self.stride, self.padding)
            require(
                all(max(amounts) < n for amounts, n in zip(window.explicit_padding, size)),
                "the padding must be smaller than the window",
            )
            if self.kind != "max" and not self.exclude_padding:
                x = pad_for_window(context.builder, x, window)
                window = replace(window, is_same_padding=False, explicit_padding=())
            return _require_output(pools[self.kind](context.builder, x, window, x.encoding, UNBOUNDED), x)

        return context.apply_channels_last(inputs[0], compute)


@dataclass(frozen=True)
class LocalResponseNormalization(Layer):
    """Computes x / (kappa + alpha * the mean of the squares nearby) ** beta, or with their sum if not `scaled`.

    `across` is "channels", "width" or "space", and `size` is the odd length of the neighbourhood along each.
    """

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    kappa: float = 1.0
    across: str = "channels"
    scaled: bool = True

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        require_choice(self.across, ("channels", "width", "space"), "across")
        require(self.size > 0 and self.size % 2, f"the size is {self.size}, and must be odd")
        require(inputs[0].dtype == F32, f"it needs floats, not {inputs[0].dtype}")
        size = (self.size if self.across == "space" else 1, self.size)
        alpha = self.alpha / math.prod(size) if self.scaled else self.alpha

        def compute(x: Tensor) -> Tensor:
            if self.across == "channels":
                return normalization.build_local_response_normalization(
                    context.builder, x, self.size // 2, self.kappa, alpha, self.beta
                )
            window = _create_window(size, 1, "same")
            neighbours = load(extract_windows(context.builder, x, window))
            factor = normalization.compute_lrn_factor(load_result(F32), self.kappa, alpha, self.beta)
            return context.builder.reduce(
                "add", neighbours * neighbours, window.axes, load(x) * factor, keep_axes=False
            )

        return context.apply_channels_last(inputs[0], compute)


@dataclass(frozen=True)
class Resize(Layer):
    """Resizes by `method`: "nearest", "bilinear" or "area". Samples are at pixel centres unless `align_corners`."""

    size: Pair
    method: str = "bilinear"
    align_corners: bool = False
    half_pixel_centers: bool = True

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        require_choice(self.method, ("nearest", "bilinear", "area"), "method")
        size = as_pair(self.size, "size")
        sampling = ResizeCoordinates(self.align_corners, self.half_pixel_centers and not self.align_corners)

        def compute(x: Tensor) -> Tensor:
            require(min(*size, *x.shape[1:3]) > 0, f"{list(x.shape[1:3])} cannot be resized to {list(size)}")
            require(self.method == "nearest" or x.dtype != I32, "only the nearest method takes int32")
            if self.method == "area":
                return resize_area(context.builder, x, size)
            resize = resize_nearest if self.method == "nearest" else resize_bilinear
            return resize(context.builder, x, size, sampling, x.encoding)

        return context.apply_channels_last(inputs[0], compute)
