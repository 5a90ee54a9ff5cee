"""Times a bundle inside LiteRT-LM, on NeonLite and on stock engines, each in a process of its own."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, NamedTuple

from .command import OptionValues, track_progress

PROMPT_LENGTHS = (20, 500)
_SPIN_SECONDS = 0.05
"""An upper bound on how long an idle engine's threads keep spinning."""


class EngineVariant(NamedTuple):
    """One way to run a bundle. `options` is None for a stock engine, and `settings` are keywords of `Engine`."""

    options: OptionValues | None
    settings: Mapping[str, object]


@dataclass(frozen=True)
class PromptTimes:
    """The median times for one prompt, and for each token after it. The field names are JSON keys."""

    prompt_tokens: int
    prompt_ms: float
    token_ms: float


@dataclass(frozen=True)
class EngineStats:
    """The results of one variant. A first load has empty caches. The field names are JSON keys."""

    prompts: list[PromptTimes]
    first_load_seconds: float
    first_peak_mb: float
    load_seconds: float
    first_token_seconds: float
    """From the start of a later load to the first token after a minimal prompt."""
    peak_mb: float
    delegated: int
    nodes: int


class _EngineProcess:
    """A process that has loaded the bundle `path`. It ends when `stack` is closed."""

    def __init__(self, stack: ExitStack, path: Path, threads: int, variant: EngineVariant, clock_name: str) -> None:
        script = Path(__file__).with_name("engine_bench_script.py").read_text("utf-8")
        request = json.dumps([str(path), threads, variant.settings, variant.options, clock_name])
        self._path = path
        self._log = stack.enter_context(TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        command, pipe = [sys.executable, "-c", script, request], subprocess.PIPE
        self._process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log))
        self.load = self._read_result()

    def time_round(self, prompt_length: int) -> dict[str, Any]:
        assert self._process.stdin
        time.sleep(_SPIN_SECONDS)
        self._process.stdin.write(b"%d\n" % prompt_length)
        self._process.stdin.flush()
        return self._read_result()

    def _read_result(self) -> dict[str, Any]:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(b'{"'):
                return dict(json.loads(line))
        status = self._process.wait()
        self._log.seek(0)
        last_line = self._log.read().strip().rpartition("\n")[2]
        raise RuntimeError(f"LiteRT-LM failed on {self._path}, with exit status {status}: {last_line}")


def measure_engines(
    path: Path,
    threads: int,
    variants: Sequence[EngineVariant],
    prompt_lengths: Sequence[int] = PROMPT_LENGTHS,
    round_count: int = 5,
    clock_name: str = "perf_counter",
) -> list[EngineStats]:
    """Return the results for each of `variants` on the bundle `path`. They take turns for `round_count` rounds.

    `clock_name` is the function of the module `time` that times prompts and tokens.
    """
    with ExitStack() as stack:
        first_loads, processes = [], []
        for options, settings in track_progress(variants, "loading"):
            directory = stack.enter_context(TemporaryDirectory(prefix="neonlite-"))
            options = None if options is None else {"cache-dir": directory, **options}
            variant = EngineVariant(options, {**settings, "cache_dir": directory})
            with ExitStack() as first_stack:
                first_loads.append(_EngineProcess(first_stack, path, threads, variant, clock_name).load)
            processes.append(_EngineProcess(stack, path, threads, variant, clock_name))
        results: list[list[dict[str, Any]]] = [[] for _ in processes]
        for _ in track_progress(range(round_count), "timing"):
            for length in prompt_lengths:
                for process, process_results in zip(processes, results):
                    process_results.append({"length": length, **process.time_round(length)})
    return [
        EngineStats(
            prompts=[_compute_medians(rounds, length) for length in prompt_lengths],
            first_load_seconds=first_load["load_seconds"],
            first_peak_mb=first_load["peak_mb"],
            **{**process.load, "peak_mb": rounds[-1]["peak_mb"]},
        )
        for first_load, process, rounds in zip(first_loads, processes, results)
    ]


def _compute_medians(rounds: Sequence[Mapping[str, Any]], prompt_length: int) -> PromptTimes:
    columns = zip(*(result["seconds"] for result in rounds if result["length"] == prompt_length))
    return PromptTimes(prompt_length, *(1e3 * median(column) for column in columns))


def list_measures(stats: EngineStats) -> dict[str, float]:
    """Return the figures in `stats`, by their label in a table."""
    measures = {}
    for times in stats.prompts:
        measures[f"prompt of {times.prompt_tokens}, ms"] = times.prompt_ms
        measures[f"token after {times.prompt_tokens}, ms"] = times.token_ms
    return measures | {
        "first load, s": stats.first_load_seconds,
        "first load's peak, MB": stats.first_peak_mb,
        "later load, s": stats.load_seconds,
        "later load to a token, s": stats.first_token_seconds,
        "peak, MB": stats.peak_mb,
    }
