"""Recognizes a TensorFlow Lite model by its first bytes, so that no output file overwrites one."""

from __future__ import annotations

from pathlib import Path

HEADER_BYTES = 8


def has_model_header(contents: bytes) -> bool:
    """Return whether `contents` starts as a TensorFlow Lite model does."""
    return contents[4:HEADER_BYTES] == b"TFL3"


def require_no_model(path: Path) -> None:
    """Raise `ValueError` if `path` is a model. The contents decide, because a delegate is not told its model's path."""
    if path.is_file():  # Reading a pipe or a terminal would block.
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
        if has_model_header(header):
            raise ValueError(f"{path} is a TensorFlow Lite model, and would be overwritten")
        if header == b"LITERTLM":
            raise ValueError(f"{path} is a LiteRT-LM bundle, and would be overwritten")
