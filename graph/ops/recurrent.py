"""The parameters and time loop that all LSTM variants share, and the float LSTM, whose weights may be int8."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..builder import Builder
from ..expression import Expr, cast, clamp, load
from ..tensor import F32, DType, Encoding, Quantization, Tensor, require, require_shape
from .filters import EpilogueSpec, build_dense
from .functions import logistic
from .loops import LoopBody
from .normalization import normalize_layer
from .quantized import load_real

StepBuilder = Callable[[Builder, Tensor, Tensor, Tensor], tuple[Expr, Tensor]]
"""Takes the input's term of the gate sums, the previous output and the cell state. Returns the next output and cell."""


@dataclass(frozen=True)
class Gate:
    """The weights of one LSTM gate."""

    input_weights: Tensor
    recurrent_weights: Tensor
    bias: Tensor
    peephole: Tensor | None
    norm_weights: Tensor | None
    """The weights of layer normalization, if the gate has it."""
    sum_scale: float = 2**-12
    """In an integer LSTM, the quantization scale of the gate's 16-bit sum."""


@dataclass(frozen=True)
class Lstm:
    """The weights and options of an LSTM."""

    input_gate: Gate | None
    """None for a coupled input and forget gate (CIFG), where the input gate is 1 minus the forget gate."""
    forget_gate: Gate
    cell_gate: Gate
    output_gate: Gate
    activation: Callable[[Expr], Expr]
    projection: Tensor | None
    projection_bias: Tensor | None
    cell_clip: float
    projection_clip: float

    @property
    def gates(self) -> list[Gate]:
        return [gate for gate in (self.input_gate, self.forget_gate, self.cell_gate, self.output_gate) if gate]

    @property
    def cell_count(self) -> int:
        return self.forget_gate.recurrent_weights.shape[0]

    @property
    def output_count(self) -> int:
        return self.forget_gate.recurrent_weights.shape[1]

    def slice_gate(self, builder: Builder, gate: Gate, sums: Tensor) -> Tensor:
        """Return the columns of `gate` in `sums`, which concatenates those of all gates."""
        gate_index = next(index for index, other in enumerate(self.gates) if other is gate)
        return builder.slice_along(sums, 1, gate_index * self.cell_count, self.cell_count)


def build_lstm(
    builder: Builder, x: Tensor, output_state: Tensor, cell_state: Tensor, lstm: Lstm
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `lstm` over `x` of shape [time, batch, inputs]. Return the output sequence and the two final states."""
    cell_count = lstm.cell_count
    recurrent_weights = concatenate_gate_weights(builder, [gate.recurrent_weights for gate in lstm.gates])
    input_weights = concatenate_gate_weights(builder, [gate.input_weights for gate in lstm.gates])
    input_sums = _multiply_matrix(builder, x, input_weights)

    def build_step(inner: Builder, input_sum: Tensor, previous_output: Tensor, cell: Tensor) -> tuple[Expr, Tensor]:
        recurrent_sum = _multiply_matrix(inner, previous_output, recurrent_weights)

        def compute_gate_sum(gate: Gate, cell: Tensor) -> Expr:
            value = load(lstm.slice_gate(inner, gate, input_sum))
            bias = load(require_vector(gate.bias, cell_count, F32))
            if not gate.norm_weights:
                value += bias
            value += load(lstm.slice_gate(inner, gate, recurrent_sum))
            if gate.peephole:
                value += load_real(require_vector(gate.peephole, cell_count)) * load(cell)
            if gate.norm_weights:
                normalized = normalize_layer(inner, inner.add_elementwise(value), 1e-8)
                value = normalized * load_real(require_vector(gate.norm_weights, cell_count)) + bias
            return value

        forget_gate = logistic(compute_gate_sum(lstm.forget_gate, cell))
        input_gate = logistic(compute_gate_sum(lstm.input_gate, cell)) if lstm.input_gate else -forget_gate + 1
        unclipped = forget_gate * load(cell) + input_gate * lstm.activation(compute_gate_sum(lstm.cell_gate, cell))
        next_cell = inner.add_elementwise(clip_magnitude(unclipped, lstm.cell_clip))
        hidden = logistic(compute_gate_sum(lstm.output_gate, next_cell)) * lstm.activation(load(next_cell))
        if not lstm.projection:
            return hidden, next_cell
        projected = load(_multiply_matrix(inner, inner.add_elementwise(hidden), lstm.projection))
        if lstm.projection_bias:
            projected += load(require_vector(lstm.projection_bias, lstm.output_count, F32))
        return clip_magnitude(projected, lstm.projection_clip), next_cell

    return build_time_loop(builder, input_sums, output_state, cell_state, lstm, build_step)


def build_time_loop(
    builder: Builder, input_sums: Tensor, output_state: Tensor, cell_state: Tensor, lstm: Lstm, build_step: StepBuilder
) -> tuple[Tensor, Tensor, Tensor]:
    """Loop `build_step` over the first axis of `input_sums`. Return the output sequence and the two final states."""
    step_count, batch_size, _ = input_sums.shape
    cell_count, output_count = lstm.cell_count, lstm.output_count
    require_shape(step_count > 0, f"the time step count must be positive, got {step_count}")
    for state, width in ((output_state, output_count), (cell_state, cell_count)):
        require_shape(
            state.size == batch_size * width,
            f"the state '{state.name}' must hold {batch_size} rows of {width}, got shape {list(state.shape)}",
        )
    projection_shape = lstm.projection.shape if lstm.projection else (cell_count, cell_count)
    require(
        projection_shape == (output_count, cell_count),
        f"{output_count} outputs and {cell_count} cells require a projection of shape [{output_count}, {cell_count}]",
    )

    body = LoopBody(builder)
    previous_output = body.add_state(builder.reshape(output_state, (batch_size, -1)))
    cell = body.add_state(builder.reshape(cell_state, (batch_size, -1)))
    value, next_cell = build_step(body.builder, body.add_sequence(input_sums), previous_output, cell)
    output = body.builder.add_elementwise(cast(value, output_state.dtype), output_state.encoding)
    last_output, last_cell, sequence = body.finish_counted_loop(step_count, [output, next_cell], [output])
    return sequence, builder.reshape(last_output, output_state.shape), builder.reshape(last_cell, cell_state.shape)


def concatenate_gate_weights(builder: Builder, matrices: Sequence[Tensor]) -> Tensor:
    """Concatenate the rows of `matrices`. A quantized result has one scale for each row."""
    first = matrices[0]
    require(
        all((matrix.rank, matrix.shape, matrix.dtype) == (2, first.shape, first.dtype) for matrix in matrices),
        f"the weights of all gates must be matrices like '{first.name}', which is {first.dtype}{list(first.shape)}",
    )
    weights = builder.concatenate(matrices, 0)
    if first.dtype == F32:
        return weights
    scales = tuple(matrix.encoding.scale for matrix in matrices for _ in range(matrix.shape[0]))
    return builder.reshape(weights, weights.shape, Encoding(first.dtype, Quantization(scales)))


def require_vector(vector: Tensor, length: int, dtype: DType | None = None) -> Tensor:
    """Return `vector`, or raise `UnsupportedError` unless it has shape [`length`] and, if one is passed, `dtype`."""
    require(vector.shape == (length,), f"'{vector.name}' must have shape [{length}], got {list(vector.shape)}")
    require(dtype is None or vector.dtype == dtype, f"'{vector.name}' is {vector.dtype}, not {dtype}")
    return vector


def clip_magnitude(value: Expr, limit: float) -> Expr:
    """Clamp `value` to the range from `-limit` to `limit`. A `limit` that is not positive disables clipping."""
    return clamp(value, -limit, limit) if limit > 0 else value


def _multiply_matrix(builder: Builder, x: Tensor, weights: Tensor) -> Tensor:
    return build_dense(builder, x, weights, EpilogueSpec(None, Encoding(F32)))
