"""The partial results of an attention whose keys are split among several items, and the task that merges them."""

from __future__ import annotations

from functools import reduce

from ....graph.expression import Expr, load, maximum, multiply_add
from ....graph.tensor import F32, Encoding, Tensor, round_up
from ...targets.cpu import LINE_BYTES
from ...view import View
from ..tasks import ElementwiseTask


def allocate_partial_results(output: View, split_count: int) -> View:
    """Return [splits, rows..., features] for `output`. The maximum and the total follow the features of each row."""
    *row_shape, feature_count = output.shape
    # Threads must not write to the same cache line.
    row_length = round_up(feature_count + 2, LINE_BYTES // F32.itemsize)
    return View.make_dense((split_count, *row_shape, row_length), F32)._replace(shape=(split_count, *output.shape))


def get_split_view(partial_results: View, split_index: int) -> View:
    """Return the [rows..., features] of one split of `partial_results`."""
    axis_steps = [(axis, 1) for axis in range(1, len(partial_results.shape))]
    return partial_results.make_subview((split_index,), partial_results.shape[1:], axis_steps)


def make_merge_task(output: View, partial_results: View, weight: Expr) -> ElementwiseTask:
    """Return the task that computes `output` from `partial_results`. `weight` is that of the `Attention` layer."""
    *row_shape, feature_count = output.shape
    views: dict[Tensor, View] = {}

    def load_columns(start: int, count: int) -> list[Expr]:
        """Load `count` elements from index `start` of each row, for each split."""
        loads = []
        for split_index in range(partial_results.shape[0]):
            tensor = Tensor((*row_shape, count), Encoding(F32))
            views[tensor] = get_split_view(partial_results, split_index).shift(start)._replace(shape=tensor.shape)
            loads.append(load(tensor))
        return loads

    maxima = load_columns(feature_count, 1)
    row_maximum = reduce(maximum, maxima)
    factors = [weight.substitute_result(split_maximum - row_maximum) for split_maximum in maxima]

    def sum_scaled(terms: list[Expr]) -> Expr:
        total = terms[0] * factors[0]
        for term, factor in zip(terms[1:], factors[1:]):
            total = multiply_add(term, factor, total)
        return total

    inverse_total = 1 / sum_scaled(load_columns(feature_count + 1, 1))
    return ElementwiseTask(output, sum_scaled(load_columns(0, feature_count)) * inverse_total, views)
