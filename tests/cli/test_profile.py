"""Tests the multiply-add and byte counts from which `neonlite profile` computes a layer's share of the peak rates."""

import json
from importlib import import_module

import numpy as np
import pytest
from click.testing import CliRunner
from neonlite.graph.tensor import BOOL, I8
from support.control_flow import ControlFlowNet
from support.models import set_shape_signature
from support.net import Net
from support.recurrent import build_lstm

MULTIPLY_ADDS_PER_SECOND = 1e9
BYTES_PER_SECOND = 1e10
profile_module = import_module("neonlite.cli.commands.profile")  # The package has an attribute of this name too.


@pytest.fixture
def profile_model(save_model, monkeypatch):
    """Return a function that profiles a model at fixed rates, and returns each filter's multiply-adds and bytes."""
    monkeypatch.setattr(profile_module, "measure_multiply_add_rate", lambda *_: MULTIPLY_ADDS_PER_SECOND)
    monkeypatch.setattr(profile_module, "measure_memory_bandwidth", lambda *_: BYTES_PER_SECOND)

    def run_profile(net, *flags):
        arguments = [str(save_model(net)), "--json", "--runs=3", "--logging-severity=info", *flags]
        result = CliRunner().invoke(profile_module.profile, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return [
            (
                round(layer["share_of_peak"] * MULTIPLY_ADDS_PER_SECOND * layer["microseconds"] / 1e6),
                round(layer["share_of_bandwidth"] * BYTES_PER_SECOND * layer["microseconds"] / 1e6),
            )
            for layer in json.loads(result.stdout)["layers"]
            if layer["share_of_peak"]
        ]

    return run_profile


def count_dense_work(row_count, input_count, output_count):
    """Return the multiply-adds of a float32 fully connected layer, and the bytes that it reads and writes."""
    element_count = input_count * output_count + row_count * (input_count + output_count)
    return row_count * input_count * output_count, 4 * element_count


def test_a_placeholder_shape_is_not_used(profile_model):
    net = Net()
    y = net.add_dense(net.add_random_input(50, 24), 24, 16)
    net.subgraph.tensors[y].shape = [1, 16]
    assert profile_model(net.finish(y)) == [count_dense_work(50, 24, 16)]


@pytest.mark.parametrize("has_dynamic_axis", [False, True])
def test_a_resized_input_is_counted_at_its_new_shape(profile_model, has_dynamic_axis):
    net = Net()
    net.add_outputs(net.add_dense(net.add_random_input(1, 24), 24, 16))
    if has_dynamic_axis:
        set_shape_signature(net, -1, 24)
    assert profile_model(net, "--shape=37,24") == [count_dense_work(37, 24, 16)]


def test_convolutions_are_counted_by_their_windows(profile_model):
    net = Net(I8)
    net.add_outputs(net.add_depthwise(net.add_conv(net.add_random_input(1, 40, 40, 8), 8, 16, size=3, stride=2), 16))
    assert [multiply_adds for multiply_adds, _ in profile_model(net)] == [20 * 20 * 16 * 9 * 8, 20 * 20 * 16 * 9]


def test_a_layer_in_nested_loops_is_counted_for_each_iteration(profile_model):
    net = ControlFlowNet()

    def build_inner_loop(_, x):
        return net.add_counted_loop(net.add_ints(3), [x], lambda _, y: [net.add_op("TANH", [net.add_dense(y, 16, 16)])])

    net.add_outputs(*net.add_counted_loop(net.add_ints(5), [net.add_random_input(2, 16)], build_inner_loop))
    assert profile_model(net) == [tuple(15 * count for count in count_dense_work(2, 16, 16))]


def test_an_untaken_branch_has_no_share(profile_model):
    net = ControlFlowNet()
    x = net.add_random_input(2, 16)
    magnitude = net.add_op("ABS", [net.add_random_input(1)])
    condition = net.add_op("GREATER", [magnitude, net.add_constant(np.float32(-1))], output=(BOOL,))
    branches = (lambda y: [net.add_dense(y, 16, 8)], lambda y: [net.add_dense(net.add_op("ABS", [y]), 16, 8)])
    assert profile_model(net.finish(*net.add_if(condition, [x], *branches))) == [count_dense_work(2, 16, 8)]


def test_an_lstm_is_counted_for_each_time_step(profile_model):
    [(two_step_multiply_adds, _)] = profile_model(build_lstm("float", time=2))
    [(six_step_multiply_adds, _)] = profile_model(build_lstm("float", time=6))
    assert six_step_multiply_adds == 3 * two_step_multiply_adds
