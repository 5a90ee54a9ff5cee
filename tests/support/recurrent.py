"""Builds LSTM models."""

import numpy as np
from neonlite.converter.writer import OMITTED_INPUT
from neonlite.graph.tensor import F32, I8, I16, I32

from support.net import TANH, Net, generate_values


def build_lstm(kind, time=6, batch=2, inputs=13, cells=16, projection=0, clip=0.0, **features):
    """Return a net with one LSTM. `kind` is "float", "dynamic" (int8 weights only) or "int8".

    If `time` is None, the operator is the single-step LSTM. `projection` is the projection's size, or 0 for none.
    `features` may have the flags `time_major`, `coupled`, `peephole` and `normalized`, and the numbers `gain`,
    `cell_bits`, `state_zero_point` and `hidden_zero_point`.
    """
    is_int8 = kind == "int8"
    is_normalized = features.get("normalized", False)
    is_time_major = features.get("time_major", False)
    output_size = projection or cells
    net = Net(I8 if is_int8 else F32)
    time_axis = () if time is None else (time,)
    shape = (*time_axis, batch, inputs) if is_time_major else (batch, *time_axis, inputs)
    x = net.add_random_input(*shape, scale=0.02)
    state_encoding = net.make_encoding(scale=1 / 128, zero_point=features.get("state_zero_point", 0))

    def add_quantized(values, dtype, scale=None):
        scale = np.float32(scale or np.abs(values).max() / np.iinfo(dtype).max)
        return net.add_constant(np.rint(values / scale).astype(dtype), scale)

    def add_matrix(rows, columns):
        divisor = np.float32(2 * columns**0.5 / features.get("gain", 1))
        values = generate_values((rows, columns), F32, net.random) / divisor
        return net.add_constant(values) if kind == "float" else add_quantized(values, I8)

    def add_vector(dtype, mean=0.0, scale=None, count=cells):
        values = generate_values(count, F32, net.random) / 8 + np.float32(mean)
        if is_int8 or (kind == "dynamic" and dtype == I8):
            return add_quantized(values, dtype, scale)
        return net.add_constant(values)

    def add_for_each_gate(add_operand, is_present=True, gates=range(4)):
        """Gate 0 is the input gate, which a coupled LSTM lacks."""
        is_coupled = features.get("coupled", False)
        return [add_operand(gate) if is_present and (gate or not is_coupled) else OMITTED_INPUT for gate in gates]

    def add_bias(gate):
        if not is_int8:
            return add_vector(F32)
        if is_normalized:
            return add_vector(I32, scale=net.get_encoding(norm_weights[gate])[1] / 1024)
        return add_vector(I32, scale=0.02 * net.get_encoding(input_weights[gate])[1])

    input_weights = add_for_each_gate(lambda _: add_matrix(cells, inputs))
    recurrent_weights = add_for_each_gate(lambda _: add_matrix(cells, output_size))
    peepholes = add_for_each_gate(lambda _: add_vector(I16 if is_int8 else I8), features.get("peephole"), (0, 1, 3))
    norm_weights = add_for_each_gate(lambda _: add_vector(I16, mean=1), is_normalized)
    projection_operands = [OMITTED_INPUT] * 2
    if projection:
        projection_operands = [add_matrix(output_size, cells), add_vector(I32, scale=1e-4, count=output_size)]
    cell_encoding = (I16, 2 ** -features.get("cell_bits", 11)) if is_int8 else (F32,)
    states = [
        add_state_tensor(net, (batch, output_size), *state_encoding),
        add_state_tensor(net, (batch, cells), *cell_encoding),
    ]
    biases = add_for_each_gate(add_bias)
    operands = [
        x,
        *input_weights,
        *recurrent_weights,
        *peepholes,
        *biases,
        *projection_operands,
        *states,
        *norm_weights,
    ]
    fields = {"fusedActivationFunction": TANH, "cellClip": 2 * clip, "projClip": clip}
    if time is None:
        y = net.add_op("LSTM", operands, "LSTM", state_encoding, **fields)
    else:
        name = "UNIDIRECTIONAL_SEQUENCE_LSTM"
        options = "UnidirectionalSequenceLSTM"
        y = net.add_op(name, operands, options, state_encoding, timeMajor=is_time_major, **fields)
    if is_int8:
        gate_sums = [net.add_tensor((0,), I16, 2**-11) for _ in range(4)]
        hidden_state = net.add_tensor((0,), I8, 0.0077, features.get("hidden_zero_point", 0))
        net.subgraph.operators[-1].intermediates = [*gate_sums, hidden_state]
    return net.finish(y)


def add_state_tensor(net, shape, *encoding):
    index = net.add_tensor(shape, *encoding)
    net.subgraph.tensors[index].isVariable = True
    return index
