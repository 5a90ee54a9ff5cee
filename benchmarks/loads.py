"""Times loading models in new processes, from the import to allocated tensors: with a cold and a warm cache.

uv run benchmarks/loads.py MODEL... [--beside PYTHON]

`--beside` is the Python executable of a baseline installation. The two are timed alternately.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tabulate import tabulate

LOAD_SCRIPT = """
import sys, time
from ai_edge_litert.interpreter import Interpreter
start = time.perf_counter()
import neonlite
interpreter = Interpreter(sys.argv[1], experimental_delegates=[neonlite.Delegate()])
interpreter.allocate_tensors()
print(time.perf_counter() - start)
"""


def measure_load_seconds(python, model_path):
    """Return the load time with an empty cache, and the median of three later loads."""
    with tempfile.TemporaryDirectory() as cache_directory:
        command = [python, "-c", LOAD_SCRIPT, model_path]
        environment = {**os.environ, "NEONLITE_CACHE_DIR": cache_directory}
        results = [subprocess.run(command, env=environment, capture_output=True, check=True, cwd="/") for _ in range(4)]
    cold_seconds, *warm_seconds = (float(result.stdout) for result in results)
    return cold_seconds, median(warm_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=lambda text: Path(text).absolute())
    parser.add_argument("--beside")
    arguments = parser.parse_args()
    rows = []
    for model_path in arguments.models:
        load_times = measure_load_seconds(sys.executable, model_path)
        speedups = []
        if arguments.beside:
            baseline_times = measure_load_seconds(arguments.beside, model_path)
            speedups = [baseline / seconds for baseline, seconds in zip(baseline_times, load_times)]
        rows.append((model_path.stem, *load_times, *speedups))
    _, *columns = zip(*rows)
    time_columns, speedup_columns = columns[:2], columns[2:]
    rows.append(("median", *map(median, columns)))
    rows.append(("worst", *map(max, time_columns), *map(min, speedup_columns)))
    print(tabulate(rows, ["model", "cold s", "warm s", "cold speedup", "warm speedup"][: len(rows[0])], floatfmt=".3f"))


if __name__ == "__main__":
    main()
