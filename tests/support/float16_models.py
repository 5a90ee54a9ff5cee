"""Converts float32 nets to models whose tensors are float16, as onnx2tf writes them."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from neonlite.converter.writer import ModelWriter
from neonlite.graph.tensor import F16, F32


def serialize_as_float16(net):
    """Return the model of `net` with float16 in place of every float32 tensor."""
    model = schema.ModelT.InitFromPackedBuf(net.to_bytes(), 0)
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        if tensor.type == schema.TensorType.FLOAT32:
            tensor.type = schema.TensorType.FLOAT16
            buffer = model.buffers[tensor.buffer]
            if buffer.data is not None:
                buffer.data = narrow_values(np.frombuffer(buffer.data, F32)).view(np.uint8)
    writer = ModelWriter()
    writer._model = model
    return writer.to_bytes()


def narrow_values(values):
    """Return float32 `values` as float16, and others unchanged."""
    with np.errstate(over="ignore"):
        return values.astype(F16) if values.dtype == F32 else values


def widen_values(values):
    return values.astype(F32) if values.dtype == F16 else values
