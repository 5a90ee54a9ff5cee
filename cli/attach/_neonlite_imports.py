"""Resolves NeonLite's imports in a program whose own modules may shadow the standard library or a dependency."""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec, PathFinder
    from types import FrameType, ModuleType
    from typing import Any
else:
    from _frozen_importlib_external import PathFinder

_LIBRARY_PACKAGE = "_neonlite_libraries"
_ATTACHER_FRAME = ("_neonlite_attacher", "_import_package")
"""The module and the function in which `Attacher` imports NeonLite."""


def find_spec(name: str, path: Any = None, skipped_finder: object = None) -> ModuleSpec | None:
    """Find the module `name` with the finders in `sys.meta_path`, except for `skipped_finder` and NeonLite's own."""
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and finder is not skipped_finder and not is_host_finder(finder):
            spec = finder.find_spec(name, path)
            if spec:
                return spec
    return None


def find_package(name: str) -> ModuleSpec | None:
    """Find a regular package `name` anywhere on the search path, even behind a module that shadows it."""
    specs = [PathFinder.find_spec(name, [directory]) for directory in sys.path]
    specs.append(find_spec(name, skipped_finder=PathFinder))
    return next((spec for spec in specs if spec and spec.has_location and spec.submodule_search_locations), None)


def is_host_finder(finder: object) -> bool:
    """Return whether `finder` is the import hook of any installation of NeonLite."""
    return type(finder).__name__ == "_HostFinder"


class ImportRedirector:
    """Where a program's module shadows a library, gives the library to NeonLite and the module to the program.

    The library is loaded as a submodule of `_LIBRARY_PACKAGE`, whose path is the libraries' directories. In such a
    program, and no other, `__import__` is replaced, since NeonLite and its dependencies import long after attaching.
    """

    def __init__(self) -> None:
        self._original_import = builtins.__import__
        self._program_names: set[str] = set()
        """The program's top-level modules that shadow nothing."""
        self._shadowed_names: set[str] = set()

    def find_shadowed_libraries(self) -> None:
        """Classify the program's modules, and install the redirection if any of them shadows a library."""
        standard_directories = list(filter(_is_standard_library, sys.path))
        library_directories = list(standard_directories)
        names = {name.partition(".")[0] for name in (*sys.modules, *_list_program_modules())}
        for name in names - {"", "neonlite", "sitecustomize"}:
            if name.startswith("_neonlite"):
                continue
            spec = getattr(sys.modules.get(name), "__spec__", None) or find_spec(name)
            if not spec or not getattr(spec, "has_location", False) or _is_library(str(spec.origin)):
                continue
            # A package of the program's that has a dependency's name is assumed to be a copy of that dependency.
            dependency = None if spec.submodule_search_locations else find_package(name)
            if dependency:
                library_directories.append(os.path.dirname(os.path.dirname(str(dependency.origin))))
            if dependency or PathFinder.find_spec(name, standard_directories):
                self._shadowed_names.add(name)
            else:
                self._program_names.add(name)
        if self._shadowed_names:
            sys.modules.setdefault(_LIBRARY_PACKAGE, type(sys)(_LIBRARY_PACKAGE)).__path__ = library_directories
            builtins.__import__ = self._import_module

    def _import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top_name = name.partition(".")[0]
        # `inspect.currentframe` is the public form of `sys._getframe`, but the program may shadow `inspect`.
        if level or top_name not in self._shadowed_names or not self._is_called_by_neonlite(sys._getframe().f_back):
            return self._original_import(name, globals, locals, fromlist, level)
        module = self._original_import(f"{_LIBRARY_PACKAGE}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{_LIBRARY_PACKAGE}.{top_name}"]

    def _is_called_by_neonlite(self, frame: FrameType | None) -> bool:
        """Return whether, going outwards from `frame`, NeonLite's code comes before the program's."""
        while frame:
            top_name = str(frame.f_globals.get("__name__")).partition(".")[0]
            if top_name in ("neonlite", _LIBRARY_PACKAGE) or (top_name, frame.f_code.co_name) == _ATTACHER_FRAME:
                return True
            if top_name == "__main__" or top_name in self._program_names or top_name in self._shadowed_names:
                return False
            frame = frame.f_back
        return False


def _is_library(path: str) -> bool:
    return "-packages/" in f"{path}/" or _is_standard_library(path)


def _is_standard_library(path: str) -> bool:
    return f"{path}/".startswith(os.path.dirname(os.__file__) + "/") and "-packages/" not in f"{path}/"


def _list_program_modules() -> list[str]:
    """Return the names of the possible modules and packages in the entries of `sys.path` that are not libraries."""
    names = []
    for entry in sys.path:
        directory = entry or os.curdir
        if not _is_library(entry) and os.path.isdir(directory) and os.access(directory, os.R_OK):
            names += [name for name in os.listdir(directory) if name.endswith(".py") or "." not in name]
    return names
