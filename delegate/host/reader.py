"""Reads the host's nodes and tensors into the converter's `ModelNode` and `ModelTensor`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...converter.compressed_constants import PACKED_TYPE_BITS
from ...converter.model import ModelBody, ModelNode, ModelTensor, Variable
from ...converter.opcodes import OPERATOR_NAMES
from ...converter.operators import OPERATORS
from ...converter.output_types import TYPE_FROM_OPTIONS, infer_output_type
from ...converter.sparse import SparseLevel, densify
from ...converter.variables import describe_variables
from ...graph.tensor import F32, I8, I32, Array, Shape, require
from . import abi
from .abi import ffi, read_ints
from .nested_subgraphs import NestedSubgraph, NodeStructs, read_variable_name
from .quant_spec import has_quant_spec

Callees = Mapping[int, Sequence[NestedSubgraph]]
"""The subgraphs that each node calls, by node index."""


class _SparseFormat(NamedTuple):
    """The contents of a `TfLiteSparsity`."""

    traversal_order: Shape
    blocked_axes: Shape
    levels: list[SparseLevel]


def read_nodes(context: Any, structs: Iterable[NodeStructs], callees: Callees) -> list[ModelNode]:
    """Return a `ModelNode` for each of `structs`, which are nodes of `context` in execution order.

    Constants are views of the model's memory, which lives as long as the interpreter.
    """
    nodes = _SubgraphReader(context, {}).read_nodes(structs, callees)
    describe_variables(nodes)
    return nodes


class _SubgraphReader:
    """Reads one subgraph, and creates each tensor once. The readers of nested subgraphs share `variables`."""

    def __init__(self, context: Any, variables: dict[str, Variable]) -> None:
        self._context = context
        self._variables = variables
        self._tensors: dict[int, ModelTensor] = {}

    def read_nodes(self, structs: Iterable[NodeStructs], callees: Callees) -> list[ModelNode]:
        return [
            self._read_node(index, node, registration, callees.get(index, ())) for index, node, registration in structs
        ]

    def get_tensor(self, index: int, type_name: str | None = None, variable: Variable | None = None) -> ModelTensor:
        """Return tensor `index`. At its first use, `type_name` overrides its type, or it is a handle of `variable`."""
        if index not in self._tensors:
            struct = self._context.tensors[index]
            tensor = read_tensor(index, struct, type_name)
            if struct.quantization_type == abi.BLOCKWISE and struct.quantization:
                tensor = _add_block_quantization(self._context, tensor, ffi.cast("Blockwise *", struct.quantization))
            elif struct.quantization_type == abi.BLOCKWISE_V2 and struct.quantization:
                tensor = _add_block_shape(self._context, tensor, ffi.cast("BlockwiseV2 *", struct.quantization))
            self._tensors[index] = replace(tensor, dtype=I32, variable=variable) if variable else tensor
        return self._tensors[index]

    def _read_node(self, index: int, node: Any, registration: Any, callees: Sequence[NestedSubgraph]) -> ModelNode:
        op = get_operator_name(registration)
        if registration.builtin_code == abi.CUSTOM_OPERATOR:
            options, options_size = node.custom_data, node.custom_bytes
        else:
            options = node.builtin_data
            options_size = OPERATORS[op].option_layout.size if op in OPERATORS else 0
        raw_options = ffi.buffer(options, options_size)[:] if options else b""
        inputs = tuple(self.get_tensor(tensor) if tensor >= 0 else None for tensor in read_ints(node.inputs))
        arguments = inputs[1:] if op == "IF" else inputs
        bodies = tuple(self._read_body(callee, arguments) for callee in callees)
        output_variables = dict(enumerate(self._find_output_variables(op, node, bodies)))
        input_types = [tensor.type_name if tensor else None for tensor in inputs]
        first_output_type = infer_output_type(op, input_types, _read_type_option(node.builtin_data, op))
        outputs = tuple(
            self.get_tensor(tensor, first_output_type if position == 0 else None, output_variables.get(position))
            for position, tensor in enumerate(read_ints(node.outputs))
            if tensor >= 0
        )
        intermediates = tuple(self.get_tensor(tensor) for tensor in read_ints(node.intermediates) if tensor >= 0)
        model_node = ModelNode(index, op, inputs, outputs, raw_options, intermediates, registration.version, "", bodies)
        return _add_quant_spec(model_node, options) if op == "FULLY_CONNECTED" and options else model_node

    def _find_output_variables(self, op: str, node: Any, bodies: Sequence[ModelBody]) -> list[Variable | None]:
        """Return, for the leading outputs of `node`, the variable that each is a handle of, or None."""
        if op == "VAR_HANDLE":
            name = read_variable_name(node)
            return [self._variables.setdefault(name, Variable(name))]
        result_bodies = bodies[1:] if op == "WHILE" else bodies  # A loop's first subgraph is its condition.
        return [
            results[0].variable if results[0].variable is results[-1].variable else None
            for results in zip(*(body.outputs for body in result_bodies))
        ]

    def _read_body(self, callee: NestedSubgraph, arguments: Sequence[ModelTensor | None]) -> ModelBody:
        reader = _SubgraphReader(callee.context, self._variables)
        inputs = tuple(
            reader.get_tensor(index, None, argument.variable if argument else None) if index >= 0 else None
            for index, argument in zip(callee.inputs, arguments)
        )
        nodes = reader.read_nodes(callee.structs, callee.bodies)
        return ModelBody(tuple(nodes), inputs, tuple(map(reader.get_tensor, callee.outputs)))


def get_operator_name(registration: Any) -> str:
    """Return the name of the operator of `registration`. A custom one that has a builtin's name gets a prefix."""
    code = registration.builtin_code
    if code == abi.CUSTOM_OPERATOR:
        name = _read_string(registration.custom_name)
        return f"CUSTOM {name}" if name in OPERATOR_NAMES else name
    return OPERATOR_NAMES[code] if 0 <= code < len(OPERATOR_NAMES) else f"operator {code}"


def read_tensor(index: int, struct: Any, type_name: str | None) -> ModelTensor:
    """Read the host's `Tensor` `struct`, which has that `index`. `type_name`, unless None, overrides its type."""
    type_name = type_name or _get_type_name(struct.type)
    dtype = abi.DTYPES.get(type_name)
    shape = read_ints(struct.dims)
    name = _read_string(struct.name) or f"tensor {index}"

    zero_points: tuple[int, ...] = ()
    stored_scales = stored_zero_points = b""
    quantized_axis = 0
    unsupported_reason = ""
    if struct.quantization_type == abi.AFFINE and (affine := struct.quantization):
        stored_scales = _copy_elements(affine.scales)
        zero_points = _read_distinct_ints(affine.zero_points)
        quantized_axis = affine.axis
        if len(zero_points) > 1:
            stored_zero_points = _copy_elements(affine.zero_points)
    elif struct.quantization_type:
        unsupported_reason = "has a kind of quantization other than affine"

    read = stored = None
    if struct.allocation == abi.CONSTANT and (dtype is not None or type_name in PACKED_TYPE_BITS):
        dtype = I8 if dtype is None else dtype
        stored = np.frombuffer(ffi.buffer(struct.data, struct.bytes), dtype, struct.bytes // dtype.itemsize)
        sparse_format = _read_sparse_format(struct.sparsity)
        read = partial(_decode_constant, name, stored, shape, sparse_format, type_name)
    return ModelTensor(
        index,
        name,
        type_name,
        dtype,
        shape,
        stored_scales,
        zero_points,
        quantized_axis,
        read,
        struct.is_variable,
        stored,
        bool(struct.sparsity),
        unsupported_reason,
        stored_zero_points,
    )


def _add_block_quantization(context: Any, tensor: ModelTensor, blockwise: Any) -> ModelTensor:
    """Return the constant `tensor` with the block size, scales and zero points of the host's struct `blockwise`."""
    if not (tensor.read and blockwise.block > 0):
        return tensor
    # A file that omits the zero points has the index -1, or the default of 0.
    scales, zero_points = (
        _read_parameters(context, index) for index in (blockwise.scales, blockwise.zero_points or -1)
    )
    return replace(
        tensor, unsupported_reason="", block_size=blockwise.block, block_scales=scales, block_zero_points=zero_points
    )


def _add_block_shape(context: Any, tensor: ModelTensor, blockwise: Any) -> ModelTensor:
    """Return the constant `tensor` with the parameters in the host's `BlockwiseV2` struct `blockwise`."""
    scales, zero_points = (_read_parameters(context, index) for index in (blockwise.scales, blockwise.zero_points))
    block_shape = read_ints(blockwise.block_shape)
    if not tensor.read:
        return replace(tensor, unsupported_reason="has blockwise quantization, and is not a constant")
    if not (block_shape and scales and (zero_points or blockwise.zero_points == -1)):
        return replace(tensor, unsupported_reason="has blockwise quantization with a missing parameter")
    return replace(
        tensor, unsupported_reason="", block_shape=block_shape, block_scales=scales, block_zero_points=zero_points
    )


def _read_parameters(context: Any, index: int) -> ModelTensor | None:
    """Return tensor `index`, which has scales or zero points, or None if there is none. Bfloat16 is read as float32."""
    if not 0 <= index < context.tensor_count:
        return None
    struct = context.tensors[index]
    tensor = read_tensor(index, struct, None)
    if tensor.type_name == "bfloat16" and (read_bits := (bits := read_tensor(index, struct, "int16")).read):
        return replace(tensor, stored=bits.stored, read=lambda: (read_bits().astype(I32) << 16).view(F32))
    return tensor


def _add_quant_spec(node: ModelNode, options: Any) -> ModelNode:
    """Return the FULLY_CONNECTED `node` with the `quant_spec` in the host's `options`, if there is one."""
    if node.version >= abi.QUANT_SPEC_VERSION:
        parameters = ffi.cast("FullyConnected *", options)
        if parameters.quant_spec and parameters.spec_bytes > 0:
            return replace(node, quant_spec=ffi.buffer(parameters.quant_spec, parameters.spec_bytes)[:])
    elif has_quant_spec(options):  # Older hosts load such a node and ignore the field, so it has no single meaning.
        return replace(node, unsupported_reason=f"it has a quant_spec, but a version below {abi.QUANT_SPEC_VERSION}")
    return node


def _read_type_option(options: Any, op: str) -> str | None:
    """Return the output type in the builtin `options`, if `op` has such an option."""
    return _get_type_name(ffi.cast("int *", options)[0]) if options and op in TYPE_FROM_OPTIONS else None


def _get_type_name(code: int) -> str:
    return abi.TYPE_NAMES[code] if 0 <= code < len(abi.TYPE_NAMES) else f"type {code}"


def _read_string(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace")) if pointer else ""


def _copy_elements(array: Any) -> bytes:
    """Return the bytes of the elements of `array`, an `Ints *` or a `Floats *`."""
    return ffi.buffer(array.data, 4 * array.size)[:]  # type: ignore[no-any-return]


def _read_distinct_ints(array: Any) -> tuple[int, ...]:
    """Return the distinct elements of the `Ints *` `array`. The common case, where all are equal, needs no loop."""
    data = _copy_elements(array) if array else b""
    are_all_equal = data[4:] == data[:-4]
    return tuple(set(memoryview(data[:4] if are_all_equal else data).cast("i")))


def _read_sparse_format(sparsity: Any) -> _SparseFormat | None:
    if not sparsity:
        return None
    levels = []
    for level in sparsity.levels[0 : sparsity.level_count]:
        if level.is_compressed:
            segments, indices = (np.array(read_ints(array), int) for array in (level.segments, level.indices))
            levels.append(SparseLevel(level.dense_size, segments, indices))
        else:
            levels.append(SparseLevel(level.dense_size))
    return _SparseFormat(read_ints(sparsity.order), read_ints(sparsity.blocked_axes), levels)


def _decode_constant(
    name: str, stored: Array, shape: Shape, sparse_format: _SparseFormat | None, type_name: str
) -> Array:
    """Return the dense array of `shape` that `stored` encodes. Sub-byte elements of `type_name` become int8."""
    if packed_bits := PACKED_TYPE_BITS.get(type_name):
        # Shifting a field to the top of its byte and back sign-extends it.
        fields = [(stored << shift) >> (8 - packed_bits) for shift in range(8 - packed_bits, -1, -packed_bits)]
        stored = np.stack(fields, axis=-1).ravel()
        if type_name == "uint4":
            stored &= 15
    if sparse_format:
        return densify(stored, shape, *sparse_format)
    require(stored.size >= math.prod(shape), f"'{name}' holds {stored.size} values, too few for shape {list(shape)}")
    return stored[: math.prod(shape)].reshape(shape)
