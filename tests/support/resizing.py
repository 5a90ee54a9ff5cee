"""Finds the ways in which a model's inputs can be resized, and checks a model on a series of new sizes."""

import contextlib
import itertools

import neonlite
import pytest
from neonlite.delegate.options import parse_options
from neonlite.delegate.partitioning.partition_spec import InputSignature
from neonlite.export.library import ExportRequest, write_library
from neonlite.graph.tensor import UnsupportedError

from support.c_interface import LibraryInstance
from support.harness import (
    HOST,
    TARGETS,
    assert_close,
    create_default_interpreter,
    create_delegated_interpreter,
    create_reference_interpreter,
    run_inference,
)

SIZE_COUNT, MAX_PROGRAMS = 10, 2
NEW_SIZES = (19, 2, 67, 1, 12, 3, 40, 7, 131, 8, 24, 5, 33, 6, 96, 48, 18, 36, 72, 54, 108, 144, 180, 216, 252)
"""The first `SIZE_COUNT` that are valid are used. The later ones suit an axis that must be a multiple of something."""

needs_recent_host = pytest.mark.skipif(HOST == "tflite_runtime", reason="it recreates partitions at every resize")


def find_axis_groups(shapes):
    """Return groups of `(input, axis)` that may have to change together: each axis alone, and axes of equal extent."""
    axes = [(index, axis) for index, shape in enumerate(shapes) for axis in range(len(shape))]
    groups = [(axis,) for axis in axes]
    for get_key in (
        lambda index, axis: (shapes[index][axis], axis),
        lambda index, axis: (shapes[index][axis], axis - len(shapes[index])),
        lambda index, axis: shapes[index][axis],
    ):
        groups += [tuple(other for other in axes if get_key(*other) == get_key(*axis)) for axis in axes]
    return list(dict.fromkeys(groups))


def resize_axes(shapes, group, size):
    return tuple(
        tuple(size if (index, axis) in group else extent for axis, extent in enumerate(shape))
        for index, shape in enumerate(shapes)
    )


def iter_resizings(converter, values=(), min_output_size=1):
    """Yield `SIZE_COUNT` new input shapes for each group of axes that takes so many sizes.

    The static conversion decides what is valid, since the reference kernels crash on some shapes that do not fit.
    """

    def is_valid(shapes):
        signature = InputSignature(shapes, values)
        try:
            graph = converter.convert(signature, signature.shape_key).graph
        except UnsupportedError:
            return False
        return all(output.size >= min_output_size for output in graph.outputs)

    spec, covered_axes = converter.spec, set()
    for group in find_axis_groups(spec.input_shapes):
        if covered_axes.issuperset(group) or any(spec.inputs[index] in spec.shape_arguments for index, _ in group):
            continue
        candidates = (resize_axes(spec.input_shapes, group, size) for size in NEW_SIZES)
        valid = (shapes for shapes in candidates if shapes != spec.input_shapes and is_valid(shapes))
        resizing = list(itertools.islice(valid, SIZE_COUNT))
        if len(resizing) == SIZE_COUNT:
            covered_axes.update(group)
            yield resizing


def open_input_axes(net, series):
    """Mark the axes along which the inputs in `series` vary as dynamic in the shape signature."""
    for position, index in enumerate(net.subgraph.inputs):
        extents = zip(net.subgraph.tensors[index].shape, *(inputs[position].shape for inputs in series))
        net.subgraph.tensors[index].shapeSignature = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in extents]


def create_interpreter(net):
    delegate = neonlite.Delegate(target=TARGETS[-1], cache_dir="", disable_tflite_runtime_fallback=True)
    return create_delegated_interpreter(net.to_bytes(), delegate), delegate


def compute_expected(model, inputs, oracle):
    """Return the outputs of `oracle`, or XNNPACK's for shapes that only it runs. Return None if both raise."""
    for create in (oracle, create_default_interpreter):
        with contextlib.suppress(RuntimeError):
            outputs = run_inference(create(model), inputs)
            if all(output.size for output in outputs) or create is create_default_interpreter:
                return outputs
    return None


def assert_matches_host(net, run_model, series, oracle=create_reference_interpreter, steps=1):
    model = net.to_bytes()
    for inputs in series:
        if (expected := compute_expected(model, inputs, oracle)) is not None:
            depth = net.depth * max((extent for values in inputs for extent in values.shape), default=1)
            assert_close(run_model(inputs), expected, steps, depth, net.magnitude, unbiased=False)


def assert_few_programs(net, interpreter, delegate, series, **checks):
    def run_from_initial_state(inputs):
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        return run_inference(interpreter, inputs)

    assert len(series) == SIZE_COUNT
    initial_count = delegate.report().program_count
    assert_matches_host(net, run_from_initial_state, series, **checks)
    assert all(node.delegated for node in delegate.report().nodes), delegate.report()
    assert delegate.report().program_count - initial_count <= MAX_PROGRAMS, [values.shape for values in series[0]]


def assert_export_has_code(net, series, directory, **checks):
    """Export `net` and run `series`. The C interface has no fallback, so a size without a program raises."""

    def run_from_initial_state(inputs):
        instance.call("reset")
        return instance.run(inputs, max_dynamic_bytes=2**22)

    model = directory / "model.tflite"
    model.write_bytes(net.to_bytes())
    library = directory / "model.so"
    options = parse_options({"target": TARGETS[-1]})
    write_library(ExportRequest(model, library, "neonlite_model", [options], {}))
    instance = LibraryInstance(library)
    assert_matches_host(net, run_from_initial_state, series, **checks)


def assert_resizable(net, series, directory, **checks):
    """Run `series` on the delegate, and on a library that is exported with the varying axes dynamic."""
    assert all(
        compute_expected(net.to_bytes(), inputs, checks.get("oracle", create_reference_interpreter))
        for inputs in series
    )
    assert_few_programs(net, *create_interpreter(net), series, **checks)
    open_input_axes(net, series)
    assert_export_has_code(net, series, directory, **checks)
