"""Parses the descriptions of inputs and outputs in a model's TFLITE_METADATA buffer."""

from __future__ import annotations

import struct
from dataclasses import dataclass, replace
from typing import Any

from flatbuffers import number_types

from ..converter.flatbuffer_table import FlatBufferTable

_METADATA_NAME = b"TFLITE_METADATA"
# Union members and file types of the metadata schema.
_NORMALIZATION_OPTIONS = 1
_AUDIO_PROPERTIES = 4
_LABEL_FILE_TYPES = (2, 3)


@dataclass(frozen=True)
class TensorMetadata:
    """What a model declares about one input or output."""

    name: str = ""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    sample_rate: int = 0
    label_files: tuple[str, ...] = ()
    model_family: str = ""
    """For an image input, the key of its model's training convention in `preprocessing.CONVENTIONS`."""


@dataclass(frozen=True)
class Metadata:
    """The metadata of the main graph's inputs and outputs, in their order."""

    inputs: tuple[TensorMetadata, ...] = ()
    outputs: tuple[TensorMetadata, ...] = ()
    model_family: str = ""

    def input(self, position: int) -> TensorMetadata:
        """Return the metadata of the input at `position`, or the defaults if there is none."""
        metadata = self.inputs[position] if 0 <= position < len(self.inputs) else TensorMetadata()
        return replace(metadata, model_family=self.model_family)

    def get_output(self, position: int) -> TensorMetadata:
        """Return the metadata of the output at `position`, or the defaults if there is none."""
        return self.outputs[position] if 0 <= position < len(self.outputs) else TensorMetadata()


def parse_model_metadata(model_bytes: Any) -> Metadata:
    """Return the metadata in `model_bytes`, the contents of a .tflite file. Raise `ValueError` if it is corrupt."""
    try:
        model = FlatBufferTable(model_bytes)
        entries = [entry for entry in model.read_tables(6) if entry.read_bytes(0) == _METADATA_NAME]
        if not entries:
            return Metadata()
        contents = model.read_tables(4)[entries[0].read_int(1, number_types.Uint32Flags)].read_bytes(0)
        if not contents:
            return Metadata()
        root = FlatBufferTable(contents)
        subgraphs = root.read_tables(3)
        if not subgraphs:
            return Metadata()
        inputs, outputs = (tuple(map(_parse_tensor_metadata, subgraphs[0].read_tables(field))) for field in (2, 3))
        author = root.read_bytes(4)
        return Metadata(inputs, outputs, "YOLO" if author == b"Ultralytics" else "")
    except (struct.error, IndexError, TypeError, UnicodeDecodeError) as error:
        raise ValueError(f"the model's metadata is damaged: {error}") from None


def read_custom_options(model_bytes: Any) -> list[bytes]:
    """Return the custom options of each node in the main graph of the .tflite file `model_bytes`."""
    subgraphs = FlatBufferTable(model_bytes).read_tables(2)
    return [node.read_bytes(5) for node in subgraphs[0].read_tables(3)] if subgraphs else []


def _parse_tensor_metadata(tensor: FlatBufferTable) -> TensorMetadata:
    normalizations = (process_unit.read_union(_NORMALIZATION_OPTIONS) for process_unit in tensor.read_tables(4))
    normalization = next(filter(None, normalizations), None)
    content = tensor.read_table(3)
    audio = content.read_union(_AUDIO_PROPERTIES) if content else None
    files = [file for file in tensor.read_tables(6) if file.read_int(2, number_types.Uint8Flags) in _LABEL_FILE_TYPES]
    return TensorMetadata(
        name=tensor.read_bytes(0).decode(),
        mean=normalization.read_floats(0) if normalization else (),
        std=normalization.read_floats(1) if normalization else (),
        sample_rate=audio.read_int(0, number_types.Uint32Flags) if audio else 0,
        label_files=tuple(file.read_bytes(0).decode() for file in files),
    )
