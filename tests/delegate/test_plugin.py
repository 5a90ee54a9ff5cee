"""The plugin library, which a Python or C program loads as an external delegate."""

import gc
import os
import platform
import struct
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import ai_edge_litert
import neonlite
import pytest
from neonlite.compiler.routine_sets import DRIVER_ROUTINES
from neonlite.delegate.native.records import ENTRY_ROUTINES
from neonlite.delegate.plugin import delegate_factory
from neonlite.kernels.targets import find_target
from support.harness import (
    HOST,
    assert_same_bits,
    create_delegated_interpreter,
    generate_random_inputs,
    host,
    run_inference,
)
from support.models import build_small_network
from support.subprocesses import ARM_NN_SCRIPT, STALL_STATEMENT, install_worker_hook, run_without_package_import

requires_native = pytest.mark.skipif("EMULATED_CORE" in os.environ, reason="the C compiler targets the real machine")
PT_LOAD, PT_GNU_STACK = 1, 0x6474E551
PF_X, PF_W, PF_R = 1, 2, 4
ProgramHeader = namedtuple("ProgramHeader", "type flags offset address physical_address file_size size alignment")


@pytest.mark.kernels
def test_arm_nn_script_runs_with_only_the_library_path_changed(model_path):
    result = subprocess.run(
        [sys.executable, "-c", ARM_NN_SCRIPT, neonlite.library_path(), model_path], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.split()) == (0, ["0.0", "2.0", "0.0", "4.0"]), result.stderr
    for message in ("no GpuAcc backend", "'gpu-tuning-level' has no effect", "2 of 2 nodes delegated"):
        assert message in result.stderr


def test_loaded_delegate_serves_many_interpreters_and_is_freed():
    model = build_small_network().to_bytes()
    delegate = host.load_delegate(neonlite.library_path())
    direct_interpreter = create_delegated_interpreter(model)
    inputs = generate_random_inputs(direct_interpreter)
    for interpreter in [create_delegated_interpreter(model, delegate) for _ in range(3)]:
        assert any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
        assert_same_bits(run_inference(interpreter, inputs), run_inference(direct_interpreter, inputs))
    del delegate, interpreter
    gc.collect()
    new_delegate = host.load_delegate(neonlite.library_path())
    assert list(delegate_factory.PLUGIN_DELEGATES.by_address) == [new_delegate._get_native_delegate_pointer()]


def test_option_error_propagates_to_load_delegate():
    with pytest.raises(ValueError, match="unknown option 'backend'; did you mean 'backends'"):
        host.load_delegate(neonlite.library_path(), {"backend": "CpuAcc"})


@pytest.mark.parametrize(("machine", "expected_elf_machine"), [("x86_64", 62), ("aarch64", 183)])
def test_segments_are_aligned_for_every_page_size_and_the_stack_is_not_executable(machine, expected_elf_machine):
    data = Path(neonlite.library_path().replace(platform.machine(), machine)).read_bytes()
    elf_machine, segment_count = struct.unpack_from("<18xH36xH", data)
    assert elf_machine == expected_elf_machine
    segments = [ProgramHeader(*fields) for fields in struct.iter_unpack("<2I6Q", data[64 : 64 + 56 * segment_count])]
    load_segments = [segment for segment in segments if segment.type == PT_LOAD]
    assert [segment.flags for segment in load_segments] == [PF_R, PF_R | PF_W, PF_R | PF_X, PF_R]
    for segment in load_segments:
        assert segment.alignment == 2**16 and (segment.address - segment.offset) % segment.alignment == 0
    assert [segment.flags for segment in segments if segment.type == PT_GNU_STACK] == [PF_R | PF_W]


@pytest.fixture
def c_host(tmp_path, model_path):
    """Build c_host.c, and return a function that runs it with a delegate option and only the given `environment`."""
    if HOST != "ai_edge_litert":
        pytest.skip("the C program loads LiteRT's library, whichever host is under test")
    executable = tmp_path / "host"
    source_path = Path(__file__).parents[1] / "c_host.c"
    subprocess.run(["cc", "-std=gnu11", source_path, "-o", executable, "-ldl", "-pthread"], check=True)
    litert_path = Path(ai_edge_litert.__file__).with_name("libLiteRt.so")

    def run_host(*option, plugin=None, **environment):
        command = [executable, litert_path, plugin or neonlite.library_path(), model_path, *option]
        environment["NEONLITE_CACHE_DIR"] = str(tmp_path)
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    return run_host


@requires_native
def test_c_host_starts_python_and_invokes_on_another_thread(c_host, tmp_path):
    (tmp_path / "libarmnnDelegate.so").symlink_to(neonlite.library_path())
    # The library finds the Python environment that contains it, and the .venv of a checkout.
    is_python_found = Path(neonlite.library_path()).is_relative_to(sys.prefix) or Path(sys.prefix).name == ".venv"
    environment = {} if is_python_found else {"NEONLITE_PYTHON": sys.executable}
    result = c_host("logging-severity", "info", plugin=tmp_path / "libarmnnDelegate.so", **environment)
    assert (result.returncode, result.stdout) == (0, "0 2 0 4\n"), result.stderr
    assert "2 of 2 nodes delegated" in result.stderr


@requires_native
def test_c_host_keeps_its_signal_handlers_and_may_receive_signals(c_host, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import signal, subprocess")
    result = c_host(
        "disable-tflite-runtime-fallback", "1", TICKS="1", NEONLITE_PYTHON=sys.executable, PYTHONPATH=str(tmp_path)
    )
    assert (result.returncode, result.stdout) == (0, "0 2 0 4\n"), result.stderr


@requires_native
def test_c_host_runs_on_host_kernels_during_background_compilation(c_host, tmp_path):
    hook_directory = install_worker_hook(tmp_path, STALL_STATEMENT)
    with (hook_directory / "sitecustomize.py").open("a") as file:
        file.write("import logging; logging.basicConfig(level='INFO')")
    # The prebuilt routines may be out of date, and the stalled workers could not compile them.
    for routines in (DRIVER_ROUTINES, ENTRY_ROUTINES):
        routines.get_program(find_target(), tmp_path)
    result = c_host("wait-for-compile", "false", NEONLITE_PYTHON=sys.executable, PYTHONPATH=str(hook_directory))
    assert (result.returncode, result.stdout) == (0, "0 2 0 4\n"), result.stderr
    assert "2 of 2 nodes delegated" in result.stderr


@requires_native
def test_c_host_receives_errors_through_its_reporter(c_host):
    assert "cannot be 'many'" in c_host("number-of-threads", "many", NEONLITE_PYTHON=sys.executable).stdout
    result = c_host(NEONLITE_PYTHON="/missing/python")
    assert result.returncode == 2 and "no Python with a shared libpython" in result.stdout


@requires_native
def test_errors_go_to_stderr_if_the_host_has_no_reporter(c_host):
    for python, cause in [
        (sys.executable, "option 'number-of-threads' cannot be 'many'"),
        ("/missing/python", "no Python with a shared libpython"),
    ]:
        without_reporter = c_host("number-of-threads", "many", NEONLITE_PYTHON=python, NO_REPORTER="1")
        with_reporter = c_host("number-of-threads", "many", NEONLITE_PYTHON=python)
        assert (without_reporter.returncode, without_reporter.stdout) == (2, "")
        assert without_reporter.stderr.splitlines(keepends=True)[-1] == with_reporter.stdout.removeprefix("error: ")
        assert cause in with_reporter.stdout and cause not in with_reporter.stderr


def test_loading_preserves_the_main_thread():
    printed = run_without_package_import("""
        delegate = host.load_delegate(library, {"backends": "GpuAcc,CpuAcc"})  # This logs a warning.
        import threading
        print(threading.enumerate() == [threading.main_thread()] == [threading.current_thread()])
    """)
    assert printed == ["True"]


def test_import_hook_may_load_the_library():
    printed = run_without_package_import("""
        class Finder:
            def find_spec(name, *_):
                if name == "colorsys":
                    print(host.load_delegate(library)._get_native_delegate_pointer() > 0)

        sys.meta_path.insert(0, Finder)
        import colorsys
    """)
    assert printed == ["True"]


def test_fork_while_another_thread_first_loads_the_library():
    printed = run_without_package_import("""
        import logging, signal, threading, time  # `logging` reports an error if it is imported during a fork.

        loader = threading.Thread(target=host.load_delegate, args=[library])
        loader.start()
        while "neonlite" not in sys.modules:
            time.sleep(0.001)
        if os.fork() == 0:
            signal.alarm(60)
            host.load_delegate(library)
            os._exit(0)
        print(os.wait()[1])
        loader.join()
    """)
    assert printed == ["0"]


def test_missing_package_is_reported_on_stderr_if_the_host_has_no_reporter():
    script = f"""if True:
        import ctypes, sys
        sys.modules["neonlite"] = None
        print(ctypes.PyDLL({neonlite.library_path()!r}).tflite_plugin_create_delegate(None, None, 0, None))"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "0\n" and "NeonLite: this process's Python cannot import neonlite" in result.stderr
