"""Runs compiled graphs with each buffer in its own allocation, next to an inaccessible guard page."""

import math
import mmap

import numpy as np
from neonlite.compiler.cpu.pipeline import build_program, lower_and_plan_memory, optimize_and_schedule
from neonlite.compiler.routine_sets import load_driver
from neonlite.graph.sizes import get_size_hint
from neonlite.graph.tensor import I64, U8, round_up
from neonlite.runtime.executable import CompiledProgram, Executable
from neonlite.runtime.memory import allocate
from neonlite.runtime.process.libc import libc
from neonlite.runtime.program import ABSOLUTE_BASE, ARENA_BASE, THREAD_LOCAL_BASE

from support.net import generate_values


def allocate_guarded(size, at_end):
    """Return `size` bytes next to a guard page.

    If `at_end` is true, the page follows them and they are NaN as floats. Otherwise it precedes them and they are zero.
    """
    padded_size = round_up(size, mmap.PAGESIZE)
    memory = allocate(padded_size + 2 * mmap.PAGESIZE)
    memory[:] = 0xFF if at_end else 0
    for start in (0, padded_size + mmap.PAGESIZE):
        assert libc.mprotect(memory.ctypes.data + start, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (padded_size - size if at_end else 0)
    return memory[start : start + size]


def copy_to_guarded_memory(values, at_end=True):
    copy = allocate_guarded(values.nbytes, at_end).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def run_with_guard_pages(signature, lowered, settings, at_end):
    """Compile `lowered` with guarded buffers, run it on random inputs, and return the bytes of inputs and outputs."""
    size_keys = {block.size_key.buffer for block in lowered.blocks if block.size_key}  # They have no absolute address.
    guarded_buffers = {
        buffer: allocate_guarded(get_size_hint(buffer.size), at_end)
        for buffer, (base, _) in lowered.addresses.items()
        if base in (ARENA_BASE, THREAD_LOCAL_BASE) and buffer not in size_keys
    }
    for buffer in lowered.constants:
        contents = np.concatenate([np.ascontiguousarray(chunk).reshape(-1).view(U8) for chunk in buffer.iter_chunks()])
        assert len(contents) == buffer.size
        guarded_buffers[buffer] = copy_to_guarded_memory(contents, at_end)
    addresses = lowered.addresses | {
        buffer: (ABSOLUTE_BASE, memory.ctypes.data) for buffer, memory in guarded_buffers.items()
    }
    # A failed check would end the run before the kernels that use its indices.
    blocks = [
        block._replace(jump=None) if block.jump and block.jump.distance is None else block for block in lowered.blocks
    ]
    program = build_program(lowered._replace(addresses=addresses, constants=[], blocks=blocks), settings)
    executable = Executable(CompiledProgram(program, "", load_driver(None)))
    assert executable.resize(np.array(signature.shape_key, I64))
    random, input_count = np.random.default_rng(0), len(lowered.graph.inputs)
    tensors = list(zip(executable.shapes, map(np.dtype, executable.compiled.program.io_dtypes)))
    # As indices these are mostly out of range, which must not cause an invalid access either.
    io_arrays = [
        copy_to_guarded_memory(generate_values(shape, dtype, random), at_end) for shape, dtype in tensors[:input_count]
    ]
    io_arrays += [allocate_guarded(math.prod(shape) * dtype.itemsize, at_end) for shape, dtype in tensors[input_count:]]
    executable.externals[:] = [memory.ctypes.data for memory in io_arrays]
    with executable.acquire_arena():
        executable.call(executable.context.ctypes.data)
    return [memory.tobytes() for memory in io_arrays]


def assert_no_out_of_bounds_access(partitions):
    """Run each graph of `partitions` with guard pages before its buffers, and then after them.

    An out-of-bounds access ends the process. A read of uninitialized memory makes the two runs differ.
    """
    for partition in partitions:
        for signature, graph in partition.iter_graphs():
            lowered = lower_and_plan_memory(optimize_and_schedule(graph, partition.settings))
            first, second = (
                run_with_guard_pages(signature, lowered, partition.settings, at_end) for at_end in (False, True)
            )
            assert first == second
