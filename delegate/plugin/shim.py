"""The plugin library's native code. It finds Python, starts it if the program has none, and forwards the call to it."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ...compiler.cpu.codegen.library_builder import (
    LibraryData,
    LibraryFunctionBuilder,
    Operand,
    link_library_functions,
)
from ...compiler.cpu.codegen.linker import ObjectFunction
from ...compiler.cpu.codegen.llvm import compile_to_object
from ...compiler.cpu.codegen.shared_library import DATA_ADDRESS, SharedLibrary
from ...graph.tensor import I32, I64, U8, DType
from ...kernels.language import ADDRESS, Pointer, Value
from ...kernels.native_functions import NativeFunction, define_native_function
from ...kernels.structs import DataPointer, FunctionPointer, InlineArray, Integer, Struct
from ...kernels.targets import Target
from ...runtime.process import cpython
from ...runtime.process.forks import build_import_script
from ..host.structs import TfLiteDelegate
from .constants import ENVIRONMENT_ADDRESS_KEY, RUNTIME_DIRECTORY_KEY

_NEEDED_LIBRARIES = ("libc.so.6", "libdl.so.2", "libpthread.so.0")
_RTLD_NOW_GLOBAL_NODELETE = 0x2 | 0x100 | 0x1000
_STANDARD_ERROR = 2
_SIGINT = 2
_SIG_BLOCK, _SIG_SETMASK = 0, 2
_SIGNAL_STRUCT_BYTES = 256
"""An upper bound on the size of a `sigset_t` or a `struct sigaction`."""
_SCRIPT_OUTPUT_BYTES = 8192
_ADDRESS_TEXT_BYTES = 24
_PY_FILE_INPUT = 257

_ACCELERATOR_DEFINITION = struct.Struct("4H 192x 8x")
"""LiteRT's `LiteRtAcceleratorDef`: its size, its version and its methods. The address of our deleter follows it."""
_LITERT_RUNTIME_DIRECTORY_TAG = 22
_LITERT_HARDWARE_CPU = 1
_LITERT_INVALID_ARGUMENT = 1

_NO_PYTHON_MESSAGE = (
    "NeonLite: no Python with a shared libpython was found. Install that library (libpython3.X on Debian), "
    "or set NEONLITE_PYTHON to the Python that NeonLite is installed in."
)
_NO_PACKAGE_MESSAGE = "NeonLite: this process's Python cannot import neonlite, for the reason that it has printed."
_FACTORY_FUNCTION = "create_delegate"
_IMPORT_SCRIPT = build_import_script(f"{__package__}.delegate_factory", _FACTORY_FUNCTION)


class _CreateRequest(Struct):
    """The arguments of the Python function that creates a delegate, and its result."""

    keys = DataPointer()
    values = DataPointer()
    option_count = Integer()
    report_error = FunctionPointer()
    main_thread = Integer()
    delegate = DataPointer()


class _LiteRtRuntimeContext(Struct):
    """The functions that LiteRT offers to an accelerator. The plugin library exists only for 64-bit machines."""

    unused = InlineArray(I64, 13)
    get_environment_options = FunctionPointer()
    get_option = FunctionPointer()
    more_unused = InlineArray(I64, 3)
    wrap_delegate = FunctionPointer()


class _ShimBuilder(LibraryFunctionBuilder):
    """A builder that can also call Python's C API."""

    def find_symbol(self, name: str) -> Value:
        """Return the address of the global symbol `name`, or 0."""
        return self.call_libc("dlsym", 0, name)

    def call_python_api(self, name: str, *operands: Operand, returns: DType = ADDRESS) -> Value:
        """Call Python's C function `name`. It is looked up at each call, so that one library serves every version."""
        callee = self.function.make_variable(self.find_symbol(name)).as_callee(returns)
        return callee(*map(self.lower_operand, operands))

    def make_array(self, *operands: Operand) -> Pointer:
        """Return a stack array with a word for each of `operands`."""
        array = self.function.alloca(ADDRESS, len(operands))
        for index, operand in enumerate(operands):
            array[index] = self.lower_operand(operand)
        return array


def build_plugin_library(target: Target) -> SharedLibrary:
    """Build the library for `target`. It is both an external delegate and a LiteRT accelerator."""
    methods: list[NativeFunction[...]] = [_get_name, _get_version, _get_hardware, _is_jit_compiler, _create_accelerator]
    definition_bytes = _ACCELERATOR_DEFINITION.size - 8
    data = LibraryData(_ACCELERATOR_DEFINITION.pack(definition_bytes, 1, 0, 0))
    for word_index, method in enumerate(methods, 1):
        data.function_slots[method.symbol] = 8 * word_index
    data.function_slots[_destroy_delegate.symbol] = definition_bytes

    exported: list[NativeFunction[...]] = [_create_delegate, _destroy_delegate]
    objects = {}
    for native_function in (_handle_request, *exported, *methods):
        function = native_function.build(target.machine, make_builder=partial(_ShimBuilder, library_data=data))
        objects[native_function.symbol] = ObjectFunction(
            compile_to_object(str(function.module), *target.llvm_arguments)
        )
    code, addresses = link_library_functions(objects)
    exports = {native_function.symbol: addresses[native_function.symbol] for native_function in exported}
    return SharedLibrary(
        target.machine,
        [code],
        bytes(data.contents),
        exports | {"LiteRtAcceleratorImpl": DATA_ADDRESS},
        data.imports,
        data.get_function_relocations(addresses),
        _NEEDED_LIBRARIES,
        is_nodelete=True,
    )


@define_native_function("tflite_plugin_create_delegate")
def _create_delegate(builder: _ShimBuilder, keys: Pointer, values: Pointer, count: Value, report_error: Value) -> None:
    # Python's own loader passes `count` as a 32-bit int.
    builder.function.emit_return(_request_delegate(builder, keys, values, count & 2**31 - 1, report_error))


@define_native_function("tflite_plugin_destroy_delegate")
def _destroy_delegate(builder: _ShimBuilder, delegate: TfLiteDelegate) -> None:
    """Mark `delegate` as destroyed without calling Python, which may already have ended."""
    with builder.function.if_then(~delegate.is_null):
        delegate.is_destroyed = True


def _request_delegate(
    builder: _ShimBuilder, keys: Pointer, values: Pointer, option_count: Value | int, report_error: Value | None
) -> Pointer:
    """Have Python create a delegate with the options in `keys` and `values`. Return it, or null after an error.

    An exception cannot propagate through the loader, and a signal handler may raise one wherever Python's main thread
    runs Python. So that thread passes the work to another, and runs its handlers after the loader has returned.
    """
    function = builder.function
    request = _CreateRequest.alloca(function)
    request.keys = keys
    request.values = values
    request.option_count = option_count
    request.report_error = report_error
    request.main_thread = 0
    request.delegate = None

    start_lock = builder.get_static("start_lock")
    with function.while_true() as loop:
        loop.break_if(start_lock.atomic_update("xchg", 1).equals(0))
        builder.call_libc("usleep", 1000)
    _start_python(builder)
    start_lock.atomic_update("xchg", 0)
    with function.if_then(~_is_python_loaded(builder)):
        _report_error(builder, request, _NO_PYTHON_MESSAGE)
        function.emit_return(0)

    gil_state = builder.call_python_api("PyGILState_Ensure")
    is_handled = function.make_variable(0)
    with function.if_then(builder.call_python_api(cpython.IS_MAIN_THREAD_FUNCTION, returns=I32).differs(0)):
        request.main_thread = builder.call_libc("pthread_self")
        with function.if_then(~_is_import_locked(builder)):
            thread_state = builder.call_python_api("PyEval_SaveThread")
            thread = function.alloca(I64)
            start_routine = builder.get_callee(_handle_request)
            error = builder.call_libc("pthread_create", thread, 0, start_routine, request, returns=I32)
            with function.if_then(error.equals(0)):
                builder.call_libc("pthread_join", thread[0], 0)
                is_handled[0] = 1
            builder.call_python_api("PyEval_RestoreThread", thread_state)
    with function.if_then(is_handled[0].equals(0)):
        builder.call(_handle_request, request)
    builder.call_python_api("PyGILState_Release", gil_state)
    return request.delegate


def _is_python_loaded(builder: _ShimBuilder) -> Value:
    return builder.find_symbol("Py_IsInitialized").differs(0)


def _is_import_locked(builder: _ShimBuilder) -> Value:
    """Return whether the import lock is held, as in an import hook. No other thread can then import."""
    module = builder.call_python_api("PyImport_ImportModule", cpython.IMPORT_LOCK_MODULE)
    result = builder.call_python_api("PyObject_CallMethod", module, "lock_held", 0)
    is_locked = result.equals(builder.find_symbol(cpython.TRUE_SYMBOL))
    for reference in (result, module):
        builder.call_python_api("Py_DecRef", reference)
    return is_locked


@define_native_function("handle_request")
def _handle_request(builder: _ShimBuilder, request: _CreateRequest) -> None:
    """Import the package, call its function that creates a delegate, and store the result in `request`."""
    function, call_python_api = builder.function, builder.call_python_api
    gil_state = call_python_api("PyGILState_Ensure")
    namespace = call_python_api("PyDict_New")
    import_result = call_python_api("PyRun_StringFlags", _IMPORT_SCRIPT, _PY_FILE_INPUT, namespace, namespace, 0)
    with function.if_then(import_result.differs(0)):
        create = call_python_api("PyDict_GetItemString", namespace, _FACTORY_FUNCTION)
        arguments = (request.keys, request.values, request.option_count, request.report_error, request.main_thread)
        result = call_python_api("PyObject_CallFunction", create, "K" * len(arguments), *arguments)
        with function.if_then(result.differs(0)):
            request.delegate = call_python_api("PyLong_AsVoidPtr", result)
        call_python_api("Py_DecRef", result)
    for reference in (import_result, namespace):
        call_python_api("Py_DecRef", reference)
    with function.if_then(call_python_api("PyErr_Occurred").differs(0)):
        call_python_api("PyErr_Print")
        _report_error(builder, request, _NO_PACKAGE_MESSAGE)
    call_python_api("PyGILState_Release", gil_state)


def _report_error(builder: _ShimBuilder, request: _CreateRequest, message: str) -> None:
    # TensorFlow Lite's own loader passes no error callback.
    with builder.function.if_then(request.report_error.is_null) as no_callback:
        builder.call_libc("write", _STANDARD_ERROR, f"{message}\n", len(message.encode()) + 1)
    with no_callback.otherwise():
        request.report_error(builder.get_string(message))


def _start_python(builder: _ShimBuilder) -> None:
    """Start Python unless it is running. It is never finalized, since delegates may be used until the process ends."""
    function, call_python_api = builder.function, builder.call_python_api
    is_running = function.make_variable(0, I32)
    with function.if_then(_is_python_loaded(builder)):
        is_running[0] = call_python_api("Py_IsInitialized", returns=I32)
    with function.if_then(is_running[0].equals(0)), _block_signals(builder):
        program_path = _locate_python(builder)
        with function.if_then(~_is_python_loaded(builder) & program_path[0].differs(0)):
            libpython_path = program_path + (builder.call_libc("strlen", program_path) + 1)
            builder.call_libc("dlopen", libpython_path, _RTLD_NOW_GLOBAL_NODELETE)
        with function.if_then(_is_python_loaded(builder)):
            # Python finds its virtual environment from its program name.
            call_python_api("Py_SetProgramName", call_python_api("Py_DecodeLocale", program_path, 0))
            # The first import of `_signal` installs Python's handler of Ctrl-C. So import it now, and undo that.
            saved_action = function.alloca(U8, _SIGNAL_STRUCT_BYTES)
            builder.call_libc("sigaction", _SIGINT, 0, saved_action)
            call_python_api("Py_InitializeEx", 0)
            call_python_api("Py_DecRef", call_python_api("PyImport_ImportModule", cpython.SIGNAL_MODULE))
            builder.call_libc("sigaction", _SIGINT, saved_action, 0)
            call_python_api("PyEval_SaveThread")


@contextmanager
def _block_signals(builder: _ShimBuilder) -> Iterator[None]:
    """Block all signals, so that none interrupts a system call or finds Python's handler instead of the program's."""
    all_signals = builder.function.alloca(U8, _SIGNAL_STRUCT_BYTES)
    saved_mask = builder.function.alloca(U8, _SIGNAL_STRUCT_BYTES)
    builder.call_libc("sigfillset", all_signals)
    builder.call_libc("pthread_sigmask", _SIG_BLOCK, all_signals, saved_mask)
    yield
    builder.call_libc("pthread_sigmask", _SIG_SETMASK, saved_mask, 0)


def _locate_python(builder: _ShimBuilder) -> Pointer:
    """Run `locate.sh` and return its output: the null-terminated paths of Python and of libpython, or else zeros."""
    function = builder.function
    output = function.alloca(U8, _SCRIPT_OUTPUT_BYTES)
    builder.call_libc("memset", output, 0, _SCRIPT_OUTPUT_BYTES)
    library_info = function.alloca(ADDRESS, 4)  # A `Dl_info`, which starts with the path of this library.
    builder.call_libc("dladdr", builder.data_segment, library_info)
    pipe = function.alloca(I32, 2)
    with function.if_then(builder.call_libc("pipe", pipe, returns=I32).equals(0)):
        read_end, write_end = pipe[0], pipe[1]
        descriptor_text = function.alloca(U8, 16)
        builder.call_libc("snprintf", descriptor_text, 16, "%d", write_end)
        script = Path(__file__).with_name("locate.sh").read_text("utf-8")
        arguments = builder.make_array("sh", "-c", script, "neonlite", library_info[0], descriptor_text, 0)
        environment = builder.find_symbol("environ").as_pointer(ADDRESS)[0]
        child_pid = function.alloca(I32)
        error = builder.call_libc("posix_spawn", child_pid, "/bin/sh", 0, 0, arguments, environment, returns=I32)
        builder.call_libc("close", write_end)
        with function.if_then(error.equals(0)):
            builder.call_libc("read", read_end, output, _SCRIPT_OUTPUT_BYTES - 2)
            builder.call_libc("waitpid", child_pid[0], 0, 0)
        builder.call_libc("close", read_end)
    return output


# The methods of a LiteRT accelerator. Each returns a status, and stores its answer in `result`.


@define_native_function("get_name")
def _get_name(builder: _ShimBuilder, _accelerator: Pointer, result: Pointer) -> None:
    result.cast(ADDRESS)[0] = builder.get_string("NeonLite")


@define_native_function("get_version")
def _get_version(_builder: _ShimBuilder, _accelerator: Pointer, result: Pointer) -> None:
    for index, number in enumerate((1, 0, 0)):
        result.cast(I32)[index] = number


@define_native_function("get_hardware")
def _get_hardware(_builder: _ShimBuilder, _accelerator: Pointer, result: Pointer) -> None:
    result.cast(I32)[0] = _LITERT_HARDWARE_CPU


@define_native_function("is_jit_compiler")
def _is_jit_compiler(_builder: _ShimBuilder, _accelerator: Pointer, result: Pointer) -> None:
    """Answer yes, so that LiteRT applies the delegate only to a model that may run on the CPU."""
    result[0] = 1


@define_native_function("create_accelerator")
def _create_accelerator(
    builder: _ShimBuilder,
    runtime: _LiteRtRuntimeContext,
    environment: Pointer,
    _accelerator: Pointer,
    _options: Pointer,
    result: Pointer,
) -> None:
    """Create the delegate for `environment`, and wrap it for LiteRT."""
    function = builder.function
    result.cast(ADDRESS)[0] = 0
    options = function.alloca(ADDRESS)
    directory_option = builder.make_array(0, "")  # A `LiteRtAny`: a type tag, and then the string.
    with function.if_then(runtime.get_environment_options(environment, options).equals(0)):
        runtime.get_option(options[0], _LITERT_RUNTIME_DIRECTORY_TAG, directory_option)
    address_text = function.alloca(U8, _ADDRESS_TEXT_BYTES)
    builder.call_libc("snprintf", address_text, _ADDRESS_TEXT_BYTES, "%p", environment)
    keys = builder.make_array(RUNTIME_DIRECTORY_KEY, ENVIRONMENT_ADDRESS_KEY)
    delegate = _request_delegate(builder, keys, builder.make_array(directory_option[1], address_text), 2, None)
    with function.if_then(delegate.is_null):
        function.emit_return(_LITERT_INVALID_ARGUMENT)
    function.emit_return(runtime.wrap_delegate(delegate, builder.get_callee(_destroy_delegate), result))
