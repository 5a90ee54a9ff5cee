"""Code that the commands share: the delegate's options as flags, one-line errors, and output as text or JSON."""

from __future__ import annotations

import functools
import json
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from tabulate import tabulate
from tqdm import tqdm

from ..delegate.abbreviations import abbreviate_quoted_names, build_name_patterns
from ..delegate.model_header import require_no_model
from ..delegate.options import OPTIONS, parse_flag
from ..delegate.report import escape_unprintable
from ..graph.tensor import Shape
from .bundles import split_bundle_path

EXIT_CHECK_FAILED, EXIT_BAD_INPUT = 1, 2
MAX_CELL_WIDTH = 120
INPUT_ERRORS = (OSError, RuntimeError, ValueError)
INPUT_FILE = click.Path(path_type=Path, readable=False)
OUTPUT_FILE = click.Path(path_type=Path, readable=False)
"""The parameter types for a file to read and a file to write. No command runs if a file is passed as both."""

CommandFunction = TypeVar("CommandFunction", bound=Callable[..., Any])
Item = TypeVar("Item")
OptionValues = Mapping[str, object]
"""The delegate's options before they are parsed, by key."""

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _RepeatedWarningFilter(logging.Filter):
    """Drops a warning that has already been logged, since one command loads its model many times."""

    def __init__(self) -> None:
        super().__init__()
        self._messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        message = record.getMessage()
        is_new = message not in self._messages
        self._messages.add(message)
        return is_new


def create_command(
    name: str, is_quiet: bool = True, excluded_options: Collection[str] = (), **click_settings: Any
) -> Callable[[Callable[..., int]], click.Command]:
    """Return a decorator that creates the command `name`, with a flag for each option not in `excluded_options`.

    The decorated function receives those options as `options`, and returns the exit status. If `is_quiet`, the host's
    own log is discarded unless `--logging-severity` is given.
    """
    keys = [key for key in OPTIONS if key not in excluded_options]

    def wrap_function(function: Callable[..., int]) -> click.Command:
        @functools.wraps(function)
        def run_command(option: Sequence[str], **arguments: Any) -> None:
            flag_values = {key: arguments.pop(key.replace("-", "_")) for key in keys}
            options = {key: value for key, value in flag_values.items() if value is not None}
            for assignment in option:
                key, _, value = assignment.partition("=")
                options[key.replace("_", "-").lower()] = value
            if is_quiet and "logging-severity" not in options:
                _suppress_host_log()
            log, repeat_filter = logging.getLogger("neonlite"), _RepeatedWarningFilter()
            log.addFilter(repeat_filter)
            try:
                for key in options:
                    if key in excluded_options:
                        raise ValueError(f"{name} does not take the option '{key}'")
                _require_safe_parameters(options)
                sys.exit(function(options=options, **arguments))
            except BrokenPipeError:
                raise
            except INPUT_ERRORS as error:
                print_error(error)
                sys.exit(EXIT_BAD_INPUT)
            finally:
                log.removeFilter(repeat_filter)

        command: click.Command = click.command(name, **click_settings)(json_flag(run_command))
        command.params += map(_create_option_flag, keys)
        command.params.append(
            click.Option(["--option"], multiple=True, metavar="KEY=VALUE", help="Set any option by its key.")
        )
        return command

    return wrap_function


def _create_option_flag(key: str) -> click.Option:
    option = OPTIONS[key]
    declaration = f"--{key}"
    default_text = option.default_text
    if option.parse is parse_flag:
        declaration += f"/--no-{key}"
        default_text = default_text or ("on" if option.default else "off")
    help_text = f"{option.description} Default: {default_text}." if default_text else option.description
    return click.Option([declaration], default=None, help=help_text.replace("`", ""))


def add_input_flags(function: CommandFunction) -> CommandFunction:
    """Add `--shape` and `--signature`, which `function` receives as the `shapes` and `signature` of a `Model`."""
    add_shape_flag = click.option(
        "--shape",
        "shapes",
        multiple=True,
        metavar="[INPUT=]1,224,224,3",
        help="Resize an input. Shapes without a name apply to the inputs in order.",
    )
    add_signature_flag = click.option("--signature", help="The signature to run, instead of the main graph.")
    return add_shape_flag(add_signature_flag(function))


def _suppress_host_log() -> None:
    """Discard what the host writes directly to file descriptor 2. Its errors are also raised as exceptions."""
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def print_error(error: object) -> None:
    """Print `error` as one line on standard error, above any progress bar."""
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    tqdm.write(f"neonlite: {escape_unprintable(' '.join(text.split()))}", sys.stderr)


def track_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Iterate over `items` with a progress bar, if standard error is a terminal."""
    return tqdm(items, description, total, leave=False, disable=None)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_heading(text: str, is_first: bool) -> None:
    """Print `text` above the results for one of several models."""
    if not is_first:
        click.echo()
    click.echo(f"{escape_unprintable(text)}:")


def print_table(
    rows: Iterable[Mapping[str, object]], name_column: str | None = None, max_widths: Mapping[str, int] | None = None
) -> None:
    """Print `rows`, with the tensor names in `name_column` as short patterns. Text is never parsed as a number.

    `max_widths` has the width at which a column's text is wrapped, if that is not `MAX_CELL_WIDTH`.
    """
    if name_column:
        rows = list(rows)
        patterns = build_name_patterns(str(row[name_column]) for row in rows)
        rows = [{**row, name_column: patterns[str(row[name_column])]} for row in rows]
    widths = max_widths or {}
    cells = [{key: _format_cell(value, widths.get(key, MAX_CELL_WIDTH)) for key, value in row.items()} for row in rows]
    click.echo(tabulate(cells, "keys", disable_numparse=True))


def _format_cell(value: object, max_width: int) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if value is None:
        return ""
    return textwrap.fill(escape_unprintable(abbreviate_quoted_names(str(value))), max_width)


def parse_shape(text: str) -> Shape:
    """Parse `text`, whose extents are separated by commas or by `x`."""
    extents = text.strip("[]() ").replace("x", ",").split(",")
    if not all(extent.strip().isdecimal() and 0 < int(extent) < 2**31 for extent in extents):
        raise ValueError(f"'{text}' is not a shape such as 1,224,224,3")
    return tuple(map(int, extents))


def get_path_option(options: OptionValues, key: str) -> Path | None:
    """Return the absolute path that `options` has for `key`, if any."""
    path: Path | None = OPTIONS[key].parse(str(options.get(key) or ""))
    return path


def require_safe_outputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path]) -> None:
    """Raise `ValueError` if a path in `outputs` is a model, or the same file as one of `inputs`, following links."""
    input_files = [path for path in inputs if os.path.isfile(path)]
    for path in filter(None, outputs):
        if path.is_file() and any(map(path.samefile, input_files)):
            raise ValueError(f"{path} is an input, and would be overwritten")
        require_no_model(path)


def _require_safe_parameters(options: OptionValues) -> None:
    """Apply `require_safe_outputs` to the files in `options` and in the parameters of the running command."""
    outputs = [*_get_path_parameters(OUTPUT_FILE), get_path_option(options, "serialize-to-dot")]
    inputs = [split_bundle_path(path)[0] for path in _get_path_parameters(INPUT_FILE)]
    if tuning_path := get_path_option(options, "tuning"):
        inputs.append(tuning_path)
    require_safe_outputs(outputs, inputs)


def _get_path_parameters(parameter_type: click.Path) -> list[Path]:
    """Return the paths that were passed to the running command's parameters of `parameter_type`."""
    context = click.get_current_context()
    paths: list[Path | None] = []
    for parameter in context.command.params:
        if parameter.type is parameter_type:
            value = context.params[str(parameter.name)]
            paths += value if isinstance(value, tuple) else [value]
    return [path for path in paths if path]
