"""Compares an exported library with the JIT delegate and the stock interpreter, natively and on one thread.

uv run benchmarks/exported.py MODEL...

A cold start is timed in a new process, from opening the model to the end of one invoke, with the host already imported.
Peak memory is that of a C program that links only the library.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate

C_PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
int main(void) {
    neonlite_instance *model;
    neonlite_signature signature;
    neonlite_tensor tensor;
    neonlite_buffer buffers[2][256];
    char line[256];
    if (neonlite_model_create(&model) || neonlite_model_signature(model, 0, &signature)) return 1;
    for (int is_output = 0; is_output < 2; is_output++)
        for (int i = 0; i < (is_output ? signature.output_count : signature.input_count); i++) {
            if ((is_output ? neonlite_model_output : neonlite_model_input)(model, 0, i, &tensor)) return 1;
            buffers[is_output][i] = (neonlite_buffer){memset(malloc(tensor.bytes), 0, tensor.bytes), tensor.bytes};
        }
    if (neonlite_model_run(model, 0, buffers[0], signature.input_count, buffers[1], signature.output_count, 1))
        return 1;
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (!strncmp(line, "VmHWM:", 6)) fputs(line + 6, stdout);
}
"""


def load_and_invoke(model_path, delegates):
    """Return an interpreter with `delegates` that has run once, on inputs of zeros."""
    interpreter = Interpreter(model_path, experimental_delegates=delegates, num_threads=1)
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], np.zeros(detail["shape"], detail["dtype"]))
    interpreter.invoke()
    return interpreter


def print_cold_start_seconds(model_path, *library_paths):
    start_time = time.perf_counter()
    # The reference keeps the interpreter's destruction out of the measurement.
    _interpreter = load_and_invoke(model_path, [load_delegate(path) for path in library_paths])
    print(time.perf_counter() - start_time)


def measure_cold_start_seconds(model_path, *library_paths):
    command = [sys.executable, __file__, "--cold-start", model_path, *library_paths]
    return min(float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(5))


def measure_invoke_seconds(interpreter):
    return min(timeit.repeat(interpreter.invoke, number=1, repeat=3))


def measure_model(model_path, directory):
    """Export the model into `directory`, and return its table row."""
    import neonlite  # The processes that measure a cold start must not import it.

    library_path = str(directory / "model.so")
    export_command = [Path(sys.executable).with_name("neonlite"), "export", model_path, "--name=model"]
    subprocess.run([*export_command, "-o", library_path], check=True, capture_output=True)
    program_path = directory / "program"
    compile_command = ["cc", f"-I{directory}", "-xc", "-", "-xnone", library_path, "-Wl,-rpath,$ORIGIN"]
    subprocess.run([*compile_command, "-o", program_path], input=C_PROGRAM, text=True, check=True)

    jit_interpreter = load_and_invoke(model_path, [neonlite.Delegate()])
    exported_interpreter = load_and_invoke(model_path, [load_delegate(library_path)])
    ratios = []
    deadline = time.time() + 2
    while time.time() < deadline:
        jit_seconds = measure_invoke_seconds(jit_interpreter)
        ratios.append(measure_invoke_seconds(exported_interpreter) / jit_seconds)
    cold_start_speedup = measure_cold_start_seconds(model_path) / measure_cold_start_seconds(model_path, library_path)
    return {
        "model": Path(model_path).stem,
        "invoke, exported / JIT": statistics.median(ratios),
        "cold start, stock / exported": cold_start_speedup,
        "peak MB": int(subprocess.check_output([program_path]).split()[0]) / 1000,
    }


def main(model_paths):
    from tabulate import tabulate

    rows = []
    with tempfile.TemporaryDirectory() as root:
        for model_path in model_paths:
            # Each library needs a path of its own, or dlopen could return an earlier model's.
            rows.append(measure_model(model_path, Path(tempfile.mkdtemp(dir=root))))
    columns = {name: [row[name] for row in rows] for name in rows[0] if name != "model"}
    for summarize in (statistics.median, statistics.geometric_mean, min, max):
        rows.append({"model": summarize.__name__} | {name: summarize(values) for name, values in columns.items()})
    print(tabulate(rows, "keys", floatfmt=".3f"))


if __name__ == "__main__":
    if sys.argv[1] == "--cold-start":
        print_cold_start_seconds(*sys.argv[2:])
    else:
        main(sys.argv[1:])
