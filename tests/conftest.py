"""Isolates the tests from each other, audits fallbacks, and records which tests the emulated cores have missed."""

import gc
import logging
import os
import subprocess
import sys

import pytest
from neonlite.compiler.workers import process as workers
from neonlite.delegate.partitioning import partition_cache
from support.emulation import COVERAGE
from support.fallback_audit import MARKERS, find_unexpected_messages, install_audit

pytest_plugins = ["support.fixtures"]
pytest.register_assert_rewrite("support.harness")

audit_messages = []
"""NeonLite's fallback messages and the stderr lines of subprocesses, since the current test's setup began."""


def pytest_configure(config):
    for marker, (description, _) in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {description}")
    install_audit(audit_messages.append)
    # The tests start thousands of processes, each of which would otherwise start BLAS threads and compile its imports.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if sys.dont_write_bytecode and hasattr(config, "cache"):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(config.cache.mkdir("bytecode"))


def pytest_addoption(parser):
    parser.addoption(
        "--missed-tests",
        metavar="DIRECTORY",
        help="for each core in NEONLITE_TEST_CORES, list in DIRECTORY/CORE the tests that did not run fully on it",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("NEONLITE_TEST_THOROUGH"):
        pytest.skip("it is slow, and runs only if NEONLITE_TEST_THOROUGH is set")


def pytest_collection_finish():
    gc.freeze()  # Each full garbage collection would otherwise traverse all the collected tests.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Implement --missed-tests. `.ci/arm` runs the listed test functions in an emulated Python."""
    COVERAGE.reset()
    result = yield
    if directory := item.config.getoption("--missed-tests"):
        for core in COVERAGE.list_missed_cores():
            with open(os.path.join(directory, core), "a") as file:
                file.write(item.nodeid.partition("[")[0] + "\n")
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Fail a test in which NeonLite leaves work to the host, unless a marker of fallback_audit.MARKERS allows it."""
    report = yield
    if call.when == "call" and report.passed:
        messages = [*audit_messages, *report.capstderr.splitlines()]
        if unexpected := find_unexpected_messages(messages, {marker.name for marker in item.iter_markers()}):
            report.outcome = "failed"
            report.longrepr = "\n".join(
                f"unexpected without the marker {marker}: {message}" for marker, message in dict.fromkeys(unexpected)
            )
    if call.when == "teardown":
        audit_messages.clear()
    return report


@pytest.fixture(autouse=True, scope="session")
def record_subprocess_stderr():
    """Audit the stderr that `subprocess.run` captures. An inherited stderr is in pytest's own capture."""
    communicate = subprocess.Popen.communicate

    def communicate_and_record(process, *arguments, **options):
        stdout, stderr = communicate(process, *arguments, **options)
        audit_messages.extend(os.fsdecode(stderr or "").splitlines())
        return stdout, stderr

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "communicate", communicate_and_record)
        yield


@pytest.fixture(autouse=True, scope="session")
def use_private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEONLITE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def capture_info_logs(caplog):
    caplog.set_level(logging.INFO, "neonlite")


@pytest.fixture(autouse=True)
def clear_partition_cache():
    partition_cache.MEMORY_CACHE.retained.clear()
    partition_cache.MEMORY_CACHE.load_counts.clear()


@pytest.fixture
def in_process_compilation(monkeypatch):
    """Compile without worker processes, which the test's patches would not reach."""

    def fail_to_find_python():
        raise workers.WorkerUnavailableError("the test allows no worker")

    monkeypatch.setattr(workers, "_find_python", fail_to_find_python)
    workers.WORKERS.reset()
