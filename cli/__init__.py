"""The `neonlite` command."""

from __future__ import annotations

from importlib import import_module

import click

_COMMAND_FUNCTIONS = {
    "bench": "bench",
    "check": "check",
    "compile": "compile_",
    "exec": "exec_",
    "export": "export",
    "info": "info",
    "profile": "profile",
    "run": "run",
    "tune": "tune",
    "verify": "verify",
}
"""The function of each subcommand, which is defined in the module of `commands` that has the subcommand's name."""


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs, so that `exec` and `info` do not wait for the compiler's imports."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_FUNCTIONS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_FUNCTIONS:
            for name in _COMMAND_FUNCTIONS:  # click suggests the closest name among the registered commands.
                self.add_command(_import_command(name))
            return None
        return _import_command(cmd_name)


def _import_command(name: str) -> click.Command:
    command: click.Command = getattr(import_module(f".commands.{name}", __name__), _COMMAND_FUNCTIONS[name])
    return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="neonlite")
def main() -> None:
    """Check, run, time and verify .tflite models on code generated for this CPU.

    The exit status is 0 for success, 1 if a requested check fails, and 2 for invalid input.
    """
