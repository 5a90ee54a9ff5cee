"""`neonlite verify`: compares a model's outputs with those of the reference kernels."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ...delegate.abbreviations import abbreviate_name
from ...delegate.report import escape_unprintable
from ..accuracy import AccuracyChecker, OutputError
from ..command import (
    EXIT_CHECK_FAILED,
    INPUT_FILE,
    OptionValues,
    add_input_flags,
    create_command,
    print_heading,
    print_json,
    print_table,
)
from ..float16_gain import measure_float16_gain
from ..float32_copy import FLOAT32_COPY_NOTE
from ..inputs import PreprocessingFlags, add_preprocessing_flags, generate_random_inputs, read_samples
from ..litertlm_bundles import is_litertlm_path, is_whole_bundle, list_model_paths
from ..model import Feeds, Model
from ..operations import Operation


@create_command("verify")
@click.argument("path", metavar="MODEL", type=INPUT_FILE)
@click.argument("files", metavar="[INPUT]...", nargs=-1, type=INPUT_FILE)
@click.option(
    "--trials",
    type=click.IntRange(1),
    help="The number of random inputs, if no file is given. Default: 3, or 1 for a .litertlm bundle.",
)
@add_input_flags
@add_preprocessing_flags
def verify(
    path: Path,
    files: Sequence[Path],
    trials: int | None,
    signature: str | None,
    shapes: Sequence[str],
    as_json: bool,
    options: OptionValues,
    **preprocessing: Any,
) -> int:
    """Compare the outputs with the reference kernels', and show the stock interpreter's error too."""
    trial_count = trials or (1 if is_litertlm_path(path) else 3)
    is_bundle = is_whole_bundle(path) and not (signature or files or shapes)
    results: list[dict[str, Any]] = []
    for model in _iter_bundle_signatures(path) if is_bundle else [Model(path, signature, shapes)]:
        samples = read_samples(model, files, PreprocessingFlags(**preprocessing))
        if not samples:
            samples = [generate_random_inputs(model, seed) for seed in range(trial_count)]
        if is_bundle and not as_json:
            print_heading(f"{model.path.name}, signature {model.signature}", is_first=not results)
        names = {"model": model.path.name, "signature": model.signature} if is_bundle else {}
        results.append({**names, **_verify_model(model, samples, options, prints_text=not as_json)})
    is_right = all(result["is_right"] for result in results)
    if as_json:
        print_json({"is_right": is_right, "models": results} if is_bundle else results[0])
    return 0 if is_right else EXIT_CHECK_FAILED


def _iter_bundle_signatures(path: Path) -> Iterator[Model]:
    """Yield each signature of each model in the bundle `path`, but of its prefill signatures only the shortest."""
    for model_path in list_model_paths(path):
        model = Model(model_path)
        yield model
        signatures = [name for name in model.signatures if name != model.signature]
        prefill_signatures = [name for name in signatures if name.startswith("prefill")]
        prefill_signatures.sort(key=lambda name: (len(name), name))  # Each ends with its length.
        for name in signatures:
            if name not in prefill_signatures[1:]:
                yield Model(model.path, name)


def _verify_model(model: Model, samples: Sequence[Feeds], options: OptionValues, prints_text: bool) -> dict[str, Any]:
    """Return the JSON result for `model` on `samples`, and with `prints_text` also print it as text."""
    checker = AccuracyChecker(model, samples, options)
    errors = checker.measure_errors(model.create_delegated_session(options))
    is_right = all(error.is_right for error in errors)
    # The bisection runs nodes on the host's kernels, of which few take float16.
    faulty_nodes = [] if is_right else _find_first_faulty_nodes(model.float32_model, checker, options)
    float16_gain = measure_float16_gain(model, samples, options) if is_right else None
    is_stock_float32 = model.stock_model is not model
    if prints_text:
        click.echo(f"Root mean square error against the {'reference' if checker.has_reference else 'stock'} kernels:")
        rows = [{**asdict(error), "verdict": "right" if error.is_right else "WRONG"} for error in errors]
        print_table(rows, name_column="output")
        if is_stock_float32:
            click.echo(FLOAT32_COPY_NOTE)
        if float16_gain:
            click.echo(str(float16_gain))
        for node in faulty_nodes:
            location = f"node {node.index} of subgraph {node.subgraph}, {node.op}"
            click.echo(escape_unprintable(f"First at fault: {location}, which makes '{abbreviate_name(node.name)}'"))
    return {
        "is_right": is_right,
        "has_reference": checker.has_reference,
        "outputs": [_serialize_error(error) for error in errors],
        "first_at_fault": [
            {"subgraph": node.subgraph, "index": node.index, "op": node.op, "output": node.name}
            for node in faulty_nodes
        ],
        "stock_runs_float32_copy": is_stock_float32,
        "float16": float16_gain and asdict(float16_gain),
    }


def _serialize_error(error: OutputError) -> dict[str, object]:
    """Return `error` as a JSON object, in which infinity is null."""
    fields = {key: None if value == math.inf else value for key, value in asdict(error).items()}
    return {**fields, "is_right": error.is_right}


def _find_first_faulty_nodes(model: Model, checker: AccuracyChecker, options: OptionValues) -> list[Operation]:
    """Bisect on the index of the last delegated node, with later nodes on the reference kernels.

    The limit applies to all subgraphs at once, so the result has the node with that index in each of them.
    """

    def is_wrong(last_index: int) -> bool:
        overrides = {"last-delegate-node-index": last_index, "cache-dir": "", "disable-tflite-runtime-fallback": None}
        session = model.create_delegated_session({**options, **overrides}, uses_reference_kernels=checker.has_reference)
        return not all(error.is_right for error in checker.measure_errors(session))

    node_count = max(operation.index for operation in model.operations) + 1
    faulty_index = bisect_left(range(node_count), True, key=is_wrong)
    return [operation for operation in model.operations if operation.index == faulty_index]
