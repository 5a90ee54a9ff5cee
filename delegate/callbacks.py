"""The Python side of the host's calls, and the structs through which the host makes them.

A numpy view of a tensor keeps the native interpreter alive after Python has dropped its delegates, and the host then
still calls NeonLite. The callbacks and the structs that the host points to are therefore never freed.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from ..compiler.routine_sets import DRIVER_ROUTINES
from ..graph.tensor import UnsupportedError
from ..runtime.cache.disk_cache import trim_cache
from ..runtime.cancellation import Cancelled, cancel_when
from ..runtime.process import python_threads
from ..runtime.process.cpython import get_python_function_address
from ..runtime.process.forks import FORK_LOCK
from ..runtime.process.libc import get_address, libc, make_immortal
from ..runtime.process.signal_safety import acquire_lock
from .execution.partition import PARTITIONS, Partition, get_live_partitions
from .host import abi
from .host.abi import ffi
from .native import records
from .native.records import ENTRY_ROUTINES, PythonCall, RuntimeTable, ShapeHitCounter

_KERNEL_NAME = make_immortal(ffi.new("char[]", b"NeonLite"))
_CONTEXT_POINTER = ffi.typeof("Context *")
"""Parsed at import, because it is used where a fork can happen at any time."""


class PrepareHandler(Protocol):
    """The receiver of `TfLiteDelegate::Prepare`."""

    def _get_native_delegate_pointer(self) -> int: ...

    def _prepare_subgraph(self, context: Any) -> int: ...


class _HandlerReference(weakref.ref[PrepareHandler]):
    """A weak reference to a handler, with the `TfLiteDelegate` that was allocated for it."""

    struct: Any


class _DelegateRegistry:
    """The `TfLiteDelegate` structs of this process, and the partitions that are replacing nodes right now."""

    def __init__(self) -> None:
        self._handlers: dict[int, _HandlerReference] = {}
        """By struct address."""
        self._expired: list[_HandlerReference] = []
        """The references whose handlers have been collected. Their structs are reused."""
        self.pending_partitions: dict[int, Mapping[int, Partition]] = {}
        """By context address and node index, the partitions of the `replace_nodes` calls in progress."""

    def allocate_struct(self, handler: PrepareHandler) -> Any:
        struct = self._expired.pop().struct if self._expired else make_immortal(ffi.new("Delegate *"))
        struct[0] = {"flags": abi.ALLOW_DYNAMIC_TENSORS, "relay": runtime_table.process_address, "is_destroyed": 0}
        reference = _HandlerReference(handler, self._expired.append)
        reference.struct = struct
        self._handlers[get_address(struct)] = reference
        return struct

    def prepare_subgraph(self, context: Any, struct_address: int) -> int:
        """Pass `context` to the handler of the struct at `struct_address`, if that handler still exists."""
        handler = self._handlers[struct_address]()
        try:
            return handler._prepare_subgraph(context) if handler else abi.OK
        except Cancelled:  # An error status would raise the host's exception before the application's own.
            return abi.OK


runtime_table = make_immortal(RuntimeTable.allocate())
runtime_table.main_thread = threading.main_thread().ident or 0
_delegates = _DelegateRegistry()


def create_delegate_struct(handler: PrepareHandler) -> Any:
    """Return a `TfLiteDelegate` that calls `handler` for as long as that exists. Pass it to `connect` before use."""
    with acquire_lock(FORK_LOCK):
        return _delegates.allocate_struct(handler)


def connect(struct: Any, cache_directory: Path | None) -> Exception | None:
    """Load the native routines and set `struct.Prepare`. Return the error if they cannot be loaded."""
    if python_threads.is_initial_thread():
        runtime_table.main_thread = libc.pthread_self()
    error = None
    if not runtime_table.read(RuntimeTable.relay):
        error = python_threads.run_off_main_thread(lambda: _load_routines(cache_directory))
    with acquire_lock(FORK_LOCK):
        address = _create_python_prepare() if error else ENTRY_ROUTINES.load_addresses(None)["claim"]
        struct.Prepare = ffi.cast("void *", address)
    return error


def can_call_back(struct: Any) -> bool:
    """Return whether `struct.Prepare` reaches Python."""
    return get_address(struct.Prepare) != get_address(libc.sched_yield)


def replace_nodes(context: Any, struct: Any, node_indices: list[int], partitions: Mapping[int, Partition]) -> int:
    """Make the host replace `node_indices` with one node for each of `partitions`, which is keyed by node index."""
    _delegates.pending_partitions[get_address(context)] = partitions
    try:
        status = context.ReplaceNodeSubsets(context, _get_registration()[0], abi.create_int_array(node_indices), struct)
    finally:
        del _delegates.pending_partitions[get_address(context)]
    # With this flag, a later delegate preserves the order between these nodes and the others that use variables.
    stateful_bindings = {
        partition.binding.address for partition in {*partitions.values()} if _has_side_effect(partition)
    }
    if stateful_bindings:
        for index in abi.get_execution_plan(context):
            node, _ = abi.get_node_and_registration(context, index)
            node.has_side_effect |= get_address(node.user_data) in stateful_bindings
    return int(status)


def _has_side_effect(partition: Partition) -> bool:
    node_indices = (index for phase in partition.iter_phases() for index in phase.spec.nodes)
    return any(partition.subgraph.get_node_and_registration(index)[0].has_side_effect for index in node_indices)


def _load_routines(cache_directory: Path | None) -> Exception | None:
    """Load the native routines and fill `runtime_table`. Return the error if that fails."""
    try:
        with FORK_LOCK:
            DRIVER_ROUTINES.load_addresses(cache_directory)
            addresses = ENTRY_ROUTINES.load_addresses(cache_directory)
            _get_registration()
            callback = make_immortal(ffi.callback("uintptr_t(uintptr_t)", _handle_call))
            runtime_table.python_callback = get_address(callback)
            for name in records.PythonFunctions.get_fields():
                setattr(runtime_table.python, name, get_python_function_address(name))
            for name in records.LibcFunctions.get_fields():
                setattr(runtime_table.libc, name, get_address(getattr(libc, name)))
            # `relay` is last, because `connect` takes it to mean that the table is complete.
            routines = ("raise_pending_exception", "prepare", "invoke", "prepare_on_host", "add_spare_tensors", "relay")
            for name in routines:
                setattr(runtime_table, name, addresses[name])
    except Exception as error:
        return error.with_traceback(None)
    return None


@cache
def _create_python_prepare() -> int:
    """Return the address of a `Prepare` that needs no native routines, so that the nodes can still be reported."""

    def prepare(context: Any, struct: Any) -> int:
        return _call_reporting_errors(context, lambda: _delegates.prepare_subgraph(context, get_address(struct)))

    try:
        return get_address(make_immortal(ffi.callback("int(Context *, Delegate *)", prepare, error=abi.ERROR)))
    except MemoryError:  # cffi raises this when it cannot get executable memory.
        return get_address(libc.sched_yield)  # It claims no node, and returns success.


@cache
def _get_registration() -> Any:
    """Return the `TfLiteRegistration` of the nodes that replace partitions."""
    registration = make_immortal(ffi.new("Registration *", {"custom_name": _KERNEL_NAME, "version": 1}))
    registration.init = make_immortal(ffi.callback("uintptr_t(Context *, Subset *, size_t)", _init_node))
    for name in ("free", "prepare", "invoke"):
        setattr(registration, name, ffi.cast("void *", ENTRY_ROUTINES.load_addresses(None)[name]))
    return registration


def _init_node(context: Any, subset: Any, _length: int) -> int:
    """Register the partition for the nodes of `subset`, and return the new node's `user_data`."""
    partition = _delegates.pending_partitions[get_address(context)][subset.nodes.data[0]]
    PARTITIONS.register(partition)
    return partition.binding.address


def _handle_call(call_address: int) -> int:
    """Serve the `PythonCall` at `call_address`, and store its status there."""
    call = PythonCall.from_address(call_address)
    request = call.read(PythonCall.request)
    subject = call.read(PythonCall.subject)
    if request == records.FREE:  # The garbage collector can cause this at any point, so it must not wait for a lock.
        PARTITIONS.free(subject)
        return 0
    if request == records.RUN_WORKLOADS:  # Workloads of different interpreters may run at the same time.
        plan = PARTITIONS.get(subject).plans.current
        assert plan
        call.status = plan.run_workloads()
        python_threads.unregister_foreign_thread()
        return 0
    context = ffi.cast(_CONTEXT_POINTER, call.read(PythonCall.context))
    argument = call.read(PythonCall.argument)
    # An invoke cannot be abandoned halfway, so it keeps waiting for its program.
    is_invoking = request in (
        records.RETRY,
        records.CONSTANT_CHANGED,
        records.OUT_OF_RANGE,
        records.RANGE_MEASURED,
    ) or (request in (records.REPLAN, records.HOT_SHAPE) and argument)
    is_cancellable = call.read(PythonCall.is_relayed) and not is_invoking

    def serve() -> int:
        with cancel_when(lambda: is_cancellable and runtime_table.read(RuntimeTable.is_interrupted)):
            if request == records.CLAIM:
                return _delegates.prepare_subgraph(context, subject)
            return _dispatch_request(PARTITIONS.get(subject), request, argument)

    call.status = _call_reporting_errors(context, serve)
    python_threads.unregister_foreign_thread()
    return 0


def _dispatch_request(partition: Partition, request: int, argument: int) -> int:
    """Serve `request` for `partition`, and return a `TfLiteStatus`."""
    if request == records.REPORT_FAILURE:
        raise UnsupportedError(partition.describe_failure(argument))
    if request == records.RETRY:
        return abi.OK if partition.prepare_retry() else abi.ERROR
    if request == records.CONSTANT_CHANGED:
        partition.on_constant_changed()
    elif request in (records.OUT_OF_RANGE, records.RANGE_MEASURED):
        partition.on_range_result()
    elif request == records.HOT_SHAPE:
        partition.planner.on_hot_shape(ShapeHitCounter.from_address(argument))
    else:
        partition.select_plan()
        trim_cache()  # Only now has the load used all the cache entries that it needs.
    return abi.OK


def _call_reporting_errors(context: Any, function: Callable[[], int]) -> int:
    """Return the status from `function`, or report its exception to `context` as the host's own error."""
    with FORK_LOCK:
        try:
            return function()
        except BaseException as error:
            abi.report_error(context, str(error) if isinstance(error, UnsupportedError) else repr(error))
            return abi.ERROR


def _on_fork_in_child() -> None:
    runtime_table.main_thread = libc.pthread_self()


@atexit.register
def _on_exit() -> None:
    runtime_table.is_exiting = 1
    for partition in get_live_partitions():
        if partition.profiler:
            partition.profiler.print_once()


os.register_at_fork(after_in_child=_on_fork_in_child)
