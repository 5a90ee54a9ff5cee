"""Tests the float16 forms of attention and of long sums."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu import group_lowering
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import F16, F32
from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import (
    assert_same_bits,
    compute_rms_error,
    create_builtin_interpreter,
    create_delegated_interpreter,
    generate_net_inputs,
    run_inference,
)
from support.net import Net, generate_values
from support.transformer import build_attention, build_band_mask

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("float16_target")]
FLOAT16_EPSILON = float(np.finfo(F16).eps)


def run_in_float16(net, thread_count=1):
    """Return the output of `net` in float16, and its error in float16 epsilons of the float32 output's magnitude."""
    reference = create_builtin_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, reference)
    [expected] = run_inference(reference, inputs)
    delegate = neonlite.Delegate(reduce_fp32_to_fp16=True, cache_dir="", disable_tflite_runtime_fallback=True)
    interpreter = create_delegated_interpreter(net.to_bytes(), delegate, num_threads=thread_count)
    [actual] = run_inference(interpreter, inputs)
    assert_no_out_of_bounds_access(get_live_partitions()[-1:])
    return actual, compute_rms_error(actual, expected) / np.sqrt(np.mean(np.square(expected))) / FLOAT16_EPSILON


@pytest.fixture
def attention_dtypes(monkeypatch):
    """Return a set that collects the dtype of each `Attention` layer that is lowered."""
    dtypes, lower_attention = set(), group_lowering.lower_attention

    def record_dtype(layer, *arguments):
        dtypes.add(layer.output.dtype)
        return lower_attention(layer, *arguments)

    monkeypatch.setattr(group_lowering, "lower_attention", record_dtype)
    return dtypes


@pytest.mark.parametrize(
    ("sizes", "layout", "mask"),
    [
        ((19, 333, 20, 19), "", None),
        ((8, 2, 1, 2), "qkv", None),
        ((27, 203, 9, 8), "kv", build_band_mask(27, 203, 3, 170, -1e30)),
    ],
    ids=["partial tiles and blocks", "smallest", "mask beyond float16"],
)
def test_attention_error_is_a_few_roundings(sizes, layout, mask, attention_dtypes):
    _, error = run_in_float16(build_attention(*sizes, mask, layout))
    assert attention_dtypes == {F16}
    # Logits reach 8, and the softmax turns their absolute rounding error into a relative one.
    assert 0.01 < error < 4


@pytest.mark.parametrize("sizes", [(3, 20, 8, 8), (16, 20, 130, 8)], ids=["few queries", "long queries"])
def test_attention_stays_in_float32_where_float16_does_not_suit(sizes, attention_dtypes):
    run_in_float16(build_attention(*sizes))
    assert attention_dtypes == {F32}


def test_attention_is_independent_of_thread_count():
    net = build_attention(40, 170, 16, 16)
    assert_same_bits([run_in_float16(net, thread_count=3)[0]], [run_in_float16(net)[0]])


@pytest.mark.parametrize("depth", [65, 96, 97, 192, 301])
def test_large_bias_does_not_enlarge_the_error_of_a_long_sum(depth):
    """A sum that started from the bias would round each of its terms to the precision of the bias."""
    net = Net()
    weights = generate_values((21, depth), F32, net.random) / np.float32(4 * depth**0.5)
    inputs = [net.add_random_input(11, depth), net.add_constant(weights), net.add_constant(np.full(21, 100, F32))]
    _, error = run_in_float16(net.finish(net.add_op("FULLY_CONNECTED", inputs, "FullyConnected")))
    assert 0.01 < error < 0.5
