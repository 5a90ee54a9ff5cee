"""The stage of a cascade, whose unit of work for a thread is a band. `runtime/records.py` has its encoding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...kernels.cpu.axes import Strides
from ...kernels.cpu.loop_nest import Launch, Stage
from ...kernels.view import Buffer
from .schedule.groups import LayerGroup


class BandRange(NamedTuple):
    """The `stages` that each of `bands` runs in order. Their offsets are those of the first band."""

    bands: range
    stages: list[Stage]
    byte_strides: Mapping[Buffer, int]
    """The distance by which the operands in a buffer advance with each band."""

    @property
    def launches(self) -> list[Launch]:
        return [launch for stage in self.stages for launch in stage]

    def get_band_stages(self, band: int) -> list[Stage]:
        """Return `stages` with the offsets of `band`."""
        iteration = band - self.bands.start

        def shift_launch(launch: Launch) -> Launch:
            offsets = Strides(launch.byte_offsets)
            for name, view in launch.operands.items():
                offsets[name] += iteration * self.byte_strides.get(view.buffer, 0)
            return launch._replace(byte_offsets=offsets)

        return [list(map(shift_launch, stage)) for stage in self.stages]


class BandWait(NamedTuple):
    """A wait until the band that is `band_distance` earlier has left the ordered section of `group`."""

    group: LayerGroup
    band_distance: int


class Section(NamedTuple):
    """The computation of `group`, or the exchange of its halo, for all the bands."""

    group: LayerGroup
    ranges: list[BandRange]
    wait: BandWait | None = None
    """What a band waits for before it enters the section."""

    @property
    def is_ordered(self) -> bool:
        """Whether a band enters the section only after the previous band has left it."""
        return self.wait == BandWait(self.group, 1)

    def list_buffers(self) -> list[Buffer]:
        launches = (launch for band_range in self.ranges for launch in band_range.launches)
        return [view.buffer for launch in launches for view in launch.operands.values()]


class CascadeStage(list[Launch]):
    """A stage in which each band runs `sections` in order, on one thread. As a list, it holds all their launches."""

    def __init__(
        self,
        sections: Sequence[Section],
        band_count: int,
        thread_local_offsets: Mapping[Buffer, int],
        thread_local_bytes: int,
    ) -> None:
        self.sections = sections
        self.band_count = band_count
        self.thread_local_offsets = thread_local_offsets
        self.caller_memory = Buffer(thread_local_bytes)
        """The thread-local memory of the caller. In the arena, it reuses addresses that are in the cache."""
        self.ranges = [band_range for section in sections for band_range in section.ranges]
        super().__init__(launch for band_range in self.ranges for launch in band_range.launches)

    def iter_bands(self) -> Iterator[tuple[LayerGroup, list[Stage]]]:
        """Yield the groups and their ordinary stages, in the order in which a single thread runs them."""
        for band in range(self.band_count):
            for section in self.sections:
                for band_range in section.ranges:
                    if band in band_range.bands:
                        yield section.group, band_range.get_band_stages(band)

    def iter_serial_stages(self) -> Iterator[Stage]:
        return (stage for _, stages in self.iter_bands() for stage in stages)
