"""Divides a graph's groups into the cascades that lose the least time to memory traffic and to barriers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from ....graph.graph import Graph
from ....graph.layers import Convolution, ConvolutionBase, Depthwise, InsertSlices, Rearrangement
from ....graph.sizes import is_symbolic
from ....graph.tensor import Tensor, ceil_div, round_up
from ....kernels.view import Buffer, View
from ....runtime.records import MAX_ORDERED_SECTIONS
from ...settings import Settings
from .bounds_inference import get_height, get_row_axis
from .cascade import MAX_GRANULE, Cascade
from .cascade_costs import CascadeCostModel, CascadeFootprint, HaloedBuffer, Traffic
from .choices import Candidate, MemoryRequirements
from .groups import GroupRegions, LayerGroup

MAX_GROUPS = 48
"""The limit for one cascade, which bounds the planning time. Each group may need an ordered section."""
assert MAX_GROUPS <= MAX_ORDERED_SECTIONS
BAND_COUNTS = (4, 8, 12, 16, 24, 32, 48, 64, 128, 256)
"""The numbers of bands that are tried, as nearly as whole tiles allow."""


def plan_cascades(
    graph: Graph,
    groups: Sequence[LayerGroup],
    tensor_views: Mapping[Tensor, View],
    choices: Mapping[LayerGroup, Candidate],
    settings: Settings,
) -> list[Cascade]:
    """Return the cascades of `groups` that have the lowest estimated cost. Sizes must be static."""
    return _CascadePlanner(graph, groups, tensor_views, choices, settings).plan()


def plan_limited_cascade(group: LayerGroup, choice: Candidate) -> Cascade | None:
    """Return the cascade of only `group` that keeps `choice` within its band limit, or None if it needs none."""
    if choice.band_limit is None:
        return None
    axis, row_count = choice.band_limit
    height = group.output.shape[axis]
    if is_symbolic(row_count, height) or row_count < height:
        tile_rows = group.get_memory_requirements(choice.method).tile_rows
        return Cascade([group], row_count, [axis], [tile_rows], is_distributed=False)
    return None


class _BufferUse(NamedTuple):
    """The bytes of one buffer that a group, or a cascade, reads or writes."""

    buffer: Buffer
    byte_count: int
    is_written: bool


class _GroupWork(NamedTuple):
    """The estimated time of one group, in the units of `cascade_costs`."""

    cycles: float
    cycles_per_band: float
    stage_count: int
    repeat_count: int = 1
    """How often the group spends `cycles_per_band` outside a cascade."""


class _GroupRows(NamedTuple):
    """The properties of one divisible group that are the same in every cascade."""

    regions: GroupRegions
    height: int
    row_multiple: int
    """The group rounds the rows that it computes ahead up to a multiple of this."""
    whole_input_bytes: int
    """The inputs, other than constants, that every band reads whole."""
    unbanded_inputs: set[Tensor]
    """The inputs that the group does not read by rows, so that their producers cannot be in its cascade."""
    overlapped_buffers: set[Buffer]
    """The buffers of which consecutive bands read some of the same rows."""


class _PlanStep(NamedTuple):
    """The last step of a plan: the groups from index `start`, as a cascade, or as one group if `band_rows` is 0."""

    total_cost: float
    start: int
    band_rows: int = 0
    copies_halos: bool = False


class _RequiredRows(NamedTuple):
    """The rows of a tensor that its consumers need, at the boundary between two bands."""

    next_start: int
    stop: int


class _CascadePlanner:
    """Finds the cheapest division of the groups into cascades by dynamic programming."""

    def __init__(
        self,
        graph: Graph,
        groups: Sequence[LayerGroup],
        tensor_views: Mapping[Tensor, View],
        choices: Mapping[LayerGroup, Candidate],
        settings: Settings,
    ) -> None:
        self._groups = groups
        self._views = tensor_views
        self._choices = choices
        self._vector_bytes = settings.target.isa.vector_bytes
        self._model = CascadeCostModel(settings)
        self._requirements = [
            group.get_memory_requirements(choices[group].method) if group in choices else MemoryRequirements()
            for group in groups
        ]
        self._uses = [self._list_uses(group) for group in groups]
        self._work = [self._estimate_work(index) for index in range(len(groups))]
        self._rows = [self._analyze_rows(index) for index in range(len(groups))]
        self._estimate_use = cache(self._estimate_use_traffic)
        self._external_buffers = {tensor_views[tensor].buffer for tensor in (*graph.inputs, *graph.outputs)}
        self._users: dict[Buffer, list[int]] = {}
        """The indices of the groups that use each buffer, in ascending order."""
        for index, group in enumerate(groups):
            for tensor in (*group.inputs, group.output):
                if tensor.data is None:
                    self._users.setdefault(tensor_views[tensor].buffer, []).append(index)
        # About half of the outputs reuse memory that is in the cache already.
        new_bytes = (
            requirements.weight_bytes + sum(use.byte_count for use in uses if use.is_written) / 2
            for requirements, uses in zip(self._requirements, self._uses)
        )
        self._bytes_before = list(accumulate(new_bytes, initial=0.0))
        """The distinct bytes that the groups before each index access."""

    def plan(self) -> list[Cascade]:
        best_steps = [_PlanStep(0.0, 0)]  # The last step of the cheapest plan for each prefix of the groups.
        for end in range(1, len(self._groups) + 1):
            best = _PlanStep(best_steps[-1].total_cost + self._estimate_standalone_cost(end - 1), end - 1)
            if self._uses[end - 1] and not isinstance(self._groups[end - 1].root, InsertSlices):
                best = self._find_best_step(end, best_steps, best)
            best_steps.append(best)

        cascades, end = [], len(self._groups)
        while end:
            _, start, band_rows, copies_halos = best_steps[end]
            if band_rows:
                groups = self._groups[start:end]
                axes = [get_row_axis(group.output) for group in groups]
                tile_rows = [requirements.tile_rows for requirements in self._requirements[start:end]]
                cycles = [work.cycles for work in self._work[start:end]]
                cascades.append(Cascade(groups, band_rows, axes, tile_rows, True, copies_halos, cycles))
            end = start
        return cascades[::-1]

    def _find_best_step(self, end: int, best_steps: Sequence[_PlanStep], standalone: _PlanStep) -> _PlanStep:
        """Return the cheapest of `standalone` and the cascades that stop before index `end`."""
        last_rows = self._rows[end - 1]
        if not last_rows:
            return standalone
        best, height = standalone, last_rows.height
        max_rows = {True: height, False: height}
        for start, footprint, row_multiple in self._iter_footprints(end, height):
            if not self._work[start].stage_count and not best_steps[start].band_rows:
                continue  # The fill of a border joins the stage of its producer.
            lowest_cost = math.inf
            for copies_halos in (True, False) if footprint.halos else (True,):
                # The cost is roughly convex in the band height, and its minimum moves down as the cascade grows.
                options = [rows for rows in _list_band_rows(height, row_multiple) if rows <= max_rows[copies_halos]]
                costs: list[float] = []
                for rows in options or _list_band_rows(height, row_multiple)[-1:]:
                    cost_limit = min(costs) if costs else math.inf
                    costs.append(self._model.estimate_cascade(footprint, height, rows, copies_halos, cost_limit))
                    cost = best_steps[start].total_cost + costs[-1]
                    lowest_cost = min(lowest_cost, cost)
                    if cost < best.total_cost:
                        best = _PlanStep(cost, start, rows, copies_halos)
                    if min(costs) < min(costs[-2:]):
                        break
                if options:
                    max_rows[copies_halos] = options[max(costs.index(min(costs)) - 2, 0)]
            if lowest_cost > best.total_cost + self._model.estimate_max_gain(footprint):
                break
        return best

    def _list_uses(self, group: LayerGroup) -> list[_BufferUse]:
        """Return the reads and then the write of `group`. A view, or a slice that is already in position, has none."""
        target = self._views[group.output].buffer
        sources = [tensor for tensor in dict.fromkeys(group.inputs) if tensor.data is None]
        written_bytes = self._count_bytes(group.output)
        if isinstance(group.root, InsertSlices | Rearrangement):
            written_bytes -= sum(
                self._count_bytes(tensor) for tensor in sources if self._views[tensor].buffer is target
            )
            sources = [tensor for tensor in sources if self._views[tensor].buffer is not target]
        reads = [_BufferUse(self._views[tensor].buffer, self._count_bytes(tensor), False) for tensor in sources]
        return [*reads, _BufferUse(target, written_bytes, True)] if written_bytes > 0 else reads

    def _count_bytes(self, tensor: Tensor) -> int:
        """Return the memory that `tensor` occupies. A view of overlapping windows is no larger than its buffer."""
        return min(tensor.size * tensor.dtype.itemsize, self._views[tensor].buffer.size)

    def _analyze_rows(self, index: int) -> _GroupRows | None:
        """Return how group `index` divides into bands, or None if it cannot be in a cascade."""
        group = self._groups[index]
        if not group.is_divisible():
            return None
        regions = group.infer_regions(get_row_axis(group.output))
        transposed_inputs = [
            region.tensor for region in regions.sliced[1:] if region.axis != get_row_axis(region.tensor)
        ]
        return _GroupRows(
            regions,
            get_height(group.output),
            row_multiple=2 if group.has_layer(Depthwise) else self._requirements[index].tile_rows,
            whole_input_bytes=sum(self._count_bytes(tensor) for tensor in regions.whole_inputs if tensor.data is None),
            unbanded_inputs={*regions.whole_inputs, *transposed_inputs},
            overlapped_buffers={
                self._views[region.tensor].buffer for region in regions.sliced if region.span > region.step
            },
        )

    def _estimate_work(self, index: int) -> _GroupWork:
        group, requirements = self._groups[index], self._requirements[index]
        layer, output = group.root, group.output
        cycles = sum(use.byte_count for use in self._uses[index]) / self._vector_bytes
        if not isinstance(layer, ConvolutionBase) or not output.size:
            # A pad's border is filled in the stage of its producer.
            is_fill = isinstance(layer, InsertSlices) and len(self._uses[index]) == 1
            return _GroupWork(cycles, 0, stage_count=0 if is_fill or not cycles else 1)
        # Even with dot products, 8-bit arithmetic is no more than about three times as fast as float32.
        weight_cycles = layer.weights.size * max(layer.input.dtype.itemsize, 1.3) / (2 * self._vector_bytes)
        if isinstance(layer, Convolution):
            weight_cycles /= math.prod(layer.weight_batch)
        position_count = output.size // output.shape[-1]
        cycles += weight_cycles * position_count / math.sqrt(requirements.tile_rows)
        if isinstance(layer, Depthwise):  # A tile loads the rows of its halo too.
            return _GroupWork(2 * cycles, 0.25 * cycles / output.shape[1], stage_count=1)
        # A partial tile wastes about as much as one position, or one tile of Winograd's method, takes.
        cycles_per_band = weight_cycles * (requirements.tile_rows + requirements.setup_positions)
        item_count = ceil_div(position_count, requirements.item_positions) if requirements.setup_positions else 1
        return _GroupWork(cycles, cycles_per_band, requirements.stage_count, item_count)

    def _estimate_use_traffic(self, use: _BufferUse, index: int) -> Traffic:
        """Return the traffic of `use` if group `index` is the first in its cascade to access the buffer."""
        users, byte_count = self._users[use.buffer], use.byte_count
        bytes_before = self._bytes_before
        if use.buffer in self._external_buffers:
            reuse_distance = bytes_before[-1]
        elif use.is_written:
            reuse_distance = bytes_before[users[-1]] - bytes_before[min(index + 1, users[-1])]
        else:
            previous_index = max((user for user in users if user < index), default=index - 1)
            reuse_distance = bytes_before[index] - bytes_before[previous_index + 1] + use.buffer.size / 2
        certain_bytes = byte_count * self._model.estimate_miss_rate(reuse_distance)
        # A write fetches the line and evicts it later. Either the producer or the consumer may cause the next fetch.
        if use.is_written:
            return Traffic(byte_count, certain_bytes, byte_count + 1.4 * (byte_count - certain_bytes))
        return Traffic(byte_count, certain_bytes, 0.6 * (byte_count - certain_bytes))

    def _estimate_standalone_cost(self, index: int) -> float:
        """Return the cost of group `index` outside a cascade of the planner."""
        group, uses, requirements = self._groups[index], self._uses[index], self._requirements[index]
        if not uses:
            return 0
        traffic = Traffic()
        for use in uses:
            traffic = traffic.add(self._estimate_use(use, index))
        band_count = 1
        if group in self._choices and (limit := self._choices[group].band_limit):
            band_count = ceil_div(group.output.shape[limit.axis], limit.row_count)
        scratch_bytes = requirements.scratch_bytes / band_count
        traffic = traffic.add(Traffic(scratch_bytes, 0, 2 * scratch_bytes))
        work = self._work[index]
        cost = self._model.estimate_traffic(traffic, requirements.weight_bytes + requirements.thread_scratch_bytes)
        cost += max(band_count, work.repeat_count) * work.cycles_per_band
        cost += self._model.estimate_rereads(uses[0].byte_count, requirements.input_passes)
        return cost + self._model.estimate_barriers(work.stage_count * band_count, work.cycles)

    def _iter_footprints(self, end: int, last_height: int) -> Iterator[tuple[int, CascadeFootprint, int]]:
        """Yield each possible cascade that stops before index `end` with `last_height` rows, from the shortest.

        Each is its start index, its footprint, and the multiple of the last group's rows that keeps all tiles whole.
        """
        footprint, row_multiple = CascadeFootprint(), 1
        required_rows: dict[Tensor, _RequiredRows] = {}
        unbanded_tensors: set[Tensor] = set()
        shared_uses: dict[Buffer, tuple[_BufferUse, Traffic]] = {}
        written_bytes: dict[Buffer, int] = {}
        halo_bytes: dict[Buffer, float] = {}
        halo_fractions: dict[Buffer, float] = {}
        max_loaded_bands: dict[Buffer, float] = {}
        for start in reversed(range(max(end - MAX_GROUPS, 0), end)):
            output, requirements, rows = self._groups[start].output, self._requirements[start], self._rows[start]
            if not rows or output in unbanded_tensors:
                return
            footprint.fixed_bytes += requirements.weight_bytes + rows.whole_input_bytes
            if footprint.fixed_bytes > self._model.cache_bytes:
                return
            unbanded_tensors |= rows.unbanded_inputs

            height, output_buffer = rows.height, self._views[output].buffer
            next_start, stop = required_rows.get(output, (0, 0))
            stop = round_up(stop, rows.row_multiple)
            if stop > next_start:
                fraction = min((stop - next_start) / height, 1)
                halo_bytes[output_buffer] = halo_bytes.get(output_buffer, 0) + fraction * self._count_bytes(output)
                halo_fractions[output_buffer] = max(halo_fractions.get(output_buffer, 0), fraction)
            layer = self._groups[start].root
            if isinstance(layer, InsertSlices) and layer.fill and self._views[layer.slices[0]].buffer is output_buffer:
                required_rows.pop(layer.slices[0], None)  # Its other consumers share the halo of the padded tensor.
            for region in rows.regions.sliced[1:]:
                if region.dilation > 1:
                    max_loaded_bands[self._views[region.tensor].buffer] = region.span // region.dilation
                required = _RequiredRows(region.extrapolate_stop(stop + 1) - region.span, region.extrapolate_stop(stop))
                if other := required_rows.get(region.tensor):
                    required = _RequiredRows(min(required.next_start, other.next_start), max(required.stop, other.stop))
                required_rows[region.tensor] = required

            for use in self._uses[start]:
                if use.is_written:
                    written_bytes[use.buffer] = written_bytes.get(use.buffer, 0) + use.byte_count
                if use.buffer in shared_uses:
                    later_use, later_traffic = shared_uses[use.buffer]
                    footprint.shared = footprint.shared.add(later_traffic, -1)
                    byte_count = max(later_use.byte_count, use.byte_count, written_bytes.get(use.buffer, 0))
                    use = _BufferUse(use.buffer, byte_count, later_use.is_written or use.is_written)
                shared_uses[use.buffer] = (use, self._estimate_use(use, start))
                footprint.shared = footprint.shared.add(shared_uses[use.buffer][1])
            if not self._uses[start]:
                continue
            users = self._users[output_buffer]
            is_private = users[0] == start and users[-1] < end and output_buffer not in self._external_buffers
            if is_private and output_buffer in shared_uses:
                use, traffic = shared_uses.pop(output_buffer)
                footprint.shared = footprint.shared.add(traffic, -1)
                footprint.private_bytes += use.byte_count
                if output_buffer in halo_bytes:
                    footprint.haloed_bytes += use.byte_count
                    haloed = HaloedBuffer(
                        use.byte_count,
                        halo_bytes[output_buffer],
                        halo_fractions[output_buffer] * use.byte_count,
                        max_loaded_bands.get(output_buffer, math.inf),
                        busy_cycles=sum(work.cycles for work in self._work[start : users[-1] + 1]),
                    )
                    footprint.halos.append(haloed)
                    footprint.launch_count += 2

            work = self._work[start]
            footprint.thread_scratch_bytes = max(footprint.thread_scratch_bytes, requirements.thread_scratch_bytes)
            footprint.cycles += work.cycles
            footprint.cycles_per_band += work.cycles_per_band
            footprint.launch_count += work.stage_count + 1
            footprint.private_bytes += requirements.scratch_bytes
            group_bytes = requirements.scratch_bytes + sum(use.byte_count for use in self._uses[start])
            footprint.live_with_queues.add_group(group_bytes, work.cycles)
            group_bytes -= sum(
                use.byte_count
                for use in self._uses[start]
                if use.buffer in rows.overlapped_buffers or use.buffer in halo_bytes
            )
            footprint.live_with_rings.add_group(group_bytes, work.cycles)
            footprint.lead_fraction = max(footprint.lead_fraction, stop / height)
            row_multiple = max(row_multiple, round(requirements.tile_rows * last_height / height))
            if start < end - 1 or work.stage_count > 1:
                yield start, footprint, row_multiple


@cache
def _list_band_rows(height: int, row_multiple: int) -> list[int]:
    """Return the band heights to try for `height` rows. They are multiples of `row_multiple`."""
    options = set()
    for band_count in BAND_COUNTS:
        rows = round_up(ceil_div(height, band_count), row_multiple)
        options.add(rows if rows <= MAX_GRANULE else round_up(rows, math.lcm(row_multiple, 4)))
    return sorted((rows for rows in options if rows < height), reverse=True)
