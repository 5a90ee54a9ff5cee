"""The delegates that `neonlite exec` injects into an unmodified program's engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..host.litert_lm_classes import EngineRequest
from ..injected_delegate import InjectedDelegate, describe_rejection
from ..options import parse_options
from .engine_delegates import EngineDelegates
from .releases import describe_unsupported_release


class InjectedEngine(EngineDelegates[InjectedDelegate]):
    """It has the members of `InjectedDelegate` that `exec` reports a model with."""

    def __init__(self, options: Mapping[str, object], thread_count: int | None) -> None:
        super().__init__(lambda: InjectedDelegate(options, recovers_intermediates=False), thread_count)
        self._options = parse_options(options)

    @property
    def load_failure(self) -> str:
        """The first internal error during the load, if any."""
        return next((delegate.load_failure for delegate in self.delegates if delegate.load_failure), "")

    def create_engine(self, request: EngineRequest) -> Any:
        if reason := describe_unsupported_release(self._options.settings.cache_directory):
            raise RuntimeError(reason)
        return super().create_engine(request)

    def finish_load(self) -> None:
        """Raise `RuntimeError` if the engine has applied no delegate, or a failure has left a model without nodes."""
        if not self.delegates:
            raise RuntimeError("the engine has not applied the delegate")
        for delegate in self.delegates:
            delegate.finish_load()

    def get_rejection_reason(self) -> str:
        """Return why no node is claimed, or an empty string if any is."""
        return describe_rejection(self.report())

    def format_summary(self) -> str:
        """Return one line with the numbers of claimed nodes and of threads."""
        nodes = self.report().nodes
        claimed_count = sum(node.partition is not None for node in nodes)
        thread_count = self._options.threads or self.thread_count
        return (
            f"{claimed_count} of {len(nodes)} nodes, on {thread_count} {'thread' if thread_count == 1 else 'threads'}"
        )
