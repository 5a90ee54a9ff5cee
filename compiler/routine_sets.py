"""Native functions that do not depend on the model. They are built with the package, and are never unloaded."""

from __future__ import annotations

from pathlib import Path

from ..graph.tensor import Array
from ..kernels.targets import Target, find_target
from ..runtime.memory import copy_to_executable_memory
from ..runtime.process.libc import PREBUILT_DIRECTORY, make_immortal
from ..runtime.program import DriverAddresses, Program, load_program, store_program


class RoutineSet:
    """The routines in the tuple `NATIVE_FUNCTIONS` of `module`, which is imported only if they must be compiled.

    The symbol of each routine is `prefix`, a dot, and one of `names`.
    """

    def __init__(self, module: str, prefix: str, names: tuple[str, ...]) -> None:
        self.module = module
        self.names = names
        self.symbols = [f"{prefix}.{name}" for name in names]
        self._loaded: list[tuple[Array, dict[str, int]]] = make_immortal([])
        """The executable code and its addresses. If threads race to load it, all use the first entry."""

    def load_addresses(self, cache_directory: Path | None) -> dict[str, int]:
        """Load the routines into this process if necessary, and return their addresses by name."""
        if not self._loaded:
            program = self.get_program(find_target(), cache_directory)
            code = copy_to_executable_memory(program.code)
            addresses = {name: code.ctypes.data + int(offset) for name, offset in zip(self.names, program.table)}
            self._loaded.append((code, addresses))
        return self._loaded[0][1]

    def get_cache_name(self, target: Target) -> str:
        return f"{self.module} {target.machine}"

    def get_program(self, target: Target, cache_directory: Path | None) -> Program:
        """Return the code for every CPU of the architecture of `target`. Its table holds each routine's offset."""
        name = self.get_cache_name(target)
        program = load_program(PREBUILT_DIRECTORY, name, is_trusted=True) or load_program(cache_directory, name)
        if program:
            return program
        # This import stays out of a warm start. Only a frozen program, or a checkout that has been edited since it was
        # installed, lacks the prebuilt code.
        from .cpu.codegen.routines import compile_routines

        return store_program(cache_directory, name, compile_routines(self.module, self.symbols, target))


DRIVER_ROUTINES = RoutineSet("neonlite.runtime.driver", "driver", DriverAddresses._fields)


def load_driver(cache_directory: Path | None) -> DriverAddresses:
    """Load the driver into this process if necessary. `cache_directory` is used only if it must be compiled."""
    return DriverAddresses(**DRIVER_ROUTINES.load_addresses(cache_directory))
