"""Lowers a cascade to one stage, in which a thread takes a band through all the groups.

The rows of a tensor that earlier bands have computed and that a later band reads are its halo. After a band has
computed its own rows, it passes an ordered section, which proves that the earlier bands have computed theirs.

A buffer that only the cascade uses is replaced by a window. One with no halo is thread-local. One with a halo is
either thread-local too, and the ordered section passes the halo through a shared queue; or it is a ring that all
threads share, whose halo is copied only when it wraps around.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from ...graph.builder import replace_item
from ...graph.layers import InsertSlices
from ...graph.tensor import Tensor, round_up
from ...kernels.cpu.loop_nest import Stage
from ...kernels.cpu.tasks import CopyTask
from ...kernels.targets.portable import InstructionSet
from ...kernels.view import Buffer, View
from ...runtime.memory import ALIGNMENT, compute_lifetimes
from ..memory.arena import plan_arena
from .cascade_buffers import HaloCopy, Window, find_halos, plan_halo_queue, plan_ring, plan_thread_local_window
from .cascade_stage import BandRange, BandWait, CascadeStage, Section
from .group_lowering import lower_tasks
from .schedule.bounds_inference import InputRegion, list_band_origins
from .schedule.cascade import Cascade, count_ring_bands
from .schedule.groups import LayerGroup

BandLowering = Callable[[LayerGroup, LayerGroup, Mapping[Tensor, View]], list[Stage]]
"""A function that takes a group, a slice of its rows and the views of that slice, and returns the slice's stages."""


class _BandWork(NamedTuple):
    """The work of one band in one section. Most bands differ only in their offsets, and are lowered only once."""

    band: int
    key: Hashable
    """Equal keys in one section have equal stages."""
    lower: Callable[[], list[Stage]]
    """Returns the stages, for views that start at the start of their buffers."""
    byte_starts: dict[Buffer, int]
    """The offset that the band adds to those views."""


def lower_cascade(
    isa: InstructionSet,
    cascade: Cascade,
    tensor_views: Mapping[Tensor, View],
    private_buffers: Collection[Buffer],
    lower_band: BandLowering,
) -> CascadeStage:
    """Return the stage of `cascade`. Nothing outside the cascade may use `private_buffers`."""
    return _CascadeLowering(isa, cascade, tensor_views, private_buffers, lower_band).lower()


class _CascadeLowering:
    """Lowers one cascade of static size."""

    def __init__(
        self,
        isa: InstructionSet,
        cascade: Cascade,
        tensor_views: Mapping[Tensor, View],
        private_buffers: Collection[Buffer],
        lower_band: BandLowering,
    ) -> None:
        self._isa = isa
        self._cascade = cascade
        self._views = tensor_views
        self._lower_band = lower_band
        self._spans: dict[Buffer, dict[int, range]] = {buffer: {} for buffer in private_buffers}
        """For each private buffer, the byte range that each band accesses."""
        self._read_rows = self._find_read_rows()
        self._halos = [
            find_halos(rows, self._read_rows[group.output]) for group, rows in zip(cascade.groups, zip(*cascade.bands))
        ]
        self._windows: dict[Buffer, Window] = {}
        self._user_indices: dict[Buffer, list[int]] = defaultdict(list)
        for index, group in enumerate(cascade.groups):
            for tensor in (*group.inputs, group.output):
                self._user_indices[tensor_views[tensor].buffer].append(index)

    def lower(self) -> CascadeStage:
        cascade, band_count = self._cascade, len(self._cascade.bands)
        computations = [list(self._iter_computations(index)) for index in range(len(cascade.groups))]
        haloed_indices = [index for index, halos in enumerate(self._halos) if any(halos)]
        halo_copies: dict[int, list[list[_BandWork]]] = {index: [] for index in haloed_indices}
        waits: dict[int, list[BandWait]] = defaultdict(list)
        for buffer in self._spans:
            indices = [index for index in haloed_indices if self._views[cascade.groups[index].output].buffer is buffer]
            if not indices or cascade.copies_halos:
                halo_copies.update((index, self._list_queue_copies(index)) for index in indices)
                self._windows[buffer] = plan_thread_local_window(self._spans[buffer], band_count)
            elif ring := self._plan_ring(buffer, indices):
                self._windows[buffer] = ring
                halo_copies.update((index, [list(self._iter_wrap_copies(index))]) for index in indices)
                first_index, *_, last_index = self._user_indices[buffer]
                waits[first_index].append(BandWait(cascade.groups[last_index], ring.reuse_distance))
                halo_copies.setdefault(last_index, [])

        thread_local_buffers = {window.buffer for window in self._windows.values() if not window.reuse_distance}
        sections = []
        for index, (group, computation) in enumerate(zip(cascade.groups, computations)):
            sections += [Section(group, [], wait) for wait in waits[index]]
            ranges, scratch = self._lower_ranges(computation)
            thread_local_buffers.add(scratch)
            if ranges:
                sections.append(Section(group, ranges))
            if index in halo_copies:
                ranges = [band_range for works in halo_copies[index] for band_range in self._lower_ranges(works)[0]]
                sections.append(Section(group, ranges, BandWait(group, 1)))
        lifetimes = compute_lifetimes(section.list_buffers() for section in sections)
        offsets, size = plan_arena(
            {buffer: span for buffer, span in lifetimes.items() if buffer in thread_local_buffers}
        )
        return CascadeStage(sections, band_count, offsets, size)

    def _find_read_rows(self) -> dict[Tensor, list[list[range]]]:
        """Return the rows of each group's output that its consumers read, by [band][consumer].

        Once a tensor has been padded in place, its rows count as those of the padded tensor, so that both share a halo.
        """
        cascade = self._cascade
        read_rows: dict[Tensor, list[list[range]]] = {}
        paddings: dict[Tensor, tuple[Tensor, int, Sequence[range]]] = {}
        for group, axis, regions, computed in zip(cascade.groups, cascade.axes, cascade.regions, zip(*cascade.bands)):
            read_rows[group.output] = [[] for _ in cascade.bands]
            for region in regions.sliced[1:]:
                if region.tensor not in read_rows:
                    continue
                for band, output_rows in enumerate(computed):
                    for rows in region.list_read_rows(output_rows):
                        owner = region.tensor
                        if owner in paddings:
                            padded, origin, padded_rows = paddings[owner]
                            if rows.stop + origin <= padded_rows[band].stop:
                                owner, rows = padded, range(rows.start + origin, rows.stop + origin)
                        read_rows[owner][band].append(rows)
            layer = group.root
            if isinstance(layer, InsertSlices) and layer.fill:
                [tensor], [origins] = layer.slices, layer.origins
                if (
                    self._views[layer.output].make_subview(origins, tensor.shape, enumerate(layer.spacing))
                    == self._views[tensor]
                ):
                    paddings[tensor] = (layer.output, origins[axis], computed)
        return read_rows

    def _plan_ring(self, buffer: Buffer, haloed_indices: Sequence[int]) -> Window | None:
        """Return a ring for `buffer`, or None if the whole buffer is not much larger.

        `haloed_indices` has the groups whose outputs have a halo in `buffer`.
        """
        # A wrap copies whole rows, including the padding of a row that later bands read only without it.
        for index in haloed_indices:
            tensor, axis = self._cascade.groups[index].output, self._cascade.axes[index]
            for band, rows in enumerate(self._halos[index][:-1], 1):
                self._record_row_access(band, tensor, axis, rows)
        cycles, user_indices = self._cascade.group_cycles, self._user_indices[buffer]
        busy_fraction = sum(cycles[user_indices[0] : user_indices[-1] + 1]) / sum(cycles)
        return plan_ring(buffer, self._spans[buffer], len(self._cascade.bands), count_ring_bands(busy_fraction))

    def _iter_computations(self, index: int) -> Iterator[_BandWork]:
        """Yield the work of each band that computes rows of group `index`."""
        cascade = self._cascade
        group, axis, regions = cascade.groups[index], cascade.axes[index], cascade.regions[index]
        # A kernel indexes a tensor with a row table from the tensor's start, so such a view is not rebased.
        unsliced = (*regions.whole_inputs, *(region.tensor for region in regions.sliced if region.table))
        whole_buffers = {self._views[tensor].buffer for tensor in unsliced}
        for band, group_rows in enumerate(cascade.bands):
            rows = group_rows[index]
            if not rows:
                continue
            views = []
            for region in regions.sliced:
                view = self._record_row_access(band, region.tensor, region.axis, region.get_rows(rows))
                views.append(self._views[region.tensor] if region.table else view)
            starts = dict.fromkeys(whole_buffers, 0) | _find_byte_starts(views, whole_buffers)
            rebased_views = _rebase_views(views, starts)
            key = (rebased_views, _get_slice_origins(group, axis, rows))
            lower = partial(
                _lower_rows, group, axis, rows.start, len(rows), rebased_views, self._views, self._lower_band
            )
            yield _BandWork(band, key, lower, starts)

    def _list_queue_copies(self, index: int) -> list[list[_BandWork]]:
        """Return the loads and then the stores of the halo of group `index`, whose output is thread-local."""
        cascade = self._cascade
        tensor, axis = cascade.groups[index].output, cascade.axes[index]
        computed_rows = [group_rows[index] for group_rows in cascade.bands]
        capacity, loads, stores = plan_halo_queue(computed_rows, self._halos[index], self._read_rows[tensor])
        queue = View.make_dense(replace_item(tensor.shape, axis, capacity), tensor.dtype)

        def list_works(copies: list[HaloCopy], is_store: bool) -> list[_BandWork]:
            works = []
            for band, rows, position in copies:
                views = [
                    self._record_row_access(band, tensor, axis, rows),
                    queue.slice_axis(axis, position, position + len(rows)),
                ]
                works.append(self._make_copy(band, *(reversed(views) if is_store else views)))
            return works

        return [list_works(loads, is_store=False), list_works(stores, is_store=True)]

    def _iter_wrap_copies(self, index: int) -> Iterator[_BandWork]:
        """Yield the copy of the halo of group `index` to the start of its ring, for each band that wraps around."""
        view, axis = self._views[self._cascade.groups[index].output], self._cascade.axes[index]
        ring = self._windows[view.buffer]
        previous_buffer = Buffer(view.buffer.size)  # This stands for the buffer as the previous band saw it.
        self._windows[previous_buffer] = ring._replace(starts=[0, *ring.starts])
        for band, rows in enumerate(self._halos[index][:-1], 1):
            if rows and ring.starts[band] != ring.starts[band - 1]:
                target = view.slice_axis(axis, rows.start, rows.stop)
                yield self._make_copy(band, target, target._replace(buffer=previous_buffer))

    def _make_copy(self, band: int, target: View, source: View) -> _BandWork:
        starts = _find_byte_starts([target, source], set())
        task = CopyTask(*_rebase_views([target, source], starts))
        return _BandWork(band, task, lambda: [lower_tasks(self._isa, [task])], starts)

    def _record_row_access(self, band: int, tensor: Tensor, axis: int, rows: range) -> View:
        """Return the view of `rows` along `axis` of `tensor`, and extend the window of `band` to include it."""
        view = self._views[tensor].slice_axis(axis, rows.start, rows.stop)
        if rows and view.buffer in self._spans:
            span = view.span
            previous = self._spans[view.buffer].get(band, span)
            self._spans[view.buffer][band] = range(min(span.start, previous.start), max(span.stop, previous.stop))
        return view

    def _lower_ranges(self, works: Sequence[_BandWork]) -> tuple[list[BandRange], Buffer]:
        """Return the band ranges of `works`, and the one buffer that replaces the method's scratch buffers."""
        templates: dict[Hashable, list[Stage]] = {}
        scratch_offsets: dict[Hashable, dict[Buffer, int]] = {}
        for work in works:
            if work.key not in templates:
                templates[work.key] = work.lower()
                scratch_offsets[work.key] = _assign_scratch_offsets(templates[work.key], work.byte_starts.keys())
        scratch_stops = (offset + buffer.size for item in scratch_offsets.values() for buffer, offset in item.items())
        scratch = Buffer(max(scratch_stops, default=0))

        ranges = []
        for first, band_count, strides in _merge_bands([self._move_to_windows(work) for work in works]):
            relocations = {buffer: (self._get_memory(buffer), start) for buffer, start in first.byte_starts.items()}
            relocations |= {buffer: (scratch, offset) for buffer, offset in scratch_offsets[first.key].items()}
            stages = [[launch.relocate(relocations) for launch in stage] for stage in templates[first.key] if stage]
            if stages:
                byte_strides = {self._get_memory(buffer): stride for buffer, stride in strides.items()}
                ranges.append(BandRange(range(first.band, first.band + band_count), stages, byte_strides))
        return ranges, scratch

    def _get_memory(self, buffer: Buffer) -> Buffer:
        return self._windows[buffer].buffer if buffer in self._windows else buffer

    def _move_to_windows(self, work: _BandWork) -> _BandWork:
        """Return `work` with its offsets in private buffers counted from the start of its band's windows."""
        starts = dict(work.byte_starts)
        for buffer in starts.keys() & self._windows.keys():
            starts[buffer] -= self._windows[buffer].starts[work.band]
        return work._replace(byte_starts=starts)


def _merge_bands(works: Sequence[_BandWork]) -> list[tuple[_BandWork, int, dict[Buffer, int]]]:
    """Merge consecutive bands of `works` whose keys are equal, and whose offsets advance by constant strides.

    Return the first work, the number of bands, and the stride of each buffer in bytes, for each merged range.
    """
    merged: list[tuple[_BandWork, int, dict[Buffer, int]]] = []
    for previous, work in zip([None, *works], works):
        if previous and work.band == previous.band + 1 and work.key == previous.key:
            first, band_count, strides = merged[-1]
            distances = {buffer: start - previous.byte_starts[buffer] for buffer, start in work.byte_starts.items()}
            if band_count == 1 or distances == strides:
                merged[-1] = (first, band_count + 1, distances)
                continue
        merged.append((work, 1, {}))
    return merged


def lower_symbolic_cascade(
    cascade: Cascade, tensor_views: Mapping[Tensor, View], lower_band: BandLowering
) -> tuple[int, list[Stage], list[Stage]]:
    """Lower `cascade`, which has one group of symbolic size, to a loop over bands.

    Return the number of whole bands, the stages of one iteration, and the stages of the remaining rows.
    """
    [group], [axis], [regions] = cascade.groups, cascade.axes, cascade.regions
    band_count, remainder = divmod(group.output.shape[axis], cascade.band_rows)

    def lower_range(first_row: int, row_count: int, rows_per_iteration: int) -> list[Stage]:
        views = []
        for region in regions.sliced:
            start, stop = first_row * region.step, (first_row + row_count - 1) * region.step + region.span
            view = tensor_views[region.tensor].slice_axis(region.axis, start, stop)
            views.append(view._replace(iteration_stride=rows_per_iteration * region.step * view.strides[region.axis]))
        return _lower_rows(group, axis, first_row, row_count, views, tensor_views, lower_band) if row_count else []

    band_stages = lower_range(0, cascade.band_rows, cascade.band_rows)
    return band_count, band_stages, lower_range(band_count * cascade.band_rows, remainder, 0)


def _find_byte_starts(views: list[View], whole_buffers: set[Buffer]) -> dict[Buffer, int]:
    """Return the lowest byte offset that `views` access in each of their buffers, or 0 for one of `whole_buffers`."""
    starts = {view.buffer: 0 for view in views}
    for buffer in starts.keys() - whole_buffers:
        starts[buffer] = min((span.start for span in _list_spans(buffer, views)), default=0)
    return starts


def _rebase_views(views: Iterable[View], byte_starts: Mapping[Buffer, int]) -> tuple[View, ...]:
    return tuple(view.shift(-byte_starts[view.buffer] // view.dtype.itemsize) for view in views)


def _list_spans(buffer: Buffer, views: Iterable[View]) -> list[range]:
    return [view.span for view in views if view.buffer is buffer and 0 not in view.shape]


def _get_slice_origins(group: LayerGroup, axis: int, rows: range) -> tuple[int, ...]:
    """Return the row within `rows` at which each slice of an `InsertSlices` starts, which its views do not show."""
    layers = (layer for layer in group.layers if isinstance(layer, InsertSlices))
    return tuple(origin for layer in layers for origin in list_band_origins(layer, axis, rows.start, len(rows)))


def _lower_rows(
    group: LayerGroup,
    axis: int,
    first_row: int,
    row_count: int,
    region_views: Iterable[View],
    tensor_views: Mapping[Tensor, View],
    lower_band: BandLowering,
) -> list[Stage]:
    """Return the stages for a range of the rows of `group`. `region_views` has a view for each of its regions."""
    remaining_views, slice_views = iter(region_views), {}

    def make_slice(region: InputRegion) -> Tensor:
        view = next(remaining_views)
        tensor = replace(region.tensor, shape=view.shape)
        slice_views[tensor] = view
        return tensor

    band = group.slice_rows(axis, first_row, row_count, make_slice)
    views = {tensor: slice_views.get(tensor) or tensor_views[tensor] for tensor in (*band.inputs, band.output)}
    return lower_band(group, band, views)


def _assign_scratch_offsets(stages: list[Stage], tensor_buffers: Collection[Buffer]) -> dict[Buffer, int]:
    """Return consecutive offsets for the buffers of `stages`, except constant and persistent ones and tensors'."""
    buffers = dict.fromkeys(view.buffer for stage in stages for launch in stage for view in launch.operands.values())
    scratch_buffers = [
        buffer for buffer in buffers if not (buffer.is_constant or buffer.is_persistent or buffer in tensor_buffers)
    ]
    sizes = (round_up(buffer.size, ALIGNMENT) for buffer in scratch_buffers)
    return dict(zip(scratch_buffers, accumulate(sizes, initial=0)))
