"""The products that give two adjacent outputs along one axis.

Two taps g0 and g1 that are one stride apart read the inputs d0 and d1 for the first output, and d1 and d2 for the
second. Three products then replace four:

    first  = (d0 - d1) g0 + d1 (g0 + g1)
    second = (d2 - d1) g1 + d1 (g0 + g1)

A tap without a partner is multiplied directly. Along two axes, a 3x3 window with stride 2 needs 25 products in place of
36, and a 5x5 window 64 in place of 100. No output involves an input outside its own window, so rounding error and NaN
do not spread across a tile as they do with Winograd's larger transforms.
"""

from __future__ import annotations

from typing import NamedTuple


class InputTerm(NamedTuple):
    """The input at `position`, minus the one at `subtracted_position` unless that is None."""

    position: int
    subtracted_position: int | None = None


class AxisTerms(NamedTuple):
    """The terms of a window along one axis, in three parts: the first output's, the second's, and the shared ones."""

    stride: int
    paired_taps: tuple[int, ...]
    """The first tap of each pair."""
    single_taps: tuple[int, ...]

    @property
    def own_count(self) -> int:
        """The number of terms in each output's own part."""
        return len(self.paired_taps) + len(self.single_taps)

    @property
    def shared_count(self) -> int:
        return len(self.paired_taps)

    @property
    def inputs(self) -> list[InputTerm]:
        """The inputs of the three parts."""
        stride = self.stride
        return [
            *(InputTerm(tap, tap + stride) for tap in self.paired_taps),
            *(InputTerm(tap) for tap in self.single_taps),
            *(InputTerm(tap + stride) for tap in self.single_taps),
            *(InputTerm(tap + 2 * stride, tap + stride) for tap in self.paired_taps),
            *(InputTerm(tap + stride) for tap in self.paired_taps),
        ]

    @property
    def taps(self) -> list[int]:
        """All the taps, in the order in which their weights are stored."""
        return [*self.paired_taps, *self.single_taps, *(tap + self.stride for tap in self.paired_taps)]

    @property
    def weights(self) -> list[tuple[int, ...]]:
        """The taps that are summed for each stored weight.

        The own parts overlap in the single taps, so the second one starts at index `shared_count`.
        """
        return [*((tap,) for tap in self.taps), *((tap, tap + self.stride) for tap in self.paired_taps)]


def build_axis_terms(window_size: int, stride: int) -> AxisTerms:
    """Return the terms with the most pairs for a window of `window_size` taps."""
    unpartnered_taps = [tap for tap in range(window_size) if tap // stride % 2 == 0]
    paired_taps = tuple(tap for tap in unpartnered_taps if tap + stride < window_size)
    return AxisTerms(stride, paired_taps, tuple(tap for tap in unpartnered_taps if tap not in paired_taps))
