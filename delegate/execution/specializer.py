"""Compiles static-shape programs in the background, for the shapes that a symbolic plan runs most often."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from ...compiler.workers.background import BackgroundCompilation
from ...runtime.executable import CompiledProgram
from ..native.records import ShapeHitCounter
from ..partitioning.partition_spec import InputSignature
from ..partitioning.program_provider import ProgramProvider
from .plans import CompiledPlan

MAX_SPECIALIZATIONS = 4
"""The limit for one partition."""
MIN_SPECIALIZATION_CYCLES = 20_000
"""A shorter run spends more time in the host than a specialized program could save."""

log = logging.getLogger("neonlite")


class _Specialization(NamedTuple):
    """A specialization of `symbolic_plan` for `signature` that is in progress."""

    symbolic_plan: CompiledPlan
    signature: InputSignature
    running_step: BackgroundCompilation
    remaining_steps: Iterator[BackgroundCompilation]


class Specializer:
    """Runs one specialization at a time for a partition.

    The symbolic plan expires whenever a background step ends, so that native code requests a plan and `poll` is called.
    """

    def __init__(self) -> None:
        self._active: _Specialization | None = None
        self._started_count = 0

    def on_hot_shape(self, plan: CompiledPlan, counter: ShapeHitCounter, provider: ProgramProvider) -> None:
        """Start specializing the symbolic `plan` for its current shape key, whose runs `counter` has counted."""
        if self._active:
            counter.hit_count = 0  # Native code then reports the shape again later.
        elif self._started_count < MAX_SPECIALIZATIONS and _can_gain(plan):
            self._started_count += 1
            signature = provider.spec.parse_shape_key(tuple(plan.shape_key.tolist()))
            self._start_next_step(plan, signature, provider.specialize_for_shape(signature, plan.shape_pattern))

    def poll(self) -> tuple[InputSignature, CompiledProgram] | None:
        """Advance the active specialization, and return its signature and its program once that is ready."""
        if not self._active or not self._active.running_step.has_ended[0]:
            return None
        plan, signature, step, remaining_steps = self._active
        self._active = None
        plan.set_expiry_flag(None)
        if step.error:
            _log_failure(signature, step.error)
        elif step.compiled:
            return signature, step.compiled
        else:
            self._start_next_step(plan, signature, remaining_steps)
        return None

    def cancel(self) -> None:
        """Discard the result of the active specialization, if there is one."""
        self._active = None

    def _start_next_step(
        self, plan: CompiledPlan, signature: InputSignature, steps: Iterator[BackgroundCompilation]
    ) -> None:
        try:
            step = next(steps, None)
            if step and step.start():
                self._active = _Specialization(plan, signature, step, steps)
                plan.set_expiry_flag(step.has_ended)
        except Exception as error:  # The symbolic program still serves these shapes.
            _log_failure(signature, error)


def _can_gain(plan: CompiledPlan) -> bool:
    """Return whether `plan` is worth specializing. One that updates a cache in place is resized as that grows."""
    updates_cache = any(index >= 0 for index in plan.executable.compiled.program.aliased_inputs)
    return not updates_cache and plan.executable.table[1] >= MIN_SPECIALIZATION_CYCLES


def _log_failure(signature: InputSignature, error: Exception) -> None:
    log.debug("cannot compile a specialized program for shapes %s", signature.shapes, exc_info=error)
