"""Native functions that have an explicit symbol name and typed parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from ..graph.tensor import I64, U8
from .language import Function, Module, Pointer, Value
from .structs import Struct

Parameters = ParamSpec("Parameters")
_ElementT = TypeVar("_ElementT", bound=Pointer | Struct)


class NativeFunction(Generic[Parameters]):
    """A function named `symbol`, whose body `emit_body` emits.

    The first parameter of `emit_body` is a builder. The others are those of the native function, and each is annotated
    as a `Value` (an int64), a `Pointer` (to bytes) or a subclass of `Struct`.
    """

    def __init__(self, symbol: str, emit_body: Callable[Concatenate[Any, Parameters], None]) -> None:
        self.symbol = symbol
        self._emit_body: Callable[..., None] = emit_body

    def build(
        self, machine: str, module: Module | None = None, make_builder: Callable[[Function], object] | None = None
    ) -> Function:
        """Emit the function for `machine` into `module`. The builder is `make_builder(function)`, or the function."""
        _, *parameters = inspect.signature(self._emit_body, eval_str=True).parameters.values()
        function = Function(self.symbol, len(parameters), machine, module)
        arguments: list[Value | Pointer | Struct] = []
        for parameter, word in zip(parameters, function.parameters):
            if parameter.annotation is Value:
                arguments.append(word)
            elif parameter.annotation is Pointer:
                arguments.append(word.as_pointer(U8))
            else:
                arguments.append(parameter.annotation.from_address(word))
        self._emit_body(make_builder(function) if make_builder else function, *arguments)
        if not function.block.terminator:
            function.emit_return()
        return function


def define_native_function(
    symbol: str,
) -> Callable[[Callable[Concatenate[Any, Parameters], None]], NativeFunction[Parameters]]:
    """Return a decorator that makes a `NativeFunction` named `symbol`. The function returns 0 if its body does not."""
    return lambda emit_body: NativeFunction(symbol, emit_body)


def iter_elements(first: _ElementT, count: Value) -> Iterator[tuple[Value, _ElementT]]:
    """Emit a loop over the `count` elements at `first`, which may be 0. Yield each one's index and a pointer to it."""
    array: Any = first
    for index in first.function.for_range(count.cast(I64), may_be_empty=True):
        yield index, array + index


def iter_int_array(array: Pointer) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over the int32 `array`, which starts with its length. Yield each element's index and value."""
    for index, element in iter_elements(array + 1, array[0]):
        yield index, element[0]
