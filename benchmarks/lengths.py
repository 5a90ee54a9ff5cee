"""Times resizes of a sequence: the total for 200 new lengths, including compilation, and the median for a repeated one.

uv run benchmarks/lengths.py [MODEL_NAME...]
"""

import resource
import statistics
import sys
import time
from pathlib import Path

import neonlite
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.harness import create_delegated_interpreter
from support.resizable_models import RESIZABLE_MODELS


def measure_resize_seconds(interpreter, shape):
    start_time = time.perf_counter()
    interpreter.resize_tensor_input(0, shape)
    interpreter.allocate_tensors()
    return time.perf_counter() - start_time


def main():
    print(f"{'model':16} {'200 lengths s':>13} {'known length us':>15} {'peak MB':>8}")
    lengths = np.random.default_rng(0).permutation(np.arange(1, 201)).tolist()
    for name in sys.argv[1:] or RESIZABLE_MODELS:
        net, get_shape = RESIZABLE_MODELS[name]()
        interpreter = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(cache_dir=""))
        total_seconds = sum(measure_resize_seconds(interpreter, get_shape(length)) for length in lengths)
        repeat_seconds = statistics.median(
            measure_resize_seconds(interpreter, get_shape(length)) for length in reversed(lengths)
        )
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{name:16} {total_seconds:13.2f} {repeat_seconds * 1e6:15.1f} {peak_megabytes:8.0f}")


if __name__ == "__main__":
    main()
