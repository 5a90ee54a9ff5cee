"""Reads and writes the container format of LiteRT-LM: a FlatBuffers header that lists aligned sections."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import flatbuffers
from flatbuffers.number_types import Uint8Flags, Uint64Flags

from .flatbuffer_table import FlatBufferTable

MAGIC = b"LITERTLM"
MAIN_MODEL_NAME = "prefill_decode"

_PREAMBLE = struct.Struct("<8s3I4xQ")
"""The magic number, the major, minor and patch versions, and the offset at which the header ends."""
_VERSION = (1, 5, 0)
_SECTION_ALIGNMENT = 16 * 1024
_MODEL_TYPE_KEY = "model_type"
_MODEL_TYPE_PREFIX = "tf_lite_"

# Field ids and enum values in the header's schema.
_ROOT_SECTION_LIST = 1
_LIST_SECTIONS = 0
_SECTION_ITEMS, _SECTION_START, _SECTION_STOP, _SECTION_TYPE = range(4)
_ITEM_KEY, _ITEM_VALUE_TYPE, _ITEM_VALUE = range(3)
_STRING_VALUE = 9
_TFLITE_MODEL, _LLM_METADATA, _ZLIB_TOKENIZER, _TFLITE_WEIGHTS = 3, 5, 6, 7


class ModelSection(NamedTuple):
    """The bytes of one TensorFlow Lite model in a bundle. `name` is its role, such as "embedder"."""

    name: str
    start: int
    stop: int
    weights: range | None = None
    """The bytes of its external weights, if the bundle has any."""


def is_litertlm_file(path: Path) -> bool:
    """Return whether `path` is a regular file that starts as a bundle does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_model_sections(path: Path) -> list[ModelSection]:
    """Return the models in the bundle `path`. Raise `ValueError` if it is truncated, or its header is damaged."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        preamble = file.read(_PREAMBLE.size)
        if len(preamble) < _PREAMBLE.size:
            raise ValueError(f"{path} is truncated: it has only {file_bytes} bytes")
        _, major_version, _, _, header_stop = _PREAMBLE.unpack(preamble)
        if major_version != _VERSION[0]:
            raise ValueError(f"{path} has version {major_version} of the bundle format, and not {_VERSION[0]}")
        if not _PREAMBLE.size < header_stop <= file_bytes:
            raise ValueError(f"{path} is truncated or damaged: its header ends at byte {header_stop} of {file_bytes}")
        header = file.read(header_stop - _PREAMBLE.size)
    try:
        sections = _parse_sections(header)
    except (struct.error, IndexError, TypeError) as error:
        raise ValueError(f"{path} has a damaged header: {error}") from None
    for _, section in sections:
        if not header_stop <= section.start <= section.stop <= file_bytes:
            raise ValueError(
                f"{path} is truncated or damaged: it has {file_bytes} bytes, "
                f"and a section from byte {section.start} to {section.stop}"
            )
    weights = {
        section.name: range(section.start, section.stop)
        for section_type, section in sections
        if section_type == _TFLITE_WEIGHTS
    }
    models = [section for section_type, section in sections if section_type == _TFLITE_MODEL]
    return [model._replace(weights=weights.get(model.name)) for model in models]


def _parse_sections(header: bytes) -> list[tuple[int, ModelSection]]:
    """Return the type and the extent of each section in `header`."""
    section_list = FlatBufferTable(header).read_table(_ROOT_SECTION_LIST)
    sections = []
    for table in section_list.read_tables(_LIST_SECTIONS) if section_list else ():
        name = "model"
        for item in table.read_tables(_SECTION_ITEMS):
            value = item.read_table(_ITEM_VALUE)
            if value and item.read_bytes(_ITEM_KEY) == _MODEL_TYPE_KEY.encode():
                name = value.read_bytes(0).decode(errors="replace").lower().removeprefix(_MODEL_TYPE_PREFIX)
        start, stop = (table.read_int(field, Uint64Flags) for field in (_SECTION_START, _SECTION_STOP))
        sections.append((table.read_int(_SECTION_TYPE, Uint8Flags), ModelSection(name, start, stop)))
    return sections


def build_bundle(
    metadata: bytes, tokenizer_json: str, models: Mapping[str, bytes], weights: Mapping[str, bytes] | None = None
) -> bytes:
    """Return a bundle of a serialized `LlmMetadata`, a Hugging Face tokenizer, and `models` and `weights` by role."""
    tokenizer = tokenizer_json.encode()
    sections = [
        (_LLM_METADATA, "", metadata),
        (_ZLIB_TOKENIZER, "", struct.pack("<Q", len(tokenizer)) + zlib.compress(tokenizer)),
        *((_TFLITE_MODEL, name, contents) for name, contents in models.items()),
        *((_TFLITE_WEIGHTS, name, contents) for name, contents in (weights or {}).items()),
    ]
    builder = flatbuffers.Builder()
    bundle = bytearray(_SECTION_ALIGNMENT)
    tables = []
    for section_type, name, contents in sections:
        bundle += bytes(-len(bundle) % _SECTION_ALIGNMENT)
        items = _add_vector(builder, [_add_item(builder, _MODEL_TYPE_KEY, _MODEL_TYPE_PREFIX + name)] if name else [])
        builder.StartObject(4)
        builder.PrependUOffsetTRelativeSlot(_SECTION_ITEMS, items, 0)
        builder.PrependUint64Slot(_SECTION_START, len(bundle), 0)
        builder.PrependUint64Slot(_SECTION_STOP, len(bundle) + len(contents), 0)
        builder.PrependUint8Slot(_SECTION_TYPE, section_type, 0)
        tables.append(builder.EndObject())
        bundle += contents
    system_metadata = _add_table(builder, _add_vector(builder, []))
    builder.Finish(_add_table(builder, system_metadata, _add_table(builder, _add_vector(builder, tables))))
    header = builder.Output()
    header_stop = _PREAMBLE.size + len(header)
    bundle[:header_stop] = _PREAMBLE.pack(MAGIC, *_VERSION, header_stop) + header
    return bytes(bundle)


def _add_item(builder: flatbuffers.Builder, key: str, text: str) -> int:
    key_offset, value_offset = builder.CreateString(key), _add_table(builder, builder.CreateString(text))
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(_ITEM_KEY, key_offset, 0)
    builder.PrependUint8Slot(_ITEM_VALUE_TYPE, _STRING_VALUE, 0)
    builder.PrependUOffsetTRelativeSlot(_ITEM_VALUE, value_offset, 0)
    return int(builder.EndObject())


def _add_table(builder: flatbuffers.Builder, *field_offsets: int) -> int:
    builder.StartObject(len(field_offsets))
    for field, offset in enumerate(field_offsets):
        builder.PrependUOffsetTRelativeSlot(field, offset, 0)
    return int(builder.EndObject())


def _add_vector(builder: flatbuffers.Builder, table_offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(table_offsets), 4)
    for offset in reversed(table_offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())
