"""The gated delta rule. The columns of a state are independent, so an item takes a few of them through every step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...graph.delta_rule import GatedDeltaRule
from ...graph.tensor import F32, I64, Tensor, ceil_div
from ..language import Pointer, Value
from ..targets.portable import InstructionSet
from ..view import View
from .axes import Axis, make_axes, make_axis, tile_axis
from .loop_nest import Cursor, Kernel, make_launch
from .tasks import CopyTask, TaskStages

_INPUT_NAMES = ("state", "queries", "keys", "values", "decays", "rates", "step_counts")
_STEP_OPERANDS = ("output", "queries", "keys", "values", "decays", "rates")


class DeltaRuleMethod(NamedTuple):
    """The method of a `GatedDeltaRule` layer."""

    tile_features: int
    """The number of columns of the state in an item. Each vector of them occupies three registers."""


@dataclass(frozen=True)
class DeltaRule(Kernel):
    """Runs all steps on `feature_count` contiguous columns of one head's state.

    The columns stay in a dense copy that fits in the first-level cache. One pass over it applies a step, multiplies by
    that step's query, and multiplies by the next step's key.
    """

    steps: Axis
    depth: Axis
    feature_count: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        function = cursor.function
        vector_count = ceil_div(self.feature_count, isa.lanes)
        row_length = vector_count * isa.lanes
        zeros = [function.make_constant(0, F32, isa.lanes)] * vector_count
        cursor = cursor.with_pointers(tile=function.alloca(F32, self.depth.extent * row_length))
        depth = self.depth.with_strides(tile=row_length)
        step_count = cursor["step_counts"].load().cast(I64)

        recalled = list(zeros)
        for row in cursor.iter_axis(depth, recalled):
            key = row["keys"].load().splat(isa.lanes)
            for index, state in enumerate(self._load_row(isa, row["state"])):
                (row["tile"] + index * isa.lanes).store(state)
                recalled[index] = isa.multiply_add(state, key, recalled[index])

        last_keys = cursor.advance(self.steps, step_count - 1)["keys"]
        for step in cursor.iter_axis(self.steps.with_extent(step_count), recalled):  # type: ignore[arg-type]
            # The last step has no successor, so it reads its own key again.
            is_last = step["keys"].address.equals(last_keys.address)
            next_keys = is_last.select(last_keys.address, step.advance(self.steps, 1)["keys"].address).as_pointer(F32)
            rows = depth.with_strides(next_keys=depth.strides["keys"])
            recalled[:] = self._emit_step(isa, step.with_pointers(next_keys=next_keys), rows, recalled)

        skipped_steps = self.steps.with_extent(-step_count + self.steps.extent)  # type: ignore[arg-type]
        for step in cursor.advance(self.steps, step_count).iter_axis(skipped_steps):
            self._store_row(isa, step["output"], zeros)
        for row in cursor.iter_axis(depth):
            states = [(row["tile"] + index * isa.lanes).load(isa.lanes) for index in range(vector_count)]
            self._store_row(isa, row["output_state"], states)

    def _emit_step(self, isa: InstructionSet, step: Cursor, depth: Axis, recalled: list[Value]) -> list[Value]:
        """Emit one step, for which `recalled` is the key times the state. Return that product for the next step."""
        decay, rate = (step[name].load().splat(isa.lanes) for name in ("decays", "rates"))
        values = self._load_row(isa, step["values"])
        deltas = [(value - product * decay) * rate for value, product in zip(values, recalled)]
        results = [decay.constant_like(0)] * len(deltas)
        next_recalled = list(results)
        for row in step.iter_axis(depth, results, next_recalled):
            query, key, next_key = (row[name].load().splat(isa.lanes) for name in ("queries", "keys", "next_keys"))
            for index, delta in enumerate(deltas):
                address = row["tile"] + index * isa.lanes
                state = isa.multiply_add(delta, key, address.load(isa.lanes) * decay)
                address.store(state)
                results[index] = isa.multiply_add(state, query, results[index])
                next_recalled[index] = isa.multiply_add(state, next_key, next_recalled[index])
        self._store_row(isa, step["output"], results)
        return next_recalled

    def _load_row(self, isa: InstructionSet, source: Pointer) -> list[Value]:
        return [
            isa.load(source + start, min(self.feature_count - start, isa.lanes), isa.lanes)
            for start in range(0, self.feature_count, isa.lanes)
        ]

    def _store_row(self, isa: InstructionSet, target: Pointer, vectors: list[Value]) -> None:
        for start, vector in zip(range(0, self.feature_count, isa.lanes), vectors):
            isa.store(target + start, vector, min(self.feature_count - start, isa.lanes))


def lower_delta_rule(layer: GatedDeltaRule, tensor_views: Mapping[Tensor, View], method: DeltaRuleMethod) -> TaskStages:
    """Return the stages of `layer`. An operand whose features are not contiguous goes through a dense copy."""
    views = {tensor: tensor_views[tensor] for tensor in (layer.output, *layer.inputs)}
    copied = [tensor for tensor in (layer.output, layer.state, layer.values) if views[tensor].strides[-1] != 1]
    views.update((tensor, View.make_dense(tensor.shape, tensor.dtype)) for tensor in copied)
    *head_shape, depth, feature_count = layer.state.shape
    step_count = layer.values.shape[-2]
    output = views[layer.output]
    matrices = {
        "output": output.slice_axis(len(head_shape), depth, depth + step_count),
        "output_state": output.slice_axis(len(head_shape), 0, depth),
        **{name: views[getattr(layer, name)] for name in _INPUT_NAMES},
    }
    step_axis = make_axis(step_count, **{name: matrices[name].strides[-2] for name in _STEP_OPERANDS})
    depth_axis = make_axis(
        depth,
        **{name: matrices[name].strides[-2] for name in ("state", "output_state")},
        **{name: matrices[name].strides[-1] for name in ("queries", "keys")},
    )
    head_axes = make_axes({name: view.drop_last_axes(2) for name, view in matrices.items()}, tuple(head_shape))
    features = make_axis(feature_count, output=1, output_state=1, state=1, values=1)
    launches = []
    for tiled in tile_axis(matrices, features, method.tile_features):
        kernel = partial(DeltaRule, steps=step_axis, depth=depth_axis, feature_count=tiled.tile.extent)
        launches.append(make_launch(kernel, tiled.operands, [*head_axes, tiled.tiles], 8 * depth * (step_count + 2)))
    input_copies = [CopyTask(views[tensor], tensor_views[tensor]) for tensor in copied if tensor is not layer.output]
    return [input_copies, launches, [CopyTask(tensor_views[layer.output], output)]]
