"""The base class of the graph API's layers, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.nodes import GraphNode, GraphTensor, Hints
from ..graph.builder import Builder
from ..graph.expression import cast, load
from ..graph.tensor import F16, F32, DType, Encoding, Quantization, Shape, Tensor, make_constant, require
from ..runtime.handles import TensorHandle

Constant = ArrayLike | TensorHandle
"""Constant data. A `TensorHandle` also carries its quantization."""
Pair = int | Sequence[int]


@dataclass(frozen=True)
class BuildContext:
    """The builder that a layer adds to, with the layout of its inputs and its hints."""

    builder: Builder
    layout: str
    hints: Hints

    @property
    def channel_axis(self) -> int:
        return 1 if self.layout == "NCHW" else -1

    def apply_channels_last(self, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply the NHWC function `compute` to `x`. For NCHW, the added transposes cancel against adjacent layers'."""
        require(x.rank == 4, f"the input has shape {list(x.shape)}, and must have four axes")
        if self.layout == "NHWC":
            return compute(x)
        return self.builder.transpose(compute(self.builder.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))

    def convert_dtype(self, x: Tensor, source: DType, target: DType) -> Tensor:
        """Return `x` cast to `target` if its dtype is `source`, and otherwise unchanged."""
        return self.builder.add_elementwise(cast(load(x), target)) if x.dtype == source else x


class Layer:
    """The base class of all layers. Float16 tensors are stored as float16, and arithmetic on them is float32."""

    input_count: ClassVar[int | None] = 1
    """The required number of inputs, or None for one or more."""
    is_arithmetic: ClassVar[bool] = True
    """False for a layer that only moves elements."""

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor | Sequence[Tensor]:
        """Add the layers that compute the result from `inputs` to `context.builder`, or raise `UnsupportedError`."""
        raise NotImplementedError

    def find_sub_tensor_origins(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> list[Shape] | None:
        """Return each part's coordinates in the whole if the layer only joins or splits tensors, else None."""
        return None

    def build_node(self, builder: Builder, node: GraphNode, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Check `inputs`, call `build` with any float16 conversions around it, and return the outputs."""
        expected_count = self.input_count or max(len(inputs), 1)
        require(
            len(inputs) == expected_count, f"it takes {self.input_count or 'one or more'} inputs, not {len(inputs)}"
        )
        dtypes = [str(tensor.dtype) for tensor in inputs]
        require(len(set(dtypes)) == 1, f"its inputs have different types: {', '.join(dtypes)}")
        for tensor in inputs:
            quantization = tensor.encoding.quantization
            require(not quantization or len(quantization.scales) == 1, "an input has a scale for each channel")
        context = BuildContext(builder, get_input_layout(node.inputs), node.hints)
        needs_widening = self.is_arithmetic and inputs[0].dtype == F16
        if needs_widening:
            inputs = [context.convert_dtype(tensor, F16, F32) for tensor in inputs]
        result = self.build(context, *inputs)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if needs_widening:
            outputs = [context.convert_dtype(tensor, F32, F16) for tensor in outputs]
        return outputs


def get_input_layout(inputs: Sequence[GraphTensor]) -> str:
    """Return the layout of the first of `inputs` that is not a constant, or else of the first constant."""
    candidates = [tensor for tensor in inputs if not tensor.constant] or inputs
    return candidates[0].layout if candidates else "NHWC"


def as_constant(values: Constant, name: str, keep_type: bool = False) -> Tensor:
    """Return a copy of `values` as a constant. Floats become float32, except float16 if `keep_type` is set."""
    array = np.array(values)
    if array.dtype.kind == "f" and not (keep_type and array.dtype == F16):
        array = array.astype(F32, copy=False)
    tensor = make_constant(array, values.quantization if isinstance(values, TensorHandle) else None)
    tensor.name = name
    return tensor


def as_pair(value: Pair, name: str) -> tuple[int, ...]:
    values = (value, value) if isinstance(value, int) else tuple(value)
    require(len(values) == 2, f"{name} must be one number or two, not {value}")
    return values


def get_output_encoding(x: Tensor, quantization: Quantization | None) -> Encoding:
    """Return the output encoding of an arithmetic layer on `x`: with `quantization` if given, else that of `x`."""
    require(x.dtype == F32 or x.encoding.quantization, f"the input is {x.dtype}, and must be float or quantized")
    if not quantization:
        return x.encoding
    return TensorHandle(x.shape, x.dtype, quantization=quantization).encoding


def require_choice(value: str, choices: Collection[str], name: str) -> None:
    require(value in choices, f"{name} {value!r} is not one of {', '.join(choices)}")
