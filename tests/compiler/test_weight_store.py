"""Tests the cache of packed weights, tables that are read from the model, and the work that a warm start skips."""

import gc
import tempfile
import time
from collections import Counter

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.codegen import kernel_compiler
from neonlite.converter.conversion import Conversion
from neonlite.converter.writer import OMITTED_INPUT
from neonlite.delegate.partitioning import partition_cache
from neonlite.graph.tensor import F32, I32
from neonlite.runtime.cache import disk_cache
from support.harness import (
    assert_close,
    assert_same_bits,
    create_delegated_interpreter,
    create_reference_interpreter,
    host,
    run_inference,
)
from support.net import Net, generate_values
from support.subprocesses import run_in_subprocess

WIDTH = 576


def build_dense_model(row_count=1, seed=0, layer_count=2):
    net = Net(seed=seed)
    y = net.add_random_input(row_count, WIDTH)
    for _ in range(layer_count):
        y = net.add_dense(y, WIDTH, WIDTH)
    return net.finish(y).to_bytes()


def load_and_check(model, cache_directory, row_count=1):
    """Load `model` with no partition left in memory from earlier loads, and compare it with the reference."""
    partition_cache.MEMORY_CACHE.load_counts.clear()
    gc.collect()
    interpreter = create_delegated_interpreter(
        model, neonlite.Delegate(cache_dir=cache_directory, disable_tflite_runtime_fallback=True)
    )
    inputs = [generate_values((row_count, WIDTH), F32, np.random.default_rng(0))]
    assert_close(
        run_inference(interpreter, inputs),
        run_inference(create_reference_interpreter(model), inputs),
        depth=WIDTH,
        magnitude=2,
    )


def get_cache_inodes(directory, kind="*"):
    """Return the inode number of each cache entry of `kind`, by file name. Rewriting an entry changes its inode."""
    return {path.name: path.stat().st_ino for path in directory.glob(f"{kind}-*")}


def test_shapes_and_models_share_packed_weights(tmp_path):
    load_and_check(build_dense_model(), tmp_path)
    weight_inodes = get_cache_inodes(tmp_path, "weights")
    load_and_check(build_dense_model(), tmp_path, row_count=37)
    load_and_check(build_dense_model(row_count=128), tmp_path, row_count=128)
    load_and_check(build_dense_model(row_count=5, layer_count=1), tmp_path, row_count=5)
    assert len(weight_inodes) == 2
    assert get_cache_inodes(tmp_path, "weights") == weight_inodes
    assert len(get_cache_inodes(tmp_path, "program")) == 4


def test_valid_entry_is_not_rewritten_or_evicted_by_its_own_load(tmp_path, monkeypatch, in_process_compilation):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 1000)
    load_and_check(build_dense_model(), tmp_path)
    model_inodes = get_cache_inodes(tmp_path, "weights") | get_cache_inodes(tmp_path, "program")
    load_and_check(build_dense_model(), tmp_path)
    assert len(model_inodes) == 3
    assert model_inodes.items() <= get_cache_inodes(tmp_path).items()
    load_and_check(build_dense_model(seed=1), tmp_path)
    assert model_inodes.keys().isdisjoint(get_cache_inodes(tmp_path))


@pytest.mark.parametrize("corruption", ["removed", "truncated", "overwritten"])
def test_corrupted_weights_are_packed_again(tmp_path, corruption):
    load_and_check(build_dense_model(), tmp_path)
    gc.collect()
    path = next(tmp_path.glob("weights-*"))
    original = path.read_bytes()
    path.unlink()
    if corruption == "truncated":
        path.write_bytes(original[:-4])
    elif corruption == "overwritten":
        path.write_bytes(original[:5000] + b"\x7f" * 64 + original[5064:])
    load_and_check(build_dense_model(), tmp_path)
    assert path.read_bytes() == original


def test_gather_table_is_not_copied_into_the_cache(tmp_path):
    net = Net()
    table = net.add_random_constant(4000, 64)
    model = net.finish(
        net.add_op("TANH", [net.add_op("GATHER", [table, net.add_input((3,), I32)], "Gather")])
    ).to_bytes()
    interpreter = create_delegated_interpreter(
        model, neonlite.Delegate(cache_dir=tmp_path, disable_tflite_runtime_fallback=True)
    )
    inputs = [np.array([3999, 0, 17], I32)]
    assert_close(run_inference(interpreter, inputs), run_inference(create_reference_interpreter(model), inputs))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 50_000


def test_weights_set_before_allocation_are_used():
    net = Net()
    x = net.add_random_input(1, 16)
    weights, bias = net.add_weights(x, (8, 16), 0)
    model = net.finish(net.add_op("FULLY_CONNECTED", [x, weights, bias], "FullyConnected")).to_bytes()
    # `set_tensor` writes to the model's buffer, so each interpreter needs its own copy.
    modified, unmodified = (create_delegated_interpreter(bytes(bytearray(model))) for _ in range(2))
    reference = create_reference_interpreter(bytes(bytearray(model)))
    inputs = [generate_values((1, 16), F32, net.random)]
    new_weights = generate_values((8, 16), F32, net.random)
    for interpreter in (modified, reference):
        interpreter.set_tensor(weights, new_weights)
    assert_close(run_inference(modified, inputs), run_inference(reference, inputs), depth=16)
    assert_close(
        run_inference(unmodified, inputs), run_inference(create_reference_interpreter(model), inputs), depth=16
    )


def test_warm_start_reads_no_node_unless_the_file_has_changed(tmp_path):
    path = tmp_path / "m.tflite"
    script = f"""
        interpreter = host.Interpreter({str(path)!r}, experimental_delegates=[neonlite.Delegate()])
        inputs = generate_random_inputs(interpreter)
        assert_close(
            run_inference(interpreter, inputs),
            run_inference(create_reference_interpreter(Path({str(path)!r}).read_bytes()), inputs),
            depth=576,
        )
        print("neonlite.delegate.host.reader" in sys.modules)
    """
    for seed in (0, 1):
        path.write_bytes(build_dense_model(seed=seed))
        time.sleep(0.05)
        has_read_nodes = [run_in_subprocess(script, NEONLITE_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)]
        assert has_read_nodes == [["True"], ["False"]]


@pytest.mark.parametrize("is_on_tmpfs", [False, True])
def test_write_through_mmap_is_detected_by_the_next_load(tmp_path, is_on_tmpfs):
    net = Net()
    weights = np.ones((8, 64), F32)
    operands = [net.add_random_input(1, 64), net.add_constant(weights), OMITTED_INPUT]
    contents = net.finish(net.add_op("FULLY_CONNECTED", operands, "FullyConnected")).to_bytes()
    with tempfile.NamedTemporaryFile(dir="/dev/shm" if is_on_tmpfs else tmp_path, buffering=0) as file:
        file.write(contents)
        mapped_weights = np.memmap(file.name, F32, "r+", contents.find(weights.tobytes()), weights.shape)
        for value in (2, 3, 4):
            mapped_weights[...] = value
            time.sleep(0.05)  # Without the delay, the file would be hashed merely because it is new.
            delegate = neonlite.Delegate(cache_dir=tmp_path / "cache")
            interpreter = host.Interpreter(file.name, experimental_delegates=[delegate])
            assert run_inference(interpreter, [np.ones((1, 64), F32)])[0].tolist() == [[64 * value] * 8]
            assert all(node.delegated for node in delegate.report().nodes)


def test_models_share_kernels_on_disk(tmp_path, monkeypatch):
    kernel_compiler._get_cache_entry.cache_clear()
    load_and_check(build_dense_model(), tmp_path)
    kernel_compiler._get_cache_entry.cache_clear()
    monkeypatch.delattr(kernel_compiler.KernelCompiler, "_submit")
    load_and_check(build_dense_model(seed=1), tmp_path)
    assert len(get_cache_inodes(tmp_path, "program")) == 2


def test_each_node_is_converted_once(monkeypatch):
    conversion_counts = Counter()
    add_node = Conversion.add_node

    def count_and_add_node(self, node, *arguments):
        conversion_counts[node.index] += 1
        return add_node(self, node, *arguments)

    monkeypatch.setattr(Conversion, "add_node", count_and_add_node)
    net = Net()
    y = net.add_dense(net.add_random_input(2, 8), 8, 8)
    squares = net.add_unsupported_op(y, y)
    net.subgraph.tensors[squares].shape = [2, 8]
    model = net.finish(net.add_op("ADD", [net.add_dense(squares, 8, 8), y], "Add")).to_bytes()
    delegate = neonlite.Delegate(cache_dir="")
    interpreter = create_delegated_interpreter(model, delegate)
    inputs = [np.ones((2, 8), F32)]
    assert_same_bits(run_inference(interpreter, inputs), run_inference(interpreter, inputs))
    assert [node.partition for node in delegate.report().nodes] == [0, None, 1, 1]
    assert conversion_counts == dict.fromkeys(range(4), 1)
