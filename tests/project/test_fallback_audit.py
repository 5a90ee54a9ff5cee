"""Tests that conftest.py fails a test whose values are correct only because the host has run the model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TEST_MODULE = """
import subprocess, sys
import pytest
from support.subprocesses import run_in_subprocess

IMPORTS = "from support.harness import *; from support.models import *\\n"
LOAD = IMPORTS + "create_delegated_interpreter(build_small_network().to_bytes(), neonlite.Delegate({}))"
DECLINE = LOAD.format("first_delegate_node_index=9")
FAIL = "import neonlite.delegate.delegate as module\\nmodule.Subgraph = None\\n" + LOAD.format("")

def test_declined():
    exec(DECLINE, {})

@pytest.mark.nothing_delegated
def test_declined_with_marker():
    exec(DECLINE, {})

def test_declined_in_subprocess():
    run_in_subprocess("from support.fallback_audit import install_audit\\ninstall_audit()\\n" + DECLINE)

def test_failed_with_captured_stderr():
    subprocess.run([sys.executable, "-c", FAIL], capture_output=True, check=True)

def test_failed_with_inherited_stderr():
    subprocess.run([sys.executable, "-c", FAIL], check=True)

@pytest.mark.falls_back
@pytest.mark.nothing_delegated
def test_failed_with_other_markers():
    exec(FAIL, {})

@pytest.mark.internal_failure
def test_failed_with_marker():
    exec(FAIL, {})
"""


@pytest.mark.slow
def test_only_marked_tests_may_leave_the_model_to_the_host(tmp_path):
    (tmp_path / "test_audited.py").write_text(TEST_MODULE)
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "-rA", "--tb=no", "--show-capture=no"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "COLUMNS": "200"}
    stdout = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    for summary in (
        "FAILED test_audited.py::test_declined - unexpected without the marker nothing_delegated",
        "PASSED test_audited.py::test_declined_with_marker",
        "FAILED test_audited.py::test_declined_in_subprocess - unexpected without the marker nothing_delegated",
        "FAILED test_audited.py::test_failed_with_captured_stderr - unexpected without the marker internal_failure",
        "FAILED test_audited.py::test_failed_with_inherited_stderr - unexpected without the marker internal_failure",
        "FAILED test_audited.py::test_failed_with_other_markers - unexpected without the marker internal_failure",
        "PASSED test_audited.py::test_failed_with_marker",
    ):
        assert summary in stdout
