"""The layer for the gated delta rule, the recurrence of linear-attention models such as Qwen3.5."""

from __future__ import annotations

from dataclasses import dataclass

from .layers import Layer
from .tensor import Tensor


@dataclass(frozen=True, eq=False)
class GatedDeltaRule(Layer):
    """Updates a float32 state matrix once for each step, and multiplies the step's query by it.

    A step computes `S *= decay`, then `S += outer(key, (value - key @ S) * rate)`, and gives `query @ S`. The output is
    [heads..., depth + steps, features]: the final state, followed by each step's result. The inputs broadcast along the
    head axes.
    """

    state: Tensor
    """[heads..., depth, features]."""
    queries: Tensor
    """[heads..., steps, depth], like `keys`."""
    keys: Tensor
    values: Tensor
    """[heads..., steps, features]."""
    decays: Tensor
    """[heads..., steps, 1], like `rates`."""
    rates: Tensor
    step_counts: Tensor
    """int32 [heads..., 1, 1], from 0 to `steps`. Later steps leave the state unchanged, and their results are zero."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.state, self.queries, self.keys, self.values, self.decays, self.rates, self.step_counts)
