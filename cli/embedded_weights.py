"""Rewrites a model with external weights to one that an `Interpreter` loads, with those weights after it."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..graph.tensor import U8, round_up

_WEIGHTS_ALIGNMENT = 64


def inline_appended_buffers(model: Any, contents: bytes) -> None:
    """Give each buffer of `model` its data, if that follows the FlatBuffer in `contents`, as in a large model."""
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data = np.frombuffer(contents, U8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0


def redirect_external_buffers(contents: bytes, weights_bytes: int) -> bytes:
    """Return the model `contents`, changed to read its external buffers from `weights_bytes` bytes that follow it.

    Raises `ValueError` if a buffer is not within them.
    """
    model = schema.ModelT.InitFromPackedBuf(contents, 0)
    inline_appended_buffers(model, contents)
    buffer_indices = {}
    relative_offsets = []
    for external in model.externalBuffers or ():
        if external.offset + external.length > weights_bytes:
            raise ValueError(f"external buffer {external.id} ends after the {weights_bytes} bytes of weights")
        buffer_indices[external.id] = len(model.buffers)
        model.buffers.append(buffer := schema.BufferT())
        buffer.size = external.length
        relative_offsets.append((buffer, external.offset))
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors or ():
            if tensor.externalBuffer in buffer_indices:
                tensor.buffer, tensor.externalBuffer = buffer_indices[tensor.externalBuffer], 0
    model.externalBuffers = model.externalBufferGroups = None

    def serialize_model(weights_start: int) -> bytes:
        for buffer, offset in relative_offsets:
            buffer.offset = weights_start + offset
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    # The size is the same for any offsets that are not 0.
    weights_start = round_up(len(serialize_model(_WEIGHTS_ALIGNMENT)), _WEIGHTS_ALIGNMENT)
    return serialize_model(weights_start).ljust(weights_start, b"\0")
