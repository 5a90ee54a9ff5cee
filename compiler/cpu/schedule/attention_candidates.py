"""Lists the methods for an `Attention` layer: the direction of its vectors, its tiles, and the splits of its keys."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ....graph.layers import Attention
from ....graph.sizes import get_size_estimate, is_symbolic
from ....graph.tensor import F32, ceil_div
from ....kernels.cpu.attention.lowering import AttentionMethod, AttentionNest
from ....kernels.cpu.attention.online_softmax import MIN_SPLIT_KEYS
from ....kernels.targets.micro_kernels import GemmInstructionSet, MicroKernel
from . import costs
from .choices import Candidate

SCORE_BYTES = 24 * 1024
"""The size of a block of attention scores, which shares the L1 cache with a tile's queries or outputs."""
WIDENED_BYTES = 64 * 1024
"""The size of a block of keys or values that is widened to float32 in scratch memory."""
MAX_FLOAT16_BLOCK_KEYS = 160
"""The length of a subtotal of weighted values. It exceeds a convolution's, since most weights are far below 1."""
TYPICAL_BLOCK_KEYS = 96
"""The depth for which the tile of attention's second matrix product is ranked."""
NEUTRAL_LENGTH = 960
"""The number of queries or keys for which a symbolic one is ranked. It favors no tile."""
MAX_ALONG_KEYS_TILE = 4
"""The limit on both the queries and the height of a tile along the keys."""
PREFETCHED_KEYS = 24
"""The keys of several heads may be interleaved in memory, which hardware prefetchers follow badly."""
MIN_PARALLEL_ITEMS = 8
TYPICAL_THREAD_COUNT = 4


def list_attention_candidates(layer: Attention, nest: AttentionNest, isa: GemmInstructionSet) -> list[Candidate]:
    """Return the candidates for `layer`, starting with the cheapest."""
    micro_kernel = isa.select_convolution_micro_kernel(layer.output.dtype)
    query_count, key_count = (
        NEUTRAL_LENGTH if is_symbolic(axis.extent) else axis.extent for axis in (nest.queries, nest.keys)
    )
    ranked = list(_iter_along_queries_methods(layer, nest, micro_kernel, query_count, key_count))
    if not layer.probability and layer.output.dtype == F32:
        ranked.append(_make_along_keys_method(nest, micro_kernel, query_count, key_count))
    candidates = []
    for method, cost in ranked:
        split_count = _choose_split_count(layer, nest, ceil_div(query_count, method.tile_queries), key_count)
        rounding: tuple[object, ...] = ()
        if not layer.probability:
            rounding = (method.along_queries, method.block_keys, split_count)
        if "first" in nest.queries.strides:  # The queries that share a tile determine its blocks of keys.
            rounding += (method.tile_queries, is_symbolic(nest.queries.extent))
        block_keys = method.block_keys if is_symbolic(nest.keys.extent) else min(method.block_keys, key_count)
        candidates.append(Candidate(method._replace(block_keys=block_keys, split_count=split_count), cost, rounding))
    return sorted(candidates, key=lambda candidate: candidate.cost)


def _iter_along_queries_methods(
    layer: Attention, nest: AttentionNest, micro_kernel: MicroKernel, query_count: int, key_count: int
) -> Iterator[tuple[AttentionMethod, float]]:
    score_tiles = costs.rank_gemm_tiles(micro_kernel, key_count, query_count, nest.depth.extent)
    score_costs = {(tile.position_count, tile.vector_count): tile.cost for tile in score_tiles}
    ranked_keys = min(key_count, TYPICAL_BLOCK_KEYS)
    value_tiles = costs.rank_gemm_tiles(micro_kernel, nest.features.extent, query_count, ranked_keys)
    for cost, height, vector_count in value_tiles:
        tile_queries = vector_count * micro_kernel.lanes
        max_keys = SCORE_BYTES // (micro_kernel.activation.itemsize * tile_queries)
        if layer.output.dtype != F32:
            max_keys = min(max_keys, MAX_FLOAT16_BLOCK_KEYS)
        if {layer.keys.dtype, layer.values.dtype} != {layer.output.dtype}:
            max_keys = min(max_keys, WIDENED_BYTES // (F32.itemsize * max(nest.depth.extent, nest.features.extent)))
        # Quantized probabilities need the final sum of the weights.
        block_keys = key_count if layer.probability else max(max_keys // height, 1) * height
        cost = cost * key_count / ranked_keys + score_costs.get((min(height, key_count), vector_count), math.inf)
        yield AttentionMethod(micro_kernel, True, tile_queries, height, block_keys), cost


def _make_along_keys_method(
    nest: AttentionNest, micro_kernel: MicroKernel, query_count: int, key_count: int
) -> tuple[AttentionMethod, float]:
    """Return the method along the keys, and its cost in the units of `rank_gemm_tiles`."""
    isa = micro_kernel.isa
    tile_queries = ceil_div(query_count, ceil_div(query_count, MAX_ALONG_KEYS_TILE))
    height = MAX_ALONG_KEYS_TILE
    if (height + 1) * tile_queries >= isa.register_count:
        height //= 2
    block_keys = SCORE_BYTES // (F32.itemsize * tile_queries)
    vector_count = sum(ceil_div(axis.extent, isa.lanes) for axis in (nest.depth, nest.features))
    # Each dot product ends in a horizontal reduction.
    cost_per_score = vector_count * (1.2 + isa.costs.load / tile_queries) + isa.lanes.bit_length()
    method = AttentionMethod(micro_kernel, False, tile_queries, height, block_keys, PREFETCHED_KEYS)
    return method, query_count * key_count * cost_per_score


def _choose_split_count(layer: Attention, nest: AttentionNest, tile_count: int, key_count: int) -> int:
    """Return among how many items to split the keys, so that the few heads of one token balance the threads.

    It does not depend on the actual number of threads, since it changes the order of the sums.
    """
    item_count = tile_count * math.prod(get_size_estimate(axis.extent) for axis in nest.grid)
    if layer.probability or layer.output.dtype != F32 or item_count >= 2 * MIN_PARALLEL_ITEMS:
        return 1
    split_count = 1
    while item_count * split_count < MIN_PARALLEL_ITEMS or item_count * split_count % TYPICAL_THREAD_COUNT:
        split_count *= 2
    while split_count > 1 and (split_count - 1) * MIN_SPLIT_KEYS >= key_count:
        split_count //= 2
    return split_count
