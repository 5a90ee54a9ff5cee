"""Tests that each specialized method for computing a layer is selected where it should be, and is correct."""

from dataclasses import replace

import neonlite
import numpy as np
import pytest
from neonlite.cli.mobilenet import build_mobilenet_v2
from neonlite.compiler.cpu.cache_traffic import estimate_cache_traffic
from neonlite.compiler.cpu.pipeline import lower_and_plan_memory, optimize_and_schedule
from neonlite.compiler.settings import Settings
from neonlite.converter.writer import RELU6
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import BYTES, F32, I8, I16
from neonlite.kernels.targets import BOARDS, find_target
from support.forced_cascades import force_cascades
from support.fuzzing import create_delegate_for_target
from support.harness import (
    TARGETS,
    TYPES,
    assert_matches_reference,
    assert_same_bits,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    iter_target_interpreters,
    run_inference,
)
from support.models import build_few_channel_convolutions, build_sparse_convolution
from support.net import Net


def lower_latest_partition():
    """Return the lowered program and memory plan of the most recently created partition."""
    partition = get_live_partitions()[-1]
    [(_, graph)] = partition.iter_graphs()
    return lower_and_plan_memory(optimize_and_schedule(graph, partition.settings))


def get_micro_kernel_names():
    launches = (launch for block in lower_latest_partition().blocks for stage in block.stages for launch in stage)
    kernels = (getattr(launch.kernel, "weight_format", launch.kernel) for launch in launches)
    return {type(getattr(kernel, "micro_kernel", kernel)).__name__ for kernel in kernels}


def build_inverted_residuals(dtype):
    """Return a net with two MobileNet v2 blocks, of strides 1 and 2."""
    net = Net(dtype)
    x = net.add_conv(net.add_random_input(1, 45, 14, 3), 3, 8, size=3)
    for stride in (1, 2):
        expanded = net.add_conv(x, 8, 40, activation=RELU6)
        projected = net.add_conv(net.add_depthwise(expanded, 40, stride=stride, activation=RELU6), 40, 8)
        shortcut = x if stride == 1 else net.add_pool("MAX_POOL_2D", x, 3, stride=2)
        x = net.add_op("ADD", [shortcut, projected], "Add")
    return net.finish(x)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [*TYPES, I16], ids=str)
def test_layers_with_few_channels_use_the_narrow_micro_kernel(dtype):
    net = build_few_channel_convolutions(dtype)
    assert_matches_reference(net)
    for target, _ in zip(TARGETS, iter_target_interpreters(net)):
        # The 8-bit micro-kernels of these targets cannot split one accumulator across several lanes.
        has_narrow_kernel = dtype not in BYTES or target not in ("portable", "neon", "neon-in-order")
        assert ("NarrowMicroKernel" in get_micro_kernel_names()) == has_narrow_kernel


@pytest.mark.kernels
def test_sparse_method_is_selected_and_propagates_non_finite_inputs():
    net = build_sparse_convolution()
    assert_matches_reference(net)
    interpreter = create_delegated_interpreter(net.to_bytes())
    assert "SparseProduct" in get_micro_kernel_names()
    [x] = generate_random_inputs(interpreter)
    x[0, 2, 3, 85] = np.inf
    x[0, 12, 10, 80] = np.nan
    [actual] = run_inference(interpreter, [x])
    [expected] = run_inference(create_reference_interpreter(net.to_bytes()), [x])
    assert np.isnan(actual).sum() > 100
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))


@pytest.mark.kernels
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_banded_execution_is_bit_identical_and_needs_a_smaller_arena(dtype, target):
    model = build_inverted_residuals(dtype).to_bytes()
    default_target = find_target(target)
    unbanded = create_delegated_interpreter(model, create_delegate_for_target(default_target), num_threads=3)
    expected = run_inference(unbanded, generate_random_inputs(unbanded))
    arena_bytes = lower_latest_partition().arena_bytes
    del unbanded
    band_bytes = arena_bytes // 2
    small_cache_target = replace(
        default_target, cache_bytes=default_target.cache_bytes * band_bytes // default_target.isa.band_bytes
    )
    banded = create_delegated_interpreter(model, create_delegate_for_target(small_cache_target), num_threads=3)
    assert_same_bits(run_inference(banded, generate_random_inputs(banded)), expected)
    [plan] = get_live_partitions()[-1].plans
    assert plan.executable.arena_bytes < 0.9 * arena_bytes


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
def test_banding_halves_the_cache_traffic_of_mobilenet(dtype):
    _interpreter = create_delegated_interpreter(build_mobilenet_v2(dtype))  # It owns the constants of the graph.
    [(_, graph)] = get_live_partitions()[-1].iter_graphs()
    cache_bytes = 2**19

    def estimate_traffic():
        settings = Settings(replace(BOARDS["pi5"], cache_bytes=cache_bytes))
        return estimate_cache_traffic(lower_and_plan_memory(optimize_and_schedule(graph, settings)), cache_bytes)

    weight_bytes = 3.4e6 * dtype.itemsize  # Every schedule must load the weights.
    with force_cascades(0):
        unbanded_traffic = estimate_traffic()
    assert weight_bytes < estimate_traffic() < unbanded_traffic / 2


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("option", "micro_kernel", "targets", "significand_bits"),
    [
        ("reduce-fp32-to-fp16", "HalfMicroKernel", ("neon-dot", "neon-i8mm"), 11),
        ("enable-fast-math", "BrainFloatMicroKernel", ("neon-i8mm",), 8),
    ],
)
def test_reduced_precision_is_used_only_on_targets_that_support_it(
    option, micro_kernel, targets, significand_bits, caplog
):
    net = build_inverted_residuals(F32)
    y = net.add_conv(net.add_conv(net.subgraph.outputs[0], 8, 36, size=3), 36, 33, size=3)
    y = net.add_op("PRELU", [y, net.add_random_constant(33)])
    model = net.finish(net.add_op("BATCH_MATMUL", [net.add_op("TANH", [y]), y], "BatchMatMul", adjY=True), y).to_bytes()
    interpreter = create_delegated_interpreter(model, neonlite.Delegate({option: "True", "target": TARGETS[0]}))
    is_supported = TARGETS[0] in targets
    assert (micro_kernel in get_micro_kernel_names()) == is_supported
    assert ("runs float32" in caplog.text) == ("fp16" in option and not is_supported)
    # Each of about twelve layers may round its operands or sums a few times.
    relative_tolerance = 16 * 2.0 ** -(significand_bits if is_supported else 18)
    inputs = generate_random_inputs(interpreter)
    actual_outputs = run_inference(interpreter, inputs)
    expected_outputs = run_inference(create_reference_interpreter(model), inputs)
    for actual, expected in zip(actual_outputs, expected_outputs):
        assert np.std(actual - expected) < relative_tolerance * np.std(expected)


@pytest.mark.kernels
def test_long_float16_sum_keeps_its_small_terms():
    """A sequential float16 sum would lose terms below 0.5 once it reaches 1,024."""
    net = Net()
    x, weights = np.split(np.random.default_rng(0).uniform(0.5, 0.7, (24, 4099)).astype(F32), [5])
    y = net.add_op("FULLY_CONNECTED", [net.add_fixed_input(x), net.add_constant(weights)], "FullyConnected")
    model = net.finish(y).to_bytes()
    delegate = neonlite.Delegate(reduce_fp32_to_fp16=True, target=TARGETS[0], disable_tflite_runtime_fallback=True)
    [actual] = run_inference(create_delegated_interpreter(model, delegate), [x])
    [expected] = run_inference(create_reference_interpreter(model), [x])
    np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_elementwise_layers_with_few_channels_and_per_channel_constants():
    net = Net()
    centered = net.add_op("SUB", [net.add_random_input(1, 12, 35, 3), net.add_random_constant(3)], "Sub")
    scaled = net.add_op("MUL", [centered, net.add_random_constant(3)], "Mul")
    assert_matches_reference(net.finish(scaled), steps=0)


def test_copies_of_long_rows():
    net = Net(I8)
    x = net.add_random_input(5, 40_000)
    concatenated = net.add_op("CONCATENATION", [x, x], "Concatenation", axis=1)
    gathered = net.add_op("GATHER", [x, net.add_fixed_input(np.array([4, 0], np.int32))], "Gather")
    assert_matches_reference(net.finish(concatenated, gathered), steps=0)
