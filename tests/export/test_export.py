"""Tests exported libraries, standalone and as delegates. Their outputs must be bit-identical to the JIT delegate's."""

import ctypes
import gc
import json
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import neonlite
import numpy as np
import pytest
from neonlite.graph.tensor import BOOL, F32, I8, I32, I64, U8
from neonlite.kernels.targets import list_available_targets
from support import c_interface
from support.c_interface import LibraryError, LibraryInstance
from support.commands import NEONLITE, run_neonlite
from support.control_flow import VALUES, build_running_total
from support.harness import (
    HOST,
    assert_close,
    assert_same_bits,
    create_default_interpreter,
    create_delegated_interpreter,
    generate_random_inputs,
    host,
    run_inference,
)
from support.libraries import ROOT, STRICT, list_delegate_nodes, load_with_library
from support.models import (
    build_large_model,
    build_network_with_changed_weight,
    build_signature_model,
    build_small_network,
    set_shape_signature,
)
from support.net import Net, generate_values
from support.recurrent import build_lstm


def expect_library_error(function, *arguments, **keywords):
    """Assert that calling `function` raises `LibraryError`, and return the error's status and message."""
    with pytest.raises(LibraryError) as caught:
        function(*arguments, **keywords)
    return caught.value.args


def count_threads():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("dtype", [F32, I8, U8], ids=str)
def test_standalone_and_delegate_outputs_match_the_jit(export, dtype):
    net = build_small_network(dtype)
    library = export(net)
    jit_interpreter = create_delegated_interpreter(net.to_bytes())
    inputs = generate_random_inputs(jit_interpreter)
    expected = run_inference(jit_interpreter, inputs)
    assert_same_bits(run_inference(load_with_library(library, net), inputs), expected)
    instance = LibraryInstance(library)
    assert_same_bits(instance.run(inputs), expected)

    [tensor] = instance.list_tensors("input")
    [detail] = jit_interpreter.get_input_details()
    assert (tensor.name.decode(), tensor.extents, c_interface.TYPES[tensor.type]) == ("t0", (1, 6, 6, 3), dtype.name)
    assert tensor.scales[: tensor.scale_count] == detail["quantization_parameters"]["scales"].tolist()
    assert (tensor.zero_point, tensor.bytes) == (detail["quantization"][1], inputs[0].nbytes)


def test_threads_give_identical_outputs_and_exit_with_their_instance(export):
    model = build_large_model()
    library = export(model)
    jit_interpreter = create_delegated_interpreter(model)
    inputs = generate_random_inputs(jit_interpreter)
    expected = run_inference(jit_interpreter, inputs)
    instance = LibraryInstance(library)
    initial_thread_count = count_threads()
    for thread_count in (3, 1, 2):
        assert_same_bits(instance.run(inputs, threads=thread_count), expected)
        assert count_threads() == initial_thread_count + thread_count - 1
    del instance

    interpreter = load_with_library(library, model, {"number_of_threads": "4"})
    assert_same_bits(run_inference(interpreter, inputs), expected)
    assert count_threads() == initial_thread_count + 3
    del interpreter
    gc.collect()
    assert count_threads() == initial_thread_count


def test_instances_of_several_models_run_concurrently(export):
    nets = {name: build_small_network(seed=seed) for seed, name in enumerate(("first", "second"))}
    libraries = {name: export(net, name=name) for name, net in nets.items()}
    inputs = generate_random_inputs(create_default_interpreter(nets["first"].to_bytes()))
    expected = {name: run_inference(create_delegated_interpreter(net.to_bytes()), inputs) for name, net in nets.items()}

    def check_outputs(name):
        instance = LibraryInstance(libraries[name], name)
        for _ in range(50):
            assert_same_bits(instance.run(inputs), expected[name])
            assert_same_bits(run_inference(load_with_library(libraries[name], nets[name]), inputs), expected[name])

    list(ThreadPoolExecutor(4).map(check_outputs, [*nets] * 2))


@pytest.mark.falls_back
def test_declined_nodes_run_on_the_host_and_prevent_standalone_use(export):
    net = Net()
    x = net.add_op("ABS", [net.add_random_input(2, 5)])
    library = export(net.finish(net.add_op("NEG", [net.add_unsupported_op(x, x)])))
    interpreter = load_with_library(library, net, {})
    inputs = generate_random_inputs(interpreter)
    expected = run_inference(create_default_interpreter(net.to_bytes()), inputs)
    assert_same_bits(run_inference(interpreter, inputs), expected)
    assert len(list_delegate_nodes(interpreter)) >= 2
    status, message = expect_library_error(LibraryInstance(library).run, inputs)
    assert status == c_interface.NEEDS_HOST and "node 1, MUL" in message


def build_network_with_changed_option():
    net = build_small_network()
    net.subgraph.operators[0].builtinOptions.fusedActivationFunction = 1
    return net


def build_network_with_changed_output():
    net = build_small_network()
    return net.finish(net.subgraph.operators[0].outputs[0])


def build_network_with_changed_input_shape():
    net = build_small_network()
    net.subgraph.tensors[0].shape = [1, 8, 8, 3]
    return net


def test_any_other_model_is_declined_with_a_reason(export, capfd):
    library = export(build_small_network())
    expected_reasons = {
        build_network_with_changed_weight: "other weights",
        build_network_with_changed_option: "other nodes",
        build_network_with_changed_output: "other nodes",
        build_network_with_changed_input_shape: "no code for inputs of these shapes",
        lambda: build_small_network(I8): "other nodes",
        lambda: build_signature_model("ABS", "NEG"): "other nodes",
    }
    for build_net, reason in expected_reasons.items():
        default_interpreter = create_default_interpreter(build_net().to_bytes())
        inputs = generate_random_inputs(default_interpreter)
        actual = run_inference(load_with_library(library, build_net(), {}), inputs)
        assert_same_bits(actual, run_inference(default_interpreter, inputs))
        warnings = re.findall(f"NeonLite: the model stays with the host, since .*{reason}", capfd.readouterr().err)
        assert len(warnings) == 1
        with pytest.raises((RuntimeError, ValueError), match=reason):
            load_with_library(library, build_net())


def test_delegate_options_are_validated(export, capfd):
    net = build_small_network()
    library = export(net)
    with pytest.raises(ValueError, match="'number-of-threads' cannot be '2x'"):
        host.load_delegate(str(library), {"number-of-threads": "2x"})
    load_with_library(library, net, {"backends": "CpuAcc", **STRICT})
    assert "option 'backends' has no effect" in capfd.readouterr().err


def test_dynamic_axes_accept_any_size(export):
    net = Net()
    y = net.add_pool("MAX_POOL_2D", net.add_conv(net.add_random_input(1, 1, 4, 3), 3, 8, size=3), 2, stride=2)
    library = export(set_shape_signature(net.finish(y), -1, -1, 4, 3))
    jit_interpreter = create_delegated_interpreter(net.to_bytes())
    exported_interpreter = load_with_library(library, net)
    instance = LibraryInstance(library)
    assert instance.list_tensors("input")[0].open_axes == 0b11
    for batch_size, row_count in ((1, 1), (2, 7), (1, 300), (5, 2), (1, 1)):
        inputs = [generate_values((batch_size, row_count, 4, 3), F32, net.random)]
        expected = run_inference(jit_interpreter, inputs)
        assert_same_bits(run_inference(exported_interpreter, inputs), expected)
        assert_same_bits(instance.run(inputs), expected)


def test_an_uncompiled_shape_falls_back_or_fails_unless_it_was_exported(export, capfd):
    net = build_small_network()
    library = export(net)
    resized_inputs = [generate_values((1, 9, 7, 3), F32, np.random.default_rng(0))]
    resized_outputs = run_inference(create_delegated_interpreter(net.to_bytes()), resized_inputs)
    interpreter = load_with_library(library, net, {})
    instance = LibraryInstance(library)
    default_inputs = generate_random_inputs(interpreter)
    default_outputs = run_inference(interpreter, default_inputs)
    for _ in range(2):
        assert_close(run_inference(interpreter, resized_inputs), resized_outputs, depth=27, magnitude=2)
        assert expect_library_error(instance.run, resized_inputs)[0] == c_interface.UNSUPPORTED_SHAPE
        assert_same_bits(run_inference(interpreter, default_inputs), default_outputs)
        assert_same_bits(instance.run(default_inputs), default_outputs)
    assert "export the model with --shape" in capfd.readouterr().err

    library = export(net, "--shape", "1,9,7,3", name="resized")
    assert_same_bits(LibraryInstance(library, "resized").run(resized_inputs), resized_outputs)
    assert_same_bits(run_inference(load_with_library(library, net), resized_inputs), resized_outputs)


def test_signatures_are_described_and_run(export):
    net = build_signature_model("ABS", "NEG")
    library = export(net)
    instance = LibraryInstance(library)
    interpreter = load_with_library(library, net)
    signatures = [(entry.name, entry.input_count, entry.output_count) for entry in instance.list_signatures()]
    assert signatures == [(b"ABS", 1, 1), (b"NEG", 1, 1)]
    assert [tensor.name for side in ("input", "output") for tensor in instance.list_tensors(side, 1)] == [b"x", b"y"]
    x = np.array([-1, 2], F32)
    for signature_index, (name, expected) in enumerate({"ABS": [1, 2], "NEG": [1, -2]}.items()):
        assert instance.run([x], signature_index)[0].tolist() == expected
        assert interpreter.get_signature_runner(name)(x=x)["y"].tolist() == expected


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_lstm_state_persists_until_it_is_reset(export, kind):
    net = build_lstm(kind, time=2)
    library = export(net)
    jit_interpreter = create_delegated_interpreter(net.to_bytes())
    inputs = generate_random_inputs(jit_interpreter)
    expected_sequence = [run_inference(jit_interpreter, inputs) for _ in range(3)]
    assert expected_sequence[0][0].tobytes() != expected_sequence[1][0].tobytes()
    instance = LibraryInstance(library)
    exported_interpreter = load_with_library(library, net)
    for expected in expected_sequence:
        assert_same_bits(instance.run(inputs), expected)
        assert_same_bits(run_inference(exported_interpreter, inputs), expected)
    instance.call("reset")
    assert_same_bits(instance.run(inputs), expected_sequence[0])


@pytest.mark.parametrize("is_declined", [False, True])
@pytest.mark.falls_back
def test_variables_persist_across_resizes_and_are_private_to_an_interpreter(export, is_declined):
    net = build_running_total(is_declined)
    library = export(net)
    model = net.to_bytes()
    delegate = host.load_delegate(str(library), {} if is_declined else STRICT)
    for _ in range(3):
        interpreters = [create_delegated_interpreter(model, delegate) for _ in range(2)]
        instance = LibraryInstance(library)
        total = VALUES
        for row_count in (1, 3, 2):
            total = total + row_count
            inputs = [np.ones((row_count, 5), F32)]
            results = [run_inference(interpreter, inputs) for interpreter in interpreters]
            if not is_declined:
                results.append(instance.run(inputs))
            assert all(outputs[0].tolist() == (2 * total).tolist() for outputs in results)
        del interpreters
    if not is_declined:
        instance.call("reset")
        assert instance.run(inputs)[0].tolist() == (2 * (VALUES + 2)).tolist()


def test_an_output_may_have_a_data_dependent_shape(export):
    net = Net()
    x = net.add_random_input(40)
    is_positive = net.add_op("GREATER", [x, net.add_constant(np.zeros((), F32))], output=(BOOL,))
    indices = net.add_op("WHERE", [is_positive], output=(I64,))
    library = export(net.finish(net.add_op("GATHER_ND", [x, indices])))
    instance = LibraryInstance(library)
    interpreter = load_with_library(library, net)
    for positive_count in (7, 0, 40, 1, 2):
        values = np.where(np.arange(40) < positive_count, np.arange(1, 41), -1).astype(F32)
        expected = list(range(1, positive_count + 1))
        assert instance.run([values])[0].tolist() == expected
        assert run_inference(interpreter, [values])[0].tolist() == expected
    assert instance.list_tensors("output")[0].is_dynamic
    assert expect_library_error(instance.run, [values], max_dynamic_bytes=4)[0] == c_interface.BAD_BUFFER


def test_outputs_may_be_inputs_constants_or_repeated(export):
    net = Net()
    x = net.add_random_input(5)
    net.add_random_input(2)
    y = net.add_op("NEG", [x])
    results = LibraryInstance(export(net.finish(y, x, net.add_constant(VALUES), y))).run([VALUES + 1, VALUES[:2]])
    assert np.array_equal(results, [-VALUES - 1, VALUES + 1, VALUES, -VALUES - 1])


def test_an_output_buffer_may_alias_an_input_buffer(export):
    net = Net()
    net.finish(net.add_op("REVERSE_V2", [net.add_random_input(1000), net.add_ints([0])]))
    values = np.arange(1000, dtype=F32)
    LibraryInstance(export(net)).run_into([values], [values])
    assert values.tolist() == [*range(999, -1, -1)]


def test_each_invalid_call_has_a_status_and_a_message_and_leaves_the_instance_usable(export):
    net = Net()
    gathered = net.add_op("GATHER", [net.add_random_input(5), net.add_fixed_input(np.zeros(2, I32))], "Gather")
    instance = LibraryInstance(export(net.finish(gathered, net.add_op("NEG", [gathered]))))
    indices = np.array([4, 1], I32)
    inputs = [VALUES, indices]
    outputs = [np.zeros(2, F32), np.zeros(2, F32)]
    misaligned = np.zeros(21, U8)[1:]
    invalid_calls = [
        (c_interface.RUN_FAILED, "GATHER", instance.run_into, [VALUES, np.array([5, 0], I32)], outputs),
        (
            c_interface.BAD_BUFFER,
            "'t0' has 20 bytes, and its buffer 16",
            instance.run_into,
            [VALUES[:4], indices],
            outputs,
        ),
        (
            c_interface.BAD_BUFFER,
            "has 8 bytes, and its buffer 4",
            instance.run_into,
            inputs,
            [outputs[0][:1], outputs[1]],
        ),
        (c_interface.BAD_BUFFER, "not aligned", instance.run_into, [misaligned, indices], outputs),
        (c_interface.BAD_BUFFER, "overlap", instance.run_into, inputs, outputs[:1] * 2),
        (c_interface.BAD_ARGUMENT, "has 2 inputs, not 1", instance.run_into, inputs[:1], outputs),
        (c_interface.BAD_ARGUMENT, "no signature 1", instance.run_into, inputs, outputs, 1),
        (c_interface.BAD_ARGUMENT, "threads must be non-negative, got -1", instance.run_into, inputs, outputs, 0, -1),
        (c_interface.BAD_ARGUMENT, "no input -1", instance.resize, -1, (5,)),
        (c_interface.BAD_ARGUMENT, "shape[0] must be non-negative, got -5", instance.resize, 0, (-5,)),
        (c_interface.BAD_ARGUMENT, "too many elements", instance.resize, 0, (2**30,) * 4),
        (c_interface.BAD_ARGUMENT, "rank", instance.resize, 0, (1,) * 33),
        (c_interface.BAD_ARGUMENT, "null", instance.call, "input", 0, 0, None),
        (c_interface.BAD_ARGUMENT, "no frame 0", instance.convert_frame, 0, misaligned),
    ]
    for expected_status, expected_text, function, *arguments in invalid_calls:
        status, message = expect_library_error(function, *arguments)
        assert status == expected_status and expected_text in message
        instance.run_into(inputs, outputs)
        assert np.array_equal(outputs, [[4, 1], [-4, -1]])
    assert instance.get_function("reset")(None) == instance.get_function("create")(None) == c_interface.BAD_ARGUMENT


@pytest.mark.parametrize(("dtype", "shape"), [(F32, (1, 3, 24, 40)), (I8, (1, 40, 24, 3))], ids=["planar", "int8"])
def test_frame_preprocessing_matches_frame_input(export, dtype, shape):
    frames = {"YUV420": (64, 48, 128), "XRGB8888": (50, 90, 256), "YUYV": (32, 32, 64)}
    flags = [f"--frame={name}:{width}x{height}:{stride}" for name, (width, height, stride) in frames.items()]
    net = Net(dtype)
    net.add_outputs(net.add_op("RELU", [net.add_random_input(*shape)]))
    instance = LibraryInstance(export(net, *flags, "--fit=letterbox", "--mean=100,110,120", "--std=60"))
    preprocessing = {"fit": "letterbox", "mean": (100, 110, 120), "std": 60}
    for frame_index, (name, (width, height, stride)) in enumerate(frames.items()):
        frame = instance.get_description("frame", c_interface.Frame, frame_index)
        pixels = generate_values(frame.bytes, U8, net.random)
        interpreter = create_delegated_interpreter(net.to_bytes())
        frame_input = neonlite.FrameInput(
            interpreter, format=name, size=(width, height), stride=stride, **preprocessing
        )
        mapping = frame_input.set(pixels)
        assert_same_bits([instance.convert_frame(frame_index, pixels)], [interpreter.get_tensor(0)])
        assert frame.format.decode() == name
        assert (tuple(frame.source), tuple(frame.target)) == (mapping.source, mapping.target)
        assert expect_library_error(instance.convert_frame, frame_index, pixels[:-1])[0] == c_interface.BAD_BUFFER
    padded_planes = np.zeros(128 * 64 * 3 // 2, U8)
    assert "padded planes" in expect_library_error(instance.convert_frame, 0, padded_planes)[1]


def test_a_tuning_applies_to_the_exported_library(export, save_model, tmp_path):
    model = build_large_model()
    tuning_path = tmp_path / "tuning.json"
    command = [NEONLITE, "tune", save_model(model, "tuned"), "--seconds=0.1", "-o", tuning_path]
    subprocess.run(command, check=True, capture_output=True)
    tuning_path.write_text(json.dumps(json.loads(tuning_path.read_text()) | {"threads": 3}))
    target_flags = ["--target=portable", f"--target={list_available_targets()[0].name}"]
    instance = LibraryInstance(export(model, "--tuning", tuning_path, *target_flags))
    initial_thread_count = count_threads()
    inputs = generate_random_inputs(create_default_interpreter(model))
    actual = instance.run(inputs, threads=0)
    assert count_threads() == initial_thread_count + 2
    jit_interpreter = create_delegated_interpreter(model, neonlite.Delegate(tuning=tuning_path))
    assert_same_bits(actual, run_inference(jit_interpreter, inputs))

    other_model_path = save_model(build_small_network(), "other")
    result = run_neonlite("export", other_model_path, "-o", tmp_path / "other.so", "--tuning", tuning_path)
    assert "the tuning is for" in result.stderr


@pytest.mark.skipif(
    platform.machine() != "x86_64" or len(list_available_targets()) < 2,
    reason="the test requires AVX2, which it masks in glibc",
)
def test_the_best_supported_target_is_selected(export):
    script = """
import sys
from support import c_interface
try:
    print(c_interface.LibraryInstance(sys.argv[1], sys.argv[2]).get_function("target")().decode())
except c_interface.LibraryError as error:
    print(*error.args)
"""

    def query_target(library, **environment):
        command = [sys.executable, "-c", script, library, library.stem]
        return subprocess.check_output(command, cwd=ROOT / "tests", env=os.environ | environment, text=True).strip()

    without_avx2 = {"GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2"}
    two_target_library = export(build_small_network(), "--target=portable", "--target=avx2")
    assert query_target(two_target_library) == "avx2"
    assert query_target(two_target_library, **without_avx2) == "portable"
    message = query_target(export(build_small_network(), "--target=avx2", name="avx2_only"), **without_avx2)
    assert message.startswith(f"{c_interface.UNSUPPORTED_CPU} this CPU lacks") and "avx2" in message


@pytest.mark.parametrize("target", ["avx2", "pi5", "pi2-32"])
def test_a_library_needs_only_libc_and_supports_pages_of_up_to_64_kib(export, target):
    library = export(build_small_network(), "--target", target)
    result = subprocess.run(["readelf", "-Wlda", library], capture_output=True, text=True, check=True)
    assert not result.stderr and re.findall(r"Shared library: \[(.*)\]", result.stdout) == ["libc.so.6"]
    pattern = (
        r"^ +(?:LOAD|GNU_STACK) +(?P<offset>\w+) (?P<address>\w+) \w+ \w+ (?P<size>\w+) "
        r"(?P<permissions>...) (?P<alignment>\w+)$"
    )
    segments = list(re.finditer(pattern, result.stdout, re.MULTILINE))
    assert [segment["permissions"] for segment in segments] == ["R  ", "RW ", "R E", "R  ", "RW "]
    pages = []
    for segment in segments[:-1]:  # The last is the stack.
        offset, address, size, alignment = (int(segment[key], 16) for key in ("offset", "address", "size", "alignment"))
        assert alignment == 2**16 and (address - offset) % alignment == 0
        pages += range(address // alignment, (address + size - 1) // alignment + 1)
    assert len(pages) == len(set(pages))


def test_the_c_example_classifies_frames(export, tmp_path):
    net = Net(I8)
    features = net.add_conv(net.add_random_input(1, 32, 32, 3), 3, 10, size=3)
    scores = net.add_op("MEAN", [features, net.add_ints([1, 2])], "Reducer")
    library = export(net.finish(scores), "--frame=YUV420:64x48", name="libmodel")
    compile_flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I."]
    link_flags = ["-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(["cc", *compile_flags, ROOT / "examples/exported_camera.c", *link_flags], cwd=tmp_path, check=True)
    frames = [np.full(64 * 48 * 3 // 2, level, U8) for level in (20, 200)]
    instance = LibraryInstance(library)
    printed = subprocess.check_output([tmp_path / "a.out"], input=b"".join(frames), env={}).decode()
    expected = [instance.run([instance.convert_frame(0, frame)])[0].argmax() for frame in frames]
    assert [*map(int, re.findall(r"class (\d+)", printed))] == expected and len(set(expected)) == 2


@pytest.mark.skipif(HOST != "ai_edge_litert", reason="the test uses libLiteRt.so, whichever host Python has")
def test_a_c_host_loads_the_library_without_python(export, tmp_path):
    net = Net()
    library = export(net.finish(net.add_op("RELU", [net.add_op("NEG", [net.add_random_input(4)])])))
    subprocess.run(["cc", ROOT / "tests/c_host.c", "-o", tmp_path / "host", "-ldl", "-pthread"], check=True)
    litert_library = Path(host.__file__).with_name("libLiteRt.so")
    command = [tmp_path / "host", litert_library, library, library.with_suffix(".tflite"), *STRICT, "true"]
    assert subprocess.check_output(command, env={"NEONLITE_PYTHON": "none"}, text=True) == "0 2 0 4\n"


def test_a_tensor_view_outlives_its_interpreter_and_repeated_loads_leak_no_memory(export):
    model = build_running_total().to_bytes()
    library = export(model)
    interpreter = load_with_library(library, model)
    run_inference(interpreter, [np.ones((1, 5), F32)])
    view = interpreter.tensor(interpreter.get_output_details()[0]["index"])()
    del interpreter
    assert view.tolist() == (2 * VALUES + 2).tolist()
    del view

    class MallocInfo(ctypes.Structure):
        _fields_ = (("leading", ctypes.c_size_t * 7), ("uordblks", ctypes.c_size_t), ("trailing", ctypes.c_size_t * 2))

    mallinfo2 = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))

    def measure_heap_growth(load_and_run):
        initial_bytes = mallinfo2().uordblks
        for _ in range(200):
            load_and_run()
        gc.collect()
        return mallinfo2().uordblks - initial_bytes

    for load_and_run in (
        lambda: run_inference(load_with_library(library, model), [np.ones((2, 5), F32)]),
        lambda: LibraryInstance(library).run([VALUES[None]]),
    ):
        assert min(measure_heap_growth(load_and_run) for _ in range(3)) < 200 * 16


def test_invalid_export_arguments_are_rejected_and_change_no_file(save_model, tmp_path):
    model_path = save_model(build_small_network())
    (tmp_path / "user.h").write_text("int user_variable;")
    (tmp_path / "notes.txt").write_text("notes")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    flags_by_message = {
        "would be overwritten": ["-o", model_path],
        "not a header from NeonLite": ["-o", tmp_path / "user.so"],
        "not a library": ["-o", tmp_path / "notes.txt"],
        "does not exist": ["-o", tmp_path / "missing" / "model.so"],
        "the same architecture": ["--target=pi4", "--target=pi4-32"],
        "cannot be 'pi6'": ["--target=pi6"],
        "part of a C name": ["--name=a;b"],
        "not a frame such as": ["--frame=720p"],
        "format must be one of": ["--frame=MJPEG:640x480"],
        "shape": ["--shape=1,6,6,4"],
        "does not take the option": ["--option=debug-data=1"],
    }
    for message, flags in flags_by_message.items():
        result = run_neonlite("export", model_path, "-o", tmp_path / "model.so", *flags)
        assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1, result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_a_library_of_interface_version_1_works_with_the_current_header(export, tmp_path):
    """The stored library was exported from `net`, and must never be regenerated."""
    stored_library = ROOT / "tests" / "stored" / f"version-1-{platform.machine()}.library"
    net = build_signature_model("ABS", "NEG")
    assert LibraryInstance(stored_library).run([np.array([-1, 2], F32)], 1)[0].tolist() == [1, -2]
    assert run_inference(load_with_library(stored_library, net), [np.array([-1, 2], F32)])[0].tolist() == [1, 2]
    source = """#include "model.h"
    int main(void) {
        neonlite_instance *model;
        float values[2] = {-1, 2};
        neonlite_buffer buffer = {values, sizeof values};
        neonlite_tensor y;
        if (neonlite_model_interface_version() != NEONLITE_INTERFACE_VERSION || neonlite_model_create(&model)) return 1;
        if (neonlite_model_run(model, 0, &buffer, 1, &buffer, 1, 1) || neonlite_model_output(model, 0, 0, &y)) return 2;
        return !(values[0] == 1 && y.name[0] == 'y' && y.rank == 1 && y.shape[0] == 2 && y.type == NEONLITE_FLOAT32);
    }"""
    export(net)
    subprocess.run(
        ["cc", "-I.", "-xc", "-", "-xnone", stored_library], input=source, text=True, cwd=tmp_path, check=True
    )
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0
