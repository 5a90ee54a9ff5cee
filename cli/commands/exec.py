"""`neonlite exec`: replaces this process with the user's program, with `attach/` at the front of its PYTHONPATH."""

from __future__ import annotations

import json
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from ...delegate.host.interpreters import INTERPRETER_MODULES
from ...delegate.options import PATH_OPTIONS, parse_options
from ...runtime.process.orphans import is_orphan_reaper
from ..attach import _neonlite_exit_monitor as exit_monitor
from ..command import OptionValues, create_command, get_path_option, print_error, require_safe_outputs

EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127
_SIGNALS_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
"""Python ignores these at startup and does not record what it inherited, so the program gets their default action."""


@create_command("exec", is_quiet=False, context_settings={"allow_interspersed_args": False})
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--quiet", "-q", is_flag=True, help="Report only failures.")
def exec_(program: Sequence[str], quiet: bool, as_json: bool, options: OptionValues) -> int:
    """Run a Python program, and its children, with NeonLite attached to each model that it loads.

    The exit status is the program's. With --json, each model's report goes to standard error as one line.
    """
    parse_options(options)
    possible_inputs = [shutil.which(program[0]) or "", *program, *(argument.partition("=")[2] for argument in program)]
    require_safe_outputs([get_path_option(options, "serialize-to-dot")], possible_inputs)
    # An enclosing `exec` must not report that its program has loaded no model.
    exit_monitor.remove_marker(os.environ.get("NEONLITE_EXEC_MARKER", "").partition(" ")[2])
    marker_path = "" if quiet else _start_exit_monitor()
    search_path = filter(None, [str(Path(exit_monitor.__file__).parent), os.environ.get("PYTHONPATH")])
    environment = {
        **os.environ,
        "NEONLITE_EXEC": _serialize_request(options, as_json),
        "NEONLITE_EXEC_HOSTS": " ".join(INTERPRETER_MODULES.values()),
        "NEONLITE_EXEC_MARKER": f"{os.getpid()} {marker_path}",
        "NEONLITE_EXEC_QUIET": "1" if quiet else "",
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    for signal_number in _SIGNALS_IGNORED_BY_PYTHON:
        signal.signal(signal_number, signal.SIG_DFL)
    try:
        os.execvpe(program[0], list(program), environment)
    except OSError as error:
        exit_monitor.remove_marker(marker_path)
        print_error(f"{program[0]}: {error.strerror}")
        return EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_NOT_EXECUTABLE


def _serialize_request(options: OptionValues, as_json: bool) -> str:
    """Return the JSON that `Attacher` reads. Paths in `options` become absolute, since the program may `chdir`."""
    paths = {key: os.path.abspath(os.path.expanduser(str(options[key]))) for key in PATH_OPTIONS if options.get(key)}
    site_directories = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        site_directories.append(site.getusersitepackages())
    return json.dumps(
        {"options": {**options, **paths}, "reports": as_json, "python": sys.version_info[:2], "sites": site_directories}
    )


def _start_exit_monitor() -> str:
    """Create a marker file, which the program or a child removes at its first model, and start its monitor.

    Return the marker's path, or an empty string on failure. The program runs either way.
    """
    try:
        descriptor, marker_path = tempfile.mkstemp(prefix="neonlite-exec-")
        os.close(descriptor)
        if not is_orphan_reaper():  # Otherwise the monitor would become a child of the program.
            command = [sys.executable, "-I", "-S", exit_monitor.__file__, marker_path, str(os.getpid())]
            subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, cwd="/", start_new_session=True
            )
    except OSError:
        return ""
    return marker_path
