"""Times MobileNet v2 with more threads than cores, and while another process keeps one core busy.

uv run benchmarks/contention.py
"""

import multiprocessing
import os
import time
import timeit

import neonlite
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from neonlite.cli.mobilenet import build_mobilenet_v2
from tabulate import tabulate


def spin():
    while True:
        pass


def measure_mean_milliseconds(interpreter):
    time.sleep(0.03)  # The previous interpreter's workers must stop spinning first.
    return timeit.timeit(interpreter.invoke, number=20) / 20 * 1e3


def measure_interleaved(interpreters):
    """Return the median over 7 rounds of each interpreter's mean invoke time, in milliseconds."""
    rounds = [[measure_mean_milliseconds(interpreter) for interpreter in interpreters] for _ in range(7)]
    return np.median(rounds, axis=0)


def main():
    model = build_mobilenet_v2(np.dtype(np.float32))
    core_count = len(os.sched_getaffinity(0))
    interpreters = {}
    for thread_count in (1, core_count, 4 * core_count):
        for name, delegates in (("stock", []), ("NeonLite", [neonlite.Delegate()])):
            interpreter = Interpreter(model_content=model, num_threads=thread_count, experimental_delegates=delegates)
            interpreter.allocate_tensors()
            interpreters[name, thread_count] = interpreter

    idle_times = measure_interleaved(interpreters.values())
    busy_process = multiprocessing.get_context("spawn").Process(target=spin, daemon=True)
    busy_process.start()
    time.sleep(1)
    contended_times = measure_interleaved(interpreters.values())
    busy_process.terminate()
    rows = [(*key, idle, contended) for key, idle, contended in zip(interpreters, idle_times, contended_times)]
    print(tabulate(rows, ["", "threads", "mean ms", "with a busy core"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
