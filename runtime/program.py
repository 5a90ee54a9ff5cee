"""The compiled form of a graph, and its format in the cache. `records.py` declares the structs in its table."""

import marshal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..graph.tensor import I64, U8, Array, round_up
from .cache.disk_cache import CacheEntry
from .memory import ALIGNMENT

ABSOLUTE_BASE, CONSTANTS_BASE, ARENA_BASE, FLAGS_BASE, THREAD_LOCAL_BASE, FIRST_EXTERNAL_BASE = range(6)
"""The indices of the base addresses of a step's pointers. The inputs, the outputs and the stored weights follow.

`THREAD_LOCAL_BASE` has no address. In a cascade, the driver substitutes the running thread's own memory.
"""
MAX_POINTERS = 128
OUT_OF_RANGE_STATUS = 1
OUT_OF_RANGE_MESSAGE = "a value has left the range of float16"
"""The first error message of a program that computes in float16."""

# The opcodes of a `ShapeOperation`. `scalar_operations.py` defines the others.
LOAD_KEY_OPCODE = 0
"""shape_key[first]"""
MULTIPLY_ADD_OPCODE = 1
"""registers[first] * second + registers[third]"""
MULTIPLY_OPCODE = 2
"""registers[first] * registers[second]"""
FLOOR_DIVIDE_OPCODE = 3
"""registers[first] // registers[second]"""
MAXIMUM_OPCODE = 4
"""max(registers[first], registers[second])"""
GUARD_RANGE_OPCODE = 5
"""A guard that second <= registers[first] <= third."""
MAX_SIZE_VALUE = 2**61

_ARRAY_FIELDS: dict[str, tuple[Any, Any]] = {
    "code": (U8, -1),
    "constants": (U8, -1),
    "table": (I64, -1),
    "shape_operations": (I64, (-1, 4)),
    "patches": (I64, (-1, 2)),
}
"""The dtype and the shape of each field of `Program` that is stored as raw bytes."""
_MARSHALED_FIELDS = (
    "first_block",
    "is_parallel",
    "io_dtypes",
    "error_messages",
    "aliased_inputs",
    "range_layers",
    "flag_bytes",
    "resizes_itself",
)
_MARSHAL_VERSION = 2
"""Every Python reads this version, and it serializes equal values to equal bytes."""


class DriverAddresses(NamedTuple):
    """The addresses in this process of the native functions in `driver.py`."""

    run: int
    work: int
    resize: int
    start: int
    stop: int


class LayerLabel(NamedTuple):
    """A description of the steps of one layer, for logs and profiles."""

    layer: str
    method: str
    inputs: str
    output: str
    in_place: bool
    kernels: tuple[str, ...]
    """The name of each step's kernel."""
    absorbed: tuple[str, ...]
    """The names of the layers that were fused into this one."""

    def __str__(self) -> str:
        aliasing = "in place" if self.in_place else "not in place"
        return f"{self.layer!r}: {self.method}, {self.inputs} -> {self.output}, {aliasing}"


class Program(NamedTuple):
    """A compiled graph. It contains no address and no thread count, so it can be stored and mapped anywhere."""

    code: Array
    table: Array
    constants: Array = np.empty(0, U8)
    shape_operations: Array = np.empty((0, 4), I64)
    """Rows of `ShapeOperation`. It is empty unless the program has symbolic sizes."""
    patches: Array = np.empty((0, 2), I64)
    """Rows of `TablePatch`."""
    first_block: int = 0
    """The index in `table` of the first block."""
    is_parallel: bool = False
    """Whether any stage may be long enough to distribute over threads."""
    io_dtypes: Sequence[str] = ()
    """The dtype names of the inputs, followed by those of the outputs."""
    error_messages: Sequence[str] = ()
    """The message for each status from 1 upwards."""
    range_layers: Sequence[str] = ()
    """The layers for which a run reports whether they are out of float16's range, in the flags after the errors'."""
    flag_bytes: int = 0
    """The size of the memory at `FLAGS_BASE`, which starts as zeros and persists between runs."""
    resizes_itself: bool = False
    """Whether the symbolic sizes depend on values that a run computes, and not on the shapes of its inputs."""
    aliased_inputs: Sequence[int] = ()
    """For each output, the index of the input whose memory it may share, or -1. It must overlap no other input."""
    weights: Mapping[str, Array] = {}
    """The packed weights that have their own cache entries, by name."""
    labels: Sequence[LayerLabel] = ()
    cache_files: Sequence[str] = ()
    """The paths of the program's file and of its weights' files, if the cache has all of them."""
    contents: Array | None = None
    """The bytes of the program's cache entry, which can be found in memory for as long as they are referenced."""

    @property
    def is_symbolic(self) -> bool:
        """Whether the program serves several input shapes, and must be resized for them before a run."""
        return bool(len(self.shape_operations)) and not self.resizes_itself

    @property
    def checks_range(self) -> bool:
        """Whether a run can fail with `OUT_OF_RANGE_STATUS`. Otherwise any `range_layers` are only measured."""
        return OUT_OF_RANGE_MESSAGE in self.error_messages[:1]


def get_weights_entry(directory: Path | None, name: str) -> CacheEntry:
    return CacheEntry(directory, "weights", name)


def serialize_value(value: Any) -> Array:
    """Serialize `value` to a uint8 array. `value` may contain only tuples, lists, dicts, numbers and strings."""
    return np.frombuffer(marshal.dumps(value, _MARSHAL_VERSION), U8)


def deserialize_value(data: Array) -> Any:
    return marshal.loads(data.data)


def store_program(directory: Path | None, name: str, program: Program) -> Program:
    """Store `program` as `name` in the cache at `directory`. Return an equal program whose arrays are the cache's.

    The entry has the length of a header, the header, and the arrays. Each is padded to a multiple of `ALIGNMENT`.
    """
    arrays = [np.ascontiguousarray(getattr(program, field)).reshape(-1).view(U8) for field in _ARRAY_FIELDS]
    fields = {field: getattr(program, field) for field in _MARSHALED_FIELDS}
    labels = [tuple(label) for label in program.labels]
    header = serialize_value((fields, list(program.weights), labels, [len(array) for array in arrays]))

    def iter_chunks() -> Iterator[Array]:
        for section in (np.array([len(header)], I64).view(U8), header, *arrays):
            yield section
            yield np.zeros(-len(section) % ALIGNMENT, U8)

    entry = CacheEntry(directory, "program", name)
    contents = entry.read_or_write(sum(map(len, iter_chunks())), iter_chunks)
    return _parse_program(directory, entry, contents, is_trusted=False) or program


def load_program(directory: Path | None, name: str, is_trusted: bool = False) -> Program | None:
    """Return the program `name` from the cache at `directory`, or None. `is_trusted` is that of `CacheEntry.read`."""
    entry = CacheEntry(directory, "program", name)
    contents = entry.read(is_trusted)
    return None if contents is None else _parse_program(directory, entry, contents, is_trusted)


def _parse_program(directory: Path | None, entry: CacheEntry, contents: Array, is_trusted: bool) -> Program | None:
    """Return the program in the `contents` of `entry`, or None if some of its weights are not in the cache."""
    end = ALIGNMENT + int(contents[:8].view(I64)[0])
    fields, weight_names, labels, array_sizes = deserialize_value(contents[ALIGNMENT:end])
    for (field, (dtype, shape)), size_bytes in zip(_ARRAY_FIELDS.items(), array_sizes):
        start = round_up(end, ALIGNMENT)
        end = start + size_bytes
        fields[field] = contents[start:end].view(dtype).reshape(shape)
    weights = {}
    paths = [entry.path]
    for name in weight_names:
        weights_entry = get_weights_entry(directory, name)
        weights[name] = weights_entry.read(is_trusted)
        paths.append(weights_entry.path)
    if any(array is None for array in weights.values()):
        return None
    fields.update(weights=weights, labels=list(map(LayerLabel._make, labels)), cache_files=paths if all(paths) else ())
    return Program(**fields, contents=contents)
