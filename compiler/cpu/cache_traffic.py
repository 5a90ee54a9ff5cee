"""Estimates how many bytes a program transfers between a cache and the memory behind it."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from ...graph.tensor import ceil_div
from ...kernels.cpu.loop_nest import Stage
from .cascade_stage import CascadeStage
from .pipeline import LoweredGraph
from .program_table import Addresses

PAGE_BYTES = 1024
"""The granularity of the simulated cache."""
MIN_SAMPLED_SPARSITY = 8
"""A view that has less than one in this many bytes of its span accesses that fraction of the pages."""


class _PageAccess(NamedTuple):
    """A stage's access to one page."""

    progress: float
    """The fraction of the stage that has run before the access."""
    page: tuple[object, int]
    is_write: bool


def estimate_cache_traffic(lowered: LoweredGraph, cache_bytes: int) -> int:
    """Return the bytes that one warm single-threaded run fetches and writes back, for an LRU cache of `cache_bytes`.

    The estimate assumes that each stage passes once over its views, and advances through all of them in proportion.
    """
    is_dirty: OrderedDict[tuple[object, int], bool] = OrderedDict()
    stages: list[Stage] = []
    for block in lowered.blocks:
        for stage in block.stages * block.iteration_count:
            stages += stage.iter_serial_stages() if isinstance(stage, CascadeStage) else [stage]
    for _ in ("cold", "warm"):
        page_count = 0
        for stage in stages:
            accesses = sorted(_iter_page_accesses(stage, lowered.addresses), key=lambda access: access.progress)
            for _, page, is_write in accesses:
                page_count += page not in is_dirty
                is_dirty[page] = is_dirty.pop(page, False) or is_write
                if len(is_dirty) > cache_bytes // PAGE_BYTES:
                    page_count += is_dirty.popitem(last=False)[1]
    return page_count * PAGE_BYTES


def _iter_page_accesses(stage: Stage, addresses: Addresses) -> Iterator[_PageAccess]:
    for launch in stage:
        for name, view in launch.operands.items():
            buffer, span = view.buffer, view.span
            constant_address = (buffer.packer.key if buffer.packer else buffer, 0)
            base, offset = addresses.get(buffer, constant_address)
            start, stop = (
                offset + min(max(launch.byte_offsets[name] + bound, 0), buffer.size)
                for bound in (span.start, span.stop)
            )
            pages = range(start // PAGE_BYTES, ceil_div(stop, PAGE_BYTES))
            # A band of a transposed view spans nearly all of its buffer, but accesses few of the pages.
            sparsity = len(span) // max(math.prod(view.shape) * view.dtype.itemsize, 1)
            if sparsity >= MIN_SAMPLED_SPARSITY:
                pages = pages[::sparsity]
            is_write = name.startswith("output")
            yield from (_PageAccess(index / len(pages), (base, page), is_write) for index, page in enumerate(pages))
