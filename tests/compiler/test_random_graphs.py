"""Runs a short version of fuzz.py, and tests that it detects bugs injected into the passes and the memory planner."""

import numpy as np
import pytest
from neonlite.compiler.cpu import cascade_lowering, pipeline
from neonlite.compiler.cpu.codegen import kernel_compiler
from neonlite.compiler.cpu.passes import fused_rounding, operands
from neonlite.compiler.cpu.schedule import layout
from neonlite.compiler.passes import lookup_tables
from neonlite.kernels.cpu.vector_emitter import VectorEmitter
from support import fuzzing
from support.harness import get_example_count

SEEDS_PER_TEST = 6


@pytest.mark.kernels
@pytest.mark.parametrize("batch", range(5 * get_example_count(6)))
def test_random_graphs(batch):
    for seed in range(batch * SEEDS_PER_TEST, (batch + 1) * SEEDS_PER_TEST):
        fuzzing.check_random_graph(seed)


@pytest.mark.falls_back
@pytest.mark.parametrize("check", [fuzzing.check_resizes, fuzzing.check_fallback])
@pytest.mark.parametrize("batch", range(get_example_count(6)))
def test_resizes_to_any_shape(batch, check):
    for seed in range(batch * SEEDS_PER_TEST, (batch + 1) * SEEDS_PER_TEST):
        check(seed)


def skip_halo_copy(original, *arguments):
    return original(*arguments)._replace(lower=list)


def skip_liveness_check(_original, layer, tensor, views):
    output = layer.output
    return views[tensor].strides[-1] == 1 and (tensor.dtype, tensor.shape) == (output.dtype, output.shape)


def truncate_lifetimes(original, blocks):
    return {buffer: (first, max(first, last - 1)) for buffer, (first, last) in original(blocks).items()}


def skip_rounding(_original, _emitter, value, quantize, zero_point):
    return value + (quantize.params[0] - zero_point)


def rotate_table(original, *arguments):
    return np.roll(original(*arguments), 1)


def drop_signs_of_bounds(original, layer):
    return tuple(map(abs, original(layer)))


def drop_zero_point(original, builder, layer, _factor):
    return original(builder, layer, 0)


# Each entry is (owner, function name, replacement). The replacement's first argument is the original function.
FAULTS = {
    "a halo is not copied": (cascade_lowering._CascadeLowering, "_make_copy", skip_halo_copy),
    "a live input is overwritten": (layout, "can_overwrite", skip_liveness_check),
    "a buffer is reused one stage early": (pipeline, "_compute_buffer_lifetimes", truncate_lifetimes),
    "fusion skips a rounding": (VectorEmitter, "_requantize", skip_rounding),
    "a lookup table is shifted": (lookup_tables, "evaluate", rotate_table),
    "sums are assumed positive": (fused_rounding, "compute_sum_bounds", drop_signs_of_bounds),
    "a zero point correction is omitted": (operands, "_sum_windows", drop_zero_point),
}


@pytest.fixture
def empty_kernel_cache(in_process_compilation):
    kernel_compiler._get_cache_entry.cache_clear()
    yield
    kernel_compiler._get_cache_entry.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_injected_fault_is_detected(fault, monkeypatch, empty_kernel_cache):
    owner, name, replacement = FAULTS[fault]
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: replacement(original, *arguments))
    with pytest.raises(AssertionError) as exception_info:
        for seed in range(400):
            fuzzing.check_random_graph(seed)
    assert "could not compile" not in str(exception_info.value)
