"""Runs Python source in a new process, and provides the helpers that such source calls."""

import ctypes
import logging.handlers
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import neonlite

from support.harness import (
    HOST_MODULE,
    assert_close,
    create_builtin_interpreter,
    create_delegated_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.models import build_small_network

PRELUDE = "from support.prelude import *\n"


def run_in_subprocess(source, **environment):
    """Run `source` with the names of prelude.py, assert that it succeeds, and return the words that it prints."""
    script = PRELUDE + textwrap.dedent(source)
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=600,
        env={**os.environ, **environment},
    )
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout.split()


ARM_NN_SCRIPT = f"""
import sys
import numpy as np
import {HOST_MODULE} as tflite

options = {{"backends": "GpuAcc,CpuAcc,CpuRef", "logging-severity": "info", "gpu-tuning-level": 2}}
delegate = tflite.load_delegate(library=sys.argv[1], options=options)
interpreter = tflite.Interpreter(model_path=sys.argv[2], experimental_delegates=[delegate])
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.array([1, -2, 3, -4], np.float32))
interpreter.invoke()
print(*interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
"""


def run_without_package_import(source):
    """Run `source` as a program written for another delegate would: it has only `host` and the `library` path."""
    script = f"import os, sys, {HOST_MODULE} as host\nlibrary = {neonlite.library_path()!r}\n{textwrap.dedent(source)}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result.stdout.split()


STALL_STATEMENT = "poll = select.poll(); poll.register(3, select.POLLRDHUP); poll.poll(); os._exit(0)"
"""Makes a worker never reply, and exit when its caller does."""


def install_worker_hook(directory, statement):
    """Return a directory for PYTHONPATH, with which each compile worker runs `statement` as it starts."""
    directory = Path(directory, "site")
    directory.mkdir(exist_ok=True)
    hook = f"os.register_at_fork(after_in_child=lambda: exec({statement!r}, globals()))"
    (directory / "sitecustomize.py").write_text(f"import os, resource, select, signal\n{hook}\n")
    return directory


def load_and_count_delegated(seed=0, **options):
    """Load and run a small model, check its outputs, and return how many of its three nodes run generated code."""
    model = build_small_network(seed=seed).to_bytes()
    delegate = neonlite.Delegate(**{"cache_dir": "", **options})
    interpreter = create_delegated_interpreter(model, delegate)
    inputs = generate_random_inputs(interpreter)
    assert_close(run_inference(interpreter, inputs), run_inference(create_builtin_interpreter(model), inputs), depth=27)
    return sum(node.delegated for node in delegate.report().nodes)


def capture_log_records():
    """Return a list to which NeonLite's later log records are appended."""
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("neonlite").addHandler(handler)
    return handler.buffer


def enable_child_subreaper():
    set_child_subreaper = 36
    assert ctypes.CDLL(None).prctl(set_child_subreaper, ctypes.c_long(1)) == 0


def get_resource_usage():
    """Return this process's resident bytes, thread count and file descriptor count."""
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    thread_count = len(os.listdir("/proc/self/task"))
    descriptor_count = len(os.listdir("/proc/self/fd"))
    return resident_pages * os.sysconf("SC_PAGESIZE"), thread_count, descriptor_count
