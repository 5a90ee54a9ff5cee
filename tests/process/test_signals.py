"""Signals that arrive during a call into NeonLite. Each test runs in a subprocess."""

import gc
import inspect
import signal
import textwrap
import threading
import time

import numpy as np
import pytest
from neonlite import Graph, Output, TensorHandle
from neonlite.layers import Activation
from support.signals import SignalHandlerError, run_with_interrupt
from support.subprocesses import STALL_STATEMENT, install_worker_hook, run_in_subprocess, run_without_package_import

EXCEPTION_TYPES = (KeyboardInterrupt, SystemExit, TimeoutError, SignalHandlerError, MemoryError)


def count_interrupted_calls(create_work, trial_count):
    """Interrupt `trial_count` calls, at delays that are spread over the duration of one call.

    `create_work` maps a trial number to the function to call. Return how many calls were interrupted before returning.
    """
    create_work(0)()
    work = create_work(1)
    start_time = time.perf_counter()
    work()
    duration = time.perf_counter() - start_time
    interrupted_count = 0
    for trial in range(trial_count):
        exception_type = EXCEPTION_TYPES[trial % len(EXCEPTION_TYPES)]
        interrupted_count += run_with_interrupt(create_work(2 + trial), duration * trial / trial_count, exception_type)
    return interrupted_count


def run_with_repeated_interrupts(work, check_state, signal_count):
    """Interrupt a loop of `work` `signal_count` times, and call `check_state` while each exception is alive."""

    def raise_handler_error(*_):
        raise SignalHandlerError

    gc.disable()
    signal.signal(signal.SIGALRM, raise_handler_error)
    for delay in np.random.default_rng(0).uniform(1e-5, 2e-4, signal_count):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                work()
        except SignalHandlerError:
            check_state()


def assert_unlocked(*locks):
    assert not any(lock._is_owned() for lock in locks)


def call_on_other_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    return results.pop()


def build_relu_graph(channel_count):
    graph = Graph()
    graph << TensorHandle((1, 4, 4, channel_count)) << Activation("relu") << Output()
    return graph


def run_script(source):
    """Like `run_in_subprocess`, but `source` can also use this module's names."""
    return run_in_subprocess("from process.test_signals import *\n" + textwrap.dedent(source))


@pytest.mark.parametrize("delegate_expression", ["neonlite.Delegate()", "host.load_delegate(library)"])
def test_exception_propagates_from_delegate_creation(delegate_expression):
    printed = run_script(f"""
        library = neonlite.library_path()
        print(count_interrupted_calls(lambda _: lambda: {delegate_expression}, 300) > 0, load_and_count_delegated())
    """)
    assert printed == ["True", "3"]


def test_exception_propagates_from_the_plugins_first_import():
    printed = run_without_package_import(
        "import gc, signal, time\n"
        + inspect.getsource(run_with_interrupt)
        + textwrap.dedent("""
            exception_types = (KeyboardInterrupt, SystemExit, TimeoutError)
            for trial, seconds in enumerate((0.0003, 0.001, 0.002, 0.005, 0.02, 0.05, 0.1, 0.2)):
                if os.fork() == 0:
                    exception_type = exception_types[trial % 3]
                    print(run_with_interrupt(lambda: host.load_delegate(library), seconds, exception_type), flush=True)
                    host.load_delegate(library)
                    os._exit(0)
                assert os.wait()[1] == 0
        """)
    )
    assert len(printed) == 8 and "True" in printed


@pytest.mark.kernels
@pytest.mark.parametrize("delegate_expression", ["neonlite.Delegate()", "host.load_delegate(neonlite.library_path())"])
def test_exception_propagates_from_a_warm_load(delegate_expression):
    printed = run_script(f"""
        def create_work(_):
            delegate = {delegate_expression}

            def load_and_allocate():
                interpreter = create_delegated_interpreter(model, delegate)
                interpreter.allocate_tensors()
                return interpreter  # The host's `__del__` would swallow the handler's exception.

            return load_and_allocate

        model = build_small_network().to_bytes()
        log_records = capture_log_records()
        print(count_interrupted_calls(create_work, 200) > 0)
        print(load_and_count_delegated(cache_dir=None), len(log_records))
    """)
    assert printed == ["True", "3", "0"]


def test_exception_propagates_from_the_first_load_in_a_process():
    printed = run_script("""
        if os.fork() == 0:
            os._exit(load_and_count_delegated(cache_dir=None))
        os.wait()
        model = build_small_network().to_bytes()
        log_records = capture_log_records()
        for trial in range(30):
            if os.fork() == 0:
                exception_type = EXCEPTION_TYPES[trial % len(EXCEPTION_TYPES)]
                run_with_interrupt(lambda: create_delegated_interpreter(model), 1e-4 * 1.25**trial, exception_type)
                os._exit(load_and_count_delegated(cache_dir=None) + 10 * len(log_records))
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert printed == ["3"] * 30


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_exception_propagates_from_a_compilation(is_frozen):
    printed = run_script(f"""
        def create_work(seed):
            model = build_small_network(seed=seed).to_bytes()
            delegate = neonlite.Delegate(cache_dir="")
            return lambda: create_delegated_interpreter(model, delegate)

        sys.frozen = {is_frozen}
        log_records = capture_log_records()
        print(count_interrupted_calls(create_work, 10) > 0)
        print(load_and_count_delegated(2), load_and_count_delegated(7), len(log_records))
    """)
    assert printed == ["True", "3", "3", "0"]


@pytest.mark.slow
def test_exception_propagates_from_a_resize_and_leaves_the_interpreter_usable():
    printed = run_script("""
        from neonlite.delegate.partitioning.partition_cache import MEMORY_CACHE

        def create_work(trial):
            if earlier_runs:
                interpreter, inputs = earlier_runs[-1]
                expected = run_inference(create_builtin_interpreter(model), inputs)
                assert_close(run_inference(interpreter, inputs), expected, depth=27)
                assert all(node.delegated for node in delegate.report().nodes)
            if trial % 2 == 0:  # Only an interpreter's first resize has to compile.
                earlier_runs.clear()
                gc.collect()
                MEMORY_CACHE.retained.clear()
                interpreter = create_delegated_interpreter(model, delegate)
            inputs = [generate_values((1, 7 + trial, 6, 3), F32, np.random.default_rng(trial))]
            earlier_runs.append((interpreter, inputs))
            return lambda: run_inference(*earlier_runs[-1])

        model = build_small_network().to_bytes()
        delegate = neonlite.Delegate(cache_dir="")
        earlier_runs = []
        log_records = capture_log_records()
        print(count_interrupted_calls(create_work, 12) > 0, len(log_records))
    """)
    assert printed == ["True", "0"]


def test_exception_does_not_wait_for_a_stalled_worker(tmp_path):
    printed = run_script(f"""
        model = build_small_network().to_bytes()
        delegate = neonlite.Delegate(cache_dir="")
        interpreter = create_delegated_interpreter(model, delegate)
        other_model = build_small_network(I8).to_bytes()
        os.environ["PYTHONPATH"] = {str(install_worker_hook(tmp_path, STALL_STATEMENT))!r}
        neonlite.compiler.workers.process.WORKERS.reset()
        print(run_with_interrupt(lambda: create_delegated_interpreter(other_model, delegate), 0.3, KeyboardInterrupt))
        print(run_with_interrupt(lambda: run_inference(interpreter, [np.ones((1, 9, 6, 3), F32)]), 0.3, SystemExit))
    """)
    assert printed == ["True", "True"]


def test_handler_that_returns_does_not_affect_a_load():
    printed = run_script("""
        ticks = []
        log_records = capture_log_records()
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(0))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        host.load_delegate(neonlite.library_path())
        print(load_and_count_delegated(), len(log_records), len(ticks) > 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)
    assert printed == ["3", "0", "True"]


def test_handler_may_load_a_model_during_another_load():
    printed = run_script("""
        signal.signal(signal.SIGALRM, lambda *_: print(load_and_count_delegated(1)))
        model = build_small_network().to_bytes()
        delegate = neonlite.Delegate(cache_dir="")
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        interpreter = create_delegated_interpreter(model, delegate)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            time.sleep(0.01)
        print(sum(node.delegated for node in delegate.report().nodes))
    """)
    assert printed == ["3", "3"]


def test_sigint_for_the_process_group_does_not_reach_a_worker():
    printed = run_script("""
        def send_interrupts():
            while not stop_event.wait(0.02):
                os.killpg(os.getpid(), signal.SIGINT)

        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, lambda *_: None)
        stop_event = threading.Event()
        log_records = capture_log_records()
        threading.Thread(target=send_interrupts).start()
        try:
            print(load_and_count_delegated(), len(log_records), "llvmlite.binding" in sys.modules)
        finally:
            stop_event.set()
    """)
    assert printed == ["3", "0", "False"]


def test_exception_releases_a_memory_group_and_its_handles():
    printed = run_script("""
        group = neonlite.MemoryGroup()
        handle = group.manage(TensorHandle((8,)))

        def fill_handle():
            with group.acquired():
                handle.map().fill(1)
                return handle.copy_to().sum()

        def check_state():
            assert_unlocked(group.pool.lock)
            assert not handle.address

        run_with_repeated_interrupts(fill_handle, check_state, 3000)
        print(call_on_other_thread(fill_handle))
    """)
    assert printed == ["8.0"]


def test_exception_propagates_from_finalize_and_leaks_no_lock_or_child():
    printed = run_script("""
        from neonlite.runtime.process.forks import FORK_LOCK

        def create_work(trial):
            assert_unlocked(FORK_LOCK)
            graph = build_relu_graph(8 + trial)
            return lambda: graph.finalize(cache_dir="")

        print(count_interrupted_calls(create_work, 20) > 0, load_and_count_delegated())
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    """)
    assert printed == ["True", "3"]


def test_exception_propagates_from_a_fork_and_leaks_no_lock():
    printed = run_without_package_import("""
        import _thread, logging, signal

        # The signal becomes pending after the hooks of `logging`, and just before NeonLite's.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_parent=_thread.interrupt_main)
        from neonlite.runtime.process.forks import FORK_LOCK
        try:
            if os.fork() == 0:
                os._exit(0)
            os.wait()
        except KeyboardInterrupt:
            print(FORK_LOCK._is_owned())
    """)
    assert printed == ["False"]


def test_exception_leaves_a_network_and_its_pool_usable():
    printed = run_script("""
        network = build_relu_graph(8).finalize()
        values = np.full((1, 4, 4, 8), -1, F32)

        def check_state():
            assert_unlocked(network.pool.lock, network.pool.inter_workload_pool.lock)
            network.run()

        run_with_repeated_interrupts(lambda: network(values), check_state, 3000)
        print(call_on_other_thread(lambda: network(values + 3)[0].mean()))
    """)
    assert printed == ["2.0"]
