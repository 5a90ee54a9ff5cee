"""Tests the kernels that select indices: both methods of TOPK_V2, and WHERE."""

import numpy as np
import pytest
from neonlite.compiler.cpu.schedule.launch_methods import should_count_ranks
from neonlite.graph.layers import TopK
from neonlite.graph.tensor import I32, I64, get_limits
from neonlite.kernels.targets import TARGETS
from support.harness import assert_matches_reference
from support.inspection import find_scheduled_layers
from support.net import Net

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
@pytest.mark.parametrize(
    ("length", "count", "counts_ranks"), [(2, 2, True), (16, 5, True), (33, 33, True), (99, 3, False)]
)
def test_top_k_is_stable(length, count, counts_ranks, dtype):
    net = Net()
    rows = net.random.choice(np.array([*get_limits(dtype), -1, 0, 5], dtype), (3, length))
    outputs = [net.add_tensor((), dtype), net.add_tensor((), I32)]
    net.add_operator("TOPK_V2", [net.add_fixed_input(rows), net.add_ints(count)], outputs)
    [layer] = find_scheduled_layers(net.finish(*outputs), TopK)
    assert {should_count_ranks(target.isa, layer) for target in TARGETS} == {counts_ranks}
    assert_matches_reference(net, steps=0)


@pytest.mark.parametrize("length", [31, 32, 129])
def test_where_finds_full_empty_and_partial_blocks(length):
    net = Net()
    flags = np.concatenate([np.ones(32), np.zeros(32), np.eye(32)[0], np.eye(32)[-1], [1]]).astype(bool)[:length]
    assert_matches_reference(net.finish(net.add_op("WHERE", [net.add_fixed_input(flags)], output=(I64,))), steps=0)
