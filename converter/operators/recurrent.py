"""LSTM cells and sequences, and SVDF."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from ...graph.expression import clamp
from ...graph.ops import functions
from ...graph.ops.integer_lstm import build_integer_lstm
from ...graph.ops.recurrent import Gate, Lstm, build_lstm
from ...graph.ops.svdf import build_svdf
from ...graph.tensor import F32, I8, I16, Encoding, Quantization, Tensor, UnsupportedError, require, require_shape
from ..model import ModelTensor
from ..registry import ACTIVATION_BOUNDS, NodeContext, lowers, require_per_tensor_scale, require_rank, require_type
from .elementwise import UnaryFunction

_GATE_NAMES = ("input", "forget", "cell", "output")

# Offsets into an LSTM's operands, which are its inputs after the first. Each group is in the order of `_GATE_NAMES`.
_INPUT_WEIGHTS = 0
_RECURRENT_WEIGHTS = 4
_PEEPHOLES = 8  # The cell gate has none.
_BIASES = 11
_PROJECTION = 15  # The weights, and then the bias.
_STATES = 17  # The output state, and then the cell state.
_NORM_WEIGHTS = 19
_OPERAND_COUNT = 23
_STATE_INPUTS = (1 + _STATES, 2 + _STATES)

# A bidirectional LSTM has the operands before `_STATES` twice. Each later group has the forward direction first.
_BIDIRECTIONAL_STATES = 34
_AUXILIARY_INPUT = 38
_AUXILIARY_WEIGHTS = 39
_BIDIRECTIONAL_OPERAND_COUNT = 47

_LSTM_LIMITS = "float32 also takes int8 weights; int8 has an int16 cell and 16-bit gates"
_ACTIVATIONS: dict[int, UnaryFunction] = {
    **{code: partial(clamp, low=low, high=high) for code, (low, high) in ACTIVATION_BOUNDS.items()},
    4: functions.tanh,
    6: functions.logistic,
}


@lowers(
    "LSTM",
    "activation cell_clip:f projection_clip:f kernel",
    (F32, I8),
    state_inputs=_STATE_INPUTS,
    limits=f"Only the full kernel type; {_LSTM_LIMITS}",
)
def lstm(node: NodeContext, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    require(node.options.kernel == 0, f"only the full kernel is supported, got kernel_type {node.options.kernel}")
    require_rank(2, x)
    output, *states = _lower_lstm(node, node.builder.reshape(x, (1, *x.shape)), operands, is_time_major=True)
    return [node.builder.reshape(output, output.shape[1:]), *states]


@lowers(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "activation cell_clip:f projection_clip:f time_major:?",
    (F32, I8),
    state_inputs=_STATE_INPUTS,
    limits=_LSTM_LIMITS,
)
def unidirectional_sequence_lstm(node: NodeContext, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    require_rank(3, x)
    order = (0, 1, 2) if node.options.time_major else (1, 0, 2)
    output, *states = _lower_lstm(node, node.builder.transpose(x, order), operands, node.options.time_major)
    return [node.builder.transpose(output, order), *states]


@lowers(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    "activation cell_clip:f projection_clip:f merge_outputs:? time_major:?",
    [F32],
    state_inputs=tuple(1 + _BIDIRECTIONAL_STATES + i for i in range(4)),
    limits="Also takes int8 weights, unless an auxiliary input has weights",
)
def bidirectional_sequence_lstm(node: NodeContext, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    require(len(operands) == _BIDIRECTIONAL_OPERAND_COUNT, f"expected 48 inputs, got {len(operands) + 1}")
    builder = node.builder
    auxiliary = operands[_AUXILIARY_INPUT]
    order = (0, 1, 2) if node.options.time_major else (1, 0, 2)
    require_rank(3, x, auxiliary or x)
    require_type(auxiliary or x, F32)

    def reverse_time(sequence: Tensor) -> Tensor:
        return builder.slice_along(sequence, 0, sequence.shape[0] - 1, sequence.shape[0], -1)

    outputs, states = [], []
    for direction, is_backward in enumerate((False, True)):
        weights = list(operands[_STATES * direction :][:_STATES])
        auxiliary_weights = operands[_AUXILIARY_WEIGHTS + 4 * direction :][:4]
        initial_states = operands[_BIDIRECTIONAL_STATES + 2 * direction :][:2]
        source = x
        if auxiliary and any(auxiliary_weights):
            source = builder.concatenate([x, auxiliary], 2)
            weights[:4] = [_append_auxiliary_weights(node, *pair) for pair in zip(weights, auxiliary_weights)]
        elif auxiliary and is_backward:  # Without weights, it replaces the input of the backward direction.
            source = auxiliary
        source = builder.transpose(source, order)
        if is_backward:
            source = reverse_time(source)
        output, *final_states = _lower_lstm(node, source, [*weights, *initial_states], node.options.time_major)
        outputs.append(builder.transpose(reverse_time(output) if is_backward else output, order))
        states += final_states
    if node.options.merge_outputs:
        outputs = [builder.concatenate(outputs, 2)]
    return [*outputs, *states]


def _append_auxiliary_weights(node: NodeContext, weights: Tensor | None, auxiliary: Tensor | None) -> Tensor | None:
    """Concatenate the columns of a gate's input `weights` and its `auxiliary` weights. An absent gate has neither."""
    if not (weights and auxiliary):
        require(weights is auxiliary, "only some gates have auxiliary weights")
        return None
    require_type(weights, F32)
    require_type(auxiliary, F32)
    return node.builder.concatenate([weights, auxiliary], 1)


@lowers("SVDF", "rank activation", (F32, I8), state_inputs=(4,), limits="float32 also takes int8 weights")
def svdf(node: NodeContext, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    require(len(operands) == 4, f"expected 5 inputs, got {len(operands) + 1}")
    feature_weights, time_weights, bias, state = operands
    if not (feature_weights and time_weights and state):
        raise UnsupportedError("the feature weights, time weights and state must not be omitted")
    require_rank(2, feature_weights, time_weights)
    require_shape(x.rank in (2, 3), f"'{x.name}' has rank {x.rank}, not 2 or 3")
    require_type(feature_weights, I8, x.dtype)
    require_type(time_weights, feature_weights.dtype if x.dtype == F32 else I16)
    require_type(state, F32 if x.dtype == F32 else I16)
    require_per_tensor_scale(node, x, feature_weights, time_weights, state)
    for weights in (feature_weights, time_weights):
        zero_point = weights.encoding.zero_point
        require(zero_point == 0, f"the weights '{weights.name}' must have zero point 0, got {zero_point}")
    activation = _get_activation(node)
    builder = node.builder
    sequence = x if x.rank == 3 else builder.reshape(x, (x.shape[0], 1, x.shape[1]))
    output, next_state = build_svdf(
        builder, sequence, feature_weights, time_weights, bias, state, node.options.rank, activation, node.output
    )
    return [builder.reshape(output, (*x.shape[:-1], output.shape[-1])), next_state]


def _get_activation(node: NodeContext) -> UnaryFunction:
    code = node.options.activation
    require(code in _ACTIVATIONS, f"activation {code} is not supported")
    return _ACTIVATIONS[code]


def _has_valid_scale(intermediate: ModelTensor) -> bool:
    return bool(intermediate.scales and intermediate.zero_points) and 2**-126 <= intermediate.scales[0] < math.inf


def _require_weight_matrix(node: NodeContext, weights: Tensor, x: Tensor) -> None:
    require_rank(2, weights)
    require_type(weights, I8, x.dtype)
    require_per_tensor_scale(node, weights)


def _parse_gate(node: NodeContext, x: Tensor, operands: Sequence[Tensor | None], name: str) -> Gate:
    """Validate and return the gate `name` of the LSTM whose input is `x`."""
    index = _GATE_NAMES.index(name)
    input_weights, recurrent_weights, bias, norm_weights = (
        operands[group + index] for group in (_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _NORM_WEIGHTS)
    )
    peephole = None if name == "cell" else operands[_PEEPHOLES + min(index, 2)]
    if not (input_weights and recurrent_weights and bias):
        raise UnsupportedError(f"the weights and bias of the {name} gate must not be omitted")
    _require_weight_matrix(node, input_weights, x)
    _require_weight_matrix(node, recurrent_weights, x)
    if x.dtype == F32 or not norm_weights:
        return Gate(input_weights, recurrent_weights, bias, peephole, norm_weights)
    intermediate = node.source.intermediates[index]
    require(_has_valid_scale(intermediate), f"the layer-normalized {name} gate has no valid intermediate scale")
    return Gate(input_weights, recurrent_weights, bias, peephole, norm_weights, intermediate.scales[0])


def _lower_lstm(
    node: NodeContext, x: Tensor, operands: Sequence[Tensor | None], is_time_major: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Lower one direction of an LSTM on the time-major `x`. Return the output sequence and the two final states.

    `is_time_major` is the layout in the model, which affects the reference's integer peepholes.
    """
    require(len(operands) in (_NORM_WEIGHTS, _OPERAND_COUNT), f"expected 20 or 24 inputs, got {len(operands) + 1}")
    operands = [*operands, *[None] * (_OPERAND_COUNT - len(operands))]
    activation = _get_activation(node)
    output_state, cell_state = operands[_STATES:_NORM_WEIGHTS]
    if not (output_state and cell_state):
        raise UnsupportedError("the output state and cell state must not be omitted")
    is_float = x.dtype == F32
    require_per_tensor_scale(node, x, output_state, cell_state)
    require_type(output_state, x.dtype)
    require_type(cell_state, F32 if is_float else I16)
    intermediates = node.source.intermediates
    require(
        is_float or (len(intermediates) == 5 and _has_valid_scale(intermediates[4])),
        f"an int8 LSTM needs 16-bit gates, with 5 intermediate tensors that have scales, got {len(intermediates)}",
    )
    projection, projection_bias = operands[_PROJECTION:_STATES]
    if projection:
        _require_weight_matrix(node, projection, x)
    parameters = Lstm(
        input_gate=_parse_gate(node, x, operands, "input") if operands[_INPUT_WEIGHTS] else None,
        forget_gate=_parse_gate(node, x, operands, "forget"),
        cell_gate=_parse_gate(node, x, operands, "cell"),
        output_gate=_parse_gate(node, x, operands, "output"),
        activation=activation,
        projection=projection,
        projection_bias=projection_bias,
        cell_clip=node.options.cell_clip,
        projection_clip=node.options.projection_clip,
    )
    if is_float:
        return build_lstm(node.builder, x, output_state, cell_state, parameters)
    hidden_encoding = Encoding(I8, Quantization(intermediates[4].scales[:1], intermediates[4].zero_points[0]))
    return build_integer_lstm(
        node.builder, x, output_state, cell_state, parameters, hidden_encoding, node.output.scale, is_time_major
    )
