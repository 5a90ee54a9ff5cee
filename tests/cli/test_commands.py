"""Tests the `neonlite` commands. Each invocation has its own process."""

import json
import os
import sys
from html.parser import HTMLParser

import neonlite
import numpy as np
import pytest
import soundfile
from neonlite.cli.accuracy import compute_rms_error
from neonlite.cli.inputs import generate_random_inputs
from neonlite.cli.mobilenet import build_mobilenet_v2
from neonlite.cli.model import Model
from neonlite.graph.tensor import F32, I8, U8
from PIL import Image
from support.commands import get_error_message, run_command, run_json_command, run_neonlite
from support.harness import HOST_MODULE
from support.libraries import list_delegate_nodes
from support.models import MARKUP_TENSOR_NAME, build_signature_model, build_small_network, build_three_partitions
from support.net import Net
from support.subprocesses import run_in_subprocess


def build_flatten(*shape, dtype=F32, **quantization):
    """Return a net whose output has the values of its input, which shows how `run` has preprocessed a file."""
    net = Net(dtype)
    return net.finish(net.add_op("RESHAPE", [net.add_random_input(*shape, **quantization), net.add_ints([-1])]))


def test_info_reports_the_library_path():
    assert run_json_command("info")["library_path"] == neonlite.library_path() in run_neonlite("info").stdout


def test_check_reports_fallback_nodes_for_any_target(save_model):
    path = save_model(build_three_partitions())
    report = run_json_command("check", path, "--target", "PI4")
    assert report["target"] == "neon" and [partition["nodes"] for partition in report["partitions"]] == [1, 3, 2]
    assert report["delegated_share"] == 0.75 and "fused activation" in report["nodes"][1]["reason"]
    assert [(reason["nodes"], reason["operators"]) for reason in report["reasons"]] == [(2, "MUL")]

    strict_result = run_neonlite("check", path, "--strict")
    assert strict_result.returncode == 1 and "6 of 8 nodes delegated, in 3 partitions" in strict_result.stdout
    assert strict_result.stdout.startswith("Target") and "SQUARE" not in strict_result.stdout
    assert "SQUARE" in run_neonlite("check", path, "--nodes").stdout
    assert run_neonlite("check", "--strict", save_model(build_small_network())).returncode == 0


@pytest.mark.parametrize(
    ("command", "kind", "cause"),
    [
        ("check", "missing", "No such file"),
        ("bench", "empty", "is empty"),
        ("verify", "text", "not a TensorFlow Lite model"),
        ("profile", "truncated", "truncated or damaged"),
        ("run", "edgetpu-custom-op", "compiled for an Edge TPU"),
        ("compile", "FlexErf", "is a Flex model"),
    ],
)
def test_an_unusable_model_file_is_a_one_line_error(tmp_path, command, kind, cause):
    path = tmp_path / "m.tflite"
    invalid_files = {"empty": b"", "text": b"not a model at all", "truncated": build_small_network().to_bytes()[:900]}
    if kind in invalid_files:
        path.write_bytes(invalid_files[kind])
    elif kind != "missing":
        net = Net()
        path.write_bytes(net.finish(net.add_op(kind, [net.add_random_input(3)], custom=b"x")).to_bytes())
    message = get_error_message(command, path)
    assert cause in message and "m.tflite" in message


def test_an_invalid_shape_or_input_is_a_one_line_error(save_model, tmp_path):
    path = save_model(build_small_network())
    np.save(tmp_path / "x.npy", np.zeros((5, 5), F32))
    (tmp_path / "x.jpg").write_text("not an image")
    message = get_error_message("run", path, tmp_path / "x.npy")
    assert "has shape [5, 5], but input 't0' has shape [1, 6, 6, 3]" in message
    assert "cannot run on inputs of shape [1, 6, 6, 4]" in get_error_message("verify", path, "--shape", "1,6,6,4")
    assert "x.jpg cannot be read as an image" in get_error_message("run", path, tmp_path / "x.jpg")
    assert "no file is given for input 't0'" in get_error_message("run", path)
    assert "would be overwritten" in get_error_message("profile", path, "--html", path)


@pytest.mark.slow
def test_bench_defaults_to_the_built_in_models():
    results = run_json_command("bench", "--seconds", 0)["results"]
    summaries = [(result["model"].split()[-1], result["delegated"], result["is_right"]) for result in results]
    assert summaries == [(dtype, 64, True) for dtype in ("float32", "int8", "uint8")]
    for result in results:
        assert (result["nodes_outside_xnnpack"], result["share_outside_xnnpack"]) == (0, 0)
        assert 0 < result["neonlite"]["median_ms"] <= result["neonlite"]["p99_ms"]
        assert result["neonlite"]["peak_mb"] < min(result["stock"]["peak_mb"] + 20, result["first_peak_mb"])


@pytest.mark.parametrize("dtype", [F32, I8, U8], ids=str)
def test_xnnpack_delegates_every_node_of_a_built_in_model(save_model, dtype):
    """XNNPACK delegates all of the public MobileNet files, so the baseline would otherwise be too slow."""
    model = Model(save_model(build_mobilenet_v2(dtype, size=32)))
    assert model.find_non_xnnpack_operations(generate_random_inputs(model)) == []
    interpreter = model.create_stock_session().interpreter
    interpreter.allocate_tensors()
    [delegate_node] = list_delegate_nodes(interpreter)
    assert interpreter.get_input_details()[0]["index"] in delegate_node["inputs"]
    assert list(delegate_node["outputs"]) == [interpreter.get_output_details()[0]["index"]]


def test_bench_reports_the_baseline_nodes_outside_xnnpack(save_model):
    net = Net()
    y = net.add_op("ABS", [net.add_op("ABS", [net.add_random_input(8)])])
    y = net.add_op("ABS", [net.add_unsupported_op(y, y)])
    for tensor in net.subgraph.tensors:
        tensor.shape = [8]
    path = save_model(net.finish(y))
    [result] = run_json_command("bench", path, "--seconds=0")["results"]
    assert (result["nodes_outside_xnnpack"], result["share_outside_xnnpack"]) == (1, 0.25)
    table = run_neonlite("bench", path, "--seconds=0").stdout
    assert "XNNPACK" in table and " 1 (25%) " in table


def test_nodes_outside_xnnpack_are_found_in_every_signature(save_model):
    model = Model(save_model(build_signature_model("ABS", "ZEROS_LIKE")), "ZEROS_LIKE")
    operations = model.find_non_xnnpack_operations(generate_random_inputs(model))
    assert [(operation.subgraph, operation.op) for operation in operations] == [(1, "ZEROS_LIKE")]


def test_bench_reports_a_missing_file_and_continues(save_model, tmp_path):
    paths = [tmp_path / "missing.tflite", save_model(build_small_network())]
    result = run_neonlite("bench", *paths, "--threads=1", "--threads=2", "--seconds=0")
    assert result.returncode == 2 and "missing.tflite" in result.stderr and "Traceback" not in result.stderr
    rows = [line.split()[1:4] for line in result.stdout.splitlines()[-2:]]
    assert rows == [["1", "3/3", "right"], ["2", "3/3", "right"]]


MAIN_WITH_FAULTY_ABS = """
import sys
from neonlite.cli import main
from neonlite.kernels.cpu import vector_emitter

vector_emitter._OPERATORS["absolute"] = lambda x: abs(x) + 0.01
sys.frozen = True  # A frozen program compiles without workers, which would not have the injected fault.
main()
"""


def test_verify_passes_a_correct_model_and_finds_the_first_faulty_node(save_model):
    path = save_model(build_three_partitions())
    [output] = run_json_command("verify", path)["outputs"]
    assert output["is_right"] and output["neonlite"] <= output["allowed"] < 1e-3
    result = run_command(sys.executable, "-c", MAIN_WITH_FAULTY_ABS, "verify", path, "--cache-dir=")
    assert result.returncode == 1 and "WRONG" in result.stdout and "node 2 of subgraph 0, ABS" in result.stdout


def test_verify_reports_a_tolerance_of_one_quantization_step_as_a_float(save_model):
    net = Net(I8)
    path = save_model(net.finish(net.add_op("RELU6", [net.add_random_input(40)], output=net.make_encoding(scale=1))))
    assert repr(run_json_command("verify", path)["outputs"][0]["allowed"]) == "1.0"


def test_the_rms_error_is_infinite_for_a_mismatched_nan_or_shape():
    expected = np.array([1, np.nan, np.inf])
    assert compute_rms_error(expected, expected) == 0
    assert compute_rms_error(expected + 1, expected) == 1
    for actual in (expected[[1, 1, 2]], expected[[0, 2, 1]], expected[:2]):
        assert compute_rms_error(actual, expected) == np.inf


def test_profile_lists_fused_operators_and_escapes_names_in_html(save_model, tmp_path):
    net = Net()
    y = net.add_op("RELU", [net.add_conv(net.add_random_input(1, 30, 30, 16), 16, 16, stride=2)])
    net.subgraph.tensors[y].name = MARKUP_TENSOR_NAME
    for index in (y - 1, y):
        net.subgraph.tensors[index].shape = [1, 15, 15, 16]
    path = save_model(net.finish(net.add_unsupported_op(y, y)), "<i>")
    [layer] = run_json_command("profile", path, "--html", tmp_path / "p.html", "--trace", tmp_path / "p.json")["layers"]
    assert layer["operators"] == ["CONV_2D", "RELU"] and layer["share_of_peak"] > 0 and layer["share_of_bandwidth"] > 0
    [event] = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    assert (event["ph"], event["dur"]) == ("X", layer["microseconds"])

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "p.html").read_text("utf-8"))
    assert tags.count("rect") == 3 and not {"script", "b", "i", "link", "img"} & set(tags)
    assert MARKUP_TENSOR_NAME.strip() in "".join(texts)
    assert "CONV_2D + RELU" in run_neonlite("profile", path).stdout


@pytest.mark.parametrize(
    ("net", "flags", "expected"),
    [
        (build_flatten(1, 2, 2, 3), [], [1, -1, 0.2] * 4),
        (build_flatten(1, 3, 2, 2), ["--mean=0,0,3", "--std=5", "--crop"], np.repeat([51, 0, 30], 4)),
        (build_flatten(1, 2, 2, 3, dtype=U8), [], [255, 0, 153] * 4),
        (build_flatten(1, 2, 2, 3, dtype=I8), [], [127, -128, 25] * 4),
        (build_flatten(1, 2, 2, 3, dtype=I8, scale=0.02, zero_point=3), ["--mean=0", "--std=255"], [53, 3, 33] * 4),
    ],
)
def test_run_resizes_and_normalizes_an_image(save_model, tmp_path, net, flags, expected):
    Image.new("RGBA", (9, 5), (255, 0, 153, 255)).save(tmp_path / "My Photo.PNG")
    net.subgraph.tensors[-1].name = "../out"
    result = run_neonlite("run", save_model(net), tmp_path / "My Photo.PNG", "-o", tmp_path / "out.npz", *flags)
    assert "to 2x2" in result.stdout, result.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")[".._out"], expected, rtol=1e-6)


def test_run_downmixes_and_resamples_audio(save_model, tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    soundfile.write(tmp_path / "tone.wav", np.column_stack([tone * 0.9, tone * 0.1]), 44100, "PCM_24")
    run_json_command("run", save_model(build_flatten(1, 16500)), tmp_path / "tone.wav", "-o", tmp_path / "out.npz")
    [samples] = np.load(tmp_path / "out.npz").values()
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(100, 15900) / 16000)
    np.testing.assert_allclose(samples[100:15900], expected, atol=1e-3)
    assert not samples[16000:].any()


@pytest.mark.parametrize("text", ["a\r\nb\r\ncafé\r\n".encode("utf-8-sig"), "0 a\n2  café\n".encode("utf-16")])
def test_run_labels_the_top_scores(save_model, tmp_path, text):
    np.save(tmp_path / "x.npy", [0.1, -0.5, 1.0])
    (tmp_path / "labels.txt").write_bytes(text)
    flags = ["--labels", tmp_path / "labels.txt", "--top", 2]
    report = run_json_command("run", save_model(build_flatten(1, 3, dtype=I8)), tmp_path / "x.npy", *flags)
    [output] = report["outputs"].values()
    assert [(entry["label"], entry["score"]) for entry in output["top"]] == [("café", 1), ("a", 0.1)]


def test_run_accepts_a_signature_named_arrays_and_a_shape(save_model, tmp_path):
    np.savez(tmp_path / "x.npz", x=[1, 2, 3])
    path = save_model(build_signature_model("NEG", "SQUARE"))
    report = run_json_command("run", path, tmp_path / "x.npz", "--signature", "SQUARE", "--shape", "x=3")
    assert report["outputs"]["y"]["max"] == 9
    assert "it has NEG, SQUARE" in get_error_message("run", path, "--signature", "other")


def test_compile_fills_the_cache_for_a_warm_start(save_model, tmp_path):
    path = save_model(build_small_network())
    cache_directory = tmp_path / "cache"
    assert len(run_json_command("compile", path, "--cache-dir", cache_directory, "--shape", "2,9,9,3")["files"]) == 3
    script = f"""
        delegate = neonlite.Delegate(cache_dir={str(cache_directory)!r}, disable_tflite_runtime_fallback=True)
        interpreter = create_delegated_interpreter(Path({str(path)!r}).read_bytes(), delegate)
        run_inference(interpreter, [np.ones((2, 9, 9, 3), F32)])
        print("llvmlite" in sys.modules)
    """
    assert run_in_subprocess(script) == ["False"]
    report = run_json_command("compile", path, "--cache-dir", cache_directory, "--target", "pi3")
    assert report["target"] == "neon-in-order"
    assert "cannot be written" in get_error_message("compile", path, "--cache-dir", "/proc/self")


UNMODIFIED_PROGRAM = f"""
import multiprocessing, subprocess, sys
from {HOST_MODULE} import Interpreter, OpResolverType

def is_attached(*arguments, **settings):
    interpreter = Interpreter(sys.argv[1], *arguments, **settings)
    return [type(delegate).__module__.split(".")[0] for delegate in interpreter._delegates] == ["neonlite"]

if __name__ == "__main__":
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    print(is_attached(), is_attached(None, [], 2), getattr(sys, "is_customized", False))
    print(is_attached(experimental_op_resolver_type=resolver), is_attached(experimental_preserve_all_tensors=True))
    if sys.argv[2:]:
        from {HOST_MODULE} import load_delegate
        print(is_attached(experimental_delegates=[load_delegate(sys.argv[2])]), flush=True)
        subprocess.run([sys.executable, *sys.argv[:2]], check=True)
        sys.exit(7)
"""


def test_exec_attaches_to_a_program_and_its_children_unless_their_settings_opt_out(save_model, tmp_path):
    (tmp_path / "program.py").write_text(UNMODIFIED_PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.is_customized = True")
    program = [sys.executable, tmp_path / "program.py", save_model(build_small_network())]
    flags = ["--json", "--last-delegate-node-index", 1]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = run_neonlite("exec", *flags, "--", *program, neonlite.library_path(), env=environment)
    child_output = ["True", "True", "True", "True", "False"]
    parent_output = [*child_output, "False"]
    assert (result.returncode, result.stdout.split()) == (7, parent_output + child_output), result.stderr
    reports = [json.loads(line) for line in result.stderr.splitlines() if line.startswith("{")]
    assert [[node["delegated"] for node in report["nodes"]] for report in reports] == [[True, True, False]] * 6
    assert run_command(*program).stdout.split() == ["False"] * 5
    assert run_neonlite("exec", "--", tmp_path / "missing").returncode == 127
