"""The inputs of a language model's signature, as LiteRT-LM fills them after a prompt of some tokens."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..graph.tensor import Array, Shape
from .operations import Operation

_POSITION_NAMES = ("input_pos", "positions")
_TOKEN_NAMES = ("tokens", "token_ids")
_PARAMETER_NAME = "param_tensor"
_CACHE_PREFIX = "kv_cache"
_MAX_CONTEXT_TOKENS = 100
_MAX_TOKEN_ID = 1000
_MASK_FILL_FACTOR = -0.7
"""LiteRT-LM fills a mask with this multiple of the largest number."""
_TABLE_OPERANDS = {"GATHER": 0, "GATHER_ND": 0, "EMBEDDING_LOOKUP": 1}


class DecoderStep(NamedTuple):
    """One run of a decoder, on the tokens at `positions`."""

    positions: range
    mask_lengths: frozenset[int]
    """The number of keys in each mask."""
    cache_names: tuple[str, ...]

    def fill_inputs(self, feeds: Mapping[str, Array], operations: Iterable[Operation], seed: int) -> dict[str, Array]:
        """Return the random `feeds` with valid tokens, consecutive positions and causal masks."""
        random = np.random.default_rng(seed)
        positions = np.array(self.positions)
        filled_feeds = dict(feeds)
        new_values: Array
        for name, values in feeds.items():
            if name in _TOKEN_NAMES:
                new_values = np.asarray(random.integers(_count_table_rows(operations), size=values.shape))
            elif name in _POSITION_NAMES:
                new_values = positions
            elif name == _PARAMETER_NAME:
                new_values = np.zeros(values.shape)
                new_values.flat[:3] = self.positions.start, self.positions.stop, self.positions.stop
            elif _is_mask(name, values.shape, len(positions)):
                new_values = np.arange(values.shape[-1]) <= positions[:, None]
                if values.dtype.kind == "f":
                    new_values = np.where(new_values, 0, _MASK_FILL_FACTOR * np.finfo(values.dtype).max)
            else:
                continue
            filled_feeds[name] = np.broadcast_to(new_values, values.shape).astype(values.dtype, order="C")
        return filled_feeds

    def trim_output(self, name: str, values: Array) -> Array:
        """Return output `name` without the unused end of a cache, which would hide an error in the new positions."""
        if name not in self.cache_names:
            return values
        axes = [axis for axis, extent in enumerate(values.shape) if extent in self.mask_lengths]
        if len(axes) != 1:
            return values
        return values.take(range(min(self.positions.stop + 1, values.shape[axes[0]])), axes[0])


def find_decoder_step(shapes: Mapping[str, Shape]) -> DecoderStep | None:
    """Return a step for a signature whose inputs have `shapes`, or None unless it has positions and KV caches."""
    position_shapes = [shapes[name] for name in _POSITION_NAMES if shapes.get(name)]
    cache_names = tuple(name for name in shapes if name.startswith(_CACHE_PREFIX))
    if not position_shapes or not cache_names:
        return None
    row_count = position_shapes[0][-1]
    mask_lengths = frozenset(shape[-1] for name, shape in shapes.items() if _is_mask(name, shape, row_count))
    start = max(min(_MAX_CONTEXT_TOKENS, min(mask_lengths, default=0) - row_count), 0)
    return DecoderStep(range(start, start + row_count), mask_lengths, cache_names)


def _is_mask(name: str, shape: Shape, row_count: int) -> bool:
    return "mask" in name and len(shape) > 2 and shape[-2] == row_count


def _count_table_rows(operations: Iterable[Operation]) -> int:
    """Return a number of token ids that is valid for every lookup table in `operations`."""
    row_counts = [_MAX_TOKEN_ID]
    for operation in operations:
        row_counts.append(_count_table_rows(operation.body))
        if operation.op in _TABLE_OPERANDS:
            row_counts += operation.operand_shapes[_TABLE_OPERANDS[operation.op]][:1]
    return max(min(row_counts), 1)
