"""Tensors, their element types and quantization, and the errors for graphs that cannot be built."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]
Shape = tuple[int, ...]

BOOL, I8, U8, I16, I32, I64 = map(np.dtype, ("?", "i1", "u1", "i2", "i4", "i8"))
F16, F32, F64, C64 = map(np.dtype, ("f2", "f4", "f8", "c8"))
BYTES = (I8, U8)

MAX_RANK = 32
MAX_EXTENT = 2**24
"""Compilation uses memory in proportion to an extent, for index tables for example."""
MAX_ELEMENTS = 2**31 - 1
MAX_SHAPE_INPUT_ELEMENTS = 16
"""The size limit for a run-time input whose values determine a shape."""


class UnsupportedError(Exception):
    """An operation cannot be built. The message is the reason that is reported to the user."""


class ShapeMismatchError(UnsupportedError):
    """The shapes of an operation are incompatible. It may be supported after the inputs are resized."""


def require_shape(condition: object, reason: str) -> None:
    """Raise `ShapeMismatchError(reason)` if `condition` is false."""
    if not condition:
        raise ShapeMismatchError(reason)


def require(condition: object, reason: str) -> None:
    """Raise `UnsupportedError(reason)` if `condition` is false."""
    if not condition:
        raise UnsupportedError(reason)


def require_storable(shape: Shape) -> None:
    """Raise `UnsupportedError` if `shape` has more than `MAX_ELEMENTS` elements."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {list(shape)} has over {MAX_ELEMENTS} elements")


def require_size(shape: Shape) -> None:
    """Raise `UnsupportedError` if `shape`, which may come from a corrupt model file, exceeds any limit."""
    require_storable(shape)
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
    if any(extent > MAX_EXTENT for extent in shape):
        raise UnsupportedError(f"a tensor of shape {list(shape)} has an axis longer than {MAX_EXTENT}")


@dataclass(frozen=True)
class Quantization:
    """Defines real = (stored - zero_point) * scale, with one scale per tensor or one per index along `axis`."""

    scales: tuple[float, ...]
    zero_point: int
    axis: int

    def __init__(self, scales: ArrayLike, zero_point: int = 0, axis: int = 0) -> None:
        scale_tuple = scales if isinstance(scales, tuple) else tuple(np.ravel(scales).tolist())
        vars(self).update(scales=scale_tuple, zero_point=int(zero_point), axis=axis)


@dataclass(frozen=True)
class Encoding:
    """Defines how real values are stored: an element type and an optional quantization."""

    dtype: DType
    quantization: Quantization | None = None

    @property
    def scale(self) -> float:
        return self.quantization.scales[0] if self.quantization else 1.0

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point if self.quantization else 0

    def shift_zero_point(self, dtype: DType, offset: int) -> Encoding:
        """Return the encoding in `dtype` whose stored values are `offset` higher for the same real values."""
        quantization = self.quantization or Quantization((1.0,))
        return Encoding(dtype, replace(quantization, zero_point=self.zero_point + offset))


@dataclass(eq=False)
class Tensor:
    """A value in the graph, compared by identity. It is a constant if it has `data`."""

    shape: Shape
    encoding: Encoding
    data: Array | None = field(default=None, repr=False)
    name: str = ""

    @property
    def dtype(self) -> DType:
        return self.encoding.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def values(self) -> Array:
        """The data of a constant. For any other tensor, this raises `UnsupportedError`."""
        if self.data is None:
            raise UnsupportedError(f"'{self.name}' is computed at run time, and must be a constant")
        return self.data

    @cached_property
    def integer_range(self) -> tuple[int, int]:
        """The minimum and the maximum of an integer constant's values."""
        return int(self.values.min()), int(self.values.max())

    @cached_property
    def digest(self) -> str:
        """The hash of a constant's dtype, shape and values."""
        digest = hashlib.sha256(f"{self.dtype} {self.shape}".encode())
        digest.update(np.ascontiguousarray(self.values).reshape(-1).view(U8).data)
        return digest.hexdigest()


class WidenedFloat16(Tensor):
    """A float32 constant that the model stores as float16."""


def get_stored_dtype(tensor: Tensor) -> DType:
    """Return the narrowest dtype that is known to represent the values of the constant `tensor` exactly."""
    return F16 if isinstance(tensor, WidenedFloat16) else tensor.dtype


def make_constant(values: Array, quantization: Quantization | None = None) -> Tensor:
    return Tensor(values.shape, Encoding(values.dtype, quantization), values)


def get_limits(dtype: DType) -> tuple[float, float]:
    """Return the lowest and highest value of `dtype`, which are infinite for a float type."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    if dtype == BOOL:
        return 0, 1
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
