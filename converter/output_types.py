"""The output types that the host's kernels infer, regardless of what the model declares."""

from __future__ import annotations

from collections.abc import Sequence

_TYPE_SOURCE_INPUTS = {
    **dict.fromkeys(("ADD_N", "BITWISE_XOR", "CEIL", "DENSIFY", "DYNAMIC_UPDATE_SLICE", "EXP", "EXPAND_DIMS"), 0),
    **dict.fromkeys(("FAKE_QUANT", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "GATHER", "GATHER_ND", "LOGICAL_AND"), 0),
    **dict.fromkeys(("LOGICAL_OR", "MATRIX_DIAG", "MATRIX_SET_DIAG", "MAXIMUM", "MINIMUM", "NEG", "POW", "PRELU"), 0),
    **dict.fromkeys(("RANGE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "RIGHT_SHIFT", "ROUND", "TOPK_V2"), 0),
    "ZEROS_LIKE": 0,
    **dict.fromkeys(("ADD", "DIV", "FILL", "SCATTER_ND", "SELECT", "SELECT_V2", "SQUARED_DIFFERENCE", "SUB"), 1),
    **dict.fromkeys(("ONE_HOT", "SPARSE_TO_DENSE"), 2),
}
"""For each operator, the position of the input whose type the output takes."""
_FIXED_TYPES = {
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"), "bool"),
    **dict.fromkeys(("BUCKETIZE", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "RANK"), "int32"),
    "DEQUANTIZE": "float32",
    "RFFT2D": "complex64",
    "WHERE": "int64",
}
TYPE_FROM_OPTIONS = ("ARG_MAX", "ARG_MIN", "SHAPE")
"""The operators whose first option is the output type."""


def infer_output_type(op: str, input_types: Sequence[str | None], option_type: str | None) -> str | None:
    """Return the type name of the first output of the operator `op`, or None if the declared type applies."""
    if op in _TYPE_SOURCE_INPUTS and _TYPE_SOURCE_INPUTS[op] < len(input_types):
        return input_types[_TYPE_SOURCE_INPUTS[op]]
    return option_type if option_type in ("int32", "int64") else _FIXED_TYPES.get(op)
