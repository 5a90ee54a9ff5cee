"""Compiles a loaded model's partitions into a cache directory, for any target."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from ..compiler.cpu.program_loader import CompileRequest, load_or_compile_program
from ..compiler.routine_sets import DRIVER_ROUTINES
from ..compiler.settings import Settings
from ..compiler.workers.pool import get_precompiled_marker
from ..delegate.execution.partition import Partition
from ..delegate.host.precision import apply_model_precision
from ..delegate.native.records import ENTRY_ROUTINES
from ..graph.tensor import UnsupportedError
from ..runtime.cache.disk_cache import trim_cache
from ..runtime.program import Program


def precompile(
    partitions: Iterable[Partition], settings: Settings, follows_model_precision: bool = False
) -> list[Program]:
    """Compile `partitions` with `settings`, for the declared shapes, the dynamic axes and the shapes seen so far.

    `follows_model_precision` is that field of `Options`.
    """
    for routines in (DRIVER_ROUTINES, ENTRY_ROUTINES):  # The package's prebuilt routines may be out of date.
        routines.get_program(settings.target, settings.cache_directory)
    programs = []
    for partition in partitions:
        model_settings = settings
        if follows_model_precision:
            model_settings = apply_model_precision(settings, partition.subgraph)
        converter = partition.provider.create_converter()
        graphs = []
        if example := converter.convert_for_dynamic_axes():
            _, converted = example
            graphs.append(converted.graph)
        for signature, graph in partition.iter_graphs():
            graphs.append(graph)
            if graph.symbols:
                symbolic_graph = converter.convert(signature, converter.spec.get_shape_pattern(signature)).graph
                with suppress(UnsupportedError):  # No specialization would round as the symbolic program does.
                    programs.append(
                        load_or_compile_program(CompileRequest(symbolic_graph, model_settings, specialize=True))
                    )
        programs += [load_or_compile_program(CompileRequest(graph, model_settings)) for graph in graphs]
    get_precompiled_marker(settings).read_or_write(0, list)
    trim_cache()
    return programs
