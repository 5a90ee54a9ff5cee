"""Prints the estimated last-level cache traffic of one invoke on a Pi 5, with and without fusion.

uv run benchmarks/traffic.py [MODEL.tflite ...]
"""

import sys
from dataclasses import replace
from pathlib import Path

import neonlite
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from neonlite.cli.mobilenet import build_mobilenet_v2
from neonlite.compiler.cpu.cache_traffic import estimate_cache_traffic
from neonlite.compiler.cpu.pipeline import lower_and_plan_memory, optimize_and_schedule
from neonlite.compiler.settings import Settings
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.kernels.targets import BOARDS
from tabulate import tabulate

TARGET = BOARDS["pi5"]
VARIANTS = {
    "unfused MB": Settings(TARGET, fuse=False),
    "with epilogues": Settings(replace(TARGET, cache_bytes=2**40)),  # With so large a cache, no cascade is chosen.
    "with bands too": Settings(TARGET),
}


def estimate_megabytes(graphs, settings):
    """Return the traffic through `TARGET`'s cache when `graphs` are scheduled with `settings`."""
    programs = (lower_and_plan_memory(optimize_and_schedule(graph, settings)) for graph in graphs)
    return sum(estimate_cache_traffic(program, TARGET.cache_bytes) for program in programs) / 1e6


def main():
    if sys.argv[1:]:
        models = {path: Path(path).read_bytes() for path in sys.argv[1:]}
    else:
        models = {f"MobileNet v2 {name}": build_mobilenet_v2(np.dtype(name)) for name in ("float32", "int8", "uint8")}
    rows = []
    for name, model in models.items():
        interpreter = Interpreter(model_content=model, experimental_delegates=[neonlite.Delegate()])
        graphs = [graph for partition in get_live_partitions() for _, graph in partition.iter_graphs()]
        rows.append((name, *(estimate_megabytes(graphs, settings) for settings in VARIANTS.values())))
        del interpreter
    print(tabulate(rows, ["model", *VARIANTS], floatfmt=".1f"))


if __name__ == "__main__":
    main()
