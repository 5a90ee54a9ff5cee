"""Plans the small buffers that replace those which only one cascade uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from ...graph.tensor import round_up
from ...kernels.view import Buffer

MAX_RING_FRACTION = 0.7
"""A ring that holds more of its buffer saves too little memory to pay for its copies and waits."""


class Window(NamedTuple):
    """A small `buffer` that holds the bytes of a large buffer from `starts[band]` during each band."""

    buffer: Buffer
    starts: Sequence[int]
    reuse_distance: int = 0
    """For a ring, the fewest bands between one that accesses some memory and one that overwrites it."""


class HaloCopy(NamedTuple):
    """A copy of some `rows` of a tensor, to or from the rows of its halo buffer that start at `position`."""

    band: int
    rows: range
    position: int


def find_halos(computed_rows: Sequence[range], read_rows: Sequence[Sequence[range]]) -> list[range]:
    """Return the rows of a tensor that exist at the end of each band, from the first that a later band reads.

    Each argument has an element for each band.
    """
    halos, first_read = [], computed_rows[-1].stop
    for rows, reads in zip(reversed(computed_rows), reversed(read_rows)):
        halos.append(range(first_read, rows.stop))
        first_read = min([first_read, *(read.start for read in reads)])
    return halos[::-1]


def plan_thread_local_window(spans: Mapping[int, range], band_count: int) -> Window:
    """Return the window that holds only the bytes of one band. `spans` has the range that each band accesses."""
    starts = [spans.get(band, range(0)).start for band in range(band_count)]
    return Window(Buffer(max(map(len, spans.values()), default=0)), starts)


def plan_ring(buffer: Buffer, spans: Mapping[int, range], band_count: int, min_reuse_distance: int) -> Window | None:
    """Return the smallest window of `buffer` that all threads can share, or None if it would not be much smaller.

    The window holds the `spans` of several consecutive bands. The next band wraps around: it starts at the window's
    start again, and copies its halos there. `min_reuse_distance` bands can use the window at the same time.
    """
    if not spans:
        return None
    bands = range(min(spans), max(spans) + 1)
    # A span is extended to the bytes that earlier bands have written and that later ones read.
    starts = list(accumulate((spans[band].start if band in spans else buffer.size for band in reversed(bands)), min))
    starts.reverse()
    stops = list(accumulate((spans[band].stop if band in spans else 0 for band in bands), max))
    for period in range(min_reuse_distance, len(bands)):
        origins = [starts[index - index % period] for index in range(len(bands))]
        size = max(stop - origin for stop, origin in zip(stops, origins))
        if size > MAX_RING_FRACTION * buffer.size:
            break
        reuse_distance = period
        for index in range(period, len(bands)):
            wrap_index = index - index % period  # That band also reads its halos from before the wrap.
            overwritten_stop = stops[index] - origins[index] + origins[wrap_index - 1]
            for earlier_index in range(index - reuse_distance + 1, wrap_index + 1):
                if starts[earlier_index] < overwritten_stop:
                    reuse_distance = index - earlier_index
        if reuse_distance >= min_reuse_distance:
            all_origins = [origins[0]] * bands.start + origins + [origins[-1]] * (band_count - bands.stop)
            return Window(Buffer(size), all_origins, reuse_distance)
    return None


def plan_halo_queue(
    computed_rows: Sequence[range], halos: Sequence[range], read_rows: Sequence[Sequence[range]]
) -> tuple[int, list[HaloCopy], list[HaloCopy]]:
    """Plan the circular buffer that passes the rows of a thread-local tensor to the later bands that read them.

    Each argument has an element for each band. A band loads only the rows that it reads, and then stores only those
    that it has computed. Return the capacity in rows, the loads and the stores.
    """
    stored_rows = [range(max(rows.start, halo.start), halo.stop) for rows, halo in zip(computed_rows, halos)]
    indices = {row: index for index, row in enumerate(row for rows in stored_rows for row in rows)}
    # With whole stores from a middle band's position 0, most stores do not wrap around.
    typical_store = max(stored_rows[len(stored_rows) // 2 :], key=len) or max(stored_rows, key=len)
    capacity = round_up(max(map(len, halos)), len(typical_store))

    def split_at_wrap(band: int, rows: range) -> list[HaloCopy]:
        if not rows:
            return []
        position = (indices[rows.start] - indices[typical_store.start]) % capacity
        parts = [HaloCopy(band, rows[: capacity - position], position), HaloCopy(band, rows[capacity - position :], 0)]
        return [part for part in parts if part.rows]

    loads, stores = [], []
    for band, rows in enumerate(computed_rows):
        loaded_stop = 0
        for read in sorted(read_rows[band], key=lambda read: read.start):
            loads += split_at_wrap(band, range(max(read.start, loaded_stop), min(read.stop, rows.start)))
            loaded_stop = max(loaded_stop, read.stop)
        stores += split_at_wrap(band, stored_rows[band])
    return capacity, loads, stores
