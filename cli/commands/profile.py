"""`neonlite profile`: times each layer, and compares it with the CPU's peak rates."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from itertools import accumulate
from pathlib import Path

import click

from ...delegate.execution.instrumentation import LayerProfiler
from ...delegate.host.interpreters import get_runner_subgraph_index
from ...delegate.options import parse_options
from ...graph.tensor import F32, I8
from ..command import (
    INPUT_FILE,
    OUTPUT_FILE,
    OptionValues,
    add_input_flags,
    create_command,
    print_json,
    print_table,
    track_progress,
)
from ..inputs import generate_random_inputs
from ..layer_times import LayerTime, build_layer_times
from ..layer_work import iter_executed_work
from ..model import Feeds, Model, Session
from ..peak_rates import measure_memory_bandwidth, measure_multiply_add_rate
from ..profile_page import render_profile_page


@create_command("profile")
@click.argument("path", metavar="MODEL", type=INPUT_FILE)
@click.option("--runs", type=click.IntRange(1), default=30, show_default=True, help="The number of invokes to average.")
@click.option("--trace", type=OUTPUT_FILE, help="Write a trace that Perfetto opens.")
@click.option("--html", type=OUTPUT_FILE, help="Write a page with the graph, coloured by time and partition.")
@add_input_flags
def profile(
    path: Path,
    runs: int,
    trace: Path | None,
    html: Path | None,
    signature: str | None,
    shapes: Sequence[str],
    as_json: bool,
    options: OptionValues,
) -> int:
    """Time each layer that NeonLite runs, on random inputs."""
    parsed_options = parse_options(options)
    settings = parsed_options.settings
    model = Model(path, signature, shapes)
    session = model.create_delegated_session(options, is_inspected=True)
    profiler = _profile_session(session, generate_random_inputs(model), runs)

    thread_count = 1
    if "number-of-threads" in options or parsed_options.tuning:
        thread_count = parsed_options.threads or 1

    @cache
    def get_peak_rate(is_8_bit: bool) -> float:
        return measure_multiply_add_rate(I8 if is_8_bit else F32, settings) * thread_count

    @cache
    def get_bandwidth() -> float:
        return measure_memory_bandwidth(settings, thread_count)

    assert session.delegate
    nodes = session.delegate.report().nodes
    executed_work = [work for partition in session.partitions for work in iter_executed_work(partition)]
    other_subgraphs = _find_other_signatures(model, session)  # Their tensors may have the same names.
    operations = [operation for operation in model.operations if operation.subgraph not in other_subgraphs]
    layers = build_layer_times(operations, nodes, profiler, runs, executed_work, get_peak_rate, get_bandwidth)
    total_microseconds = sum(layer.microseconds for layer in layers)
    target_name = settings.target.name
    if trace:
        trace.write_text(json.dumps(_build_trace(layers)), "utf-8")
    if html:
        html.write_text(render_profile_page(path.name, target_name, model.operations, nodes, layers), "utf-8")
    if as_json:
        print_json({"target": target_name, "microseconds": total_microseconds, "layers": [*map(asdict, layers)]})
    else:
        print_table(_format_layer_row(layer, total_microseconds) for layer in layers)
        footer = f"\n{total_microseconds:.1f} us in all."
        if host_node_count := sum(not node.delegated for node in nodes):
            footer += f" The {host_node_count} nodes on the host are not timed."
        click.echo(footer)
    return 0


def _find_other_signatures(model: Model, session: Session) -> set[int]:
    """Return the subgraph indices of the signatures that `session` does not run."""
    if model.signature is None:
        return set()
    get_runner = session.interpreter.get_signature_runner
    indices = {name: get_runner_subgraph_index(get_runner(name)) for name in model.signatures}
    return set(indices.values()) - {indices[model.signature]}


def _profile_session(session: Session, feeds: Feeds, run_count: int) -> LayerProfiler:
    """Return the times of all partitions' layers over `run_count` runs of `session`, after one warm-up run."""
    # The partitions add their times to one table, but each counts its own executions.
    combined = LayerProfiler()
    profilers = [LayerProfiler(seconds=combined.seconds, labels=combined.labels) for _ in session.partitions]
    for partition, profiler in zip(session.partitions, profilers):
        partition.profiler = profiler
    session(feeds)
    for profiler in profilers:
        profiler.reset()
    for _ in track_progress(range(run_count), "timing"):
        session(feeds)
    return combined


def _format_layer_row(layer: LayerTime, total_microseconds: float) -> dict[str, object]:
    return {
        "us": layer.microseconds,
        "share": f"{layer.microseconds / total_microseconds:.1%}",
        "of peak": None if layer.share_of_peak is None else f"{layer.share_of_peak:.0%}",
        "of bandwidth": None if layer.share_of_bandwidth is None else f"{layer.share_of_bandwidth:.0%}",
        "node": layer.nodes[-1] if layer.nodes else None,
        "method": layer.method,
        "output": layer.output,
        "operators": " + ".join(layer.operators),
    }


def _build_trace(layers: Sequence[LayerTime]) -> dict[str, object]:
    """Return one average invoke of `layers` in the Trace Event Format."""
    start_times = accumulate((layer.microseconds for layer in layers), initial=0)
    events = [
        {
            "name": " + ".join(layer.operators) or layer.method,
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": start_time,
            "dur": layer.microseconds,
            "args": asdict(layer),
        }
        for layer, start_time in zip(layers, start_times)
    ]
    return {"traceEvents": events}
