"""Kernels, launches, and the division of a loop nest between the driver and a kernel.

The driver iterates over the outer axes (the grid) and distributes the grid's points (the items) among threads. A kernel
gets one pointer for each operand and an item count along the innermost grid axis. It therefore holds no address, and
serves any batch size and any number of rows. Symbolic strides and reduction lengths reach it as arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple, Protocol

from ...graph.formula import Instruction
from ...graph.sizes import Size
from ...graph.tensor import BOOL, I64, U8, DType
from ..language import ADDRESS, Function, Pointer, Value
from ..targets.micro_kernels import MicroKernel
from ..targets.portable import InstructionSet
from ..view import Buffer
from .axes import UNIT_AXIS, Axis, Operands, Strides, merge_axes
from .exception_flags import FLAG_OPERANDS, record_exceptions


class Method(Protocol):
    """The schedule's choice of algorithm, tile and weight format for a group of layers.

    `str(method)` starts with `name`, and identifies the method in tuning files and in the option `schedule`.
    """

    @property
    def name(self) -> str: ...


@dataclass(frozen=True)
class _SizeArgument:
    """The placeholder, in a kernel's fields, for the symbolic size that is run-time argument number `index`."""

    index: int


@dataclass(frozen=True)
class Kernel:
    """A generated function. Its fields determine its code, so equal kernels are compiled once."""

    operands: tuple[tuple[str, DType], ...]
    item_strides: Strides

    def build(self, isa: InstructionSet) -> Function:
        """Generate `int32 kernel(int64 *pointers_then_arguments, int64 item_count, void *scratch_end)`."""
        function = Function(type(self).__name__, 3, isa.machine)
        function.scratch_end = function.parameters[2].as_pointer(U8)
        table, item_count = function.parameters[0].as_pointer(I64), function.parameters[1]
        pointers = {
            name: (table + index).cast(ADDRESS).load_pointer(U8 if dtype == BOOL else dtype)
            for index, (name, dtype) in enumerate(self.operands)
        }
        kernel = _replace_instances(self, _SizeArgument, lambda argument: table[len(self.operands) + argument.index])
        flags = {name: pointers.pop(name) for name in FLAG_OPERANDS if name in pointers}
        has_work = self.has_work(Cursor(pointers))
        if has_work is not None:
            with function.if_then(~has_work):
                function.emit_return()
        with record_exceptions(function, flags):
            kernel, first_item = kernel.emit_prologue(Cursor(pointers))
            for cursor in first_item.iter_axis(Axis(item_count, kernel.item_strides), may_be_empty=False):  # type: ignore[arg-type]
                kernel.emit(isa, cursor)
        function.emit_return()
        return function

    def has_work(self, cursor: Cursor) -> Value | None:
        """Emit the run-time condition under which the kernel runs, or return None if it always runs."""
        return None

    def emit_prologue(self, cursor: Cursor) -> tuple[Kernel, Cursor]:
        """Emit the work that all the items of a call share. Return the kernel and the cursor for those items."""
        return self, cursor

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        """Emit the code for the one item at `cursor`."""
        raise NotImplementedError


class Launch(NamedTuple):
    """A kernel over a grid. Items are independent, so they may run in any order on any thread."""

    kernel: Kernel
    operands: Operands
    grid: Sequence[Axis]
    cycles_per_item: int
    """A rough estimate, which decides whether worker threads are woken."""
    arguments: Sequence[int] = ()
    byte_offsets: Mapping[str, int] = Strides()
    """An additional offset for each operand."""

    @property
    def item_count(self) -> int:
        return math.prod(axis.extent for axis in self.grid)

    def relocate(self, relocations: Mapping[Buffer, tuple[Buffer, int]]) -> Launch:
        """Return this launch with each buffer in `relocations` replaced by another buffer and a byte offset in it."""
        operands, byte_offsets = dict(self.operands), Strides()
        for name, view in operands.items():
            if view.buffer in relocations:
                buffer, byte_offsets[name] = relocations[view.buffer]
                operands[name] = view._replace(buffer=buffer)
        return self._replace(operands=operands, byte_offsets=byte_offsets)

    def with_sizes_as_arguments(self) -> Launch:
        """Return this launch with the symbolic sizes in its kernel's fields passed as run-time arguments."""
        indices: dict[Size, int] = {}
        kernel = _replace_instances(
            self.kernel, Size, lambda size: _SizeArgument(indices.setdefault(size, len(indices)))
        )
        return self._replace(kernel=kernel, arguments=list(indices))


Stage = list[Launch]
"""Launches that may run at the same time."""


def make_launch(
    make_kernel: Callable[..., Kernel], operands: Operands, grid: Sequence[Axis], cycles_per_item: int
) -> Launch:
    """Return a launch over `grid`. `make_kernel` takes the two fields of `Kernel` itself."""
    grid = merge_axes(grid) or [UNIT_AXIS]
    kernel = make_kernel(tuple((name, view.dtype) for name, view in operands.items()), grid[-1].strides)
    return Launch(kernel, operands, grid, cycles_per_item)


def _replace_instances(value: Any, cls: type, convert: Callable[[Any], Any]) -> Any:
    """Return `value`, a kernel or one of its fields, with `convert` applied to each instance of `cls` in it."""
    if isinstance(value, cls):
        return convert(value)
    if type(value) is int or (isinstance(value, Instruction) and value.op not in ("take", "size")):
        return value
    if isinstance(value, Strides):
        return Strides((name, _replace_instances(stride, cls, convert)) for name, stride in value.items())
    if isinstance(value, tuple):
        items = [_replace_instances(item, cls, convert) for item in value]
        return tuple(items) if type(value) is tuple else value._make(items)  # type: ignore[attr-defined]
    if is_dataclass(value) and not isinstance(value, MicroKernel | type):
        return type(value)(*(_replace_instances(getattr(value, field.name), cls, convert) for field in fields(value)))
    return value


def is_static(number: Value | int) -> bool:
    """Return whether `number` is known at code generation time."""
    return isinstance(number, int)


class Cursor:
    """One pointer for each operand. The pointers advance together through generated loops.

    In each loop method, the `carried` lists hold the loop-carried values, which stay in registers.
    """

    def __init__(self, pointers: Mapping[str, Pointer]) -> None:
        self.pointers = dict(pointers)
        self.function = next(iter(pointers.values())).function

    def __getitem__(self, operand: str) -> Pointer:
        return self.pointers[operand]

    def with_pointers(self, **pointers: Pointer) -> Cursor:
        return Cursor(self.pointers | pointers)

    def hide_induction(self, *operands: str) -> Cursor:
        """Return this cursor with opaque pointers for `operands`, which a loop's body accesses at many offsets.

        LLVM's loop strength reduction would examine each of those addresses, which can triple the compile time.
        """
        return self.with_pointers(**{name: self[name].make_opaque() for name in operands})

    def advance(self, axis: Axis, distance: Value | int) -> Cursor:
        """Return the cursor that is `distance` iterations further along `axis`."""
        if distance == 0:
            return self
        return self.with_pointers(**{name: self[name] + stride * distance for name, stride in axis.strides.items()})

    @contextmanager
    def outline(
        self, name: str, operands: Sequence[str], *arguments: Value | int
    ) -> Iterator[tuple[Cursor, list[Any]]]:
        """Emit the body as a subroutine, which all kernels with the same body share.

        Yield a cursor with only `operands`, and the integers `arguments` as run-time values.
        """
        values = [self.function.make_constant(value, I64) if isinstance(value, int) else value for value in arguments]
        with self.function.call_subroutine(name, [*(self[operand] for operand in operands), *values]) as words:
            pointers = {operand: word.as_pointer(self[operand].dtype) for operand, word in zip(operands, words)}
            yield Cursor(pointers), words[len(operands) :]

    def iter_axis(self, axis: Axis, *carried: list[Value], may_be_empty: bool = True) -> Iterator[Cursor]:
        """Emit a loop over `axis`, and yield the cursor for its body."""
        pointers = [self[name] for name in axis.strides]
        for _ in self.function.repeat_times(axis.extent, pointers, *carried, may_be_empty=may_be_empty):
            yield self.with_pointers(**dict(zip(axis.strides, pointers)))
            pointers[:] = map(Pointer.__add__, pointers, axis.strides.values())

    def iter_axes(self, axes: Sequence[Axis], *carried: list[Value], unroll: int = 1) -> Iterator[Cursor]:
        """Emit nested loops over `axes`. The innermost are unrolled, up to `unroll` copies of the body in all."""
        if not axes:
            yield self
            return
        outer_axis, *inner_axes = axes
        if all(is_static(axis.extent) for axis in axes) and math.prod(axis.extent for axis in axes) <= unroll:
            cursors: Iterator[Cursor] = (self.advance(outer_axis, index) for index in range(outer_axis.extent))
        else:
            cursors = self.iter_axis(outer_axis, *carried)
        for cursor in cursors:
            yield from cursor.iter_axes(inner_axes, *carried, unroll=unroll)

    def iter_tiles(self, axis: Axis, tile_size: int, *carried: list[Value]) -> Iterator[tuple[Cursor, int]]:
        """Emit a loop over the whole tiles of `axis`, and then the remainder. Yield each one's cursor and size."""
        for cursor in self.iter_axis(axis.with_step(tile_size, axis.extent // tile_size), *carried):
            yield cursor, tile_size
        if remainder := axis.extent % tile_size:
            yield self.advance(axis, axis.extent - remainder), remainder
