"""Tests the graph's invariants after each pass, the order of the passes, and buffer sharing after layout."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from neonlite.compiler.cpu.legalize import legalize_graph
from neonlite.compiler.cpu.passes.table import PASSES
from neonlite.compiler.cpu.pipeline import optimize_and_schedule
from neonlite.compiler.cpu.schedule import layout
from neonlite.compiler.passes.runner import iter_pass_results
from neonlite.compiler.settings import Settings
from neonlite.graph.builder import Builder
from neonlite.graph.expression import cast, load
from neonlite.graph.graph import Graph
from neonlite.graph.layers import Computation, Elementwise, InsertSlices, Rearrangement, Reshape
from neonlite.graph.ops.filters import EpilogueSpec, build_dense
from neonlite.graph.tensor import F32, I32, Encoding, Tensor, UnsupportedError, make_constant
from neonlite.graph.verifier import iter_violations
from neonlite.kernels.targets import TARGETS
from support.inspection import convert_partitions
from support.net import Net
from support.random_graphs import RandomGraph
from support.transformer import Transformer, build_attention, build_band_mask

ALL_SETTINGS = [Settings(target, half_precision=target.has_half_arithmetic) for target in TARGETS]


def build_batch_normalized_dense():
    builder = Builder()
    x = Tensor((4, 8), Encoding(F32))
    weights, scale, shift = (make_constant(np.full(shape, 0.3, F32)) for shape in ((8, 8), 8, 8))
    y = build_dense(builder, x, weights, EpilogueSpec(None, Encoding(F32)))
    return builder.finish([x], [builder.add_elementwise(load(y) * load(scale) + load(shift))])


def build_mean_square():
    net = Transformer()
    squares = net.add_op("SQUARE", [net.add_sum(net.add_random_input(3, 8), net.add_scalar(1))])
    return net.finish(net.add_op("MEAN", [squares, net.add_ints([1])], "Reducer"))


def build_convolution_with_silu():
    net = Net()
    y = net.add_conv(net.add_random_input(1, 4, 4, 8), 8, 8)
    return net.finish(net.add_op("MUL", [y, net.add_op("LOGISTIC", [y])], "Mul"))


def build_dynamic_range_pair():
    net = Net()
    y = net.add_dense(net.add_random_input(4, 8), 8, 8, weights={"quantized": True})
    activated = net.add_op("MUL", [y, net.add_op("LOGISTIC", [y])], "Mul")
    return net.finish(net.add_dense(activated, 8, 8, weights={"quantized": True}))


@cache
def get_sample_graphs():
    """Return `(graph, interpreter)` pairs. Each interpreter owns the constants of its graph."""
    nets = (
        build_attention(20, 30, 8, 8, build_band_mask(20, 30, 0, 9)),
        build_mean_square(),
        build_convolution_with_silu(),
        build_dynamic_range_pair(),
        *map(RandomGraph, range(60)),
    )
    return [(build_batch_normalized_dense(), None), *(graph for net in nets for graph in convert_partitions(net))]


@pytest.mark.parametrize(
    "settings", ALL_SETTINGS, ids=lambda settings: f"{settings.target.machine} {settings.target.name}"
)
def test_graph_is_valid_after_each_pass(settings):
    for graph, _ in get_sample_graphs():
        assert not list(iter_violations(graph))
        for name, transformed_graph in iter_pass_results(legalize_graph(graph), settings, PASSES):
            assert not list(iter_violations(transformed_graph)), name


def test_verifier_reports_each_kind_of_violation():
    x, y, z = (Tensor((2, 3), Encoding(F32), name=name) for name in "xyz")
    narrow = Tensor((2, 2), Encoding(F32), name="narrow")
    invalid_layers_by_message = {
        "before it is defined": [Elementwise(y, -load(z)), Elementwise(z, -load(x))],
        "redefines its output": [Elementwise(y, -load(x)), Elementwise(y, abs(load(x)))],
        "stores int32 as float32": [Elementwise(y, cast(load(x), I32))],
        "mixes types": [Elementwise(y, load(x) + cast(load(x), I32))],
        "does not broadcast": [Elementwise(narrow, -load(x)), Elementwise(y, -load(x))],
        "changes the number of elements": [Reshape(narrow, x), Elementwise(y, -load(x))],
        "a distinct layer": [],
    }
    assert not list(iter_violations(Graph((x,), (y,), (Elementwise(y, -load(x)),))))
    for message, layers in invalid_layers_by_message.items():
        [violation] = iter_violations(Graph((x,), (y,), tuple(layers)))
        assert message in violation


def compute_result_fingerprint(graph, settings, passes):
    """Return the fingerprint of `graph` after `passes`, or the exception that a pass raises."""
    try:
        *_, (_, final_graph) = iter_pass_results(legalize_graph(graph), settings, passes)
    except (UnsupportedError, KeyError, TypeError) as error:
        return error
    return final_graph.compute_fingerprint()


@pytest.mark.parametrize(
    ("earlier", "later"), [(name, graph_pass.name) for graph_pass in PASSES for name in graph_pass.follows]
)
def test_each_declared_pass_dependency_is_necessary(earlier, later):
    names = [graph_pass.name for graph_pass in PASSES]
    first, second = names.index(earlier), names.index(later)
    assert first < second
    swapped = list(PASSES)
    swapped[first], swapped[second] = PASSES[second], PASSES[first]
    assert any(
        compute_result_fingerprint(graph, settings, swapped) != compute_result_fingerprint(graph, settings, PASSES)
        for settings in ALL_SETTINGS
        for graph, _ in get_sample_graphs()
    )


def compute_element_offsets(view):
    """Return the offset in its buffer of each element of `view`."""
    indices = np.indices(view.shape, sparse=True)
    return np.broadcast_to(
        view.offset + sum(index * stride for index, stride in zip(indices, view.strides)), view.shape
    )


def iter_clobbered_reads(schedule):
    """Yield the name of each tensor that `schedule` reads after another layer has overwritten it.

    The simulation tracks the index of the layer that last wrote each element of each buffer.
    """
    views = schedule.tensor_views
    writers_by_buffer = {}
    expected_writers = {}

    def get_last_writers(tensor):
        buffer = views[tensor].buffer
        return writers_by_buffer.setdefault(buffer, np.full(buffer.size // tensor.dtype.itemsize, -1))

    def list_clobbered_names(tensors):
        return [
            tensor.name
            for tensor in tensors
            if tensor in expected_writers
            and (get_last_writers(tensor)[compute_element_offsets(views[tensor])] != expected_writers[tensor]).any()
        ]

    for layer_index, layer in enumerate(schedule.graph.layers):
        yield from list_clobbered_names(layer.inputs)
        output = layer.output
        if not output.size:
            continue
        offsets = compute_element_offsets(views[output])
        is_written = np.ones(offsets.shape, bool)
        if isinstance(layer, InsertSlices | Rearrangement):
            for source in layer.inputs:
                if (
                    views[source].buffer is views[output].buffer
                ):  # The input is a view of the output, so it is not copied.
                    is_written &= ~np.isin(offsets, compute_element_offsets(views[source]))
        get_last_writers(output)[offsets[is_written]] = layer_index
        expected_writers[output] = get_last_writers(output)[offsets]
    yield from list_clobbered_names(schedule.graph.outputs)


def schedule_sample_graphs():
    settings = replace(ALL_SETTINGS[1], half_precision=False)
    return [optimize_and_schedule(graph, settings) for graph, _ in get_sample_graphs()]


def list_computed_tensors(graph):
    return [layer.output for layer in graph.layers if isinstance(layer, Computation)]


def test_buffer_sharing_never_overwrites_a_live_tensor():
    shared_view_count = 0
    for schedule in schedule_sample_graphs():
        assert not list(iter_clobbered_reads(schedule))
        views = [schedule.tensor_views[tensor] for tensor in list_computed_tensors(schedule.graph)]
        shared_view_count += sum(first == second for first, second in combinations(views, 2))
    assert shared_view_count


def test_check_detects_a_layout_that_overwrites_a_live_tensor(monkeypatch):
    def assign_views_ignoring_lifetimes(graph, io_views, in_place):
        views = layout.assign_views(graph, io_views, in_place)
        intermediates = [tensor for tensor in list_computed_tensors(graph) if tensor not in graph.outputs]
        return views | {
            later: views[earlier]
            for earlier, later in combinations(intermediates, 2)
            if (earlier.shape, earlier.dtype) == (later.shape, later.dtype)
        }

    monkeypatch.setattr("neonlite.compiler.cpu.schedule.scheduler.assign_views", assign_views_ignoring_lifetimes)
    assert any(list(iter_clobbered_reads(schedule)) for schedule in schedule_sample_graphs())
