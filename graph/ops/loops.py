"""Builds loops and branches. A body may read any tensor of the enclosing graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from ..builder import Builder
from ..control_flow import Loop, LoopKind, LoopResult
from ..expression import Expr, load, maximum
from ..graph import Graph
from ..tensor import U8, Encoding, Tensor, make_constant


class _BodyBuilder(Builder):
    """Records every check in a body, since only the outermost graph can end the run at a failed check."""

    def __init__(self, outer: Builder) -> None:
        super().__init__(outer)
        self.error_flags: dict[Tensor, str] = {}

    def take_checks(self) -> dict[Tensor, str]:
        checks = super().take_checks()
        self.error_flags.update(checks)
        return checks


class LoopBody:
    """The body of a loop or branch under construction.

    Add the states and sequences, build one iteration with `builder`, and then call one of the `finish_` methods. It
    takes the next value of each state, adds the loop to the outer graph, and returns the states' final values.
    """

    def __init__(self, outer: Builder) -> None:
        self.builder = _BodyBuilder(outer)
        self._outer = outer
        self._initial_values: dict[Tensor, Tensor | None] = {}
        self._sequences: dict[Tensor, Tensor] = {}

    def add_state(self, initial_value: Tensor) -> Tensor:
        """Return a loop-carried tensor that holds `initial_value` in the first iteration."""
        state = Tensor(initial_value.shape, initial_value.encoding, name=initial_value.name)
        self._initial_values[state] = initial_value
        return state

    def add_uninitialized_state(self, prototype: Tensor) -> None:
        """Add a state with the shape and encoding of `prototype`. The body must not read it."""
        self._initial_values[Tensor(prototype.shape, prototype.encoding)] = None

    def add_sequence(self, sequence: Tensor) -> Tensor:
        """Return a tensor that holds `sequence[i]` in iteration i."""
        item = Tensor(sequence.shape[1:], sequence.encoding)
        self._sequences[item] = sequence
        return item

    def finish_counted_loop(
        self, iteration_count: int, next_states: Sequence[Tensor], stacked: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Return the final states, followed by each tensor of `stacked` with an axis for the iterations."""
        return self._finish("counted", iteration_count, next_states, stacked)

    def finish_while_loop(
        self, condition: Tensor, next_condition: Tensor, next_states: Sequence[Tensor]
    ) -> list[Tensor]:
        """Run the body if `condition` holds, and repeat it while `next_condition` does.

        The loop also stops at a failed check, as the host's does.
        """
        self.builder.add_checks(self.builder.take_checks())  # This records the pending checks in `error_flags`.
        self._prepend_condition(condition)
        return self._finish("while", 1, [_mask_after_failure(self.builder, next_condition), *next_states])[1:]

    def finish_branch(self, condition: Tensor, next_states: Sequence[Tensor]) -> list[Tensor]:
        """Run the body once if `condition` holds. Otherwise the states keep their initial values."""
        return self._finish("if", 1, [self._prepend_condition(condition), *next_states])[1:]

    def _prepend_condition(self, condition: Tensor) -> Tensor:
        """Add `condition` as the first state, and return that state."""
        other_states = self._initial_values
        self._initial_values = {}
        state = self.add_state(_mask_after_failure(self._outer, condition))
        self._initial_values |= other_states
        return state

    def _finish(
        self, kind: LoopKind, iteration_count: int, next_states: Sequence[Tensor], stacked: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        outer, inner = self._outer, self.builder
        state_count = len(next_states)
        # Each check becomes a further state, which stays set after a failure, and then a check of the outer graph.
        checks = inner.take_checks()
        failures = [maximum(load(self.add_state(make_constant(np.zeros((), U8)))), load(flag)) for flag in checks]
        body = inner.finish(
            [*self._initial_values, *self._sequences], [*next_states, *map(inner.add_elementwise, failures), *stacked]
        )
        initial_values = tuple(self._initial_values.values())
        loop = outer.add(create_loop(kind, iteration_count, initial_values, tuple(self._sequences.values()), body))
        outputs = [Tensor(state.shape, state.encoding) for state in self._initial_values]
        outputs += [Tensor((iteration_count, *item.shape), item.encoding) for item in stacked]
        results = [outer.add(LoopResult(output, loop, index)) for index, output in enumerate(outputs)]
        outer.add_checks(dict(zip(results[state_count:], checks.values())))
        return results[:state_count] + results[state_count + len(checks) :]


def _mask_after_failure(builder: Builder, condition: Tensor) -> Tensor:
    """Return `condition`, made false once a check in the body that `builder` builds has failed."""
    if not isinstance(builder, _BodyBuilder):
        return condition
    checks_passed = (load(flag).equals(0) for flag in builder.error_flags)
    return builder.add_elementwise(reduce(Expr.__and__, checks_passed, load(condition)))


def create_loop(
    kind: LoopKind,
    iteration_count: int,
    initial_values: tuple[Tensor | None, ...],
    sequences: tuple[Tensor, ...],
    body: Graph,
) -> Loop:
    """Return a `Loop` layer. The outer tensors that `body` reads become further inputs of `body`."""
    local_tensors = {*body.inputs, *(layer.output for layer in body.layers)}
    operands = dict.fromkeys(tensor for layer in body.layers for tensor in layer.inputs)
    captured = [tensor for tensor in operands if tensor not in local_tensors and tensor.data is None]
    body = replace(body, inputs=(*body.inputs, *captured))
    return Loop(Tensor((1,), Encoding(U8)), kind, iteration_count, initial_values, sequences, body)
