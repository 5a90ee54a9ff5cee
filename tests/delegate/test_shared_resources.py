"""The partitions, signatures and shapes of one interpreter share its memory and threads."""

import os
import time

import neonlite
import numpy as np
import pytest
from neonlite.delegate.partitioning import partition_cache, partitioner
from support.fallback_audit import assert_fully_delegated
from support.harness import (
    assert_close,
    create_builtin_interpreter,
    create_delegated_interpreter,
    generate_random_inputs,
    host,
    run_inference,
)
from support.models import build_small_network
from support.net import Net
from support.subprocesses import run_in_subprocess

PARTITION_COUNT = 12


def build_many_partitions():
    """Return a model whose partitions each have a large intermediate tensor and work for several threads.

    MATRIX_SET_DIAG, which NeonLite does not support, separates the partitions.
    """
    net = Net()
    x = net.add_random_input(1, 96, 96, 4)
    for _ in range(PARTITION_COUNT):
        expanded = net.add_depthwise(net.add_conv(x, 4, 96), 96)
        x = net.add_op("LOGISTIC", [net.add_conv(net.add_op("SOFTMAX", [expanded], "Softmax", beta=1.0), 96, 4)])
        x = net.add_op("MATRIX_SET_DIAG", [x, net.add_random_constant(1, 96, 4)])
    return net.finish(x).to_bytes()


def test_partitions_share_one_arena_and_one_thread_pool():
    printed = run_in_subprocess("""
        from neonlite.delegate.execution.partition import get_live_partitions
        from delegate.test_shared_resources import build_many_partitions

        model = build_many_partitions()
        first_interpreter = create_delegated_interpreter(model)
        run_inference(first_interpreter, generate_random_inputs(first_interpreter))
        usage_before = get_resource_usage()
        second_interpreter = create_delegated_interpreter(model, neonlite.Delegate(number_of_threads=3))
        run_inference(second_interpreter, generate_random_inputs(second_interpreter))
        print(*np.subtract(get_resource_usage(), usage_before), len(get_live_partitions()))
    """)
    added_bytes, added_threads, added_descriptors, partition_count = map(int, printed)
    assert (added_threads, added_descriptors, partition_count) == (2, 0, 2 * PARTITION_COUNT)
    assert added_bytes < 4 * 96**3 * 4


def test_partitions_that_share_an_arena_match_the_builtin_kernels():
    model = build_many_partitions()
    builtin_interpreter = create_builtin_interpreter(model)
    inputs = generate_random_inputs(builtin_interpreter)
    expected = run_inference(builtin_interpreter, inputs)
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(model, delegate, num_threads=2)
    assert_close(run_inference(interpreter, inputs), expected, depth=96 * PARTITION_COUNT, magnitude=2)
    assert {node.partition for node in delegate.report().nodes if node.delegated} == set(range(PARTITION_COUNT))


@pytest.mark.parametrize("from_file", [True, False])
def test_repeated_interpreter_creation_reuses_the_partition_result(tmp_path, monkeypatch, from_file):
    model = build_small_network().to_bytes()
    path = tmp_path / "model.tflite"
    path.write_bytes(model)
    time.sleep(0.05)  # A file that is more recent could change again without a change in its timestamps.
    source = {"model_path": os.fspath(path)} if from_file else {"model_content": model}
    inputs = generate_random_inputs(create_builtin_interpreter(model))
    run_partitioner = partitioner._Partitioner.run
    partitioning_count = 0

    def count_and_run(self):
        nonlocal partitioning_count
        partitioning_count += 1
        return run_partitioner(self)

    monkeypatch.setattr(partitioner._Partitioner, "run", count_and_run)
    results = []
    for _ in range(9):
        delegate = neonlite.Delegate()
        results.append(run_inference(host.Interpreter(**source, experimental_delegates=[delegate]), inputs))
        assert_fully_delegated(delegate)
    assert partitioning_count <= 2 and np.ptp(results, axis=0).max() == 0


def test_number_of_retained_partition_results_is_bounded(monkeypatch):
    monkeypatch.setattr(partition_cache, "MAX_RETAINED_RESULTS", 3)
    for seed in range(5):
        for _ in range(2):
            create_delegated_interpreter(build_small_network(seed=seed).to_bytes())
    assert len(partition_cache.MEMORY_CACHE.retained) == 3
