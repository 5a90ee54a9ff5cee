"""One lowering for each operator, named after it. Importing the modules fills `OPERATORS`."""

from ..registry import OPERATORS
from . import (  # noqa: F401
    activations,
    arithmetic,
    audio,
    casts,
    comparisons,
    concatenation,
    control_flow,
    convolutions,
    detection,
    indexing,
    language_models,
    matrix_products,
    normalization,
    padding,
    pooling,
    recurrent,
    reductions,
    resize,
    selection,
    shapes,
    slicing,
    space_blocks,
)

__all__ = ["OPERATORS"]
