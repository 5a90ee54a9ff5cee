"""The public call that makes LiteRT-LM's engines run on NeonLite."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from ...runtime.process.signal_safety import acquire_lock
from ..delegate import Delegate
from ..host.litert_lm_classes import EngineLoader, EngineRequest, patch_engine_classes
from ..options import parse_options
from ..report import Report
from .engine_delegates import EngineDelegates
from .releases import describe_unsupported_release

log = logging.getLogger("neonlite")


class EngineRouter:
    """Passes each request for an engine to the program's latest attachment, or else to `neonlite exec`."""

    def __init__(self) -> None:
        self.attachments: list[LiteRtLmAttachment] = []
        self.injected_loader: EngineLoader | None = None
        self._is_patched = False
        self._lock = threading.RLock()
        """Engines are created one at a time, because the library has one accelerator slot for all of them."""

    def patch_once(self, module: Any) -> None:
        """Make the classes of `module`, which is `litert_lm`, create their engines through this router."""
        with acquire_lock(self._lock):
            if not self._is_patched:
                patch_engine_classes(module, self._load_engine)
                self._is_patched = True

    def _load_engine(self, request: EngineRequest) -> Any:
        with acquire_lock(self._lock):
            create: Callable[[], Any] = request.create_unmodified
            if self.attachments:
                attachment = self.attachments[-1]
                create = lambda: attachment._load_engine(request)  # noqa: E731
            if not self.injected_loader:
                return create()
            skip_conditions = {
                "the program attaches NeonLite itself": bool(self.attachments),
                **request.skip_conditions,
            }
            return self.injected_loader(request._replace(skip_conditions=skip_conditions, create_unmodified=create))


ENGINE_ROUTER = EngineRouter()


class LiteRtLmAttachment:
    """The result of `attach_litert_lm`. As a context manager, it detaches at the end of the block."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._raw_options = options
        self._options = parse_options(options)
        self._engine: EngineDelegates[Delegate] | None = None

    def report(self) -> Report:
        """Return where each node runs now, and why, for the last engine. It has no nodes if that was left alone."""
        return self._engine.report() if self._engine else Report(())

    def detach(self) -> None:
        """Leave later engines alone. Existing ones keep running on NeonLite."""
        if self in ENGINE_ROUTER.attachments:
            ENGINE_ROUTER.attachments.remove(self)

    def __enter__(self) -> LiteRtLmAttachment:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.detach()

    def _load_engine(self, request: EngineRequest) -> Any:
        self._engine = None
        for reason, applies in request.skip_conditions.items():
            if applies:
                log.info("left %s alone, since %s", request.model_name, reason)
                return request.create_unmodified()
        if reason := describe_unsupported_release(self._options.settings.cache_directory):
            if not self._options.allows_fallback:
                raise RuntimeError(f"{reason}, and fallback is off")
            log.warning("left %s alone, since %s", request.model_name, reason)
            return request.create_unmodified()
        options = self._raw_options
        self._engine = engine = EngineDelegates(lambda: Delegate(options), request.thread_count)
        return engine.create_engine(request)


def attach_litert_lm(options: Mapping[str, object] | None = None, /, **more_options: object) -> LiteRtLmAttachment:
    """Make each later `litert_lm.Engine` with the CPU backend run on NeonLite. `options` are those of `Delegate`.

    An engine uses its backend's `thread_count`, unless `options` give a number of threads. One that asks for a GPU, an
    NPU or YNNPACK is left alone. So is any engine of an unknown release that fails a self-check, with a warning.
    """
    attachment = LiteRtLmAttachment({**(options or {}), **more_options})
    ENGINE_ROUTER.patch_once(import_module("litert_lm"))
    ENGINE_ROUTER.attachments.append(attachment)
    return attachment
