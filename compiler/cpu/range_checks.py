"""Makes a program report the layers whose values leave the range of float16.

A checked program fails with `OUT_OF_RANGE_STATUS` after such a run. Only the first layers to overflow are certain to be
reported, since arithmetic on infinities raises no exception. A measuring program, which computes in float32, finds the
others.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import accumulate

import numpy as np

from ...graph.expression import Expr, get_literal_value
from ...graph.layers import Attention, Computation, ConvolutionBase, DynamicUpdateSlice, Layer, Rearrangement, Reduce
from ...graph.tensor import F16, F32, U8, Tensor
from ...kernels.cpu.exception_flags import OVERFLOW_FLAG, UNDERFLOW_FLAG
from ...kernels.cpu.loop_nest import Launch, Stage
from ...kernels.cpu.range_flags import (
    TINY_MAGNITUDE,
    WINOGRAD_TINY_MAGNITUDE,
    get_flag_array_length,
    lower_magnitude_scan,
    lower_range_summary,
)
from ...kernels.cpu.winograd.lowering import WinogradMethod
from ...kernels.view import Buffer, View
from .schedule.groups import LayerGroup
from .schedule.scheduler import Schedule

SMALL_FACTOR = 2.0**-7
"""A smaller bias does not keep a layer's outputs from being tiny, and a smaller factor may make them so."""
_EXACT_OPS = frozenset({"load", "take", "literal", "result", "select", "minimum", "maximum", "negative", "absolute"})
"""The operations that never round."""


class RangeChecks:
    """The checks of the groups of `schedule`, and their flags. It has none unless the settings ask for them."""

    def __init__(self, schedule: Schedule) -> None:
        settings = schedule.settings
        self._is_measuring = bool(settings.measured_layers)
        groups = []
        if self._is_measuring:
            names = set(settings.measured_layers)
            groups = [
                group for group in _iter_groups(schedule) if group.name in names and group.output.dtype.kind == "f"
            ]
        elif settings.uses_float16:
            groups = [group for group in _iter_groups(schedule) if any(map(_has_float16_rounding, group.layers))]
        self._indices = {group: index for index, group in enumerate(groups)}
        self._tiny_magnitudes = {
            group: _get_tiny_magnitude(group, schedule) for group in groups if _can_be_tiny(group, schedule)
        }
        """The bound of the scan of each group that needs one."""
        length = get_flag_array_length(len(groups))
        names_in_order = ("overflow", "underflow", "not_tiny", "out_of_range")
        self._arrays = {name: _make_flags(length) for name in names_in_order}
        self._summary_flag = _make_flags(1)

    @property
    def layer_names(self) -> list[str]:
        """The name of the layer that each flag of an array belongs to. The padding has none."""
        return [group.name for group in self._indices]

    @property
    def can_fail(self) -> bool:
        """Whether the program has an additional first error flag, for `OUT_OF_RANGE_STATUS`."""
        return bool(self._indices) and not self._is_measuring

    @property
    def overflow_flags(self) -> View:
        return self._arrays["overflow"]

    def assign_offsets(self, error_flags: Sequence[Buffer]) -> dict[Buffer, int]:
        """Return the offset in the program's flags of each of the graph's `error_flags`, and of the checks' buffers.

        The result for each layer directly follows the error flags.
        """
        buffers = list(error_flags)
        if self._indices:
            buffers += [view.buffer for view in reversed(self._arrays.values())]
            buffers.insert(0 if self.can_fail else len(buffers), self._summary_flag.buffer)
        return dict(zip(buffers, accumulate((buffer.size for buffer in buffers), initial=0)))

    def add_checks(self, group: LayerGroup, stages: list[Stage], output: View) -> list[Stage]:
        """Return `stages`, which write `output` for `group` or a band of it, with the group's checks."""
        if group not in self._indices:
            return stages
        overflow, underflow, not_tiny = (
            self._arrays[name].make_subview((self._indices[group],), (), ())
            for name in ("overflow", "underflow", "not_tiny")
        )
        if self._is_measuring:
            flags = {"not_tiny": not_tiny, "huge": overflow, "nonzero": underflow}
            return [*stages, [lower_magnitude_scan(output, flags)]]
        flags = {OVERFLOW_FLAG: overflow}
        scans = []
        if group in self._tiny_magnitudes:
            flags[UNDERFLOW_FLAG] = underflow
            scans.append([lower_magnitude_scan(output, {"not_tiny": not_tiny}, self._tiny_magnitudes[group])])
        return [*([_add_operands(launch, flags) for launch in stage] for stage in stages), *scans]

    def lower_summary(self) -> Launch:
        """Return the launch that must end every run."""
        return lower_range_summary({**self._arrays, "any_out_of_range": self._summary_flag})


def can_repeat_in_place(schedule: Schedule, group: LayerGroup) -> bool:
    """Return whether a failed run can be repeated if `group` has updated an input of the graph in place.

    The second run must overwrite all that the first has written, before anything reads it.
    """
    views = schedule.tensor_views
    source, target = views[group.inputs[0]].buffer, views[group.output].buffer
    rounded: set[Tensor] = set()
    for other in schedule.groups:
        if any(map(_has_float16_rounding, other.layers)) or not rounded.isdisjoint(other.inputs):
            rounded.add(other.output)
        buffer = views[other.output].buffer
        is_view = isinstance(other.root, Rearrangement) and buffer is views[other.inputs[0]].buffer
        reads_source = any(views[tensor].buffer is source for tensor in other.inputs)
        if other is not group and not is_view and (reads_source or buffer is target):
            return False
    origin = group.root.origin if isinstance(group.root, DynamicUpdateSlice) else ()
    return all(rounded.isdisjoint(start.tensors) for start in origin)


def _make_flags(count: int) -> View:
    return View(Buffer(count, is_persistent=True), U8, (count,), (1,))


def _iter_groups(schedule: Schedule) -> Iterator[LayerGroup]:
    yield from schedule.groups
    for body in schedule.loop_bodies.values():
        yield from _iter_groups(body)


def _add_operands(launch: Launch, operands: dict[str, View]) -> Launch:
    kernel_operands = (*launch.kernel.operands, *((name, view.dtype) for name, view in operands.items()))
    return launch._replace(kernel=replace(launch.kernel, operands=kernel_operands), operands=launch.operands | operands)


def _iter_nodes(layer: Layer) -> Iterator[Expr]:
    """Yield the nodes of all the expressions of `layer`."""
    for field in fields(layer):
        value = getattr(layer, field.name)
        if isinstance(value, Expr):
            yield from value.nodes


def _has_float16_rounding(layer: Layer) -> bool:
    if isinstance(layer, ConvolutionBase | Attention) and layer.inputs[0].dtype == F16:
        return True
    if isinstance(layer, Reduce) and layer.combine in ("add", "multiply") and layer.term.dtype == F16:
        return True
    return any(node.dtype == F16 and node.op not in _EXACT_OPS for node in _iter_nodes(layer))


def _get_tiny_magnitude(group: LayerGroup, schedule: Schedule) -> float:
    choice = schedule.choices.get(group)
    if choice and isinstance(choice.method, WinogradMethod):
        return WINOGRAD_TINY_MAGNITUDE
    for body in schedule.loop_bodies.values():
        if group in _iter_groups(body):
            return _get_tiny_magnitude(group, body)
    return TINY_MAGNITUDE


def _can_be_tiny(group: LayerGroup, schedule: Schedule) -> bool:
    """Return whether the float output of `group` needs a scan. Most convolutions need none, because of their bias."""
    layer = group.root
    if layer.output.dtype.kind != "f":
        return False
    if not isinstance(layer, Computation) or layer.output in schedule.graph.outputs:
        return True
    if isinstance(layer, ConvolutionBase):
        if layer.bias.data is None or np.abs(layer.bias.data).max(initial=0) < SMALL_FACTOR:
            return True
        return layer.output.dtype == F32 or any(
            _can_scale_down(node) or _can_clamp_to_tiny(node) for node in layer.expression.nodes
        )
    return any(node.op not in _EXACT_OPS and node.op not in ("add", "subtract") for node in _iter_nodes(layer))


def _can_clamp_to_tiny(node: Expr) -> bool:
    """Return whether `node` is an extremum or a selection with a tensor or a small nonzero literal as an operand."""
    if node.op not in ("minimum", "maximum", "select"):
        return False
    sources = (operand.args[0] if operand.op == "cast" else operand for operand in node.args)
    return any(
        source.op == "load" or (source.op == "literal" and 0 < abs(get_literal_value(source)) < SMALL_FACTOR)
        for source in sources
    )


def _can_scale_down(node: Expr) -> bool:
    """Return whether `node` multiplies or divides by a tensor, an exponential, or a literal that shrinks it greatly."""
    if node.op not in ("multiply", "divide"):
        return False
    for operand in node.args if node.op == "multiply" else node.args[1:]:
        source = operand.args[0] if operand.op == "cast" else operand
        if source.op in ("load", "bitcast"):  # An exponential scales by a power of two that is made from bits.
            return True
        if source.op == "literal":
            magnitude = abs(get_literal_value(source))
            if magnitude < SMALL_FACTOR if node.op == "multiply" else magnitude > 1 / SMALL_FACTOR:
                return True
    return False
