"""Builds models with WHILE, IF and resource variables."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from neonlite.converter.writer import OMITTED_INPUT
from neonlite.graph.tensor import BOOL, F32, I32

from support.models import set_shape_signature
from support.net import Net, generate_values

VALUES = np.arange(5, dtype=F32)


class ControlFlowNet(Net):
    """A net with subgraphs. A `build_*` argument is a function from a subgraph's input tensors to its outputs."""

    def add_subgraph(self, inputs, build_body):
        """Add a subgraph whose inputs have the shapes and types of `inputs`. Return its index and output types."""
        outer_subgraph, outer_dtypes = self.subgraph, self.dtypes
        self.start_subgraph()
        subgraph_index = len(self._model.subgraphs) - 1
        inner_inputs = [self.add_input(outer_subgraph.tensors[i].shape, outer_dtypes[i]) for i in inputs]
        for index, source in zip(inner_inputs, inputs):
            self.subgraph.tensors[index].type = outer_subgraph.tensors[source].type
        outputs = build_body(*inner_inputs)
        self.add_outputs(*outputs)
        output_dtypes = [self.dtypes[i] for i in outputs]
        self.subgraph, self.dtypes = outer_subgraph, outer_dtypes
        return subgraph_index, output_dtypes

    def add_while(self, inputs, build_condition, build_body):
        condition_index, _ = self.add_subgraph(inputs, lambda *tensors: [build_condition(*tensors)])
        body_index, _ = self.add_subgraph(inputs, build_body)
        results = [self.add_tensor(self.subgraph.tensors[i].shape, self.dtypes[i]) for i in inputs]
        for index, source in zip(results, inputs):
            self.subgraph.tensors[index].type = self.subgraph.tensors[source].type
        self.add_operator(
            "WHILE", inputs, results, "While", condSubgraphIndex=condition_index, bodySubgraphIndex=body_index
        )
        return results

    def add_counted_loop(self, count, inputs, build_body):
        """Add a WHILE of `count` iterations. The first argument of `build_body` is the iteration number."""
        return self.add_while(
            [self.add_ints(0), count, *inputs],
            lambda i, limit, *_: self.add_less(i, limit),
            lambda i, limit, *tensors: [self.add_sum(i, self.add_ints(1)), limit, *build_body(i, *tensors)],
        )[2:]

    def add_if(self, condition, inputs, build_then, build_else):
        (then_index, output_dtypes) = self.add_subgraph(inputs, build_then)
        (else_index, _) = self.add_subgraph(inputs, build_else)
        results = [self.add_tensor((), dtype) for dtype in output_dtypes]
        self.add_operator(
            "IF", [condition, *inputs], results, "If", thenSubgraphIndex=then_index, elseSubgraphIndex=else_index
        )
        return results

    def add_sum(self, x, y):
        return self.add_op("ADD", [x, y], "Add")

    def add_less(self, x, y):
        return self.add_op("LESS", [x, y], output=(BOOL,))

    def add_var_handle(self, name="total"):
        index = self.add_tensor((), F32)
        self.subgraph.tensors[index].type = schema.TensorType.RESOURCE
        self.add_operator("VAR_HANDLE", [], [index], "VarHandle", container="", sharedName=name)
        return index

    def add_read_variable(self, handle, shape=(5,)):
        value = self.add_tensor(shape, F32)
        self.add_operator("READ_VARIABLE", [handle], [value])
        return value

    def add_assign_variable(self, handle, value):
        self.add_operator("ASSIGN_VARIABLE", [handle, value], [])
        return []

    def add_variable_initializer(self, **values):
        """Add a CALL_ONCE that assigns `values` to variables by name, and return the index of its subgraph."""

        def build_body():
            for name, value in values.items():
                self.add_assign_variable(self.add_var_handle(name), self.add_constant(value))
            return []

        subgraph_index, _ = self.add_subgraph([], build_body)
        self.add_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=subgraph_index)
        return subgraph_index


def build_keras_rnn(extra_iterations=0):
    """Return an RNN as TensorFlow converts it: the weights are loop variables, and each iteration rebuilds a list."""
    net = ControlFlowNet()
    sequence = net.add_random_input(6, 2, 8)
    weights = net.add_constant(generate_values((8, 8), F32, net.random) / 6)
    shape = net.add_op("SHAPE", [sequence], "Shape", (I32,), outType=2)
    length = net.add_op("GATHER", [shape, net.add_ints(0)], "Gather")
    initial_items = net.add_op("FILL", [shape, net.add_constant(np.float32(0))], output=(F32,))
    initial_state = net.add_random_input(2, 8)

    def add_vector(first_scalar, other_values):
        elements = [net.add_op("RESHAPE", [first_scalar, net.add_ints([1])]), net.add_ints(other_values)]
        return net.add_op("CONCATENATION", elements, "Concatenation")

    def build_body(iteration, items, state, sequence, weights):
        recurrence = net.add_op("FULLY_CONNECTED", [state, weights, OMITTED_INPUT], "FullyConnected")
        state = net.add_op("TANH", [net.add_sum(net.add_op("GATHER", [sequence, iteration], "Gather"), recurrence)])
        earlier_items = net.add_op("SLICE", [items, net.add_ints([0, 0, 0]), add_vector(iteration, [-1, -1])])
        later_start = add_vector(net.add_sum(iteration, net.add_ints(1)), [0, 0])
        later_items = net.add_op("SLICE", [items, later_start, net.add_ints([-1, -1, -1])])
        item = net.add_op("EXPAND_DIMS", [state, net.add_ints(0)])
        items = net.add_op("CONCATENATION", [earlier_items, item, later_items], "Concatenation")
        return [items, state, sequence, weights]

    count = net.add_sum(length, net.add_ints(extra_iterations))
    items, state, _, _ = net.add_counted_loop(count, [initial_items, initial_state, sequence, weights], build_body)
    return net.finish(items, state)


def build_accumulator(transform_sum=lambda net, x: x):
    """Return a net that adds its input to a variable. `transform_sum` may add nodes before the assignment."""
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.ones(5, F32))
    x, variable = net.add_random_input(5), net.add_var_handle()
    old_value = net.add_read_variable(variable)
    net.add_assign_variable(variable, transform_sum(net, net.add_sum(old_value, x)))
    return net.finish(net.add_op("NEG", [net.add_read_variable(variable)]), old_value)


def add_row_sum(net, x):
    return net.add_op("SUM", [net.add_op("RESHAPE", [x, net.add_ints([-1, 5])]), net.add_ints([0])], "Reducer")


def build_running_total(is_declined=False):
    """Return a net that adds its input's rows to a variable, which starts as `VALUES`, and doubles the sum in a loop.

    If `is_declined` is true, the loop's body has a node that stays on the host.
    """
    net = ControlFlowNet()
    rows = net.add_random_input(1, 5)
    net.add_variable_initializer(total=VALUES)
    handle = net.add_var_handle()
    total = net.add_sum(net.add_read_variable(handle), net.add_op("SUM", [rows, net.add_ints([0])], "Reducer"))
    net.add_assign_variable(handle, total)
    net.subgraph.tensors[total].shape = [5]

    def build_body(_, x):
        if not is_declined:
            return [net.add_sum(x, x)]
        zeros = net.add_unsupported_op(x, net.add_constant(VALUES * 0))
        return [net.add_sum(zeros, net.add_sum(x, net.add_read_variable(net.add_var_handle())))]

    net.finish(*net.add_counted_loop(net.add_ints(1), [total], build_body))
    return set_shape_signature(net, -1, 5)


def build_if():
    """Return an IF whose subgraph 1 has an unused input, and outputs a constant that no node reads (tensor 5)."""
    net = ControlFlowNet()
    condition = net.add_input((1,), BOOL)
    inputs = [net.add_random_input(5) for _ in range(3)]

    def build_branch(x, y, _):
        return [net.add_op("SUB", [x, y], "Sub"), net.add_op("NEG", [x]), net.add_constant(np.arange(6, dtype=F32))]

    return net.finish(*net.add_if(condition, inputs, build_branch, build_branch))
