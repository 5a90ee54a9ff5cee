"""Tests the disk cache of compiled programs, and the reuse of programs within a process."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import neonlite
import numpy as np
import pytest
from neonlite.cli.precompile import precompile
from neonlite.compiler.cpu import pipeline
from neonlite.compiler.settings import Settings
from neonlite.converter.conversion import Conversion
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.partitioning import partition_cache
from neonlite.kernels.targets import TARGETS
from neonlite.runtime.cache import disk_cache
from support.harness import (
    assert_close,
    assert_same_bits,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    host,
    run_inference,
)
from support.models import build_small_network
from support.subprocesses import run_in_subprocess


@pytest.fixture
def compiled_graphs(monkeypatch, in_process_compilation):
    """Return a list to which each graph is appended when it is compiled."""
    graphs = []
    compile_graph = pipeline.compile_graph

    def record_and_compile(graph, *arguments):
        graphs.append(graph)
        return compile_graph(graph, *arguments)

    monkeypatch.setattr(pipeline, "compile_graph", record_and_compile)
    return graphs


def load_and_run(cache_directory, seed=0, **options):
    """Load a small model with `cache_directory` and the delegate `options`, and return its outputs."""
    partition_cache.MEMORY_CACHE.load_counts.clear()  # A model that is loaded repeatedly would be retained in memory.
    gc.collect()
    delegate = neonlite.Delegate(cache_dir=cache_directory, **options)
    interpreter = create_delegated_interpreter(build_small_network(seed=seed).to_bytes(), delegate)
    assert all(node.delegated for node in delegate.report().nodes)
    return run_inference(interpreter, generate_random_inputs(interpreter))


def find_program_entry(directory):
    """Return the path of the largest program in the cache `directory`."""
    return max(directory.glob("program-*"), key=lambda path: path.stat().st_size)


def test_a_warm_start_is_bit_identical_and_imports_no_compiler(tmp_path):
    script = f"""
        interpreter = create_delegated_interpreter(
            build_small_network().to_bytes(), neonlite.Delegate(cache_dir={str(tmp_path)!r})
        )
        [result] = run_inference(interpreter, generate_random_inputs(interpreter))
        print(result.tobytes().hex(), "llvmlite" in sys.modules, "neonlite.compiler.cpu.pipeline" in sys.modules)
    """
    cold_output, *cold_imports = run_in_subprocess(script)
    assert cold_imports == ["False", "True"]
    assert run_in_subprocess(script) == [cold_output, "False", "False"]


def test_other_weights_and_other_targets_have_separate_entries(tmp_path, compiled_graphs):
    first = load_and_run(tmp_path)
    assert_same_bits(load_and_run(tmp_path), first)
    assert len(compiled_graphs) == 1
    assert (load_and_run(tmp_path, seed=1)[0] != first[0]).any()
    load_and_run(tmp_path, target="portable")
    assert len(compiled_graphs) == 3


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data[:200] + b"\xcc" * 64 + data[264:],
    ],
    ids=["empty", "header only", "truncated", "overwritten"],
)
def test_a_corrupt_entry_is_rebuilt(tmp_path, compiled_graphs, corrupt):
    expected = load_and_run(tmp_path)
    gc.collect()
    entry = find_program_entry(tmp_path)
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert_same_bits(load_and_run(tmp_path), expected)
    load_and_run(tmp_path)
    assert len(compiled_graphs) == 2


def test_a_world_writable_entry_is_not_run(tmp_path, compiled_graphs):
    load_and_run(tmp_path)
    find_program_entry(tmp_path).chmod(0o666)
    load_and_run(tmp_path)
    assert len(compiled_graphs) == 2


def test_an_unusable_cache_directory_is_not_an_error(tmp_path):
    (tmp_path / "file").touch()
    assert_same_bits(load_and_run(tmp_path / "file" / "cache"), load_and_run(tmp_path))


def test_eviction_deletes_old_entries_but_no_other_file(tmp_path, monkeypatch, in_process_compilation):
    (tmp_path / "notes.txt").write_text("not a cache entry")
    load_and_run(tmp_path)
    old_entry = find_program_entry(tmp_path)
    os.utime(old_entry, (0, 0))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 1)
    load_and_run(tmp_path, seed=1)
    assert not old_entry.exists() and find_program_entry(tmp_path) and (tmp_path / "notes.txt").exists()


def test_the_default_directory_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NEONLITE_CACHE_DIR", str(tmp_path / "chosen"))
    assert disk_cache.get_default_cache_directory() == tmp_path / "chosen"
    monkeypatch.delenv("NEONLITE_CACHE_DIR")
    assert disk_cache.get_default_cache_directory() == tmp_path / "neonlite"


@pytest.mark.parametrize("from_file", [True, False])
def test_a_second_interpreter_shares_the_first_ones_program_and_outlives_it(tmp_path, monkeypatch, from_file):
    model = build_small_network().to_bytes()
    path = tmp_path / "model.tflite"
    path.write_bytes(model)
    time.sleep(0.05)  # The cache key of a just-written file is its contents, and that of an older one its timestamps.

    def create_interpreter():
        source = {"model_path": str(path)} if from_file else {"model_content": bytes(bytearray(model))}
        return host.Interpreter(experimental_delegates=[neonlite.Delegate(cache_dir="")], **source)

    first = create_interpreter()
    expected = run_inference(first, generate_random_inputs(first))
    with monkeypatch.context() as patch:
        patch.delattr(Conversion, "add_node")
        second = create_interpreter()
        assert_same_bits(run_inference(second, generate_random_inputs(second)), expected)
    del first
    gc.collect()
    resized_inputs = [np.ones((2, 9, 9, 3), np.float32)]
    expected = run_inference(create_reference_interpreter(model), resized_inputs)
    assert_close(run_inference(second, resized_inputs), expected, depth=27)


def test_an_overwritten_model_file_does_not_reuse_the_old_program(tmp_path):
    path = tmp_path / "model.tflite"
    live_interpreters = []
    for seed in (0, 1):
        model = build_small_network(seed=seed).to_bytes()
        path.write_bytes(model)
        interpreter = host.Interpreter(str(path), experimental_delegates=[neonlite.Delegate()])
        live_interpreters.append(interpreter)
        inputs = generate_random_inputs(interpreter)
        expected = run_inference(create_reference_interpreter(model), inputs)
        assert_close(run_inference(interpreter, inputs), expected, depth=27)


def test_an_entry_that_another_user_owns_is_not_run(tmp_path, compiled_graphs, monkeypatch):
    load_and_run(tmp_path)
    if os.geteuid() == 0:
        os.chown(find_program_entry(tmp_path), 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    load_and_run(tmp_path)
    assert len(compiled_graphs) == 2


def test_an_entry_stored_under_another_key_is_not_run(tmp_path):
    expected = load_and_run(tmp_path / "first")
    load_and_run(tmp_path / "second", seed=1)
    gc.collect()
    find_program_entry(tmp_path / "first").write_bytes(find_program_entry(tmp_path / "second").read_bytes())
    assert_same_bits(load_and_run(tmp_path / "first"), expected)


def test_every_option_that_affects_code_is_in_the_key(tmp_path, compiled_graphs):
    option_sets = [
        {},
        {"enable_fast_math": True},
        {"backends": "CpuRef"},
        {"target": "portable"},
        {"keep_tensors": 3},
        {"schedule": "*=direct 1x"},
    ]
    for options in option_sets * 2:
        load_and_run(tmp_path, **options)
    load_and_run(tmp_path, number_of_threads=2)
    assert len(compiled_graphs) == len(option_sets)


def test_an_entry_for_another_cpu_is_never_run(tmp_path, compiled_graphs):
    interpreter = create_delegated_interpreter(build_small_network().to_bytes(), neonlite.Delegate(cache_dir=""))
    for target in TARGETS:
        if not target.is_runnable:
            precompile(get_live_partitions()[-1:], Settings(target, tmp_path))
    compiled_graphs.clear()
    assert_same_bits(load_and_run(tmp_path), run_inference(interpreter, generate_random_inputs(interpreter)))
    assert len(compiled_graphs) == 1


def test_concurrent_processes_may_fill_one_cache(tmp_path):
    script = """
        interpreter = create_delegated_interpreter(
            build_small_network().to_bytes(), neonlite.Delegate(disable_tflite_runtime_fallback=True)
        )
        print(run_inference(interpreter, generate_random_inputs(interpreter))[0].tobytes().hex())
    """
    shared_cache = tmp_path / "shared"
    private_cache = tmp_path / "private"
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(run_in_subprocess, script, NEONLITE_CACHE_DIR=str(shared_cache)) for _ in range(4)]
    printed = [future.result() for future in futures]
    assert printed == [run_in_subprocess(script, NEONLITE_CACHE_DIR=str(private_cache))] * 4
    assert sorted(os.listdir(shared_cache)) == sorted(os.listdir(private_cache)) != []
    assert printed[0] == [load_and_run(shared_cache)[0].tobytes().hex()]


def test_a_full_disk_and_a_missing_home_directory_are_not_errors(tmp_path):
    printed = run_in_subprocess(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert_matches_reference(build_small_network())
        os.environ.update(HOME="/proc/none", XDG_CACHE_HOME="")
        del os.environ["NEONLITE_CACHE_DIR"]
        for options in ({{}}, {{"cache-dir": {str(tmp_path)!r}}}):
            delegate = neonlite.Delegate(options, disable_tflite_runtime_fallback=1)
            interpreter = create_delegated_interpreter(build_small_network().to_bytes(), delegate)
            print(len(run_inference(interpreter, generate_random_inputs(interpreter))))
    """)
    assert printed == ["1", "1"] and not list(tmp_path.iterdir())
