"""The parts of the host's C ABI that NeonLite uses. The layout is the same from TensorFlow Lite 2.14 to LiteRT 2.5.

The structs are those of `tensorflow/lite/core/c/common.h`, with shorter names. `verification` checks their layout.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...runtime.process.libc import libc, load_ffi

DECLARATIONS = """
    typedef struct { int size; int data[]; } Ints;
    typedef struct { int size; float data[]; } Floats;
    typedef struct { Floats *scales; Ints *zero_points; int axis; } Affine;
    typedef struct { int scales, zero_points, block, axis; } Blockwise;
    typedef struct { int scales, zero_points, block, axis; Ints *block_shape; } BlockwiseV2;
    typedef struct {
        int activation, weights_format; bool keep_axes, is_asymmetric; int bias_type; char *quant_spec; int spec_bytes;
    } FullyConnected;
    typedef struct { char *name; int subgraph; } Composite;
    typedef struct { char *container, *name; } Handle;
    typedef struct { int is_compressed, dense_size; Ints *segments, *indices; } Level;
    typedef struct { Ints *order, *blocked_axes; Level *levels; int level_count; } Sparsity;

    typedef struct {
        int type; char *data; Ints *dims; float scale; int zero_point; int allocation; size_t bytes;
        void *owner; char *name; void *delegate; int buffer_handle; bool is_stale, is_variable;
        int quantization_type; Affine *quantization; Sparsity *sparsity; Ints *dims_signature;
    } Tensor;

    typedef struct {
        Ints *inputs, *outputs, *intermediates, *temporaries;
        void *user_data; char *builtin_data, *custom_data; int custom_bytes; void *delegate; bool has_side_effect;
    } Node;

    typedef struct {
        void *init; void (*free)(void *context, void *user_data); void *prepare, *invoke, *profiling_string;
        int builtin_code; char *custom_name; int version; void *external, *async_kernel; uint64_t in_place;
    } Registration;

    typedef struct {
        uintptr_t data; void *Prepare, *CopyFromBufferHandle, *CopyToBufferHandle, *FreeBufferHandle;
        int64_t flags; void *opaque_builder, *for_later_hosts[8]; int64_t is_destroyed; uintptr_t relay;
    } Delegate;

    typedef struct { Delegate *delegate; Ints *nodes, *inputs, *outputs; } Subset;

    typedef struct Context Context;
    struct Context {
        size_t tensor_count;
        int (*GetExecutionPlan)(Context *, Ints **);
        Tensor *tensors;
        void *implementation;
        int (*ResizeTensor)(Context *, Tensor *, Ints *);
        void (*ReportError)(Context *, const char *, ...);
        int (*AddTensors)(Context *, int, int *);
        int (*GetNodeAndRegistration)(Context *, int, Node **, Registration **);
        int (*ReplaceNodeSubsets)(Context *, Registration, Ints *, Delegate *);
        int threads;
        void *unused[9];
        int (*PreviewPartitioning)(Context *, Ints *, Subset **, int *);
        void *more_unused[2];
        int (*GetModelMetadata)(Context *, const char *, char **, size_t *);
        int (*AcquireSubgraphContext)(Context *, int, Context **);
        int (*ReleaseSubgraphContext)(Context *, int);
    };
"""
ffi = load_ffi(DECLARATIONS)

OK, ERROR = 0, 1
SHAPE_NOT_KNOWN = 9
"""The status of a kernel's `prepare` if only its `invoke` will give the output a shape."""
CONSTANT, ARENA, PERSISTENT, DYNAMIC, FROM_PREPARE, CUSTOM = range(1, 7)
"""The allocation types. A `FROM_PREPARE` tensor is on the heap, and holds what its kernel's `prepare` has computed."""
AFFINE, BLOCKWISE, BLOCKWISE_V2 = 1, 2, 4
FULLY_CONNECTED, CUSTOM_OPERATOR, DELEGATE, COMPOSITE = 9, 32, 51, 206
QUANT_SPEC_VERSION = 15
"""A host that loads this version of FULLY_CONNECTED has all members of `FullyConnected`."""
IF, WHILE, CALL_ONCE, VAR_HANDLE, READ_VARIABLE, ASSIGN_VARIABLE = 118, 119, 129, 142, 143, 144
ALLOW_DYNAMIC_TENSORS = 1
"""The only delegate flag under which every host provides correct shapes. It leaves shape inference to the delegate."""

TYPE_NAMES = (
    *("untyped", "float32", "int32", "uint8", "int64", "string", "bool", "int16", "complex64", "int8", "float16"),
    *("float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16", "int4", "bfloat16", "int2"),
    "uint4",
)
DTYPES = {name: np.dtype(name) for name in (*TYPE_NAMES[1:5], *TYPE_NAMES[6:11])}


class HostCapabilities(NamedTuple):
    """The behaviour that differs between hosts."""

    can_reach_subgraphs: bool
    """Whether a context has `AcquireSubgraphContext`."""
    xnnpack_resizes: bool
    """Whether the host's XNNPACK infers shapes itself. tflite-runtime's takes them from the builtin kernels."""
    has_fixed_constants: bool = False
    """Whether nothing writes to a model once it is loaded, even if its memory is writable. That holds in LiteRT-LM."""


def read_ints(array: Any) -> tuple[int, ...]:
    """Return the elements of the `Ints *` `array`, which may be null."""
    return tuple(ffi.unpack(array.data, array.size)) if array else ()


def get_execution_plan(context: Any) -> tuple[int, ...]:
    """Return the indices of the nodes of `context`, in execution order."""
    plan = ffi.new("Ints **")
    if (status := context.GetExecutionPlan(context, plan)) != OK:
        raise RuntimeError(f"GetExecutionPlan failed with status {status}")
    return read_ints(plan[0])


def get_node_and_registration(context: Any, index: int) -> tuple[Any, Any]:
    """Return pointers to the host's `Node` and `Registration` for node `index` of `context`."""
    node, registration = ffi.new("Node **"), ffi.new("Registration **")
    if (status := context.GetNodeAndRegistration(context, index, node, registration)) != OK:
        raise RuntimeError(f"GetNodeAndRegistration failed for node {index} with status {status}")
    return node[0], registration[0]


def create_int_array(values: Sequence[int]) -> Any:
    """Return an `Ints *` of `values` that Python owns."""
    return ffi.new("Ints *", [len(values), list(values)])


def copy_to_host_heap(contents: bytes, type_name: str) -> Any:
    """Copy `contents` to `malloc` memory, which the host will free. Return a pointer of the C type `type_name`."""
    memory = libc.malloc(len(contents))
    if not memory:
        raise MemoryError
    ffi.memmove(memory, contents, len(contents))
    return ffi.cast(type_name, memory)


def copy_ints_to_host_heap(values: Sequence[int]) -> Any:
    """Return an `Ints *` of `values` that the host will free."""
    return copy_to_host_heap(np.array([len(values), *values], np.int32).tobytes(), "Ints *")


def report_error(context: Any, message: str) -> None:
    """Pass `message` to the error reporter of `context`, which puts it in the program's next exception."""
    context.ReportError(context, b"%s", ffi.new("char[]", f"NeonLite: {message}".encode(errors="replace")))
