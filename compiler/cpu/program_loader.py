"""Loads a graph's program from the cache, or compiles and stores it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from ...graph.graph import Graph
from ...graph.tensor import Shape
from ...runtime.cache.disk_cache import trim_cache
from ...runtime.cancellation import cancel_when, raise_if_cancelled
from ...runtime.process.libc import libc
from ...runtime.program import Program, load_program, store_program
from ..settings import Settings
from ..workers.pool import prestart_workers, run_in_worker
from .legalize import legalize_graph


class CompileRequest:
    """The arguments of `compile_graph`. The target need not run on this machine."""

    def __init__(
        self, graph: Graph, settings: Settings, strides: Sequence[Shape] = (), specialize: bool = False
    ) -> None:
        # Legalization records guards, which the program's name must cover.
        self.graph = legalize_graph(graph)
        self.settings = settings
        self.strides = strides
        self.specialize = specialize

    def compute_cache_key(self) -> str:
        """Return the program's name in the cache. Call this before compiling, which adds to the graph's symbols."""
        size_hints = self.graph.symbols and self.specialize and self.graph.symbols.hints
        return f"{self.graph.compute_fingerprint()} {self.settings.key} {self.strides} {size_hints}"

    def load_cached(self, name: str) -> Program | None:
        return load_program(self.settings.cache_directory, name)


def load_or_compile_program(request: CompileRequest, name: str | None = None) -> Program:
    """Return the program for `request`, which is stored under `name`, by default its cache key."""
    name = name or request.compute_cache_key()
    return request.load_cached(name) or _compile_and_store(request, name)


def compile_in_worker(request: CompileRequest, name: str, outlives_caller: bool = False) -> Program:
    """Compile `request` entirely in a worker process, so that the application's threads keep the GIL.

    If `outlives_caller` is set, the program is stored under `name` even if this process exits first.
    """
    program = run_in_worker(_run_worker_job, request, name, outlives_caller)
    # Another process may have already removed a cache file.
    return program or request.load_cached(name) or _compile_and_store(request, name)


def _compile_and_store(request: CompileRequest, name: str) -> Program:
    with prestart_workers(request.settings):
        from .pipeline import compile_graph  # A cache hit does not import the pipeline.

        program = compile_graph(request.graph, request.settings, request.strides, request.specialize)
    libc.malloc_trim(0)  # The heap would otherwise keep what packing has freed.
    raise_if_cancelled()
    return store_program(request.settings.cache_directory, name, program)


def _run_worker_job(request: CompileRequest, name: str, outlives_caller: bool) -> Program | None:
    """Compile `request` in this worker. Return the program only if the cache could not store it."""
    with cancel_when(bool) if outlives_caller else nullcontext():
        program = load_or_compile_program(request, name)
    trim_cache()
    return None if program.cache_files else program._replace(contents=None)
