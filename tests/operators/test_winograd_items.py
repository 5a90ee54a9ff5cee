"""Tests each tile of float Winograd with each division into items, at the seams of that division."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu import group_lowering
from neonlite.compiler.cpu.schedule import winograd_candidates
from neonlite.converter.writer import VALID
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import F32
from support.harness import (
    EPSILON,
    assert_same_bits,
    create_delegated_interpreter,
    iter_target_interpreters,
    run_inference,
)
from support.net import Net, build_window_fields, generate_values

pytestmark = pytest.mark.kernels
HALF_EPSILON = float(np.finfo(np.float16).eps)


@pytest.fixture
def force_item(monkeypatch):
    """Return a function that gives later layers one item, and returns the list of the methods that get lowered."""
    rank_items, lower_winograd = winograd_candidates._rank_items, group_lowering.lower_winograd

    def set_item(tile_shape, transforms_weights, extents, panel_blocks, shares_inputs=False):
        lowered_methods = []

        def rank_one_item(spec, *family):
            if family != (tile_shape, transforms_weights):
                return []
            base = rank_items(spec, *family)[0].layout
            panel_channels = min(panel_blocks * base.weight_format.block, spec.output_channels)
            layout = winograd_candidates._resize_item(base, extents, panel_channels)
            return [winograd_candidates._RankedItem(1, layout, shares_inputs)]

        def record_method(layer, views, method):
            lowered_methods.append(method)
            return lower_winograd(layer, views, method)

        monkeypatch.setattr(winograd_candidates, "_rank_items", rank_one_item)
        monkeypatch.setattr(group_lowering, "lower_winograd", record_method)
        return lowered_methods

    return set_item


def build_case(output_shape, input_channels, outlier=1e4):
    """Return a convolution, an input with zeros and with an `outlier` in its last tile, the sums, and their scales."""
    random = np.random.default_rng(0)
    batch, height, width, output_channels = output_shape
    x = generate_values((batch, height + 2, width + 2, input_channels), F32, random)
    x[0, 1:5, 2:5] = 0
    x[-1, -1, -1, -1] = outlier
    weights = generate_values((output_channels, 3, 3, input_channels), F32, random) / 64
    bias = generate_values(output_channels, F32, random) / 8
    net = Net()
    inputs = [net.add_random_input(*x.shape), net.add_constant(weights), net.add_constant(bias)]
    net.finish(net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields(padding=VALID)))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))
    expected = np.einsum("byxihw,ohwi->byxo", windows, weights.astype(float)) + bias
    scales = np.abs(windows).max((3, 4, 5))[..., None] * np.abs(weights).sum((1, 2, 3)) + np.abs(bias)
    return net, x, expected, scales


@pytest.mark.parametrize(
    ("output_shape", "input_channels", "item"),
    [
        pytest.param((1, 1, 1, 1), 1, ((4, 4), False, (1, 4, 1), 1), id="one output"),
        pytest.param((3, 5, 6, 9), 7, ((4, 2), False, (3, 8, 6), 9), id="three images in an item"),
        pytest.param((1, 11, 13, 35), 70, ((4, 4), True, (1, 8, 8), 9), id="strips and chunks"),
        pytest.param((4, 7, 5, 83), 18, ((4, 4), True, (2, 8, 5), 1, True), id="shared inputs"),
        pytest.param((1, 9, 7, 48), 16, ((2, 2), False, (1, 4, 7), 1, True), id="shared inputs in bands"),
    ],
)
def test_item_matches_direct_sums(output_shape, input_channels, item, force_item):
    net, x, expected, scales = build_case(output_shape, input_channels)
    lowered_methods = force_item(*item)
    for interpreter in iter_target_interpreters(net):
        [actual] = run_inference(interpreter, [x])
        assert (np.abs(actual - expected) <= 4 * EPSILON * scales).all()
    assert lowered_methods


def test_bits_depend_on_neither_the_item_nor_the_threads_nor_symbolic_sizes(force_item):
    net, x, _, _ = build_case((2, 10, 15, 50), 20)

    def run_with_item(thread_count, inputs, *item):
        lowered_methods = force_item((4, 4), False, *item)
        # A pattern that matches no layer keeps this interpreter from reusing the code of an earlier one.
        delegate = neonlite.Delegate(
            cache_dir="", disable_tflite_runtime_fallback=True, schedule=f"unused {thread_count}=direct"
        )
        interpreter = create_delegated_interpreter(net.to_bytes(), delegate, num_threads=thread_count)
        outputs = [run_inference(interpreter, [values]) for values in inputs]
        assert lowered_methods
        return outputs[-1], get_live_partitions()[-1].plans[-1].executable.compiled.is_symbolic

    expected, _ = run_with_item(1, [x], (2, 12, 15), 1, True)
    assert_same_bits(run_with_item(2, [x], (1, 4, 15), 2)[0], expected)
    net.subgraph.tensors[net.subgraph.inputs[0]].shapeSignature = [-1, -1, -1, 20]
    actual, is_symbolic = run_with_item(3, [x[:1, :7, :10], x], (1, 8, 8), 9)
    assert is_symbolic
    assert_same_bits(actual, expected)


@pytest.mark.usefixtures("float16_target")
@pytest.mark.parametrize(
    "item", [((4, 4), False, (1, 4, 13), 9), ((4, 2), True, (1, 12, 13), 1, True)], ids=["4x4", "4x2 on the fly"]
)
def test_float16_item_matches_direct_sums(item, force_item):
    # No input up to this outlier overflows in the input transform.
    net, x, expected, scales = build_case((1, 11, 13, 43), 70, outlier=2000)
    lowered_methods = force_item(*item)
    delegate = neonlite.Delegate(cache_dir="", disable_tflite_runtime_fallback=True, reduce_fp32_to_fp16=True)
    [actual] = run_inference(create_delegated_interpreter(net.to_bytes(), delegate), [x])
    assert {method.layout.sum_dtype for method in lowered_methods} >= {np.dtype(np.float16)}
    np.testing.assert_array_equal(actual, actual.astype(np.float16))  # No overflow has repeated it in float32.
    assert (np.abs(actual - expected) <= HALF_EPSILON * scales).all()
