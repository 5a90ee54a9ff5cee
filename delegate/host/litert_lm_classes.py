"""Intercepts the methods of the package `litert_lm` that create a native engine."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_NO_WEIGHT_CACHE = ":nocache"
_BACKEND_PARAMETERS = ("backend", "vision_backend", "audio_backend")


class EngineRequest(NamedTuple):
    """A program's request for an engine."""

    owner: Any
    """The Python object that will own the engine."""
    model_name: str
    thread_count: int | None
    """None means LiteRT-LM's default."""
    skip_conditions: Mapping[str, bool]
    """Maps each reason not to attach to whether it applies."""
    create_unmodified: Callable[[], Any]
    create_uncached: Callable[[], Any]
    """Creates it without XNNPACK's weight cache. That file would lack the weights that a later stock engine needs."""


EngineLoader = Callable[[EngineRequest], Any]


def patch_engine_classes(module: Any, loader: EngineLoader) -> None:
    """Make the classes of `module`, which is `litert_lm`, create their engines through `loader`."""
    for name in ("Engine", "EmbeddingEngine"):
        if hasattr(module, name):
            _patch_constructor(getattr(module, name), loader)
    if hasattr(module, "Benchmark"):
        _patch_benchmark(module.Benchmark, loader)


def _patch_constructor(engine_class: Any, loader: EngineLoader) -> None:
    construct = engine_class.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def construct_through_loader(engine: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            bound = signature.bind(engine, *arguments, **keywords)
        except TypeError:
            bound = None
        if not bound:  # The class raises its own `TypeError`.
            construct(engine, *arguments, **keywords)
            return

        def create_unmodified() -> None:
            if getattr(engine, "_engine_ptr", None):  # It is from a rejected attempt with NeonLite.
                engine.close()
            construct(engine, *arguments, **keywords)

        def create_uncached() -> None:
            bound.arguments["cache_dir"] = _NO_WEIGHT_CACHE
            construct(*bound.args, **bound.kwargs)

        loader(_build_request(engine, {**bound.arguments, **keywords}, create_unmodified, create_uncached))

    engine_class.__init__ = construct_through_loader


def _patch_benchmark(benchmark_class: Any, loader: EngineLoader) -> None:
    run = benchmark_class.run

    @functools.wraps(run)
    def run_through_loader(benchmark: Any) -> Any:
        if getattr(benchmark, "_engine_ptr", None):  # In a `with` block, later runs reuse the first one's engine.
            return run(benchmark)

        def run_uncached() -> Any:
            cache_directory, benchmark.cache_dir = benchmark.cache_dir, _NO_WEIGHT_CACHE
            try:
                return run(benchmark)
            finally:
                benchmark.cache_dir = cache_directory

        return loader(_build_request(benchmark, vars(benchmark), lambda: run(benchmark), run_uncached))

    benchmark_class.run = run_through_loader


def _build_request(
    owner: Any, settings: Mapping[str, Any], create_unmodified: Callable[[], Any], create_uncached: Callable[[], Any]
) -> EngineRequest:
    """Return the request for the `settings` of an engine, which are named as its constructor's parameters."""
    backends = [settings[name] for name in _BACKEND_PARAMETERS if settings.get(name) is not None]
    backend_classes = [backend if isinstance(backend, type) else type(backend) for backend in backends]
    skip_conditions = {
        "the program asks for a GPU or an NPU": any(backend.__name__ != "CPU" for backend in backend_classes),
        "the program asks for YNNPACK": bool(settings.get("enable_ynnpack")),
    }
    model_name = os.path.basename(str(settings.get("model_path")))
    thread_count = getattr(settings.get("backend"), "thread_count", None)
    return EngineRequest(owner, model_name, thread_count, skip_conditions, create_unmodified, create_uncached)
