"""Verification of the host's struct layouts, and detection of the CPU."""

import os
import platform
import sys
import textwrap

import neonlite
import pytest
from neonlite.compiler.workers import pool
from neonlite.delegate.host import verification
from neonlite.kernels import targets
from neonlite.kernels.targets import cpu
from support.harness import HOST, create_delegated_interpreter
from support.models import build_small_network
from support.subprocesses import run_in_subprocess


@pytest.fixture
def unknown_release(monkeypatch):
    monkeypatch.setattr(verification, "HOST_VERIFIER", verification.HostVerifier())
    monkeypatch.setattr(sys.modules[HOST], "__version__", "99.0")


def test_unknown_host_release_is_probed_only_once(unknown_release, tmp_path, monkeypatch):
    jobs = []
    run_in_worker = pool.run_in_worker

    def record_job(job, *arguments, **keywords):
        jobs.append(job)
        return run_in_worker(job, *arguments, **keywords)

    monkeypatch.setattr(pool, "run_in_worker", record_job)
    for _ in range(2):
        verification.HOST_VERIFIER.reset()
        delegate = neonlite.Delegate(cache_dir=tmp_path)
        create_delegated_interpreter(build_small_network().to_bytes(), delegate)
        assert [node.delegated for node in delegate.report().nodes] == [True] * 3
    assert jobs.count(verification._run_probe) == 1


@pytest.mark.parametrize(
    ("replacement", "expected_warning"),
    [
        (("", ""), None),
        (("int threads;\n        void *unused[9];", "void *unused[9];\n        int threads;"), "is read wrongly"),
        (("Ints *inputs, *outputs, *intermediates", "Ints *outputs, *inputs, *intermediates"), "is read wrongly"),
        (("void *user_data; char *builtin_data", "void *user_data, *added; char *builtin_data"), "is read wrongly"),
        (("typedef struct { Floats *scales;", "typedef struct { void *added[2]; Floats *scales;"), "cannot be read"),
        (("        int type; char *data;", "        void *added; int type; char *data;"), "invalid pointer or enum"),
        (("size_t tensor_count;", "size_t tensor_count, added;"), "is not a function"),
    ],
)
@pytest.mark.internal_failure
def test_host_with_another_struct_layout_runs_the_model_itself(tmp_path, replacement, expected_warning):
    """Moving a field in NeonLite's struct declarations is equivalent to the host moving it in its own."""
    sitecustomize = f"""
        import cffi, zlib

        cdef, crc32 = cffi.FFI.cdef, zlib.crc32
        cffi.FFI.cdef = lambda self, text: cdef(self, text.replace(*{replacement!r}))
        # With another checksum, the declarations are parsed instead of loaded from the prebuilt module.
        zlib.crc32 = lambda data, *arguments: crc32(data, *arguments) ^ (b"typedef" in bytes(data[:80]))
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(sitecustomize))
    script = f"""
        import logging

        logging.basicConfig(stream=sys.stdout)
        sys.modules[HOST].__version__ = "99.0"
        model = build_small_network().to_bytes()
        delegate = neonlite.Delegate(cache_dir={str(tmp_path)!r})
        interpreter = create_delegated_interpreter(model, delegate)
        inputs = generate_random_inputs(interpreter)
        expected = run_inference(create_reference_interpreter(model), inputs)
        assert_close(run_inference(interpreter, inputs), expected, depth=27)
        print(sum(node.delegated for node in delegate.report().nodes))
    """
    *warning_words, delegated_count = run_in_subprocess(script, PYTHONPATH=str(tmp_path))
    if expected_warning:
        assert delegated_count == "0" and expected_warning in " ".join(warning_words)
    else:
        assert delegated_count == "3" and not warning_words


CPUINFO_ENTRY = "processor\t: 0\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {}\n\n"


@pytest.mark.parametrize(
    ("part_numbers", "cache_sizes", "expected"),
    [
        (["0xd03"] * 4, [], ("Cortex-A53", 512 * 1024, True)),
        (["0xd08"] * 4, [], ("Cortex-A72", 1024 * 1024, False)),
        (["0xd0b"] * 4, ["256K\n"] * 4, ("Cortex-A76", 256 * 1024, False)),
        (["0xd05", "0xd05", "0xd0b"], ["128K\n", "128K\n", "512K\n"], ("Cortex-A76", 512 * 1024, False)),
        (["0xfff"], [], (platform.machine(), 512 * 1024, False)),
    ],
)
def test_biggest_core_is_identified_by_part_number_and_cache_size(part_numbers, cache_sizes, expected):
    cpuinfo = "".join(map(CPUINFO_ENTRY.format, part_numbers))
    assert cpu.find_biggest_core(cpuinfo, cache_sizes) == expected


@pytest.mark.kernels
@pytest.mark.skipif("EMULATED_CORE" not in os.environ, reason="only an emulated core is known in advance")
def test_each_emulated_core_selects_its_target():
    expected = {"cortex-a53": "neon-in-order", "cortex-a72": "neon", "cortex-a76": "neon-dot", "max": "neon-i8mm"}
    assert targets.find_target().name == expected[os.environ["EMULATED_CORE"]]


def test_32_bit_python_gets_an_installation_hint(monkeypatch):
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    with pytest.raises(ValueError, match="install the 64-bit edition"):
        neonlite.Delegate()
