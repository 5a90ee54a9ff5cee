"""Gives the commands the models in a .litertlm bundle, each of which has a path such as `qwen.litertlm:embedder`."""

from __future__ import annotations

import re
import struct
from collections import Counter
from pathlib import Path

from ..converter.litertlm_file import MAIN_MODEL_NAME, ModelSection, is_litertlm_file, read_model_sections
from .bundles import create_temporary_path, split_bundle_path
from .embedded_weights import redirect_external_buffers

_COPY_BYTES = 2**22


def is_litertlm_path(path: Path) -> bool:
    """Return whether `path` is a bundle or one of its models. A file with the suffix must be a bundle."""
    bundle_path, _ = split_bundle_path(path)
    if is_litertlm_file(bundle_path):
        return True
    if bundle_path.suffix == ".litertlm" and bundle_path.is_file():
        raise ValueError(f"{bundle_path} is {'not a LiteRT-LM bundle' if bundle_path.stat().st_size else 'empty'}")
    return False


def is_whole_bundle(path: Path) -> bool:
    """Return whether `path` is a bundle, and names none of its models."""
    return is_litertlm_path(path) and not split_bundle_path(path)[1]


def is_engine_bundle(path: Path) -> bool:
    """Return whether `path` is a whole bundle with a decoder, which `litert_lm.Engine` loads."""
    return is_whole_bundle(path) and get_model_role(path) == MAIN_MODEL_NAME


def reject_litertlm(path: Path, command_name: str) -> None:
    """Raise `ValueError` if `path` is a bundle or one of its models, which the command does not take."""
    if is_litertlm_path(path):
        raise ValueError(
            f"{path} is a LiteRT-LM bundle, which {command_name} does not take; check, bench, verify, profile and "
            f"compile do, and `neonlite exec -- litert-lm run {split_bundle_path(path)[0]}` runs it"
        )


def list_model_paths(path: Path) -> list[Path]:
    """Return the path of each model in the bundle `path`, or just `path` if it names one model."""
    if not is_whole_bundle(path):
        return [path]
    return [path.with_name(f"{path.name}:{name}") for name in _read_sections(path)]


def get_model_role(path: Path) -> str:
    """Return the name of the model that `path` selects in its bundle. The default is the decoder, or the largest."""
    bundle_path, name = split_bundle_path(path)
    sections = _read_sections(bundle_path)
    if not name:
        sizes = {role: section.stop - section.start for role, section in sections.items()}
        return MAIN_MODEL_NAME if MAIN_MODEL_NAME in sizes else max(sizes, key=sizes.__getitem__)
    if name not in sections:
        raise ValueError(f"{bundle_path} holds no model named {name}; it has {', '.join(sections)}")
    return name


def extract_model(path: Path) -> Path:
    """Copy the model that `path` selects to a temporary file, with any external weights, and return its path."""
    bundle_path, name = split_bundle_path(path)[0], get_model_role(path)
    section = _read_sections(bundle_path)[name]
    model_path = create_temporary_path(f"{bundle_path.name}:{name}")
    with bundle_path.open("rb") as source, model_path.open("wb") as destination:
        copied_range = range(section.start, section.stop)
        if section.weights:
            source.seek(section.start)
            try:
                destination.write(redirect_external_buffers(source.read(len(copied_range)), len(section.weights)))
            except (ValueError, TypeError, IndexError, struct.error) as error:
                raise ValueError(f"{path} has a damaged model with external weights: {error}") from None
            copied_range = section.weights
        source.seek(copied_range.start)
        for offset in copied_range[::_COPY_BYTES]:
            destination.write(source.read(min(_COPY_BYTES, copied_range.stop - offset)))
    return model_path


def _read_sections(bundle_path: Path) -> dict[str, ModelSection]:
    """Return the models of the bundle, by names that are distinct and safe in a path."""
    sections = {}
    name_counts = Counter[str]()
    for section in read_model_sections(bundle_path):
        name = re.sub(r"\W", "_", section.name[:64], flags=re.ASCII) or "model"
        name_counts[name] += 1
        sections[name if name_counts[name] == 1 else f"{name}-{name_counts[name]}"] = section
    if not sections:
        raise ValueError(f"{bundle_path} holds no TensorFlow Lite model")
    return sections
