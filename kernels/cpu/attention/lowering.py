"""Lowers an `Attention` layer to launches of one of the two attention kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ....graph.expression import cast, load, load_result, make_literal, subtract_zero_point
from ....graph.formula import Formula, linearize_expression
from ....graph.layers import Attention
from ....graph.ops.attention_masks import KEY_RANGE_NAMES
from ....graph.sizes import get_size_estimate
from ....graph.tensor import F32, I32, Tensor, ceil_div
from ...targets.micro_kernels import MicroKernel
from ...view import View
from ..axes import UNIT_AXIS, Axis, Operands, make_axes, make_axis, merge_axes, tile_axis
from ..loop_nest import Kernel, Stage, make_launch
from ..reduction import Reduction, ReductionMethod
from ..tasks import CopyTask, TaskStages
from ..vector_emitter import bind_expression
from .along_keys import AlongKeys
from .along_queries import AlongQueries
from .splits import allocate_partial_results, get_split_view, make_merge_task
from .uniform_rows import FillUniformRows

UNIFORM_TILE_VECTORS = 4
"""The vectors of values that are summed together for a row that is masked throughout."""


class AttentionMethod(NamedTuple):
    """The method of an `Attention` layer."""

    micro_kernel: MicroKernel
    along_queries: bool
    """Whether each lane has one query, which suits many queries. Otherwise vectors follow the keys and the values."""
    tile_queries: int
    tile_height: int
    """Along the queries, the keys or features in a tile. Otherwise, its dot products or vectors for each query."""
    block_keys: int
    """The number of keys whose scores are stored at the same time."""
    prefetched_keys: int = 0
    """The prefetch distance in keys. It applies only if `along_queries` is false."""
    split_count: int = 1
    """The number of items among which the keys of a tile of queries are split."""

    @property
    def name(self) -> str:
        return "attention"

    def __str__(self) -> str:
        tile = f"queries {self.tile_height}x{self.tile_queries}" if self.along_queries else f"keys {self.tile_queries}"
        splits = f" splits {self.split_count}" if self.split_count > 1 else ""
        return f"{self.name} along {tile} block {self.block_keys}{splits}"


class AttentionNest(NamedTuple):
    """The loops of an `Attention` layer, merged as far as its views allow."""

    operands: Operands
    logit: Formula
    grid: list[Axis]
    queries: Axis
    """The longest axis whose rows share their keys and values."""
    keys: Axis
    depth: Axis
    features: Axis


def build_attention_nest(layer: Attention, tensor_views: Mapping[Tensor, View]) -> AttentionNest:
    *row_shape, feature_count = layer.output.shape
    key_count, depth = layer.keys.shape[-2:]
    score_shape = (*row_shape, key_count)
    output, queries = tensor_views[layer.output], tensor_views[layer.queries]
    keys, values = tensor_views[layer.keys], tensor_views[layer.values]

    def broadcast_over_keys(view: View) -> View:
        return view._replace(shape=(*view.shape[:-1], 1)).broadcast(score_shape)

    operands = {"output": broadcast_over_keys(output)}
    logit = bind_expression(layer.logit, score_shape, tensor_views, operands)
    operands["queries"] = broadcast_over_keys(queries)
    operands["keys"] = keys.drop_last_axes(1).broadcast(score_shape)
    operands["values"] = values.drop_last_axes(1).broadcast(score_shape)
    operands |= {name: tensor_views[tensor] for name, tensor in zip(KEY_RANGE_NAMES, layer.ranges)}
    *row_axes, key_axis = make_axes(operands, score_shape)
    grid = merge_axes(row_axes)
    query_axes = (axis for axis in grid if not axis.strides["keys"] and not axis.strides["values"])
    query_axis = max(query_axes, key=lambda axis: get_size_estimate(axis.extent), default=UNIT_AXIS)
    return AttentionNest(
        operands,
        logit,
        grid=[axis for axis in grid if axis is not query_axis],
        queries=query_axis,
        keys=key_axis,
        depth=make_axis(depth, queries=queries.strides[-1], keys=keys.strides[-1]),
        features=make_axis(feature_count, output=output.strides[-1], values=values.strides[-1]),
    )


def lower_attention(layer: Attention, tensor_views: Mapping[Tensor, View], method: AttentionMethod) -> TaskStages:
    """Return the stages of `layer`. An operand goes through a dense copy if the kernel cannot load vectors from it."""
    views = {tensor: tensor_views[tensor] for tensor in (layer.output, *layer.inputs)}
    copied = [tensor for tensor in (layer.output, layer.queries) if views[tensor].strides[-1] != 1]
    for tensor in (layer.keys, layer.values):
        loads_vectors = not method.along_queries or tensor.dtype != layer.output.dtype
        if loads_vectors and 1 not in views[tensor].strides[-2:]:
            copied.append(tensor)
    views.update((tensor, View.make_dense(tensor.shape, tensor.dtype)) for tensor in copied)
    output = views[layer.output]
    stages: TaskStages = [
        [CopyTask(views[tensor], tensor_views[tensor]) for tensor in copied if tensor is not layer.output]
    ]
    if method.split_count == 1:
        stages.append(_make_launches(layer, build_attention_nest(layer, views), method))
    else:
        partial_results = allocate_partial_results(output, method.split_count)
        nest = build_attention_nest(layer, views | {layer.output: get_split_view(partial_results, 0)})
        operands = nest.operands | {"split": View.from_array(np.arange(method.split_count, dtype=I32))}
        splits = make_axis(method.split_count, output=partial_results.strides[0], split=1)
        stages.append(_make_launches(layer, nest._replace(operands=operands, grid=[*nest.grid, splits]), method))
        stages.append([make_merge_task(output, partial_results, layer.weight)])
    if layer.ranges:
        stages.append(_lower_uniform_rows(layer, build_attention_nest(layer, views), method.micro_kernel.isa.lanes))
    return [*stages, [CopyTask(tensor_views[layer.output], output)]]


def _make_launches(layer: Attention, nest: AttentionNest, method: AttentionMethod) -> Stage:
    make_kernel: Callable[..., Kernel]
    if method.along_queries:
        make_kernel = partial(AlongQueries, micro_kernel=method.micro_kernel)
    else:
        make_kernel = partial(AlongKeys, prefetched_keys=method.prefetched_keys)
    kernel = partial(
        make_kernel,
        keys=nest.keys,
        depth=nest.depth,
        features=nest.features,
        tile_height=method.tile_height,
        block_keys=method.block_keys,
        split_count=method.split_count,
        zero_points=layer.zero_points,
        logit=nest.logit,
        weight=bind_expression(layer.weight, (), {}, {}),
        probability=bind_expression(layer.probability, (), {}, {}) if layer.probability else (),
    )
    cycles_per_key = ceil_div(nest.depth.extent + nest.features.extent, 2 * method.micro_kernel.lanes)
    cycles_per_query = nest.keys.extent * cycles_per_key // method.split_count
    launches = []
    for tiled in tile_axis(nest.operands, nest.queries, method.tile_queries):
        grid, cycles = [*nest.grid, tiled.tiles], cycles_per_query * tiled.tile.extent
        launches.append(make_launch(partial(kernel, queries=tiled.tile), tiled.operands, grid, cycles))
    return launches


def _lower_uniform_rows(layer: Attention, nest: AttentionNest, lanes: int) -> Stage:
    """Return the launches that overwrite the output of each row whose keys all have the same weight."""
    operands = {name: nest.operands[name] for name in ("output", "values", "end")}

    def keep_operands(axis: Axis) -> Axis:
        return make_axis(axis.extent, **{name: axis.strides[name] for name in operands})

    axes = [keep_operands(axis) for axis in (*nest.grid, nest.queries)]
    stored = load(layer.values)
    value = cast(stored, F32) if stored.dtype.kind == "f" else subtract_zero_point(stored, layer.zero_points[1])
    keys = keep_operands(nest.keys)
    along_keys = keys.strides["values"] == 1
    mean = cast(load_result(F32) / make_literal(keys.extent, F32), layer.output.dtype)
    kernel = partial(
        FillUniformRows,
        rows=tuple(axis for axis in axes if "values" not in axis.strides),
        reduction=Reduction("add", linearize_expression(value, lambda _: ("values",)), (keys,)),
        reduction_method=ReductionMethod(along_rows=along_keys, sums_bytes=False, max_unrolled_terms=1),
        epilogue=bind_expression(mean, (), {}, {}),
    )
    heads = [axis for axis in axes if "values" in axis.strides]
    tile_size = UNIFORM_TILE_VECTORS * (1 if along_keys else lanes)
    return [
        make_launch(partial(kernel, features=tiled.tile), tiled.operands, [*heads, tiled.tiles], keys.extent)
        for tiled in tile_axis(operands, nest.features, tile_size)
    ]
