"""Tests `neonlite tune`, its searches, and the files that it writes."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import neonlite
import numpy as np
import pytest
from neonlite.cli.accuracy import compute_relative_error
from neonlite.cli.model import Model
from neonlite.cli.tuner.precision import select_layers_within_bound
from neonlite.cli.tuner.speed import SpeedSearch
from neonlite.compiler.cpu.pipeline import optimize_and_schedule
from neonlite.compiler.settings import Settings, TunedChoices
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.tuning import Tuning, format_target, read_tuning
from neonlite.graph.layers import ConvolutionBase
from neonlite.graph.tensor import F32, I8
from neonlite.kernels.targets import BOARDS, find_target
from support.commands import get_error_message, run_json_command, run_neonlite
from support.harness import (
    TARGETS,
    assert_same_bits,
    create_delegated_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.inspection import convert_partitions
from support.net import Net, build_window_fields

STORED_TUNING_PATH = Path(__file__).parents[1] / "stored" / "tuning-version-1.json"


def build_two_layers(gain=1):
    """Return the model of the stored tuning file, which requires fixed weights. `gain` scales the second layer's."""
    net = Net()
    y = net.add_random_input(1, 12, 12, 16)
    for name, factor in (("first", 1), ("second", gain)):
        weights = (np.arange(256) * 37 % 17 - 8).reshape(16, 1, 1, 16).astype(F32) * np.float32(factor / 64)
        inputs = [y, net.add_constant(weights), net.add_constant(np.ones(16, F32))]
        y = net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields())
        net.subgraph.tensors[y].name = name
    return net.finish(y)


def write_tuning(directory, **overrides):
    """Write the stored tuning with this machine's target and with `overrides`, and return its path."""
    fields = json.loads(STORED_TUNING_PATH.read_text())
    fields |= {"target": format_target(find_target()), "float16": [], "bfloat16": [], **overrides}
    path = directory / "tuning.json"
    path.write_text(json.dumps(fields))
    return path


def test_every_field_of_a_version_1_file_is_read():
    tuned = TunedChoices((("first", "direct 2x16 ByLaneFloat4 block 16 panel 16"),), 2.0, ("second",), ())
    assert read_tuning(STORED_TUNING_PATH) == Tuning("two_layers.tflite", ("110150b7",), "aarch64 neon-dot", 3, tuned)


def test_a_stored_tuning_applies_to_its_model_and_target(save_model, tmp_path):
    path = save_model(build_two_layers())
    report = run_json_command("check", path, "--methods", "--target", "pi5", "--tuning", STORED_TUNING_PATH)
    first, second = report["methods"]
    assert first["method"] == "direct 2x16 ByLaneFloat4 block 16 panel 16" and "Half" in second["method"]
    compile_arguments = ["compile", path, "--target", "pi5", "--cache-dir", tmp_path / "cache"]
    default_files = run_json_command(*compile_arguments)["files"]
    tuned_files = run_json_command(*compile_arguments, "--tuning", STORED_TUNING_PATH)["files"]
    assert default_files != tuned_files


def test_every_host_matches_the_checksum_and_the_tuning_sets_the_default_thread_count(tmp_path):
    for options, expected_thread_count in (({}, 3), ({"number_of_threads": 2}, 2)):
        delegate = neonlite.Delegate(tuning=write_tuning(tmp_path), disable_tflite_runtime_fallback=True, **options)
        assert create_delegated_interpreter(build_two_layers().to_bytes(), delegate)
        assert delegate._options.threads == expected_thread_count


def test_a_tuning_for_another_model_or_target_is_rejected(save_model, tmp_path):
    path = save_model(build_two_layers(gain=2))
    with pytest.raises((ValueError, RuntimeError), match=r"the tuning is for 'two_layers\.tflite'"):
        create_delegated_interpreter(path.read_bytes(), neonlite.Delegate(tuning=write_tuning(tmp_path)))
    message = get_error_message("compile", path, "--target", "pi5", "--tuning", STORED_TUNING_PATH)
    assert "other nodes or weights" in message
    message = get_error_message("check", path, "--target", "pi4", "--tuning", STORED_TUNING_PATH)
    assert "for target aarch64 neon-dot, not aarch64 neon;" in message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"version": 2}, "has version 2"),
        ({"format": "other"}, "not a tuning file"),
        ({"threads": 0}, "out of range"),
        ({"band_scale": math.nan}, "out of range"),
        ({"methods": []}, "'methods' cannot be"),
        ({"methods": {"first": 1}}, "'methods' must hold only text"),
        ({"checksums": None}, "'checksums' cannot be null"),
    ],
)
def test_an_invalid_field_is_rejected(fields, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        neonlite.Delegate(tuning=write_tuning(tmp_path, **fields))


def test_a_file_may_have_a_byte_order_mark_and_crlf_line_endings(tmp_path):
    path = tmp_path / "tuning.json"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(STORED_TUNING_PATH.read_text(), encoding, newline="\r\n")
        assert read_tuning(path) == read_tuning(STORED_TUNING_PATH)


def test_a_missing_or_binary_file_is_rejected(save_model, tmp_path):
    with pytest.raises(ValueError, match="cannot be read"):
        read_tuning(tmp_path / "absent")
    with pytest.raises(ValueError, match="not a tuning file"):
        read_tuning(save_model(build_two_layers()))


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
def test_alternative_methods_give_bit_identical_outputs(dtype, save_model, tmp_path):
    net = Net(dtype)
    y = net.add_conv(net.add_random_input(1, 13, 14, 3), 3, 40, size=3)
    y = net.add_depthwise(net.add_conv(y, 40, 36, size=3), 36)
    path = save_model(net.finish(net.add_conv(y, 36, 3)))
    target = find_target()
    [(graph, _interpreter)] = convert_partitions(net)
    alternatives = optimize_and_schedule(graph, Settings(target)).list_alternatives()
    untuned_interpreter = create_delegated_interpreter(net.to_bytes())
    inputs = generate_random_inputs(untuned_interpreter)
    expected = run_inference(untuned_interpreter, inputs)
    for rank in (0, 1, -1):
        methods = tuple((name, candidates[rank]) for name, candidates in alternatives.items() if len(candidates) > 1)
        tuning = Tuning("", Model(path).checksums, format_target(target), 2, TunedChoices(methods))
        tuning.write(tmp_path / "tuning.json")
        interpreter = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(tuning=tmp_path / "tuning.json"))
        assert_same_bits(run_inference(interpreter, inputs), expected)
        rows = optimize_and_schedule(graph, get_live_partitions()[-1].settings).iter_report_rows()
        assert len(methods) >= 3 and set(methods) <= {(row["layer"], row["method"]) for row in rows}


def test_a_tuned_method_that_rounds_differently_is_ignored():
    net = Net()
    net.finish(net.add_conv(net.add_random_input(1, 24, 24, 64), 64, 64, size=3))
    [(graph, _interpreter)] = convert_partitions(net)

    def schedule_layer(**settings):
        [row] = optimize_and_schedule(graph, Settings(BOARDS["pi5"], **settings)).iter_report_rows()
        return row

    default_row = schedule_layer()
    direct_row = schedule_layer(overrides=(("*", "direct"),))
    tuned_row = schedule_layer(tuned=TunedChoices(((direct_row["layer"], direct_row["method"]),)))
    assert tuned_row["method"] == default_row["method"] != direct_row["method"]


@pytest.mark.parametrize(("is_faster", "changes_bits"), [(True, False), (False, False), (True, True)])
def test_the_speed_search_accepts_only_a_faster_bit_identical_candidate(is_faster, changes_bits):
    class StubTrialRunner:
        def load_with_tuning(self, _):
            return "candidate session", [{"y": np.array([-0.0 if changes_bits else 0.0])}]

        def is_faster(self, *_):
            return is_faster

    initial_tuning = read_tuning(STORED_TUNING_PATH)
    search = SpeedSearch(StubTrialRunner(), initial_tuning, "initial session", [{"y": np.zeros(1)}])
    search._try_tuning(replace(initial_tuning, threads=1))
    assert search.tuning.threads == (1 if is_faster and not changes_bits else 3)


def test_the_precision_search_excludes_the_sensitive_layers():
    layer_errors = {f"layer {index}": 0.001 for index in range(50)}
    layer_errors |= {"layer 7": 0.2, "layer 30": math.inf, "layer 31": 0.0099}
    trials = []

    def measure_error(names):
        trials.append(names)
        return math.hypot(*map(layer_errors.get, names))

    def select_layers(should_continue):
        return select_layers_within_bound(dict.fromkeys(layer_errors, 1), measure_error, 0.01, should_continue)

    assert layer_errors.keys() - select_layers(lambda: True) == {"layer 7", "layer 30", "layer 31"}
    assert len(trials) < 50
    trials.clear()
    assert measure_error(select_layers(lambda: len(trials) < 8)) <= 0.01


def test_the_error_is_the_maximum_over_outputs_relative_to_their_standard_deviation():
    reference = {"scores": np.array([9.0, 11.0]), "flag": np.array([4.0]), "zero": np.zeros(2)}
    assert compute_relative_error([reference], [reference]) == 0
    for name, offset, expected in (
        ("scores", 0.5, 0.5),
        ("flag", 1, 0.25),
        ("zero", 1, math.inf),
        ("flag", math.nan, math.inf),
    ):
        assert compute_relative_error([reference | {name: reference[name] + offset}], [reference]) == expected


@pytest.mark.parametrize(("precision", "micro_kernel"), [("float16", "Half"), ("bfloat16", "BrainFloat")])
def test_only_the_listed_layers_use_reduced_precision(precision, micro_kernel):
    [(graph, _interpreter)] = convert_partitions(build_two_layers())
    target = find_target("neon-i8mm", allow_cross_compile=True)
    choices = optimize_and_schedule(graph, Settings(target, tuned=TunedChoices(**{precision: ("second",)}))).choices
    methods = [str(choice.method) for group, choice in choices.items() if group.has_layer(ConvolutionBase)]
    assert [micro_kernel in method for method in methods] == [False, True]


@pytest.mark.kernels
def test_within_keeps_float32_where_float16_would_overflow(save_model, tmp_path):
    if not find_target(TARGETS[0]).has_half_arithmetic:
        pytest.skip("this CPU has no float16 arithmetic")
    from neonlite.cli.commands.tune import search_tunings
    from neonlite.cli.tuner.trials import TrialRunner

    # With a larger gain, the weights alone would keep both layers in float32.
    model = Model(save_model(build_two_layers(gain=3e4)))
    target = find_target()
    [name] = model.inputs
    samples = [{name: np.random.default_rng(0).uniform(-90, 90, model.shapes[name]).astype(F32)}]
    trials = TrialRunner(model, samples, {}, Settings(target), tmp_path, 1e4, id)
    initial_tuning = Tuning("", model.checksums, format_target(target), 1)
    _, measurement, tuning = search_tunings(trials, initial_tuning, [1], 0.01, untimed=True)
    assert tuning.tuned.float16 == ("first",) and 0 < measurement.error < 0.01


def test_tune_writes_a_file_that_verify_and_exec_accept(save_model, tmp_path):
    path = save_model(build_two_layers())
    for index in range(2):
        np.save(tmp_path / f"{index}.npy", np.full((12, 12, 16), index, F32))
    result = run_neonlite("tune", path, "0.npy", "1.npy", "--seconds", 3, "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    tuning_path = tmp_path / "model.tuning.json"
    assert 0 < report["after"]["milliseconds"] <= report["before"]["milliseconds"] and report["after"]["error"] == 0
    assert read_tuning(tuning_path).threads == report["after"]["threads"]
    assert run_json_command("verify", path, "--tuning", tuning_path)["is_right"]
    program = f"from ai_edge_litert.interpreter import Interpreter; Interpreter({str(path)!r}).allocate_tensors()"
    result = run_neonlite("exec", "--json", "--tuning", tuning_path, "--", sys.executable, "-c", program)
    assert result.returncode == 0 and '"delegated": true' in result.stderr


def test_tune_validates_its_arguments_before_searching(save_model, tmp_path):
    path = save_model(build_two_layers())
    assert "needs real inputs" in get_error_message("tune", path, "--within", "1%", "-o", tmp_path / "out.json")
    assert "cannot be written" in get_error_message("tune", path, "-o", tmp_path / "absent" / "out.json")
    assert "would be overwritten" in get_error_message("tune", path, "-o", path)
    assert "percentage" in run_neonlite("tune", path, "--within", "0.01").stderr
