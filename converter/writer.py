"""Writes small .tflite models in memory, for tests and benchmarks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, DTypeLike

from ..graph.tensor import Array, Shape

# The values of the schema's `Padding` and `ActivationFunctionType`.
SAME, VALID = 0, 1
NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6 = range(4)
OMITTED_INPUT = -1
"""The tensor index that stands for an omitted optional input."""


class ModelWriter:
    """Builds a model with the schema's object API. A tensor is identified by its index in the current subgraph."""

    def __init__(self) -> None:
        self._model = schema.ModelT()
        self._model.version = 3
        self._model.operatorCodes = []
        self._model.subgraphs = []
        self._model.buffers = [schema.BufferT()]  # Buffer 0 is empty by convention.
        self.start_subgraph()

    def start_subgraph(self) -> None:
        """Append an empty subgraph, and make it the current one."""
        self.subgraph = schema.SubGraphT()
        self.subgraph.tensors, self.subgraph.operators, self.subgraph.inputs, self.subgraph.outputs = [], [], [], []
        self._model.subgraphs.append(self.subgraph)

    def add_tensor(
        self, shape: Shape, dtype: DTypeLike, scale: ArrayLike | None = None, zero_point: int = 0, axis: int = 0
    ) -> int:
        """Add a tensor and return its index. `scale` is one quantization scale, or one for each index along `axis`."""
        tensor = schema.TensorT()
        tensor.shape = list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        tensor.name = f"t{len(self.subgraph.tensors)}"
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(scale).astype(np.float32)
            tensor.quantization.zeroPoint = np.full(np.size(scale), zero_point, np.int64)
            tensor.quantization.quantizedDimension = axis
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def add_input(
        self, shape: Shape, dtype: DTypeLike, scale: ArrayLike | None = None, zero_point: int = 0, axis: int = 0
    ) -> int:
        """Add a tensor as `add_tensor` does, and append it to the subgraph's inputs."""
        index = self.add_tensor(shape, dtype, scale, zero_point, axis)
        self.subgraph.inputs.append(index)
        return index

    def add_constant(self, values: Array, scale: ArrayLike | None = None, zero_point: int = 0, axis: int = 0) -> int:
        """Add a tensor that holds `values`, and return its index."""
        index = self.add_tensor(values.shape, values.dtype, scale, zero_point, axis)
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(values.tobytes(), np.uint8)
        self.subgraph.tensors[index].buffer = len(self._model.buffers)
        self._model.buffers.append(buffer)
        return index

    def add_operator(
        self,
        name: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        options: str = "",
        version: int = 1,
        custom: bytes = b"",
        **fields: Any,
    ) -> None:
        """Add the operator `name`. It is a custom operator if `custom`, its serialized options, is not empty.

        `options` names a builtin options table without its suffix, such as "Conv2D". `fields` sets that table's
        attributes, by their names in the object API.
        """
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, "CUSTOM" if custom else name)
        code.version = version
        code.customCode = name if custom else None
        code.deprecatedBuiltinCode = min(code.builtinCode, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        operator = schema.OperatorT()
        operator.opcodeIndex = len(self._model.operatorCodes)
        operator.inputs = list(inputs)
        operator.outputs = list(outputs)
        operator.customOptions = list(custom) or None
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            for field, value in fields.items():
                getattr(operator.builtinOptions, field)  # This raises for a misspelt name, which would be ignored.
                setattr(operator.builtinOptions, field, value)
        self._model.operatorCodes.append(code)
        self.subgraph.operators.append(operator)

    def add_outputs(self, *tensors: int) -> None:
        self.subgraph.outputs += tensors

    def add_signature_def(
        self, key: str, subgraph_index: int, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> None:
        """Add a signature. `inputs` and `outputs` map names to tensor indices of the subgraph."""
        signature = schema.SignatureDefT()
        signature.signatureKey = key
        signature.subgraphIndex = subgraph_index
        signature.inputs = _build_tensor_maps(inputs)
        signature.outputs = _build_tensor_maps(outputs)
        self._model.signatureDefs = [*(self._model.signatureDefs or ()), signature]

    def to_bytes(self) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def _build_tensor_maps(indices_by_name: Mapping[str, int]) -> list[Any]:
    tensor_maps = []
    for name, index in indices_by_name.items():
        tensor_map = schema.TensorMapT()
        tensor_map.name, tensor_map.tensorIndex = name, index
        tensor_maps.append(tensor_map)
    return tensor_maps
