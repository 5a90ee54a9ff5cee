"""`neonlite run`: runs inference on input files, and summarizes, saves or draws the outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

from ...delegate.report import escape_unprintable
from ...graph.tensor import Array
from ...media.boxes import with_boxes
from ...media.tensors import real
from ..bundles import extract_models
from ..command import (
    EXIT_BAD_INPUT,
    INPUT_ERRORS,
    INPUT_FILE,
    OUTPUT_FILE,
    OptionValues,
    add_input_flags,
    create_command,
    print_error,
    print_json,
    require_safe_outputs,
)
from ..inputs import (
    PreprocessingFlags,
    Sample,
    add_preprocessing_flags,
    expand_input_paths,
    group_input_files,
    iter_samples,
)
from ..litertlm_bundles import reject_litertlm
from ..model import Model, Session
from ..results import OutputSummarizer, Summary, iter_result_lines, round_for_json


@create_command("run")
@click.argument("path", metavar="MODEL", type=INPUT_FILE)
@click.argument("files", metavar="INPUT...", nargs=-1, type=INPUT_FILE)
@click.option("--output", "-o", type=OUTPUT_FILE, help="Save the outputs, as the model stores them, to this .npz file.")
@click.option("--labels", type=INPUT_FILE, help="A file of class names. Default: those packed in the model, if any.")
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="The number of top scores to show.")
@click.option("--threshold", type=float, help="The minimum score of a box. Default: 0.5 for an SSD, 0.25 for a YOLO.")
@click.option("--draw", type=OUTPUT_FILE, help="Save the image with its boxes to this file, or each to this directory.")
@add_input_flags
@add_preprocessing_flags
def run(
    path: Path,
    files: Sequence[Path],
    output: Path | None,
    labels: Path | None,
    top: int,
    threshold: float | None,
    draw: Path | None,
    signature: str | None,
    shapes: Sequence[str],
    as_json: bool,
    options: OptionValues,
    **preprocessing: Any,
) -> int:
    """Run a model, or each in a .task bundle, on .npy, .npz, image or audio files, or on directories of them."""
    reject_litertlm(path, "run")
    model_paths = extract_models(path)
    if len(model_paths) > 1 and (output or draw or labels):
        raise ValueError(f"{path} holds several models, so name one, as in {path}:{model_paths[0].name}")
    results = []
    has_failed = False
    for model_path in model_paths:
        model = Model(model_path, signature, shapes)
        input_paths = expand_input_paths(model, files)
        require_safe_outputs([output, draw], input_paths)
        groups = group_input_files(model, input_paths) or [[]]
        summarizer = OutputSummarizer(model.file, labels, top)
        runner = _FileRunner(model, options, summarizer, threshold, input_paths, saves_outputs=bool(output))
        for group, drawing_path in zip(groups, _plan_drawing_paths(draw, model, groups)):
            try:
                for result in runner.iter_results(group, PreprocessingFlags(**preprocessing), drawing_path):
                    if len(model_paths) > 1:
                        result = {"model": model.path.name, **result}
                    results.append(result)
                    if not as_json:
                        for line in iter_result_lines(result):
                            click.echo(escape_unprintable(line))
            except BrokenPipeError:
                raise
            except INPUT_ERRORS as error:  # The remaining files still run.
                print_error(error)
                has_failed = True
        if labels and not has_failed and not summarizer.has_used_labels:
            print_error(
                f"{labels} is not used: no output of {model.path.name} is a list of scores, a class map or boxes"
            )
    if output and runner.saved_outputs and not has_failed:
        _save_outputs(output, runner.saved_outputs)
    if as_json and results:
        is_single_run = len(model_paths) == len(groups) == 1 and "frame" not in results[0]
        print_json(results[0] if is_single_run else {"runs": results})
    return EXIT_BAD_INPUT if has_failed else 0


@dataclass
class _FileRunner:
    """Runs one model on groups of `input_paths`, and collects the outputs if `saves_outputs`."""

    model: Model
    options: OptionValues
    summarizer: OutputSummarizer
    threshold: float | None
    input_paths: Sequence[Path]
    saves_outputs: bool
    saved_outputs: list[Mapping[str, Array]] = field(default_factory=list)
    _session: Session | None = None

    def iter_results(
        self, paths: Sequence[Path], preprocessing: PreprocessingFlags, drawing_path: Path | None
    ) -> Iterator[Summary]:
        """Yield one result for the group `paths`, or one for each frame. A model's state is reset for each group."""
        has_classes = not self.model.detector
        windows: list[Summary] = []
        weighted_sums: dict[str, Array] = {}
        for sample_index, sample in enumerate(iter_samples(self.model, paths, preprocessing)):
            if not self._session or (self.model.has_state and sample_index == 0):
                self._session = self.model.create_delegated_session(self.options)
            outputs = self._session(sample.feeds)
            if self.saves_outputs:
                self.saved_outputs.append(outputs)
            details = self._session.outputs
            summaries = self.summarizer.describe_outputs(outputs, details, has_classes)
            if sample.end:
                start, end = round_for_json(sample.start), round_for_json(sample.end)
                windows.append({"start": start, "end": end, "outputs": summaries})
                for name, values in outputs.items():
                    weighted_values = real(values, details[name]) * (sample.end - sample.start)
                    weighted_sums[name] = weighted_sums.get(name, 0) + weighted_values
            else:
                result: Summary = {"inputs": sample.notes, "outputs": summaries}
                if sample.frame_index is not None:
                    result["frame"] = sample.frame_index
                yield result | self._detect_boxes(sample, outputs, drawing_path)
        if len(windows) == 1:
            yield {"inputs": sample.notes, "outputs": summaries}
        elif windows:
            means = {name: np.asarray(total / sample.end, np.float32) for name, total in weighted_sums.items()}
            summaries = self.summarizer.describe_outputs(means, details, has_classes=True)
            yield {"inputs": sample.notes, "outputs": summaries, "windows": windows}

    def _detect_boxes(self, sample: Sample, outputs: Mapping[str, Array], drawing_path: Path | None) -> Summary:
        """Return the boxes in `outputs` if the model is a detector, and draw them to `drawing_path` if it is given."""
        detector = self.model.detector
        if not (detector and sample.image and sample.mapping):
            if drawing_path:
                raise ValueError("--draw needs an array of the input's shape; give the array's shape as --shape")
            return {}
        boxes = detector.boxes(list(outputs.values()), sample.mapping, self.threshold)
        if drawing_path:
            if sample.frame_index is not None:
                drawing_path = drawing_path.with_suffix(f".{sample.frame_index}{drawing_path.suffix}")
                require_safe_outputs([drawing_path], self.input_paths)
            with_boxes(sample.image, boxes, self.summarizer.get_labels(detector.classes)).save(drawing_path)
        return {"boxes": self.summarizer.describe_boxes(detector, boxes)}


def _plan_drawing_paths(draw: Path | None, model: Model, groups: Sequence[Sequence[Path]]) -> Sequence[Path | None]:
    """Return the image file to write for each of `groups`, and create the directory `draw` if it is one."""
    if not draw:
        return [None] * len(groups)
    if not model.detector:
        raise ValueError(f"{model.path.name} gives no boxes that can be drawn: it is not a known kind of SSD or YOLO")
    if len(groups) == 1 and draw.suffix and not draw.is_dir():
        return [draw]
    names = [group[0].name if group else "" for group in groups]
    stems = [name if names.count(name) == 1 else f"{name}.{index}" for index, name in enumerate(names)]
    paths = [draw / f"{stem}.boxes.jpg" for stem in stems]
    require_safe_outputs(paths, (path for group in groups for path in group))
    draw.mkdir(parents=True, exist_ok=True)
    return paths


def _save_outputs(path: Path, runs: Sequence[Mapping[str, Array]]) -> None:
    """Write the outputs of `runs` to the .npz file `path`. Several runs are stacked along a new first axis."""
    arrays = []
    for name in runs[0]:
        values = [outputs[name] for outputs in runs]
        if len({array.shape for array in values}) > 1:
            raise ValueError(f"output '{name}' changes its shape from run to run, so it cannot be saved as one array")
        arrays.append(np.stack(values) if len(values) > 1 else values[0])
    with path.open("wb") as file:
        np.savez(file, **dict(zip(_build_member_names(list(runs[0])), arrays)))  # type: ignore[arg-type]


def _build_member_names(tensor_names: Sequence[str]) -> list[str]:
    """Return unique .npz keys for `tensor_names` that are neither paths nor parameter names of `np.savez`."""
    names = [re.sub(r"[^\w.:#-]", "_", name) for name in tensor_names]
    used_names = [*names, "file", "allow_pickle"]
    return [name if used_names.count(name) == 1 else f"{name}#{index}" for index, name in enumerate(names)]
