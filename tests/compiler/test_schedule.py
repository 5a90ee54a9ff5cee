"""Tests that method choices can be printed and overridden, and depend on the target."""

import neonlite
import pytest
from neonlite.delegate.execution.partition import get_live_partitions
from support.commands import run_json_command
from support.harness import (
    assert_close,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.net import Net


def build_convolution_and_depthwise():
    net = Net()
    y = net.add_conv(net.add_random_input(1, 24, 24, 64), 64, 64, size=3)
    net.subgraph.tensors[y].name = "block/wide"
    return net.finish(net.add_depthwise(y, 64))


@pytest.fixture
def list_methods(save_model):
    """Return a function that runs `neonlite check --methods` with further flags, and returns each layer's entry."""
    path = save_model(build_convolution_and_depthwise())
    return lambda *flags: run_json_command("check", path, "--methods", *flags)["methods"]


def test_check_prints_each_method_and_its_alternatives(list_methods):
    convolution, depthwise = list_methods()
    assert convolution["layer"] == "block/wide"
    assert convolution["method"].startswith("winograd 4x4, gemm")
    assert convolution["others"]["direct"] > 1
    assert depthwise["method"].startswith("unrolled depthwise")
    overridden = list_methods("--schedule", "block/*=direct")[0]
    assert overridden["others"]["winograd 4x4"] < 1


def test_each_board_has_its_own_cost_model(list_methods):
    relative_costs = {list_methods("--target", board)[0]["others"]["direct"] for board in ("pi3", "pi4", "pi5")}
    assert len(relative_costs) == 3


@pytest.mark.parametrize(
    ("override", "expected_method"),
    [
        ("block/*=direct", "direct"),
        ("*=direct 2x", "direct"),
        ("other=direct", "winograd 4x4"),
        ("*=sparse", "winograd 4x4"),
    ],
)
def test_override_applies_to_matching_layers_that_support_the_method(override, expected_method):
    net = build_convolution_and_depthwise()
    interpreter = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(schedule=override, cache_dir=""))
    inputs = generate_random_inputs(interpreter)
    assert_close(
        run_inference(interpreter, inputs),
        run_inference(create_reference_interpreter(net.to_bytes()), inputs),
        depth=576,
        magnitude=4,
    )
    labels = get_live_partitions()[-1].plans[0].executable.compiled.program.labels
    assert {label.method for label in labels if label.layer == "block/wide"} - {"fill or copy"} == {expected_method}


def test_override_without_layers_and_method_is_rejected():
    with pytest.raises(ValueError, match="LAYERS=METHOD"):
        neonlite.Delegate(schedule="direct")
