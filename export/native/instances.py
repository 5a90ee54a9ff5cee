"""Native code that creates an instance from its template, resets it, and manages its threads and memory."""

from __future__ import annotations

from ...delegate.native.records import GrowableBuffer
from ...delegate.native.template import INSTANCE_SEGMENT, ZEROED_SEGMENT
from ...delegate.native.tensors import free_buffer
from ...graph.tensor import I64, U8
from ...kernels.language import ADDRESS, Value
from ...kernels.native_functions import define_native_function, iter_elements
from ...runtime import driver
from ...runtime.records import POOL_ALIGNMENT, PoolLibc, RunContext
from ..records import (
    CODE_SEGMENT,
    CONSTANTS_SEGMENT,
    DATA_SEGMENT,
    SEGMENT_BITS,
    InstanceRecord,
    TemplateRecord,
)
from .builder import ExportBuilder


@define_native_function("instantiate_template")
def instantiate_template(builder: ExportBuilder, template: TemplateRecord) -> None:
    """Return a new `InstanceRecord` that is a relocated copy of `template`, or null if there is no memory."""
    function = builder.function
    contents_bytes, zeroed_bytes = template.contents_bytes, template.zeroed_bytes
    memory = builder.call_libc("aligned_alloc", POOL_ALIGNMENT, contents_bytes + zeroed_bytes).as_pointer(U8)
    builder.return_if(memory.is_null)
    builder.call_libc("memcpy", memory, builder.constants_segment + template.contents_offset, contents_bytes)
    builder.call_libc("memset", memory + contents_bytes, 0, zeroed_bytes)

    segments = function.alloca(ADDRESS, 2**SEGMENT_BITS)
    segments[INSTANCE_SEGMENT] = memory
    segments[ZEROED_SEGMENT] = memory + contents_bytes
    segments[CONSTANTS_SEGMENT] = builder.constants_segment
    segments[CODE_SEGMENT] = builder.code_segment
    segments[DATA_SEGMENT] = builder.data_segment
    relocations = (builder.constants_segment + template.relocations_offset).cast(I64)
    for _, relocation in iter_elements(relocations, template.relocation_count):
        word = (memory + (relocation[0] >> SEGMENT_BITS)).as_words()
        word[0] += segments[relocation[0] & 2**SEGMENT_BITS - 1]

    instance = InstanceRecord(memory)
    instance.pool.run_worker = builder.get_callee(driver.run_worker)
    for name in PoolLibc.get_fields():
        setattr(instance.pool.libc, name, builder.get_libc_callee(name))
    builder.call(reset_states, instance)
    function.emit_return(instance)


@define_native_function("reset_states")
def reset_states(builder: ExportBuilder, instance: InstanceRecord) -> None:
    """Set each variable and state tensor of `instance` to its initial value."""
    for _, state in iter_elements(instance.states, instance.state_count):
        with builder.function.if_then(state.initial_value.is_null) as no_value:
            builder.call_libc("memset", state.memory, state.fill_byte, state.size_bytes)
        with no_value.otherwise():
            builder.call_libc("memcpy", state.memory, state.initial_value, state.size_bytes)


@define_native_function("set_thread_count")
def set_thread_count(builder: ExportBuilder, instance: InstanceRecord, thread_count: Value) -> None:
    """Restart the pool of `instance` with `thread_count` threads, unless the model has no parallel stage."""
    builder.return_if(instance.thread_count.equals(thread_count) | instance.parallel_count.equals(0))
    with builder.lock_mutex(instance.mutex):
        pool = instance.pool
        builder.call(driver.stop_workers, pool)
        has_workers = builder.call(driver.start_workers, pool, thread_count) > 1
        instance.thread_count = thread_count
        for _, address in iter_elements(instance.parallel_contexts, instance.parallel_count):
            context = RunContext.from_address(address[0])
            context.pool = None
            with builder.function.if_then(has_workers):
                context.pool = pool


@define_native_function("release_resources")
def release_resources(builder: ExportBuilder, instance: InstanceRecord) -> None:
    """Stop the threads of `instance` and free its working memory. It retains its state, and may run again."""
    builder.call(set_thread_count, instance, builder.function.make_constant(1, I64))
    for _, address in iter_elements(instance.buffers, instance.buffer_count):
        free_buffer(GrowableBuffer.from_address(address[0]), builder.runtime)


NATIVE_FUNCTIONS = (instantiate_template, reset_states, set_thread_count, release_resources)
