"""Version 1 of an exported library's C interface, through ctypes. It needs only numpy, so it runs on 32-bit Arm too.

These declarations are what users' programs were compiled with, so they never change.
"""

import ctypes
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_int, c_size_t, c_uint32, c_void_p

import numpy as np

TYPES = {
    1: "float32",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    8: "complex64",
    9: "int8",
    10: "float16",
}
OK, BAD_ARGUMENT, BAD_BUFFER, UNSUPPORTED_SHAPE, RUN_FAILED, NO_MEMORY, UNSUPPORTED_CPU, NEEDS_HOST = range(8)


def declare_int_fields(names):
    return [(name, c_int) for name in names.split()]


class Signature(Structure):
    _fields_ = (("name", c_char_p), *declare_int_fields("input_count output_count"))


class Tensor(Structure):
    _fields_ = (
        *[("name", c_char_p), ("shape", POINTER(c_int)), ("bytes", c_size_t), ("scales", POINTER(c_float))],
        *declare_int_fields("type rank scale_count zero_point quantized_axis is_dynamic"),
        ("open_axes", c_uint32),
    )

    @property
    def extents(self):
        return tuple(self.shape[: self.rank])


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


class Frame(Structure):
    _fields_ = (
        *[("format", c_char_p), ("bytes", c_size_t), *declare_int_fields("width height stride signature input")],
        *[("source", c_int * 4), ("target", c_int * 4)],
    )


class LibraryError(RuntimeError):
    """A status other than `OK`, with the library's error message."""

    def __init__(self, status, message):
        super().__init__(status, message)
        self.status = status


def to_buffer_array(arrays):
    """Return a C array of `Buffer` for `arrays`, and its length."""
    return (Buffer * len(arrays))(*((array.ctypes.data, array.nbytes) for array in arrays)), len(arrays)


class LibraryInstance:
    """One instance of the model in the library at `path`, whose functions are named `neonlite_NAME_*`."""

    def __init__(self, path, name="model"):
        self.library = ctypes.CDLL(str(path))
        self._prefix = f"neonlite_{name}"
        self.handle = c_void_p()
        self.get_function("error").restype = self.get_function("target").restype = c_char_p
        self._destroy = self.get_function("destroy")
        self.check_status(self.get_function("create")(byref(self.handle)))

    def __del__(self):
        self._destroy(self.handle)

    def get_function(self, name):
        return getattr(self.library, f"{self._prefix}_{name}")

    def check_status(self, status):
        if status:
            raise LibraryError(status, self.get_function("error")(self.handle).decode())

    def call(self, name, *arguments):
        self.check_status(self.get_function(name)(self.handle, *arguments))

    def get_description(self, name, struct_type, *indices):
        description = struct_type()
        self.call(name, *indices, byref(description))
        return description

    def list_signatures(self):
        return [self.get_description("signature", Signature, i) for i in range(self.get_function("signature_count")())]

    def list_tensors(self, side, signature=0):
        """Return the descriptions of a signature's tensors. `side` is "input" or "output"."""
        count = getattr(self.get_description("signature", Signature, signature), f"{side}_count")
        return [self.get_description(side, Tensor, signature, position) for position in range(count)]

    def resize(self, position, shape, signature=0):
        self.call("resize", signature, position, (c_int * len(shape))(*shape), len(shape))

    def run_into(self, inputs, outputs, signature=0, threads=1):
        self.call("run", signature, *to_buffer_array(inputs), *to_buffer_array(outputs), threads)

    def run(self, inputs, signature=0, threads=1, max_dynamic_bytes=2**20):
        """Resize to `inputs`, run, and return the outputs. A data-dependent output gets `max_dynamic_bytes`."""
        inputs = [np.asarray(x, order="C") for x in inputs]
        for position, values in enumerate(inputs):
            self.resize(position, values.shape, signature)
        buffers = [
            np.zeros(max_dynamic_bytes if tensor.is_dynamic else tensor.bytes, np.uint8)
            for tensor in self.list_tensors("output", signature)
        ]
        self.run_into(inputs, buffers, signature, threads)
        return [
            buffer[: tensor.bytes].view(TYPES[tensor.type]).reshape(tensor.extents)
            for buffer, tensor in zip(buffers, self.list_tensors("output", signature))
        ]

    def convert_frame(self, frame_index, pixels):
        """Return the input tensor that the library's frame conversion `frame_index` produces from `pixels`."""
        frame = self.get_description("frame", Frame, frame_index)
        tensor = self.list_tensors("input", frame.signature)[frame.input]
        result = np.zeros(tensor.extents, TYPES[tensor.type])
        source = c_void_p(pixels.ctypes.data), c_size_t(pixels.nbytes)
        destination = c_void_p(result.ctypes.data), c_size_t(result.nbytes)
        self.call("convert_frame", frame_index, *source, *destination)
        return result
