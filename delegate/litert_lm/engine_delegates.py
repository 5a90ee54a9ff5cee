"""Creates a delegate for each model of one LiteRT-LM engine."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ...runtime.process.resource_limits import count_usable_cores
from ..delegate import Delegate
from ..host.litert_lm_classes import EngineRequest
from ..host.litert_lm_slot import replace_accelerator
from ..plugin import get_accelerator_path
from ..plugin.delegate_factory import PLUGIN_DELEGATES
from ..report import Report, merge_reports

DEFAULT_THREAD_COUNT = 4
"""That of a LiteRT-LM engine whose backend does not specify one."""

DelegateType = TypeVar("DelegateType", bound=Delegate)


class EngineDelegates(Generic[DelegateType]):
    """The delegates of one engine. It compiles some of its models, such as a vision encoder, at their first use."""

    def __init__(self, create_delegate: Callable[[], DelegateType], thread_count: int | None) -> None:
        self._create_delegate = create_delegate
        self.thread_count = thread_count or min(DEFAULT_THREAD_COUNT, count_usable_cores())
        self.delegates: list[DelegateType] = []

    def add_delegate(self) -> DelegateType:
        """Return a new delegate for the model that the engine is compiling."""
        delegate = self._create_delegate()
        delegate._configure_for_engine(self.thread_count)
        self.delegates.append(delegate)
        return delegate

    def create_engine(self, request: EngineRequest) -> Any:
        """Create the engine of `request` with NeonLite as its first accelerator. Callers must hold a lock."""
        library = ctypes.CDLL(os.fspath(get_accelerator_path()))
        definition_address = ctypes.addressof(ctypes.c_char.in_dll(library, "LiteRtAcceleratorImpl"))
        vars(request.owner)["neonlite_delegates"] = self  # The plugin library refers to this object only weakly.
        try:
            PLUGIN_DELEGATES.loading_engine = self
            with replace_accelerator(definition_address):
                return request.create_uncached()
        finally:
            PLUGIN_DELEGATES.loading_engine = None

    def report(self) -> Report:
        """Return where each node runs, for all the models so far."""
        return merge_reports([delegate.report() for delegate in self.delegates])
