"""Divides the long sums of a register tile into accumulation blocks, to avoid overflow or to limit rounding error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...graph.tensor import BOOL, DType
from ..language import Value


class Totals:
    """Sums all the blocks directly in the accumulators `sums`, which hold the totals after `finish`."""

    def __init__(self, sums: list[Value]) -> None:
        self._sums = sums
        self.state: list[Value] = []
        """The values that each loop around `accumulate_block` must carry, besides `sums`."""

    @contextmanager
    def accumulate_block(self) -> Iterator[None]:
        """Enclose the code that adds one block of products to `sums`."""
        yield

    def finish(self) -> None:
        """Put the totals in `sums`."""


class _WideTotals(Totals):
    """Holds the totals on the stack, as the wider type `dtype`."""

    def __init__(self, sums: list[Value], dtype: DType) -> None:
        super().__init__(sums)
        self._slots = [total.function.alloca(dtype, total.lanes) for total in sums]
        for slot, total in zip(self._slots, sums):
            slot.store(total.cast(dtype))

    @contextmanager
    def accumulate_block(self) -> Iterator[None]:
        self._sums[:] = [total.constant_like(0) for total in self._sums]
        yield
        for slot, subtotal in zip(self._slots, self._sums):
            slot.store(slot.load(subtotal.lanes) + subtotal.cast(slot.dtype))

    def finish(self) -> None:
        self._sums[:] = [slot.load(total.lanes) for slot, total in zip(self._slots, self._sums)]


class _SpilledTotals(Totals):
    """Holds the totals in `sums` between blocks, and on the stack during each block but the first."""

    def __init__(self, sums: list[Value]) -> None:
        super().__init__(sums)
        self._start = sums[0].function.alloca(sums[0].dtype, len(sums) * sums[0].lanes)
        self.state = [sums[0].function.make_constant(0, BOOL)]

    @contextmanager
    def accumulate_block(self) -> Iterator[None]:
        sums, [has_previous_block] = self._sums, self.state
        function, lanes = sums[0].function, sums[0].lanes
        slots = [self._start + index * lanes for index in range(len(sums))]
        with function.if_then(has_previous_block, sums):
            for slot, total in zip(slots, sums):
                slot.store(total)
            clear_accumulators(sums)
        yield
        with function.if_then(has_previous_block, sums):
            sums[:] = [subtotal + slot.load(lanes) for slot, subtotal in zip(slots, sums)]
        self.state[0] = function.make_constant(1, BOOL)


def clear_accumulators(sums: list[Value]) -> None:
    """Load zeros into `sums`. Zeroing a register would occupy a vector pipe, and a load does not."""
    sums[:] = [total.function.reload_constant(total.constant_like(0)) for total in sums]


def make_totals(sums: list[Value], dtype: DType) -> Totals:
    """Return the totals of type `dtype` for the accumulators `sums`, which start from zero in each later block."""
    return _SpilledTotals(sums) if dtype == sums[0].dtype else _WideTotals(sums, dtype)
