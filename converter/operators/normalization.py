"""Softmax and the normalizations."""

from __future__ import annotations

import math

from ...graph.ops import normalization
from ...graph.tensor import BYTES, F32, I16, Encoding, Quantization, Tensor, get_limits, require
from ..registry import NodeContext, lowers, require_per_tensor_scale, require_rank


def _get_fixed_output_encoding(node: NodeContext, x: Tensor, scale: float, zero_point: float) -> Encoding:
    """Return the output encoding with `scale` and `zero_point`, which the reference kernel assumes for a quantized `x`.

    The host's other kernels may use the declared encoding instead, so the two must agree.
    """
    require_per_tensor_scale(node, x)
    if x.dtype == F32:
        return x.encoding
    declared = node.output
    require(
        declared.zero_point == zero_point and math.isclose(declared.scale, scale, rel_tol=0.005),
        f"'{node.output_name}' must have scale 1/{1 / scale:g} and zero point {zero_point}, "
        f"got {declared.scale:g} and {declared.zero_point}",
    )
    return Encoding(declared.dtype, Quantization((scale,), int(zero_point)))


@lowers("SOFTMAX", "beta:f", limits="A quantized output spans 0 to 1")
def softmax(node: NodeContext, x: Tensor) -> Tensor:
    low, high = get_limits(node.output.dtype)
    zero_point = 0 if x.dtype == I16 else low
    output = _get_fixed_output_encoding(node, x, 1 / (high - zero_point + 1), zero_point)
    return normalization.build_softmax(node.builder, x, node.options.beta, output)


@lowers("LOG_SOFTMAX", types=(F32, *BYTES), limits="A quantized output spans -16 to 0")
def log_softmax(node: NodeContext, x: Tensor) -> Tensor:
    output = _get_fixed_output_encoding(node, x, 1 / 16, get_limits(x.dtype)[1])
    return normalization.build_log_softmax(node.builder, x, output)


@lowers("L2_NORMALIZATION", "activation", (F32, *BYTES), limits="No fused activation; a quantized output spans -1 to 1")
def l2_normalization(node: NodeContext, x: Tensor) -> Tensor:
    node.require_no_activation()
    output = _get_fixed_output_encoding(node, x, 1 / 128, get_limits(x.dtype)[0] + 128)
    return normalization.build_l2_normalization(node.builder, x, output)


@lowers(
    "LOCAL_RESPONSE_NORMALIZATION",
    "radius bias:f alpha:f beta:f",
    [F32],
    limits="Follows the host's default kernel, whose window has one more channel than the reference's",
)
def local_response_normalization(node: NodeContext, x: Tensor) -> Tensor:
    require_rank(4, x)
    return normalization.build_local_response_normalization(node.builder, x, **vars(node.options))
