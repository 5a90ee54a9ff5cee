"""Installs the import hook of `neonlite exec`, which patches each host module. Python runs this module at startup.

Until a model is loaded, the modules in this directory import only modules that are built in or already loaded, since
the program may have a module of its own under any other name. That is why they use the private `_thread` and
`_frozen_importlib*`, and not `threading` and `importlib`; tests/process/test_private_details.py checks those names.
The program's Python may be as old as 3.7.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec, PathFinder
    from importlib.util import module_from_spec
    from types import ModuleType
    from typing import Any

    from . import _neonlite_hooks as hooks
    from ._neonlite_attacher import Attacher
    from ._neonlite_imports import find_spec, is_host_finder
else:
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import PathFinder

    import _neonlite_hooks as hooks
    from _neonlite_attacher import Attacher
    from _neonlite_imports import find_spec, is_host_finder

_PATCHES = {
    **dict.fromkeys(os.environ.get("NEONLITE_EXEC_HOSTS", "").split(), hooks.patch_interpreter),
    "ai_edge_litert.compiled_model": hooks.patch_compiled_model,
    "litert_lm": lambda module, attacher: attacher.attach_to_engines(module),
    "ctypes": hooks.patch_ctypes,
    "mediapipe": hooks.create_unsupported_notice("MediaPipe"),
    "tflite_support.task": hooks.create_unsupported_notice("the Task library"),
}
"""For each module name, the function that is called with that module after its import."""


class _HostFinder:
    """Finds a host module through the other finders, and patches it after it has run.

    Other installations of NeonLite recognize this class by its name.
    """

    def __init__(self) -> None:
        self._attacher = Attacher()
        atexit.register(self._attacher.on_exit)
        for name in _PATCHES.keys() & sys.modules.keys():
            _PATCHES[name](sys.modules[name], self._attacher)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_spec(name, path) if name in _PATCHES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _PATCHES[name](module, self._attacher)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    """Run the system's or the program's own `sitecustomize`. Those of enclosing `exec` commands are skipped."""
    for directory in sys.path:
        spec = PathFinder.find_spec("sitecustomize", [directory])
        if spec and spec.loader and spec.has_location and not _is_from_exec(spec):
            sys.modules["sitecustomize"] = module = module_from_spec(spec)
            spec.loader.exec_module(module)
            return


def _is_from_exec(spec: Any) -> bool:
    return b"class _HostFinder" in spec.loader.get_data(spec.origin)


if __name__ == "sitecustomize":
    if not any(map(is_host_finder, sys.meta_path)):  # Otherwise another installation's hook has run this module.
        sys.meta_path.insert(0, _HostFinder())
    if not hasattr(sys, "_neonlite_has_chained"):  # The shadowed module may in turn run the first one that it finds.
        vars(sys)["_neonlite_has_chained"] = True
        _run_shadowed_sitecustomize()
