"""Measures the peak multiply-add rate and the memory bandwidth of this CPU."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..compiler.cpu.program_loader import CompileRequest, load_or_compile_program
from ..compiler.routine_sets import load_driver
from ..compiler.settings import Settings
from ..graph.builder import Builder
from ..graph.expression import load
from ..graph.graph import Graph
from ..graph.ops.filters import EpilogueSpec, build_dense
from ..graph.tensor import F32, I32, DType, Encoding, Quantization, Tensor, make_constant
from ..runtime.executable import CompiledProgram, Executable
from ..runtime.memory import allocate
from ..runtime.profiler import measure_seconds
from ..runtime.threads import ThreadPool

_ROW_COUNT, _INPUT_CHANNELS, _OUTPUT_CHANNELS = 360, 256, 96
_PRODUCT_RUN_COUNT = 50
_STREAMED_BYTES = 128 * 2**20
_STREAM_RUN_COUNT = 5


def measure_multiply_add_rate(dtype: DType, settings: Settings) -> float:
    """Return the multiply-adds per second of one core for `dtype`.

    It times a matrix product that stays in the cache, whose rate is within a few percent of the core's peak.
    """
    quantization = None if dtype == F32 else Quantization(1.0)
    source = Tensor((_ROW_COUNT, _INPUT_CHANNELS), Encoding(dtype, quantization))
    weights = make_constant(np.ones((_OUTPUT_CHANNELS, _INPUT_CHANNELS), dtype), quantization)
    builder = Builder()
    output = build_dense(builder, source, weights, EpilogueSpec(None, Encoding(F32 if dtype == F32 else I32)))
    seconds = _measure_best_seconds(builder.finish([source], [output]), settings, _PRODUCT_RUN_COUNT)
    return _ROW_COUNT * _INPUT_CHANNELS * _OUTPUT_CHANNELS / seconds


def measure_memory_bandwidth(settings: Settings, thread_count: int) -> float:
    """Return the bytes per second at which `thread_count` threads sum an array that is larger than the caches."""
    source = Tensor((_STREAMED_BYTES // 2**16, 2**14), Encoding(I32))
    builder = Builder()
    graph = builder.finish([source], [builder.reduce("add", load(source), [-1])])
    thread_pool = ThreadPool(thread_count, load_driver(None)) if thread_count > 1 else None
    return _STREAMED_BYTES / _measure_best_seconds(graph, settings, _STREAM_RUN_COUNT, thread_pool)


def _measure_best_seconds(
    graph: Graph, settings: Settings, run_count: int, thread_pool: ThreadPool | None = None
) -> float:
    """Compile `graph`, and return the shortest time of `run_count` runs."""
    program = load_or_compile_program(CompileRequest(graph, replace(settings, cache_directory=None, overrides=())))
    executable = Executable(CompiledProgram(program, settings.target.name, load_driver(None)), threads=thread_pool)
    buffers = [allocate(tensor.size * tensor.dtype.itemsize) for tensor in (*graph.inputs, *graph.outputs)]
    buffers[0].fill(0)  # Untouched pages would all map to the same zero page.
    executable.externals[:] = [buffer.ctypes.data for buffer in buffers]
    with executable.acquire_arena():
        return min(measure_seconds(lambda: executable.call(executable.context.ctypes.data)) for _ in range(run_count))
