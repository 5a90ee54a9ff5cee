"""Attaches to LiteRT's `CompiledModel`, which takes accelerators instead of delegates."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cache
from itertools import count

import ai_edge_litert
from ai_edge_litert import environment as litert

from ..runtime.cache.disk_cache import get_default_cache_directory
from .callbacks import PrepareHandler
from .delegate import Delegate
from .host.verification import KNOWN_RELEASES
from .plugin import accelerator_folder
from .plugin.delegate_factory import PLUGIN_DELEGATES
from .report import Report
from .visitor import SubgraphVisitor


class Environment(litert.Environment):  # type: ignore[misc]
    """A LiteRT environment whose models run on NeonLite."""

    _delegate: Delegate

    def report(self) -> Report:
        """Return where each node runs now, and why, for the last model that was compiled in this environment."""
        return self._delegate.report()


def environment(options: Mapping[str, object] | None = None, /, **more_options: object) -> Environment:
    """Return an environment for `CompiledModel.from_file(path, environment=...)`. `options` are those of `Delegate`.

    Raises `RuntimeError` if the installed LiteRT cannot load NeonLite as an accelerator.
    """
    return create_environment(Delegate(options, **more_options))


def create_environment(delegate: Delegate) -> Environment:
    """Return an environment whose models run on `delegate`."""
    version = ai_edge_litert.__version__
    if ("ai_edge_litert", version) not in KNOWN_RELEASES and not _is_accelerator_applied():
        raise RuntimeError(
            f"ai-edge-litert {version} does not load NeonLite's accelerator, whose struct is that of versions 2.2.0 "
            "to 2.5.1; install one of those, or use an Interpreter with neonlite.Delegate()"
        )
    delegate._configure_as_accelerator()
    result = _create_for_handler(delegate)
    result._delegate = delegate
    return result


@cache
def _is_accelerator_applied() -> bool:
    """Return whether LiteRT applies the accelerator to a one-node model. It silently skips a struct that it rejects."""
    # A warm start on a known release imports neither of these.
    from ai_edge_litert.compiled_model import CompiledModel

    from ..converter.writer import ModelWriter

    visited_contexts: list[object] = []
    probe = SubgraphVisitor(visited_contexts.append, get_default_cache_directory())
    writer = ModelWriter()
    output = writer.add_tensor((1,), "float32")
    writer.add_operator("NEG", [writer.add_input((1,), "float32")], [output])
    writer.add_outputs(output)
    from_buffer = inspect.unwrap(CompiledModel.from_buffer.__func__)  # `neonlite exec` must not report this model.
    from_buffer(CompiledModel, writer.to_bytes(), environment=_create_for_handler(probe))
    return bool(visited_contexts)


def _create_for_handler(handler: PrepareHandler) -> Environment:
    """Return an environment whose accelerator calls `handler`.

    The plugin library can identify an environment only by its runtime directory. So each live environment gets a
    distinct path to the same directory, with a number encoded in a suffix of "/" and "/.".
    """
    directory = accelerator_folder()
    paths = (directory + f"{number:b}".replace("0", "/").replace("1", "/.") for number in count(1))
    runtime_path = next(
        path for path in paths if PLUGIN_DELEGATES.by_runtime_directory.setdefault(path, handler) is handler
    )
    result: Environment = Environment.create(runtime_path=runtime_path)
    return result
