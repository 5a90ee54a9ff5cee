"""Rewrites a model whose tensors are float16 to float32, since the host has float16 kernels for few operators."""

from __future__ import annotations

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..graph.tensor import F16, F32, U8
from .embedded_weights import inline_appended_buffers

FLOAT32_COPY_NOTE = "The stock interpreter cannot run its float16 tensors, so its figures are for a float32 copy."


def convert_model_to_float32(contents: bytes) -> bytes:
    """Return the model `contents` with float32 in place of every float16 tensor."""
    model = schema.ModelT.InitFromPackedBuf(contents, 0)
    inline_appended_buffers(model, contents)
    cast_code = schema.OperatorCodeT()
    cast_code.builtinCode = cast_code.deprecatedBuiltinCode = schema.BuiltinOperator.CAST
    for subgraph in model.subgraphs:
        for operator in subgraph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex]
            is_dequantize = max(code.builtinCode, code.deprecatedBuiltinCode) == schema.BuiltinOperator.DEQUANTIZE
            if is_dequantize and subgraph.tensors[operator.inputs[0]].type == schema.TensorType.FLOAT16:
                operator.opcodeIndex = len(model.operatorCodes)
                operator.builtinOptionsType, operator.builtinOptions = schema.BuiltinOptions.NONE, None
        for tensor in subgraph.tensors or ():
            if tensor.type != schema.TensorType.FLOAT16:
                continue
            tensor.type = schema.TensorType.FLOAT32
            data = model.buffers[tensor.buffer].data
            if data is not None and len(data):
                buffer = schema.BufferT()  # Another tensor may share the original buffer.
                buffer.data = np.frombuffer(data, F16).astype(F32).view(U8)
                tensor.buffer = len(model.buffers)
                model.buffers.append(buffer)
    model.operatorCodes.append(cast_code)
    builder = flatbuffers.Builder(2 * len(contents))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
