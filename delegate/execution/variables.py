"""Moves resource variables between the host and a program.

The host stores them, so other signatures, declined nodes and the fallback all see the same values. Its kernels are its
only interface to them, so those are called on our own tensors: to read before a run, and to assign after it. The calls
take longer than a small streaming model does. Variables that nothing else can reach therefore stay resident in our
memory, and are flushed to the host only when it needs them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ...graph.tensor import I32, U8, DType, Shape, require, round_up
from ...runtime.executable import Executable
from ...runtime.memory import ALIGNMENT
from ...runtime.process.libc import get_address, libc
from ..host import abi
from ..host.abi import ffi
from ..host.nested_subgraphs import NestedSubgraph, read_variable_name
from ..host.structs import TfLiteNode
from ..host.subgraph import Subgraph
from ..native.records import ENTRY_ROUTINES, KernelCall, VariableStorageRecord, VariableSyncRecord
from ..native.template import RelativeAddress, Template
from ..partitioning.partition_spec import PartitionSpec

MAX_RESIDENT_BYTES = 2**16


class VariableLayout:
    """Two copies in `template` of the variables whose sizes are in `byte_counts`: one to load, and one to assign."""

    def __init__(self, template: Template, byte_counts: Mapping[str, int]) -> None:
        *offsets, self.total_bytes = accumulate((round_up(size, ALIGNMENT) for size in byte_counts.values()), initial=0)
        self.offsets = dict(zip(byte_counts, offsets))
        self._byte_counts = byte_counts
        self._loaded = template.add_zeros(self.total_bytes, ALIGNMENT)
        self._assigned = template.add_zeros(self.total_bytes, ALIGNMENT)

    def get_location(self, name: str, is_assigned: bool) -> RelativeAddress:
        """Return the assigned copy of the variable `name` if `is_assigned`, and otherwise the loaded copy."""
        return (self._assigned if is_assigned else self._loaded) + self.offsets[name]

    def add_storage_record(self, template: Template, resident_names: Collection[str]) -> VariableStorageRecord:
        """Add a record for the range that covers `resident_names`. A run copies it from assigned to loaded."""
        start = min((self.offsets[name] for name in resident_names), default=0)
        end = max((self.offsets[name] + self._byte_counts[name] for name in resident_names), default=0)
        record = template.add_struct(VariableStorageRecord)
        record.loaded = self._loaded + start
        record.assigned = self._assigned + start
        record.size_bytes = end - start
        return record


class VariableStorage:
    """The memory of the variables that `spec` loads, which all its plans share.

    They can stay resident only if `is_sole_user`, which means that no other node can access them.
    """

    def __init__(self, spec: PartitionSpec, executable: Executable, is_sole_user: bool) -> None:
        dtypes = executable.compiled.program.io_dtypes[len(spec.inputs) :]
        sizes = {
            name: math.prod(shape) * np.dtype(dtype).itemsize
            for (name, shape, _), dtype in zip(spec.loaded_variables, dtypes)
        }
        assigned_first = sorted(sizes, key=lambda name: name not in spec.assigned_variables)
        template = Template()
        self._layout = VariableLayout(template, {name: sizes[name] for name in assigned_first})
        are_all_loaded = sizes.keys() >= set(spec.assigned_variables)
        is_resident = is_sole_user and are_all_loaded and self._layout.total_bytes <= MAX_RESIDENT_BYTES
        record = self._layout.add_storage_record(template, spec.assigned_variables if is_resident else ())
        record.is_resident = is_resident
        self._instance = template.instantiate()
        self.record = self._instance.resolve(record)

    def get_address(self, name: str, is_assigned: bool) -> int | None:
        """Return the address of the assigned or the loaded copy of `name`, or None if the partition never loads it."""
        if name not in self._layout.offsets:
            return None
        return self._instance.get_address(self._layout.get_location(name, is_assigned))


class VariableSync:
    """The calls of the host's kernels that load the variables of `spec` into `storage`, and that store them back."""

    def __init__(
        self, subgraph: Subgraph, spec: PartitionSpec, executable: Executable, storage: VariableStorage
    ) -> None:
        self.storage = storage
        self.record = VariableSyncRecord.allocate()
        self._kernels: dict[int, tuple[Any, Any]] = {}
        """A node and a registration of the model for each builtin operator code."""
        self._handle_kernels: dict[str, tuple[Any, Any]] = {}
        """The VAR_HANDLE node and its registration for each variable name."""
        for _, node, registration in _iter_all_nodes(subgraph.structs, subgraph.bodies):
            self._kernels[registration.builtin_code] = (node, registration)
            if registration.builtin_code == abi.VAR_HANDLE:
                self._handle_kernels[read_variable_name(node)] = (node, registration)
        self._owned_objects: list[object] = []

        # The kernels get a copy of the host's context with our own tensors: a handle and a value for each call.
        self._tensors = ffi.new("Tensor[]", 2 * (len(spec.loaded_variables) + len(spec.assigned_variables)))
        self._tensor_count = 0
        self._context = ffi.cast("Context *", self.record.process_address)
        self._context[0] = subgraph.context[0]
        self._context.tensors = self._tensors
        self._context.tensor_count = len(self._tensors)
        self._context.ResizeTensor = ffi.cast("void *", ENTRY_ROUTINES.load_addresses(None)["reject_resize"])

        load_calls = self._create_load_calls(subgraph, spec, executable)
        self._store_calls = self._create_store_calls(spec, executable)
        self._calls = KernelCall.allocate(len(load_calls) + len(self._store_calls))
        for index, (invoke_address, node_address) in enumerate(load_calls + self._store_calls):
            call = self._calls + index
            call.invoke = invoke_address
            call.node = TfLiteNode.from_address(node_address)
        self.record.calls = self._calls
        self.record.load_call_count = len(load_calls)
        self.record.store_call_count = len(self._store_calls)
        self.record.free = get_address(libc.free)
        self.record.storage = storage.record

        # The `owner` of one tensor identifies this interpreter. No kernel reads that field of a tensor that is not a
        # constant, and it is null in a new interpreter.
        self._marked_tensor = next(iter(spec.outputs + spec.inputs), None)
        if self._marked_tensor is None:
            storage.record.is_resident = False
        else:
            subgraph.context.tensors[self._marked_tensor].owner = ffi.cast("void *", storage.record.process_address)

    @property
    def is_dirty(self) -> bool:
        """Whether the resident variables are newer than the host's."""
        return bool(self.storage.record.read(VariableStorageRecord.is_dirty))

    @property
    def has_shape_mismatch(self) -> bool:
        """Whether a run has found that a variable's shape differs from the one that it was compiled for."""
        return bool(self.record.read(VariableSyncRecord.has_shape_mismatch))

    def flush_variables(self, context: Any, is_final: bool = True) -> None:
        """Write resident variables to the host, which keeps them permanently if `is_final`, or else until the next run.

        Nothing is written if `context` belongs to another interpreter.
        """
        if self.is_dirty and self._is_marked(context):
            for call in self._store_calls:
                require(self._invoke(*call) == abi.OK, "the host's ASSIGN_VARIABLE kernel failed to store a variable")
        self.storage.record.is_dirty = False
        if is_final:
            self.storage.record.is_resident = False

    def _is_marked(self, context: Any) -> bool:
        if self._marked_tensor is None or self._marked_tensor >= context.tensor_count:
            return False
        return get_address(context.tensors[self._marked_tensor].owner) == self.storage.record.process_address

    def _create_load_calls(
        self, subgraph: Subgraph, spec: PartitionSpec, executable: Executable
    ) -> list[tuple[int, int]]:
        """Return the calls that precede a run: each CALL_ONCE, and then a READ_VARIABLE for each loaded variable."""
        calls = []
        for node, registration in map(subgraph.get_node_and_registration, spec.nodes):
            if registration.builtin_code == abi.CALL_ONCE:
                calls.append(self._create_call(node, registration, [], []))
        for io_index, (name, shape, is_shape_declared) in enumerate(spec.loaded_variables, len(spec.inputs)):
            value = self._add_value_tensor(executable, io_index, shape, self.storage.get_address(name, False))
            # The kernel resizes only a dynamic tensor, which then reveals the variable's actual shape.
            self._tensors[value].allocation = abi.CUSTOM if is_shape_declared else abi.DYNAMIC
            calls.append(self._create_call(*self._kernels[abi.READ_VARIABLE], [self._add_handle_tensor(name)], [value]))
        return calls

    def _create_store_calls(self, spec: PartitionSpec, executable: Executable) -> list[tuple[int, int]]:
        """Return the calls that follow a run: an ASSIGN_VARIABLE for each assigned variable."""
        calls = []
        for io_index, name in enumerate(spec.assigned_variables, spec.first_output + len(spec.outputs)):
            address = self.storage.get_address(name, True)
            value = self._add_value_tensor(executable, io_index, executable.shapes[io_index], address)
            inputs = [self._add_handle_tensor(name), value]
            calls.append(self._create_call(*self._kernels[abi.ASSIGN_VARIABLE], inputs, []))
        return calls

    def _create_call(
        self, host_node: Any, registration: Any, inputs: Sequence[int], outputs: Sequence[int]
    ) -> tuple[int, int]:
        """Copy `host_node` with other `inputs` and `outputs`. Return the addresses of its `invoke` and of the copy."""
        node = ffi.new("Node *", host_node)
        input_array, output_array = abi.create_int_array(inputs), abi.create_int_array(outputs)
        node.inputs, node.outputs = input_array, output_array
        self._owned_objects += (node, input_array, output_array)
        return get_address(registration.invoke), get_address(node)

    def _invoke(self, invoke_address: int, node_address: int) -> int:
        return int(ffi.cast("int (*)(Context *, uintptr_t)", invoke_address)(self._context, node_address))

    def _add_value_tensor(self, executable: Executable, io_index: int, shape: Shape, address: int | None) -> int:
        """Add a tensor, and make its memory the input or output `io_index` of `executable`. Return its index."""
        index = self._add_tensor(np.dtype(executable.compiled.program.io_dtypes[io_index]), shape, address)
        executable.externals[io_index] = get_address(self._tensors[index].data)
        return index

    def _add_handle_tensor(self, name: str) -> int:
        """Add a tensor that holds the host's handle of the variable `name`, and return its index."""
        index = self._add_tensor(I32, (), None)
        status = self._invoke(*self._create_call(*self._handle_kernels[name], [], [index]))
        require(status == abi.OK, f"the host's VAR_HANDLE kernel failed for the variable '{name}'")
        return index

    def _add_tensor(self, dtype: DType, shape: Shape, address: int | None) -> int:
        """Add a tensor whose data is at `address`, or in new memory if that is None. Return its index."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if address is None:
            memory = np.zeros(max(size_bytes, 1), U8)
            self._owned_objects.append(memory)
            address = memory.ctypes.data
        dims = abi.create_int_array(shape)
        self._owned_objects.append(dims)
        tensor = self._tensors[self._tensor_count]
        tensor.type = abi.TYPE_NAMES.index(dtype.name)
        tensor.allocation = abi.CUSTOM
        tensor.bytes = size_bytes
        tensor.data = ffi.cast("char *", address)
        tensor.dims = dims
        self._tensor_count += 1
        return self._tensor_count - 1


def find_unshaped_users(subgraph: Subgraph, spec: PartitionSpec) -> list[int]:
    """Return the nodes of `spec` that use a variable whose shape the file does not declare."""
    from ...converter.variables import iter_variable_accesses  # This keeps the converter out of a warm start.

    names = {name for name, _, is_shape_declared in spec.loaded_variables if not is_shape_declared}
    return [
        index
        for index in spec.nodes
        if any(access.variable.name in names for access in iter_variable_accesses([subgraph.nodes[index]]))
    ]


def _iter_all_nodes(
    structs: Sequence[tuple[int, Any, Any]], bodies: Mapping[int, Sequence[NestedSubgraph]]
) -> Iterator[tuple[int, Any, Any]]:
    """Yield `(index, node, registration)` for `structs`, and recursively for the nodes of `bodies`."""
    yield from structs
    for node_bodies in bodies.values():
        for body in node_bodies:
            yield from _iter_all_nodes(body.structs, body.bodies)
