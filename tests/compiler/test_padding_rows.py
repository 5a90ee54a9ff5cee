"""Tests that a prefill computes its equal padding rows once, and that no result changes by it."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu import pipeline
from neonlite.compiler.cpu.lowering import lower_schedule
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.sizes import is_symbolic
from neonlite.graph.tensor import F32, I32
from neonlite.runtime.profiler import profile_run
from neonlite.runtime.program import LOAD_KEY_OPCODE
from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import (
    assert_close,
    assert_same_bits,
    compute_rms_error,
    create_builtin_interpreter,
    create_delegated_interpreter,
    generate_random_inputs,
    iter_target_interpreters,
    run_inference,
)
from support.net import generate_values
from support.transformer import Transformer, add_low_bit_constant

ROWS, CAPACITY, HEADS, DEPTH, VOCABULARY_SIZE = 32, 80, 2, 32, 50
"""A head is as deep as the prefill is long, so an extent alone does not identify the rows."""
WIDTH = HEADS * DEPTH
MASKED = -0.7 * np.finfo(F32).max


def build_prefill(mix_rows=lambda net, x: x, is_quantized=False):
    """Return a two-layer prefill in the form of litert-torch's `export_hf`. `mix_rows` runs between the layers."""
    net = Transformer()
    tokens, positions = net.add_input((1, ROWS), I32), net.add_input((ROWS,), I32)
    mask = net.add_op("CONCATENATION", [net.add_random_input(1, 1, ROWS, CAPACITY)] * HEADS, "Concatenation", axis=2)
    start = net.add_op("SLICE", [positions, net.add_ints([0]), net.add_ints([1])])
    angles = net.add_reshape(net.add_op("CAST", [positions], output=(F32,)), ROWS, 1)
    rotation = net.add_op("COS", [net.add_product(angles, net.add_random_constant(DEPTH))])

    def add_projection(x, output_count):
        if is_quantized:
            return net.add_linear(x, add_low_bit_constant(net, (output_count, WIDTH))[0])
        return net.add_linear(x, net.add_constant(generate_values((output_count, WIDTH), F32, net.random) / 16))

    def add_cache(update, axis):
        shape = (1, 1, CAPACITY, DEPTH) if axis == 2 else (1, 1, DEPTH, CAPACITY)
        origin = [net.add_ints([0])] * 4
        origin[axis] = start
        origin = net.add_op("CONCATENATION", origin, "Concatenation")
        updated = net.add_op("DYNAMIC_UPDATE_SLICE", [net.add_random_input(*shape), update, origin])
        net.add_outputs(updated)
        return updated

    def add_layer(x):
        normalized = net.add_rms_norm(x, WIDTH)
        key, value = (net.add_reshape(add_projection(normalized, DEPTH), 1, 1, ROWS, DEPTH) for _ in range(2))
        keys, values = add_cache(net.add_product(key, rotation), 2), add_cache(net.add_transpose(value, 0, 1, 3, 2), 3)
        query = net.add_transpose(net.add_reshape(add_projection(normalized, WIDTH), 1, ROWS, HEADS, DEPTH), 0, 2, 1, 3)
        query = net.add_reshape(net.add_product(query, rotation), 1, 1, HEADS * ROWS, DEPTH)
        logits = net.add_sum(net.add_product(net.add_matmul(query, keys, adjY=True), net.add_scalar(0.1)), mask)
        heads = net.add_reshape(net.add_matmul(net.add_softmax(logits), values, adjY=True), 1, HEADS, ROWS, DEPTH)
        return net.add_sum(x, add_projection(net.add_reshape(net.add_transpose(heads, 0, 2, 1, 3), 1, ROWS, -1), WIDTH))

    x = net.add_op("GATHER", [net.add_random_constant(VOCABULARY_SIZE, WIDTH), tokens], "Gather")
    return net.finish(add_projection(add_layer(mix_rows(net, add_layer(x))), VOCABULARY_SIZE))


def make_prompt(interpreter, token_count, start=9):
    """Return the inputs for `token_count` tokens at position `start`, padded as LiteRT-LM pads them."""
    inputs, rows = generate_random_inputs(interpreter), np.arange(ROWS, dtype=I32)
    is_token = rows < token_count
    inputs[0] = np.where(is_token, rows + 1, 0).astype(I32)[None]
    inputs[1] = np.where(is_token, rows + start, 0).astype(I32)
    is_visible = (np.arange(CAPACITY) <= inputs[1][:, None]) & is_token[:, None]
    inputs[2] = np.where(is_visible, 0, MASKED).astype(F32)[None, None]
    return inputs


def get_executable():
    return get_live_partitions()[-1].plans[-1].executable


def get_computed_rows():
    """Return the number of rows that the last row-wise layer of the latest run has computed."""
    executable = get_executable()
    [index] = np.flatnonzero(executable.compiled.program.shape_operations[:, 0] == LOAD_KEY_OPCODE)
    return 4 * executable._registers[index + 2]


def assert_matches_builtin(net, interpreter, inputs):
    expected = run_inference(create_builtin_interpreter(net.to_bytes()), inputs)
    assert_close(run_inference(interpreter, inputs), expected, depth=400)


@pytest.mark.kernels
def test_every_output_row_and_cache_entry_matches_the_host():
    net = build_prefill()
    for interpreter in iter_target_interpreters(net):
        for token_count in (5, ROWS, 0, 19):
            assert_matches_builtin(net, interpreter, make_prompt(interpreter, token_count))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_rows_after_the_first_padding_row_are_not_computed(thread_count):
    net = build_prefill()
    interpreter = create_delegated_interpreter(net.to_bytes(), num_threads=thread_count)
    for token_count, expected_rows in ((3, 4), (4, 8), (32, 32), (0, 4), (31, 32), (27, 28), (18, 20)):
        assert_matches_builtin(net, interpreter, make_prompt(interpreter, token_count))
        assert get_computed_rows() == expected_rows
    assert_no_out_of_bounds_access(get_live_partitions()[-1:])


@pytest.mark.parametrize("input_index", range(3), ids=["token", "position", "mask"])
@pytest.mark.parametrize(("row", "expected_rows"), [(20, 24), (31, 32)])
def test_padding_row_that_differs_in_one_input_is_computed(input_index, row, expected_rows):
    net = build_prefill()
    interpreter = create_delegated_interpreter(net.to_bytes())
    inputs = make_prompt(interpreter, 3)
    inputs[input_index].reshape(ROWS, -1)[row, -1] = 7
    assert_matches_builtin(net, interpreter, inputs)
    assert get_computed_rows() == expected_rows


def add_previous_row(net, x):
    padded = net.add_op("PAD", [x, net.add_ints([[0, 0], [6, 0], [0, 0]])])
    return net.add_sum(x, net.add_op("SLICE", [padded, net.add_ints([0, 0, 0]), net.add_ints([1, ROWS, WIDTH])]))


def slice_from_longer_tensor(net, x):
    """Return `x` as the first half of a tensor whose second half has distinct rows."""
    joined = net.add_op("CONCATENATION", [x, net.add_random_constant(1, ROWS, WIDTH)], "Concatenation", axis=1)
    sums = net.add_op("CUMSUM", [joined, net.add_ints(2)], "Cumsum")
    return net.add_op("SLICE", [sums, net.add_ints([0, 0, 0]), net.add_ints([1, ROWS, WIDTH])])


ROW_MIXERS = {
    "shift": (add_previous_row, 12),
    "slice": (lambda net, x: net.add_product(slice_from_longer_tensor(net, x), net.add_scalar(0.1)), 4),
    "constant rows": (lambda net, x: net.add_sum(x, net.add_random_constant(ROWS, WIDTH)), ROWS),
    "cumulative sum": (lambda net, x: net.add_op("CUMSUM", [x, net.add_ints(1)], "Cumsum"), ROWS),
    "reversal": (lambda net, x: net.add_op("REVERSE_V2", [x, net.add_ints([1])]), ROWS),
    "mean": (lambda net, x: net.add_sum(x, net.add_op("MEAN", [x, net.add_ints([1])], "Reducer", keepDims=True)), 4),
    "rows for channels": (
        lambda net, x: net.add_reshape(net.add_transpose(net.add_reshape(x, ROWS, HEADS, DEPTH), 2, 1, 0), 1, ROWS, -1),
        ROWS,
    ),
    "reinterpreted rows": (
        lambda net, x: net.add_reshape(net.add_transpose(net.add_reshape(x, 2, ROWS, DEPTH), 1, 0, 2), 1, ROWS, -1),
        ROWS,
    ),
}


@pytest.mark.parametrize(("mix_rows", "expected_rows"), ROW_MIXERS.values(), ids=ROW_MIXERS)
def test_layer_that_mixes_rows_sees_all_of_them(mix_rows, expected_rows):
    net = build_prefill(mix_rows)
    interpreter = create_delegated_interpreter(net.to_bytes())
    for token_count in (ROWS, 3):
        assert_matches_builtin(net, interpreter, make_prompt(interpreter, token_count))
    assert get_computed_rows() == expected_rows


def test_quantized_rows_have_the_bits_of_a_program_that_computes_all_rows(monkeypatch):
    model = build_prefill(is_quantized=True).to_bytes()
    interpreter = create_delegated_interpreter(model, neonlite.Delegate(cache_dir=""))
    inputs = make_prompt(interpreter, 6)
    actual = run_inference(interpreter, inputs)
    assert get_computed_rows() == 8
    monkeypatch.setattr(pipeline, "has_restricted_rows", lambda _: True)
    restricted = create_delegated_interpreter(model, neonlite.Delegate(cache_dir="", schedule="unused=gemm"))
    expected = run_inference(restricted, inputs)
    assert not get_executable().compiled.program.resizes_itself
    assert_same_bits(actual, expected)


@pytest.mark.usefixtures("float16_target")
def test_float16_range_checks_scan_only_the_computed_rows():
    net, delegate = build_prefill(), neonlite.Delegate(reduce_fp32_to_fp16=True, cache_dir="")
    interpreter = create_delegated_interpreter(net.to_bytes(), delegate)
    inputs = make_prompt(interpreter, 6)
    [*_, expected] = run_inference(create_builtin_interpreter(net.to_bytes()), inputs)
    [*_, actual] = run_inference(interpreter, inputs)
    assert 1e-5 < compute_rms_error(actual, expected) / expected.std() < 1e-2
    assert get_computed_rows() == 8
    [(_, graph)] = get_live_partitions()[-1].iter_graphs()
    blocks = lower_schedule(pipeline.optimize_and_schedule(graph, get_live_partitions()[-1].settings))
    dense_groups = [group for block in blocks for group in block.groups if group.label.method == "gemm"]
    scans = [launch for group in dense_groups for launch in group.stages[-1] if "not_tiny" in launch.operands]
    assert scans and all(scan.arguments or is_symbolic(scan.item_count) for scan in scans)


def test_profile_follows_the_rows_of_its_own_run():
    net = build_prefill(add_previous_row)
    interpreter = create_delegated_interpreter(net.to_bytes())
    expected = run_inference(interpreter, make_prompt(interpreter, 20))
    run_inference(interpreter, make_prompt(interpreter, 1))
    for detail, values in zip(interpreter.get_input_details(), make_prompt(interpreter, 20)):
        interpreter.set_tensor(detail["index"], values)
    assert {timing.execution_count for timing in profile_run(get_executable())} == {1}
    assert_same_bits([interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()], expected)
