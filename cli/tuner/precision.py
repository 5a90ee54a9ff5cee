"""Finds the layers that can run in 16-bit floats while the outputs stay within an error bound."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from ...compiler.cpu.passes.float16.selection import can_use_float16
from ...compiler.cpu.passes.table import optimize_graph
from ...compiler.settings import Settings
from ...delegate.tuning import Tuning
from ...graph.graph import Graph
from ...graph.layers import Convolution, ConvolutionBase
from ...graph.sizes import get_size_estimate
from ..accuracy import compute_relative_error
from ..model import Session
from .trials import Outputs, TrialRunner

ERROR_MARGIN = 0.8
"""The fraction of the bound that the sample inputs may use, because the error on other inputs differs a little."""
SPLIT_FACTOR = 3
"""The number of parts into which a group of layers is split when its error is too large."""

LayerNames = tuple[str, ...]
Precision = Literal["float16", "bfloat16"]


class _Candidate(NamedTuple):
    """A group of layers, with its error when no other layer uses 16 bits, or None until that is measured."""

    priority: float
    layers: LayerNames
    error: float | None


def select_layers_within_bound(
    work: Mapping[str, int], measure_error: Callable[[LayerNames], float], bound: float, has_time: Callable[[], bool]
) -> LayerNames:
    """Return a set of layers with as much `work` as possible, whose measured error is at most `bound`.

    Independent errors add as squares, so the group with the least squared error for its work is tried first. A group
    that does not fit is split.
    """
    selected: LayerNames = ()
    queue = [_Candidate(-1, tuple(work), None)] if work else []
    while queue and has_time():
        _, layers, error = heapq.heappop(queue)
        group_work = max(sum(work[name] for name in layers), 1)
        if error is None:
            error = measure_error(layers)
            heapq.heappush(queue, _Candidate(error**2 / group_work, layers, error))
        elif error <= bound and (not selected or measure_error(selected + layers) <= bound):
            selected += layers
        elif len(layers) > 1:
            part_size = math.ceil(len(layers) / SPLIT_FACTOR)
            # Groups with a smaller error are tried before this group's parts.
            priority = min(error, bound) ** 2 / group_work
            for start in range(0, len(layers), part_size):
                heapq.heappush(queue, _Candidate(priority, layers[start : start + part_size], None))
    return selected


def tune_precision(
    trials: TrialRunner, tuning: Tuning, session: Session, exact_outputs: Outputs, bound: float, time_fraction: float
) -> Tuning:
    """Return `tuning` with the 16-bit layers that keep the error within `bound`, using `time_fraction` of the limit."""

    def add_layers(base: Tuning, precision: Precision) -> Tuning:
        def measure_error(layers: LayerNames) -> float:
            trial_session, outputs = trials.load_with_tuning(_set_layers(base, precision, layers))
            if trial_session.float32_layers:
                return math.inf  # Some samples ran in float32, so `outputs` understates the error of `layers`.
            return compute_relative_error(outputs, exact_outputs)

        work = _count_work_by_layer(trials.iter_graphs(session, base), precision)
        selected = select_layers_within_bound(
            work, measure_error, ERROR_MARGIN * bound, lambda: trials.has_time(time_fraction)
        )
        return _set_layers(base, precision, tuple(name for name in work if name in selected))

    # Bfloat16 has the range of float32, so it may suit a layer that float16 does not.
    return add_layers(add_layers(tuning, "float16"), "bfloat16")


def _set_layers(tuning: Tuning, precision: Precision, layers: LayerNames) -> Tuning:
    """Return `tuning` with `layers` as those that use `precision`."""
    if precision == "float16":
        return replace(tuning, tuned=tuning.tuned._replace(float16=layers))
    return replace(tuning, tuned=tuning.tuned._replace(bfloat16=layers))


def _count_work_by_layer(graphs: Iterable[tuple[Graph, Settings]], precision: Precision) -> Counter[str]:
    """Return the multiply-adds of each layer in `graphs` that can use `precision`.

    A float16 layer has its name from before fusion, and a bfloat16 layer its name from after.
    """
    work = Counter[str]()
    for graph, settings in graphs:
        if precision == "float16" and settings.target.has_half_arithmetic:
            layers = list(optimize_graph(graph, settings, stop_before="fusion").layers)
        elif precision == "bfloat16" and settings.target.isa.bfloat16_micro_kernel:
            layers = [layer for layer in optimize_graph(graph, settings).layers if isinstance(layer, Convolution)]
        else:
            continue
        for layer in layers:
            if isinstance(layer, ConvolutionBase) and can_use_float16(layer):
                position_count = get_size_estimate(math.prod(layer.output.shape[:-1]))
                work[layer.output.name] += position_count * get_size_estimate(layer.weights.size)
    return work
