"""SVDF: a dense layer, then a filter over the recent values of each of its outputs, summed in groups of `rank`."""

from __future__ import annotations

from collections.abc import Callable

from ..builder import Builder
from ..expression import Expr, cast, load, load_result
from ..tensor import F32, I8, I16, I32, Encoding, Tensor, require, require_shape
from .filters import EpilogueSpec, build_dense
from .integer_math import Rescaling, saturate
from .quantized import load_real
from .recurrent import require_vector


def build_svdf(
    builder: Builder,
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None,
    state: Tensor,
    rank: int,
    activation: Callable[[Expr], Expr],
    output: Encoding,
) -> tuple[Tensor, Tensor]:
    """Return the output and the next `state`, for `x` of shape [batch, time, inputs].

    Like the reference kernel, the integer form ignores `activation`.
    """
    batch_size, step_count, _ = x.shape
    filter_count, memory_size = time_weights.shape
    require(
        rank > 0 and memory_size > 0 and filter_count % rank == 0 and feature_weights.shape[0] == filter_count,
        f"weights of shapes {list(feature_weights.shape)} and {list(time_weights.shape)} do not match rank {rank}",
    )
    require_shape(
        state.shape == (batch_size, filter_count * memory_size),
        f"the state '{state.name}' of shape {list(state.shape)} does not match batch size {batch_size}",
    )
    unit_count = filter_count // rank
    is_float = x.dtype == F32
    sum_dtype = F32 if is_float else I32
    features = build_dense(builder, x, feature_weights, EpilogueSpec(None, Encoding(sum_dtype)))
    if not is_float:
        to_state = Rescaling.from_factors(x.encoding.scale * feature_weights.encoding.scale / state.encoding.scale)
        features = builder.add_elementwise(cast(saturate(to_state(load(features)), I16), I16), state.encoding)
    # The whole state is copied, so that the next state can overwrite it.
    memory = builder.reshape(state, (batch_size, filter_count, memory_size))
    history = builder.concatenate([memory, builder.transpose(features, (0, 2, 1))], 2)
    window_shape = (batch_size, step_count, unit_count, rank, memory_size)
    windows = builder.add_strided(history, window_shape, [(0, 1), (2, 1), (1, rank), (1, 1), (2, 1)], (0, 0, 1))
    weights = builder.reshape(time_weights, (unit_count, rank, memory_size))
    total = load_result(sum_dtype) + (load(require_vector(bias, unit_count, sum_dtype)) if bias else 0)
    if is_float:
        term = load(windows) * builder.precompute(load_real(weights))
        epilogue = activation(total)
    else:
        to_output = Rescaling.from_factors(state.encoding.scale * time_weights.encoding.scale / output.scale)
        term = cast(load(windows), I32) * cast(load(weights), I32)
        epilogue = cast(saturate(to_output(total) + output.zero_point, I8), I8)
    next_state = builder.reshape(builder.slice_along(history, 2, step_count, memory_size), state.shape)
    return builder.reduce("add", term, [3, 4], epilogue, output, keep_axes=False), next_state
