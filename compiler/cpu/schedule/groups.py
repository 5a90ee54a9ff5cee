"""Groups of layers, which are the unit of scheduling: each has one method, one cost and one slot in a cascade.

A new kind of group is a subclass of `LayerGroup`, a rule in `partition_layers` and a case in `lower_group`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ....graph.graph import Graph
from ....graph.layers import Computation, Layer, Strided
from ....graph.tensor import Tensor
from ....kernels.cpu.loop_nest import Method
from ....kernels.view import View
from ...settings import Settings
from . import bounds_inference, candidates
from .bounds_inference import InputRegion, SliceFactory
from .choices import Band, Candidate, MemoryRequirements


class GroupRegions(NamedTuple):
    """The parts of its tensors that a group accesses for some rows of its output."""

    sliced: list[InputRegion]
    """The region of the output, and then those of the inputs that are read in part, in the order of `slice_rows`."""
    whole_inputs: set[Tensor]


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """Consecutive layers that one method computes together. Only the last layer's output is stored to memory."""

    layers: tuple[Layer, ...]

    @property
    def root(self) -> Layer:
        return self.layers[-1]

    @property
    def output(self) -> Tensor:
        return self.root.output

    @property
    def name(self) -> str:
        """The name by which profiles, tuning files and the option `schedule` refer to the group."""
        return self.output.name

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that the group reads from memory, once for each read."""
        internal_tensors = {layer.output for layer in self.layers}
        return tuple(tensor for layer in self.layers for tensor in layer.inputs if tensor not in internal_tensors)

    @property
    def fused_names(self) -> tuple[str, ...]:
        """The names of the layers, other than the root, whose work the group does."""
        names = [layer.output.name for layer in self.layers[:-1]]
        names += (name for layer in self.layers if isinstance(layer, Computation) for name in layer.fused_names)
        return tuple(names)

    @property
    def in_place_layers(self) -> tuple[Layer, ...]:
        """The layers whose output may overwrite an input that they read element by element."""
        return ()

    def has_layer(self, *layer_types: type[Layer]) -> bool:
        return any(isinstance(layer, layer_types) for layer in self.layers)

    def iter_candidates(
        self, tensor_views: Mapping[Tensor, View], settings: Settings, band: Band | None
    ) -> Iterator[Candidate]:
        """Yield the group's methods, starting with the cheapest. `band` is None outside a cascade of groups.

        A group that can be computed in only one way yields nothing.
        """
        raise NotImplementedError

    def get_memory_requirements(self, method: Method) -> MemoryRequirements:
        raise NotImplementedError

    def is_divisible(self) -> bool:
        """Return whether the group can be computed in bands of its output's rows, with the same bits."""
        raise NotImplementedError

    def slice_rows(self, axis: int, first_row: int, row_count: int, make_slice: SliceFactory) -> LayerGroup:
        """Return the group that computes `row_count` rows along `axis` of the output, starting at `first_row`.

        `make_slice` supplies the replacement for the output, and then for each input that is read in part.
        """
        raise NotImplementedError

    def infer_regions(self, axis: int) -> GroupRegions:
        """Return the regions that the group accesses for a range along `axis` of its output."""
        regions: dict[Tensor, InputRegion] = {}

        def record_region(region: InputRegion) -> Tensor:
            placeholder = replace(region.tensor)
            regions[placeholder] = region
            return placeholder

        inputs = self.slice_rows(axis, 0, self.output.shape[axis], record_region).inputs
        return GroupRegions(list(regions.values()), set(inputs).difference(regions))


class SingleLayerGroup(LayerGroup):
    """A group of one layer."""

    @property
    def in_place_layers(self) -> tuple[Layer, ...]:
        return self.layers

    def iter_candidates(
        self, tensor_views: Mapping[Tensor, View], settings: Settings, band: Band | None
    ) -> Iterator[Candidate]:
        return candidates.iter_candidates(self.root, tensor_views, settings, band)

    def get_memory_requirements(self, method: Method) -> MemoryRequirements:
        return candidates.get_memory_requirements(self.root, method)

    def is_divisible(self) -> bool:
        return bounds_inference.is_divisible(self.root)

    def slice_rows(self, axis: int, first_row: int, row_count: int, make_slice: SliceFactory) -> LayerGroup:
        return SingleLayerGroup((bounds_inference.slice_layer(self.root, axis, first_row, row_count, make_slice),))


class RowLimit(NamedTuple):
    """The number of rows along `axis` of a layer's output that a run computes. It is a symbolic size."""

    axis: int
    row_count: int


@dataclass(frozen=True, eq=False)
class RowLimitedGroup(SingleLayerGroup):
    """A group of one layer with static shapes, of which a run computes only the first rows."""

    limit: RowLimit

    def iter_candidates(
        self, tensor_views: Mapping[Tensor, View], settings: Settings, band: Band | None
    ) -> Iterator[Candidate]:
        return candidates.iter_candidates(*self.apply_limit(tensor_views), settings, band)

    def is_divisible(self) -> bool:
        return False

    def apply_limit(self, tensor_views: Mapping[Tensor, View]) -> tuple[Layer, dict[Tensor, View]]:
        """Return the layer that computes the rows within the limit, and the views of its tensors."""
        layer, (axis, row_count) = self.root, self.limit
        views = {tensor: tensor_views[tensor] for tensor in layer.inputs}

        def make_slice(region: InputRegion) -> Tensor:
            view = tensor_views[region.tensor].slice_axis(region.axis, 0, row_count)
            tensor = replace(region.tensor, shape=view.shape)
            views[tensor] = view
            return tensor

        if isinstance(layer, Strided):  # Its input need not have an axis for the rows.
            return replace(layer, output=make_slice(InputRegion(layer.output, axis))), views
        return bounds_inference.slice_layer(layer, axis, 0, row_count, make_slice), views


def partition_layers(graph: Graph, row_limits: Mapping[Tensor, RowLimit]) -> list[LayerGroup]:
    """Partition the layers of `graph` into groups, in execution order. `row_limits` are by output tensor."""
    return [
        RowLimitedGroup((layer,), row_limits[layer.output])
        if layer.output in row_limits
        else SingleLayerGroup((layer,))
        for layer in graph.layers
    ]
