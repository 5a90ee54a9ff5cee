"""Encodes blocks of stages as the table that the driver interprets. `runtime/records.py` defines its headers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate

from ...graph.sizes import get_size_bounds, symbolic_max, symbolic_min
from ...kernels.cpu.loop_nest import Kernel, Launch, Stage
from ...kernels.view import Buffer
from ...runtime.program import ABSOLUTE_BASE, MAX_POINTERS
from ...runtime.records import SECTION_COUNTER_WORDS
from .cascade_stage import CascadeStage
from .lowering import StageBlock

MIN_CYCLES_PER_CHUNK = 10_000
"""A smaller chunk of a stage finishes in less time than its data takes to move to another core."""
MIN_PARALLEL_CYCLES = 100_000
"""A program with fewer cycles in all does not wake the worker threads."""
_NO_JUMP = (0, 0, 0, 0, 0)
_NO_SIZE_KEY = (0, 0)

Addresses = dict[Buffer, tuple[int, int]]
"""The index of each buffer's base pointer, and its offset from that in bytes."""


def estimate_cycles(blocks: Sequence[StageBlock]) -> int:
    return sum(_estimate_stage_cycles(stage) * block.iteration_count for block in blocks for stage in block.stages)


def encode_blocks(
    blocks: Sequence[StageBlock], code_offsets: Mapping[Kernel, int], addresses: Addresses, total_cycles: int
) -> tuple[list[int], bool]:
    """Return the table's words for `blocks`, and whether any stage may run on several threads."""
    wakes_workers = symbolic_min(total_cycles // MIN_PARALLEL_CYCLES, 1)
    block_bodies, is_parallel = [], False
    for block in blocks:
        body = []
        for stage in block.stages:
            if isinstance(stage, CascadeStage):
                item_count = stage.band_count
            else:
                item_count = reduce(symbolic_max, (launch.item_count for launch in stage))
            chunk_count = symbolic_min(_estimate_stage_cycles(stage) // MIN_CYCLES_PER_CHUNK, item_count)
            chunk_count = symbolic_max(chunk_count * wakes_workers, 1)
            is_parallel |= get_size_bounds(chunk_count)[1] > 1
            if isinstance(stage, CascadeStage):
                body += _encode_cascade(stage, chunk_count, code_offsets, addresses)
            else:
                body += _make_record(
                    len(stage), chunk_count, 0, 0, 0, *_encode_steps(stage, code_offsets, addresses, {})
                )
        block_bodies.append(body)

    header_words = len(_make_record(0, 0, *_NO_JUMP, *_NO_SIZE_KEY))
    block_starts = list(accumulate((header_words + len(body) for body in block_bodies), initial=0))
    table: list[int] = []
    for index, (block, body) in enumerate(zip(blocks, block_bodies)):
        jump_words = _NO_JUMP
        if jump := block.jump:
            base, offset = addresses[jump.condition.buffer]
            target_index = len(blocks) if jump.distance is None else index + jump.distance
            word_distance = block_starts[target_index] - block_starts[index]
            jump_words = (word_distance, base, offset, jump.condition_bytes, int(jump.is_taken_if))
        key_words = addresses[block.size_key.buffer] if block.size_key else _NO_SIZE_KEY
        table += _make_record(len(block.stages), block.iteration_count, *jump_words, *key_words, *body)
    return table, is_parallel


def _estimate_stage_cycles(stage: Stage) -> int:
    if isinstance(stage, CascadeStage):
        return sum(len(band_range.bands) * _estimate_stage_cycles(band_range.launches) for band_range in stage.ranges)
    return sum(launch.item_count * launch.cycles_per_item for launch in stage)


def _make_record(*words: int) -> list[int]:
    """Return `words` preceded by the record's size in words."""
    return [len(words) + 1, *words]


def _encode_cascade(
    stage: CascadeStage, chunk_count: int, code_offsets: Mapping[Kernel, int], addresses: Addresses
) -> list[int]:
    ordered_groups = [section.group for section in stage.sections if section.is_ordered]
    sections: list[int] = []
    for section in stage.sections:
        ranges: list[int] = []
        for band_range in section.ranges:
            launches, bands = band_range.launches, band_range.bands
            steps = _encode_steps(launches, code_offsets, addresses, band_range.byte_strides)
            ranges += _make_record(len(launches), bands.start, bands.stop, *steps)
        distance = counter_offset = 0
        if section.wait:
            distance = section.wait.band_distance
            counter_offset = ordered_groups.index(section.wait.group) * SECTION_COUNTER_WORDS
        sections += _make_record(len(section.ranges), int(section.is_ordered), distance, counter_offset, *ranges)
    return _make_record(len(stage.sections), chunk_count, stage.band_count, *addresses[stage.caller_memory], *sections)


def _encode_steps(
    launches: Sequence[Launch],
    code_offsets: Mapping[Kernel, int],
    addresses: Addresses,
    byte_strides: Mapping[Buffer, int],
) -> list[int]:
    return [
        word
        for launch in launches
        for word in _encode_step(launch, code_offsets[launch.kernel], addresses, byte_strides)
    ]


def _encode_step(
    launch: Launch, code_offset: int, addresses: Addresses, byte_strides: Mapping[Buffer, int]
) -> list[int]:
    """Return the record of `launch`. `byte_strides` overrides the iteration stride of the views of its buffers."""
    pointer_count = len(launch.operands) + len(launch.arguments)
    assert pointer_count <= MAX_POINTERS
    body: list[int] = []
    for name, view in launch.operands.items():
        base, offset = addresses[view.buffer]
        itemsize = view.dtype.itemsize
        iteration_stride = byte_strides.get(view.buffer, view.iteration_stride * itemsize)
        body += [base, offset + launch.byte_offsets[name] + view.offset * itemsize, iteration_stride]
    for argument in launch.arguments:
        body += [ABSOLUTE_BASE, argument, 0]
    for axis in reversed(launch.grid):
        strides = (axis.strides[name] * view.dtype.itemsize for name, view in launch.operands.items())
        body += [axis.extent, *strides, *[0] * len(launch.arguments)]
    return _make_record(code_offset, launch.item_count, pointer_count, len(launch.grid), *body)
