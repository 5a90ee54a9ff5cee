"""Attention for many queries, with one query in each lane.

Keys and values are then only broadcast, so they may have any layout, and the softmax has no horizontal operation. The
tile's queries are transposed into scratch memory, and its outputs are transposed back from there.

With float16 operands, the scores, weights and weighted sums are float16. The total of the weights is float32, and the
logits and their maximum have the type that the logit's formula gives.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from ....graph.tensor import F32, round_up
from ...language import Value, round_up_to_power_of_two
from ...targets.micro_kernels import MicroKernel
from ...targets.portable import InstructionSet
from ..axes import UNIT_AXIS, Axis, make_axis
from ..copies import transpose_vectors
from ..loop_nest import Cursor, is_static
from ..reduction import PARTIAL_SUM_COUNT
from ..vector_emitter import VectorEmitter
from .online_softmax import OnlineSoftmax, allocate_filled_vectors, iter_exact_tiles

UNROLLED_KEYS = 4
"""The keys in one iteration of the softmax. Their float16 weights are added before they are widened."""
MAX_UNROLLED_LOGIT_LENGTH = 8


@dataclass(frozen=True)
class AlongQueries(OnlineSoftmax):
    """The attention kernel whose vectors lie along the queries. Its scratch rows have `width` floats."""

    micro_kernel: MicroKernel

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        function, lanes = cursor.function, self.micro_kernel.lanes
        dtype, logit_dtype = self.micro_kernel.activation, self.logit[-1].dtype
        width = round_up(self.queries.extent, lanes)
        vector_count = width // lanes
        cursor = cursor.with_pointers(
            packed=function.alloca(dtype, self.depth.extent * width),
            scores=function.alloca(dtype, (self.block_keys + 2 * self.tile_height) * width) + self.tile_height * width,
            sums=allocate_filled_vectors(cursor, self.features.extent * vector_count, lanes, 0, dtype),
            maximum=allocate_filled_vectors(cursor, vector_count, lanes, -math.inf, logit_dtype),
            total=allocate_filled_vectors(cursor, vector_count, lanes, 0),
            factor=function.alloca(dtype, width),
        )
        queries = self.queries.with_strides(packed=1, scores=1, sums=1, maximum=1, total=1, factor=1)
        for vector, count in cursor.iter_tiles(queries, lanes):
            for tile, length in vector.iter_tiles(self.depth.with_strides(packed=width), lanes):
                rows = [isa.load(tile.advance(self.queries, row)["queries"], length, lanes) for row in range(count)]
                for index, column in enumerate(transpose_vectors(rows, lanes)[:length]):
                    (tile["packed"] + index * width).store(column)
        if any(cursor[operand].dtype != dtype for operand in ("keys", "values")):
            row_length = max(self.depth.extent, self.features.extent)
            cursor = cursor.with_pointers(widened=function.alloca(dtype, self.block_keys * row_length))
        for first_key, key_count in self.iter_key_blocks(cursor, queries):
            block = cursor.advance(self.keys, first_key)
            keys = self.keys.with_strides(scores=width).with_extent(key_count)  # type: ignore[arg-type]
            self._compute_scores(isa, block, keys, first_key, width)
            for vector, count in block.iter_tiles(queries, lanes):
                self._convert_scores_to_weights(isa, vector, count, keys)
            for start in self.iter_block_values(block):
                self._accumulate_values(isa, start, keys, width)
        self.store_partial_statistics(cursor, queries)
        for vector, count in cursor.iter_tiles(queries, lanes):
            inverse_total = self.compute_output_factor(vector["total"].load(lanes)).cast(dtype)
            for tile, length in vector.iter_tiles(self.features.with_strides(sums=width), lanes):
                sums = [(tile["sums"] + index * width).load(lanes) for index in range(length)]
                rows = transpose_vectors([total * inverse_total for total in sums], lanes)
                for row, values in enumerate(rows[:count]):
                    isa.store(tile.advance(self.queries, row)["output"], values, length)

    def _widen_block(
        self, isa: InstructionSet, block: Cursor, operand: str, keys: Axis, row: Axis
    ) -> tuple[Cursor, Axis, Axis]:
        """Return `block`, `keys` and `row`, redirected to a float32 copy of `operand` if it is stored narrower."""
        if block[operand].dtype == self.micro_kernel.activation:
            return block, keys, row
        is_transposed = row.strides[operand] != 1
        key_stride, row_stride = (1, self.block_keys) if is_transposed else (row.extent, 1)
        axes = [
            make_axis(axis.extent, **{operand: axis.strides[operand], "widened": stride})
            for axis, stride in ((keys, key_stride), (row, row_stride))
        ]
        outer_axis, inner_axis = axes[::-1] if is_transposed else axes
        for start in block.iter_axis(outer_axis):
            for tile, count in iter_exact_tiles(start, inner_axis, (isa.vector_bytes, isa.lanes, 1)):
                stored = isa.load(tile[operand], count, round_up_to_power_of_two(count))
                isa.store(tile["widened"], self.widen(isa, operand, stored), count)
        return (
            block.with_pointers(**{operand: block["widened"]}),
            keys.with_strides(**{operand: key_stride}),
            row.with_strides(**{operand: row_stride}),
        )

    def _compute_scores(self, isa: InstructionSet, block: Cursor, keys: Axis, first_key: Value, width: int) -> None:
        """Store the scores of the `keys` of `block`, which starts at index `first_key`."""
        lanes = self.micro_kernel.lanes
        can_overlap = is_static(self.keys.extent) and block["keys"].dtype == self.micro_kernel.activation
        block, keys, depth = self._widen_block(isa, block, "keys", keys, self.depth)
        depth = depth.with_strides(queries=0, packed=width)
        if can_overlap:
            tiles = _iter_overlapping_tiles(block, keys, first_key, min(self.tile_height, self.keys.extent))
        else:
            tiles = iter_exact_tiles(block, keys, (self.tile_height, 1))
        for tile, height in tiles:
            sums = [block.function.make_constant(0, block["scores"].dtype, lanes)] * (height * width // lanes)
            _multiply_tile(self.micro_kernel, sums, tile, "keys", "packed", keys.with_extent(height), depth)
            for index, total in enumerate(sums):
                (tile["scores"] + index * lanes).store(total)

    def _convert_scores_to_weights(self, isa: InstructionSet, cursor: Cursor, query_count: int, keys: Axis) -> None:
        """Replace the scores of one vector of `query_count` queries with softmax weights."""
        lanes, function, logit_dtype = self.micro_kernel.lanes, cursor.function, self.logit[-1].dtype
        scores = make_axis(keys.extent, scores=keys.strides["scores"], logits=keys.strides["scores"])
        if logit_dtype == cursor["scores"].dtype:
            cursor = cursor.with_pointers(logits=cursor["scores"])
        else:
            cursor = cursor.with_pointers(logits=function.alloca(logit_dtype, self.block_keys * lanes))
            scores = scores.with_strides(logits=lanes)
        keys = keys.with_strides(**scores.strides)
        # Several dependency chains hide the latency of the maximum.
        maxima = [function.make_constant(-math.inf, logit_dtype, lanes)] * UNROLLED_KEYS
        tile_sizes = (UNROLLED_KEYS, 1) if len(self.logit) <= MAX_UNROLLED_LOGIT_LENGTH else (1,)
        for first_key, count in iter_exact_tiles(cursor, keys, tile_sizes, maxima):
            for index in range(count):
                key = first_key.advance(keys, index)
                emitter = VectorEmitter(isa, key, self.queries, query_count)
                logit = emitter.evaluate(self.logit, key["scores"].load(emitter.lanes)).resize(lanes)
                if len(self.logit) > 1:
                    key["logits"].store(logit)
                maxima[index] = isa.update_extremum(maxima[index], logit, "maximum")
        maximum = reduce(lambda first, second: isa.update_extremum(first, second, "maximum"), maxima)
        shift, factor = self.update_maximum(isa, cursor, maximum, query_count)
        cursor["factor"].store(factor)
        total = [cursor["total"].load(lanes) * factor.cast(F32)]
        subtotal_keys = 1 if factor.dtype == F32 else UNROLLED_KEYS
        for first_key, count in iter_exact_tiles(cursor, scores, (subtotal_keys, 1), total):
            tile_keys = [first_key.advance(scores, index) for index in range(count)]
            weights = [self.compute_weight(isa, cursor, key["logits"].load(lanes) - shift) for key in tile_keys]
            for key, weight in zip(tile_keys, weights):
                key["scores"].store(weight)
            total[0] += reduce(Value.__add__, weights).cast(F32)
        if not self.probability:
            cursor["total"].store(total[0])
            return
        one = total[0].constant_like(1)
        cursor["total"].store(one)
        inverse_total = one / _sum_in_reduction_order(cursor, scores.with_extent(self.keys.extent), lanes)
        emitter = VectorEmitter(isa, cursor, UNIT_AXIS, lanes)
        for key in cursor.iter_axis(scores, may_be_empty=False):
            key["scores"].store(emitter.evaluate(self.probability, key["scores"].load(lanes) * inverse_total))

    def _accumulate_values(self, isa: InstructionSet, cursor: Cursor, keys: Axis, width: int) -> None:
        """Rescale the sums for the new maximum, and add the weighted values of `keys`."""
        lanes = self.micro_kernel.lanes
        offsets = range(0, width, lanes)
        cursor, keys, features = self._widen_block(isa, cursor, "values", keys, self.features)
        depth = make_axis(keys.extent, values=keys.strides["values"], scores=width)
        for tile, height in cursor.iter_tiles(features.with_strides(sums=width), self.tile_height):
            subtotals = [cursor.function.make_constant(0, cursor["sums"].dtype, lanes)] * (height * len(offsets))
            rows = features.with_extent(height)
            _multiply_tile(self.micro_kernel, subtotals, tile, "values", "scores", rows, depth)
            factors = [(cursor["factor"] + offset).load(lanes) for offset in offsets]
            for index, (subtotal, factor) in enumerate(zip(subtotals, factors * height)):
                slot = tile["sums"] + index * lanes
                slot.store(isa.multiply_add(slot.load(lanes), factor, subtotal))


def _iter_overlapping_tiles(block: Cursor, keys: Axis, first_key: Value, height: int) -> Iterator[tuple[Cursor, int]]:
    """Emit a loop over tiles of `height` keys that cover the run-time extent of `keys`, from index `first_key`.

    The last tile overlaps the previous one. In a short block it includes other keys, so the scores have margins.
    """
    key_count: Value = keys.extent  # type: ignore[assignment]
    for tile_index in block.function.for_range((key_count + (height - 1)) // height):
        offset = (tile_index * height).call_intrinsic("smin", key_count - height)
        yield block.advance(keys, offset.call_intrinsic("smax", -first_key)), height


def _multiply_tile(
    micro_kernel: MicroKernel, sums: list[Value], cursor: Cursor, scalars: str, vectors: str, rows: Axis, depth: Axis
) -> None:
    """Add to `sums` the product of the operand `scalars` [rows, depth] and the operand `vectors` [depth, lanes]."""
    isa = micro_kernel.isa
    row_stride, scalars_per_load = rows.strides[scalars], micro_kernel.groups_per_load
    vector_count = len(sums) // rows.extent

    def multiply(start: Cursor, length: int) -> None:
        if scalars_per_load == 1 or row_stride != 1 or depth.strides[scalars] == 1:
            sources = [start[scalars] + row * row_stride for row in range(rows.extent)]
            micro_kernel.multiply(sums, sources, length, start[vectors])
            return
        # The scalars are contiguous along the rows, so one load serves several rows.
        columns = micro_kernel.load_columns(start[vectors], vector_count)
        for first_row in range(0, rows.extent, scalars_per_load):
            loaded = micro_kernel.broadcast(start[scalars] + first_row, min(scalars_per_load, rows.extent - first_row))
            for row, scalar in enumerate(loaded, first_row):
                row_slice = slice(row * vector_count, (row + 1) * vector_count)
                sums[row_slice] = micro_kernel.accumulate_row(sums[row_slice], scalar, columns)
        isa.pin(sums)

    step = max(scalars_per_load, 2) if depth.strides[scalars] == 1 else 1
    for start in cursor.iter_axis(depth.with_step(step, depth.extent // step), sums):
        multiply(start, step)
    if step > 1 and not (is_static(depth.extent) and depth.extent % step == 0):
        remainder = depth.extent % step
        for start in cursor.advance(depth, depth.extent - remainder).iter_axis(depth.with_extent(remainder), sums):
            multiply(start, 1)


def _sum_in_reduction_order(cursor: Cursor, keys: Axis, lanes: int) -> Value:
    """Sum the weights in the order of a reduction along rows, so that quantized probabilities keep their bits."""
    sums = [cursor.function.make_constant(0, F32, lanes)] * PARTIAL_SUM_COUNT
    for tile, count in cursor.iter_tiles(keys, PARTIAL_SUM_COUNT, sums):
        first = PARTIAL_SUM_COUNT - count if keys.extent > PARTIAL_SUM_COUNT else 0  # A tail goes to the last sums.
        for index in range(count):
            sums[first + index] += tile.advance(keys, index)["scores"].load(lanes)
    while len(sums) > 1:
        sums = [low + high for low, high in zip(sums, sums[len(sums) // 2 :])]
    return sums[0]
