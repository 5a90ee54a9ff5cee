"""Cascades: consecutive groups that run depth-first, one band of rows at a time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ....graph.layers import Depthwise, InsertSlices, Rearrangement
from ....graph.tensor import Tensor, ceil_div, round_up
from .choices import Band
from .groups import GroupRegions, LayerGroup

MAX_GRANULE = 7
RING_THREAD_COUNT = 4
"""The number of threads that a ring has room for. Further threads would wait for it."""


@dataclass(frozen=True)
class Cascade:
    """Groups that each compute one band of their output before any computes the next band."""

    groups: Sequence[LayerGroup]
    band_rows: int
    """The number of rows of the last group's output in each band."""
    axes: Sequence[int]
    """The axis of each group's output that is divided into bands."""
    tile_rows: Sequence[int]
    """The `MemoryRequirements.tile_rows` of each group."""
    is_distributed: bool = True
    """Whether each band runs on one thread. Otherwise the bands run in turn, and all threads share each launch."""
    copies_halos: bool = True
    """Whether a tensor that has a halo is thread-local. Otherwise it is a ring that the threads share."""
    group_cycles: Sequence[float] = ()
    """The estimated time of each group, which sizes the rings."""

    @cached_property
    def regions(self) -> list[GroupRegions]:
        return [group.infer_regions(axis) for group, axis in zip(self.groups, self.axes)]

    @cached_property
    def bands(self) -> list[list[range]]:
        """The rows that each group computes in each band, indexed by [band][group]. Every row is computed once.

        An early group runs ahead of the last one. It gains that lead in bands of the usual size, in which the later
        groups have no rows yet, since the other threads would have to wait for one large first band.
        """
        all_stops = [self._compute_stops(0)]
        while max(all_stops[0]) > 0:
            all_stops.insert(0, self._compute_stops(-len(all_stops) * self.band_rows))
        all_stops += map(self._compute_stops, range(self.band_rows, self._heights[-1], self.band_rows))
        all_stops.append(self._heights)
        bands, starts = [], [0] * len(self.groups)
        for unclamped_stops in all_stops:
            stops = [min(max(bounds), height) for *bounds, height in zip(starts, unclamped_stops, self._heights)]
            if stops != starts:
                bands.append(list(map(range, starts, stops)))
            starts = stops
        return bands

    def find_typical_bands(self) -> dict[LayerGroup, Band]:
        """Return the band of each group that has the most frequent number of rows."""
        typical_bands = {}
        for group, group_bands, granule in zip(self.groups, zip(*self.bands), self._granules):
            row_counts = Counter(len(rows) for rows in group_bands if rows)
            typical_bands[group] = Band(max(row_counts, key=lambda count: count * row_counts[count]), granule)
        return typical_bands

    @cached_property
    def _heights(self) -> list[int]:
        return [group.output.shape[axis] for group, axis in zip(self.groups, self.axes)]

    @cached_property
    def _granules(self) -> list[int]:
        return [choose_granule(round(self.band_rows * height / self._heights[-1])) for height in self._heights]

    @cached_property
    def _row_multiples(self) -> list[int]:
        multiples = []
        for group, axis, granule, tile_rows in zip(self.groups, self.axes, self._granules, self.tile_rows):
            if axis != 1:  # Tiles span rows only along an image's height.
                multiples.append(1)
            elif group.has_layer(Depthwise):  # Only the first and the last band then have a partial tile.
                multiples.append(granule if granule % 2 else 2)
            else:
                multiples.append(tile_rows)
        return multiples

    @cached_property
    def _eager_indices(self) -> list[int]:
        """The groups that compute every row whose inputs are ready, and not only those that their consumers need.

        Whole tiles give a producer surplus rows. These groups move them to a smaller halo, or to one that is copied
        anyway.
        """
        outputs = {group.output for group in self.groups}
        indices = []
        for index, (group, regions) in enumerate(zip(self.groups[:-1], self.regions)):
            inputs = [region for region in regions.sliced[1:] if region.tensor in outputs]
            if not inputs or any(region.table for region in inputs) or isinstance(group.root, Rearrangement):
                continue
            is_smaller = group.output.size <= sum(region.tensor.size for region in inputs)
            if self._row_multiples[index] == 1 and (is_smaller or isinstance(group.root, InsertSlices)):
                indices.append(index)
        return indices

    def _compute_stops(self, progress: int) -> list[int]:
        """Return the end of each group's rows when the last group reaches `progress`. They may be out of bounds."""
        stops: dict[Tensor, int] = {}
        for index in reversed(range(len(self.groups))):
            output = self.groups[index].output
            # A group without a consumer advances in proportion to the last one.
            stop = stops.get(output, ceil_div(self._heights[index] * progress, self._heights[-1]))
            stops[output] = round_up(stop, self._row_multiples[index])
            for region in self.regions[index].sliced[1:]:
                required_stop = region.extrapolate_stop(stops[output])
                stops[region.tensor] = max(stops.get(region.tensor, required_stop), required_stop)
        stops = {group.output: stops[group.output] for group in self.groups}
        for index in self._eager_indices:
            stops[self.groups[index].output] = min(
                (stops[region.tensor] * region.spacing - region.offset - region.span) // region.step + 1
                for region in self.regions[index].sliced[1:]
                if region.tensor in stops
            )
        return list(stops.values())


def count_ring_bands(busy_fraction: float) -> int:
    """Return how many bands a ring must hold at once, if each uses it for `busy_fraction` of its time."""
    return max(math.ceil(RING_THREAD_COUNT * busy_fraction), 2)


def choose_granule(row_count: int) -> int:
    """Return the number of rows that the tiles of a depthwise layer should divide, in bands of `row_count`."""
    return max(row_count, 1) if row_count <= MAX_GRANULE else math.gcd(row_count, 4)
