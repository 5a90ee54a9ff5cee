"""Runs the `neonlite` command and other programs in subprocesses."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NEONLITE = Path(sys.executable).with_name("neonlite")
EXEC = [NEONLITE, "exec"]
TIMEOUT_SECONDS = 600
PRELOADED_MODULES = [
    "ai_edge_litert.interpreter",
    *(f"neonlite.cli.commands.{name}" for name in ("check", "compile", "export", "profile", "run", "tune", "verify")),
    "neonlite.compiler.cpu.pipeline",
    "neonlite.converter.operators",
]
"""Importing these takes longer than most commands do on a test's model, so a fork server imports them once."""


def run_command(*arguments, **settings):
    """Run a program and capture its output. `settings` are keyword arguments of `subprocess.run`."""
    command = list(map(str, arguments))
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **settings)


def run_neonlite(*arguments, cwd=None, env=None):
    """Run the `neonlite` command in a process of its own, and return a `subprocess.CompletedProcess`.

    The process is forked from the fork server, unless Python's start-up matters: for `exec`, or with a PYTHONPATH.
    """
    arguments = list(map(str, arguments))
    environment = dict(os.environ if env is None else env)
    if arguments[:1] == ["exec"] or "PYTHONPATH" in environment:
        return run_command(NEONLITE, *arguments, cwd=cwd, env=env)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, "stdout"), Path(directory, "stderr")]
        process = context.Process(target=_run_main, args=(arguments, cwd or os.getcwd(), environment, output_paths))
        process.start()
        process.join(TIMEOUT_SECONDS)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(arguments, TIMEOUT_SECONDS)
        stdout, stderr = (path.read_text() for path in output_paths)
    sys.stderr.write(stderr)  # The fallback audit reads the test's captured stderr.
    return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)


def _run_main(arguments, working_directory, environment, output_paths):
    from neonlite.cli import main

    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(output_paths, start=1):
        with open(path, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = [str(NEONLITE), *arguments]
    main(arguments, prog_name="neonlite")


def run_json_command(name, *arguments, status=0):
    """Run `neonlite NAME --json`, assert that it exits with `status`, and return its parsed output."""
    result = run_neonlite(name, "--json", *arguments)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def get_error_message(*arguments):
    """Assert that `neonlite` rejects `arguments` with exit status 2 and one line on stderr, and return that line."""
    result = run_neonlite(*arguments)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and not result.stdout
    return line
