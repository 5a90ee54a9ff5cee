"""The CPU backends, CpuAcc and CpuRef."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ...kernels.targets import find_target, list_available_targets
from ...runtime.cache.disk_cache import trim_cache
from ...runtime.executable import CompiledProgram, Executable
from ...runtime.process.python_threads import run_off_main_thread
from ...runtime.process.resource_limits import count_usable_cores
from ...runtime.threads import ThreadPool
from ..backend import Backend, Resources
from ..routine_sets import load_driver
from ..settings import Settings

if TYPE_CHECKING:
    from ...graph.graph import Graph
    from ...graph.layers import Layer
    from ...runtime.handles import TensorHandle
    from ..nodes import GraphNode, Hints


class CpuWorkload:
    """A compiled program, with the handles of its inputs and outputs."""

    def __init__(self, executable: Executable, handles: Sequence[TensorHandle]) -> None:
        self.executable = executable
        self._handles = handles

    def __call__(self) -> None:
        self.bind_handles()
        self.executable.run()

    def bind_handles(self) -> None:
        """Point the program at the handles' current memory, which can change between runs."""
        self.executable.externals[:] = [handle.address for handle in self._handles]


class CpuAcc(Backend):
    """Generates code for the best target that this CPU runs. It supports every layer.

    Its programs are relocatable, so the delegate caches them and calls them from native code, without a workload.
    """

    name = "CpuAcc"
    fuses = True

    def is_available(self) -> bool:
        return bool(list_available_targets())

    def validate(self, node: GraphNode) -> str:
        try:
            find_target(node.hints.target)
        except ValueError as error:
            return str(error)
        return ""

    def validate_layer(self, layer: Layer) -> str:
        return ""

    def adjust_settings(self, settings: Settings) -> Settings:
        """Return the settings with which this backend compiles when the user has requested `settings`."""
        return settings

    def legalize(self, graph: Graph, hints: Hints) -> Graph:
        from .legalize import legalize_graph  # This keeps the compiler out of a warm start.

        return legalize_graph(graph)

    def compile(self, graph: Graph, handles: Sequence[TensorHandle], hints: Hints, resources: Resources) -> CpuWorkload:
        from .program_loader import (  # This keeps the compiler out of a warm start.
            CompileRequest,
            load_or_compile_program,
        )

        directory = resources.cache_directory
        settings = replace(self._create_settings(hints), cache_directory=directory, memory_plan=resources.memory_plan)
        strides = [tuple(stride // handle.dtype.itemsize for stride in handle.strides) for handle in handles]
        thread_count = count_usable_cores() if hints.threads == 0 else hints.threads or 1

        def create_workload() -> CpuWorkload:
            program = load_or_compile_program(CompileRequest(graph, settings, strides))
            compiled = CompiledProgram(program, settings.target.name, load_driver(directory))
            trim_cache()
            pools = resources.thread_pools
            if thread_count > 1 and program.is_parallel and thread_count not in pools:
                pools[thread_count] = ThreadPool(thread_count, load_driver(directory))
            return CpuWorkload(Executable(compiled, resources.scratch, pools.get(thread_count)), handles)

        return run_off_main_thread(create_workload)

    def _create_settings(self, hints: Hints) -> Settings:
        return self.adjust_settings(Settings(find_target(hints.target), fast_math=bool(hints.fast_math)))


class CpuRef(CpuAcc):
    """Runs the same kernels on the portable target with nothing fused, to show where a difference comes from."""

    name = "CpuRef"

    def validate(self, node: GraphNode) -> str:
        if node.hints.target not in (None, "portable"):
            return f"it runs the portable target, not '{node.hints.target}'"
        return ""

    def adjust_settings(self, settings: Settings) -> Settings:
        return replace(settings, target=settings.target.baseline, fuse=False)
