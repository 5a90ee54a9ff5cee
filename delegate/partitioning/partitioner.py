"""Decides which of a subgraph's nodes to claim.

Partitions are compiled for the declared shapes before they are claimed. One that fails to compile is then left to
XNNPACK, which is faster than the builtin kernels that a claimed node can fall back on.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence

from ...converter.conversion import Conversion, UnsupportedNodeError, is_folded
from ...converter.mapped_constants import find_in_place_constants, find_lookup_tables
from ...converter.model import ModelNode
from ...graph.tensor import UnsupportedError
from ...runtime.cancellation import raise_if_cancelled
from ...runtime.progress import track_progress
from ..host import abi
from ..host.subgraph import NodeSubset, Subgraph
from ..options import Options
from .host_nodes import find_aliasing_hazards, find_resizing_assignments
from .partition_converter import ConvertedPartition, PartitionConverter
from .partition_result import PartitionResult
from .partition_spec import PartitionSpec
from .phases import find_dynamic_tensors, split_into_phases
from .program_cache import ProgramCache, create_program_cache
from .program_provider import ProgramProvider
from .spec_builder import PartitionSpecBuilder

_UNPACKING_OPERATORS = ("DEQUANTIZE", "DENSIFY")
_WEIGHTED_OPERATORS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")

log = logging.getLogger("neonlite")


def partition_subgraph(
    subgraph: Subgraph, options: Options, excluded_nodes: Mapping[int, str] | None = None
) -> PartitionResult:
    """Partition and compile `subgraph`. `excluded_nodes` has a reason for each node index that must not be claimed."""
    reasons = {**subgraph.describe_earlier_delegates(), **(excluded_nodes or {})}
    if not options.selection.takes_all_supported:
        reasons |= find_resizing_assignments(subgraph)
    return _Partitioner(subgraph, options, reasons).run()


class _Partitioner:
    """Declines nodes of `subgraph` until all the partitions of the remaining nodes compile."""

    def __init__(self, subgraph: Subgraph, options: Options, excluded_nodes: Mapping[int, str]) -> None:
        self._subgraph = subgraph
        self._options = options
        self._excluded_nodes = excluded_nodes
        self._nodes = subgraph.nodes
        self._tensors = subgraph.tensors
        self._graph_outputs = {index for subset in subgraph.full_partitioning for index in subset.outputs}
        labels = set(options.selection.preserved_tensors)
        self._preserved = {index for index, tensor in self._tensors.items() if {str(index), tensor.name} & labels}
        """The indices of the tensors that the option `keep-tensors` matches."""
        self._conversion = Conversion(follows_xnnpack=subgraph.host.xnnpack_resizes)
        """The conversion of the whole subgraph for its declared shapes, which finds the supported nodes."""
        self._spec_builder = PartitionSpecBuilder(subgraph, self._nodes, self._conversion)
        self._producers = self._spec_builder.producers
        self._result = PartitionResult({index: node.op for index, node in self._nodes.items()})
        self._reasons = self._result.reasons
        self._adopted: set[int] = set()
        """The declined nodes that a partition claims anyway, and runs on the host's kernels."""
        self._workload_nodes: set[int] = set()
        self._compiled: dict[NodeSubset, tuple[PartitionSpec, ProgramCache]] = {}

    def run(self) -> PartitionResult:
        self._convert_nodes()
        if self._options.selection.has_caller_buffers:
            self._decline_dynamic_outputs()
        phases = None
        while phases is None:
            phases = self._try_partitioning()
        result = self._result
        for phase in phases:
            result.add_partition(phase.nodes, *self._compiled[phase])
        for index in self._adopted:
            del self._reasons[index]
        for node in map(self._nodes.__getitem__, self._reasons):
            result.host_tensors.update(tensor.index for tensor in (*node.inputs, *node.outputs) if tensor)
        for index in self._preserved:
            result.preserved_labels.update((str(index), self._tensors[index].name))
        self._assign_allocations(phases)
        for spec in result.specs:
            for index in spec.outputs:
                type_code = self._spec_builder.get_type_code(index)
                if type_code != self._subgraph.context.tensors[index].type:
                    result.types[index] = type_code
        return result

    def _decline_dynamic_outputs(self) -> None:
        """Decline the last node before each output whose shape is known only during a run.

        Only the host knows the capacity of the caller's buffer. It checks that when it prepares the node, in the run.
        """
        dynamic_outputs = find_dynamic_tensors(self._nodes.values(), self._conversion) & self._graph_outputs
        for node in map(self._producers.__getitem__, sorted(dynamic_outputs)):
            # The host's kernel for a node with a shape argument would detach the buffer.
            if node.index not in self._reasons and node.index not in self._conversion.pending_shape_arguments:
                self._decline(node, "it resizes an output in the caller's buffer during a run")

    def _assign_allocations(self, phases: Sequence[NodeSubset]) -> None:
        """Choose an allocation kind for each stored tensor that cannot be in the host's arena.

        The arena has no memory for a partition's intermediate tensors, and reuses the memory of all other tensors.
        """
        result = self._result
        intermediates = {tensor.index for index in result.claimed_nodes for tensor in self._nodes[index].outputs}
        for subset in self._subgraph.preview_partitions(result.claimed_nodes):
            intermediates.difference_update(subset.outputs)
        for spec in result.specs:
            result.allocations.update((index, abi.DYNAMIC) for index in spec.outputs if index in intermediates)
        # A handle is dynamic until VAR_HANDLE is prepared, and the host would prepare no node after its partition.
        for phase in phases:
            for index in phase.outputs:
                if index not in intermediates and self._tensors[index].variable:
                    result.allocations[index] = abi.PERSISTENT
        for index in self._preserved.intersection(self._producers) - self._graph_outputs:
            result.allocations[index] = abi.DYNAMIC if index in intermediates else abi.PERSISTENT

    def _convert_nodes(self) -> None:
        """Convert each node, in sections that predict the host's partitions, so that few are converted twice."""
        sections: dict[int, int] = {}  # By tensor index, the first section that can read the tensor.
        first_section_after_host = 0
        for node in track_progress(self._nodes.values(), "converting"):
            raise_if_cancelled()
            input_indices = [tensor.index for tensor in node.inputs if tensor]
            sources = [index for index in input_indices if index in sections and index not in self._conversion.folded]
            section = max(map(sections.__getitem__, sources), default=0)
            self._convert_node(node, section)
            if not sections:
                first_section_after_host = 0 if node.index in self._reasons else 1
            if node.index in self._reasons:
                claimed_sources = (index for index in sources if self._producers[index].index not in self._reasons)
                section = max(section, first_section_after_host, *(sections[index] + 1 for index in claimed_sources))
            sections.update((tensor.index, section) for tensor in node.outputs)

    def _convert_node(self, node: ModelNode, section: int) -> None:
        try:
            if node.index not in self._options.selection.node_indices:
                reason = "it lies outside first-delegate-node-index to last-delegate-node-index"
                raise UnsupportedNodeError(node, reason)
            if node.index in self._excluded_nodes:
                raise UnsupportedNodeError(node, self._excluded_nodes[node.index])
            self._conversion.add_node(node, section)
        except UnsupportedNodeError as error:
            self._decline_unsupported(error)
        except Exception as error:
            self._decline_after_failure([node.index], error)
        is_executed = node.index not in self._reasons and not is_folded(node, self._conversion.folded)
        if self._options.workload_backends and is_executed:
            self._assign_backend(node)

    def _assign_backend(self, node: ModelNode) -> None:
        """Assign `node` to a registered backend, else leave it to the CPU backend, else decline it."""
        from .backend_assignment import BackendAssigner  # A load without such backends does not need the graph API.

        try:
            _, backend = BackendAssigner(self._conversion, self._options, self._subgraph.host.xnnpack_resizes).assign(
                node
            )
        except UnsupportedError as error:
            if not self._options.has_cpu_backend:
                self._decline(node, str(error))
        else:
            log.info("node %d, %s, is assigned to backend %s", node.index, node.op, backend.name)
            self._workload_nodes.add(node.index)

    def _try_partitioning(self) -> list[NodeSubset] | None:
        """Compile and return the phases of all partitions. Return None after declining a node, which changes them."""
        declined_count = len(self._reasons)
        self._decline_shared_constants()
        self._decline_readers_of_unpacked_weights()
        self._adopted = set()
        if self._reasons and self._result.claimed_nodes:
            hazards = find_aliasing_hazards(self._subgraph, self._reasons, self._conversion)
            self._pin_node_order(hazards.ordered)
            if self._options.selection.adopts_nodes:
                self._adopted = hazards.adopted
        claimed_nodes = [index for index in self._nodes if index not in self._reasons or index in self._adopted]
        subsets = self._subgraph.preview_partitions(claimed_nodes)
        self._decline_shared_variables(subsets)
        self._apply_partition_limits(subsets)
        if len(self._reasons) != declined_count:
            return None
        phases = []
        for subset in subsets:
            for phase_index, phase in enumerate(split_into_phases(subset, self._nodes, self._conversion)):
                phases.append(phase)
                self._compile_phase(phase, is_later_phase=phase_index > 0)
        return phases if len(self._reasons) == declined_count else None

    def _compile_phase(self, phase: NodeSubset, is_later_phase: bool) -> None:
        """Add `phase` to `_compiled`, or decline the nodes that prevent that."""
        try:
            spec, cache = self._compiled.get(phase) or self._compile_spec(self._build_spec(phase))
            self._compiled[phase] = (spec._replace(is_later_phase=is_later_phase), cache)
        except UnsupportedNodeError as error:
            # A shape that was constant in the whole subgraph now comes from another partition, at run time.
            self._decline_unsupported(error)
        except Exception as error:
            self._decline_after_failure(phase.nodes, error)

    def _build_spec(self, phase: NodeSubset) -> PartitionSpec:
        # Every reader of a folded constant is claimed and folds it again, so only a subgraph output must be stored.
        folded = self._conversion.folded
        stored = {index for index in phase.outputs if index not in folded or index in self._graph_outputs}
        spec = self._spec_builder.build_spec(phase, stored | self._preserved, self._options.selection.prints_data)
        host_nodes = tuple((index, self._reasons[index]) for index in phase.nodes if index in self._adopted)
        workload_nodes = tuple(index for index in phase.nodes if index in self._workload_nodes)
        return spec._replace(host_nodes=host_nodes, workload_nodes=workload_nodes)

    def _compile_spec(self, spec: PartitionSpec) -> tuple[PartitionSpec, ProgramCache]:
        """Compile the first programs of `spec`. Return the spec with its in-place constants, and their cache."""
        subgraph, options = self._subgraph, self._options
        nodes = [self._nodes[index] for index in spec.nodes]
        converter = PartitionConverter(spec, nodes, subgraph.host.xnnpack_resizes)
        conversion = None if spec.is_split else self._convert_for_declared_shapes(converter)
        if conversion:
            graph = converter.finish_graph(conversion)
            constants = [tensor.index for tensor in find_in_place_constants(graph, converter.tensors.values())]
        else:
            constants = [tensor.index for tensor in find_lookup_tables(nodes)]
        spec = spec._replace(constants=tuple(constants), has_valid_shapes=conversion is not None)
        provider = ProgramProvider(subgraph, spec, create_program_cache(subgraph, spec, options), options)
        if conversion:
            graph = converter._replace(spec=spec).convert_constants_to_inputs(graph)
            converted = ConvertedPartition(graph, conversion.needs_xnnpack)
            provider.compile_converted(spec.declared_signature.shape_key, spec.declared_signature, converted)
        if _is_likely_resized(spec) and not spec.is_split:
            try:
                provider.compile_ahead()
            except Exception as error:  # A resize will try again.
                log.debug("cannot compile a program for the dynamic axes yet", exc_info=error)
        return spec, provider.cache

    def _convert_for_declared_shapes(self, converter: PartitionConverter) -> Conversion | None:
        """Return None if the declared shapes are inconsistent, or if some shapes are known only at run time."""
        spec = converter.spec
        if self._conversion.can_finish(converter.nodes, [self._tensors[index] for index in spec.inputs]):
            return self._conversion
        if spec.shape_arguments:
            return None
        try:
            return converter.convert_nodes(spec.declared_signature, self._conversion.folded)
        except UnsupportedNodeError as error:
            if error.is_shape_mismatch:
                return None
            raise

    def _pin_node_order(self, aliasing_nodes: set[int]) -> None:
        """Prevent the host from moving order-sensitive nodes between partitions, which it does without side effects.

        A move could update a state before a node that then fails. It could also put a static output after a dynamic
        one, where `allocate_tensors` does not reach it, or swap two of `aliasing_nodes`.
        """
        ordered: set[int] = set()
        for index, node in self._nodes.items():
            host_node, _ = self._subgraph.get_node_and_registration(index)
            if host_node.has_side_effect or any(tensor and tensor.is_variable for tensor in node.inputs):
                ordered.add(index)
        if ordered:
            ordered.update(self._reasons, filter(self._conversion.can_fail, self._nodes))
        if self._conversion.pending_shape_arguments:
            producers = (self._producers[index].index for index in self._graph_outputs if index in self._producers)
            ordered.update(self._reasons, self._conversion.pending_shape_arguments, producers)
        ordered |= aliasing_nodes
        self._result.ordered_nodes = sorted(ordered)
        self._subgraph.pin_order(ordered)

    def _apply_partition_limits(self, subsets: Sequence[NodeSubset]) -> None:
        """Decline the `subsets` that `min-nodes-per-partition` or `max-delegated-partitions` excludes."""
        selection = self._options.selection
        for rank, subset in enumerate(sorted(subsets, key=lambda subset: -len(subset.nodes))):
            if len(subset.nodes) < selection.min_nodes:
                reason = "its partition is smaller than min-nodes-per-partition"
            elif 0 < selection.max_partitions <= rank:
                reason = "larger partitions use up max-delegated-partitions"
            else:
                continue
            self._reasons.update((index, f"{self._nodes[index].op}: {reason}") for index in subset.nodes)

    def _decline_shared_constants(self) -> None:
        """Decline the producers of constants that the host reads.

        The host's kernels need their weights and shapes to be constant, and a partition's output is not.
        """
        constants = self._conversion.shape_derived_constants.union(self._conversion.folded)
        read_by_host: set[int] = set()
        for node in reversed(self._nodes.values()):
            if any(tensor.index in constants and tensor.index in read_by_host for tensor in node.outputs):
                self._decline(node, "its constant result is read by a node that stays with the host")
            if node.index in self._reasons:
                read_by_host.update(tensor.index for tensor in node.inputs if tensor)

    def _decline_readers_of_unpacked_weights(self) -> None:
        """Decline the nodes whose weights the host unpacks.

        XNNPACK treats those weights as constant and packs them once, whereas a program would pack them in every run.
        """
        unpacked: set[int] = set()
        for node in self._nodes.values():
            inputs = [tensor for tensor in node.inputs if tensor]
            is_host_unpacking = node.op in _UNPACKING_OPERATORS and node.index in self._reasons
            if is_host_unpacking and all(tensor.read or tensor.index in unpacked for tensor in inputs):
                unpacked.update(tensor.index for tensor in node.outputs if tensor.index not in self._conversion.folded)
            elif node.op in (*_UNPACKING_OPERATORS, *_WEIGHTED_OPERATORS) and any(
                tensor.index in unpacked for tensor in inputs
            ):
                self._decline(node, "its weights come from a node that stays with the host")

    def _decline_shared_variables(self, subsets: Sequence[NodeSubset]) -> None:
        """Decline all users of a variable whose handle the host needs, because a program stores nothing in a handle."""
        exposed = self._preserved | self._graph_outputs
        for subset in subsets:
            exposed.update(index for index in subset.outputs if index not in self._conversion.folded)
        for node in map(self._nodes.__getitem__, self._reasons):
            exposed.update(tensor.index for tensor in (*node.inputs, *node.outputs) if tensor)
        host_variables = {variable for index in exposed if (variable := self._tensors[index].variable)}
        for node in self._nodes.values():
            if any(tensor and tensor.variable in host_variables for tensor in (*node.inputs, *node.outputs)):
                self._decline(node, "the host needs its variable's handle")

    def _decline(self, node: ModelNode, reason: str) -> None:
        self._reasons.setdefault(node.index, f"{node.op}: {reason}")

    def _decline_unsupported(self, error: UnsupportedNodeError) -> None:
        """Decline the node of `error`, unless its shapes are inconsistent.

        Such shapes are placeholders: either the application resizes the inputs, or no kernel could run the node.
        """
        if not error.is_shape_mismatch:
            self._reasons[error.node.index] = error.reason

    def _decline_after_failure(self, node_indices: Iterable[int], error: Exception) -> None:
        log.debug("NeonLite has failed", exc_info=error)
        self._result.failure = self._result.failure or repr(error)
        self._reasons.update(dict.fromkeys(node_indices, f"NeonLite could not compile it: {error!r}"))


def _is_likely_resized(spec: PartitionSpec) -> bool:
    """Return whether `spec` is likely to run with other shapes than its declared ones.

    Model converters leave the batch of every Keras model dynamic, but few applications change the batch of an image.
    """
    inputs = zip(spec.dynamic_axes, spec.input_shapes)
    return bool(spec.shape_arguments) or any(axes != (0,) or len(shape) < 3 for axes, shape in inputs if axes)
