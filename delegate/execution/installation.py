"""Links a subgraph's new partitions together, and adjusts the host's graph before they replace its nodes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ...graph.tensor import require
from ...runtime.process.libc import get_address
from ..host import abi
from ..host.nested_subgraphs import SUBGRAPH_USAGES, iter_nested_subgraphs
from ..host.subgraph import Subgraph
from ..memory.late_inputs import LateInputs
from ..partitioning.partition_result import PartitionResult
from .partition import Partition


def install_partitions(
    subgraph: Subgraph, result: PartitionResult, partitions: Sequence[Partition]
) -> dict[int, Partition]:
    """Apply `result` to `subgraph`, and return the first phase of each claimed node's partition, by node index."""
    if len(partitions) > 1:
        late_inputs = LateInputs(result.specs, subgraph.full_partitioning)
        for partition in partitions:
            partition.binding.set_late_inputs(late_inputs, is_first=partition is partitions[0])
    subgraph.pin_order(result.ordered_nodes)
    _adjust_tensors(subgraph.context, result)
    _register_bodies(subgraph, result)
    for previous, partition in pairwise(partitions):
        if partition.spec.is_later_phase:
            previous.next_phase = partition
            previous.binding.set_next_phase(partition.binding)
    partitions_by_node: dict[int, Partition] = {}
    for node_indices, partition in zip(result.partition_nodes, partitions):
        if not partition.spec.is_later_phase:
            first_phase = partition
        partitions_by_node.update(dict.fromkeys(node_indices, first_phase))
    return partitions_by_node


def _adjust_tensors(context: Any, result: PartitionResult) -> None:
    """Set tensor types as the replaced kernels would have, and allocation kinds as `result` requires."""
    for index, type_code in result.types.items():
        tensor = context.tensors[index]
        tensor.type = type_code
        if tensor.allocation != abi.DYNAMIC:
            tensor.data = abi.ffi.NULL
        dims = abi.copy_ints_to_host_heap(abi.read_ints(tensor.dims))
        status = context.ResizeTensor(context, context.tensors + index, dims)
        require(status == abi.OK, f"the host cannot resize tensor {index} for type code {type_code}")
    for index, allocation in result.allocations.items():
        tensor = context.tensors[index]
        if tensor.allocation == abi.ARENA or (tensor.allocation == abi.DYNAMIC and not tensor.data):
            tensor.allocation = allocation
            tensor.data = abi.ffi.NULL


def _register_bodies(subgraph: Subgraph, result: PartitionResult) -> None:
    """Record which nested subgraphs the claimed nodes run. The host later passes those to the delegate as well."""
    usage = SUBGRAPH_USAGES.find(subgraph.interpreter_address)
    if not usage:
        return
    for index, bodies in subgraph.bodies.items():
        is_claimed = index not in result.reasons
        if is_claimed:
            usage.called.update(get_address(body.context) for body in iter_nested_subgraphs(bodies))
        is_inlined = is_claimed and subgraph.get_node_and_registration(index)[1].builtin_code != abi.CALL_ONCE
        for body in bodies:
            address = get_address(body.context)
            is_run_by_host = not is_inlined or usage.inlined.get(address, 0) is None
            usage.inlined[address] = None if is_run_by_host else body.subgraph_index
