"""A finalized graph: its workloads, and the tensor handles between them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.backend import Backend, Resources, Workload
from ..compiler.cpu.backend import CpuWorkload
from ..compiler.nodes import GraphNode, GraphTensor
from ..graph.tensor import Array
from ..runtime.handles import TensorHandle
from ..runtime.memory import MemoryPool, compute_lifetimes
from ..runtime.process.signal_safety import CleanupGenerator, acquire_lock, signal_safe_contextmanager
from ..runtime.profiler import Profile, Timing, measure_seconds, profile_run
from .memory_group import MemoryGroup

log = logging.getLogger("neonlite")


class _Segment(NamedTuple):
    """Consecutive nodes that `backend` turns into one workload."""

    backend: Backend
    nodes: Sequence[GraphNode]

    @property
    def outputs(self) -> list[GraphTensor]:
        """The outputs of all its nodes."""
        return [tensor for node in self.nodes for tensor in node.outputs]

    @property
    def inputs(self) -> list[GraphTensor]:
        """The tensors that it reads from handles. A backend that fuses compiles constants in."""
        produced = set(self.outputs)
        tensors = dict.fromkeys(tensor for node in self.nodes for tensor in node.inputs if tensor not in produced)
        return [tensor for tensor in tensors if not (tensor.constant and self.backend.fuses)]


class Network:
    """A graph that is ready to run, as `Graph.finalize` returns it.

    Runs are serialized, also among networks that share a memory pool.
    """

    def __init__(
        self,
        assignments: Sequence[tuple[GraphNode, Backend]],
        inputs: Mapping[GraphTensor, TensorHandle],
        outputs: Mapping[GraphTensor, TensorHandle | None],
        pool: MemoryPool,
        memory_plan: str,
        cache_directory: Path | None,
    ) -> None:
        self.pool = pool
        self._group = MemoryGroup(pool.inter_workload_pool, memory_plan)
        self._handles = {**inputs, **{tensor: handle for tensor, handle in outputs.items() if handle}}
        self._producers = {tensor: backend for node, backend in assignments for tensor in node.outputs}
        segments = self._create_handles(_group_segments(assignments), set(outputs))
        self.inputs = list(inputs.values())
        self.outputs = [self._handles[tensor] for tensor in outputs]
        for handle in (*self.inputs, *self.outputs):
            if _needs_memory(handle.root):
                handle.root.allocate()
            handle.lock_shape()
        for handle in self.outputs:
            handle.root.is_output = True
        self._manage_intermediate_tensors(segments)
        resources = Resources(pool, memory_plan, cache_directory, {})
        self._workloads = [(segment, self._configure_segment(segment, resources)) for segment in segments]

    def handle(self, tensor: GraphTensor) -> TensorHandle:
        """Return the handle of `tensor`, which must be an input, an output, or pass between two workloads."""
        if tensor not in self._handles:
            raise ValueError(f"tensor '{tensor.name}' is internal to a workload; make it an output to get a handle")
        return self._handles[tensor]

    @property
    def working_bytes(self) -> int:
        """The memory that a run needs besides weights, inputs and outputs."""
        arenas = [
            workload.executable.arena_bytes for _, workload in self._workloads if isinstance(workload, CpuWorkload)
        ]
        return self._group.nbytes + max(arenas, default=0)

    def run(self) -> None:
        """Run inference from the input handles to the output handles, without a copy."""
        with self._acquire_memory():
            for _, workload in self._workloads:
                workload()

    def __call__(self, *values: ArrayLike) -> list[Array]:
        """Copy `values` into the inputs, run, and return copies of the outputs."""
        if len(values) != len(self.inputs):
            raise ValueError(f"the network has {len(self.inputs)} inputs, got {len(values)} arrays")
        with acquire_lock(self.pool.lock):
            for handle, array in zip(self.inputs, values):
                handle.copy_from(array)
            self.run()
            return [handle.copy_to() for handle in self.outputs]

    def profile(self, runs: int = 5) -> Profile:
        """Run the network `runs` times, and return each kernel's shortest wall time."""
        with self._acquire_memory():
            timings_by_run = [list(self._time_workloads()) for _ in range(runs)]
        return Profile(tuple(min(timings, key=lambda timing: timing.seconds) for timings in zip(*timings_by_run)))

    def _time_workloads(self) -> Iterator[Timing]:
        for segment, workload in self._workloads:
            if isinstance(workload, CpuWorkload):
                workload.bind_handles()
                yield from profile_run(workload.executable)
            else:
                yield Timing(segment.nodes[-1].name, segment.backend.name, "", measure_seconds(workload))

    @signal_safe_contextmanager
    def _acquire_memory(self) -> CleanupGenerator:
        """Check the input and output handles, then give the intermediate tensors memory for one run."""
        for kind, handles in (("input", self.inputs), ("output", self.outputs)):
            for index, handle in enumerate(handles):
                if not handle.address:
                    raise ValueError(f"{kind} {index} has no memory: call its import_memory first")
        for index, output in enumerate(self.outputs):
            if not output.memory.flags.writeable:
                raise ValueError(f"output {index} has imported read-only memory")
            for other in (*self.inputs, *self.outputs[:index]):
                may_overlap = abs(other.address - output.address) < max(other.nbytes, output.nbytes)
                if may_overlap and np.shares_memory(other, output):
                    raise ValueError(f"output {index} overlaps an input or another output")
        with acquire_lock(self.pool.lock), self._group.acquired():
            yield

    def _configure_segment(self, segment: _Segment, resources: Resources) -> Workload:
        inputs = {tensor: self._handles[tensor] for tensor in segment.inputs}
        outputs = {tensor: self._handles[tensor] for tensor in segment.outputs if tensor in self._handles}
        workload = segment.backend.configure(segment.nodes, inputs, outputs, resources)
        if not isinstance(workload, CpuWorkload):  # A compiled program logs its own layers.
            types = [", ".join(map(str, tensors)) for tensors in (inputs, outputs)]
            log.debug("%s: workload %r: %s -> %s, not in place", segment.backend.name, segment.nodes[-1].name, *types)
        return workload

    def _create_handles(self, segments: list[_Segment], outputs: set[GraphTensor]) -> list[_Segment]:
        """Create a handle for each tensor that leaves its segment, and return the segments that still need to run."""
        exposed = outputs.union(*(segment.inputs for segment in segments))
        remaining = [segment for segment in segments if not self._try_sub_tensors(segment, outputs)]
        for segment in remaining:
            for tensor in segment.inputs:
                self._ensure_handle(tensor)
            for tensor in segment.outputs:
                if tensor in exposed or not segment.backend.fuses:
                    self._ensure_handle(tensor)
        return remaining

    def _ensure_handle(self, tensor: GraphTensor) -> TensorHandle:
        """Return the handle of `tensor`. Its producer's backend creates it on first use."""
        if tensor not in self._handles:
            producer = self._producers.get(tensor)
            self._handles[tensor] = producer.create_tensor(tensor) if producer else tensor.create_handle()
            if tensor.constant:
                self._handles[tensor].allocate().copy_from(tensor.constant.values)
        return self._handles[tensor]

    def _try_sub_tensors(self, segment: _Segment, outputs: set[GraphTensor]) -> bool:
        """Replace a `segment` that is one concatenation, split or slice by views, and return whether that worked."""
        if len(segment.nodes) > 1:
            return False
        [node] = segment.nodes
        origins = node.layer.find_sub_tensor_origins(
            [tensor.shape for tensor in node.inputs], [tensor.shape for tensor in node.outputs]
        )
        if origins is None:
            return False
        [whole], parts = (node.outputs, node.inputs) if len(node.inputs) > 1 else (node.inputs, node.outputs)
        if len(set(parts)) < len(parts):
            return False
        for part in parts:
            has_own_memory = part in self._handles or part.constant or part in outputs
            if has_own_memory or (part.encoding, part.layout) != (whole.encoding, whole.layout):
                return False
        for part, origin in zip(parts, origins):
            self._handles[part] = segment.backend.create_sub_tensor(self._ensure_handle(whole), part.shape, origin)
        return True

    def _manage_intermediate_tensors(self, segments: Sequence[_Segment]) -> None:
        """Add each handle that still has no memory to the memory group, with its lifetime in segments."""
        lifetimes = compute_lifetimes(
            [self._handles[tensor].root for tensor in (*segment.inputs, *segment.outputs) if tensor in self._handles]
            for segment in segments
        )
        for root, (first, last) in lifetimes.items():
            if _needs_memory(root):
                self._group.manage(root, first, last)


def _needs_memory(handle: TensorHandle) -> bool:
    return not (handle.address or handle.import_from or handle.is_managed)


def _group_segments(assignments: Sequence[tuple[GraphNode, Backend]]) -> list[_Segment]:
    """Group consecutive nodes that have the same fusing backend and compatible hints."""

    def get_fusion_key(assignment: tuple[GraphNode, Backend]) -> tuple[object, ...]:
        node, backend = assignment
        if not backend.fuses:
            return backend, node
        return backend, node.hints.target, node.hints.threads, bool(node.hints.fast_math)

    segments = []
    for _, group in groupby(assignments, get_fusion_key):
        nodes, backends = zip(*group)
        segments.append(_Segment(backends[0], list(nodes)))
    return segments
