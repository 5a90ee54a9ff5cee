"""The delegate's options behave as documented."""

import gc
import json
import logging
import re

import neonlite
import numpy as np
import pytest
from neonlite.delegate.options import IGNORED_OPTIONS, parse_options
from neonlite.graph.tensor import I8
from neonlite.runtime.process.resource_limits import count_usable_cores
from support.harness import (
    assert_close,
    assert_same_bits,
    create_builtin_interpreter,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.models import MARKUP_TENSOR_NAME, build_small_network, build_three_partitions
from support.net import Net
from support.subprocesses import run_in_subprocess


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ({}, [0, 2, 3, 4, 6, 7]),
        ({"max_delegated_partitions": 1}, [2, 3, 4]),
        ({"min-nodes-per-partition": 2}, [2, 3, 4, 6, 7]),
        ({"first-delegate-node-index": 3, "LAST_DELEGATE_NODE_INDEX": "6"}, [3, 4, 6]),
    ],
)
def test_node_selection_options(options, expected_indices):
    model = build_three_partitions().to_bytes()
    delegate = neonlite.Delegate(options)
    interpreter = create_delegated_interpreter(model, delegate)
    assert [node.index for node in delegate.report().nodes if node.delegated] == expected_indices
    assert all(node.reason for node in delegate.report().nodes if not node.delegated)
    inputs = generate_random_inputs(interpreter)
    expected = run_inference(create_reference_interpreter(model), inputs)
    assert_close(run_inference(interpreter, inputs), expected, depth=8)


def test_unsupported_node_raises_if_fallback_is_disabled():
    delegate = neonlite.Delegate(disable_tflite_runtime_fallback="TRUE")
    create_delegated_interpreter(build_small_network().to_bytes(), delegate)
    with pytest.raises(RuntimeError, match=r"node 1 cannot be delegated.*MUL"):
        create_delegated_interpreter(build_three_partitions().to_bytes(), delegate)


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_keep_tensors_makes_intermediate_tensors_readable_across_resizes():
    model = build_three_partitions().to_bytes()
    interpreter = create_delegated_interpreter(model, neonlite.Delegate(keep_tensors="1, t2,t3,4,8"))
    builtin_interpreter = create_builtin_interpreter(model, experimental_preserve_all_tensors=True)
    for row_count in (2, 300, 2):
        inputs = [np.linspace(-2, 3, row_count * 5, dtype=np.float32).reshape(row_count, 5)]
        assert_close(run_inference(interpreter, inputs), run_inference(builtin_interpreter, inputs), depth=8)
        for index in (1, 2, 3, 4):
            assert_close([interpreter.get_tensor(index)], [builtin_interpreter.get_tensor(index)], depth=8)
    with pytest.raises(RuntimeError, match="'embedding', which is no tensor's index or name"):
        create_delegated_interpreter(model, neonlite.Delegate(keep_tensors=["t3", "embedding"]))


def test_backends_is_a_preference_list(caplog):
    cpu_acc = parse_options({"backends": "GpuAcc,CpuAcc,CpuRef"})
    cpu_ref = parse_options({"backends": "cpuref, CpuAcc"})
    assert "no GpuAcc backend" in caplog.text
    assert (cpu_acc.settings.fuse, cpu_ref.settings.fuse, cpu_ref.settings.target.name) == (True, False, "portable")
    assert (cpu_acc.threads, parse_options({}).threads) == (count_usable_cores(), None)
    assert parse_options({"backends": "CpuAcc", "number-of-threads": 1}).threads == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "CpuAc"}, "did you mean 'CpuAcc'"),
        ({"backends": "GpuAcc"}, "must include CpuAcc or CpuRef"),
        ({"logging-severity": "warn"}, "did you mean 'warning'"),
        ({"enable_fast_math": "ture"}, "'enable-fast-math' cannot be 'ture'.*did you mean 'true'"),
        ({"timeline_profile": 1}, "did you mean 'timeline-profiling'"),
    ],
)
def test_misspelling_suggests_the_closest_match(options, message):
    with pytest.raises(ValueError, match=message):
        neonlite.Delegate(options)


def test_other_arm_nn_keys_are_accepted(caplog):
    ignored_keys = [*IGNORED_OPTIONS, "gpu-tuning-file"]
    options = parse_options(
        dict.fromkeys([*ignored_keys, "memory-import", "infer-output-shape", "allow-expanded-dims"], "1")
    )
    assert options == parse_options({})
    assert re.findall(r"'(.*)' has no effect", caplog.text) == ignored_keys


def test_logging_severity_sets_the_logger_level(caplog):
    neonlite.Delegate(logging_severity="Error", gpu_tuning_level=1)
    assert logging.getLogger("neonlite").level == logging.ERROR and not caplog.text


def test_dot_file_has_every_partition_and_escapes_names(tmp_path):
    net = build_three_partitions()
    net.subgraph.tensors[5].name = MARKUP_TENSOR_NAME
    create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(serialize_to_dot=tmp_path / "graph.dot"))
    text = (tmp_path / "graph.dot").read_text()
    outside_quotes = re.sub(r'"(?:[^"\\]|\\.)*"', "", text)
    assert (outside_quotes.count("cluster"), outside_quotes.count("->")) == (3, 3)
    assert "&amp;amp;" in text and "\\\\N" in text and "script" not in outside_quotes


@pytest.mark.parametrize(("detail", "expected_keys"), [(0, {"mean_us"}), (1, {"mean_us", "output"}), (2, {"output"})])
def test_internal_profile_is_printed_when_the_interpreter_is_freed(detail, expected_keys, capsys):
    model = build_small_network(I8).to_bytes()
    interpreter = create_delegated_interpreter(
        model, neonlite.Delegate(enable_internal_profiling=1, internal_profiling_detail=detail)
    )
    inputs = generate_random_inputs(interpreter)
    for _ in range(3):
        assert_same_bits(run_inference(interpreter, inputs), run_inference(create_delegated_interpreter(model), inputs))
    del interpreter
    gc.collect()
    profile = json.loads(capsys.readouterr().out)["NeonLite"]
    assert profile["invokes"] == 3 and len(profile["layers"]) >= 3
    for layer in profile["layers"]:
        assert {"mean_us", "output"} & set(layer) == expected_keys
        assert layer.get("mean_us", 1) > 0


def test_internal_profile_is_printed_once_at_exit():
    printed = run_in_subprocess("""
        interpreter = create_delegated_interpreter(
            build_small_network().to_bytes(), neonlite.Delegate(enable_internal_profiling=True)
        )
        run_inference(interpreter, generate_random_inputs(interpreter))
    """)
    assert json.loads(" ".join(printed))["NeonLite"]["invokes"] == 1


def test_debug_data_prints_each_node_output_and_propagates_errors(capsys):
    net = Net()
    magnitudes = net.add_op("ABS", [net.add_random_input(3)])
    item = net.add_op("GATHER", [magnitudes, net.add_input((1,), np.int32)], "Gather")
    net.add_outputs(net.add_op("NEG", [item]))
    interpreter = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(debug_data=True))
    values = np.float32([1, -2, 3])
    assert run_inference(interpreter, [values, np.int32([1])]) == [[-2]]
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(line["layerName"], line["data"]) for line in lines] == [("t1", [1, 2, 3]), ("t3", [2]), ("t4", [-2])]
    with pytest.raises(RuntimeError, match="out of bounds"):
        run_inference(interpreter, [values, np.int32([3])])
