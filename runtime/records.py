"""The structs that the driver reads: a program's table, the context of a run, and the state of a thread pool."""

from __future__ import annotations

from ..graph.tensor import I64
from ..kernels.structs import DataPointer, FunctionPointer, InlineArray, InlineStruct, Integer, PointerTo, Struct

MAX_THREADS = 64
"""Each chunk of a stage is one bit of `PoolState.unclaimed_chunks`."""
POOL_ALIGNMENT = 128
"""Two cache lines, which some CPUs fetch together. It separates the fields that different threads write."""
MAX_ORDERED_SECTIONS = 64
"""Each ordered section of a cascade has a counter in `PoolState.section_counters`."""
SECTION_COUNTER_WORDS = POOL_ALIGNMENT // 8


class TableHeader(Struct):
    """The start of a program's table. The rank and extents of each input and output follow it, and then the blocks."""

    arena_bytes = Integer()
    cycles = Integer()


class BlockHeader(Struct):
    """The start of a block, whose stages follow it and run `iteration_count` times.

    If `condition_base` is nonzero, the block jumps when `jumps_if` equals whether any condition byte is set. If
    `key_base` is nonzero, the block ends by resizing the program for the shape key that it has computed there.
    """

    size_words = Integer()
    stage_count = Integer()
    iteration_count = Integer()
    jump_words = Integer()
    condition_base = Integer()
    condition_offset = Integer()
    condition_bytes = Integer()
    jumps_if = Integer()
    key_base = Integer()
    key_offset = Integer()


class StageHeader(Struct):
    """The start of a stage. A stage starts after the previous one has ended.

    `record_count` steps follow it. If `band_count` is nonzero, it is a cascade, and as many sections follow instead.
    """

    size_words = Integer()
    record_count = Integer()
    max_chunks = Integer()
    band_count = Integer()
    caller_memory_base = Integer()
    caller_memory_offset = Integer()
    """The location of the caller's thread-local memory in a cascade. A worker's is on its stack."""


class SectionHeader(Struct):
    """The start of a section of a cascade, whose band ranges follow it. Each band runs all the sections in order.

    If `wait_distance` is nonzero, a band first waits until the band that many before it has left the ordered section
    whose counter is at `counter_offset`. An ordered section waits for itself at a distance of 1.
    """

    size_words = Integer()
    range_count = Integer()
    is_ordered = Integer()
    wait_distance = Integer()
    counter_offset = Integer()
    """An index in `PoolState.section_counters`."""


class BandRangeHeader(Struct):
    """The start of the steps that the bands from `first_band` until `end_band` run. The first is iteration 0."""

    size_words = Integer()
    step_count = Integer()
    first_band = Integer()
    end_band = Integer()


class StepHeader(Struct):
    """The start of a step, which is one kernel launch.

    A `PointerOrigin` for each pointer follows it. Then, from the innermost grid axis outwards, come the axis's extent
    and each pointer's stride in bytes. A kernel's scalar arguments are pointers relative to `ABSOLUTE_BASE`.
    """

    size_words = Integer()
    code_offset = Integer()
    item_count = Integer()
    pointer_count = Integer()
    axis_count = Integer()


class PointerOrigin(Struct):
    """The address of a step's first item: `bases[base] + offset + iteration_stride * iteration`."""

    base = Integer()
    offset = Integer()
    iteration_stride = Integer()


class ShapeOperation(Struct):
    """An instruction that computes a size. Registers 0 and 1 hold 0 and 1, and instruction i sets register i + 2."""

    opcode = Integer()
    first = Integer()
    second = Integer()
    third = Integer()


class TablePatch(Struct):
    """An assignment of a register to the word of the table at `word_index`."""

    word_index = Integer()
    register = Integer()


class RunContext(Struct):
    """The arguments of the driver's `run` and `resize`."""

    code = DataPointer()
    blocks = DataPointer(I64)
    block_words = Integer()
    bases = DataPointer(I64)
    flag_count = Integer()
    pool = PointerTo(lambda: PoolState)
    """Null for a run on the calling thread only."""
    iteration = Integer()
    """The index of the current block's iteration."""
    table = PointerTo(lambda: TableHeader)
    operations = PointerTo(lambda: ShapeOperation)
    operation_count = Integer()
    patches = PointerTo(lambda: TablePatch)
    patch_count = Integer()
    registers = DataPointer(I64)


class PoolLibc(Struct):
    """The C library functions that a thread pool calls. Each field has its function's name."""

    sem_init = FunctionPointer()
    sem_wait = FunctionPointer()
    sem_post = FunctionPointer()
    sched_yield = FunctionPointer()
    usleep = FunctionPointer()
    getpid = FunctionPointer()
    pthread_create = FunctionPointer()
    pthread_join = FunctionPointer()
    pthread_attr_init = FunctionPointer()
    pthread_attr_getstacksize = FunctionPointer()
    pthread_attr_setstacksize = FunctionPointer()
    pthread_attr_destroy = FunctionPointer()


class PoolState(Struct):
    """The state that a pool's threads share. Its creator fills in `libc` and `run_worker`.

    The fields that are accessed atomically are arrays of one element.
    """

    unclaimed_chunks = InlineArray(I64)
    chunk_count = InlineArray(I64)
    stage = PointerTo(lambda: StageHeader)
    context = PointerTo(lambda: RunContext)
    float_mode = Integer()
    is_stopping = InlineArray(I64)

    finished_count = InlineArray(I64, alignment=POOL_ALIGNMENT)
    next_band = InlineArray(I64)
    section_counters = InlineArray(I64, MAX_ORDERED_SECTIONS * SECTION_COUNTER_WORDS, POOL_ALIGNMENT)
    """For each ordered section, the number of bands that have left it. The last band resets it to 0."""

    thread_count = Integer(alignment=POOL_ALIGNMENT)
    sleeping_count = InlineArray(I64)
    started_count = InlineArray(I64)
    libc = InlineStruct(PoolLibc)

    worker_semaphore = InlineArray(I64, POOL_ALIGNMENT // 8, POOL_ALIGNMENT)
    caller_semaphore = InlineArray(I64, POOL_ALIGNMENT // 8, POOL_ALIGNMENT)

    run_worker = FunctionPointer()
    owner_pid = Integer()
    thread_handles = InlineArray(I64, MAX_THREADS - 1)
