"""Tests the stateful recurrent operators: LSTM, bidirectional LSTM and SVDF."""

import platform

import neonlite
import numpy as np
import pytest
from neonlite.converter.writer import OMITTED_INPUT, RELU
from neonlite.graph.tensor import F32, I8, I16, I32
from support.harness import (
    assert_close,
    assert_same_bits,
    compute_rms_error,
    create_builtin_interpreter,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    iter_target_interpreters,
    run_inference,
)
from support.models import dequantize_constants
from support.net import TANH, Net, generate_values
from support.recurrent import add_state_tensor, build_lstm

pytestmark = pytest.mark.kernels

VARIANTS = [
    {},
    {"time_major": True, "coupled": True, "peephole": True},
    {"projection": 12, "clip": 0.6},
    {"normalized": True, "projection": 16, "peephole": True},
    {"time": None, "normalized": True},
    {"time": None, "coupled": True, "projection": 5},
]
INTEGER_VARIANTS = [
    {"peephole": True, "projection": 7, "hidden_zero_point": 21, "state_zero_point": -9},
    {"peephole": True, "projection": 7, "time_major": True, "clip": 0.4, "state_zero_point": 12},
    {"peephole": True, "projection": 30, "cells": 37, "time": None, "coupled": True, "normalized": True},
    {"projection": 20, "hidden_zero_point": -128, "normalized": True, "cells": 19},
    {"hidden_zero_point": -4, "state_zero_point": -4, "gain": 20, "peephole": True, "clip": 3},
    {"normalized": True, "gain": 1e-3, "cells": 33},
    {"normalized": True, "gain": 30},
    *({"cell_bits": bits, "gain": 4} for bits in (9, 10, 12, 13, 14, 15)),
]


def run_sequence(interpreter, invoke_count=3):
    """Return the stacked first outputs of `invoke_count` invocations, each of which continues from the last state."""
    outputs = [run_inference(interpreter, generate_random_inputs(interpreter, seed))[0] for seed in range(invoke_count)]
    return np.stack(outputs)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_float_lstm(variant):
    net = build_lstm("float", **variant)
    expected = run_sequence(create_builtin_interpreter(net.to_bytes()))
    assert len(np.unique(expected)) > 20
    for interpreter in iter_target_interpreters(net):
        # Each gate sums 29 terms, and errors accumulate over 18 time steps.
        assert_close([run_sequence(interpreter)], [expected], depth=29 * 18)


@pytest.mark.parametrize("variant", VARIANTS + INTEGER_VARIANTS, ids=str)
def test_int8_lstm_is_bit_exact_over_a_long_sequence(variant):
    if platform.machine() == "aarch64" and (variant.get("normalized") or variant.get("peephole")):
        # From eight cells on, the host's Arm build uses vector code for these variants, which rounds differently.
        variant = variant | {"cells": 7, "projection": min(variant.get("projection", 0), 5)}
    net = build_lstm("int8", **variant)
    expected = run_sequence(create_reference_interpreter(net.to_bytes()), 300)
    assert len(np.unique(expected)) > 20
    for interpreter in iter_target_interpreters(net):
        np.testing.assert_array_equal(run_sequence(interpreter, 300), expected)


@pytest.mark.parametrize(
    ("variant", "reason"), [({"cell_bits": 8}, "power of two"), ({"peephole": True, "projection": 20}, "peepholes")]
)
@pytest.mark.nothing_delegated
def test_int8_lstm_with_undefined_reference_behaviour_is_declined(variant, reason):
    delegate = neonlite.Delegate()
    create_delegated_interpreter(build_lstm("int8", **variant).to_bytes(), delegate)
    assert [node.delegated for node in delegate.report().nodes] == [False]
    assert reason in str(delegate.report())


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_dynamic_range_lstm_is_as_accurate_as_host(variant):
    net = build_lstm("dynamic", batch=64, **variant)
    host_output = run_sequence(create_builtin_interpreter(net.to_bytes()))
    results = [run_sequence(interpreter) for interpreter in iter_target_interpreters(net)]
    exact = run_sequence(create_builtin_interpreter(dequantize_constants(net)))
    for actual in results:
        assert compute_rms_error(actual, exact) <= compute_rms_error(host_output, exact) < 0.05 * exact.std()


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_state_persists_across_invocations_and_can_be_reset(kind):
    for interpreter in iter_target_interpreters(build_lstm(kind, time=2)):
        inputs = generate_random_inputs(interpreter)
        first, second = run_inference(interpreter, inputs), run_inference(interpreter, inputs)
        assert (first[0] != second[0]).any()
        interpreter.reset_all_variables()
        assert_same_bits(run_inference(interpreter, inputs), first)


@pytest.mark.parametrize("auxiliary", ["none", "weighted", "backward input"])
@pytest.mark.parametrize(("time_major", "merge_outputs"), [(False, True), (True, True), (False, False)])
def test_bidirectional_lstm(auxiliary, time_major, merge_outputs):
    net = Net()
    input_size, cell_count = 7, 9
    # With merged batch-major outputs and a larger batch, the host reads past the end of its state.
    batch_size = 1 if merge_outputs and not time_major else 2
    shape = (5, batch_size, input_size) if time_major else (batch_size, 5, input_size)
    x = net.add_random_input(*shape)
    auxiliary_input = OMITTED_INPUT if auxiliary == "none" else net.add_random_input(*shape)

    def add_gate_constants(*shape):
        return [net.add_constant(generate_values(shape, F32, net.random) / 6) for _ in range(4)]

    operands = [x]
    for _ in ("forward", "backward"):
        input_weights = add_gate_constants(cell_count, input_size)
        recurrent_weights = add_gate_constants(cell_count, cell_count)
        peephole_weights = add_gate_constants(cell_count)[:3]
        biases = add_gate_constants(cell_count)
        projection = [OMITTED_INPUT] * 2
        operands += [*input_weights, *recurrent_weights, *peephole_weights, *biases, *projection]
    operands += [add_state_tensor(net, (batch_size, cell_count), F32) for _ in range(4)]
    operands.append(auxiliary_input)
    for _ in ("forward", "backward"):
        operands += add_gate_constants(cell_count, input_size) if auxiliary == "weighted" else [OMITTED_INPUT] * 4
    outputs = [net.add_tensor((), F32) for _ in range(1 if merge_outputs else 2)]
    fields = {"fusedActivationFunction": TANH, "timeMajor": time_major, "mergeOutputs": merge_outputs}
    net.add_operator("BIDIRECTIONAL_SEQUENCE_LSTM", operands, outputs, "BidirectionalSequenceLSTM", **fields)
    reference = create_builtin_interpreter(net.finish(*outputs).to_bytes())
    input_sets = [generate_random_inputs(reference, seed) for seed in range(3)]
    expected_sets = [run_inference(reference, inputs) for inputs in input_sets]
    for interpreter in iter_target_interpreters(net):
        for inputs, expected in zip(input_sets, expected_sets):
            # Each gate sums up to 23 terms, and errors accumulate over 15 time steps.
            assert_close(run_inference(interpreter, inputs), expected, depth=23 * 15)


def build_svdf(kind, rank, memory_size, batch_size=2, input_size=19, unit_count=11):
    """Return a net with one SVDF. `kind` is "float", "dynamic" (int8 weights only) or "int8"."""
    net = Net(I8 if kind == "int8" else F32)
    filter_count = unit_count * rank
    state_shape = (batch_size, filter_count * memory_size)

    def add_weights(shape, dtype):
        values = generate_values(shape, F32, net.random) / np.float32(2 * shape[1] ** 0.5)
        if kind == "float":
            return net.add_constant(values)
        scale = np.float32(np.abs(values).max() / (127 if dtype == I8 else 1000))
        return net.add_constant(np.rint(values / scale).astype(dtype), scale)

    x = net.add_random_input(batch_size, input_size, scale=0.02)
    feature_weights = add_weights((filter_count, input_size), I8)
    time_weights = add_weights((filter_count, memory_size), I16 if kind == "int8" else I8)
    if kind == "int8":
        bias = net.add_constant(net.random.integers(-9999, 9999, unit_count).astype(I32))
        state = add_state_tensor(net, state_shape, I16, 2**-11)
    else:
        bias = net.add_random_constant(unit_count)
        state = add_state_tensor(net, state_shape, F32)
    operands = [x, feature_weights, time_weights, bias, state]
    return net.finish(net.add_op("SVDF", operands, "SVDF", rank=rank, fusedActivationFunction=RELU))


@pytest.mark.parametrize(("rank", "memory_size"), [(1, 8), (2, 5), (3, 1), (1, 32)])
@pytest.mark.parametrize("kind", ["float", "int8", "dynamic"])
def test_svdf(kind, rank, memory_size):
    net = build_svdf(kind, rank, memory_size)
    expected = run_sequence(create_reference_interpreter(net.to_bytes()), 40)
    assert len(np.unique(expected)) > 20
    for interpreter in iter_target_interpreters(net):
        actual = run_sequence(interpreter, 40)
        if kind == "dynamic":
            exact = run_sequence(
                create_reference_interpreter(dequantize_constants(build_svdf(kind, rank, memory_size))), 40
            )
            assert compute_rms_error(actual, exact) <= 1.1 * compute_rms_error(expected, exact)
        else:
            assert_close([actual], [expected], steps=1 if kind == "float" else 0, depth=19 * rank * memory_size)
