"""The custom operators that LiteRT's language-model exporter and its quantizer emit."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...graph.expression import Expr, load, select
from ...graph.ops import functions
from ...graph.ops.hadamard import build_hadamard_transform
from ...graph.ops.linear_attention import DeltaRuleSteps, build_gated_delta_rule
from ...graph.tensor import F32, I32, MAX_EXTENT, Tensor, require, require_shape
from ..registry import NodeContext, lowers, require_rank, require_same_type, require_type
from .casts import cast_saturating


@lowers("aeq.hadamard_rotation", types=[F32], limits="Rank 2 or 3; `hadamard_size` divides the last dimension")
def hadamard_rotation(node: NodeContext, x: Tensor) -> Tensor:
    """Lower the orthonormal Walsh-Hadamard transform. Like the host, this ignores the option `random_binary_vector`."""
    size = node.parse_custom_options().get("hadamard_size")
    require(
        isinstance(size, int) and 0 < size <= MAX_EXTENT and size.bit_count() == 1,
        f"hadamard_size must be a power of two, got {size!r}",
    )
    assert isinstance(size, int)
    require_shape(
        x.rank in (2, 3) and x.shape[-1] % size == 0,
        f"'{x.name}' must have rank 2 or 3 and a last dimension that {size} divides, got {list(x.shape)}",
    )
    return build_hadamard_transform(node.builder, x, size, 1 / math.sqrt(size))


@lowers("gated_delta_update", types=[F32])
def gated_delta_update(
    node: NodeContext,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rates: Tensor,
    log_decays: Tensor,
    state: Tensor,
    lengths: Tensor | None = None,
) -> Sequence[Tensor]:
    """Lower the gated delta rule. The option `mode` only chooses among methods, and the host ignores it too.

    `queries` and `keys` are [batch, key heads, steps, depth], `values` is [batch, heads, steps, features], `rates` and
    `log_decays` are [batch, heads, steps], `state` is [batch, heads, depth, features], and `lengths` is [batch].
    """
    builder = node.builder
    require_same_type(queries, keys, values, rates, log_decays, state)
    require_rank(4, queries, keys, values, state)
    batch, head_count, step_count, feature_count = values.shape
    key_head_count, depth = int(queries.shape[1]), int(queries.shape[3])
    operands = (queries, keys, values, rates, log_decays, state)
    require_shape(
        values.size > 0
        and queries.size > 0
        and head_count % key_head_count == 0
        and queries.shape == keys.shape == (batch, key_head_count, step_count, depth)
        and rates.shape == log_decays.shape == values.shape[:3]
        and state.shape == (batch, head_count, depth, feature_count),
        f"the input shapes {[list(operand.shape) for operand in operands]} are empty or inconsistent",
    )
    head_shape = (batch, key_head_count, head_count // key_head_count)
    rate, log_decay = (load(builder.reshape(gate, (*head_shape, step_count, 1))) for gate in (rates, log_decays))
    shared_shape = (batch, key_head_count, 1, step_count, depth)
    # A positive logarithm or a negative rate marks padding, which neither decays nor updates the state.
    steps = DeltaRuleSteps(
        queries=builder.reshape(queries, shared_shape),
        keys=builder.reshape(keys, shared_shape),
        values=builder.reshape(values, (*head_shape, step_count, feature_count)),
        decays=builder.add_elementwise(select(log_decay < 0, functions.exp(log_decay), log_decay.to_operand(1))),
        rates=builder.add_elementwise(select(rate > 0, rate, rate.to_operand(0))),
    )
    grouped_state = builder.reshape(state, (*head_shape, depth, feature_count))
    length = _load_lengths(node, lengths, batch) if lengths else None
    results, final_state = build_gated_delta_rule(builder, grouped_state, steps, length)
    return builder.reshape(results, values.shape), builder.reshape(final_state, state.shape)


def _load_lengths(node: NodeContext, lengths: Tensor, batch: int) -> Expr:
    """Return the number of valid steps in each sequence as an int32 of shape [batch, 1, 1, 1, 1]."""
    require_type(lengths, I32, F32)
    require_shape(lengths.size == batch, f"'{lengths.name}' must hold {batch} values, got {lengths.size}")
    length = load(node.builder.reshape(lengths, (batch, 1, 1, 1, 1)))
    return length if lengths.dtype == I32 else cast_saturating(length, I32)
