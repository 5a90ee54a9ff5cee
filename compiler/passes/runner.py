"""Runs a backend's table of passes over a graph and its loop bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...graph.control_flow import Loop
from ...graph.graph import Graph
from ..settings import Settings


class Pass(NamedTuple):
    """One row of a pass table."""

    name: str
    run: Callable[[Graph, Settings], Graph]
    is_enabled: Callable[[Settings], bool] = lambda _: True
    follows: tuple[str, ...] = ()
    """The names of the passes that must run earlier, for either this pass or those to take effect."""


def iter_pass_results(graph: Graph, settings: Settings, passes: Sequence[Pass]) -> Iterator[tuple[str, Graph]]:
    """Yield the name and the resulting graph of each enabled pass in `passes`.

    The first item is `graph` with its sizes simplified. The last has `passes` applied to the loop bodies too.
    """
    if symbols := graph.symbols:
        symbols.is_built = True
        graph = graph.map_sizes(symbols.make_simplifier())
    yield "size simplification", graph
    for graph_pass in passes:
        if graph_pass.is_enabled(settings):
            graph = graph_pass.run(graph, settings)
            yield graph_pass.name, graph
    # Float16 rounding errors would accumulate in a loop's state.
    body_settings = replace(settings, half_precision=False, tuned=settings.tuned._replace(float16=()))
    layers = tuple(
        replace(layer, body=run_passes(layer.body, body_settings, passes)) if isinstance(layer, Loop) else layer
        for layer in graph.layers
    )
    yield "loops", replace(graph, layers=layers)


def run_passes(graph: Graph, settings: Settings, passes: Sequence[Pass]) -> Graph:
    """Return `graph` after the enabled `passes`."""
    *_, (_, optimized) = iter_pass_results(graph, settings, passes)
    return optimized
