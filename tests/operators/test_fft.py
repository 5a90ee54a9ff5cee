"""Tests RFFT2D on two-dimensional inputs."""

import numpy as np
import pytest
from neonlite.graph.layers import ColumnFourier, Convolution
from neonlite.graph.tensor import F32
from support.harness import EPSILON, iter_target_interpreters, run_inference
from support.inspection import find_scheduled_layers
from support.net import Net, generate_values

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(("height", "width"), [(2, 1), (8, 2), (4, 4), (32, 64), (128, 16), (2048, 32), (2**16, 4)])
def test_columns_use_an_fft_with_float32_accuracy(height, width):
    net = Net()
    operands = [net.add_random_input(2, height, width), net.add_ints([height, width])]
    net.add_outputs(net.add_op("RFFT2D", operands, "Rfft2d", (np.complex64,)))
    assert find_scheduled_layers(net, ColumnFourier)
    assert not find_scheduled_layers(net, Convolution)
    images = generate_values((2, height, width), F32, net.random)
    expected = np.fft.rfft2(images.astype(float))
    tolerance = 2 * EPSILON * (height * width).bit_length() * np.std(expected)
    for interpreter in iter_target_interpreters(net):
        assert np.abs(run_inference(interpreter, [images])[0] - expected).max() < tolerance
