"""Assigns each intermediate buffer an offset in one arena, by the buffers' lifetimes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from itertools import accumulate

import numpy as np

from ...graph.sizes import get_size_estimate, is_symbolic, symbolic_max
from ...graph.tensor import round_up
from ...kernels.view import Buffer
from ...runtime.memory import ALIGNMENT

Lifetimes = Mapping[Buffer, tuple[int, int]]
"""The indices of the first and the last stage that use each buffer."""


def plan_arena(lifetimes: Lifetimes) -> tuple[dict[Buffer, int], int]:
    """Return offsets at which buffers with overlapping `lifetimes` do not overlap, and the arena's size in bytes.

    Each buffer, from the largest down, takes the lowest gap that fits. Symbolic buffers keep the order that their size
    estimates give them: each starts at the highest end of the simultaneously live buffers below it.
    """
    buffers = sorted(lifetimes, key=lambda buffer: -get_size_estimate(buffer.size))
    first_uses, last_uses = np.array([lifetimes[buffer] for buffer in buffers], int).reshape(-1, 2).T
    starts, stops = np.zeros((2, len(buffers)), int)
    for index, buffer in enumerate(buffers):
        size = get_size_estimate(buffer.size)
        is_overlapping = (first_uses[:index] <= last_uses[index]) & (last_uses[:index] >= first_uses[index])
        [overlapping] = np.nonzero(is_overlapping)
        offset = 0
        for start, stop in sorted(zip(starts[overlapping].tolist(), stops[overlapping].tolist())):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        starts[index], stops[index] = offset, round_up(offset + size, ALIGNMENT)
    if not is_symbolic(*(buffer.size for buffer in buffers)):
        return dict(zip(buffers, starts.tolist())), int(stops.max(initial=0))

    offsets: dict[Buffer, int] = {}
    symbolic_stops: dict[int, int] = {}
    for index in np.argsort(starts, kind="stable").tolist():
        live = np.flatnonzero((first_uses <= last_uses[index]) & (last_uses >= first_uses[index])).tolist()
        lower_stops = dict.fromkeys(symbolic_stops[other] for other in live if other in symbolic_stops)
        offset = reduce(symbolic_max, lower_stops, 0)
        offsets[buffers[index]] = offset
        symbolic_stops[index] = offset + round_up(buffers[index].size, ALIGNMENT)
    return offsets, reduce(symbolic_max, dict.fromkeys(symbolic_stops.values()), 0)


def plan_whole_buffers(lifetimes: Lifetimes) -> tuple[dict[Buffer, int], int]:
    """Return the same as `plan_arena`, but reuse only whole buffers, which is easier to follow in a memory dump."""
    slots: list[list[Buffer]] = []
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.size):
        first_use, last_use = lifetimes[buffer]
        for slot in slots:
            if all(lifetimes[other][1] < first_use or last_use < lifetimes[other][0] for other in slot):
                slot.append(buffer)
                break
        else:
            slots.append([buffer])
    *starts, arena_bytes = accumulate((round_up(slot[0].size, ALIGNMENT) for slot in slots), initial=0)
    return {buffer: start for slot, start in zip(slots, starts) for buffer in slot}, arena_bytes


PLANNERS = {"offsets": plan_arena, "buffers": plan_whole_buffers}
"""The planner for each value of `Settings.memory_plan`."""
