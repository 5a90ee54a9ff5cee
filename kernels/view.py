"""Buffers, and views that locate a tensor's elements in a buffer by an offset and strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph.sizes import get_size_bounds
from ..graph.tensor import Array, DType, Shape


class WeightPacker(NamedTuple):
    """Deferred weight packing, which produces the packed bytes one chunk at a time."""

    key: str
    """Identifies the source weights and the packed format. Equal keys give equal bytes."""
    iter_chunks: Callable[[], Iterable[Array]]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A range of `size` bytes to which the compiler assigns an address. A constant has `data` or a `packer`."""

    size: int
    data: Array | None = None
    packer: WeightPacker | None = None
    is_persistent: bool = False
    """Whether all threads share it, and its contents last from one run to the next."""

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.packer is not None

    def iter_chunks(self) -> Iterable[Array]:
        """Return the contents of a constant buffer as consecutive chunks."""
        return self.packer.iter_chunks() if self.packer else [np.asarray(self.data)]


class View(NamedTuple):
    """A strided array in `buffer`. `offset` and the strides count elements.

    No kernel reads or writes memory outside the elements of its views.
    """

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    iteration_stride: int = 0
    """The number of elements that `offset` advances with each iteration of the enclosing program loop."""

    @staticmethod
    def make_dense(shape: Shape, dtype: DType, data: Array | None = None, packer: WeightPacker | None = None) -> View:
        """Return a row-major view of a new buffer."""
        buffer = Buffer(math.prod(shape) * dtype.itemsize, data, packer)
        return View(buffer, dtype, shape, _compute_dense_strides(shape))

    @staticmethod
    def from_array(data: Array) -> View:
        """Return a row-major view of a new constant buffer that holds `data`."""
        return View.make_dense(data.shape, data.dtype, data)

    @property
    def span(self) -> range:
        """The byte range of the buffer from the view's lowest element to its highest."""
        lowest = highest = self.offset
        for extent, stride in zip(self.shape, self.strides):
            lowest += min(stride, 0) * (extent - 1)
            highest += max(stride, 0) * (extent - 1)
        return range(lowest * self.dtype.itemsize, (highest + 1) * self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, _compute_dense_strides(self.shape))
        return all(extent == 1 or stride == dense_stride for extent, stride, dense_stride in axes)

    @property
    def is_whole(self) -> bool:
        """Whether the view covers its whole buffer in row-major order."""
        return self.is_dense and self.offset == 0 and self.buffer.size == math.prod(self.shape) * self.dtype.itemsize

    def make_subview(self, origin: Sequence[int], shape: Shape, axis_steps: Iterable[tuple[int, int]]) -> View:
        """Return a view of `shape` that starts at the index `origin`.

        `axis_steps` has a pair for each new axis: the axis of this view that it runs along, and its step.
        """
        offset = self.offset + sum(start * stride for start, stride in zip(origin, self.strides))
        strides = tuple(self.strides[axis] * step for axis, step in axis_steps)
        return self._replace(shape=shape, strides=strides, offset=offset)

    def shift(self, element_count: int) -> View:
        return self._replace(offset=self.offset + element_count)

    def slice_axis(self, axis: int, start: int, stop: int) -> View:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[axis])

    def drop_last_axes(self, count: int) -> View:
        """Return the view of index 0 along each of the last `count` axes."""
        return self._replace(shape=self.shape[:-count], strides=self.strides[:-count])

    def broadcast(self, shape: Shape) -> View:
        """Return this view broadcast to `shape`. Leading axes that `shape` lacks must have extent 1."""
        strides = tuple(0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides))
        strides = ((0,) * len(shape) + strides)[len(strides) :]
        return View(self.buffer, self.dtype, shape, strides, self.offset, self.iteration_stride)

    def try_reshape(self, shape: Shape) -> View | None:
        """Return a view of the same elements in `shape`, or None if strides cannot express it."""
        if 0 in shape:
            return self._replace(shape=shape, strides=(0,) * len(shape))
        if self.is_dense:
            return self._replace(shape=shape, strides=_compute_dense_strides(shape))
        old_axes = [(extent, stride) for extent, stride in zip(self.shape, self.strides) if extent != 1]
        strides = []
        remaining_extent = stride = 1
        for extent in reversed(shape):
            if remaining_extent == 1 and extent != 1 and old_axes:
                remaining_extent, stride = old_axes.pop()
            while get_size_bounds(remaining_extent % extent) != (0, 0):
                if not old_axes or old_axes[-1][1] != remaining_extent * stride:
                    return None
                remaining_extent *= old_axes.pop()[0]
            strides.append(stride)
            remaining_extent //= extent
            stride *= extent
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def to_array(self) -> Array:
        """Return the view's elements as a numpy view of `buffer.data`, which must be dense."""
        assert self.buffer.data is not None
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(self.buffer.data.reshape(-1)[self.offset :], self.shape, strides)


def _compute_dense_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
