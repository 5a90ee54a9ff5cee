"""Verifies that a host's structs have the layout in `abi`, before anything is read or called through them."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from ...runtime.cache.disk_cache import CacheEntry
from ...runtime.process.libc import get_address
from ...runtime.process.memory_map import MemoryMap
from .abi import AFFINE, HostCapabilities, ffi
from .interpreters import INTERPRETER_MODULES

KNOWN_RELEASES = {
    ("ai_edge_litert", "1.2.0"),
    ("ai_edge_litert", "2.4.1"),
    ("ai_edge_litert", "2.5.1"),
    ("tflite_runtime", "2.14.0"),
    ("tensorflow", "2.22.1"),
}

_REQUIRED_FUNCTIONS = (
    *("GetExecutionPlan", "ResizeTensor", "ReportError", "AddTensors", "GetNodeAndRegistration"),
    *("ReplaceNodeSubsets", "PreviewPartitioning"),
)
_SUBGRAPH_FUNCTIONS = ("AcquireSubgraphContext", "ReleaseSubgraphContext")
_MAX_CHECKED_TENSORS = 64


class UnknownHostError(Exception):
    """The host's structs do not have the layout in `abi`."""


class HostVerifier:
    """Verifies each host library once. A library is identified by the address of its `GetExecutionPlan`."""

    def __init__(self) -> None:
        self._results: dict[int, tuple[HostCapabilities, str]] = {}
        """The capabilities of each library, and its layout error, which is empty if there is none."""

    def verify(self, context: Any, cache_directory: Path | None) -> tuple[HostCapabilities, str]:
        """Return the capabilities and the layout error of the library that owns `context`."""
        address = get_address(context.GetExecutionPlan)
        if address not in self._results:
            memory_map = MemoryMap()
            library_path = memory_map.find_region(address).path
            package = _find_package(library_path)
            error = _check_pointers(context, memory_map) or _probe_release(package, library_path, cache_directory)
            can_reach_subgraphs = all(_is_function(context, name, memory_map) for name in _SUBGRAPH_FUNCTIONS)
            xnnpack_resizes = can_reach_subgraphs and package != "tflite_runtime"
            self._results[address] = (HostCapabilities(can_reach_subgraphs, xnnpack_resizes), error)
        return self._results[address]

    def reset(self) -> None:
        """Forget all results."""
        self._results.clear()


HOST_VERIFIER = HostVerifier()


def verify_host(context: Any, cache_directory: Path | None) -> HostCapabilities:
    """Return the capabilities of the host that owns `context`, or raise `UnknownHostError`.

    Every host must have valid pointers where `abi` declares them. An unknown release must also pass `probe`, whose
    result is stored in `cache_directory`.
    """
    capabilities, error = HOST_VERIFIER.verify(context, cache_directory)
    if error:
        raise UnknownHostError(f"this host's structs are not laid out as NeonLite expects: {error}")
    return capabilities


def _is_function(context: Any, field_name: str, memory_map: MemoryMap) -> bool:
    return "x" in memory_map.find_region(get_address(getattr(context, field_name))).permissions


def _check_pointers(context: Any, memory_map: MemoryMap) -> str:
    """Describe the first invalid field of `context` or of its tensors, or return an empty string."""
    for name in _REQUIRED_FUNCTIONS:
        if not _is_function(context, name, memory_map):
            return f"{name} is not a function"
    tensor_count = context.tensor_count
    if tensor_count and not memory_map.can_read(get_address(context.tensors), tensor_count * ffi.sizeof("Tensor")):
        return f"its array of {tensor_count} tensors is not readable"
    for index in range(min(tensor_count, _MAX_CHECKED_TENSORS)):
        tensor = context.tensors[index]
        pointers = [tensor.dims, tensor.name, tensor.sparsity, tensor.dims_signature]
        if tensor.quantization_type == AFFINE:  # Otherwise the pointer is uninitialized.
            pointers.append(tensor.quantization)
        are_pointers_valid = all(memory_map.can_read(get_address(pointer), 1) for pointer in pointers if pointer)
        are_enums_valid = all(0 <= value < 256 for value in (tensor.type, tensor.allocation, tensor.quantization_type))
        if not (are_pointers_valid and are_enums_valid):
            return f"tensor {index} has an invalid pointer or enum"
    return ""


def _find_package(library_path: str) -> str | None:
    """Return the name of the Python package that contains `library_path`, or None for a C host."""
    for name in INTERPRETER_MODULES:
        roots = getattr(sys.modules.get(name), "__path__", ())
        if any(Path(library_path).is_relative_to(Path(root).resolve()) for root in roots):
            return name
    return None


def _probe_release(package: str | None, library_path: str, cache_directory: Path | None) -> str:
    """Probe an unknown release of `package`, and return the error or an empty string. A success is cached.

    The probe runs in a worker, since reading through a wrong layout may crash.
    """
    if not package:
        return ""
    version = getattr(sys.modules[package], "__version__", "")
    if (package, version) in KNOWN_RELEASES:
        return ""
    marker = CacheEntry(cache_directory, "index", f"probe {package} {version} {os.path.getsize(library_path)}")
    if marker.read() is not None:
        return ""
    from ...compiler.workers import pool, process  # A warm start does not import the compiler.

    try:
        pool.run_in_worker(_import_probe, INTERPRETER_MODULES[package], requires_worker=True)
    except Exception:  # Without a worker that can load the host, the pointer check has to suffice.
        return ""
    try:
        if not pool.run_in_worker(_run_probe, INTERPRETER_MODULES[package], requires_worker=True):
            return "a known model is read wrongly"
    except process.WorkerDiedError:
        return "a known model cannot be read"
    marker.write(0, list)
    return ""


def _import_probe(host_module: str) -> None:
    """Import everything that `_run_probe` needs, so that a failure to import is not blamed on the layout."""
    import_module(host_module)
    import_module(f"{__package__}.probe")


def _run_probe(host_module: str) -> bool:
    from .probe import run_probe  # Only the worker imports the converter.

    return run_probe(host_module)
