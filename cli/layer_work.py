"""Counts the multiply-adds and the bytes of the convolution and attention layers that a partition has run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..compiler.cpu.pipeline import optimize_and_schedule
from ..compiler.cpu.schedule.scheduler import Schedule
from ..delegate.execution.partition import Partition
from ..graph.control_flow import Loop
from ..graph.layers import Attention, Convolution, Depthwise, Layer
from ..graph.tensor import BYTES

_MULTIPLY_ADD_METHODS = ("gemm", "direct", "winograd", "fir", "unrolled depthwise", "sparse", "attention")


class LayerWork(NamedTuple):
    """The arithmetic and the memory traffic of the layer `name`."""

    name: str
    multiply_adds: int
    is_8_bit: bool
    streamed_bytes: int
    """The total size of the packed weights, the inputs and the output."""

    def repeat(self, count: int) -> LayerWork:
        return self._replace(multiply_adds=self.multiply_adds * count, streamed_bytes=self.streamed_bytes * count)


def iter_executed_work(partition: Partition) -> Iterator[LayerWork]:
    """Yield the total work of each convolution and attention layer over the runs in `partition.profiler`.

    It yields nothing where the total is unknown: if the partition's shapes have changed between its runs, or if layers
    of one name are in several WHILE or IF bodies.
    """
    profiler = partition.profiler
    if not profiler or len(profiler.shape_signatures) != 1:
        return
    # The timed program may have symbolic sizes, so the partition is converted again for the shapes that it ran on.
    signature = partition.get_input_signature()
    graph = partition.provider.create_converter().convert(signature, signature.shape_key).graph
    schedule = optimize_and_schedule(graph, partition.settings)
    work_by_name: dict[str, list[LayerWork]] = defaultdict(list)
    bodies_by_name: dict[str, set[Loop | None]] = defaultdict(set)
    for enclosing_loop, work in _iter_work(schedule, None):
        work_by_name[work.name].append(work)
        bodies_by_name[work.name].add(enclosing_loop)
    execution_counts = {
        name: count
        for (name, method), count in profiler.execution_counts.items()
        if method.startswith(_MULTIPLY_ADD_METHODS)
    }
    for name, execution_count in execution_counts.items():
        if len(bodies_by_name[name]) == 1:
            yield from (work.repeat(execution_count) for work in work_by_name[name])


def _iter_work(schedule: Schedule, enclosing_loop: Loop | None) -> Iterator[tuple[Loop | None, LayerWork]]:
    """Yield the innermost WHILE or IF of each layer that has multiply-adds, and its work in one run of that body."""
    for group in schedule.groups:
        layer = group.root
        if isinstance(layer, Loop) and layer in schedule.loop_bodies:
            if layer.kind == "counted":
                for _, work in _iter_work(schedule.loop_bodies[layer], enclosing_loop):
                    yield enclosing_loop, work.repeat(layer.iteration_count)
            else:
                yield from _iter_work(schedule.loop_bodies[layer], layer)
        elif multiply_adds := sum(map(_count_multiply_adds, group.layers)):
            tensors = {tensor for tensor in (*group.inputs, group.output) if tensor.data is None}
            tensor_bytes = sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)
            weight_bytes = group.get_memory_requirements(schedule.choices[group].method).weight_bytes
            is_8_bit = group.inputs[0].dtype in BYTES
            yield enclosing_loop, LayerWork(group.name, multiply_adds, is_8_bit, tensor_bytes + weight_bytes)


def _count_multiply_adds(layer: Layer) -> int:
    """Return the multiply-adds of a convolution or attention `layer`, and otherwise 0.

    Masked attention also gives 0, because its work depends on the values of its inputs.
    """
    match layer:
        case Convolution():
            return layer.output.size * math.prod(layer.weights.shape[len(layer.weight_batch) + 1 :])
        case Depthwise():
            return layer.output.size * math.prod(layer.weights.shape[1:])
        case Attention() if not layer.ranges:
            key_count, depth = layer.keys.shape[-2:]
            return math.prod(layer.output.shape[:-1]) * key_count * (depth + layer.output.shape[-1])
    return 0
