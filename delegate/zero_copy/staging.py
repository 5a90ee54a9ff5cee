"""A dense copy of an imported array that is not contiguous, such as a camera frame with padded rows."""

from __future__ import annotations

import numpy as np

from ...compiler.settings import Settings
from ...graph.tensor import Array
from ...kernels.targets.portable import SHUFFLE_BYTES
from ...runtime.memory import ALIGNMENT


class StagingBuffer:
    """The contiguous array `dense`, which kernels use instead of `array`. With `settings`, copies may be compiled."""

    def __init__(self, array: Array, settings: Settings | None) -> None:
        self._array = array
        self._squeezed = image = array.squeeze()
        self.dense = np.empty(array.size + ALIGNMENT, array.dtype)[: array.size].reshape(array.shape)
        self._copy_kernel = None
        if settings and _needs_copy_kernel(image):
            from ...compiler.cpu.samplers import create_copy_sampler  # Other imports do not need the compiler.

            self._copy_kernel = create_copy_sampler(image.shape, image.strides, array.itemsize, settings)

    def gather(self) -> None:
        """Copy the user's array to `dense`."""
        if self._copy_kernel:
            self._copy_kernel(self.dense.ctypes.data, self._squeezed.ctypes.data)
        else:
            np.copyto(self.dense, self._array)

    def scatter(self) -> None:
        """Copy `dense` to the user's array."""
        np.copyto(self._array, self.dense)

    def to_user_view(self, dense_view: Array) -> Array:
        """Return the elements of the user's array that correspond to `dense_view`, the first rows of `dense`."""
        row_count = dense_view.size // max(self._squeezed[:1].size, 1)
        return self._squeezed[:row_count].reshape(dense_view.shape)


def _needs_copy_kernel(array: Array) -> bool:
    """Return whether `array` is an image with strided pixels, for each of which numpy would make a separate call."""
    if array.ndim != 3 or not array.size or array[0].flags.c_contiguous:
        return False
    _, width, channels = array.shape
    return bool(channels <= 4 and abs(array.strides[1]) * (width - 1) >= SHUFFLE_BYTES)
