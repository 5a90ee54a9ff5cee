"""Turns a selection that replaces at most one slot of a cache into an update in place.

The decomposition of `odml.cache_update` writes a token to a ring buffer by selecting with a one-hot mask, which would
rewrite the whole buffer.
"""

from __future__ import annotations

import math

import numpy as np

from ..builder import Builder, broadcast_shapes, replace_item
from ..evaluate import evaluate, is_constant
from ..expression import Expr, cast, load, make_literal, select, take
from ..layers import DynamicUpdateSlice, Elementwise, Reduce, Reshape
from ..sizes import is_symbolic
from ..tensor import BOOL, I64, Tensor


def build_slot_update(builder: Builder, mask: Tensor, replacement: Tensor, cache: Tensor) -> Tensor | None:
    """Return `select(mask, replacement, cache)` as a `DynamicUpdateSlice`, or None.

    That needs a `cache` that is an input of the graph, and a `mask` that is provably true for at most one slot.
    """
    if is_symbolic(*mask.shape, *replacement.shape, *cache.shape) or cache.data is not None:
        return None
    if builder.get_producer(cache) or broadcast_shapes(mask.shape, replacement.shape, cache.shape) != cache.shape:
        return None
    if (
        mask.size < 2
        or mask.size not in mask.shape
        or not cache.size
        or not _is_one_hot(builder, load(mask), mask.size)
    ):
        return None
    negative_axis = mask.shape.index(mask.size) - mask.rank
    axis = cache.rank + negative_axis
    slots = builder.build_index(mask.shape, mask.rank + negative_axis)
    # Without a true element this is slot 0, which is then written back unchanged.
    slot = load(
        builder.reduce("maximum", select(load(mask), slots, slots.to_operand(0)), range(mask.rank), keep_axes=False)
    )

    def load_slot(tensor: Tensor) -> Expr:
        if tensor.rank < -negative_axis or tensor.shape[negative_axis] == 1:
            return load(tensor)
        return take(tensor, {tensor.rank + negative_axis: slot})

    value = load(replacement)
    producer = builder.get_producer(replacement)
    if isinstance(producer, Elementwise) and all(
        node.op == "load" for node in producer.expression.nodes if node.tensor
    ):
        value = producer.expression  # Only one slot of it is computed.
    selection = select(load(mask), value, load(cache))
    selection = selection.substitute_loads({tensor: load_slot(tensor) for tensor in selection.tensors})
    update = builder.add_elementwise(selection, cache.encoding, replace_item(cache.shape, axis, 1))
    origin = tuple(cast(slot, I64) if index == axis else make_literal(0, I64) for index in range(cache.rank))
    return builder.add(DynamicUpdateSlice(Tensor(cache.shape, cache.encoding), cache, update, origin))


def _is_one_hot(builder: Builder, node: Expr, size: int) -> bool:
    """Return whether `node`, evaluated at `size` positions, is provably nonzero at no more than one of them."""
    match node.op:
        case "load" if node.tensors[0].size == size:
            producer = builder.get_producer(node.tensors[0])
            if isinstance(producer, Reshape):
                return _is_one_hot(builder, load(producer.input), size)
            if isinstance(producer, Reduce) and producer.combine == "add" and producer.expression.op == "result":
                return not is_symbolic(*producer.shape) and _is_one_hot(
                    builder, producer.term, math.prod(producer.shape)
                )
            return isinstance(producer, Elementwise) and _is_one_hot(builder, producer.expression, size)
        case "cast":
            return _is_one_hot(builder, node.args[0], size)
        case "select":
            return _is_zero(node.args[2]) and _is_one_hot(builder, node.args[0], size)
        case "less":
            return _is_zero(node.args[0]) and _is_one_hot(builder, node.args[1], size)
        case "multiply" | "bitwise_and":
            orders = (node.args, node.args[::-1])
            return any(_is_finite(builder, factor) and _is_one_hot(builder, other, size) for factor, other in orders)
        case "equal":
            orders = (node.args, node.args[::-1])
            return any(_is_scalar(index) and _count_distinct_constants(other) == size for index, other in orders)
    return False


def _is_zero(node: Expr) -> bool:
    return is_constant(node) and not evaluate(node).any()


def _is_scalar(node: Expr) -> bool:
    return all(operand.op == "load" and operand.tensors[0].size == 1 for operand in node.nodes if operand.tensor)


def _count_distinct_constants(node: Expr) -> int:
    return len(np.unique(evaluate(node))) if is_constant(node) else 0


def _is_finite(builder: Builder, node: Expr) -> bool:
    """Return whether `node` is an integer or a converted Boolean, so that its product with zero is zero."""
    if node.dtype.kind != "f" or (node.op == "cast" and node.args[0].dtype == BOOL):
        return True
    producer = builder.get_producer(node.tensors[0]) if node.op == "load" else None
    if isinstance(producer, Reshape):
        return _is_finite(builder, load(producer.input))
    return isinstance(producer, Elementwise) and _is_finite(builder, producer.expression)
