"""Helpers for tests that drive an interpreter through a sequence of calls."""

import neonlite
import numpy as np
from neonlite.graph.tensor import BOOL, I64

from support.harness import create_delegated_interpreter, create_reference_interpreter


def load_model(net, **options):
    """Return an interpreter for a private copy of the model, and its delegate."""
    delegate = neonlite.Delegate(options)
    return create_delegated_interpreter(net.to_bytes(), delegate), delegate


def list_host_operators(delegate):
    return [node.op for node in delegate.report().nodes if not node.delegated]


def invoke_with(interpreter, inputs):
    """Invoke `interpreter` and return its outputs, or "error".

    Unlike `run_inference`, it neither resizes nor allocates, and it reads empty outputs from the interpreter.
    """
    for detail, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], values)
    try:
        interpreter.invoke()
    except RuntimeError:
        return "error"
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def declare_shapes(net, shapes):
    for index, shape in shapes.items():
        net.subgraph.tensors[index].shape = list(shape)
    return net


def add_signature(net, name, subgraph):
    """Add a signature for `subgraph`, with inputs named x0, x1 and so on, and outputs named y0, y1 and so on."""
    inputs = {f"x{position}": index for position, index in enumerate(subgraph.inputs)}
    outputs = {f"y{position}": index for position, index in enumerate(subgraph.outputs)}
    net.add_signature_def(name, net._model.subgraphs.index(subgraph), inputs, outputs)


def create_scalar(value, dtype=np.int32):
    return np.array(value, dtype)


def declare_inferred_shapes(net):
    """Declare the shape of every tensor of `net`, as a converter would. XNNPACK declines nodes that lack them."""
    interpreter = create_reference_interpreter(net.to_bytes())
    interpreter.allocate_tensors()
    for tensor, detail in zip(net.subgraph.tensors, interpreter.get_tensor_details()):
        tensor.shape = detail["shape"].tolist()
    return net


def add_indices_above(net, x, threshold=0):
    """Add nodes that find the indices where `x` exceeds `threshold`. The result has a data-dependent shape."""
    mask = net.add_op("GREATER", [x, net.add_constant(np.float32(threshold))], output=(BOOL,))
    return net.add_op("WHERE", [mask], output=(I64,))
