"""Tests that threads which take bands through a cascade give the same bits as layers that run one after another."""

from itertools import chain

import pytest
from neonlite.compiler.cpu import lowering
from neonlite.graph.tensor import F32, I8
from neonlite.runtime.profiler import profile_run
from support.forced_cascades import ForcedProgram
from support.harness import assert_same_bits
from support.inspection import convert_partitions
from support.net import Net
from support.subprocesses import run_in_subprocess


def build_bottleneck(dtype):
    """Return a net whose concatenation has inputs that run ahead of each other, and whose inner tensor is an output."""
    net = Net(dtype)
    x = net.add_conv(net.add_random_input(1, 45, 18, 3), 3, 16, size=3, stride=2)
    inner = net.add_conv(x, 16, 16, size=3)
    residual = net.add_op("ADD", [x, net.add_conv(inner, 16, 16, size=3)], "Add")
    joined = net.add_op("CONCATENATION", [x, residual], "Concatenation", axis=3)
    return net.finish(net.add_depthwise(joined, 32, dilation=2), inner)


def build_encoder_decoder(dtype):
    """Return a net with a pool, a resize and a skip connection."""
    net = Net(dtype)
    skip = net.add_conv(net.add_random_input(1, 26, 6, 4), 4, 8)
    small = net.add_depthwise(net.add_pool("MAX_POOL_2D", skip, 3, stride=2), 8, size=5)
    large = net.add_op("RESIZE_BILINEAR", [small, net.add_ints([26, 6])], "ResizeBilinear", halfPixelCenters=True)
    return net.finish(net.add_conv(net.add_op("ADD", [skip, large], "Add"), 8, 4, size=3))


def build_upsampler(dtype):
    """Return a net with a transposed convolution, whose phases write alternate rows."""
    net = Net(dtype)
    x = net.add_conv(net.add_random_input(1, 11, 5, 4), 4, 8)
    weights, bias = net.add_weights(x, (6, 3, 3, 8), 0)
    inputs = [net.add_ints([1, 22, 10, 6]), weights, x, bias]
    large = net.add_op("TRANSPOSE_CONV", inputs, "TransposeConv", net.get_encoding(x), strideH=2, strideW=2)
    return net.finish(net.add_depthwise(large, 6))


def build_residual_block(dtype):
    """Return a net whose addition reads rows of a padded tensor, without the padding, after its convolution has."""
    net = Net(dtype)
    x = net.add_conv(net.add_random_input(1, 41, 9, 4), 4, 8)
    y = x
    for _ in range(3):
        y = net.add_depthwise(y, 8)
    return net.finish(net.add_op("ADD", [x, y], "Add"))


def assert_same_bits_on_any_threads(program, expected_program):
    expected = [expected_program.run(expected_program.create_executable(1), seed) for seed in range(2)]
    for thread_count in (1, 2, 3, 9):
        executable = program.create_executable(thread_count)
        for iteration in range(6):
            assert_same_bits(program.run(executable, iteration % 2), expected[iteration % 2])


@pytest.mark.parametrize(
    ("build", "dtype", "band_rows", "copies_halos"),
    [
        (build_bottleneck, F32, 4, True),
        (build_bottleneck, F32, 1, False),
        (build_bottleneck, I8, 3, True),
        (build_bottleneck, I8, 1, True),
        (build_encoder_decoder, F32, 1, True),
        (build_encoder_decoder, I8, 4, True),
        (build_encoder_decoder, I8, 2, False),
        (build_upsampler, F32, 3, True),
        (build_upsampler, I8, 1, False),
    ],
)
def test_a_cascade_is_one_stage_and_gives_the_same_bits_on_any_threads(build, dtype, band_rows, copies_halos):
    [(graph, _interpreter)] = convert_partitions(build(dtype))
    program = ForcedProgram(graph, band_rows, copies_halos)
    [stage] = program.stages
    assert stage.band_count > 5 and any(section.is_ordered and section.ranges for section in stage.sections)
    has_ring = any(section.wait and not section.is_ordered for section in stage.sections)
    assert has_ring != copies_halos
    assert_same_bits_on_any_threads(program, ForcedProgram(graph, 0))


@pytest.mark.parametrize(("dtype", "band_rows"), [(F32, 1), (I8, 2)])
def test_the_copy_of_a_padded_halo_starts_inside_its_ring(dtype, band_rows):
    [(graph, _interpreter)] = convert_partitions(build_residual_block(dtype))
    program = ForcedProgram(graph, band_rows, copies_halos=False)
    [stage] = program.stages
    copy_ranges = [band_range for section in stage.sections if section.is_ordered for band_range in section.ranges]
    assert copy_ranges
    for band_range in copy_ranges:
        for launch in chain.from_iterable(chain.from_iterable(map(band_range.get_band_stages, band_range.bands))):
            for name, view in launch.operands.items():
                assert 0 <= view.span.start + launch.byte_offsets[name] < view.buffer.size
    assert_same_bits_on_any_threads(program, ForcedProgram(graph, 0))


def test_bands_that_exceed_the_thread_local_memory_run_as_ordinary_stages(monkeypatch):
    monkeypatch.setattr(lowering, "MAX_THREAD_LOCAL_BYTES", 0)
    [(graph, _interpreter)] = convert_partitions(build_encoder_decoder(I8))
    program = ForcedProgram(graph, 4)
    assert not program.cascade_stages and len(program.stages) > 30
    assert_same_bits_on_any_threads(program, ForcedProgram(graph, 0))


def test_each_band_reads_its_own_row_of_a_constant():
    net = Net()
    x = net.add_op("MUL", [net.add_random_input(1, 6, 8, 3), net.add_random_constant(6, 1, 3)], "Mul")
    [(graph, _interpreter)] = convert_partitions(net.finish(net.add_conv(x, 3, 4)))
    program = ForcedProgram(graph, 1)
    assert program.cascade_stages
    assert_same_bits_on_any_threads(program, ForcedProgram(graph, 0))


def test_the_profiler_times_each_launch_of_a_cascade_and_keeps_the_outputs():
    [(graph, _interpreter)] = convert_partitions(build_encoder_decoder(I8))
    program, timings = ForcedProgram(graph, 4), []
    executable = program.create_executable(2)
    outputs = program.run(executable, run_executable=lambda executable: timings.extend(profile_run(executable)))
    assert_same_bits(outputs, program.run(executable))
    [stage] = program.stages
    assert [timing.kernel for timing in timings] == [type(launch.kernel).__name__ for launch in stage]
    assert all(timing.seconds > 0 and timing.execution_count == 1 for timing in timings)
    assert len({timing.seconds for timing in timings}) > len(timings) // 2


def test_a_forked_child_finishes_a_cascade_without_the_workers():
    printed = run_in_subprocess("""
        from compiler.test_cascades import *
        [(graph, _interpreter)] = convert_partitions(build_encoder_decoder(I8))
        program = ForcedProgram(graph, 4)
        executable = program.create_executable(3)
        expected = program.run(executable)
        if os.fork() == 0:
            assert_same_bits(program.run(executable), expected)
            os._exit(42)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert printed == ["42"]
