"""Finds the thread count, the band size and the methods that are fastest on this machine."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from ...compiler.cpu.pipeline import optimize_and_schedule
from ...delegate.execution.instrumentation import LayerProfiler
from ...delegate.tuning import Tuning
from ..model import Session
from .trials import ROUND_COUNT, Outputs, TrialRunner

BAND_SCALES = (0.5, 2.0, 0.25, 4.0, 16.0)
MAX_METHODS = 12
"""The number of alternative methods that are tried for each layer."""
MAX_LAYER_TIME_RATIO = 0.97
"""A method replaces the default only below this ratio of their times. Smaller differences in one layer are noise."""


def are_bit_identical(first: Outputs, second: Outputs) -> bool:
    def serialize(outputs: Outputs) -> list[object]:
        arrays = (array for sample in outputs for array in sample.values())
        return [(array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()) for array in arrays]

    return serialize(first) == serialize(second)


class SpeedSearch:
    """Holds the fastest `tuning` so far and its `session`. Any tuning that changes a bit of `outputs` is rejected."""

    def __init__(self, trials: TrialRunner, tuning: Tuning, session: Session, outputs: Outputs) -> None:
        self._trials = trials
        self.tuning = tuning
        self.session = session
        self._outputs = outputs

    def run(self, thread_counts: Sequence[int]) -> None:
        """Try `thread_counts`, then band sizes for up to half of the remaining time, and then each layer's methods."""
        trials = self._trials
        for thread_count in thread_counts:
            if thread_count != self.tuning.threads and trials.has_time(1):
                self._try_tuning(replace(self.tuning, threads=thread_count))
        self._try_band_scales(time_fraction=(1 + trials.elapsed_seconds / trials.limit_seconds) / 2)
        if trials.has_time(1) and (methods := self._find_faster_methods()):
            self._try_tuning(self._apply_methods(methods))

    def _try_tuning(self, tuning: Tuning) -> None:
        """Make `tuning` the current one if it is faster and gives the same outputs."""
        session, outputs = self._trials.load_with_tuning(tuning)
        if are_bit_identical(outputs, self._outputs) and self._trials.is_faster(session, self.session):
            self.tuning, self.session = tuning, session

    def _try_band_scales(self, time_fraction: float) -> None:
        """Try each of `BAND_SCALES` that changes the cascades, until `time_fraction` of the limit has elapsed."""
        tried_cascades = [self._describe_cascades(self.tuning)]
        for scale in BAND_SCALES:
            if self._trials.has_time(time_fraction):
                tuning = replace(self.tuning, tuned=self.tuning.tuned._replace(band_scale=scale))
                cascades = self._describe_cascades(tuning)
                if cascades not in tried_cascades:
                    tried_cascades.append(cascades)
                    self._try_tuning(tuning)

    def _describe_cascades(self, tuning: Tuning) -> list[object]:
        """Return the band height and the group names of each cascade that `tuning` results in."""
        return [
            (str(cascade.band_rows), [group.name for group in cascade.groups])
            for graph, settings in self._trials.iter_graphs(self.session, tuning)
            for cascade in optimize_and_schedule(graph, settings).cascades
        ]

    def _apply_methods(self, methods: dict[str, str]) -> Tuning:
        """Return the current tuning with `methods`, which are by layer name."""
        return replace(self.tuning, tuned=self.tuning.tuned._replace(methods=tuple(methods.items())))

    def _find_faster_methods(self) -> dict[str, str]:
        """Return the fastest method of each layer that has a faster one than its default, by layer name.

        Each load tries the next alternative of all layers at once.
        """
        alternatives = {
            name: methods[:MAX_METHODS]
            for graph, settings in self._trials.iter_graphs(self.session, self.tuning)
            for name, methods in optimize_and_schedule(graph, settings).list_alternatives().items()
        }
        best_methods: dict[str, str] = {}
        best_ratios = defaultdict[str, float](lambda: MAX_LAYER_TIME_RATIO)
        baseline_profiler = LayerProfiler()
        baseline, _ = self._trials.load_with_tuning(self.tuning, baseline_profiler)
        for rank in count():
            methods = {name: candidates[rank] for name, candidates in alternatives.items() if rank < len(candidates)}
            if not methods or not self._trials.has_time(1):
                break
            profiler = LayerProfiler()
            session, outputs = self._trials.load_with_tuning(self._apply_methods(methods), profiler)
            if not are_bit_identical(outputs, self._outputs):
                continue
            rounds = [
                (self._time_layers(session, profiler), self._time_layers(baseline, baseline_profiler))
                for _ in range(ROUND_COUNT)
            ]
            for name in methods.keys() & baseline_profiler.seconds.keys() & profiler.seconds.keys():
                ratios = sorted(new[name] / old[name] for new, old in rounds)
                median_ratio = statistics.median(ratios)
                if ratios[-3] < 1 and median_ratio < best_ratios[name]:
                    best_ratios[name] = median_ratio
                    best_methods[name] = methods[name]
        return best_methods

    def _time_layers(self, session: Session, profiler: LayerProfiler) -> dict[str, float]:
        """Return the mean seconds of each layer of `session` in one burst."""
        profiler.reset()
        self._trials.time_burst(session)
        return {name: seconds / profiler.run_count for name, seconds in profiler.seconds.items()}
