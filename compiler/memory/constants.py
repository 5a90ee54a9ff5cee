"""Packs a program's constants: large ones into the weight store that all programs share, and others into a blob."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph.graph import Graph
from ...graph.tensor import U8, Array, round_up
from ...kernels.view import Buffer
from ...runtime.memory import ALIGNMENT, allocate
from ...runtime.program import get_weights_entry
from ...runtime.progress import track_progress
from ..settings import Settings

MIN_STORED_BYTES = 64 * 1024
"""The smallest constant that goes to the weight store, in which each entry is a file to open and map."""
MIN_SHARED_BYTES = 2**20
"""A program with fewer bytes of constants runs from the L2 cache, where one contiguous blob is 10% faster."""


def should_share_weights(graph: Graph) -> bool:
    """Return whether `graph` has enough constants to use the weight store."""
    constants = {tensor: tensor.data for layer in graph.layers for tensor in layer.inputs if tensor.data is not None}
    return sum(data.nbytes for data in constants.values()) >= MIN_SHARED_BYTES


def is_stored(byte_count: int, settings: Settings) -> bool:
    """Return whether a constant of `byte_count` bytes goes to the weight store."""
    return settings.shares_weights and byte_count >= MIN_STORED_BYTES


class PackedConstants(NamedTuple):
    """A program's constants, each of which is either in `blob` or in the weight store."""

    blob: Array
    blob_offsets: dict[Buffer, int]
    store_entries: dict[str, Array]
    store_names: dict[Buffer, str]


def pack_constants(buffers: Collection[Buffer], settings: Settings, on_chunk: Callable[[], None]) -> PackedConstants:
    """Pack the constant `buffers`, and call `on_chunk` after each chunk of the work.

    The blob has the order of `buffers`, which should be the order of use, so that it is read sequentially. Equal
    constants are stored once, because a layer in a cascade has a buffer of weights for each shape of band.
    """

    def iter_byte_chunks(buffer: Buffer) -> Iterator[Array]:
        for chunk in buffer.iter_chunks():
            yield np.ascontiguousarray(chunk).reshape(-1).view(U8)
            on_chunk()

    store_entries, store_names = {}, {}
    blob_offsets: dict[Buffer, int] = {}
    blob_buffers: dict[str, Buffer] = {}
    blob_bytes = 0
    for buffer in track_progress(buffers, "packing weights"):
        if buffer.packer:
            name = hashlib.sha256(buffer.packer.key.encode()).hexdigest()
        else:
            name = hashlib.sha256(next(iter_byte_chunks(buffer)).data).hexdigest()
        if is_stored(buffer.size, settings):
            entry = get_weights_entry(settings.cache_directory, name)
            store_entries[name] = entry.read_or_write(buffer.size, partial(iter_byte_chunks, buffer))
            store_names[buffer] = name
        elif name in blob_buffers:
            blob_offsets[buffer] = blob_offsets[blob_buffers[name]]
        else:
            blob_buffers[name] = buffer
            blob_offsets[buffer] = blob_bytes
            blob_bytes = round_up(blob_bytes + buffer.size, ALIGNMENT)
    blob = allocate(blob_bytes)
    for buffer in blob_buffers.values():
        offset = blob_offsets[buffer]
        blob[offset : offset + buffer.size] = np.concatenate([blob[:0], *iter_byte_chunks(buffer)])
    return PackedConstants(blob, blob_offsets, store_entries, store_names)
