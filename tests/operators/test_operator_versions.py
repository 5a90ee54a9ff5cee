"""Tests that a node of a supported operator version matches the host or is declined, and a newer one is declined."""

from dataclasses import replace

import neonlite
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.converter.conversion import Conversion, UnsupportedNodeError
from neonlite.converter.model import ModelNode
from neonlite.converter.operators import OPERATORS
from neonlite.converter.versions import HIGHEST_VERSIONS
from neonlite.graph.tensor import F32, I8, I16, I32, I64, U8
from support.harness import (
    assert_matches_reference,
    create_delegated_interpreter,
    generate_random_inputs,
    litert,
    run_inference,
)
from support.markers import requires_litert
from support.net import Net
from support.transformer import pack_low_bit_constant


def list_decline_reasons(net):
    delegate = neonlite.Delegate()
    create_delegated_interpreter(net.to_bytes(), delegate)
    return [node.reason for node in delegate.report().nodes if not node.delegated]


def build_fully_connected(**fields):
    net = Net()
    return net.finish(net.add_dense(net.add_random_input(1, 4), 4, 3, **fields))


def test_version_table_covers_all_operators():
    assert set(HIGHEST_VERSIONS) == set(OPERATORS)


def test_newer_version_of_every_operator_is_declined():
    for name, highest_version in HIGHEST_VERSIONS.items():
        with pytest.raises(
            UnsupportedNodeError,
            match=f"version {highest_version + 1} is above the highest supported version, {highest_version}",
        ):
            Conversion().add_node(ModelNode(0, name, (), (), version=highest_version + 1))


@requires_litert
@pytest.mark.nothing_delegated
def test_newer_version_does_not_reuse_the_partitions_of_a_supported_version(monkeypatch):
    monkeypatch.setitem(OPERATORS, "FULLY_CONNECTED", replace(OPERATORS["FULLY_CONNECTED"], highest_version=14))
    supported_interpreter = create_delegated_interpreter(build_fully_connected(version=14).to_bytes())
    assert [op["op_name"] for op in supported_interpreter._get_ops_details()] == ["FULLY_CONNECTED", "DELEGATE"]
    newer_net = build_fully_connected(version=15)
    assert list_decline_reasons(newer_net) == [
        "FULLY_CONNECTED: operator version 15 is above the highest supported version, 14"
    ]
    inputs = generate_random_inputs(supported_interpreter)
    expected = run_inference(litert.Interpreter(model_content=newer_net.to_bytes()), inputs)
    np.testing.assert_array_equal(run_inference(create_delegated_interpreter(newer_net.to_bytes()), inputs), expected)


@requires_litert
@pytest.mark.parametrize("version", [1, 14, 15])
@pytest.mark.nothing_delegated
def test_quant_spec_is_validated_by_the_host_in_every_version(version):
    with pytest.raises(RuntimeError, match="quant_spec is not a valid"):
        create_delegated_interpreter(
            build_fully_connected(version=version, quantSpec=[1, 2, 3, 4]).to_bytes()
        ).allocate_tensors()


def test_empty_quant_spec_is_ignored():
    assert_matches_reference(build_fully_connected(quantSpec=[]))


@requires_litert
@pytest.mark.parametrize(
    ("name", "type_name"),
    [
        *((name, "BFLOAT16") for name in ("ADD", "MUL", "SIN", "COS", "GELU", "SOFTMAX", "CONCATENATION")),
        *((name, "UINT32") for name in ("MUL", "CAST", "CONCATENATION", "PACK")),
        *(("CAST", type_name) for type_name in ("UINT16", "FLOAT64", "BFLOAT16", "INT4", "INT2", "UINT4")),
        *(("DEQUANTIZE", type_name) for type_name in ("INT4", "INT2", "UINT4")),
    ],
)
@pytest.mark.nothing_delegated
def test_unsupported_types_of_supported_versions_are_declined(name, type_name):
    net = Net()
    x = net.add_random_input(4)
    net.add_outputs(net.add_op(name, [x, x] if name in ("ADD", "MUL") else [x], version=HIGHEST_VERSIONS[name]))
    net.subgraph.tensors[x].type = getattr(schema.TensorType, type_name)
    [reason] = list_decline_reasons(net)
    assert "'t0' is " in reason


@requires_litert
@pytest.mark.parametrize("channels", [5, 8])
@pytest.mark.parametrize(
    ("name", "dtype"), [("CONV_2D", I8), ("CONV_2D", I16), ("DEPTHWISE_CONV_2D", I8), ("FULLY_CONNECTED", I16)], ids=str
)
def test_int4_filters(name, dtype, channels):
    net = Net(dtype)
    x = net.add_random_input(1, 4, 4, channels, scale=0.5)
    shape = {"CONV_2D": (3, 3, 3, channels), "DEPTHWISE_CONV_2D": (1, 3, 3, channels)}.get(name, (3, channels))
    settings = {"weights": {"values": net.random.integers(-7, 8, shape).astype(I8)}, "version": HIGHEST_VERSIONS[name]}
    if name == "DEPTHWISE_CONV_2D":
        y = net.add_depthwise(x, channels, **settings)
    elif name == "CONV_2D":
        y = net.add_conv(x, channels, 3, 3, **settings)
    else:
        y = net.add_dense(x, channels, 3, **settings)
    pack_low_bit_constant(net, 1, 4)
    assert_matches_reference(net.finish(y), unbiased=False)


@requires_litert
@pytest.mark.parametrize(("name", "column_count"), [("EMBEDDING_LOOKUP", 8), ("DEQUANTIZE", 5), ("CAST", 5)])
def test_int4_tables(name, column_count):
    net = Net()
    table = net.add_constant(net.random.integers(-7, 8, (6, column_count)).astype(I8), 0.25)
    pack_low_bit_constant(net, table, 4)
    inputs = [net.add_fixed_input(np.array([5, 0, 3], I32)), table] if name == "EMBEDDING_LOOKUP" else [table]
    y = net.add_op(name, inputs, output=(F32,), version=HIGHEST_VERSIONS[name])
    assert_matches_reference(net.finish(net.add_op("ADD", [y, net.add_random_input(column_count)], "Add")))


@requires_litert
@pytest.mark.parametrize("bias_type", [I32, I64], ids=str)
def test_quantized_bias_type(bias_type):
    net = Net(I16)
    tensor_type = getattr(schema.TensorType, bias_type.name.upper())
    y = net.add_conv(net.add_random_input(1, 4, 4, 8), 8, 5, version=8, quantizedBiasType=tensor_type)
    bias = net.subgraph.tensors[2]
    buffer = net._model.buffers[bias.buffer]
    bias.type = tensor_type
    buffer.data = buffer.data.view(I64).astype(bias_type).view(U8)
    assert_matches_reference(net.finish(y), unbiased=False)


@pytest.mark.parametrize("name", ["ADD", "SUB"])
@pytest.mark.parametrize("powers_of_two", [False, True])
def test_pot_scale_int16(name, powers_of_two):
    net = Net(I16)
    inputs = [net.add_random_input(300, scale=scale) for scale in (2**-4, 2**-6)]
    assert_matches_reference(
        net.finish(net.add_op(name, inputs, name.title(), version=3, potScaleInt16=powers_of_two)), unbiased=False
    )
