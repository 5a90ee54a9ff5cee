"""Builds constants with `block_shape` quantization, and dense layers with a `quant_spec`."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from neonlite.graph.tensor import F16, F32, I8, I16, I32, U8

from support.net import Net
from support.transformer import pack_low_bit_constant

BFLOAT16 = "bfloat16"
VALUE_RANGES = {
    "int2": (I8, -2, 1),
    "int4": (I8, -8, 7),
    "uint4": (I8, 0, 15),
    "int8": (I8, -128, 127),
    "uint8": (U8, 0, 255),
    "int16": (I16, -30000, 30000),
}


def add_blockwise_constant(net, shape, block_shape, type_name="int4", zero_points=None, scale_type=F16, shared_axes=()):
    """Add a random constant, and return its index and its real values, which are of the order of 0.1.

    `zero_points` is None, a number for the whole tensor, or "random" for one in each block. The scales have extent 1
    along `shared_axes`.
    """
    dtype, low, high = VALUE_RANGES[type_name]
    values = net.random.integers(low, high, shape, endpoint=True).astype(dtype)
    block_counts = [-(-extent // block) for extent, block in zip(shape, block_shape)]
    scale_shape = [1 if axis in shared_axes else count for axis, count in enumerate(block_counts)]
    scales = net.random.uniform(0.2, 0.4, scale_shape) / (high - low)
    index = net.add_constant(values)
    tensor = net.subgraph.tensors[index]
    if type_name in ("int2", "int4", "uint4"):
        pack_low_bit_constant(net, index, int(type_name[-1]))
        tensor.type = getattr(schema.TensorType, type_name.upper())
    details = schema.BlockwiseQuantizationT()
    details.blockShape = list(block_shape)
    if scale_type is BFLOAT16:
        high_bits = scales.astype(F32).view(I32) >> 16
        scales = (high_bits << 16).view(F32)
        details.scales = net.add_constant(high_bits.astype(I16))
        net.subgraph.tensors[details.scales].type = schema.TensorType.BFLOAT16
    else:
        scales = scales.astype(scale_type)
        details.scales = net.add_constant(scales)
    details.zeroPoints = -1
    offsets = np.zeros([1] * len(shape), F32)
    if zero_points is not None:
        is_random = zero_points == "random"
        offsets = net.random.integers(low, high, block_counts).astype(I32) if is_random else offsets + zero_points
        details.zeroPoints = net.add_constant(offsets)
    tensor.quantization = schema.QuantizationParametersT()
    tensor.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    tensor.quantization.details = details
    blocks = np.ix_(*(np.arange(extent) // block for extent, block in zip(shape, block_shape)))
    offsets, scales = (np.broadcast_to(array.astype(float), block_counts)[blocks] for array in (offsets, scales))
    return index, (values - offsets) * scales


def build_quant_spec_dense(name="cint2_fp32_int4_e8m0_drq", dilation=0.5, version=15, row_count=5):
    """Return a net with one FULLY_CONNECTED of int2 weights and a `quant_spec`."""
    net = Net()
    x = net.add_random_input(row_count, 128)
    weights, bias = net.add_weights(x, (37, 128), 0, net.random.integers(-2, 2, (37, 128)).astype(I8), quantized=True)
    pack_low_bit_constant(net, weights, 2)
    spec = list(flexbuffers.Dumps({"spec": name, "act_dilation": dilation}))
    return net.finish(
        net.add_op("FULLY_CONNECTED", [x, weights, bias], "FullyConnected", version=version, quantSpec=spec)
    )


def build_blockwise_lookup(block_shape):
    net = Net()
    table, _ = add_blockwise_constant(net, (8, 64), block_shape)
    indices = net.add_fixed_input(np.array([7, 0], I32))
    return net.finish(net.add_op("EMBEDDING_LOOKUP", [indices, table], output=(F32,), version=6))
