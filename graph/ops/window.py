"""The geometry of a sliding window over a tensor of shape [batch, spatial axes..., channels]."""

from __future__ import annotations

from dataclasses import dataclass

from ..builder import Builder, compute_padded_shape
from ..layers import Padding
from ..sizes import is_known_equal, symbolic_max
from ..tensor import Shape, Tensor, ceil_div, require, require_storable


@dataclass(frozen=True)
class Window:
    """A sliding window. Each tuple has one entry for each spatial axis."""

    size: Shape
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    is_same_padding: bool
    """Whether the input is padded to give ceil(extent / stride) outputs."""
    explicit_padding: Padding = ()
    """The padding if `is_same_padding` is false."""

    def __post_init__(self) -> None:
        are_positive = all(value > 0 for value in (*self.size, *self.stride, *self.dilation))
        require(are_positive, "window sizes, strides and dilations must be positive")

    @property
    def axes(self) -> range:
        """The axes of the output of `extract_windows` that index within a window."""
        return range(1 + len(self.size), 1 + 2 * len(self.size))

    @property
    def span(self) -> Shape:
        """The extents of the dilated window."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation))

    def compute_output_extents(self, extents: Shape) -> Shape:
        """Return the spatial extents of the output, for an input with the spatial `extents`."""
        if self.is_same_padding:
            return tuple(map(ceil_div, extents, self.stride))
        axes = zip(extents, self.compute_padding(extents), self.span, self.stride)
        return tuple(max(ceil_div(extent + sum(pair) - span + 1, stride), 0) for extent, pair, span, stride in axes)

    def compute_transposed_extents(self, extents: Shape) -> Shape:
        """Return the output extents of a transposed convolution of `extents`, which crops the padding."""
        if self.is_same_padding:
            return tuple(extent * stride for extent, stride in zip(extents, self.stride))
        axes = zip(extents, self.stride, self.span, self.compute_padding(extents))
        return tuple((extent - 1) * stride + span - sum(crop) for extent, stride, span, crop in axes)

    def compute_padding(self, extents: Shape) -> Padding:
        """Return the (before, after) padding for each of the input `extents`. An odd element is added after."""
        if not self.is_same_padding:
            return self.explicit_padding or ((0, 0),) * len(extents)
        axes = zip(extents, self.compute_output_extents(extents), self.stride, self.span)
        totals = (symbolic_max((count - 1) * stride + span - extent, 0) for extent, count, stride, span in axes)
        return tuple((total // 2, total - total // 2) for total in totals)


def get_layer_padding(tensor: Tensor, window: Window) -> Padding:
    """Validate and return the `padding` of a layer that slides `window` over `tensor`. It is empty if all zero."""
    padding = window.compute_padding(tensor.shape[1:-1])
    padded_shape = compute_padded_shape(tensor.shape, [(0, 0), *padding, (0, 0)])
    if is_known_equal(padded_shape, tensor.shape):
        return ()
    require_storable(padded_shape)
    return padding


def pad_for_window(builder: Builder, tensor: Tensor, window: Window, fill: float | None = None) -> Tensor:
    """Add the padding of `window` to `tensor` as a layer, with the stored value `fill` or the zero point."""
    return builder.pad(tensor, [(0, 0), *window.compute_padding(tensor.shape[1:-1]), (0, 0)], fill)


def extract_windows(
    builder: Builder, tensor: Tensor, window: Window, fill: float | None = None, output_extents: Shape | None = None
) -> Tensor:
    """Return a view [batch, output positions..., window axes..., channels] of `tensor`, padded with `fill`."""
    output_extents = output_extents or window.compute_output_extents(tensor.shape[1:-1])
    shape = (tensor.shape[0], *output_extents, *window.size, tensor.shape[-1])
    axis_steps = ((0, 1), *enumerate(window.stride, 1), *enumerate(window.dilation, 1), (tensor.rank - 1, 1))
    return builder.add_strided(pad_for_window(builder, tensor, window, fill), shape, axis_steps)
