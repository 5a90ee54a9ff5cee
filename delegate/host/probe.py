"""Loads a known model in a host, and checks that reading it through the structs in `abi` gives the right values."""

from __future__ import annotations

from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...converter.operators import OPERATORS
from ...converter.writer import RELU6, VALID, ModelWriter
from ...graph.tensor import I8, I32
from ...runtime.process.libc import get_address
from . import abi
from .abi import HostCapabilities, ffi
from .subgraph import NodeSubset, Subgraph

_WEIGHTS = np.arange(24, dtype=I8).reshape(2, 2, 2, 3)
_THREAD_COUNT = 3
_EXPECTED_OPTIONS = [2, 3, 4, RELU6, 2, 1]
"""The padding, the strides, the activation and the dilations."""
_EXPECTED_TENSORS = [
    ("t0", I8, (1, 9, 8, 3), (0.5,), (-3,), False),
    ("t1", I8, _WEIGHTS.shape, (0.25, 0.125), (0,), False),
    ("t2", I32, (2,), (0.125, 0.0625), (0,), False),
    ("t3", I8, (1, 2, 2, 2), (2.0,), (7,), False),
]


def build_probe_model() -> bytes:
    """Return a model of one quantized convolution, with values that reveal a misplaced field."""
    writer = ModelWriter()
    inputs = [
        writer.add_input((1, 9, 8, 3), I8, 0.5, -3),
        writer.add_constant(_WEIGHTS, [0.25, 0.125]),
        writer.add_constant(np.zeros(2, I32), [0.125, 0.0625]),
    ]
    output = writer.add_tensor((1, 2, 2, 2), I8, 2.0, 7)
    fields: dict[str, Any] = {"strideW": 3, "strideH": 4, "dilationWFactor": 2, "dilationHFactor": 1}
    writer.add_operator("CONV_2D", inputs, [output], "Conv2D", padding=VALID, fusedActivationFunction=RELU6, **fields)
    writer.add_outputs(output)
    return writer.to_bytes()


def is_read_correctly(context: Any) -> bool:
    """Return whether reading `context` gives the model of `build_probe_model`."""
    subgraph = Subgraph(context, HostCapabilities(can_reach_subgraphs=False, xnnpack_resizes=False))
    [node] = subgraph.nodes.values()
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor]
    descriptions = [
        (tensor.name, tensor.dtype, tensor.shape, tensor.scales, tensor.zero_points, tensor.is_variable)
        for tensor in tensors
    ]
    return (
        (node.op, context.threads) == ("CONV_2D", _THREAD_COUNT)
        and subgraph.preview_partitions([0]) == [NodeSubset(nodes=(0,), inputs=(0, 1, 2), outputs=(3,))]
        and list(vars(OPERATORS[node.op].parse_options(node.options)).values()) == _EXPECTED_OPTIONS
        and descriptions == _EXPECTED_TENSORS
        and bool(tensors[1].read and np.array_equal(tensors[1].read(), _WEIGHTS))
    )


def run_probe(host_module: str) -> bool:
    """Return whether the `Interpreter` in `host_module` has the expected layout. A wrong one may crash the process."""
    results = []

    @ffi.callback("int(Context *, Delegate *)")  # type: ignore[untyped-decorator]
    def prepare(context: Any, _delegate: Any) -> int:
        results.append(is_read_correctly(context))
        return abi.OK

    struct = ffi.new("Delegate *", {"Prepare": prepare, "flags": abi.ALLOW_DYNAMIC_TENSORS})
    delegate = SimpleNamespace(_get_native_delegate_pointer=lambda: get_address(struct))
    host = import_module(host_module)
    host.Interpreter(model_content=build_probe_model(), experimental_delegates=[delegate], num_threads=_THREAD_COUNT)
    return results == [True]
