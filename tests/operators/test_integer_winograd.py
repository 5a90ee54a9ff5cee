"""Tests that Winograd's method gives 8-bit convolutions exactly the bits of the direct method."""

import itertools

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.schedule import integer_winograd_candidates
from neonlite.converter.writer import SAME, VALID
from neonlite.graph.tensor import F32, I8, I16, I32, U8, get_limits
from neonlite.kernels.cpu.winograd.integer_lowering import IntegerWinogradMethod
from neonlite.kernels.cpu.winograd.integer_matrices import (
    INTEGER_MATRICES,
    TILE_OF_4,
    get_inverse_scale,
    get_shift,
)
from neonlite.kernels.targets import BOARDS, TARGETS, find_target, list_available_targets
from support.emulation import EMULATED_CORES, TARGETS_BY_CORE
from support.harness import (
    assert_same_bits,
    attach_delegate,
    create_emulated_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.inspection import schedule_net
from support.net import Net, build_window_fields

pytestmark = pytest.mark.kernels
[AVX2] = (target for target in TARGETS if target.name == "avx2")
NATIVE_TARGETS = [target for target in list_available_targets() if target.isa.winograd_micro_kernel]
CORE_TARGETS = {core: find_target(TARGETS_BY_CORE[core], allow_cross_compile=True) for core in EMULATED_CORES}


@pytest.fixture
def force_winograd(monkeypatch):
    """Return a function that makes the scheduler use Winograd's method, with a layout that `predicate` accepts."""
    rank_items = integer_winograd_candidates._rank_items

    def force_layout(predicate=lambda layout: True):
        def filter_items(*arguments):
            return [item for item in rank_items(*arguments) if predicate(item.layout)]

        monkeypatch.setattr(integer_winograd_candidates, "MIN_GAIN", 1e-3)
        monkeypatch.setattr(integer_winograd_candidates, "_rank_items", filter_items)

    return force_layout


def list_winograd_methods(net, target):
    methods = (choice.method for choice in schedule_net(net, target).choices.values())
    return [method for method in methods if isinstance(method, IntegerWinogradMethod)]


def iter_winograd_interpreters(net, thread_count=1):
    """Yield an interpreter for each native target and emulated core, and assert that it uses the method if it can."""
    model = net.to_bytes()
    for target in NATIVE_TARGETS:
        assert list_winograd_methods(net, target)
        delegate = neonlite.Delegate(target=target.name, cache_dir="", disable_tflite_runtime_fallback=True)
        yield attach_delegate(model, delegate, num_threads=thread_count)
    for core, target in CORE_TARGETS.items():
        assert list_winograd_methods(net, target) or not target.isa.winograd_micro_kernel
        yield create_emulated_interpreter(core, model)


def assert_matches_direct_method(net, thread_count=1):
    direct = attach_delegate(net.to_bytes(), neonlite.Delegate(cache_dir="", schedule="*=direct"))
    inputs = generate_random_inputs(direct)
    expected = run_inference(direct, inputs)
    for interpreter in iter_winograd_interpreters(net, thread_count):
        assert_same_bits(run_inference(interpreter, inputs), expected)


def build_convolution(shape, output_channels, dtype=I8, **settings):
    net = Net(dtype)
    return net.finish(net.add_conv(net.add_random_input(*shape), shape[-1], output_channels, size=3, **settings))


@pytest.mark.parametrize("matrices", INTEGER_MATRICES)
def test_matrices_give_scaled_sums(matrices):
    weights = np.take(matrices.weights, range(matrices.point_count), axis=0, mode="clip")
    products = np.einsum("op,pt,pi->oti", matrices.output, weights, matrices.input)
    expected = np.zeros_like(products)
    for output, tap in itertools.product(range(matrices.tile_size), range(3)):
        expected[output, tap, output * matrices.stride + tap] = matrices.scale
    np.testing.assert_array_equal(products, expected)
    assert get_inverse_scale(matrices) * matrices.scale**2 % 2**32 == 1 << get_shift(matrices)


@pytest.mark.parametrize(
    ("shape", "output_channels", "settings", "matrices", "transforms_weights"),
    [
        ((6, 1, 1, 8), 8, {}, TILE_OF_4, True),
        ((2, 11, 10, 33), 37, {}, TILE_OF_4, False),
        ((1, 5, 7, 47), 19, {"dtype": U8}, TILE_OF_4, True),
        ((1, 7, 139, 9), 12, {"padding": VALID}, TILE_OF_4, True),
        ((1, 6, 9, 131), 24, {}, TILE_OF_4, True),
        ((1, 7, 8, 24), 16, {}, TILE_OF_4, True),
        ((1, 21, 18, 17), 21, {"stride": 2}, None, True),
        ((1, 13, 16, 16), 32, {"stride": 2, "padding": VALID}, None, False),
    ],
)
def test_partial_tiles_and_channels(shape, output_channels, settings, matrices, transforms_weights, force_winograd):
    force_winograd(
        lambda layout: matrices in (layout.vertical, None) and layout.transforms_weights == transforms_weights
    )
    assert_matches_direct_method(build_convolution(shape, output_channels, **settings), thread_count=3)


def test_layers_with_equal_weights_keep_their_own_biases(force_winograd):
    force_winograd()
    net = Net(I8)
    x = net.add_random_input(1, 5, 6, 16)
    weights = net.add_constant(net.random.integers(-127, 128, (16, 3, 3, 16), I8), 0.001, 0)
    biases = [net.add_constant(np.full(16, value, I32), 0.00005, 0) for value in (-20_000, 30_000)]
    net.finish(*(net.add_op("CONV_2D", [x, weights, bias], "Conv2D", **build_window_fields()) for bias in biases))
    assert_matches_direct_method(net)


@pytest.mark.parametrize("target", NATIVE_TARGETS, ids=lambda target: target.name)
def test_cascade_matches_direct_method(target, force_winograd, monkeypatch):
    force_winograd()
    monkeypatch.setattr(type(target.isa), "band_bytes", 64 * 1024)
    net = Net(I8)
    x = net.add_conv(net.add_random_input(1, 150, 50, 8), 8, 16, size=3)
    net.finish(net.add_conv(net.add_conv(x, 16, 16, size=3, stride=2), 16, 8, size=3))
    schedule = schedule_net(net, target)
    assert any(
        isinstance(schedule.choices[group].method, IntegerWinogradMethod)
        for group in schedule.bands
        if group in schedule.choices
    )
    assert_matches_direct_method(net, thread_count=3)


def test_dynamic_range_layer_with_residual_in_place(force_winograd):
    force_winograd()
    net = Net()
    x = net.add_op("ABS", [net.add_random_input(2, 9, 10, 16)])
    sums = net.add_conv(x, 16, 16, size=3, weights={"quantized": True}, padding=SAME)
    net.finish(net.add_op("ADD", [sums, x], "Add"))
    assert net.dtypes[-1] == F32
    for target in NATIVE_TARGETS:  # Float epilogues round differently on each target.
        assert list_winograd_methods(net, target)
        interpreters = [
            attach_delegate(net.to_bytes(), neonlite.Delegate(target=target.name, cache_dir="", schedule=schedule))
            for schedule in ("*=direct", "*=winograd")
        ]
        inputs = generate_random_inputs(interpreters[0])
        assert_same_bits(*(run_inference(interpreter, inputs) for interpreter in interpreters))


@pytest.mark.parametrize(
    ("dtype", "weight_zero_point", "channel_count"), [(I8, 0, 227), (I8, 0, 600), (U8, 128, 114), (U8, 28, 320)]
)
def test_extreme_sums_are_exact(dtype, weight_zero_point, channel_count, force_winograd):
    """The input has each sign pattern that maximizes a transformed input, and the weights do likewise.

    Output channel i has a bias that cancels its sum at one output of image i, and one step of the output is one unit
    of the sum, so that an error in any bit shows.
    """
    force_winograd(lambda layout: layout.vertical is TILE_OF_4)
    low, high = get_limits(dtype)

    def list_patterns(matrix, rows):
        signs = [np.outer(matrix[row], matrix[column]) for row, column in rows]
        patterns = [np.full(signs[0].shape, low), np.full(signs[0].shape, high)]
        return patterns + [np.where(sign * direction > 0, high, low) for sign in signs for direction in (1, -1)]

    images = np.array(list_patterns(TILE_OF_4.input, [(0, 0), (1, 1), (2, 2), (5, 5), (1, 2)]))
    filters = np.array(list_patterns(TILE_OF_4.weights, [(0, 0), (1, 1), (2, 2), (4, 4), (1, 2)]))
    pairs = np.array(list(itertools.product(range(len(images)), range(len(filters)))))
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2))
    sums = np.einsum("byxhw,ohw->byxo", windows, filters[pairs[:, 1]] - weight_zero_point) * channel_count
    channels = np.arange(len(pairs))
    bias = 100 - sums[pairs[:, 0], channels % 4, channels // 4 % 4, channels]

    net = Net(dtype)
    x = np.repeat(images[..., None], channel_count, 3).astype(dtype)
    weights = np.repeat(filters[pairs[:, 1], :, :, None], channel_count, 3).astype(dtype)
    inputs = [
        net.add_fixed_input(x, 1.0, 0),
        net.add_constant(weights, 1.0, weight_zero_point),
        net.add_constant(bias.astype(I32), 1.0, 0),
    ]
    net.finish(net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields(padding=VALID)))
    for interpreter in iter_winograd_interpreters(net):
        assert_same_bits(run_inference(interpreter, [x]), [(sums + bias).clip(low, high).astype(dtype)])


def test_operands_that_overflow_int16_use_direct_method(force_winograd):
    force_winograd(lambda layout: layout.vertical is TILE_OF_4)
    shape, values = (1, 16, 16, 32), np.full((32, 3, 3, 32), 255, U8)
    assert list_winograd_methods(build_convolution(shape, 32, U8, weights={"values": values, "zero_point": 28}), AVX2)
    for net in (
        build_convolution(shape, 32, U8, weights={"values": values, "zero_point": 27}),
        build_convolution(shape, 32, I16),
    ):
        assert not list_winograd_methods(net, AVX2)


def test_cost_model_selects_method_only_where_it_gains():
    wide, shallow = build_convolution((1, 40, 40, 64), 64), build_convolution((1, 40, 40, 3), 64)
    for target in (BOARDS["pi3"], BOARDS["pi4"], BOARDS["pi4-32"], AVX2):
        assert list_winograd_methods(wide, target)
        assert not list_winograd_methods(shallow, target)
        assert not list_winograd_methods(build_convolution((1, 1, 1, 64), 64), target)
    assert not list_winograd_methods(wide, BOARDS["pi5"])
