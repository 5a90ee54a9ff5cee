"""The gated delta rule, for one token and for a sequence."""

from __future__ import annotations

from typing import NamedTuple

from ..builder import Builder
from ..delta_rule import GatedDeltaRule
from ..expression import Expr, cast, load, load_result, maximum, select
from ..sizes import is_known_equal
from ..tensor import F32, U8, Encoding, Tensor, require_storable


class DeltaRuleSteps(NamedTuple):
    """The inputs of all steps, with the shapes that `GatedDeltaRule` describes."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    decays: Tensor
    rates: Tensor


def build_gated_delta_rule(
    builder: Builder, state: Tensor, steps: DeltaRuleSteps, lengths: Expr | None
) -> tuple[Tensor, Tensor]:
    """Return the result of each of `steps`, and the final state.

    `lengths` is an int32 that broadcasts to [heads..., 1, 1]. Steps from that index on are skipped, and give zeros.
    """
    *head_shape, depth, feature_count = state.shape
    step_count = steps.values.shape[-2]
    if lengths is None and is_known_equal(step_count, 1):
        return _build_single_step(builder, state, steps)
    output = Tensor((*head_shape, depth + step_count, feature_count), Encoding(F32))
    require_storable(output.shape)
    packed = builder.add(GatedDeltaRule(output, state, *steps, _count_steps(builder, steps, lengths)))
    final_state, results = builder.split(packed, -2, [depth, step_count])
    return results, final_state


def _build_single_step(builder: Builder, state: Tensor, step: DeltaRuleSteps) -> tuple[Tensor, Tensor]:
    """Build one step from plain layers, which read the state in memory order and write it to its final buffer."""
    query, key = (load(builder.reshape(row, (*row.shape[:-2], row.shape[-1], 1))) for row in (step.queries, step.keys))
    decay = load(step.decays)
    recalled = builder.reduce("add", load(state) * key, [-2])
    delta = builder.add_elementwise((load(step.values) - load(recalled) * decay) * load(step.rates))
    next_state = builder.add_elementwise(load(state) * decay + key * load(delta))
    return builder.reduce("add", load(next_state) * query, [-2]), next_state


def _count_steps(builder: Builder, steps: DeltaRuleSteps, lengths: Expr | None) -> Tensor:
    """Return the number of steps that each head must run.

    A model pads a short prompt with steps that have a zero query, a zero rate and no decay. They change nothing and
    give zeros, so they are left out at the end of the sequence.
    """
    has_query = load(builder.reduce("maximum", cast(~load(steps.queries).equals(0), U8), [-1])) > 0
    is_needed = has_query | ~load(steps.rates).equals(0) | ~load(steps.decays).equals(1)
    index = builder.build_index(steps.rates.shape, steps.rates.rank - 2)
    if lengths is not None:
        is_needed &= index < lengths
    stops = select(is_needed, index + 1, index.to_operand(0))
    return builder.reduce("maximum", stops, [-2], maximum(load_result(stops.dtype), 0))
