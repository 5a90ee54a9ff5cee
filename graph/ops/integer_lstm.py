"""The fully quantized LSTM, with int8 activations, an int16 cell state and 16-bit gates.

An error of one quantization step feeds back through the state and grows, so this rounds exactly as the reference
kernel does. Within an expression, 16-bit values are held in int32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..builder import Builder
from ..expression import Expr, cast, load, load_constant, load_result, make_literal, select
from ..tensor import F32, I8, I16, I32, I64, DType, Encoding, Tensor, make_constant, require
from .filters import EpilogueSpec, build_dense
from .integer_math import (
    Q15_ONE,
    Rescaling,
    compute_logistic,
    compute_rsqrt_multiplier,
    compute_tanh,
    saturate,
    shift_right_rounded,
)
from .recurrent import Gate, Lstm, build_time_loop, clip_magnitude, concatenate_gate_weights, require_vector
from .reductions import divide_truncating

GATE_FRACTION_BITS = 12
"""The fraction bits of a gate's sum when it enters its activation function."""


def build_integer_lstm(
    builder: Builder,
    x: Tensor,
    output_state: Tensor,
    cell_state: Tensor,
    lstm: Lstm,
    hidden_encoding: Encoding,
    output_scale: float,
    is_time_major: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Build the quantized form of `build_lstm`. `hidden_encoding` is that of the gated cell, before any projection."""
    batch_size = x.shape[1]
    cell_count, output_count = lstm.cell_count, lstm.output_count
    require(cell_count and output_count, f"cell and output counts must be positive, got {cell_count}, {output_count}")
    cell_bits = _get_fraction_bits(cell_state)
    sum_scales = [gate.sum_scale for gate in lstm.gates]
    biases = [None if gate.norm_weights else gate.bias for gate in lstm.gates]
    products = _multiply_and_rescale(builder, x, [gate.input_weights for gate in lstm.gates], biases, sum_scales)
    input_sums = builder.add_elementwise(cast(saturate(products, I16), I16))

    def build_step(inner: Builder, input_sum: Tensor, previous_output: Tensor, cell: Tensor) -> tuple[Expr, Tensor]:
        matrices = [gate.recurrent_weights for gate in lstm.gates]
        recurrent_sum = _multiply_and_rescale(inner, previous_output, matrices, [None] * len(matrices), sum_scales)
        sums = inner.add_elementwise(cast(saturate(recurrent_sum + _load_int32(input_sum), I16), I16))

        def compute_gate_sum(gate: Gate, cell: Tensor) -> Expr:
            value = _load_int32(lstm.slice_gate(inner, gate, sums))
            if gate.peephole:
                row_count = batch_size if is_time_major else 1
                weights = _expand_peephole_weights(gate.peephole, row_count, cell_count, output_count)
                rescaling = _make_rescaling(2.0**-cell_bits * gate.peephole.encoding.scale, gate.sum_scale)
                value = saturate(value + rescaling(_load_int32(weights) * _load_int32(cell)), I16)
            if gate.norm_weights:
                value = _normalize_layer(inner, inner.add_elementwise(cast(value, I16)), gate.norm_weights, gate.bias)
            return value

        forget_gate = compute_logistic(compute_gate_sum(lstm.forget_gate, cell))
        if lstm.input_gate:
            input_gate = compute_logistic(compute_gate_sum(lstm.input_gate, cell))
        else:
            input_gate = -forget_gate + Q15_ONE
        retained = shift_right_rounded(forget_gate * _load_int32(cell), 15)
        candidate = compute_tanh(compute_gate_sum(lstm.cell_gate, cell), GATE_FRACTION_BITS)
        update = shift_right_rounded(input_gate * candidate, 30 - cell_bits)
        limit = _quantize_clip_limit(lstm.cell_clip, cell_state.encoding.scale, I16)
        next_cell = inner.add_elementwise(cast(clip_magnitude(saturate(retained + update, I16), limit), I16))

        output_gate = compute_logistic(compute_gate_sum(lstm.output_gate, next_cell))
        hidden = output_gate * compute_tanh(_load_int32(next_cell), cell_bits)
        hidden = _make_rescaling(2.0**-30, hidden_encoding.scale)(hidden)
        if not lstm.projection:  # The reference stores these bytes as the output, whatever the output's own encoding.
            return saturate(hidden + hidden_encoding.zero_point, I8), next_cell
        # Before a projection the reference negates the zero point, which moves where the bytes saturate.
        encoding = hidden_encoding.shift_zero_point(I8, -2 * hidden_encoding.zero_point)
        source = inner.add_elementwise(cast(saturate(hidden + encoding.zero_point, I8), I8), encoding)
        state = output_state.encoding
        projected = _multiply_and_rescale(inner, source, [lstm.projection], [lstm.projection_bias], [state.scale])
        limit = _quantize_clip_limit(lstm.projection_clip, output_scale, I8)
        return clip_magnitude(saturate(projected + state.zero_point, I8), limit), next_cell

    return build_time_loop(builder, input_sums, output_state, cell_state, lstm, build_step)


def _load_int32(x: Tensor) -> Expr:
    return cast(load(x), I32)


def _get_fraction_bits(cell_state: Tensor) -> int:
    """Return n, where the scale of `cell_state` is 2**-n."""
    scale = cell_state.encoding.scale
    exponent = -math.log2(scale)
    bits = round(exponent)
    require(
        9 <= bits <= 15 and abs(exponent - bits) < 1e-3,
        f"the scale of '{cell_state.name}' must be a power of two from 2**-15 to 2**-9, got {scale:g}",
    )
    return bits


def _quantize_clip_limit(clip: float, scale: float, dtype: DType) -> int:
    """Return `clip` in units of `scale`, or 0 for no limit. The reference ignores the zero point when it clips."""
    with np.errstate(over="ignore"):
        return int(min(float(np.float32(clip) / np.float32(scale)), np.iinfo(dtype).max)) if clip > 0 else 0


def _multiply_and_rescale(
    builder: Builder, x: Tensor, matrices: Sequence[Tensor], biases: Sequence[Tensor | None], scales: Sequence[float]
) -> Expr:
    """Return the concatenated products of `x` with `matrices`, each plus its bias and rescaled to its scale."""
    row_count = matrices[0].shape[0]
    bias_vectors = [
        require_vector(bias, row_count, I32) if bias else make_constant(np.zeros(row_count, I32)) for bias in biases
    ]
    weights = concatenate_gate_weights(builder, matrices)
    sums = build_dense(builder, x, weights, EpilogueSpec(builder.concatenate(bias_vectors, 0), Encoding(I32)))
    with np.errstate(over="ignore"):
        product_scales = np.array([matrix.encoding.scale for matrix in matrices], F32) * np.float32(x.encoding.scale)
    return _make_rescaling(np.repeat(product_scales, row_count), np.repeat(scales, row_count))(load(sums))


def _make_rescaling(source_scale: ArrayLike, target_scale: ArrayLike) -> Rescaling:
    """Return the `Rescaling` by `source_scale / target_scale`, with the ratio in float32 as in the reference."""
    with np.errstate(over="ignore"):
        return Rescaling.from_factors(np.asarray(source_scale, F32) / np.asarray(target_scale, F32))


def _expand_peephole_weights(peephole: Tensor, row_count: int, cell_count: int, output_count: int) -> Tensor:
    """Return the `peephole` weights that the reference applies to `row_count` batch rows that it processes together.

    The reference uses `output_count` as the row stride, not `cell_count`. After a projection to fewer outputs, the
    first weights therefore repeat, and the last cells have none. The result broadcasts to [row_count, cell_count].
    """
    require(
        output_count <= cell_count,
        f"with peepholes, {output_count} outputs for {cell_count} cells make the host read out of bounds",
    )
    weights = require_vector(peephole, cell_count, I16)
    if output_count == cell_count:
        return weights
    repeated = np.tile(weights.values[:output_count], row_count)
    padded = np.pad(repeated, (0, row_count * (cell_count - output_count)))
    return make_constant(padded.reshape(row_count, cell_count))


def _normalize_layer(builder: Builder, x: Tensor, weights: Tensor, bias: Tensor) -> Expr:
    """Return the layer normalization of `x` in Q3.12. The mean and the unweighted values have ten fraction bits."""
    count = x.shape[-1]
    scale = weights.encoding.scale
    mean_of_sum = cast(divide_truncating(load_result(I64) << 10, make_literal(count, I64)), I32)
    mean = builder.reduce("add", cast(load(x), I64), [-1], mean_of_sum)
    scaled_variance = load_result(I64) * (2**20 // count) - cast(load(mean), I64) * cast(load(mean), I64)
    variance = cast(scaled_variance >> 20, I32)
    fallback_variance = load_constant(max(int(np.float32(min(10000 * scale, 2**30))), 1), I32)
    square = cast(_load_int32(x) * _load_int32(x), I64)
    variances = builder.reduce("add", square, [-1], select(variance < 1, fallback_variance, variance))
    rsqrt = compute_rsqrt_multiplier(load(variances))
    multiplier, right_shift = (load(builder.add_elementwise(part)) for part in rsqrt)
    normalized = Rescaling(multiplier, make_literal(0, I32), right_shift)((_load_int32(x) << 10) - load(mean))
    weighted = normalized * _load_int32(require_vector(weights, count, I16)) + load(require_vector(bias, count, I32))
    return saturate(Rescaling.from_factors(scale * 2**12)(shift_right_rounded(weighted, 10)), I16)
