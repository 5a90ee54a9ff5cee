"""The layer types. Each layer produces one tensor, and an operator of a model becomes a few layers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .expression import Expr
from .sizes import is_known_equal
from .tensor import Shape, Tensor

Combine = Literal["add", "multiply", "maximum", "minimum", "extremes"]
PoolKind = Literal["maximum", "mean", "mean_square"]
Padding = tuple[tuple[int, int], ...]
"""The number of elements before and after each spatial axis. The empty tuple means no padding."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A node of the graph, compared by identity."""

    output: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class UnaryLayer(Layer):
    """A layer that reads exactly one tensor."""

    input: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.input,)


@dataclass(frozen=True, eq=False)
class Computation(Layer):
    """Stores `expression` at each output position. Its "result" leaf is the value that the subclass computes there."""

    expression: Expr
    fused_names: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of the layers that were fused into this one."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.expression.tensors


@dataclass(frozen=True, eq=False)
class Elementwise(Computation):
    """Evaluates an expression that has no "result" leaf."""


@dataclass(frozen=True, eq=False)
class Reduce(Computation):
    """Evaluates `term` over `shape`, and combines it along `axes`. The output may keep or drop those axes.

    A maximum or minimum ignores NaN. "extremes" finds both in one pass over a float term: the last axis must be among
    `axes`, and in the output it holds the maximum and then the negated minimum. Its epilogue reads no tensor.
    """

    combine: Combine
    term: Expr
    shape: Shape
    axes: tuple[int, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (*self.term.tensors, *super().inputs)


@dataclass(frozen=True, eq=False)
class SoftmaxTotal(Reduce):
    """Computes the reciprocal of a softmax's denominator. It identifies the softmax for the attention pass."""

    logits: Tensor
    beta: float


@dataclass(frozen=True, eq=False)
class Pool(Computation):
    """Reduces the stored values of [batch, spatial axes..., channels] over a sliding window. Padding is not counted.

    The result of a maximum has the input's dtype, and that of a mean is float32. A mean of quantized values is
    multiplied by `TIE_BREAK`.
    """

    kind: PoolKind
    input: Tensor
    window_size: Shape
    stride: tuple[int, ...]
    padding: Padding

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.input, *super().inputs)


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    """Computes, for each row, the values weighted by the softmax of the query's products with the keys.

    `queries` is [rows..., depth], `keys` is [rows..., keys, depth] and `values` is [rows..., keys, features]. Each is
    broadcast along the rows. They have the dtype of the output, which is float32 or float16. With a float32 output,
    the keys and the values may also be float16 or bytes.
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    logit: Expr
    """An expression over [rows..., keys], whose result is the product of a query and a key."""
    ranges: tuple[Tensor, ...]
    """Empty, or the tensors of `attention_masks.KEY_RANGE_NAMES`, which say which keys each row can skip."""
    weight: Expr
    """The unnormalized weight. Its result is a logit minus the row's maximum."""
    probability: Expr | None
    """If set, the rounding of each normalized weight, which is its result."""
    zero_points: tuple[int, int] = (0, 0)
    """The numbers to subtract from keys and from values that are bytes."""
    reads_cache: bool = False
    """Whether the keys are a cache that is updated in place, of which a run may use only a small part."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.queries, self.keys, self.values, *self.logit.tensors, *self.ranges)


@dataclass(frozen=True, eq=False)
class ConvolutionBase(Computation):
    """Computes bias + sum((input - zero point) * (weights - zero point)) over a sliding window.

    `input` is [batch axes..., spatial axes..., channels], and `stride` has one entry for each spatial axis. The result
    is int32 for an 8-bit input, int64 for an int16 input, and float32 for a float input. With a float input, quantized
    or compressed weights stand for their real values, and a backend may quantize the input at run time.

    A backend's legalization may restrict these forms and change the accumulator type.
    """

    input: Tensor
    weights: Tensor
    bias: Tensor
    """One value for each output channel, or a scalar zero if there is no bias."""
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Padding = field(default=(), kw_only=True)
    """The padded elements of the input have the real value zero."""
    required_method: str = field(default="", kw_only=True)
    """The method that a user's hint demands. If it is empty, the backend chooses."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.input, self.weights, self.bias, *super().inputs)

    @property
    def has_bias(self) -> bool:
        return self.bias.rank > 0

    @property
    def has_plain_weights(self) -> bool:
        """Whether the weights are constant and have no batch axes."""
        return self.weights.data is not None and self.weights.rank <= 2 + len(self.stride)


@dataclass(frozen=True, eq=False)
class Convolution(ConvolutionBase):
    """A convolution with weights [outputs, window..., inputs of one group]. With no spatial axes it is a dense layer.

    The weights may be computed at run time. They may have leading batch axes, which broadcast with the input's.
    """

    block_scales: Tensor | None = None
    """A constant [outputs, blocks] for a dense layer. It scales each block of inputs, so the result is float32."""
    zero_points: Tensor | None = None
    """A constant [outputs], for a float32 input with constant int8 or float16 weights that have no quantization."""

    @property
    def weight_batch(self) -> Shape:
        return self.weights.shape[: -2 - len(self.stride)]

    @property
    def groups(self) -> int:
        return self.input.shape[-1] // self.weights.shape[-1] if self.stride else 1


@dataclass(frozen=True, eq=False)
class Depthwise(ConvolutionBase):
    """A convolution with weights [outputs, height, width], in which each input channel has its own adjacent outputs."""


@dataclass(frozen=True, eq=False)
class TransposedConvolution(ConvolutionBase):
    """The transpose of a convolution, with weights [outputs, window..., inputs]. `padding` crops the output."""


@dataclass(frozen=True, eq=False)
class Rearrangement(UnaryLayer):
    """Gives elements of the input at other positions. It needs no copy where strides can express it."""


@dataclass(frozen=True, eq=False)
class Reshape(Rearrangement):
    """Gives the same elements in the same row-major order."""


@dataclass(frozen=True, eq=False)
class Strided(Rearrangement):
    """Gives a strided view of the input that starts at `origin`."""

    origin: Shape
    axis_steps: tuple[tuple[int, int], ...]
    """For each output axis, the input axis that it advances along and the step in elements."""

    @property
    def permutation(self) -> tuple[int, ...] | None:
        """The input axis of each output axis, or None unless this layer is a pure transposition."""
        if sorted(self.axis_steps) != [(axis, 1) for axis in range(self.input.rank)]:
            return None
        axes = tuple(axis for axis, _ in self.axis_steps)
        return axes if is_known_equal(self.output.shape, tuple(self.input.shape[axis] for axis in axes)) else None


@dataclass(frozen=True, eq=False)
class InsertSlices(Layer):
    """Writes each of `slices` to the output at its origin, with elements `spacing` apart: a concatenation or a pad.

    With `fill`, there is one slice with unit spacing, and the remaining output elements get that value.
    """

    slices: tuple[Tensor, ...]
    origins: tuple[Shape, ...]
    spacing: Shape
    fill: Expr | None = None

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (*self.slices, *(self.fill.tensors if self.fill else ()))


@dataclass(frozen=True, eq=False)
class Scatter(Layer):
    """Fills the output with `zero`, then adds `updates[i] - zero` to row `rows[i]`, which must be in range."""

    rows: Tensor
    updates: Tensor
    zero: int

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.rows, self.updates)


@dataclass(frozen=True, eq=False)
class CumulativeSum(UnaryLayer):
    """Computes the prefix sums along `axis`, adding the elements in order."""

    axis: int
    exclusive: bool
    reverse: bool


@dataclass(frozen=True, eq=False)
class RealFourier(UnaryLayer):
    """Computes the FFT of each row, from float32 [..., length] to real and imaginary parts [..., 2, length / 2 + 1].

    The length is a power of two, and at least 2.
    """


@dataclass(frozen=True, eq=False)
class ColumnFourier(UnaryLayer):
    """Computes the complex FFT along axis 1 of float32 [batch, length, 2, columns].

    Axis 2 holds the real and imaginary parts. The length is a power of two.
    """


@dataclass(frozen=True, eq=False)
class IndexSelection(UnaryLayer):
    """Gives int32 indices along the last axis of the input."""


@dataclass(frozen=True, eq=False)
class TopK(IndexSelection):
    """Gives the indices of the largest integers in each row, in descending order of value. The sort is stable."""


@dataclass(frozen=True, eq=False)
class Nonzero(IndexSelection):
    """Gives the indices of the true elements of a vector. The output length must equal their count."""


@dataclass(frozen=True, eq=False)
class NonMaxSuppression(Layer):
    """Selects boxes by NMS. The int32 output holds the selected indices, their scores' bits, and then their count."""

    boxes: Tensor
    scores: Tensor
    limits: Tensor
    """The IoU threshold from which a box is dropped, the score that a box must exceed, and the soft-NMS decay rate."""
    decay: Expr
    """The factor for a score. Its result is the decay rate times the squared IoU."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.boxes, self.scores, self.limits)


@dataclass(frozen=True, eq=False)
class DynamicUpdateSlice(Layer):
    """Gives a copy of `base` with `update` written at `origin`: run-time int64 scalars that keep it in bounds."""

    base: Tensor
    update: Tensor
    origin: tuple[Expr, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.base, self.update, *(tensor for start in self.origin for tensor in start.tensors))
