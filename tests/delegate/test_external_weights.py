"""Models with weights in a separate file, which only `CompiledModel` loads."""

import neonlite
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.graph.tensor import F32
from support.commands import get_error_message
from support.markers import requires_litert
from support.net import Net

pytestmark = requires_litert
WIDTH = 64


def write_model(path, external_shape, embedded_shape=(1,), operator="MUL"):
    """Write a model that computes `(x operator external) + embedded`, and reads `external` from weights.bin."""
    net = Net()
    external = net.add_tensor(external_shape, F32)
    product = net.add_op(operator, [net.add_random_input(WIDTH), external], operator.title())
    net.add_outputs(net.add_op("ADD", [product, net.add_constant(np.ones(embedded_shape, F32))], "Add"))
    for tensor in net.subgraph.tensors[product], net.subgraph.tensors[-1]:
        tensor.shape = [WIDTH]
    group, buffer = schema.ExternalBufferGroupT(), schema.ExternalBufferT()
    group.name = "weights.bin"
    buffer.id = 2**31 + 1
    buffer.length = 4 * external_shape[0]
    net.subgraph.tensors[external].externalBuffer = buffer.id
    net._model.externalBufferGroups, net._model.externalBuffers = [group], [buffer]
    path.write_bytes(net.to_bytes())
    return path


def run_compiled_model(path):
    """Run the model at `path` on an input of tens. Return the `CompiledModel` and the set of its output values."""
    from ai_edge_litert.compiled_model import CompiledModel  # Older versions of LiteRT lack it.

    environment = neonlite.environment()
    model = CompiledModel.from_file(str(path), environment=environment)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(np.full(WIDTH, 10, F32))
    model.run_by_index(0, inputs, outputs)
    assert [node.delegated for node in environment.report().nodes] == [True, True]
    return model, set(outputs[0].read(WIDTH, F32).tolist())


@pytest.mark.parametrize("command", ["export", "check", "bench", "verify", "compile", "run", "profile", "tune"])
def test_each_command_rejects_external_weights(tmp_path, command):
    path = write_model(tmp_path / "model.tflite", (WIDTH,))
    np.ones(WIDTH, F32).tofile(tmp_path / "weights.bin")
    flags = ["--output", tmp_path / "output"] if command in ("export", "tune") else []
    assert "has external weights: tensor 0 't0'" in get_error_message(command, path, *flags)
    assert {file.name for file in tmp_path.iterdir()} == {"model.tflite", "weights.bin"}


@pytest.mark.parametrize(("external_length", "embedded_length"), [(WIDTH, 1), (1, WIDTH)])
def test_cache_keys_cover_the_weights_file_and_the_model(tmp_path, external_length, embedded_length):
    paths = {
        operator: write_model(tmp_path / f"{operator}.tflite", (external_length,), (embedded_length,), operator)
        for operator in ("MUL", "SUB")
    }
    live_models = []
    for weight in (2, 3, 2):
        np.full(external_length, weight, F32).tofile(tmp_path / "weights.bin")
        for operator, expected in {"MUL": 10 * weight + 1, "SUB": 10 - weight + 1}.items():
            model, actual = run_compiled_model(paths[operator])
            assert actual == {expected}
            live_models.append(model)
