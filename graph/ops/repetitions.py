"""Finds tensors that are concatenations of one tensor with itself, as a mask is for the heads that share their keys.

An operation that comes before the repetition has less to do, and leaves a repetition that attention reads in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..builder import Builder
from ..layers import InsertSlices
from ..sizes import is_known_equal
from ..tensor import Tensor


class Repetition(NamedTuple):
    """Describes a tensor that concatenates `copy_count` copies of `source` along `axis`."""

    source: Tensor
    axis: int
    copy_count: int

    def apply_to(self, builder: Builder, tensor: Tensor) -> Tensor:
        """Repeat `tensor` as `source` is repeated."""
        return builder.concatenate([tensor] * self.copy_count, self.axis)


def find_repetition(builder: Builder, tensor: Tensor) -> Repetition | None:
    """Return the repetition that produces `tensor`, or None if its producer is anything else."""
    layer = builder.get_producer(tensor)
    if not isinstance(layer, InsertSlices) or len(layer.slices) < 2 or len(set(layer.slices)) > 1:
        return None
    axes = [axis for axis, start in enumerate(layer.origins[1]) if not is_known_equal(start, 0)]
    if len(axes) != 1 or set(layer.spacing) != {1}:
        return None
    return Repetition(layer.slices[0], axes[0], len(layer.slices))


def concatenate_before_repeating(builder: Builder, parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """Return the concatenation of `parts` along `axis` as a repetition, if all repeat alike along another axis."""
    repetitions = [repetition for part in parts if (repetition := find_repetition(builder, part))]
    patterns = {(repetition.axis, repetition.copy_count) for repetition in repetitions}
    if len(repetitions) < len(parts) or len(patterns) > 1 or repetitions[0].axis == axis:
        return None
    joined = builder.concatenate([repetition.source for repetition in repetitions], axis)
    return repetitions[0].apply_to(builder, joined)
