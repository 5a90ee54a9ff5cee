"""The layers for loops and branches, which contain a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .graph import Graph
from .layers import Layer
from .tensor import Tensor

LoopKind = Literal["counted", "while", "if"]


@dataclass(frozen=True, eq=False)
class Loop(Layer):
    """Runs `body` repeatedly. The output has no data, and only orders the loop before its `LoopResult` layers.

    The body's inputs are the states, one item along the first axis of each sequence, and the tensors that it captures
    from the outer graph. Its outputs are the next states, followed by the tensors to stack.
    """

    kind: LoopKind
    """A counted loop contains no other loop. For the other kinds, the first state is the condition."""
    iteration_count: int
    """The number of iterations of a counted loop."""
    initial: tuple[Tensor | None, ...]
    """The initial value of each state, or None for a state that the body does not read."""
    sequences: tuple[Tensor, ...]
    body: Graph

    @property
    def captured(self) -> tuple[Tensor, ...]:
        return self.body.inputs[len(self.initial) + len(self.sequences) :]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (*filter(None, self.initial), *self.sequences, *self.captured)


@dataclass(frozen=True, eq=False)
class LoopResult(Layer):
    """Gives one output of the body of `loop`: a state after the last iteration, or the stack over all iterations."""

    loop: Tensor
    output_index: int

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.loop,)
