"""`neonlite check`: reports which nodes of a model are delegated, and how their layers are computed."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ...compiler.cpu.cache_traffic import estimate_cache_traffic
from ...compiler.cpu.pipeline import lower_and_plan_memory, optimize_and_schedule
from ...delegate.abbreviations import abbreviate_name
from ...delegate.options import parse_options
from ...delegate.report import NodeReport
from ..command import (
    EXIT_CHECK_FAILED,
    INPUT_FILE,
    OptionValues,
    create_command,
    print_heading,
    print_json,
    print_table,
)
from ..litertlm_bundles import is_whole_bundle, list_model_paths
from ..model import Model, get_local_options
from ..operations import count_arithmetic

_METHOD_COLUMN_WIDTHS = {"method": 52, "others": 32}


@create_command("check")
@click.argument("path", metavar="MODEL", type=INPUT_FILE)
@click.option("--strict", is_flag=True, help="Fail if any node falls back.")
@click.option("--nodes", "lists_nodes", is_flag=True, help="Also list each node, and where it runs.")
@click.option("--methods", "lists_methods", is_flag=True, help="Also list each layer's method, and its alternatives.")
def check(
    path: Path, strict: bool, lists_nodes: bool, lists_methods: bool, as_json: bool, options: OptionValues
) -> int:
    """Show how much NeonLite runs, and why the rest falls back. --target may be any CPU."""
    parse_options(options, allow_cross_compile=True)
    is_bundle = is_whole_bundle(path)
    results: list[dict[str, Any]] = []
    for model_path in list_model_paths(path):
        if is_bundle and not as_json:
            print_heading(model_path.name, is_first=not results)
        results.append(_check_model(Model(model_path), options, lists_nodes, lists_methods, prints_text=not as_json))
    if as_json and is_bundle:
        names = [model_path.name for model_path in list_model_paths(path)]
        print_json({"models": [{"model": name, **result} for name, result in zip(names, results)]})
    elif as_json:
        print_json(results[0])
    is_all_delegated = all(node["delegated"] for result in results for node in result["nodes"])
    return EXIT_CHECK_FAILED if strict and not is_all_delegated else 0


def _check_model(
    model: Model, options: OptionValues, lists_nodes: bool, lists_methods: bool, prints_text: bool
) -> dict[str, Any]:
    """Return the JSON result for `model`, and with `prints_text` also print it as text."""
    parsed_options = parse_options(options, allow_cross_compile=True)
    target = parsed_options.settings.target
    session = model.create_delegated_session(get_local_options(model, options), is_inspected=True)
    assert session.delegate
    nodes = session.delegate.report().nodes
    operations = {(operation.subgraph, operation.index): operation for operation in model.operations}
    arithmetic = [count_arithmetic(operations[node.subgraph, node.index]) for node in nodes]
    total_arithmetic = max(sum(arithmetic), 1)
    delegated_count = sum(node.delegated for node in nodes)
    if any(arithmetic):
        delegated_share = sum(amount for amount, node in zip(arithmetic, nodes) if node.delegated) / total_arithmetic
    else:
        delegated_share = 1.0 if delegated_count == len(nodes) else 0.0
    partition_sizes = Counter((node.subgraph, node.partition) for node in nodes if node.delegated)
    reason_rows = _group_by_reason(nodes, arithmetic)

    traffic_bytes = 0
    method_rows: list[dict[str, Any]] = []
    for partition in session.partitions:
        settings = parsed_options.adapt_to_model(partition.subgraph).settings
        for _, graph in partition.iter_graphs():
            schedule = optimize_and_schedule(graph, settings)
            if not schedule.graph.symbols:
                traffic_bytes += estimate_cache_traffic(lower_and_plan_memory(schedule), target.cache_bytes)
            if lists_methods:
                method_rows += schedule.iter_report_rows()

    result: dict[str, Any] = {
        "target": target.name,
        "nodes": [{**asdict(node), "arithmetic": amount} for node, amount in zip(nodes, arithmetic)],
        "partitions": [
            {"subgraph": subgraph_index, "partition": partition_index, "nodes": node_count}
            for (subgraph_index, partition_index), node_count in partition_sizes.items()
        ],
        "delegated_share": delegated_share,
        "reasons": reason_rows,
        "cache_bytes": target.cache_bytes,
        "bytes_crossing_cache": traffic_bytes,
    }
    if lists_methods:
        result["methods"] = method_rows
    if prints_text:
        noun = "partition" if len(partition_sizes) == 1 else "partitions"
        click.echo(
            f"Target {target.name}: {delegated_count} of {len(nodes)} nodes delegated, in {len(partition_sizes)} "
            f"{noun}, with {delegated_share:.1%} of the arithmetic.\n"
            f"An estimated {traffic_bytes / 1e6:.1f} MB cross its {target.cache_bytes >> 10} KB cache in an invoke."
        )
        if reason_rows:
            click.echo()
            print_table(row | {"arithmetic": f"{row['arithmetic'] / total_arithmetic:.1%}"} for row in reason_rows)
        if lists_nodes:
            click.echo()
            print_table(_format_node_row(node, amount / total_arithmetic) for node, amount in zip(nodes, arithmetic))
        if method_rows:
            click.echo()
            print_table(map(_format_method_row, method_rows), name_column="layer", max_widths=_METHOD_COLUMN_WIDTHS)
    return result


def _group_by_reason(nodes: Sequence[NodeReport], arithmetic: Sequence[int]) -> list[dict[str, Any]]:
    """Return a row for each reason why `nodes` fall back, in decreasing order of their `arithmetic`.

    Reasons that differ only in their operator, or in the tensors that they name, share a row.
    """
    groups: dict[str, list[tuple[NodeReport, int]]] = defaultdict(list)
    for node, amount in zip(nodes, arithmetic):
        if not node.delegated:
            reason_without_names = re.sub(r"(?<!\w)'[^']*'", "", _strip_operator(node))
            groups[reason_without_names].append((node, amount))
    rows: list[dict[str, Any]] = [
        {
            "nodes": len(group),
            "arithmetic": sum(amount for _, amount in group),
            "reason": _strip_operator(group[0][0]),
            "operators": ", ".join(dict.fromkeys(node.op for node, _ in group)),
        }
        for group in groups.values()
    ]
    return sorted(rows, key=lambda row: -row["arithmetic"])


def _strip_operator(node: NodeReport) -> str:
    """Return the reason of `node` without the operator name that it starts with."""
    return node.reason.removeprefix(f"{node.op}: ")


def _format_method_row(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"others": ", ".join(f"{method} ({cost})" for method, cost in row["others"].items())}


def _format_node_row(node: NodeReport, arithmetic_share: float) -> dict[str, object]:
    return {
        "subgraph": node.subgraph,
        "node": node.index,
        "operator": abbreviate_name(node.op),
        "arithmetic": f"{arithmetic_share:.1%}",
        "runs on": f"partition {node.partition}" if node.delegated else f"host: {node.reason}",
    }
