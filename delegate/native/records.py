"""The records that Python or a template fills in and that the delegate's native code reads."""

from __future__ import annotations

from ...compiler.routine_sets import RoutineSet
from ...graph.tensor import I64
from ...kernels.structs import DataPointer, FunctionPointer, InlineArray, InlineStruct, Integer, PointerTo, Struct
from ...runtime.records import RunContext, TableHeader
from ..host.structs import TfLiteContext, TfLiteNode

ENTRY_ROUTINES = RoutineSet(
    f"{__package__}.entry_points",
    "entry",
    (
        "claim",
        "prepare",
        "invoke",
        "free",
        "relay",
        "raise_pending_exception",
        "prepare_on_host",
        "add_spare_tensors",
        "reject_resize",
        "initialize_step",
        "release_steps",
        "run_workloads",
    ),
)

CLAIM, REPLAN, HOT_SHAPE, REPORT_FAILURE, FREE, RETRY, CONSTANT_CHANGED, RUN_WORKLOADS = range(8)
OUT_OF_RANGE, RANGE_MEASURED = range(8, 10)
"""The values of `PythonCall.request`. `RETRY` asks for a fallback on which to repeat a failed run, and succeeds if the
binding then has one. `OUT_OF_RANGE` asks for float32 plans on which to repeat a run."""
NOT_ALLOCATED, INSTRUMENTATION_FAILED, HOST_KERNEL_FAILED, NO_MEMORY, VARIABLE_SYNC_FAILED = range(-1, -6, -1)
"""The failure codes of a `REPORT_FAILURE` request. A positive code is the status of a program."""
FAILURE_MESSAGES = {
    NOT_ALLOCATED: "a tensor has no memory of its present shape; call allocate_tensors first",
    INSTRUMENTATION_FAILED: "the run was interrupted while it was being timed or printed",
    HOST_KERNEL_FAILED: "the host's own kernels refuse it",
    NO_MEMORY: "there is no memory left",
    VARIABLE_SYNC_FAILED: "a variable cannot be initialised, has no value yet, or has changed its type or shape",
}

NO_RUN, RECORDED = range(2)
"""The values of `BindingRecord.last_run`."""
MAX_COPIED_BYTES = 2**15
"""Up to this size, copying an input at each invoke is faster than having Python intercept writes to it."""
UNWATCHED, NO_SOURCE = 0, -1
"""The entries of `RecordingRecord.sources` that are not addresses."""

HIT_COUNTER_COUNT = 16
MAX_TEMPORARIES = 32
"""Twice the number of tensors that the host allows a kernel to add."""
HOST_STRUCT_BYTES = 256
"""The space that a record reserves for an embedded `TfLiteContext` or `TfLiteDelegate`."""


class PythonFunctions(Struct):
    """The functions of Python's C API that native code calls. Each field has its function's name."""

    PyGILState_Ensure = FunctionPointer()
    PyGILState_Release = FunctionPointer()
    PyEval_SaveThread = FunctionPointer(I64)
    PyEval_RestoreThread = FunctionPointer()
    PyErr_CheckSignals = FunctionPointer()
    PyErr_Fetch = FunctionPointer()
    PyErr_Restore = FunctionPointer()
    Py_AddPendingCall = FunctionPointer()


class LibcFunctions(Struct):
    """The functions of the C library that native code calls. Each field has its function's name."""

    malloc = FunctionPointer(I64)
    aligned_alloc = FunctionPointer(I64)
    free = FunctionPointer()
    memcmp = FunctionPointer()
    memcpy = FunctionPointer()
    clock_gettime = FunctionPointer()
    pthread_self = FunctionPointer(I64)
    pthread_create = FunctionPointer()
    pthread_timedjoin_np = FunctionPointer()
    pthread_mutex_lock = FunctionPointer()
    pthread_mutex_unlock = FunctionPointer()


class RuntimeTable(Struct):
    """The process-wide table of the functions that native code calls, with any pending Python exception.

    Each of the first six fields has the name of a routine in `ENTRY_ROUTINES`.
    """

    relay = FunctionPointer()
    raise_pending_exception = FunctionPointer()
    prepare = FunctionPointer()
    invoke = FunctionPointer()
    prepare_on_host = FunctionPointer()
    add_spare_tensors = FunctionPointer()
    python_callback = FunctionPointer()
    """The Python function that handles a `PythonCall`."""
    main_thread = Integer()
    is_exiting = Integer()
    is_interrupted = Integer()
    """Set while an exception from a signal handler waits for the host to return."""
    exception_type = Integer()
    exception = Integer()
    traceback = Integer()
    python = InlineStruct(PythonFunctions)
    libc = InlineStruct(LibcFunctions)


class PythonCall(Struct):
    """A request from native code to Python."""

    request = Integer()
    context = PointerTo(lambda: TfLiteContext)
    subject = DataPointer()
    """The `TfLiteDelegate` of a `CLAIM`, and otherwise a `BindingRecord`."""
    argument = Integer()
    """For `REPLAN`, whether an invoke is waiting; for `HOT_SHAPE`, the address of the `ShapeHitCounter`; for
    `REPORT_FAILURE`, the failure code."""
    is_relayed = Integer()
    """Whether the main thread made the request and passed it to another thread."""
    status = Integer()


class GrowableBuffer(Struct):
    """Memory from `aligned_alloc`, which native code reallocates when it needs more."""

    memory = DataPointer()
    capacity = Integer()


class WorkspaceRecord(Struct):
    """The arena that an interpreter's partitions share, and the mutex that a partition holds while it runs."""

    mutex = InlineArray(I64, 8)
    arena = InlineStruct(GrowableBuffer)
    """Native code reallocates it only in an exported library."""


class SnapshotRecord(Struct):
    """A range of constants that the caller can overwrite, with a copy of the values that were compiled."""

    data = DataPointer()
    size_bytes = Integer()
    copy = DataPointer()


class LateInputRecord(Struct):
    """An input of the subgraph that a partition reads after an earlier partition has written `outputs`."""

    tensor_index = Integer()
    outputs = DataPointer(I64)
    output_count = Integer()
    copy = DataPointer()
    """Null unless one of `outputs` shares the input's memory in the current invoke."""
    buffer = InlineStruct(GrowableBuffer)


class RecordedInput(Struct):
    """The size of an input at the last invoke, and whether only its address was recorded."""

    size_bytes = Integer()
    is_deferred = Integer()


class RecordingRecord(Struct):
    """The inputs of a partition's last invoke. `inputs` and `copies` have an element for each input."""

    sources = DataPointer(I64)
    """By tensor index, the address of the input's contents, or `UNWATCHED` or `NO_SOURCE`."""
    inputs = PointerTo(lambda: RecordedInput)
    copies = PointerTo(lambda: GrowableBuffer)


class KernelCall(Struct):
    """A call of a host kernel's `invoke` on `node`."""

    invoke = FunctionPointer()
    node = PointerTo(lambda: TfLiteNode)


class VariableStorageRecord(Struct):
    """The memory of the variables that a program reads (`loaded`) and writes (`assigned`)."""

    is_resident = Integer()
    """Whether the variables stay in this memory between runs."""
    is_dirty = Integer()
    """Whether they are newer than the host's. A copy from `assigned` to `loaded` then replaces the kernel calls."""
    loaded = DataPointer()
    assigned = DataPointer()
    size_bytes = Integer()


class VariableSyncRecord(Struct):
    """The calls of host kernels that read variables before a run, followed by those that assign them after it."""

    context = InlineStruct(TfLiteContext, reserved_bytes=HOST_STRUCT_BYTES)
    """The context that the kernels receive. It is first, so that a callback can cast it to this record."""
    free = FunctionPointer()
    calls = PointerTo(lambda: KernelCall)
    load_call_count = Integer()
    store_call_count = Integer()
    storage = PointerTo(lambda: VariableStorageRecord)
    has_shape_mismatch = Integer()


class FallbackTensor(Struct):
    """An intermediate tensor that a fallback step uses."""

    tensor_index = Integer()
    shared_buffer = PointerTo(lambda: GrowableBuffer)
    """Shared with the tensors whose lifetimes do not overlap this one's."""
    persistent_buffer = PointerTo(lambda: GrowableBuffer)
    """Used instead if the kernel makes the tensor persistent."""


class FallbackOutput(Struct):
    """An output of a partition, and the fallback step that produces it."""

    tensor_index = Integer()
    step_index = Integer()


class FallbackStepRecord(Struct):
    """One node of a fallback."""

    node = PointerTo(lambda: TfLiteNode)
    """A copy of the host's node, which a copy of its `TfLiteRegistration` directly follows."""
    init = FunctionPointer(I64)
    init_buffer = DataPointer()
    init_bytes = Integer()
    prepare = FunctionPointer()
    invoke = FunctionPointer()
    is_initialized = Integer()
    tensors = PointerTo(lambda: FallbackTensor)
    tensor_count = Integer()
    is_partition = Integer()
    """Whether the kernel is ours, and runs the compiled nodes between those that fall back."""
    persistent_buffers = InlineStruct(GrowableBuffer, MAX_TEMPORARIES)
    """The memory of the temporaries that persist between invokes."""


class FallbackRecord(Struct):
    """The steps that run a partition on the host's kernels."""

    context = InlineStruct(TfLiteContext, reserved_bytes=HOST_STRUCT_BYTES)
    """The context that the kernels receive. It is first, so that a callback can cast it to this record."""
    steps = PointerTo(lambda: FallbackStepRecord)
    step_count = Integer()
    outputs = PointerTo(lambda: FallbackOutput)
    output_count = Integer()
    scratch_buffers = PointerTo(lambda: GrowableBuffer)
    """A buffer for each temporary of a step."""
    spare_start = Integer()
    spare_end = Integer()
    """The tensors from `spare_start` to `spare_end` have been added to the host, and no kernel has them yet."""


class ShapeHitCounter(Struct):
    """The hash of a shape key, and the number of times that a symbolic plan has run with that key."""

    key_hash = Integer()
    hit_count = Integer()


class PlanRecord(Struct):
    """How a partition runs for some input shapes. A partition's plans form a circular list."""

    next = PointerTo(lambda: PlanRecord)
    shape_key = DataPointer(I64)
    """The key that the plan currently serves. Its first word is its length."""
    run = FunctionPointer()
    """Null if the plan runs on the host's kernels."""
    resize = FunctionPointer()
    """Null unless the plan is symbolic."""
    context = PointerTo(lambda: RunContext)
    bases = DataPointer(I64)
    table = PointerTo(lambda: TableHeader)
    expiry_flag = DataPointer(I64)
    """If it is not null, native code asks Python for a plan again once this word is nonzero."""
    aliased_inputs = DataPointer(I64)
    checks_range = Integer()
    """Whether `run` returns `OUT_OF_RANGE_STATUS` if a value leaves the range of float16."""
    measures_range = Integer()
    """Whether a successful run is followed by a `RANGE_MEASURED` request."""
    variable_sync = PointerTo(lambda: VariableSyncRecord)
    fallback = PointerTo(lambda: FallbackRecord)
    """If it is not null, it replaces the binding's fallback when the plan is selected."""
    hit_counters = InlineStruct(ShapeHitCounter, HIT_COUNTER_COUNT)


class BindingRecord(Struct):
    """The `user_data` of the node that replaces a partition."""

    runtime = PointerTo(lambda: RuntimeTable)
    workspace = PointerTo(lambda: WorkspaceRecord)
    tensor_indices = DataPointer(I64)
    """The inputs, a gap for the variables and constants, the outputs, and then the shape arguments."""
    shape_key = DataPointer(I64)
    """The buffer in which native code builds the key of the current inputs."""
    input_count = Integer()
    first_output = Integer()
    tensor_count = Integer()
    argument_count = Integer()
    plan = PointerTo(lambda: PlanRecord)
    """The most recently used plan, or null."""
    fallback = PointerTo(lambda: FallbackRecord)
    prepared_step_count = Integer()
    """The number of fallback steps that are prepared for the shapes of `plan`."""
    input_copies = PointerTo(lambda: GrowableBuffer)
    """A buffer for each input, for a backup or for a copy if an output shares the input's memory."""
    is_later_phase = Integer()
    next_phase = PointerTo(lambda: TfLiteNode)
    """Null, or a node whose `user_data` is the binding of the next phase."""
    is_stateful = Integer()
    original_data = DataPointer(I64)
    """For each input, its own data pointer while the fallback reads a copy, and otherwise zero."""
    late_inputs = PointerTo(lambda: LateInputRecord)
    """Shared by all partitions of a subgraph."""
    late_input_count = Integer()
    saves_late_inputs = Integer()
    snapshots = PointerTo(lambda: SnapshotRecord)
    snapshot_count = Integer()
    is_unfinished = Integer()
    """Set from the start of an invoke until it has succeeded, in this phase and all later ones."""
    recording = PointerTo(lambda: RecordingRecord)
    """Native code updates `run_count` and `last_run` only if this is not null."""
    run_count = Integer()
    last_run = Integer()
