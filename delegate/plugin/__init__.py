"""The external delegate library, through which any program can load NeonLite by a path."""

from __future__ import annotations

import platform
from pathlib import Path

from ...kernels.targets import PYTHON_BASELINES, find_target


def library_path() -> str:
    """Return the path to pass to `load_delegate`, or to any other loader of TensorFlow Lite's external delegates."""
    return str(_find_library_paths()[0])


def accelerator_folder() -> str:
    """Return the runtime library directory that a LiteRT environment needs for `CompiledModel` to load NeonLite."""
    return str(get_accelerator_path().parent)


def get_accelerator_path() -> Path:
    """Return the path of the library that exports the accelerator's definition."""
    return _find_library_paths()[1]


def write_libraries(directory: Path) -> None:
    """Write the library for every architecture to `directory`, so that one wheel serves them all."""
    from .shim import build_plugin_library  # This keeps the code generator out of a warm start.

    for target in PYTHON_BASELINES:
        library = build_plugin_library(target)
        # To read a model, LiteRT creates a second environment, which asks for the accelerator by its SONAME. Its next
        # choice would be its own WebGPU accelerator, whose loading ends the process on an Armv8.0 core.
        for path in _get_library_paths(directory, target.machine):
            path.parent.mkdir(exist_ok=True)
            library.write(path)


def _find_library_paths() -> tuple[Path, Path]:
    """Return the paths of this machine's delegate library and accelerator library, and write them if necessary."""
    find_target()  # It raises an error that describes an unsupported platform.
    directory = Path(__file__).parent
    paths = _get_library_paths(directory, platform.machine())
    if not all(map(Path.exists, paths)):  # The checkout has been cleaned since it was installed.
        write_libraries(directory)
    return paths


def _get_library_paths(directory: Path, machine: str) -> tuple[Path, Path]:
    # LiteRT loads only accelerators with a few fixed names, and only a GPU accelerator takes precedence over XNNPACK.
    accelerator_path = directory / f"accelerator-{machine}" / "libLiteRtGpuAccelerator.so"
    return directory / f"libneonlite-{machine}.so", accelerator_path
