"""A TensorFlow Lite / LiteRT delegate that compiles each model for the CPU it runs on, and the runtime behind it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .delegate.delegate import Delegate
from .delegate.plugin import accelerator_folder, library_path
from .delegate.report import NodeReport, Report
from .graph.tensor import Quantization
from .runtime.memory import MemoryPool

if TYPE_CHECKING:
    from . import layers
    from .compiler.backend import Backend
    from .compiler.backend_registry import backends, register_backend
    from .compiler.nodes import Hints
    from .delegate.environments import Environment, environment
    from .delegate.litert_lm.attachment import LiteRtLmAttachment, attach_litert_lm
    from .delegate.zero_copy.external_buffers import import_memory
    from .media.frames import FrameInput
    from .media.pixels import FrameMapping
    from .network.graph import Graph, Output, is_layer_supported
    from .network.memory_group import MemoryGroup
    from .network.network import Network
    from .runtime.buffers import MemoryImportError, Source
    from .runtime.handles import TensorHandle

__all__ = [
    "Backend",
    "Delegate",
    "Environment",
    "FrameInput",
    "FrameMapping",
    "Graph",
    "Hints",
    "LiteRtLmAttachment",
    "MemoryGroup",
    "MemoryImportError",
    "MemoryPool",
    "Network",
    "NodeReport",
    "Output",
    "Quantization",
    "Report",
    "Source",
    "TensorHandle",
    "accelerator_folder",
    "attach_litert_lm",
    "backends",
    "environment",
    "import_memory",
    "is_layer_supported",
    "layers",
    "library_path",
    "register_backend",
]

_LAZY_NAMES = {
    "delegate.environments": ("Environment", "environment"),
    "delegate.litert_lm.attachment": ("LiteRtLmAttachment", "attach_litert_lm"),
    "delegate.zero_copy.external_buffers": ("import_memory",),
    "media.frames": ("FrameInput",),
    "media.pixels": ("FrameMapping",),
    "compiler.backend": ("Backend",),
    "compiler.backend_registry": ("backends", "register_backend"),
    "network.graph": ("Graph", "Output", "is_layer_supported"),
    "network.memory_group": ("MemoryGroup",),
    "compiler.nodes": ("Hints",),
    "network.network": ("Network",),
    "runtime.buffers": ("MemoryImportError", "Source"),
    "runtime.handles": ("TensorHandle",),
}
"""The public names that are imported on first use, by module. Importing them would dominate a warm start."""


def _import_attribute(name: str) -> Any:
    """Import and return the public attribute `name`."""
    if name == "layers":
        return import_module(f"{__name__}.layers")
    for module, names in _LAZY_NAMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"{__name__}.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker would take any name to exist.
    __getattr__ = _import_attribute
