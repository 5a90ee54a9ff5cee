"""Tests exported libraries and the plugin library with the tools that strip, copy and link them."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import neonlite
import numpy as np
import pytest
from neonlite.kernels.targets import find_target
from support.c_interface import LibraryInstance
from support.harness import assert_same_bits, create_delegated_interpreter, generate_random_inputs, run_inference
from support.libraries import GNU_PREFIXES, export_library, load_with_library
from support.models import build_small_network
from support.subprocesses import ARM_NN_SCRIPT

pytestmark = pytest.mark.slow

TARGETS = {"x86_64": "avx2", "aarch64": "pi4", "armv7l": "pi4-32", platform.machine(): find_target().name}
LIBRARIES = [*(("exported", machine) for machine in TARGETS), ("plugin", "x86_64"), ("plugin", "aarch64")]
COMMANDS = [
    ["strip"],
    ["strip", "--remove-section=.comment", "--remove-section=.note", "--strip-unneeded"],  # As dh_strip runs it.
    ["objcopy"],
    ["objcopy", "--strip-debug", f"--add-gnu-debuglink={__file__}"],
]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Return the path of each library of `LIBRARIES`, by kind and machine."""
    directory = tmp_path_factory.mktemp("libraries")
    paths = {}
    for kind, machine in LIBRARIES:
        if kind == "plugin":
            paths[kind, machine] = Path(neonlite.library_path()).with_name(f"libneonlite-{machine}.so")
        else:
            path = directory / f"lib{machine}.so.1"
            paths[kind, machine] = export_library(build_small_network(), path, target=TARGETS[machine])
    return paths


def iter_rewritten_copies(library, toolchain, machine, directory):
    """Yield, for each of `COMMANDS`, a copy of `library` in `directory` that the command has rewritten."""
    prefix = "llvm-" if toolchain == "llvm" else GNU_PREFIXES[machine]
    if not shutil.which(f"{prefix}strip"):
        pytest.skip(f"{prefix}strip is not installed")
    for index, (tool, *flags) in enumerate(COMMANDS):
        copy = Path(shutil.copy(library, directory / f"copy{index}.so"))
        result = subprocess.run([prefix + tool, *flags, copy], capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        yield copy


def run_readelf(path, *flags):
    result = subprocess.run(["readelf", "--wide", *flags, path], capture_output=True, text=True, check=True)
    assert not result.stderr
    return result.stdout


def read_loaded_image(path):
    """Return each segment's address, permissions, alignment and contents, without the ELF header."""
    contents = path.read_bytes()
    segments = []
    pattern = r"(LOAD|DYNAMIC|GNU_STACK) +(\w+) (\w+) \w+ (\w+) \w+ (...) (\w+)"
    for kind, offset, address, size, permissions, alignment in re.findall(pattern, run_readelf(path, "--segments")):
        start = int(offset, 16)
        end = start + int(size, 16)
        assert (int(address, 16) - start) % int(alignment, 16) == 0
        segments.append((kind, address, permissions, alignment, contents[max(start, 64) : end]))
    assert len(segments) == 6
    return segments


@pytest.mark.parametrize("toolchain", ["gnu", "llvm"])
@pytest.mark.parametrize(("kind", "machine"), LIBRARIES)
def test_strip_and_objcopy_preserve_segments_and_symbols(libraries, tmp_path, kind, machine, toolchain):
    library = libraries[kind, machine]
    expected_symbols = run_readelf(library, "--dyn-syms", "--dynamic")
    assert f"soname: [{library.name}]" in expected_symbols and "tflite_plugin_create_delegate" in expected_symbols
    for copy in iter_rewritten_copies(library, toolchain, machine, tmp_path):
        assert read_loaded_image(copy) == read_loaded_image(library)
        assert run_readelf(copy, "--dyn-syms", "--dynamic") == expected_symbols


@pytest.mark.parametrize("toolchain", ["gnu", "llvm"])
def test_stripped_libraries_run(libraries, model_path, tmp_path, toolchain):
    net = build_small_network()
    machine = platform.machine()
    interpreter = create_delegated_interpreter(net.to_bytes())
    inputs = generate_random_inputs(interpreter)
    expected = run_inference(interpreter, inputs)
    for copy in iter_rewritten_copies(libraries["exported", machine], toolchain, machine, tmp_path):
        assert_same_bits(LibraryInstance(copy).run(inputs), expected)
        assert_same_bits(run_inference(load_with_library(copy, net), inputs), expected)

    (tmp_path / "plugin").mkdir()
    plugin = next(iter_rewritten_copies(neonlite.library_path(), toolchain, machine, tmp_path / "plugin"))
    result = subprocess.run([sys.executable, "-c", ARM_NN_SCRIPT, plugin, model_path], capture_output=True, text=True)
    assert result.stdout.split() == ["0.0", "2.0", "0.0", "4.0"] and "2 of 2 nodes delegated" in result.stderr


TWO_MODEL_PROGRAM = """
#include <stdio.h>
#include "first.h"
#include "second.h"
int main(void) {
    neonlite_instance *first, *second;
    float x[108] = {1}, y[10], z[10];
    neonlite_buffer input = {x, sizeof x}, outputs[] = {{y, sizeof y}, {z, sizeof z}};
    if (neonlite_first_create(&first) || neonlite_second_create(&second)) return 1;
    if (neonlite_first_run(first, 0, &input, 1, outputs, 1, 1)) return 2;
    if (neonlite_second_run(second, 0, &input, 1, outputs + 1, 1, 1)) return 3;
    printf("%.9g %.9g", y[0], z[0]);
}
"""


def test_a_program_with_two_models_starts_from_any_directory(tmp_path):
    nets = {"first": build_small_network(seed=0), "second": build_small_network(seed=1)}
    install_directory = tmp_path / "installed"
    install_directory.mkdir()
    paths = [export_library(net, tmp_path / f"{name}.so", f"neonlite_{name}") for name, net in nets.items()]
    (tmp_path / "program.c").write_text(TWO_MODEL_PROGRAM)
    command = ["cc", "program.c", "./first.so", "./second.so", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(command, cwd=tmp_path, check=True)
    for path in (*paths, tmp_path / "a.out"):
        shutil.move(path, install_directory)
    printed = subprocess.check_output([install_directory / "a.out"], cwd="/", env={}, text=True)
    x = np.eye(1, 108, dtype=np.float32).reshape(1, 6, 6, 3)
    expected = [run_inference(create_delegated_interpreter(net.to_bytes()), [x])[0].flat[0] for net in nets.values()]
    assert [np.float32(text) for text in printed.split()] == expected and expected[0] != expected[1]


def test_two_libraries_with_the_same_soname_load_in_one_process(tmp_path):
    nets = [build_small_network(seed=seed) for seed in range(2)]
    paths = []
    for index, net in enumerate(nets):
        (tmp_path / str(index)).mkdir()
        paths.append(export_library(net, tmp_path / str(index) / "model.so"))
    instances = [LibraryInstance(path) for path in paths]
    for net, path, instance in zip(nets, paths, instances):
        interpreter = create_delegated_interpreter(net.to_bytes())
        inputs = generate_random_inputs(interpreter)
        assert_same_bits(instance.run(inputs), run_inference(interpreter, inputs))
        assert_same_bits(run_inference(load_with_library(path, net), inputs), run_inference(interpreter, inputs))
