"""Leaks, threads, forks and shutdown in a long-lived application. Each test runs in a subprocess."""

import os

import pytest
from support.subprocesses import run_in_subprocess

INTERPRETER_COUNT = 1000
INVOKE_COUNT = 1_000_000


def test_a_thousand_interpreters_leak_no_memory_thread_or_descriptor():
    printed = run_in_subprocess(f"""
        import ctypes, gc, time

        def run_and_measure_usage(interpreter_count):
            for _ in range(interpreter_count):
                interpreter = load_without_host_pool(model, neonlite.Delegate(), threads=2)
                for inputs in input_sets:
                    run_inference(interpreter, inputs)
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # Otherwise free heap pages may or may not be resident.
            time.sleep(0.1)
            return get_resource_usage()

        model = build_large_model()
        [image] = generate_random_inputs(create_reference_interpreter(model))
        input_sets = [[image], [image[:, :20]]]
        run_and_measure_usage(50)  # A model that is freed and loaded again retains a spare arena from then on.
        usage_before = run_and_measure_usage(50)
        usage_after = run_and_measure_usage({INTERPRETER_COUNT})
        print(*np.subtract(usage_after, usage_before), *os.listdir(os.environ["NEONLITE_CACHE_DIR"]))
    """)
    leaked_bytes, leaked_threads, leaked_descriptors = map(int, printed[:3])
    assert leaked_bytes < 1000 * INTERPRETER_COUNT and leaked_threads == leaked_descriptors == 0
    cache_files = printed[3:]
    assert not [name for name in cache_files if name.startswith("partial")]


def test_a_million_invokes_are_bit_identical():
    printed = run_in_subprocess(f"""
        interpreter = create_delegated_interpreter(build_small_network().to_bytes())
        [image] = generate_random_inputs(interpreter)
        [output_detail] = interpreter.get_output_details()
        distinct_outputs = set()
        interpreter.allocate_tensors()
        for _ in range({INVOKE_COUNT}):
            interpreter.set_tensor(0, image)
            interpreter.invoke()
            distinct_outputs.add(interpreter.get_tensor(output_detail["index"]).tobytes())
        print(len(distinct_outputs))
    """)
    assert printed == ["1"]


def test_threads_compile_concurrently():
    printed = run_in_subprocess("""
        from concurrent.futures import ThreadPoolExecutor

        def check_model(seed):
            model = build_small_network(TYPES[seed % 3], seed % 6).to_bytes()
            interpreter = create_delegated_interpreter(model, shared_delegate)
            inputs = generate_random_inputs(interpreter)
            expected = run_inference(create_reference_interpreter(model), inputs)
            assert_close(run_inference(interpreter, inputs), expected, depth=27, unbiased=False)
            return any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())

        shared_delegate = neonlite.Delegate(cache_dir="")
        print(sum(ThreadPoolExecutor(6).map(check_model, range(24))))
    """)
    assert printed == ["24"]


def test_forked_pool_invokes_and_compiles():
    printed = run_in_subprocess("""
        import multiprocessing

        def run_with_height(height):
            return run_inference(interpreter, [image[:, :height]])[0].tobytes()

        interpreter = load_without_host_pool(build_large_model(), None, threads=3)
        [image] = generate_random_inputs(interpreter)
        full_result = run_with_height(97)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            results = pool.map(run_with_height, [97, 60, 97, 61])
        print(results == [full_result, run_with_height(60), full_result, run_with_height(61)])
    """)
    assert printed == ["True"]


def test_fork_while_another_thread_compiles():
    printed = run_in_subprocess("""
        import signal, threading
        from neonlite.cli.mobilenet import build_mobilenet_v2

        assert_matches_reference(build_small_network())
        model = build_mobilenet_v2(I8, 40)
        loader = threading.Thread(target=create_delegated_interpreter, args=[model, neonlite.Delegate(cache_dir="")])
        loader.start()
        while loader.is_alive():
            if os.fork() == 0:
                signal.alarm(120)
                net = Net()
                assert_matches_reference(net.finish(net.add_op("NEG", [net.add_random_input(3)])))
                os._exit(0)
            print(os.wait()[1])
    """)
    assert set(printed) == {"0"}


def test_thread_compiles_after_the_main_thread_has_exited():
    printed = run_in_subprocess("""
        import threading
        from neonlite.cli.mobilenet import build_mobilenet_v2

        def load_after_main_thread():
            threading.main_thread().join()
            delegate = neonlite.Delegate(cache_dir="")
            create_delegated_interpreter(build_mobilenet_v2(F32, 32), delegate)
            print(all(node.delegated for node in delegate.report().nodes))

        threading.Thread(target=load_after_main_thread).start()
    """)
    assert printed == ["True"]


def test_sigint_during_invoke_leaves_the_interpreter_usable():
    printed = run_in_subprocess("""
        import signal, threading

        signal.signal(signal.SIGINT, signal.default_int_handler)
        interpreter = create_delegated_interpreter(build_large_model(), num_threads=3)
        inputs = generate_random_inputs(interpreter)
        expected = run_inference(interpreter, inputs)
        for _ in range(10):
            try:
                threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    interpreter.invoke()
            except KeyboardInterrupt:
                assert_same_bits(run_inference(interpreter, inputs), expected)
        print("done")
    """)
    assert printed == ["done"]


@pytest.mark.parametrize(
    "statement",
    [
        "interpreter.invoke()",
        "create_delegated_interpreter(build_mobilenet_v2(F32, next(sizes)), neonlite.Delegate(cache_dir=''))",
    ],
    ids=["invoke", "compile"],
)
def test_exit_while_a_daemon_thread_is_running(statement):
    printed = run_in_subprocess(f"""
        import itertools, threading, time
        from neonlite.cli.mobilenet import build_mobilenet_v2

        def run_forever():
            while True:
                {statement}

        interpreter = load_without_host_pool(build_large_model(), None, threads=3)
        sizes = itertools.count(32)
        run_inference(interpreter, generate_random_inputs(interpreter))
        threading.Thread(target=run_forever, daemon=True).start()
        time.sleep(0.6)
        print("exiting")
    """)
    assert printed == ["exiting"]


def test_numba_runs_in_the_same_process():
    pytest.importorskip("numba")
    printed = run_in_subprocess("""
        import numba

        for seed in range(2):
            print(numba.njit(lambda x: (x * x).sum())(np.arange(4.0)))
            assert_matches_reference(build_small_network(TYPES[seed]), unbiased=False)
    """)
    assert printed == ["14.0"] * 2


@pytest.mark.internal_failure
def test_host_runs_the_model_if_memory_cannot_be_executable():
    printed = run_in_subprocess("""
        import ctypes, logging

        logging.basicConfig(stream=sys.stdout, format="warned:%(message)s")
        model = build_small_network().to_bytes()
        inputs = generate_random_inputs(create_reference_interpreter(model))
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_long, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            print("unsupported")
            sys.exit()
        actual = run_inference(create_delegated_interpreter(model), inputs)
        assert_close(actual, run_inference(create_reference_interpreter(model), inputs), depth=27)
    """)
    if printed == ["unsupported"]:
        pytest.skip("Linux before 6.3 has no PR_SET_MDWE")
    log_text = " ".join(printed)
    assert log_text.count("warned:") == 1 and "memory cannot be made executable" in log_text


@pytest.mark.kernels
@pytest.mark.skipif("EMULATED_CORE" not in os.environ, reason="only an emulator can change the page size")
@pytest.mark.parametrize("page_size", [16384, 65536])
def test_cold_and_warm_start_with_large_pages(page_size, tmp_path):
    script = """
        import mmap
        net = Net()
        model = net.finish(net.add_dense(net.add_random_input(3, 300), 300, 300)).to_bytes()
        delegate = host.load_delegate(neonlite.library_path(), {"disable-tflite-runtime-fallback": 1})
        interpreter = create_delegated_interpreter(model, delegate)
        inputs = generate_random_inputs(interpreter)
        expected = run_inference(create_reference_interpreter(model), inputs)
        assert_close(run_inference(interpreter, inputs), expected, depth=300)
        print(mmap.PAGESIZE, "neonlite.compiler.cpu.pipeline" in sys.modules)
    """
    environment = {"QEMU_PAGESIZE": str(page_size), "NEONLITE_CACHE_DIR": str(tmp_path)}
    assert run_in_subprocess(script, **environment) == [str(page_size), "True"]
    assert run_in_subprocess(script, **environment) == [str(page_size), "False"]
