"""The commands on .litertlm bundles, and `exec` on LiteRT-LM. CI runs these for each tested release."""

import json
import platform
import sys
from pathlib import Path

import neonlite
import numpy as np
import pytest
from neonlite.cli.inputs import generate_random_inputs
from neonlite.cli.model import Model
from neonlite.compiler.cpu import program_loader
from neonlite.converter.litertlm_file import build_bundle, read_model_sections
from support.bundles import RESIZABLE_LENGTH, VOCABULARY, create_engine, generate_text, write_bundle
from support.commands import get_error_message, run_command, run_json_command, run_neonlite

LITERT_LM = Path(sys.executable).with_name("litert-lm")
BUNDLE_COMMANDS = ("check", "bench", "verify", "profile", "compile")
PROGRAM = """
import sys
from support.bundles import create_engine, generate_text
print(generate_text(create_engine(sys.argv[1], thread_count=3, cache_dir=":nocache")))
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundles") / "tiny.litertlm", has_embedder=True)


def list_messages(result):
    assert result.returncode == 0, result.stderr
    return [line for line in result.stderr.splitlines() if line.startswith("neonlite: ")]


def test_exec_attaches_to_a_python_program(bundle):
    tests_directory = Path(__file__).parents[1]
    result = run_neonlite("exec", "--", sys.executable, "-c", PROGRAM, bundle, cwd=tests_directory)
    [message] = list_messages(result)
    claimed_count, _, node_count, *suffix = message.removeprefix("neonlite: attached to tiny.litertlm: ").split()
    assert (claimed_count, suffix) == (node_count, ["nodes,", "on", "3", "threads"])
    assert result.stdout == generate_text(create_engine(bundle, cache_dir=":nocache")) + "\n"


def test_exec_defers_to_a_program_that_attaches_itself(bundle):
    source = f"import neonlite\nattachment = neonlite.attach_litert_lm(){PROGRAM}print(attachment.report())"
    result = run_neonlite("exec", "--", sys.executable, "-c", source, bundle, cwd=Path(__file__).parents[1])
    assert list_messages(result) == ["neonlite: left tiny.litertlm alone, since the program attaches NeonLite itself"]
    assert "NeonLite" in result.stdout and "host:" not in result.stdout


def test_exec_attaches_to_the_litert_lm_command(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command = [LITERT_LM, "run", bundle, "--prompt", "Hello", "--top-k", "1", "--cache", "no"]
    result = run_neonlite("exec", "--json", "--", *command)
    assert result.returncode == 0, result.stderr
    [report] = (json.loads(line) for line in result.stderr.splitlines() if line.startswith('{"nodes"'))
    assert report["model"] == "tiny.litertlm" and {node["delegated"] for node in report["nodes"]} == {True}
    assert result.stdout == run_command(*command).stdout
    assert len(set(result.stdout.splitlines()[-1])) > 1 and "rror" not in result.stdout


def test_check_lists_each_model_or_the_named_one(bundle):
    models = run_json_command("check", "--strict", bundle)["models"]
    assert [model["model"] for model in models] == ["tiny.litertlm:prefill_decode", "tiny.litertlm:embedder"]
    assert [node["op"] for node in run_json_command("check", f"{bundle}:embedder")["nodes"]] == ["GATHER"]
    assert "no model named vision; it has prefill_decode, embedder" in get_error_message("check", f"{bundle}:vision")


def test_verify_covers_each_signature(bundle):
    result = run_json_command("verify", bundle)
    assert [model["signature"] for model in result["models"]] == ["decode", "prefill_8", "embedder"]
    assert [output["output"] for output in result["models"][0]["outputs"]] == ["kv_cache_k_0", "kv_cache_v_0", "logits"]
    assert result["is_right"]


def test_commands_load_a_model_with_the_weights_of_its_section(tmp_path):
    outputs = []
    for has_external_weights in (False, True):
        path = write_bundle(tmp_path / f"{has_external_weights}.litertlm", has_external_weights=has_external_weights)
        assert bool(read_model_sections(Path(path))[0].weights) == has_external_weights
        model = Model(Path(path))
        outputs.append(model.create_stock_session()(generate_random_inputs(model))["logits"])
    np.testing.assert_array_equal(*outputs)


def test_generated_inputs_are_those_of_a_prompt(tmp_path):
    feeds = generate_random_inputs(Model(Path(write_bundle(tmp_path / "tiny.litertlm")), "prefill_8"))
    assert feeds["input_pos"].tolist() == list(range(100, 108))
    assert np.count_nonzero(feeds["mask"][0, 0] == 0, axis=1).tolist() == list(range(101, 109))
    assert feeds["mask"][0, 0, 0, 101:].max() < -1e38
    assert 1 < feeds["tokens"].max() < len(VOCABULARY)


def test_profile_times_the_decode_signature(bundle):
    layers = run_json_command("profile", "--runs", "2", bundle)["layers"]
    assert any(layer["method"].startswith("attention") for layer in layers)
    assert {layer["subgraph"] for layer in layers if layer["nodes"]} == {1}


@pytest.mark.slow
def test_bench_times_prompts_and_tokens_in_the_engine(bundle):
    [result] = run_json_command("bench", bundle)["bundles"]
    assert result["is_right"] and result["neonlite"]["delegated"] == result["neonlite"]["nodes"] > 0
    assert result["stock"]["nodes"] == 0
    assert [times["prompt_tokens"] for times in result["stock"]["prompts"]] == [20, 500]


def test_compile_fills_the_cache_that_an_engine_hits(tmp_path, monkeypatch):
    """The engine loads a copy, as it would on another machine, with another thread count than `compile` has."""
    paths = [write_bundle(tmp_path / f"{name}.litertlm", RESIZABLE_LENGTH, has_embedder=True) for name in "ab"]
    target = "pi4" if platform.machine() == "aarch64" else "portable"
    options = {"target": target, "cache-dir": tmp_path / "cache"}
    flags = [f"--{key}={value}" for key, value in options.items()]
    assert run_json_command("compile", paths[0], "--max-num-tokens=256", *flags)["is_complete"]
    for name in ("_compile_and_store", "compile_in_worker"):
        monkeypatch.setattr(program_loader, name, None)
    with neonlite.attach_litert_lm(options) as attachment:
        generate_text(create_engine(paths[1], thread_count=3, max_num_tokens=256))
    assert {(node.delegated, node.fallbacks) for node in attachment.report().nodes} == {(True, ())}


@pytest.mark.parametrize("arguments", [["run"], ["tune"], ["export", "-o", "tiny.so"]])
def test_other_commands_reject_a_bundle(bundle, arguments):
    assert f"is a LiteRT-LM bundle, which {arguments[0]} does not take" in get_error_message(*arguments, bundle)


@pytest.mark.parametrize("command", ["bench", "compile"])
def test_engine_commands_name_the_suffix_that_the_engine_needs(command, tmp_path):
    assert "only if its name ends with .litertlm" in get_error_message(command, write_bundle(tmp_path / "renamed.bin"))


def test_output_cannot_replace_a_bundle(bundle, tmp_path):
    other_bundle = write_bundle(tmp_path / "other.litertlm")
    assert "would be overwritten" in get_error_message("profile", bundle, "--html", other_bundle)


def corrupt_model(contents, path):
    start = read_model_sections(Path(path))[0].start
    return contents[:start] + b"\xff" * 4 + contents[start + 4 :]


DAMAGES = {
    "is empty": lambda contents, path: b"",
    "is not a LiteRT-LM bundle": lambda contents, path: b"<html>Access denied</html>",
    "is truncated: it has only 20 bytes": lambda contents, path: contents[:20],
    "is truncated or damaged: its header ends": lambda contents, path: contents[:100],
    "is truncated or damaged: it has": lambda contents, path: contents[:-1],
    "has version 2 of the bundle format": lambda contents, path: contents[:8] + b"\2" + contents[9:],
    "has a damaged header": lambda contents, path: contents[:32] + b"\xff" * 4 + contents[36:],
    "holds no TensorFlow Lite model": lambda contents, path: build_bundle(b"", "{}", {}),
    "damaged, or ": corrupt_model,
}


@pytest.mark.parametrize(("index", "expected_message"), list(enumerate(DAMAGES)))
def test_damaged_bundle_gives_one_clear_line(bundle, tmp_path, index, expected_message):
    path = tmp_path / "damaged.litertlm"
    path.write_bytes(DAMAGES[expected_message](Path(bundle).read_bytes(), bundle))
    result = run_neonlite(BUNDLE_COMMANDS[index % len(BUNDLE_COMMANDS)], path)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and line.startswith(f"neonlite: {path}") and expected_message in line


def test_each_damaged_header_byte_is_harmless_or_a_value_error(bundle, tmp_path):
    contents, path = Path(bundle).read_bytes(), tmp_path / "damaged.litertlm"
    header_stop = int.from_bytes(contents[24:32], "little")
    error_count = 0
    for index in range(8, header_stop):
        path.write_bytes(contents[:index] + bytes([contents[index] ^ 0xFF]) + contents[index + 1 :])
        try:
            assert all(section.stop <= len(contents) for section in read_model_sections(path))
        except ValueError:
            error_count += 1
    assert error_count > header_stop // 4
