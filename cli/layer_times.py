"""Matches the profiled layers with the model's nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..delegate.execution.instrumentation import LayerProfiler
from ..delegate.report import NodeReport
from .layer_work import LayerWork
from .operations import Operation


@dataclass(frozen=True)
class LayerTime:
    """The mean time of one layer in an invoke. The field names are JSON keys of `neonlite profile`."""

    name: str
    microseconds: float
    share_of_peak: float | None
    """The multiply-add rate relative to the peak. It can exceed 1, since Winograd and sparse methods skip work."""
    share_of_bandwidth: float | None
    """The data rate relative to the memory bandwidth. It can exceed 1 for data that is in a cache."""
    method: str
    output: str
    subgraph: int
    nodes: list[int]
    operators: list[str]


def build_layer_times(
    operations: Sequence[Operation],
    nodes: Sequence[NodeReport],
    profiler: LayerProfiler,
    run_count: int,
    executed_work: Iterable[LayerWork],
    get_peak_rate: Callable[[bool], float],
    get_bandwidth: Callable[[], float],
) -> list[LayerTime]:
    """Return the mean time over `run_count` invokes of each layer in `profiler`.

    `get_peak_rate` returns multiply-adds per second, for 8-bit operands if its argument is true and else for float32.
    `get_bandwidth` returns bytes per second. They are called only for the layers of `executed_work`.
    """
    operations_by_layer = _assign_operations_to_layers(operations, nodes, profiler)
    operations_by_name = {operation.name: operation for operation in operations}
    work_by_layer: dict[str, list[LayerWork]] = defaultdict(list)
    for work in executed_work:
        work_by_layer[work.name].append(work)

    layer_times = []
    for name, total_seconds in profiler.seconds.items():
        share_of_peak = share_of_bandwidth = None
        if layer_work := work_by_layer[name]:
            seconds_at_peak = sum(work.multiply_adds / get_peak_rate(work.is_8_bit) for work in layer_work)
            share_of_peak = seconds_at_peak / total_seconds
            share_of_bandwidth = sum(work.streamed_bytes for work in layer_work) / get_bandwidth() / total_seconds
        fused = operations_by_layer[name]
        operators = [operation.op for operation in fused]
        if not fused and name in operations_by_name:  # The layer is an auxiliary step of that node.
            operators = [f"for {operations_by_name[name].op}"]
        layer_times.append(
            LayerTime(
                name=name,
                microseconds=total_seconds / run_count * 1e6,
                share_of_peak=share_of_peak,
                share_of_bandwidth=share_of_bandwidth,
                method=profiler.labels[name].method,
                output=profiler.labels[name].output,
                subgraph=fused[0].subgraph if fused else 0,
                nodes=[operation.index for operation in fused],
                operators=operators,
            )
        )
    return layer_times


def _assign_operations_to_layers(
    operations: Sequence[Operation], nodes: Sequence[NodeReport], profiler: LayerProfiler
) -> defaultdict[str | None, list[Operation]]:
    """Return the delegated `operations` in each layer, by layer name.

    A layer has the name of its last node. A node that is only a view belongs to the layer of its first reader.
    """
    delegated_nodes = {(node.subgraph, node.index) for node in nodes if node.delegated}
    layers_by_tensor_name = {name: name for name in profiler.seconds}
    for label in profiler.labels.values():
        layers_by_tensor_name.update(dict.fromkeys(set(label.absorbed) - {label.layer}, label.layer))
    operations_by_layer = defaultdict[str | None, list[Operation]](list)
    first_readers: dict[tuple[int, int], str | None] = {}  # A layer name, by subgraph index and tensor index.
    for operation in reversed(operations):
        if operation.is_constant or (operation.subgraph, operation.index) not in delegated_nodes:
            continue
        readers = (first_readers.get((operation.subgraph, index)) for index in operation.outputs)
        layer_name = layers_by_tensor_name.get(operation.name) or next(filter(None, readers), None)
        operations_by_layer[layer_name].insert(0, operation)
        first_readers.update(((operation.subgraph, index), layer_name) for index in operation.inputs)
    return operations_by_layer
