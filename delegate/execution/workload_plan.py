"""Runs a nested partition as the workloads of registered backends, through a `Network` over the host's tensors."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np

from ...compiler.nodes import GraphTensor
from ...graph.tensor import I64, U8, UnsupportedError, require
from ...network.network import Network
from ...runtime.handles import TensorHandle
from ...runtime.memory import MemoryPool, view_bytes
from ...runtime.program import FIRST_EXTERNAL_BASE
from ...runtime.records import RunContext
from ..native.records import ENTRY_ROUTINES
from ..partitioning.backend_assignment import BackendAssigner
from ..partitioning.partition_spec import InputSignature
from ..partitioning.program_provider import ProgramProvider
from .binding import Binding
from .plans import Plan

log = logging.getLogger("neonlite")


class WorkloadPlan(Plan):
    """A plan for one `signature` that enters Python at each invoke, to run `network`."""

    def __init__(self, signature: InputSignature, network: Network, binding: Binding, backend_names: str) -> None:
        super().__init__(signature)
        self._network = network
        self._backend_names = backend_names
        self._error_message = ""
        self._handles = [*network.inputs, *network.outputs]
        self._bases = np.zeros(FIRST_EXTERNAL_BASE + len(self._handles), I64)
        self._aliased_inputs = np.full(len(network.outputs), -1, I64)
        self._set_shapes([handle.shape for handle in self._handles])
        self.record.bases = self._bases
        self.record.aliased_inputs = self._aliased_inputs
        self.record.run = ENTRY_ROUTINES.load_addresses(None)["run_workloads"]
        # `run` receives `context` as its argument. The entry point also reads `flag_count` through it, which at worst
        # causes a backup of the state tensors, and a workload has none.
        self.record.context = RunContext.from_address(binding.address)

    def run_workloads(self) -> int:
        """Run the network on the addresses that native code has stored. Return the status, which is 1 on failure."""
        try:
            for handle, address in zip(self._handles, self._bases[FIRST_EXTERNAL_BASE:].tolist()):
                handle.set_memory(view_bytes(address, handle.nbytes) if handle.nbytes else np.empty(1, U8))
            self._network.run()
        except BaseException as error:
            self._error_message = f"a workload of backend {self._backend_names} has failed: {error!r}\n"
            log.debug("a backend's workload has failed", exc_info=error)
            return 1
        finally:
            for handle in self._handles:  # The host may move or free its tensors.
                handle.unmap()
                handle.set_memory(None)
        return 0

    def describe_status(self, status: int) -> str:
        return self._error_message


def create_workload_plan(provider: ProgramProvider, signature: InputSignature, binding: Binding) -> WorkloadPlan:
    """Return a plan for the partition of `provider`. Raise an error if its backends cannot run `signature`."""
    spec, options = provider.spec, provider.options
    require(not spec.shape_arguments, "only a CPU backend can take shapes from the values of inputs")
    converter = provider.create_converter()
    conversion = converter.convert_nodes(signature, {})
    thread_count = max(options.threads or provider.subgraph.context.threads, 1)
    assigner = BackendAssigner(conversion, options, converter.follows_xnnpack, thread_count)
    assignments = []
    for node in converter.nodes:
        if node.index in spec.workload_nodes:
            try:
                assignments.append(assigner.assign(node))
            except UnsupportedError as error:
                raise UnsupportedError(f"node {node.index}, {node.op}: {error}") from None
    tensors = converter.tensors

    def create_handles(indices: tuple[int, ...]) -> Mapping[GraphTensor, TensorHandle]:
        node_tensors = [assigner.get_tensor(tensors[index]) for index in indices]
        return {
            tensor: TensorHandle.from_encoding(tensor.shape, tensor.encoding)
            for tensor in node_tensors
            if tensor.encoding
        }

    settings = options.settings
    inputs, outputs = create_handles(spec.inputs), create_handles(spec.outputs)
    names = " or ".join(dict.fromkeys(backend.name for _, backend in assignments))
    try:
        network = Network(assignments, inputs, outputs, MemoryPool(), settings.memory_plan, settings.cache_directory)
    except Exception as error:
        reason = f"backend {names} has failed to configure nodes {list(spec.workload_nodes)}: {error!r}"
        log.warning("%s", reason)
        raise UnsupportedError(reason) from error
    return WorkloadPlan(signature, network, binding, names)
