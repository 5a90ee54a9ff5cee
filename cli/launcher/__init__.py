"""The entry point of the `neonlite` command. It is outside the package, so that it runs before any other import."""

import os
import sys


def main() -> None:
    if sys.argv[1:2] == ["exec"]:
        # PYTHONPATH is meant for the user's program, whose modules must not shadow the ones that this command imports.
        python_path = os.environ.get("PYTHONPATH", os.devnull)
        program_directories = {os.path.abspath(directory) for directory in python_path.split(os.pathsep)}
        program_directories.discard(os.path.dirname(os.path.dirname(__file__)))
        sys.path.sort(key=lambda directory: directory in program_directories)
        import warnings

        warnings.simplefilter("ignore")  # Standard error belongs to the program too.
    from neonlite.cli import main as run_command

    run_command()
