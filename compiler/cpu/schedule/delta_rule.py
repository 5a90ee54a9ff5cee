"""Chooses the tile of a `GatedDeltaRule` layer, which changes no bit of its result."""

from __future__ import annotations

from ....kernels.cpu.delta_rule import DeltaRuleMethod
from ....kernels.targets.portable import InstructionSet


def choose_delta_rule_method(isa: InstructionSet) -> DeltaRuleMethod:
    """Return the widest tile of a power of two vectors that leaves registers for a step's scalars and temporaries."""
    return DeltaRuleMethod(tile_features=isa.register_count // 8 * isa.lanes)
