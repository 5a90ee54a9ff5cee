"""A graph of layers, its text form and its fingerprint."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from .expression import Expr
from .formula import linearize_expression
from .layers import Layer
from .sizes import Size, Symbols
from .tensor import Tensor

_format_dtype = cache(str)
"""Formatting a numpy dtype is slow, so the result is cached."""


@dataclass(frozen=True)
class Graph:
    """An immutable dataflow graph, in which each layer produces one tensor."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    """Distinct tensors, each produced by a layer."""
    layers: tuple[Layer, ...] = ()
    """The layers in a topological order."""
    errors: tuple[str, ...] = ()
    """One message for each of the last outputs, which are byte flags. A run ends at the first nonzero flag."""
    symbols: Symbols | None = None
    """The symbols and guards of the graph's sizes, or None if all shapes are static."""
    is_legalized: bool = False
    """Whether a backend has rewritten the device-neutral layers to the forms that its kernels take."""

    @property
    def error_flags(self) -> tuple[Tensor, ...]:
        """The outputs that `errors` describes."""
        return self.outputs[len(self.outputs) - len(self.errors) :]

    def with_layers(self, layers: Iterable[Layer]) -> Graph:
        """Return a graph with those of `layers` that the outputs depend on, in a topological order.

        If several of `layers` have the same output tensor, the last one is used.
        """
        unvisited = {layer.output: layer for layer in layers}
        ordered: list[Layer] = []
        # A failed check ends the run, so the checks are ordered before every layer that they do not depend on.
        pending: list[Tensor | Layer] = list(reversed((*self.error_flags, *self.outputs)))
        while pending:
            item = pending.pop()
            if isinstance(item, Layer):
                ordered.append(item)
            elif layer := unvisited.pop(item, None):
                pending += [layer, *reversed(layer.inputs)]
        return replace(self, layers=tuple(ordered))

    def map_sizes(self, transform: Callable[[Size], int]) -> Graph:
        """Return a copy in which each symbolic size is replaced by `transform(size)`. The layer order is preserved."""
        copies: dict[int, Any] = {}

        def copy(value: Any) -> Any:
            if isinstance(value, Size):
                return transform(value)
            if isinstance(value, tuple):
                return tuple(map(copy, value))
            if not isinstance(value, Graph | Layer | Expr | Tensor) or getattr(value, "data", None) is not None:
                return value
            if id(value) not in copies:
                changes = {field.name: copy(getattr(value, field.name)) for field in fields(value)}
                copies[id(value)] = replace(value, **changes)
            return copies[id(value)]

        return copy(self)  # type: ignore[no-any-return]

    def find_consumers(self) -> dict[Tensor, set[Tensor | None]]:
        """Map each tensor to the outputs of the layers that read it. The set of a graph output also contains None."""
        consumers: dict[Tensor, set[Tensor | None]] = {tensor: {None} for tensor in self.outputs}
        for layer in self.layers:
            for tensor in layer.inputs:
                consumers.setdefault(tensor, set()).add(layer.output)
        return consumers

    def compute_fingerprint(self) -> str:
        """Return a hash of everything that affects the compiled program, including the names of the layers."""
        tensor_numbers: dict[Tensor, int] = {}
        lines = list(_iter_lines(self, tensor_numbers))
        contents = [*lines, *map(_describe_tensor, tensor_numbers), self.errors, str(self.symbols)]
        return hashlib.sha256(ascii(contents).encode()).hexdigest()

    def __str__(self) -> str:
        return "\n".join(_iter_lines(self, {}))


def _iter_lines(graph: Graph, tensor_numbers: dict[Tensor, int]) -> Iterator[str]:
    """Yield the lines of the text form of `graph`, and add each tensor to `tensor_numbers` at its first use."""

    def format_value(value: Any) -> str:
        if isinstance(value, Tensor):
            number = tensor_numbers.setdefault(value, len(tensor_numbers))
            return f"%{number}:{_format_dtype(value.dtype)}{format_value(value.shape)}"
        if isinstance(value, Size):
            return f"size{value.terms}"
        if isinstance(value, Graph):
            return f"[{'; '.join(_iter_lines(value, tensor_numbers))}]"
        if isinstance(value, Expr):
            formula = linearize_expression(value, lambda node: (node.tensor, *node.params))
            texts = (f"{op}.{dtype.str[1:]}{format_value((*args, *params))}" for op, dtype, args, params in formula)
            return "{" + "; ".join(texts) + "}"
        if isinstance(value, tuple):
            return f"({', '.join(map(format_value, value))})"
        return str(value)

    yield f"inputs {format_value(graph.inputs)}"
    for layer in graph.layers:
        attributes = (f"{field.name}={format_value(getattr(layer, field.name))}" for field in fields(layer)[1:])
        yield f"{format_value(layer.output)} = {type(layer).__name__} {' '.join(attributes)}"
    yield f"outputs {format_value(graph.outputs)}"


def _describe_tensor(tensor: Tensor) -> list[object]:
    """Return the properties of `tensor` that the text form omits: its name, constant values and quantization."""
    description: list[object] = [tensor.name, tensor.data is not None and tensor.digest]
    if quantization := tensor.encoding.quantization:
        scales_digest = hashlib.sha256(array("d", quantization.scales)).hexdigest()
        description += [scales_digest, quantization.zero_point, quantization.axis]
    return description
