"""Validates the type and quantization that a model declares for a tensor, and converts them to an `Encoding`."""

from __future__ import annotations

import math

from ..graph.builder import Builder
from ..graph.ops.compressed import CompressedTensor
from ..graph.tensor import Encoding, Quantization, Tensor, UnsupportedError, get_limits, require, require_size
from .model import ModelTensor
from .registry import QUANTIZED_TYPES


def get_tensor_encoding(source: ModelTensor) -> Encoding:
    """Return the encoding of `source`, or raise `UnsupportedError` if an `Encoding` cannot describe it."""
    name = source.name
    require(not source.unsupported_reason, f"'{name}' {source.unsupported_reason}")
    require(not source.is_blockwise, f"'{name}' has blockwise quantization, which this operator does not support")
    if source.dtype is None:
        raise UnsupportedError(f"'{name}' is {source.type_name}, which is not supported")
    # Model converters leave scales on floats and on biases, where the host's kernels ignore them.
    scales = source.scales if source.dtype in QUANTIZED_TYPES else ()
    if not any(scales):
        return Encoding(source.dtype)
    # A per-channel constant may have a scale of 0.
    min_scale = 0 if source.read and len(scales) > 1 else math.ulp(0)
    if not (min(scales) >= min_scale and math.isfinite(sum(scales))):
        invalid_scale = next(scale for scale in scales if not min_scale <= scale < math.inf)
        raise UnsupportedError(f"'{name}' has scale {invalid_scale:g}, which is not positive and finite")
    zero_point, *other_zero_points = source.zero_points or [0]
    require(not other_zero_points, f"'{name}' has per-channel zero points, which this operator does not support")
    low, high = get_limits(source.dtype)
    if not low <= zero_point <= high:
        raise UnsupportedError(f"'{name}' has zero point {zero_point}, outside {source.dtype}")
    return Encoding(source.dtype, Quantization(scales, zero_point, source.quantized_axis if len(scales) > 1 else 0))


def apply_declared_encoding(builder: Builder, tensor: Tensor, declared: ModelTensor) -> Tensor:
    """Return the stored values of `tensor` with the quantization of `declared`. Their types must be equal."""
    encoding = get_tensor_encoding(declared)
    require_size(tensor.shape)
    if tensor.dtype != encoding.dtype:
        raise UnsupportedError(f"'{declared.name}' is {encoding.dtype}, not {tensor.dtype}")
    if isinstance(tensor, CompressedTensor):
        return tensor
    if tensor.data is not None:
        return Tensor(tensor.shape, encoding, tensor.data, declared.name)
    return tensor if tensor.encoding == encoding else builder.reshape(tensor, tensor.shape, encoding)
