"""Loads and times a model with a series of tunings, within a time limit."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...compiler.settings import Settings
from ...delegate.execution.instrumentation import LayerProfiler
from ...delegate.tuning import Tuning
from ...graph.graph import Graph
from ...graph.tensor import Array
from ..command import OptionValues
from ..model import Feeds, Model, Session

ROUND_COUNT = 9
"""The number of bursts of each session in a comparison."""
Outputs = list[dict[str, Array]]
"""The outputs by name, for each sample."""


class TrialRunner:
    """Runs trials of `model` on `samples` for up to `limit_seconds`.

    `directory` holds the tuning files and the cache. `report_progress` is called with the elapsed seconds.
    """

    def __init__(
        self,
        model: Model,
        samples: Sequence[Feeds],
        options: OptionValues,
        settings: Settings,
        directory: Path,
        limit_seconds: float,
        report_progress: Callable[[float], object],
    ) -> None:
        self._model = model
        self._samples = samples
        self._options = {**options, "cache-dir": directory, "wait-for-compile": None, "number-of-threads": None}
        self._settings = settings
        self._tuning_path = directory / "tuning.json"
        self.limit_seconds = limit_seconds
        self._report_progress = report_progress
        self._start_time = time.monotonic()
        self._burst_seconds = min(limit_seconds / 1500, 0.1)
        self._last_load_seconds = 0.0
        self._max_invoke_seconds = 0.0
        self.has_timed_out = False
        """Whether a trial has been skipped for lack of time."""

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def has_time(self, time_fraction: float) -> bool:
        """Return whether a trial and the comparisons that follow it would end within `time_fraction` of the limit."""
        self._report_progress(self.elapsed_seconds)
        comparison_seconds = 2 * ROUND_COUNT * (self._burst_seconds + 2 * self._max_invoke_seconds)
        end_seconds = self.elapsed_seconds + 2 * (self._last_load_seconds + comparison_seconds)
        is_in_time = end_seconds < time_fraction * self.limit_seconds
        self.has_timed_out |= not is_in_time
        return is_in_time

    def load_with_tuning(self, tuning: Tuning, profiler: LayerProfiler | None = None) -> tuple[Session, Outputs]:
        """Load the model with `tuning` through a file, as an application would. Return the session and its outputs."""
        start_time = time.monotonic()
        tuning.write(self._tuning_path)
        options = {**self._options, "tuning": self._tuning_path}
        session = self._model.create_delegated_session(options, is_inspected=True)
        for partition in session.partitions:
            partition.profiler = profiler
        outputs = [session(feeds) for feeds in self._samples]
        self._last_load_seconds = time.monotonic() - start_time
        return session, outputs

    def iter_graphs(self, session: Session, tuning: Tuning) -> Iterator[tuple[Graph, Settings]]:
        """Yield each graph of `session`, with the settings that compile it under `tuning`."""
        settings = replace(self._settings, tuned=tuning.tuned)
        for partition in session.partitions:
            for _, graph in partition.iter_graphs():
                yield graph, settings

    def time_burst(self, session: Session) -> float:
        """Invoke `session` repeatedly for a short time, and return the median seconds of an invoke."""
        durations = session.time_invokes(
            self._samples[-1], self._burst_seconds, min_count=1, pause=self._burst_seconds / 4
        )
        median_seconds = statistics.median(durations)
        self._max_invoke_seconds = max(self._max_invoke_seconds, median_seconds)
        self._report_progress(self.elapsed_seconds)
        return median_seconds

    def compare_sessions(self, first: Session, second: Session) -> list[tuple[float, float]]:
        """Return the seconds of `first` and `second` in alternating bursts, so that clock changes affect both."""
        return [(self.time_burst(first), self.time_burst(second)) for _ in range(ROUND_COUNT)]

    def is_faster(self, candidate: Session, baseline: Session) -> bool:
        """Return whether `candidate` beats `baseline` beyond noise: in all rounds but one, and by 1% in the median."""
        ratios = sorted(new / old for new, old in self.compare_sessions(candidate, baseline))
        return ratios[-2] < 1 and statistics.median(ratios) < 0.99
