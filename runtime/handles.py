"""Tensor handles: a tensor's description, and its allocated, managed or imported memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import ref

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..graph.tensor import F16, F32, I8, I16, I32, U8, Array, DType, Encoding, Quantization, Shape, get_limits
from .buffers import MemoryImportError, Source, as_array, get_declared_shape, is_same_squeezed_shape
from .memory import allocate

TYPES = (F32, F16, I32, I16, I8, U8)
LAYOUTS = ("NHWC", "NCHW")


class TensorHandle:
    """The description of a tensor, and the memory that holds its elements.

    `shape` is in the order of `layout`. `strides` are in bytes, and the last axis must be contiguous. Passing
    `import_from` enables `import_memory`; the handle can then be neither allocated nor managed.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = np.float32,
        *,
        quantization: Quantization | None = None,
        layout: str = "NHWC",
        strides: Sequence[int] | None = None,
        import_from: Source = Source.NONE,
    ) -> None:
        self._initialize(tuple(map(int, shape)), Encoding(np.dtype(dtype), quantization), layout, strides)
        self.import_from = import_from
        self._validate_layout()
        if quantization:
            self._validate_quantization(quantization)

    @classmethod
    def from_encoding(cls, shape: Shape, encoding: Encoding) -> TensorHandle:
        """Return a dense handle that imports from any source. It is not validated, so it can have any host type."""
        handle = cls.__new__(cls)
        handle._initialize(shape, encoding, "NHWC", None)
        handle.import_from = Source.ANY
        return handle

    def _initialize(self, shape: Shape, encoding: Encoding, layout: str, strides: Sequence[int] | None) -> None:
        self.shape = shape
        self.encoding = encoding
        self.layout = layout
        self._explicit_strides = None if strides is None else tuple(strides)
        self.parent: TensorHandle | None = None
        self.coordinates: Shape = ()
        self.is_output = False
        """Whether the tensor will be written, in which case read-only memory is rejected."""
        self.is_managed = False
        self._is_allocated = False
        self._is_shape_locked = False
        self._address = 0
        self._memory: Array | None = None
        self._views: list[ref[Array]] = []
        """No weak container is used, since its Python callback would discard an exception from a signal handler."""

    def _validate_layout(self) -> None:
        shape, strides, itemsize = self.shape, self.strides, self.dtype.itemsize
        if self.dtype not in TYPES:
            raise ValueError(f"the type must be one of {', '.join(map(str, TYPES))}, got dtype {self.dtype}")
        if self.layout not in LAYOUTS or min(shape, default=0) < 0:
            raise ValueError(
                f"layout must be NHWC or NCHW and shape non-negative, got layout {self.layout!r} and shape {shape}"
            )
        are_aligned = not any(stride % itemsize for stride in strides)
        if len(strides) != len(shape) or not are_aligned or strides[-1:] not in ((), (itemsize,)):
            raise ValueError(
                f"strides {strides} must be one multiple of {itemsize} bytes for each axis, and the last {itemsize}"
            )
        if any(outer < inner * extent for outer, inner, extent in zip(strides, strides[1:], shape[1:])):
            raise ValueError(f"strides {strides} make elements of shape {shape} overlap")

    def _validate_quantization(self, quantization: Quantization) -> None:
        low, high = get_limits(self.dtype)
        if self.dtype.kind == "f" or not low <= quantization.zero_point <= high:
            raise ValueError(f"{self.dtype} cannot be quantized with zero point {quantization.zero_point}")
        for scale in quantization.scales:
            if not 0 < scale < math.inf:
                raise ValueError(f"scales must be positive and finite, got {scale}")
        if len(quantization.scales) not in (1, *self.shape[quantization.axis :][:1]):
            raise ValueError(f"{len(quantization.scales)} scales do not fit axis {quantization.axis} of {self.shape}")

    def __repr__(self) -> str:
        return f"TensorHandle({self.shape}, {self.dtype}, layout={self.layout!r}, strides={self.strides})"

    @property
    def dtype(self) -> DType:
        return self.encoding.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.encoding.quantization

    @property
    def strides(self) -> Shape:
        if self.parent:
            return self.parent.strides
        if self._explicit_strides:
            return self._explicit_strides
        return tuple(math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(self.shape)))

    @property
    def nbytes(self) -> int:
        """The number of bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        return sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides)) + self.dtype.itemsize

    @property
    def address(self) -> int:
        """The address of the first element, or 0 while the handle has no memory."""
        if self.parent and self.parent.address:
            return self.parent.address + sum(index * stride for index, stride in zip(self.coordinates, self.strides))
        return self._address

    @property
    def root(self) -> TensorHandle:
        """The outermost parent of a sub-tensor, or else the handle itself."""
        return self.parent.root if self.parent else self

    @property
    def memory(self) -> Array:
        """The bytes of `root`. Reading this raises `ValueError` while the handle has no memory."""
        memory = self.root._memory
        if memory is None or memory.ctypes.data != self.root.address:
            raise ValueError("the handle has no memory: allocate it, import memory, or acquire its memory group")
        return memory

    def lock_shape(self) -> None:
        """Forbid sub-tensors to extend `root`, because code has been compiled for its strides."""
        self.root._is_shape_locked = True

    def require_no_memory(self, operation: str) -> None:
        """Raise `ValueError` if the handle already has a source of memory. `operation` is "allocated" or "managed"."""
        if self.parent:
            raise ValueError(f"the handle cannot be {operation}: it is a sub-tensor")
        if self.import_from:
            raise ValueError(f"the handle cannot be {operation}: it has import enabled")
        if self.address or self.is_managed:
            raise ValueError(f"the handle cannot be {operation}: it already has memory")

    def set_memory(self, memory: Array | None) -> None:
        """Point the handle at the bytes `memory`, or detach it if that is None. Memory managers call this."""
        self._memory, self._address = memory, 0 if memory is None else memory.ctypes.data

    def allocate(self) -> TensorHandle:
        """Allocate zeroed memory that the handle owns, and return the handle."""
        self.require_no_memory("allocated")
        self._is_allocated = True
        self.set_memory(allocate(self.nbytes))
        return self

    def import_memory(self, source: Any, *, offset: int = 0, size: int | None = None) -> None:
        """Use the memory of `source` from byte `offset`, without a copy, and keep it alive until the next import.

        An array of two or more axes must have this handle's shape and strides, apart from axes of extent 1; or, if the
        handle is padded, hold its whole rows. Any other `source` must be flat, or an address with its `size` in bytes.
        """
        if self.parent:
            raise MemoryImportError("the handle is a sub-tensor")
        if self._is_allocated or self.is_managed:
            raise MemoryImportError("the handle is already allocated or managed")
        kind, array = as_array(source, size)
        if not self.import_from:
            raise MemoryImportError("import is not enabled for the handle")
        if not kind & self.import_from:
            raise MemoryImportError(f"the handle accepts {self.import_from}, not {kind}")
        if self.is_output and not array.flags.writeable:
            raise MemoryImportError("the memory is read-only, and the handle is an output")
        memory = self._as_bytes(array, offset)
        if len(memory) < self.nbytes:
            raise MemoryImportError(f"the memory is too small: {len(memory)} bytes for a tensor of {self.nbytes}")
        if memory.ctypes.data % self.dtype.itemsize:
            raise MemoryImportError(f"the memory is not aligned to {self.dtype}'s {self.dtype.itemsize} bytes")
        self.set_memory(memory)

    def sub_tensor(
        self, shape: Sequence[int], coordinates: Sequence[int], *, extend_parent: bool = False
    ) -> TensorHandle:
        """Return a handle for the region of `shape` that starts at `coordinates`.

        With `extend_parent`, a parent that has no memory yet grows to contain the region.
        """
        if not len(shape) == len(coordinates) == len(self.shape) or min((*shape, *coordinates), default=0) < 0:
            raise ValueError(
                f"a sub-tensor needs {len(self.shape)} extents and coordinates, none negative; "
                f"got shape {tuple(shape)} and coordinates {tuple(coordinates)}"
            )
        quantization = self.quantization
        is_per_axis = quantization is not None and len(quantization.scales) > 1
        required_shape = tuple(
            max(parent_extent, start + extent) for parent_extent, start, extent in zip(self.shape, coordinates, shape)
        )
        if required_shape != self.shape:
            if not extend_parent:
                raise ValueError(f"shape {tuple(shape)} at {tuple(coordinates)} does not lie in {self.shape}")
            has_fixed_strides = self._is_shape_locked or self.parent or self._explicit_strides
            if self.address or self.is_managed or has_fixed_strides or is_per_axis:
                raise ValueError("only a dense parent with one scale, no memory and no compiled graph can be extended")
            self.shape = required_shape
        if quantization and is_per_axis:
            scales = quantization.scales[coordinates[quantization.axis] :][: shape[quantization.axis]]
            quantization = Quantization(scales, quantization.zero_point, quantization.axis)
        child = TensorHandle(shape, self.dtype, quantization=quantization, layout=self.layout)
        child.parent = self
        child.coordinates = tuple(coordinates)
        return child

    def map(self) -> Array:
        """Return a view of the elements. After `unmap` the view is read-only, and no longer follows the handle."""
        view = self._create_view()
        self._views = [reference for reference in self._views if reference() is not None]
        self._views.append(ref(view))
        return view

    def unmap(self) -> None:
        """Make every view that `map` has returned read-only."""
        for reference in self._views:
            view = reference()
            if view is not None:
                view.flags.writeable = False
        self._views.clear()

    def __enter__(self) -> Array:
        return self.map()

    def __exit__(self, *_: object) -> None:
        self.unmap()

    def copy_from(self, values: ArrayLike) -> None:
        """Store `values`, which have the handle's shape and are not rescaled. Floats are rounded; integers must fit."""
        values = np.asarray(values)
        if values.shape != self.shape:
            raise ValueError(f"the values have shape {values.shape}, not {self.shape}")
        if self.dtype.kind != "f" and values.dtype != self.dtype and values.size:
            low, high = get_limits(self.dtype)
            if values.dtype.kind == "f" or values.min() < low or values.max() > high:
                raise ValueError(f"{values.dtype} values from {values.min()} to {values.max()} are not {self.dtype}")
        self._create_view()[...] = values

    def copy_to(self, target: Array | None = None) -> Array:
        """Copy the elements into `target`, or into a new array, and return that."""
        if target is None:
            return self._create_view().copy()
        np.copyto(target, self._create_view())
        return target

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """The data is a buffer and not an address, so that an array made from it outlives a later import."""
        memory = self.memory
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self.strides,
            "data": memory,
            "offset": self.address - memory.ctypes.data,
        }

    def __dlpack__(self, **options: Any) -> Any:
        return self._create_view().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._create_view().__dlpack_device__()

    def _create_view(self) -> Array:
        memory = self.memory
        offset = self.address - memory.ctypes.data if self.nbytes else 0
        return np.ndarray(self.shape, self.dtype, memory, offset, self.strides)

    def _as_bytes(self, array: Array, offset: int) -> Array:
        """Return the bytes of `array` from `offset`. Raise `MemoryImportError` if its layout is not the handle's."""
        itemsize = self.dtype.itemsize
        if is_same_squeezed_shape(array.shape, self.shape) and (array.dtype, offset) == (self.dtype, 0):
            axes = zip(self.shape, array.reshape(self.shape).strides, self.strides)
            if any(extent > 1 and actual != expected for extent, actual, expected in axes):
                raise MemoryImportError(f"the array's strides {array.strides} do not match the handle's {self.strides}")
            return np.lib.stride_tricks.as_strided(array, (self.nbytes // itemsize,), (itemsize,)).view(U8)
        if array.dtype not in (self.dtype, U8):
            raise MemoryImportError(f"the array is {array.dtype}, and must be {self.dtype} or bytes")
        if (declared_shape := get_declared_shape(array, self.dtype)) is not None:
            self._require_same_rows(array, declared_shape)
        if not array.flags.c_contiguous or offset < 0:
            raise MemoryImportError(
                "memory of another shape must be contiguous, with no negative offset; "
                f"got strides {array.strides} and offset {offset}"
            )
        return array.reshape(-1).view(U8)[offset:]

    def _require_same_rows(self, array: Array, declared_shape: Shape) -> None:
        itemsize = self.dtype.itemsize
        is_padded = self.nbytes > math.prod(self.shape) * itemsize
        if is_padded:  # The array may be wider than the tensor.
            outer_strides = (stride for extent, stride in zip(array.shape[:-1], array.strides) if extent > 1)
            if not all(stride in self.strides or stride >= self.nbytes for stride in outer_strides):
                raise MemoryImportError(f"the array's strides {array.strides} do not match the handle's {self.strides}")
        elif not is_same_squeezed_shape(declared_shape, self.shape) or array.shape[-1] * array.itemsize % itemsize:
            raise MemoryImportError(
                f"the array is {array.dtype} of shape {array.shape}, but the tensor is {self.dtype} of shape "
                f"{self.shape}; to use it as plain memory, import `array.reshape(-1)`"
            )
