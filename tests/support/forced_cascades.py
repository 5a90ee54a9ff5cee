"""Compiles graphs with the longest possible cascades at a given band height, and runs them on any number of threads."""

import math
from contextlib import contextmanager

import numpy as np
import pytest
from neonlite.compiler.cpu import program_table
from neonlite.compiler.cpu.cascade_stage import CascadeStage
from neonlite.compiler.cpu.pipeline import build_program, lower_and_plan_memory, optimize_and_schedule
from neonlite.compiler.cpu.schedule import cascade_planner
from neonlite.compiler.cpu.schedule.cascade_costs import CascadeCostModel
from neonlite.compiler.routine_sets import load_driver
from neonlite.compiler.settings import Settings
from neonlite.kernels.targets import find_target
from neonlite.runtime.executable import CompiledProgram, Executable
from neonlite.runtime.threads import ThreadPool

from support.net import generate_values


@contextmanager
def force_cascades(band_rows, copies_halos=True):
    """Make the planner choose the longest cascades with `band_rows`, or none if it is 0, and make each one parallel."""

    def estimate_cascade(_model, footprint, _height, _band_rows, does_copy, _cost_limit):
        if not band_rows or (footprint.halos and does_copy != copies_halos):
            return math.inf
        return -1e9 * footprint.launch_count**2

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CascadeCostModel, "estimate_cascade", estimate_cascade)
        patch.setattr(CascadeCostModel, "estimate_max_gain", lambda *_: math.inf)
        patch.setattr(cascade_planner, "_list_band_rows", lambda *_: [band_rows])
        patch.setattr(program_table, "MIN_CYCLES_PER_CHUNK", 1)
        patch.setattr(program_table, "MIN_PARALLEL_CYCLES", 1)
        yield


class ForcedProgram:
    """The program of `graph` under `force_cascades`, with random inputs."""

    def __init__(self, graph, band_rows, copies_halos=True):
        settings = Settings(find_target())
        with force_cascades(band_rows, copies_halos):
            self.lowered = lower_and_plan_memory(optimize_and_schedule(graph, settings))
            self._compiled = CompiledProgram(build_program(self.lowered, settings), "", load_driver(None))
        self.stages = [stage for block in self.lowered.blocks for stage in block.stages]
        self.cascade_stages = [stage for stage in self.stages if isinstance(stage, CascadeStage)]

    def create_executable(self, thread_count):
        threads = ThreadPool(thread_count, self._compiled.driver) if thread_count > 1 else None
        return Executable(self._compiled, threads=threads)

    def run(self, executable, seed=0, run_executable=Executable.run):
        """Return the outputs of `executable` for the random inputs of `seed`. Its arena starts full of NaN."""
        random = np.random.default_rng(seed)
        dtypes = self._compiled.program.io_dtypes
        arrays = [generate_values(shape, dtype, random) for shape, dtype in zip(executable.shapes, dtypes)]
        executable.externals[:] = [array.ctypes.data for array in arrays]
        with executable.acquire_arena():
            executable.memory.memory[:] = 0xFF
        run_executable(executable)
        return arrays[len(self.lowered.graph.inputs) :]
