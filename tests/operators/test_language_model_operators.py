"""Tests the Hadamard rotation and the gated delta rule."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.ops.hadamard import find_hadamard_scale
from neonlite.graph.tensor import F32, I32
from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import (
    assert_close,
    assert_matches_reference,
    create_builtin_interpreter,
    iter_target_interpreters,
    run_inference,
)
from support.markers import requires_litert
from support.net import Net, generate_values

pytestmark = pytest.mark.kernels


def make_hadamard_matrix(size):
    indices = np.arange(size)
    parities = np.array([int(index).bit_count() % 2 for index in indices])
    return ((1 - 2 * parities[indices[:, None] & indices]) / np.sqrt(size)).astype(F32)


@requires_litert
@pytest.mark.parametrize(
    ("shape", "size"), [((3, 5), 1), ((3, 6), 2), ((1, 48), 16), ((2, 3, 64), 32), ((1, 640), 128), ((5, 2048), 2048)]
)
def test_hadamard_rotation(shape, size):
    net = Net()
    net.depth = size.bit_length()
    x, y = net.add_random_input(*shape), net.add_tensor(shape, F32)
    options = flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1, -1] * size})
    net.add_operator("aeq.hadamard_rotation", [x], [y], custom=bytes(options))
    assert_matches_reference(net.finish(y), oracle=create_builtin_interpreter)


def test_dense_layer_with_a_hadamard_matrix_stores_no_weights():
    net = Net()
    net.depth = 1024
    inputs = [
        net.add_random_input(3, 1024),
        net.add_constant(make_hadamard_matrix(1024)),
        net.add_random_constant(1024),
    ]
    net.add_outputs(net.add_op("FULLY_CONNECTED", inputs, "FullyConnected", fusedActivationFunction=1))
    assert_matches_reference(net)
    for interpreter in iter_target_interpreters(net):
        run_inference(interpreter, [np.zeros((3, 1024), F32)])
        assert not get_live_partitions()[-1].plans[-1].executable.compiled.program.weights


def test_matrix_with_any_changed_element_is_no_hadamard_matrix():
    matrix = make_hadamard_matrix(16)
    assert find_hadamard_scale(matrix) == 0.25
    for index in np.ndindex(matrix.shape):
        changed = matrix.copy()
        changed[index] *= -1
        assert find_hadamard_scale(changed) is None


def compute_delta_rule(queries, keys, values, rates, log_decays, state, lengths=None):
    """Return the outputs of LiteRT-LM's `gated_delta_update`, for which no interpreter has a kernel, in float64."""
    state, results = state.astype(float), np.zeros(values.shape)
    group_size = values.shape[1] // keys.shape[1]
    for batch, head, step in np.ndindex(rates.shape):
        if lengths is None or step < int(lengths[batch]):
            query, key = (array[batch, head // group_size, step] for array in (queries, keys))
            matrix = state[batch, head]
            matrix *= np.exp(min(float(log_decays[batch, head, step]), 0))
            matrix += np.outer(key, (values[batch, head, step] - key @ matrix) * max(rates[batch, head, step], 0))
            results[batch, head, step] = query @ matrix
    return [results.astype(F32), state.astype(F32)]


def generate_delta_rule_inputs(step_count, depth=24, feature_count=43):
    """Return inputs for 2 sequences, 2 key heads and 4 heads. Some gates have the values that mark padding."""
    random = np.random.default_rng(step_count)
    queries, keys = generate_values((2, 2, 2, step_count, depth), F32, random) / np.float32(2 * depth**0.5)
    rates = random.uniform(-0.2, 1, (2, 4, step_count)).astype(F32)
    log_decays = random.uniform(-1, 0.2, (2, 4, step_count)).astype(F32)
    values, state = (generate_values((2, 4, rows, feature_count), F32, random) for rows in (step_count, depth))
    return [queries, keys, values, rates, log_decays, state]


def build_delta_rule(inputs, is_transposed=False):
    """Return a net that takes `inputs`, or with `is_transposed`, each of them with its last two axes swapped."""
    net = Net()
    operands = []
    for values in inputs:
        if is_transposed:
            order = [*range(values.ndim - 2), values.ndim - 1, values.ndim - 2]
            operands.append(
                net.add_op("TRANSPOSE", [net.add_input(np.swapaxes(values, -1, -2).shape, F32), net.add_ints(order)])
            )
        else:
            operands.append(net.add_input(values.shape, values.dtype))
    outputs = [net.add_tensor((), F32), net.add_tensor((), F32)]
    net.add_operator("gated_delta_update", operands, outputs, custom=bytes(flexbuffers.Dumps({"mode": 0})))
    return net.finish(*outputs)


def check_delta_rule(*input_lists):
    """Run one model on each of `input_lists` in turn, and compare its outputs with the definition."""
    for interpreter in iter_target_interpreters(build_delta_rule(input_lists[0])):
        for inputs in input_lists:
            assert_close(run_inference(interpreter, inputs), compute_delta_rule(*inputs), depth=inputs[0].shape[-1])
        assert_no_out_of_bounds_access([get_live_partitions()[-1]])


@pytest.mark.parametrize(
    ("step_count", "depth", "feature_count"), [(1, 24, 43), (1, 1, 1), (2, 1, 1), (9, 24, 43), (20, 128, 128)]
)
def test_gated_delta_rule(step_count, depth, feature_count):
    check_delta_rule(generate_delta_rule_inputs(step_count, depth, feature_count))


@pytest.mark.parametrize("step_count", [1, 6])
@pytest.mark.parametrize("dtype", [I32, F32], ids=str)
def test_gated_delta_rule_with_lengths(dtype, step_count):
    inputs = generate_delta_rule_inputs(step_count)
    check_delta_rule(*([*inputs, np.array(lengths).astype(dtype)] for lengths in ([3.7, 0], [-2, 100], [1, 6])))


def test_gated_delta_rule_at_several_lengths():
    check_delta_rule(*map(generate_delta_rule_inputs, (5, 9, 1, 12, 3)))


def test_gated_delta_rule_skips_only_trailing_steps_without_any_effect():
    inputs = generate_delta_rule_inputs(8)
    queries, _, _, rates, log_decays, _ = inputs
    queries[:, :, 2:] = rates[:, :, 2:] = log_decays[:, :, 2:] = 0
    queries[0, 0, 6, -1] = 1
    rates[0, 2, 5] = 0.5
    log_decays[1, 1, 7] = -0.5
    check_delta_rule(inputs)


def test_gated_delta_rule_with_transposed_inputs():
    inputs = generate_delta_rule_inputs(5)
    for interpreter in iter_target_interpreters(build_delta_rule(inputs, is_transposed=True)):
        actual = run_inference(interpreter, [np.ascontiguousarray(np.swapaxes(values, -1, -2)) for values in inputs])
        assert_close(actual, compute_delta_rule(*inputs), depth=24)
