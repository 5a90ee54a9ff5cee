"""The plans of one partition, linked in the circular list that native code searches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..native.records import BindingRecord
from ..partitioning.partition_spec import InputSignature
from ..status import FallbackStatus
from .plans import CompiledPlan, Plan

MAX_CACHED_PLANS = 512


class PlanRing:
    """The plans of `binding`, oldest first. The fallback cause of an evicted plan is removed from `status`."""

    def __init__(self, binding: BindingRecord, status: FallbackStatus) -> None:
        self._binding = binding
        self._status = status
        self._plans: list[Plan] = []

    def __len__(self) -> int:
        return len(self._plans)

    def __iter__(self) -> Iterator[Plan]:
        return iter(self._plans)

    def __getitem__(self, index: int) -> Plan:
        return self._plans[index]

    @property
    def current(self) -> Plan | None:
        """The plan that was selected last, by Python or by native code."""
        address = self._binding.read(BindingRecord.plan)
        return next((plan for plan in self._plans if plan.address == address), None)

    @property
    def compiled(self) -> list[CompiledPlan]:
        """The plans that run a compiled program."""
        return [plan for plan in self._plans if isinstance(plan, CompiledPlan)]

    def find_compiled(self, signature: InputSignature) -> CompiledPlan | None:
        """Return a compiled plan that serves `signature`, preferring a static one to a symbolic one."""
        candidates = sorted(self.compiled, key=lambda plan: plan.is_symbolic)
        return next((plan for plan in candidates if plan.try_resize(signature)), None)

    def select(self, plan: Plan) -> None:
        """Add `plan` and make it the current one."""
        self.add(plan)
        self._binding.plan = plan.record

    def add(self, plan: Plan) -> None:
        """Link `plan` into the ring, in place of any other plan for the same shape key."""
        previous_plans = self._plans
        retained = []
        for other in previous_plans:
            if other is plan:
                continue
            if not np.array_equal(other.shape_key, plan.shape_key):
                retained.append(other)
            elif other.is_symbolic:
                other.shape_key[0] = 0  # It still serves other shapes. A key of length zero matches nothing.
                retained.append(other)
        overflow_count = max(len(retained) + 1 - MAX_CACHED_PLANS, 0)
        self._plans = [*retained[overflow_count:], plan]
        for evicted in set(previous_plans).difference(self._plans):
            self._status.remove_cause(evicted.address)
            if evicted.address == self._binding.read(BindingRecord.plan):
                self._binding.plan = plan.record
        for member, successor in zip(self._plans, (*self._plans[1:], self._plans[0])):
            member.record.next = successor.record

    def clear(self) -> None:
        """Remove all plans, so that native code requests a new one."""
        for plan in self._plans:
            self._status.remove_cause(plan.address)
        self._binding.plan = None
        self._plans = []
