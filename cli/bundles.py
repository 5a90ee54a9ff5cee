"""Opens MediaPipe's .task bundles, which are zip archives of models and of nested bundles."""

from __future__ import annotations

import atexit
import io
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..delegate.model_header import HEADER_BYTES, has_model_header

_MAX_NESTING_DEPTH = 3


def split_bundle_path(path: Path) -> tuple[Path, str]:
    """Split a `path` such as `hands.task:hand_detector.tflite` into a file and a member name, which may be empty."""
    bundle_name, _, member_name = path.name.rpartition(":")
    if bundle_name and not path.exists():
        return path.with_name(bundle_name), member_name
    return path, ""


def extract_models(path: Path) -> list[Path]:
    """Extract the models of the bundle `path` to a temporary directory, and return their paths.

    If `path` is not a bundle, it is the only result.
    """
    path, requested_name = split_bundle_path(path)
    with path.open("rb") as file:
        if has_model_header(file.read(HEADER_BYTES)) or not zipfile.is_zipfile(file):
            return [path]
        try:
            models = list(_iter_models(zipfile.ZipFile(file), _MAX_NESTING_DEPTH))
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{path} is a damaged archive: {error}") from None
    selected_models = [(name, contents) for name, contents in models if requested_name in ("", name)]
    if not selected_models:
        message = f"{path} holds no TensorFlow Lite model"
        if requested_name:
            message += f" named {requested_name}; it has {', '.join(name for name, _ in models) or 'none'}"
        raise ValueError(message)
    model_paths = []
    for name, contents in selected_models:
        model_path = create_temporary_path(name)
        model_path.write_bytes(contents)
        model_paths.append(model_path)
    return model_paths


def create_temporary_path(name: str) -> Path:
    """Return the path of a file `name` in a new directory, which is removed when the process exits."""
    directory = tempfile.TemporaryDirectory(prefix="neonlite-")
    atexit.register(directory.cleanup)
    return Path(directory.name, name)


def _iter_models(archive: zipfile.ZipFile, max_depth: int) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and the contents of each model in `archive`, and in up to `max_depth` nested archives."""
    for member in archive.infolist():
        contents = archive.read(member)
        if has_model_header(contents):
            yield PurePosixPath(member.filename).name.lstrip(".") or "model", contents
        elif max_depth and zipfile.is_zipfile(io.BytesIO(contents)):
            yield from _iter_models(zipfile.ZipFile(io.BytesIO(contents)), max_depth - 1)
