"""Returns the layer graphs and schedules that the compiler produces for a model."""

import neonlite
from neonlite.compiler.cpu.pipeline import optimize_and_schedule
from neonlite.compiler.settings import Settings
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.partitioning.partition_spec import InputSignature
from neonlite.kernels.targets import BOARDS

from support.harness import attach_delegate, disable_compilation


def convert_partitions(net):
    """Return `(graph, interpreter)` for each partition of `net`. The interpreter owns the constants of the graph."""
    earlier_partitions = get_live_partitions()
    with disable_compilation():
        interpreter = attach_delegate(net.to_bytes(), neonlite.Delegate(cache_dir=""))
    results = []
    for partition in get_live_partitions():
        if partition not in earlier_partitions:
            converter = partition.provider.create_converter()
            signature = InputSignature(converter.spec.input_shapes)
            results.append((converter.convert(signature, signature.shape_key).graph, interpreter))
    return results


def schedule_net(net, target=BOARDS["pi5"]):
    [(graph, _interpreter)] = convert_partitions(net)
    return optimize_and_schedule(graph, Settings(target))


def find_scheduled_layers(net, layer_type):
    return [layer for layer in schedule_net(net).graph.layers if isinstance(layer, layer_type)]
