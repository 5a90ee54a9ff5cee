"""Detects weights that a model keeps in another file, through the schema's `Tensor.external_buffer`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from flatbuffers.number_types import Uint32Flags

from .flatbuffer_table import FlatBufferTable

# Field ids in the schema.
_MODEL_SUBGRAPHS = 2
_SUBGRAPH_TENSORS = 0
_TENSOR_NAME = 3
_TENSOR_EXTERNAL_BUFFER = 10


def require_embedded_weights(model_path: Path) -> None:
    """Raise `ValueError` if a tensor of the valid model at `model_path` has an external buffer.

    Only `CompiledModel` loads those. An `Interpreter` reports no error, and treats the tensor as uninitialized memory.
    """
    model = FlatBufferTable(np.memmap(model_path, np.uint8, "r").data)
    for subgraph in model.read_tables(_MODEL_SUBGRAPHS):
        for index, tensor in enumerate(subgraph.read_tables(_SUBGRAPH_TENSORS)):
            if tensor.read_int(_TENSOR_EXTERNAL_BUFFER, Uint32Flags):
                name = tensor.read_bytes(_TENSOR_NAME).decode(errors="replace")
                raise ValueError(
                    f"{model_path} has external weights: tensor {index} '{name}' has an external_buffer, which only "
                    "LiteRT's CompiledModel loads; convert the model with its weights embedded, or run it with "
                    "CompiledModel and neonlite.environment()"
                )
