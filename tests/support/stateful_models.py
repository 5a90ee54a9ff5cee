"""Generates models with state, control flow, data-dependent shapes and several signatures, for call_sequences.py.

Each value is a float32 matrix with `COLUMN_COUNT` columns of integers below 2**24, so every summation order gives the
same result. Only an LSTM's output is inexact, and no node reads it.
"""

import itertools
import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from neonlite.converter.writer import OMITTED_INPUT
from neonlite.graph.tensor import BOOL, F32, I32, I64

from support.control_flow import ControlFlowNet
from support.net import TANH

COLUMN_COUNT = 4
MAX_INPUT_VALUE = 8
MODULUS = 61
"""Bounds values with FLOOR_MOD. A clamp would saturate, and so hide an incorrect state."""
MAX_BATCH_SIZE = 24
MAX_NESTING_DEPTH = 2
TABLE_ROW_COUNT = 3
LARGE_ROW_COUNT = 4200
"""A variable with this many rows exceeds 64 KiB, above which NeonLite stores it differently."""
FEATURES = {
    *("variable", "large variable", "resized variable", "nested assignment", "LSTM", "branch", "loop"),
    *("data-dependent shape", "boolean mask", "dynamic slice", "NMS", "lookup", "host node"),
}


class Rows(NamedTuple):
    """The row count `batch_factor * batch_size + offset`. Each data-dependent count has a unique `dynamic_id`."""

    batch_factor: int = 0
    offset: int = 0
    dynamic_id: int = 0

    @property
    def is_constant(self):
        return not self.batch_factor and not self.dynamic_id

    def get_count(self, batch_size):
        return self.batch_factor * batch_size + self.offset


BATCH_ROWS = Rows(1)
ONE_ROW = Rows(0, 1)
TABLE_ROWS = Rows(0, TABLE_ROW_COUNT)
LARGE_ROWS = Rows(0, LARGE_ROW_COUNT)


class Value(NamedTuple):
    index: int
    rows: Rows


class Controls(NamedTuple):
    """The tensor indices of the inputs that select a row, a trip count or size, and a branch."""

    row_index: int
    count: int
    condition: int


@dataclass
class Scope:
    """The tensors of the subgraph that is being generated."""

    values: list
    controls: Controls
    depth: int = 0
    handles: dict = field(default_factory=dict)
    unused_values: list = field(default_factory=list)


class Signature(NamedTuple):
    subgraph_index: int
    inputs: dict
    """A `Value` by name, for the inputs that are not in `controls`."""
    controls: Controls
    outputs: dict
    """A `Value` by name. The name of an inexact output starts with "lstm"."""

    def get_aliasable_pairs(self):
        """Return the names of each input and output that always have the same shape."""
        pairs = itertools.product(self.inputs, self.outputs)
        return [(source, result) for source, result in pairs if self.inputs[source].rows == self.outputs[result].rows]


class ModelGenerator(ControlFlowNet):
    """The model for `seed`. Its first signature is the primary subgraph."""

    def __init__(self, seed):
        super().__init__(seed=seed)
        self._choices = random.Random(seed)
        self._dynamic_count = self._host_node_count = 0
        self.file_batch_size = self._choices.choice([1, 1, 2, 3])
        self._has_batch_signature = self._draw_flag(0.7)
        self.mutable_constants = {}
        """The value of each constant of the primary subgraph that `set_tensor` may change, by tensor index."""
        self.state_tensors = []
        """The indices of the LSTM states in the primary subgraph."""
        self.features = set()
        """The subset of `FEATURES` that the model contains."""
        variable_rows = [ONE_ROW, TABLE_ROWS, TABLE_ROWS, LARGE_ROWS, None]
        variable_count = self._choices.choice([0, 1, 1, 2, 3])
        self.is_fully_supported = True
        """Whether NeonLite must compile every node other than those from `Net.add_unsupported_op`."""
        self._variables = {f"v{i}": self._choices.choice(variable_rows) for i in range(variable_count)}
        """The rows of each variable by name. None for one that changes shape, which is int32: XNNPACK takes over a
        float32 variable, and writes past its buffer when it grows."""
        self.is_fully_supported &= None not in self._variables.values()
        self._statement_weights = self._draw_statement_weights()
        self._init_subgraph_index = None
        self.signatures = {}
        for index in range(self._choices.choice([1, 1, 2, 3])):
            if index:
                self.start_subgraph()
            self._add_signature(f"signature{index}")
        self.content = self.to_bytes()

    @property
    def has_variables(self):
        return bool(self._variables)

    def format_graph(self):
        """Return one line for each node, for a failure report."""
        lines = []
        for subgraph_index, subgraph in enumerate(self._model.subgraphs):
            lines.append(f"subgraph {subgraph_index}: inputs {subgraph.inputs}, outputs {subgraph.outputs}")
            for node_index, operator in enumerate(subgraph.operators):
                name = self.get_operator_name(operator)
                options = vars(operator.builtinOptions) if operator.builtinOptions else {}
                fields = " ".join(f"{key}={value}" for key, value in options.items() if value)
                outputs = ", ".join(f"t{i}{subgraph.tensors[i].shape}" for i in operator.outputs)
                lines.append(f"  {node_index}: {outputs} = {name}{operator.inputs} {fields}")
        return "\n".join(lines)

    def _draw_flag(self, probability=0.5):
        return self._choices.random() < probability

    def _draw_statement_weights(self):
        """Disable a random subset of the statements in each model, so that the others interact more often."""
        optional_weights = {
            self._add_host_node: 3,
            self._add_lookup: 3,
            self._add_row_update: 2,
            self._add_concatenation: 1,
            self._add_fully_connected: 1,
            self._add_row_count: 1,
            self._add_boolean_mask: 2,
            self._add_dynamic_slice: 1,
            self._add_dynamic_tile: 1,
            self._add_integer_division: 1,
            self._add_nms: 1,
            self._add_branch: 3,
            self._add_loop: 3,
            self._add_lstm: 2,
        }
        weights = {statement: weight for statement, weight in optional_weights.items() if self._draw_flag()}
        weights.update({self._add_unary: 1, self._add_binary: 2, self._add_constant_operand: 2})
        if self._variables:
            weights.update({self._add_read: 1, self._add_assignment: 2, self._add_accumulation: 4})
        return weights

    def _add_signature(self, key):
        input_rows = {"batch": BATCH_ROWS, "table": self._choices.choice([TABLE_ROWS] * 4 + [LARGE_ROWS])}
        inputs = {name: self._declare(self.add_input((), F32), rows) for name, rows in input_rows.items()}
        controls = Controls(self.add_input((1,), I32), self.add_input((), I32), self.add_input((), BOOL))
        self._add_initialization()
        scope, self._lstm_outputs = Scope(list(inputs.values()), controls), []
        self._read_names, self._nested_assignment_names = set(), set()
        self._add_statements(scope, self._choices.randint(2, 6))
        for name in scope.handles:
            if self._draw_flag():
                self._push(scope, self._read_variable(scope, name))
        if self._nested_assignment_names - self._read_names:  # NeonLite needs a READ_VARIABLE to load the old value.
            self.is_fully_supported = False
        if not scope.unused_values:
            self._add_unary(scope)
        # An output may also be an operand of a later node.
        results = dict.fromkeys([*scope.unused_values, self._choices.choice(scope.values[len(inputs) :])])
        outputs = {f"output{i}": value for i, value in enumerate(results)}
        outputs.update((f"lstm{i}", value) for i, value in enumerate(self._lstm_outputs))
        self.add_outputs(*(value.index for value in outputs.values()))
        subgraph_index = self._model.subgraphs.index(self.subgraph)
        self.signatures[key] = Signature(subgraph_index, inputs, controls, outputs)
        input_indices = {name: value.index for name, value in inputs.items()} | controls._asdict()
        output_indices = {name: value.index for name, value in outputs.items()}
        self.add_signature_def(key, subgraph_index, input_indices, output_indices)

    def _add_initialization(self):
        if self._init_subgraph_index:
            self.add_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=self._init_subgraph_index)
        elif self._variables:
            initial_values = {
                name: self._draw_matrix(rows.offset) if rows else self._draw_matrix(1).astype(I32)
                for name, rows in self._variables.items()
            }
            self._init_subgraph_index = self.add_variable_initializer(**initial_values)

    def _add_statements(self, scope, count):
        statements, weights = zip(*self._statement_weights.items())
        for statement in self._choices.choices(statements, weights, k=count):
            statement(scope)

    def _declare(self, index, rows):
        """Give tensor `index` the shape that the TensorFlow converter would write for `rows`."""
        tensor = self.subgraph.tensors[index]
        tensor.shape = [1 if rows.dynamic_id else rows.get_count(self.file_batch_size), COLUMN_COUNT]
        if rows.dynamic_id or (rows.batch_factor and self._has_batch_signature):
            tensor.shapeSignature = [-1, COLUMN_COUNT]
        return Value(index, rows)

    def _emit_matrix(self, rows, name, inputs, options="", **fields):
        return self._declare(self.add_op(name, inputs, options, (F32,), **fields), rows)

    def _emit_tensor(self, shape, dtype, name, inputs, options="", **fields):
        index = self.add_op(name, inputs, options, (dtype,), **fields)
        self.subgraph.tensors[index].shape = list(shape)
        return index

    def _create_dynamic_rows(self):
        self.features.add("data-dependent shape")
        self._dynamic_count += 1
        return Rows(dynamic_id=self._dynamic_count)

    def _draw_matrix(self, row_count):
        return self.random.integers(-3, 4, (row_count, COLUMN_COUNT)).astype(F32)

    def _add_mutable_constant(self, values):
        index = self.add_constant(values)
        if self.subgraph is self._model.subgraphs[0]:
            self.mutable_constants[index] = values
        return index

    def _pick_value(self, scope, is_suitable=lambda rows: True):
        """Prefer recent values, for longer dependency chains. Add a constant if no value has suitable rows."""
        candidates = [value for value in scope.values if is_suitable(value.rows)]
        if not candidates:
            return Value(self.add_constant(self._draw_matrix(TABLE_ROW_COUNT)), TABLE_ROWS)
        value = candidates[-1] if self._draw_flag(0.4) else self._choices.choice(candidates)
        if value in scope.unused_values:
            scope.unused_values.remove(value)
        return value

    def _push(self, scope, value):
        scope.values.append(value)
        scope.unused_values.append(value)

    def _wrap_around(self, value):
        return self._emit_matrix(value.rows, "FLOOR_MOD", [value.index, self.add_constant(np.float32(MODULUS))])

    def _reduce_rows(self, value):
        """Return the column sums of `value` modulo `MODULUS`, as one row."""
        if value.rows == ONE_ROW:
            return value
        return self._wrap_around(
            self._emit_matrix(ONE_ROW, "SUM", [value.index, self.add_ints([0])], "Reducer", keepDims=True)
        )

    def _emit_binary(self, name, value, operand):
        """Reduce `operand` to one row if it has other rows than `value`."""
        if operand.rows != value.rows:
            operand = self._reduce_rows(operand)
        elif operand == value:  # XNNPACK crashes if both inputs of an ADD are one output of READ_VARIABLE.
            operand = self._emit_matrix(operand.rows, "ABS", [operand.index])
        return self._emit_matrix(value.rows, name, [value.index, operand.index], name.title())

    def _combine(self, value, operand):
        """Return a value with the rows of `value`, which depends on every element of both arguments."""
        return self._wrap_around(self._emit_binary("ADD", value, operand))

    def _sum_columns(self, value):
        row_count = self.subgraph.tensors[value.index].shape[0]
        return self._emit_tensor([row_count], F32, "SUM", [value.index, self.add_ints([1])], "Reducer")

    def _to_vector(self, scalar_index):
        return self._emit_tensor([1], I32, "RESHAPE", [scalar_index, self.add_ints([1])])

    def _add_unary(self, scope):
        value = self._pick_value(scope)
        self._push(scope, self._emit_matrix(value.rows, self._choices.choice(["NEG", "ABS", "RELU"]), [value.index]))

    def _add_binary(self, scope):
        value = self._pick_value(scope)
        name = self._choices.choice(["ADD", "SUB", "MUL"])
        result = self._emit_binary(name, value, self._pick_value(scope))
        self._push(scope, self._wrap_around(result) if name == "MUL" else result)

    def _add_constant_operand(self, scope):
        value = self._pick_value(scope)
        (name, options) = self._choices.choice([("ADD", "Add"), ("MUL", "Mul"), ("MAXIMUM", "")])
        values = self._draw_matrix(1)
        constant = self._add_mutable_constant(values if self._draw_flag() else values[0, :1])
        result = self._emit_matrix(value.rows, name, [value.index, constant], options)
        self._push(scope, self._wrap_around(result) if name == "MUL" else result)

    def _add_host_node(self, scope):
        self.features.add("host node")
        self._host_node_count += 1
        value = self._pick_value(scope)
        self._push(
            scope,
            self._declare(self.add_unsupported_op(value.index, self.add_constant(self._draw_matrix(1))), value.rows),
        )

    def _add_fully_connected(self, scope):
        """The weights are not mutable, since XNNPACK packs them."""
        value = self._pick_value(scope)
        inputs = [value.index, self.add_constant(self._draw_matrix(COLUMN_COUNT)), OMITTED_INPUT]
        self._push(scope, self._wrap_around(self._emit_matrix(value.rows, "FULLY_CONNECTED", inputs, "FullyConnected")))

    def _add_concatenation(self, scope):
        first, second = (self._pick_value(scope, lambda rows: rows.offset < LARGE_ROW_COUNT) for _ in range(2))
        rows = Rows(first.rows.batch_factor + second.rows.batch_factor, first.rows.offset + second.rows.offset)
        if first.rows.dynamic_id or second.rows.dynamic_id:
            rows = self._create_dynamic_rows()
        self._push(scope, self._emit_matrix(rows, "CONCATENATION", [first.index, second.index], "Concatenation"))

    def _add_row_count(self, scope):
        """Add the row count of one value to another."""
        shape = self._emit_tensor(
            [2], I32, "SHAPE", [self._pick_value(scope).index], "Shape", outType=schema.TensorType.INT32
        )
        row_count = self._emit_tensor([], I32, "GATHER", [shape, self.add_ints(0)], "Gather")
        value = self._pick_value(scope)
        addend = self._emit_tensor([], F32, "CAST", [row_count])
        self._push(scope, self._wrap_around(self._emit_matrix(value.rows, "ADD", [value.index, addend], "Add")))

    def _add_lookup(self, scope):
        """This node fails if `row_index` is out of range."""
        self.features.add("lookup")
        row_index = scope.controls.row_index
        if self._draw_flag():
            table = self._add_mutable_constant(self._draw_matrix(TABLE_ROW_COUNT))
            rows = TABLE_ROWS
        else:
            table, rows = self._pick_value(scope)
            if self._draw_flag(0.2):
                row_index = self._add_mutable_constant(np.zeros(1, I32))
        name = self._choices.choice(["GATHER", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"])
        if name == "EMBEDDING_LOOKUP" and not rows.is_constant:  # tflite-runtime accepts any index into an empty table.
            name = "GATHER"
        if name == "GATHER":
            result = self._emit_matrix(ONE_ROW, name, [table, row_index], "Gather")
        elif name == "GATHER_ND":
            indices = self._emit_tensor([1, 1], I32, "RESHAPE", [scope.controls.row_index, self.add_ints([1, 1])])
            result = self._emit_matrix(ONE_ROW, name, [table, indices])
        else:
            result = self._emit_matrix(ONE_ROW, name, [row_index, table])
        self._push(scope, result)

    def _add_integer_division(self, scope):
        """This node fails if `count` is zero."""
        quotient = self._emit_tensor([1], I32, "FLOOR_DIV", [self.add_ints([12]), scope.controls.count])
        value = self._pick_value(scope)
        addend = self._emit_tensor([1], F32, "CAST", [quotient])
        self._push(scope, self._emit_matrix(value.rows, "ADD", [value.index, addend], "Add"))

    def _update_row(self, scope, value):
        row = self._reduce_rows(self._pick_value(scope))
        start = self._emit_tensor(
            [2], I32, "CONCATENATION", [scope.controls.row_index, self.add_ints([0])], "Concatenation"
        )
        return self._emit_matrix(value.rows, "DYNAMIC_UPDATE_SLICE", [value.index, row.index, start])

    def _add_row_update(self, scope):
        self._push(scope, self._update_row(scope, self._pick_value(scope, lambda rows: rows.is_constant)))

    def _add_boolean_mask(self, scope):
        self.features.add("boolean mask")
        value = self._pick_value(scope)
        scores = self._sum_columns(value)
        threshold = self._add_mutable_constant(np.zeros(1, F32))
        mask = self._emit_tensor(self.subgraph.tensors[scores].shape, BOOL, "GREATER", [scores, threshold])
        indices = self._emit_tensor([1, 1], I64, "WHERE", [mask])
        self._push(scope, self._emit_matrix(self._create_dynamic_rows(), "GATHER_ND", [value.index, indices]))

    def _add_dynamic_slice(self, scope):
        """This node fails if `count` exceeds the row count."""
        self.features.add("dynamic slice")
        value = self._pick_value(scope)
        sizes = [self._to_vector(scope.controls.count), self.add_ints([COLUMN_COUNT])]
        size = self._emit_tensor([2], I32, "CONCATENATION", sizes, "Concatenation")
        self._push(
            scope, self._emit_matrix(self._create_dynamic_rows(), "SLICE", [value.index, self.add_ints([0, 0]), size])
        )

    def _add_dynamic_tile(self, scope):
        """Repeat one row `count` times."""
        row = self._reduce_rows(self._pick_value(scope))
        repetitions = [self._to_vector(scope.controls.count), self.add_ints([1])]
        multiples = self._emit_tensor([2], I32, "CONCATENATION", repetitions, "Concatenation")
        self._push(scope, self._emit_matrix(self._create_dynamic_rows(), "TILE", [row.index, multiples]))

    def _add_nms(self, scope):
        """No ratio of two small integers is close enough to the IoU threshold for rounding to matter."""
        self.features.add("NMS")
        boxes = self._pick_value(scope, lambda rows: rows.offset < LARGE_ROW_COUNT)
        max_box_count = 5
        thresholds = [self.add_constant(np.float32(0.31831)), self._add_mutable_constant(np.zeros((), F32))]
        inputs = [boxes.index, self._sum_columns(boxes), self.add_ints(max_box_count), *thresholds]
        padded_indices = self.add_tensor((max_box_count,), I32)
        box_count = self.add_tensor((), I32)
        self.add_operator("NON_MAX_SUPPRESSION_V4", inputs, [padded_indices, box_count])
        indices = self._emit_tensor([1], I32, "SLICE", [padded_indices, self.add_ints([0]), self._to_vector(box_count)])
        self.subgraph.tensors[indices].shapeSignature = [-1]
        self._push(scope, self._emit_matrix(self._create_dynamic_rows(), "GATHER", [boxes.index, indices], "Gather"))

    def _add_lstm(self, scope):
        """The TensorFlow converter emits state tensors only outside control flow."""
        if scope.depth:
            return
        self.features.add("LSTM")
        row = self._reduce_rows(self._pick_value(scope))
        shape = [1, 1, COLUMN_COUNT]
        sequence = self._emit_tensor(shape, F32, "RESHAPE", [self._wrap_around(row).index, self.add_ints(shape)])
        scales = [1 / 256] * 4 + [1 / 4] * 4  # The gates must not saturate, or the state would have no effect.
        weights = [self.add_constant(self._draw_matrix(COLUMN_COUNT) * np.float32(scale)) for scale in scales]
        biases = [self.add_constant(self._draw_matrix(1)[0] / 4) for _ in range(4)]
        states = [self.add_tensor((1, COLUMN_COUNT), F32) for _ in range(2)]
        for state in states:
            self.subgraph.tensors[state].isVariable = True
        if self.subgraph is self._model.subgraphs[0]:
            self.state_tensors += states
        inputs = [
            sequence,
            *weights,
            *[OMITTED_INPUT] * 3,
            *biases,
            *[OMITTED_INPUT] * 2,
            *states,
            *[OMITTED_INPUT] * 4,
        ]
        name = "UNIDIRECTIONAL_SEQUENCE_LSTM"
        options = "UnidirectionalSequenceLSTM"
        result = self._emit_tensor(shape, F32, name, inputs, options, fusedActivationFunction=TANH)
        self._lstm_outputs.append(self._emit_matrix(ONE_ROW, "RESHAPE", [result, self.add_ints([1, COLUMN_COUNT])]))

    def _get_handle(self, scope, name):
        if scope.depth and self._variables[name] == LARGE_ROWS:  # The host skips a body without copying the variable.
            self.is_fully_supported = False
        if name not in scope.handles:
            scope.handles[name] = self.add_var_handle(name)
        return scope.handles[name]

    def _read_variable(self, scope, name):
        """The host resizes the output of READ_VARIABLE only if the file declares no shape for it."""
        handle, rows = self._get_handle(scope, name), self._variables[name]
        self._read_names.add(name)
        if rows:
            return self._declare(self.add_read_variable(handle), rows)
        return self._emit_matrix(
            self._create_dynamic_rows(), "CAST", [self._emit_tensor([], I32, "READ_VARIABLE", [handle])]
        )

    def _assign_variable(self, scope, name, value):
        rows = self._variables[name]
        self.features.add({None: "resized variable", LARGE_ROWS: "large variable"}.get(rows, "variable"))
        if scope.depth:
            self.features.add("nested assignment")
            self._nested_assignment_names.add(name)
        if rows is None:
            value = self._declare(self.add_op("CAST", [value.index], output=(I32,)), value.rows)
        self.add_assign_variable(self._get_handle(scope, name), value.index)

    def _add_read(self, scope):
        self._push(scope, self._read_variable(scope, self._choices.choice(list(self._variables))))

    def _add_assignment(self, scope):
        """Overwrite a variable without reading it."""
        name, rows = self._choices.choice(list(self._variables.items()))
        value = self._pick_value(scope, lambda candidate: candidate.offset < LARGE_ROW_COUNT or rows is not None)
        if rows and value.rows != rows:
            value = self._combine(Value(self.add_constant(self._draw_matrix(rows.offset)), rows), value)
        elif rows:
            value = self._wrap_around(value)
        else:  # The last rows only, so that a variable which is concatenated with itself stays small.
            value = self._wrap_around(self._limit_rows(value))
        self._assign_variable(scope, name, value)

    def _limit_rows(self, value):
        if not value.rows.dynamic_id:
            return value
        bounds = [self.add_ints([0, 0]), self.add_ints([MAX_BATCH_SIZE, COLUMN_COUNT]), self.add_ints([1, 1])]
        return self._emit_matrix(self._create_dynamic_rows(), "STRIDED_SLICE", [value.index, *bounds], "StridedSlice")

    def _add_accumulation(self, scope):
        name = self._choices.choice(list(self._variables))
        previous = self._read_variable(scope, name)
        if previous.rows.is_constant and self._draw_flag(0.3):
            updated = self._update_row(scope, previous)
        else:
            updated = self._combine(previous, self._pick_value(scope))
        self._assign_variable(scope, name, updated)
        if self._draw_flag(0.7):
            self._push(scope, self._choices.choice([previous, updated]))

    def _build_body(self, scope, operands, handle_names, tensors, keeps_rows=True):
        """Generate a branch or loop body whose inputs are `tensors`. Return the index of its result.

        `tensors` corresponds to `operands`, the controls and the handles. The result has the rows of `operands[0]` if
        `keeps_rows` is true.
        """
        values = [self._declare(index, operand.rows) for index, operand in zip(tensors, operands)]
        row_index, count, condition, *handles = tensors[len(operands) :]
        controls = Controls(row_index, count, condition)
        body = Scope(list(values), controls, scope.depth + 1, dict(zip(handle_names, handles)))
        dynamic_count = self._dynamic_count
        host_node_count = self._host_node_count
        self._add_statements(body, self._choices.randint(0, 3))
        if not keeps_rows or self._dynamic_count > dynamic_count or self._host_node_count > host_node_count:
            self.is_fully_supported = False
        result = values[0] if keeps_rows else body.values[-1]
        for value in body.unused_values or values[1:]:
            result = self._combine(result, value)
        return result.index

    def _draw_body_inputs(self, scope):
        """Return the operands, the names of the variables whose handles are passed, and all the tensor indices."""
        operands = [self._pick_value(scope) for _ in range(2)]
        handle_names = [name for name in self._variables if self._draw_flag()]
        handles = [self._get_handle(scope, name) for name in handle_names]
        return operands, handle_names, [*(value.index for value in operands), *scope.controls, *handles]

    def _add_branch(self, scope):
        if scope.depth == MAX_NESTING_DEPTH:
            return
        self.features.add("branch")
        operands, handle_names, inputs = self._draw_body_inputs(scope)
        keeps_rows = self._draw_flag(0.85)

        def build_branch(*tensors):
            return [self._build_body(scope, operands, handle_names, tensors, keeps_rows)]

        [result] = self.add_if(scope.controls.condition, inputs, build_branch, build_branch)
        self._push(scope, self._declare(result, operands[0].rows if keeps_rows else self._create_dynamic_rows()))

    def _add_loop(self, scope):
        if scope.depth == MAX_NESTING_DEPTH:
            return
        self.features.add("loop")
        operands, handle_names, inputs = self._draw_body_inputs(scope)
        trip_count = scope.controls.count if self._draw_flag(0.8) else self._add_mutable_constant(np.array(3, I32))
        indexes_by_iteration = self._draw_flag(0.3)  # A lookup can then fail after some iterations have completed.

        def build_iteration(iteration, *tensors):
            body_inputs = list(tensors)
            if indexes_by_iteration:
                body_inputs[len(operands)] = self._to_vector(iteration)
            return [self._build_body(scope, operands, handle_names, body_inputs), *tensors[1:]]

        self._push(
            scope, self._declare(self.add_counted_loop(trip_count, inputs, build_iteration)[0], operands[0].rows)
        )
