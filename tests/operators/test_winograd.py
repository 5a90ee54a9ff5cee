"""Tests Winograd convolution on values for which its transforms would overflow or fail to cancel."""

import neonlite
import numpy as np
import pytest
from neonlite.converter.writer import VALID
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import F32
from support.harness import EPSILON, TARGETS, assert_same_bits, create_delegated_interpreter, run_inference
from support.net import Net, build_window_fields, generate_values

pytestmark = pytest.mark.kernels
INPUT_CHANNELS, OUTPUT_CHANNELS = 33, 37
MAX_FLOAT = float(np.finfo(F32).max)


def generate_operands(random, batch_size=1):
    """Return an input that has partial tiles along both axes, and dense weights."""
    x = generate_values((batch_size, 23, 21, INPUT_CHANNELS), F32, random)
    return x, generate_values((OUTPUT_CHANNELS, 3, 3, INPUT_CHANNELS), F32, random)


def generate_sparse_operands():
    """Return an input that has partial tiles along both axes, and weights of which a third are zero."""
    random = np.random.default_rng(0)
    weights = generate_values((OUTPUT_CHANNELS, 3, 3, INPUT_CHANNELS), F32, random) / 64
    x = generate_values((1, 23, 21, INPUT_CHANNELS), F32, random)
    return x, weights * (random.random(weights.shape) > 1 / 3)


def compute_direct_sums(x, weights):
    """Return the VALID convolution of `x` and `weights` in float64, with no bias."""
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))
    return np.einsum("byxihw,ohwi->byxo", windows, weights.astype(float))


def build_convolution(input_shape, weights, bias):
    """Return a net whose output is the convolution itself, as when a consumer that needs exact sums is on the host."""
    net = Net()
    inputs = [
        net.add_random_input(*input_shape),
        net.add_constant(weights.astype(F32)),
        net.add_constant(bias.astype(F32)),
    ]
    return net.finish(net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields(padding=VALID)))


def create_interpreter(net, expected_method, caplog, thread_count=1, **options):
    """Return an allocated interpreter for `net`, and assert that the compiler chose `expected_method`."""
    caplog.set_level("DEBUG", "neonlite")
    delegate = neonlite.Delegate(cache_dir="", disable_tflite_runtime_fallback=True, **options)
    interpreter = create_delegated_interpreter(net.to_bytes(), delegate, num_threads=thread_count)
    interpreter.allocate_tensors()
    assert f": {expected_method}" in caplog.text
    return interpreter


def compile_residual_convolution(input_shape, weights, caplog, expected_method="winograd 4x4", **options):
    """Return a function that convolves its argument with `weights` and a bias of one.

    The net also adds a residual of zeros, whose buffer the convolution's output may overwrite.
    """
    output_shape = (1, input_shape[1] - 2, input_shape[2] - 2, OUTPUT_CHANNELS)
    net = Net()
    bias = np.ones(OUTPUT_CHANNELS, F32)
    inputs = [net.add_random_input(*input_shape), net.add_constant(weights), net.add_constant(bias)]
    residual = net.add_op("ABS", [net.add_random_input(*output_shape)])
    sums = net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields(padding=VALID))
    net.add_outputs(net.add_op("ADD", [sums, residual], "Add"))
    interpreter = create_interpreter(net, expected_method, caplog, **options)
    return lambda x: run_inference(interpreter, [x, np.zeros(output_shape, F32)])[0]


def assert_matches_direct_sums(actual, x, weights):
    """Assert that `actual` is the convolution of `x` and `weights`, plus one.

    Each output's tolerance scales with its own products, so a huge input with a zero weight does not widen it.
    """
    with np.errstate(invalid="ignore"):
        expected = compute_direct_sums(x, weights) + 1
        magnitude = compute_direct_sums(np.abs(x), np.abs(weights)) + 1
    is_finite = np.isfinite(expected)
    assert magnitude[is_finite].max() < MAX_FLOAT  # Otherwise the result would depend on the order of summation.
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert (np.abs(actual[is_finite] - expected[is_finite]) <= 16 * EPSILON * magnitude[is_finite]).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("method", ["winograd 2x2", "winograd 4x4"])
def test_extreme_inputs_match_direct_convolution(target, method, caplog):
    base_image, weights = generate_sparse_operands()
    convolve = compile_residual_convolution(
        base_image.shape, weights, caplog, method, target=target, schedule=f"*={method}"
    )
    for value in (-MAX_FLOAT, 1e30, 1e12, np.inf, -np.inf, np.nan):
        x = base_image.copy()
        x[0, 8:10, 8:10, 0] = x[0, 3, 14, 32] = x[0, -1, -1, 5] = x[0, 14:, :5, 7] = value
        assert_matches_direct_sums(convolve(x), x, weights)


def test_extreme_inputs_do_not_affect_other_tiles_at_any_thread_count(caplog):
    base_image, weights = generate_sparse_operands()
    x = base_image.copy()
    x[0, 8:10, 9, 0] = -MAX_FLOAT
    is_unaffected = np.ones((21, 19), bool)
    is_unaffected[4:12, 4:12] = False
    options = {"schedule": "*=winograd 4x4"}  # A Pi 3's costs prefer the direct method for so small a layer.
    convolve = compile_residual_convolution(x.shape, weights, caplog, **options)
    convolve_in_parallel = compile_residual_convolution(x.shape, weights, caplog, thread_count=3, **options)
    assert_same_bits([convolve_in_parallel(x)], [convolve(x)])
    assert_same_bits([convolve(x)[0, is_unaffected]], [convolve(base_image)[0, is_unaffected]])


@pytest.mark.parametrize("value", [1e5, MAX_FLOAT / 16, np.inf, np.nan])
def test_extreme_weights_select_direct_convolution(value, caplog):
    x, weights = generate_sparse_operands()
    weights[3, 0, 1, 2] = value
    x[0, ::2, :, 2] = 0
    convolve = compile_residual_convolution(x.shape, weights, caplog, "direct")
    assert_matches_direct_sums(convolve(x), x, weights)


def assert_error_is_bounded_by_windows(actual, x, weights, relative_tolerance):
    window_maxima = np.lib.stride_tricks.sliding_window_view(np.abs(x).max(3), (3, 3), (1, 2)).max((3, 4))
    tolerance = relative_tolerance * window_maxima[..., None] * np.abs(weights).sum((1, 2, 3))
    assert (np.abs(actual - compute_direct_sums(x, weights)) <= tolerance).all()


def create_region_mask(shape):
    """Return a mask with regions at every offset within a tile, in partial tiles, and as small as one window."""
    mask = np.zeros(shape, bool)
    mask[:, 2:13, 3:12] = mask[:, 15:18, 1:4] = mask[:, -4:, -7:] = mask[:, :3, -3:] = True
    return mask


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("method", ["winograd 2x2", "winograd 4x4"])
def test_error_is_bounded_by_the_values_in_each_window(target, method, caplog):
    random = np.random.default_rng(0)
    base_image, weights = generate_operands(random, batch_size=2)
    weights /= 64
    net = build_convolution(base_image.shape, weights, np.zeros(OUTPUT_CHANNELS))
    interpreter = create_interpreter(net, method, caplog, target=target, schedule=f"*={method}")
    mask = create_region_mask(base_image.shape)
    images = [np.where(mask, base_image * scale, base_image) for scale in (0, 1e-25, 1e-4, 1e-2, 1e3)]
    images += [
        np.where(mask & (np.arange(INPUT_CHANNELS) == INPUT_CHANNELS - 1), value, base_image) for value in (-9999, 1e6)
    ]
    images.append(base_image * (random.random((*base_image.shape[:3], 1)) < 0.03))
    for x in images:
        assert_error_is_bounded_by_windows(run_inference(interpreter, [x.astype(F32)])[0], x, weights, 16 * EPSILON)


@pytest.mark.parametrize("target", TARGETS)
def test_zero_window_gives_exactly_the_bias_and_nan_propagates(target, caplog):
    random = np.random.default_rng(0)
    x, weights = generate_operands(random)
    bias = generate_values(OUTPUT_CHANNELS, F32, random)
    net = build_convolution(x.shape, weights, bias)
    interpreter = create_interpreter(net, "winograd", caplog, target=target, schedule="*=winograd")
    x[:, 2:13, 3:12] = 0
    x[0, 12, 11, 5] = np.nan
    expected = np.tile(bias, (9, 7, 1))
    expected[-1, -1] = np.nan
    np.testing.assert_array_equal(run_inference(interpreter, [x])[0][0, 2:11, 3:10], expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("pattern", ["channel groups", "causal taps", "random"])
def test_sum_of_zero_products_is_zero_in_a_nonzero_window(target, pattern, caplog):
    random = np.random.default_rng(0)
    x, weights = map(np.abs, generate_operands(random))
    if pattern == "channel groups":
        weights[::2, ..., :16] = x[:, 2:13, 3:12, 16:] = 0
    elif pattern == "causal taps":
        weights[:, 2] = x[:, 2:13] = 0
    else:
        weights *= random.random(weights.shape) < 0.3
        x *= random.random(x.shape) < 0.01
    net = build_convolution(x.shape, weights, np.zeros(OUTPUT_CHANNELS))
    [actual] = run_inference(create_interpreter(net, "winograd", caplog, target=target, schedule="*=winograd"), [x])
    expected = compute_direct_sums(x, weights)
    assert (expected == 0).mean() > 0.05
    np.testing.assert_array_equal(np.sign(actual), np.sign(expected))


def test_sum_of_zero_products_is_zero_despite_correlated_rounding_errors(caplog):
    x, weights = np.full((1, 18, 18, 256), 1.2345678, F32), np.full((16, 3, 3, 256), 0.1234567, F32)
    weights[:, :, 0] = 0
    net = build_convolution(x.shape, weights, np.zeros(16))
    interpreter = create_interpreter(net, "winograd 4x4", caplog, schedule="*=winograd 4x4")
    for seed in range(8):
        masked = x * (np.random.default_rng(seed).random((18, 1)) < 0.5)
        np.testing.assert_array_equal(
            run_inference(interpreter, [masked])[0] == 0, compute_direct_sums(masked, weights) == 0
        )


@pytest.mark.parametrize(
    ("max_integer", "scale", "filter_count"),
    [(1, 1, OUTPUT_CHANNELS), (127, 2.0**-7, OUTPUT_CHANNELS), (1000, 2.0**-40, OUTPUT_CHANNELS), (3, 1, 1)],
)
def test_integer_sums_are_exact(max_integer, scale, filter_count, caplog):
    random = np.random.default_rng(0)
    x = random.integers(-20, 21, (1, 23, 21, INPUT_CHANNELS)).astype(F32)
    _, weights = generate_sparse_operands()
    weights[-filter_count:] = scale * random.integers(
        -max_integer, max_integer + 1, (filter_count, 3, 3, INPUT_CHANNELS)
    )
    [actual] = run_inference(
        create_interpreter(build_convolution(x.shape, weights, np.zeros(OUTPUT_CHANNELS)), "direct", caplog), [x]
    )
    np.testing.assert_array_equal(actual[..., -filter_count:], compute_direct_sums(x, weights[-filter_count:]))


def test_integer_sums_stay_exact_before_batch_normalization(caplog):
    net = Net()
    random = np.random.default_rng(0)
    x, weights = (
        np.sign(generate_values(shape, F32, random)) for shape in ((1, 23, 21, 32), (OUTPUT_CHANNELS, 3, 3, 32))
    )
    scales, zeros = generate_values(OUTPUT_CHANNELS, F32, random), np.zeros(OUTPUT_CHANNELS, F32)
    inputs = [net.add_random_input(*x.shape), net.add_constant(weights), net.add_constant(zeros)]
    sums = net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields(padding=VALID))
    net.add_outputs(
        net.add_op("ADD", [net.add_op("MUL", [sums, net.add_constant(scales)], "Mul"), net.add_constant(zeros)], "Add")
    )
    [actual] = run_inference(create_interpreter(net, "direct", caplog), [x])
    np.testing.assert_array_equal(actual, compute_direct_sums(x, weights).astype(F32) * scales)


@pytest.mark.usefixtures("float16_target")
def test_float16_error_is_bounded_in_zero_and_small_regions(caplog):
    base_image, weights = generate_operands(np.random.default_rng(0))
    weights /= 64
    net = build_convolution(base_image.shape, weights, np.zeros(OUTPUT_CHANNELS))
    options = {"reduce_fp32_to_fp16": True, "schedule": "*=winograd"}
    interpreter = create_interpreter(net, "winograd", caplog, **options)
    for scale in (0, 1e-3):
        x = np.where(create_region_mask(base_image.shape), base_image * scale, base_image).astype(F32)
        assert_error_is_bounded_by_windows(run_inference(interpreter, [x])[0], x, weights, np.finfo(np.float16).eps)


def test_float16_weights_with_underflowed_filters_still_use_winograd(caplog):
    net = Net()
    random = np.random.default_rng(0)
    weights = generate_values((OUTPUT_CHANNELS, 3, 3, INPUT_CHANNELS), F32, random) / 64
    weights[0] = 0
    weights[1] *= 1e-5
    widened = net.add_op("DEQUANTIZE", [net.add_constant(weights.astype(np.float16))], output=(F32,), version=3)
    inputs = [
        net.add_random_input(1, 23, 21, INPUT_CHANNELS),
        widened,
        net.add_constant(np.zeros(OUTPUT_CHANNELS, F32)),
    ]
    create_interpreter(net.finish(net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields())), "winograd", caplog)


def test_direct_sums_do_not_depend_on_threads_or_on_symbolic_sizes(caplog):
    x, weights = generate_sparse_operands()
    x = np.where(create_region_mask(x.shape), x * F32.type(1e-3), x)
    x[:, 18:, :9] = 0
    net = build_convolution(x.shape, weights, np.zeros(OUTPUT_CHANNELS))
    options = {"schedule": "*=winograd 2x2"}
    expected = run_inference(create_interpreter(net, "winograd 2x2", caplog, **options), [x])
    net.subgraph.tensors[net.subgraph.inputs[0]].shapeSignature = [1, -1, -1, INPUT_CHANNELS]
    caplog.clear()
    symbolic = create_interpreter(net, "winograd 2x2", caplog, thread_count=3, **options)
    run_inference(symbolic, [x[:, :20, :18]])
    assert_same_bits(run_inference(symbolic, [x]), expected)
    assert get_live_partitions()[-1].plans[-1].executable.compiled.is_symbolic
