"""A buffer that is both an input and an output gives the results of separate buffers, on generated and host kernels."""

import contextlib

import neonlite
import numpy as np
import pytest
from neonlite.graph.tensor import F32
from support.c_interface import LibraryInstance
from support.harness import (
    HOST,
    create_delegated_interpreter,
    create_reference_interpreter,
    disable_compilation,
    load_compiled_model,
    run_inference,
)
from support.invocation import add_indices_above, add_signature, declare_inferred_shapes
from support.net import Net


def add_update(net, state, x):
    return net.add_op("DYNAMIC_UPDATE_SLICE", [state, x, net.add_ints([0])])


def build_one_partition(net, state, x):
    new_state = add_update(net, state, x)
    return new_state, net.add_op("SUB", [new_state, state], "Sub")


def build_two_partitions(net, state, x):
    new_state = add_update(net, state, x)
    return new_state, net.add_op("SUB", [net.add_unsupported_op(new_state, new_state), state], "Sub")


def build_late_host_reader(net, state, x):
    new_state = add_update(net, state, x)
    return new_state, net.add_unsupported_op(new_state, state)


def build_early_host_writer(net, state, x):
    new_state = net.add_unsupported_op(state, state)
    return new_state, add_update(net, net.add_op("SUB", [new_state, state], "Sub"), x)


def build_unsupported_writer(net, state, x):
    new_state = net.add_op("ZEROS_LIKE", [state])
    return new_state, add_update(net, net.add_op("SUB", [new_state, state], "Sub"), x)


def build_early_host_reader(net, state, x):
    """Without an ordering constraint, the host would put the update in the first partition, before the MUL."""
    product = net.add_unsupported_op(net.add_op("NEG", [state]), state)
    return add_update(net, state, x), product


def build_two_phases(net, state, x):
    new_state = add_update(net, state, x)
    selected = net.add_op("GATHER_ND", [state, add_indices_above(net, new_state, 5)])
    return new_state, net.add_op("SUM", [selected, net.add_ints([0])], "Reducer", keepDims=True)


BUILDERS = [
    build_one_partition,
    build_two_partitions,
    build_late_host_reader,
    build_early_host_writer,
    build_unsupported_writer,
    build_early_host_reader,
    build_two_phases,
]
UPDATE = np.float32([7, 8])
INTERFACES = ["import_memory", "CompiledModel"] if HOST == "ai_edge_litert" else ["import_memory"]


def build_model(build):
    net = Net()
    net.add_outputs(*build(net, net.add_random_input(6), net.add_random_input(2)))
    add_signature(declare_inferred_shapes(net), "step", net.subgraph)
    net.subgraph.tensors[net.subgraph.outputs[1]].shape = [1 if build is build_two_phases else 6]
    return net.to_bytes()


def create_imported_memory_step(model, state):
    """Return a function that runs `model` with `state` as its first input and output, and the delegate."""
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(model, delegate)
    interpreter.allocate_tensors()
    state_index, other_index = (detail["index"] for detail in interpreter.get_output_details())
    for index, buffer in ((0, state), (state_index, state), (1, UPDATE.copy())):
        neonlite.import_memory(interpreter, index, buffer)

    def run_step():
        interpreter.invoke()
        return [state.copy(), interpreter.get_tensor(other_index)]

    return run_step, delegate


def create_compiled_model_step(model, state):
    """Like `create_imported_memory_step`, with a `CompiledModel`. Return the function and the environment."""
    environment = neonlite.environment()
    compiled_model = load_compiled_model(model, environment)
    inputs = compiled_model.create_input_buffers(0)
    outputs = compiled_model.create_output_buffers(0)
    inputs[0].write(state)
    inputs[1].write(UPDATE)
    other_size = create_reference_interpreter(model).get_output_details()[1]["shape"][0]

    def run_step():
        compiled_model.run_by_index(0, inputs, [inputs[0], outputs[1]])
        return [inputs[0].read(6, F32), outputs[1].read(other_size, F32)]

    return run_step, environment


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, pytest.param(disable_compilation, marks=pytest.mark.falls_back)]
)
@pytest.mark.parametrize("build", BUILDERS)
def test_state_is_updated_in_place(build, mode, interface):
    model = build_model(build)
    state = np.arange(1, 7, dtype=F32)
    create_step = create_imported_memory_step if interface == "import_memory" else create_compiled_model_step
    with mode():
        run_step, report_source = create_step(model, state.copy())
        for _ in range(3):
            expected = run_inference(create_reference_interpreter(model), [state, UPDATE])
            np.testing.assert_equal(run_step(), expected)
            state = expected[0]
    claimed = [node for node in report_source.report().nodes if node.op not in ("MUL", "ZEROS_LIKE")]
    if build is build_two_phases and interface == "CompiledModel":
        assert "in the caller's buffer" in claimed.pop().reason  # The host sizes the output that follows the WHERE.
    assert all(node.partition is not None and node.delegated == (mode is not disable_compilation) for node in claimed)


def test_c_api_allows_aliasing_across_phases(export):
    model = build_model(build_two_phases)
    state = np.arange(1, 7, dtype=F32)
    total = np.zeros(1, F32)
    expected = run_inference(create_reference_interpreter(model), [state, UPDATE])
    LibraryInstance(export(model)).run_into([state, UPDATE], [state, total])
    np.testing.assert_equal([state, total], expected)
