"""Writes TFLITE_METADATA, and packs files into a model."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def write_table(builder, fields):
    """Write a FlatBuffers table and return its offset. `fields` maps field numbers to values.

    An int is written as a byte, a dict as a table, a list as a vector of tables, and an array as a vector of scalars.
    """
    offsets = {
        number: write_value(builder, value)
        for number, value in fields.items()
        if not isinstance(value, int | np.uint32)
    }
    builder.StartObject(8)
    for number, value in fields.items():
        if number in offsets:
            builder.PrependUOffsetTRelativeSlot(number, offsets[number], 0)
        elif isinstance(value, int):
            builder.PrependUint8Slot(number, value, 0)
        else:
            builder.PrependUint32Slot(number, int(value), 0)
    return builder.EndObject()


def write_value(builder, value):
    if isinstance(value, list):
        members = [write_table(builder, member) for member in value]
        builder.StartVector(4, len(members), 4)
        for member in reversed(members):
            builder.PrependUOffsetTRelative(member)
        return builder.EndVector()
    if isinstance(value, dict):
        return write_table(builder, value)
    return builder.CreateString(value) if isinstance(value, str) else builder.CreateNumpyVector(value)


def serialize_with_metadata(net, mean=(), std=(), sample_rate=0, labels=None):
    """Serialize `net` with the input's normalization or sample rate, and with the text `labels` as a packed file."""
    # The keys are the field numbers of metadata_schema.fbs.
    input_metadata, output_metadata = {}, {}
    if std:
        input_metadata[4] = [{0: 1, 1: {0: np.float32(mean), 1: np.float32(std)}}]  # process_units
    if sample_rate:
        input_metadata[3] = {0: 4, 1: {0: np.uint32(sample_rate)}}  # content
    if labels:
        output_metadata[6] = [{0: "names.txt", 2: 2}]  # associated_files
    builder = flatbuffers.Builder()
    builder.Finish(write_table(builder, {3: [{2: [input_metadata], 3: [output_metadata]}]}), b"M001")
    buffer = schema.BufferT()
    buffer.data = np.frombuffer(builder.Output(), np.uint8)
    entry = schema.MetadataT()
    entry.name = "TFLITE_METADATA"
    entry.buffer = len(net._model.buffers)
    net._model.metadata = [entry]
    net._model.buffers.append(buffer)
    if not labels:
        return net.to_bytes()
    return append_zip_archive(net.to_bytes(), {"vocabulary.txt": "a\nb\nc", "names.txt": labels})


def append_zip_archive(prefix, files):
    """Return the bytes `prefix` followed by a zip archive. `files` maps file names to contents."""
    contents = io.BytesIO(prefix)
    with zipfile.ZipFile(contents, "a") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return contents.getvalue()
