"""The records in which a group of layers describes its candidate methods to the scheduler."""

from __future__ import annotations

from typing import NamedTuple

from ....kernels.cpu.loop_nest import Method


class Band(NamedTuple):
    """The band in which a group runs as part of a cascade."""

    row_count: int
    """The most frequent number of rows."""
    granule: int
    """The number of rows that the tiles of a depthwise layer should divide."""


class BandLimit(NamedTuple):
    """A limit of `row_count` output rows along `axis` for each band, which keeps a method's scratch in the cache."""

    axis: int
    row_count: int


class Candidate(NamedTuple):
    """A method for a group, with its estimated cost."""

    method: Method
    cost: float
    """The cost is comparable only among the candidates of one group."""
    rounding: tuple[object, ...] = ()
    """All that determines the order of a float sum. Candidates with equal `rounding` give the same bits."""
    band_limit: BandLimit | None = None
    """The band that `cost` assumes. It applies if the group is in no cascade with other groups."""


class MemoryRequirements(NamedTuple):
    """The memory that a method uses besides the group's input and output tensors."""

    weight_bytes: int = 0
    input_passes: int = 1
    scratch_bytes: int = 0
    """The scratch memory for the whole output as one band."""
    thread_scratch_bytes: int = 0
    """The scratch memory of each thread's kernel, which does not shrink with the band."""
    stage_count: int = 1
    tile_rows: int = 1
    """Bands must start at multiples of this, because the method's tiles determine its rounding."""
    setup_positions: float = 0
    """The work that each item repeats, such as transforming weights, as a number of positions of the direct method."""
    item_positions: int = 1
    """The positions that share that work outside a cascade. In one, no more than a band's do."""
