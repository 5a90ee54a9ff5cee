"""Reading the intermediate tensors of a partition, which the delegate of `neonlite exec` recomputes on demand."""

import neonlite
import numpy as np
import pytest
from neonlite.delegate.execution import replay
from neonlite.delegate.injected_delegate import InjectedDelegate
from neonlite.delegate.memory.input_history import InputHistory
from neonlite.graph.tensor import F32
from support.control_flow import VALUES, build_accumulator
from support.harness import (
    assert_close,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.net import Net, generate_values
from support.recurrent import build_lstm

pytestmark = pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")
LARGE_SHAPE = (100, 100)


def build_unary_chain(*shape):
    """Return a chain of eight unary operators, in which tensor `n` is the output of node `n - 1`."""
    net = Net()
    y = net.add_random_input(*shape)
    for name in ("NEG", "TANH", "SQUARE", "NEG", "EXP", "ABS", "SQRT", "NEG"):
        y = net.add_op(name, [y])
    return net.finish(y).to_bytes()


def load_with_recovery(model):
    """Return an interpreter with the delegate that `neonlite exec` injects, which recovers intermediate tensors."""
    return create_delegated_interpreter(model, InjectedDelegate({}, recovers_intermediates=True))


def create_interpreter_pair(model):
    """Return the interpreter of `load_with_recovery`, and a reference interpreter that preserves all tensors."""
    return load_with_recovery(model), create_reference_interpreter(model, experimental_preserve_all_tensors=True)


def test_keep_tensors_name_need_not_exist_in_a_later_model():
    delegate = neonlite.Delegate(keep_tensors="t8")
    models = [build_unary_chain(5), build_accumulator().to_bytes()]
    interpreters = [create_delegated_interpreter(model, delegate) for model in models]
    assert len(run_inference(interpreters[-1], [VALUES])) == 2
    assert all(node.delegated for node in delegate.report().nodes)


def test_every_tensor_is_readable_at_any_time_and_size():
    interpreter, reference_interpreter = create_interpreter_pair(build_unary_chain(2, 5))
    interpreter.allocate_tensors()
    assert interpreter.get_tensor(5).shape == (2, 5)
    steps = [(2, []), (2, [3]), (2, [3, 1]), (7, [1, 3]), (2, range(9)), (4, range(9))]
    for seed, (row_count, indices) in enumerate(steps):
        inputs = [generate_values((row_count, 5), F32, np.random.default_rng(seed))]
        assert_close(run_inference(interpreter, inputs), run_inference(reference_interpreter, inputs), depth=8)
        for index in indices:
            actual = interpreter.tensor(index)().copy() if index % 2 else interpreter.get_tensor(index)
            assert_close([actual], [reference_interpreter.get_tensor(index)], depth=8)


def test_tensor_is_readable_if_a_host_node_also_reads_the_input():
    net = Net()
    x = net.add_random_input(5)
    intermediate_index = net.add_op("NEG", [x])
    y = net.add_op("ABS", [intermediate_index])
    interpreter = load_with_recovery(net.finish(y, net.add_unsupported_op(y, x)).to_bytes())
    run_inference(interpreter, [VALUES])
    np.testing.assert_array_equal(interpreter.get_tensor(intermediate_index), -VALUES)


@pytest.mark.parametrize("earlier_gains", [[], [3]])
def test_constant_set_after_invoke_does_not_change_recovered_tensors(earlier_gains):
    net = Net()
    x, gain = net.add_random_input(5), net.add_constant(np.float32([2]))
    intermediate_index = net.add_op("MUL", [x, gain], "Mul")
    interpreter = load_with_recovery(net.finish(net.add_op("NEG", [intermediate_index])).to_bytes())
    run_inference(interpreter, [VALUES])
    for value in earlier_gains:
        interpreter.set_tensor(gain, np.float32([value]))
        run_inference(interpreter, [VALUES])
    for value in (4, 5):
        interpreter.set_tensor(gain, np.float32([value]))
    np.testing.assert_array_equal(interpreter.get_tensor(intermediate_index), VALUES * [2, *earlier_gains][-1])
    np.testing.assert_array_equal(run_inference(interpreter, [VALUES])[0], -5 * VALUES)
    np.testing.assert_array_equal(interpreter.get_tensor(intermediate_index), 5 * VALUES)


def build_two_input_model(has_host_node):
    """Return a model with a signature and two large inputs, and the index of a tensor inside its last partition."""
    net = Net()
    left, right = net.add_random_input(*LARGE_SHAPE), net.add_random_input(*LARGE_SHAPE)
    operand = net.add_unsupported_op(net.add_op("NEG", [left]), right) if has_host_node else right
    intermediate_index = net.add_op("SUB", [net.add_op("TANH", [left]), operand])
    output = net.add_op(
        "SIGN", [net.add_op("ABS", [intermediate_index])]
    )  # The output is the same for nearly all inputs.
    net.add_outputs(output)
    net.add_signature_def("main", 0, {"left": left, "right": right}, {"output": output})
    return net.to_bytes(), intermediate_index


def generate_input(seed):
    return generate_values(LARGE_SHAPE, F32, np.random.default_rng(seed))


def write_with_set_tensor(interpreter, seed):
    interpreter.set_tensor(0, generate_input(seed))


def write_with_view(interpreter, seed):
    interpreter.tensor(0)()[::2] = generate_input(seed)[::2]


def write_wrong_type(interpreter, seed):
    with pytest.raises(ValueError, match="Cannot set tensor"):
        interpreter.set_tensor(0, generate_input(seed).astype(np.float64))


def resize_to_same_shape(interpreter, _seed):
    interpreter.resize_tensor_input(0, LARGE_SHAPE)
    interpreter.allocate_tensors()


WRITE_SEQUENCES = [
    [],
    [write_with_set_tensor],
    [write_with_view],
    [write_with_set_tensor, write_with_set_tensor],
    [write_with_set_tensor, write_with_view],
    [write_with_view, write_with_set_tensor],
    [write_wrong_type],
    [resize_to_same_shape, write_with_set_tensor],
]


def assert_same_tensor(actual_interpreter, expected_interpreter, index):
    assert_close([actual_interpreter.get_tensor(index)], [expected_interpreter.get_tensor(index)], depth=8)


@pytest.mark.parametrize("has_host_node", [False, True])
@pytest.mark.parametrize("run_count", [1, 10])
def test_read_reflects_the_last_invoke_despite_later_writes(run_count, has_host_node):
    model, intermediate_index = build_two_input_model(has_host_node)
    for writes in WRITE_SEQUENCES:
        interpreters = create_interpreter_pair(model)
        for interpreter in interpreters:
            interpreter.allocate_tensors()
            interpreter.set_tensor(1, generate_input(100))
            for seed in range(run_count):
                write_with_set_tensor(interpreter, seed)
                interpreter.invoke()
            for seed, write in enumerate(writes, run_count):
                write(interpreter, seed)
        for index in (intermediate_index, 0, 1):
            assert_same_tensor(*interpreters, index)
        for interpreter in interpreters:
            interpreter.invoke()
        assert_same_tensor(*interpreters, intermediate_index)
        assert sum(not node.delegated for node in interpreters[0]._delegates[0].report().nodes) == has_host_node


@pytest.mark.parametrize("event", ["set_tensor", "earlier view", "failed call", "resize", "imported buffer"])
def test_read_reflects_the_last_signature_call(event):
    model, intermediate_index = build_two_input_model(has_host_node=False)
    interpreters = create_interpreter_pair(model)
    buffer = neonlite.TensorHandle(LARGE_SHAPE).allocate().map()
    for interpreter in interpreters:
        interpreter.allocate_tensors()
        view = interpreter.tensor(0)() if event == "earlier view" else None
        runner = interpreter.get_signature_runner()
        if event == "imported buffer" and interpreter._delegates:
            neonlite.import_memory(runner, "left", buffer)
        for seed in range(10):
            runner(left=generate_input(seed), right=generate_input(seed + 20))
        if event == "set_tensor":
            write_with_set_tensor(interpreter, 50)
        elif event == "earlier view":
            view.fill(1)
        elif event == "failed call":
            with pytest.raises(ValueError, match="Cannot set tensor"):
                runner(left=generate_input(50), right=np.zeros(LARGE_SHAPE, np.int8))
        elif event == "resize":
            del runner
            interpreter.resize_tensor_input(0, (3, 3))
        else:
            buffer.fill(1)
    assert_same_tensor(*interpreters, intermediate_index)


def test_neither_invoke_nor_set_tensor_copies_a_large_input(monkeypatch):
    monkeypatch.delattr(InputHistory, "copy_input")
    interpreter = load_with_recovery(build_two_input_model(has_host_node=False)[0])
    interpreter.allocate_tensors()
    for seed in range(3):
        write_with_set_tensor(interpreter, seed)
        interpreter.invoke()
    [partition] = interpreter._delegates[0].replayer._subgraph_indices
    assert partition.binding.recording._copies.capacities.tolist() == [0, 0]


def test_interrupted_read_can_be_repeated(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    interpreters = create_interpreter_pair(build_unary_chain(5))
    for interpreter in interpreters:
        run_inference(interpreter, [VALUES])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(replay, "_compute_outputs", raise_interrupt)
        interpreters[0].get_tensor(3)
    assert_same_tensor(*interpreters, 3)


def test_empty_tensor_is_read_as_an_empty_array():
    interpreter = load_with_recovery(build_unary_chain(2, 5))
    run_inference(interpreter, [np.zeros((0, 5), F32)])
    assert interpreter.get_tensor(3).shape == (0, 5)


@pytest.mark.parametrize("kind", ["variable", "lstm"])
def test_reading_does_not_advance_the_model_state(kind):
    net = build_accumulator() if kind == "variable" else build_lstm("float")
    intermediate_index = net.subgraph.outputs.pop(0)
    net.add_outputs(net.add_op("NEG", [intermediate_index]))
    interpreter, reference_interpreter = create_interpreter_pair(net.to_bytes())
    for seed in range(14):
        inputs = generate_random_inputs(reference_interpreter, seed)
        assert_close(run_inference(interpreter, inputs), run_inference(reference_interpreter, inputs), depth=29 * 84)
        if seed > 10:
            assert_close(
                [interpreter.get_tensor(intermediate_index)],
                [reference_interpreter.get_tensor(intermediate_index)],
                depth=29 * 84,
            )
