"""Reads a model's inputs from files, with preprocessing, or generates random ones."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import click
import numpy as np
import soundfile
from PIL import Image

from ..compiler.cpu.samplers import Area
from ..graph.tensor import Array, Shape, get_limits
from ..media.audio import read_audio_windows
from ..media.image_files import MJPEG_SUFFIXES, read_frames
from ..media.pictures import picture_input, restore_image
from ..media.pixels import Fit, FrameMapping, TensorDetails, fit_region, parse_image_shape
from ..media.tensors import quantize_values
from .command import CommandFunction, print_error
from .model import Model

DEFAULT_SAMPLE_RATE = 16000
MAX_SAMPLES_PER_FILE = 16
"""Bounds the memory and time that `verify`, `tune` and `export` spend on a long recording or clip."""
_MAX_LISTED_FILES = 5
_ARRAY_SUFFIXES = (".npy", ".npz")
_EXTRA_AUDIO_SUFFIXES = (".aif", ".aifc", ".oga", ".opus", ".snd", ".sph")
"""The suffixes of supported audio files that are not the name of one of soundfile's formats."""


@dataclass(frozen=True)
class PreprocessingFlags:
    """The values of the preprocessing flags. None selects the model's own setting or the default."""

    mean: str | None = None
    std: str | None = None
    fit: Fit | None = None
    sample_rate: int | None = None
    channel_order: str | None = None


@dataclass
class Sample:
    """The inputs of one run."""

    feeds: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """A description of the source and the preprocessing of each input."""
    image: Image.Image | None = None
    mapping: FrameMapping | None = None
    frame_index: int | None = None
    """None unless the image is one of several frames in its file."""
    start: float = 0
    end: float = 0
    """The window of a recording, in seconds. Both are 0 for any other sample."""


class _InputSource(NamedTuple):
    """One array of the file `path`, with its key in an .npz. `values` is None for an image or audio file."""

    path: Path
    key: str | None = None
    values: Array | None = None


def add_preprocessing_flags(function: CommandFunction) -> CommandFunction:
    """Add the flags that `function` receives as keyword arguments for `PreprocessingFlags`."""
    sample_rate_help = f"The audio sample rate. Default: the model's, else {DEFAULT_SAMPLE_RATE}."
    decorators = [
        click.option("--mean", metavar="M[,M,M]", help="Pixels from 0 to 255 become (pixel - mean) / std."),
        click.option("--std", metavar="S[,S,S]", help="Default for both: the model's, else 127.5 or an 8-bit range."),
        click.option("--crop", "fit", flag_value="crop", default=None, help="Fit an image by cropping its centre."),
        click.option("--letterbox", "fit", flag_value="letterbox", help="Fit an image by padding. Default for a YOLO."),
        click.option("--stretch", "fit", flag_value="stretch", help="Fit an image by scaling. Default otherwise."),
        click.option("--channel-order", type=click.Choice(["RGB", "BGR"]), help="Default: BGR for a YOLOX, else RGB."),
        click.option("--sample-rate", type=click.IntRange(1), help=sample_rate_help),
    ]
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


def generate_random_inputs(model: Model, seed: int = 0) -> dict[str, Array]:
    """Return random values for each input of `model`, by name."""
    random = np.random.default_rng(seed)
    feeds = {}
    for name, details in model.inputs.items():
        dtype, shape = np.dtype(details["dtype"]), model.shapes[name]
        if dtype.kind in "fc":
            feeds[name] = np.asarray(random.uniform(-1, 1, shape), dtype)
        elif dtype.kind in "iub":
            # Unquantized wide integers are usually indices, of which 0 and 1 are the most likely to be valid.
            low, high = get_limits(dtype) if details["quantization"][0] or dtype == np.uint8 else (0, 1)
            feeds[name] = np.asarray(random.integers(int(low), int(high), shape, endpoint=True), dtype)
        else:
            raise ValueError(f"input '{name}' is text, for which random values cannot be generated")
    return model.decoder_step.fill_inputs(feeds, model.operations, seed) if model.decoder_step else feeds


def expand_input_paths(model: Model, paths: Sequence[Path]) -> list[Path]:
    """Return `paths`, with each directory replaced by the files in it that `model` can take, sorted by name."""
    files = []
    for path in paths:
        files += _list_input_files(model, path) if path.is_dir() else [path]
    return files


def _list_input_files(model: Model, directory: Path) -> list[Path]:
    """Return the arrays in `directory`, and its images or audio files, depending on the input shapes of `model`."""
    if any(map(parse_image_shape, model.shapes.values())):
        media_kind, suffixes = "image", _get_image_suffixes()
    else:
        media_kind, suffixes = "audio", _get_audio_suffixes()
    suffixes.update(_ARRAY_SUFFIXES)
    entries = {path for path in directory.iterdir() if not path.name.startswith(".")}
    files = {path for path in entries if path.is_file() and path.suffix.lower() in suffixes}
    if not files:
        raise ValueError(f"the directory {directory} has no files of a supported {media_kind} or array format")
    if skipped_names := sorted(path.name for path in entries - files):
        names = ", ".join(skipped_names[:_MAX_LISTED_FILES])
        if len(skipped_names) > _MAX_LISTED_FILES:
            names += f" and {len(skipped_names) - _MAX_LISTED_FILES} more"
        print_error(f"skipped {names} in {directory}: only files of a supported {media_kind} or array format are read")
    return sorted(files)


def group_input_files(model: Model, paths: Sequence[Path]) -> list[list[Path]]:
    """Split `paths` into consecutive groups, each of which fills all the inputs of `model`."""
    groups: list[list[Path]] = []
    missing_count = 0
    for path in paths:
        if missing_count <= 0:
            groups.append([])
            missing_count = len(model.inputs)
        groups[-1].append(path)
        missing_count -= len(_read_sources(path)) if len(model.inputs) > 1 else 1
    return groups


def read_samples(model: Model, paths: Sequence[Path], preprocessing: PreprocessingFlags) -> list[dict[str, Array]]:
    """Return the feeds of each file, window and frame in `paths`, up to `MAX_SAMPLES_PER_FILE` for each file."""
    feeds: list[dict[str, Array]] = []
    for group in group_input_files(model, expand_input_paths(model, paths)):
        samples = iter_samples(model, group, preprocessing)
        feeds += (sample.feeds for sample in islice(samples, MAX_SAMPLES_PER_FILE))
        if next(samples, None):
            names = ", ".join(map(str, group))
            print_error(f"only the first {MAX_SAMPLES_PER_FILE} windows or frames of {names} are used")
    return feeds


def iter_samples(model: Model, paths: Sequence[Path], preprocessing: PreprocessingFlags) -> Iterator[Sample]:
    """Yield the samples from `paths`, which fill the inputs of `model` in order unless an .npz names them.

    A recording gives a sample for each window, and a clip for each frame. An array or a still image is repeated.
    """
    streams: dict[str, Iterator[Sample]] = {}
    for source in chain.from_iterable(map(_read_sources, paths)):
        name = _select_input(model, source, streams)
        streams[name] = _iter_input_samples(model, name, source, preprocessing)
    samples = {name: next(stream) for name, stream in streams.items()}
    if missing_names := [name for name in model.inputs if name not in streams]:
        raise ValueError(f"no file is given for input {', '.join(map(repr, missing_names))}")
    yield _merge_samples(model, samples.values())
    streamed_names = [name for name, sample in samples.items() if sample.end or sample.frame_index is not None]
    for next_samples in zip_longest(*(streams[name] for name in streamed_names)):
        for name, sample in zip(streamed_names, next_samples):
            if sample is None:
                raise ValueError(f"the files {', '.join(map(str, paths))} differ in length: input '{name}' ends first")
            samples[name] = sample
        yield _merge_samples(model, samples.values())


def _select_input(model: Model, source: _InputSource, filled_names: Collection[str]) -> str:
    """Return the name of the input that `source` fills: its own key, or else the first not in `filled_names`."""
    unfilled_names = [name for name in model.inputs if name not in filled_names]
    if not unfilled_names:
        raise ValueError(f"{source.path} is one too many: the model has {len(model.inputs)} inputs")
    if source.key is None or (source.key.startswith("arr_") and source.key not in unfilled_names):
        return unfilled_names[0]
    name = model.resolve_input_name(source.key)
    if name in filled_names:
        raise ValueError(f"{source.path} names input '{name}', which an earlier array or file has filled")
    return name


def _merge_samples(model: Model, samples: Collection[Sample]) -> Sample:
    """Combine `samples`, which have one input each."""
    feeds = {name: values for sample in samples for name, values in sample.feeds.items()}
    notes = [note for sample in samples for note in sample.notes]
    merged = Sample({name: feeds[name] for name in model.inputs}, notes)
    for sample in samples:
        if sample.image:
            merged.image, merged.mapping = sample.image, sample.mapping
        if sample.frame_index is not None:
            merged.frame_index = sample.frame_index
        if sample.end > merged.end:
            merged.start, merged.end = sample.start, sample.end
    return merged


def _iter_input_samples(
    model: Model, name: str, source: _InputSource, preprocessing: PreprocessingFlags
) -> Iterator[Sample]:
    """Yield the samples from `source`, each of which has only the input `name`."""
    path = source.path
    details, shape, metadata = model.inputs[name], model.shapes[name], model.get_input_metadata(name)
    mean, std = parse_numbers(preprocessing.mean), parse_numbers(preprocessing.std)
    label = f"{name}: {path.name}"
    if source.values is not None:
        values, note = _convert_array(path, source.values, details, shape)
        sample = Sample({name: values}, [f"{label}, {note}"])
        if model.detector and values.shape == shape:
            sample.image = restore_image(values, details, metadata, mean, std, preprocessing.channel_order)
            sample.mapping = fit_region(Area(0, 0, *sample.image.size), *sample.image.size, "stretch")
        yield sample
    elif _is_audio_file(path, shape):
        sample_rate = preprocessing.sample_rate or metadata.sample_rate or DEFAULT_SAMPLE_RATE
        windows, note = _read_audio(path, details, shape, sample_rate)
        start = 0.0
        for values, seconds in windows:
            yield Sample({name: values}, [f"{label}, {note}"], start=start, end=start + seconds)
            start += seconds
    else:
        frames = read_frames(path)
        first_frames = list(islice(frames, 2))
        for index, image in enumerate(chain(first_frames, frames)):
            values, mapping, note = picture_input(
                image, {**details, "shape": shape}, metadata, preprocessing.fit, mean, std, preprocessing.channel_order
            )
            if len(first_frames) == 1:
                yield Sample({name: values}, [f"{label}, {note}"], image, mapping)
            else:
                yield Sample({name: values}, [f"{label}, frame {index}, {note}"], image, mapping, index)


def _get_image_suffixes() -> set[str]:
    return {*MJPEG_SUFFIXES, *(suffix for suffix, name in Image.registered_extensions().items() if name in Image.OPEN)}


def _get_audio_suffixes() -> set[str]:
    return {*_EXTRA_AUDIO_SUFFIXES, *(f".{name.lower()}" for name in soundfile.available_formats())}


def _is_audio_file(path: Path, shape: Shape) -> bool:
    """Return whether to read `path` as audio. For an unknown suffix, the input's `shape` decides."""
    suffix = path.suffix.lower()
    return suffix in _get_audio_suffixes() or (suffix not in _get_image_suffixes() and not parse_image_shape(shape))


def _read_sources(path: Path) -> list[_InputSource]:
    """Return the arrays in `path`. An image or audio file is read later, when its input is known."""
    if path.suffix.lower() not in _ARRAY_SUFFIXES:
        return [_InputSource(path)]
    sources = []
    with path.open("rb") as file:
        try:
            contents = np.load(file)
            if isinstance(contents, np.ndarray):
                sources.append(_InputSource(path, None, contents))
                while file.peek(1):  # Each `np.save` to an open file appends an array.
                    sources.append(_InputSource(path, None, np.load(file)))
            else:
                sources += [_InputSource(path, key, values) for key, values in contents.items()]
        except (ValueError, EOFError, BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} holds no plain numpy array: {error}") from None
    if not sources or not all(isinstance(source.values, np.ndarray) for source in sources):
        raise ValueError(f"{path} holds no plain numpy array: it is empty, or has members that are not .npy files")
    return sources


def _convert_array(path: Path, values: Array, details: TensorDetails, shape: Shape) -> tuple[Array, str]:
    """Convert `values` from `path` to the type of the input `details`, adding a missing batch axis.

    Return the result and a description of the conversion.
    """
    name, dtype = details["name"], np.dtype(details["dtype"])
    signature = zip(shape, details["shape_signature"])
    expected_shape = [-1 if declared == -1 else extent for extent, declared in signature] or list(shape)
    batched = values[None] if values.ndim == len(shape) - 1 else values
    matches_signature = batched.ndim == len(expected_shape) and all(
        expected in (-1, actual) for expected, actual in zip(expected_shape, batched.shape)
    )
    if batched.shape != shape and not matches_signature:
        raise ValueError(f"{path} has shape {list(values.shape)}, but input '{name}' has shape {expected_shape}")
    if values.dtype.kind == "f" and details["quantization"][0] and dtype.kind in "iu":
        return quantize_values(batched, details), "quantized"
    if np.can_cast(values.dtype, np.result_type(dtype, float), "same_kind"):
        with np.errstate(invalid="ignore", over="ignore"):
            converted = batched.astype(dtype)
        if np.array_equal(converted, batched, equal_nan=dtype.kind not in "iub"):
            return converted, "as it is"
        if dtype.kind not in "iub" and np.array_equal(np.isfinite(converted), np.isfinite(batched)):
            return converted, f"rounded to {dtype}"
    raise ValueError(f"{path} has {values.dtype} values that input '{name}' cannot hold as {dtype}")


def _read_audio(
    path: Path, details: TensorDetails, shape: Shape, sample_rate: int
) -> tuple[Iterator[tuple[Array, float]], str]:
    """Return the windows of `path` for the input `details`, each with its length in seconds, and a description.

    An input with a dynamic length takes the whole recording as one window.
    """
    window_length = math.prod(shape)
    if window_length not in shape:
        raise ValueError(
            f"input '{details['name']}' has shape {list(shape)}, so it takes features, not the samples of {path}"
        )
    dynamic_axes = [axis for axis, extent in enumerate(details["shape_signature"]) if extent == -1]
    is_single_window = window_length == 1 and bool(dynamic_axes)
    gain = 2**15 if details["dtype"] == np.int16 and not details["quantization"][0] else 1

    def pad_window(samples: Array) -> tuple[Array, float]:
        window_shape = list(shape)
        if is_single_window:
            window_shape[dynamic_axes[-1]] = len(samples)
        padded = np.pad(samples, (0, math.prod(window_shape) - len(samples)))
        return quantize_values(padded.reshape(window_shape) * gain, details), len(samples) / sample_rate

    note = f"mono at {sample_rate} Hz"
    if not is_single_window:
        note += f", in windows of {window_length} samples, the last padded"
    return map(pad_window, read_audio_windows(path, sample_rate, None if is_single_window else window_length)), note


def parse_numbers(text: str | None) -> list[float] | None:
    """Parse the comma-separated numbers in `text`, unless that is None."""
    if text is None:
        return None
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"'{text}' is not a number, or one for each channel") from None
