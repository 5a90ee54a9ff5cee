"""The IR builder: values, pointers, and the functions that they emit into.

These classes share a module because each creates instances of the others.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ...graph.tensor import BOOL, F32, F64, I32, I64, U8, DType, round_up
from ..machines import ARMV7, MACHINES
from .ir_format import ADDRESS, BFLOAT16, U32, format_constant, format_shuffle_mask, format_type, get_bit_width

MAX_LOCAL_BYTES = 16 * 1024
"""Limit on the sum of a function's stack allocations. Register spills and the callers' frames come on top of it."""
_CACHE_LINE_BYTES = 64
_UNLIKELY_METADATA = ', !prof !{!"branch_weights", i32 1, i32 99}'
_FIRST_SUBROUTINE_REGISTER = 10**6
_UINT32_RANGE = 2.0**32


class Value:
    """A scalar, or a vector whose length is a power of two. Operators broadcast scalars and Python numbers."""

    __slots__ = ("dtype", "function", "lanes", "name", "number", "parts", "type")

    def __init__(
        self, function: Function, name: str, dtype: DType, lanes: int = 1, number: float | None = None
    ) -> None:
        self.function = function
        self.dtype = dtype
        self.lanes = lanes
        self.type = format_type(dtype, lanes)
        self.name = name
        """The name of the IR register, or the text of a constant."""
        self.number = number
        """The value of a scalar constant, and otherwise None."""
        self.parts: tuple[Value, ...] = ()
        """Values whose concatenation is known to have the same bits. Reusing them keeps the IR short."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "add", "fadd")

    def __sub__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "sub", "fsub")

    def __mul__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "mul", "fmul")

    __rmul__ = __mul__

    def __floordiv__(self, other: Number) -> Value:
        """Divide two integers that are not negative."""
        return self._emit_arithmetic(other, "udiv")

    def __neg__(self) -> Value:
        return self._emit_same_type(f"fneg {self}") if self.dtype.kind == "f" else self.constant_like(0) - self

    def __abs__(self) -> Value:
        return self.call_intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __truediv__(self, other: Number) -> Value:
        """Divide by `other`. An integer quotient is rounded towards zero."""
        return self._emit_arithmetic(other, "sdiv" if self._is_signed else "udiv", "fdiv")

    def __mod__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "srem" if self._is_signed else "urem")

    def __and__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "and")

    def __or__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "or")

    def __xor__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "xor")

    def __lshift__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "shl")

    def __rshift__(self, other: Number) -> Value:
        return self._emit_arithmetic(other, "ashr" if self._is_signed else "lshr")

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Number) -> Value:
        return self._emit_comparison("lt", other)

    def __le__(self, other: Number) -> Value:
        return self._emit_comparison("le", other)

    def __gt__(self, other: Number) -> Value:
        return self._emit_comparison("gt", other)

    def equals(self, other: Number) -> Value:
        return self._emit_comparison("eq", other)

    def differs(self, other: Number) -> Value:
        """Return whether two integers differ. For floats use `~equals`, which is also true for NaN."""
        return self._emit_comparison("ne", other)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot decide what is generated: use Function.if_then or select")

    def reduce_or(self) -> Value:
        """Return whether any lane of this boolean vector is true."""
        return self.function.call_intrinsic(f"vector.reduce.or.{self.type_name}", [self], BOOL)

    def select(self, if_true: Value, if_false: Number) -> Value:
        """Return `if_true` in each lane where this condition holds, and `if_false` in the others."""
        condition, if_true, if_false = broadcast_values(self, if_true, if_true.constant_like(if_false))
        return if_true._emit_same_type(f"select {condition}, {if_true}, {if_false}")

    def cast(self, dtype: DType) -> Value:
        """Convert each lane to `dtype`. Integers wrap, and floats are truncated to integers."""
        if dtype == self.dtype:
            return self
        if self.dtype == BOOL and dtype.kind == "f":
            return self.select(self.function.make_constant(1, dtype), 0)
        if dtype.kind == "f" and self._is_wider_than_word(self.dtype):
            return _convert_int64_to_float(self, dtype)
        if self.dtype.kind == "f" and self._is_wider_than_word(dtype):
            return _convert_float_to_int64(self)
        is_widening = get_bit_width(dtype) > get_bit_width(self.dtype)
        if self.dtype.kind == "f" and (dtype.kind == "f" or dtype == BFLOAT16):
            opcode = "fpext" if is_widening else "fptrunc"
        elif self.dtype.kind == "f":
            opcode = "fptoui" if dtype == U32 else "fptosi"
        elif dtype.kind == "f":
            opcode = "sitofp" if self._is_signed else "uitofp"
        elif is_widening:
            opcode = "sext" if self._is_signed else "zext"
        else:
            opcode = "trunc"
        return self._emit_conversion(opcode, dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Value:
        """Reinterpret the bits as however many lanes of `dtype` they fill."""
        if dtype == self.dtype:
            return self
        source = self.parts[0] if len(self.parts) == 1 else self
        bitcasts = self.function.block.bitcasts
        if (source, dtype) not in bitcasts:
            lanes = self.lanes * get_bit_width(self.dtype) // get_bit_width(dtype)
            bitcasts[source, dtype] = source._emit_conversion("bitcast", dtype, lanes).set_parts(source)
        return bitcasts[source, dtype]

    def set_parts(self, *parts: Value) -> Value:
        """Record that this value is the concatenation of `parts`, and return it."""
        self.parts = parts
        return self

    def constant_like(self, number: Number) -> Value:
        """Return `number` as a constant of this value's type. A `Value` is returned unchanged."""
        return number if isinstance(number, Value) else self.function.make_constant(number, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        """Broadcast a scalar to `lanes` lanes. A vector is returned unchanged."""
        if self.lanes > 1 or lanes == 1:
            return self
        if self.number is not None:
            return self.function.make_constant(self.number, self.dtype, lanes)
        return self.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Select `lanes` from this vector followed by `other`. Without `other`, lanes past the end are undefined."""
        if self.lanes == 1 < len(lanes) and other is None:  # LLVM recognizes this form as a broadcast.
            vector = Value(self.function, "undef", self.dtype, len(lanes)).insert_lane(0, self)
            return vector.shuffle([0] * len(lanes))
        vector_type = self.type if self.lanes > 1 else f"<1 x {self.type}>"
        first = self._get_vector_name()
        second = "undef" if other is None else other._get_vector_name()
        if len(lanes) == 1:
            source_index, lane = divmod(lanes[0], self.lanes)
            source = (first, second)[source_index]
            return self.function.emit_value(f"extractelement {vector_type} {source}, i32 {lane}", self.dtype)
        mask = format_shuffle_mask(tuple(lanes), 2 * self.lanes)
        instruction = f"shufflevector {vector_type} {first}, {vector_type} {second}, {mask}"
        return self.function.emit_value(instruction, self.dtype, len(lanes))

    def resize(self, lanes: int) -> Value:
        """Truncate this vector to `lanes` lanes, or pad it with undefined lanes."""
        if lanes == self.lanes:
            return self
        if len(self.parts) > 1 and lanes <= self.lanes // 2:
            return self.parts[0].resize(lanes)
        return self.shuffle(range(lanes))

    def split(self, lanes: int) -> list[Value]:
        """Split this vector into vectors of exactly `lanes` lanes. A shorter vector is padded."""
        if self.lanes <= lanes:
            return [self.resize(lanes)]
        if len(self.parts) > 1:
            return [vector for part in self.parts for vector in part.split(lanes)]
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def insert_lane(self, lane: int, scalar: Value) -> Value:
        return self._emit_same_type(f"insertelement {self}, {scalar}, i32 {lane}")

    def make_opaque(self, register_class: str) -> Value:
        """Return this value in a register of `register_class`, hiding its origin from LLVM. It costs no instruction."""
        return self._emit_same_type(f'call {self.type} asm "", "={register_class},0"({self})')

    def as_pointer(self, dtype: DType) -> Pointer:
        return self.function.emit_pointer(f"inttoptr {self} to ptr", dtype)

    def call_intrinsic(self, name: str, *others: Number) -> Value:
        """Apply the portable LLVM intrinsic `name`, such as `sadd.sat`, whose result has its operands' type."""
        args = broadcast_values(self, *map(self.constant_like, others))
        return self.function.call_intrinsic(f"{name}.{args[0].type_name}", args, self.dtype, args[0].lanes)

    @property
    def type_name(self) -> str:
        """The suffix for this type in the name of an LLVM intrinsic, such as `v4f32`."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{get_bit_width(self.dtype)}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def _is_signed(self) -> bool:
        return bool(self.dtype.kind == "i")

    def _is_wider_than_word(self, dtype: DType) -> bool:
        """Return whether `dtype` is an integer type that does not fit in one of the machine's registers."""
        return dtype.kind != "f" and dtype.itemsize > self.function.word_dtype.itemsize

    def _emit_same_type(self, instruction: str) -> Value:
        return self.function.emit_value(instruction, self.dtype, self.lanes)

    def _emit_conversion(self, opcode: str, dtype: DType, lanes: int) -> Value:
        result_type = format_type(dtype, lanes)
        if result_type == self.type:  # LLVM's integer types have no sign, so a change of sign needs no instruction.
            return Value(self.function, self.name, dtype, lanes, self.number)
        return self.function.emit_value(f"{opcode} {self} to {result_type}", dtype, lanes)

    def _get_vector_name(self) -> str:
        if self.lanes > 1:
            return self.name
        return self.function.emit(f"insertelement <1 x {self.type}> undef, {self}, i32 0")

    def _broadcast_with(self, other: Number) -> tuple[Value, Value]:
        other = self.constant_like(other)
        return (self, other) if self.lanes == other.lanes else (self.splat(other.lanes), other.splat(self.lanes))

    def _emit_arithmetic(self, other: Number, integer_opcode: str, float_opcode: str = "") -> Value:
        left, right = self._broadcast_with(other)
        if integer_opcode.endswith(("div", "rem")) and self._is_wider_than_word(self.dtype):
            is_shift = right.number is not None and right.number > 0 and int(right.number).bit_count() == 1
            if not is_shift:
                return _divide_int64(left, right, integer_opcode)
        opcode = float_opcode if self.dtype.kind == "f" else integer_opcode
        return left._emit_same_type(f"{opcode} {left}, {right.name}")

    def _emit_comparison(self, relation: str, other: Number) -> Value:
        left, right = self._broadcast_with(other)
        if self.dtype.kind == "f":
            opcode = f"fcmp o{relation}"
        elif relation in ("eq", "ne"):
            opcode = f"icmp {relation}"
        else:
            opcode = f"icmp {'s' if self._is_signed else 'u'}{relation}"
        return self.function.emit_value(f"{opcode} {left}, {right.name}", BOOL, left.lanes)


Number: TypeAlias = Value | float


class Addressable(Protocol):
    """A pointer, a struct or a callee, which can be stored or passed as its address."""

    @property
    def address(self) -> Value: ...


def broadcast_values(*values: Value) -> list[Value]:
    """Broadcast each scalar in `values` to the length of the vectors."""
    lanes = max(value.lanes for value in values)
    return [value.splat(lanes) for value in values]


def concatenate(values: Sequence[Value]) -> Value:
    """Concatenate `values`, which have the same length, and pad the result's length to a power of two."""
    if len(values) == 1:
        return values[0]
    half = round_up_to_power_of_two(len(values)) // 2
    low = concatenate(values[:half])
    high = concatenate(values[half:]).resize(low.lanes)
    return low.shuffle(range(2 * low.lanes), high).set_parts(low, high)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Pointer:
    """A pointer to elements of type `dtype`, of which only floats must be aligned. Adding an `int` emits nothing."""

    __slots__ = ("base", "dtype", "function", "offset_bytes")
    type = "ptr"

    def __init__(self, function: Function, base: str, dtype: DType, offset_bytes: int = 0) -> None:
        self.function = function
        self.base = base
        self.dtype = dtype
        self.offset_bytes = offset_bytes

    def __add__(self, elements: Value | int) -> Pointer:
        if isinstance(elements, Value):
            distance = elements.cast(I64) if self.dtype.itemsize == 1 else elements.cast(I64) * self.dtype.itemsize
            return self._replace_address(self._emit_offset(distance.name), self.offset_bytes)
        return self._replace_address(self.base, self.offset_bytes + elements * self.dtype.itemsize)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Number | Addressable) -> None:
        number: Any = getattr(value, "address", value)
        (self + index).store(self._to_value(number))

    @property
    def name(self) -> str:
        """The name of an IR register that holds the address, including `offset_bytes`."""
        return self._emit_offset(self.offset_bytes) if self.offset_bytes else self.base

    @property
    def address(self) -> Value:
        return self.function.emit_value(f"ptrtoint ptr {self.name} to i64", ADDRESS)

    @property
    def is_null(self) -> Value:
        return self.address.equals(0)

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.function, self.base, dtype, self.offset_bytes)

    def load(self, lanes: int = 1, is_volatile: bool = False) -> Value:
        opcode = "load volatile" if is_volatile else "load"
        instruction = f"{opcode} {format_type(self.dtype, lanes)}, ptr {self.name}, align {self._alignment}"
        return self.function.emit_value(instruction, self.dtype, lanes)

    def store(self, value: Value) -> None:
        self.function.emit_void(f"store {value}, ptr {self.name}, align {self._alignment}")

    def make_opaque(self) -> Pointer:
        """Return this pointer in a register, hiding its origin from LLVM."""
        return self.function.emit_pointer(f'call ptr asm "", "=r,0"(ptr {self.name})', self.dtype)

    def prefetch(self) -> None:
        """Prefetch this address into the second-level cache. It need not be mapped."""
        flags = [self.function.make_constant(number, I32) for number in (0, 2, 1)]
        self.function.call_intrinsic("prefetch.p0", [self, *flags])

    def load_pointer(self, dtype: DType) -> Pointer:
        """Load the pointer that is stored at this address, as a pointer to `dtype`."""
        return self.function.emit_pointer(f"load ptr, ptr {self.name}", dtype)

    def atomic_load(self) -> Value:
        instruction = f"load atomic {format_type(self.dtype)}, ptr {self.name} acquire, align {self.dtype.itemsize}"
        return self.function.emit_value(instruction, self.dtype)

    def atomic_update(self, operation: str, operand: Number) -> Value:
        """Apply `operation` (`add`, `and` or `xchg`) with sequential consistency, and return the previous value."""
        instruction = f"atomicrmw {operation} ptr {self.name}, {self._to_value(operand)} seq_cst"
        return self.function.emit_value(instruction, self.dtype)

    def as_callee(self, returns: DType = I32) -> Callee:
        """Return the function whose address is stored at this address, and whose result has type `returns`."""
        return Callee(self, returns)

    def as_words(self, dtype: DType = ADDRESS) -> Pointer:
        """Return a pointer to C pointers or `size_t`s, which it loads and stores as the 64-bit type `dtype`."""
        return _WordPointer(self, dtype)

    def as_byval_argument(self, size_bytes: int) -> Pointer:
        """Return the argument that passes the large struct at this address by value. The callee may overwrite it."""
        return self if self.function.machine == "aarch64" else _ByvalPointer(self, size_bytes)

    @property
    def _alignment(self) -> int:
        # On 32-bit Arm, only the instructions that require aligned floats accept an offset.
        return 4 if self.dtype == F32 and self.function.machine == ARMV7 else 1

    def _replace_address(self, base: str, offset_bytes: int) -> Pointer:
        return Pointer(self.function, base, self.dtype, offset_bytes)

    def _to_value(self, number: Number) -> Value:
        return number if isinstance(number, Value) else self.function.make_constant(number, self.dtype)

    def _emit_offset(self, distance_bytes: str | int) -> str:
        return self.function.emit(f"getelementptr i8, ptr {self.base}, i64 {distance_bytes}")


class _WordPointer(Pointer):
    """A pointer to machine words, which it extends to `value_dtype` when it loads them."""

    def __init__(self, pointer: Pointer, value_dtype: DType) -> None:
        super().__init__(pointer.function, pointer.base, pointer.function.word_dtype, pointer.offset_bytes)
        self._value_dtype = value_dtype

    def load(self, lanes: int = 1, is_volatile: bool = False) -> Value:
        return super().load(lanes, is_volatile).cast(self._value_dtype)

    def store(self, value: Value) -> None:
        super().store(value.cast(self.dtype))

    def _replace_address(self, base: str, offset_bytes: int) -> Pointer:
        return _WordPointer(super()._replace_address(base, offset_bytes), self._value_dtype)


class _ByvalPointer(Pointer):
    """A call argument for which LLVM copies `size_bytes` bytes to the stack."""

    def __init__(self, pointer: Pointer, size_bytes: int) -> None:
        super().__init__(pointer.function, pointer.base, pointer.dtype, pointer.offset_bytes)
        self.type = f"ptr byval([{size_bytes // 8} x i64]) align 8"


class Callee(NamedTuple):
    """A function that is called through the address stored at `slot`."""

    slot: Pointer
    returns: DType

    def __call__(self, *args: Value | Addressable | int) -> Value:
        """Emit a call. A 64-bit integer, as an argument or as the result, is passed as a machine word."""
        function = self.slot.function
        operands: list[Value | Pointer] = []
        for arg in args:
            if isinstance(arg, int):
                operands.append(function.make_constant(arg, function.word_dtype))
            elif isinstance(arg, Pointer):
                operands.append(arg)
            else:
                operands.append(function.narrow_to_word(arg if isinstance(arg, Value) else arg.address))
        result_dtype = function.word_dtype if self.returns.itemsize == 8 else self.returns
        target = self.slot.load_pointer(U8).name
        instruction = f"call {format_type(result_dtype)} {target}({_format_arguments(operands)})"
        return function.emit_value(instruction, result_dtype).cast(self.returns)

    @property
    def address(self) -> Value:
        return self.slot.as_words()[0]

    @property
    def is_null(self) -> Value:
        return self.address.equals(0)


def _format_arguments(args: Sequence[Value | Pointer]) -> str:
    return ", ".join([f"{arg.type} {arg.name}" for arg in args])


class Module:
    """Functions that are compiled together. `str(module)` is their LLVM IR."""

    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        definitions = (function.format_definition(index) for index, function in enumerate(self.functions))
        return "\n".join([*self.declarations.values(), *definitions])

    def extend(self, other: Module) -> None:
        self.functions += other.functions
        self.declarations |= other.declarations


class BasicBlock:
    """A straight-line sequence of IR instructions, and the branch or return that ends it."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.lines: list[str] = []
        self.terminator = ""
        self.bitcasts: dict[tuple[Value, DType], Value] = {}
        """The result of each bitcast in this block, by its source and its type."""


class Function:
    """The builder of a native function. Its parameters and result are machine words, which it treats as int64.

    The control-flow methods take `carried` lists of values and pointers that stay in registers. The body may replace
    their elements. The next iteration, and the code after the body, then find the replacements in the lists.
    """

    def __init__(self, name: str, parameter_count: int, machine: str = "", module: Module | None = None) -> None:
        self.machine = machine
        self.module = module or Module()
        self.module.functions.append(self)
        self._name = name
        self._register_numbers = itertools.count()
        self._constant_slots: dict[str, Pointer] = {}
        self.block = BasicBlock("entry")
        """The block to which instructions are appended."""
        self._blocks = [self.block]
        self.word_dtype = np.dtype(f"u{MACHINES[machine].word_bytes if machine else 8}")
        """The unsigned integer type that is as wide as a pointer."""
        self._word_parameters = [Value(self, f"%p{index}", self.word_dtype) for index in range(parameter_count)]
        self.parameters = [word.cast(I64) for word in self._word_parameters]
        self.scratch_end: Pointer | None = None
        """If set, the end of a per-thread buffer that holds the allocations which exceed `MAX_LOCAL_BYTES`."""
        self.scratch_bytes = 0
        self.stack_bytes = 0
        self.subroutines: dict[str, Function] = {}
        """The functions that this one calls, by the symbols that the linker must resolve."""

    def format_definition(self, index: int) -> str:
        """Return the IR of function `index` of a module. It has its own section, so the linker can extract it."""
        name = f"{self._name}.{index}"
        signature = f"{format_type(self.word_dtype)} @{name}({_format_arguments(self._word_parameters)})"
        lines = [f'define {signature} nounwind section ".text.{name}" {{']
        for block in self._blocks:
            lines += [f"{block.label}:", *block.lines, block.terminator]
        return "\n".join([*lines, "}"])

    def emit(self, instruction: str) -> str:
        """Append `instruction` to the current block, and return the name of its result."""
        name = f"%v{next(self._register_numbers)}"
        self.block.lines.append(f"{name} = {instruction}")
        return name

    def emit_void(self, instruction: str) -> None:
        """Append `instruction`, which has no result, to the current block."""
        self.block.lines.append(instruction)

    def emit_value(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.emit(instruction), dtype, lanes)

    def emit_pointer(self, instruction: str, dtype: DType) -> Pointer:
        return Pointer(self, self.emit(instruction), dtype)

    def emit_return(self, result: Value | Addressable | int = 0) -> None:
        """End the current block by returning `result` as a machine word."""
        if isinstance(result, int):
            word = self.make_constant(result, self.word_dtype)
        else:
            word = (result if isinstance(result, Value) else result.address).cast(self.word_dtype)
        self.block.terminator = f"ret {word}"

    def make_constant(self, values: float | Sequence[float], dtype: DType, lanes: int = 1) -> Value:
        """Return the constant that consists of `values`, a number or a sequence, repeated `lanes` times."""
        numbers: tuple[Any, ...] = tuple(values) if isinstance(values, list | tuple | range) else (values,)
        keys = tuple([repr(float(number)) for number in numbers]) if dtype.kind == "f" else numbers
        lane_count = len(keys) * lanes
        scalar = numbers[0] if lane_count == 1 else None
        return Value(self, format_constant(keys, dtype, lanes), dtype, lane_count, scalar)

    def alloca(self, dtype: DType, count: int = 1) -> Pointer:
        """Allocate `count` elements that are private to this call: on the stack, or else below `scratch_end`."""
        size_bytes = count * dtype.itemsize
        if self.scratch_end and self.stack_bytes + size_bytes > MAX_LOCAL_BYTES:
            self.scratch_bytes += round_up(size_bytes, _CACHE_LINE_BYTES)
            return (self.scratch_end + -self.scratch_bytes).cast(dtype)
        alignment = _CACHE_LINE_BYTES if size_bytes >= _CACHE_LINE_BYTES else 16
        self.stack_bytes += round_up(size_bytes, alignment)
        with self._enter_entry_block():
            return self.emit_pointer(f"alloca [{size_bytes} x i8], align {alignment}", dtype)

    def make_variable(self, initial: Value | int, dtype: DType = I64) -> Pointer:
        """Return a mutable variable, accessed as `variable[0]`. It is in memory, so it does not suit inner loops.

        It has the type of `initial`, or `dtype` if `initial` is an `int`.
        """
        if isinstance(initial, int):
            initial = self.make_constant(initial, dtype)
        slot = self.alloca(initial.dtype)
        slot.store(initial)
        return slot

    def reload_constant(self, constant: Value) -> Value:
        """Return `constant` from a volatile load, which LLVM cannot replace with a register copy."""
        key = str(constant)
        if key not in self._constant_slots:
            self._constant_slots[key] = self.alloca(constant.dtype, constant.lanes)
            with self._enter_entry_block():
                self._constant_slots[key].store(constant)
        return self._constant_slots[key].load(constant.lanes, is_volatile=True)

    def declare_external(self, name: str) -> Pointer:
        """Return a pointer to the symbol `name`, whose fixed distance from the code is passed to the linker."""
        self.module.declarations[name] = f"@{name} = external hidden global i8"
        return Pointer(self, f"@{name}", U8)

    @contextmanager
    def call_subroutine(self, name: str, args: Sequence[Value | Pointer]) -> Iterator[list[Value]]:
        """Emit the body into a separate function, and call it with `args`. Yield its parameters, as int64.

        The symbol is a hash of the body, so equal subroutines of different functions are compiled and linked once.
        The body must use no value of this function, and call no subroutine.
        """
        subroutine = Function(name, len(args), self.machine)
        # With distinct register names, LLVM rejects a body that uses a value of the caller.
        subroutine._register_numbers = itertools.count(_FIRST_SUBROUTINE_REGISTER)
        yield subroutine.parameters
        subroutine.emit_return()
        symbol = f"{name}_{hashlib.sha256(str(subroutine.module).encode()).hexdigest()[:32]}"
        self.subroutines[symbol] = subroutine
        words = [(arg.address if isinstance(arg, Pointer) else arg).cast(self.word_dtype) for arg in args]
        word_type = format_type(self.word_dtype)
        self.module.declarations[symbol] = f"declare hidden {word_type} @{symbol}({', '.join([word_type] * len(args))})"
        self.emit(f"call {word_type} @{symbol}({_format_arguments(words)})")

    def call_intrinsic(
        self, name: str, args: Sequence[Value | Pointer], dtype: DType | None = None, lanes: int = 1
    ) -> Value:
        """Call the LLVM intrinsic `name`, which returns `lanes` lanes of `dtype`, or nothing if `dtype` is None."""
        callee = f"{'void' if dtype is None else format_type(dtype, lanes)} @llvm.{name}"
        self._declare_intrinsic(name, callee, args)
        if dtype is not None:
            return self.emit_value(f"call {callee}({_format_arguments(args)})", dtype, lanes)
        self.emit_void(f"call {callee}({_format_arguments(args)})")
        return Value(self, "undef", U8)

    def call_multi_result_intrinsic(
        self, name: str, args: Sequence[Value | Pointer], dtype: DType, lanes: int, count: int
    ) -> list[Value]:
        """Call the LLVM intrinsic `name`, which returns `count` vectors of `lanes` lanes of `dtype`."""
        result_type = "{" + ", ".join([format_type(dtype, lanes)] * count) + "}"
        callee = f"{result_type} @llvm.{name}"
        self._declare_intrinsic(name, callee, args)
        results = self.emit(f"call {callee}({_format_arguments(args)})")
        return [
            self.emit_value(f"extractvalue {result_type} {results}, {index}", dtype, lanes) for index in range(count)
        ]

    def force_evaluation(self, values: Sequence[Value], register_class: str) -> None:
        """Make LLVM compute `values` before any later load or store. It costs no instruction."""
        constraints = ",".join([register_class] * len(values))
        self.emit_void(f'call void asm sideeffect "", "{constraints}"({_format_arguments(values)})')

    def narrow_to_word(self, integer: Value) -> Value:
        """Truncate `integer`, whose value must fit in a machine word, if its type is wider than that."""
        return integer.cast(self.word_dtype) if integer.dtype.itemsize > self.word_dtype.itemsize else integer

    def repeat_times(self, count: Value | int, *carried: list[Any], may_be_empty: bool = False) -> Iterator[None]:
        """Emit a loop that runs `count` times. A run-time `count` must be at least 1, unless `may_be_empty` is set."""
        if isinstance(count, int) and count <= 1:
            yield from [None] * count
            return
        if may_be_empty and isinstance(count, Value):
            with self.if_then(count > 0, *carried):
                yield from self.repeat_times(count, *carried)
            return
        remaining = [
            self.make_constant(count, self.word_dtype) if isinstance(count, int) else self.narrow_to_word(count)
        ]
        with self.do_while(remaining, *carried) as conditions:
            yield
            remaining[0] -= 1
            conditions.append(remaining[0].differs(0))

    def for_range(self, count: Value, *carried: list[Any], may_be_empty: bool = False) -> Iterator[Value]:
        """Emit a loop as `repeat_times` does, and yield the index of the iteration."""
        index = [self.narrow_to_word(count).constant_like(0)]
        for _ in self.repeat_times(count, index, *carried, may_be_empty=may_be_empty):
            yield index[0].cast(count.dtype)
            index[0] += 1

    @contextmanager
    def do_while(self, *carried: list[Any]) -> Iterator[list[Value]]:
        """Emit a do-while loop. The body must append the loop's condition to the list that this yields."""
        registers = _CarriedRegisters(self, carried)
        initial_operands = registers.format_incoming()
        body = self._append_block()
        self._branch_to(body)
        self.block = body
        registers.emit_phis(initial_operands)
        conditions: list[Value] = []
        yield conditions
        for line_index, operand in enumerate(registers.format_incoming()):
            body.lines[line_index] += f", {operand}"
        exit_block = self._append_block()
        self.block.terminator = f"br {conditions[0]}, label %{body.label}, label %{exit_block.label}"
        self.block = exit_block

    @contextmanager
    def while_true(self) -> Iterator[LoopExit]:
        """Emit an infinite loop, which the body leaves through the `LoopExit` that this yields."""
        body = self._append_block()
        exit_block = self._append_block()
        self._branch_to(body)
        self.block = body
        yield LoopExit(self, exit_block)
        self._branch_to(body)
        self.block = exit_block

    @contextmanager
    def if_then(self, condition: Value, *carried: list[Any], is_unlikely: bool = False) -> Iterator[Branch]:
        """Emit a body that runs if `condition` holds. `is_unlikely` moves it out of the straight-line path.

        To add an else clause, follow it directly with `with branch.otherwise():`.
        """
        branch = Branch(self, condition, _CarriedRegisters(self, carried), is_unlikely)
        yield branch
        branch.end_then_clause()

    def _declare_intrinsic(self, name: str, callee: str, args: Sequence[Value | Pointer]) -> None:
        if name not in self.module.declarations:
            self.module.declarations[name] = f"declare {callee}({', '.join(arg.type for arg in args)})"

    def _append_block(self) -> BasicBlock:
        self._blocks.append(BasicBlock(f"b{len(self._blocks)}"))
        return self._blocks[-1]

    def _branch_to(self, target: BasicBlock) -> None:
        self.block.terminator = f"br label %{target.label}"

    @contextmanager
    def _enter_entry_block(self) -> Iterator[None]:
        current_block = self.block
        self.block = self._blocks[0]
        yield
        self.block = current_block


class _CarriedRegisters:
    """The elements of the `carried` lists of a loop or a branch, each of which needs a phi node."""

    def __init__(self, function: Function, carried: Sequence[list[Any]]) -> None:
        self._function = function
        self._slots = [(elements, index) for elements in carried for index in range(len(elements))]

    def get_values(self) -> list[Any]:
        return [elements[index] for elements, index in self._slots]

    def set_values(self, values: Sequence[Any]) -> None:
        for (elements, index), value in zip(self._slots, values):
            elements[index] = value

    def format_incoming(self) -> list[str]:
        """Return each element's phi operand for an edge from the current block."""
        return [f"[{value.name}, %{self._function.block.label}]" for value in self.get_values()]

    def emit_phis(self, operands: Sequence[str]) -> None:
        """Start the current block with a phi node for each element, and replace the elements with their results."""
        function = self._function
        results: list[Value | Pointer] = []
        for value, incoming in zip(self.get_values(), operands):
            instruction = f"phi {value.type} {incoming}"
            if isinstance(value, Value):
                results.append(function.emit_value(instruction, value.dtype, value.lanes))
            else:
                results.append(function.emit_pointer(instruction, value.dtype))
        self.set_values(results)


class Branch:
    """The conditional branch of `Function.if_then`. Creating it starts the then clause."""

    def __init__(self, function: Function, condition: Value, registers: _CarriedRegisters, is_unlikely: bool) -> None:
        self._function = function
        self._registers = registers
        self._initial_values = registers.get_values()
        self._initial_operands = registers.format_incoming()
        self._then_operands: list[str] | None = None
        self._head = function.block
        then_block = function._append_block()
        self._join_block = function._append_block()
        self._instruction = f"br {condition}, label %{then_block.label}"
        self._metadata = _UNLIKELY_METADATA if is_unlikely else ""
        self._set_false_target(self._join_block)
        function.block = then_block

    def end_then_clause(self) -> None:
        self._then_operands = self._end_clause()
        self._emit_join(self._initial_operands, self._then_operands)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Emit the else clause. The carried lists start with the elements that they had before the then clause."""
        function, join_block = self._function, self._join_block
        is_adjacent = function.block is join_block and len(join_block.lines) == len(self._initial_values)
        if not is_adjacent or join_block.terminator or self._instruction == "":
            raise RuntimeError("`otherwise` must directly follow its `if_then`, and only once")
        join_block.lines.clear()
        self._registers.set_values(self._initial_values)
        function.block = function._append_block()
        self._set_false_target(function.block)
        self._instruction = ""
        yield
        self._emit_join(self._then_operands, self._end_clause())

    def _set_false_target(self, target: BasicBlock) -> None:
        self._head.terminator = f"{self._instruction}, label %{target.label}{self._metadata}"

    def _end_clause(self) -> list[str] | None:
        """Branch to the join block and return the phi operands, or return None if the clause has already exited."""
        if self._function.block.terminator:
            return None
        operands = self._registers.format_incoming()
        self._function._branch_to(self._join_block)
        return operands

    def _emit_join(self, *edges: list[str] | None) -> None:
        """Continue in the join block. Each of `edges` has a clause's phi operands, or is None if the clause exits."""
        self._function.block = self._join_block
        live_edges = [operands for operands in edges if operands is not None]
        self._registers.emit_phis([", ".join(operands) for operands in zip(*live_edges)])
        if not live_edges:
            self._registers.set_values(self._initial_values)


class LoopExit(NamedTuple):
    """The block that follows a `Function.while_true` loop."""

    function: Function
    block: BasicBlock

    def emit_break(self) -> None:
        """End the current block, which must be in an `if_then`, by leaving the loop."""
        self.function._branch_to(self.block)

    def break_if(self, condition: Value) -> None:
        with self.function.if_then(condition):
            self.emit_break()

    def break_unless(self, condition: Value) -> None:
        self.break_if(~condition)


# 64-bit integer operations for 32-bit CPUs. LLVM would call libgcc for them, which generated code does not link.


def _divide_int64(dividend: Value, divisor: Value, opcode: str) -> Value:
    """Return the result of `opcode`, which is `sdiv`, `udiv`, `srem` or `urem`."""
    if dividend.lanes > 1:
        result = dividend.constant_like(0)
        for lane in range(dividend.lanes):
            result = result.insert_lane(lane, _divide_int64(dividend.shuffle([lane]), divisor.shuffle([lane]), opcode))
        return result
    is_signed = opcode.startswith("s")
    is_quotient = opcode.endswith("div")
    magnitudes = [(abs(operand) if is_signed else operand).cast(ADDRESS) for operand in (dividend, divisor)]
    quotient, remainder = _divide_uint64(*magnitudes)
    result = (quotient if is_quotient else remainder).cast(dividend.dtype)
    if not is_signed:
        return result
    sign_source = dividend ^ divisor if is_quotient else dividend
    return (sign_source < 0).select(-result, result)


def _divide_uint64(dividend: Value, divisor: Value) -> list[Value]:
    """Return the quotient and the remainder, by long division unless both operands fit in 32 bits."""
    function = dividend.function
    low_dividend, low_divisor = dividend.cast(U32), divisor.cast(U32)
    results = [(low_dividend // low_divisor).cast(ADDRESS), (low_dividend % low_divisor).cast(ADDRESS)]
    with function.if_then(((dividend | divisor) >> 32).differs(0), results, is_unlikely=True):
        results[:] = dividend, dividend.constant_like(0)
        for _ in function.repeat_times(64, results):  # The dividend's bits shift out as the quotient's shift in.
            remainder = results[1] << 1 | results[0] >> 63
            shifted_quotient = results[0] << 1
            can_subtract = divisor <= remainder
            results[0] = shifted_quotient | can_subtract.cast(ADDRESS)
            results[1] = can_subtract.select(remainder - divisor, remainder)
    return results


def _convert_int64_to_float(value: Value, dtype: DType) -> Value:
    if dtype != F64:  # The bits that a double would drop become a sticky bit, so that there is only one rounding.
        with_sticky_bit = (value | (value & 0x7FF) + 0x7FF) & -0x800
        value = ((value + 2**53) >> 54).equals(0).select(value, with_sticky_bit)
    return ((value >> 32).cast(I32).cast(F64) * _UINT32_RANGE + value.cast(U32).cast(F64)).cast(dtype)


def _convert_float_to_int64(value: Value) -> Value:
    magnitude = abs(value.cast(F64))
    high = (magnitude * (1 / _UINT32_RANGE)).cast(U32)
    integer = high.cast(I64) << 32 | (magnitude - high.cast(F64) * _UINT32_RANGE).cast(U32).cast(I64)
    return (value < 0).select(-integer, integer)
