"""Compiles a layer graph to a program for a CPU: passes, scheduling, lowering, memory planning and code generation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...graph.graph import Graph
from ...graph.sizes import Symbols, get_size_hint
from ...graph.tensor import Shape, Tensor
from ...kernels.view import Buffer, View
from ...runtime.memory import compute_lifetimes
from ...runtime.program import (
    ARENA_BASE,
    CONSTANTS_BASE,
    FIRST_EXTERNAL_BASE,
    FLAGS_BASE,
    OUT_OF_RANGE_MESSAGE,
    THREAD_LOCAL_BASE,
    Program,
)
from ..memory.arena import PLANNERS
from ..memory.constants import pack_constants, should_share_weights
from ..settings import Settings
from .cascade_stage import CascadeStage
from .codegen.kernel_compiler import KernelCompiler
from .codegen.linker import link
from .lowering import StageBlock, lower_schedule
from .passes.table import optimize_graph
from .program_table import Addresses, encode_blocks, estimate_cycles
from .range_checks import RangeChecks, can_repeat_in_place
from .schedule.padding_rows import has_restricted_rows
from .schedule.scheduler import Schedule, build_schedule
from .shape_function import compile_shape_function


class LoweredGraph(NamedTuple):
    """The launches of a graph, with an address for each buffer other than the `constants`."""

    graph: Graph
    blocks: list[StageBlock]
    addresses: Addresses
    constants: list[Buffer]
    arena_bytes: int
    aliased_inputs: dict[int, int]
    """For the index of each output that may share an input's memory, the index of that input."""
    range_checks: RangeChecks | None = None
    row_symbols: Symbols | None = None


def compile_graph(graph: Graph, settings: Settings, strides: Sequence[Shape] = (), specialize: bool = False) -> Program:
    """Compile `graph` to a program. `optimize_and_schedule` describes `strides` and `specialize`."""
    return build_program(lower_and_plan_memory(optimize_and_schedule(graph, settings, strides, specialize)), settings)


def optimize_and_schedule(
    graph: Graph, settings: Settings, strides: Sequence[Shape] = (), specialize: bool = False
) -> Schedule:
    """Legalize and optimize `graph`, and schedule the result.

    `strides` has the element strides of the inputs and then of the outputs. Tensors beyond its end are dense. With
    `specialize`, a symbolic graph is scheduled for only its size hints, and gives the same bits as the symbolic one.
    """
    graph = optimize_graph(graph, settings)
    settings = replace(settings, shares_weights=should_share_weights(graph))
    schedule = build_schedule(graph, settings, _make_io_views(graph, strides), can_skip_padding=settings.fuse)
    if not specialize:
        return schedule
    graph = replace(graph.map_sizes(get_size_hint), symbols=None)
    return build_schedule(graph, settings, _make_io_views(graph, strides), symbolic_schedule=schedule)


def lower_and_plan_memory(schedule: Schedule) -> LoweredGraph:
    """Lower `schedule` to launches, and assign addresses to its inputs, outputs and intermediate buffers."""
    range_checks = RangeChecks(schedule)
    graph, blocks = schedule.graph, lower_schedule(schedule, range_checks)
    addresses: Addresses = {}
    for index, tensor in enumerate(_list_external_tensors(graph)):
        addresses[schedule.tensor_views[tensor].buffer] = (FIRST_EXTERNAL_BASE + index, 0)
    flag_offsets = range_checks.assign_offsets([schedule.tensor_views[flag].buffer for flag in graph.error_flags])
    addresses.update((buffer, (FLAGS_BASE, offset)) for buffer, offset in flag_offsets.items())
    for stage in (stage for block in blocks for stage in block.stages if isinstance(stage, CascadeStage)):
        addresses.update((buffer, (THREAD_LOCAL_BASE, offset)) for buffer, offset in stage.thread_local_offsets.items())
    lifetimes = {buffer: span for buffer, span in _compute_buffer_lifetimes(blocks).items() if buffer not in addresses}
    planned = {buffer: buffer for buffer in lifetimes if not buffer.is_constant}
    if schedule.row_symbols:  # The arena must not change during a run, so scratch buffers have room for all the rows.
        planned = {buffer: replace(buffer, size=get_size_hint(buffer.size)) for buffer in planned}
    plan_memory = PLANNERS[schedule.settings.memory_plan]
    offsets, arena_bytes = plan_memory({planned[buffer]: lifetimes[buffer] for buffer in planned})
    addresses.update((buffer, (ARENA_BASE, offsets[planned[buffer]])) for buffer in planned)
    constants = [buffer for buffer in lifetimes if buffer.is_constant]
    aliased_inputs = {
        alias.output_index: alias.input_index
        for group, alias in schedule.aliased_copies.items()
        if not range_checks.can_fail or can_repeat_in_place(schedule, group)
    }
    return LoweredGraph(
        graph, blocks, addresses, constants, arena_bytes, aliased_inputs, range_checks, schedule.row_symbols
    )


def build_program(lowered: LoweredGraph, settings: Settings) -> Program:
    """Generate and link the code of `lowered`, pack its constants, and encode its table."""
    graph, blocks = lowered.graph, lowered.blocks
    settings = replace(settings, shares_weights=should_share_weights(graph))
    external_tensors = _list_external_tensors(graph)
    kernels = list(dict.fromkeys(launch.kernel for block in blocks for stage in block.stages for launch in stage))
    with KernelCompiler(kernels, settings) as compiler:  # Workers compile the kernels while this thread packs weights.
        constants = pack_constants(lowered.constants, settings, on_chunk=compiler.poll_workers)
        code, code_offsets = link(compiler.wait_for_code(), subroutines=compiler.subroutines)

    first_store_base = FIRST_EXTERNAL_BASE + len(external_tensors)
    store_bases = {name: base for base, name in enumerate(constants.store_entries, first_store_base)}
    addresses = lowered.addresses | {buffer: (store_bases[name], 0) for buffer, name in constants.store_names.items()}
    addresses.update((buffer, (CONSTANTS_BASE, offset)) for buffer, offset in constants.blob_offsets.items())

    cycles = get_size_hint(estimate_cycles(blocks)) if lowered.row_symbols else estimate_cycles(blocks)
    shape_words = [word for tensor in external_tensors for word in (tensor.rank, *tensor.shape)]
    block_words, is_parallel = encode_blocks(blocks, dict(zip(kernels, code_offsets)), addresses, cycles)
    table_words = [lowered.arena_bytes + compiler.scratch_bytes, cycles, *shape_words, *block_words]
    row_symbols = lowered.row_symbols
    if row_symbols and has_restricted_rows(row_symbols):
        table_words, row_symbols = list(map(get_size_hint, table_words)), None
    table, shape_operations, patches = compile_shape_function(table_words, graph.symbols or row_symbols)
    range_checks = lowered.range_checks
    range_errors = [OUT_OF_RANGE_MESSAGE] if range_checks and range_checks.can_fail else []
    flag_stops = (offset + buffer.size for buffer, (base, offset) in addresses.items() if base == FLAGS_BASE)
    return Program(
        code=code,
        constants=constants.blob,
        table=table,
        shape_operations=shape_operations,
        patches=patches,
        first_block=len(table) - len(block_words),
        is_parallel=is_parallel,
        io_dtypes=[tensor.dtype.str for tensor in external_tensors],
        error_messages=(*range_errors, *graph.errors),
        range_layers=range_checks.layer_names if range_checks else (),
        resizes_itself=bool(row_symbols),
        flag_bytes=max(flag_stops, default=0),
        aliased_inputs=[lowered.aliased_inputs.get(index, -1) for index in range(len(graph.outputs))],
        weights=constants.store_entries,
        labels=[label for block in blocks for label in block.labels],
    )


def _list_external_tensors(graph: Graph) -> list[Tensor]:
    """Return the tensors whose memory the caller provides: the inputs, and the outputs that are not error flags."""
    return [*graph.inputs, *graph.outputs[: len(graph.outputs) - len(graph.errors)]]


def _make_io_views(graph: Graph, strides: Sequence[Shape]) -> dict[Tensor, View]:
    views = {tensor: View.make_dense(tensor.shape, tensor.dtype) for tensor in (*graph.inputs, *graph.outputs)}
    for tensor, tensor_strides in zip(list(views), strides):
        views[tensor] = views[tensor]._replace(strides=tensor_strides)
    return views


def _compute_buffer_lifetimes(blocks: Sequence[StageBlock]) -> dict[Buffer, tuple[int, int]]:
    """Return the first and the last step that use each buffer, where a step is a stage or a jump.

    A buffer that is used both inside and outside a loop is live throughout that loop.
    """
    buffers_by_step: list[list[Buffer]] = []
    block_starts, loop_ranges = [], []
    for block in blocks:
        block_starts.append(len(buffers_by_step))
        for stage in block.stages:
            buffers_by_step.append([view.buffer for launch in stage for view in launch.operands.values()])
            if isinstance(stage, CascadeStage):
                buffers_by_step[-1].append(stage.caller_memory)
        if block.jump:
            buffers_by_step.append([block.jump.condition.buffer])
        if block.jump and block.jump.distance is not None and block.jump.distance <= 0:
            loop_ranges.append((block_starts[block.jump.distance - 1], len(buffers_by_step) - 1))
        elif block.iteration_count != 1:
            loop_ranges.append((block_starts[-1], len(buffers_by_step) - 1))
    lifetimes = compute_lifetimes(buffers_by_step)
    for loop_first, loop_last in loop_ranges:
        for buffer in {buffer for buffers in buffers_by_step[loop_first : loop_last + 1] for buffer in buffers}:
            first_use, last_use = lifetimes[buffer]
            if first_use < loop_first or last_use > loop_last:
                lifetimes[buffer] = (min(first_use, loop_first), max(last_use, loop_last))
    return lifetimes
