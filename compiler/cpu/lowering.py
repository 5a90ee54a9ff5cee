"""Lowers a schedule to blocks of stages, with the jumps for its loops and its run-time checks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ...graph.control_flow import Loop, LoopResult
from ...graph.layers import Attention, Computation, ConvolutionBase, DynamicUpdateSlice, InsertSlices
from ...graph.sizes import format_shape, is_symbolic
from ...graph.tensor import Tensor
from ...kernels.cpu.copies import build_copy_nest
from ...kernels.cpu.elementwise import skip_if_in_place
from ...kernels.cpu.loop_nest import Stage
from ...kernels.cpu.tasks import CopyTask
from ...kernels.view import Buffer, View
from ...runtime.program import LayerLabel
from ...runtime.threads import MAX_THREAD_LOCAL_BYTES
from .cascade_lowering import lower_cascade, lower_symbolic_cascade
from .cascade_stage import CascadeStage
from .group_lowering import get_default_method_name, lower_group, lower_tasks
from .range_checks import RangeChecks
from .schedule.cascade import Cascade
from .schedule.groups import LayerGroup, RowLimitedGroup
from .schedule.padding_rows import GranuleCount
from .schedule.scheduler import Schedule


class LoweredGroup(NamedTuple):
    """The stages of a group of layers, or of one band of it."""

    label: LayerLabel
    stages: list[Stage]
    joins_previous_stage: bool = False
    """Whether the first stage of the group runs together with the last stage of the previous group."""


class LoweredCascade(NamedTuple):
    """The one stage of a cascade, and the launches in it of each of its groups."""

    groups: list[LoweredGroup]
    stage: CascadeStage

    @property
    def stages(self) -> list[Stage]:
        return [self.stage]


class Jump(NamedTuple):
    """A jump that is taken when `is_taken_if` equals whether any of `condition_bytes` bytes is nonzero."""

    condition: View
    """The view of the first of those bytes."""
    is_taken_if: bool
    distance: int | None
    """The number of blocks to jump by, or None for the end of the program."""
    condition_bytes: int = 1


class StageBlock(NamedTuple):
    """Groups that run in order, `iteration_count` times. The next block follows, unless `jump` is taken."""

    groups: Sequence[LoweredGroup | LoweredCascade]
    iteration_count: int = 1
    jump: Jump | None = None
    size_key: View | None = None
    """If set, an int64 that the groups compute, from which the sizes of later blocks are then evaluated."""

    @property
    def stages(self) -> list[Stage]:
        stages: list[Stage] = []
        for group in self.groups:
            if isinstance(group, LoweredGroup) and group.joins_previous_stage:
                stages[-1] = stages[-1] + group.stages[0]
                stages += group.stages[1:]
            else:
                stages += group.stages
        return stages

    @property
    def labels(self) -> list[LayerLabel]:
        """The labels of all the launches, in the order of the table."""
        labels = []
        for group in self.groups:
            members = group.groups if isinstance(group, LoweredCascade) else [group]
            labels += [member.label for member in members]
        return labels


def lower_schedule(schedule: Schedule, range_checks: RangeChecks | None = None) -> list[StageBlock]:
    """Return the blocks of `schedule`. The caller passes its `range_checks` if it needs their flags."""
    range_checks = range_checks or RangeChecks(schedule)
    blocks = _ScheduleLowering(schedule, range_checks).lower()
    if not range_checks.layer_names:
        return blocks
    for index, block in enumerate(blocks):  # An early exit must reach the summary too.
        if block.jump and block.jump.distance is None:
            blocks[index] = block._replace(jump=block.jump._replace(distance=len(blocks) - index))
    summary = range_checks.lower_summary()
    label = LayerLabel("float16 range", "check", "", "", False, (type(summary.kernel).__name__,), ())
    return [*blocks, StageBlock([LoweredGroup(label, [[summary]])])]


class _ScheduleLowering:
    """Lowers the groups of one schedule. A loop's body has its own instance."""

    def __init__(self, schedule: Schedule, range_checks: RangeChecks) -> None:
        self._range_checks = range_checks
        self._schedule = schedule
        self._isa = schedule.settings.target.isa
        self._views = schedule.tensor_views
        self._buffer_users: dict[Buffer, set[LayerGroup | None]] = defaultdict(set)
        """The groups that read or write each buffer, and None if the caller does."""
        for tensor in (*schedule.graph.inputs, *schedule.graph.outputs):
            self._buffer_users[self._views[tensor].buffer].add(None)
        for group in schedule.groups:
            for tensor in (*group.inputs, group.output):
                self._buffer_users[self._views[tensor].buffer].add(group)

    def lower(self) -> list[StageBlock]:
        cascades = {cascade.groups[0]: cascade for cascade in self._schedule.cascades}
        exit_flags = self._find_exits()
        blocks = [StageBlock([])]

        last_group: LayerGroup | None = None  # The group of the last stage, if further launches can join that stage.

        def append_groups(groups: Sequence[LoweredGroup | LoweredCascade]) -> None:
            nonlocal last_group
            last_group = None
            blocks[-1] = blocks[-1]._replace(groups=[*blocks[-1].groups, *groups])

        for group in self._schedule.groups:
            cascade = cascades.get(group)
            if cascade and is_symbolic(cascade.band_rows, *group.output.shape):
                band_count, band_stages, tail_stages = lower_symbolic_cascade(cascade, self._views, self._lower_band)
                blocks.append(StageBlock(self._add_label(group, band_stages), band_count))
                blocks.append(StageBlock(self._add_label(group, tail_stages)))
            elif cascade:
                append_groups(self._lower_cascade(cascade))
            elif not group.output.size or group in self._schedule.cascaded_groups:
                pass
            elif isinstance(group.root, Loop):
                blocks += [*self._lower_loop(group, group.root), StageBlock([])]
            elif isinstance(group.root, LoopResult):
                append_groups(self._add_label(group, self._lower_loop_result(group.root)))
            else:
                lowered = self._add_label(group, self._lower_band(group, group, self._views))
                if lowered and last_group and blocks[-1].groups and self._can_fill_during(group, last_group):
                    lowered = [lowered[0]._replace(joins_previous_stage=True)]
                if lowered:
                    append_groups(lowered)
                    last_group = group
            if isinstance(group.root, GranuleCount):
                blocks[-1] = blocks[-1]._replace(size_key=self._views[group.output])
                blocks.append(StageBlock([]))
            if flags := exit_flags.get(group):
                jump = Jump(self._views[flags[0]], is_taken_if=True, distance=None, condition_bytes=len(flags))
                blocks[-1] = blocks[-1]._replace(jump=jump)
                blocks.append(StageBlock([]))
        return _drop_empty_blocks(blocks)

    def _can_fill_during(self, group: LayerGroup, producer: LayerGroup) -> bool:
        """Return whether `group` only fills a border around the output of `producer`, so that both can run at once."""
        pad = group.root
        if not isinstance(pad, InsertSlices) or not pad.fill or pad.slices != (producer.output,):
            return False
        output = self._views[pad.output]
        # A loop's state may share the buffer, and be read until the producer has finished.
        if any(self._views[tensor].buffer is output.buffer for tensor in producer.inputs):
            return False
        interior = output.make_subview(pad.origins[0], producer.output.shape, enumerate(pad.spacing))
        return build_copy_nest(CopyTask(interior, self._views[producer.output])) is None

    def _find_exits(self) -> dict[LayerGroup, tuple[Tensor, ...]]:
        """Return the groups after which the run ends if a check has failed, each with the consecutive flags to test.

        A test costs as much as a small layer, so flags wait until all are known, or until expensive work comes next.
        """
        flags = self._schedule.graph.error_flags
        if not flags:
            return {}
        exits, computed = {}, set()
        tested_count = known_count = 0
        for group, next_group in pairwise(self._schedule.groups):
            computed.add(group.output)
            while known_count < len(flags) and flags[known_count] in computed:
                known_count += 1
            is_expensive = next_group.has_layer(Loop, ConvolutionBase, Attention, DynamicUpdateSlice)
            if (known_count == len(flags) or is_expensive) and tested_count < known_count:
                exits[group] = flags[tested_count:known_count]
                tested_count = known_count
        return exits

    def _lower_band(self, group: LayerGroup, band: LayerGroup, views: Mapping[Tensor, View]) -> list[Stage]:
        """Return the stages of `band`, which is `group` or a slice of its rows, by the method of `group`."""
        choice = self._schedule.choices.get(group)
        stages = lower_group(self._isa, band, views, choice.method if choice else None)
        if group in self._schedule.aliased_copies:
            stages[0] = [skip_if_in_place(launch) for launch in stages[0]]
        output = views[band.output]
        if isinstance(group, RowLimitedGroup):
            output = output.slice_axis(group.limit.axis, 0, group.limit.row_count)
        return self._range_checks.add_checks(group, stages, output)

    def _lower_cascade(self, cascade: Cascade) -> Sequence[LoweredGroup | LoweredCascade]:
        written_buffers = dict.fromkeys(self._views[group.output].buffer for group in cascade.groups)
        private_buffers = [
            buffer
            for buffer in written_buffers
            if not buffer.is_constant and self._buffer_users[buffer].issubset(cascade.groups)
        ]
        stage = lower_cascade(self._isa, cascade, self._views, private_buffers, self._lower_band)
        if not cascade.is_distributed or stage.caller_memory.size > MAX_THREAD_LOCAL_BYTES:
            return [lowered for group, stages in stage.iter_bands() for lowered in self._add_label(group, stages)]
        groups = [
            lowered
            for group, sections in groupby(stage.sections, lambda section: section.group)
            for lowered in self._add_label(group, [item.launches for section in sections for item in section.ranges])
        ]
        return [LoweredCascade(groups, stage)] if groups else []

    def _lower_loop(self, group: LayerGroup, loop: Loop) -> list[StageBlock]:
        body = self._schedule.loop_bodies[loop]
        states = [body.tensor_views[tensor] for tensor in body.graph.inputs[: len(loop.initial)]]

        def assign_states(sources: Iterable[View | None]) -> list[LoweredGroup]:
            copies = [CopyTask(state, source) for state, source in zip(states, sources) if source]
            return self._add_label(group, [lower_tasks(self._isa, copies)])

        initialization = assign_states(self._views[tensor] if tensor else None for tensor in loop.initial)
        blocks = _ScheduleLowering(body, self._range_checks).lower()
        if loop.kind == "while" and self._range_checks.can_fail:  # With an infinite value, the loop might never end.
            flags = self._range_checks.overflow_flags
            blocks.append(StageBlock([], jump=Jump(flags, True, distance=None, condition_bytes=flags.shape[0])))
        state_updates = assign_states(body.tensor_views[tensor] for tensor in body.graph.outputs)
        if loop.kind == "counted":
            body_groups = [lowered for block in blocks for lowered in block.groups]
            return [StageBlock(initialization), StageBlock([*body_groups, *state_updates], loop.iteration_count)]
        back_jump = Jump(states[0], is_taken_if=True, distance=-len(blocks)) if loop.kind == "while" else None
        blocks = _drop_empty_blocks([*blocks, StageBlock(state_updates, jump=back_jump)])
        return [StageBlock(initialization, jump=Jump(states[0], is_taken_if=False, distance=1 + len(blocks))), *blocks]

    def _lower_loop_result(self, result: LoopResult) -> list[Stage]:
        """Return the copy of a loop's final state to `result`. The body itself writes a stacked result."""
        [(loop, body)] = (item for item in self._schedule.loop_bodies.items() if item[0].output is result.loop)
        if result.output_index >= len(loop.initial):
            return []
        state = body.tensor_views[body.graph.inputs[result.output_index]]
        return [lower_tasks(self._isa, [CopyTask(self._views[result.output], state)])]

    def _add_label(self, group: LayerGroup, stages: list[Stage]) -> list[LoweredGroup]:
        """Return the nonempty `stages` of `group` with their label, or an empty list if it has no launch."""
        stages = [stage for stage in stages if stage]
        if not stages:
            return []
        if self._schedule.graph.symbols or isinstance(group, RowLimitedGroup):
            stages = [[launch.with_sizes_as_arguments() for launch in stage] for stage in stages]
        choice = self._schedule.choices.get(group)
        method_name = choice.method.name if choice else get_default_method_name(group)
        inputs = ", ".join(_format_tensor(tensor) for tensor in group.inputs if tensor.data is None)
        is_in_place = isinstance(group.root, Computation) and any(
            self._views[tensor] == self._views[group.output] for tensor in group.inputs
        )
        kernel_names = tuple(type(launch.kernel).__name__ for stage in stages for launch in stage)
        output = _format_tensor(group.output)
        label = LayerLabel(group.name, method_name, inputs, output, is_in_place, kernel_names, group.fused_names)
        return [LoweredGroup(label, stages)]


def _drop_empty_blocks(blocks: Iterable[StageBlock]) -> list[StageBlock]:
    return [block for block in blocks if block.groups or block.jump]


def _format_tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype.name}{format_shape(tensor.shape)}"
