"""Runs models on emulated Arm cores. They are compiled and exported natively, and only the library is emulated.

Each core has one long-lived process, emulator_server.py. `.ci/emulate setup` must have been run.
"""

import atexit
import contextlib
import functools
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support.emulator_server import deserialize_arrays, serialize_arrays

TESTS_DIRECTORY = Path(__file__).parents[1]
EMULATE = TESTS_DIRECTORY.parent / ".ci" / "emulate"
ARMV7_CORE = "cortex-a7"
TARGETS_BY_CORE = {
    ARMV7_CORE: "pi4-32",
    "cortex-a53": "pi3",
    "cortex-a72": "pi4",
    "cortex-a76": "pi5",
    "max": "neon-i8mm",
}
EMULATED_CORES = os.environ.get("NEONLITE_TEST_CORES", "").split()
WITH_ARMV7 = ARMV7_CORE in EMULATED_CORES


class EmulationCoverage:
    """Records whether the emulated cores have run everything that the current test has run natively."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.invoked_cores = set()
        self.has_native_only_model = False

    def list_missed_cores(self):
        return [core for core in EMULATED_CORES if self.has_native_only_model or core not in self.invoked_cores]


COVERAGE = EmulationCoverage()


class Emulator:
    """The server process of one core, and a directory for its models and libraries."""

    def __init__(self, core):
        self.core = core
        self._directory = tempfile.TemporaryDirectory()
        self._file_count = 0
        self._process = None

    def create_path(self, suffix):
        """Return a new path each time, since the dynamic loader identifies a library by its path."""
        self._file_count += 1
        return Path(self._directory.name, f"{self._file_count}{suffix}")

    def call(self, method_name, *arguments):
        """Call a method of `emulator_server.LibraryServer`, and return its result or raise its exception."""
        if self._process is None:
            command = [EMULATE, self.core, "-m", "support.emulator_server"]
            self._process = subprocess.Popen(
                command, cwd=TESTS_DIRECTORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            atexit.register(self._process.communicate)
        try:
            pickle.dump((method_name, *arguments), self._process.stdin)
            self._process.stdin.flush()
            result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            self._process = None
            raise AssertionError(f"the emulated process for {self.core} has exited with status {status}") from None
        if isinstance(result, Exception):
            raise result
        return result


@functools.cache
def get_emulator(core):
    return Emulator(core)


class EmulatedInterpreter:
    """An interpreter whose `invoke` runs `model` as an exported library on the emulated `core`.

    `native_interpreter` provides the tensor details. Its `partitions` provide the shapes to compile for.
    """

    reuses_library = False
    """If false, the library is exported again for each new shape."""

    def __init__(self, core, model, native_interpreter, partitions):
        self._emulator = get_emulator(core)
        self._native_interpreter = native_interpreter
        self._partitions = partitions
        self._model_path = self._emulator.create_path(".tflite")
        self._model_path.write_bytes(model)
        self._inputs, self._outputs = {}, {}
        self._exported_signatures = self._library_path = None

    def __getattr__(self, name):
        return getattr(self._native_interpreter, name)

    def set_tensor(self, index, values):
        self._native_interpreter.set_tensor(index, values)
        self._inputs[index] = np.array(values)

    def get_tensor(self, index):
        return self._outputs[index]

    def reset_all_variables(self):
        self._emulator.call("reset_variables", str(self._library_path))

    def invoke(self):
        with contextlib.suppress(RuntimeError):  # The library must raise the error too.
            self._native_interpreter.invoke()
        if not (self._library_path and self.reuses_library):
            self._export_for_current_shapes()
        COVERAGE.invoked_cores.add(self._emulator.core)
        inputs = serialize_arrays(self._inputs[detail["index"]] for detail in self.get_input_details())
        outputs = self._emulator.call("run_model", str(self._library_path), str(self._model_path), inputs)
        output_indices = [detail["index"] for detail in self.get_output_details()]
        self._outputs = dict(zip(output_indices, deserialize_arrays(outputs), strict=True))

    def _export_for_current_shapes(self):
        # Scripts that test a warm start import this module, and must not get the exporter with it.
        from neonlite.delegate.options import parse_options
        from neonlite.export.library import ExportRequest, write_library

        signatures = {
            (0, partition.spec.nodes): [partition.get_input_signature()]
            for partition in self._partitions
            if partition.is_prepared
        }
        if signatures == self._exported_signatures:
            return
        self._exported_signatures = signatures
        self._library_path = self._emulator.create_path(".so")
        options = parse_options({"target": TARGETS_BY_CORE[self._emulator.core]}, allow_cross_compile=True)
        write_library(ExportRequest(self._model_path, self._library_path, "neonlite_model", [options], signatures))
