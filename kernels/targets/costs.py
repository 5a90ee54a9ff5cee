"""The parameters of the scheduler's cost model for one CPU."""

from __future__ import annotations

from typing import NamedTuple


class Costs(NamedTuple):
    """The cost of each operation on one register, in units of the issue time of a vector multiply-add."""

    load: float = 0.4
    stall: float = 0
    """The extra cost of a multiply that waits for the previous one, on an in-order core."""
    lookup: float = 20
    """The cost of a lookup in a 256-byte table."""
    transposition: float = 6
    sparse_product: float = 1.15
    """The cost of a multiply-add in a sparse kernel, which needs a load of its own."""
    widening: float = 2
    """The delay that unpacking low-bit weights adds to the multiplies."""
    transform: float = 6
    """The cost of transforming one value into or out of the Winograd domain."""
    weight_transform: float = 5
    """The cost of transforming weights into the Winograd domain, per transformed value."""
    byte_products: float = 8
    """The number of 8-bit products that the direct method sums in one unit of time, on a CPU with no dot product."""
    weight_fetch: float = 10
    """The cost of reading a weight from DRAM: the ratio of all cores' multiply-add rate to the floats they stream."""
    core_transfer: float = 0
    """The cost of moving a register's worth of data from one core's own L2 cache to another's."""
    cache_bytes: int = 8 * 2**20
    """The last-level cache size of a typical board. It is not detected, since it selects methods and so rounding."""
