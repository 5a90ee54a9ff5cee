"""Lowers one group of layers to stages of kernel launches, by the methods that the schedule chooses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from ...graph.delta_rule import GatedDeltaRule
from ...graph.expression import load, make_literal
from ...graph.layers import (
    Attention,
    ColumnFourier,
    Convolution,
    CumulativeSum,
    Depthwise,
    DynamicUpdateSlice,
    Elementwise,
    InsertSlices,
    Layer,
    NonMaxSuppression,
    Nonzero,
    RealFourier,
    Rearrangement,
    Reduce,
    Scatter,
    TopK,
)
from ...graph.sizes import is_known_equal
from ...graph.tensor import F16, F32, I64, Tensor
from ...kernels.cpu.attention.lowering import AttentionMethod, lower_attention
from ...kernels.cpu.convolution import GemmMethod, build_convolution_nest, lower_convolution
from ...kernels.cpu.copies import build_copy_nest, lower_transpose
from ...kernels.cpu.cumulative_sum import lower_cumulative_sum
from ...kernels.cpu.delta_rule import lower_delta_rule
from ...kernels.cpu.depthwise import DepthwiseMethod, lower_depthwise
from ...kernels.cpu.elementwise import build_elementwise_nest, build_reduction_nest, lower_map
from ...kernels.cpu.fast_fir.lowering import FastFirMethod, lower_fast_fir
from ...kernels.cpu.fourier import lower_column_fourier, lower_real_fourier
from ...kernels.cpu.loop_nest import Launch, Method, Stage
from ...kernels.cpu.reduction import ReductionMethod
from ...kernels.cpu.scatter import lower_scatter
from ...kernels.cpu.selection import lower_nonzero, lower_suppression, lower_top_k
from ...kernels.cpu.sparse import SparseMethod, lower_sparse_convolution
from ...kernels.cpu.tasks import CopyTask, ElementwiseTask, Task, TaskStages
from ...kernels.cpu.winograd.integer_lowering import IntegerWinogradMethod, lower_integer_winograd
from ...kernels.cpu.winograd.lowering import WinogradMethod, lower_winograd
from ...kernels.targets.portable import InstructionSet
from ...kernels.view import View
from ..passes.data_movement import is_copy
from .schedule import launch_methods
from .schedule.delta_rule import choose_delta_rule_method
from .schedule.groups import LayerGroup, RowLimitedGroup, SingleLayerGroup
from .schedule.layout import get_rearranged_view

_DEFAULT_METHOD_NAMES = {
    Elementwise: "elementwise",
    InsertSlices: "fill or copy",
    Scatter: "scatter",
    CumulativeSum: "running sum",
    GatedDeltaRule: "delta rule",
    RealFourier: "fft",
    ColumnFourier: "fft",
    TopK: "heap",
    Nonzero: "search",
    NonMaxSuppression: "heap",
}


def get_default_method_name(group: LayerGroup) -> str:
    """Return the method name that profiles show for a `group` that has no candidates."""
    return _DEFAULT_METHOD_NAMES.get(type(group.root), "copy")


def lower_group(
    isa: InstructionSet, group: LayerGroup, views: Mapping[Tensor, View], method: Method | None
) -> list[Stage]:
    """Return the stages of `group`, some of which may be empty. `method` is None if the group has no candidates."""
    match group:
        case RowLimitedGroup():
            return [lower_tasks(isa, tasks) for tasks in _lower_layer(isa, *group.apply_limit(views), method)]
        case SingleLayerGroup():
            return [lower_tasks(isa, tasks) for tasks in _lower_layer(isa, group.root, views, method)]
    raise TypeError(f"no lowering for a group of type {type(group).__name__}")


def lower_tasks(isa: InstructionSet, tasks: Iterable[Task]) -> Stage:
    """Return the launches of `tasks`, which may all run at the same time."""
    return [launch for task in tasks for launch in _lower_task(isa, task)]


def _lower_task(isa: InstructionSet, task: Task) -> Stage:
    if isinstance(task, Launch):
        return [task]
    if isinstance(task, CopyTask):
        copy_nest = build_copy_nest(task)
        if copy_nest is None:
            return []
        if transpose_method := launch_methods.choose_transpose_method(isa, copy_nest):
            return lower_transpose(copy_nest, transpose_method)
        task = copy_nest.to_elementwise_task()
    nest = build_elementwise_nest(task)
    return lower_map(isa, nest, launch_methods.choose_map_method(isa, nest))


def _lower_layer(isa: InstructionSet, layer: Layer, views: Mapping[Tensor, View], method: Method | None) -> TaskStages:
    output = views[layer.output]
    match layer:
        case Convolution() if isinstance(method, WinogradMethod):
            return lower_winograd(layer, views, method)
        case Convolution() if isinstance(method, IntegerWinogradMethod):
            return [lower_integer_winograd(layer, views, method)]
        case Convolution() if isinstance(method, FastFirMethod):
            return [lower_fast_fir(layer, views, method)]
        case Convolution() if isinstance(method, SparseMethod):
            return lower_sparse_convolution(isa, layer, views, method)
        case Convolution() if isinstance(method, GemmMethod):
            nest = build_convolution_nest(layer, views)
            return lower_convolution(layer, nest, views[layer.weights], launch_methods.fit_gemm_method(method, nest))
        case Depthwise() if isinstance(method, DepthwiseMethod):
            return [lower_depthwise(layer, views, launch_methods.fit_depthwise_method(method, layer))]
        case Reduce() if isinstance(method, ReductionMethod):
            map_nest = build_reduction_nest(layer, views)
            return [lower_map(isa, map_nest, launch_methods.choose_map_method(isa, map_nest, method))]
        case Attention() if isinstance(method, AttentionMethod):
            return lower_attention(layer, views, method)
        case Elementwise() if is_copy(layer) or _is_transposing_conversion(isa, layer, views):
            return [[CopyTask(output, views[layer.inputs[0]])]]
        case Elementwise():
            return [[ElementwiseTask(output, layer.expression, views)]]
        case InsertSlices():
            return [list(_lower_insert_slices(layer, views))]
        case Rearrangement():
            return _lower_rearrangement(layer, output, views[layer.input])
        case DynamicUpdateSlice():
            offset = sum((start * stride for start, stride in zip(layer.origin, output.strides)), make_literal(0, I64))
            update = ElementwiseTask(output._replace(shape=layer.update.shape), load(layer.update), views, offset)
            return [[CopyTask(output, views[layer.base])], [update]]
        case CumulativeSum():
            sum_method = launch_methods.choose_cumulative_sum_method(isa)
            return [lower_cumulative_sum(layer, output, views[layer.input], sum_method)]
        case GatedDeltaRule():
            return lower_delta_rule(layer, views, choose_delta_rule_method(isa))
        case RealFourier():
            return [lower_real_fourier(output, views[layer.input], launch_methods.choose_fourier_method(isa, layer))]
        case ColumnFourier():
            return [lower_column_fourier(output, views[layer.input], launch_methods.choose_fourier_method(isa, layer))]
        case TopK():
            return [lower_top_k(output, views[layer.input], launch_methods.should_count_ranks(isa, layer))]
        case Nonzero():
            return lower_nonzero(output, views[layer.input])
        case NonMaxSuppression():
            return lower_suppression(layer, views)
        case Scatter():
            return lower_scatter(layer, views)
    raise TypeError(f"no kernel runs a layer of type {type(layer).__name__} by the method {method}")


def _is_transposing_conversion(isa: InstructionSet, layer: Elementwise, views: Mapping[Tensor, View]) -> bool:
    """Return whether `layer` only converts between float16 and float32, in views that a copy would transpose."""
    nodes = layer.expression.nodes
    if [node.op for node in nodes] != ["load", "cast"] or {node.dtype for node in nodes} != {F16, F32}:
        return False
    target, source = views[layer.output], views[layer.inputs[0]]
    nest = build_copy_nest(CopyTask(target, source)) if is_known_equal(source.shape, target.shape) else None
    return bool(nest and launch_methods.choose_transpose_method(isa, nest))


def _lower_rearrangement(layer: Rearrangement, output: View, source: View) -> TaskStages:
    """Return a copy from `source` to `output`. A reshape that neither view can express goes through a dense buffer."""
    if rearranged_source := get_rearranged_view(layer, source):
        return [[CopyTask(output, rearranged_source)]]
    if reshaped_output := output.try_reshape(source.shape):
        return [[CopyTask(reshaped_output, source)]]
    dense = View.make_dense(source.shape, source.dtype)
    return [[CopyTask(dense, source)], *_lower_rearrangement(layer, output, dense)]


def _lower_insert_slices(layer: InsertSlices, views: Mapping[Tensor, View]) -> Iterator[Task]:
    output = views[layer.output]
    for tensor, origin in zip(layer.slices, layer.origins):
        yield CopyTask(output.make_subview(origin, tensor.shape, enumerate(layer.spacing)), views[tensor])
    if layer.fill is None:
        return
    # Fill the border one axis at a time, and shrink the remaining region to the slice along that axis.
    remainder = output
    for axis, (start, extent) in enumerate(zip(layer.origins[0], layer.slices[0].shape)):
        stop = start + extent
        for border in (remainder.slice_axis(axis, 0, start), remainder.slice_axis(axis, stop, remainder.shape[axis])):
            if 0 not in border.shape:
                yield ElementwiseTask(border, layer.fill, views)
        remainder = remainder.slice_axis(axis, start, stop)
