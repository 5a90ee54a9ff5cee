"""Tests exported libraries on emulated Raspberry Pi cores.

Run `.ci/emulate setup` first, and include cortex-a7 in NEONLITE_TEST_CORES.
"""

import os
import re
import subprocess
import textwrap

import neonlite
import numpy as np
import pytest
from neonlite.cli.mobilenet import build_mobilenet_v2
from neonlite.graph.tensor import F32, I8, U8
from support.control_flow import build_if, build_running_total
from support.emulation import ARMV7_CORE, EMULATE, WITH_ARMV7
from support.fuzzing import assert_graph_outputs_match
from support.harness import (
    assert_close,
    assert_same_bits,
    create_delegated_interpreter,
    create_emulated_interpreter,
    generate_random_inputs,
    get_example_count,
    run_inference,
)
from support.libraries import GNU_PREFIXES, ROOT, export_library
from support.models import build_network_with_changed_weight, build_small_network, set_field
from support.net import generate_values
from support.random_graphs import RandomGraph
from support.resizable_models import RESIZABLE_MODELS

pytestmark = pytest.mark.skipif(not WITH_ARMV7, reason="NEONLITE_TEST_CORES does not include cortex-a7")


def run_emulated(core, source, directory, **environment):
    """Run the Python `source` in `directory` on the emulated `core`, assert that it succeeds, and return the result."""
    host = "tflite_runtime" if core in ("cortex-a7", "cortex-a9") else "ai_edge_litert"
    imports = f"import numpy as np\nfrom support.c_interface import *\nfrom {host}.interpreter import *\n"
    script = imports + textwrap.dedent(source)
    environment |= {"PYTHONPATH": str(ROOT / "tests")}
    result = subprocess.run(
        [EMULATE, core, "-c", script], cwd=directory, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


RUN_STANDALONE_AND_AS_DELEGATE = """
    instance = LibraryInstance("./model.so")
    x = np.load("x.npy")
    delegate = load_delegate("./model.so", {"disable-tflite-runtime-fallback": "1"})
    interpreter = Interpreter("model.tflite", experimental_delegates=[delegate], num_threads=3)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    y = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.savez("results.npz", y, *instance.run([x], threads=3), instance.convert_frame(0, np.load("frame.npy")))
    print(instance.get_function("target")().decode())
"""


@pytest.mark.parametrize(
    ("targets", "expected_targets"),
    [
        (["pi4-32"], {"cortex-a7": "neon-32"}),
        (["pi3", "pi4", "pi5"], {"cortex-a53": "neon-in-order", "cortex-a72": "neon", "cortex-a76": "neon-dot"}),
    ],
    ids=["32", "64"],
)
def test_each_core_selects_its_target_and_matches_native_outputs(export, tmp_path, targets, expected_targets):
    model = build_mobilenet_v2(I8, 32)
    export(model, "--frame=NV12:96x64", *(f"--target={name}" for name in targets))
    interpreter = create_delegated_interpreter(model)
    [x] = generate_random_inputs(interpreter)
    [y] = run_inference(interpreter, [x])
    frame = generate_values((96, 96), U8, np.random.default_rng(0))
    neonlite.FrameInput(interpreter, format="NV12").set(frame)
    expected = [y, y, interpreter.get_tensor(interpreter.get_input_details()[0]["index"])]
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "frame.npy", frame)
    for core, expected_target in expected_targets.items():
        environment = {"QEMU_PAGESIZE": "16384"} if core == "cortex-a76" else {}
        result = run_emulated(core, RUN_STANDALONE_AND_AS_DELEGATE, tmp_path, **environment)
        assert result.stdout.strip() == expected_target
        assert_same_bits(list(np.load(tmp_path / "results.npz").values()), expected)


@pytest.mark.parametrize(
    ("target", "core", "feature"), [("pi5", "cortex-a72", "asimddp"), ("pi2-32", "cortex-a9", "vfpv4")]
)
@pytest.mark.nothing_delegated
def test_a_missing_cpu_feature_is_reported(export, tmp_path, target, core, feature):
    export(build_small_network(), "--target", target)
    source = """
        interpreter = Interpreter("model.tflite", experimental_delegates=[load_delegate("./model.so")])
        assert len(interpreter._get_ops_details()) == 3
        try:
            LibraryInstance("./model.so")
        except LibraryError as error:
            print(*error.args)
    """
    result = run_emulated(core, source, tmp_path)
    assert re.match(f"6 this CPU lacks .* {feature}", result.stdout) and "since this CPU lacks" in result.stderr


@pytest.mark.falls_back
@pytest.mark.nothing_delegated
def test_32_bit_tflite_runtime_resizes_keeps_variables_and_declines_other_weights(export, tmp_path):
    export(build_running_total(), "--target=pi2-32", name="total")
    export(build_small_network(), "--target=pi2-32")
    (tmp_path / "other.tflite").write_bytes(build_network_with_changed_weight().to_bytes())
    source = """
        def run_on_ones(interpreter, shape):
            index = interpreter.get_input_details()[0]["index"]
            interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            interpreter.set_tensor(index, np.ones(shape, "f"))
            interpreter.invoke()
            return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

        def load_with_library(model, library, **settings):
            return Interpreter(model, experimental_delegates=[load_delegate(library)], **settings)

        accumulator = load_with_library("total.tflite", "./total.so")
        print([run_on_ones(accumulator, (row_count, 5))[0] for row_count in (1, 3, 2)])
        # Without XNNPACK, the host does not reapply the delegate after a resize, so the delegate itself falls back.
        settings = {"experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}
        for model in ("model.tflite", "other.tflite"):
            actual = run_on_ones(load_with_library(model, "./model.so", **settings), (2, 9, 7, 3))
            expected = run_on_ones(Interpreter(model, **settings), (2, 9, 7, 3))
            assert np.array_equal(actual, expected)
    """
    result = run_emulated("cortex-a7", source, tmp_path)
    assert result.stdout.strip() == "[2.0, 8.0, 12.0]"
    assert "run on the host's kernels" in result.stderr and "has other weights" in result.stderr


@pytest.mark.parametrize(
    ("target", "core", "machine"), [("pi2-32", "cortex-a7", "armv7l"), ("pi4", "cortex-a72", "aarch64")]
)
def test_a_stripped_library_runs_and_declines_permuted_branch_inputs(tmp_path, target, core, machine):
    library = export_library(build_if(), tmp_path / "model.so", target=target)
    subprocess.run([f"{GNU_PREFIXES[machine]}strip", library], check=True)
    (tmp_path / "other.tflite").write_bytes(set_field(build_if(), "subgraphs.1.inputs", [1, 0, 2]).to_bytes())
    source = """
        inputs = [np.ones(1, bool), *(np.full(5, value, "f") for value in (5, 3, 0))]
        print(LibraryInstance("./model.so").run(inputs)[0][0])
        for model in ("model.tflite", "other.tflite"):
            delegate = load_delegate("./model.so", {"disable-tflite-runtime-fallback": "1"})
            try:
                Interpreter(model, experimental_delegates=[delegate])
                print("accepted")
            except (RuntimeError, ValueError) as error:
                print("declined" if "other nodes" in str(error) else error)
    """
    assert run_emulated(core, source, tmp_path).stdout.split() == ["2.0", "accepted", "declined"]


def test_the_python_example_needs_only_tflite_runtime(export, tmp_path):
    export(build_small_network(), "--target=pi3-32")
    command = [EMULATE, "cortex-a7", ROOT / "examples/exported_delegate.py", "model.tflite", "model.so"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    first_class, second_class = re.findall(r"number (\d+)", result.stdout)
    assert first_class == second_class and "stays with the host" not in result.stderr


@pytest.mark.parametrize("seed", range(14 * get_example_count(1)))
def test_a_random_graph_matches_native_outputs_on_armv7(seed):
    net = RandomGraph(seed)
    delegate = neonlite.Delegate()
    native_interpreter = create_delegated_interpreter(net.to_bytes(), delegate)
    inputs = generate_random_inputs(native_interpreter, seed)
    if not all(node.delegated for node in delegate.report().nodes):
        pytest.skip("a graph with declined nodes cannot run standalone")
    actual = run_inference(create_emulated_interpreter(ARMV7_CORE, net.to_bytes()), inputs)
    assert_graph_outputs_match(actual, run_inference(native_interpreter, inputs), net.kind == "float")


@pytest.mark.parametrize("name", RESIZABLE_MODELS)
def test_one_library_supports_every_length_on_armv7(name):
    net, get_shape = RESIZABLE_MODELS[name]()
    emulated_interpreter = create_emulated_interpreter(ARMV7_CORE, net.to_bytes())
    emulated_interpreter.reuses_library = True
    native_interpreter = create_delegated_interpreter(net.to_bytes())
    for length in (19, 6, 67, 1, 96, 2, 131):
        inputs = [generate_values(get_shape(length), net.dtype, net.random)]
        actual = run_inference(emulated_interpreter, inputs)
        expected = run_inference(native_interpreter, inputs)
        assert_close(actual, expected, steps=int(net.dtype == F32), depth=net.depth + 54 + length)
        emulated_interpreter.reset_all_variables()
        native_interpreter.reset_all_variables()
