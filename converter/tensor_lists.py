"""Recognizes TensorListSetItem in a loop body, which TensorFlow's converter emits as two slices and a concatenation.

The slices change their shapes in each iteration. Together the three nodes only overwrite one item, with static shapes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..graph.expression import load
from ..graph.ops import indexing
from ..graph.tensor import Tensor, require, require_shape
from .model import ModelBody, ModelNode, ModelTensor
from .operators import OPERATORS
from .registry import NodeContext, Operator, require_same_type

_MAX_TRACE_DEPTH = 8
_MAX_VECTOR_LENGTH = 8


class _Term(NamedTuple):
    """The integer `scalar + offset`, where `scalar` is a run-time value, or None for a constant term."""

    scalar: ModelTensor | None
    offset: int


def iter_body_nodes(body: ModelBody) -> Iterator[tuple[ModelNode, Operator | None]]:
    """Yield `(node, None)` for each node of `body`, but one node and its `Operator` for each set-item pattern."""
    producers = {output: node for node in body.nodes for output in node.outputs}
    use_counts = Counter([*(source for node in body.nodes for source in node.inputs), *body.outputs])
    replacements = {}
    absorbed_slices = set()
    for node in body.nodes:
        if node.op == "CONCATENATION" and len(node.inputs) == 3 and not any(node.options):
            prefix, item, suffix = node.inputs
            slices = [producers[part] for part in (prefix, suffix) if part in producers and use_counts[part] == 1]
            if len(slices) == 2 and _are_slices_around_item(slices[0], slices[1], producers):
                items, _, prefix_size = slices[0].inputs
                replacements[node] = replace(node, inputs=(items, item, prefix_size))
                absorbed_slices.update(slices)
    for node in body.nodes:
        if node in replacements:
            yield replacements[node], replace(OPERATORS[node.op], lower=_lower_set_item)
        elif node not in absorbed_slices:
            yield node, None


def _lower_set_item(node: NodeContext, items: Tensor, item: Tensor, origin: Tensor) -> Tensor:
    """Overwrite one of `items` with `item`. `origin` has its index, and then -1 for each other axis."""
    require_same_type(items, item)
    require(items.encoding == item.encoding == node.output, f"'{item.name}' and its tensor list differ in quantization")
    require(
        item.rank and item.shape[0] == 1,
        f"'{item.name}' of shape {list(item.shape)} changes the length of its tensor list",
    )
    require_shape(
        item.shape[1:] == items.shape[1:],
        f"an item of shape {list(item.shape)} does not match a tensor list of shape {list(items.shape)}",
    )
    indexing.check_index(node.builder, load(node.builder.slice_along(origin, 0, 0, 1)), items.shape[0], origin)
    return indexing.update_slice(node.builder, items, item, origin)


def _are_slices_around_item(prefix: ModelNode, suffix: ModelNode, producers: Mapping[ModelTensor, ModelNode]) -> bool:
    """Return whether `prefix` and `suffix` compute `items[:i]` and `items[i + 1:]`, for a run-time index i."""
    if any(node.op != "SLICE" or len(node.inputs) != 3 for node in (prefix, suffix)):
        return False
    if prefix.inputs[0] is not suffix.inputs[0]:
        return False
    prefix_begin, prefix_size = (_trace_terms(source, producers) for source in prefix.inputs[1:])
    suffix_begin, suffix_size = (_trace_terms(source, producers) for source in suffix.inputs[1:])
    if not (prefix_begin and prefix_size and prefix_size[0].scalar):
        return False
    index = prefix_size[0]
    zeros = [_Term(None, 0)] * len(prefix_begin)
    to_end = [_Term(None, -1)] * len(prefix_begin)
    return (
        prefix_begin == zeros
        and prefix_size[1:] == to_end[1:]
        and suffix_begin == [_Term(index.scalar, index.offset + 1), *zeros[1:]]
        and suffix_size == to_end
    )


def _trace_terms(
    tensor: ModelTensor | None, producers: Mapping[ModelTensor, ModelNode], depth: int = _MAX_TRACE_DEPTH
) -> list[_Term] | None:
    """Return the elements of the short integer vector `tensor`, by following at most `depth` producers, or None."""
    if not tensor or not depth or tensor.type_name not in ("int32", "int64"):
        return None
    if math.prod(tensor.shape) > _MAX_VECTOR_LENGTH:
        return None
    if tensor.read:
        return [_Term(None, value) for value in tensor.read().ravel().tolist()]
    if node := producers.get(tensor):
        operands = [_trace_terms(source, producers, depth - 1) for source in node.inputs]
        match node.op, operands:
            case (("RESHAPE" | "EXPAND_DIMS"), [terms, *_]):
                return terms
            case (("CONCATENATION" | "PACK"), _):
                return [term for terms in operands if terms for term in terms] if all(operands) else None
            case "ADD", [[left], [right]] if not any(node.options) and not (left.scalar and right.scalar):
                return [_Term(left.scalar or right.scalar, left.offset + right.offset)]
    return [_Term(tensor, 0)] if math.prod(tensor.shape) == 1 else None
