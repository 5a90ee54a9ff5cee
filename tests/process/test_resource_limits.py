"""Thread and worker counts under cgroup limits, which are read from a mock cgroup directory."""

import os
import shutil
import sys

import numpy as np
import pytest
from neonlite.cli import main
from neonlite.compiler.workers import pool
from neonlite.delegate.options import parse_options
from neonlite.export.native import linking
from neonlite.runtime.process import resource_limits
from neonlite.runtime.records import MAX_THREADS
from support.c_interface import LibraryInstance
from support.net import Net

MIB = 2**20
CORE_COUNT = len(os.sched_getaffinity(0))
V2_MEMBERSHIP = "0::/slice/service\n"
V1_MEMBERSHIP = "5:cpuset:/other\n4:memory:/slice/service\n3:cpu,cpuacct:/slice/service\n0::/\n"
CPU_QUOTA_CASES = [
    (V2_MEMBERSHIP, {}, None),
    (V2_MEMBERSHIP, {"slice/service/cpu.max": "max 100000"}, None),
    (V2_MEMBERSHIP, {"slice/service/cpu.max": "5000 100000"}, 1),
    (V2_MEMBERSHIP, {"slice/service/cpu.max": "150000 100000"}, 2),
    (V2_MEMBERSHIP, {"slice/service/cpu.max": "100000000 100000"}, 1000),
    (V2_MEMBERSHIP, {"slice/service/cpu.max": "600000 100000", "slice/cpu.max": "50000 50000"}, 1),
    (V2_MEMBERSHIP, {"slice/other/cpu.max": "100000 100000"}, None),
    ("0::/\n", {"cpu.max": "100000 100000"}, 1),
    (V1_MEMBERSHIP, {"cpu/slice/cpu.cfs_quota_us": -1, "cpu/slice/cpu.cfs_period_us": 100000}, None),
    (V1_MEMBERSHIP, {"cpu/slice/cpu.cfs_quota_us": 100000, "cpu/slice/cpu.cfs_period_us": 100000}, 1),
    (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000}, 1),
]


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    root = tmp_path / "cgroup"
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", root)
    monkeypatch.setattr(resource_limits, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    def write_files(membership, files):
        shutil.rmtree(root, ignore_errors=True)
        (tmp_path / "membership").write_text(membership)
        for name, contents in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{contents}\n")

    return write_files


@pytest.mark.parametrize(("membership", "files", "quota_cores"), CPU_QUOTA_CASES)
def test_the_smallest_cpu_quota_limits_threads_and_workers(mock_cgroups, membership, files, quota_cores):
    mock_cgroups(membership, files)
    expected = min(quota_cores or 16, 16)
    assert parse_options({"number-of-threads": 0}).threads == expected
    assert pool._get_worker_limit() == min(expected, pool.MAX_WORKERS)
    assert parse_options({"number-of-threads": 3}).threads == 3


@pytest.mark.slow
@pytest.mark.skipif(CORE_COUNT < 2, reason="a quota cannot lower a single core")
def test_the_smallest_cpu_quota_limits_an_exported_library(mock_cgroups, tmp_path, monkeypatch):
    net = Net()
    model_path, library_path = tmp_path / "model.tflite", tmp_path / "model.so"
    model_path.write_bytes(net.finish(net.add_conv(net.add_random_input(1, 64, 64, 32), 32, 32)).to_bytes())
    # The cgroup paths are compiled into the native code, so this export must not share it with others in the process.
    monkeypatch.setattr(linking, "_link_native_functions", linking._link_native_functions.__wrapped__)
    monkeypatch.setattr(sys, "argv", ["neonlite", "export", str(model_path), "-o", str(library_path)])
    with pytest.raises(SystemExit, match="0"):
        main()
    instances = []  # They stay alive, so that no thread ends while threads are counted.
    for membership, files, quota_cores in CPU_QUOTA_CASES:
        mock_cgroups(membership, files)
        earlier_threads = set(os.listdir("/proc/self/task"))
        instances.append(LibraryInstance(library_path))
        instances[-1].run([np.zeros((1, 64, 64, 32), np.float32)], threads=0)
        new_threads = set(os.listdir("/proc/self/task")) - earlier_threads
        assert 1 + len(new_threads) == min(quota_cores or CORE_COUNT, CORE_COUNT, MAX_THREADS), files


@pytest.mark.parametrize(
    ("membership", "files", "expected_mib", "expected_workers"),
    [
        (V2_MEMBERSHIP, {"slice/service/memory.max": 300 * MIB, "slice/service/memory.current": 90 * MIB}, 210, 2),
        (V2_MEMBERSHIP, {"memory.max": "max", "memory.high": 100 * MIB, "memory.current": 120 * MIB}, 0, 1),
        (
            V2_MEMBERSHIP,
            {
                "slice/service/memory.max": 900 * MIB,
                "slice/service/memory.current": 50 * MIB,
                "slice/memory.max": 1000 * MIB,
                "slice/memory.current": 990 * MIB,
                "slice/memory.stat": f"anon {690 * MIB}\nactive_file {100 * MIB}\ninactive_file {200 * MIB}",
            },
            310,
            3,
        ),
        (
            V1_MEMBERSHIP,
            {
                "memory/slice/service/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slice/memory.limit_in_bytes": 256 * MIB,
                "memory/slice/memory.usage_in_bytes": 200 * MIB,
                "memory/slice/memory.stat": f"inactive_file {MIB}\ntotal_inactive_file {50 * MIB}",
            },
            106,
            1,
        ),
    ],
)
def test_the_smallest_memory_headroom_limits_workers(mock_cgroups, membership, files, expected_mib, expected_workers):
    mock_cgroups(membership, files)
    assert resource_limits.get_available_memory_bytes() == expected_mib * MIB
    assert pool._get_worker_limit() == expected_workers
    assert pool._has_memory_to_compile() == (expected_mib > 200)
