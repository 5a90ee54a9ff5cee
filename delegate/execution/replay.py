"""Computes an intermediate tensor that a partition has not stored, by repeating the partition's last run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np

from ...graph.tensor import I64, Array, require
from ...runtime.executable import CompiledProgram, Executable
from ...runtime.memory import view_bytes
from ...runtime.process.libc import get_address, libc
from ...runtime.process.python_threads import run_off_main_thread
from ..host import abi
from ..host.abi import ffi
from ..host.subgraph import Subgraph
from ..memory.input_history import InputHistory, InputRecording
from ..native.records import NO_RUN, BindingRecord
from ..partitioning.partition_spec import InputSignature
from ..partitioning.program_provider import ProgramProvider
from .partition import Partition, get_live_partitions
from .plans import CompiledPlan

MAX_INDIVIDUAL_TENSORS = 4
"""Each requested tensor costs a compilation, so after this many a partition stores all its intermediate tensors."""


class _RecordedRun(NamedTuple):
    """The inputs of a partition's last run."""

    run_count: int
    signature: InputSignature
    inputs: list[Array] | None
    """The bytes of the inputs and then of the variables. It is None if the partition has not run with these shapes."""


class _SavedConstant(NamedTuple):
    """The `contents` that `memory` had after `run_count` runs."""

    run_count: int
    memory: Array
    contents: Array


class Replayer:
    """Records the runs of one interpreter's partitions, and repeats them on request."""

    def __init__(self) -> None:
        self.histories: dict[int | None, InputHistory] = {}
        """By subgraph index."""
        self._subgraph_indices: WeakKeyDictionary[Partition, int] = WeakKeyDictionary()
        self._stored_tensors: dict[int, set[int]] = defaultdict(set)
        """The requested tensors by subgraph index, because some hosts create new partitions at every resize."""
        self._last_runs: WeakKeyDictionary[Partition, _RecordedRun] = WeakKeyDictionary()
        self._saved_constants: dict[int, _SavedConstant] = {}
        """By tensor index."""

    def add_partitions(self, subgraph: Subgraph, partitions: Sequence[Partition]) -> None:
        """Start recording the inputs of `partitions`, and make them store the tensors that were requested earlier."""
        history = self.histories.setdefault(subgraph.index, InputHistory(subgraph.context))
        if partitions:
            history.is_one_partition = partial(_is_whole_subgraph, ref(partitions[0]))
        subgraph_index = subgraph.index or 0
        for partition in partitions:
            self._subgraph_indices[partition] = subgraph_index
            recording = InputRecording(history, partition.spec.inputs)
            partition.binding.recording = recording
            partition.binding.record.recording = recording.record
            if stored_tensors := self._stored_tensors[subgraph_index]:
                _add_outputs(partition, stored_tensors & _find_intermediate_tensors(partition))

    def save_constant(self, index: int, memory: Array) -> None:
        """Preserve constant `index` of the main subgraph for a replay, since the application may write to `memory`."""
        run_count = self._count_runs()
        if index not in self._saved_constants or self._saved_constants[index].run_count != run_count:
            self._saved_constants[index] = _SavedConstant(run_count, memory, memory.copy())

    def recover_tensor(self, index: int, subgraph_index: int) -> bool:
        """Give tensor `index` its value from the last invoke. Return False unless it is inside a prepared partition."""

        def find_and_replay() -> bool:
            for partition in get_live_partitions():
                if self._subgraph_indices.get(partition) != subgraph_index:
                    continue
                # A stored tensor has no value if an earlier replay was interrupted.
                is_stored = index in self._stored_tensors[subgraph_index] and index in partition.spec.outputs
                if is_stored or index in _find_intermediate_tensors(partition):
                    with self._restore_constants():
                        return self._replay(partition, index)
            return False

        return run_off_main_thread(find_and_replay)

    def _count_runs(self) -> int:
        return sum(partition.binding.record.read(BindingRecord.run_count) for partition in list(self._subgraph_indices))

    @contextmanager
    def _restore_constants(self) -> Iterator[None]:
        """Give the constants that have changed since the last invoke their earlier values, for the `with` block."""
        run_count = self._count_runs()
        current_contents = []
        for saved in self._saved_constants.values():
            if saved.run_count == run_count and not np.array_equal(saved.memory, saved.contents):
                current_contents.append((saved.memory, saved.memory.copy()))
                saved.memory[:] = saved.contents
        try:
            yield
        finally:
            for memory, contents in current_contents:
                memory[:] = contents

    def _replay(self, partition: Partition, index: int) -> bool:
        """Make `partition` store tensor `index` from now on, and repeat its last run to compute the current value."""
        if not partition.is_prepared:
            return False
        run = self._get_last_run(partition)
        if not run:
            raise ValueError(
                f"Tensor data is null: tensor {index} is inside a partition whose last run NeonLite cannot repeat. "
                f"To read it, give NeonLite the option keep-tensors={index}"
            )
        stored_tensors = self._stored_tensors[self._subgraph_indices[partition]]
        requested = _find_intermediate_tensors(partition)
        if len(stored_tensors) < MAX_INDIVIDUAL_TENSORS:
            requested &= {index}
        stored_tensors.update(requested)
        _add_outputs(partition, requested)
        blocking_options = partition.options._replace(waits_for_compile=True)
        provider = ProgramProvider(partition.subgraph, partition.spec, partition.provider.cache, blocking_options)
        program = provider.get_program(run.signature)
        assert isinstance(program, CompiledProgram)
        for output_index, values in zip(partition.spec.outputs, _compute_outputs(partition, program, run)):
            is_missing = output_index in stored_tensors and not partition.context.tensors[output_index].data
            if is_missing or output_index in requested:
                _store_tensor(partition.context, output_index, values)
        return True

    def _get_last_run(self, partition: Partition) -> _RecordedRun | None:
        """Return the last run of `partition`, or None if its inputs or variables are no longer available."""
        binding, spec = partition.binding, partition.spec
        run_count = binding.record.read(BindingRecord.run_count)
        if binding.record.read(BindingRecord.last_run) == NO_RUN:
            return _RecordedRun(run_count, partition.get_input_signature(), None)
        run = self._last_runs.get(partition)
        if run and run.run_count == run_count:
            return run
        assert isinstance(binding.recording, InputRecording)
        inputs = binding.recording.read_inputs()
        if inputs is None:
            return None
        plan = partition.plans.current
        for io_index in range(len(spec.inputs), len(spec.inputs) + len(spec.loaded_variables)):
            if not isinstance(plan, CompiledPlan):
                return None
            executable = plan.executable
            dtype = np.dtype(executable.compiled.program.io_dtypes[io_index])
            size_bytes = executable.shapes[io_index][0] * dtype.itemsize
            inputs.append(view_bytes(int(executable.externals[io_index]), size_bytes).copy())
        run = _RecordedRun(run_count, partition.get_input_signature(), inputs)
        self._last_runs[partition] = run
        return run


def _find_intermediate_tensors(partition: Partition) -> set[int]:
    """Return the indices of the tensors that `partition` computes and does not store."""
    spec = partition.spec
    nodes = (partition.subgraph.nodes[index] for index in spec.nodes if index not in spec.shared_nodes)
    return {tensor.index for node in nodes for tensor in node.outputs if not tensor.variable}.difference(spec.outputs)


def _add_outputs(partition: Partition, tensor_indices: Collection[int]) -> None:
    """Make `partition` store `tensor_indices`, as dynamic tensors because the host's arena has no memory for them."""
    if tensor_indices:
        partition.add_outputs(sorted(tensor_indices))
    for index in tensor_indices:
        tensor = partition.context.tensors[index]
        if tensor.allocation != abi.DYNAMIC:
            tensor.type = abi.TYPE_NAMES.index(partition.subgraph.tensors[index].type_name)
            tensor.allocation = abi.DYNAMIC
            tensor.data = ffi.NULL


def _compute_outputs(partition: Partition, program: CompiledProgram, run: _RecordedRun) -> list[Array]:
    """Return the outputs of `program` for `run`. They are new arrays, so that no state changes."""
    executable, spec = Executable(program), partition.spec
    if program.is_symbolic:
        executable.resize(np.array(run.signature.shape_key, I64))
    output_types = list(zip(executable.shapes, program.program.io_dtypes))[spec.first_output :]
    outputs = [np.zeros(shape, dtype) for shape, dtype in output_types]
    if run.inputs is not None:
        executable.externals[:] = [
            *(array.ctypes.data for array in run.inputs),
            *(get_address(partition.context.tensors[index].data) for index in spec.constants),
            *(array.ctypes.data for array in outputs),
        ]
        executable.run()
    return outputs


def _store_tensor(context: Any, index: int, values: Array) -> None:
    """Resize the dynamic tensor `index` of `context` for `values`, and copy them to it."""
    status = context.ResizeTensor(context, context.tensors + index, abi.copy_ints_to_host_heap(values.shape))
    require(status == abi.OK, f"the host cannot resize tensor {index} to shape {list(values.shape)}")
    tensor = context.tensors[index]
    if values.nbytes:
        ffi.memmove(tensor.data, values.tobytes(), values.nbytes)
    else:  # The host's `get_tensor` rejects an empty tensor that has a data pointer.
        libc.free(get_address(tensor.data))
        tensor.data = ffi.NULL


def _is_whole_subgraph(reference: ref[Partition]) -> bool:
    """Return whether the partition behind the weak `reference` is alive, and is all of its subgraph."""
    partition = reference()
    return partition is not None and partition.is_whole_subgraph
