"""`import_memory`, which makes the caller's buffers an interpreter's inputs and outputs."""

import gc
import mmap
import weakref

import neonlite
import numpy as np
import pytest
from neonlite import MemoryImportError, import_memory
from neonlite.graph.tensor import F32, I8, U8
from support.control_flow import ControlFlowNet
from support.guard_pages import copy_to_guarded_memory
from support.harness import create_default_interpreter, create_delegated_interpreter, run_inference
from support.invocation import add_indices_above
from support.net import Net

VALUES = np.arange(1, 13, dtype=F32).reshape(3, 4)


def load_negation_model(delegate=None):
    """Return an interpreter that writes the negation of tensor 0 to tensor 1. Both have the shape of `VALUES`."""
    net = Net()
    net.add_outputs(net.add_op("NEG", [net.add_random_input(3, 4)]))
    return create_delegated_interpreter(net.to_bytes(), delegate)


def test_buffers_are_accessed_in_place_and_can_be_replaced():
    interpreter = load_negation_model()
    for scale in (1, 2):
        input_buffer, output_buffer = VALUES * scale, np.zeros_like(VALUES)
        import_memory(interpreter, 0, input_buffer)
        import_memory(interpreter, 1, output_buffer)
        assert [interpreter.tensor(index)().ctypes.data for index in (0, 1)] == [
            input_buffer.ctypes.data,
            output_buffer.ctypes.data,
        ]
        input_buffer += 1
        interpreter.invoke()
        np.testing.assert_array_equal(output_buffer, -input_buffer)
        np.testing.assert_array_equal(interpreter.get_tensor(1), -input_buffer)
    import_memory(interpreter, 0, None)
    import_memory(interpreter, 1, None)
    np.testing.assert_array_equal(run_inference(interpreter, [VALUES])[0], -VALUES)
    np.testing.assert_array_equal(output_buffer, -input_buffer)


def test_import_survives_a_resize_while_the_tensor_fits(caplog):
    interpreter = load_negation_model()
    input_buffer, output_buffer = (
        copy_to_guarded_memory(np.arange(20, dtype=F32)),
        copy_to_guarded_memory(np.zeros(20, F32)),
    )
    import_memory(interpreter, 0, input_buffer)
    import_memory(interpreter, 1, output_buffer)
    interpreter.resize_tensor_input(0, (5, 4))
    interpreter.allocate_tensors()
    interpreter.invoke()
    np.testing.assert_array_equal(output_buffer, -input_buffer)

    larger_input = np.ones((900, 4), F32)
    np.testing.assert_array_equal(run_inference(interpreter, [larger_input])[0], -larger_input)
    assert "tensor 0 has outgrown" in caplog.text
    assert input_buffer.tolist() == list(range(20))
    import_memory(interpreter, 0, larger_input * 3)
    interpreter.invoke()
    np.testing.assert_array_equal(interpreter.get_tensor(1), -3 * larger_input)


def test_interpreters_of_one_delegate_have_separate_imports():
    delegate = neonlite.Delegate()
    interpreters = [load_negation_model(delegate), load_negation_model(delegate)]
    output_buffers = np.zeros((2, 3, 4), F32)
    for scale, (interpreter, output_buffer) in enumerate(zip(interpreters, output_buffers), 1):
        import_memory(interpreter, 0, VALUES * scale)
        import_memory(interpreter, 1, output_buffer)
    for interpreter in interpreters:
        interpreter.invoke()
    np.testing.assert_array_equal(output_buffers, [-VALUES, -2 * VALUES])


@pytest.mark.parametrize(("padding_length", "is_copied"), [(0, True), (4, False)])
def test_buffer_is_copied_only_if_a_host_kernel_could_read_past_its_end(padding_length, is_copied):
    net = Net()
    x = net.add_random_input(3, 4)
    interpreter = create_delegated_interpreter(net.finish(net.add_unsupported_op(x, net.add_op("NEG", [x]))).to_bytes())
    input_buffer, output_buffer = (copy_to_guarded_memory(np.ones(12 + padding_length, F32)) for _ in range(2))
    import_memory(interpreter, 0, input_buffer)
    import_memory(interpreter, 2, output_buffer)
    for value in (2, -3):
        input_buffer[:] = value
        interpreter.invoke()
        np.testing.assert_allclose(output_buffer[:12], -(value**2))
    assert (interpreter.tensor(0)().ctypes.data != input_buffer.ctypes.data) == is_copied


def test_input_that_is_read_after_a_dynamic_tensor():
    net = Net()
    limit, x = net.add_random_input(), net.add_random_input(1)
    sequence = net.add_op("RANGE", [net.add_constant(np.float32(0)), limit, net.add_constant(np.float32(1))])
    y = net.add_op("MUL", [sequence, x], "Mul")
    interpreter = create_delegated_interpreter(net.finish(y).to_bytes())
    output_buffer = np.zeros(9, F32)
    import_memory(interpreter, x, np.array([3], F32))
    import_memory(interpreter, y, output_buffer)
    for count in (4, 9, 2):
        interpreter.set_tensor(limit, np.float32(count))
        interpreter.invoke()
        np.testing.assert_array_equal(output_buffer[:count], 3 * np.arange(count))


def test_output_that_is_written_before_a_dynamic_tensor():
    net = Net()
    x, limit = net.add_random_input(3, 4), net.add_random_input()
    static_output = net.add_op("NEG", [x])
    sequence = net.add_op("RANGE", [net.add_constant(np.float32(0)), limit, net.add_op("ABS", [limit])])
    interpreter = create_delegated_interpreter(net.finish(static_output, net.add_op("NEG", [sequence])).to_bytes())
    output_buffer = np.zeros_like(VALUES)
    import_memory(interpreter, static_output, output_buffer)
    for scale in (1, 2):
        run_inference(interpreter, [VALUES * scale, np.array(scale, F32)])
        np.testing.assert_array_equal(output_buffer, -scale * VALUES)


def test_read_only_input_is_never_written():
    interpreter = load_negation_model()
    read_only_buffer = VALUES.tobytes()
    import_memory(interpreter, 0, read_only_buffer)
    for _ in range(2):
        interpreter.set_tensor(0, np.zeros_like(VALUES))
        interpreter.invoke()
        np.testing.assert_array_equal(interpreter.get_tensor(1), -VALUES)
    assert read_only_buffer == VALUES.tobytes()


@pytest.mark.nothing_delegated
def test_model_without_delegated_nodes_accepts_imports():
    net = Net()
    net.add_outputs(net.add_op("ZEROS_LIKE", [net.add_random_input(3, 4)]))
    interpreter = create_delegated_interpreter(net.to_bytes())
    output_buffer = VALUES.copy()
    interpreter.allocate_tensors()
    import_memory(interpreter, 1, output_buffer)
    interpreter.invoke()
    assert not output_buffer.any()


@pytest.mark.nothing_delegated
@pytest.mark.parametrize("is_output_imported_first", [False, True])
def test_dynamic_output_aliases_an_input_in_a_graph_without_partitions(is_output_imported_first):
    net = Net()
    x, limit = net.add_random_input(12), net.add_random_input()
    y = net.add_op("RANGE", [net.add_constant(np.float32(0)), limit, net.add_constant(np.float32(1))])
    interpreter = create_default_interpreter(net.finish(y, net.add_op("NEG", [x])).to_bytes())
    run_inference(interpreter, [VALUES.ravel(), np.array(2, F32)])  # Leaves the output smaller than the input.
    buffer = VALUES.ravel().copy()
    for index in (y, x) if is_output_imported_first else (x, y):
        import_memory(interpreter, index, buffer)
    interpreter.set_tensor(limit, np.float32(12))
    interpreter.invoke()
    assert buffer.tolist() == list(range(12))


def test_rejected_import_names_its_cause():
    interpreter = load_negation_model()
    input_buffer = VALUES.copy()
    import_memory(interpreter, 0, input_buffer)
    for index, buffer, message in [
        (7, input_buffer, "not an input or output"),
        (0, bytearray(47), "too small"),
        (1, bytes(48), "read-only"),
    ]:
        with pytest.raises(MemoryImportError, match=message):
            import_memory(interpreter, index, buffer)
    interpreter.invoke()
    np.testing.assert_array_equal(interpreter.get_tensor(1), -VALUES)


def test_buffer_has_the_lifetime_of_the_interpreter():
    interpreter = load_negation_model()
    input_buffer = VALUES.copy()
    weak_reference = weakref.ref(input_buffer)
    import_memory(interpreter, 0, input_buffer)
    view = interpreter.tensor(0)()
    del input_buffer, interpreter
    gc.collect()
    np.testing.assert_array_equal(view, VALUES)
    assert weak_reference() is not None
    del view
    gc.collect()
    assert weak_reference() is None


def load_identity_model(*shape, dtype=F32):
    """Return an interpreter that copies tensor 0 to tensor 1."""
    net = Net(dtype)
    x = net.add_random_input(*shape)
    return create_delegated_interpreter(net.finish(net.add_op("MAXIMUM", [x, x])).to_bytes())


def resize_input(interpreter, *shape):
    interpreter.resize_tensor_input(0, shape)
    interpreter.allocate_tensors()


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("dtype", [U8, I8, F32], ids=str)
def test_array_of_another_shape_is_rejected(dtype, index):
    interpreter = load_identity_model(1, 6, 8, 3, dtype=dtype)
    for shape in [(48, 64, 4), (8, 6, 3), (3, 6, 8), (1, 6, 8, 4), (9, 8, 3), (2, 6, 8, 3), (6, 24), (1, 999)]:
        for array in (np.zeros(shape, dtype), np.zeros(shape, U8)):
            for input_buffer in (array, memoryview(array)):
                with pytest.raises(MemoryImportError, match=r"but the tensor is \w+ of shape \(1, 6, 8, 3\)"):
                    import_memory(interpreter, index, input_buffer)


def test_flat_buffers_and_arrays_without_unit_axes_are_accepted():
    interpreter = load_identity_model(1, 3, 4, 1)
    for input_buffer in (VALUES, VALUES[..., None], VALUES.view(U8), np.append(VALUES, VALUES), VALUES.tobytes()):
        import_memory(interpreter, 0, input_buffer)
        output_buffer = np.zeros_like(VALUES)
        import_memory(interpreter, 1, output_buffer)
        interpreter.invoke()
        np.testing.assert_array_equal(output_buffer, VALUES)


def test_array_serves_a_resized_tensor_only_if_the_inner_dimensions_match():
    interpreter = load_identity_model(1, 3, 4)
    output_buffer = np.zeros(12, F32)
    import_memory(interpreter, 0, VALUES.copy())
    import_memory(interpreter, 1, output_buffer)
    for shape in [(1, 4, 3), (1, 3, 2), (1, 3, 1), (2, 1, 4)]:
        resize_input(interpreter, *shape)
        with pytest.raises(MemoryImportError, match=r"tensor 0 now has shape .* imported with shape \(1, 3, 4\)"):
            interpreter.invoke()
    assert not output_buffer.any()
    resize_input(interpreter, 1, 2, 4)
    interpreter.invoke()
    assert output_buffer.tolist() == [*range(1, 9), 0, 0, 0, 0]


def test_arrays_for_a_new_shape_may_be_imported_before_allocate_tensors():
    interpreter = load_negation_model()
    import_memory(interpreter, 0, VALUES.copy())
    interpreter.resize_tensor_input(0, (2, 6))
    input_buffer = VALUES.reshape(2, 6).copy()
    output_buffer = np.zeros_like(input_buffer)
    import_memory(interpreter, 0, input_buffer)
    import_memory(interpreter, 1, output_buffer)
    interpreter.allocate_tensors()
    interpreter.invoke()
    np.testing.assert_array_equal(output_buffer, -input_buffer)


@pytest.mark.parametrize("first_index", [0, 1])
def test_resize_that_makes_imports_overlap_raises(first_index):
    interpreter = load_negation_model()
    shared_buffer = np.ones(64, F32)
    import_memory(interpreter, first_index, shared_buffer)
    import_memory(interpreter, 1 - first_index, shared_buffer, offset=64)
    resize_input(interpreter, 4, 4)
    interpreter.invoke()
    resize_input(interpreter, 5, 4)
    with pytest.raises(MemoryImportError, match="overlaps") as raised:
        interpreter.invoke()
    import_memory(interpreter, 1 - first_index, shared_buffer, offset=128)
    np.testing.assert_array_equal(run_inference(interpreter, [np.ones((5, 4), F32)])[0], -1)
    assert raised.tb  # A traceback that is still held does not count as a view.


def load_range_model():
    """Return an interpreter and its output index. For the input `[n]`, the output is `[[0, 0], ..., [n-1, n-1]]`."""
    net = Net()
    limit = net.add_op("RESHAPE", [net.add_random_input(1), net.add_ints([])])
    sequence = net.add_op("RANGE", [net.add_constant(np.float32(0)), limit, net.add_constant(np.float32(1))])
    column = net.add_op("RESHAPE", [sequence, net.add_ints([-1, 1])])
    y = net.add_op("MUL", [column, net.add_constant(np.ones(2, F32))], "Mul")
    return create_delegated_interpreter(net.finish(y).to_bytes()), y


def test_dynamic_output_that_would_overlap_an_input_raises():
    interpreter, y = load_range_model()
    shared_buffer = np.zeros(16, F32)
    import_memory(interpreter, 0, shared_buffer, offset=32)
    import_memory(interpreter, y, shared_buffer)
    shared_buffer[8] = 5
    with pytest.raises(MemoryImportError, match="overlaps"):
        interpreter.invoke()
    assert shared_buffer[8] == 5
    shared_buffer[8] = 4
    interpreter.invoke()
    assert shared_buffer[:9].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4]


def test_dynamic_output_array_is_checked_against_the_final_shape():
    interpreter, y = load_range_model()
    import_memory(interpreter, 0, np.array([3], F32))
    output_buffer = np.zeros((4, 2), F32)
    import_memory(interpreter, y, output_buffer)
    interpreter.invoke()
    assert output_buffer[:, 0].tolist() == [0, 1, 2, 0]
    import_memory(interpreter, y, np.zeros((4, 3), F32))
    with pytest.raises(MemoryImportError, match=r"now has shape \(3, 2\)"):
        interpreter.invoke()


@pytest.mark.parametrize("replacement", [None, VALUES.copy()], ids=["released", "replaced"])
@pytest.mark.parametrize("index", [0, 1])
def test_tensor_view_keeps_its_buffer_alive(index, replacement):
    interpreter = load_negation_model()
    buffer = mmap.mmap(-1, 48)
    weak_reference = weakref.ref(buffer)
    import_memory(interpreter, index, buffer)
    view = interpreter.tensor(index)()
    del buffer
    import_memory(interpreter, index, replacement)
    view[...] = VALUES
    assert weak_reference()[:] == VALUES.tobytes()
    with pytest.raises(RuntimeError, match="reference to internal data"):
        interpreter.invoke()
    del view
    interpreter.invoke()
    assert weak_reference() is None


def test_buffer_without_views_is_released_immediately():
    interpreter = load_negation_model()
    buffer = mmap.mmap(-1, 48)
    import_memory(interpreter, 0, buffer)
    import_memory(interpreter, 0, None)
    buffer.close()


def test_only_a_bound_invoke_keeps_the_interpreter_alive():
    interpreter = load_negation_model()
    output_buffer = np.zeros_like(VALUES)
    invoke_bound_before_import = interpreter.invoke
    import_memory(interpreter, 0, VALUES.tobytes())
    import_memory(interpreter, 1, output_buffer)
    calls = [invoke_bound_before_import, interpreter.invoke]
    weak_references = [weakref.ref(interpreter), weakref.ref(output_buffer)]
    gc.disable()
    try:
        del interpreter, invoke_bound_before_import
        while calls:
            output_buffer[...] = 0
            calls.pop(0)()
            np.testing.assert_array_equal(output_buffer, -VALUES)
        del output_buffer
        assert [reference() for reference in weak_references] == [None, None]
    finally:
        gc.enable()


def test_buffer_that_is_misaligned_for_host_kernels_is_copied():
    interpreter = load_negation_model()
    input_buffer = copy_to_guarded_memory(np.arange(13, dtype=F32))
    import_memory(interpreter, 0, input_buffer)
    interpreter.invoke()
    assert input_buffer.ctypes.data % 16 != 0
    assert interpreter.tensor(0)().ctypes.data % 16 == 0
    np.testing.assert_array_equal(interpreter.get_tensor(1).ravel(), -input_buffer[:12])


@pytest.mark.parametrize("order", [1, -1], ids=["input first", "output first"])
def test_shared_buffer_is_accepted_while_the_output_shape_is_provisional(order):
    net = Net()
    x = net.add_random_input(2, 4)
    indices = add_indices_above(net, x)
    y = net.add_unsupported_op(x, x)
    net.subgraph.tensors[y].shape = [2, 4]
    interpreter = create_delegated_interpreter(net.finish(indices, y).to_bytes())
    buffer = np.full(64, 3, F32)
    interpreter.resize_tensor_input(x, (5, 4))
    for index in (x, y)[::order]:
        import_memory(interpreter, index, buffer)
    interpreter.invoke()
    assert buffer[:21].tolist() == [9] * 20 + [3]


def test_released_input_points_into_an_arena_that_moved_during_invoke():
    net = Net()
    x = net.add_random_input(2, 4)
    y = net.add_op("NEG", [x])
    rows = net.add_op("CAST", [add_indices_above(net, x)], output=(F32,))
    total = net.add_op("SUM", [net.add_unsupported_op(rows, rows), net.add_ints([0, 1])], "Reducer")
    # The host allocates this output during `invoke`, which moves its arena.
    large_output = net.add_unsupported_op(total, net.add_constant(np.ones(300_000, F32)))
    interpreter = create_delegated_interpreter(net.finish(y, large_output).to_bytes())
    with import_memory(interpreter, x, np.full(64, 3, F32)):
        interpreter.invoke()
    assert (interpreter.get_tensor(y) == -3).all()
    assert abs(interpreter.tensor(x)().ctypes.data - interpreter.tensor(y)().ctypes.data) < 2**21


def test_import_uses_the_main_graph_although_a_branch_aliases_its_input():
    net = ControlFlowNet()
    x, condition = net.add_random_input(2, 4), net.add_input((), bool)

    def build_branch(value):
        return [net.add_op("NEG", [net.add_unsupported_op(value, value)])]

    [y] = net.add_if(condition, [x], build_branch, build_branch)
    for _ in range(30):
        y = net.add_op("NEG", [y])
    interpreter = create_delegated_interpreter(net.finish(y).to_bytes())
    output_buffer = np.zeros(8, F32)
    run_inference(interpreter, [np.ones((2, 4), F32), np.array(True)])
    import_memory(interpreter, x, np.full(64, 3, F32))
    assert interpreter._interpreter.imports.tensors.context.tensor_count > y
    import_memory(interpreter, y, output_buffer)
    interpreter.invoke()
    assert (output_buffer == -9).all()
