"""Constant and mirror padding."""

from __future__ import annotations

from ...graph.builder import are_non_negative
from ...graph.expression import Operand, load, minimum, select, take
from ...graph.sizes import is_known_equal, symbolic_max
from ...graph.tensor import Tensor, require_shape
from ..registry import ALL_TYPES, NodeContext, lowers, require_same_type

_REFLECT = 1
"""The `TfLiteMirrorPaddingMode` that does not repeat the edge element."""


def get_padding_pairs(node: NodeContext, tensor: Tensor, axis_count: int) -> list[tuple[int, int]]:
    """Return the non-negative `(before, after)` amounts in `tensor`, which must have shape [`axis_count`, 2]."""
    require_shape(
        tensor.shape == (axis_count, 2), f"'{tensor.name}' must have shape [{axis_count}, 2], got {list(tensor.shape)}"
    )
    amounts = node.get_sizes(tensor)
    require_shape(are_non_negative(amounts), f"'{tensor.name}' must be non-negative, got {list(amounts)}")
    return list(zip(amounts[::2], amounts[1::2]))


@lowers("PADV2", types=ALL_TYPES)
@lowers("PAD", types=ALL_TYPES)
def pad(node: NodeContext, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    fill: Operand = node.output.zero_point
    if value:
        require_same_type(x, value)
        require_shape(value.size == 1, f"'{value.name}' must hold one value, got {value.size}")
        fill = value.data.item() if value.data is not None else load(node.builder.reshape(value, ()))
    return node.builder.pad(x, get_padding_pairs(node, paddings, x.rank), fill)


@lowers("MIRROR_PAD", "mode", ALL_TYPES)
def mirror_pad(node: NodeContext, x: Tensor, paddings: Tensor) -> Tensor:
    pairs = get_padding_pairs(node, paddings, x.rank)
    edge_offset = 1 if node.options.mode == _REFLECT else 0
    shape = tuple(extent + sum(pair) for extent, pair in zip(x.shape, pairs))
    indices = {}
    for axis, (pair, extent) in enumerate(zip(pairs, x.shape)):
        if is_known_equal(pair, (0, 0)):
            continue
        require_shape(
            all(amount <= symbolic_max(extent - edge_offset, 0) for amount in pair),
            f"the paddings {list(pair)} in '{paddings.name}' are too large for axis {axis} of length {extent}",
        )
        index = node.builder.build_index(shape, axis) - pair[0]
        index = select(index < 0, -index - (1 - edge_offset), index)
        indices[axis] = node.builder.precompute(minimum(index, -index + (2 * extent - 1 - edge_offset)))
    return node.builder.add_elementwise(take(x, indices), x.encoding, shape)
