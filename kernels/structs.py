"""Typed structs, which generated code and Python access through the same declarations.

A subclass of `Struct` declares each field once, and an instance of it is a typed pointer:

    class ListNode(Struct):
        value = Integer()
        next = PointerTo(lambda: ListNode)

An instance wraps either a `Pointer` of the kernel language or a `Location`. Over a `Pointer`, reading a field emits a
load and assigning to it emits a store. Over a `Location`, assigning to a field writes to memory immediately, and
`Struct.read` returns a field's value. In both cases mypy rejects an unknown field or a pointer to another struct.

A warm start fills records but generates no code, so this module does not import the kernel language at run time.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar, overload

import numpy as np

from ..graph.tensor import I32, I64, U8, Array, DType, round_up

if TYPE_CHECKING:
    from .language.builder import Callee, Function, Pointer, Value

RECORD_WORD_BYTES = 8
"""The size of an integer or a pointer in our own structs. It is the same on every machine, and so are their layouts."""

StructT = TypeVar("StructT", bound="Struct")
_LoadedT = TypeVar("_LoadedT")
_StoredT = TypeVar("_StoredT")


class Location:
    """A byte address at which Python accesses a struct, either in this process or in a relocatable image."""

    word_bytes: int
    """The pointer size of the machine that will read the struct."""

    def __add__(self, byte_count: int) -> Location:
        raise NotImplementedError

    def read_integer(self, size_bytes: int) -> int:
        """Return the signed integer of `size_bytes` bytes that is stored at this location."""
        raise NotImplementedError

    def write_integer(self, size_bytes: int, value: int | Location) -> None:
        """Store `value`, which is an integer or an address, in `size_bytes` bytes at this location."""
        raise NotImplementedError


class ProcessLocation(Location):
    """An address in this process. It holds a reference to `owner`, the object that owns the memory."""

    word_bytes = ctypes.sizeof(ctypes.c_void_p)
    _INTEGER_TYPES: Any = {1: ctypes.c_int8, 4: ctypes.c_int32, 8: ctypes.c_int64}  # noqa: RUF012

    def __init__(self, address: int, owner: object = None) -> None:
        self.address = address
        self.owner = owner

    def __int__(self) -> int:
        return self.address

    def __add__(self, byte_count: int) -> ProcessLocation:
        return type(self)(self.address + byte_count, self.owner)

    def read_integer(self, size_bytes: int) -> int:
        return int(self._INTEGER_TYPES[size_bytes].from_address(self.address).value)

    def write_integer(self, size_bytes: int, value: Any) -> None:
        self._INTEGER_TYPES[size_bytes].from_address(self.address).value = int(value)


class StructLayout(NamedTuple):
    """The size of a struct, and the offset and size in bytes of each field, by name."""

    size_bytes: int
    fields: dict[str, tuple[int, int]]


class Struct:
    """A pointer to a struct whose fields are the class's `Field` attributes. A subclass appends fields to its base."""

    def __init__(self, target: Pointer | Location) -> None:
        self._target = target

    def __add__(self: StructT, index: Value | int) -> StructT:
        """Return element `index` of the array of structs that starts at this one."""
        if isinstance(self._target, Location):
            assert isinstance(index, int)
            return type(self)(self._target + index * self.struct_bytes)
        return type(self)(self.pointer + (index if isinstance(index, int) else index.cast(I64)) * self.struct_bytes)

    @classmethod
    def allocate(cls: type[StructT], count: int = 1) -> StructT:
        """Return the first of `count` zeroed structs in this process. They live as long as the result does."""
        return cls.from_array(np.zeros(count * cls.get_size(ProcessLocation.word_bytes), U8))

    @classmethod
    def alloca(cls: type[StructT], function: Function) -> StructT:
        """Return an uninitialized struct on the stack of `function`."""
        return cls(function.alloca(U8, cls.get_size(function.word_dtype.itemsize)))

    @classmethod
    def from_array(cls: type[StructT], array: Array) -> StructT:
        """Return the struct at the start of `array`, which the result keeps alive."""
        return cls(ProcessLocation(array.ctypes.data, array))

    @classmethod
    def from_address(cls: type[StructT], address: Value | int) -> StructT:
        """Return the struct at `address`, which is a value in generated code or an address in this process."""
        return cls(ProcessLocation(address) if isinstance(address, int) else address.as_pointer(U8))

    @classmethod
    def get_fields(cls) -> dict[str, Field[Any, Any]]:
        """Return the fields by name, in the order of their declaration."""
        attributes = (item for base in reversed(cls.__mro__) for item in vars(base).items())
        return {name: attribute for name, attribute in attributes if isinstance(attribute, Field)}

    @classmethod
    @cache
    def get_layout(cls, word_bytes: int) -> StructLayout:
        """Return the layout on a machine with `word_bytes`-byte pointers. Only that of a C struct depends on it."""
        end = 0
        fields = {}
        for name, field in cls.get_fields().items():
            offset = round_up(end, field.alignment)
            fields[name] = (offset, field.size_bytes)
            end = offset + field.size_bytes
        return StructLayout(round_up(end, RECORD_WORD_BYTES), fields)

    @classmethod
    def get_size(cls, word_bytes: int = RECORD_WORD_BYTES) -> int:
        """Return the size in bytes on a machine with `word_bytes`-byte pointers."""
        return cls.get_layout(word_bytes).size_bytes

    @property
    def struct_bytes(self) -> int:
        """The size of the struct on the machine that this instance is for."""
        return self._layout.size_bytes

    def cast(self, struct_type: type[StructT]) -> StructT:
        """Return a pointer of type `struct_type` to the same address."""
        return struct_type(self._target)

    # Access from generated code.

    @property
    def pointer(self) -> Pointer:
        """The byte pointer to the struct in generated code."""
        if isinstance(self._target, Location):
            raise TypeError(f"this {type(self).__name__} is not in generated code; use `read` or `get_location`")
        return self._target.cast(U8)

    @property
    def function(self) -> Function:
        return self.pointer.function

    @property
    def address(self) -> Value:
        return self.pointer.address

    @property
    def is_null(self) -> Value:
        return self.pointer.is_null

    def get_pointer(self, field: Field[Any, Any]) -> Pointer:
        """Return a pointer to `field` of this struct, in generated code."""
        offset, size_bytes = self._layout.fields[field.name]
        pointer = self.pointer + offset
        if size_bytes < field.dtype.itemsize:  # A C pointer or `size_t` on a 32-bit machine.
            return pointer.as_words(field.dtype)
        return pointer.cast(field.dtype)

    # Access from Python.

    @property
    def location(self) -> Location:
        """The location of a struct that Python accesses."""
        if not isinstance(self._target, Location):
            raise TypeError(f"this {type(self).__name__} is in generated code, so Python cannot access it")
        return self._target

    @property
    def process_address(self) -> int:
        """The address of a struct in this process."""
        assert isinstance(self._target, ProcessLocation)
        return self._target.address

    def get_location(self, field: Field[Any, Any]) -> Location:
        """Return the location of `field` of this struct."""
        return self.location + self._layout.fields[field.name][0]

    def read(self, field: Field[Any, Any]) -> int:
        """Return the integer or the address that `field` of this struct holds."""
        offset, size_bytes = self._layout.fields[field.name]
        return (self.location + offset).read_integer(size_bytes)

    @property
    def _layout(self) -> StructLayout:
        if isinstance(self._target, Location):
            return self.get_layout(self._target.word_bytes)
        return self.get_layout(self._target.function.word_dtype.itemsize)


class Field(Generic[_LoadedT, _StoredT]):
    """A struct member that is read as `_LoadedT` and assigned a `_StoredT`."""

    name: str
    dtype: DType = np.dtype(np.uint64)
    """The type of the memory that the field occupies."""
    size_bytes = alignment = RECORD_WORD_BYTES

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, struct: None, owner: type) -> Field[_LoadedT, _StoredT]: ...
    @overload
    def __get__(self, struct: Struct, owner: type) -> _LoadedT: ...
    def __get__(self, struct: Struct | None, owner: type) -> Field[_LoadedT, _StoredT] | _LoadedT:
        return self if struct is None else self._load(struct)

    def __set__(self, struct: Struct, value: _StoredT) -> None:
        stored: Any = 0 if value is None else value
        if isinstance(struct._target, Location):
            if isinstance(stored, Struct):
                stored = stored.location
            elif isinstance(stored, np.ndarray):
                stored = stored.ctypes.data
            offset, size_bytes = struct._layout.fields[self.name]
            (struct._target + offset).write_integer(size_bytes, stored)
        else:
            value_or_number = getattr(stored, "address", stored)
            struct.get_pointer(self)[0] = int(stored) if isinstance(stored, int) else value_or_number.cast(self.dtype)

    def _load(self, struct: Struct) -> _LoadedT:
        raise NotImplementedError


_Address: TypeAlias = "Value | Pointer | Callee | Struct | Location | Array | int | None"


class Integer(Field["Value", "Value | int"]):
    """An integer of type `dtype`. An assigned value is converted to that type."""

    def __init__(self, dtype: DType = I64, alignment: int | None = None) -> None:
        self.dtype = dtype
        self.size_bytes = dtype.itemsize
        self.alignment = alignment or dtype.itemsize

    def _load(self, struct: Struct) -> Value:
        return struct.get_pointer(self)[0]


class DataPointer(Field["Pointer", _Address]):
    """A pointer to scalars of type `element_dtype`. Assigning an array does not keep the array alive."""

    def __init__(self, element_dtype: DType = U8) -> None:
        self._element_dtype = element_dtype

    def _load(self, struct: Struct) -> Pointer:
        return struct.get_pointer(self).load_pointer(self._element_dtype)


class PointerTo(Field[StructT, "StructT | None"]):
    """A pointer to a struct, or to the first of an array of them. Assigning a struct does not keep it alive.

    `get_struct_type` is a function so that it can return a class that is defined later.
    """

    def __init__(self, get_struct_type: Callable[[], type[StructT]]) -> None:
        self._get_struct_type = get_struct_type

    def _load(self, struct: Struct) -> StructT:
        if isinstance(struct._target, Location):
            return self._get_struct_type().from_address(struct.read(self))
        return self._get_struct_type()(struct.get_pointer(self).load_pointer(U8))


class FunctionPointer(Field["Callee", _Address]):
    """A pointer to a function whose result has type `returns`."""

    def __init__(self, returns: DType = I32) -> None:
        self._returns = returns

    def _load(self, struct: Struct) -> Callee:
        return struct.get_pointer(self).as_callee(self._returns)


class InlineArray(Field["Pointer", None]):
    """An embedded array of `count` scalars of type `dtype`, which is read as a pointer to its first element."""

    def __init__(self, dtype: DType, count: int = 1, alignment: int = RECORD_WORD_BYTES) -> None:
        self.dtype = dtype
        self.size_bytes = count * dtype.itemsize
        self.alignment = alignment

    def _load(self, struct: Struct) -> Pointer:
        return struct.get_pointer(self)


class InlineStruct(Field[StructT, None]):
    """An embedded array of `count` structs, which is read as a pointer to its first element.

    `reserved_bytes` replaces the size of a struct whose layout depends on the machine.
    """

    def __init__(self, struct_type: type[StructT], count: int = 1, reserved_bytes: int | None = None) -> None:
        self._struct_type = struct_type
        self.size_bytes = reserved_bytes or count * struct_type.get_size()

    def _load(self, struct: Struct) -> StructT:
        return self._struct_type(struct._target + struct._layout.fields[self.name][0])
