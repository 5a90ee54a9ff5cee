"""Tests the native thread pool."""

import ctypes
import gc
import os
import platform
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import neonlite
import numpy as np
import pytest
from neonlite.graph.tensor import F32
from support.harness import (
    TYPES,
    assert_same_bits,
    create_delegated_interpreter,
    generate_random_inputs,
    load_without_host_pool,
    run_inference,
)
from support.models import build_large_model
from support.net import Net
from support.subprocesses import run_in_subprocess


def get_thread_ids():
    """Return the ids of this process's threads, after freeing unreachable interpreters and their workers."""
    gc.collect()
    return set(os.listdir("/proc/self/task"))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_outputs_are_bit_identical_for_any_thread_count(dtype):
    model = build_large_model(dtype)
    single_threaded = create_delegated_interpreter(model)
    input_sets = [generate_random_inputs(single_threaded, seed) for seed in range(2)]
    expected = [run_inference(single_threaded, inputs) for inputs in input_sets]
    for thread_count in (2, 3, 7):
        multithreaded = create_delegated_interpreter(model, num_threads=thread_count)
        for iteration in range(10):
            assert_same_bits(run_inference(multithreaded, input_sets[iteration % 2]), expected[iteration % 2])


@contextmanager
def flush_denormals_to_zero():
    """Enable flush-to-zero on the calling thread, as C++ hosts do around an invoke."""
    # The index of MXCSR or FPCR in `fenv_t`, and that register's flush-to-zero bits.
    register_index, flush_bits = {"x86_64": (7, 1 << 15 | 1 << 6), "aarch64": (0, 1 << 24)}[platform.machine()]
    libm = ctypes.CDLL("libm.so.6")
    saved_environment = (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved_environment)
    flushing_environment = type(saved_environment)(*saved_environment)
    flushing_environment[register_index] |= flush_bits
    libm.fesetenv(flushing_environment)
    try:
        yield
    finally:
        libm.fesetenv(saved_environment)


@pytest.mark.kernels
def test_workers_use_the_callers_floating_point_mode_in_each_invoke():
    net = Net()
    x = net.add_random_input(1, 512, 512, 8)
    model = net.finish(net.add_op("MUL", [x, x])).to_bytes()
    inputs = [np.full((1, 512, 512, 8), 1e-20, F32)]
    single_threaded = load_without_host_pool(model, None, threads=1)
    initial_thread_ids = get_thread_ids()
    multithreaded = load_without_host_pool(model, None, threads=2)
    denormal_outputs = run_inference(single_threaded, inputs)
    with flush_denormals_to_zero():
        flushed_outputs = run_inference(single_threaded, inputs)
    assert denormal_outputs[0].all() and not flushed_outputs[0].any()
    for _ in range(10):
        assert_same_bits(run_inference(multithreaded, inputs), denormal_outputs)
        with flush_denormals_to_zero():
            assert_same_bits(run_inference(multithreaded, inputs), flushed_outputs)
    assert len(get_thread_ids() - initial_thread_ids) == 1


def disable_thread_creation():
    """Set a default stack size that cannot be allocated. RLIMIT_NPROC would not apply to root."""
    libc = ctypes.CDLL(None)
    attributes = ctypes.create_string_buffer(128)
    assert libc.pthread_attr_init(attributes) == 0
    assert libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2**60)) == 0
    assert libc.pthread_setattr_default_np(attributes) == 0


@pytest.mark.parametrize("delegate", ["neonlite.Delegate()", "host.load_delegate(neonlite.library_path())"])
def test_if_thread_creation_fails_the_model_runs_single_threaded_with_one_warning(delegate):
    printed = run_in_subprocess(f"""
        import logging
        from runtime.test_thread_pool import disable_thread_creation
        from support.models import build_large_model
        from support.harness import load_without_host_pool

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        single_threaded = create_delegated_interpreter(build_large_model())
        [x] = generate_random_inputs(single_threaded)
        disable_thread_creation()
        interpreter = load_without_host_pool(build_large_model(), {delegate}, threads=3)
        for inputs in ([x], [x[:, :60]], [x]):
            assert_same_bits(run_inference(interpreter, inputs), run_inference(single_threaded, inputs))
    """)
    assert " ".join(printed) == "the model runs on 1 of 3 threads, since the system would start no more"


@pytest.mark.parametrize(
    ("delegate_threads", "interpreter_threads", "expected_worker_count"),
    [(None, 1, 0), (None, 3, 2), (4, 1, 3), (1, 3, 0), (0, 1, len(os.sched_getaffinity(0)) - 1)],
)
def test_the_pool_has_the_requested_size_and_exits_with_its_interpreter(
    delegate_threads, interpreter_threads, expected_worker_count
):
    initial_thread_ids = get_thread_ids()
    interpreter = load_without_host_pool(
        build_large_model(), neonlite.Delegate(number_of_threads=delegate_threads), interpreter_threads
    )
    run_inference(interpreter, generate_random_inputs(interpreter))
    worker_ids = get_thread_ids() - initial_thread_ids
    assert len(worker_ids) == expected_worker_count
    del interpreter
    for _ in range(100):  # A thread is still listed in /proc briefly after it is joined.
        if not worker_ids & get_thread_ids():
            break
        time.sleep(0.01)
    assert not worker_ids & get_thread_ids()


def test_interpreters_of_one_delegate_run_concurrently():
    model = build_large_model()
    delegate = neonlite.Delegate()
    interpreters = [create_delegated_interpreter(model, delegate, num_threads=2) for _ in range(3)]
    inputs = generate_random_inputs(interpreters[0])
    expected = run_inference(create_delegated_interpreter(model), inputs)

    def run_repeatedly(interpreter):
        return [run_inference(interpreter, inputs) for _ in range(20)]

    with ThreadPoolExecutor(3) as executor:
        for results in executor.map(run_repeatedly, interpreters):
            for actual in results:
                assert_same_bits(actual, expected)


def suspend_worker_until_caller_blocks():
    """Return whether the caller stops using CPU time while a suspended worker holds a chunk."""
    initial_thread_ids = get_thread_ids()
    net = Net()
    model = net.finish(net.add_conv(net.add_random_input(1, 64, 64, 64), 64, 64, size=7)).to_bytes()  # One long stage.
    interpreter = load_without_host_pool(model, None, threads=2)
    inputs = generate_random_inputs(interpreter)
    expected = run_inference(interpreter, inputs)
    [worker_id] = map(int, get_thread_ids() - initial_thread_ids)
    libc = ctypes.CDLL(None)
    stop = threading.Event()
    libc.signal(signal.SIGUSR1, libc.pause)  # Suspends the thread until its next signal.
    signal.signal(signal.SIGUSR2, lambda *_: None)

    def invoke_until_stopped():
        while not stop.is_set():
            assert_same_bits(run_inference(interpreter, inputs), expected)

    caller = threading.Thread(target=invoke_until_stopped)
    caller.start()
    clock = time.pthread_getcpuclockid(caller.ident)
    for _ in range(100):  # The signal must arrive while the worker holds a chunk.
        time.sleep(0.01)
        libc.tgkill(os.getpid(), worker_id, signal.SIGUSR1)
        time.sleep(0.05)
        cpu_seconds = time.clock_gettime(clock)
        time.sleep(0.1)
        is_blocked = time.clock_gettime(clock) == cpu_seconds
        signal.pthread_kill(caller.ident, signal.SIGUSR2)  # An interrupted wait must not end the stage.
        time.sleep(0.01)
        libc.tgkill(os.getpid(), worker_id, signal.SIGUSR2)
        if is_blocked:
            break
    stop.set()
    caller.join()
    return is_blocked


def test_the_caller_blocks_while_a_descheduled_worker_holds_a_chunk():
    """A SCHED_FIFO caller that only spins and yields would keep that worker off its core."""
    printed = run_in_subprocess("""
        from runtime.test_thread_pool import suspend_worker_until_caller_blocks
        print(suspend_worker_until_caller_blocks())
    """)
    assert printed == ["True"]


def test_a_forked_child_finishes_without_the_workers():
    printed = run_in_subprocess("""
        from support.models import build_large_model
        from support.harness import load_without_host_pool
        interpreter = load_without_host_pool(build_large_model(), None, threads=3)
        inputs = generate_random_inputs(interpreter)
        expected = run_inference(interpreter, inputs)
        if os.fork() == 0:
            assert_same_bits(run_inference(interpreter, inputs), expected)
            del interpreter
            os._exit(42)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert printed == ["42"]


def test_a_process_may_exit_while_workers_still_spin():
    script = """
        from support.models import build_large_model
        interpreter = create_delegated_interpreter(build_large_model(), num_threads=4)
        print(len(run_inference(interpreter, generate_random_inputs(interpreter))))
    """
    for _ in range(3):
        assert run_in_subprocess(script) == ["1"]
