"""The native code that runs a program's stages, and distributes them over the threads of a pool.

The caller publishes a stage by setting one bit of `unclaimed_chunks` for each chunk. The thread that clears a bit runs
that chunk. A stage cannot end while a thread holds one of its chunks, so a worker reads the stage only after it has
claimed one. The caller never waits for a worker that holds none, which may be asleep, preempted, or lost in a fork.
Every wait blocks after a bounded spin, because `sched_yield` never gives a core to a thread of lower priority.

In a cascade, a chunk claims bands in ascending order until none is left. A band waits only for earlier ones,
which threads have therefore claimed already, so the lowest unfinished band can always proceed.

A band's tensors and a kernel's large local buffers are in per-thread memory: in the arena for the caller, whose stack
may be small, and on its own stack for a worker.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from ..graph.tensor import F64, I64, U8
from ..kernels.language import ADDRESS, Function, Pointer, Value
from ..kernels.native_functions import define_native_function, iter_elements
from ..kernels.targets.portable import emit_spin_hint, get_float_mode, set_float_mode
from .program import (
    ARENA_BASE,
    FLAGS_BASE,
    FLOOR_DIVIDE_OPCODE,
    GUARD_RANGE_OPCODE,
    LOAD_KEY_OPCODE,
    MAX_POINTERS,
    MAX_SIZE_VALUE,
    MAXIMUM_OPCODE,
    MULTIPLY_ADD_OPCODE,
    MULTIPLY_OPCODE,
    THREAD_LOCAL_BASE,
)
from .records import (
    MAX_THREADS,
    BandRangeHeader,
    BlockHeader,
    PointerOrigin,
    PoolState,
    RunContext,
    SectionHeader,
    StageHeader,
    StepHeader,
)
from .scalar_operations import emit_scalar_operations
from .threads import MAX_THREAD_LOCAL_BYTES, WORKER_SCRATCH_BYTES, WORKER_STACK_BYTES

CHUNKS_PER_THREAD = 4
"""More than one, so that fast cores can take over work from slow or busy ones."""
SPINS_BEFORE_YIELD = 256
SPINS_BEFORE_SLEEP = 32 * SPINS_BEFORE_YIELD
CALLER_SPINS_BEFORE_SLEEP = 4 * SPINS_BEFORE_SLEEP
"""Larger than a worker's limit, since the caller's wake-up latency adds directly to the time of the run."""
SECTION_POLL_MICROSECONDS = 100
"""The interval at which a band that has spun for too long polls an ordered section. It sleeps in between."""
CALLER_IS_BLOCKED = 2 * MAX_THREADS
"""Flag in the pool's `finished_count`: the thread that finishes the last chunk must post `caller_semaphore`."""
PTHREAD_ATTR_BYTES = 64
"""The largest `sizeof(pthread_attr_t)` of any supported C library."""

_HeaderT = TypeVar("_HeaderT", StageHeader, SectionHeader, BandRangeHeader, StepHeader)


class _StepContext(NamedTuple):
    """The values, other than a step's own record, that determine the arguments of its kernel."""

    run: RunContext
    iteration: Value
    scratch_end: Pointer
    thread_local_address: Value | None = None


@define_native_function("driver.run")
def run_program(function: Function, context: RunContext) -> None:
    """Run the blocks of `context`. Return 0, or one more than the index of the first error flag that is set."""
    scratch_end = (context.bases + ARENA_BASE).load_pointer(U8) + context.table.arena_bytes
    cursor = [function.make_constant(0, I64)]
    end = context.block_words
    with function.if_then(end > 0), function.do_while(cursor) as conditions:
        block = BlockHeader(context.blocks + cursor[0])
        for iteration in function.for_range(block.iteration_count, may_be_empty=True):
            context.iteration = iteration
            for stage in _iter_headers((block + 1).cast(StageHeader), block.stage_count):
                _run_stage(context, stage, scratch_end)
        with function.if_then(block.key_base > 0, is_unlikely=True):
            _evaluate_sizes(context, (context.bases + block.key_base).load_pointer(U8) + block.key_offset)
        cursor[0] += _compute_next_block_distance(context, block)
        conditions.append(cursor[0] < end)
    flags = (context.bases + FLAGS_BASE).load_pointer(U8)
    for index, flag in iter_elements(flags, context.flag_count):
        with function.if_then(flag[0] > 0):
            function.emit_return(index + 1)


@define_native_function("driver.resize")
def resize_program(function: Function, context: RunContext, shape_key: Pointer) -> None:
    """Compute the sizes for `shape_key` and patch the table. If a guard fails, return 1 and leave it unchanged."""
    _evaluate_sizes(context, shape_key)


def _evaluate_sizes(context: RunContext, shape_key: Pointer) -> None:
    function, registers = context.function, context.registers

    def fail_if(condition: Value) -> None:
        with function.if_then(condition, is_unlikely=True):
            function.emit_return(1)

    def multiply_checked(left: Value, right: Value) -> Value:
        fail_if(abs(left.cast(F64) * right.cast(F64)) > MAX_SIZE_VALUE)
        return left * right

    for index, operation in iter_elements(context.operations, context.operation_count):
        opcode, first, second, third = operation.opcode, operation.first, operation.second, operation.third
        result = registers + index + 2
        with function.if_then(opcode.equals(MULTIPLY_ADD_OPCODE)):
            total = multiply_checked(registers[first], second) + registers[third]
            result[0] = total
            fail_if(abs(total) > MAX_SIZE_VALUE)
        with function.if_then(opcode.equals(MULTIPLY_OPCODE)):
            result[0] = multiply_checked(registers[first], registers[second])
        with function.if_then(opcode.equals(MAXIMUM_OPCODE)):
            result[0] = registers[first].call_intrinsic("smax", registers[second])
        with function.if_then(opcode.equals(FLOOR_DIVIDE_OPCODE)):
            dividend, divisor = registers[first], registers[second]
            fail_if(divisor < 1)
            result[0] = dividend / divisor - (dividend % divisor < 0).cast(I64)
        with function.if_then(opcode.equals(GUARD_RANGE_OPCODE)):
            fail_if((registers[first] < second) | (registers[first] > third))
        with function.if_then(opcode.equals(LOAD_KEY_OPCODE)):
            result[0] = shape_key.cast(I64)[first]
        emit_scalar_operations(opcode, first, second, registers, result)
    table_words = context.table.pointer.cast(I64)
    for _, patch in iter_elements(context.patches, context.patch_count):
        table_words[patch.word_index] = registers[patch.register]


@define_native_function("driver.work")
def run_worker(function: Function, pool: PoolState) -> None:
    """Run chunks until the pool is stopped. This is the start routine of a worker thread."""
    thread_index = pool.started_count.atomic_update("add", 1) + 1
    spin_count = function.make_variable(0)
    worker_float_mode = function.make_variable(get_float_mode(function))
    # The thread-local memory of a cascade starts where the kernels' scratch memory ends.
    scratch_end = function.alloca(U8, WORKER_SCRATCH_BYTES + MAX_THREAD_LOCAL_BYTES) + WORKER_SCRATCH_BYTES
    with function.while_true() as loop:
        loop.break_if(pool.is_stopping.atomic_load().differs(0))
        with function.if_then(pool.unclaimed_chunks.atomic_load().differs(0)):
            _claim_chunks(pool, thread_index, scratch_end, worker_float_mode)
            spin_count[0] = 0
        _spin_once(pool, spin_count)
        with function.if_then(spin_count[0] > SPINS_BEFORE_SLEEP):
            pool.sleeping_count.atomic_update("add", 1)
            pool.libc.sem_wait(pool.worker_semaphore)
            spin_count[0] = 0


@define_native_function("driver.start")
def start_workers(function: Function, pool: PoolState, requested_count: Value) -> None:
    """Start workers in `pool`, which has none, until it has `requested_count` threads. Return the count reached."""
    libc = pool.libc
    for counter in (pool.is_stopping, pool.sleeping_count, pool.started_count):
        counter[0] = 0
    for semaphore in (pool.worker_semaphore, pool.caller_semaphore):
        libc.sem_init(semaphore, 0, 0)
    attributes = function.alloca(U8, PTHREAD_ATTR_BYTES)
    libc.pthread_attr_init(attributes)
    # A larger default size is preserved, since glibc takes the process's thread-local storage out of each stack.
    default_stack_bytes = function.alloca(I64).as_words(I64)
    libc.pthread_attr_getstacksize(attributes, default_stack_bytes)
    libc.pthread_attr_setstacksize(attributes, default_stack_bytes[0].call_intrinsic("smax", WORKER_STACK_BYTES))
    pool.owner_pid = libc.getpid()
    pool.thread_count = 1
    with function.while_true() as loop:
        loop.break_unless(pool.thread_count < requested_count.call_intrinsic("smin", MAX_THREADS))
        handle = pool.thread_handles + (pool.thread_count - 1)
        loop.break_if(libc.pthread_create(handle, attributes, pool.run_worker, pool).differs(0))
        pool.thread_count += 1
    libc.pthread_attr_destroy(attributes)
    function.emit_return(pool.thread_count)


@define_native_function("driver.stop")
def stop_workers(function: Function, pool: PoolState) -> None:
    """Stop and join the workers of `pool`, unless this is a forked child, in which they do not exist."""
    worker_count = pool.thread_count - 1
    with function.if_then((worker_count > 0) & pool.libc.getpid().cast(I64).equals(pool.owner_pid)):
        pool.is_stopping.atomic_update("xchg", 1)
        for _ in function.repeat_times(worker_count):
            pool.libc.sem_post(pool.worker_semaphore)
        for index in function.for_range(worker_count):
            pool.libc.pthread_join(pool.thread_handles[index], 0)
    pool.thread_count = 1


NATIVE_FUNCTIONS = (run_program, run_worker, resize_program, start_workers, stop_workers)


def _compute_next_block_distance(context: RunContext, block: BlockHeader) -> Value:
    """Return the distance in words from `block`, which has just run, to the block that runs next."""
    function = context.function
    distance = [block.size_words]
    with function.if_then(block.condition_base > 0, distance):
        condition = (context.bases + block.condition_base).load_pointer(U8) + block.condition_offset
        bits = [function.make_constant(0, U8)]
        for index in function.for_range(block.condition_bytes, bits):
            bits[0] |= condition[index]
        distance[0] = (bits[0] > 0).cast(I64).equals(block.jumps_if).select(block.jump_words, distance[0])
    return distance[0]


def _run_stage(context: RunContext, stage: StageHeader, scratch_end: Pointer) -> None:
    function = context.function
    pool = context.pool
    with function.if_then(pool.is_null | stage.max_chunks.equals(1)) as serial:
        with function.if_then(stage.band_count > 0) as cascade:
            for band in function.for_range(stage.band_count):
                _run_band(context, stage, band, scratch_end, _get_caller_memory(context, stage))
        with cascade.otherwise():
            step_context = _StepContext(context, context.iteration, scratch_end)
            for step in _iter_steps(stage):
                item_count = step.item_count
                is_single_call = _get_innermost_axis(step)[0].equals(item_count)
                with function.if_then(is_single_call) as single_call, function.if_then(item_count > 0):
                    _call_kernel(step_context, step, _compute_first_pointers(step_context, step), item_count)
                with single_call.otherwise():
                    _run_items(step_context, step, function.make_constant(0, I64), item_count)
    with serial.otherwise():
        _run_stage_in_parallel(pool, context, stage, scratch_end)


def _run_stage_in_parallel(pool: PoolState, context: RunContext, stage: StageHeader, scratch_end: Pointer) -> None:
    """Publish `stage` to the workers, run chunks of it on the calling thread, and wait until all have finished."""
    function = pool.function
    thread_count = pool.thread_count
    limit = stage.max_chunks.call_intrinsic("smin", thread_count * CHUNKS_PER_THREAD).call_intrinsic(
        "smin", MAX_THREADS
    )
    chunk_count = (limit > thread_count).select(limit - limit % thread_count, limit)
    pool.float_mode = get_float_mode(function)
    pool.context = context
    pool.stage = stage
    pool.chunk_count[0] = chunk_count
    pool.finished_count[0] = 0
    pool.next_band[0] = 0
    chunk_mask = chunk_count.constant_like(-1).bitcast(ADDRESS) >> (chunk_count.constant_like(64) - chunk_count)
    pool.unclaimed_chunks.atomic_update("xchg", chunk_mask)
    with function.if_then(pool.sleeping_count.atomic_load() > 0):
        for _ in function.repeat_times(pool.sleeping_count.atomic_update("xchg", 0)):
            pool.libc.sem_post(pool.worker_semaphore)
    _claim_chunks(pool, function.make_constant(0, I64), scratch_end)
    _wait_for_chunks(pool, chunk_count)


def _wait_for_chunks(pool: PoolState, chunk_count: Value) -> None:
    """Make the caller wait until the pool's `finished_count` reaches `chunk_count`."""
    function = pool.function
    spin_count = function.make_variable(0)
    with function.while_true() as loop:
        loop.break_if(pool.finished_count.atomic_load().equals(chunk_count))
        _spin_once(pool, spin_count)
        loop.break_if(spin_count[0] > CALLER_SPINS_BEFORE_SLEEP)
    with function.if_then(spin_count[0] > CALLER_SPINS_BEFORE_SLEEP, is_unlikely=True):
        finished_count = pool.finished_count.atomic_update("add", CALLER_IS_BLOCKED)
        with function.if_then(finished_count < chunk_count), function.do_while() as conditions:
            # A signal interrupts `sem_wait`.
            conditions.append(pool.libc.sem_wait(pool.caller_semaphore).differs(0))


def _claim_chunks(
    pool: PoolState, thread_index: Value, scratch_end: Pointer, worker_float_mode: Pointer | None = None
) -> None:
    """Claim and run chunks of the published stage until none is left.

    A thread starts with its own fraction of the chunks, whose inputs its cache probably holds, and then steals others.
    A worker passes `worker_float_mode`, and adopts the caller's floating-point mode. Otherwise the results in a host
    that flushes denormals to zero would depend on which thread ran which chunk.
    """
    function = pool.function
    with function.while_true() as loop:
        unclaimed = pool.unclaimed_chunks.atomic_load()
        loop.break_if(unclaimed.equals(0))
        thread_count = pool.thread_count.call_intrinsic("smax", thread_index + 1)
        first_chunk = thread_index * pool.chunk_count.atomic_load() / thread_count
        preferred = unclaimed & (unclaimed.constant_like(-1) << first_chunk)
        candidates = preferred.equals(0).select(unclaimed, preferred)
        lowest_bit = candidates & -candidates
        with function.if_then((pool.unclaimed_chunks.atomic_update("and", ~lowest_bit) & lowest_bit).differs(0)):
            if worker_float_mode:
                caller_float_mode = pool.float_mode
                with function.if_then(worker_float_mode[0].differs(caller_float_mode)):
                    set_float_mode(caller_float_mode)
                    worker_float_mode[0] = caller_float_mode
            chunk_count = pool.chunk_count[0]
            context, stage = pool.context, pool.stage
            with function.if_then(stage.band_count > 0) as cascade:
                memory = scratch_end.address.cast(I64) if worker_float_mode else _get_caller_memory(context, stage)
                _claim_bands(pool, context, stage, scratch_end, memory)
            with cascade.otherwise():
                _run_chunk(context, stage, (lowest_bit - 1).call_intrinsic("ctpop"), chunk_count, scratch_end)
            finished_count = pool.finished_count.atomic_update("add", 1) + 1
            with function.if_then(finished_count.equals(chunk_count + CALLER_IS_BLOCKED), is_unlikely=True):
                pool.libc.sem_post(pool.caller_semaphore)


def _get_caller_memory(context: RunContext, stage: StageHeader) -> Value:
    """Return the address of the caller's thread-local memory for the cascade `stage`."""
    return context.bases[stage.caller_memory_base] + stage.caller_memory_offset


def _claim_bands(
    pool: PoolState, context: RunContext, stage: StageHeader, scratch_end: Pointer, thread_local_address: Value
) -> None:
    """Claim and run bands of the cascade `stage` until none is left."""
    with pool.function.while_true() as loop:
        band = pool.next_band.atomic_update("add", 1)
        loop.break_unless(band < stage.band_count)
        _run_band(context, stage, band, scratch_end, thread_local_address, pool)


def _run_band(
    context: RunContext,
    stage: StageHeader,
    band: Value,
    scratch_end: Pointer,
    thread_local_address: Value,
    pool: PoolState | None = None,
) -> None:
    """Run all the sections of the cascade `stage` for `band`. Without `pool`, all earlier bands must have finished."""
    function = context.function
    for section in _iter_headers((stage + 1).cast(SectionHeader), stage.record_count):
        if pool is not None:
            with function.if_then(section.wait_distance > 0):
                _wait_for_band(pool, pool.section_counters + section.counter_offset, band - section.wait_distance)
        for band_range in _iter_headers((section + 1).cast(BandRangeHeader), section.range_count):
            iteration = band - band_range.first_band
            with function.if_then((iteration > -1) & (band < band_range.end_band)):
                step_context = _StepContext(context, iteration, scratch_end, thread_local_address)
                for step in _iter_headers((band_range + 1).cast(StepHeader), band_range.step_count):
                    _run_items(step_context, step, function.make_constant(0, I64), step.item_count)
        if pool is not None:
            with function.if_then(section.is_ordered > 0):
                next_band = (band + 1 < stage.band_count).select(band + 1, band.constant_like(0))
                (pool.section_counters + section.counter_offset).atomic_update("xchg", next_band)


def _wait_for_band(pool: PoolState, section_counter: Pointer, band: Value) -> None:
    """Wait until `band` has left the ordered section of `section_counter`."""
    function = pool.function
    spin_count = function.make_variable(0)
    with function.while_true() as loop:
        loop.break_if(section_counter.atomic_load() > band)
        with function.if_then(spin_count[0] > CALLER_SPINS_BEFORE_SLEEP, is_unlikely=True) as timeout:
            pool.libc.usleep(SECTION_POLL_MICROSECONDS)
        with timeout.otherwise():
            _spin_once(pool, spin_count)


def _spin_once(pool: PoolState, spin_count: Pointer) -> None:
    emit_spin_hint(pool.function)
    spin_count[0] += 1
    with pool.function.if_then((spin_count[0] % SPINS_BEFORE_YIELD).equals(0)):
        pool.libc.sched_yield()


def _run_chunk(
    context: RunContext, stage: StageHeader, chunk_index: Value, chunk_count: Value, scratch_end: Pointer
) -> None:
    """Run fraction `chunk_index` of `chunk_count` of the items of each step in `stage`."""
    step_context = _StepContext(context, context.iteration, scratch_end)
    for step in _iter_steps(stage):
        item_count = step.item_count
        first_item = item_count * chunk_index // chunk_count
        end_item = item_count * (chunk_index + 1) // chunk_count
        _run_items(step_context, step, first_item, end_item)


def _run_items(context: _StepContext, step: StepHeader, first_item: Value, end_item: Value) -> None:
    """Run the items of `step` from `first_item` to `end_item`, with a kernel call per range of the innermost axis."""
    function = step.function
    pointer_count = step.pointer_count
    innermost_axis = _get_innermost_axis(step)
    item = function.make_variable(first_item)
    with function.while_true() as loop:
        loop.break_unless(item[0] < end_item)
        pointers = _compute_first_pointers(context, step)
        remaining_in_axis = function.make_variable(innermost_axis[0])
        with function.if_then(item[0] > 0):
            remaining_in_axis[0] -= item[0] % innermost_axis[0]
            axis, outer_index = [innermost_axis], [item[0]]
            for _ in function.repeat_times(step.axis_count, axis, outer_index):
                extent, strides = axis[0][0], axis[0] + 1
                coordinate = outer_index[0] % extent
                for index in function.for_range(pointer_count):
                    pointers[index] += coordinate * strides[index]
                axis[0] = strides + pointer_count
                outer_index[0] /= extent
        item_count = remaining_in_axis[0].call_intrinsic("smin", end_item - item[0])
        _call_kernel(context, step, pointers, item_count)
        item[0] += item_count


def _get_innermost_axis(step: StepHeader) -> Pointer:
    """Return a pointer to the extent of the innermost axis of `step`. The axis's strides follow it."""
    return ((step + 1).cast(PointerOrigin) + step.pointer_count).pointer.cast(I64)


def _compute_first_pointers(context: _StepContext, step: StepHeader) -> Pointer:
    """Return a stack array with the pointers of the first item of `step`."""
    function = step.function
    pointers = function.alloca(I64, MAX_POINTERS)
    bases = context.run.bases
    for index in function.for_range(step.pointer_count):
        origin = (step + 1).cast(PointerOrigin) + index
        base = origin.base
        base_address = bases[base]
        if context.thread_local_address is not None:
            base_address = base.equals(THREAD_LOCAL_BASE).select(context.thread_local_address, base_address)
        pointers[index] = base_address + origin.offset + origin.iteration_stride * context.iteration
    return pointers


def _call_kernel(context: _StepContext, step: StepHeader, pointers: Pointer, item_count: Value) -> None:
    kernel = step.function.make_variable((context.run.code + step.code_offset).address).as_callee()
    kernel(pointers, item_count, context.scratch_end)


def _iter_steps(stage: StageHeader) -> Iterator[StepHeader]:
    return _iter_headers((stage + 1).cast(StepHeader), stage.record_count)


def _iter_headers(first: _HeaderT, count: Value) -> Iterator[_HeaderT]:
    """Emit a loop over the `count` variable-length records that start at `first`, and yield each one's header."""
    cursor = [first.pointer.cast(I64)]
    with first.function.if_then(count > 0):
        for _ in first.function.repeat_times(count, cursor):
            header = type(first)(cursor[0])
            yield header
            cursor[0] += header.size_words
