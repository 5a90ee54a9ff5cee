"""Tests fused attention: the graph patterns that it matches, masks, and both kernels."""

import neonlite
import numpy as np
import pytest
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.layers import Attention
from neonlite.graph.tensor import F16, F32, I8, I32
from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import (
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    create_builtin_interpreter,
    create_delegated_interpreter,
    generate_net_inputs,
    iter_target_interpreters,
    litert,
    run_inference,
)
from support.inspection import schedule_net
from support.net import generate_values
from support.transformer import Transformer, build_attention, build_band_mask

METHODS = ["attention along queries", "attention along keys"]
TOLERANCE_DEPTH = 400
"""Scores reach 20, and the softmax turns a score's absolute rounding error into a relative error of that size."""


def get_program_methods():
    """Return the methods of the most recently created partition's latest program."""
    program = get_live_partitions()[-1].plans[-1].executable.compiled.program
    return {label.method for label in program.labels}


def assert_attention_close(actual, expected):
    assert_close(actual, expected, depth=TOLERANCE_DEPTH, magnitude=2)


def check_attention(net, oracle=create_builtin_interpreter, expect_fusion=True):
    """Check the outputs of `net` against `oracle`, its memory accesses, and whether its attention is fused."""
    net.depth = TOLERANCE_DEPTH
    net.magnitude = 2
    assert_matches_reference(net, oracle=oracle)
    interpreter = create_delegated_interpreter(net.to_bytes())
    interpreter.allocate_tensors()
    assert_no_out_of_bounds_access(get_live_partitions()[-1:])
    assert ("attention" in get_program_methods()) == expect_fusion


@pytest.mark.kernels
@pytest.mark.parametrize(("rows", "layout"), [(1, ""), (3, "kv"), (21, ""), (17, "qkv")])
def test_full_and_partial_tiles(rows, layout):
    check_attention(build_attention(rows, 45, 20, 19, build_band_mask(rows, 45, 3, 22), layout))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", ["", "k", "v", "qkv"])
@pytest.mark.parametrize("sizes", [(1, 2, 1, 2), (5, 7000, 8, 5), (70, 600, 33, 70), (16, 16, 64, 16)], ids=str)
def test_each_method_supports_any_size_and_layout(sizes, layout, method):
    rows, keys = sizes[:2]
    net = build_attention(*sizes, mask=build_band_mask(rows, keys, 0, keys - rows + 1), layout=layout)
    interpreter = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(schedule=f"*={method}", cache_dir=""))
    inputs = generate_net_inputs(net, interpreter)
    actual = run_inference(interpreter, inputs)
    expected = run_inference(create_builtin_interpreter(net.to_bytes()), inputs)
    assert_attention_close(actual, expected)
    assert "attention" in get_program_methods()


@pytest.mark.parametrize("rows", [1, 20])
def test_grouped_query_attention_is_fused(rows):
    net = Transformer()
    query = net.add_random_input(1, rows, 6, 8)
    key = net.add_random_input(1, 30, 2, 8)
    value = net.add_random_input(1, 30, 2, 8)
    mask = net.add_fixed_input(build_band_mask(rows, 30, -99, 5)[None, None])
    check_attention(net.finish(net.add_grouped_attention(query, key, value, mask, (rows, 30, 2, 3, 8))))


def test_heads_folded_into_rows_with_repeated_mask():
    net = Transformer()
    mask = build_band_mask(14, 30, -99, 9, -1e30)[None, None]
    query = net.add_reshape(net.add_random_input(1, 6, 14, 8), 1, 2, 42, 8)
    repeated_mask = net.add_op("CONCATENATION", [net.add_fixed_input(mask)] * 3, "Concatenation", axis=2)
    scores = net.add_matmul(query, net.add_random_input(1, 2, 30, 8), adjY=True)
    probabilities = net.add_softmax(net.add_sum(scores, repeated_mask), beta=0.1)
    check_attention(net.finish(net.add_matmul(probabilities, net.add_random_input(1, 2, 8, 30), adjY=True)))


def test_soft_capped_scores_with_per_head_bias():
    net = Transformer()
    scores = net.add_matmul(net.add_random_input(2, 3, 19, 8), net.add_random_input(2, 3, 8, 23))
    capped = net.add_product(net.add_op("TANH", [net.add_product(scores, net.add_scalar(0.1))]), net.add_scalar(5))
    logits = net.add_sum(net.add_sum(capped, net.add_random_constant(3, 19, 23)), net.add_random_input(2, 1, 1, 23))
    check_attention(net.finish(net.add_matmul(net.add_softmax(logits), net.add_random_input(2, 3, 23, 8))))


def build_yolo_attention(dtype, position_count=50):
    """Return attention as YOLO models express it.

    The operands are channels-first, the keys are the batch of the first matmul, and the softmax is the right operand
    of the second.
    """
    net = Transformer(dtype)
    channels_first = net.add_transpose(net.add_random_input(1, position_count, 48), 0, 2, 1)
    qkv = net.add_reshape(channels_first, 1, 2, 24, position_count)
    query, key, value = (
        net.add_op("SLICE", [qkv, net.add_ints([0, 0, start, 0]), net.add_ints([1, 2, 8, position_count])])
        for start in (0, 8, 16)
    )
    scores = net.add_matmul(query, net.add_transpose(key, 3, 1, 2, 0), net.make_encoding(scale=0.9), adjX=True)
    scaled = net.add_op("MUL", [scores, net.add_random_constant(scale=0.002)], "Mul", net.make_encoding(scale=0.06))
    probabilities = net.add_softmax(net.add_transpose(scaled, 3, 1, 2, 0))
    return net.finish(net.add_matmul(value, probabilities, net.make_encoding(), adjY=True))


def test_yolo_attention_is_fused():
    check_attention(build_yolo_attention(F32))


@pytest.mark.parametrize("position_count", [14, 16, pytest.param(50, marks=pytest.mark.kernels), 400])
def test_quantized_attention_is_bit_identical_to_unfused_layers(position_count):
    net = build_yolo_attention(I8, position_count)
    unfused = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(backends="CpuRef"))
    inputs = generate_net_inputs(net, unfused)
    expected = run_inference(unfused, inputs)
    assert "attention" not in get_program_methods()
    assert expected[0].std() > 3
    for interpreter in iter_target_interpreters(net):
        assert_same_bits(run_inference(interpreter, inputs), expected)
        assert "attention" in get_program_methods()


def test_attention_is_not_fused_if_an_intermediate_tensor_is_an_output():
    net = build_attention(20, 30, 8, 8)
    intermediate = net.subgraph.operators[-2].outputs[0]
    check_attention(net.finish(intermediate), expect_fusion=False)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("layout", ["", "kv"])
@pytest.mark.parametrize("masked_value", [-np.inf, -1e9, np.finfo(F32).min, False], ids=str)
def test_masked_keys_and_values_are_not_read(rows, layout, masked_value):
    """A `masked_value` of False selects a boolean mask."""
    if masked_value is False:
        mask = build_band_mask(rows, 90, 11, 30) == 0
    else:
        mask = build_band_mask(rows, 90, 11, 30, masked_value)
    net = build_attention(rows, 90, 8, 8, mask, layout)
    reference = create_builtin_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, reference)
    expected = run_inference(reference, inputs)
    for operand in inputs[1:3]:
        key_major = operand.transpose(2, 0, 1) if layout else operand.transpose(1, 0, 2)
        key_major[:11] = key_major[29 + rows :] = np.nan
    for interpreter in iter_target_interpreters(net):
        assert_attention_close(run_inference(interpreter, inputs), expected)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("masked_value", [-np.inf, -1e30, np.nan], ids=str)
def test_fully_masked_row_matches_xnnpack(rows, masked_value):
    mask = build_band_mask(rows, 40, 0, 5)
    mask[1] = masked_value
    check_attention(build_attention(rows, 40, 8, 8, mask), oracle=lambda model: litert.Interpreter(model_content=model))


@pytest.mark.parametrize(("rows", "layout"), [pytest.param(3, "v", marks=pytest.mark.kernels), (20, ""), (20, "v")])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_fully_masked_rows_are_the_mean_of_the_values_and_read_no_key(rows, layout, is_boolean):
    mask = build_band_mask(rows, 300, 0, 5, -2e38)
    mask[1:] = -2e38
    net = build_attention(rows, 300, 8, 37, mask == 0 if is_boolean else mask, layout)
    reference = create_builtin_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, reference)
    [expected] = run_inference(reference, inputs)
    mean = inputs[2].mean(axis=2 if layout else 1)[:, None]
    assert_attention_close([expected[:, 1:]], [np.repeat(mean, rows - 1, axis=1)])
    inputs[1][:, 5:] = np.nan
    for interpreter in iter_target_interpreters(net):
        assert_attention_close(run_inference(interpreter, inputs), [expected])


@pytest.mark.parametrize("rows", [pytest.param(2, marks=pytest.mark.kernels), 20])
@pytest.mark.parametrize("key_count", [90, 700])
def test_middle_of_a_ring_buffer_is_not_read(rows, key_count):
    mask = np.roll(build_band_mask(rows, key_count, 0, key_count // 2), -key_count // 3, axis=1)
    net = build_attention(rows, key_count, 8, 8, mask)
    reference = create_builtin_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, reference)
    expected = run_inference(reference, inputs)
    is_unused = np.isinf(mask).all(axis=0)
    assert is_unused.any() and not is_unused[[0, -1]].any()
    inputs[1][:, is_unused] = inputs[2][:, is_unused] = np.nan
    for interpreter in iter_target_interpreters(net):
        assert_attention_close(run_inference(interpreter, inputs), expected)


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.kernels), 20])
@pytest.mark.parametrize("score", [-9000, -9999, -10001, -30000])
def test_deselected_keys_are_skipped_only_while_their_weight_is_zero(rows, score):
    """The selected keys have `score`, and the others the fill of -10000."""
    mask = np.roll(build_band_mask(rows, 600, 0, 300), -100, axis=1) == 0
    mask[:, :7] = mask[:, -7:] = False
    net = build_attention(rows, 600, 4, 4, mask, fill=-10000)
    reference = create_builtin_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, reference)
    inputs[0][:], inputs[1][:] = 1, score
    expected = run_inference(reference, inputs)
    if score > -9500:
        inputs[2][:, ~mask.any(axis=0)] = np.nan
    for interpreter in iter_target_interpreters(net):
        assert_attention_close(run_inference(interpreter, inputs), expected)


@pytest.mark.parametrize("rows", [1, 21])
def test_values_before_a_mildly_masked_window_are_read_only_for_a_large_score(rows):
    """Gemma's exports add -10000 to the keys before the window, and a causal mask to those after it."""
    mask = build_band_mask(rows, 1500, 1000, 2000, -10000) + build_band_mask(rows, 1500, -99, 1300, -1e30)
    net = build_attention(rows, 1500, 4, 4, mask)
    reference = create_builtin_interpreter(net.to_bytes())
    query, key, value, mask = generate_net_inputs(net, reference)
    expected = run_inference(reference, [query, key, value, mask])
    unread_value = value.copy()
    unread_value[:, :1000] = np.nan
    large_key = key.copy()
    large_key[:, 900] = 20000
    for interpreter in iter_target_interpreters(net):
        assert_attention_close(run_inference(interpreter, [query, key, unread_value, mask]), expected)
        [actual] = run_inference(interpreter, [np.ones_like(query), large_key, value, mask])
        np.testing.assert_allclose(actual, np.broadcast_to(value[:, 900:901], actual.shape), rtol=1e-6)


@pytest.mark.parametrize("used_keys", [1, 127, 129, 700, 2000])
@pytest.mark.parametrize("rows", [1, 8])
def test_one_head_splits_its_keys_among_threads(rows, used_keys):
    net = build_attention(rows, 2000, 64, 35, build_band_mask(1, 2000, 0, used_keys), "v", heads=1)
    [choice] = (choice for group, choice in schedule_net(net).choices.items() if group.has_layer(Attention))
    assert choice.method.split_count >= 4
    check_attention(net)
    single_threaded = create_delegated_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, single_threaded)
    multithreaded = create_delegated_interpreter(net.to_bytes(), num_threads=3)
    assert_same_bits(run_inference(multithreaded, inputs), run_inference(single_threaded, inputs))


def build_narrow_cache_attention(dtype, rows, layout):
    """Return attention to caches of `dtype` that it updates. `layout` names those that have their positions last."""
    net = Transformer()
    query = net.add_random_input(2, rows, 20)
    operands = []
    for name, zero_point in (("k", -7), ("v", 11)):
        encoding = net.make_encoding(dtype, 0.02, zero_point)
        order = slice(None, None, -1 if name in layout else 1)
        cache = net.add_input((2, *(300, 20)[order]), *encoding)
        update = net.add_input((2, *(rows, 20)[order]), *encoding)
        start = net.add_fixed_input(np.array([0, *(200, 0)[order]], I32))
        updated = net.add_op("DYNAMIC_UPDATE_SLICE", [cache, update, start])
        net.add_outputs(updated)
        operands.append(net.add_op("CAST" if dtype == F16 else "DEQUANTIZE", [updated], output=(F32,)))
    scores = net.add_product(net.add_matmul(query, operands[0], adjY="k" not in layout), net.add_scalar(0.1))
    logits = net.add_sum(scores, net.add_fixed_input(build_band_mask(rows, 300, 3, 201)))
    return net.finish(net.add_matmul(net.add_softmax(logits), operands[1], adjY="v" in layout))


@pytest.mark.parametrize("dtype", [I8, F16], ids=str)
@pytest.mark.parametrize("rows", [3, 19])
@pytest.mark.parametrize("layout", ["k", pytest.param("v", marks=pytest.mark.kernels)])
def test_narrow_caches_are_read_in_place(dtype, rows, layout):
    net = build_narrow_cache_attention(dtype, rows, layout)
    check_attention(net)
    schedule = schedule_net(net)
    [attention] = (layer for layer in schedule.graph.layers if isinstance(layer, Attention))
    cache_buffers = [schedule.tensor_views[cache].buffer for cache in schedule.graph.outputs if cache.dtype == dtype]
    assert {schedule.tensor_views[operand].buffer for operand in (attention.keys, attention.values)} == {*cache_buffers}
    assert len(schedule.aliased_copies) == 2


@pytest.mark.parametrize("rows", [1, 20])
def test_key_is_not_skipped_if_its_score_exceeds_a_finite_mask(rows):
    net = build_attention(rows, 40, 4, 4, np.tile(build_band_mask(1, 40, 0, 5, -10000), (rows, 1)))
    query, key, value, mask = generate_net_inputs(net, create_builtin_interpreter(net.to_bytes()))
    query[:] = 1
    key[:, 30] = 20000
    [actual] = run_inference(create_delegated_interpreter(net.to_bytes()), [query, key, value, mask])
    np.testing.assert_allclose(actual, np.broadcast_to(value[:, 30:31], actual.shape), rtol=1e-6)


def test_output_is_independent_of_thread_count():
    net = build_attention(100, 300, 32, 32, build_band_mask(100, 300, -99, 100), heads=3)
    single_threaded = create_delegated_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, single_threaded)
    multithreaded = create_delegated_interpreter(net.to_bytes(), num_threads=3)
    assert_same_bits(run_inference(multithreaded, inputs), run_inference(single_threaded, inputs))


@pytest.mark.parametrize("layout", ["", "kv"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_is_fused_at_symbolic_lengths(layout, is_masked):
    net = build_attention(20, 30, 8, 9, build_band_mask(20, 30, -3, 9, -1e30) if is_masked else None, layout)
    for index in net.subgraph.inputs:
        tensor = net.subgraph.tensors[index]
        tensor.shapeSignature = [-1 if extent in (20, 30) else extent for extent in tensor.shape]
    model, random = net.to_bytes(), np.random.default_rng(0)
    interpreter = create_delegated_interpreter(model)
    for rows, keys in ((20, 30), (7, 50), (33, 9), (2, 2), (45, 1000), (16, 3)):
        shapes = [(rows, 8), (8, keys), (9, keys)] if layout else [(rows, 8), (keys, 8), (keys, 9)]
        inputs = [generate_values((2, *shape), F32, random) for shape in shapes]
        if is_masked:
            inputs.append(build_band_mask(rows, keys, -3, 9, -1e30))
        actual = run_inference(interpreter, inputs)
        assert_attention_close(actual, run_inference(create_builtin_interpreter(model), inputs))
    partition = get_live_partitions()[-1]
    [program] = (compiled.program for compiled in partition.provider.cache.loaded.values() if compiled.is_symbolic)
    assert "attention" in {label.method for label in program.labels}
    assert_no_out_of_bounds_access([partition])
