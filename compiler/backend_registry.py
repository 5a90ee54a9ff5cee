"""The backends that `Graph.finalize` and the delegate's option `backends` can name."""

from __future__ import annotations

from .backend import Backend
from .cpu.backend import CpuAcc, CpuRef


class BackendRegistry:
    """A set of backends with distinct names, which starts with the built-in ones."""

    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {backend.name: backend for backend in (CpuAcc(), CpuRef())}

    def register(self, backend: Backend) -> None:
        if not backend.name or backend.name in self.backends:
            raise ValueError(f"backend.name must be non-empty and not yet registered, got {backend.name!r}")
        self.backends[backend.name] = backend

    def get(self, name: str) -> Backend:
        if name not in self.backends:
            raise ValueError(f"no backend is named {name!r}; the registered backends are {', '.join(self.backends)}")
        return self.backends[name]


REGISTRY = BackendRegistry()


def register_backend(backend: Backend) -> None:
    """Make `backend` available under its `name`, to the graph API and to delegates that are created afterwards."""
    REGISTRY.register(backend)


def backends() -> dict[str, Backend]:
    """Return the registered backends by name."""
    return dict(REGISTRY.backends)
