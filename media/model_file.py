"""Reads the metadata and the packed label files of a .tflite file."""

from __future__ import annotations

import io
import os
import zipfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from ..delegate.host import abi
from ..delegate.host.interpreters import get_model_content
from ..delegate.model_header import has_model_header
from ..runtime.memory import view_bytes
from ..runtime.process.libc import get_address
from ..runtime.process.memory_map import MemoryMap
from .label_keys import Labels
from .labels import parse_labels
from .metadata import parse_model_metadata, read_custom_options
from .ultralytics import parse_ultralytics_metadata

_MAX_PACKED_FILE_BYTES = 2**24
_MAX_DIRECTORY_BYTES = 2**18
"""How much of a model's end is copied to find its zip directory."""
_MAX_ARCHIVE_BYTES = 2**25
"""How much of a model's end is copied to read its packed files."""


class ModelFile:
    """What a .tflite file contains besides its graph."""

    def __init__(self, source: str | os.PathLike[str] | memoryview) -> None:
        """`source` is the model's path or its bytes."""
        contents = source if isinstance(source, memoryview) else np.memmap(source, np.uint8, "r").data
        self._packed_files = _read_packed_files(contents)
        self.metadata = parse_model_metadata(contents)
        self.ultralytics = parse_ultralytics_metadata(self._packed_files)
        if self.ultralytics:
            self.metadata = replace(self.metadata, model_family=self.ultralytics.model_family)
        options = next((options for options in read_custom_options(contents) if b"num_classes" in options), None)
        self.detection_class_count = int(flexbuffers.Loads(options)["num_classes"]) if options else None
        """The class count of the model's TFLite_Detection_PostProcess node, if it has one."""

    def labels(self, classes: int | None, output: int = -1) -> Labels:
        """Return the labels of the first packed file that matches the class count `classes`, or an empty dict.

        If the metadata names label files for the output at position `output`, only those are tried.
        """
        for name in self.metadata.get_output(output).label_files or self._packed_files:
            with suppress(ValueError, KeyError):
                return parse_labels(self._packed_files[name], classes, name)
        return {}


def _read_packed_files(contents: memoryview) -> dict[str, bytes]:
    """Return the files, by name, of the zip archive that a model with metadata has appended to its `contents`."""
    if zipfile.is_zipfile(io.BytesIO(contents[-_MAX_DIRECTORY_BYTES:])):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(contents[-_MAX_ARCHIVE_BYTES:])) as archive:
            return {
                member.filename: archive.read(member)
                for member in archive.infolist()
                if member.header_offset >= 0 and member.file_size < _MAX_PACKED_FILE_BYTES
            }
    return {}


def find_model_file(interpreter: Any, context: Any) -> ModelFile | None:
    """Return the file that `interpreter` was loaded from. `context` is the host's for one of its subgraphs, or None.

    An interpreter does not keep its model's path, but the host maps the whole file, and tensor names and constants
    point into that mapping. Reading the mapping stays correct after the file is renamed, replaced or deleted.
    """
    if contents := get_model_content(interpreter):
        return ModelFile(memoryview(contents))
    if not context:
        return None
    memory_map = MemoryMap()
    for tensor in context.tensors[0 : context.tensor_count]:
        pointer = tensor.data if tensor.allocation == abi.CONSTANT else tensor.name
        region = memory_map.find_region(get_address(pointer))
        if region.inode and region.permissions.startswith("r") and not region.file_offset:
            mapped_file = view_bytes(region.start, region.stop - region.start).data
            if has_model_header(bytes(mapped_file[:8])):
                return ModelFile(mapped_file)
    return None
