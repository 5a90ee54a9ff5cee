"""One of the host's subgraphs, as it was before NeonLite claimed any of its nodes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...graph.tensor import require
from ...runtime.process.libc import get_address
from . import abi
from .abi import HostCapabilities, ffi, read_ints
from .identity import compute_content_key, compute_file_key, find_constant_region, get_tensor_table
from .nested_subgraphs import (
    SUBGRAPH_USAGES,
    acquire_subgraph,
    copy_node,
    has_subgraph,
    iter_nested_subgraphs,
    read_nested_subgraphs,
)

if TYPE_CHECKING:
    from ...converter.model import ModelNode, ModelTensor

MAX_NODES = 50_000


class NodeSubset(NamedTuple):
    """A partition as the host describes it, by node and tensor indices."""

    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Subgraph:
    """The nodes of `context`. The host exposes them only in a delegate's `Prepare`, so their structs are copied."""

    def __init__(self, context: Any, host: HostCapabilities, cache_directory: Path | None = None) -> None:
        self.context = context
        self.host = host
        self._cache_directory = cache_directory
        self.snapshot_updaters: list[Callable[[], None]] = []
        """Each updates a partition's snapshot, which must hold the constants that `identity_when_allocated` covers."""
        self.positions = {index: position for position, index in enumerate(abi.get_execution_plan(context))}
        """The position of each node in the execution plan, by node index."""
        self.structs = [copy_node(context, index) for index in self.positions]

        address = get_address(context)
        self.interpreter_address = self._get_context_address(0) if host.can_reach_subgraphs else address
        """An address that is the same for all the subgraphs of one interpreter."""
        usage = SUBGRAPH_USAGES.find(self.interpreter_address)
        self.index = usage.inlined.get(address) if usage else None
        """The subgraph's index in the model file, or None if the host cannot tell."""
        self.is_inlined = self.index is not None
        """Whether it is called only by claimed nodes, whose programs contain it."""
        if not self.index and host.can_reach_subgraphs:
            self.index = next(index for index in count() if self._get_context_address(index) == address)

        self.bodies = {} if self.index is None else read_nested_subgraphs(context, self.structs, (self.index,))
        """The subgraphs that each node calls, by node index."""
        callees = {callee.subgraph_index for callee in iter_nested_subgraphs(chain(*self.bodies.values()))}
        is_called = usage is not None and address in usage.called
        self.may_nest = is_called or any(index < (self.index or 0) for index in callees)
        """Whether it may run inside another partition, or the reverse, while that holds the interpreter's workspace."""
        calls_next_subgraphs = self.index == 0 and bool(callees) and max(callees) == len(callees)
        self.is_only_entry = calls_next_subgraphs and not has_subgraph(context, len(callees) + 1)
        """Whether it calls other subgraphs, and the model has no subgraphs besides those."""

    @cached_property
    def nodes(self) -> dict[int, ModelNode]:
        """The nodes by index, in execution order."""
        from .reader import read_nodes  # A warm start does not import the converter.

        return {node.index: node for node in read_nodes(self.context, self.structs, self.bodies)}

    @cached_property
    def tensors(self) -> dict[int, ModelTensor]:
        """The inputs and outputs of all the nodes, by tensor index."""
        nodes = self.nodes.values()
        return {tensor.index: tensor for node in nodes for tensor in (*node.inputs, *node.outputs) if tensor}

    @cached_property
    def full_partitioning(self) -> list[NodeSubset]:
        """The partitions that the host would create if every node were claimed."""
        require(len(self.positions) <= MAX_NODES, f"the subgraph has over {MAX_NODES} nodes")
        return self.preview_partitions(self.positions)

    @cached_property
    def file_key(self) -> str:
        """A key that identifies the subgraph without reading weights; empty if the mapped model could change."""
        tensors = get_tensor_table(self.context)
        key = compute_file_key(tensors, self.index, self._cache_directory, self.host.has_fixed_constants)
        if not key:
            return ""
        builtin_codes = [registration.builtin_code for _, _, registration in self.structs]
        return f"{key} {hashlib.sha256(repr((self.full_partitioning, builtin_codes)).encode()).hexdigest()}"

    def compute_identity(self) -> str:
        """Return a key that is equal for subgraphs with the same nodes, tensors and current constants."""
        return self.file_key or compute_content_key(list(self.nodes.values()))

    @cached_property
    def identity(self) -> str:
        """The result of `compute_identity` at the first use."""
        return self.compute_identity()

    @cached_property
    def identity_when_allocated(self) -> str:
        """The identity once the tensors are allocated. Until then a program may set constants, as under XNNPACK."""
        for update_snapshot in self.snapshot_updaters:
            update_snapshot()
        return self.compute_identity()

    @cached_property
    def are_constants_writable(self) -> bool:
        """Whether the model is in writable memory, where `set_tensor` can change a constant."""
        if self.host.has_fixed_constants:
            return False
        region = find_constant_region(get_tensor_table(self.context))
        return region is None or "w" in region.permissions

    @cached_property
    def shape_digest(self) -> str:
        """A hash of the current shapes, the allocation types, and the subgraph's inputs and outputs."""
        allocations = get_tensor_table(self.context)["allocation"]
        if self.file_key:  # The file and the inputs determine the other shapes.
            inputs = chain(*(subset.inputs for subset in self.full_partitioning))
            indices = [index for index in inputs if index >= 0 and allocations[index] != abi.CONSTANT]
        else:
            indices = list(self.tensors)
        shapes = [(read_ints(self.context.tensors[index].dims), self.get_dynamic_axes(index)) for index in indices]
        return hashlib.sha256(repr((self.full_partitioning, shapes)).encode() + allocations.tobytes()).hexdigest()

    @property
    def constant_bytes(self) -> int:
        table = get_tensor_table(self.context)
        return int(table["bytes"][table["allocation"] == abi.CONSTANT].sum())

    def get_dynamic_axes(self, index: int) -> tuple[int, ...]:
        """Return the axes for which the shape signature of tensor `index` has -1."""
        signature = read_ints(self.context.tensors[index].dims_signature)
        return tuple(axis for axis, extent in enumerate(signature) if extent < 0)

    def get_operator_names(self) -> dict[int, str]:
        """Return the name of each node's operator, by node index."""
        from .reader import get_operator_name  # A warm start does not import the converter.

        return {index: get_operator_name(registration) for index, _, registration in self.structs}

    def describe_earlier_delegates(self) -> dict[int, str]:
        """Return, for each node that belongs to a delegate that was applied earlier, why it cannot be claimed."""
        reasons = {}
        for index, _, registration in self.structs:
            if registration.builtin_code == abi.DELEGATE:
                pointer = registration.custom_name
                name = ffi.string(pointer).decode(errors="replace") if pointer else "unnamed"
                reasons[index] = f"another delegate ({name}) was applied first, and has claimed these nodes"
                if "XNNPACK" in name.upper():
                    reasons[index] += "; LiteRT does that under experimental_default_delegate_latest_features=True"
        return reasons

    def pin_order(self, node_indices: Iterable[int]) -> None:
        """Mark the nodes in `node_indices` as having side effects, so that no partitioning changes their order."""
        for index in node_indices:
            abi.get_node_and_registration(self.context, index)[0].has_side_effect = True
            self.get_node_and_registration(index)[0].has_side_effect = True

    def get_node_and_registration(self, index: int) -> tuple[Any, Any]:
        """Return the copied structs of node `index`."""
        _, node, registration = self.structs[self.positions[index]]
        return node, registration

    def has_kernel(self, index: int) -> bool:
        """Return whether the host can run node `index`. An unresolved custom operator has only a failing `invoke`."""
        _, registration = self.get_node_and_registration(index)
        return bool(registration.invoke and (registration.prepare or registration.builtin_code != abi.CUSTOM_OPERATOR))

    def preview_partitions(self, node_indices: Iterable[int]) -> list[NodeSubset]:
        """Return the partitions that the host would create if `node_indices` were claimed."""
        nodes = abi.create_int_array(list(node_indices))
        subsets, subset_count = ffi.new("Subset **"), ffi.new("int *")
        if (status := self.context.PreviewPartitioning(self.context, nodes, subsets, subset_count)) != abi.OK:
            raise RuntimeError(f"PreviewDelegatePartitioning failed with status {status}")
        structs = (subsets[0][index] for index in range(subset_count[0]))
        return [NodeSubset(*map(read_ints, (struct.nodes, struct.inputs, struct.outputs))) for struct in structs]

    def _get_context_address(self, subgraph_index: int) -> int:
        with acquire_subgraph(self.context, subgraph_index) as context:
            return get_address(context)
