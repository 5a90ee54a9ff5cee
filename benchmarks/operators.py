"""Times one-operator models of every type, small and large, against the stock interpreter, and lists the worst ratios.

    uv run benchmarks/operators.py [OPERATOR ...]

The models come from the tests' generators, with seeded options and sizes that are not multiples of a vector.
"""

import itertools
import multiprocessing
import statistics
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import neonlite
from neonlite.converter.operators import OPERATORS
from support.harness import create_delegated_interpreter, generate_net_inputs, litert, run_inference
from support.operator_generators import GENERATORS, SeededCase, generate_model

MAX_PRINTED_ROWS = 40
MIN_STOCK_SECONDS = 2e-6
"""A case that the stock interpreter runs faster than this measures mostly call overhead, and is left out."""


class Measurement(NamedTuple):
    """The invoke times of one case. Measurements sort by `ratio`, which is `stock_seconds / neonlite_seconds`."""

    ratio: float
    label: str
    stock_seconds: float
    neonlite_seconds: float


class SizedCase(SeededCase):
    """A case with fixed small or large shapes, whose operands are never constants."""

    def __init__(self, name, dtype, is_large):
        self.is_large = is_large
        super().__init__(name, dtype, seed=0)

    def draw_tile_edge(self):
        return 67 if self.is_large else 9

    def draw_shape(self, lowest_rank=1, highest_rank=4):
        return ((1, 19, 53, 67) if self.is_large else (1, 2, 3, 9))[-min(highest_rank, 4) :]

    def draw_image_shape(self):
        return (1, 37, 41, 67) if self.is_large else (1, 5, 6, 9)

    def add_random_operand(self, shape, **encoding):
        return self.add_random_input(*shape, **encoding)


def measure_case(name, dtype, is_large):
    """Return the seconds per invoke of the stock interpreter and of NeonLite."""
    case = generate_model(SizedCase(name, dtype, is_large))
    model = case.to_bytes()
    stock_interpreter = litert.Interpreter(model_content=model)
    interpreters = [stock_interpreter, create_delegated_interpreter(model, neonlite.Delegate(cache_dir=""))]
    for interpreter in interpreters:
        run_inference(interpreter, generate_net_inputs(case, interpreter))
    invoke_count = max(int(3e-4 / timeit.timeit(stock_interpreter.invoke, number=1)), 1)
    rounds = [
        [timeit.timeit(interpreter.invoke, number=invoke_count) / invoke_count for interpreter in interpreters]
        for _ in range(9)
    ]
    return tuple(map(min, zip(*rounds)))


def iter_measurements(operator_names):
    """Yield a `Measurement` for each type and size. Cases run in a child process, since XNNPACK aborts on a few."""
    executor = None
    for name in operator_names:
        for dtype, is_large in itertools.product(OPERATORS[name].types, (False, True)):
            executor = executor or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
            label = f"{name} {dtype} {'large' if is_large else 'small'}"
            try:
                stock_seconds, neonlite_seconds = executor.submit(measure_case, name, dtype, is_large).result()
            except (BrokenProcessPool, RuntimeError) as error:
                print(f"{label}: not timed: {str(error)[:80]}")
                executor = None
            else:
                yield Measurement(stock_seconds / neonlite_seconds, label, stock_seconds, neonlite_seconds)


def main():
    measurements = list(iter_measurements(sys.argv[1:] or GENERATORS))
    rows = sorted(measurement for measurement in measurements if measurement.stock_seconds > MIN_STOCK_SECONDS)
    print(f"{'operator':45} {'stock us':>10} {'NeonLite us':>12} {'ratio':>7}")
    for row in rows[:MAX_PRINTED_ROWS]:
        print(f"{row.label:45} {row.stock_seconds * 1e6:10.2f} {row.neonlite_seconds * 1e6:12.2f} {row.ratio:7.2f}")
    ratios = [row.ratio for row in rows]
    averages = f"median {statistics.median(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}"
    slower_count = sum(ratio < 0.95 for ratio in ratios)
    print(f"{len(rows)} of {len(measurements)} cases take the stock interpreter over {MIN_STOCK_SECONDS * 1e6:g} us.")
    print(f"Their ratios: {averages}, {slower_count} under 0.95.")


if __name__ == "__main__":
    main()
