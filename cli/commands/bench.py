"""`neonlite bench`: times models on NeonLite and on the stock interpreter."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import numpy as np

from ...delegate.options import parse_options
from ...graph.tensor import F32, I8, U8
from ...kernels.targets import cpu
from ..accuracy import AccuracyChecker
from ..bundle_bench import compare_engines
from ..command import (
    EXIT_BAD_INPUT,
    EXIT_CHECK_FAILED,
    INPUT_ERRORS,
    INPUT_FILE,
    OptionValues,
    add_input_flags,
    create_command,
    print_error,
    print_json,
    print_table,
    track_progress,
)
from ..engine_session import max_num_tokens_flag
from ..float16_gain import Float16Gain, measure_float16_gain
from ..float32_copy import FLOAT32_COPY_NOTE
from ..inputs import generate_random_inputs
from ..litertlm_bundles import is_engine_bundle
from ..mobilenet import build_mobilenet_v2
from ..model import Feeds, Model
from ..operations import count_arithmetic

ROUND_COUNT = 9
"""The interpreters run in this many alternating bursts."""
_DEFAULT_MODEL_TYPES = (F32, I8, U8)


class _LoadCost(NamedTuple):
    """The time and the peak memory from the start of a new process to its first result."""

    seconds: float
    peak_mb: float


@dataclass(frozen=True)
class InterpreterStats:
    """The invoke times and the load cost of one of the two interpreters. The field names are JSON keys."""

    median_ms: float
    p99_ms: float
    invokes: int
    load_seconds: float
    peak_mb: float


@dataclass(frozen=True)
class Comparison:
    """The results for one model and thread count. The field names are JSON keys."""

    model: str
    threads: int
    delegated: int
    nodes: int
    is_right: bool
    speed_up: float
    first_load_seconds: float
    first_peak_mb: float
    neonlite: InterpreterStats
    stock: InterpreterStats
    nodes_outside_xnnpack: int
    share_outside_xnnpack: float
    """The fraction of the arithmetic that the stock interpreter runs on slower kernels, which raises the speed-up."""
    stock_runs_float32_copy: bool
    float16: Float16Gain | None

    def to_table_row(self) -> dict[str, object]:
        neonlite, stock = self.neonlite, self.stock
        return {
            "model": self.model,
            "threads": self.threads,
            "delegated": f"{self.delegated}/{self.nodes}",
            "outputs": "right" if self.is_right else "WRONG",
            "speed-up": self.speed_up,
            "stock outside\nXNNPACK": f"{self.nodes_outside_xnnpack} ({self.share_outside_xnnpack:.0%})",
            "median ms\n(stock)": f"{neonlite.median_ms:.3f} ({stock.median_ms:.3f})",
            "99% ms\n(stock)": f"{neonlite.p99_ms:.3f} ({stock.p99_ms:.3f})",
            "first\nload s": self.first_load_seconds,
            "later load s\n(stock)": f"{neonlite.load_seconds:.2f} ({stock.load_seconds:.2f})",
            "peak MB\n(stock)": f"{neonlite.peak_mb:.0f} ({stock.peak_mb:.0f})",
        }


@create_command("bench")
@click.argument("paths", metavar="[MODEL]...", nargs=-1, type=INPUT_FILE)
@click.option(
    "--threads",
    type=click.IntRange(1),
    multiple=True,
    default=[1],
    help="The thread count of both interpreters. It may be repeated. Default: 1.",
)
@click.option(
    "--seconds", type=click.FloatRange(0), default=0.5, show_default=True, help="How long to time each interpreter."
)
@max_num_tokens_flag
@add_input_flags
def bench(
    paths: Sequence[Path],
    threads: Sequence[int],
    seconds: float,
    max_num_tokens: int | None,
    signature: str | None,
    shapes: Sequence[str],
    as_json: bool,
    options: OptionValues,
) -> int:
    """Time inference against the stock interpreter, and check the outputs.

    With no model it builds MobileNet v2 in three types. The first load has an empty cache, unless --cache-dir is given.
    A .litertlm bundle is timed in LiteRT-LM.
    """
    parsed_options = parse_options(options)
    thread_counts = [parsed_options.threads or 1] if "number-of-threads" in options else threads
    results = []
    bundle_results = []
    has_failed = False
    with TemporaryDirectory() as directory:
        model_paths = paths or _write_default_models(Path(directory))
        for path in track_progress(model_paths, "models", len(paths or _DEFAULT_MODEL_TYPES)):
            try:
                if is_engine_bundle(path) and not (signature or shapes):
                    bundle_results += [compare_engines(path, count, options, max_num_tokens) for count in thread_counts]
                else:
                    model = Model(path, signature, shapes)
                    results += [compare_with_stock(model, count, options, seconds) for count in thread_counts]
            except INPUT_ERRORS as error:
                print_error(error)
                has_failed = True
    cpu_name, target_name = cpu.detect_core().name, parsed_options.settings.target.name
    if as_json:
        bundles = {"bundles": [*map(asdict, bundle_results)]} if bundle_results else {}
        print_json({"cpu": cpu_name, "target": target_name, "results": [*map(asdict, results)], **bundles})
    elif results or bundle_results:
        click.echo(f"{cpu_name}, target {target_name}")
        if results:
            print_table(result.to_table_row() for result in results)
            _print_notes(results)
        for bundle_result in bundle_results:
            bundle_result.print_report()
    if has_failed:
        return EXIT_BAD_INPUT
    is_right = all(result.is_right for result in results) and all(result.is_right for result in bundle_results)
    return 0 if is_right else EXIT_CHECK_FAILED


def _print_notes(results: Sequence[Comparison]) -> None:
    """Print what applies to only some rows of the table."""
    for name in dict.fromkeys(result.model for result in results if result.stock_runs_float32_copy):
        click.echo(f"{name}: {FLOAT32_COPY_NOTE}")
    for result in results:
        if result.float16:
            click.echo(f"{result.model}, threads {result.threads}: {result.float16}")


def compare_with_stock(model: Model, threads: int, options: OptionValues, seconds: float = 0.5) -> Comparison:
    """Measure loads of `model`, and time it for `seconds` on each interpreter, with random inputs."""
    feeds = generate_random_inputs(model)
    checker = AccuracyChecker(model, [feeds], options)
    stock_model = model.stock_model
    neonlite_bursts = []
    stock_bursts = []
    with TemporaryDirectory() as directory:
        options = {"cache-dir": directory, **options, "number-of-threads": threads}
        loads = ((model, options), (model, options), (stock_model, None))
        cold_load, warm_load, stock_load = (
            _measure_load(loaded_model, threads, feeds, Path(directory, "inputs.npz"), load_options)
            for loaded_model, load_options in track_progress(loads, "loading")
        )
        session = model.create_delegated_session(options, threads)
        stock_session = stock_model.create_stock_session(threads)
        is_right = all(error.is_right for error in checker.measure_errors(session))
        for _ in track_progress(range(ROUND_COUNT), "timing"):
            neonlite_bursts.append(session.time_invokes(feeds, seconds / ROUND_COUNT))
            stock_bursts.append(stock_session.time_invokes(feeds, seconds / ROUND_COUNT))
        float16_gain = measure_float16_gain(model, [feeds], options, threads, seconds)

    assert session.delegate
    nodes = session.delegate.report().nodes
    rounds = zip(neonlite_bursts, stock_bursts)
    speed_ups = [statistics.median(stock) / statistics.median(neonlite) for neonlite, stock in rounds]
    builtin_operations = stock_model.find_non_xnnpack_operations(feeds)
    total_arithmetic = max(sum(map(count_arithmetic, model.operations)), 1)
    return Comparison(
        model=model.path.name,
        threads=threads,
        delegated=sum(node.delegated for node in nodes),
        nodes=len(nodes),
        is_right=is_right,
        speed_up=statistics.median(speed_ups),
        first_load_seconds=cold_load.seconds,
        first_peak_mb=cold_load.peak_mb,
        neonlite=_compute_stats(neonlite_bursts, warm_load),
        stock=_compute_stats(stock_bursts, stock_load),
        nodes_outside_xnnpack=len(builtin_operations),
        share_outside_xnnpack=sum(map(count_arithmetic, builtin_operations)) / total_arithmetic,
        stock_runs_float32_copy=stock_model is not model,
        float16=float16_gain,
    )


def _compute_stats(bursts: Sequence[list[float]], load: _LoadCost) -> InterpreterStats:
    """Return the statistics of `bursts`, which are lists of the seconds of each invoke."""
    milliseconds = np.concatenate(bursts) * 1e3
    median_ms, p99_ms = float(np.median(milliseconds)), float(np.percentile(milliseconds, 99))
    return InterpreterStats(median_ms, p99_ms, len(milliseconds), load.seconds, load.peak_mb)


def _write_default_models(directory: Path) -> Iterator[Path]:
    """Write a MobileNet v2 of each default type to `directory`, and yield its path."""
    for dtype in _DEFAULT_MODEL_TYPES:
        path = directory / f"MobileNet v2 {dtype}"
        path.write_bytes(build_mobilenet_v2(dtype))
        yield path


def _measure_load(
    model: Model, threads: int, feeds: Feeds, inputs_path: Path, options: OptionValues | None
) -> _LoadCost:
    """Load and run `model` in a new process, on NeonLite with `options`, or on the stock interpreter for None.

    The process reads `feeds` from `inputs_path`, which is overwritten.
    """
    np.savez(inputs_path, *(values.astype(model.inputs[name]["dtype"]) for name, values in feeds.items()))
    request = json.dumps([str(model.path), threads, model.signature, str(inputs_path), options])
    script = Path(__file__).with_name("bench_load_script.py").read_text("utf-8")
    process = subprocess.run([sys.executable, "-c", script, request], capture_output=True, text=True, errors="replace")
    if process.returncode:
        raise RuntimeError(f"{model.path} failed to load in a new process: {process.stderr.strip().splitlines()[-1:]}")
    result_line = next(line for line in process.stdout.splitlines() if line.startswith("["))
    return _LoadCost(*json.loads(result_line))
