"""Builds the functions and the data segment of a shared library."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....graph.tensor import I32, I64, Array, DType
from ....kernels.language import ADDRESS, Callee, Function, Pointer, Value
from ....kernels.native_functions import NativeFunction, Parameters
from ....kernels.structs import Struct
from .linker import ObjectFunction, link
from .shared_library import CODE_ADDRESS, DATA_ADDRESS

Operand = Value | Pointer | Struct | Callee | int | str
"""An argument of a C function. A `str` is passed as a null-terminated string."""
_DATA_SYMBOL = "data"


class LibraryData:
    """The data segment of a library: strings, static variables, and the slots that the loader fills with addresses."""

    def __init__(self, initial_contents: bytes) -> None:
        self.contents = bytearray(initial_contents)
        self.imports: dict[str, int] = {}
        """The offset of the slot for each imported symbol."""
        self.function_slots: dict[str, int] = {}
        """The offset of the slot for each of the library's own symbols."""
        self._named_offsets: dict[str, int] = {}

    def append(self, contents: bytes) -> int:
        """Append `contents`, padded to a multiple of 8 bytes, and return their offset."""
        offset = len(self.contents)
        self.contents.extend(contents + bytes(-len(contents) % 8))
        return offset

    def append_once(self, name: str, contents: bytes) -> int:
        """Return the offset of the data called `name`, after appending `contents` if there is none yet."""
        if name not in self._named_offsets:
            self._named_offsets[name] = self.append(contents)
        return self._named_offsets[name]

    def get_function_relocations(self, addresses: Mapping[str, int]) -> dict[int, int]:
        """Return the address to store at the offset of each function slot, given `addresses` by symbol."""
        return {offset: addresses[symbol] for symbol, offset in self.function_slots.items()}


def link_library_functions(functions: Mapping[str, ObjectFunction]) -> tuple[Array, dict[str, int]]:
    """Link `functions`, which are keyed by symbol. Return the code, and each function's address in the library."""
    code, offsets = link(list(functions.values()), {_DATA_SYMBOL: DATA_ADDRESS - CODE_ADDRESS})
    return code, {symbol: CODE_ADDRESS + offset for symbol, offset in zip(functions, offsets)}


class LibraryFunctionBuilder:
    """Emits one function of a library, and adds the strings and slots that it needs to `library_data`."""

    def __init__(self, function: Function, library_data: LibraryData) -> None:
        self.function = function
        self.data_segment = function.declare_external(_DATA_SYMBOL)
        self._library_data = library_data

    def get_string(self, text: str) -> Pointer:
        """Return a pointer to `text` as a null-terminated string."""
        return self.data_segment + self._library_data.append_once(f'"{text}"', f"{text}\0".encode())

    def get_static(self, name: str, size_bytes: int = 8) -> Pointer:
        """Return a pointer to the zero-initialized variable `name`, which all the library's functions share."""
        return (self.data_segment + self._library_data.append_once(name, bytes(size_bytes))).cast(I64)

    def get_symbol_slot(self, symbol: str) -> Pointer:
        """Return a pointer to the slot that holds the address of the library's own `symbol`."""
        return self._get_slot(self._library_data.function_slots, symbol)

    def get_callee(self, native_function: NativeFunction[...]) -> Callee:
        """Return a reference to `native_function`, which must be linked into the library."""
        return self.get_symbol_slot(native_function.symbol).as_callee(I64)

    def get_libc_callee(self, name: str, returns: DType = ADDRESS) -> Callee:
        """Return a reference to the C library's function `name`, whose result has type `returns`."""
        return self._get_slot(self._library_data.imports, name).as_callee(returns)

    def call(
        self, native_function: NativeFunction[Parameters], *args: Parameters.args, **_: Parameters.kwargs
    ) -> Value:
        """Call `native_function` with the positional `args`, and return its result as an int64."""
        operands: Any = args
        return self.get_callee(native_function)(*operands)

    def call_libc(self, name: str, *operands: Operand, returns: DType = ADDRESS) -> Value:
        """Call the C library's function `name`, whose result has type `returns`."""
        return self.get_libc_callee(name, returns)(*map(self.lower_operand, operands))

    def copy_through_pipe(self, destination: Pointer, source: Pointer, byte_count: int) -> Value:
        """Copy `byte_count` bytes with system calls, which fail with EFAULT where a load or a store would crash.

        Nothing is copied if `source` is unreadable or no pipe is available. Return whether `destination` has faulted.
        """
        function = self.function
        pipe = function.alloca(I32, 2)
        received_bytes = function.make_variable(0, I32)
        with function.if_then(self.call_libc("pipe", pipe, returns=I32).equals(0)):
            with function.if_then(self.call_libc("write", pipe[1], source, byte_count, returns=I32).equals(byte_count)):
                received_bytes[0] = self.call_libc("read", pipe[0], destination, byte_count, returns=I32)
            self.call_libc("close", pipe[0])
            self.call_libc("close", pipe[1])
        return received_bytes[0] < 0

    def lower_operand(self, operand: Operand) -> Value | Pointer | Struct | Callee | int:
        """Return `operand`, or a pointer to it if it is a string."""
        return self.get_string(operand) if isinstance(operand, str) else operand

    def _get_slot(self, slot_offsets: dict[str, int], symbol: str) -> Pointer:
        if symbol not in slot_offsets:
            slot_offsets[symbol] = self._library_data.append(bytes(8))
        return (self.data_segment + slot_offsets[symbol]).cast(I64)
