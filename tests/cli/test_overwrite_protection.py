"""Tests that no output of NeonLite overwrites a model or another input file."""

import os
import sys

import numpy as np
import pytest
from neonlite.delegate.dot_export import write_dot
from neonlite.graph.tensor import F32
from support.commands import run_neonlite
from support.models import build_small_network


@pytest.fixture
def input_directory(tmp_path):
    """Yield a directory of input files and links to them, and assert at teardown that none has changed."""
    for name in ("m.tflite", "other.tflite"):
        (tmp_path / name).write_bytes(build_small_network().to_bytes())
    np.save(tmp_path / "x.npy", np.zeros((1, 6, 6, 3), F32))
    (tmp_path / "labels.txt").write_text("cat")
    (tmp_path / "app.py").write_text("print('ran')")
    for name in ("m.tflite", "x.npy"):
        (tmp_path / f"{name}.soft").symlink_to(name)
        os.link(tmp_path / name, tmp_path / f"{name}.hard")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    yield tmp_path
    assert {path: path.read_bytes() for path in original_contents} == original_contents


@pytest.mark.parametrize(
    "command_line",
    [
        "check m.tflite --serialize-to-dot m.tflite",
        "check m.tflite --serialize-to-dot other.tflite",
        "compile m.tflite --serialize-to-dot m.tflite.soft",
        "bench other.tflite m.tflite --option serialize-to-dot=m.tflite.hard",
        "verify m.tflite x.npy --option Serialize_To_Dot=~/x.npy.hard",
        "run m.tflite x.npy --labels labels.txt --serialize-to-dot labels.txt",
        "run m.tflite x.npy.hard --output x.npy.soft",
        "profile m.tflite --trace m.tflite.hard",
        "profile m.tflite --html other.tflite",
        "exec --serialize-to-dot m.tflite.soft -- PYTHON app.py",
        "exec --serialize-to-dot app.py -- PYTHON app.py",
        "exec --serialize-to-dot x.npy -- PYTHON app.py --input=x.npy.hard",
    ],
)
def test_a_command_rejects_an_output_that_is_a_model_or_an_input(input_directory, command_line):
    arguments = [sys.executable if argument == "PYTHON" else argument for argument in command_line.split()]
    result = run_neonlite(*arguments, cwd=input_directory, env={**os.environ, "HOME": str(input_directory)})
    [message] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "") and "would be overwritten" in message


def test_dot_output_overwrites_a_dot_file_but_not_a_model(input_directory):
    for name in ("m.tflite", "m.tflite.soft", "m.tflite.hard"):
        with pytest.raises(ValueError, match="is a TensorFlow Lite model, and would be overwritten"):
            write_dot(input_directory / name, [])
    for _ in range(2):
        assert run_neonlite("check", "m.tflite", "--serialize-to-dot", "g.dot", cwd=input_directory).returncode == 0
        assert "Convolution" in (input_directory / "g.dot").read_text()
        write_dot(input_directory / "g.dot", [])
        assert "Convolution" not in (input_directory / "g.dot").read_text()
