"""Compares a partition's symbolic program with programs that are compiled for one shape each."""

import numpy as np
from neonlite.compiler.cpu.pipeline import compile_graph, lower_and_plan_memory, optimize_and_schedule
from neonlite.compiler.routine_sets import load_driver
from neonlite.delegate.partitioning.partition_spec import InputSignature
from neonlite.graph.tensor import I64, UnsupportedError
from neonlite.runtime.executable import CompiledProgram, Executable

from support.guard_pages import run_with_guard_pages
from support.harness import assert_close, assert_same_bits
from support.net import generate_values


def compile_executable(graph, settings, specialize=False):
    return Executable(CompiledProgram(compile_graph(graph, settings, specialize=specialize), "", load_driver(None)))


def run_executable(executable, converter):
    """Run `executable` on random inputs and return its outputs, or None if the run fails.

    Integers that may be indices are 0 or 1.
    """
    random = np.random.default_rng(0)
    first_output = len(converter.spec.inputs) + len(converter.spec.constants)
    tensors = zip(executable.shapes, map(np.dtype, executable.compiled.program.io_dtypes))
    io_arrays = [generate_values(shape, dtype, random) for shape, dtype in tensors]
    io_arrays = [
        np.asarray(array % 2) if array.dtype.kind == "i" and array.itemsize > 2 else array for array in io_arrays
    ]
    io_arrays[len(converter.spec.inputs) : first_output] = [
        converter.tensors[index].stored for index in converter.spec.constants
    ]
    executable.externals[:] = [array.ctypes.data or 1 for array in io_arrays]
    with executable.acquire_arena():
        return None if executable.call(executable.context.ctypes.data) else io_arrays[first_output:]


def resize_random_dimension(shapes, random):
    """Return `shapes` with one extent changed. Equal extents usually have to stay equal, so they change together."""
    extents = [extent for shape in shapes for extent in shape] or [1]
    old_extent = random.choice(extents)
    new_extent = int(random.choice([1, 2, 3, 5, 6, 11, 16, 17, 21, 70]))
    if random.random() < 0.5:
        return tuple(tuple(new_extent if extent == old_extent else extent for extent in shape) for shape in shapes)
    axis = random.integers(-4, 0)
    return tuple(
        tuple(
            new_extent if position - len(shape) == axis and extent == old_extent else extent
            for position, extent in enumerate(shape)
        )
        for shape in shapes
    )


def check_symbolic(partition, seed, trials, depth=1000):
    """Compile `partition` with every axis symbolic, and compare it with static programs for `trials` random shapes.

    Return how many of those shapes were valid, and how many passed the guards of the symbolic program.
    """
    converter = partition.provider.create_converter()
    settings = partition.settings
    random = np.random.default_rng(seed)
    values = partition.plans[0].first_signature.argument_values if converter.spec.shape_arguments else ()
    example = InputSignature(converter.spec.input_shapes, values)
    spec = converter.spec._replace(
        has_valid_shapes=False, dynamic_axes=tuple(tuple(range(len(shape))) for shape in example.shapes)
    )
    pattern = spec.get_shape_pattern(example)
    if None not in pattern:
        return 0, 0
    symbolic = compile_executable(converter.convert(example, pattern).graph, settings)
    assert symbolic.resize(np.array(example.shape_key, I64))
    valid_count = served_count = 0
    for trial in range(trials + 1):
        signature = InputSignature(resize_random_dimension(example.shapes, random), values) if trial else example
        is_served = symbolic.resize(np.array(signature.shape_key, I64))
        try:
            static_graph = converter.convert(signature, signature.shape_key).graph
        except UnsupportedError:
            assert not is_served or run_executable(symbolic, converter) is None, signature
            continue
        if signature != example:
            valid_count += 1
            served_count += is_served
        if not is_served:
            continue
        static = compile_executable(static_graph, settings)
        actual_outputs = run_executable(symbolic, converter)
        expected_outputs = run_executable(static, converter)
        assert (symbolic.shapes, actual_outputs is None) == (static.shapes, expected_outputs is None), signature
        for actual, expected in zip(actual_outputs or (), expected_outputs or ()):
            is_float = expected.dtype.kind in "fc"
            assert_close([actual], [expected], steps=int(is_float), depth=depth, magnitude=2 * is_float)
        if trial == 1:
            lowered = lower_and_plan_memory(
                optimize_and_schedule(converter.convert(signature, pattern).graph, settings)
            )
            first, second = (run_with_guard_pages(signature, lowered, settings, at_end) for at_end in (False, True))
            assert first == second
        if trial < 2 and actual_outputs is not None:
            try:
                specialized = compile_executable(converter.convert(signature, pattern).graph, settings, specialize=True)
            except UnsupportedError:
                continue
            assert_same_bits(run_executable(specialized, converter), actual_outputs)
    return valid_count, served_count
