"""Native code that hashes a host's subgraph, so that a library can recognize its model.

The digests are the same on every host and machine, and the exporter computes the stored ones with this same code. They
protect against mistakes, not against forgery.
"""

from __future__ import annotations

from ...compiler.routine_sets import RoutineSet
from ...delegate.host import abi
from ...delegate.host.native_subgraphs import CalledSubgraph, iter_called_subgraphs, iter_nodes, iter_subsets
from ...delegate.host.structs import (
    TfLiteAffineQuantization,
    TfLiteBlockwiseQuantization,
    TfLiteBlockwiseQuantizationV2,
    TfLiteCompositeParams,
    TfLiteContext,
    TfLiteFullyConnectedParams,
    TfLiteNode,
    TfLiteRegistration,
    TfLiteTensor,
    TfLiteVarHandleParams,
)
from ...graph.tensor import I32, I64
from ...kernels.language import ADDRESS, U32, Function, Pointer, Value
from ...kernels.native_functions import define_native_function, iter_elements, iter_int_array
from ..records import MAX_OPERATOR_CODES

FINGERPRINT_ROUTINES = RoutineSet(__name__, "fingerprints", ("structure", "weights"))
_VECTOR_COUNT = 4
_LANES = 4
_BLOCK_BYTES = 4 * _VECTOR_COUNT * _LANES


@define_native_function("fingerprints.structure")
def hash_structure(function: Function, context: TfLiteContext, result: Pointer, option_sizes: Pointer) -> None:
    """Hash the nodes of `context`, their tensors, and the subgraph's outputs into the int64 at `result`.

    `option_sizes` has the number of option bytes to hash for each builtin operator. The hash also covers the ordered
    inputs and outputs of each subgraph that a node calls. It omits tensor names, and the shapes of non-constant
    tensors: a plan checks its inputs' shapes, and the others follow from those.
    """
    digest = _Digest(result)
    for node_index, node, registration in iter_nodes(context):
        digest.add_integer(node_index)
        _add_operator(digest, node, registration, option_sizes)
        # The `inputs`, `outputs` and `intermediates` arrays are adjacent members.
        for _, slot in iter_elements(node.get_pointer(TfLiteNode.inputs), function.make_constant(3, I64)):
            tensor_indices = slot.load_pointer(I32)
            with function.if_then(~tensor_indices.is_null):
                digest.add_int_array(tensor_indices)
                for _, tensor_index in iter_int_array(tensor_indices):
                    with function.if_then(tensor_index > -1):
                        _add_tensor(digest, context.tensors + tensor_index)
                        _add_block_parameters(digest, context, context.tensors + tensor_index)
        for called in iter_called_subgraphs(context, node, registration.builtin_code):
            with function.if_then(called.context.address.differs(context.address)):  # See `iter_nodes`.
                _add_subgraph_io(digest, called)
    plan_slot = function.alloca(ADDRESS)
    with function.if_then(context.GetExecutionPlan(context, plan_slot).equals(abi.OK)):
        for subset in iter_subsets(context, plan_slot.load_pointer(I32)):
            digest.add_int_array(subset.outputs)
            for _, tensor_index in iter_int_array(subset.inputs):
                with function.if_then(tensor_index > -1):
                    _add_shape_if_empty(digest, context, tensor_index)


@define_native_function("fingerprints.weights")
def hash_weights(function: Function, context: TfLiteContext, result: Pointer) -> None:
    """Hash every byte of every constant of `context` into the int64 at `result`."""
    digest = _Digest(result)
    for tensor_index, tensor in iter_elements(context.tensors, context.tensor_count):
        size_bytes = tensor.bytes
        with function.if_then(tensor.allocation.equals(abi.CONSTANT) & ~tensor.data.is_null & (size_bytes > 0)):
            digest.add_integer(tensor_index)
            # Each round is invertible, so a change to any one word changes the result.
            states = [function.make_constant(1, U32, _LANES)] * _VECTOR_COUNT
            cursor = [tensor.data]
            for _ in function.repeat_times(size_bytes // _BLOCK_BYTES, states, cursor, may_be_empty=True):
                for index in range(_VECTOR_COUNT):
                    product = (states[index] ^ (cursor[0].cast(U32) + index * _LANES).load(_LANES)) * 0x2C1B3C6D
                    states[index] = product ^ product >> 15
                cursor[0] += _BLOCK_BYTES
            for state in states:
                for word in state.bitcast(I64).split(1):
                    digest.add_integer(word)
            digest.add_bytes(cursor[0], size_bytes & _BLOCK_BYTES - 1)


NATIVE_FUNCTIONS = (hash_structure, hash_weights)


class _Digest:
    """Emits updates of the 64-bit hash state at `state`."""

    def __init__(self, state: Pointer) -> None:
        self.function = state.function
        self._state = state.cast(ADDRESS)
        self._state[0] = 1

    def add_integer(self, integer: Value) -> None:
        product = (self._state[0] ^ integer.cast(ADDRESS)) * 0x2545F4914F6CDD1D
        self._state[0] = (product ^ product >> 32) + 1

    def add_bytes(self, start: Pointer, byte_count: Value) -> None:
        self.add_integer(byte_count)
        for _, byte in iter_elements(start, byte_count):
            self.add_integer(byte[0])

    def add_int_array(self, array: Pointer) -> None:
        """Add the int32 `array`, including the length at its start, unless it is null."""
        with self.function.if_then(~array.is_null):
            for _, element in iter_elements(array, array[0] + 1):
                self.add_integer(element[0])

    def add_string(self, string: Pointer) -> None:
        """Add `string`, including its terminator. Null is equivalent to the empty string."""
        with self.function.if_then(string.is_null) as null:
            self.add_integer(string.address)
        cursor = [string]
        with null.otherwise(), self.function.do_while(cursor) as conditions:
            character = cursor[0][0]
            self.add_integer(character)
            conditions.append(character.differs(0))
            cursor[0] += 1


def _add_operator(digest: _Digest, node: TfLiteNode, registration: TfLiteRegistration, option_sizes: Pointer) -> None:
    """Add the operator code, the version and the options of `node`."""
    function = digest.function
    code = registration.builtin_code
    digest.add_integer(code)
    digest.add_integer(registration.version)
    with function.if_then(code.equals(abi.CUSTOM_OPERATOR)):
        digest.add_string(registration.custom_name)
        with function.if_then(~node.custom_data.is_null):
            digest.add_bytes(node.custom_data, node.custom_bytes)
    options = node.builtin_data
    with function.if_then(~options.is_null & (code.cast(U32) < MAX_OPERATOR_CODES)):
        for offset, byte in iter_elements(options, option_sizes[code]):
            with function.if_then(byte[0].differs(0)):  # One host has no options where another has zeros.
                digest.add_integer(offset << 8 | byte[0].cast(I64))
        with function.if_then(code.equals(abi.FULLY_CONNECTED) & ~(registration.version < abi.QUANT_SPEC_VERSION)):
            parameters = TfLiteFullyConnectedParams(options)
            with function.if_then(~parameters.quant_spec.is_null):
                digest.add_bytes(parameters.quant_spec, parameters.spec_bytes)
        with function.if_then(code.equals(abi.COMPOSITE)):
            digest.add_integer(TfLiteCompositeParams(options).subgraph)
        with function.if_then(code.equals(abi.VAR_HANDLE)):
            digest.add_string(TfLiteVarHandleParams(options).container)
            digest.add_string(TfLiteVarHandleParams(options).name)


def _add_subgraph_io(digest: _Digest, called: CalledSubgraph) -> None:
    """Add the tensor of `called` that corresponds to each operand and each result of its caller."""
    function = digest.function
    for position, tensor_index in iter_elements(called.inputs, called.input_count):
        # When the host prepares the caller, it replaces each unused input by -1.
        with function.if_then((tensor_index[0] > -1) & _is_tensor_used(called, tensor_index[0])):
            digest.add_integer(position)
            digest.add_integer(tensor_index[0])
    for _, tensor_index in iter_elements(called.outputs, called.output_count):
        digest.add_integer(tensor_index[0])
        with function.if_then(tensor_index[0] > -1):  # An output may be a constant or an input that no node refers to.
            _add_tensor(digest, called.context.tensors + tensor_index[0])
            _add_shape_if_empty(digest, called.context, tensor_index[0])


def _is_tensor_used(called: CalledSubgraph, tensor_index: Value) -> Value:
    use_count = called.context.function.make_variable(0, I32)
    for _, output_index in iter_elements(called.outputs, called.output_count):
        use_count[0] += output_index[0].equals(tensor_index).cast(I32)
    for _, node, _ in iter_nodes(called.context):
        for _, input_index in iter_int_array(node.inputs):
            use_count[0] += input_index.equals(tensor_index).cast(I32)
    return use_count[0] > 0


def _add_shape_if_empty(digest: _Digest, context: TfLiteContext, tensor_index: Value) -> None:
    """Add the shape of tensor `tensor_index` if it has no elements.

    Hosts differ in whether a tensor with an empty buffer is a constant, so `_add_tensor` omits its shape.
    """
    dims = (context.tensors + tensor_index).dims
    with digest.function.if_then(~dims.is_null):
        for _, extent in iter_int_array(dims):
            with digest.function.if_then(extent.equals(0)):
                digest.add_integer(tensor_index)
                digest.add_int_array(dims)


def _add_block_parameters(digest: _Digest, context: TfLiteContext, tensor: TfLiteTensor) -> None:
    """Add the tensors that hold the scales and zero points of a blockwise `tensor`. No node refers to them."""
    function = digest.function
    parameters = TfLiteBlockwiseQuantization(tensor.quantization)
    has_block_shape = tensor.quantization_type.equals(abi.BLOCKWISE_V2)
    with function.if_then((tensor.quantization_type.equals(abi.BLOCKWISE) | has_block_shape) & ~parameters.is_null):
        digest.add_integer(parameters.block)
        with function.if_then(has_block_shape):
            digest.add_int_array(TfLiteBlockwiseQuantizationV2(tensor.quantization).block_shape)
        for tensor_index in (parameters.scales, parameters.zero_points):
            digest.add_integer(tensor_index)
            with function.if_then((tensor_index > -1) & (tensor_index.cast(I64) < context.tensor_count)):
                _add_tensor(digest, context.tensors + tensor_index)


def _add_tensor(digest: _Digest, tensor: TfLiteTensor) -> None:
    """Add the type, the quantization and the sparsity of `tensor`, and its shape if it is a constant."""
    function = digest.function
    for value in (tensor.quantization_type, tensor.type, tensor.is_variable):
        digest.add_integer(value)
    with function.if_then(tensor.allocation.equals(abi.CONSTANT) & tensor.bytes.differs(0)):
        digest.add_int_array(tensor.dims)
    parameters = TfLiteAffineQuantization(tensor.quantization)
    with function.if_then(tensor.quantization_type.equals(abi.AFFINE) & ~parameters.is_null):
        digest.add_integer(parameters.axis)
        digest.add_int_array(parameters.scales)
        zero_points = parameters.zero_points
        for index, zero_point in iter_int_array(zero_points):  # Later hosts store only one if they are all equal.
            with function.if_then(index.equals(0) | zero_point.differs(zero_points[1])):
                digest.add_integer(index << 32 ^ zero_point.cast(I64))
    sparsity = tensor.sparsity
    with function.if_then(~sparsity.is_null):
        digest.add_int_array(sparsity.order)
        digest.add_int_array(sparsity.blocked_axes)
        for _, level in iter_elements(sparsity.levels, sparsity.level_count):
            with function.if_then(level.is_compressed.equals(0)) as dense:
                digest.add_integer(level.dense_size)
            with dense.otherwise():
                digest.add_int_array(level.segments)
                digest.add_int_array(level.indices)
