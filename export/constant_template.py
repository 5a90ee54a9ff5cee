"""Builds the records through which an exported delegate detects changes to its model's constants."""

from __future__ import annotations

from collections.abc import Sequence

from ..delegate.host import abi
from ..delegate.host.nested_subgraphs import iter_nested_subgraphs
from ..delegate.host.subgraph import Subgraph
from ..delegate.memory.constant_snapshots import find_live_constants
from ..delegate.native.records import SnapshotRecord
from ..delegate.native.template import Template
from ..delegate.partitioning.partition_spec import PartitionSpec
from ..runtime.process.libc import get_address
from .instance_builder import InstanceBuilder, PhaseRecords
from .records import SnapshotGroup, TensorReference

_TensorKey = tuple[int, int]
"""The index of a subgraph, and the index of a tensor in it."""


def add_constant_snapshots(builder: InstanceBuilder, phases: Sequence[PhaseRecords]) -> None:
    """Add a snapshot for each constant that is compiled into `phases`, which are all the phases of the instance.

    The default interpreter reads a live constant at every invoke, and a packed one only when it allocates tensors.
    """
    template = builder.template
    live_constants: list[_TensorKey] = []
    packed_constants: dict[_TensorKey, None] = {}
    first_live_indices = []
    for subgraph, spec, binding, *_ in phases:
        nodes = [subgraph.nodes[index] for index in spec.nodes]
        # The host is not known yet, and tflite-runtime packs only float weights.
        live_uses = find_live_constants(nodes, spec.constants, packs_integers=False)
        live_addresses = {use.data.ctypes.data for use in live_uses}
        first_live_indices.append(len(live_constants))
        for (subgraph_index, tensor_index), address in _find_constants(subgraph, spec).items():
            if address in live_addresses:
                live_constants.append((subgraph_index, tensor_index))
            elif subgraph_index != subgraph.index or tensor_index not in spec.constants:
                packed_constants[subgraph_index, tensor_index] = None
        binding.live_snapshot_count = len(live_constants) - first_live_indices[-1]
        binding.in_place_constants = template.add_constant_words(spec.constants)
        binding.in_place_count = len(spec.constants)
    _fill_group(template, builder.instance.packed_constants, list(packed_constants))
    live_snapshots = _fill_group(template, builder.instance.live_constants, live_constants)
    for phase, first_index in zip(phases, first_live_indices):
        phase.binding.snapshots = live_snapshots + first_index


def _fill_group(template: Template, group: SnapshotGroup, tensors: Sequence[_TensorKey]) -> SnapshotRecord:
    """Give `group` an empty snapshot for each of `tensors`, and return the first."""
    snapshots = SnapshotRecord(template.add_zeros(len(tensors) * SnapshotRecord.get_size()))
    group.tensors = TensorReference(template.add_constant_words([index for key in tensors for index in key]))
    group.snapshots = snapshots
    group.count = len(tensors)
    return snapshots


def _find_constants(subgraph: Subgraph, spec: PartitionSpec) -> dict[_TensorKey, int]:
    """Return the address of each constant that the nodes of `spec` read, or that their nested subgraphs contain."""
    nodes = (subgraph.get_node_and_registration(index)[0] for index in spec.nodes)
    inputs = [index for node in nodes for index in abi.read_ints(node.inputs) if index >= 0]
    sources = [(subgraph.index or 0, subgraph.context, inputs)]
    for body in iter_nested_subgraphs(body for index in spec.nodes for body in subgraph.bodies.get(index, ())):
        sources.append((body.subgraph_index, body.context, list(range(body.context.tensor_count))))
    addresses = {}
    for subgraph_index, context, tensor_indices in sources:
        for tensor_index in tensor_indices:
            tensor = context.tensors[tensor_index]
            if tensor.allocation == abi.CONSTANT and tensor.bytes:
                addresses[subgraph_index, tensor_index] = get_address(tensor.data)
    return addresses
