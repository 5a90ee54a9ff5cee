"""Counts the instructions of a warm invoke on an emulated 32-bit Pi, for stock tflite-runtime and an exported library.

    .ci/emulate setup && uv run benchmarks/armv7.py MODEL...

The results are instruction counts in millions (M), not times. The error is the RMS difference from LiteRT's reference
kernels, divided by the reference output's standard deviation, and maximized over the outputs.

This file also runs inside the emulator, which has only numpy and tflite-runtime, so functions import the rest.
"""

import ctypes
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
# At each getpid(MARKER), instructions.c prints the number of instructions since the previous one.
ARM_GETPID = 20
MARKER = 0x4E454F4E


def set_inputs(interpreter, inputs):
    for detail, values in zip(interpreter.get_input_details(), inputs):
        interpreter.set_tensor(detail["index"], values)


def run_first_inference(interpreter, inputs):
    """Return the outputs of the first invoke. Those of later invokes differ if the model is stateful."""
    interpreter.allocate_tensors()
    set_inputs(interpreter, inputs)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def run_in_emulator(model_path, directory, mode):
    """Save the first inference's outputs in `directory`, and run a second inference between two markers.

    `mode` is "stock", "delegate" or "standalone".
    """
    from support.c_interface import LibraryInstance
    from tflite_runtime.interpreter import Interpreter, load_delegate

    emit_marker = functools.partial(ctypes.CDLL(None).syscall, ARM_GETPID, MARKER)
    inputs = list(np.load(Path(directory, "inputs.npz")).values())
    library_path = f"{directory}/model.so"
    if mode == "standalone":
        instance = LibraryInstance(library_path)
        outputs = instance.run(inputs)
        invoke = functools.partial(instance.run, inputs)
    else:
        delegates = []
        if mode == "delegate":
            delegates.append(load_delegate(library_path, {"disable-tflite-runtime-fallback": "true"}))
        interpreter = Interpreter(model_path, experimental_delegates=delegates, num_threads=1)
        outputs = run_first_inference(interpreter, inputs)
        set_inputs(interpreter, inputs)
        invoke = interpreter.invoke
    emit_marker()
    invoke()
    emit_marker()
    np.savez(Path(directory, "outputs.npz"), *outputs)


def compute_relative_error(actual_outputs, expected_outputs):
    return max(
        np.sqrt(np.mean((1.0 * actual - expected) ** 2)) / (np.std(expected) or 1)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True)
    )


def measure_model(model_path, plugin_path):
    """Return the table row of one model. `plugin_path` is the QEMU plugin that counts instructions."""
    from neonlite.cli.inputs import generate_random_inputs
    from neonlite.cli.model import Model

    model = Model(Path(model_path))
    inputs = list(generate_random_inputs(model).values())
    try:
        expected = run_first_inference(model.create_reference_session().interpreter, inputs)
    except RuntimeError:  # An operator has no reference kernel.
        expected = run_first_inference(model.create_stock_session().interpreter, inputs)

    row = {"model": Path(model_path).stem}
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "inputs.npz"), *inputs)
        export_command = [Path(sys.executable).with_name("neonlite"), "export", model_path, "--target", "pi4-32"]
        subprocess.run([*export_command, "-o", Path(directory, "model.so")], check=True, capture_output=True)

        def add_measurement(label, mode):
            command = [ROOT / ".ci/emulate", "cortex-a7", __file__, "--emulated", model_path, directory, mode]
            environment = {**os.environ, "QEMU_PLUGIN": plugin_path, "PYTHONPATH": str(ROOT / "tests")}
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            if result.returncode == 0:
                row[f"{label} M"] = int(result.stdout.split()[-1]) / 1e6
                outputs = np.load(Path(directory, "outputs.npz")).values()
                row[f"{label} error"] = compute_relative_error(outputs, expected)
            return result

        # A model that tflite-runtime cannot run is measured through the C interface.
        has_baseline = add_measurement("stock", "stock").returncode == 0
        result = add_measurement("NeonLite", "delegate" if has_baseline else "standalone")
        assert result.returncode == 0, result.stderr

    native_outputs = run_first_inference(model.create_delegated_session({}).interpreter, inputs)
    row["native NeonLite error"] = compute_relative_error(native_outputs, expected)
    if has_baseline:
        row["ratio"] = row["stock M"] / row["NeonLite M"]
    print(*(value if isinstance(value, str) else f"{value:.3g}" for value in row.values()), file=sys.stderr)
    return row


def main(model_paths):
    from tabulate import tabulate

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as executor:
        plugin_path = f"{directory}/instructions.so"
        plugin_source = Path(__file__).with_name("instructions.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", plugin_path, plugin_source], check=True)
        rows = list(executor.map(lambda model_path: measure_model(model_path, plugin_path), model_paths))
    print(tabulate(sorted(rows, key=lambda row: row.get("ratio", 0)), "keys", floatfmt=".3g"))
    ratios = [row["ratio"] for row in rows if "ratio" in row]
    averages = f"median {statistics.median(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}"
    print(f"Instruction count, stock / NeonLite: {averages}, worst {min(ratios):.2f}.")
    print(f"Stock tflite-runtime cannot run {len(rows) - len(ratios)} models.")


if __name__ == "__main__":
    if sys.argv[1] == "--emulated":
        run_in_emulator(*sys.argv[2:])
    else:
        main(sys.argv[1:])
