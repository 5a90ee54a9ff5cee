"""Finds the constants that `set_tensor` can change in the default interpreter, and detects such a change."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...graph.tensor import U8, Array
from ..host.subgraph import Subgraph
from ..native.records import SnapshotRecord

if TYPE_CHECKING:
    from ...converter.model import ModelNode, ModelTensor

MAX_GAP_BYTES = 64
"""Constants that are this close together in memory are compared in one call."""

_UNPACKING_OPERATORS = ("DEQUANTIZE", "DENSIFY")
_LOOKUP_OPERATORS = ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")
_PACKED_INPUTS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "Convolution2DTransposeBias"), (1, 2)),
    "TRANSPOSE_CONV": (1, 3),
    "BATCH_MATMUL": (1,),
}
"""By operator, the input positions of the weights and of any bias, which XNNPACK packs."""


class ConstantUse(NamedTuple):
    """A read of the constant `tensor`."""

    node: int
    """The index of the node that reads `tensor` or, if `is_nested`, that runs the subgraph which reads it."""
    tensor: ModelTensor
    is_nested: bool

    @property
    def data(self) -> Array:
        """The bytes of the constant, in the model's memory."""
        assert self.tensor.stored is not None
        return self.tensor.stored.view(U8)


def find_writable_constants(
    subgraph: Subgraph, node_indices: Iterable[int], in_place: Collection[int]
) -> list[ConstantUse]:
    """Return the compiled-in constants of the nodes `node_indices` of `subgraph` that `set_tensor` can change.

    `in_place` has the tensors that programs read directly from the model. A mapped file is read-only.
    """
    if subgraph.is_inlined or subgraph.file_key:
        return []
    nodes = [subgraph.nodes[index] for index in node_indices]
    uses = find_live_constants(nodes, in_place, subgraph.host.xnnpack_resizes)
    return uses if uses and subgraph.are_constants_writable else []


def find_live_constants(
    nodes: Sequence[ModelNode], in_place: Collection[int], packs_integers: bool
) -> list[ConstantUse]:
    """Return the constants of `nodes` that programs compile in, but that the default interpreter reads at every invoke.

    `in_place` has the indices of those that programs read from the model. `packs_integers` is false for a host that
    gives XNNPACK only float weights.
    """
    direct_uses = list(_iter_unpacked_uses(nodes, packs_integers))
    use_counts = Counter(tensor.index for _, tensor in direct_uses)
    uses = []
    for node, tensor in direct_uses:
        # Another reader of a constant that is read in place may have compiled in a copy.
        may_have_copy = use_counts[tensor.index] > 1 and node.op not in _LOOKUP_OPERATORS
        if tensor.index not in in_place or may_have_copy:
            uses.append(ConstantUse(node.index, tensor, is_nested=False))
    for node in nodes:
        for body_nodes, body_outputs in _iter_bodies(node):
            tensors = [tensor for _, tensor in _iter_unpacked_uses(body_nodes, packs_integers)]
            tensors += filter(_has_data, body_outputs)
            uses += (ConstantUse(node.index, tensor, is_nested=True) for tensor in tensors)
    return uses


def _iter_bodies(node: ModelNode) -> Iterator[tuple[Sequence[ModelNode], Sequence[ModelTensor]]]:
    """Yield the nodes and outputs of each subgraph that is inlined into `node`. The host runs that of a CALL_ONCE."""
    if node.op != "CALL_ONCE":
        for body in node.bodies:
            yield body.nodes, body.outputs
            for body_node in body.nodes:
                yield from _iter_bodies(body_node)


def _iter_unpacked_uses(nodes: Iterable[ModelNode], packs_integers: bool) -> Iterator[tuple[ModelNode, ModelTensor]]:
    """Yield each of `nodes` with each of its constant inputs that the default interpreter does not copy at load."""
    folded: set[ModelTensor | None] = set()
    for node in nodes:
        if node.op in _UNPACKING_OPERATORS and all(tensor in folded or _has_data(tensor) for tensor in node.inputs):
            folded.update(node.outputs)  # The host runs the node only once.
            continue
        packed_positions = _PACKED_INPUTS.get(node.op, ())
        parameters = [tensor for position, tensor in enumerate(node.inputs) if tensor and position in packed_positions]
        # XNNPACK declines a node whose weights or bias are computed at run time.
        is_static = all(tensor in folded or _has_data(tensor) for tensor in parameters)
        if not (parameters and is_static and _is_packed(node, parameters[0], packs_integers)):
            packed_positions = ()
        for position, tensor in enumerate(node.inputs):
            if tensor and _has_data(tensor) and position not in packed_positions:
                yield node, tensor


def _is_packed(node: ModelNode, weights: ModelTensor, packs_integers: bool) -> bool:
    """Return whether XNNPACK claims `node`, and so copies its `weights` when the tensors are allocated."""
    output_type = node.outputs[0].type_name if node.outputs else ""
    if output_type == "float32":
        return weights.type_name == "float32" or (packs_integers and node.op != "DEPTHWISE_CONV_2D")
    return packs_integers and output_type in ("int8", "uint8")


def _has_data(tensor: ModelTensor | None) -> bool:
    return tensor is not None and tensor.stored is not None and tensor.stored.size > 0


class _CopiedRange(NamedTuple):
    """The addresses from `start` to `end`, whose contents are at `copy_offset` in a snapshot."""

    start: int
    end: int
    copy_offset: int


class ConstantSnapshot:
    """A copy of the constants of `uses`, with the records through which native code compares it with the model."""

    def __init__(self, uses: Iterable[ConstantUse]) -> None:
        self.uses = sorted(uses, key=lambda use: use.data.ctypes.data)
        self._ranges: list[_CopiedRange] = []
        self._copy_offsets: list[int] = []
        """The offset of each use in the copy."""
        total_bytes = 0
        for use in self.uses:
            address = use.data.ctypes.data
            if not self._ranges or address > self._ranges[-1].end + MAX_GAP_BYTES:
                self._ranges.append(_CopiedRange(address, address, total_bytes))
            start, end, copy_offset = self._ranges[-1]
            end = max(end, address + len(use.data))
            self._ranges[-1] = _CopiedRange(start, end, copy_offset)
            total_bytes = copy_offset + end - start
            self._copy_offsets.append(copy_offset + address - start)
        self._copy = np.empty(total_bytes, U8)
        self.record_count = len(self._ranges)
        self.records = SnapshotRecord.allocate(self.record_count)
        for index, (start, end, copy_offset) in enumerate(self._ranges):
            record = self.records + index
            record.data = start
            record.size_bytes = end - start
            record.copy = self._copy.ctypes.data + copy_offset
        self.update()

    def update(self) -> None:
        """Copy the current values of the constants."""
        for start, end, copy_offset in self._ranges:
            ctypes.memmove(self._copy.ctypes.data + copy_offset, start, end - start)

    def find_changed_uses(self) -> list[ConstantUse]:
        """Return the uses whose constants differ from the copy."""
        return [
            use
            for use, offset in zip(self.uses, self._copy_offsets)
            if not np.array_equal(use.data, self._copy[offset : offset + len(use.data)])
        ]
