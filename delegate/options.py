"""The delegate's options. The parser, the command-line flags and the docs are all generated from one table."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..compiler.backend import Backend
from ..compiler.backend_registry import REGISTRY
from ..compiler.cpu.backend import CpuAcc, CpuRef
from ..compiler.settings import Settings
from ..kernels.targets import BOARDS, TARGETS, find_target
from ..runtime.cache.disk_cache import get_default_cache_directory
from ..runtime.process.resource_limits import count_usable_cores
from .host.subgraph import Subgraph

if TYPE_CHECKING:
    from .tuning import Tuning

log = logging.getLogger("neonlite")

_UNAVAILABLE_BACKENDS = ("GpuAcc", "GpuFsa", "EthosNAcc", "EthosNPU", "TosaRef", "VsiNpu")
_SEVERITIES = {"trace": 5, "debug": 10, "info": 20, "warning": 30, "error": 40, "fatal": 50}
_METHODS = ("direct", "gemm", "winograd", "fir", "sparse", "unrolled", "reduction", "attention")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}

IGNORED_OPTIONS = (
    *("save-cached-network", "cached-network-filepath", "dynamic-backends-path", "enable-external-profiling"),
    *("timeline-profiling", "outgoing-capture-file", "incoming-capture-file", "file-only-external-profiling"),
    *("counter-capture-period", "profiling-file-format", "reduce-fp32-to-bf16"),
)
"""Arm NN's keys for its GPU backend, its external profiler and bfloat16. Any `gpu-` key is ignored too."""


def _suggest_name(text: str, names: Iterable[str]) -> str:
    """Return a question that suggests the item of `names` which is closest to `text`."""
    import difflib  # Only an invalid option needs it, so a warm start does not import it.

    names_by_lowercase = {name.lower(): name for name in names}
    [match] = difflib.get_close_matches(text.lower(), names_by_lowercase, n=1, cutoff=0)
    return f"did you mean '{names_by_lowercase[match]}'?"


def _parse_choice(text: str, names: Iterable[str]) -> str:
    """Return the item of `names` that equals `text`, ignoring case."""
    for name in names:
        if name.lower() == text.strip().lower():
            return name
    raise ValueError(f"it must be one of {', '.join(names)}; {_suggest_name(text, names)}")


def _parse_count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError("it must be a whole number, 0 or more")
    return int(text)


def parse_flag(text: str) -> bool:
    return _BOOLEANS[_parse_choice(text, _BOOLEANS)]


def _parse_list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _parse_backends(text: str) -> tuple[str, ...]:
    names = tuple(_parse_choice(name, (*REGISTRY.backends, *_UNAVAILABLE_BACKENDS)) for name in _parse_list(text))
    if set(names).isdisjoint(REGISTRY.backends):
        raise ValueError(f"it must include {' or '.join(REGISTRY.backends)}, which are the registered backends")
    return names


def _parse_overrides(text: str) -> tuple[tuple[str, str], ...]:
    """Return the layer pattern and the method of each item in the option `schedule`."""
    pairs = [item.rpartition("=") for item in _parse_list(text)]
    for pattern, _, method in pairs:
        if not pattern:
            raise ValueError("each item must be LAYERS=METHOD")
        _parse_choice(method.strip().partition(" ")[0], _METHODS)
    return tuple((pattern.strip(), method.strip()) for pattern, _, method in pairs)


def _parse_path(text: str) -> Path | None:
    return Path(text).expanduser().absolute() if text else None


class Option(NamedTuple):
    """One row of `OPTIONS`. `default_text` describes the default in the docs, if its value does not."""

    parse: Callable[[str], Any]
    default: Any
    description: str
    default_text: str = ""


_TARGETS = (*sorted({target.name for target in TARGETS}), *BOARDS)
_TARGET_NAMES = ", ".join(f"`{name}`" for name in _TARGETS)

OPTIONS = {
    "backends": Option(
        _parse_backends,
        ("CpuAcc",),
        "In order of preference, with commas: each node goes to the first that supports it. `CpuRef` is portable code "
        "with nothing fused, for comparison. Registered backends can be named too. "
        "Arm NN's other backends are logged and skipped.",
        "`CpuAcc`",
    ),
    "number-of-threads": Option(
        _parse_count,
        None,
        "Threads that share the work, the caller included. 0 means every core that the affinity mask and the "
        "cgroup's CPU quota allow.",
        "the tuning's, else 0 if `backends` is given, else the interpreter's `num_threads`",
    ),
    "target": Option(
        lambda text: _parse_choice(text, _TARGETS),
        None,
        f"The CPU to generate code for: {_TARGET_NAMES}.",
        "the best that this CPU runs",
    ),
    "cache-dir": Option(
        _parse_path,
        None,
        "The directory for compiled models. If it is empty or not writable, they are cached in memory only.",
        "`$NEONLITE_CACHE_DIR`, else `$XDG_CACHE_HOME/neonlite`, else `~/.cache/neonlite`",
    ),
    "enable-fast-math": Option(parse_flag, False, "Allows bfloat16 products, which are less exact, on `neon-i8mm`."),
    "reduce-fp32-to-fp16": Option(
        parse_flag,
        None,
        "Runs a float model in float16, and repeats in float32 any invoke whose values leave that range. A CPU without "
        "float16 arithmetic warns, and runs float32.",
        "`false`, unless the model's metadata or tensor types ask for float16",
    ),
    "schedule": Option(
        _parse_overrides,
        (),
        "Overrides the compiler's choices, as `LAYERS=METHOD` with commas, such as `*=direct`.",
        "none",
    ),
    "tuning": Option(
        _parse_path, None, "A file from `neonlite tune`. One for another model or target is an error.", "none"
    ),
    "keep-tensors": Option(
        _parse_list,
        (),
        "Intermediate tensors that `get_tensor` must be able to read, by index or name, with commas.",
        "none",
    ),
    "wait-for-compile": Option(
        parse_flag,
        True,
        "If false, a load returns at once, and the host's kernels run the model until its code is ready.",
    ),
    "disable-tflite-runtime-fallback": Option(parse_flag, False, "Makes it an error for any node to run on the host."),
    "max-delegated-partitions": Option(
        _parse_count, 0, "Delegates only this many partitions, the largest. 0 means all."
    ),
    "min-nodes-per-partition": Option(_parse_count, 0, "Leaves smaller partitions to the host."),
    "first-delegate-node-index": Option(_parse_count, 0, "Leaves earlier nodes to the host."),
    "last-delegate-node-index": Option(_parse_count, 2**31 - 1, "Leaves later nodes to the host.", "the last node"),
    "logging-severity": Option(
        lambda text: _SEVERITIES[_parse_choice(text, _SEVERITIES)],
        None,
        f"Sets the level of the `neonlite` logger, for the whole process: {', '.join(_SEVERITIES)}.",
        "as Python's logging is set up",
    ),
    "serialize-to-dot": Option(
        _parse_path, None, "Writes the optimized layers to this file, for Graphviz. It never replaces a model.", "none"
    ),
    "enable-internal-profiling": Option(
        parse_flag, False, "Times each layer, and prints a line of JSON for each partition when its interpreter ends."
    ),
    "internal-profiling-detail": Option(
        lambda text: int(_parse_choice(text, ("0", "1", "2"))),
        1,
        "The fields in that line for each layer: 0, times; 1, times and shapes; 2, shapes.",
    ),
    "debug-data": Option(parse_flag, False, "Prints every node's output as a line of JSON, at each invoke."),
    "memory-import": Option(parse_flag, True, "Always on: kernels read and write the host's tensors in place."),
    "infer-output-shape": Option(parse_flag, True, "Always on: shapes are inferred, whatever the model file declares."),
    "allow-expanded-dims": Option(parse_flag, True, "Always on, for the same reason."),
}

PATH_OPTIONS = [name for name, option in OPTIONS.items() if option.parse is _parse_path]


class NodeSelection(NamedTuple):
    """Which of the supported nodes to claim, and which of their results to store."""

    node_indices: range
    max_partitions: int
    min_nodes: int
    preserved_tensors: tuple[str, ...]
    prints_data: bool
    takes_all_supported: bool
    """Whether to claim even the nodes that the host would run faster."""
    adopts_nodes: bool = True
    """Whether a partition also runs the unsupported nodes that are hazards if an output aliases an input."""
    has_caller_buffers: bool = False
    """Whether the outputs are in buffers that the host has from its caller, as in a `CompiledModel`."""


class Options(NamedTuple):
    """The parsed options of a delegate."""

    settings: Settings
    selection: NodeSelection
    threads: int | None
    """None means the interpreter's `num_threads`."""
    allows_fallback: bool
    waits_for_compile: bool
    dot_path: Path | None
    profiling_detail: int | None
    """None if profiling is off."""
    tuning: Tuning | None
    workload_backends: tuple[Backend, ...]
    """The registered backends that precede the first CPU backend, in order of preference."""
    has_cpu_backend: bool
    """Whether a CPU backend takes the supported nodes that none of `workload_backends` takes."""
    follows_model_precision: bool
    """Whether a model can turn on float16 arithmetic: the target has it, and `reduce-fp32-to-fp16` is not set."""

    def adapt_to_model(self, subgraph: Subgraph) -> Options:
        """Return these options with float16 arithmetic turned on if the model of `subgraph` asks for that."""
        if self.follows_model_precision:
            from .host.precision import apply_model_precision  # A target without float16 does not import it.

            return self._replace(settings=apply_model_precision(self.settings, subgraph))
        return self

    def disable_adoption(self, takes_all_supported: bool = False) -> Options:
        """Return these options for a caller that needs a program for the whole of every partition."""
        takes_all = takes_all_supported or self.selection.takes_all_supported
        return self._replace(selection=self.selection._replace(adopts_nodes=False, takes_all_supported=takes_all))


def parse_options(option_values: Mapping[str, object], allow_cross_compile: bool = False) -> Options:
    """Parse `option_values`, and configure logging as they specify.

    Keys may use `-` or `_`, and a value of None selects the default. The target must run on this CPU, unless
    `allow_cross_compile` is set.
    """
    explicit_values, ignored_names = _parse_values(option_values)
    values: dict[str, Any] = {name: option.default for name, option in OPTIONS.items()}
    values.update({"cache-dir": get_default_cache_directory(), **explicit_values})
    if values["logging-severity"]:
        _configure_logging(values["logging-severity"])
    for name in ignored_names:
        log.warning("option '%s' has no effect in NeonLite", name)

    workload_backends, cpu_backend = _resolve_backends(values["backends"])
    settings = _build_settings(values, cpu_backend or CpuAcc(), allow_cross_compile)
    thread_count = 0 if "backends" in explicit_values else None
    tuning = None
    if values["tuning"]:
        from .tuning import read_tuning  # A warm start without a tuning file does not import json.

        tuning = read_tuning(values["tuning"])
        settings = tuning.apply_to(settings)
        thread_count = tuning.threads or thread_count
    thread_count = explicit_values.get("number-of-threads", thread_count)
    allows_fallback = not values["disable-tflite-runtime-fallback"]
    selection = NodeSelection(
        node_indices=range(values["first-delegate-node-index"], values["last-delegate-node-index"] + 1),
        max_partitions=values["max-delegated-partitions"],
        min_nodes=values["min-nodes-per-partition"],
        preserved_tensors=values["keep-tensors"],
        prints_data=values["debug-data"],
        takes_all_supported=not allows_fallback,
    )
    return Options(
        settings=settings,
        selection=selection,
        threads=count_usable_cores() if thread_count == 0 else thread_count,
        allows_fallback=allows_fallback,
        waits_for_compile=values["wait-for-compile"] or not allows_fallback,
        dot_path=values["serialize-to-dot"],
        profiling_detail=values["internal-profiling-detail"] if values["enable-internal-profiling"] else None,
        tuning=tuning,
        workload_backends=workload_backends,
        has_cpu_backend=cpu_backend is not None,
        follows_model_precision=values["reduce-fp32-to-fp16"] is None and settings.target.has_half_arithmetic,
    )


def _parse_values(option_values: Mapping[str, object]) -> tuple[dict[str, Any], list[str]]:
    """Return the parsed `option_values` by canonical name, and the names of those that have no effect."""
    parsed_values = {}
    ignored_names = []
    for key, value in option_values.items():
        name = str(key).replace("_", "-").lower()
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if name in IGNORED_OPTIONS or name.startswith("gpu-"):
            ignored_names.append(name)
        elif name not in OPTIONS:
            raise ValueError(f"unknown option '{key}'; {_suggest_name(name, (*OPTIONS, *IGNORED_OPTIONS))}")
        elif value is not None:
            try:
                parsed_values[name] = OPTIONS[name].parse(text)
            except ValueError as error:
                raise ValueError(f"option '{name}' cannot be '{text}': {error}") from None
    return parsed_values, ignored_names


def _resolve_backends(names: Iterable[str]) -> tuple[tuple[Backend, ...], CpuAcc | None]:
    """Return the backends in `names` that precede the first built-in one, and that one, which supports every node."""
    preceding: list[Backend] = []
    for name in names:
        backend = REGISTRY.backends.get(name)
        if isinstance(backend, CpuAcc) and name in (CpuAcc.name, CpuRef.name):
            return tuple(preceding), backend
        if backend:
            preceding.append(backend)
        else:
            log.warning("NeonLite has no %s backend, and tries the next one", name)
    return tuple(preceding), None


def _build_settings(values: Mapping[str, Any], backend: CpuAcc, allow_cross_compile: bool) -> Settings:
    """Return the compiler settings that the option `values` give for the CPU `backend`."""
    requested = Settings(
        find_target(values["target"], allow_cross_compile=allow_cross_compile),
        values["cache-dir"],
        fast_math=values["enable-fast-math"],
        overrides=values["schedule"],
    )
    settings = backend.adjust_settings(requested)
    if not values["reduce-fp32-to-fp16"]:
        return settings
    if not settings.target.has_half_arithmetic:
        log.warning("target %s has no float16 arithmetic, so reduce-fp32-to-fp16 runs float32", settings.target.name)
        return settings
    return replace(settings, half_precision=True)


def _configure_logging(level: int) -> None:
    log.setLevel(level)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("NeonLite %(levelname)s: %(message)s"))
        log.addHandler(handler)
