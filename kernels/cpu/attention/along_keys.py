"""Attention for a few queries, as when a language model decodes a token. It is bound by memory bandwidth.

Each matrix product loads whole vectors along whichever axis of the keys or the values is contiguous.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ....graph.tensor import F32, round_up
from ...language import Value
from ...targets.cpu import LINE_BYTES
from ...targets.portable import InstructionSet
from ..axes import Axis, make_axis
from ..loop_nest import Cursor
from ..reduction import reduce_lanes
from ..vector_emitter import VectorEmitter
from .online_softmax import OnlineSoftmax, allocate_filled_vectors, iter_exact_tiles


class _MatrixProduct(NamedTuple):
    """`target[row, column] = sum(left[row, depth] * right[depth, column])`, where `left` is contiguous in depth."""

    target: str
    left: str
    right: str
    rows: Axis
    columns: Axis
    depth: Axis
    accumulates: bool
    """Whether the product is added to `target`."""


@dataclass(frozen=True)
class AlongKeys(OnlineSoftmax):
    """The attention kernel whose vectors follow the layout of the keys and the values."""

    prefetched_keys: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        lanes, query_count = isa.lanes, self.queries.extent
        padded_features = round_up(self.features.extent, lanes)
        padded_keys = round_up(self.block_keys, lanes) + lanes
        cursor = cursor.with_pointers(
            scores=cursor.function.alloca(F32, query_count * padded_keys),
            sums=allocate_filled_vectors(cursor, query_count * padded_features // lanes, lanes, 0),
            maximum=allocate_filled_vectors(cursor, query_count, lanes, -math.inf),
            total=allocate_filled_vectors(cursor, query_count, lanes, 0),
        )
        queries = self.queries.with_strides(scores=padded_keys, sums=padded_features, maximum=lanes, total=lanes)
        features = self.features.with_strides(sums=1)
        for first_key, key_count in self.iter_key_blocks(cursor, queries):
            block = cursor.advance(self.keys, first_key)
            keys = self.keys.with_strides(scores=1).with_extent(key_count)  # type: ignore[arg-type]
            scores = _MatrixProduct("scores", "queries", "keys", queries, keys, self.depth, accumulates=False)
            self._emit_product(isa, block, scores)
            for query in block.iter_axis(queries):
                self._convert_scores_to_weights(isa, query, keys, features.with_extent(padded_features))
            sums = _MatrixProduct("sums", "scores", "values", queries, features, keys, accumulates=True)
            for start in self.iter_block_values(block):
                self._emit_product(isa, start, sums)
        for query in cursor.iter_axis(queries):
            total = reduce_lanes([query["total"].load(lanes)], lanes, Value.__add__)
            query["total"].store(total)
            factor = self.compute_output_factor(total)
            for tile, count in query.iter_tiles(features, lanes):
                isa.store(tile["output"], tile["sums"].load(lanes) * factor, count)
        self.store_partial_statistics(cursor, queries)

    def _convert_scores_to_weights(self, isa: InstructionSet, query: Cursor, keys: Axis, features: Axis) -> None:
        """Replace the scores of `query` with softmax weights, and rescale its sums for the new maximum."""
        lanes = isa.lanes
        if len(self.logit) > 1:
            for tile, count in iter_exact_tiles(query, keys, (lanes, 1)):
                scores = isa.load(tile["scores"], count, lanes)
                isa.store(tile["scores"], VectorEmitter(isa, tile, keys, count).evaluate(self.logit, scores), count)
        maxima = [query.function.make_constant(-math.inf, F32, lanes)]
        (query["scores"] + keys.extent).store(maxima[0])
        vectors = make_axis((keys.extent + (lanes - 1)) // lanes, scores=lanes)

        def compute_maximum(first: Value, second: Value) -> Value:
            return isa.update_extremum(first, second, "maximum")

        for vector in query.iter_axis(vectors, maxima, may_be_empty=False):
            maxima[0] = compute_maximum(maxima[0], vector["scores"].load(lanes))
        shift, factor = self.update_maximum(isa, query, reduce_lanes(maxima, lanes, compute_maximum).splat(lanes))
        total = [query["total"].load(lanes) * factor]
        for vector in query.iter_axis(vectors, total, may_be_empty=False):
            weight = self.compute_weight(isa, query, vector["scores"].load(lanes) - shift)
            vector["scores"].store(weight)
            total[0] += weight
        query["total"].store(total[0])
        for tile, _ in query.iter_tiles(features, lanes):
            tile["sums"].store(tile["sums"].load(lanes) * factor)

    def _emit_product(self, isa: InstructionSet, cursor: Cursor, product: _MatrixProduct) -> None:
        """Emit `product` as dot products if `product.right` is contiguous in depth, and otherwise as scaled rows."""
        target, left, right, rows, columns, depth, accumulates = product
        lanes, line_length = isa.lanes, LINE_BYTES // F32.itemsize
        uses_dots = depth.strides[right] == 1
        key_stride = (depth if accumulates else columns).strides[right]
        columns_per_sum = 1 if uses_dots else lanes
        tile_sizes = (self.tile_height, 1) if uses_dots else (self.tile_height * lanes, lanes, 4, 1)

        def accumulate(
            start: Cursor, sums: list[Value], column_count: int, length: int, prefetch_offset: int | None
        ) -> None:
            """Add to `sums` the products for `column_count` columns, over `length` elements of the depth."""
            sources = [start.advance(rows, row)[left] for row in range(rows.extent)]
            factors = [isa.load(source, length, lanes) if uses_dots else source.load() for source in sources]
            for index, column in enumerate(range(0, column_count, columns_per_sum)):
                address = start.advance(columns, column)[right]
                if prefetch_offset is not None and (uses_dots or column % line_length == 0):
                    (address + prefetch_offset).prefetch()
                stored = isa.load(address, length if uses_dots else min(column_count - column, lanes), lanes)
                vector = self.widen(isa, right, stored)
                for row, factor in enumerate(factors):
                    sum_index = row * len(sums) // rows.extent + index
                    sums[sum_index] = isa.multiply_add(vector, factor, sums[sum_index])
            isa.pin(sums)

        for tile, column_count in iter_exact_tiles(cursor, columns, tile_sizes):
            sum_columns = range(0, column_count, columns_per_sum)
            sums = [cursor.function.make_constant(0, F32, lanes)] * (rows.extent * len(sum_columns))
            ahead = columns.strides[right] * column_count if key_stride == 1 else key_stride * self.prefetched_keys
            for line, length in iter_exact_tiles(tile, depth, (line_length, 1) if uses_dots else (1,), sums):
                for offset in range(0, length, lanes):
                    start = line.advance(depth, offset)
                    accumulate(start, sums, column_count, min(length - offset, lanes), None if offset else ahead)
            for row in range(rows.extent):
                row_target = tile.advance(rows, row)[target]
                row_sums = sums[row * len(sum_columns) : (row + 1) * len(sum_columns)]
                if uses_dots:
                    row_sums = [reduce_lanes(row_sums, lanes, Value.__add__)]
                for column, total in zip(sum_columns, row_sums):
                    address, count = row_target + column, min(column_count - column, lanes)
                    if accumulates:
                        total += isa.load(row_target + column, count, total.lanes)
                    isa.store(address, total, count)
