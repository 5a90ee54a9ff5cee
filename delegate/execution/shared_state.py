"""The state that all partitions of a subgraph share."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..host.subgraph import Subgraph
from ..native.records import RuntimeTable
from ..options import Options
from ..status import OneTimeWarning

if TYPE_CHECKING:
    from .range_guard import RangeGuards
    from .variables import VariableSync


class SharedState(NamedTuple):
    """The objects that a delegate passes to each partition of `subgraph`, including nested ones."""

    subgraph: Subgraph
    options: Options
    runtime_table: RuntimeTable
    fallback_warning: OneTimeWarning
    """It belongs to the interpreter, because some hosts create new partitions at every resize."""
    pending_flushes: dict[int, VariableSync]
    """By context address, the dirty variables of partitions that the host has freed."""
    range_guards: RangeGuards
    """They belong to the interpreter too."""
