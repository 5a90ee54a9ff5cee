"""Per-layer profiling and tensor dumps. An instrumented partition enters Python at each invoke."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...graph.tensor import Array, Shape
from ...runtime.executable import Executable
from ...runtime.profiler import profile_run
from ...runtime.program import LayerLabel


@dataclass
class LayerProfiler:
    """Accumulates each layer's time over many runs."""

    run_count: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The total time, by layer name."""
    labels: dict[str, LayerLabel] = field(default_factory=dict)
    """The label of the slowest layer that has each name."""
    execution_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The number of times that a layer has run, by its name and its method."""
    shape_signatures: set[tuple[Shape, ...]] = field(default_factory=set)
    """The shapes of the inputs and outputs in each run."""
    print_detail: int | None = None
    """The value of the option `internal-profiling-detail`, or None if `print_once` has nothing to print."""

    def run(self, executable: Executable) -> None:
        """Run `executable` once, and add its layers' times to the totals."""
        timings = iter(profile_run(executable))
        seconds_by_label = defaultdict[LayerLabel, float](float)
        execution_counts = Counter[tuple[str, str]]()
        for label in executable.compiled.program.labels:
            steps = [next(timings) for _ in label.kernels]
            seconds = sum(step.seconds for step in steps)
            # A layer that runs in bands has a label for each band.
            key = (label.layer, label.method)
            execution_counts[key] = max(execution_counts[key], steps[0].execution_count)
            self.seconds[label.layer] += seconds
            seconds_by_label[label._replace(kernels=(), absorbed=tuple(label.absorbed))] += seconds
        for label in sorted(seconds_by_label, key=seconds_by_label.__getitem__):
            self.labels[label.layer] = label
        self.execution_counts += execution_counts
        self.shape_signatures.add(tuple(executable.shapes))
        self.run_count += 1

    def reset(self) -> None:
        """Discard the measurements of all the runs so far."""
        self.run_count = 0
        for measurements in (self.seconds, self.execution_counts, self.shape_signatures):
            measurements.clear()

    def print_once(self) -> None:
        """Print the profile as one line of JSON, unless it is empty or has been printed already."""
        if self.print_detail is None or not self.run_count:
            return
        layers = [self._describe_layer(self.labels[name], self.print_detail) for name in self.seconds]
        print(json.dumps({"NeonLite": {"invokes": self.run_count, "layers": layers}}), flush=True)
        self.print_detail = None

    def _describe_layer(self, label: LayerLabel, detail: int) -> dict[str, object]:
        description: dict[str, object] = {"name": label.layer}
        if detail != 2:
            description["mean_us"] = self.seconds[label.layer] / self.run_count * 1e6
        if detail != 0:
            description.update(method=label.method, inputs=label.inputs, output=label.output)
        return description


def print_tensors(names: Sequence[str], arrays: Sequence[Array]) -> None:
    """Print each of `arrays` as a line of JSON, with the keys that Arm NN's debug layers use."""
    for name, values in zip(names, arrays):
        if values.dtype.kind == "c":
            values = abs(values)
        extremes = {"min": values.min().item(), "max": values.max().item()} if values.size else {}
        print(json.dumps({"layerName": name, "shape": values.shape, **extremes, "data": values.tolist()}), flush=True)
