"""Tests both table formats of the sparse method, and its tiles."""

import numpy as np
import pytest
from neonlite.converter.writer import VALID
from neonlite.graph.tensor import F16, F32
from neonlite.kernels.cpu import sparse
from support.harness import assert_matches_reference
from support.net import Net, generate_values


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "expected_mask"), [(F32, 0), (F16, 127)], ids=str)
@pytest.mark.parametrize("width", [9, 47])
def test_weights_with_spare_bits_share_a_word_with_their_channel(dtype, expected_mask, width, monkeypatch):
    channel_masks, pack_terms = set(), sparse._pack_terms

    def record_mask(*arguments):
        channel_masks.add(arguments[-1])
        return pack_terms(*arguments)

    monkeypatch.setattr(sparse, "_pack_terms", record_mask)
    net = Net()
    net.depth = 128
    weights = generate_values((70, 1, 1, 128), dtype, net.random) * (net.random.random((70, 1, 1, 128)) < 0.1) / 8
    weights[3] = 0
    weights[5, 0, 0, -1] = -1
    x = generate_values((1, 9, width, 128), F32, net.random)
    x[0, -1, -1, 7] = np.nan
    inputs = [net.add_fixed_input(x), net.add_constant(weights.astype(F32)), net.add_random_constant(70)]
    assert_matches_reference(net.finish(net.add_op("CONV_2D", inputs, "Conv2D", padding=VALID, strideH=1, strideW=1)))
    assert channel_masks == {expected_mask}
