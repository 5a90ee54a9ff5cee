"""Builds a graph's schedule: its groups of layers, their methods and cascades, and a view for each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from ....graph.control_flow import Loop
from ....graph.graph import Graph
from ....graph.layers import Convolution, Layer
from ....graph.sizes import Symbols, format_shape, get_size_hint, is_symbolic
from ....graph.tensor import Tensor, UnsupportedError
from ....kernels.view import View
from ...settings import Settings
from .aliasing import Alias, find_aliased_copies
from .cascade import Cascade
from .cascade_planner import plan_cascades, plan_limited_cascade
from .choices import Band, Candidate
from .groups import LayerGroup, partition_layers
from .layout import assign_views
from .loop_states import assign_body_io_views, update_states_in_place
from .padding_rows import PaddingPlan, plan_padding_rows


@dataclass(frozen=True)
class Schedule:
    """The decisions about how `graph` runs."""

    graph: Graph
    settings: Settings
    groups: Sequence[LayerGroup]
    tensor_views: Mapping[Tensor, View]
    choices: Mapping[LayerGroup, Candidate]
    """The chosen candidate of each group that has candidates."""
    cascades: list[Cascade]
    bands: Mapping[LayerGroup, Band]
    """The band for which a group's method was chosen, if `plan_cascades` has put the group in a cascade."""
    loop_bodies: Mapping[Loop, Schedule]
    row_symbols: Symbols | None = None
    """The symbols of the groups' row limits, if there are any."""

    @cached_property
    def cascaded_groups(self) -> dict[LayerGroup, Cascade]:
        return {group: cascade for cascade in self.cascades for group in cascade.groups}

    @cached_property
    def in_place_layers(self) -> set[Layer]:
        """The layers that may write to the memory of a loop's state, or of an input of the graph."""
        return _collect_in_place_layers(group for group in self.groups if group not in self.cascaded_groups)

    @cached_property
    def aliased_copies(self) -> dict[LayerGroup, Alias]:
        return find_aliased_copies(self.graph, self.groups, self.tensor_views, self.in_place_layers)

    def list_alternatives(self) -> dict[str, list[str]]:
        """Return for each group's name the other methods that give the same bits, starting with the cheapest."""
        alternatives = {}
        for group, choice in self.choices.items():
            candidates = group.iter_candidates(self.tensor_views, self.settings, self.bands.get(group))
            ranked = sorted(_filter_interchangeable(candidates, choice), key=lambda candidate: candidate.cost)
            texts = dict.fromkeys(str(candidate.method) for candidate in ranked)
            alternatives[group.name] = [text for text in texts if text != str(choice.method)]
        return alternatives

    def iter_report_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row of `neonlite check --methods` for each choice. Costs are relative to the chosen method's."""
        for group in self.groups:
            if isinstance(group.root, Loop) and group.root in self.loop_bodies:
                yield from self.loop_bodies[group.root].iter_report_rows()
            if choice := self.choices.get(group):
                other_costs: dict[str, float] = {}
                for candidate in group.iter_candidates(self.tensor_views, self.settings, None):
                    if candidate.method.name != choice.method.name:
                        other_costs.setdefault(candidate.method.name, round(candidate.cost / choice.cost, 2))
                yield {
                    "layer": group.name,
                    "output": f"{group.output.dtype}{format_shape(group.output.shape)}",
                    "method": str(choice.method),
                    "band": self._get_band_rows(group),
                    "others": other_costs,
                }

    def _get_band_rows(self, group: LayerGroup) -> int | None:
        if group in self.bands:
            return self.bands[group].row_count
        cascade = self.cascaded_groups.get(group)
        return cascade.band_rows if cascade and not is_symbolic(cascade.band_rows) else None


def build_schedule(
    graph: Graph,
    settings: Settings,
    io_views: Mapping[Tensor, View],
    symbolic_schedule: Schedule | None = None,
    can_cascade: bool = True,
    can_skip_padding: bool = False,
) -> Schedule:
    """Schedule `graph`, whose inputs and outputs have `io_views`.

    `symbolic_schedule` is a schedule of the same graph with symbolic sizes. The result then gives the same bits as that
    one, or `UnsupportedError` is raised. Without `can_cascade`, only a method's own band limit makes a cascade.
    With `can_skip_padding`, the schedule may have a rewritten graph that computes repeated last rows only once.
    """
    graph, row_limits, row_symbols = plan_padding_rows(graph) if can_skip_padding else PaddingPlan(graph)
    groups = partition_layers(graph, row_limits)
    nonempty_groups = [group for group in groups if group.output.size]
    symbolic_groups = dict(zip(groups, symbolic_schedule.groups)) if symbolic_schedule else {}
    # Methods depend only on strides, which overwriting an input does not change.
    preliminary_views = assign_views(graph, io_views, in_place=())

    def choose_candidate(group: LayerGroup, band: Band | None = None, method_name: str = "") -> Candidate | None:
        candidates = group.iter_candidates(preliminary_views, settings, band)
        if method_name:
            candidates = (candidate for candidate in candidates if candidate.method.name == method_name)
        if symbolic_schedule and (symbolic_choice := symbolic_schedule.choices.get(symbolic_groups[group])):
            return _find_same_rounding(candidates, symbolic_choice)
        return _find_preferred(candidates, group, settings)

    choices = {group: choice for group in nonempty_groups if (choice := choose_candidate(group))}
    cascades = []
    if can_cascade and settings.fuse and not graph.symbols:
        cascades = plan_cascades(graph, groups, preliminary_views, choices, settings)
    bands = {group: band for cascade in cascades for group, band in cascade.find_typical_bands().items()}

    tuned_methods = dict(settings.tuned.methods)
    for group, choice in choices.items():
        if group in bands:  # The method's tiles are chosen again, for the band's size.
            choice = choose_candidate(group, bands[group], choice.method.name) or choice
        if text := tuned_methods.get(group.name):
            candidates = group.iter_candidates(preliminary_views, settings, bands.get(group))
            matches = (other for other in _filter_interchangeable(candidates, choice) if str(other.method) == text)
            choice = next(matches, choice)
        choices[group] = choice
        if group not in bands and (cascade := plan_limited_cascade(group, choice)):
            cascades.append(cascade)

    # A later band may need rows that an earlier group has read, so groups that share a cascade overwrite nothing.
    sharing_groups = {group for cascade in cascades if len(cascade.groups) > 1 for group in cascade.groups}
    in_place_layers = _collect_in_place_layers(group for group in nonempty_groups if group not in sharing_groups)
    views = assign_views(graph, io_views, in_place=in_place_layers)
    loop_bodies = {}
    for group in nonempty_groups:
        if isinstance(group.root, Loop):
            symbolic_body = None
            if symbolic_schedule and isinstance(symbolic_loop := symbolic_groups[group].root, Loop):
                symbolic_body = symbolic_schedule.loop_bodies[symbolic_loop]
            loop_bodies[group.root] = _schedule_loop_body(group.root, graph, settings, views, symbolic_body)
    return Schedule(graph, settings, groups, views, choices, cascades, bands, loop_bodies, row_symbols)


def _schedule_loop_body(
    loop: Loop, graph: Graph, settings: Settings, views: dict[Tensor, View], symbolic_body: Schedule | None
) -> Schedule:
    """Schedule the body of `loop`, which is a layer of `graph`. `views` has the views of the tensors of `graph`."""
    body = replace(loop.body, symbols=graph.symbols)
    io_views = assign_body_io_views(loop, graph, views)
    schedule = build_schedule(body, settings, io_views, symbolic_body, can_cascade=loop.kind != "counted")
    return replace(schedule, tensor_views=update_states_in_place(loop, schedule.tensor_views, schedule.in_place_layers))


def _collect_in_place_layers(groups: Iterable[LayerGroup]) -> set[Layer]:
    return {layer for group in groups for layer in group.in_place_layers}


def _find_preferred(candidates: Iterator[Candidate], group: LayerGroup, settings: Settings) -> Candidate | None:
    """Return the first of `candidates`, unless a hint of `group` or one of `settings.overrides` matches another."""
    prefixes = [prefix for pattern, prefix in settings.overrides if fnmatchcase(group.name, pattern)]
    prefixes += (
        layer.required_method for layer in group.layers if isinstance(layer, Convolution) and layer.required_method
    )
    if not prefixes:
        return next(candidates, None)
    listed = list(candidates)
    for prefix in reversed(prefixes):
        for candidate in listed:
            if str(candidate.method).startswith(prefix):
                return candidate
    return listed[0] if listed else None


def _filter_interchangeable(candidates: Iterable[Candidate], choice: Candidate) -> Iterator[Candidate]:
    """Yield the `candidates` that can replace `choice` without changing the output's bits or the cascades."""
    for candidate in candidates:
        if candidate.rounding == choice.rounding and candidate.method.name == choice.method.name:
            yield candidate


def _find_same_rounding(candidates: Iterable[Candidate], symbolic_choice: Candidate) -> Candidate:
    expected_rounding = tuple(map(get_size_hint, symbolic_choice.rounding))  # type: ignore[arg-type]
    for candidate in candidates:
        if candidate.rounding == expected_rounding:
            return candidate
    raise UnsupportedError(f"at these sizes, no method rounds as '{symbolic_choice.method}' does")
