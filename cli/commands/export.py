"""`neonlite export`: cross-compiles a model to a shared library and a C header."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from ...delegate import options as delegate_options
from ...delegate.partitioning.partition_spec import InputSignature
from ...delegate.report import escape_unprintable
from ...delegate.tuning import format_target
from ...graph.tensor import Shape
from ...media.pixel_formats import COLOUR_SPACES
from ...media.pixels import Fit
from ...runtime.progress import enable_progress
from ..command import (
    INPUT_FILE,
    OUTPUT_FILE,
    OptionValues,
    add_input_flags,
    create_command,
    parse_shape,
    print_json,
    require_safe_outputs,
)
from ..inputs import PreprocessingFlags, generate_random_inputs, read_samples
from ..litertlm_bundles import reject_litertlm
from ..model import Model, get_local_options

if TYPE_CHECKING:
    from ...export.variants import ExampleInputs

_PYTHON_ONLY_OPTIONS = (
    "number-of-threads",
    "wait-for-compile",
    "serialize-to-dot",
    "debug-data",
    "enable-internal-profiling",
    "internal-profiling-detail",
)


@create_command("export", excluded_options=("target", *_PYTHON_ONLY_OPTIONS))
@click.argument("path", metavar="MODEL", type=INPUT_FILE)
@click.argument("files", metavar="[INPUT...]", nargs=-1, type=INPUT_FILE)
@click.option(
    "--output", "-o", type=OUTPUT_FILE, required=True, help="Path of the library. Its header is written beside it."
)
@click.option("--target", "targets", multiple=True, help="Board or CPU, such as pi5 or pi4-32. It may be repeated.")
@click.option("--name", help="NAME in function names such as neonlite_NAME_run. Default: the library's file name.")
@add_input_flags
@click.option(
    "--frame",
    "frames",
    multiple=True,
    metavar="FORMAT:WxH[:STRIDE[:PLANE_HEIGHT]]",
    help="Camera frame format to compile the preprocessing for. It may be repeated.",
)
@click.option(
    "--fit", type=click.Choice(get_args(Fit)), help="How a frame is resized to the input. Default: as in `run`."
)
@click.option(
    "--colour-space",
    type=click.Choice(list(COLOUR_SPACES)),
    help="Colour space of YUV frames. Default: jpeg for YUV420, else bt601.",
)
@click.option(
    "--channel-order",
    type=click.Choice(["RGB", "BGR"]),
    help="Channel order of the model's input. Default: BGR for a YOLOX, else RGB.",
)
@click.option("--mean", metavar="M[,M,M]", help="A frame's pixels from 0 to 255 become (pixel - mean) / std.")
@click.option(
    "--std", metavar="S[,S,S]", help="See --mean. Default for both: the model's metadata, else 127.5 or an 8-bit range."
)
def export(
    path: Path,
    files: Sequence[Path],
    output: Path,
    targets: Sequence[str],
    name: str | None,
    signature: str | None,
    shapes: Sequence[str],
    frames: Sequence[str],
    as_json: bool,
    options: OptionValues,
    **frame_flags: Any,
) -> int:
    """Write a model as one shared library and its C header, which run on a board without Python.

    The library has code for the file's shapes, for its dynamic axes, and for the shapes of any --shape or INPUT.
    """
    # These imports load the compiler and the converter, which `neonlite --help` does not need.
    from ...export.interface import VERSION, render_header
    from ...export.library import ExportRequest, write_library
    from ..export_frames import parse_frame, plan_frames

    stem = re.sub(r"\.so(\.\d+)*$", "", output.name)
    if name is None:
        name = re.sub(r"[^A-Za-z0-9]+", "_", stem.removeprefix("lib")).strip("_") or "model"
    if not re.fullmatch(r"\w{1,64}", name, re.ASCII):
        raise ValueError(f"'{name}' cannot be part of a C name; --name must be 1 to 64 letters, digits or underscores")
    prefix = f"neonlite_{name}"
    header_path = output.with_name(f"{stem}.h")
    reject_litertlm(path, "export")
    model = Model(path, signature)
    _require_replaceable(output, b"\x7fELF", "a library")
    _require_replaceable(header_path, render_header("").encode()[:64], "a header from NeonLite")
    require_safe_outputs([header_path], [model.path])
    target_options = _parse_target_options(model, options, targets)
    examples = _collect_examples(model, get_local_options(model, {**options, "tuning": None}), shapes, files)
    frame_specs = [parse_frame(model, text, frame_flags) for text in frames]
    request = ExportRequest(model.path, output, prefix, target_options, examples, partial(plan_frames, frame_specs))
    with enable_progress():
        summary = write_library(request)
    header_path.write_text(render_header(prefix), "utf-8")

    target_names = [parsed.settings.target.name for parsed in target_options]
    size_bytes = output.stat().st_size
    if as_json:
        print_json(
            {
                "library": str(output),
                "header": str(header_path),
                "bytes": size_bytes,
                "prefix": prefix,
                "frames": [frame.description for frame in frame_specs],
                "interface_version": VERSION,
                "targets": target_names,
                "nodes": summary.node_count,
                "delegated": summary.delegated_count,
                "problems": summary.host_required_reasons,
            }
        )
        return 0
    lines = [
        f"Wrote {output} ({size_bytes / 1e6:.1f} MB) and {header_path}, for {', '.join(target_names)}.",
        f"As a delegate it takes {summary.delegated_count} of {summary.node_count} nodes.",
        *(f"Frame {index} is {frame.description}." for index, frame in enumerate(frame_specs)),
    ]
    for signature_name, reason in summary.host_required_reasons.items():
        subject = f"Signature '{signature_name}'" if len(summary.host_required_reasons) > 1 else "It"
        outcome = f"cannot run standalone: {reason}" if reason else f"runs standalone, through {prefix}_run"
        lines.append(f"{subject} {outcome}.")
    for line in lines:
        click.echo(escape_unprintable(line))
    return 0


def _require_replaceable(path: Path, signature: bytes, kind: str) -> None:
    """Raise `ValueError` unless `path` is new, empty, or starts with `signature`. Users may have their own model.h."""
    if not path.parent.is_dir():
        raise ValueError(f"the output directory {path.parent} does not exist")
    if path.exists():
        with path.open("rb") as file:
            if not path.is_file() or file.read(len(signature)) not in (signature, b""):
                raise ValueError(f"{path} exists and is not {kind}; move it, or give another --output")


def _parse_target_options(
    model: Model, options: OptionValues, targets: Sequence[str]
) -> list[delegate_options.Options]:
    """Return `options` parsed for each distinct one of `targets`. A tuning file applies only to its own target."""
    tuning = model.load_tuning(options)
    parse = partial(delegate_options.parse_options, allow_cross_compile=True)
    names: dict[str, str | None] = {}
    for name in targets or (None,):
        target = parse({**options, "target": name, "tuning": None}).settings.target
        names.setdefault(format_target(target), name)
    parsed = []
    for target_text, name in names.items():
        values = {**options, "target": name}
        # A tuning file that matches none of the targets is kept, so that parsing reports the mismatch.
        if tuning and tuning.target in names and tuning.target != target_text:
            values["tuning"] = None
        parsed.append(parse(values))
    return parsed


def _collect_examples(
    model: Model, options: OptionValues, shapes: Sequence[str], files: Sequence[Path]
) -> ExampleInputs:
    """Run `model` here on `files` and on random inputs of `shapes`. Return the input signatures of its partitions."""
    samples = read_samples(model, files, PreprocessingFlags())
    for input_shapes in _iter_shape_sets(model, shapes):
        model.shapes.update(input_shapes)
        samples.append(generate_random_inputs(model))
    examples: dict[tuple[int, tuple[int, ...]], list[InputSignature]] = defaultdict(list)
    if not samples:
        return examples
    session = model.create_delegated_session(options, is_inspected=True, takes_all_supported=True)
    for inputs in samples:
        session(inputs)
        for partition in session.partitions:
            if not partition.is_prepared or partition.subgraph.is_inlined:
                continue
            if reason := partition.fallback_status.reason:
                sample_shapes = [list(array.shape) for array in inputs.values()]
                raise ValueError(f"the model cannot be compiled for input shapes {sample_shapes}: {reason}")
            examples[partition.subgraph.index or 0, partition.spec.nodes].append(partition.get_input_signature())
    return examples


def _iter_shape_sets(model: Model, shapes: Sequence[str]) -> Iterator[dict[str, Shape]]:
    """Group the --shape values `shapes` into sets, by input name. An input that is repeated starts a new set."""
    shape_set: dict[str, Shape] = {}
    for index, text in enumerate(shapes):
        label, _, extents = text.rpartition("=")
        name = model.resolve_input_name(label or index % max(len(model.inputs), 1))
        if name in shape_set:
            yield shape_set
            shape_set = {}
        shape_set[name] = parse_shape(extents)
    if shape_set:
        yield shape_set
