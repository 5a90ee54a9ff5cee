"""Tests the commands on models that have float16 tensors, or that could gain from float16 arithmetic."""

import numpy as np
import pytest
from neonlite.cli.commands.tune import search_tunings
from neonlite.cli.float16_gain import measure_float16_gain
from neonlite.cli.inputs import generate_random_inputs
from neonlite.cli.model import Model
from neonlite.cli.tuner.trials import TrialRunner
from neonlite.compiler.settings import Settings
from neonlite.delegate.tuning import Tuning, format_target
from neonlite.graph.tensor import F16, F32, I8
from neonlite.kernels.targets import find_target
from support.commands import get_error_message, run_json_command, run_neonlite
from support.float16_models import serialize_as_float16
from support.markers import requires_litert
from support.models import build_small_network
from support.net import Net, generate_values


def build_float16_model():
    """Return a model of which the stock interpreter cannot run the L2_NORMALIZATION."""
    net = Net()
    x = net.add_op("L2_NORMALIZATION", [net.add_conv(net.add_random_input(1, 5, 5, 3), 3, 8)], "L2Norm")
    return serialize_as_float16(net.finish(x))


@requires_litert
def test_commands_run_a_model_that_the_stock_interpreter_rejects(save_model, tmp_path):
    path = save_model(build_float16_model())
    assert run_neonlite("check", path, "--strict").returncode == 0
    result = run_json_command("verify", path)
    assert result["is_right"] and result["has_reference"] and result["stock_runs_float32_copy"]
    assert result["float16"] is None
    result = run_neonlite("bench", path, "--seconds=0")
    assert result.returncode == 0 and " 2/2 " in result.stdout and "float32 copy" in result.stdout
    np.save(tmp_path / "x.npy", np.ones((1, 5, 5, 3), F16))
    assert run_neonlite("run", path, tmp_path / "x.npy").returncode == 0


@pytest.mark.usefixtures("float16_target")
def test_the_gain_of_float16_is_measured_only_where_it_is_a_choice(save_model):
    model = Model(save_model(build_small_network()))
    samples = [generate_random_inputs(model)]
    gain = measure_float16_gain(model, samples, {}, seconds=0)
    assert gain.speed_up > 0 and 1e-5 < gain.error < 1e-2 and "--reduce-fp32-to-fp16" in str(gain)
    assert gain.float32_layer_count == 0 and "float32" not in str(gain)
    assert measure_float16_gain(model, samples, {"reduce-fp32-to-fp16": True}) is None
    assert measure_float16_gain(Model(save_model(build_small_network(I8), "int8")), samples, {}) is None


def build_two_branches():
    """Return a net with two independent dense layers. The first reads `t0`, and the second reads `t1`."""
    net = Net()
    inputs = [net.add_random_input(3, 16) for _ in range(2)]
    return net.finish(*(net.add_dense(x, 16, 16) for x in inputs))


def generate_branch_sample(first_scale):
    values = generate_values((3, 16), F32, np.random.default_rng(0))
    return {"t0": values * np.float32(first_scale), "t1": values}


def tune_within_bound(model, samples, bound, directory, options=None):
    """Return the names of the layers that an untimed search selects for float16."""
    target = find_target()
    trials = TrialRunner(model, samples, options or {}, Settings(target), directory, 1e4, id)
    baseline = Tuning("", model.checksums, format_target(target), 1)
    *_, tuning = search_tunings(trials, baseline, [1], bound, untimed=True)
    return tuning.tuned.float16


@pytest.mark.usefixtures("float16_target")
def test_the_gain_counts_the_layers_that_are_out_of_range(save_model):
    gain = measure_float16_gain(Model(save_model(build_two_branches())), [generate_branch_sample(1e6)], {}, seconds=0)
    assert gain.float32_layer_count > 0 and "run in float32" in str(gain)
    assert 1e-5 < gain.error < 1e-2  # The second branch returns to float16 after the repeated invoke.


@pytest.mark.usefixtures("float16_target")
def test_an_out_of_range_sample_does_not_hide_the_error_from_the_tuner(save_model, tmp_path):
    model = Model(save_model(build_two_branches()))
    samples = [generate_branch_sample(1e6), generate_branch_sample(1)]
    _, second_output_name = model.create_stock_session().outputs
    assert tune_within_bound(model, samples, 1e-5, tmp_path) == ()
    assert tune_within_bound(model, samples, 1e-2, tmp_path) == (second_output_name,)


@requires_litert
@pytest.mark.usefixtures("float16_target")
def test_an_error_bound_is_refused_for_a_model_that_selects_float16(save_model, tmp_path):
    model = Model(save_model(serialize_as_float16(build_two_branches())))
    samples = [generate_random_inputs(model)]
    with pytest.raises(ValueError, match="--no-reduce-fp32-to-fp16"):
        tune_within_bound(model, samples, 1e-2, tmp_path)
    assert len(tune_within_bound(model, samples, 1e-2, tmp_path, {"reduce-fp32-to-fp16": False})) == 2


@requires_litert
def test_an_array_is_rounded_to_a_float16_input_unless_it_overflows(save_model, tmp_path):
    model_path, array_path = save_model(build_float16_model()), tmp_path / "x.npy"
    values = np.full((1, 5, 5, 3), 0.1, F32)
    values[0, 0, 0, :2] = np.nan, np.inf
    np.save(array_path, values)
    assert "rounded to float16" in run_neonlite("run", model_path, array_path).stdout
    values[0, 0, 0, 2] = 1e5
    np.save(array_path, values)
    assert "cannot hold as float16" in get_error_message("run", model_path, array_path)


def test_a_command_warns_once_that_the_target_lacks_float16(save_model):
    result = run_neonlite("verify", save_model(build_two_branches()), "--target=portable", "--reduce-fp32-to-fp16")
    assert result.returncode == 0 and result.stderr.count("has no float16 arithmetic") == 1
