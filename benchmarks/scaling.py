"""Measures the speed, load time and memory of MobileNet v2: standard, with 10x the weights, and with 10x the pixels.

uv run benchmarks/scaling.py
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from neonlite.cli.commands.bench import compare_with_stock
from neonlite.cli.mobilenet import build_mobilenet_v2
from neonlite.cli.model import Model
from tabulate import tabulate

VARIANTS = [(224, 1), (224, 4), (704, 1)]
"""The input size in pixels and the width multiplier of each model."""


def main():
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for dtype, (size, width) in itertools.product(("float32", "int8"), VARIANTS):
            path = Path(directory, f"{dtype}, {size} pixels, width {width}")
            path.write_bytes(build_mobilenet_v2(np.dtype(dtype), size, width))
            rows.append({"MB": path.stat().st_size / 1e6, **compare_with_stock(Model(path), 1, {}).to_table_row()})
    print(tabulate(rows, "keys", floatfmt=".3g"))


if __name__ == "__main__":
    main()
