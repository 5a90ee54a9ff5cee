"""The native code through which the host's calls enter Python.

An exception cannot propagate through the host, and a signal handler may raise one wherever the main thread runs Python.
So the main thread runs none of our Python code: it passes each call to another thread, and runs only the program's
signal handlers while it waits. An exception from a handler cancels the work, and is raised again as soon as the host
has returned.
"""

from __future__ import annotations

from ...graph.tensor import I32, I64
from ...kernels.language import Function, Pointer, Value
from ...kernels.native_functions import define_native_function
from ..host.abi import ERROR
from ..host.structs import TfLiteContext, TfLiteDelegate
from .records import FREE, BindingRecord, PythonCall, RuntimeTable

SIGNAL_CHECK_NANOSECONDS = 20_000_000
_CLOCK_REALTIME = 0


def call_python(
    runtime: RuntimeTable,
    request: int,
    context: TfLiteContext,
    subject: BindingRecord | TfLiteDelegate,
    argument: Value | int = 0,
) -> Value:
    """Emit a `PythonCall` with these fields, and return its int32 status."""
    call = PythonCall.alloca(runtime.function)
    call.request = request
    call.context = context
    call.subject = subject
    call.argument = argument
    call.is_relayed = False
    call.status = ERROR
    runtime.relay(runtime, call)
    return call.status.cast(I32)


@define_native_function("entry.relay")
def relay_to_python(function: Function, runtime: RuntimeTable, call: PythonCall) -> None:
    """Run Python's callback on `call`: on a new thread if this is the main thread, and otherwise on this one."""
    libc, python = runtime.libc, runtime.python
    thread = function.alloca(I64)
    is_free = call.request.equals(FREE)

    def call_on_this_thread_if(condition: Value) -> None:
        with function.if_then(condition):
            call.is_relayed = False
            runtime.python_callback(call)
            function.emit_return()

    # A Python that is shutting down runs no other thread, and may be gone by the time that a C host frees a node.
    with function.if_then(runtime.is_exiting.differs(0) & is_free):
        function.emit_return()
    call_on_this_thread_if(libc.pthread_self().differs(runtime.main_thread) | runtime.is_exiting.differs(0))
    call.is_relayed = True
    call_on_this_thread_if(libc.pthread_create(thread, 0, runtime.python_callback, call).differs(0))

    gil_state = python.PyGILState_Ensure()
    with function.while_true() as loop:
        thread_state = python.PyEval_SaveThread()
        join_error = libc.pthread_timedjoin_np(thread[0], 0, _compute_next_deadline(runtime))
        python.PyEval_RestoreThread(thread_state)
        loop.break_if(join_error.equals(0))
        # A node may be freed while another exception is propagating.
        with function.if_then(~is_free & runtime.is_interrupted.equals(0)):
            _run_signal_handlers(runtime)
    python.PyGILState_Release(gil_state)


@define_native_function("entry.raise_pending_exception")
def raise_pending_exception(function: Function, runtime: RuntimeTable) -> None:
    """Raise the exception saved in `runtime`. Python calls this before the main thread's next instruction."""
    runtime.is_interrupted = False
    runtime.python.PyErr_Restore(runtime.exception_type, runtime.exception, runtime.traceback)
    function.emit_return(-1)


def _run_signal_handlers(runtime: RuntimeTable) -> None:
    """Run the pending signal handlers. If one raises an exception, save it and schedule `raise_pending_exception`."""
    with runtime.function.if_then(runtime.python.PyErr_CheckSignals() < 0):
        fields = (RuntimeTable.exception_type, RuntimeTable.exception, RuntimeTable.traceback)
        runtime.python.PyErr_Fetch(*map(runtime.get_pointer, fields))
        runtime.is_interrupted = True
        runtime.python.Py_AddPendingCall(runtime.raise_pending_exception, runtime)


def _compute_next_deadline(runtime: RuntimeTable) -> Pointer:
    """Return a `struct timespec` that is `SIGNAL_CHECK_NANOSECONDS` in the future."""
    deadline = runtime.function.alloca(I64, 2)
    runtime.libc.clock_gettime(_CLOCK_REALTIME, deadline)
    nanoseconds = deadline[1] + SIGNAL_CHECK_NANOSECONDS
    deadline[0] += nanoseconds // 10**9
    deadline[1] = nanoseconds % 10**9
    return deadline
