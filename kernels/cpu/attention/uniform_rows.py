"""The output of rows that are masked throughout, such as a prompt's padding: the mean of all the values."""

from __future__ import annotations

from dataclasses import dataclass

from ....graph.formula import Formula
from ....graph.tensor import BOOL
from ...targets.portable import InstructionSet
from ..axes import Axis
from ..loop_nest import Cursor, Kernel
from ..reduction import Reduction, ReductionMethod
from ..vector_emitter import VectorEmitter


@dataclass(frozen=True)
class FillUniformRows(Kernel):
    """Stores the mean of a tile of `features` to each of `rows` whose operand "end" is 0.

    The rows share their values, which are read once, and only if there is such a row.
    """

    rows: tuple[Axis, ...]
    features: Axis
    reduction: Reduction
    reduction_method: ReductionMethod
    epilogue: Formula

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        function, feature_count = cursor.function, self.features.extent
        has_uniform_row = [function.make_constant(False, BOOL)]
        for row in cursor.iter_axes([axis for axis in self.rows if "end" in axis.strides], has_uniform_row):
            has_uniform_row[0] |= row["end"][0].equals(0)
        with function.if_then(has_uniform_row[0]):
            emitter = VectorEmitter(isa, cursor, self.features, feature_count)
            mean = emitter.evaluate(self.epilogue, self.reduction.emit(emitter, self.reduction_method))
            for row in cursor.iter_axes(self.rows):
                with function.if_then(row["end"][0].equals(0)):
                    VectorEmitter(isa, row, self.features, feature_count).store(mean)
