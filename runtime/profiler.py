"""Times a program from Python, one step at a time, so that ordinary runs have no profiling overhead."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..graph.tensor import I64, Array
from .executable import Executable
from .memory import view_bytes
from .records import BandRangeHeader, BlockHeader, RunContext, SectionHeader, StageHeader

_BLOCK_WORDS = BlockHeader.get_size() // 8
_STAGE_WORDS = StageHeader.get_size() // 8
_SECTION_WORDS = SectionHeader.get_size() // 8
_BAND_RANGE_WORDS = BandRangeHeader.get_size() // 8


@dataclass(frozen=True)
class Timing:
    """The time that one kernel launch took."""

    layer: str
    """The last of the layers that were fused together."""
    method: str
    kernel: str
    seconds: float
    execution_count: int = 1
    """How often its WHILE or IF body has run. All the iterations of a counted loop are one execution."""


@dataclass(frozen=True)
class Profile:
    """The timings of one run. It prints as a table."""

    kernels: tuple[Timing, ...]

    @property
    def layers(self) -> dict[str, float]:
        """The seconds that each layer took, in execution order."""
        totals: dict[str, float] = {}
        for timing in self.kernels:
            totals[timing.layer] = totals.get(timing.layer, 0) + timing.seconds
        return totals

    def __str__(self) -> str:
        lines = [f"{'us':>10}  layer"]
        for layer, seconds in self.layers.items():
            methods = dict.fromkeys(timing.method for timing in self.kernels if timing.layer == layer)
            lines.append(f"{seconds * 1e6:10.1f}  {layer!r} ({', '.join(methods)})")
        return "\n".join([*lines, f"{sum(self.layers.values()) * 1e6:10.1f}  in all"])


class _BandStep(NamedTuple):
    """A block that runs one step of a cascade for one band, and that step's index in the cascade."""

    band: int
    step_index: int
    words: Array


class _TimedBlock(NamedTuple):
    """A block that the driver runs in one call, and the indices of the program's steps that it contains."""

    words: Array
    steps: slice
    band_steps: Sequence[_BandStep] = ()
    """The steps of every band in execution order, if the block is a cascade."""


def measure_seconds(function: Callable[[], object]) -> float:
    """Call `function`, and return the wall-clock time that it took."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def profile_run(executable: Executable) -> list[Timing]:
    """Run `executable` once, and return the time of each step. That includes under a microsecond of call overhead.

    A counted loop cannot be split, so its time is divided equally among its steps. So is that of a cascade of one
    layer, which may overwrite its input. Any other cascade runs again one step at a time, to find each one's fraction.
    """
    program = executable.compiled.program
    names = [(label.layer, label.method, kernel) for label in program.labels for kernel in label.kernels]
    blocks_by_offset = _split_program(executable)
    seconds = np.zeros(len(names))
    execution_counts = np.zeros(len(names), I64)
    with executable.acquire_arena():
        context = RunContext.from_array(executable.context.copy())
        context.flag_count = 0
        run_context = partial(executable.call, context.process_address)

        def time_block(words: Array) -> float:
            context.blocks = words
            context.block_words = len(words)
            return measure_seconds(run_context)

        offset = 0
        while offset in blocks_by_offset:
            header, timed_blocks = blocks_by_offset[offset]
            for words, steps, band_steps in timed_blocks:
                block_seconds = time_block(words)
                weights = np.full(steps.stop - steps.start, 0.0 if band_steps else 1.0)
                for band_step in band_steps:
                    weights[band_step.step_index] += time_block(band_step.words)
                seconds[steps] += block_seconds * weights / weights.sum()
                execution_counts[steps] += 1
            if key_base := header.read(BlockHeader.key_base):
                key_address = int(executable.bases[key_base]) + header.read(BlockHeader.key_offset)
                executable.evaluate_sizes(view_bytes(key_address, I64.itemsize))
                blocks_by_offset = _split_program(executable)
            is_jump_taken = _is_jump_taken(header, executable.bases)
            offset += header.read(BlockHeader.jump_words if is_jump_taken else BlockHeader.size_words)
    return [Timing(*name, time, count) for name, time, count in zip(names, seconds.tolist(), execution_counts.tolist())]


def _split_program(executable: Executable) -> dict[int, tuple[BlockHeader, list[_TimedBlock]]]:
    """Return the header and the timed blocks of each block of `executable` at its current sizes, by word offset."""
    program = executable.compiled.program
    step_labels = [label for label in program.labels for _ in label.kernels]
    blocks_by_offset = {}
    offset = step_count = 0
    for block in _iter_records(executable.table[program.first_block :]):
        timed_blocks = []
        for words, count, cascade_steps in _split_block(block):
            steps = slice(step_count, step_count + count)
            if len({(label.layer, label.inputs) for label in step_labels[steps]}) == 1:
                cascade_steps = []
            timed_blocks.append(_TimedBlock(words, steps, cascade_steps))
            step_count += count
        blocks_by_offset[offset] = (BlockHeader.from_array(block), timed_blocks)
        offset += len(block)
    return blocks_by_offset


def _is_jump_taken(header: BlockHeader, bases: Array) -> bool:
    """Evaluate the jump condition in the block `header`, as the driver would."""
    base = header.read(BlockHeader.condition_base)
    if not base:
        return False
    address = int(bases[base]) + header.read(BlockHeader.condition_offset)
    is_set = bool(view_bytes(address, header.read(BlockHeader.condition_bytes)).any())
    return is_set == header.read(BlockHeader.jumps_if)


def _split_block(block: Array) -> Iterator[tuple[Array, int, list[_BandStep]]]:
    """Yield a new block for each cascade and each other step of `block`, or `block` itself if it is a counted loop.

    Each comes with its number of steps, and with its `_TimedBlock.band_steps`.
    """
    stages = list(_iter_records(block[_BLOCK_WORDS:]))
    if BlockHeader.from_array(block).read(BlockHeader.iteration_count) != 1:
        yield block, sum(StageHeader.from_array(stage).read(StageHeader.record_count) for stage in stages), []
        return
    for stage in stages:
        if StageHeader.from_array(stage).read(StageHeader.band_count):
            band_steps = sorted(_iter_band_steps(stage), key=lambda band_step: band_step.band)
            yield _make_block(stage), len({band_step.step_index for band_step in band_steps}), band_steps
            continue
        for step in _iter_records(stage[_STAGE_WORDS:]):
            yield _make_block(_make_parent(stage[:_STAGE_WORDS], step)), 1, []


def _iter_band_steps(stage: Array) -> Iterator[_BandStep]:
    """Yield each step of the cascade `stage` for each band that runs it, as a single-threaded cascade of its own."""
    section_header = np.zeros(_SECTION_WORDS, I64)
    step_index = 0
    for section in _iter_records(stage[_STAGE_WORDS:]):
        for band_range in _iter_records(section[_SECTION_WORDS:]):
            header = BandRangeHeader.from_array(band_range)
            bands = range(header.read(BandRangeHeader.first_band), header.read(BandRangeHeader.end_band))
            for step in _iter_records(band_range[_BAND_RANGE_WORDS:]):
                only_range = _make_parent(band_range[:_BAND_RANGE_WORDS], step)
                only_stage = _make_parent(stage[:_STAGE_WORDS], _make_parent(section_header, only_range))
                stage_header = StageHeader.from_array(only_stage)
                stage_header.max_chunks = stage_header.band_count = 1
                range_header = BandRangeHeader.from_array(only_stage[-len(only_range) :])
                for band in bands:  # The only band has index 0, so a negative first band selects the iteration.
                    range_header.first_band = bands.start - band
                    yield _BandStep(band, step_index, _make_block(only_stage))
                step_index += 1


def _make_block(stage: Array) -> Array:
    """Return a block that runs a copy of `stage` once."""
    block = _make_parent(np.zeros(_BLOCK_WORDS, I64), stage)
    BlockHeader.from_array(block).iteration_count = 1
    return block


def _make_parent(header: Array, child: Array) -> Array:
    """Return a record of `header` and only `child`. Each header starts with its size and its number of children."""
    words = np.concatenate([header, child])
    words[:2] = len(words), 1
    return words


def _iter_records(words: Array) -> Iterator[Array]:
    """Split `words` into consecutive records, each of which starts with its own length."""
    while len(words):
        yield words[: words[0]]
        words = words[words[0] :]
