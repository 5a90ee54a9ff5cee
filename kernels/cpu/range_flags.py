"""The kernels that find out whether a layer's values lie within the range of float16.

A layer has an overflow flag, an underflow flag, and a flag for an output that is not tiny. It is out of range if it has
overflowed, or if it has underflowed and all its finite outputs are tiny. No flag depends on how the work is
divided.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from ...graph.sizes import get_size_estimate
from ...graph.tensor import F16, I16, I32, U8
from ..language import Value
from ..targets.portable import InstructionSet
from ..view import View
from .axes import UNIT_AXIS, Axis, make_axes, merge_axes
from .exception_flags import set_flag
from .loop_nest import Cursor, Kernel, Launch, is_static, make_launch

TINY_MAGNITUDE = 2.0**-12
"""Float16's subnormals are 2**-24 apart, so a long sum that stays below this loses over 1% to their rounding."""
WINOGRAD_TINY_MAGNITUDE = 2.0**-9
"""The same bound for the output of a Winograd convolution, whose output transform amplifies the errors of its sums."""
HUGE_MAGNITUDE = 2.0**15
"""Half of float16's range, which leaves a margin for partial sums and for the next input."""
_SCAN_BYTES = 16


@dataclass(frozen=True)
class MagnitudeScan(Kernel):
    """Sets `not_tiny` at the first finite element of `source` that reaches `tiny_magnitude`, usually an early one.

    If `is_measuring`, it reads every element, and also sets `huge` and `nonzero` for such finite values.
    """

    axes: tuple[Axis, ...]
    tiny_magnitude: float
    is_measuring: bool

    def has_work(self, cursor: Cursor) -> Value | None:
        return None if self.is_measuring else cursor["not_tiny"][0].equals(0)

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        *outer_axes, axis = self.axes
        stride = axis.strides["source"]
        lanes = _SCAN_BYTES // cursor["source"].dtype.itemsize if is_static(stride) and stride == 1 else 1
        for row in cursor.iter_axes(outer_axes):
            vector_count = axis.extent // lanes
            for position in row.iter_axis(axis.with_step(lanes, vector_count)):
                self._emit_tests(position, lanes)
            if lanes > 1:
                tail = row.advance(axis, vector_count * lanes)
                for position in tail.iter_axis(axis.with_extent(axis.extent % lanes)):
                    self._emit_tests(position, 1)

    def _emit_tests(self, cursor: Cursor, lanes: int) -> None:
        """Emit the tests of `lanes` elements. They compare bits, which orders NaN last and flushes no subnormal."""
        function, dtype = cursor.function, cursor["source"].dtype
        integer_dtype = I16 if dtype == F16 else I32
        magnitudes = cursor["source"].cast(integer_dtype).load(lanes) & int(np.iinfo(integer_dtype).max)

        def is_below(bound: float) -> Value:
            return magnitudes < int(np.array(bound, dtype).view(integer_dtype))

        is_finite = is_below(np.inf)
        conditions = {"not_tiny": ~is_below(self.tiny_magnitude) & is_finite}
        if self.is_measuring:
            conditions["huge"] = ~is_below(HUGE_MAGNITUDE) & is_finite
            conditions["nonzero"] = magnitudes.differs(0) & is_finite
        for name, condition in conditions.items():
            with function.if_then(condition.reduce_or() if lanes > 1 else condition):
                set_flag(cursor[name])
                if not self.is_measuring:
                    function.emit_return()


@dataclass(frozen=True)
class RangeSummary(Kernel):
    """Sets `out_of_range` for each of `layer_count` layers, and `any_out_of_range`. It clears the layers' flags."""

    layer_count: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        function = cursor.function
        zero = function.make_constant(0, U8, _SCAN_BYTES)
        total = [zero]
        for index in function.for_range(function.make_constant(self.layer_count // _SCAN_BYTES, I32), total):
            offset = index * _SCAN_BYTES
            flags = [cursor[name] + offset for name in ("overflow", "underflow", "not_tiny")]
            overflow, underflow, not_tiny = (flag.load(_SCAN_BYTES) for flag in flags)
            result = overflow | underflow & ~not_tiny
            (cursor["out_of_range"] + offset).store(result)
            total[0] |= result
            for flag in flags:
                flag.store(zero)
        cursor["any_out_of_range"][0] = total[0].differs(0).reduce_or().cast(U8)


def get_flag_array_length(layer_count: int) -> int:
    """Return the length of the flag arrays for `layer_count` layers, which is a whole number of vectors."""
    return layer_count + -layer_count % _SCAN_BYTES


def lower_magnitude_scan(source: View, flags: dict[str, View], tiny_magnitude: float = TINY_MAGNITUDE) -> Launch:
    """Return a `MagnitudeScan` of `source` as one item. It measures if `flags` has `huge` and `nonzero`."""
    axes = make_axes({"source": source}, source.shape)
    axes.sort(key=lambda axis: -abs(get_size_estimate(axis.strides["source"])))
    kernel = partial(
        MagnitudeScan,
        axes=tuple(merge_axes(axes) or [UNIT_AXIS]),
        tiny_magnitude=tiny_magnitude,
        is_measuring="huge" in flags,
    )
    return make_launch(kernel, {"source": source, **flags}, [], cycles_per_item=1)


def lower_range_summary(flags: dict[str, View]) -> Launch:
    """Return a `RangeSummary` of the arrays `flags`."""
    return make_launch(partial(RangeSummary, layer_count=flags["overflow"].shape[0]), flags, [], cycles_per_item=1)
