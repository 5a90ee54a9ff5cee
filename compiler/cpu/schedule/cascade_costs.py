"""Estimates what a group costs alone and in a cascade, apart from its arithmetic and the first read of its weights.

A cost is in cycles, summed over the threads, of a core that issues two vector multiply-adds in each. A program does not
know its thread count, so a cost is the mean over `THREAD_COUNT_WEIGHTS`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ....graph.tensor import ceil_div
from ....runtime.threads import MAX_THREAD_LOCAL_BYTES
from ...settings import Settings
from .cascade import RING_THREAD_COUNT, count_ring_bands

THREAD_COUNT_WEIGHTS = {1: 0.3, 2: 0.15, 4: 0.5, 8: 0.05}
BARRIER_CYCLES = 6000
"""The time that four cores lose at the end of a stage: a little under a microsecond each."""
MAX_BARRIER_FRACTION = 0.03
"""The limit on a barrier's cost relative to its stage, which keeps a cascade from slowing down a single thread."""
STAGE_IMBALANCE = 0.03
"""The fraction of a stage for which threads are idle because its items do not divide evenly."""
LAUNCH_CYCLES = 150
"""The driver's time for one launch in one band, and the kernel's prologue."""
COPY_CYCLES_PER_BYTE = 0.1
SHARED_CACHE_CYCLES_PER_BYTE = 0.03
"""The cost of moving a byte between a core's own cache and the shared one."""
MIN_OVERHEAD_CACHE_BYTES = 2**18
"""Fixed overheads shrink with a smaller cache than this, so that a tiny cache makes cascades in a tiny graph."""


class Traffic(NamedTuple):
    """The transfers of the buffers that a cascade, or a group alone, shares with other groups."""

    byte_count: float = 0
    certain_bytes: float = 0
    """The bytes that pass to or from memory because of the groups that run between their uses."""
    possible_bytes: float = 0
    """The further bytes that do so if the cascade or the group itself overflows the cache."""

    def add(self, other: Traffic, sign: int = 1) -> Traffic:
        return Traffic(
            self.byte_count + sign * other.byte_count,
            self.certain_bytes + sign * other.certain_bytes,
            self.possible_bytes + sign * other.possible_bytes,
        )


class HaloedBuffer(NamedTuple):
    """A buffer that only one cascade uses, some of whose rows pass from one band to later ones."""

    byte_count: float
    halo_bytes: float
    halo_span_bytes: float
    """The halo's rows in the whole width of the buffer, which may be a concatenation."""
    max_loaded_bands: float
    """A band reads no more of the halo than this many times its own rows."""
    busy_cycles: float
    """The time of the groups from the buffer's first use to its last."""


@dataclass
class LiveBytes:
    """The thread-local bytes that the groups of a cascade access."""

    peak: float = 0
    integral: float = 0
    """The sum over the groups of their bytes times their cycles."""

    def add_group(self, byte_count: float, cycles: float) -> None:
        self.peak = max(self.peak, byte_count)
        self.integral += byte_count * cycles


@dataclass
class CascadeFootprint:
    """The work and the memory of a cascade. The sizes are those of whole tensors, and not of one band."""

    shared: Traffic = Traffic()  # noqa: RUF009
    private_bytes: float = 0
    """The buffers that only the cascade uses, and the scratch memory of its methods."""
    haloed_bytes: float = 0
    """The private buffers that have a halo."""
    halos: list[HaloedBuffer] = field(default_factory=list)
    live_with_queues: LiveBytes = field(default_factory=LiveBytes)
    live_with_rings: LiveBytes = field(default_factory=LiveBytes)
    thread_scratch_bytes: float = 0
    fixed_bytes: float = 0
    """The weights and the other inputs that every band reads whole."""
    cycles: float = 0
    cycles_per_band: float = 0
    """The loss to partial tiles that each band adds."""
    launch_count: int = 0
    lead_fraction: float = 0
    """The largest fraction of its height by which a group runs ahead of the last one."""


class CascadeCostModel:
    """The costs on one target, whose caches are scaled by the tuned `band_scale`."""

    def __init__(self, settings: Settings) -> None:
        isa, scale = settings.target.isa, settings.tuned.band_scale
        self.cache_bytes = isa.band_bytes * scale
        self._core_cache_bytes = isa.core_cache_bytes * scale
        self._transfer_cycles_per_byte = isa.costs.core_transfer / (2 * isa.vector_bytes)
        self._overhead_scale = min(self.cache_bytes / MIN_OVERHEAD_CACHE_BYTES, 1)
        self._memory_cycles_per_byte = isa.costs.weight_fetch / (2 * isa.vector_bytes) / self._overhead_scale

    def estimate_miss_rate(self, reuse_distance: float) -> float:
        """Return the fraction of some data that is evicted if `reuse_distance` bytes are accessed before its reuse."""
        return _compute_ramp(reuse_distance / self.cache_bytes, 0.3, 1.1)

    def estimate_barriers(self, stage_count: float, cycles: float) -> float:
        """Return the idle time of the threads at the ends of `stage_count` stages, which take `cycles` together."""
        return min(stage_count * BARRIER_CYCLES, MAX_BARRIER_FRACTION * cycles) + STAGE_IMBALANCE * cycles

    def estimate_traffic(self, traffic: Traffic, other_bytes: float) -> float:
        """Return the cost of `traffic`, if `other_bytes` share the cache with it."""
        miss_rate = self.estimate_miss_rate(traffic.byte_count + other_bytes)
        cost = (traffic.certain_bytes + miss_rate * traffic.possible_bytes) * self._memory_cycles_per_byte
        if self._core_cache_bytes:
            core_miss_rate = _compute_ramp(traffic.byte_count / self._core_cache_bytes, 0.5, 4)
            cost += traffic.byte_count * core_miss_rate * SHARED_CACHE_CYCLES_PER_BYTE
        # Another core has last used about half of the memory that a thread reads or writes.
        return cost + traffic.byte_count / 2 * self._transfer_cycles_per_byte

    def estimate_rereads(self, byte_count: float, pass_count: int) -> float:
        """Return the cost of all but the first of `pass_count` passes over `byte_count` bytes."""
        miss_rate = _compute_ramp(byte_count / self.cache_bytes, 0.6, 1)
        return (pass_count - 1) * byte_count * miss_rate * self._memory_cycles_per_byte

    def estimate_max_gain(self, footprint: CascadeFootprint) -> float:
        """Return roughly the most that a cascade's cost, relative to other plans, falls as it grows."""
        traffic_cost = self.estimate_traffic(footprint.shared, self.cache_bytes / 2)
        return 5 * traffic_cost + 0.15 * footprint.cycles / (1 + len(footprint.halos))

    def estimate_cascade(
        self, footprint: CascadeFootprint, height: int, band_rows: int, copies_halos: bool, cost_limit: float
    ) -> float:
        """Return the cost of a cascade that divides the `height` rows of its last group into bands of `band_rows`.

        If the cost exceeds `cost_limit`, the result may be a lower bound that also exceeds it.
        """
        band_count, band_fraction = ceil_div(height, band_rows), band_rows / height
        halo_bytes = copied_bytes = max_loaded_bytes = ring_bytes = 0.0
        for tensor_bytes, halo, halo_span, max_loaded_bands, busy_cycles in footprint.halos:
            band_bytes = tensor_bytes * band_fraction
            if copies_halos:  # A band stores no more than it computes, and a long halo is only a delay.
                loaded_bytes = min(halo, band_bytes + halo / 2, max_loaded_bands * band_bytes)
                halo_bytes += halo
                copied_bytes += min(halo, band_bytes) + loaded_bytes
                max_loaded_bytes = max(max_loaded_bytes, loaded_bytes)
                continue
            period_bytes = count_ring_bands(busy_cycles / footprint.cycles) * band_bytes + halo_span
            ring_bytes += min(period_bytes + halo_span, tensor_bytes)
            if period_bytes + halo_span < tensor_bytes:
                copied_bytes += halo * band_bytes / period_bytes
        live, local_bytes = footprint.live_with_queues, footprint.private_bytes
        if not copies_halos:
            live, local_bytes = footprint.live_with_rings, local_bytes - footprint.haloed_bytes
        peak_bytes = min(live.peak, local_bytes) * band_fraction + max_loaded_bytes
        mean_bytes = min(live.integral / footprint.cycles, local_bytes) * band_fraction + max_loaded_bytes / 2
        if 2 * peak_bytes > MAX_THREAD_LOCAL_BYTES:
            return math.inf
        peak_bytes += footprint.thread_scratch_bytes
        mean_bytes += footprint.thread_scratch_bytes / 2
        resident_bytes = footprint.fixed_bytes + halo_bytes + ring_bytes
        working_bytes = resident_bytes + peak_bytes + footprint.shared.byte_count * band_fraction

        cost = self.estimate_traffic(footprint.shared, resident_bytes + peak_bytes)
        cost += (ring_bytes + halo_bytes) * self._memory_cycles_per_byte * self.estimate_miss_rate(working_bytes)
        cost += min(BARRIER_CYCLES, MAX_BARRIER_FRACTION * footprint.cycles)
        band_cycles = footprint.launch_count * LAUNCH_CYCLES * self._overhead_scale + footprint.cycles_per_band
        cost += band_count * (band_cycles + copied_bytes * COPY_CYCLES_PER_BYTE)
        transferred_bytes = band_count * copied_bytes + (0 if copies_halos else footprint.haloed_bytes)
        cost += transferred_bytes * self._transfer_cycles_per_byte
        if self._core_cache_bytes:
            core_bytes = 2 * local_bytes * _compute_ramp(peak_bytes / self._core_cache_bytes, 0.5, 2.5)
            core_bytes += (
                band_count * footprint.fixed_bytes * _compute_ramp(working_bytes / self._core_cache_bytes, 0.6, 1.2) / 2
            )
            cost += core_bytes * SHARED_CACHE_CYCLES_PER_BYTE

        # Bands that start at different groups end at different times, and fill the gaps in the last round.
        unevenness = max(1 - footprint.lead_fraction * band_count / 3, 0)
        for thread_count, weight in THREAD_COUNT_WEIGHTS.items():
            if cost > cost_limit:
                break
            round_count = ceil_div(band_count, thread_count)
            idle_fraction = max(
                unevenness * (round_count * thread_count * band_fraction - 1),
                (thread_count - 1) * band_fraction / 8,
                thread_count * band_fraction - 1,
            )
            if ring_bytes and thread_count > RING_THREAD_COUNT and ring_bytes < footprint.haloed_bytes:
                idle_fraction = max(idle_fraction, 0.3)
            # The shared cache holds what the cores' own caches evict. A machine with more cores has more of it.
            other_count = min(thread_count, 4) - 1
            capacity = self.cache_bytes + other_count * self._core_cache_bytes
            occupancy = max((working_bytes + other_count * mean_bytes) / capacity, working_bytes / self.cache_bytes)
            miss_rate = _compute_ramp(occupancy, 0.75, 1.25)
            memory_bytes = round_count * (footprint.fixed_bytes + 2 * halo_bytes) + band_count * mean_bytes
            if not copies_halos:
                memory_bytes += 2 * footprint.haloed_bytes
            memory_bytes *= miss_rate
            memory_bytes += (
                2 * local_bytes * _compute_ramp((peak_bytes + other_count * mean_bytes) / capacity, 0.7, 1.5)
            )
            cost += weight * (idle_fraction * footprint.cycles + memory_bytes * self._memory_cycles_per_byte)
        return cost


def _compute_ramp(value: float, start: float, stop: float) -> float:
    """Return 0 for a `value` up to `start`, 1 from `stop`, and a linear interpolation in between."""
    if value <= start:
        return 0
    return 1 if value >= stop else (value - start) / (stop - start)
