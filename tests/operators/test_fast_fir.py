"""Tests strided float convolutions by the fast FIR method."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.schedule import fast_fir_candidates
from neonlite.converter.writer import VALID
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import F16, F32
from neonlite.kernels.cpu.fast_fir.terms import build_axis_terms
from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import (
    EPSILON,
    TARGETS,
    assert_matches_reference,
    assert_same_bits,
    create_delegated_interpreter,
    run_inference,
)
from support.inspection import schedule_net
from support.net import Net, build_window_fields, generate_values

pytestmark = pytest.mark.kernels
METHOD = "fir 2x2"
INPUT_SHAPE, WEIGHT_SHAPE = (1, 21, 45, 33), (45, 3, 3, 33)


@pytest.fixture(autouse=True)
def prefer_fast_fir(monkeypatch):
    """Select the method wherever it is allowed, since its cost for these small layers depends on the target."""
    monkeypatch.setattr(fast_fir_candidates, "COST_MARGIN", 0.01)


def get_program_methods():
    program = get_live_partitions()[-1].plans[-1].executable.compiled.program
    return {label.method for label in program.labels}


def generate_operands():
    random = np.random.default_rng(0)
    return generate_values(INPUT_SHAPE, F32, random), generate_values(WEIGHT_SHAPE, F32, random) / 64


def compile_convolution(weights, expected_method=METHOD, thread_count=1, **options):
    """Return a function that convolves its argument with `weights` at stride 2, and adds a bias of one."""
    net = Net()
    bias = net.add_constant(np.ones(len(weights), F32))
    inputs = [net.add_random_input(*INPUT_SHAPE), net.add_constant(weights), bias]
    net.add_outputs(net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields(stride=2, padding=VALID)))
    delegate = neonlite.Delegate(cache_dir="", disable_tflite_runtime_fallback=True, **options)
    interpreter = create_delegated_interpreter(net.to_bytes(), delegate, num_threads=thread_count)
    interpreter.allocate_tensors()
    assert expected_method in get_program_methods()
    return lambda x: run_inference(interpreter, [x])[0]


def compute_direct_sums(x, weights):
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))[:, ::2, ::2]
    with np.errstate(invalid="ignore"):
        return np.einsum("byxihw,ohwi->byxo", windows, weights.astype(float)) + 1


def assert_matches_direct_sums(actual, x, weights, relative_tolerance=16 * EPSILON):
    """Assert that the error of each output in `actual` is small relative to that output's own products."""
    expected, magnitude = compute_direct_sums(x, weights), compute_direct_sums(np.abs(x), np.abs(weights))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert (np.abs(actual[is_finite] - expected[is_finite]) <= relative_tolerance * magnitude[is_finite]).all()


@pytest.mark.parametrize(("window_size", "stride"), [(3, 2), (4, 2), (5, 2), (6, 2), (7, 2), (7, 4), (5, 1)])
def test_terms_sum_to_two_adjacent_outputs(window_size, stride):
    random = np.random.default_rng(0)
    x, taps = random.integers(-99, 99, window_size + stride), random.integers(-99, 99, window_size)
    terms = build_axis_terms(window_size, stride)
    inputs = np.array([x[index] - (0 if other is None else x[other]) for index, other in terms.inputs])
    weights = np.array([taps[list(indices)].sum() for indices in terms.weights])
    own_count = terms.own_count
    shared = inputs[2 * own_count :] @ weights[window_size:]
    assert inputs[:own_count] @ weights[:own_count] + shared == x[:window_size] @ taps
    assert inputs[own_count : 2 * own_count] @ weights[terms.shared_count : window_size] + shared == x[stride:] @ taps


@pytest.mark.parametrize(
    ("input_shape", "output_channels", "size", "stride"),
    [
        ((2, 12, 43, 19), 70, 3, 2),
        ((1, 8, 4, 130), 81, 3, 2),
        ((1, 8, 12, 3), 24, 7, 2),
        ((1, 8, 22, 16), 33, (5, 3), (2, 1)),
    ],
    ids=["partial vectors", "one tile and several panels", "three channels", "unequal axes"],
)
def test_matches_reference_with_a_residual_and_a_long_epilogue(input_shape, output_channels, size, stride):
    net = Net()
    y = net.add_conv(net.add_random_input(*input_shape), input_shape[-1], output_channels, size, stride=stride)
    residual = net.add_op("ABS", [net.add_random_input(input_shape[0], 1, 1, output_channels)])
    net.add_outputs(net.add_op("ADD", [net.add_op("MUL", [y, net.add_op("LOGISTIC", [y])], "Mul"), residual], "Add"))
    assert_matches_reference(net)
    interpreter = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(cache_dir=""))
    interpreter.allocate_tensors()
    assert METHOD in get_program_methods()
    assert_no_out_of_bounds_access(get_live_partitions()[-1:])


@pytest.mark.parametrize("target", TARGETS)
def test_extreme_inputs_match_direct_convolution(target):
    base_image, weights = generate_operands()
    weights[:, 0, 0, 0] = weights[:, 2, 2, 32] = 0
    convolve = compile_convolution(weights, target=target)
    for value in (0, 1e-20, -1e37, 1e12, np.inf, -np.inf, np.nan):
        x = base_image.copy()
        x[0, 2, 6, 0] = x[0, 10, 14, 32] = x[0, -1, -1, 5] = x[0, 14:, :5, 7] = value
        assert_matches_direct_sums(convolve(x), x, weights)


def test_the_option_schedule_selects_the_method(monkeypatch):
    monkeypatch.setattr(fast_fir_candidates, "COST_MARGIN", 100)
    compile_convolution(generate_operands()[1], schedule="*=fir")


def test_zero_window_gives_exactly_the_bias_at_any_thread_count():
    x, weights = generate_operands()
    x[:, 2:9, 4:11] = 0
    actual = compile_convolution(weights)(x)
    assert (actual[0, 1:4, 2:5] == 1).all()
    assert_same_bits([compile_convolution(weights, thread_count=3)(x)], [actual])


@pytest.mark.parametrize("kind", ["sparse", "integer", "huge"])
def test_weights_that_would_lose_exact_sums_select_direct_convolution(kind):
    _, weights = generate_operands()
    if kind == "sparse":
        weights[:, 2] = 0
    elif kind == "integer":
        weights = np.rint(weights * 64) * 2 + 1
    else:
        weights[0, 0, 0, 0] = 1e5
    compile_convolution(weights, "direct")


@pytest.mark.parametrize(
    ("size", "input_channels", "expected_method"), [(40, 32, METHOD), (38, 32, "direct"), (40, 3, "direct")]
)
def test_method_is_the_default_for_even_outputs_with_many_channels(size, input_channels, expected_method, monkeypatch):
    monkeypatch.undo()
    net = Net()
    net.add_outputs(net.add_conv(net.add_random_input(1, size, size, input_channels), input_channels, 32, 3, stride=2))
    assert [choice.method.name for choice in schedule_net(net).choices.values()] == [expected_method]


@pytest.mark.usefixtures("float16_target")
def test_float16_matches_direct_convolution():
    x, weights = generate_operands()
    x[:, 2:9, 4:11] *= 1e-3
    actual = compile_convolution(weights, reduce_fp32_to_fp16=True)(x)
    # Three additions follow the products, and each rounds the bias by up to half an epsilon.
    assert_matches_direct_sums(actual, x, weights, 2 * np.finfo(F16).eps)
    assert np.std(actual - compute_direct_sums(x, weights)) > 64 * EPSILON
