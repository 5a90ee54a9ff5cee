"""Compilation in worker processes, and in-process where no worker can start. Each test runs in a subprocess."""

import ctypes
import errno
import os
import platform
import resource
import shutil
import struct
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

# Scripts use these after lowering a resource limit or shadowing a standard module, when they could not be imported.
import numpy.random
import numpy.testing
import pytest
from neonlite.compiler.workers import process  # noqa: F401 (for the scripts)
from support.harness import HOST_MODULE
from support.models import build_small_network
from support.subprocesses import STALL_STATEMENT, install_worker_hook, run_in_subprocess

requires_native = pytest.mark.skipif("EMULATED_CORE" in os.environ, reason="the emulator ignores such process limits")


def has_llvm():
    return "libllvmlite" in Path("/proc/self/maps").read_text()


def set_address_space_limit(spare_megabytes):
    """Let the process map only `spare_megabytes` more than it has mapped now."""
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + spare_megabytes * 2**20, resource.RLIM_INFINITY))


def disable_process_and_thread_creation():
    """Make `clone` and `fork` fail with EAGAIN, as RLIMIT_NPROC or a container's PID limit does.

    This uses a seccomp filter, because RLIMIT_NPROC does not apply to root.
    """
    syscall_numbers = {"x86_64": (56, 57, 58, 435), "aarch64": (220, 435)}[platform.machine()]
    bpf_load, bpf_skip_unless_equal, bpf_return = 0x20, 0x15, 0x06
    seccomp_ret_errno, seccomp_ret_allow = 0x50000, 0x7FFF0000
    instructions = [(bpf_load, 0, 0, 0)]
    for number in syscall_numbers:
        instructions.append((bpf_skip_unless_equal, 0, 1, number))
        instructions.append((bpf_return, 0, 0, seccomp_ret_errno | errno.EAGAIN))
    instructions.append((bpf_return, 0, 0, seccomp_ret_allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    filter_program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    pr_set_no_new_privs, pr_set_seccomp, seccomp_mode_filter = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(pr_set_no_new_privs, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    assert prctl(pr_set_seccomp, ctypes.c_long(seccomp_mode_filter), filter_program) == 0


def fill_descriptor_table(free_count):
    """Open files until only `free_count` file descriptors are available, and return the open descriptors."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    descriptors = []
    with suppress(OSError):
        while True:
            descriptors.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(free_count):
        os.close(descriptors.pop())
    return descriptors


def run_script(source, **environment):
    """Like `run_in_subprocess`, but `source` can also use this module's names."""
    return run_in_subprocess("from process.test_compile_workers import *\n" + textwrap.dedent(source), **environment)


@pytest.mark.kernels
def test_llvm_is_not_loaded_into_the_calling_process(tmp_path):
    printed = run_script(
        """
        model = build_small_network().to_bytes()
        interpreter = create_delegated_interpreter(model, host.load_delegate(neonlite.library_path()), num_threads=2)
        for height in range(6, 12):
            inputs = [np.ones((1, height, 6, 3), F32)]
            expected = run_inference(create_builtin_interpreter(model), inputs)
            assert_close(run_inference(interpreter, inputs), expected, depth=27)
        print(load_and_count_delegated(1), has_llvm())
        """,
        NEONLITE_CACHE_DIR=str(tmp_path),
    )
    assert printed == ["3", "False"]


@pytest.mark.parametrize(
    "fault_statement",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        "import sys; sys.addaudithook(lambda _, args: 'libllvmlite' in str(args[:1]) and os.kill(os.getpid(), 9))",
        pytest.param("resource.setrlimit(resource.RLIMIT_AS, (100 * 2**20,) * 2)", marks=requires_native),
    ],
    ids=["killed at startup", "killed during a job", "out of memory"],
)
@pytest.mark.internal_failure
def test_worker_failure_leaves_the_model_on_the_host_with_one_warning(tmp_path, fault_statement):
    printed = run_script(f"""
        log_records = capture_log_records()
        os.environ["PYTHONPATH"] = {str(install_worker_hook(tmp_path, fault_statement))!r}
        print(load_and_count_delegated(), len(log_records), has_llvm())
        del os.environ["PYTHONPATH"]
        print(load_and_count_delegated(1), len(log_records))
    """)
    assert printed == ["0", "1", "False", "3", "1"]


@pytest.mark.internal_failure
def test_worker_killed_during_a_resize_makes_that_shape_fall_back(tmp_path):
    printed = run_script(f"""
        model = build_small_network().to_bytes()
        log_records = capture_log_records()
        delegate = neonlite.Delegate(cache_dir="")
        interpreter = create_delegated_interpreter(model, delegate)
        os.environ["PYTHONPATH"] = {str(install_worker_hook(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)"))!r}
        process.WORKERS.reset()
        for height in (9, 10, 6):
            inputs = [np.ones((1, height, 6, 3), F32)]
            expected = run_inference(create_builtin_interpreter(model), inputs)
            assert_close(run_inference(interpreter, inputs), expected, depth=27)
            print(sum(node.delegated for node in delegate.report().nodes))
        print(len(log_records))
    """)
    assert printed == ["0", "0", "3", "1"]


@requires_native
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.internal_failure
def test_address_space_limit_at_most_disables_delegation(is_frozen):
    printed = run_script(f"""
        sys.frozen = {is_frozen}
        log_records = capture_log_records()
        for spare_megabytes in (4, 12, 60, 180, 1000):
            if os.fork() == 0:
                set_address_space_limit(spare_megabytes)
                print((load_and_count_delegated(), len(log_records)) in [(0, 1), (3, 0)], flush=True)
                os._exit(0)
            assert os.wait()[1] == 0, spare_megabytes
    """)
    assert printed == ["True"] * 5


@requires_native
@pytest.mark.internal_failure
def test_compiler_is_not_imported_when_memory_is_low():
    printed = run_script("""
        set_address_space_limit(30)
        print(load_and_count_delegated(), "neonlite.compiler.cpu.pipeline" in sys.modules)
    """)
    assert printed == ["0", "False"]


@requires_native
@pytest.mark.parametrize("wait_for_compile", [True, False])
def test_compilation_is_in_process_when_clone_fails(wait_for_compile):
    printed = run_script(f"""
        disable_process_and_thread_creation()
        print(load_and_count_delegated(wait_for_compile={wait_for_compile}), has_llvm())
    """)
    assert printed == ["3", "True"]


@pytest.mark.internal_failure
def test_descriptor_exhaustion_at_most_disables_delegation():
    printed = run_script("""
        log_records = capture_log_records()
        for free_count in range(4):
            if os.fork() == 0:
                descriptors = fill_descriptor_table(free_count)
                print((load_and_count_delegated(), len(log_records)) in [(0, 1), (3, 0)])
                for descriptor in descriptors:
                    os.close(descriptor)
                print(load_and_count_delegated(1), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0, free_count
    """)
    assert printed == ["True", "3"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_fork_at_any_point_of_the_first_compilation(is_frozen):
    printed = run_script(f"""
        import multiprocessing, threading, time

        sys.frozen = {is_frozen}
        context = multiprocessing.get_context("fork")
        children = []
        loader = threading.Thread(target=lambda: print(load_and_count_delegated()))
        loader.start()
        for delay in (0.002, 0.01, 0.03, 0.1, 0.3):
            time.sleep(delay)
            children.append(context.Process(target=lambda: os._exit(load_and_count_delegated())))
            children[-1].start()
        loader.join()
        for child in children:
            child.join(120)
            print(child.exitcode)
            child.kill()
    """)
    assert printed == ["3"] * 6


def test_child_forked_during_background_compilation_gets_compiled_code():
    printed = run_script("""
        import signal, time

        def wait_until_compiled():
            signal.alarm(120)
            while not all(node.delegated for node in delegate.report().nodes):
                assert_close(run_inference(interpreter, inputs), expected, depth=27)
                time.sleep(0.02)

        model = build_small_network().to_bytes()
        delegate = neonlite.Delegate(cache_dir="", wait_for_compile=False)
        interpreter = create_delegated_interpreter(model, delegate)
        inputs = generate_random_inputs(interpreter)
        expected = run_inference(create_builtin_interpreter(model), inputs)
        child_id = os.fork()
        wait_until_compiled()
        if child_id == 0:
            os._exit(0)
        print(os.wait()[1])
    """)
    assert printed == ["0"]


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_daemonic_pool_processes_compile_the_same_model(tmp_path, start_method):
    printed = run_script(f"""
        import functools, multiprocessing

        with multiprocessing.get_context({start_method!r}).Pool(2) as pool:
            print(*pool.map(functools.partial(load_and_count_delegated, cache_dir={str(tmp_path)!r}), [0, 0], 1))
    """)
    assert printed == ["3", "3"]


@pytest.mark.parametrize(("name", "is_frozen"), [("python-app", True), ("server", False)], ids=["frozen", "embedded"])
def test_frozen_or_embedding_executable_is_never_started_as_a_worker(tmp_path, name, is_frozen):
    program = tmp_path / name
    program.write_text('#!/bin/sh\n: >"$0.started"\n')
    program.chmod(0o700)
    printed = run_script(f"""
        sys.frozen = {is_frozen}
        sys.executable, sys.base_prefix = {str(program)!r}, {str(tmp_path)!r}
        sys.modules[HOST].__version__ = "99.0"  # The verification of an unknown host would use a worker too.
        print(load_and_count_delegated(), has_llvm())
    """)
    assert printed == ["3", "True"] and list(tmp_path.iterdir()) == [program]


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"])
def test_workers_are_not_children_of_the_caller(handler):
    printed = run_script(f"""
        import signal

        signal.signal(signal.SIGCHLD, signal.{handler})
        print(load_and_count_delegated(), has_llvm())
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    """)
    assert printed == ["3", "False"]


@requires_native
def test_workers_are_not_children_of_a_subreaper():
    printed = run_script("""
        enable_child_subreaper()
        print(load_and_count_delegated())
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    """)
    assert printed == ["3"]


@pytest.mark.parametrize("role", ["PID 1", "child of PID 1"])
def test_workers_are_not_children_of_pid_1(role):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("PID namespaces are not available")
    script = f"""if True:
        from support.prelude import *
        from process.test_compile_workers import *
        if {role!r} == "PID 1":
            print(load_and_count_delegated())
        elif child_id := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1]))
        else:
            os._exit(load_and_count_delegated())
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    """
    command = [*unshare, sys.executable, "-c", script]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, "3\n"), result.stderr


def test_workers_do_not_inherit_the_callers_pipes():
    printed = run_script("""
        read_end, write_end = os.pipe2(os.O_NONBLOCK)  # A child would inherit both.
        saved_stdout = os.dup(1)
        high_descriptor = os.dup2(write_end, 200)
        for descriptor in range(3):
            os.dup2(write_end, descriptor)
        delegated_count = load_and_count_delegated()
        for descriptor in (write_end, high_descriptor, 0, 1, 2):
            os.close(descriptor)
        os.dup2(saved_stdout, 1)
        print(delegated_count, os.read(read_end, 1), any(worker.is_usable for worker in process.WORKERS.idle))
    """)
    assert printed == ["3", "b''", "True"]


def test_caller_may_close_and_reuse_every_descriptor(tmp_path):
    printed = run_script(f"""
        print(load_and_count_delegated())
        os.closerange(3, 100)
        files = [open({str(tmp_path / "log")!r}, "ab", buffering=0) for _ in range(8)]
        print(load_and_count_delegated(1), sum(file.write(b"x") for file in files))
    """)
    assert printed == ["3", "3", "8"] and (tmp_path / "log").read_bytes() == b"x" * 8


def test_caller_without_standard_streams_compiles_in_a_worker():
    printed = run_script("""
        saved_stdout = os.dup2(1, 100)
        os.closerange(0, 3)
        os.write(saved_stdout, f"{load_and_count_delegated()} {has_llvm()}".encode())
    """)
    assert printed == ["3", "False"]


@pytest.mark.parametrize(
    "statement", ["os.chdir(directory)", "sys.path.insert(0, directory)", "os.environ['PYTHONPATH'] = directory"]
)
def test_user_modules_do_not_shadow_the_standard_library_in_a_worker(tmp_path, statement):
    for name in ("json", "signal", "pickle", "random", "select"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit")
    printed = run_script(f"""
        directory = {str(tmp_path)!r}
        {statement}
        print(load_and_count_delegated(), has_llvm())
    """)
    assert printed == ["3", "False"]


@pytest.mark.parametrize("delegate_expression", ["neonlite.Delegate(options)", "host.load_delegate(library, options)"])
def test_greenlets_load_models_under_gevent(tmp_path, delegate_expression):
    pytest.importorskip("gevent")
    script = f"""if True:
        from gevent import monkey
        monkey.patch_all()
        import gevent
        from support.prelude import *
        from process.test_compile_workers import *
        from support.signals import SignalHandlerError, run_with_interrupt

        library = neonlite.library_path()
        options = {{"cache-dir": "", "disable-tflite-runtime-fallback": 1}}

        def run_model(seed):
            model = build_small_network(seed=seed).to_bytes()
            interpreter = create_delegated_interpreter(model, {delegate_expression})
            for height in (6, 7):
                gevent.sleep(0)
                inputs = [generate_random_inputs(interpreter)[0].repeat(2, 1)[:, :height]]
                expected = run_inference(create_builtin_interpreter(model), inputs)
                assert_close(run_inference(interpreter, inputs), expected, depth=27)

        def run_timer_loop():
            while True:
                gevent.sleep(0.001)

        gevent.spawn(run_timer_loop)
        greenlets = [gevent.spawn(run_model, seed) for seed in range(3)]
        print(len(gevent.joinall(greenlets, raise_error=True)), has_llvm())
        delegate = {delegate_expression}
        model = build_small_network(I8).to_bytes()
        os.environ["PYTHONPATH"] = {str(install_worker_hook(tmp_path, STALL_STATEMENT))!r}
        process.WORKERS.reset()
        run_with_interrupt(lambda: create_delegated_interpreter(model, delegate), 0.3, SignalHandlerError)
    """
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stdout) == (0, "3 False\n"), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(numpy.__version__ < "2", reason="numpy itself needs the standard json")
def test_caller_may_shadow_the_json_and_signal_modules(tmp_path):
    for name in ("json", "signal"):
        (tmp_path / f"{name}.py").write_text("IS_USER_MODULE = True")
    (tmp_path / "model.tflite").write_bytes(build_small_network().to_bytes())
    (tmp_path / "program.py").write_text(f"""if True:
        from {HOST_MODULE} import Interpreter
        import json, signal, neonlite
        for _ in "cold", "warm":
            delegate = neonlite.Delegate(disable_tflite_runtime_fallback=True)
            Interpreter("model.tflite", experimental_delegates=[delegate])
        print(json.IS_USER_MODULE, signal.IS_USER_MODULE)
    """)
    result = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.stdout == "True True\n", result.stderr
