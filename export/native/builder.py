"""The builder with which an exported library's functions are emitted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...compiler.cpu.codegen.library_builder import LibraryFunctionBuilder, Operand
from ...compiler.cpu.codegen.shared_library import CODE_ADDRESS, DATA_ADDRESS
from ...delegate.host.structs import TfLiteContext
from ...delegate.native.records import FAILURE_MESSAGES, NO_MEMORY, RuntimeTable
from ...graph.tensor import I32, I64, U8
from ...kernels.language import Pointer, Value
from ...kernels.structs import Struct
from ..records import MESSAGE_BYTES, InstanceRecord, LibraryHeader

CONSTANTS_SYMBOL = "constants"
"""The symbol of the constants segment, whose address has a slot as those of the library's functions do."""
NO_MEMORY_MESSAGE = FAILURE_MESSAGES[NO_MEMORY]
_STANDARD_ERROR = 2


def extend_c_int(parameter: Value) -> Value:
    """Return the int64 value of `parameter`, a C `int` whose register has an undefined upper half."""
    return parameter.cast(I32).cast(I64)


class ExportBuilder(LibraryFunctionBuilder):
    """Emits one function of an exported library. Each `message` is a `printf` format for the `arguments` after it."""

    @property
    def runtime(self) -> RuntimeTable:
        """The table at the start of the data segment, which the loader fills in."""
        return RuntimeTable(self.data_segment)

    @property
    def code_segment(self) -> Pointer:
        return self.data_segment + (CODE_ADDRESS - DATA_ADDRESS)

    @property
    def constants_segment(self) -> Pointer:
        return self.get_symbol_slot(CONSTANTS_SYMBOL).load_pointer(U8)

    @property
    def header(self) -> LibraryHeader:
        return LibraryHeader(self.constants_segment)

    def return_if(self, condition: Value, result: Value | Pointer | Struct | int = 0) -> None:
        """Return `result` from the function if `condition`, which is unlikely, holds."""
        with self.function.if_then(condition, is_unlikely=True):
            self.function.emit_return(result)

    def set_error(self, instance: InstanceRecord, status: int, message: str, *arguments: Operand) -> None:
        """Store `status` and `message` as the last error of `instance`."""
        self.call_libc("snprintf", instance.message, MESSAGE_BYTES, message, *arguments)
        instance.status = status

    def fail_if(
        self, condition: Value, instance: InstanceRecord, status: int, message: str, *arguments: Operand
    ) -> None:
        """If `condition` holds, set the error of `instance` and return `status` from the function."""
        with self.function.if_then(condition, is_unlikely=True):
            self.set_error(instance, status, message, *arguments)
            self.function.emit_return(status)

    def print_message(self, message: str, *arguments: Operand) -> None:
        """Print a line to standard error."""
        self.call_libc("dprintf", _STANDARD_ERROR, f"NeonLite: {message}\n", *arguments)

    def warn_once(self, instance: InstanceRecord, message: str) -> None:
        """Print `message` unless `instance` has already printed a warning."""
        with self.function.if_then(instance.has_warned.equals(0)):
            self.print_message(message)
            instance.has_warned = True

    def report_to_host(self, context: TfLiteContext, text: Pointer) -> None:
        """Report the string `text` as the host's own error."""
        context.ReportError(context, self.get_string("NeonLite: %s"), text)

    @contextmanager
    def lock_mutex(self, mutex: Pointer) -> Iterator[None]:
        """Hold `mutex` during the body, which must not return from the function."""
        self.call_libc("pthread_mutex_lock", mutex)
        yield
        self.call_libc("pthread_mutex_unlock", mutex)
