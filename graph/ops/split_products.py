"""Joins matrix products whose run-time weights come in parts, so that an attention around them can be fused.

A model with a ring buffer attends to the old cache and to the new tokens separately: it concatenates two products of
scores, slices the softmax, and adds two products with the values. Concatenating the keys and the values instead leaves
one product on each side of the softmax.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..builder import Builder
from ..layers import Convolution, Reshape, Strided
from ..sizes import get_size_estimate, is_known_equal
from ..tensor import F32, Encoding, Tensor
from .filters import EpilogueSpec, build_dense

MIN_ROWS = 16
"""With fewer rows, copying the weights costs about as much as the product."""
_PLAIN_SUMS = EpilogueSpec(None, Encoding(F32))


def join_concatenated_products(builder: Builder, parts: Sequence[Tensor]) -> Tensor | None:
    """Return the concatenation of `parts` along the last axis as one product, if they multiply the same rows."""
    products = _find_products(builder, parts)
    if not products:
        return None
    rows = products[0].input
    for product in products:
        is_same_data = _skip_reshape(builder, product.input) is _skip_reshape(builder, rows)
        if not (is_same_data and is_known_equal(product.input.shape, rows.shape)):
            return None
    return build_dense(builder, rows, builder.concatenate([product.weights for product in products], -2), _PLAIN_SUMS)


def join_added_products(builder: Builder, terms: Sequence[Tensor]) -> Tensor | None:
    """Return the sum of `terms` as one product, if their rows are the consecutive slices of one tensor's last axis."""
    products = _find_products(builder, terms)
    first_slice = builder.get_producer(products[0].input) if products else None
    if not isinstance(first_slice, Strided):
        return None
    rows, start = first_slice.input, 0
    for product in products:
        layer = builder.get_producer(product.input)
        is_next_slice = (
            isinstance(layer, Strided)
            and layer.input is rows
            and layer.axis_steps == tuple((axis, 1) for axis in range(rows.rank))
            and is_known_equal((*layer.output.shape[:-1], layer.origin[-1]), (*rows.shape[:-1], start))
        )
        if not is_next_slice:
            return None
        start += product.input.shape[-1]
    if not is_known_equal(start, rows.shape[-1]):
        return None
    return build_dense(builder, rows, builder.concatenate([product.weights for product in products], -1), _PLAIN_SUMS)


def _find_products(builder: Builder, tensors: Sequence[Tensor]) -> list[Convolution]:
    """Return the producers of `tensors` if all are plain float32 products with the same batch axes, or else `[]`."""
    products: list[Convolution] = []
    for tensor in tensors:
        layer = builder.get_producer(tensor)
        if not isinstance(layer, Convolution) or layer.stride or layer.has_bias or layer.expression.op != "result":
            return []
        products.append(layer)
        if layer.weights.data is not None or {layer.input.dtype, layer.weights.dtype} != {F32}:
            return []
        if not is_known_equal(layer.weight_batch, products[0].weight_batch):
            return []
        if get_size_estimate(math.prod(tensor.shape[:-1])) < MIN_ROWS * get_size_estimate(
            math.prod(layer.weight_batch)
        ):
            return []
    return products if len(products) > 1 else []


def _skip_reshape(builder: Builder, tensor: Tensor) -> Tensor:
    producer = builder.get_producer(tensor)
    return producer.input if isinstance(producer, Reshape) else tensor
