"""`neonlite tune`: searches for the fastest settings of a model, and writes a tuning file."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
from tqdm import tqdm

from ...delegate.options import parse_options
from ...delegate.report import escape_unprintable
from ...delegate.tuning import Tuning, format_target
from ...runtime.process.resource_limits import count_usable_cores
from ..accuracy import compute_relative_error
from ..command import (
    INPUT_FILE,
    OUTPUT_FILE,
    OptionValues,
    add_input_flags,
    create_command,
    print_error,
    print_json,
    print_table,
    require_safe_outputs,
)
from ..inputs import PreprocessingFlags, add_preprocessing_flags, generate_random_inputs, read_samples
from ..litertlm_bundles import reject_litertlm
from ..model import Model
from ..tuner.precision import tune_precision
from ..tuner.speed import SpeedSearch
from ..tuner.trials import TrialRunner

PRECISION_TIME_FRACTION = 0.7
"""The part of the time limit for the precision search. Float16 gains far more than tile sizes do."""


@dataclass(frozen=True)
class TuningSummary:
    """The effect of a tuning. The field names are JSON keys, and `coarse_layers` counts those in 16-bit floats."""

    milliseconds: float | None
    threads: int | None
    retiled_layers: int
    coarse_layers: int
    error: float

    @classmethod
    def from_tuning(cls, tuning: Tuning, seconds: float | None, error: float = 0) -> TuningSummary:
        """Summarize `tuning`, with which an invoke takes `seconds`, or None if it was not timed."""
        milliseconds = None if seconds is None else seconds * 1e3
        tuned = tuning.tuned
        return cls(milliseconds, tuning.threads, len(tuned.methods), len(tuned.float16 + tuned.bfloat16), error)

    def to_table_row(self, label: str) -> dict[str, object]:
        return {
            "": label,
            "ms": self.milliseconds,
            "threads": self.threads,
            "layers retiled": self.retiled_layers,
            "layers in 16 bits": self.coarse_layers,
            "error": f"{self.error:.2%}",
        }


def _parse_percentage(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    fraction: float = click.FLOAT(text.strip().removesuffix("%")) / 100
    if not (text.strip().endswith("%") and 0 < fraction < 1):
        raise click.BadParameter(f"it must be a percentage, such as 1%, got '{text}'")
    return fraction


@create_command("tune")
@click.argument("path", metavar="MODEL", type=INPUT_FILE)
@click.argument("files", metavar="[INPUT]...", nargs=-1, type=INPUT_FILE)
@click.option(
    "--output", "-o", type=OUTPUT_FILE, help="The file to write. Default: MODEL.tuning.json in the current directory."
)
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=60, show_default=True, help="The search's time limit."
)
@click.option(
    "--within", callback=_parse_percentage, metavar="1%", help="Use 16-bit floats up to this relative output error."
)
@click.option("--untimed", is_flag=True, help="With --within: choose layers by their error only, as in an emulator.")
@add_input_flags
@add_preprocessing_flags
def tune(
    path: Path,
    files: Sequence[Path],
    output: Path | None,
    seconds: float,
    within: float | None,
    untimed: bool,
    signature: str | None,
    shapes: Sequence[str],
    as_json: bool,
    options: OptionValues,
    **preprocessing: Any,
) -> int:
    """Find the fastest settings for a model on this machine, and write them for the option `tuning`."""
    parsed_options = parse_options(options)
    settings = parsed_options.settings
    output = output or Path(f"{path.stem}.tuning.json")
    require_safe_outputs([output], [path, *files])
    if parsed_options.tuning:
        raise ValueError("tune does not take --tuning, because it starts from the default settings")
    if within and not files:
        raise ValueError("--within needs real inputs, since the error depends on them")
    if within and settings.has_reduced_precision:
        raise ValueError("--within replaces --reduce-fp32-to-fp16 and --enable-fast-math")
    if untimed and not within:
        raise ValueError("--untimed requires --within")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ValueError(f"{output} cannot be written")
    reject_litertlm(path, "tune")
    model = Model(path, signature, shapes)
    samples = read_samples(model, files, PreprocessingFlags(**preprocessing)) or [generate_random_inputs(model)]
    target = settings.target
    if within and not target.has_half_arithmetic:
        print_error(f"target {target.name} has no 16-bit float arithmetic, so --within changes nothing")
    thread_counts = [parsed_options.threads] if parsed_options.threads else _list_thread_counts(count_usable_cores())
    baseline = Tuning(path.name, model.checksums, format_target(target), thread_counts[0])

    progress_bar = tqdm(desc="tuning", total=seconds, bar_format="{l_bar}{bar}| {elapsed}", leave=False, disable=None)

    def report_progress(elapsed_seconds: float) -> None:
        progress_bar.update(min(elapsed_seconds, seconds) - progress_bar.n)

    with progress_bar, TemporaryDirectory() as directory:
        trials = TrialRunner(model, samples, options, settings, Path(directory), seconds, report_progress)
        before, after, tuning = search_tunings(trials, baseline, thread_counts, within, untimed)
    tuning.write(output)
    if trials.has_timed_out:
        print_error(f"the search reached its limit of --seconds={seconds:g}; a higher limit may find a faster tuning")
    if as_json:
        print_json({"output": str(output), "target": target.name, "before": asdict(before), "after": asdict(after)})
    else:
        print_table([before.to_table_row("before"), after.to_table_row("after")])
        click.echo(escape_unprintable(f"Wrote {output}. Pass it as the option `tuning`."))
    return 0


def search_tunings(
    trials: TrialRunner, baseline: Tuning, thread_counts: Sequence[int], error_bound: float | None, untimed: bool
) -> tuple[TuningSummary, TuningSummary, Tuning]:
    """Search for a faster tuning than `baseline`. Return a summary of each of the two, and the best tuning.

    With an `error_bound`, layers may use 16-bit floats. If `untimed`, that is the only search.
    """
    baseline_session, exact_outputs = trials.load_with_tuning(baseline)
    if not baseline_session.partitions:
        raise ValueError("NeonLite runs no node of this model; `neonlite check` says why")
    if error_bound and baseline_session.uses_float16:
        raise ValueError(
            "--within cannot bound the error, because this model's metadata or tensor types select float16 for all "
            "layers; give --no-reduce-fp32-to-fp16 here and wherever the tuning is used"
        )
    if not untimed:
        trials.time_burst(baseline_session)  # `trials` estimates the duration of a comparison from this.
    tuning, session, outputs = baseline, baseline_session, exact_outputs
    if error_bound:
        time_fraction = 1 if untimed else PRECISION_TIME_FRACTION
        tuning = tune_precision(trials, baseline, baseline_session, exact_outputs, error_bound, time_fraction)
        session, outputs = trials.load_with_tuning(tuning)
        if tuning != baseline and not untimed and not trials.is_faster(session, baseline_session):
            print_error("16-bit floats are no faster on this machine, so they are not used")
            tuning, session, outputs = baseline, baseline_session, exact_outputs
    error = compute_relative_error(outputs, exact_outputs)
    if untimed:
        tuning = replace(tuning, threads=None)
        before = TuningSummary.from_tuning(replace(baseline, threads=None), None)
        return before, TuningSummary.from_tuning(tuning, None, error), tuning
    search = SpeedSearch(trials, tuning, session, outputs)
    search.run(thread_counts)
    rounds = trials.compare_sessions(baseline_session, search.session)
    baseline_seconds = statistics.median(old for old, _ in rounds)
    time_ratio = statistics.median(new / old for old, new in rounds)
    before = TuningSummary.from_tuning(baseline, baseline_seconds)
    if search.tuning == baseline or time_ratio >= 1:
        return before, before, baseline
    return before, TuningSummary.from_tuning(search.tuning, baseline_seconds * time_ratio, error), search.tuning


def _list_thread_counts(core_count: int) -> list[int]:
    """Return the thread counts to try on `core_count` cores, in decreasing order."""
    return sorted({core_count, core_count - 1, core_count // 2, 1} - {0}, reverse=True)
