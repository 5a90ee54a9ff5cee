"""Copies and elementwise work that a layer's lowering requests, and for which the schedule then chooses methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...graph.expression import Expr, make_literal
from ...graph.tensor import Tensor
from ..view import View
from .loop_nest import Launch


class CopyTask(NamedTuple):
    """A copy between two views of one shape, which may convert between float types. Equal views need no launch."""

    target: View
    source: View


class ElementwiseTask(NamedTuple):
    """The evaluation of `expression` at each index of `output`."""

    output: View
    expression: Expr
    tensor_views: Mapping[Tensor, View]
    output_offset: Expr | None = None
    """A run-time scalar that shifts `output`, in elements."""


Task = Launch | CopyTask | ElementwiseTask
TaskStages = list[Sequence[Task]]
"""Stages in execution order. The tasks of one stage may run at the same time."""


def make_fill_task(target: View, value: int) -> ElementwiseTask:
    return ElementwiseTask(target, make_literal(value, target.dtype), {})
