"""The delegate's basic contract with its host: partitioning, resizing, options, errors and object lifetimes."""

import gc
import sys

import neonlite
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.compiler.cpu import pipeline
from neonlite.converter.opcodes import OPERATOR_NAMES
from neonlite.delegate.execution.partition import PARTITIONS
from neonlite.graph.tensor import F32, I8
from neonlite.kernels.targets import list_available_targets
from support.fallback_audit import assert_fully_delegated
from support.harness import (
    TYPES,
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    create_builtin_interpreter,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.models import build_small_network
from support.net import Net, generate_values
from support.subprocesses import run_in_subprocess


def assert_small_network_matches(interpreter, model):
    """Compare `interpreter` with the reference kernels on random inputs. `model` is from `build_small_network`."""
    reference_interpreter = create_reference_interpreter(model)
    inputs = generate_random_inputs(reference_interpreter)
    assert_close(run_inference(interpreter, inputs), run_inference(reference_interpreter, inputs), depth=27)


def test_unsupported_nodes_run_on_the_host_between_partitions():
    net = Net()
    x = net.add_conv(net.add_random_input(1, 4, 4, 3), 3, 5)
    y = net.add_op("ADD", [x, net.add_unsupported_op(x, net.add_random_constant(1, 4, 4, 5))], "Add")
    assert_matches_reference(net.finish(net.add_conv(y, 5, 2)), declined=["MUL"])


def test_report_reason_names_the_tensor_and_escapes_control_characters():
    net = Net()
    x = net.add_op("RELU", [net.add_random_input(1, 3, 3, 1)])
    y = net.add_op(
        "DEPTHWISE_CONV_2D", [x, net.add_random_constant(2, 1, 1, 1)], "DepthwiseConv2D", strideH=1, strideW=1
    )
    net.subgraph.tensors[2].name = "wei\x1b[2Jghts"
    delegate = neonlite.Delegate()
    create_delegated_interpreter(net.finish(y).to_bytes(), delegate)
    delegated_node, host_node = delegate.report().nodes
    assert delegated_node == neonlite.NodeReport(subgraph=0, index=0, op="RELU", delegated=True, reason="")
    assert (host_node.index, host_node.op, host_node.delegated) == (1, "DEPTHWISE_CONV_2D", False)
    assert "host: DEPTHWISE_CONV_2D: the weights 'wei\\x1b[2Jghts' must have shape" in str(delegate.report())
    assert str(delegate.report()).endswith("1 of 2 nodes delegated")


def test_operator_names_match_the_schema():
    known_names = [name for name in OPERATOR_NAMES if hasattr(schema.BuiltinOperator, name)]
    assert len(known_names) > 200
    assert [OPERATOR_NAMES[getattr(schema.BuiltinOperator, name)] for name in known_names] == known_names


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_resized_inputs_match_the_reference(dtype):
    model = build_small_network(dtype).to_bytes()
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(model, delegate)
    reference_interpreter = create_reference_interpreter(model)
    for shape in [(1, 6, 6, 3), (3, 6, 6, 3), (1, 17, 5, 3), (1, 6, 6, 3), (2, 1, 1, 3)]:
        inputs = [generate_values(shape, dtype, np.random.default_rng(0))]
        assert_close(run_inference(interpreter, inputs), run_inference(reference_interpreter, inputs), depth=27)
        assert_fully_delegated(delegate)


def test_empty_batch():
    net = Net()
    assert_matches_reference(net.finish(net.add_op("RELU", [net.add_random_input(2, 3)])), [np.zeros((0, 3), F32)])


def test_invalid_shape_raises_and_the_interpreter_recovers():
    model = build_small_network().to_bytes()
    interpreter = create_delegated_interpreter(model)
    with pytest.raises(RuntimeError, match=r"node 0, CONV_2D: .*do not fit 4 input channels"):
        run_inference(interpreter, [np.zeros((1, 6, 6, 4), F32)])
    assert_small_network_matches(interpreter, model)


def test_input_with_a_data_dependent_shape():
    net = Net()
    values = net.add_op(
        "RANGE", [net.add_constant(np.float32(0)), net.add_random_input(), net.add_constant(np.float32(1))]
    )
    model = net.finish(net.add_op("MUL", [values, values], "Mul")).to_bytes()
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(model, delegate)
    assert delegate.report().nodes[1].delegated
    for limit in (3, 40, 3, 0, 7):
        np.testing.assert_array_equal(run_inference(interpreter, [np.array(limit, F32)])[0], np.arange(limit) ** 2)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_outputs_are_bit_identical_across_hosts(dtype):
    model = build_small_network(dtype).to_bytes()
    litert_delegate, host_delegate = neonlite.Delegate(), neonlite.Delegate()
    litert_interpreter = create_builtin_interpreter(model, experimental_delegates=[litert_delegate])
    host_interpreter = create_delegated_interpreter(model, host_delegate)
    inputs = generate_random_inputs(litert_interpreter)
    assert_same_bits(run_inference(host_interpreter, inputs), run_inference(litert_interpreter, inputs))
    assert_fully_delegated(litert_delegate)
    assert_fully_delegated(host_delegate)


def test_one_delegate_serves_two_interpreters():
    delegate = neonlite.Delegate()
    models = [build_small_network(dtype).to_bytes() for dtype in (F32, I8)]
    interpreters = [create_delegated_interpreter(model, delegate) for model in models]
    for model, interpreter in zip(models, interpreters):
        assert_small_network_matches(interpreter, model)
    assert [node.delegated for node in delegate.report().nodes] == [True] * 3


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_host_option_preserve_all_tensors():
    model = build_small_network().to_bytes()
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(model, delegate, experimental_preserve_all_tensors=True)
    assert_small_network_matches(interpreter, model)
    assert_fully_delegated(delegate)


def test_invoke_and_repeated_prepare_do_not_call_python():
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(build_small_network().to_bytes(), delegate)
    run_inference(interpreter, generate_random_inputs(interpreter))
    assert_fully_delegated(delegate)
    called_modules = []
    sys.setprofile(lambda frame, event, _: called_modules.append(frame.f_globals["__name__"]))
    try:
        interpreter.resize_tensor_input(0, (1, 6, 6, 3))
        interpreter.allocate_tensors()
        interpreter.invoke()
    finally:
        sys.setprofile(None)
    assert any("interpreter" in module for module in called_modules)
    assert not [module for module in called_modules if module.startswith("neonlite")]


@pytest.mark.internal_failure
def test_compilation_failure_leaves_the_model_on_the_host(monkeypatch, in_process_compilation, caplog):
    def fail_to_link(*_, **__):
        raise RuntimeError("injected fault")

    monkeypatch.setattr(pipeline, "link", fail_to_link)
    model = build_small_network(seed=101).to_bytes()
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(model, delegate)
    assert_small_network_matches(interpreter, model)
    assert all("injected fault" in node.reason for node in delegate.report().nodes)
    assert "injected fault" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"number-of-thread": "2"}, "did you mean 'number-of-threads'"),
        ({"number_of_threads": -1}, "whole number"),
        ({"target": "z80"}, "'target' cannot be 'z80': it must be one of .*portable"),
    ],
)
def test_invalid_option_is_named_in_the_error(options, message):
    with pytest.raises(ValueError, match=message):
        neonlite.Delegate(options)


def test_target_of_another_architecture_is_rejected():
    is_arm = any(target.name == "neon" for target in list_available_targets())
    with pytest.raises(ValueError, match="does not run on this CPU"):
        neonlite.Delegate(target="avx2" if is_arm else "neon")


def test_freeing_an_interpreter_frees_its_partitions():
    partitions = PARTITIONS.live
    gc.collect()
    initial_count = len(partitions)
    interpreter = create_delegated_interpreter(build_small_network().to_bytes())
    assert len(partitions) == initial_count + 1
    del interpreter
    gc.collect()
    assert len(partitions) == initial_count


def test_tensor_view_outlives_its_interpreter_and_delegate():
    printed = run_in_subprocess("""
        import gc
        interpreter, surviving_interpreter = (
            create_delegated_interpreter(build_small_network().to_bytes(), num_threads=2) for _ in range(2)
        )
        run_inference(interpreter, generate_random_inputs(interpreter))
        view = interpreter.tensor(0)()
        del interpreter
        gc.collect()
        print(view.size)
        del view
    """)
    assert printed == ["108"]
